import collections
import functools
import pickle
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy

from rebuild import CheckpointError, limits
from rebuild.containers import pickles
from rebuild.containers.arrays import as_array
from rebuild.containers.records import Global, as_partial, describe

ATOMS = st.none() | st.booleans() | st.integers(-(2**59), 2**59) | st.floats(allow_nan=False) | st.text()
PLAIN = st.recursive(
    ATOMS | st.binary(),
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(ATOMS | st.tuples(ATOMS), inner)
    ),
    max_leaves=12,
)


class Point:
    def __init__(self):
        self.x, self.itself = 3, self


@pytest.mark.slow
@given(PLAIN, st.integers(0, 5))
def test_plain_data_reads_as_it_was_written(value, protocol):
    assert pickles.loads(pickle.dumps(value, protocol), "test") == value


@pytest.mark.parametrize("protocol", range(6))
def test_objects_become_records(protocol):
    saved = [Point(), collections.OrderedDict(b=1, a=2), functools.partial(int, "7", base=8)]
    point, ordered, partial = pickles.loads(pickle.dumps(saved, protocol, fix_imports=False), "test")
    assert (point.callee.name, point["x"], point["itself"]) == ("Point", 3, point)
    assert list(ordered.items()) == [("b", 1), ("a", 2)]
    assert as_partial(partial) == (Global("builtins", "int"), ("7",), {"base": 8})


@pytest.mark.slow
@given(
    st_numpy.arrays(
        st_numpy.boolean_dtypes() | st_numpy.integer_dtypes() | st_numpy.floating_dtypes(),
        st_numpy.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3),
    ),
    st.integers(2, 5),
    st.randoms(use_true_random=False),
)
def test_arrays_in_any_byte_and_axis_order(array, protocol, random):
    array = array.transpose(random.sample(range(array.ndim), array.ndim))
    for saved in (array, *array.flat[:1]):
        read = as_array(pickles.loads(pickle.dumps(saved, protocol), "test"), "test")
        assert read.shape == saved.shape
        np.testing.assert_array_equal(read, saved)


@pytest.mark.parametrize("protocol", [2, 5])
def test_bfloat16_in_any_byte_and_axis_order(protocol):
    from ml_dtypes import bfloat16

    array = np.linspace(-3, 7, 6).reshape(2, 3).astype(bfloat16)
    for saved in (array, array.T, array.byteswap().view(array.dtype.newbyteorder(">"))):
        read = as_array(pickles.loads(pickle.dumps(saved, protocol), "test"), "test")
        np.testing.assert_array_equal(
            read.reshape(-1), np.float32(array if saved.shape == (2, 3) else array.T).flat
        )
    assert pickles.loads(pickle.dumps(array[0, 0], protocol), "test") == -3


def test_an_array_from_python_2_holds_its_bytes_as_text():
    data = pickle.dumps(np.array([-1.5, 3]), 3)
    assert data.count(b"C\x10") == 1
    read = as_array(pickles.loads(data.replace(b"C\x10", b"U\x10"), "test"), "test")
    assert read.tolist() == [-1.5, 3]


def test_joblib_is_named():
    wrapper = b"\x80\x02cjoblib.numpy_pickle\nNumpyArrayWrapper\n)\x81}b"
    with pytest.raises(CheckpointError, match="a pickle with joblib's arrays"):
        pickles.loads(wrapper + np.arange(3.0).tobytes() + b".", "test")


@pytest.mark.parametrize("array", [np.array([Point()]), np.array(["text"]), np.zeros(2, "f4,f4")])
def test_arrays_of_anything_but_numbers_are_refused(array):
    with pytest.raises(CheckpointError):
        as_array(pickles.loads(pickle.dumps(array), "test"), "test")


@pytest.mark.slow
@settings(max_examples=400)
@given(st.data())
def test_a_damaged_pickle_gives_a_result_or_our_error(data):
    saved = bytearray(
        pickle.dumps([Point(), np.eye(2), collections.OrderedDict(a={1, 2})], data.draw(st.integers(1, 5)))
    )
    for position, byte in data.draw(st.lists(st.tuples(st.integers(0, len(saved) - 1), st.integers(0, 255)))):
        saved[position] = byte
    try:
        assert len(describe(pickles.loads(bytes(saved), "test"))) < 5000
    except CheckpointError as error:
        assert "test" in str(error)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\x80\x04\x8e" + struct.pack("<Q", 2**62) + b".", "damaged pickle"),
        (b"\x80\x02\x82\x01.", "a pickle with the opcode EXT1"),
        (b"\x80\x02(ios\nsystem\n.", "a pickle with the opcode INST"),
        (b"\x80\x02]Nb.", "damaged pickle"),
        (b"\x80\x05\x97.", "a pickle with the opcode NEXT_BUFFER"),
        (b"\x80\x02NQ.", "a pickle with the opcode BINPERSID"),
    ],
    ids=["huge length", "extension code", "INST", "BUILD on a list", "out-of-band buffer", "persistent id"],
)
def test_routes_around_the_records_are_refused(data, words):
    with pytest.raises(CheckpointError, match=words):
        pickles.loads(data, "test")


def test_a_partial_that_is_its_own_arguments_can_be_described():
    partial = pickles.loads(b"\x80\x02cfunctools\npartial\n)Rq\x00(Nh\x00}Ntb.", "test")
    assert (as_partial(partial), describe(partial)) == (None, "<functools.partial>")


def test_a_huge_memo_index_allocates_nothing():
    assert pickles.loads(b"\x80\x02K\x07r\xff\xff\xff\x7f.", "test") == 7


@pytest.mark.parametrize("key", [b")" + b"\x85" * 200_000, b")" + b"2\x86" * 200], ids=["deep", "doubling"])
def test_a_key_that_could_not_be_hashed_safely(key):
    assert list(pickles.loads(b"\x80\x02}" + key + b"K\x01s.", "test").values()) == [1]


def test_too_many_opcodes(monkeypatch):
    monkeypatch.setattr(limits, "PICKLE_OPCODES", 100)
    with pytest.raises(CheckpointError, match="limit of 100 pickle opcodes"):
        pickles.loads(pickle.dumps(list(range(200))), "test")
