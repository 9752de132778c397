"""Tells a wrong formula from rounding on round inputs, which often lie right at a jump of `floor` or `<`.

One addition, product or quotient gives the same bits everywhere, so a jump after it must fall the same way. A
jump after a longer sum or an approximation may fall either way.
"""

import contextlib
from collections.abc import Sequence

import numpy as np

from rebuild.checking import samples, trials
from rebuild.errors import InputError
from rebuild.graph import ops, reference
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Output, Type

_JUMP = 1e-3
"""The least difference that counts, as a share of max(1, the element). Other inputs find smaller ones."""


def has_jumps(graph: Graph) -> bool:
    """Whether the graph rounds or compares numbers anywhere, other than to find the largest."""
    return any(
        isinstance(node, ops.Floor | ops.Fmod | ops.Comparison)
        or (isinstance(node, ops.Cast) and graph.types[node.inputs[0]].dtype == "float32")
        for node in graph.nodes
    )


def round_batches(graph: Graph, feeds: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """Two batches like `feeds`: of round numbers, and of those with zeros and equal elements."""
    rng, pairs = np.random.default_rng(1), list(zip(graph.inputs, feeds, strict=True))
    plain, other = ([samples.rounded(graph, port, feed, rng) for port, feed in pairs] for _ in range(2))
    return plain, [samples.levelled(port, feed, rng) for port, feed in zip(graph.inputs, other, strict=True)]


def round_batch(graph: Graph, feeds: Sequence[Array]) -> list[Array]:
    """One batch like `feeds`, with half of its rows from each of the `round_batches`."""
    (plain, level), half = round_batches(graph, feeds), len(feeds[0]) // 2
    return [np.concatenate([a[:half], b[half:]]) for a, b in zip(level, plain, strict=True)]


def unexplained(graph: Graph, feeds: Sequence[Array], port: Output, got: Array, expected: Array) -> Array:
    """The rows in which two finite results are further apart than rounding can put them."""
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(np.abs(got.astype(np.float64) - expected), posinf=0)
        gaps[~(gaps > (0 if port.is_discrete else _JUMP * np.maximum(np.abs(expected), 1)))] = 0
    wrong = np.zeros(len(gaps), bool)
    for row in np.flatnonzero(gaps.reshape(len(gaps), -1).any(1)):
        wrong[row] = (gaps[row] > trials.MARGIN * _leeway(graph, [feed[row] for feed in feeds], port)).any()
    return wrong


def _leeway(graph: Graph, row: Sequence[Array], port: Output) -> Array | float:
    """How far rounding moves each element of the output. Once it decides a jump, there is no telling."""
    rng = np.random.default_rng(0)

    def step(node: ops.Op, operands: Sequence[Array], types: Sequence[Type], batch: int) -> Array:
        result = reference.compute(node, operands, types, batch)
        if _jumps(node, operands, result):
            raise InputError("Rounding decides a jump.")
        if (size := _size_of_error(node, operands, types, result)) is not None:
            result = trials.with_noise(result, size[0], rng)
        if node.traits.rounding in ("sum", "extreme"):
            result = np.concatenate([result[:-1], np.where(result[-1:] == 0, -result[-1:], result[-1:])])
        return result

    with np.errstate(all="ignore"), contextlib.suppress(InputError):
        results = reference.evaluate(graph, trials.of(row), step=step)[port.value].astype(np.float64)
        return np.asarray(np.nan_to_num(np.abs(results - results[0]).max(0), nan=np.inf))
    return np.inf


def _jumps(node: ops.Op, operands: Sequence[Array], results: Array) -> bool:
    if isinstance(node, ops.Fmod):
        return bool((np.abs(results - results[0]) > np.abs(operands[1]) / 2).any())
    is_stepped = isinstance(node, ops.Floor) or results.dtype != np.float32
    return is_stepped and bool(((results != results[0]) & (results == results)).any())


def _size_of_error(
    node: ops.Op, operands: Sequence[Array], types: Sequence[Type], result: Array
) -> Array | None:
    """What the node's rounding error is proportional to, or None if all libraries round it alike."""
    if node.traits.rounding == "sum":
        if not isinstance(node, ops.AvgPool2d) and not any((x % 1).any() for x in operands):
            return None
        # A sum's error follows the size of its terms, however small they leave the result.
        return reference.compute(node, [np.abs(x) for x in operands], types, len(result))
    if isinstance(node, ops.LayerNorm):
        x, weight, _ = operands
        std = np.sqrt(x.var(-1, keepdims=True) + node.epsilon)
        return np.asarray(np.abs(x * weight) / std + np.abs(result))
    if isinstance(node, ops.Gelu):
        # Its gate is one plus a number that may be near minus one.
        return np.asarray(np.abs(operands[0]))
    if isinstance(node, ops.Div):
        # XLA takes the reciprocal of a divisor that serves several elements.
        return np.abs(result) if not types[1].constant and types[1].size < result[0].size else None
    # A root may stand for an `rsqrt` or a `hypot` of the library, which is approximate.
    return np.abs(result) if node.traits.rounding == "approximate" or isinstance(node, ops.Sqrt) else None
