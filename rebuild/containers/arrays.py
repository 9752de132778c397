"""Arrays and numbers from the records that NumPy and JAX pickle them as."""

import contextlib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from rebuild import limits
from rebuild.containers.records import UNEXPECTED, Global, Record, class_name, describe, is_call
from rebuild.errors import CheckpointError

Array = npt.NDArray[Any]

_NUMERIC = re.compile(r"b1|[iu][1248]|f[248]")
_MULTIARRAY = ("numpy.core.multiarray", "numpy._core.multiarray")
_NUMERIC_MODULES = ("numpy.core.numeric", "numpy._core.numeric")
_JAX_ARRAYS = ("jax._src.array._reconstruct_array", "jax._src.device_array.reconstruct_device_array")
_BFLOAT16 = Global("ml_dtypes", "bfloat16")
_MALFORMED = (ValueError, TypeError, IndexError, OverflowError)


@dataclass(frozen=True)
class Unreadable:
    """An array of numbers that cannot be decoded. It stays in view, or a bias could go missing unnoticed."""

    kind: str
    shape: tuple[int, ...] = ()

    def refuse(self, what: str) -> NoReturn:
        raise CheckpointError(
            f"The type of {what} is {self.kind}, which rebuild does not read.",
            "Save it as a plain, dense array or tensor of float32.",
        )


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose data may still be in the file."""

    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], Array]
    is_attribute: bool = False
    """Whether a module holds it as neither a parameter nor a buffer."""

    @classmethod
    def of(cls, array: Array | Unreadable, name: str) -> "LazyTensor":
        if isinstance(array, Unreadable):
            return cls(array.kind, array.shape, partial(array.refuse, f"the tensor {name}"))
        return cls(array.dtype.name, array.shape, lambda: array)


def as_array(value: Any, what: str) -> Array:
    """The array that a saved NumPy or JAX array, a number or a flat list of numbers holds."""
    array = find_array(value)
    if array is None:
        raise CheckpointError(f"Found {describe(value)} in place of numbers for {what}.", UNEXPECTED)
    if isinstance(array, Unreadable):
        array.refuse(what)
    return array


def find_array(value: Any) -> Array | Unreadable | None:
    """The array that `value` holds. None if it holds no numbers, as an array of text or objects does."""
    try:
        return _decode(value)
    except _MALFORMED:
        return None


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
    """The array as int64. A fraction or a NaN is refused, which a plain cast would turn into a number."""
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
        with contextlib.suppress(*_MALFORMED):
            if isinstance(scalar := _from_bytes(call.args[1], call.args[0], ()), np.ndarray):
                return scalar.item()
    return call


def checked_shape(shape: Any, most: int = limits.TENSOR_ELEMENTS) -> tuple[int, ...]:
    """A shape from a file, which must be a few sizes that together are within `most` elements."""
    plain = isinstance(shape, tuple | list) and len(shape) <= limits.RANK
    if not (plain and all(type(size) is int and 0 <= size < 2**63 for size in shape)):
        raise CheckpointError(f"{describe(shape)} is not a shape of at most {limits.RANK} axes.", UNEXPECTED)
    if math.prod(size or 1 for size in shape) > most:
        raise CheckpointError(f"A tensor of shape {list(shape)} is past the limit of {most:,} elements.")
    return tuple(shape)


def _decode(value: Any) -> Array | Unreadable:
    if isinstance(value, np.ndarray | Unreadable):
        return value
    if isinstance(value, LazyTensor):
        return value.read()
    if isinstance(value, bool | int | float):
        return np.array(value, np.int64 if type(value) is int else None)
    if isinstance(value, list | tuple) and all(isinstance(part, int | float | Record) for part in value):
        return np.array([as_array(part, "an item of a list").item() for part in value])
    if class_name(value) in _JAX_ARRAYS:
        return _from_state(*value.args[2])  # The arguments after it say only how JAX promotes its type.
    if any(is_call(value, module, "_reconstruct") for module in _MULTIARRAY):
        array = _from_state(*value.state)
        is_plain = value.args[0] == Global("numpy", "ndarray")
        return array if is_plain else Unreadable(describe(value.args[0]), array.shape)
    if is_call(value, "numpy.ma.core", "_mareconstruct"):
        return Unreadable(describe(value.args[0]), checked_shape(value.state[1]))
    if any(is_call(value, module, "_frombuffer") for module in _NUMERIC_MODULES):
        data, dtype, shape, order, *axes = value.args
        array = _from_bytes(data, dtype, shape, fortran=order == "F")
        if order == "K" and axes and axes[0] is not None and isinstance(array, np.ndarray):
            return array.transpose(checked_shape(axes[0]))
        return array
    raise TypeError


def _from_state(version: Any, shape: Any, dtype: Any, fortran: Any, data: Any) -> Array | Unreadable:
    return _from_bytes(data, dtype, shape, bool(fortran))


def _from_bytes(data: Any, dtype: Any, shape: Any, fortran: bool = False) -> Array | Unreadable:
    if not is_call(dtype, "numpy", "dtype"):
        raise TypeError
    code, shape = dtype.args[0], checked_shape(shape)
    if isinstance(code, Global) and code != _BFLOAT16:
        return Unreadable(describe(code), shape)
    if isinstance(code, str) and (wide := re.fullmatch(r"(c)(8|16|32)|(f)(12|16)", code)):
        return Unreadable(f"{'complex' if wide[1] else 'float'}{8 * int(code[1:])}", shape)
    if isinstance(data, str) or code == _BFLOAT16:
        limits.spend(elements=len(data) // 2)  # These are copied, for each reference to them.
    data = data.encode("latin1") if isinstance(data, str) else data  # Python 2 wrote bytes as text.
    flat = np.frombuffer(data, _ordered("u2", dtype) if code == _BFLOAT16 else _dtype(dtype))
    array = flat.reshape(shape, order="F" if fortran else "C")
    return from_bfloat16(array) if code == _BFLOAT16 else array


def _dtype(value: Any) -> np.dtype[Any]:
    if not is_call(value, "numpy", "dtype") or not _NUMERIC.fullmatch(value.args[0]):
        raise TypeError
    return _ordered(value.args[0], value)


def _ordered(code: str, saved: Record) -> np.dtype[Any]:
    return np.dtype((">" if saved.state[1] == ">" else "<") + code)
