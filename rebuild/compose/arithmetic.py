"""What torch and JAX compute, as compositions of the graph's ops.

Every value here is float32. An integer is a whole number, and a truth value is 0 or 1.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from rebuild import limits
from rebuild.compose import layers
from rebuild.compose.activations import softplus
from rebuild.errors import GraphError, NoRule
from rebuild.graph import ops
from rebuild.graph.ports import Array
from rebuild.graph.values import Operand, Value, as_value, concat, constant, elementwise, matmul, where

_EXACT_INTEGERS = 2**24
_SUM_BLOCK = 16


def _op(op: type[ops.Op]) -> Callable[..., Value]:
    return functools.partial(elementwise, op)


absolute, cos, erf, exp, floor = map(_op, (ops.Abs, ops.Cos, ops.Erf, ops.Exp, ops.Floor))
log, maximum, minimum, sin, sqrt = map(_op, (ops.Log, ops.Maximum, ops.Minimum, ops.Sin, ops.Sqrt))
fmod, tanh = map(_op, (ops.Fmod, ops.Tanh))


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
        return _wrapped(x - float(info.min), 2.0**info.bits) + float(info.min)
    return x


def _wrapped(whole: Value, power_of_two: float) -> Value:
    return whole - floor(whole / power_of_two) * power_of_two


def without_minus_zero(x: Value) -> Value:
    """Integers have no minus zero. Adding zero would do, but optimisers leave that out."""
    return 0.0 - (-x)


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
        a, b = (condition * np.zeros(x.shape) / 0.0 if _is_nan(x) else x for x in map(as_value, (a, b)))
    return where(condition.cast("bool"), a, b)


def _is_nan(x: Value) -> bool:
    return x.array is not None and bool(np.isnan(x.array).all())


def clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def sign(x: Value) -> Value:
    return less(0.0, x) - less(x, 0.0) + x.clip(0.0, 0.0)  # The last term keeps NaN.


def sign_bit(x: Value) -> Value:
    # The reciprocal tells minus zero from zero.
    return less(minimum(x, 1.0 / x), 0.0)


def with_sign(size: Value, x: Value) -> Value:
    return size * choose(sign_bit(x), -1.0, 1.0)


def truncate(x: Value) -> Value:
    return with_sign(floor(absolute(x)), x)


def nearest(x: Value, ties_to_even: bool = True) -> Value:
    """The nearest whole number. A tie goes to the even one, or else away from zero."""
    size = absolute(x)
    whole = floor(size + 0.5)
    # The sum itself may have been rounded up, as it is for 0.49999997.
    back = less(size, whole - 0.5)
    if ties_to_even:
        # Infinity seems a tie, and has no parity. All large numbers are even.
        back = choose(equal(size, whole - 0.5), _wrapped(minimum(whole, _EXACT_INTEGERS), 2.0), back)
    return with_sign(whole - back, x)


def _falls_short(rest: Value, b: Operand) -> Value:
    """Whether a remainder has the sign that the divisor has not."""
    return less(rest * sign(as_value(b)), 0.0)


def remainder(a: Operand, b: Operand) -> Value:
    """The remainder that has the sign of b."""
    rest = fmod(a, b)
    return choose(_falls_short(rest, b), rest + b, rest)


def floor_divide(a: Operand, b: Operand) -> Value:
    """The floor of the exact quotient, not of `a / b`: in floats 1 / 0.2 is 5, and 1 // 0.2 is 4."""
    a, b = as_value(a), as_value(b)
    rest = fmod(a, b)
    # The quotient is whole but for rounding.
    quotient = (a - rest) / b - _falls_short(rest, b)
    whole = floor(quotient)
    return choose(truth(b), with_sign(absolute(whole + less(0.5, quotient - whole)), a / b), a / b)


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
    """Newton's method in the first octant, and then its mirror images. The error is cubed at each step."""
    across, up = absolute(x), absolute(y)
    # Axes and diagonals are exact, since a grid world may sort them into sectors.
    on_diagonal = equal(across, up)
    slope = choose(on_diagonal, 0.0, minimum(across, up) / maximum(across, up))
    angle = slope * (math.pi / 4)
    for _ in range(2):
        angle = angle + (slope * cos(angle) - sin(angle)) / (cos(angle) + slope * sin(angle))
    angle = choose(on_diagonal * truth(up), math.pi / 4, angle)
    angle = choose(less(across, up), math.pi / 2 - angle, angle)
    return with_sign(choose(sign_bit(x), math.pi - angle, angle), y)


