"""The operators that make tensors or move elements. Stored ones stay arrays, as shape arithmetic needs."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rebuild.compose import indexing
from rebuild.compose.arithmetic import choose, equal, less
from rebuild.errors import GraphError, NoRule
from rebuild.graph import ops
from rebuild.graph.graph import check_size
from rebuild.graph.ports import Array, Type
from rebuild.graph.values import Value, gather, one_hot
from rebuild.readers.onnx.rules import Data, Node, admit, as_float, axes_in, axis_in, rule, stored

_layout = functools.partial(rule, takes_data=True)


# New tensors


@_layout("Constant")
def _constant(
    value: Any = None, value_float: Any = None, value_floats: Any = None, value_int: Any = None,
    value_ints: Any = None,
) -> Array:  # fmt: skip
    types = (None, np.float32, np.float32, np.int64, np.int64)
    given = zip((value, value_float, value_floats, value_int, value_ints), types, strict=True)
    (array,) = (np.asarray(content, dtype) for content, dtype in given if content is not None)
    return array


@_layout("ConstantOfShape")
def _filled(sizes: Data, *, value: Array | None = None) -> Data:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return _expand(fill, stored(sizes, "shape").tolist())


@_layout("Range")
def _range(*limits: Data) -> Array:
    start, stop, step = (stored(limit, "limits").item() for limit in limits)
    admit([count := max(math.ceil((stop - start) / step), 0)])
    return np.asarray(start + np.arange(count) * step)


@_layout("Shape")
def _shape(x: Data, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@_layout("Size")
def _size(x: Data) -> Array:
    return np.array(x.size)


@_layout("RandomNormalLike", "RandomUniformLike")
def _noise(
    x: Data, *, mean: Any = 0, scale: Any = 0, low: Any = 0, high: Any = 0, seed: Any = 0, dtype: Any = 0
) -> Value:
    """A sampled action has been refused by now, so only the shape of the noise is used."""
    check_size(type := Type("float32", x.shape))
    return Value(type)


@_layout("Identity")
def _identity(x: Data) -> Data:
    return x


@_layout("Dropout")
def _dropout(x: Data, ratio: Any = None, training_mode: Data | None = None, *, seed: int = 0) -> Data:
    if training_mode is not None and stored(training_mode, "mode").any():
        raise NoRule("in training mode, where it is random")
    return x


# The same elements in another shape


def _reshaped(x: Data, shape: Sequence[int]) -> Data:
    if min(shape, default=0) < -1 or list(shape).count(-1) > 1:
        raise GraphError(f"{list(shape)} is no shape")
    return x.reshape(*shape) if isinstance(x, Value) else x.reshape(shape)


@_layout("Reshape")
def _reshape(x: Data, shape: list[int], *, allowzero: int = 0) -> Data:
    return _reshaped(x, [size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape)])


@_layout("Flatten")
def _flatten(x: Data, *, axis: int) -> Data:
    axis = axis if axis == len(x.shape) else axis_in(len(x.shape), axis)
    return _reshaped(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@_layout("Squeeze")
def _squeeze(x: Data, axes: list[int] | None = None) -> Data:
    if axes == []:
        raise NoRule("with an empty list of axes, on which runtimes disagree")
    gone = axes_in(len(x.shape), axes) if axes else [axis for axis, size in enumerate(x.shape) if size == 1]
    return _reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


@_layout("Unsqueeze")
def _unsqueeze(x: Data, axes: list[int]) -> Data:
    rank, sizes = len(x.shape) + len(axes), iter(x.shape)
    new = set(axes_in(rank, axes))
    return _reshaped(x, [1 if axis in new else next(sizes) for axis in range(rank)])


@_layout("Transpose")
def _transpose(x: Data, *, perm: list[int] | None = None) -> Data:
    return x.transpose(*(range(len(x.shape))[::-1] if perm is None else perm))


# Parts, and wholes made of parts


def taken(x: Data, places: range | Array, axis: int) -> Data:
    shape = (*x.shape[:axis], len(places), *x.shape[axis + 1 :])
    if isinstance(places, range) and places.step == 1 and places:
        start, stop = places.start, places.stop
        if isinstance(x, Value):
            return x.slice(start, stop, axis)
        return x[(slice(None),) * axis + (slice(start, stop),)]
    admit(shape)
    if not isinstance(x, Value):
        return np.take(x, np.asarray(places, np.int64), axis)
    return indexing.take(x, np.asarray(places), axis) if len(places) else np.zeros(shape)


@_layout("Slice")
def _slice(
    x: Data, starts: list[int], ends: list[int], axes: list[int] | None = None, steps: list[int] | None = None
) -> Data:
    axes = axes_in(len(x.shape), range(len(starts)) if axes is None else axes)
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        size = x.shape[axis]
        if step < 0 and end >= 2**31 - 1:
            raise NoRule("backwards to the largest integer, on which runtimes disagree")
        start, end = (index + size if index < 0 else index for index in (start, end))
        lowest, highest = (-1, size - 1) if step < 0 else (0, size)
        x = taken(x, range(min(max(start, 0), highest), min(max(end, lowest), highest), step), axis)
    return x


@_layout("Split")
def _split(
    x: Data, split: list[int] | None = None, *, axis: int, node: Node, num_outputs: int | None = None
) -> list[Data]:
    axis = axis_in(len(x.shape), axis)
    size, count = x.shape[axis], node.outputs
    each = -(-size // count) if num_outputs else size // count
    sizes = split or [each] * (count - 1) + [size - each * (count - 1) if num_outputs else each]
    if (sum(sizes), len(sizes), num_outputs or count) != (size, count, count) or min(sizes) < 0:
        raise GraphError(f"{size} elements cannot be split into these {count} parts")
    return [taken(x, range(*ends), axis) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@_layout("Concat")
def _concat(*parts: Data, axis: int) -> Data:
    filled = [x for x in parts if x.size] or [parts[0]]
    axis = axis_in(len(filled[0].shape), axis)
    admit([sum(x.size for x in filled)])
    if any(isinstance(x, Value) for x in filled):
        if len({(x.shape[:axis], x.shape[axis + 1 :], len(x.shape)) for x in filled}) > 1:
            raise GraphError(f"its inputs differ in more than axis {axis}")
        return indexing.join(list(map(as_float, filled)), axis)
    return np.concatenate([np.asarray(x) for x in (filled if filled[0].size else parts)], axis)


@_layout("Expand")
def _expand(x: Data, shape: list[int]) -> Data:
    admit(shape)
    admit(whole := np.broadcast_shapes(x.shape, tuple(shape)))
    return x.broadcast(*whole) if isinstance(x, Value) else np.broadcast_to(x, whole)


@_layout("Tile")
def _tile(x: Data, repeats: list[int]) -> Data:
    admit([size * count for size, count in zip(x.shape, repeats, strict=True)])
    for axis, count in enumerate(repeats):
        x = taken(x, np.tile(np.arange(x.shape[axis]), count), axis)
    return x


@_layout("Pad")
def _pad(x: Data, pads: list[int], value: Any = None, axes: list[int] | None = None, *, mode: Any) -> Data:
    rank = len(x.shape)
    axes = axes_in(rank, range(rank) if axes is None else axes)
    given = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    widths = [given.get(axis, (0, 0)) for axis in range(rank)]
    added = (max(before, 0) + max(after, 0) for before, after in widths)
    admit([size + more for size, more in zip(x.shape, added, strict=True)])
    if mode == "constant":
        fill = as_float(value if isinstance(value, Value) else np.asarray(0 if value is None else value))
        return indexing.pad(as_float(x), widths, fill.reshape())
    if mode not in ("edge", "reflect", "wrap") or min(pads) < 0:
        raise NoRule(f"with mode={mode!r} and these pads")
    for axis, width in enumerate(widths):
        x = taken(x, np.pad(np.arange(x.shape[axis]), width, mode), axis)
    return x


# Indexing


def _positions(indices: Array, size: int) -> Array:
    if indices.size and not -size <= indices.min() <= indices.max() < size:
        raise GraphError(f"an index is out of range for {size} elements")
    return np.where(indices < 0, indices.astype(np.int64) + size, indices)


def _from_the_start(indices: Value, size: int) -> Value:
    """A negative index counts from the end."""
    source = indices.before_reshape
    if isinstance(source.op, ops.Cast) and isinstance(source.operands[0].before_reshape.op, ops.Argmax):
        return indices
    return choose(less(indices, 0.0), indices + size, indices)


def _moved(sources: Sequence[Data], move: Callable[[list[Array]], Array]) -> Data:
    admit([sum(x.size for x in sources)])
    if any(isinstance(x, Value) for x in sources):
        return indexing.moved(list(map(as_float, sources)), move)
    return move([np.array(x) for x in sources])


@_layout("Gather")
def _gather(x: Data, indices: Data, *, axis: int) -> Data:
    axis = axis_in(len(x.shape), axis)
    if isinstance(indices, Value):
        return gather(as_float(x), _from_the_start(indices, x.shape[axis]).cast("int64"), axis)
    picked = taken(x, _positions(indices, x.shape[axis]).ravel(), axis)
    return _reshaped(picked, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@_layout("GatherElements")
def _gather_elements(x: Data, indices: Data, *, axis: int) -> Data:
    axis = axis_in(len(x.shape), axis)
    if isinstance(indices, Value):
        return indexing.take_along(as_float(x), _from_the_start(indices, x.shape[axis]), axis)
    places = _places_along(x, indices, axis)
    return _moved([x], lambda arrays: arrays[0][places])


def _places_along(x: Data, indices: Array, axis: int) -> tuple[Array, ...]:
    admit(indices.shape)
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[axis] = _positions(indices, x.shape[axis])
    return tuple(places)


@_layout("ScatterElements")
def _scatter_elements(x: Data, indices: Data, updates: Data, *, axis: int) -> Data:
    return _assigned(x, _places_along(x, stored(indices, "indices"), axis_in(len(x.shape), axis)), updates)


@_layout("ScatterND")
def _scatter(x: Data, indices: Data, updates: Data) -> Data:
    columns = np.moveaxis(stored(indices, "indices"), -1, 0)
    places = tuple(_positions(column, x.shape[axis]) for axis, column in enumerate(columns))
    return _assigned(x, places, updates)


def _assigned(x: Data, places: tuple[Array, ...], updates: Data) -> Data:
    """x with `updates` at `places`. torch exports an assignment to a slice as such a scatter."""
    flat = np.ravel_multi_index(places, x.shape[: len(places)])
    if np.unique(flat).size < flat.size or updates.shape != (*flat.shape, *x.shape[len(places) :]):
        raise NoRule("unless each update has a place of its own")

    def assign(arrays: list[Array]) -> Array:
        arrays[0][places] = arrays[1]
        return arrays[0]

    return _moved([x, updates], assign)


@_layout("Trilu")
def _triangle(x: Data, diagonal: Data | None = None, *, upper: int) -> Value:
    admit(x.shape)
    rows, columns = np.indices(x.shape[-2:], sparse=True)
    offset = 0 if diagonal is None else stored(diagonal, "diagonal").item()
    return choose(as_float(columns - rows >= offset if upper else columns - rows <= offset), as_float(x), 0.0)


@_layout("OneHot")
def _one_hot(indices: Data, depth: Data, values: Data, *, axis: int, node: Node) -> Value:
    size, rank = int(stored(depth, "depth").item()), len(indices.shape)
    admit([*indices.shape, size])
    whole = as_float(indices) if node.is_integer else as_float(indices).cast("int64").cast("float32")
    if node.opset < 11:
        # Runtimes disagree on a negative index here, and this makes one an error.
        hot = one_hot(whole.cast("int64"), size)
    else:
        hot = equal(_from_the_start(whole, size).reshape(*whole.shape, 1), np.arange(size))
    off, on = (as_float(values).select(index) for index in range(2))
    axis = axis_in(rank + 1, axis)
    return choose(hot, on, off).transpose(*range(axis), rank, *range(axis, rank))
