"""The calls of layers: products, convolutions, pools, norms and recurrent cells."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rebuild import limits
from rebuild.compose import activations, arithmetic, aten, layers, windows
from rebuild.errors import GraphError, NoRule
from rebuild.graph import ops
from rebuild.graph.values import Value, computed, stack
from rebuild.readers.torchscript.plain import Opaque
from rebuild.readers.torchscript.refusals import refuse_sampling
from rebuild.readers.torchscript.tensors import Tensor, kind, promoted

Rule = Callable[..., Any]


def _on_values(rule: Rule) -> Rule:
    """From a rule over values to one over floating-point tensors, each of whose results is a new one."""

    def on_tensors(*args: Any, **kwargs: Any) -> Any:
        tensors = [x for it in args for x in (it if isinstance(it, list) else [it]) if isinstance(x, Tensor)]
        if kind(dtype := promoted(*tensors)) < 2:
            raise NoRule(f"in {dtype}")

        def unwrapped(x: Any) -> Any:
            return x.read() if isinstance(x, Tensor) else x

        def wrapped(x: Any) -> Any:
            return Tensor.of(x, dtype) if isinstance(x, Value) else x

        given = ([*map(unwrapped, it)] if isinstance(it, list) else unwrapped(it) for it in args)
        result = rule(*given, **kwargs)
        return tuple(map(wrapped, result)) if isinstance(result, tuple) else wrapped(result)

    return on_tensors


def _matmul(a: Value, b: Value) -> Value:
    """A vector counts as a row on the left, and as a column on the right."""
    if min(a.rank, b.rank) == 0 or a.shape[-1] != b.shape[-min(b.rank, 2)]:
        raise GraphError(f"cannot multiply {a.type} by {b.type}")
    left, right = a.with_rank(2), b if b.rank > 1 else b.reshape(-1, 1)
    lead = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    product = arithmetic.multiply_matrices(left, right).broadcast(*lead, left.shape[-2], right.shape[-1])
    return product.reshape(*lead, *a.shape[-2:-1], *b.shape[1:][-1:])


def _of_rank(rank: int, rule: Rule) -> Rule:
    def checked(*args: Value, **factors: float) -> Any:
        if args[-2].rank != rank or args[-1].rank != rank:
            raise GraphError(f"it takes {rank} axes, not {args[-2].type} and {args[-1].type}")
        return rule(*args, **factors)

    return checked


def _linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    if weight.rank == 2 and weight.type.constant:
        y = layers.linear(x, weight)
    else:
        y = _matmul(x, weight.transpose(*range(weight.rank)[::-1]))
    return y if bias is None else y + bias


def _convolve(
    x: Value, weight: Value, bias: Value | None = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
    groups: int = 1,
) -> Value:  # fmt: skip
    if x.rank not in (weight.rank - 1, weight.rank):
        raise GraphError(f"cannot apply a weight of {weight.type} to {x.type}")
    stride, dilation = aten.each(stride, weight.rank - 2), aten.each(dilation, weight.rank - 2)
    if padding == "same":
        widths = windows.same_padding(x, windows.spans(weight.shape[2:], dilation), stride)
    else:
        widths = [(it, it) for it in aten.each(0 if padding == "valid" else padding, weight.rank - 2)]
    # Never folded, since small stored operands can ask for any amount of work.
    y = windows.convolve(computed(x), weight, stride, widths, dilation, groups)
    return layers.affine(y, None, bias, y.rank - weight.rank + 1)


def _convolution(
    x: Value, weight: Value, bias: Any, stride: Any, padding: Any, dilation: Any, transposed: bool,
    output_padding: Any, groups: int, benchmark: bool = False, deterministic: bool = False,
    cudnn: bool = False, tf32: bool = False,
) -> Value:  # fmt: skip
    """As a trace has it. The last four choose a GPU's kernel."""
    if transposed or any(output_padding):
        raise NoRule("transposed")
    return _convolve(x, weight, bias, stride, padding, dilation, groups)


