"""Interpolation. Along each axis, it picks the nearest elements or multiplies by a matrix."""

from collections.abc import Sequence

import numpy as np

from rebuild.compose import indexing, layers
from rebuild.errors import GraphError, NoRule
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, matmul

NEAREST = {"nearest": 0.0, "nearest-exact": 0.5}
"""Where in an output element each mode looks for the nearest input."""
FILTERS = ("linear", "bilinear", "bicubic")

_LARGEST_MATRIX = 1 << 22


def resize(
    x: Value, sizes: Sequence[int], mode: str, align_corners: bool = False, antialias: bool = False
) -> Value:
    """Give the last axis, or the last two, these sizes."""
    if len(sizes) > 2 or (antialias and align_corners):
        raise NoRule("over three axes, or with both antialias and align_corners")
    axes = list(zip(x.shape[-len(sizes) :], sizes, strict=True))
    # For a single column of several rows, torch's antialiased filters on a CPU differ from their definition.
    is_one_column = antialias and mode in FILTERS and sizes[-1] == 1 < sizes[0]
    if is_one_column or not all(0 < size * out <= _LARGEST_MATRIX for size, out in axes):
        raise GraphError(f"{x.type} cannot be resized to {' by '.join(map(str, sizes))}")
    if mode in NEAREST:
        for axis, (size, out) in enumerate(axes, x.rank - len(axes)):
            x = indexing.take(x, _nearest(size, out, NEAREST[mode]), axis)
        return x
    *rows, columns = (
        _antialiased(size, out, mode) if antialias else _interpolated(size, out, mode, align_corners)
        for size, out in axes
    )
    return matmul(rows[0], layers.linear(x, columns)) if rows else layers.linear(x, columns)


def _nearest(size: int, out: int, offset: float) -> Array:
    """The source of each element, in float32 as in torch: a product that should be whole may fall short."""
    exact = (np.arange(out) + offset) * float(np.float32(size) / np.float32(out))
    sources = exact.astype(np.float32).astype(np.int64)
    # Some of torch's kernels take the offset off before they round, and then add it again.
    if not np.array_equal(
        sources, ((exact - offset).astype(np.float32) + np.float32(offset)).astype(np.int64)
    ):
        raise GraphError(f"torch's kernels differ on which of {size} elements are nearest to {out}")
    return np.minimum(sources, size - 1)


def _interpolated(size: int, out: int, mode: str, align_corners: bool) -> Array:
    """The [out, size] matrix of a filter of fixed width. Beyond the edge, the last element repeats."""
    steps = np.arange(out)[:, None]
    centres = steps * (size - 1) / max(out - 1, 1) if align_corners else (steps + 0.5) * size / out - 0.5
    taps = np.floor(centres).astype(np.int64) + np.arange(-1, 3)
    matrix = np.zeros((out, size))
    np.add.at(matrix, (steps, taps.clip(0, size - 1)), _kernel(np.abs(taps - centres), mode, -0.75))
    return matrix


def _antialiased(size: int, out: int, mode: str) -> Array:
    """The [out, size] matrix of a filter that widens as the image shrinks."""
    scale = size / out
    offsets = np.arange(size) + 0.5 - (np.arange(out)[:, None] + 0.5) * scale
    weights = _kernel(np.abs(offsets) / max(scale, 1), mode, -0.5)
    return np.asarray(weights / weights.sum(1, keepdims=True))


def _kernel(distance: Array, mode: str, a: float) -> Array:
    """A tent, or Keys' cubic kernel with the parameter `a`."""
    if mode != "bicubic":
        return np.asarray(np.maximum(1 - distance, 0))
    near = 1 + distance * distance * ((a + 2) * distance - (a + 3))
    return np.asarray(np.where(distance < 1, near, a * (distance - 1) * np.minimum(distance - 2, 0) ** 2))
