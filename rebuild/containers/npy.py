"""NumPy's .npy format. `numpy.load` would allocate whatever size a header claims."""

import io
import tokenize

import numpy as np
from numpy.lib import format as npy

from rebuild.containers.arrays import Array, Unreadable, checked_shape
from rebuild.containers.damage import damaged


def loads(data: bytes, what: str) -> Array | Unreadable | None:
    """The array, or None if it holds something other than numbers, such as text or pickled objects."""
    if b"{'descr': '<f1'" in data[:32]:  # NumPy writes this header, but cannot parse it.
        return Unreadable("float8_e5m2")
    stream = io.BytesIO(data)
    try:
        major, _ = npy.read_magic(stream)
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(stream)
        if dtype.kind == "c":
            return Unreadable(dtype.name, checked_shape(shape))
        if dtype.kind == "V" and dtype.names is None:
            return Unreadable(
                f"{dtype.name} (all that NumPy records of bfloat16 or float8)", checked_shape(shape)
            )
        if dtype.kind not in "biuf":
            return None
        flat = np.frombuffer(data, dtype, offset=stream.tell())
        return flat.reshape(checked_shape(shape), order="F" if fortran else "C")
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError):
        raise damaged(what, "NumPy array") from None
