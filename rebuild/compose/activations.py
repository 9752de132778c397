"""Activation functions: the named ops, and the rest as compositions. Settings have torch's names."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from rebuild.graph import ops
from rebuild.graph.values import Operand, Value, apply, elementwise, where

Activation = Callable[[Value], Value]


def identity(x: Value) -> Value:
    return x


relu, tanh, sigmoid = partial(apply, ops.Relu), partial(apply, ops.Tanh), partial(apply, ops.Sigmoid)
silu, mish = partial(apply, ops.Silu), partial(apply, ops.Mish)


def leaky_relu(x: Value, negative_slope: float = 0.01) -> Value:
    return apply(ops.LeakyRelu, x, slope=float(negative_slope))


def elu(x: Value, alpha: float = 1.0) -> Value:
    return apply(ops.Elu, x, alpha=float(alpha))


def gelu(x: Value, form: Literal["erf", "tanh"] = "erf") -> Value:
    return apply(ops.Gelu, x, form=form)


def softplus(x: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    """Softplus turns linear where `beta * x` passes `threshold`."""
    scaled = x if beta == 1 else x * beta
    smooth = apply(ops.Softplus, scaled) if beta == 1 else apply(ops.Softplus, scaled) / beta
    # From 17 on, float32 cannot tell the two branches apart.
    return smooth if threshold >= 17 else where(elementwise(ops.Less, threshold, scaled), x, smooth)


def selu(x: Value) -> Value:
    return elu(x, 1.6732632423543772) * 1.0507009873554805


def celu(x: Value, alpha: float = 1.0) -> Value:
    if alpha == 1:
        return elu(x)
    return relu(x) + (apply(ops.Exp, x.clip(-np.inf, 0.0) / alpha) - 1.0) * alpha


def prelu(x: Value, slope: Operand) -> Value:
    return relu(x) + x.clip(-np.inf, 0.0) * slope


def hardtanh(x: Value, min_val: float = -1.0, max_val: float = 1.0) -> Value:
    return x.clip(min_val, max_val)


def relu6(x: Value) -> Value:
    return x.clip(0.0, 6.0)


def hardsigmoid(x: Value) -> Value:
    return relu6(x + 3.0) / 6.0


def hardswish(x: Value) -> Value:
    return x * hardsigmoid(x)


def softsign(x: Value) -> Value:
    return x / (apply(ops.Abs, x) + 1.0)


def log_sigmoid(x: Value) -> Value:
    return -softplus(-x)


def tanhshrink(x: Value) -> Value:
    return x - tanh(x)


def softshrink(x: Value, lambd: float = 0.5) -> Value:
    return x - x.clip(-lambd, lambd)


def hardshrink(x: Value, lambd: float = 0.5) -> Value:
    # Times zero, not a plain zero, so that NaN stays NaN.
    return where(elementwise(ops.Less, lambd, apply(ops.Abs, x)), x, x * 0.0)


def threshold(x: Value, threshold: float, value: float) -> Value:
    """x where it is above `threshold`, else `value`."""
    return where(elementwise(ops.Less, threshold, x), x, x.clip(value, value))


def squareplus(x: Value, b: float = 4.0) -> Value:
    return (x + apply(ops.Sqrt, x * x + b)) / 2.0


def log_softmax(x: Value, axis: int = -1) -> Value:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - apply(ops.Log, apply(ops.Exp, shifted).sum(axis, keepdims=True))
