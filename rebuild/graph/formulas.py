"""What each op computes, in NumPy: the one formula that `predict` and every check share.

A formula takes float32 or float64 in any memory order, and never writes to an operand. Its caller silences
NumPy's warnings.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from rebuild.errors import InputError
from rebuild.graph import ops, windows
from rebuild.graph.erf import erf
from rebuild.graph.ports import Array, Type

# NumPy takes these sooner than Python's numbers, and they leave the other operand's type as it is.
_ZERO, _HALF, _ONE = (np.array(number, np.float32) for number in (0, 0.5, 1))


def formula_of(node: ops.Op, types: Sequence[Type]) -> Callable[..., Array]:
    """The function from a node's operands to its result. That of a broadcast also takes the batch size."""
    if isinstance(node, ops.Gather):
        return partial(_gather, node.axis if types[0].constant else node.axis + 1)
    return _FUNCTIONS.get(type(node)) or partial(_FORMULAS[type(node)], node)


def without_nan(x: Array) -> Array:
    if np.count_nonzero(np.isnan(x)):
        raise InputError("The scores hold NaN, so no action is the best.", "Check the observation for NaN.")
    return x


def _linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    if x.ndim > 2:  # One product for all rows, where NumPy would make one for each sample.
        return _linear(x.reshape(-1, x.shape[-1]), weight, bias).reshape(*x.shape[:-1], len(weight))
    # `dot` starts sooner than `@`, but takes a lone element for a factor, and then 0 times NaN is 0.
    y: Array = x.dot(weight.T) if x.shape[1] > 1 else x @ weight.T
    if bias is not None:
        y += bias
    return y


def _layer_norm(node: ops.LayerNorm, x: Array, weight: Array, bias: Array) -> Array:
    y: Array = x - _mean(x)
    y /= np.sqrt(_mean(np.square(y)) + node.epsilon)
    y *= weight
    y += bias
    return y


def _mean(x: Array) -> Array:
    """Of the last axis, which is kept. `ndarray.mean` takes several times as long to start."""
    y: Array = np.add.reduce(x, -1, keepdims=True) / x.shape[-1]
    return y


def _leaky_relu(node: ops.LeakyRelu, x: Array) -> Array:
    scaled = node.slope * x
    # `where` is slow on signs that the processor cannot predict.
    y: Array = np.maximum(x, scaled) if 0 < np.float32(node.slope) <= 1 else np.where(x > 0, x, scaled)
    return y


def _elu(node: ops.Elu, x: Array) -> Array:
    # exp(x) - 1 is 2t / (1 - t) for t = tanh(x / 2). That is as precise near 0 as `expm1`, which on most
    # processors NumPy works out one element at a time.
    y: Array = np.minimum(x, _ZERO)
    y *= _HALF
    np.tanh(y, y)
    divisor = _ONE - y
    y += y
    y /= divisor
    if node.alpha != 1:
        y *= node.alpha
    y += np.maximum(x, _ZERO, out=divisor)
    return y


def _gelu(node: ops.Gelu, x: Array) -> Array:
    if node.form == "erf":
        gate = erf(x / math.sqrt(2))
    else:
        gate = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))
    gate += _ONE
    gate *= x * _HALF
    return gate


def _one_plus_exp_of_minus(x: Array) -> Array:
    y: Array = np.negative(x)
    np.exp(y, y)
    y += _ONE
    return y


def _power(a: Array, b: Array) -> Array:
    # NumPy's float32 one may miss a whole result, such as 5 for 0.2 ** -1.
    y: Array = np.power(a, b, dtype=np.float64).astype(a.dtype)
    return y


def _softmax(node: ops.Softmax, x: Array) -> Array:
    y: Array = x - np.maximum.reduce(x, node.axis + 1, keepdims=True)
    np.exp(y, y)
    y /= np.add.reduce(y, node.axis + 1, keepdims=True)
    return y


