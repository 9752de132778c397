"""NumPy's .npy format. `numpy.load` would allocate whatever size a header claims."""

import io
import tokenize

import numpy as np
from numpy.lib import format as npy

from rebuild.containers.arrays import Array, checked_shape
from rebuild.errors import CheckpointError


def loads(data: bytes, what: str) -> Array | None:
    """The array, or None if it holds something other than numbers, such as text or pickled objects."""
    stream = io.BytesIO(data)
    try:
        major, _ = npy.read_magic(stream)
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(stream)
        if dtype.kind not in "biuf":
            return None
        flat = np.frombuffer(data, dtype, offset=stream.tell())
        return flat.reshape(checked_shape(shape), order="F" if fortran else "C")
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError):
        raise CheckpointError(
            f"{what} is a truncated or damaged NumPy array.", "Copy or download the file again."
        ) from None
