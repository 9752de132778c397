"""The ops that work on each element."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rebuild.compose import activations, arithmetic
from rebuild.compose.arithmetic import choose, equal, truth
from rebuild.errors import NoRule
from rebuild.graph.values import Operand, Value, as_value, where

Rule = Callable[..., Any]

_MAY_OVERFLOW = {"add", "sub", "rsub", "mul", "neg", "pow", "abs", "sum", "prod", "cumsum", "cumprod"}
_MAY_GIVE_MINUS_ZERO = {"mul", "neg", "div", "fmod", "remainder"}


def in_type(name: str, result: Any, target: str) -> Any:
    """The result of the rule `name`, as it comes out in the type `target`."""
    if name in _MAY_GIVE_MINUS_ZERO and "int" in target:
        result = arithmetic.without_minus_zero(result)
    return arithmetic.in_type(result, target) if name in _MAY_OVERFLOW else result


def scaled(x: Operand, factor: float) -> Value:
    return as_value(x if factor == 1 else x * factor)


def _divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return arithmetic.floor_divide(a, b)
    return as_value(a) / b if rounding_mode is None else arithmetic.truncate(as_value(a) / b)


def _round(x: Value, decimals: int = 0) -> Value:
    scale = 10.0 ** abs(decimals)
    return arithmetic.nearest(x / scale) * scale if decimals < 0 else arithmetic.nearest(x * scale) / scale


def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    if input_scale < 0:
        raise NoRule("with a negative input_scale")
    if input_scale == 1:
        return scaled(activations.elu(x, alpha), scale)
    return (activations.relu(x) + activations.elu(x.clip(-np.inf, 0.0) * input_scale, alpha)) * scale


def _rrelu(
    x: Value, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, generator: None = None
) -> Value:
    if training:
        raise NoRule("in training mode, where it samples")
    return activations.leaky_relu(x, (lower + upper) / 2)


RULES: dict[str, Rule] = {
    **arithmetic.ELEMENTWISE,
    "add": lambda a, b, alpha=1: as_value(a) + scaled(b, alpha),
    "sub": lambda a, b, alpha=1: as_value(a) - scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: as_value(b) - scaled(a, alpha),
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
    **dict.fromkeys(("maximum", "clamp_min"), arithmetic.maximum),
    **dict.fromkeys(("minimum", "clamp_max"), arithmetic.minimum),
    "fmax": lambda a, b: arithmetic.maximum(choose(equal(a, a), a, b), choose(equal(b, b), b, a)),
    "fmin": lambda a, b: arithmetic.minimum(choose(equal(a, a), a, b), choose(equal(b, b), b, a)),
    "clamp": lambda x, min=None, max=None: arithmetic.clamp(x, min, max),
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
    **{name: getattr(activations, name) for name in ("relu", "leaky_relu", "celu", "hardtanh", "softplus")},
    **{name: getattr(activations, name) for name in ("sigmoid", "silu", "mish")},
    "elu": _elu,
    "gelu": lambda x, approximate="none": activations.gelu(x, "erf" if approximate == "none" else "tanh"),
    "rrelu": _rrelu,
    "rrelu_with_noise_functional": lambda x, noise, *settings: [_rrelu(x, *settings[:2])],
    "_prelu_kernel": activations.prelu,
    "log_sigmoid_forward": lambda x: [activations.log_sigmoid(x)],
}
