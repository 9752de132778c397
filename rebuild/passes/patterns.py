"""Recognises layers and activations in the plain arithmetic that a trace leaves of them."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rebuild.compose import activations, layers
from rebuild.graph import ops
from rebuild.graph.ops import Add, Cast, Div, Erf, Exp, Maximum, Minimum, Mul, ReduceMax, ReduceSum, Sqrt, Sub
from rebuild.graph.values import Value, apply

Pattern = Any
"""A name binds any value (in capitals, a stored tensor), a number is that constant, and a tuple is an op
with its operands. A list of a name and a pattern binds what the pattern matched, beneath any reshape."""
Found = dict[str, Value]

_RULES: dict[type[ops.Op], list[tuple[Pattern, Callable[..., Value | None]]]] = {}


def recognise(value: Value) -> Value:
    """`value` in its simplest form. The result may lack axes along which it only repeats."""
    for pattern, rule in _RULES.get(type(value.op), ()) if value.op else ():
        for found in _matches(pattern, value, {}):
            if (simpler := rule(value, **{name.lower(): x for name, x in found.items()})) is not None:
                return simpler
    return value


def _matches(pattern: Pattern, value: Value, found: Found) -> Iterator[Found]:
    if isinstance(pattern, str):
        if found.get(pattern, value) is value and (pattern.islower() or value.type.constant):
            yield found | {pattern: value}
    elif isinstance(pattern, list):
        yield from _matches(pattern[1], value.before_reshape, found | {pattern[0]: value})
    elif not isinstance(pattern, tuple):
        if value.array is not None and value.size == 1 and value.array.item() == np.float32(pattern):
            yield found
    elif type(value.op) is pattern[0] and len(value.operands) == len(pattern) - 1:
        commutes = pattern[0] in (Add, Mul, Maximum, Minimum)
        for operands in [value.operands, value.operands[::-1]] if commutes else [value.operands]:
            partial = [found]
            for part, operand in zip(pattern[1:], operands, strict=True):
                partial = [more for so_far in partial for more in _matches(part, operand, so_far)]
            yield from partial


def _rule(*patterns: Pattern) -> Callable[[Callable[..., Value | None]], None]:
    def register(rule: Callable[..., Value | None]) -> None:
        for pattern in patterns:
            _RULES.setdefault(pattern[0], []).append((pattern, rule))

    return register


def _is_per_row(statistic: Value, x: Value, axis: int) -> bool:
    """Whether the statistic has one element for each row of x along `axis`, lined up with that row."""
    return statistic.shape == (*x.shape[:axis], 1, *x.shape[axis + 1 :])


def _reduces(reduction: Value, axis: int) -> bool:
    op = reduction.before_reshape.op
    return isinstance(op, ops.Reduction) and op.axis == axis


def _vector(stored: Value, size: int) -> Value | None:
    """A stored tensor as a vector, if it varies only along its last axis."""
    is_vector = stored.size == size and stored.shape[-1:] == (size,)
    return stored.reshape(-1).broadcast(size) if is_vector or stored.size == 1 else None


# Steps that do nothing


@_rule((Add, "x", 0), (Sub, "x", 0), (Mul, "x", 1), (Div, "x", 1), (Mul, (Mul, "x", -1), -1))
def _unchanged(value: Value, x: Value) -> Value:
    return x


@_rule((Maximum, "x", -math.inf), (Minimum, "x", math.inf), (ops.Where, 1, "x", "other"))
def _never_other(value: Value, x: Value, other: Value | None = None) -> Value:
    return x


@_rule((Mul, (Mul, "x", "A"), "B"), (Div, (Mul, "x", "A"), "B"))
def _scaled_back(value: Value, x: Value, a: Value, b: Value) -> Value | None:
    """JAX's average pool is a sum, which is our average times the count, over the count.

    Anywhere else the two roundings stay, as a `floor` may follow.
    """
    pool = x.before_reshape.op
    if not isinstance(pool, ops.AvgPool2d) or not _is_number(a, count := math.prod(pool.kernel)):
        return None
    return x if _is_number(b, count if isinstance(value.op, Div) else 1 / count) else None


def _is_number(stored: Value, number: float) -> bool:
    return bool(list(_matches(number, stored, {})))


@_rule((Cast, ["whole", (Cast, "x")]))
def _cast_back(value: Value, whole: Value, x: Value) -> Value | None:
    if whole.dtype == "float32" and x.dtype == value.dtype:
        return x.reshape(*value.shape)
    # One-hot vectors are zeros and ones in any type.
    is_one_hot = isinstance(x.before_reshape.op, ops.OneHot)
    return x.reshape(*value.shape) if is_one_hot and value.dtype == "float32" else None


@_rule((ops.Where, ["mask", (Cast, "x")], 1, 0))
def _one_hot(value: Value, mask: Value, x: Value) -> Value | None:
    return x.reshape(*mask.shape) if isinstance(x.before_reshape.op, ops.OneHot) else None


@_rule((ReduceSum, "x"), (ReduceMax, "x"))
def _single_element(value: Value, x: Value) -> Value | None:
    return x.reshape(*value.shape) if x.size == value.size else None


@_rule((ops.Argmax, (ops.Softmax, "x")), (ops.Argmax, (Sub, "x", "shift")))
def _largest_score(value: Value, x: Value, shift: Value | None = None) -> Value | None:
    """A categorical distribution's mode is the largest of its raw logits."""
    assert isinstance(value.op, ops.Argmax)
    axis, scores = value.op.axis, value.operands[0]
    if _reduces(scores, axis) if shift is None else x.shape == scores.shape and _is_per_row(shift, x, axis):
        return recognise(x.argmax(axis))
    return None


