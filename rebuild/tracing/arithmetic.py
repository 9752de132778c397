"""What torch and JAX compute, as compositions of the graph's ops.

Every value here is float32. An integer is a whole number, and a truth value is 0 or 1.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from rebuild.graph import layers, ops
from rebuild.graph.activations import softplus
from rebuild.graph.ports import Array
from rebuild.graph.values import Operand, Value, as_value, constant, elementwise, matmul, where
from rebuild.tracing.refusals import NoRule

_EXACT_INTEGERS = 2**24


def _op(op: type[ops.Op]) -> Callable[..., Value]:
    return functools.partial(elementwise, op)


absolute, cos, erf, exp, floor = map(_op, (ops.Abs, ops.Cos, ops.Erf, ops.Exp, ops.Floor))
log, maximum, minimum, sin, sqrt = map(_op, (ops.Log, ops.Maximum, ops.Minimum, ops.Sin, ops.Sqrt))


def stored(array: Array) -> Value:
    """A constant of the traced code, copied so that further training cannot reach it."""
    if array.dtype.kind in "iu" and np.abs(array.astype(np.float64)).max(initial=0) > _EXACT_INTEGERS:
        raise NoRule(f"with an integer above {_EXACT_INTEGERS:,}")
    if array.dtype.kind == "c":
        raise NoRule("with complex numbers")
    return constant(np.array(array))


def in_type(x: Value, dtype: str) -> Value:
    """The result of integer or logical arithmetic, as it comes out in `dtype`."""
    if dtype == "bool":
        return x.cast("bool").cast("float32")
    if dtype in ("uint8", "int8", "uint16", "int16"):
        info = np.iinfo(dtype)
        return remainder(x - float(info.min), 2.0**info.bits) + float(info.min)
    return x


def convert(x: Value, source: str, target: str) -> Value:
    if "float" in target or source in (target, "bool"):
        return x
    return in_type(x.cast("int64").cast("float32") if "float" in source and target != "bool" else x, target)


def check_type(dtype: str) -> None:
    if dtype not in ("float32", "float64", "bool") and not dtype.startswith(("int", "uint")):
        raise NoRule(f"in {dtype}, not float32")


def less(a: Operand, b: Operand) -> Value:
    return elementwise(ops.Less, a, b).cast("float32")


def equal(a: Operand, b: Operand) -> Value:
    return elementwise(ops.Equal, a, b).cast("float32")


def at_most(a: Operand, b: Operand) -> Value:
    # Not `1 - less(b, a)`, which would hold for NaN.
    return less(a, b) + equal(a, b)


def truth(x: Value) -> Value:
    return in_type(x, "bool")


def choose(condition: Value, a: Operand, b: Operand) -> Value:
    if not condition.type.constant:
        # A stored NaN is taken for a sign of diverged training, so a deliberate one is computed.
        a, b = (condition * 0.0 / 0.0 if _is_nan(as_value(x)) else x for x in (a, b))
    return where(condition.cast("bool"), a, b)


def _is_nan(x: Value) -> bool:
    return x.array is not None and x.size == 1 and bool(np.isnan(x.array).all())


def clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def sign(x: Value) -> Value:
    return less(0.0, x) - less(x, 0.0) + x.clip(0.0, 0.0)  # The last term keeps NaN.


def truncate(x: Value) -> Value:
    return sign(x) * floor(absolute(x))


def round_to_even(x: Value) -> Value:
    below = floor(x)
    return below + choose(equal(x - below, 0.5), remainder(below, 2.0), less(0.5, x - below))


def remainder(a: Value, b: Operand) -> Value:
    """With the sign of b."""
    return a - floor(a / b) * b


def power(x: Operand, exponent: Operand) -> Value:
    x, exponent = as_value(x), as_value(exponent)
    match exponent.array.item() if exponent.array is not None and exponent.rank == 0 else None:
        case 1:
            return x
        case 2:
            return x * x
        case 3:
            return x * x * x
        case 0.5:
            return sqrt(x)
    return elementwise(ops.Pow, x, exponent)


def atan2(y: Value, x: Value) -> Value:
    """Newton's method from the middle of the right quadrant. Its error is cubed at each step."""
    size = maximum(maximum(absolute(x), absolute(y)), 1e-37)
    across, up = choose(equal(absolute(x) + absolute(y), 0.0), 1.0, absolute(x) / size), absolute(y) / size
    angle = up / (up + across) * (math.pi / 2)
    for _ in range(2):
        angle = angle + (up * cos(angle) - across * sin(angle)) / (across * cos(angle) + up * sin(angle))
    angle = choose(less(x, 0.0), math.pi - angle, angle)
    # The reciprocal tells minus zero from zero.
    return choose(less(minimum(y, 1.0 / y), 0.0), -angle, angle)


