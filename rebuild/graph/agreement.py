"""Decides whether two runs of a policy agree, allowing for float32 rounding and nothing more."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rebuild.graph import ops, reference
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Output

TOLERANCE = 5e-5
"""For a continuous output, as a share of max(1, its largest expected element)."""

_TIE = 1e-5
_ROUNDING = float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class Agreement:
    """How one output compares over a batch."""

    output: str
    rows: int
    largest_error: float
    """Scaled like TOLERANCE, over the rows that are not near-ties."""
    wrong: int
    """Rows that differ."""
    near_ties: int
    """Rows that differ, but in which rounding alone can decide a choice or move the result that far."""

    @property
    def holds(self) -> bool:
        # If most rows need the excuse, the comparison shows nothing.
        return self.wrong == 0 and self.near_ties <= self.rows // 2


def compare(graph: Graph, feeds: Sequence[Array], port: Output, got: Array, expected: Array) -> Agreement:
    """Compare two results of the output `port` for the batch `feeds`."""
    rows = len(expected)
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return Agreement(port.name, rows, np.inf, rows, 0)
    scale = _scale(port, expected)
    errors = _distance(got, expected) / scale
    differs = _per_row(errors) > TOLERANCE
    excused = np.zeros(rows, bool)
    if differs.any():
        values = reference.evaluate(graph, feeds)
        exact, flipped = values[port.value], _with_close_calls_flipped(graph, feeds, values)[port.value]

        def is_either(result: Array) -> Array:
            nearest = np.minimum(_distance(result, exact), _distance(result, flipped))
            return (_per_row(nearest / scale) <= TOLERANCE) & (_per_row(_distance(exact, flipped)) > 0)

        excused = is_either(got) & is_either(expected)
        if port.dtype == "float32":
            # Where rounding leads to NaN it sets no bound, and so is no excuse.
            rounding = np.nan_to_num(_rounding_error(graph, feeds, port, exact), posinf=0)
            excused |= _per_row(_distance(got, expected)) <= rounding
        excused &= differs
    largest = float(errors[~excused].max(initial=0.0))
    return Agreement(port.name, rows, largest, int((differs & ~excused).sum()), int(excused.sum()))


def _scale(port: Output, expected: Array) -> Array:
    """For each element. One with narrow bounds must not hide behind the 1, or behind a wider neighbour."""
    if port.is_discrete:
        return np.ones(port.shape)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1.0)
    scale: Array = np.clip(10 * np.abs(port.bounds()).max(0), _ROUNDING, largest)
    return scale


def _distance(a: Array, b: Array) -> Array:
    with np.errstate(invalid="ignore"):
        distance = np.nan_to_num(np.abs(a.astype(np.float64) - b), nan=np.inf, posinf=np.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, distance)


def _per_row(errors: Array) -> Array:
    worst: Array = errors.reshape(len(errors), -1).max(1)
    return worst


def _with_close_calls_flipped(
    graph: Graph, feeds: Sequence[Array], values: dict[str, Array]
) -> dict[str, Array]:
    """The values if every close arg-max took its runner-up, and every close comparison went the other way."""
    nodes = iter(graph.nodes)

    def flip(result: Array) -> Array:
        node = next(nodes)
        if isinstance(node, ops.Less):
            return np.asarray(result ^ _are_close(*(values[name] for name in node.inputs)))
        if isinstance(node, ops.Argmax) and graph.types[node.inputs[0]].shape[node.axis] > 1:
            scores = np.moveaxis(values[node.inputs[0]], node.axis + 1, 0)
            order = np.argsort(-scores, 0, kind="stable")[:2]
            return np.where(_are_close(*np.take_along_axis(scores, order, 0)), order[1], result)
        return result

    return reference.evaluate(graph, feeds, flip)


def _are_close(a: Array, b: Array) -> Array:
    """An exact tie at a whole number comes from a mask, a clip or a ReLU, and every target must see it.
    Any other is as much a work of rounding as a gap of one unit in the last place."""
    with np.errstate(invalid="ignore", over="ignore"):
        gap, size = np.abs(a - b), np.minimum(np.abs(a), np.abs(b))
        close: Array = (gap <= _TIE * np.maximum(size, 1)) & ((gap > 0) | (a % 1 != 0))
    return close


def _rounding_error(graph: Graph, feeds: Sequence[Array], port: Output, exact: Array) -> Array:
    """How far each row moves when every node's result is off by a few units in the last place.

    Only an ill-conditioned policy, such as one that sums raw pixels, moves by more than TOLERANCE.
    """
    rng = np.random.default_rng(0)

    def disturb(value: Array) -> Array:
        if value.dtype != np.float32:
            return value
        moved = value * (1 + 4 * _ROUNDING * rng.standard_normal(value.shape))
        # Small whole numbers are counts, indices and truth values, which no rounding touches.
        return np.where((value == np.floor(value)) & (np.abs(value) < 2**16), value, moved).astype(np.float32)

    runs = (reference.evaluate(graph, feeds, disturb)[port.value] for _ in range(4))
    worst: Array = np.max([_per_row(_distance(run, exact)) for run in runs], 0)
    return worst
