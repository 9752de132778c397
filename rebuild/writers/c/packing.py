"""Lays out weights in the order in which kernels/linear.c and kernels/images.c read them.

Each function takes a weight of [..., outputs, inputs] and a bias of [..., outputs], and gives [..., floats].
"""

import numpy as np

from rebuild.graph.ports import Array
from rebuild.writers.c.program import check_count
from rebuild.writers.c.views import padded

LINEAR_PANEL = 64
CONV_PANEL = 16
MOST_NARROW = 8


def panels(weight: Array, bias: Array, width: int) -> Array:
    """For each `width` outputs: their bias, then their weights for the first input, and so on."""
    rows = _pad_rows(np.concatenate([bias[..., None, :], weight.swapaxes(-1, -2)], -2))
    return _joined([rows[..., start : start + width] for start in range(0, rows.shape[-1], width)])


def dot_products(weight: Array, bias: Array) -> Array:
    """The weights of each output, then the bias."""
    return _joined([_pad_rows(weight), _pad_rows(bias[..., None, :])])


def _pad_rows(rows: Array) -> Array:
    length = rows.shape[-1]
    check_count(rows.size // length * padded(length), "weights")
    return np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, padded(length) - length)])


def _joined(blocks: list[Array]) -> Array:
    return np.concatenate([block.reshape(*block.shape[:-2], -1) for block in blocks], -1)
