"""Layers and cells, as ops or compositions of ops. Weights are in PyTorch's layouts."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from rebuild.compose.activations import Activation, sigmoid, tanh
from rebuild.errors import GraphError
from rebuild.graph import ops
from rebuild.graph.builder import Builder
from rebuild.graph.ports import Array
from rebuild.graph.values import Operand, Value, apply, as_value, constant, matmul

Numbers = TypeVar("Numbers", Value, Array)


def linear(x: Value, weight: Operand, bias: Operand | None = None) -> Value:
    """A weight of [out, in] or, for an x of [..., agents, in], one for each agent: [agents, out, in]."""
    weight = as_value(weight)
    if weight.rank != 3:
        return apply(ops.Linear, x, weight, *([] if bias is None else [bias]))
    y = matmul(x.reshape(*x.shape[:-1], 1, x.shape[-1]), weight.transpose(0, 2, 1)).flatten(-2)
    return y if bias is None else y + bias


def conv2d(
    x: Value,
    weight: Operand,
    bias: Operand | None = None,
    *,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0, 0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
) -> Value:
    """`padding` is top, left, bottom, right."""
    sizes = {"stride": stride, "padding": padding, "dilation": dilation}
    settings = {name: tuple(map(int, given)) for name, given in sizes.items()}
    return apply(ops.Conv2d, x, weight, *([] if bias is None else [bias]), groups=int(groups), **settings)


def layer_norm(x: Value, weight: Operand | None, bias: Operand | None, epsilon: float) -> Value:
    """Layer normalisation over the last axis."""
    weight = np.ones(x.shape[-1:]) if weight is None else weight
    bias = np.zeros(x.shape[-1:]) if bias is None else bias
    return apply(ops.LayerNorm, x, weight, bias, epsilon=float(epsilon))


def default_rms_epsilon(dtype: str) -> float:
    """What torch's `rms_norm` adds if it is given no epsilon, for an input of this type."""
    return float(np.finfo(dtype).eps)


def rms_norm(x: Value, epsilon: float) -> Value:
    """RMS normalisation over the last axis."""
    return x / apply(ops.Sqrt, (x * x).mean(keepdims=True) + epsilon)


def batch_norm(x: Value, mean: Array, variance: Array, weight: Array, bias: Array, epsilon: float) -> Value:
    """Batch normalisation with running statistics, whose shape must broadcast against x."""
    with np.errstate(all="ignore"):
        scale = weight / np.sqrt(variance.astype(np.float64) + epsilon)
    return (x - constant(mean, "norm_mean")) * constant(scale, "norm_scale") + constant(bias, "norm_shift")


def per_channel(numbers: Numbers, x: Value, axis: int) -> Numbers:
    """One number, or one for each position along this axis of x, in a shape that broadcasts against x."""
    if numbers.size not in (1, x.shape[axis]):
        raise GraphError(f"{numbers.size} channels do not fit axis {axis} of {x.type}")
    return numbers.reshape(-1, *(1,) * (x.rank - axis - 1))


def affine(x: Value, weight: Numbers | None, bias: Numbers | None, axis: int) -> Value:
    x = x if weight is None else x * per_channel(weight, x, axis)
    return x if bias is None else x + per_channel(bias, x, axis)


def group_norm(
    x: Value, axis: int, groups: int, weight: Numbers | None, bias: Numbers | None, epsilon: float
) -> Value:
    """Group normalisation of the channels along `axis`."""
    normal = layer_norm(x.reshape(*x.shape[:axis], groups, -1), None, None, epsilon)
    return affine(normal.reshape(*x.shape), weight, bias, axis)


