"""The ops that are lowered with torch's help: it is run on stand-ins, which shows where each element goes.

A rule takes the node, then the op's own arguments, with tensors for constants.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from rebuild.compose import indexing, layers
from rebuild.errors import NoRule
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, matmul
from rebuild.passes.simplify import are_alike
from rebuild.tracing.torch.rules import as_operand


def stand_in(node: Any) -> torch.Tensor:
    """Zeros of the shape and type of a node's result."""
    example = node.meta["val"]
    return torch.zeros(example.shape, dtype=example.dtype, device=example.device)


def _moving(count: int, node: Any, *args: Any, **kwargs: Any) -> Value:
    """The rule for an op that copies elements of its first `count` arguments to fixed places."""

    def move(numbers: list[Array]) -> Array:
        numbered = (torch.tensor(array, dtype=torch.float64) for array in numbers)
        places: Array = node.target(*numbered, *args[count:], **kwargs).numpy()
        return places

    return indexing.moved(list(map(as_operand, args[:count])), move)


_move, _move_two = functools.partial(_moving, 1), functools.partial(_moving, 2)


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
    "same_mask": _same_mask,
}
