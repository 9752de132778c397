"""Tells a wrong formula from rounding on round inputs, which often lie right at a jump of `floor` or `<`.

One addition, product or quotient gives the same bits everywhere, so a jump after it must fall the same way. A
jump after a longer sum or an approximation may fall either way.
"""

from collections.abc import Sequence

import numpy as np

from rebuild.errors import InputError
from rebuild.graph import ops, reference
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Output

_JUMP = 1e-3
"""The least difference that counts, as a share of max(1, the element). Other inputs find smaller ones."""
_TRIALS = 4
_NOISE = 4 * float(np.finfo(np.float32).eps)
_MARGIN = 4

# Ops whose last bits depend on the library, the chip and the compiler.
SUMS = ops.Linear | ops.Conv2d | ops.Matmul | ops.AvgPool2d | ops.ReduceSum
APPROXIMATE = (
    ops.LayerNorm | ops.Softmax | ops.Elu | ops.Gelu | ops.Silu | ops.Mish | ops.Softplus | ops.Tanh
    | ops.Sigmoid | ops.Exp | ops.Log | ops.Erf | ops.Sin | ops.Cos | ops.Pow
)  # fmt: skip
_EXTREMES = ops.Relu | ops.Maximum | ops.Minimum | ops.Clip | ops.ReduceMax | ops.MaxPool2d
"""Like a sum, these may give a zero either sign."""


def unexplained(graph: Graph, feeds: Sequence[Array], port: Output, got: Array, expected: Array) -> Array:
    """The rows in which two finite results are further apart than rounding can put them."""
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(np.abs(got.astype(np.float64) - expected), posinf=0)
        gaps[~(gaps > (0 if port.is_discrete else _JUMP * np.maximum(np.abs(expected), 1)))] = 0
    wrong = np.zeros(len(gaps), bool)
    for row in np.flatnonzero(gaps.reshape(len(gaps), -1).any(1)):
        wrong[row] = (gaps[row] > _MARGIN * _leeway(graph, [feed[row] for feed in feeds], port)).any()
    return wrong


def _leeway(graph: Graph, row: Sequence[Array], port: Output) -> Array | float:
    """How far rounding moves each element of the output. Once it decides a jump, there is no telling."""
    rng, batch = np.random.default_rng(0), 1 + 2 * _TRIALS
    values = dict(graph.tensors)
    values |= {it.value: np.stack([x] * batch) for it, x in zip(graph.inputs, row, strict=True)}
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            operands, types = [values[name] for name in node.inputs], [graph.types[it] for it in node.inputs]
            try:
                result = reference.compute(node, operands, types, batch)
            except InputError:
                return np.inf
            if _jumps(node, operands, result):
                return np.inf
            if (size := _size_of_error(graph, node, operands, result)) is not None:
                # Each trial has a twin with the opposite errors, so that one of the two crosses a jump.
                noise = rng.standard_normal((_TRIALS, *result.shape[1:]), np.float32)
                noise *= _NOISE * np.nan_to_num(size[0], posinf=0)
                result = result + np.concatenate([np.zeros_like(noise[:1]), noise, -noise])
            if isinstance(node, SUMS | _EXTREMES):
                result = np.concatenate([result[:-1], np.where(result[-1:] == 0, -result[-1:], result[-1:])])
            values[node.name] = result
        trials = values[port.value].astype(np.float64)
        return np.asarray(np.nan_to_num(np.abs(trials - trials[0]).max(0), nan=np.inf))


def _jumps(node: ops.Op, operands: Sequence[Array], trials: Array) -> bool:
    if isinstance(node, ops.Fmod):
        return bool((np.abs(trials - trials[0]) > np.abs(operands[1]) / 2).any())
    is_stepped = isinstance(node, ops.Floor) or trials.dtype != np.float32
    return is_stepped and bool(((trials != trials[0]) & (trials == trials)).any())


def _size_of_error(graph: Graph, node: ops.Op, operands: Sequence[Array], result: Array) -> Array | None:
    """What the node's rounding error is proportional to, or None if all libraries round it alike."""
    if isinstance(node, SUMS):
        if not isinstance(node, ops.AvgPool2d) and not any((x % 1).any() for x in operands):
            return None
        # A sum's error follows the size of its terms, however small they leave the result.
        types = [graph.types[name] for name in node.inputs]
        return reference.compute(node, [np.abs(x) for x in operands], types, len(result))
    if isinstance(node, ops.LayerNorm):
        x, weight, _ = operands
        error: Array = np.abs(x * weight) / np.sqrt(x.var(-1, keepdims=True) + node.epsilon) + np.abs(result)
        return error
    if isinstance(node, ops.Gelu):
        # Its gate is one plus a number that may be near minus one.
        size: Array = np.abs(operands[0])
        return size
    if isinstance(node, ops.Div):
        # XLA takes the reciprocal of a divisor that serves several elements.
        divisor = graph.types[node.inputs[1]]
        return np.abs(result) if not divisor.constant and divisor.size < result[0].size else None
    # A root may stand for an `rsqrt` or a `hypot` of the library, which is approximate.
    return np.abs(result) if isinstance(node, APPROXIMATE | ops.Sqrt) else None
