"""What each op computes, in NumPy. Every export is checked against this."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rebuild.errors import InputError
from rebuild.graph import ops
from rebuild.graph.erf import erf
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Type

Disturb = Callable[[ops.Op, Array], Array]
"""From a node and its result to the result that later nodes get."""


def run(graph: Graph, feeds: Sequence[Array]) -> list[Array]:
    """The outputs for one batch. `feeds` has one array for each input, of its exact type."""
    values = evaluate(graph, feeds, only={port.value for port in graph.outputs})
    return [np.array(values[port.value], order="C") for port in graph.outputs]


def evaluate(
    graph: Graph,
    feeds: Sequence[Array],
    disturb: Disturb = lambda node, result: result,
    step: Callable[[ops.Op, Sequence[Array], Sequence[Type], int], Array] | None = None,
    only: Collection[str] | None = None,
) -> dict[str, Array]:
    """Every value for one batch, by name. `step` replaces `compute`, and its results pass `disturb`.

    With `only`, any other value is freed after its last use.
    """
    values = {**graph.tensors, **{port.value: feed for port, feed in zip(graph.inputs, feeds, strict=True)}}
    for node in graph.nodes:
        for name in graph.nan_checks.get(node.name, ()):
            _without_nan(values[name])
        operands = [values[name] for name in node.inputs]
        types = [graph.types[name] for name in node.inputs]
        values[node.name] = disturb(node, (step or compute)(node, operands, types, len(feeds[0])))
        for name in () if only is None else node.inputs:
            if graph.users[name][-1] is node and name not in (only or ()):
                values.pop(name, None)
    return values


def compute(node: ops.Op, operands: Sequence[Array], types: Sequence[Type], batch: int) -> Array:
    """One node's result. Operands have a batch axis unless their type is constant."""
    with np.errstate(all="ignore"):
        if isinstance(node, ops.Broadcast):
            return np.broadcast_to(operands[0], (batch, *node.shape))
        if isinstance(node, ops.Gather):
            (x, indices), axis = operands, node.axis if types[0].constant else node.axis + 1
            return np.take(x, _checked(indices, x.shape[axis]), axis)
        return _FORMULAS[type(node)](node, *operands)


def portable(node: ops.Op, operands: Sequence[Array], types: Sequence[Type], batch: int) -> Array:
    """`compute` in double precision, rounded once, for numbers that go into a file.

    The last bits of a sum or of exp follow the processor and the BLAS, and this rounds them away. Plain
    arithmetic keeps its float32 result.
    """
    wide = [x.astype(np.float64) if x.dtype == np.float32 else x for x in operands]
    result = compute(node, wide, types, batch)
    with np.errstate(over="ignore"):
        return result.astype(np.float32) if result.dtype == np.float64 else result


def _linear(node: ops.Linear, x: Array, weight: Array, bias: Array | None = None) -> Array:
    y: Array = x @ weight.T
    return y if bias is None else y + bias


def _windows(x: Array, span: Sequence[int], stride: ops.Pair, padding: ops.Padding, fill: float) -> Array:
    top, left, bottom, right = padding
    padded = np.pad(x, [(0, 0)] * (x.ndim - 2) + [(top, bottom), (left, right)], constant_values=fill)
    windows = sliding_window_view(padded, tuple(span), (-2, -1))
    return windows[..., :: stride[0], :: stride[1], :, :]


def _conv2d(node: ops.Conv2d, x: Array, weight: Array, bias: Array | None = None) -> Array:
    down, across = node.dilation
    span = (weight.shape[2] - 1) * down + 1, (weight.shape[3] - 1) * across + 1
    windows = _windows(x, span, node.stride, node.padding, 0)[..., ::down, ::across]
    groups = zip(np.split(windows, node.groups, -5), np.split(weight, node.groups), strict=True)
    y = np.concatenate([np.tensordot(part, kernel, ((-5, -2, -1), (1, 2, 3))) for part, kernel in groups], -1)
    return np.moveaxis(y if bias is None else y + bias, -1, -3)