def _max_pool(x: Value, *settings: Any) -> Any:
    return aten.RULES["max_pool2d_with_indices"](computed(x), *settings)[0]


def _average_pool(x: Value, *settings: Any) -> Any:
    return aten.RULES["avg_pool2d"](computed(x), *settings)


def _over_one_axis(pool: Rule, *neutral: int) -> Rule:
    """`neutral` has, for each of the first settings, the size that does nothing along a second axis."""

    def rule(x: Value, *settings: Any) -> Any:
        sizes = [it and [first, *aten.each(it, 1)] for first, it in zip(neutral, settings, strict=False)]
        return pool(x.reshape(*x.shape[:-1], 1, -1), *sizes, *settings[len(neutral) :]).flatten(-2)

    return rule


def _adaptive(op: type[ops.Pool], x: Value, sizes: list[int]) -> Value:
    limits.spend(nodes=sum(map(abs, sizes)))
    return windows.adaptive_pool(op, computed(x), aten.each(sizes, 2))


def _layer_norm(
    x: Value, shape: list[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn: bool = True
) -> Any:
    _require_last_axes(x, shape)
    return aten.RULES["native_layer_norm"](x, shape, weight, bias, eps)[0].reshape(*x.shape)


def _rms_norm(x: Tensor, shape: list[int], weight: Any = None, eps: float | None = None) -> Any:
    def rule(value: Value, scale: Value | None) -> Value:
        _require_last_axes(value, shape)
        epsilon = layers.default_rms_epsilon(x.dtype) if eps is None else eps
        y = layers.rms_norm(value.flatten(-len(shape)), epsilon).reshape(*value.shape)
        return y if scale is None else y * scale

    return _on_values(rule)(x, weight)


def _require_last_axes(x: Value, shape: list[int]) -> None:
    if list(x.shape[-len(shape) :]) != shape:
        raise GraphError(f"{x.type} does not end in {shape}")


def _group_norm(
    x: Value, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn: bool = True
) -> Value:
    if x.rank < 2 or x.shape[1] % groups:
        raise GraphError(f"{x.type} does not have {groups} groups of channels")
    return layers.group_norm(x, 1, groups, weight, bias, eps)


def _batch_norm(
    x: Value, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float,
    cudnn: bool,
) -> Any:  # fmt: skip
    if training:
        raise NoRule("with the statistics of the batch, as in training mode")
    if x.rank < 2:
        raise GraphError(f"{x.type} has no channels")
    return aten.RULES["native_batch_norm"](x, weight, bias, mean, variance, False, momentum, eps)[0]


def _instance_norm(
    x: Value, weight: Any, bias: Any, mean: Any, variance: Any, by_input: bool, momentum: float, eps: float,
    cudnn: bool,
) -> Any:  # fmt: skip
    if by_input and mean is None and variance is None:
        return _group_norm(x, x.shape[1], weight, bias, eps)
    return _batch_norm(x, weight, bias, mean, variance, by_input, momentum, eps, cudnn)


def _glu(x: Value, dim: int = -1) -> Value:
    first, second = x.chunk(2, dim)
    return first * activations.sigmoid(second)


def _prelu(x: Value, slopes: Value) -> Value:
    return activations.prelu(x, layers.per_channel(slopes, x, 1) if slopes.size > 1 else slopes.reshape())


def _cross_entropy(x: Value, target: Value, weight: Any, positive: Any, reduction: int = 1) -> Value:
    """A trace of a Bernoulli head has it, for the log-probability."""
    if weight or positive or reduction:
        raise NoRule("with weights or a reduction")
    return (1.0 - target) * x - activations.log_sigmoid(x)


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if train and p:
        refuse_sampling("dropout in training mode")
    return x


def _step(kind: str, x: Value, state: Sequence[Value], weights: Sequence[Any]) -> tuple[Value, ...]:
    """The next h, and for an LSTM the next c."""
    if len(state) != 1 + (kind == "lstm") or any(
        it.rank != 2 or it.shape[0] != x.shape[0] for it in (x, *state)
    ):
        raise GraphError(f"{x.type} does not fit a state of {state[0].type}")
    if len(weights) > 4 or any(it.rank != 2 for it in weights[:2]):
        raise NoRule("with projections")
    if kind == "lstm":
        return layers.lstm_cell(x, state[0], state[1], *weights)
    if kind == "gru":
        return (layers.gru_cell(x, state[0], *weights),)
    total = layers.linear(x, *weights[::2]) + layers.linear(state[0], *weights[1::2])
    return (activations.tanh(total) if kind == "rnn_tanh" else activations.relu(total),)


def _cell(kind: str, x: Value, state: Any, *weights: Any) -> Any:
    return _step(kind, x, state, weights) if kind == "lstm" else _step(kind, x, [state], weights)[0]


def _recurrent(
    kind: str, x: Value, state: Any, weights: list[Value], has_biases: bool, depth: int, dropout: float,
    train: bool, bidirectional: bool, batch_first: bool,
) -> tuple[Value, ...]:  # fmt: skip
    if train and dropout and depth > 1:
        refuse_sampling("dropout in training mode")
    count, parts = len(layers.cell_weights(has_biases)), state if kind == "lstm" else [state]
    if bidirectional or not isinstance(weights, list) or len(weights) != count * depth:
        raise NoRule("in both directions, with projections, or on packed sequences")
    if x.rank != 3 or any(part.rank != 3 or part.shape[0] != depth for part in parts):
        raise GraphError(f"{x.type} does not fit a state of {parts[0].type}")
    time = int(batch_first)
    steps, last = [x.select(index, time) for index in range(x.shape[time])], []
    for layer in range(depth):
        carried = tuple(part.select(layer) for part in parts)
        for index, step in enumerate(steps):
            carried = _step(kind, step, carried, weights[layer * count : (layer + 1) * count])
            steps[index] = carried[0]
        last.append(carried)
    return stack(steps, time), *(stack(layered) for layered in zip(*last, strict=True))


_KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
RECURRENT = {f"torch.{kind}{form}" for kind in _KINDS for form in ("", "_cell")}

_adaptive_mean, _adaptive_max = (functools.partial(_adaptive, op) for op in (ops.AvgPool2d, ops.MaxPool2d))
_LAYERS: dict[str, Rule] = {
    "linear": _linear,
    "matmul": _matmul,
    "mm": _of_rank(2, _matmul),
    "bmm": _of_rank(3, _matmul),
    "addmm": _of_rank(2, aten.RULES["addmm"]),
    **dict.fromkeys(("conv1d", "conv2d", "_convolution_mode"), _convolve),
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    "max_pool1d": _over_one_axis(_max_pool, 1, 1, 0, 1),
    "max_pool2d": _max_pool,
    "avg_pool1d": _over_one_axis(_average_pool, 1, 1, 0),
    "avg_pool2d": _average_pool,
    "adaptive_avg_pool1d": _over_one_axis(_adaptive_mean, 1),
    "adaptive_avg_pool2d": _adaptive_mean,
    "adaptive_max_pool1d": lambda x, sizes: (_over_one_axis(_adaptive_max, 1)(x, sizes), Opaque("indices")),
    "adaptive_max_pool2d": lambda x, sizes: (_adaptive_max(x, sizes), Opaque("indices")),
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "binary_cross_entropy_with_logits": _cross_entropy,
    "glu": _glu,
    "prelu": _prelu,
    **{kind: functools.partial(_recurrent, kind) for kind in _KINDS},
    **{f"{kind}_cell": functools.partial(_cell, kind) for kind in _KINDS},
}
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")

CALLS: dict[str, Rule] = {
    **{name: _on_values(rule) for name, rule in _LAYERS.items()},
    "rms_norm": _rms_norm,
    **{name + ending: _dropout for name in _DROPOUTS for ending in ("", "_")},
}