def log_add_exp(a: Value, b: Value) -> Value:
    return maximum(a, b) + softplus(-absolute(a - b))


ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "abs": absolute,
    "acos": lambda x: atan2(sqrt((1.0 - x) * (1.0 + x)), x),
    "asin": lambda x: atan2(x, sqrt((1.0 - x) * (1.0 + x))),
    "asinh": lambda x: sign(x) * log(absolute(x) + sqrt(x * x + 1.0)),
    "atan": lambda x: atan2(x, as_value(1.0)),
    "atan2": atan2,
    "atanh": lambda x: log((1.0 + x) / (1.0 - x)) * 0.5,
    "ceil": lambda x: -floor(-x),
    "cos": cos,
    "cosh": lambda x: (exp(x) + exp(-x)) * 0.5,
    "eq": equal,
    "erf": erf,
    "erfc": lambda x: 1.0 - erf(x),
    "exp": exp,
    "exp2": lambda x: power(2.0, x),
    "expm1": lambda x: exp(x) - 1.0,
    "floor": floor,
    "ge": lambda a, b: at_most(b, a),
    "gt": lambda a, b: less(b, a),
    "le": at_most,
    "log": log,
    "log1p": lambda x: log(x + 1.0),
    "lt": less,
    "ne": lambda a, b: 1.0 - equal(a, b),
    "neg": lambda x: -x,
    "pow": power,
    "rsqrt": lambda x: 1.0 / sqrt(x),
    "sign": sign,
    "sin": sin,
    "sinh": lambda x: (exp(x) - exp(-x)) * 0.5,
    "sqrt": sqrt,
    "tan": lambda x: sin(x) / cos(x),
    "tanh": _op(ops.Tanh),
}
"""The functions that torch and JAX name alike."""


def smallest(x: Value, axis: int) -> Value:
    return -(-x).max(axis)


def product(x: Value, axis: int) -> Value:
    return functools.reduce(Value.__mul__, (x.select(index, axis) for index in range(x.shape[axis])))


def reduce(x: Value, axes: Sequence[int], along: Callable[[Value, int], Value]) -> Value:
    """`along` over all of `axes` at once. They stay, with size one."""
    if x.rank == 0 or not axes:
        return x
    axes = sorted(axis % x.rank for axis in axes)
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    before, after = range(axes[0]), [axis for axis in range(axes[0], x.rank) if axis not in axes]
    merged = x.transpose(*before, *axes, *after).reshape(
        *kept[: axes[0]], -1, *(kept[axis] for axis in after)
    )
    return along(merged, axes[0]).reshape(*kept)


def cumulative_sum(x: Value, axis: int, reverse: bool = False) -> Value:
    axis %= x.rank
    size = x.shape[axis]
    rows = x.reshape(math.prod(x.shape[:axis]), 1, size, -1)
    counted = np.tri(size, dtype=bool).T if reverse else np.tri(size, dtype=bool)
    return where(counted[..., None], rows, 0.0).sum(2).reshape(*x.shape)


def top(x: Value, k: int, dim: int = -1, largest: bool = True) -> list[Value]:
    """The k largest or smallest elements and their indices, in order. The first of equals comes first."""
    dim %= x.rank
    size, keys = x.shape[dim], x if largest else -x
    outer = math.prod(x.shape[:dim])
    mine, others = keys.reshape(outer, size, 1, -1), keys.reshape(outer, 1, size, -1)
    ranks = (less(mine, others) + equal(mine, others) * np.tri(size, k=-1)[..., None]).sum(2)
    chosen = equal(ranks.reshape(outer, 1, size, -1), np.arange(k).reshape(k, 1, 1))
    rows = x.reshape(outer, 1, size, -1)
    # NaN has no rank, and must not be lost.
    values = (choose(chosen, rows, 0.0) + rows.clip(0.0, 0.0)).sum(2)
    return [values, (chosen * np.arange(size)[:, None]).sum(2)]


def multiply_matrices(a: Value, b: Value) -> Value:
    """[..., m, k] by [..., k, n], as a linear layer where one side is a single stored matrix."""
    if (weight := _single_matrix(b)) is not None and a.rank >= b.rank:
        return layers.linear(a, weight.T)
    if (weight := _single_matrix(a)) is not None and b.rank >= a.rank and b.shape[-1] == 1:
        return layers.linear(b.flatten(-2), weight).reshape(*b.shape[:-2], -1, 1)
    return matmul(a, b)


def _single_matrix(x: Value) -> Array | None:
    if x.array is None:
        return None
    matrices = x.array.reshape(-1, *x.shape[-2:])
    return matrices[0] if (matrices == matrices[0]).all() else None
