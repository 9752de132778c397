"""Strided views of C arrays, and the loops that walk them. Slicing or transposing one costs nothing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rebuild.graph.ports import Array

WIDEST_VECTOR = 16
"""In floats. Weights and scratch are padded to it, so that one layout serves every chip."""

_COUNTERS = ("i", "j", "k", "l", "m", "n", "o", "q", "r", "s")


@dataclass(frozen=True, eq=False)
class View:
    """Element [i, j, ...] is `base[offset + i * strides[0] + j * strides[1] + ...]`."""

    base: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    is_int: bool = False
    """Indices are int32_t. All else is float, bools and bytes included."""
    stored: Array | None = None
    """The contents of `base`, if it is a constant."""
    original: str = ""
    """The constant of which `base` is a copy in RAM, on AVR. Elsewhere the two are the same memory."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def pointer(self) -> str:
        return Cursor(self, "").pointer

    @property
    def step(self) -> int:
        """The stride of the last axis that has several elements."""
        return next((stride for _, stride in reversed(self._long_axes())), 1)

    @property
    def is_contiguous(self) -> bool:
        return self._long_axes() == replace(self, strides=row_major(self.shape))._long_axes()

    @property
    def is_channels_last(self) -> bool:
        """Whether an image, [..., channels, height, width], has the channels of a pixel side by side."""
        return self.rank >= 3 and self.shape[-3] > 1 and self.strides[-3] == 1

    @property
    def is_half(self) -> bool:
        return self.stored is not None and self.stored.dtype == np.float16

    @property
    def is_in_flash(self) -> bool:
        return self.stored is not None and not self.original

    def uncopied(self) -> "View":
        """The view of a constant where it is stored, for code that can read it there: see kernels/flash.h."""
        return replace(self, base=self.original or self.base, original="")

    def reshaped(self, shape: tuple[int, ...]) -> "View | None":
        """The same elements in this shape, or None if that takes a copy."""
        if self.is_contiguous:
            return replace(self, shape=shape, strides=row_major(shape))
        # Each new axis must lie within one run of evenly spaced elements.
        runs, strides, left, stride = merged([self])[0]._long_axes(), [], 1, 0
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return replace(self, shape=shape, strides=tuple(reversed(strides)))

    def transposed(self, axes: Sequence[int]) -> "View":
        shape, strides = tuple(self.shape[axis] for axis in axes), tuple(self.strides[axis] for axis in axes)
        return replace(self, shape=shape, strides=strides)

    def moved(self, axis: int, to: int) -> "View":
        axes = list(range(self.rank))
        axes.insert(to % self.rank, axes.pop(axis))
        return self.transposed(axes)

    def sliced(self, axis: int, start: int, stop: int) -> "View":
        shape = list(self.shape)
        shape[axis] = stop - start
        return replace(self, shape=tuple(shape), offset=self.offset + start * self.strides[axis])

    def split(self, axis: int, parts: int) -> "View":
        """The view with `axis`, which is not negative, as two axes: which part, and where in that part."""
        size, stride = self.shape[axis] // parts, self.strides[axis]
        return replace(
            self,
            shape=(*self.shape[:axis], parts, size, *self.shape[axis + 1 :]),
            strides=(*self.strides[:axis], size * stride, stride, *self.strides[axis + 1 :]),
        )

    def broadcast(self, shape: tuple[int, ...]) -> "View":
        own = (stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(*(0,) * (len(shape) - self.rank), *own))

    def outer(self, inner_axes: int = 1) -> "View":
        """The first element of each block of the last axes."""
        kept = self.rank - inner_axes
        return replace(self, shape=self.shape[:kept], strides=self.strides[:kept])

    def memory_order(self) -> list[int]:
        """The axes, from the longest stride to the shortest."""
        return sorted(range(self.rank), key=lambda axis: -self.strides[axis])

    def single_value(self) -> float | None:
        """The number that every element is known to be."""
        if self.stored is None or not (self.stored == self.stored.flat[0]).all():
            return None
        return float(self.stored.flat[0])

    def _long_axes(self) -> list[tuple[int, int]]:
        return [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size > 1]


@dataclass(frozen=True)
class Cursor:
    """Where a view is inside a loop."""

    view: View
    index: str
    step: int = 1
    """The stride of the row that starts here."""

    @property
    def pointer(self) -> str:
        return " + ".join(filter(None, [self.view.base, self._position()]))

    @property
    def element(self) -> str:
        if self.view.stored is not None:
            pointer = replace(self, view=self.view.uncopied()).pointer
            return f"stored_{'int' if self.view.is_int else 'float'}({pointer})"
        return f"{self.view.base}[{self._position() or 0}]"

    def _position(self) -> str:
        return " + ".join(filter(None, [self.index, str(self.view.offset or "")]))


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def padded(count: int) -> int:
    return -(-count // WIDEST_VECTOR) * WIDEST_VECTOR


def inverse(axes: Sequence[int]) -> list[int]:
    return [int(axis) for axis in np.argsort(axes)]


def merged(views: Sequence[View]) -> list[View]:
    """Views of one shape, with as few axes as keep the order of their elements, and at least one."""
    sizes: list[int] = []
    steps: list[list[int]] = []
    for axis, size in enumerate(views[0].shape):
        strides = [view.strides[axis] for view in views]
        if size == 1:
            continue
        if sizes and steps[-1] == [size * stride for stride in strides]:
            sizes[-1], steps[-1] = sizes[-1] * size, strides
        else:
            sizes.append(size)
            steps.append(strides)
    sizes, steps = sizes or [1], steps or [[1] * len(views)]
    return [
        replace(view, shape=tuple(sizes), strides=tuple(step[which] for step in steps))
        for which, view in enumerate(views)
    ]


def row_loops(views: Sequence[View], statement: Callable[..., str]) -> list[str]:
    """Like `loops`, for each row. The views must have one shape but for their last axis."""

    def for_rows(*places: Cursor) -> str:
        rows = (replace(place, step=view.strides[-1]) for place, view in zip(places, views, strict=True))
        return statement(*rows)

    return loops([view.outer() for view in views], for_rows)


def loops(views: Sequence[View], statement: Callable[..., str]) -> list[str]:
    """Lines that run `statement(*places)` for each element of views of one shape, in row-major order."""
    views = merged(views)
    axes = list(zip(_COUNTERS, views[0].shape, strict=False)) if views[0].size > 1 else []

    def place(view: View) -> Cursor:
        terms = zip((counter for counter, _ in axes), view.strides, strict=False)
        return Cursor(view, " + ".join(i if step == 1 else f"{i} * {step}" for i, step in terms if step))

    lines = [*(f"for (int {i} = 0; {i} < {size}; {i}++)" for i, size in axes), statement(*map(place, views))]
    return ["    " * depth + line for depth, line in enumerate(lines)]
