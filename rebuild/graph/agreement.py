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
    finite = np.abs(expected[np.isfinite(expected)])
    scale = float(finite.max(initial=1.0)) if port.dtype == "float32" else 1.0
    errors = _row_errors(got, expected) / scale
    differs = errors > TOLERANCE
    excused = np.zeros(rows, bool)
    if differs.any():
        values = reference.evaluate(graph, feeds)
        excused = _has_near_tie(graph, values, rows)
        if port.dtype == "float32":
            excused |= errors * scale <= _rounding_error(graph, feeds, port, values[port.value])
        excused &= differs
    largest = float(errors[~excused].max(initial=0.0))
    return Agreement(port.name, rows, largest, int((differs & ~excused).sum()), int(excused.sum()))


def _row_errors(got: Array, expected: Array) -> Array:
    with np.errstate(invalid="ignore"):
        errors = np.nan_to_num(np.abs(got.astype(np.float64) - expected), nan=np.inf, posinf=np.inf)
    same = (got == expected) | (np.isnan(got) & np.isnan(expected))
    worst: Array = np.where(same, 0.0, errors).reshape(len(got), -1).max(1)
    return worst


def _has_near_tie(graph: Graph, values: dict[str, Array], rows: int) -> Array:
    """The rows in which some arg-max or comparison is close, though not an exact tie."""
    close = np.zeros(rows, bool)
    for node in graph.nodes:
        if isinstance(node, ops.Argmax) and graph.types[node.inputs[0]].shape[node.axis] > 1:
            a, b = np.moveaxis(np.sort(values[node.inputs[0]], node.axis + 1), node.axis + 1, 0)[-2:]
        elif isinstance(node, ops.Less):
            a, b = (values[name] for name in node.inputs)
        else:
            continue
        with np.errstate(invalid="ignore", over="ignore"):
            gap, size = np.abs(a - b), np.minimum(np.abs(a), np.abs(b))
            close |= ((gap > 0) & (gap <= _TIE * np.maximum(size, 1))).reshape(rows, -1).any(1)
    return close


def _rounding_error(graph: Graph, feeds: Sequence[Array], port: Output, exact: Array) -> Array:
    """How far each row moves when every node's result is off by a few units in the last place.

    Only an ill-conditioned policy, such as one that sums raw pixels, moves by more than TOLERANCE.
    """
    rng = np.random.default_rng(0)

    def disturb(value: Array) -> Array:
        if value.dtype != np.float32:
            return value
        return (value * (1 + 4 * _ROUNDING * rng.standard_normal(value.shape))).astype(np.float32)

    runs = (reference.evaluate(graph, feeds, disturb)[port.value] for _ in range(4))
    worst: Array = np.max([_row_errors(run, exact) for run in runs], 0)
    return worst