# Layers


@_rule((Add, ["y", (ops.Linear, "x", "W")], "B"), (Add, ["y", (ops.Conv2d, "x", "W")], "B"))
def _bias(value: Value, y: Value, x: Value, w: Value, b: Value) -> Value | None:
    layer = y.before_reshape
    assert layer.op is not None
    trailing = 0 if isinstance(layer.op, ops.Linear) else 2
    if y.shape != value.shape:
        return None
    # Whatever reshape lies between them, the bias is judged where the layer's own axes are.
    spread = np.broadcast_to(np.asarray(b.array), y.shape).reshape(layer.shape)
    channels = np.moveaxis(spread, -1 - trailing, 0).reshape(w.shape[0], -1)
    if not (channels == channels[:, :1]).all():
        return None
    return apply(type(layer.op), x, w, channels[:, 0], **layer.op.settings).reshape(*y.shape)


_MEAN = ["mean", (Mul, ["total", (ReduceSum, "x")], "N")]
_SQUARES = ["mean_square", (Mul, ["squares", (ReduceSum, (Mul, "x", "x"))], "M")]
_VARIANCE = ["variance", (Maximum, 0, (Sub, _SQUARES, (Mul, "m1", "m1")))]
_SCALE = ["scale", (Div, 1, (Sqrt, (Add, _VARIANCE, "EPSILON")))]


@_rule((Mul, (Sub, "x", _MEAN), (Mul, _SCALE, "WEIGHT")), (Mul, (Sub, "x", _MEAN), _SCALE))
def _layer_norm(value: Value, x: Value, weight: Value | None = None, **parts: Value) -> Value | None:
    """A layer norm as Flax computes it."""
    last, size = x.rank - 1, x.shape[-1]
    fits = (
        all(_reduces(parts[name], last) for name in ("total", "squares"))
        and all(_is_per_row(parts[name], x, last) for name in ("mean", "scale"))
        and all(_is_number(parts[name], 1 / size) for name in ("n", "m"))
        and parts["m1"].before_reshape is parts["mean"].before_reshape
        and parts["epsilon"].size == 1
        and (weight is None or (weight := _vector(weight, size)) is not None)
    )
    return layers.layer_norm(x, weight, None, np.asarray(parts["epsilon"].array).item()) if fits else None


_CENTRED = ["centred", (Sub, "x", ["mean", (Div, ["total", (ReduceSum, "x")], "N")])]
_SPREAD = ["variance", (Div, ["squares", (ReduceSum, (Mul, "centred", "centred"))], "M")]


