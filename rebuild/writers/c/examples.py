"""Chooses the self-test's examples: ones that a faulty build gets wrong, and that rounding cannot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from rebuild.checking import trials
from rebuild.checking.agreement import TOLERANCE
from rebuild.checking.samples import sample_inputs
from rebuild.errors import InputError
from rebuild.graph import ops, reference
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Type

_CANDIDATES, _EXAMPLES = 24, 4
_LARGE_INPUT = 4096
"""With more elements than this, there are fewer candidates and examples."""

_JUMP = 0.03
"""A value that rounding moves by this share of its size hangs on a near-tie."""


@dataclass(frozen=True)
class Example:
    inputs: list[Array]
    expected: dict[str, Array]
    tolerances: dict[str, float]
    """The tolerance of each value that is checked. A value that hangs on a near-tie is not checked."""
    is_well_conditioned: bool
    unsaturated: int
    """How many elements of the action follow small changes in the network."""


def choose_examples(graph: Graph, names: Sequence[str]) -> list[Example]:
    """Examples with the values called `names`. There are none if no result can be checked."""
    share = 2 if sum(port.type.size for port in graph.inputs) > _LARGE_INPUT else 1
    count, rng = _CANDIDATES // share**2, np.random.default_rng(0)
    batch = list(map(_without_minus_zero, sample_inputs(graph, count, rng)))
    candidates = [_example(graph, [feed[row] for feed in batch], names, rng) for row in range(count)]
    left = [example for example in candidates if example and example.tolerances]
    chosen: list[Example] = []

    def merit(example: Example) -> tuple[int, ...]:
        action = graph.action.value
        is_new = not any(np.array_equal(example.expected[action], other.expected[action]) for other in chosen)
        return len(example.tolerances), example.is_well_conditioned, is_new, example.unsaturated

    while left and len(chosen) < _EXAMPLES // share:
        chosen.append(left.pop(max(range(len(left)), key=lambda index: merit(left[index]))))
    return chosen


def _example(graph: Graph, row: list[Array], names: Sequence[str], rng: Generator) -> Example | None:
    try:
        values = reference.evaluate(graph, trials.of(row), step=partial(_step, rng))
    except InputError:
        return None
    if any(np.isnan(values[name]).any() for name in names) or not _fits_int32(graph, values):
        return None
    tolerances, is_well_conditioned = {}, True
    for name in names:
        exact, moved = values[name][0], _movement(values[name])
        scale = float(np.abs(exact[np.isfinite(exact)]).max(initial=1))
        if not moved.any() or (exact.dtype == np.float32 and moved.max() < _JUMP * scale):
            tolerances[name] = max(TOLERANCE * scale, trials.MARGIN * float(moved.max()))
            is_well_conditioned &= tolerances[name] == TOLERANCE * scale
    unsaturated = int(np.count_nonzero(_movement(values[graph.action.value])))
    expected = {name: _without_minus_zero(values[name][0]) for name in names}
    return Example(row, expected, tolerances, is_well_conditioned, unsaturated)


def _without_minus_zero(x: Array) -> Array:
    """Which of two zeros NumPy takes for the larger depends on the processor."""
    return np.where(x == 0, np.zeros_like(x), x)


def _movement(values: Array) -> Array:
    with np.errstate(invalid="ignore"):
        moved = np.where(values == values[:1], 0, np.abs(values.astype(np.float64) - values[:1]))
    return np.asarray(moved.max(0))


def _fits_int32(graph: Graph, values: Mapping[str, Array]) -> bool:
    casts = (node for node in graph.nodes if isinstance(node, ops.Cast) and node.to == "int64")
    return all((np.abs(values[node.inputs[0]].astype(np.float64)) < 2**31).all() for node in casts)


def _step(
    rng: Generator, node: ops.Op, operands: Sequence[Array], types: Sequence[Type], batch: int
) -> Array:
    """One node's trials. Here only the chip and the compiler differ, and not the formula."""
    result = reference.portable(node, operands, types, batch)
    if node.traits.rounding == "sum":
        # A sum's error follows the size of its terms, however small they leave the result.
        terms = [np.abs(x if type.constant else x[:1]) for x, type in zip(operands, types, strict=True)]
        return trials.with_noise(result, reference.portable(node, terms, types, 1) / 2, rng)
    if node.traits.rounding == "approximate":
        least = 1 if isinstance(node, ops.LayerNorm | ops.Gelu) else 0
        return trials.with_noise(result, np.abs(result[:1]) + least, rng)
    return result
