"""Tries one input several times: first as it is, and then with several times the rounding error of a chip."""

from collections.abc import Sequence

import numpy as np

from rebuild.graph.ports import Array

_PAIRS = 4
_NOISE = 4 * float(np.finfo(np.float32).eps)
MARGIN = 4
"""A real error may be this many times the largest among the trials."""


def of(row: Sequence[Array]) -> list[Array]:
    """The feeds in which each trial is a row."""
    return [np.stack([x] * (1 + 2 * _PAIRS)) for x in row]


def with_noise(results: Array, size: Array, rng: np.random.Generator) -> Array:
    """The results with errors. Each trial has a twin with the opposite ones, so one crosses a jump or tie."""
    noise = rng.standard_normal((_PAIRS, *results.shape[1:]), np.float32)
    noise *= _NOISE * np.nan_to_num(size, posinf=0)
    with np.errstate(over="ignore"):
        return np.asarray(results + np.concatenate([np.zeros_like(noise[:1]), noise, -noise]))
