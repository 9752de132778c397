"""ATen's arithmetic, layers and plain layout ops. A rule takes the op's own arguments, with values for
tensors, and gives the right elements in the right order. Its caller sets the shape."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rebuild.compose import activations, arithmetic, indexing, layers, windows
from rebuild.compose.arithmetic import choose, equal, reduce, truth
from rebuild.errors import NoRule
from rebuild.graph import ops
from rebuild.graph.values import Operand, Value, as_value, where

_MAY_OVERFLOW = {"add", "sub", "rsub", "mul", "neg", "pow", "abs", "sum", "prod", "cumsum", "cumprod"}
_MAY_GIVE_MINUS_ZERO = {"mul", "neg", "div", "fmod", "remainder"}


def in_type(name: str, result: Any, target: str) -> Any:
    """What the rule of this name gave, as it comes out in the type `target`."""
    if name in _MAY_GIVE_MINUS_ZERO and "int" in target:
        result = arithmetic.without_minus_zero(result)
    return arithmetic.in_type(result, target) if name in _MAY_OVERFLOW else result


def _same(x: Value, *shape: Any, **settings: Any) -> Value:
    return x


def _scaled(x: Operand, factor: float) -> Operand:
    return x if factor == 1 else x * factor


def _divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return arithmetic.floor_divide(a, b)
    return as_value(a) / b if rounding_mode is None else arithmetic.truncate(as_value(a) / b)


def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    if input_scale < 0:
        raise NoRule("with a negative input_scale")
    if input_scale == 1:
        return activations.elu(x, alpha) * scale
    return (activations.relu(x) + activations.elu(x.clip(-np.inf, 0.0) * input_scale, alpha)) * scale


def _expand(x: Value, sizes: Sequence[int], implicit: bool = False) -> Value:
    return x.broadcast(
        *(x.shape[axis - len(sizes)] if size == -1 else size for axis, size in enumerate(sizes))
    )


def _over(along: Callable[[Value, int], Value]) -> Callable[..., Value]:
    """A reduction whose `dim` is one axis, several, or none for all."""

    def rule(x: Value, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Value:
        return reduce(x, [dim] if isinstance(dim, int) else dim or range(x.rank), along)

    return rule


_sum, _mean, _argmax = _over(Value.sum), _over(Value.mean), _over(Value.argmax)
_amax, _amin = _over(Value.max), _over(arithmetic.smallest)


def _variance(x: Value, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Value:
    # Equal numbers have a variance of exactly zero, except where torch rounds their mean: for one result.
    top = _amax(x, dim)
    shifted = x - top if top.size > 1 else x
    centred = shifted - _mean(shifted, dim)
    total = _sum(centred * centred, dim)
    return total / (x.size // total.size - (1 if correction is None else correction))


def _norm(x: Value, ord: float = 2, dim: Any = None, keepdim: bool = False) -> Value:
    if math.isinf(ord):
        return (_amax if ord > 0 else _amin)(arithmetic.absolute(x), dim)
    if ord == 0:
        return _sum(truth(x), dim)
    sizes = x if ord == 2 else arithmetic.absolute(x)
    return arithmetic.power(_sum(arithmetic.power(sizes, ord), dim), 1 / ord)


def _distances(a: Value, b: Value, p: float, compute_mode: Any = None) -> Value:
    return _norm(a.reshape(*a.shape[:-1], 1, -1) - b.reshape(*b.shape[:-2], 1, *b.shape[-2:]), p, -1)


def _log_sum_exp(x: Value, dim: Any, keepdim: bool = False) -> Value:
    top = _amax(x, dim).clip(-3e38, 3e38)
    return arithmetic.log(_sum(arithmetic.exp(x - top), dim)) + top


def _safe_softmax(x: Value, dim: int, dtype: Any = None) -> Value:
    """Zeros for a row that is masked out altogether."""
    scores = x.before_reshape
    if isinstance(scores.op, ops.Matmul):
        return x.softmax(dim)
    return choose(equal(_amax(x, dim), -np.inf), 0.0, x.softmax(dim))


def _layer_norm(x: Value, shape: Sequence[int], weight: Any, bias: Any, epsilon: float) -> list[Value]:
    rows, weight, bias = x.flatten(-len(shape)), weight and weight.flatten(), bias and bias.flatten()
    if all(part is None or part.type.constant for part in (weight, bias)):
        return [layers.layer_norm(rows, weight, bias, epsilon)]
    return [layers.affine(layers.layer_norm(rows, None, None, epsilon), weight, bias, rows.rank - 1)]


def _group_norm(
    x: Value, weight: Any, bias: Any, batch: int, channels: int, area: int, groups: int, epsilon: float
) -> list[Value]:
    return [layers.group_norm(x, 1, groups, weight, bias, epsilon)]


def _batch_norm(
    x: Value, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, _: float, epsilon: float
) -> list[Value]:
    if training:
        # This is how instance norm arrives: with each sample's channels as a batch of one.
        if x.shape[0] != 1:
            raise NoRule("with the statistics of the batch")
        return [layers.group_norm(x, 1, x.shape[1], weight, bias, epsilon)]
    scale = 1.0 / arithmetic.sqrt(variance + epsilon)
    centred = x - layers.per_channel(mean, x, 1)
    return [layers.affine(centred, scale if weight is None else scale * weight, bias, 1)]


def _batch_norm_of_older_torch(x: Value, weight: Any, bias: Any, *rest: Any) -> list[Value]:
    """One overload leaves out the running statistics."""
    statistics: list[Any] = [None] * (5 - len(rest))
    return _batch_norm(x, weight, bias, *statistics, *rest)


def each(sizes: int | Sequence[int], count: int) -> list[int]:
    sizes = [sizes] if isinstance(sizes, int) else list(sizes)
    return sizes * (count // len(sizes))


def _convolution(
    x: Value, weight: Value, bias: Any, stride: Any, padding: Any, dilation: Any, transposed: bool, _: Any,
    groups: int,
) -> Value:  # fmt: skip
    if transposed:
        raise NoRule("transposed")
    stride, padding, dilation = (each(sizes, weight.rank - 2) for sizes in (stride, padding, dilation))
    y = windows.convolve(x, weight, stride, [(p, p) for p in padding], dilation, groups)
    return layers.affine(y, None, bias, 1)


def _max_pool(
    x: Value, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> list[Value]:
    kernel, stride, padding, gaps = (
        each(sizes, 2) for sizes in (kernel, stride or kernel, padding, dilation)
    )
    return [windows.max_pool(x, kernel, stride, padding, gaps, ceil_mode)]


def _average_pool(x: Value, kernel: Any, stride: Any = (), padding: Any = 0, *settings: Any) -> Value:
    kernel, stride, padding = (each(sizes, 2) for sizes in (kernel, stride or kernel, padding))
    return windows.average_pool(x, kernel, stride, padding, *settings)


def _constant_pad(x: Value, widths: Sequence[int], value: float = 0) -> Value:
    pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    return indexing.pad(x, [(0, 0)] * (x.rank - len(pairs)) + pairs, value)


def _add_product(bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    y = as_value(_scaled(arithmetic.multiply_matrices(a, b), alpha))
    return y if beta == 0 else y + _scaled(bias, beta)


def _add_products(bias: Value, a: Value, b: Value, **factors: float) -> Value:
    return _add_product(bias, a.transpose(1, 0, 2).flatten(1), b.reshape(-1, b.shape[-1]), **factors)


def _split(x: Value, sizes: Sequence[int], dim: int = 0) -> list[Value | None]:
    ends = np.cumsum(sizes)
    return [x.slice(end - size, end, dim) if size else None for size, end in zip(sizes, ends, strict=True)]


def _extreme(largest: bool) -> Callable[..., Any]:
    def rule(x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
        value = (_amax if largest else _amin)(x, dim)
        return value if dim is None else [value, _argmax(x if largest else -x, dim)]

    return rule


def _round(x: Value, decimals: int = 0) -> Value:
    scale = 10.0 ** abs(decimals)
    return arithmetic.nearest(x / scale) * scale if decimals < 0 else arithmetic.nearest(x * scale) / scale


RULES: dict[str, Callable[..., Any]] = {
    **arithmetic.ELEMENTWISE,
    **dict.fromkeys(("view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "clone", "detach"), _same),
    **dict.fromkeys(("_to_copy", "copy", "lift_fresh_copy"), _same),
    "permute": lambda x, dims: x.transpose(*dims),
    "expand": _expand,
    "cat": lambda parts, dim=0: indexing.join(parts, dim),
    "split_with_sizes": _split,
    "constant_pad_nd": _constant_pad,
    # Arithmetic
    "add": lambda a, b, alpha=1: as_value(a) + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: as_value(a) - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: as_value(b) - _scaled(a, alpha),
    "mul": lambda a, b: as_value(a) * b,
    "div": _divide,
    "reciprocal": lambda x: 1.0 / x,
    "remainder": arithmetic.remainder,
    "fmod": arithmetic.fmod,
    "round": _round,
    "trunc": arithmetic.truncate,
    "log2": lambda x: arithmetic.logarithm(x, 2.0),
    "log10": lambda x: arithmetic.logarithm(x, 10.0),
    "hypot": arithmetic.hypot,
    "signbit": arithmetic.sign_bit,
    "copysign": lambda a, b: arithmetic.with_sign(arithmetic.absolute(a), as_value(b)),
    "logaddexp": arithmetic.log_add_exp,
    "maximum": arithmetic.maximum,
    "minimum": arithmetic.minimum,
    "fmax": lambda a, b: arithmetic.maximum(choose(equal(a, a), a, b), choose(equal(b, b), b, a)),
    "fmin": lambda a, b: arithmetic.minimum(choose(equal(a, a), a, b), choose(equal(b, b), b, a)),
    "clamp": lambda x, min=None, max=None: arithmetic.clamp(x, min, max),
    "clamp_min": arithmetic.maximum,
    "clamp_max": arithmetic.minimum,
    # Logic
    "where": choose,
    "masked_fill": lambda x, mask, value: where(mask.cast("bool"), value, x),
    "isnan": lambda x: 1.0 - equal(x, x),
    "isinf": lambda x: equal(arithmetic.absolute(x), np.inf),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda x: equal(x, 0.0)),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda a, b: truth(a) * truth(as_value(b))),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda a, b: truth(truth(a) + truth(as_value(b)))),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), lambda a, b: truth(truth(a) - truth(as_value(b)))),
    # Activations
    "relu": activations.relu,
    "sigmoid": activations.sigmoid,
    "silu": activations.silu,
    "mish": activations.mish,
    "softplus": activations.softplus,
    "leaky_relu": activations.leaky_relu,
    "rrelu_with_noise_functional": lambda x, noise, lower=1 / 8, upper=1 / 3, *rest: [
        activations.leaky_relu(x, (lower + upper) / 2)
    ],
    "elu": _elu,
    "celu": activations.celu,
    "gelu": lambda x, approximate="none": activations.gelu(x, "erf" if approximate == "none" else "tanh"),
    "hardtanh": activations.hardtanh,
    "_prelu_kernel": activations.prelu,
    "log_sigmoid_forward": lambda x: [activations.log_sigmoid(x)],
    "_softmax": lambda x, dim, half_to_float: x.softmax(dim),
    "_safe_softmax": _safe_softmax,
    "_log_softmax": lambda x, dim, half_to_float: activations.log_softmax(x, dim),
    # Along axes
    "sum": _sum,
    "mean": _mean,
    "prod": _over(arithmetic.product),
    "amax": _amax,
    "amin": _amin,
    "max": _extreme(largest=True),
    "min": _extreme(largest=False),
    "argmax": _argmax,
    "argmin": lambda x, *args: _argmax(-x, *args),
    "any": lambda x, *args: _amax(truth(x), *args),
    "var": _variance,
    "var_mean": lambda x, dim=None, **settings: [_variance(x, dim, **settings), _mean(x, dim)],
    "linalg_vector_norm": _norm,
    "_cdist_forward": _distances,
    "logsumexp": _log_sum_exp,
    # Layers
    "mm": arithmetic.multiply_matrices,
    "bmm": arithmetic.multiply_matrices,
    "addmm": _add_product,
    "_sparse_addmm": _add_product,
    "baddbmm": _add_product,
    "addbmm": _add_products,
    "addmv": lambda bias, a, b, **factors: _add_product(bias, b.reshape(1, -1), a.transpose(1, 0), **factors),
    "convolution": _convolution,
    "max_pool2d_with_indices": _max_pool,
    "avg_pool2d": _average_pool,
    "_adaptive_avg_pool2d": functools.partial(windows.adaptive_pool, ops.AvgPool2d),
    "adaptive_max_pool2d": lambda x, sizes: [windows.adaptive_pool(ops.MaxPool2d, x, sizes)],
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "_native_batch_norm_legit": _batch_norm_of_older_torch,
    "_native_batch_norm_legit_no_training": lambda x, weight, bias, mean, variance, momentum, epsilon: (
        _batch_norm(x, weight, bias, mean, variance, False, momentum, epsilon)
    ),
}