def _layer_norm(node: ops.LayerNorm, x: Array, weight: Array, bias: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    variance = np.square(centred).mean(-1, keepdims=True)
    y: Array = centred / np.sqrt(variance + node.epsilon) * weight + bias
    return y


def _gelu(node: ops.Gelu, x: Array) -> Array:
    if node.form == "erf":
        gate = erf(x / math.sqrt(2))
    else:
        gate = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    y: Array = x / 2 * (1 + gate)
    return y


def _power(node: ops.Pow, a: Array, b: Array) -> Array:
    # NumPy's float32 one may miss a whole result, such as 5 for 0.2 ** -1.
    y: Array = np.power(a, b, dtype=np.float64).astype(a.dtype)
    return y


def _softmax(node: ops.Softmax, x: Array) -> Array:
    powers = np.exp(x - x.max(node.axis + 1, keepdims=True))
    y: Array = powers / powers.sum(node.axis + 1, keepdims=True)
    return y


def _without_nan(x: Array) -> Array:
    if np.isnan(x).any():
        raise InputError("The scores hold NaN, so no action is the best.", "Check the observation for NaN.")
    return x


def _checked(indices: Array, size: int) -> Array:
    if (outside := indices[(indices < 0) | (indices >= size)]).size:
        raise InputError(f"The index {outside[0]} is out of range: it must be from 0 to {size - 1}.")
    return indices


def _one_hot(node: ops.OneHot, indices: Array) -> Array:
    return np.equal(_checked(indices, node.depth)[..., None], np.arange(node.depth)).astype(np.float32)


def _top_k(node: ops.TopK, x: Array) -> Array:
    order = np.argsort(-_without_nan(x), node.axis + 1, kind="stable")
    return order.take(range(node.count), node.axis + 1).astype(np.int64, copy=False)


def _take_along(node: ops.TakeAlong, x: Array, indices: Array) -> Array:
    return np.take_along_axis(x, _checked(indices, x.shape[node.axis + 1]), node.axis + 1)


def _plain(function: Callable[..., Any]) -> Callable[..., Array]:
    return lambda node, *operands: function(*operands)


_FORMULAS: dict[type[ops.Op], Callable[..., Array]] = {
    ops.Linear: _linear,
    ops.Conv2d: _conv2d,
    ops.MaxPool2d: lambda n, x: _windows(x, n.kernel, n.stride, n.padding, -np.inf).max((-2, -1)),
    ops.AvgPool2d: lambda n, x: _windows(x, n.kernel, n.stride, n.padding, 0).mean((-2, -1)),
    ops.LayerNorm: _layer_norm,
    ops.Matmul: _plain(np.matmul),
    ops.Relu: lambda n, x: np.maximum(x, 0),
    ops.LeakyRelu: lambda n, x: np.where(x > 0, x, n.slope * x),
    ops.Elu: lambda n, x: np.where(x > 0, x, n.alpha * np.expm1(x)),
    ops.Gelu: _gelu,
    ops.Silu: lambda n, x: x / (1 + np.exp(-x)),
    ops.Mish: lambda n, x: x * np.tanh(np.logaddexp(x, 0)),
    ops.Softplus: lambda n, x: np.logaddexp(x, 0),
    ops.Tanh: _plain(np.tanh),
    ops.Sigmoid: lambda n, x: 1 / (1 + np.exp(-x)),
    ops.Exp: _plain(np.exp),
    ops.Log: _plain(np.log),
    ops.Sqrt: _plain(np.sqrt),
    ops.Erf: _plain(erf),
    ops.Abs: _plain(np.abs),
    ops.Floor: _plain(np.floor),
    ops.Sin: _plain(np.sin),
    ops.Cos: _plain(np.cos),
    ops.Cast: lambda n, x: x.astype(n.to),
    ops.Add: _plain(np.add),
    ops.Sub: _plain(np.subtract),
    ops.Mul: _plain(np.multiply),
    ops.Div: _plain(np.divide),
    ops.Fmod: _plain(np.fmod),
    ops.Pow: _power,
    ops.Maximum: _plain(np.maximum),
    ops.Minimum: _plain(np.minimum),
    ops.Less: _plain(np.less),
    ops.Equal: _plain(np.equal),
    ops.Clip: lambda n, x, low, high: np.minimum(np.maximum(x, low), high),
    ops.Where: _plain(np.where),
    ops.ReduceSum: lambda n, x: x.sum(n.axis + 1),
    ops.ReduceMax: lambda n, x: x.max(n.axis + 1),
    ops.Argmax: lambda n, x: np.asarray(_without_nan(x).argmax(n.axis + 1), np.int64),
    ops.Softmax: _softmax,
    ops.Reshape: lambda n, x: x.reshape(len(x), *n.shape),
    ops.Transpose: lambda n, x: x.transpose(0, *(axis + 1 for axis in n.axes)),
    ops.Slice: lambda n, x: x[(slice(None),) * (n.axis + 1) + (slice(n.start, n.stop),)],
    ops.Concat: lambda n, *parts: np.concatenate(parts, n.axis + 1),
    ops.OneHot: _one_hot,
    ops.TopK: _top_k,
    ops.TakeAlong: _take_along,
}
