"""A seeded, quick run of every fuzz target."""

import pickle
import random
import time

import msgspec
import numpy as np
import pytest

from rebuild.containers.records import Global, Record
from rebuild.errors import CheckpointError
from rebuild.readers.common.spaces import read_leaf
from tests.fuzz.targets import TARGETS, Choices, extract
from tests.support import source_mutations

pytestmark = pytest.mark.slow

SEEDS = {
    "pickle_bytes": [pickle.dumps([np.eye(2).T, np.float32(1), {"a": {1}}], protocol) for protocol in (2, 5)],
    "yaml_bytes": [
        b"a: &x !!python/tuple [1, 2.5e-3, null]\nb: {<<: {c: *x}, d: !!binary AA==, e: !!set {3}}\n",
        b"- !!python/object/apply:numpy.dtype {args: [i8], state: 1}\n- !!python/name:a.b ''\n- 1:30\n",
    ],
    "msgpack_bytes": [
        msgspec.msgpack.encode({"a": {b"nd": True, b"type": "<f4", b"shape": [1], b"data": bytes(4)}})
    ],
}


@pytest.mark.parametrize("name", TARGETS)
def test_any_input_gives_a_result_or_one_of_our_errors(name):
    for seed in range(2000 if name in SEEDS else 25 if name == "own_code" else 200):
        data = random.Random(seed).randbytes(96)
        TARGETS[name](Choices(data).damage(SEEDS[name][seed % len(SEEDS[name])]) if name in SEEDS else data)


@pytest.mark.parametrize(
    "old, new",
    [
        ("return self.b(h)", "break"),
        ("return self.b(h)", "return self.b(range(10**9))"),
        ("return self.b(h)", "return numpy.log1p(range(10**15))"),
        ("class Agent:", "class Agent:\n    return"),
        ("nn.Linear(inputs, width)", "nn.Linear(inputs, (-1).rsplit.full_like)"),
    ],
)
def test_a_source_that_the_fuzzer_once_found(old, new, tmp_path):
    text = source_mutations.IMPORTS + source_mutations.NETWORK + source_mutations.SEEDS[-1]
    (tmp_path / "model.py").write_text(text.replace(old, new))
    start = time.process_time()
    extract(tmp_path, {"checkpoint": str(source_mutations.WEIGHTS), "extract_args": ["--source", "model.py"]})
    assert time.process_time() - start < 5


@pytest.mark.parametrize("size", [2.5, float("nan"), float("inf"), 1e300])
@pytest.mark.parametrize(
    "kind, field", [("multi_binary.MultiBinary", "n"), ("multi_discrete.MultiDiscrete", "nvec")]
)
def test_a_size_that_is_no_integer(kind, field, size):
    space = Record(Global(*f"gymnasium.spaces.{kind}".rsplit(".", 1)), ())
    space.state = {field: [size]}
    with pytest.raises(CheckpointError, match="other than integers"):
        read_leaf(space, "the space")
