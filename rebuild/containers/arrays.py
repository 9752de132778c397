"""Arrays and numbers from the records that NumPy and JAX pickle them as."""

import contextlib
import math
import re
from typing import Any

import numpy as np
import numpy.typing as npt

from rebuild import limits
from rebuild.containers.records import UNEXPECTED, Global, Record, describe, is_call
from rebuild.errors import CheckpointError

Array = npt.NDArray[Any]

_NUMERIC = re.compile(r"b1|[iu][1248]|f[248]")
_MULTIARRAY = ("numpy.core.multiarray", "numpy._core.multiarray")
_NUMERIC_MODULES = ("numpy.core.numeric", "numpy._core.numeric")


def as_array(value: Any, what: str) -> Array:
    """The array that a saved NumPy or JAX array, a number or a flat list of numbers holds."""
    try:
        return _decode(value)
    except (ValueError, TypeError, IndexError, OverflowError):
        raise CheckpointError(
            f"Found {describe(value)} in place of numbers for {what}.", UNEXPECTED
        ) from None


def as_float(value: Any, what: str) -> float:
    array = as_array(value, what)
    if array.size != 1 or np.isnan(array).any():
        raise CheckpointError(f"Found {describe(value)} in place of a number for {what}.", UNEXPECTED)
    return float(array.item())


def as_int(value: Any, what: str) -> int:
    number = as_float(value, what)
    if not number.is_integer() or abs(number) > 2**53:
        raise CheckpointError(f"Found {number} in place of an integer for {what}.", UNEXPECTED)
    return int(number)


def whole(array: Array, what: str) -> Array:
    """As int64, where a plain cast would make something of a fraction or a NaN."""
    if not np.all((array == np.floor(array)) & (np.abs(array, dtype=np.float64) <= 2**53)):
        raise CheckpointError(f"Found something other than integers for {what}.", UNEXPECTED)
    return array.astype(np.int64)


def as_dtype(value: Any, what: str) -> np.dtype[Any]:
    try:
        return _dtype(value)
    except (ValueError, TypeError, IndexError):
        raise CheckpointError(f"The type of {what} is not a plain numeric one.", UNEXPECTED) from None


def from_bfloat16(bits: Array) -> Array:
    """NumPy has no bfloat16, which is the upper half of a float32."""
    return np.asarray(bits.astype("<u4") << 16, "<u4").view("<f4")


def unboxed(call: Record) -> Any:
    """The Python number for a saved NumPy scalar, which as a record would count as true even if false."""
    if any(is_call(call, module, "scalar") for module in _MULTIARRAY):
        with contextlib.suppress(ValueError, TypeError, IndexError, CheckpointError):
            return _from_bytes(call.args[1], call.args[0], ()).item()
    return call


def checked_shape(shape: Any, most: int = limits.TENSOR_ELEMENTS) -> tuple[int, ...]:
    """A shape from a file, which must be a few sizes that together are within `most` elements."""
    plain = isinstance(shape, tuple | list) and len(shape) <= limits.RANK
    if not (plain and all(type(size) is int and 0 <= size < 2**63 for size in shape)):
        raise CheckpointError(f"{describe(shape)} is not a shape of at most {limits.RANK} axes.", UNEXPECTED)
    if math.prod(size or 1 for size in shape) > most:
        raise CheckpointError(f"A tensor of shape {list(shape)} is past the limit of {most:,} elements.")
    return tuple(shape)


def _decode(value: Any) -> Array:
    if isinstance(value, bool | int | float):
        return np.array(value, np.int64 if type(value) is int else None)
    if isinstance(value, list | tuple) and not any(isinstance(part, list | tuple) for part in value):
        return np.array([_decode(part).item() for part in value])
    if is_call(value, "jax._src.array", "_reconstruct_array"):
        return _from_state(*value.args[2])
    if any(is_call(value, module, "_reconstruct") for module in _MULTIARRAY):
        if value.args[0] != Global("numpy", "ndarray"):
            raise TypeError
        return _from_state(*value.state)
    if any(is_call(value, module, "_frombuffer") for module in _NUMERIC_MODULES):
        data, dtype, shape, order, *axes = value.args
        if order == "K" and axes and axes[0] is not None:
            return _from_bytes(data, dtype, shape).transpose(checked_shape(axes[0]))
        return _from_bytes(data, dtype, shape, fortran=order == "F")
    raise TypeError


def _from_state(version: Any, shape: Any, dtype: Any, fortran: Any, data: Any) -> Array:
    return _from_bytes(data, dtype, shape, bool(fortran))


def _from_bytes(data: Any, dtype: Any, shape: Any, fortran: bool = False) -> Array:
    return np.frombuffer(data, _dtype(dtype)).reshape(checked_shape(shape), order="F" if fortran else "C")


def _dtype(value: Any) -> np.dtype[Any]:
    if not is_call(value, "numpy", "dtype") or not _NUMERIC.fullmatch(value.args[0]):
        raise TypeError
    code: str = value.args[0]
    return np.dtype((">" if value.state[1] == ">" else "<") + code)
