"""ATen's indexing ops. A rule takes the node, then the op's own arguments, with tensors for constants."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from rebuild.compose import indexing, layers
from rebuild.compose.arithmetic import choose, less
from rebuild.errors import NoRule
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, as_value, gather, matmul, one_hot
from rebuild.passes.simplify import are_alike
from rebuild.tracing.torch.rules import as_operand

aten = torch.ops.aten


def stand_in(node: Any) -> torch.Tensor:
    """Zeros of the shape and type of a node's result."""
    example = node.meta["val"]
    return torch.zeros(example.shape, dtype=example.dtype, device=example.device)


def _numbers(shape: Sequence[int]) -> torch.Tensor:
    return torch.arange(int(np.prod(shape))).reshape(tuple(shape))


def _on_cpu(argument: Any) -> Any:
    return fx.node.map_aggregate(argument, lambda item: item.cpu() if torch.is_tensor(item) else item)


def _require_fixed(*indices: Any) -> None:
    if any(isinstance(index, Value) for index in tree_leaves(indices)):
        raise NoRule("with indices that are computed from the observation")


def _moving(*positions: int) -> Callable[..., Value]:
    """The rule for an op that copies elements of the arguments at `positions` to fixed places."""

    def rule(node: Any, *args: Any, **kwargs: Any) -> Value:
        _require_fixed([arg for position, arg in enumerate(args) if position not in positions], kwargs)

        def move(numbers: list[Array]) -> Array:
            given = list(_on_cpu(args))
            for position, array in zip(positions, numbers, strict=True):
                given[position] = torch.tensor(array, dtype=torch.float64)
            places: Array = node.target(*given, **kwargs).numpy()
            return places

        return indexing.moved([as_operand(args[position]) for position in positions], move)

    return rule


_move, _move_two = _moving(0), _moving(0, 1)


def _as_strided(move: Callable[..., Value], node: Any, *args: Any) -> Value:
    example = node.args[0].meta["val"]
    if not example.is_contiguous() or example.storage_offset():
        raise NoRule("of a view")
    return move(node, *args)


def _resize(node: Any, x: Value, *settings: Any) -> Value:
    """Interpolation is one matrix for the rows and one for the columns. Resizing single lines shows them."""
    height, width = x.shape[-2:]
    rows = node.target(torch.eye(height)[:, None, :, None].repeat(1, 1, 1, width), *settings)[:, 0, :, 0]
    columns = node.target(torch.eye(width)[:, None, None].repeat(1, 1, height, 1), *settings)[:, 0, 0]
    return matmul(as_operand(rows.T), layers.linear(x, as_operand(columns.T)))


def _index_select(node: fx.Node, x: Any, dim: int, index: Any) -> Value:
    return gather(as_operand(x), as_operand(index).cast("int64"), dim)


def _index(node: Any, x: Any, indices: Sequence[Any]) -> Value:
    if not any(isinstance(index, Value) for index in indices):
        return _move(node, x, indices)
    if any(index is not None and index.meta["val"].dtype == torch.bool for index in node.args[1]):
        raise NoRule("with a mask, among indices that are computed from the observation")
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    x, place, outside = as_operand(x), as_value(0.0), as_value(0.0)
    if axes != list(range(axes[0], axes[-1] + 1)):
        raise NoRule("with computed indices on axes that are not neighbours")
    for axis in axes:
        index, size = as_operand(indices[axis]), float(x.shape[axis])
        place = place * size + choose(less(index, 0.0), index + size, index)
        outside = outside + less(index, -size) + less(size - 1, index)
    merged = x.reshape(*x.shape[: axes[0]], -1, *x.shape[axes[-1] + 1 :])
    # torch raises there. The place must be out of range too, and not in the next row or counted from the end.
    return gather(merged, choose(outside, float(merged.shape[axes[0]]), place).cast("int64"), axes[0])


def _gather(node: fx.Node, x: Any, dim: int, index: Any, sparse_grad: bool = False) -> Value:
    if isinstance(index, Value):
        return indexing.take_along(as_operand(x), index, dim)
    return _move(node, x, dim, index)