def standardize(x: Value, mean: npt.ArrayLike, std: npt.ArrayLike) -> Value:
    """`(x - mean) / std`, as exact as float64 statistics are."""
    mean, std = np.asarray(mean, np.float64), np.asarray(std, np.float64)
    # Beside a deviation that float32 takes for infinite, x counts for nothing, but a mean as large does.
    is_vast = np.isfinite(std) & (std > np.finfo(np.float32).max)
    if np.any(is_vast & (mean != 0)):
        with np.errstate(all="ignore"):
            shift = np.where(is_vast, mean / std, 0)
        return standardize(x, np.where(is_vast, 0, mean), std) - constant(shift, "obs_shift")
    high = constant(mean, "obs_mean")
    x = x - high
    # Where a mean is large beside its deviation, what float32 drops of it would move the action.
    with np.errstate(all="ignore"):
        rest = mean - np.asarray(high.array)
    if np.any(np.abs(rest) > 2e-7 * np.abs(std)):
        x = x - constant(rest, "obs_mean_rest")
    return x / constant(std, "obs_std")


def cell_weights(has_bias: bool = True) -> tuple[str, ...]:
    """torch's names for the weights that `recurrent` takes, in their order."""
    return ("weight_ih", "weight_hh", "bias_ih", "bias_hh")[: 4 if has_bias else 2]


def recurrent(builder: Builder, x: Value, weights: Sequence[Operand], *, is_lstm: bool) -> Value:
    """One LSTM or GRU layer, which keeps its h and then its c in the builder's state."""
    h = builder.state(*x.shape[:-1], as_value(weights[1]).shape[-1])
    if is_lstm:
        c = builder.state(*h.shape)
        next_h, next_c = lstm_cell(x, h, c, *weights)
        builder.update(c, next_c)
    else:
        next_h = gru_cell(x, h, *weights)
    builder.update(h, next_h)
    return next_h


def lstm_cell(
    x: Value, h: Value, c: Value, *weights: Any, gate: Activation = sigmoid, activation: Activation = tanh
) -> tuple[Value, Value]:
    """The next h and c, from the `cell_weights`. The gates are in the order input, forget, cell, output."""
    i, f, g, o = _gates(linear(x, *weights[::2]) + linear(h, *weights[1::2]), 4, c)
    c = gate(f) * c + gate(i) * activation(g)
    return gate(o) * activation(c), c


def gru_cell(
    x: Value, h: Value, *weights: Any, gate: Activation = sigmoid, activation: Activation = tanh
) -> Value:
    """The next h, from the `cell_weights`. The gates are in the order reset, update, new."""
    x_reset, x_update, x_new = _gates(linear(x, *weights[::2]), 3, h)
    h_reset, h_update, h_new = _gates(linear(h, *weights[1::2]), 3, h)
    new = activation(x_new + gate(x_reset + h_reset) * h_new)
    return new + gate(x_update + h_update) * (h - new)


def split_for_reset_first(weights: Sequence[Value]) -> list[list[Value]]:
    """The `cell_weights` as `gru_cell_reset_first` takes them: those of x, of h's gates, and of the new h."""
    size = weights[1].shape[-1]
    gates, new = zip(*(weight.split([2 * size, size], 0) for weight in weights[1::2]), strict=True)
    return [list(weights[::2]), list(gates), list(new)]


def gru_cell_reset_first(
    x: Value, h: Value, *weights: Any, gate: Activation = sigmoid, activation: Activation = tanh
) -> Value:
    """The GRU of the first paper, which resets h before its weights, where torch does so after them."""
    of_x, of_gates, of_new = weights
    x_reset, x_update, x_new = _gates(linear(x, *of_x), 3, h)
    h_reset, h_update = _gates(linear(h, *of_gates), 2, h)
    new = activation(x_new + linear(gate(x_reset + h_reset) * h, *of_new))
    return new + gate(x_update + h_update) * (h - new)


def _gates(joined: Value, count: int, state: Value) -> list[Value]:
    if joined.shape[-1] != count * state.shape[-1]:
        raise GraphError(f"{joined.type} is not {count} gates for a state of {state.type}")
    return joined.chunk(count)
