"""Resize and Upsample, where each element of the result is a copy of the nearest one.

Places are computed in float32, step by step as ONNX Runtime does: one that should be whole may fall short.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rebuild.errors import GraphError, NoRule
from rebuild.graph.ports import Array
from rebuild.readers.onnx.layouts import taken
from rebuild.readers.onnx.rules import Data, Node, admit, axes_in, rule, stored

_HALF = np.float32(0.5)
_NEAR_A_TIE = 1e-5
"""ONNX Runtime takes a place that is very near the middle of two elements for a tie."""


class _Axis(NamedTuple):
    old: int
    new: int
    scale: np.float32


def _half_pixel(at: Array, axis: _Axis) -> Array:
    return (at + _HALF) / axis.scale - _HALF


_PLACES: dict[str, Callable[[Array, _Axis], Array]] = {
    "align_corners": lambda at, axis: at * np.float32(axis.old - 1) / np.float32(max(axis.new - 1, 1)),
    "asymmetric": lambda at, axis: at / axis.scale,
    "half_pixel": _half_pixel,
    "pytorch_half_pixel": lambda at, axis: _half_pixel(at, axis) if axis.new > 1 else at,
    "tf_half_pixel_for_nn": lambda at, axis: (at + _HALF) / axis.scale,
}
"""Where in the input the elements `at` of the result lie, for each `coordinate_transformation_mode`."""
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
}


@rule("Resize", "Upsample", takes_data=True)
def _resize(
    x: Data, *operands: Data | None, mode: str, node: Node, axes: list[int] | None = None,
    coordinate_transformation_mode: str = "asymmetric", nearest_mode: str = "", cubic_coeff_a: float = 0,
    extrapolation_value: float = 0,
) -> Data:  # fmt: skip
    """The last two settings serve other modes. The operands are roi, scales and sizes, or just the scales."""
    if mode != "nearest":
        raise NoRule(f"with mode={mode!r:.40}, but only with 'nearest'")
    if coordinate_transformation_mode not in _PLACES:
        raise NoRule(f"with coordinate_transformation_mode={coordinate_transformation_mode!r:.40}")
    if node.opset >= 11 and nearest_mode not in _ROUNDINGS:
        raise NoRule(f"with nearest_mode={nearest_mode!r:.40}")
    scales, sizes, *_ = (*(operands[1:] if node.opset >= 11 else operands), None, None)
    changed = axes_in(len(x.shape), range(len(x.shape)) if axes is None else axes)
    resized = _resized([x.shape[index] for index in changed], scales, sizes)
    if node.operator == "Upsample" and any(axis.scale < 1 for axis in resized):
        raise GraphError("it has a scale below 1")
    keeps_shape = all(axis.new == axis.old for axis in resized)
    for index, axis in zip(changed, resized, strict=True):
        if axis.scale != 1:
            places = _PLACES[coordinate_transformation_mode](np.arange(axis.new, dtype=np.float32), axis)
            sources = _nearest(places, axis.old, nearest_mode or ("ceil" if axis.scale < 1 else "floor"))
            if keeps_shape and (sources != np.arange(axis.old)).any():
                raise NoRule("with scales that move elements and keep the shape, on which runtimes disagree")
            x = taken(x, sources, index)
    return x


def _nearest(places: Array, size: int, mode: str) -> Array:
    exact = places.astype(np.float64)
    halves = np.floor(exact) + 0.5
    as_ties = np.where(np.abs(exact - halves) < _NEAR_A_TIE, halves, exact)
    sources, others = (_ROUNDINGS[mode](x).clip(0, size - 1).astype(np.int64) for x in (exact, as_ties))
    if (sources != others).any():
        raise NoRule("at sizes where rounding decides which element is nearest, on which runtimes disagree")
    return sources


def _resized(olds: list[int], scales: Data | None, sizes: Data | None) -> list[_Axis]:
    factors, news = (np.zeros(0) if x is None else stored(x, "size").ravel() for x in (scales, sizes))
    if sorted((len(factors), len(news))) != [0, len(olds)]:
        raise GraphError(f"it needs either scales or sizes, for {len(olds)} axes")
    if len(factors):
        news = np.floor(factors * np.array(olds, np.float32))
    else:
        factors = news.astype(np.float32) / np.array(olds, np.float32)
    if not (np.isfinite(factors) & (news >= 1)).all():
        raise GraphError(f"{olds} cannot be resized to {news.tolist()}")
    admit(list(map(int, news)))
    return [_Axis(old, int(new), np.float32(x)) for old, new, x in zip(olds, news, factors, strict=True)]
