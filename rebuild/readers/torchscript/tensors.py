"""torch's tensors over graph values: their types, their views, and what a write in place changes.

Every value is float32, as in `compose/arithmetic.py`, and has the tensor's whole shape.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rebuild import limits
from rebuild.compose import arithmetic, indexing
from rebuild.errors import GraphError, NoRule
from rebuild.graph.graph import check_size
from rebuild.graph.ports import Array, Type
from rebuild.graph.values import Value, constant
from rebuild.readers.torchscript.refusals import refuse, refuse_reading

TYPES = {11: "bool", 0: "uint8", 3: "int32", 4: "int64", 6: "float32", 7: "float64"}
"""By torch's number for each, from the narrowest to the widest."""
_NUMBERS = {bool: "bool", int: "int64", float: "float32"}

View = Callable[[Value], Value]


@dataclass(eq=False)
class Storage:
    """What several memories may have in common, so that a write to one leaves the others unknown."""

    writes: int = 0
    is_fixed: bool = False


@dataclass(eq=False)
class Memory:
    """The elements that a tensor and all its views certainly share."""

    value: Value
    dtype: str
    storage: Storage = field(default_factory=Storage)
    writes: int = 0
    """Those of the storage that `value` accounts for."""
    rest: Value | None = None
    """What float32 drops of a stored float64."""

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
        """A new one. torch may lay out a result in any order, unless it is in effect a vector."""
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

    def read(self) -> Value:
        if (whole := self.memory.read()) is not self._whole:
            self._whole, self._value = whole, self.viewing(whole)
        return self._value

    def numbers(self, how: str) -> Array:
        """Its elements, which must be the same at every call. `how` names what needs them."""
        if (array := self.read().array) is None:
            refuse_reading(how)
        return array.astype(self.dtype)

    def viewing(self, whole: Value) -> Value:
        """Its part of anything that is laid out like its memory."""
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
        """For where torch chooses between the two, by strides or devices that are not followed here."""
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
        sources = np.arange(old.size)
        sources[places.ravel()] = old.size + np.arange(places.size)
        is_new = sources >= old.size
        if memory.storage.is_fixed or is_new.sum() < places.size:
            raise NoRule("on a constant of the code, or on elements that repeat")
        for x in operands:
            if isinstance(x, Tensor) and x.memory.storage is memory.storage:
                theirs = x.places()
                if x.memory is not memory or (is_new[theirs].any() and not np.array_equal(theirs, places)):
                    raise NoRule("from elements that it overwrites, so that the order would matter")
        if np.array_equal(sources, old.size + np.arange(old.size)):
            memory.value = value.reshape(*old.shape)
        else:
            memory.value = indexing.moved([old, value], lambda _: sources.reshape(old.shape))
        memory.storage.writes += 1
        memory.writes, memory.rest = memory.storage.writes, None
        return self


def type_of(x: Any) -> str:
    return x.dtype if isinstance(x, Tensor) else _NUMBERS[type(x)]


def named_type(code: int | None, default: str) -> str:
    if code is not None and code not in TYPES:
        raise NoRule(f"in torch's type number {code}, such as half precision")
    return default if code is None else TYPES[code]


def promoted(*operands: Any) -> str:
    """The type of a result. Tensors with no axes, and then numbers, count only if of a higher kind."""
    order, result = list(TYPES.values()), ""
    tiers = [(x.rank == 0 if isinstance(x, Tensor) else 2, type_of(x)) for x in operands if x is not None]
    for _, dtype in sorted(tiers, key=lambda it: (it[0], -order.index(it[1]))):
        if not result or kind(dtype) > kind(result):
            result = dtype
    return result


def kind(dtype: str) -> int:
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


def exactly(array: Array, dtype: str) -> Value:
    """Plain numbers as integers or truth values."""
    converted = array.astype(dtype)
    if dtype != "bool" and not np.array_equal(converted, np.trunc(array)):
        raise NoRule(f"with a number that {dtype} cannot hold")
    return arithmetic.stored(converted)


def require_float32(dtype: str) -> None:
    """For a step with jumps, where float32 could fall on the other side."""
    if dtype == "float64":
        raise NoRule("in float64")