def _checked(indices: Array, size: int) -> Array:
    if (outside := indices[(indices < 0) | (indices >= size)]).size:
        raise InputError(f"The index {outside[0]} is out of range: it must be from 0 to {size - 1}.")
    return indices


def _gather(axis: int, x: Array, indices: Array) -> Array:
    return x.take(_checked(indices, x.shape[axis]), axis)


def _one_hot(node: ops.OneHot, indices: Array) -> Array:
    return np.equal(_checked(indices, node.depth)[..., None], np.arange(node.depth)).astype(np.float32)


def _top_k(node: ops.TopK, x: Array) -> Array:
    order = np.argsort(-without_nan(x), node.axis + 1, kind="stable")
    return order.take(range(node.count), node.axis + 1).astype(np.int64, copy=False)


def _take_along(node: ops.TakeAlong, x: Array, indices: Array) -> Array:
    return np.take_along_axis(x, _checked(indices, x.shape[node.axis + 1]), node.axis + 1)


_FUNCTIONS: dict[type[ops.Op], Callable[..., Array]] = {
    ops.Linear: _linear,
    ops.Matmul: np.matmul,
    ops.Relu: lambda x: np.maximum(x, _ZERO),
    ops.Silu: lambda x: x / _one_plus_exp_of_minus(x),
    ops.Mish: lambda x: x * np.tanh(np.logaddexp(x, _ZERO)),
    ops.Softplus: lambda x: np.logaddexp(x, _ZERO),
    ops.Tanh: np.tanh,
    ops.Sigmoid: lambda x: _ONE / _one_plus_exp_of_minus(x),
    ops.Exp: np.exp,
    ops.Log: np.log,
    ops.Sqrt: np.sqrt,
    ops.Erf: erf,
    ops.Abs: np.abs,
    ops.Floor: np.floor,
    ops.Sin: np.sin,
    ops.Cos: np.cos,
    ops.Add: np.add,
    ops.Sub: np.subtract,
    ops.Mul: np.multiply,
    ops.Div: np.divide,
    ops.Fmod: np.fmod,
    ops.Pow: _power,
    ops.Maximum: np.maximum,
    ops.Minimum: np.minimum,
    ops.Less: np.less,
    ops.Equal: np.equal,
    ops.Clip: lambda x, low, high: np.minimum(np.maximum(x, low), high),
    ops.Where: np.where,
}
"""The ops that have no settings."""

_FORMULAS: dict[type[ops.Op], Callable[..., Array]] = {
    ops.Conv2d: windows.conv2d,
    ops.MaxPool2d: windows.max_pool,
    ops.AvgPool2d: windows.average_pool,
    ops.LayerNorm: _layer_norm,
    ops.LeakyRelu: _leaky_relu,
    ops.Elu: _elu,
    ops.Gelu: _gelu,
    ops.Cast: lambda n, x: x.astype(n.to),
    ops.ReduceSum: lambda n, x: np.add.reduce(x, n.axis + 1),
    ops.ReduceMax: lambda n, x: np.maximum.reduce(x, n.axis + 1),
    ops.Argmax: lambda n, x: np.asarray(without_nan(x).argmax(n.axis + 1), np.int64),
    ops.Softmax: _softmax,
    ops.Reshape: lambda n, x: x.reshape(len(x), *n.shape),
    ops.Transpose: lambda n, x: x.transpose(0, *[axis + 1 for axis in n.axes]),
    ops.Slice: lambda n, x: x[(slice(None),) * (n.axis + 1) + (slice(n.start, n.stop),)],
    ops.Concat: lambda n, *parts: np.concatenate(parts, n.axis + 1),
    ops.Broadcast: lambda n, x, batch: np.broadcast_to(x, (batch, *n.shape)),
    ops.OneHot: _one_hot,
    ops.TopK: _top_k,
    ops.TakeAlong: _take_along,
}
"""The ops that have settings, and so take their node first."""