def hypot(a: Value, b: Value) -> Value:
    # Scaling by a power of two rounds nothing, and keeps the squares within float32.
    size = maximum(absolute(a), absolute(b))
    scale = choose(less(size, 2.0**-40), 2.0**-90, choose(less(size, 2.0**40), 1.0, 2.0**90))
    a, b = a / scale, b / scale
    return sqrt(a * a + b * b) * scale


def logarithm(x: Value, base: float) -> Value:
    """A logarithm that is exactly whole at the powers of the base."""
    y = log(x) / math.log(base)
    whole = floor(y + 0.5)
    return choose(equal(power(base, whole), x), whole, y)


def log1p(x: Value) -> Value:
    total = x + 1.0
    # Near zero, what the sum rounds away is added back.
    return log(total) + choose(less(absolute(x), 0.5), (x - (total - 1.0)) / total, 0.0)


def expm1(x: Value) -> Value:
    half = tanh(x * 0.5)
    return choose(less(absolute(x), 0.5), (half + half) / (1.0 - half), exp(x) - 1.0)


def _erfc(x: Value) -> Value:
    # In the tail, `1 - erf(x)` is all rounding. Laplace's continued fraction is not.
    far = fraction = maximum(x, 2.0)
    for term in range(12, 0, -1):
        fraction = far + term / 2 / fraction
    return choose(less(2.0, x), exp(-far * far) / (fraction * math.sqrt(math.pi)), 1.0 - erf(x))


def _asinh(x: Value) -> Value:
    size = minimum(absolute(x), 2.0**20)
    beyond = log(maximum(absolute(x) * 2.0**-20, 1.0))
    return with_sign(log1p(size + size * size / (1.0 + sqrt(size * size + 1.0))) + beyond, x)


