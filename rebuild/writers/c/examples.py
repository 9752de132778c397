"""Chooses the self-test's examples: ones that a faulty build gets wrong, and that rounding cannot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rebuild.checking.agreement import TOLERANCE
from rebuild.checking.samples import sample_inputs
from rebuild.errors import InputError
from rebuild.graph import ops, portable, reference
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array

_CANDIDATES, _EXAMPLES = 24, 4
_LARGE_INPUT = 4096
"""With more elements than this, there are fewer candidates and examples."""

_TRIALS = 4
_NOISE = 4 * float(np.finfo(np.float32).eps)
_MARGIN = 4
_JUMP = 0.03
"""A value that rounding moves by this share of its size hangs on a near-tie."""

# Ops whose last bits depend on the chip and the compiler. IEEE 754 fixes the result of all others.
_SUMS = ops.Linear | ops.Conv2d | ops.Matmul | ops.AvgPool2d | ops.ReduceSum
_APPROXIMATE = (
    ops.LayerNorm | ops.Softmax | ops.Elu | ops.Gelu | ops.Silu | ops.Mish | ops.Softplus | ops.Tanh
    | ops.Sigmoid | ops.Exp | ops.Log | ops.Erf | ops.Sin | ops.Cos | ops.Pow
)  # fmt: skip


@dataclass(frozen=True)
class Example:
    inputs: list[Array]
    expected: dict[str, Array]
    tolerances: dict[str, float]
    """For each value that is checked. One that hangs on a near-tie is not."""
    is_well_conditioned: bool
    unsaturated: int
    """How many elements of the action follow small changes in the network."""


def choose_examples(graph: Graph, names: Sequence[str]) -> list[Example]:
    """Examples with the values called `names`. There are none if no result can be checked."""
    share = 2 if sum(port.type.size for port in graph.inputs) > _LARGE_INPUT else 1
    count, rng = _CANDIDATES // share**2, np.random.default_rng(0)
    batch = list(map(_without_minus_zero, sample_inputs(graph, count, rng)))
    candidates = [
        _example(graph, [feed[row : row + 1] for feed in batch], names, rng) for row in range(count)
    ]
    left = [example for example in candidates if example and example.tolerances]
    chosen: list[Example] = []

    def merit(example: Example) -> tuple[int, ...]:
        action = graph.action.value
        is_new = not any(np.array_equal(example.expected[action], other.expected[action]) for other in chosen)
        return len(example.tolerances), example.is_well_conditioned, is_new, example.unsaturated

    while left and len(chosen) < _EXAMPLES // share:
        chosen.append(left.pop(max(range(len(left)), key=lambda index: merit(left[index]))))
    return chosen


def _example(
    graph: Graph, row: list[Array], names: Sequence[str], rng: np.random.Generator
) -> Example | None:
    try:
        trials = _trials(graph, row, rng)
    except InputError:
        return None
    if any(np.isnan(trials[name]).any() for name in names) or not _fits_int32(graph, trials):
        return None
    tolerances, is_well_conditioned = {}, True
    for name in names:
        exact, moved = trials[name][0], _movement(trials[name])
        scale = float(np.abs(exact[np.isfinite(exact)]).max(initial=1))
        if not moved.any() or (exact.dtype == np.float32 and moved.max() < _JUMP * scale):
            tolerances[name] = max(TOLERANCE * scale, _MARGIN * float(moved.max()))
            is_well_conditioned &= tolerances[name] == TOLERANCE * scale
    unsaturated = int(np.count_nonzero(_movement(trials[graph.action.value])))
    expected = {name: _without_minus_zero(trials[name][0]) for name in names}
    return Example([feed[0] for feed in row], expected, tolerances, is_well_conditioned, unsaturated)


def _without_minus_zero(x: Array) -> Array:
    """Which of two zeros NumPy takes for the larger depends on the processor."""
    return np.where(x == 0, np.zeros_like(x), x)


def _movement(trials: Array) -> Array:
    with np.errstate(invalid="ignore"):
        moved: Array = np.where(trials == trials[:1], 0, np.abs(trials.astype(np.float64) - trials[:1])).max(
            0
        )
    return moved


def _fits_int32(graph: Graph, values: Mapping[str, Array]) -> bool:
    casts = (node for node in graph.nodes if isinstance(node, ops.Cast) and node.to == "int64")
    return all((np.abs(values[node.inputs[0]].astype(np.float64)) < 2**31).all() for node in casts)


def _trials(graph: Graph, row: list[Array], rng: np.random.Generator) -> dict[str, Array]:
    """Every value, first as the reference has it and then with several times the rounding error of a chip.

    Each trial has a twin with the opposite errors, so that one of the two breaks a tie the other way.
    """
    batch = 1 + 2 * _TRIALS
    values = dict(graph.tensors)
    values |= {port.value: feed.repeat(batch, 0) for port, feed in zip(graph.inputs, row, strict=True)}
    for node in graph.nodes:
        reference.check_choice(graph, node, values)
        operands, types = [values[name] for name in node.inputs], [graph.types[name] for name in node.inputs]
        result = portable.compute(node, operands, types, batch)
        if isinstance(node, _SUMS | _APPROXIMATE):
            size = np.abs(result[:1])
            if isinstance(node, _SUMS):
                # A sum's error follows the size of its terms, however small they leave the result.
                terms = [
                    np.abs(x if type.constant else x[:1]) for x, type in zip(operands, types, strict=True)
                ]
                size = portable.compute(node, terms, types, 1) / 2
            elif isinstance(node, ops.LayerNorm | ops.Gelu):
                size = size + 1
            noise = rng.standard_normal((_TRIALS, *result.shape[1:]), np.float32)
            noise *= _NOISE * np.nan_to_num(size, posinf=0)
            with np.errstate(over="ignore"):
                result = result + np.concatenate([np.zeros_like(size), noise, -noise])
        values[node.name] = result
    return values
