"""Small files that stand for a great deal of text."""

import json
import pickle
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from rebuild import CheckpointError
from rebuild.containers import jsons, msgpacks, pickles

LONG = "a" * 100_000
MANY = 500


def doubling(levels):
    value = []
    for _ in range(levels):
        value = [value, value]
    return value


def each_holding_all(count):
    lists = [[] for _ in range(count)]
    for one in lists:
        one += lists
    return lists


def of_a_long_class():
    name = b"X" + len(LONG).to_bytes(4, "little") + LONG.encode()
    return b"\x80\x04(" + name + b"2\x93)R" + b"2" * MANY + b"l."


PICKLES = {
    "text": lambda: pickle.dumps([LONG] * MANY),
    "bytes": lambda: pickle.dumps([LONG.encode()] * MANY),
    "a list": lambda: pickle.dumps([list(range(50_000))] * MANY),
    "a huge integer": lambda: pickle.dumps([[7**100_000]] * MANY),
    "keys": lambda: pickle.dumps([{LONG: 1} for _ in range(MANY)]),
    "lists that double": lambda: pickle.dumps(doubling(40)),
    "lists that double in an object": lambda: pickle.dumps(SimpleNamespace(x=doubling(40))),
    "text in many objects": lambda: pickle.dumps([SimpleNamespace(x=LONG) for _ in range(MANY)]),
    "a key above an object": lambda: pickle.dumps({LONG: SimpleNamespace(x=list(range(MANY)))}),
    "a key above a shared list": lambda: pickle.dumps({"x": (shared := list(range(MANY))), LONG: shared}),
    "loops": lambda: pickle.dumps(each_holding_all(12)),
    "a class": of_a_long_class,
}


@pytest.mark.parametrize("name", PICKLES)
def test_a_pickle_that_repeats_too_much(name):
    with pytest.raises(CheckpointError, match=r"file is past the limit of .* characters"):
        pickles.loads(PICKLES[name](), "file")


@pytest.mark.parametrize(
    "dumps, loads",
    [(msgspec.msgpack.encode, msgpacks.loads), (lambda x: json.dumps(x).encode(), jsons.loads)],
)
def test_a_long_key_counts_for_each_value_below_it(dumps, loads):
    assert loads(dumps({LONG: {"x": 1}, "y": [1] * MANY}), "file")[LONG] == {"x": 1}
    with pytest.raises(CheckpointError, match=r"file is past the limit of .* characters"):
        loads(dumps({LONG: {str(number): 1 for number in range(MANY)}}), "file")


def test_what_real_checkpoints_share_is_read():
    weights, history, loop = {"kernel": np.zeros(100_000)}, [0.5] * 20_000, []
    loop.append(loop)
    saved = [[weights] * MANY, [SimpleNamespace(history=history) for _ in range(MANY)], loop]
    copies, holders, read_loop = pickles.loads(pickle.dumps(saved), "file")
    assert copies[0] is copies[-1] and holders[-1]["history"] == history and read_loop[0] is read_loop
