"""JAX's primitives. A rule takes the operands as values, and the primitive's parameters that it names.
It gives the right elements in the right order, and its caller sets the shape."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from rebuild.compose import activations, arithmetic, indexing, ordering, windows
from rebuild.compose.arithmetic import choose, equal, less, reduce, truth
from rebuild.errors import NoRule
from rebuild.graph import ops
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, as_value, gather, stack

_MAY_OVERFLOW = {
    "add", "sub", "mul", "neg", "abs", "integer_pow", "square", "reduce_sum", "reduce_prod", "cumsum",
    "cumprod", "dot_general",
}  # fmt: skip
_MAY_GIVE_MINUS_ZERO = {"mul", "neg", "div", "rem"}
_MOVED_OPERANDS = {
    "slice": (0,), "rev": (0,), "tile": (0,), "dynamic_slice": (0,), "dynamic_update_slice": (0, 1),
    "scatter": (0, 2),
}  # fmt: skip
"""For a primitive that only copies elements, the operands that it copies from."""
_COMBINATIONS: dict[str, indexing.Combination] = {
    "scatter-add": "sum",
    "scatter-mul": "product",
    "scatter-max": "max",
    "scatter-min": "min",
}


def as_operand(array: Any) -> Value:
    if isinstance(array, Value):
        return array
    array = np.asarray(array)
    return arithmetic.stored(array.astype(np.float32) if "float" in array.dtype.name else array)


def lower(equation: Any, args: list[Any]) -> list[Value]:
    name, settings = equation.primitive.name, equation.params
    dtype = equation.outvars[0].aval.dtype.name
    if name == "dynamic_slice" and any(isinstance(start, Value) for start in args[1:]):
        return [_dynamic_slice(*map(as_operand, args), sizes=settings["slice_sizes"])]
    if name in _MOVED_OPERANDS:
        return [_moved(equation, args, _MOVED_OPERANDS[name])]
    if name == "gather":
        return [_gather(equation, *args)]
    if name == "scatter-sub":
        return [_scatter(equation, "sum", args[0], args[1], -as_operand(args[2]))]
    if name in _COMBINATIONS:
        return [_scatter(equation, _COMBINATIONS[name], *args)]
    if name == "convert_element_type":
        return [_convert(args[0], equation.invars[0].aval.dtype.name, dtype)]
    if name not in PRIMITIVES:
        raise NoRule
    if name in ("and", "or", "xor", "not", "reduce_and", "reduce_or") and dtype != "bool":
        raise NoRule("on integers")
    operands = [as_operand(arg) for arg in args if isinstance(arg, Value) or np.size(arg)]
    named = {key: item for key, item in settings.items() if key in _parameters(name)}
    rules = _ON_INTEGERS if "int" in dtype and name in _ON_INTEGERS else RULES
    result = rules[name](*operands, **named)
    if name in _MAY_GIVE_MINUS_ZERO and "int" in dtype:
        result = arithmetic.without_minus_zero(result)
    if name in _MAY_OVERFLOW:
        result = arithmetic.in_type(result, dtype)
    return [result] if isinstance(result, Value) else list(result)


@functools.cache
def _parameters(name: str) -> set[str]:
    return set(inspect.signature(RULES[name]).parameters)


def _convert(x: Value, source: str, target: str) -> Value:
    if "float" in source and target in ("uint8", "int8", "uint16", "int16", "uint32"):
        # Unlike torch, JAX stops at the ends of the type.
        return x.clip(np.iinfo(target).min, np.iinfo(target).max).cast("int64").cast("float32")
    return truth(x) if source == "bool" else arithmetic.convert(x, source, target)


def _multiply(a: Value, b: Value) -> Value:
    """XLA takes a product with a bool of the same shape for a choice, which gives no minus zero or NaN."""
    for mask, x in ((a, b), (b, a)):
        cast = mask.before_reshape
        is_bool = isinstance(cast.op, ops.Cast) and cast.operands[0].dtype == "bool"
        if is_bool and mask.size == math.prod(np.broadcast_shapes(a.shape, b.shape)):
            return choose(mask, x, 0.0)
    return a * b


def _divide(a: Value, b: Value) -> Value:
    """XLA multiplies by the reciprocal of a number. Before a `floor`, that last bit is a whole step."""
    if b.array is not None and b.size == 1 and 1e-37 < abs(b.array.item()) < 1e37:
        return a * (1.0 / b)
    return a / b


def _require_fixed(*indices: Any) -> None:
    if any(isinstance(index, Value) for index in indices):
        raise NoRule("with indices that are computed from the observation")


def _moved(equation: Any, args: list[Any], positions: Sequence[int]) -> Value:
    _require_fixed(*(arg for position, arg in enumerate(args) if position not in positions))

    def move(numbers: list[Array]) -> Array:
        given = list(args)
        for position, array in zip(positions, numbers, strict=True):
            given[position] = array.astype(np.int32)
        return np.asarray(equation.primitive.bind(*given, **equation.params))

    return indexing.moved([as_operand(args[position]) for position in positions], move)


def _dynamic_slice(x: Value, *starts: Value, sizes: Sequence[int]) -> Value:
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        if size < x.shape[axis]:
            x = gather(x, (start.clip(0, x.shape[axis] - size) + np.arange(size)).cast("int64"), axis)
    return x


def _places(equation: Any, shape: Sequence[int], indices: Any) -> Array:
    """The flat position that a gather reads for each element of its result, or -1 where it fills."""
    numbers = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    return np.asarray(equation.primitive.bind(numbers, indices, **equation.params | {"fill_value": -1}))


def _gather(equation: Any, x: Any, indices: Any) -> Value:
    x, settings = as_operand(x), equation.params
    if not isinstance(indices, Value):
        places = _places(equation, x.shape, indices)
        if (places < 0).any():
            raise NoRule("with an index that is out of range")
        return indexing.moved([x], lambda numbers: places)

    layout, sizes = settings["dimension_numbers"], settings["slice_sizes"]
    corner = _places(equation, x.shape, np.zeros(indices.shape, equation.invars[1].aval.dtype))
    # The last axes that are taken whole form a row, which needs one index.
    whole, indexed = 0, (*layout.start_index_map, *layout.collapsed_slice_dims, *layout.operand_batching_dims)
    for axis, place in zip(reversed(range(x.rank)), reversed(range(corner.ndim)), strict=False):
        if axis in indexed or sizes[axis] < x.shape[axis] or place not in layout.offset_dims:
            break
        whole += 1
    width = math.prod(x.shape[x.rank - whole :])
    corner = corner.reshape(*corner.shape[: corner.ndim - whole], width)[..., 0] // width
    offset, outside = as_value(0.0), as_value(0.0)
    for column, axis in enumerate(layout.start_index_map):
        start, last = indices.select(column, -1), x.shape[axis] - sizes[axis]
        offset = offset + start.clip(0, last) * float(math.prod(x.shape[axis + 1 :]) // width)
        outside = outside + less(start, 0.0) + less(float(last), start)
    shape = [1 if axis in layout.offset_dims else size for axis, size in enumerate(corner.shape)]
    rows = x.reshape(-1, width) if width > 1 else x.flatten()
    taken = gather(rows, (offset.reshape(*shape) + corner).cast("int64"))
    if settings["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return taken
    # The policy may go on to discard what is filled in, so an index that is out of range is no fault here.
    fill = np.nan if settings["fill_value"] is None else float(settings["fill_value"])
    return choose(outside.reshape(*shape, *(1,) * (taken.rank - len(shape))), fill, taken)


def _scatter(equation: Any, how: indexing.Combination, x: Any, indices: Any, updates: Any) -> Value:
    _require_fixed(indices)
    x, updates, settings = as_operand(x), as_operand(updates), equation.params

    def add(sent: Any) -> Any:
        return lax.scatter_add(
            np.zeros(x.shape, np.float32), indices, sent, settings["dimension_numbers"], mode=settings["mode"]
        )

    # Running a sum backwards tells each update where it went.
    backwards = jax.vjp(add, np.zeros(updates.shape, np.float32))[1]
    (targets,) = backwards(np.arange(1, x.size + 1, dtype=np.float32).reshape(x.shape))
    return indexing.scatter(x, np.asarray(targets, np.int64) - 1, updates, how)


def _broadcast(x: Value, shape: Sequence[int], broadcast_dimensions: Sequence[int]) -> Value:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return x.reshape(*(sizes.get(axis, 1) for axis in range(len(shape)))).broadcast(*shape)


def _select(which: Value, *cases: Value) -> Value:
    if len(cases) == 2:
        return choose(which, cases[1], cases[0])
    result = cases[0]
    for index, case in enumerate(cases[1:], 1):
        result = choose(equal(which, float(index)), case, result)
    return result


def _convolution(
    x: Value, weight: Value, window_strides: Any, padding: Any, lhs_dilation: Any, rhs_dilation: Any,
    dimension_numbers: Any, feature_group_count: int, batch_group_count: int,
) -> Value:  # fmt: skip
    if max(batch_group_count, *lhs_dilation) > 1:
        raise NoRule("transposed, or with groups in the batch")
    of_x, of_weight, of_result = dimension_numbers
    x, weight = x.transpose(*of_x), weight.transpose(*of_weight)
    y = windows.convolve(x, weight, window_strides, padding, rhs_dilation, feature_group_count)
    return y.transpose(*np.argsort(of_result))


def _window(op: type[ops.Pool], sign: float = 1.0) -> Callable[..., Value]:
    def rule(
        x: Value,
        window_dimensions: Any,
        window_strides: Any,
        padding: Any,
        base_dilation: Any,
        window_dilation: Any,
    ) -> Value:
        if max(base_dilation) > 1:
            raise NoRule("with a dilated input")
        settings = window_dimensions, window_strides, padding
        pooled = [axis for axis, window in enumerate(zip(*settings, strict=True)) if window != (1, 1, (0, 0))]
        if not pooled:
            return x
        order = [*(axis for axis in range(x.rank) if axis not in pooled), *pooled]
        x, chosen = x.transpose(*order) * sign, [[setting[axis] for axis in pooled] for setting in settings]
        if max(window_dilation) > 1:
            along, fill = (Value.sum, 0.0) if op is ops.AvgPool2d else (Value.max, -np.inf)
            gaps = [window_dilation[axis] for axis in pooled]
            y = windows.dilated_pool(along, fill, x, chosen[0], chosen[1], chosen[2], gaps) * sign
        else:
            count = math.prod(window_dimensions) if op is ops.AvgPool2d else 1
            y = windows.pool(op, x, *chosen) * (sign * count)
        return y.transpose(*np.argsort(order))

    return rule


def _pad(x: Value, fill: Value, padding_config: Sequence[tuple[int, int, int]]) -> Value:
    if any(between for *_, between in padding_config):
        raise NoRule("between elements")
    return indexing.pad(x, [(before, after) for before, after, _ in padding_config], fill)


def _over(along: Callable[[Value, int], Value]) -> Callable[..., Value]:
    return lambda x, axes: reduce(x, axes, along)


def _round(x: Value, rounding_method: Any) -> Value:
    return arithmetic.nearest(x, rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN)


def _top(x: Value, k: int, axis: int = -1) -> list[Value]:
    # In top_k, unlike a sort, minus zero is below zero. The nudge is too small to move a number above 1e-30.
    nudge = arithmetic.sign_bit(x) * float(np.finfo(np.float32).tiny)
    order = ordering.Order([nudge - x], axis, k, is_open=False)
    return [order.of_key(x), order.indices()]


def _sort(*operands: Value, dimension: int, is_stable: bool, num_keys: int) -> list[Value]:
    keys, others = operands[:num_keys], operands[num_keys:]
    order = ordering.Order(keys, dimension, keys[0].shape[dimension], is_open=not is_stable)
    return [*map(order.of_key, keys), *map(order.of_other, others)]


def _running(combine: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda x, axis, reverse: arithmetic.running(combine, x, axis, reverse)


def _split(x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
    return x.split([int(size) for size in sizes], axis)


_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    # JAX has results for a division by zero.
    "div": lambda a, b: choose(truth(b), arithmetic.truncate(a / (b + equal(b, 0.0))), -1.0),
    "rem": lambda a, b: choose(truth(b), arithmetic.fmod(a, b + equal(b, 0.0)), a),
}

RULES: dict[str, Callable[..., Any]] = {
    **arithmetic.ELEMENTWISE,
    **dict.fromkeys(("copy", "copy_p", "device_put", "name", "squeeze", "stop_gradient"), lambda x: x),
    "reshape": lambda x, dimensions=None: x.transpose(*dimensions) if dimensions else x,
    "transpose": lambda x, permutation: x.transpose(*permutation),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: indexing.join(parts, dimension),
    "stack": lambda *parts, axis: stack(parts, axis),
    "unstack": lambda x, axis: x.chunk(x.shape[axis], axis),
    "split": _split,
    "pad": _pad,
    # Arithmetic
    "add": Value.__add__,
    "add_any": Value.__add__,
    "sub": Value.__sub__,
    "mul": _multiply,
    "div": _divide,
    "rem": arithmetic.fmod,
    "max": arithmetic.maximum,
    "min": arithmetic.minimum,
    "clamp": lambda low, x, high: arithmetic.clamp(x, low, high),
    "square": lambda x: x * x,
    "integer_pow": lambda x, *, y: arithmetic.power(x, float(y)),
    "round": _round,
    "logistic": activations.sigmoid,
    # Logic
    "select_n": _select,
    "is_finite": lambda x: less(arithmetic.absolute(x), np.inf),
    # These are how `searchsorted` compares, after it has made all zeros alike. NaN is the largest.
    "lt_to": lambda a, b: equal(a, a) - arithmetic.at_most(b, a),
    "le_to": lambda a, b: 1.0 - equal(b, b) + arithmetic.at_most(a, b),
    "not": lambda x: 1.0 - x,
    "and": Value.__mul__,
    "or": arithmetic.maximum,
    "xor": lambda a, b: truth(a - b),
    # Along axes
    "reduce_sum": _over(Value.sum),
    "reduce_prod": _over(arithmetic.product),
    **dict.fromkeys(("reduce_max", "reduce_or"), _over(Value.max)),
    **dict.fromkeys(("reduce_min", "reduce_and"), _over(arithmetic.smallest)),
    "argmax": _over(Value.argmax),
    "argmin": lambda x, axes: reduce(-x, axes, Value.argmax),
    "cumsum": arithmetic.cumulative_sum,
    "cumprod": _running(Value.__mul__),
    "cummax": _running(arithmetic.maximum),
    "cummin": _running(arithmetic.minimum),
    "cumlogsumexp": _running(arithmetic.log_add_exp),
    "top_k": _top,
    "sort": _sort,
    # Layers
    "dot_general": arithmetic.contract,
    "conv_general_dilated": _convolution,
    "reduce_window_max": _window(ops.MaxPool2d),
    "reduce_window_min": _window(ops.MaxPool2d, -1.0),
    "reduce_window_sum": _window(ops.AvgPool2d),
}

PRIMITIVES = {*RULES, *_MOVED_OPERANDS, *_COMBINATIONS, "gather", "scatter-sub", "convert_element_type"}
"""Every primitive that has a rule."""