def _index_put(node: Any, x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Value:
    *whole, last = indices
    by_mask = isinstance(last, Value) and node.args[1][-1].meta["val"].dtype == torch.bool
    if by_mask and all(index is None for index in whole) and not accumulate:
        x, values = as_operand(x), as_operand(values)
        rest = x.shape[len(whole) + last.rank :]
        if values.size == 1 or values.shape == rest:
            mask = last.reshape(*last.shape, *(1,) * len(rest))
            return choose(mask, values.reshape() if values.size == 1 else values, x)
    if any(isinstance(index, Value) for index in indices):
        places = _index(node, _numbers(x.shape), indices)
        return indexing.put(as_operand(x), places, as_operand(values).broadcast(*places.shape), accumulate)
    if not accumulate:
        return _moving(0, 2)(node, x, indices, values)
    targets = aten.index(_numbers(x.shape), _on_cpu(indices)).numpy()
    return indexing.scatter(as_operand(x), targets, as_operand(values).broadcast(*targets.shape), "sum")


def _scatter(node: fx.Node, x: Any, dim: int, index: Any, source: Any, reduce: str | None = None) -> Value:
    is_number = isinstance(source, int | float)
    if reduce is not None:
        source = torch.full(index.shape, source) if is_number else source
        return _scatter_reduce(node, x, dim, index, source, reduce)
    if not isinstance(index, Value):
        if not is_number:
            return _moving(0, 3)(node, x, dim, index, source)
        return choose(as_operand(torch.zeros(x.shape).scatter(dim, index.cpu(), 1)), source, as_operand(x))
    x = as_operand(x)
    dim %= x.rank
    if index.shape != (*x.shape[:dim], index.shape[dim], *x.shape[dim + 1 :]):
        raise NoRule("with computed indices for a part of the tensor")
    source = as_value(source) if is_number else as_operand(source)
    result: Value = x
    for axis in range(source.rank):
        source = source.slice(0, index.shape[axis], axis)
    for at in range(index.shape[dim]):
        hit = one_hot(index.select(at, dim).cast("int64"), x.shape[dim])
        hit = hit.transpose(*range(dim), -1, *range(dim, x.rank - 1))
        result = choose(hit, source.slice(at, at + 1, dim) if source.rank else source, result)
    return result


def _scatter_reduce(
    node: fx.Node, x: Any, dim: int, index: Any, source: Any, reduce: str = "sum", include_self: bool = True
) -> Value:
    _require_fixed(index)
    kinds: dict[str, indexing.Combination] = {
        "sum": "sum", "add": "sum", "mean": "sum", "prod": "product", "multiply": "product", "amax": "max",
        "amin": "min",
    }  # fmt: skip
    x, source = as_operand(x), as_operand(source)
    for axis, size in enumerate(index.shape):
        source = source.slice(0, size, axis)
    targets = _numbers(x.shape).gather(dim, index.cpu()).numpy()
    result = indexing.scatter(x, targets, source, kinds[reduce], include_self)
    counts = np.bincount(targets.ravel(), minlength=x.size).reshape(x.shape) + include_self
    return result / np.maximum(counts, 1) if reduce == "mean" else result


def _index_reduce(node: fx.Node, x: Any, dim: int, index: Any, source: Any, *how: Any, **more: Any) -> Value:
    _require_fixed(index)
    spread = index.reshape(-1, *[1] * (len(x.shape) - 1 - dim % len(x.shape))).expand(source.shape)
    return _scatter_reduce(node, x, dim, spread, source, *how, **more)


def _same_mask(node: fx.Node, mask: Any, other: Any) -> Value:
    if not are_alike(as_operand(mask), as_operand(other)):
        raise NoRule("which joins elements that two different masks select")
    return as_operand(mask)


RULES: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(("slice", "select", "flip", "roll", "repeat", "diagonal", "unfold"), _move),
    **dict.fromkeys((f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (1, 2)), _move),
    **dict.fromkeys(("upsample_nearest1d", "upsample_nearest2d", "pixel_shuffle", "pixel_unshuffle"), _move),
    **dict.fromkeys(("slice_scatter", "select_scatter", "diagonal_scatter"), _move_two),
    **dict.fromkeys(("upsample_bilinear2d", "upsample_bicubic2d"), _resize),
    **dict.fromkeys(("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"), _resize),
    "as_strided": functools.partial(_as_strided, _move),
    "as_strided_scatter": functools.partial(_as_strided, _move_two),
    "embedding": lambda node, table, index, *training: _index_select(node, table, 0, index),
    "index_select": _index_select,
    "index": _index,
    "gather": _gather,
    "index_put": _index_put,
    "same_mask": _same_mask,
    "scatter": _scatter,
    "index_reduce": _index_reduce,
    "scatter_add": _scatter_reduce,
    "scatter_reduce": _scatter_reduce,
}
