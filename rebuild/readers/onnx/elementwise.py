"""The operators that compute element by element, or along axes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rebuild.compose import activations as act
from rebuild.compose import arithmetic, indexing, ordering
from rebuild.compose.arithmetic import ELEMENTWISE, absolute, choose, equal, exp, less, log, sqrt
from rebuild.errors import GraphError, NoRule
from rebuild.graph.values import Value, constant
from rebuild.readers.onnx.rules import Data, Node, admit, as_float, axes_in, axis_in, rule, stored
from rebuild.readers.onnx.tensors import PLAIN_TYPES, type_name

_NAMED_ALIKE = (
    "Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Erf", "Exp", "Floor",
    "Log", "Neg", "Sign", "Sin", "Sinh", "Sqrt", "Tan", "Tanh",
)  # fmt: skip
_PLAIN: dict[str, Callable[..., Value]] = {
    **{name: ELEMENTWISE[name.lower()] for name in _NAMED_ALIKE},
    "Add": Value.__add__,
    "And": Value.__mul__,
    "Celu": act.celu,
    "Elu": act.elu,
    "Equal": equal,
    "Greater": ELEMENTWISE["gt"],
    "GreaterOrEqual": ELEMENTWISE["ge"],
    "HardSigmoid": lambda x, alpha, beta: (x * alpha + beta).clip(0.0, 1.0),
    "HardSwish": act.hardswish,
    "IsNaN": lambda x: 1.0 - equal(x, x),
    "LeakyRelu": lambda x, alpha: act.leaky_relu(x, alpha),
    "Less": less,
    "LessOrEqual": ELEMENTWISE["le"],
    "Max": lambda *xs: functools.reduce(arithmetic.maximum, xs),
    "Mean": lambda *xs: functools.reduce(Value.__add__, xs) / len(xs),
    "Min": lambda *xs: functools.reduce(arithmetic.minimum, xs),
    "Mish": act.mish,
    "Mul": Value.__mul__,
    "Not": lambda x: 1.0 - x,
    "Or": arithmetic.maximum,
    "PRelu": act.prelu,
    "Reciprocal": lambda x: 1.0 / x,
    "Relu": act.relu,
    "Round": arithmetic.nearest,
    "Selu": lambda x, alpha, gamma: act.elu(x, alpha) * gamma,
    "Sigmoid": act.sigmoid,
    "Softplus": act.softplus,
    "Softsign": act.softsign,
    "Sub": Value.__sub__,
    "Sum": lambda *xs: functools.reduce(Value.__add__, xs),
    "Swish": lambda x, alpha: x * act.sigmoid(x * alpha),
    "ThresholdedRelu": lambda x, alpha: act.threshold(x, alpha, 0.0),
    "Xor": ELEMENTWISE["ne"],
}
for _operator, _function in _PLAIN.items():
    rule(_operator)(_function)


@rule("Div")
def _divide(a: Value, b: Value, *, node: Node) -> Value:
    if node.is_integer:
        return arithmetic.without_minus_zero((a - _modulo(a, b, fmod=1, node=node)) / b)
    if a.type.constant or b.array is None or not (is_infinite := np.isinf(b.array)).any():
        return a / b
    node.notes.specific.append(
        f"A stored divisor is infinite in float32 in {is_infinite.sum()} of its {b.size} elements, as when a "
        "normaliser's variance has overflowed. The policy ignores those elements, and so does the export."
    )
    # A bundle may hold no infinite divisor.
    return a / np.where(is_infinite, np.sign(b.array), b.array) * np.where(is_infinite, 0, 1)


@rule("Mod")
def _modulo(a: Value, b: Value, *, fmod: int, node: Node) -> Value:
    if node.is_integer and not stored(b, "integer divisor").all():
        raise NoRule("with an integer divisor of zero")
    return arithmetic.fmod(a, b) if fmod else arithmetic.remainder(a, b)


@rule("Pow")
def _power(x: Value, exponent: Value) -> Value:
    is_scalar = exponent.size == 1 and exponent.rank <= x.rank
    return arithmetic.power(x, exponent.reshape() if is_scalar else exponent)


@rule("Clip")
def _clip(x: Value, min: Any = None, max: Any = None) -> Value:
    if any(isinstance(bound, Value) and bound.array is None for bound in (min, max)):
        return arithmetic.clamp(x, min, max)
    low, high = (bound.reshape() if isinstance(bound, Value) else bound for bound in (min, max))
    return x.clip(-np.inf if low is None else low, np.inf if high is None else high)


@rule("Gelu")
def _gelu(x: Value, *, approximate: str) -> Value:
    if approximate not in ("none", "tanh"):
        raise NoRule(f"with approximate={approximate!r}")
    return act.gelu(x, "tanh" if approximate == "tanh" else "erf")


@rule("IsInf")
def _is_infinite(x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    return equal(x, -np.inf) * float(bool(detect_negative)) + equal(x, np.inf) * float(bool(detect_positive))


@rule("Where", takes_data=True)
def _where(condition: Data, a: Data, b: Data) -> Data:
    if not (isinstance(condition, Value) or isinstance(a, Value) or isinstance(b, Value)):
        admit(np.broadcast_shapes(condition.shape, a.shape, b.shape))
        return np.where(condition, a, b)

    def branch(x: Data) -> Value:
        # A branch is only copied, so a large integer will do if float32 holds it, as it does a fault's code.
        is_held = not isinstance(x, Value) and np.array_equal(x.astype(np.float32).astype(x.dtype), x)
        return constant(x) if is_held else as_float(x)

    return choose(as_float(condition), branch(a), branch(b))


@rule("Cast", takes_data=True)
def _cast(x: Data, *, to: int, node: Node, saturate: int = 1, round_mode: str = "") -> Data:
    """`saturate` and `round_mode` are for floats of 8 bits, which are refused."""
    return _converted(x, node.input_dtypes[0], type_name(to))


@rule("CastLike", takes_data=True)
def _cast_like(x: Data, like: Data, *, node: Node, saturate: int = 1, round_mode: str = "") -> Data:
    return _converted(x, *node.input_dtypes)


def _converted(x: Data, source: str, target: str) -> Data:
    if target not in PLAIN_TYPES:
        raise NoRule(f"to {target}")
    if not isinstance(x, Value):
        return x.astype(target)
    return arithmetic.convert(x, source, target)


@rule("Softmax", "LogSoftmax")
def _softmax(x: Value, *, axis: int, node: Node) -> Value:
    axis = axis_in(x.rank, axis)
    # Before opset 13, the operator spans all axes from the given one on.
    rows = x.flatten(axis) if node.opset < 13 else x
    y = rows.softmax(axis) if node.operator == "Softmax" else act.log_softmax(rows, axis)
    return y.reshape(*x.shape)


@rule("ArgMax", "ArgMin")
def _arg_extreme(x: Value, *, axis: int, keepdims: int, node: Node, select_last_index: int = 0) -> Value:
    axis = axis_in(x.rank, axis)
    x, last = x if node.operator == "ArgMax" else -x, x.shape[axis] - 1
    if not select_last_index:
        return x.argmax(axis, bool(keepdims))
    return last - indexing.take(x, np.arange(last, -1, -1), axis).argmax(axis, bool(keepdims)).cast("float32")


@rule("TopK")
def _top(x: Value, k: Value | int, *, axis: int, largest: int = 1, sorted: int = 1) -> list[Value]:
    """Of equal elements, the earlier comes first."""
    axis, count = axis_in(x.rank, axis), k if isinstance(k, int) else int(stored(k, "k").item())
    if not 1 <= count <= x.shape[axis]:
        raise GraphError(f"axis {axis} of {x.type} has no top {count}")
    if not sorted and count > 1:
        raise NoRule("with sorted=0, which leaves the order of its results to the runtime")
    order = ordering.Order([-x if largest else x], axis, count, is_open=False)
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return [order.of_key(x).reshape(*shape), order.indices().reshape(*shape)]


def _log_sum_exp(x: Value, axis: int) -> Value:
    # The shift must be finite, or infinities would cancel.
    top = x.max(axis, keepdims=True).clip(-3.4e38, 3.4e38)
    return log(exp(x - top).sum(axis, keepdims=True)) + top


_REDUCTIONS: dict[str, Callable[[Value, int], Value]] = {
    "ReduceL1": lambda x, axis: absolute(x).sum(axis),
    "ReduceL2": lambda x, axis: sqrt((x * x).sum(axis)),
    "ReduceLogSum": lambda x, axis: log(x.sum(axis)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": Value.max,
    "ReduceMean": Value.mean,
    "ReduceMin": arithmetic.smallest,
    "ReduceProd": arithmetic.product,
    "ReduceSum": Value.sum,
    "ReduceSumSquare": lambda x, axis: (x * x).sum(axis),
}


@rule(*_REDUCTIONS)
def _reduce(
    x: Value, axes: list[int] | None = None, *, keepdims: int, node: Node, noop_with_empty_axes: int = 0
) -> Value:
    along = _REDUCTIONS[node.operator]
    axes = axes_in(x.rank, axes or range(0 if noop_with_empty_axes else x.rank))
    if not axes:
        # With no axis to reduce, the operator still takes its square, root or logarithm.
        return along(x.reshape(*x.shape, 1), x.rank).reshape(*x.shape)
    y = arithmetic.reduce(x, axes, along)
    return y if keepdims else y.reshape(*(size for axis, size in enumerate(x.shape) if axis not in axes))


@rule("CumSum")
def _cumulative_sum(x: Value, along: Value, *, reverse: int) -> Value:
    axis = axis_in(x.rank, int(stored(along, "axis").item()))
    admit((x.shape[axis], math.prod(x.shape)))
    return arithmetic.cumulative_sum(x, axis, bool(reverse))
