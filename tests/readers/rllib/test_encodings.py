"""The msgpack and .npy containers."""

import io

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays

from rebuild import CheckpointError
from rebuild.containers import msgpacks, npy


@given(
    arrays.arrays(
        arrays.integer_dtypes() | arrays.floating_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)
    )
)
def test_npy_reads_what_numpy_writes(array):
    for layout in (array, array.T):
        stream = io.BytesIO()
        np.save(stream, layout)
        np.testing.assert_array_equal(npy.loads(stream.getvalue(), "it"), layout, strict=True)


def test_npy_neither_unpickles_nor_believes_a_header():
    stream = io.BytesIO()
    np.save(stream, np.array([{}]))
    assert npy.loads(stream.getvalue(), "it") is None
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": "<f8", "fortran_order": False, "shape": (10**8,)})
    with pytest.raises(CheckpointError, match="truncated or damaged"):
        npy.loads(stream.getvalue(), "it")


def test_msgpack_has_arrays_scalars_and_any_keys():
    array = {b"nd": True, b"type": "<i2", b"kind": b"", b"shape": [1, 2], b"data": b"\1\0\2\0"}
    scalar = {b"nd": False, b"type": "<f4", b"data": np.float32(1.5).tobytes()}
    objects = {b"nd": True, b"type": "|O", b"kind": b"O", b"shape": [1], b"data": b"a pickle"}
    loaded = msgpacks.loads(msgspec.msgpack.encode({None: array, 3: [scalar], "o": objects}), "it")
    assert (loaded[None].tolist(), loaded[3], loaded["o"]) == ([[1, 2]], [1.5], objects)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\x81\xa1a",
        b"\xdd\xff\xff\xff\xff",
        b"\xdf\xff\xff\xff\xff",
    ],
    ids=["empty", "cut", "huge list", "huge map"],
)
def test_damaged_msgpack(data):
    with pytest.raises(CheckpointError, match="truncated or damaged msgpack"):
        msgpacks.loads(data, "it")


@pytest.mark.parametrize("depth", [100, 10**5])
def test_deep_msgpack_is_past_a_limit(depth):
    with pytest.raises(CheckpointError, match="past the limit of 64 levels"):
        msgpacks.loads(b"\x91" * depth + b"\0", "it")
