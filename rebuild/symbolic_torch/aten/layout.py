"""The ops that move elements about: views, pads, indexing and scattering.

Among the indices of `index` and `index_put`, a mask has the type bool, and None stands for a whole axis.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rebuild import limits
from rebuild.compose import indexing
from rebuild.compose.arithmetic import choose, less
from rebuild.errors import GraphError, NoRule
from rebuild.graph.ports import Array
from rebuild.graph.values import Operand, Value, as_value, constant, gather, one_hot
from rebuild.symbolic_torch.aten.pointwise import Rule

Indices = Sequence[Value | None]

_PADDING_MODES: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_COMBINATIONS: dict[str, indexing.Combination] = {
    "sum": "sum", "add": "sum", "mean": "sum", "prod": "product", "multiply": "product", "amax": "max",
    "amin": "min",
}  # fmt: skip


def _expand(x: Value, sizes: Sequence[int], implicit: bool = False) -> Value:
    return x.broadcast(
        *(x.shape[axis] if size == -1 else size for axis, size in enumerate(sizes, -len(sizes)))
    )


def _split(x: Value, sizes: Sequence[int], dim: int = 0) -> list[Value | None]:
    ends = np.cumsum(sizes)
    return [x.slice(end - size, end, dim) if size else None for size, end in zip(sizes, ends, strict=True)]


def _pad(x: Value, widths: Sequence[int], mode: str = "constant", fill: Operand | None = None) -> Value:
    """`widths` has two numbers for the last axis, then two for the one before it, and so on."""
    pairs = list(zip(widths[::2], widths[1::2], strict=True))
    if mode == "constant":
        return indexing.pad(x, [(0, 0)] * (x.rank - len(pairs)) + pairs[::-1], 0 if fill is None else fill)
    for back, pair in enumerate(pairs, 1):
        if min(pair) < 0:
            raise NoRule(f"with a negative width in the mode {mode}")
        if max(pair) > x.shape[-back] and mode != "replicate":
            raise GraphError(f"a padding of {max(pair)} is too large for {x.type}")
        limits.spend(elements=sum(pair))
        x = indexing.take(x, np.pad(np.arange(x.shape[-back]), pair, _PADDING_MODES[mode]), x.rank - back)
    return x


def are_stored(indices: Indices) -> bool:
    return all(index is None or index.type.constant for index in indices)


def _whole_numbers(index: Value) -> Array:
    if index.array is None:
        raise NoRule("with indices that are computed from the observation")
    return index.array.astype(np.int64)


def _places(x: Value) -> Array:
    """The flat position of each element."""
    limits.spend(elements=x.size)
    return np.arange(x.size).reshape(x.shape)


def picked(array: Array, indices: Indices) -> Array:
    """`array[indices]`, for stored indices, which mean the same in NumPy as in torch."""
    key: list[Any] = []
    for index in indices:
        if index is None:
            key.append(slice(None))
        elif index.dtype != "bool":
            key.append(_whole_numbers(index))
        elif index.shape == array.shape[len(key) : len(key) + index.rank]:
            key += np.nonzero(_whole_numbers(index))
        else:
            raise GraphError(f"a mask of shape {list(index.shape)} does not fit {list(array.shape)}")
    whole = [
        size for size, part in itertools.zip_longest(array.shape, key) if not isinstance(part, np.ndarray)
    ]
    chosen = np.broadcast_shapes(*(part.shape for part in key if isinstance(part, np.ndarray)))
    limits.spend(elements=math.prod(chosen) * math.prod(whole))
    try:
        return np.asarray(array[tuple(key)])
    except IndexError as error:
        raise GraphError(str(error)) from None


def _index(x: Value, indices: Indices) -> Value:
    if are_stored(indices):
        if not (places := picked(_places(x), indices)).size:
            raise NoRule("to select nothing")
        return indexing.moved([x], lambda _: places)
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype == "bool" for index in given.values()):
        raise NoRule("with a mask, so that the result's shape depends on the data")
    first, last, place, outside = min(given), max(given), as_value(0.0), as_value(0.0)
    if len(given) <= last - first:
        raise NoRule("with computed indices on axes that are not neighbours")
    for axis, index in given.items():
        size = float(x.shape[axis])
        place = place * size + choose(less(index, 0.0), index + size, index)
        outside = outside + less(index, -size) + less(size - 1, index)
    merged = x.reshape(*x.shape[:first], -1, *x.shape[last + 1 :])
    # torch raises there. The place must be out of range too, and not in the next row or counted from the end.
    return gather(merged, choose(outside, float(merged.shape[first]), place).cast("int64"), first)


def fitted(values: Value, shape: Sequence[int]) -> Value:
    """Values to assign, broadcast to `shape`. torch drops leading axes of size one that are too many."""
    return values.reshape(*values.shape[max(values.rank - len(shape), 0) :]).broadcast(*shape)


def _index_put(x: Value, indices: Indices, values: Value, accumulate: bool = False) -> Value:
    if are_stored(indices):
        if not (targets := picked(_places(x), indices)).size:
            return x
        values = fitted(values, targets.shape)
        return (
            indexing.scatter(x, targets, values, "sum") if accumulate else indexing.assign(x, targets, values)
        )
    *whole, mask = indices
    if mask is not None and mask.dtype == "bool" and not any(whole) and not accumulate:
        rest = x.shape[len(whole) + mask.rank :]
        if x.shape[len(whole) :] == (*mask.shape, *rest) and (values.size == 1 or values.shape == rest):
            mask = mask.reshape(*mask.shape, *(1,) * len(rest))
            return choose(mask, values.reshape() if values.size == 1 else values, x)
    places = _index(constant(_places(x)), indices)
    return indexing.put(x, places, fitted(values, places.shape), accumulate)


def _index_select(x: Value, dim: int, index: Value) -> Value:
    if index.array is not None and not 0 <= index.array.min() <= index.array.max() < x.shape[dim]:
        raise GraphError(f"an index lies outside a tensor of shape {list(x.shape)}")
    return gather(x, index.cast("int64"), dim)


def _places_along(x: Value, dim: int, index: Value) -> Array:
    """The flat positions in x that `gather` reads and `scatter` writes, for a stored index."""
    grid = list(np.indices(index.shape or (1,), sparse=True))
    grid[dim] = _whole_numbers(index.with_rank(1))
    return np.asarray(_places(x.with_rank(1))[tuple(grid)])


def _gather(x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    if index.array is None:
        return indexing.take_along(x, index, dim)
    return indexing.moved([x], lambda _: _places_along(x, dim, index))


def _sent(source: Operand, index: Value) -> Value:
    """The elements that a scatter sends: one for each index."""
    sent = as_value(source)
    for axis in range(sent.rank):
        sent = sent.slice(0, index.shape[axis], axis)
    return sent


def _scatter(x: Value, dim: int, index: Value, source: Operand, reduce: str | None = None) -> Value:
    if reduce is not None:
        return _scatter_reduce(x, dim, index, source, reduce)
    sent = _sent(source, index)
    if index.array is not None:
        places = _places_along(x, dim, index)
        return indexing.assign(x, places, sent.broadcast(*places.shape))
    dim %= x.rank
    if index.shape != (*x.shape[:dim], index.shape[dim], *x.shape[dim + 1 :]):
        raise NoRule("with computed indices for a part of the tensor")
    for turn in range(index.shape[dim]):
        hit = one_hot(index.select(turn, dim).cast("int64"), x.shape[dim])
        hit = hit.transpose(*range(dim), -1, *range(dim, x.rank - 1))
        x = choose(hit, sent.slice(turn, turn + 1, dim) if sent.rank else sent, x)
    return x


def _scatter_reduce(
    x: Value, dim: int, index: Value, source: Operand, reduce: str = "sum", include_self: bool = True
) -> Value:
    targets, sent = _places_along(x, dim, index), _sent(source, index).broadcast(*index.shape)
    result = indexing.scatter(x, targets, sent, _COMBINATIONS[reduce], include_self)
    counts = np.bincount(targets.ravel(), minlength=x.size).reshape(x.shape) + include_self
    return result / np.maximum(counts, 1) if reduce == "mean" else result


def _index_reduce(x: Value, dim: int, index: Value, source: Value, *how: Any, **more: Any) -> Value:
    spread = index.reshape(-1, *(1,) * (x.rank - 1 - dim % x.rank)).broadcast(*source.shape)
    return _scatter_reduce(x, dim, spread, source, *how, **more)


_KEEP_ELEMENTS = "view _unsafe_view squeeze unsqueeze alias clone detach _to_copy copy lift_fresh_copy"

RULES: dict[str, Rule] = {
    **dict.fromkeys(_KEEP_ELEMENTS.split(), lambda x, *shape, **settings: x),
    "permute": lambda x, dims: x.transpose(*dims),
    "expand": _expand,
    "cat": lambda parts, dim=0: indexing.join(parts, dim),
    "split_with_sizes": _split,
    "pad": _pad,
    "constant_pad_nd": lambda x, widths, value=0: _pad(x, widths, fill=value),
    "index": _index,
    "index_put": _index_put,
    "index_select": _index_select,
    "embedding": lambda table, index, *for_gradients: _index_select(table, 0, index),
    "gather": _gather,
    "scatter": _scatter,
    **dict.fromkeys(("scatter_add", "scatter_reduce"), _scatter_reduce),
    "index_reduce": _index_reduce,
}
