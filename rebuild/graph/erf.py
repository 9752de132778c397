"""The error function, which NumPy lacks."""

import functools
import math

import numpy as np

from rebuild.graph.ports import Array

_END = 4
"""From here on, the result is 1 in float32."""
_STEP = 2.0**-12
"""This near to a point of the table, two terms of the Taylor series are right to 1e-8 of the result."""
_CHUNK = 1 << 13
"""The elements that are worked on at a time, so that they stay in the cache."""


def erf(x: Array) -> Array:
    """The error function of each element, right to one unit in the last place."""
    if x.dtype != np.float32:
        return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)
    (heights, slopes), flat = _table(), x.ravel()
    result = np.empty_like(flat)
    for start in range(0, flat.size, _CHUNK):
        part = flat[start : start + _CHUNK]
        size = np.minimum(np.abs(part), _END)
        steps = np.rint(size / _STEP)
        # NaN takes any row of the table, and stays NaN through `rest`.
        rows, point = steps.astype(np.intp), steps * _STEP
        rest = size - point
        rise = slopes.take(rows, mode="clip") * rest * (1 - point * rest)
        result[start : start + _CHUNK] = heights.take(rows, mode="clip") + rise
    return np.copysign(result, flat, out=result).reshape(x.shape)


@functools.cache
def _table() -> tuple[Array, Array]:
    points = np.arange(_END / _STEP + 1) * _STEP
    return erf(points), 2 / math.sqrt(math.pi) * np.exp(-(points**2))