def log_add_exp(a: Value, b: Value) -> Value:
    # Equal infinities have no difference.
    return maximum(a, b) + softplus(-absolute(choose(equal(a, b), 0.0, a - b)))


ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "abs": absolute,
    "acos": lambda x: atan2(sqrt((1.0 - x) * (1.0 + x)), x),
    "acosh": lambda x: _asinh(sqrt(x - 1.0) * sqrt(x + 1.0)),
    "asin": lambda x: atan2(x, sqrt((1.0 - x) * (1.0 + x))),
    "asinh": _asinh,
    "atan": lambda x: atan2(x, as_value(1.0)),
    "atan2": atan2,
    "atanh": lambda x: (log1p(x) - log1p(-x)) * 0.5,
    "ceil": lambda x: -floor(-x),
    "cos": cos,
    "cosh": lambda x: (exp(x) + exp(-x)) * 0.5,
    "eq": equal,
    "erf": erf,
    "erfc": _erfc,
    "exp": exp,
    "exp2": lambda x: power(2.0, x),
    "expm1": expm1,
    "floor": floor,
    "ge": lambda a, b: at_most(b, a),
    "gt": lambda a, b: less(b, a),
    "le": at_most,
    "log": log,
    "log1p": log1p,
    "lt": less,
    "ne": lambda a, b: 1.0 - equal(a, b),
    "neg": lambda x: -x,
    "pow": power,
    "rsqrt": lambda x: 1.0 / sqrt(x),
    "sign": sign,
    "sin": sin,
    "sinh": lambda x: (expm1(x) - expm1(-x)) * 0.5,
    "sqrt": sqrt,
    "tan": lambda x: sin(x) / cos(x),
    "tanh": tanh,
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
    """A long axis is cut into blocks, each of which adds the blocks before it to its own running sum."""
    axis %= x.rank
    outer, size = math.prod(x.shape[:axis]), x.shape[axis]
    rows = x.reshape(outer, 1, size, -1)
    if size <= _SUM_BLOCK:
        counted = np.tri(size, dtype=bool).T if reverse else np.tri(size, dtype=bool)
        return where(counted[..., None], rows, 0.0).sum(2).reshape(*x.shape)
    inner, count = rows.shape[-1], -(-size // _SUM_BLOCK)
    filling = [np.zeros((outer, 1, -size % _SUM_BLOCK, inner))] if size % _SUM_BLOCK else []
    blocks = concat([rows, *filling], 2).reshape(outer, count, _SUM_BLOCK, inner)
    totals, zero = blocks.sum(2, keepdims=True), constant(np.zeros((outer, 1, 1, inner)))
    shifted = [totals.slice(1, count, 1), zero] if reverse else [zero, totals.slice(0, count - 1, 1)]
    sums = cumulative_sum(blocks, 2, reverse) + cumulative_sum(concat(shifted, 1), 1, reverse)
    return sums.reshape(outer, -1, inner).slice(0, size, 1).reshape(*x.shape)


def running(combine: Callable[[Value, Value], Value], x: Value, axis: int, reverse: bool = False) -> Value:
    """Each element combined with all before it. Every round doubles how far back it reaches."""
    size = x.shape[axis]
    for reach in (2**power for power in range((size - 1).bit_length())):
        combined = combine(x.slice(0, size - reach, axis), x.slice(reach, size, axis))
        parts = (
            [combined, x.slice(size - reach, size, axis)] if reverse else [x.slice(0, reach, axis), combined]
        )
        x = concat(parts, axis)
    return x


def multiply_matrices(a: Value, b: Value) -> Value:
    """`numpy.matmul`. A vector counts as a row on the left, and as a column on the right."""
    if min(a.rank, b.rank) == 0 or a.shape[-1] != b.shape[-min(b.rank, 2)]:
        raise GraphError(f"cannot multiply {a.type} by {b.type}")
    if a.type.constant and b.type.constant:
        limits.spend(elements=a.size * b.size // a.shape[-1] // 64)
    left, right = a.with_rank(2), b if b.rank > 1 else b.reshape(-1, 1)
    lead = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    product = _cheapest_product(left, right).broadcast(*lead, left.shape[-2], right.shape[-1])
    return product.reshape(*lead, *a.shape[-2:-1], *b.shape[1:][-1:])


def _cheapest_product(a: Value, b: Value) -> Value:
    """[..., m, k] by [..., k, n], as a linear layer where one side is a single stored matrix."""
    if (weight := _single_matrix(b)) is not None and a.rank >= b.rank:
        return layers.linear(a, weight.T)
    if (weight := _single_matrix(a)) is not None and b.rank >= a.rank and b.shape[-1] == 1:
        return layers.linear(b.flatten(-2), weight).reshape(*b.shape[:-2], -1, 1)
    return matmul(a, b)


def contract(a: Value, b: Value, dimension_numbers: Sequence[Sequence[Sequence[int]]]) -> Value:
    """JAX's `dot_general`. The elements come in the order of the batch axes, a's others and then b's."""
    (summed_a, summed_b), (batch_a, batch_b) = dimension_numbers
    free_a = [axis for axis in range(a.rank) if axis not in (*summed_a, *batch_a)]
    free_b = [axis for axis in range(b.rank) if axis not in (*summed_b, *batch_b)]
    batch, depth = [a.shape[axis] for axis in batch_a], math.prod(a.shape[axis] for axis in summed_a)
    # A layer keeps the axes of its input, so that what follows it need not reshape.
    rows = [a.shape[axis] for axis in free_a] if b.type.constant and free_a and not batch else [-1]
    left = a.transpose(*batch_a, *free_a, *summed_a).reshape(*batch, *rows, depth)
    right = b.transpose(*batch_b, *summed_b, *free_b).reshape(*batch, depth, -1)
    return multiply_matrices(left, right)


def _single_matrix(x: Value) -> Array | None:
    if x.array is None:
        return None
    matrices = x.array.reshape(-1, *x.shape[-2:])
    return matrices[0] if (matrices == matrices[0]).all() else None
