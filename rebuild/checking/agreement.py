"""Decides whether two runs of a policy agree, allowing for float32 rounding and nothing more."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rebuild.graph import ops, reference
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Output

TOLERANCE = 5e-5
"""The error allowed in a continuous output, as a share of max(1, its largest expected element)."""

UNBOUNDED = 1e30
"""A bound beyond this is none: environments write float32's largest number for that."""

_TIE = 1e-5
_ROUNDING = float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class Agreement:
    """How one output compares over a batch."""

    output: str
    rows: int
    largest_error: float
    """The largest error on the scale of TOLERANCE, over the elements that are not near-ties."""
    wrong: int
    """Rows that differ."""
    near_ties: int
    """Rows that differ, but only in elements that rounding alone can decide, or move that far."""
    first_wrong: tuple[int, ...] = ()
    """The first wrong element's row, and its place in that row."""
    moved: int = 0
    """Rows that differ, and are not wrong because the weights were rounded."""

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
    differs = errors > TOLERANCE
    excused = np.zeros_like(differs)
    if (doubted := any_in_row(differs)).any():
        parts = (whole[doubted] for whole in (got, expected, scale))
        excused[doubted] = differs[doubted] & _is_rounding(graph, [x[doubted] for x in feeds], port, *parts)
    wrong = int(any_in_row(differs & ~excused).sum())
    first = tuple(np.argwhere(differs & ~excused)[0].tolist()) if wrong else ()
    largest = float(errors[~excused].max(initial=0.0))
    return Agreement(port.name, rows, largest, wrong, int(doubted.sum()) - wrong, first)


def scaled_errors(port: Output, got: Array, expected: Array) -> Array:
    """The error of each element, on the scale of TOLERANCE."""
    return np.asarray(_distance(got, expected) / _scale(port, expected))


def any_in_row(flags: Array) -> Array:
    return np.asarray(flags.any(tuple(range(1, flags.ndim))))


def saturated(port: Output, actions: Array, seen: Array | None) -> Array:
    """The rows of a continuous action that are at its bounds, where another network could be too.

    For a bound that is not known, the extreme among the actions `seen` stands in.
    """
    if port.is_discrete or actions.shape[1:] != port.shape:
        return np.zeros(len(actions), bool)
    low, high = port.bounds()
    low = np.where(np.abs(low) < UNBOUNDED, low, -np.inf if seen is None else np.fmin.reduce(seen))
    high = np.where(np.abs(high) < UNBOUNDED, high, np.inf if seen is None else np.fmax.reduce(seen))
    with np.errstate(invalid="ignore"):
        margin = TOLERANCE * np.nan_to_num(np.maximum(np.abs(low), np.abs(high)), posinf=0)
        return ~any_in_row((actions > low + margin) & (actions < high - margin))