@_rule((Div, _CENTRED, ["std", (Sqrt, (Add, _SPREAD, "EPSILON"))]))
def _centred_layer_norm(value: Value, x: Value, epsilon: Value, **parts: Value) -> Value | None:
    """A layer norm as ONNX has it before opset 17."""
    last, number = x.rank - 1, float(np.min(np.asarray(epsilon.array)))
    fits = (
        x.shape == value.shape
        and all(_reduces(parts[name], last) for name in ("total", "squares"))
        and all(_is_per_row(parts[name], x, last) for name in ("mean", "std"))
        and all(_is_number(parts[name], x.shape[-1]) for name in ("n", "m"))
    )
    return layers.layer_norm(x, None, None, number) if fits and epsilon.size == 1 and number >= 0 else None


@_rule((Mul, (ops.LayerNorm, "x", "ONES", "ZEROS"), "W"))
def _layer_norm_weight(value: Value, x: Value, ones: Value, zeros: Value, w: Value) -> Value | None:
    norm = next(operand.op for operand in value.operands if isinstance(operand.op, ops.LayerNorm))
    weight, is_bare = _vector(w, x.shape[-1]), np.all(ones.array == 1) and not np.any(zeros.array)
    return layers.layer_norm(x, weight, None, norm.epsilon) if weight and is_bare else None


@_rule((Add, (ops.LayerNorm, "x", "W", "ZEROS"), "B"))
def _layer_norm_bias(value: Value, x: Value, w: Value, zeros: Value, b: Value) -> Value | None:
    norm = next(operand.op for operand in value.operands if isinstance(operand.op, ops.LayerNorm))
    bias = _vector(b, x.shape[-1])
    return None if bias is None or np.any(zeros.array) else layers.layer_norm(x, w, bias, norm.epsilon)


@_rule((Div, "powers", ["total", (ReduceSum, "powers")]))
def _softmax(value: Value, powers: Value, total: Value) -> Value | None:
    for found in _matches((Exp, (Sub, "x", ["top", (ReduceMax, "x")])), powers, {}):
        x, top = found["x"], found["top"]
        for axis in range(x.rank):
            if all(_reduces(part, axis) and _is_per_row(part, x, axis) for part in (top, total)):
                return x.softmax(axis)
    return None


# Activations


@_rule((Maximum, "x", 0))
def _relu(value: Value, x: Value) -> Value | None:
    # The guard on a variance stays as it is, for `_layer_norm` to find.
    is_variance = any(_matches((Sub, "squares", (Mul, "mean", "mean")), x, {}))
    return None if is_variance else activations.relu(x)


@_rule((Minimum, (Maximum, "x", "LOW"), "HIGH"), (Minimum, (ops.Relu, "x"), "HIGH"))
def _clip(value: Value, x: Value, high: Value, low: Value | None = None) -> Value | None:
    return x.clip(0.0 if low is None else low, high) if x.shape == value.shape else None


@_rule((Mul, "x", (ops.Sigmoid, "x")))
def _silu(value: Value, x: Value) -> Value:
    return activations.silu(x)


@_rule((Mul, "x", (ops.Tanh, (ops.Softplus, "x"))))
def _mish(value: Value, x: Value) -> Value:
    return activations.mish(x)


_CUBIC = (Add, "x", (Mul, 0.044715, (Mul, (Mul, "x", "x"), "x")))


def _gated(gate: Pattern) -> list[Pattern]:
    """`x / 2 * (1 + gate)`, in each order in which exporters multiply."""
    factors = ("x", 0.5, (Add, 1, gate))
    return [(Mul, factors[i], (Mul, factors[i - 1], factors[i - 2])) for i in range(3)]


@_rule(*_gated((ops.Tanh, (Mul, math.sqrt(2 / math.pi), _CUBIC))))
def _gelu_tanh(value: Value, x: Value) -> Value:
    return activations.gelu(x, "tanh")


_TAIL = (Div, (Exp, "square"), (Mul, "fraction", math.sqrt(math.pi)))
_ERFC = (ops.Where, "is_far", _TAIL, (Sub, 1, (Erf, (Mul, (Mul, "x", -1), math.sqrt(0.5)))))


@_rule((Mul, (Mul, 0.5, "x"), _ERFC), *_gated((Erf, (Div, "x", math.sqrt(2)))))
def _gelu_erf(value: Value, x: Value, **tail: Value) -> Value:
    return activations.gelu(x, "erf")
