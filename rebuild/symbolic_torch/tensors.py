"""torch's tensors over graph values: their types, their views, and what a write in place changes.

Every value is float32, as in `compose/arithmetic.py`, and has the tensor's whole shape.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rebuild import limits
from rebuild.compose import arithmetic, indexing
from rebuild.errors import GraphError, NoRule
from rebuild.graph.graph import check_size
from rebuild.graph.ports import Array, Type
from rebuild.graph.values import Value, constant
from rebuild.symbolic_torch.refusals import refuse, refuse_reading


class DType(enum.IntEnum):
    """The types that are followed, from the narrowest to the widest. Compiled code names them by number."""

    bool = 11
    uint8 = 0
    int32 = 3
    int64 = 4
    float32 = 6
    float64 = 7


TYPES = {dtype.value: dtype.name for dtype in DType}
_PLAIN_TYPES = {bool: "bool", int: "int64", float: "float32"}

View = Callable[[Value], Value]
Function = Callable[..., Any]
"""One of torch's functions, over tensors and plain values."""


@dataclass(frozen=True)
class Device:
    type: str


CPU = Device("cpu")
"""Where every tensor is taken to be, as after loading with `map_location="cpu"`."""


@dataclass(eq=False)
class Unknown:
    """A value that may be passed on, but not used. `text` names it or, for a message, is its wording."""

    text: str


class Fields(tuple[Any, ...]):
    """A named tuple of the code that is followed."""

    _fields: tuple[str, ...]

    @classmethod
    def of(cls, names: Iterable[str], values: Iterable[Any]) -> Fields:
        fields = cls(values)
        fields._fields = tuple(names)
        return fields


@dataclass(eq=False)
class Storage:
    """A buffer that several memories may share, so that a write to one leaves the others unknown."""

    writes: int = 0
    is_fixed: bool = False


@dataclass(eq=False)
class Memory:
    """The elements that a tensor and all its views certainly share."""

    value: Value
    dtype: str
    storage: Storage = field(default_factory=Storage)
    writes: int = 0
    """How many of the storage's writes `value` accounts for."""
    rest: Value | None = None
    """The part of a stored float64 that float32 drops."""

    def read(self) -> Value:
        if self.writes != self.storage.writes:
            refuse("changes a tensor in place, and then needs another that may or may not share its memory")
        return self.value


