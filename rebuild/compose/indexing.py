"""Moving elements about: padding, indexing and scattering."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from rebuild.compose.arithmetic import choose, equal, maximum, minimum, product, smallest
from rebuild.graph import values
from rebuild.graph.graph import check_size
from rebuild.graph.ports import Array, Type
from rebuild.graph.values import Operand, Value, as_value, concat, gather, one_hot, where

Combination = Literal["sum", "product", "max", "min"]


def moved(sources: Sequence[Value], move: Callable[[list[Array]], Array]) -> Value:
    """The result of any op that only copies elements of `sources` to fixed places.

    `move` is that op, in its own library. It is run on the elements' numbers, which shows where they go.
    """
    starts = np.cumsum([0, *(source.size for source in sources)])
    numbers = [start + np.arange(x.size).reshape(x.shape) for start, x in zip(starts, sources, strict=False)]
    places = np.asarray(move(numbers), np.int64)
    result: Value | None = None
    for start, source in zip(starts, sources, strict=False):
        own = (places >= start) & (places < start + source.size)
        if own.any():
            part = _taken(source, np.where(own, places - start, 0))
            result = part if result is None else where(own, part, result)
    assert result is not None
    return result


def assign(x: Value, places: Array, values: Value) -> Value:
    """x after `x.flat[places] = values`. Where a place repeats, the last value stays."""
    sources = np.full(x.shape, -1)
    sources.flat[places.ravel()] = np.arange(places.size)
    new = _taken(values, np.maximum(sources, 0))
    return new if (sources >= 0).all() else where(sources >= 0, new, x)


def _taken(x: Value, places: Array) -> Value:
    """`x.flat[places]`, axis by axis if the places form a grid."""
    coordinates = np.unravel_index(places.ravel(), x.shape) if x.rank else ()
    grid = [along[np.sort(np.unique(along, return_index=True)[1])] for along in coordinates]
    whole = np.arange(x.size).reshape(x.shape)
    if not np.array_equal(whole[np.ix_(*grid)].ravel(), places.ravel()):
        return _taken_by_rows(x, places.ravel()).reshape(*places.shape)
    for axis, indices in enumerate(grid):
        x = take(x, indices, axis)
    return x.reshape(*places.shape)


def _taken_by_rows(x: Value, places: Array) -> Value:
    """One index serves all the last axes that are taken whole, and all the first that are treated alike."""
    width = _row_width(places, x.shape)
    rows, count = places[::width] // width, x.size // width
    for outer in (math.prod(x.shape[:axis]) for axis in reversed(range(x.rank + 1))):
        if count % outer == len(rows) % outer == 0:
            each = rows.reshape(outer, -1) - np.arange(outer)[:, None] * (count // outer)
            if (each == each[0]).all():
                break
    before, after = ([size] if size > 1 else [] for size in (outer, width))
    return take(x.reshape(*before, -1, *after), each[0], len(before))


def take(x: Value, indices: Array, axis: int) -> Value:
    """`numpy.take`, for a stored vector of indices."""
    if (np.diff(indices) == 1).all():
        return x.slice(indices[0], indices[-1] + 1, axis)
    return gather(x, indices, axis)


def take_along(x: Value, indices: Value, axis: int) -> Value:
    """`numpy.take_along_axis`, for computed indices."""
    axis %= x.rank
    for other in set(range(x.rank)) - {axis}:
        x = x.slice(0, indices.shape[other], other)
    return values.take_along(x, indices.cast("int64"), axis)


def join(parts: Sequence[Value], axis: int) -> Value:
    """`concat`, but with stored infinities in a `where`, as that is where a bundle may hold them."""
    stored = np.concatenate([np.zeros(x.shape) if x.array is None else x.array for x in parts], axis)
    finite = [x if x.array is None else as_value(np.where(np.isinf(x.array), 0, x.array)) for x in parts]
    joined = concat(finite, axis)
    return where(np.isinf(stored), stored, joined) if np.isinf(stored).any() else joined


def pad(x: Value, widths: Sequence[tuple[int, int]], fill: Operand) -> Value:
    """`widths` is what to add before and after each axis. A negative width cuts."""
    fill = as_value(fill)
    for axis, (before, after) in enumerate(widths):
        x = x.slice(max(-before, 0), x.shape[axis] + min(after, 0), axis)
        first, last = (
            [fill.broadcast(*x.shape[:axis], width, *x.shape[axis + 1 :])] if width > 0 else []
            for width in (before, after)
        )
        x = join([*first, x, *last], axis)
    return x


def scatter(base: Value, targets: Array, updates: Value, how: Combination, with_base: bool = True) -> Value:
    """Combine each of `updates` into the flat position of `base` that `targets` gives for it, or none for -1.

    Without `with_base`, an element of `base` counts only if nothing is sent to it.
    """
    # Message passing sends whole rows of features, so the table of senders can be that much smaller.
    width = _row_width(targets, base.shape)
    rows, messages = targets.ravel()[::width] // width, updates.reshape(-1, width)
    counts = np.bincount(rows[rows >= 0], minlength=base.size // width)
    check_size(Type("float32", (len(counts), max(int(counts.max()), 1), width)))
    slots = np.arange(max(counts.max(), 1))
    in_order = np.argsort(np.where(rows < 0, len(counts), rows), kind="stable")
    # A row with fewer senders than the others repeats its last one.
    ranks = (np.cumsum(counts) - counts)[:, None] + np.minimum(slots, counts[:, None] - 1)
    inbox = gather(messages, in_order[np.maximum(ranks, 0)])
    is_sent = (slots < counts[:, None])[..., None]
    if how == "sum":
        combined = where(is_sent, inbox, 0.0).sum(1)
    elif how == "product":
        combined = product(where(is_sent, inbox, 1.0), 1)
    else:
        combined = inbox.max(1) if how == "max" else smallest(inbox, 1)
    old = base.reshape(-1, width)
    if with_base:
        combined = {"sum": Value.__add__, "product": Value.__mul__, "max": maximum, "min": minimum}[how](
            combined, old
        )
    return where((counts > 0)[:, None], combined, old).reshape(*base.shape)


def put(base: Value, places: Value, updates: Value, adds: bool) -> Value:
    """Set or add each of `updates` at a computed flat position. Of several that are set, the last stays."""
    hits, turns = one_hot(places.flatten().cast("int64"), base.size), np.arange(1, places.size + 1)[:, None]
    last = (hits * turns).max(0)
    sent = choose(hits if adds else equal(last, turns), updates.reshape(-1, 1), 0.0).sum(0)
    return (base.flatten() + sent if adds else choose(last, sent, base.flatten())).reshape(*base.shape)


def _row_width(targets: Array, shape: tuple[int, ...]) -> int:
    for axis in range(len(shape)):
        width = math.prod(shape[axis:])
        if targets.size % width == 0:
            rows = targets.reshape(-1, width)
            if (rows == rows[:, :1] // width * width + np.arange(width)).all():
                return width
    return 1
