"""Typed values, with which a reader writes a forward pass for one sample.

A wrong shape raises GraphError on the line that caused it. Axes may be negative, operands broadcast as in
NumPy and may be arrays or numbers, and whatever does not depend on an input is computed on the spot.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, cast

import numpy as np

from rebuild import limits
from rebuild.errors import GraphError
from rebuild.graph import ops, reference
from rebuild.graph.graph import check_size
from rebuild.graph.ports import Array, DType, Type

_serials = itertools.count()
_BATCH_AXIS = 1
"""Code that is followed for a batch of one has one axis more than a graph may keep."""


@dataclass(eq=False, repr=False)
class Value:
    """An input (no op, no array), a constant (an array) or the result of an op."""

    type: Type
    op: ops.Op | None = None
    operands: tuple[Value, ...] = ()
    array: Array | None = None
    label: str = ""
    """The preferred name in the finished graph, which is numbered if it is taken."""
    name: str = ""
    """The name that it has in the graph from which `Builder.call` took it."""
    serial: int = field(default_factory=lambda: next(_serials))

    # NumPy must leave `array + value` to our reflected operators.
    __array_ufunc__ = None

    def __repr__(self) -> str:
        return f"Value({self.type})"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return self.type.rank

    @property
    def size(self) -> int:
        return self.type.size

    @property
    def before_reshape(self) -> Value:
        return self.operands[0] if isinstance(self.op, ops.Reshape) else self

    def __add__(self, other: Operand) -> Value:
        return elementwise(ops.Add, self, other)

    def __radd__(self, other: Operand) -> Value:
        return elementwise(ops.Add, other, self)

    def __sub__(self, other: Operand) -> Value:
        return elementwise(ops.Sub, self, other)

    def __rsub__(self, other: Operand) -> Value:
        return elementwise(ops.Sub, other, self)

    def __mul__(self, other: Operand) -> Value:
        return elementwise(ops.Mul, self, other)

    def __rmul__(self, other: Operand) -> Value:
        return elementwise(ops.Mul, other, self)

    def __truediv__(self, other: Operand) -> Value:
        return elementwise(ops.Div, self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return elementwise(ops.Div, other, self)

    def __neg__(self) -> Value:
        return self * -1.0

    def cast(self, to: Literal["float32", "int64", "bool"]) -> Value:
        return self if self.dtype == to else apply(ops.Cast, self, to=to)

    def reshape(self, *shape: int) -> Value:
        """The same elements in this shape, of which one size may be -1."""
        known = math.prod(int(size) for size in shape if size != -1)
        shape = tuple(self.size // max(known, 1) if size == -1 else int(size) for size in shape)
        source = self.before_reshape
        if shape == self.shape:
            return self
        return source if shape == source.shape else apply(ops.Reshape, source, shape=shape)

    def with_rank(self, rank: int) -> Value:
        return self.reshape(*(1,) * (rank - self.rank), *self.shape)

    def flatten(self, start: int = 0) -> Value:
        """Merge the axes from `start` on into one."""
        return self.reshape(*self.shape[:start], -1)

    def transpose(self, *axes: int) -> Value:
        axes = tuple(self._axis(axis) for axis in axes)
        if sorted(axes) == list(range(self.rank)):
            if isinstance(self.op, ops.Transpose):
                return self.operands[0].transpose(*(self.op.axes[axis] for axis in axes))
            if list(axes) == sorted(axes):
                return self
        return apply(ops.Transpose, self, axes=axes)

    def slice(self, start: int, stop: int, axis: int = -1) -> Value:
        axis = self._axis(axis)
        if (start, stop) == (0, self.shape[axis]):
            return self
        return apply(ops.Slice, self, axis=axis, start=int(start), stop=int(stop))

    def select(self, index: int, axis: int = 0) -> Value:
        """One position along `axis`, which is removed."""
        axis = self._axis(axis)
        return self.slice(index, index + 1, axis).reshape(*self.shape[:axis], *self.shape[axis + 1 :])

    def split(self, sizes: Sequence[int], axis: int = -1) -> list[Value]:
        if sum(sizes) != self.shape[self._axis(axis)]:
            raise GraphError(f"cannot split {self.type} into parts that add up to {sum(sizes)}")
        ends = itertools.accumulate(sizes)
        return [self.slice(end - size, end, axis) for size, end in zip(sizes, ends, strict=True)]

    def chunk(self, count: int, axis: int = -1) -> list[Value]:
        """`count` equal parts."""
        return self.split([self.shape[self._axis(axis)] // count] * count, axis)

    def broadcast(self, *shape: int) -> Value:
        if shape == self.shape:
            return self
        return apply(ops.Broadcast, self.with_rank(len(shape)), shape=tuple(map(int, shape)))

    def clip(self, low: Operand, high: Operand) -> Value:
        return apply(ops.Clip, self, low, high)

    def sum(self, axis: int = -1, keepdims: bool = False) -> Value:
        return self._reduce(ops.ReduceSum, axis, keepdims)

    def mean(self, axis: int = -1, keepdims: bool = False) -> Value:
        return self.sum(axis, keepdims) / self.shape[axis]

    def max(self, axis: int = -1, keepdims: bool = False) -> Value:
        return self._reduce(ops.ReduceMax, axis, keepdims)

    def argmax(self, axis: int = -1, keepdims: bool = False) -> Value:
        return self._reduce(ops.Argmax, axis, keepdims)

    def softmax(self, axis: int = -1) -> Value:
        return apply(ops.Softmax, self, axis=self._axis(axis))

    def _reduce(self, op: Any, axis: int, keepdims: bool) -> Value:
        axis = self._axis(axis)
        result = apply(op, self, axis=axis)
        return result.reshape(*self.shape[:axis], 1, *self.shape[axis + 1 :]) if keepdims else result

    def _axis(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank:
            raise GraphError(f"{self.type} has no axis {axis}")
        return int(axis) % self.rank


Operand = Value | Array | float


def constant(array: Any, label: str = "", dtype: DType = "float32") -> Value:
    """A stored tensor. `label` names it in the bundle and in generated code."""
    type = Type(dtype, np.shape(array), constant=True)
    check_size(type, _BATCH_AXIS)
    limits.spend(elements=type.size)
    with np.errstate(over="ignore", invalid="ignore"):
        return Value(type, array=np.asarray(array, dtype, order="C"), label=label)


def as_value(operand: Operand) -> Value:
    """A number or an array becomes a float32 constant, except that a bool array stays bool."""
    if isinstance(operand, Value):
        return operand
    return constant(operand, dtype="bool" if np.asarray(operand).dtype == bool else "float32")


def apply(op: type[ops.Op], *operands: Operand, **attributes: Any) -> Value:
    """The result of any op, with operands and attributes exactly as its definition wants them."""
    limits.spend(nodes=1)
    for name, number in attributes.items():
        if isinstance(number, float) and not abs(number) <= ops.LARGEST_SETTING:
            raise GraphError(f"its {name}, {number}, is no finite float32").within(op.kind())
    node = op(name="", inputs=(), **attributes)
    values = tuple(map(as_value, operands))
    folds = all(value.type.constant for value in values)
    # To fold an op, its first operand plays a batch of one sample.
    batched = [folds and (index == 0 or op is ops.Concat) for index in range(len(values))]
    types = [v.type._replace(constant=False) if b else v.type for v, b in zip(values, batched, strict=True)]
    try:
        result = node.result_type(*types)
        check_size(result, _BATCH_AXIS)
    except GraphError as error:
        raise error.within(op.kind()) from None
    if not folds:
        return Value(result, node, values)
    arrays = [cast(Array, v.array)[None if b else ...] for v, b in zip(values, batched, strict=True)]
    return constant(reference.portable(node, arrays, types, 1)[0], values[0].label, result.dtype)


def computed(value: Value) -> Value:
    """`value` with a batch axis, even if it is a constant."""
    if not value.type.constant:
        return value
    op = ops.Broadcast(name="", inputs=(), shape=value.shape)
    return Value(Type(value.dtype, value.shape), op, (value,))


def elementwise(op: type[ops.Op], *operands: Operand) -> Value:
    """An op whose operands broadcast against each other: arithmetic, comparisons, `where`, `matmul`."""
    values = [as_value(operand) for operand in operands]
    rank = max(value.rank for value in values)
    folds = all(value.type.constant for value in values)
    return apply(op, *(v.with_rank(rank) if folds or not v.type.constant else v for v in values))


def where(condition: Operand, a: Operand, b: Operand) -> Value:
    return elementwise(ops.Where, condition, a, b)


def matmul(a: Operand, b: Operand) -> Value:
    """The product of [..., m, k] and [..., k, n]."""
    return elementwise(ops.Matmul, a, b)


def concat(parts: Sequence[Operand], axis: int = -1) -> Value:
    values = [as_value(part) for part in parts]
    if not values:
        raise GraphError("there is nothing to join").within("concat")
    if len(values) == 1:
        return values[0]
    if not all(value.type.constant for value in values):
        values = [computed(value) for value in values]
    return apply(ops.Concat, *values, axis=values[0]._axis(axis))


def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    """Join along a new axis."""
    axis %= parts[0].rank + 1
    return concat([part.reshape(*part.shape[:axis], 1, *part.shape[axis:]) for part in parts], axis)


def gather(x: Operand, indices: Value | Array | Sequence[int], axis: int = 0) -> Value:
    """`numpy.take`, for a float32 x and indices that are not negative."""
    x = as_value(x)
    indices = indices if isinstance(indices, Value) else constant(indices, "indices", "int64")
    axis = x._axis(axis)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if indices.type.constant:
        taken = apply(ops.Gather, x, indices.flatten(), axis=axis)
    elif x.type.constant and axis == 0:
        taken = apply(ops.Gather, x, indices, axis=0)
    else:
        taken = take_along(x, indices.reshape(*(1,) * axis, -1, *(1,) * len(after)), axis)
    return taken.reshape(*before, *indices.shape, *after)


def take_along(x: Value, indices: Value, axis: int) -> Value:
    """`numpy.take_along_axis`, for a float32 x and int64 indices that are not negative."""
    if x.array is not None and (infinite := np.isinf(x.array)).any():
        # A bundle may hold infinities in a `where`, but not in a `broadcast`.
        x = where(infinite, x, computed(constant(np.where(infinite, 0, x.array))))
    return apply(ops.TakeAlong, computed(x), computed(indices), axis=x._axis(axis))


def one_hot(indices: Value, depth: int) -> Value:
    return apply(ops.OneHot, indices, depth=int(depth))


def sources_of(results: Sequence[Value], boundary: Collection[Value] = ()) -> set[Value]:
    """The results and all that they are computed from, as far back as `boundary`."""
    seen, pending = set(), list(results)
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            pending += () if value in boundary else value.operands
    return seen
