"""Lays out weights in the order in which kernels/linear.c and kernels/tiles.c read them."""

import numpy as np

from rebuild.graph.ports import Array
from rebuild.passes.rounding import LARGE
from rebuild.writers.c.program import check_count
from rebuild.writers.c.views import padded

LINEAR_PANEL = 64
TILE_PANEL = 16


def as_stored(weight: Array) -> Array:
    """As float16, if it is large and that loses nothing: `--weights float16` leaves weights so."""
    if weight.size < LARGE:
        return weight
    with np.errstate(over="ignore"):
        float16 = weight.astype(np.float16)
    return float16 if np.isfinite(float16).all() and np.array_equal(float16, weight) else weight


def panels(weight: Array, width: int) -> Array:
    """[..., outputs, inputs] as [..., numbers]. For each `width` outputs, a row for each input."""
    rows = padded_rows(weight.swapaxes(-1, -2))
    blocks = (rows[..., start : start + width] for start in range(0, rows.shape[-1], width))
    return np.concatenate([block.reshape(*block.shape[:-2], -1) for block in blocks], -1)


def padded_rows(rows: Array) -> Array:
    length = rows.shape[-1]
    check_count(rows.size // length * padded(length), "weights")
    return np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, padded(length) - length)])