def varying(port: Output, actions: Array) -> Array:
    """The rows that do not have the median action, which is the usual one if there is any."""
    usual = np.sort(actions, 0)[len(actions) // 2]
    return any_in_row(_distance(actions, usual) > TOLERANCE * _scale(port, actions))


def informative_rows(port: Output, actions: Array) -> Array:
    """The rows in which agreement is evidence, since a wrong network would hardly give that action."""
    return np.asarray(varying(port, actions) & ~saturated(port, actions, None))


def rounding(units: float) -> reference.Disturb:
    """For `reference.evaluate`: puts each result off by about this many units in the last place."""
    rng = np.random.default_rng(0)

    def disturb(node: ops.Op, value: Array) -> Array:
        if value.dtype != np.float32:
            return value
        moved = value * (1 + units * _ROUNDING * rng.standard_normal(value.shape))
        return np.where(_is_count(value), value, moved).astype(np.float32)

    return disturb


def _is_count(value: Array) -> Array:
    """Small whole numbers are counts, indices and truth values, which no rounding touches."""
    return np.asarray((value == np.floor(value)) & (np.abs(value) < 2**16))


def _is_rounding(
    graph: Graph, feeds: Sequence[Array], port: Output, got: Array, expected: Array, scale: Array
) -> Array:
    """For each element, whether rounding alone can explain the difference."""
    values = reference.evaluate(graph, feeds)
    exact, flipped = values[port.value], _with_close_calls_flipped(graph, feeds, values)[port.value]
    explained: Array = _distance(exact, flipped) > 0
    for result in (got, expected):
        explained &= np.minimum(_distance(result, exact), _distance(result, flipped)) <= TOLERANCE * scale
    if port.dtype == "float32":
        # Where rounding leads to NaN it sets no bound, and so is no excuse.
        bound = np.nan_to_num(_rounding_error(graph, feeds, port, values), posinf=0)
        explained |= _distance(got, expected) <= bound
    return explained


def _scale(port: Output, expected: Array) -> Array:
    """Each element's scale. An error must not hide behind the 1, a wider neighbour or a far larger row."""
    if port.is_discrete:
        return np.ones(expected.shape)
    sizes = np.abs(np.nan_to_num(expected.astype(np.float64), posinf=0, neginf=0))
    own = sizes.max(tuple(range(1, sizes.ndim)), keepdims=True, initial=1.0)
    most = np.minimum(own.max(initial=1.0), 100 * own)
    return np.asarray(np.clip(10 * np.abs(port.bounds()).max(0), _ROUNDING, most))


def _distance(a: Array, b: Array) -> Array:
    with np.errstate(invalid="ignore"):
        distance = np.nan_to_num(np.abs(a.astype(np.float64) - b), nan=np.inf, posinf=np.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, distance)


def _with_close_calls_flipped(
    graph: Graph, feeds: Sequence[Array], values: dict[str, Array]
) -> dict[str, Array]:
    """The values if close neighbours in a ranking changed places, and close comparisons were reversed."""

    def flip(node: ops.Op, result: Array) -> Array:
        if isinstance(node, ops.Less):
            return np.asarray(result ^ _are_close(*(values[name] for name in node.inputs)))
        if isinstance(node, ops.Argmax | ops.TopK):
            scores = np.moveaxis(values[node.inputs[0]], node.axis + 1, 0)
            count = node.count if isinstance(node, ops.TopK) else 1
            order = np.argsort(-scores, 0, kind="stable")[: count + 1]
            best = np.take_along_axis(scores, order, 0)
            swaps = _are_close(best[:-1], best[1:])
            swaps[1:] &= ~swaps[:-1]
            order[:-1][swaps], order[1:][swaps] = order[1:][swaps], order[:-1][swaps]
            flipped = np.moveaxis(order[:count], 0, node.axis + 1).reshape(result.shape)
            return np.where(flipped != values[node.name], flipped, result)
        return result

    return reference.evaluate(graph, feeds, flip)


def _are_close(a: Array, b: Array) -> Array:
    """An exact tie at a whole number comes from a mask, a clip or a ReLU, and every target must see it.
    Any other is as much a work of rounding as a gap of one unit in the last place."""
    with np.errstate(invalid="ignore", over="ignore"):
        gap, size = np.abs(a - b), np.minimum(np.abs(a), np.abs(b))
        return np.asarray((gap <= _TIE * np.maximum(size, 1)) & ((gap > 0) | (a % 1 != 0)))


def _rounding_error(graph: Graph, feeds: Sequence[Array], port: Output, values: dict[str, Array]) -> Array:
    """How far each element moves when every node's result is off by a few units in the last place.

    Only an ill-conditioned policy, such as one that sums raw pixels, moves by more than TOLERANCE.
    """
    disturb, rng, terms = rounding(4), np.random.default_rng(1), _terms_of_exact_operands(graph, values)

    def disturb_sums_too(node: ops.Op, result: Array) -> Array:
        if (size := terms.get(node.name)) is not None:
            result = (result + 2 * _ROUNDING * size * rng.standard_normal(size.shape)).astype(np.float32)
        return disturb(node, result)

    runs = (reference.evaluate(graph, feeds, disturb_sums_too)[port.value] for _ in range(8))
    return np.asarray(np.max([_distance(run, values[port.value]) for run in runs], 0))


def _terms_of_exact_operands(graph: Graph, values: dict[str, Array]) -> dict[str, Array]:
    """The size of the terms in each layer that takes an input or whole numbers, which are not disturbed.

    A sum's error follows its terms, however small they leave the result.
    """
    inputs, sizes = {port.value for port in graph.inputs}, {}
    for node in graph.nodes:
        if isinstance(node, ops.Linear | ops.Conv2d):
            x, weight = (values[name].astype(np.float64) for name in node.inputs[:2])
            if node.inputs[0] in inputs or (x == np.floor(x)).all():
                types = [graph.types[name] for name in node.inputs[:2]]
                size = np.sqrt(reference.compute(node, [x**2, weight**2], types, len(x)))
                sizes[node.name] = size * ((weight % 1).any() | ~_is_count(values[node.name]))
    return sizes