class Tensor:
    def __init__(self, memory: Memory, is_contiguous: bool = False) -> None:
        """`is_contiguous` is true only where that is certain."""
        self.memory, self.is_contiguous = memory, is_contiguous
        self._views: tuple[View, ...] = ()
        self._whole = self._value = memory.value

    @classmethod
    def of(cls, value: Value, dtype: str, is_contiguous: bool = False) -> Tensor:
        """A new tensor. torch may lay out a result in any order, unless it is in effect a vector."""
        value = value.cast("float32")
        if "int" in dtype and value.array is not None and np.abs(value.array).max() >= 2**24:
            raise NoRule("with an integer that float32 cannot hold")
        return cls(Memory(value, dtype), is_contiguous or value.size in (1, *value.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._value.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> str:
        return self.memory.dtype

    def axis(self, dim: int, extra: int = 0) -> int:
        """`dim`, counted from the front. `extra` is the number of axes that are being added."""
        rank = max(self.rank + extra, 1)
        if type(dim) is not int:
            raise NoRule("with an axis that is no number")
        if not -rank <= dim < rank:
            raise GraphError(f"a tensor of shape {list(self.shape)} has no axis {dim}")
        return dim % rank

    def axes(self, dims: int | Sequence[int]) -> list[int]:
        return [self.axis(dim) for dim in (dims if isinstance(dims, Sequence) else [dims])]

    def read(self) -> Value:
        if (whole := self.memory.read()) is not self._whole:
            self._whole, self._value = whole, self.viewing(whole)
        return self._value

    def numbers(self, how: str) -> Array:
        """The elements, which must be the same at every call. `how` names the call that needs them."""
        if (array := self.read().array) is None:
            refuse_reading(how)
        return array.astype(self.dtype)

    def viewing(self, whole: Value) -> Value:
        """This tensor's view, applied to any value that is laid out like its memory."""
        for view in self._views:
            whole = view(whole)
        return whole

    def view(self, view: View, stays_contiguous: bool = True) -> Tensor:
        if (value := view(self.read())) is self._value:
            return self
        if len(self._views) >= limits.NESTING:
            raise NoRule(f"on views that are nested more than {limits.NESTING} deep")
        tensor = Tensor(self.memory, self.is_contiguous and stays_contiguous)
        tensor._views, tensor._value = (*self._views, view), value
        return tensor

    def view_or_copy(self, view: View) -> Tensor:
        """A result that torch makes a view or a copy, by strides or devices that are not followed here."""
        storage = self.memory.storage
        return Tensor(Memory(view(self.read()), self.dtype, storage, storage.writes))

    def places(self) -> Array:
        """Where each element lies in the memory."""
        whole = self.memory.value
        check_size(Type("float32", whole.shape))
        numbers = self.viewing(constant(np.arange(whole.size).reshape(whole.shape)))
        return np.asarray(numbers.array, np.int64)

    def write(self, value: Value, operands: Sequence[Any] = (), places: Array | None = None) -> Tensor:
        """Set all its elements, or those at some of its `places`, to what was computed from `operands`."""
        memory, old = self.memory, self.memory.read()
        places = self.places() if places is None else places
        value = value.broadcast(*places.shape)
        is_new = np.zeros(old.size, bool)
        is_new[places] = True
        if memory.storage.is_fixed or is_new.sum() < places.size:
            raise NoRule("on a constant of the code, or on elements that repeat")
        for x in operands:
            if isinstance(x, Tensor) and x.memory.storage is memory.storage:
                theirs = x.places()
                if x.memory is not memory or (is_new[theirs].any() and not np.array_equal(theirs, places)):
                    raise NoRule("from elements that it overwrites, so that the order would matter")
        is_whole = np.array_equal(places.ravel(), np.arange(old.size))
        memory.value = value.reshape(*old.shape) if is_whole else indexing.assign(old, places, value)
        memory.storage.writes += 1
        memory.writes, memory.rest = memory.storage.writes, None
        return self


def type_of(x: Any) -> str:
    return x.dtype if isinstance(x, Tensor) else _PLAIN_TYPES[type(x)]


def named_type(code: int | None, default: str) -> str:
    if code is not None and code not in TYPES:
        raise NoRule(f"in torch's type number {code}, such as half precision")
    return default if code is None else TYPES[code]


def promoted(*operands: Any) -> str:
    """The type of a result. Tensors with no axes, and then numbers, count only in a higher category."""
    order, result = list(TYPES.values()), ""
    tiers = [(x.rank == 0 if isinstance(x, Tensor) else 2, type_of(x)) for x in operands if x is not None]
    for _, dtype in sorted(tiers, key=lambda tier: (tier[0], -order.index(tier[1]))):
        if not result or category(dtype) > category(result):
            result = dtype
    return result


def category(dtype: str) -> int:
    """Ranks truth values below integers, and those below floats."""
    return 0 if dtype == "bool" else 1 if "int" in dtype else 2


def value_of(x: Any, dtype: str | None = None) -> Value:
    """A tensor or a number, converted to `dtype` if that is given."""
    source = type_of(x)
    if isinstance(x, Tensor):
        value = x.read()
    elif dtype is None or "float" in dtype:
        value = constant(x)
    else:
        return exactly(np.array(x), dtype)
    if dtype is not None and "float" not in dtype:
        require_float32(source)
    return arithmetic.convert(value, source, dtype or source)


def converted(x: Tensor, dtype: str) -> Tensor:
    return x if dtype == x.dtype else Tensor.of(value_of(x, dtype), dtype)


def exactly(array: Array, dtype: str) -> Value:
    """Plain numbers as integers or truth values, unless the type cannot hold them."""
    converted = array.astype(dtype)
    if dtype != "bool" and not np.array_equal(converted, np.trunc(array)):
        raise NoRule(f"with a number that {dtype} cannot hold")
    return arithmetic.stored(converted)


def require_float32(dtype: str) -> None:
    """Refuse float64 at a step with jumps, where float32 could fall on the other side."""
    if dtype == "float64":
        raise NoRule("in float64")
