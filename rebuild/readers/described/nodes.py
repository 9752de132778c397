"""What each node of a descriptor computes, as calls of the graph's builder."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec import UNSET

from rebuild.compose import layers, windows
from rebuild.errors import GraphError
from rebuild.graph import ops, values
from rebuild.graph.builder import Builder
from rebuild.graph.ports import Array, DType
from rebuild.graph.values import Value, apply, computed, constant
from rebuild.readers.described import form

ValueOrArray = Value | Array
"""An array is a float64 tensor of the file, or numbers in the descriptor, not yet rounded to float32."""

_ARITIES: dict[str, Sequence[int]] = {
    "lstm": (3, 5), "gru": (3, 5), "batch_norm": (5,), "standardize": (3,), "reduce_mean": (1,),
    **dict.fromkeys(form.ACTIVATIONS, (1,)),
}  # fmt: skip
_BROADCASTING = (ops.Binary, ops.Where, ops.Matmul)


def compute(builder: Builder, op: str, operands: Sequence[ValueOrArray], settings: dict[str, Any]) -> Value:
    """The result of one node, or a GraphError."""
    _check_arity(op, len(operands))
    if op in _ON_ARRAYS:
        return _ON_ARRAYS[op](as_value(operands[0]), *operands[1:], **settings)
    given = [as_value(operand) for operand in operands]
    if op in ("lstm", "gru"):
        return _recurrent(builder, op, *given)
    if op in _ON_VALUES:
        return _ON_VALUES[op](*given, **settings)
    if issubclass(ops.OPS[op], _BROADCASTING):
        return values.elementwise(ops.OPS[op], *given)
    return apply(ops.OPS[op], *given, **settings)


def as_value(operand: ValueOrArray) -> Value:
    if isinstance(operand, Value):
        return operand
    kinds: dict[str, DType] = {"f": "float32", "b": "bool"}
    dtype: DType = "uint8" if operand.dtype == np.uint8 else kinds.get(operand.dtype.kind, "int64")
    return constant(operand, dtype=dtype)


def _check_arity(op: str, count: int) -> None:
    if op in _ARITIES:
        fits, wanted = count in _ARITIES[op], " or ".join(map(str, _ARITIES[op]))
    else:
        least, most = ops.OPS[op].arity
        fits = least <= count <= most
        wanted = str(least) if least == most else f"{least} or {most if most == least + 1 else 'more'}"
    if not fits:
        raise GraphError(f"it takes {wanted} inputs, not {count}")


def _stored(operand: ValueOrArray, what: str, shape: tuple[int, ...]) -> Array:
    """Statistics or scales: one for all elements or one for each, perhaps with a batch axis of one."""
    array = operand.array if isinstance(operand, Value) else operand
    if array is None:
        raise GraphError(f"its {what} must not depend on an input")
    try:
        return np.broadcast_to(array[0] if array.shape == (1, *shape) else array, shape)
    except ValueError:
        raise GraphError(f"its {what} of shape {list(array.shape)} does not fit {list(shape)}") from None


def _standardize(x: Value, mean: ValueOrArray, std: ValueOrArray) -> Value:
    for what, operand in (("mean", mean), ("std", std)):
        _stored(operand, what, x.shape)
    # Not the broadcast ones, which would store a number for each pixel of an image.
    arrays = [np.asarray(part.array if isinstance(part, Value) else part) for part in (mean, std)]
    return layers.standardize(x, *(array[0] if array.ndim > x.rank else array for array in arrays))


def _layer_norm(x: Value, weight: ValueOrArray, bias: ValueOrArray, epsilon: float) -> Value:
    weight, bias = _stored(weight, "weight", x.shape[-1:]), _stored(bias, "bias", x.shape[-1:])
    return layers.layer_norm(x, weight, bias, epsilon)


def _batch_norm(x: Value, *tensors: ValueOrArray, epsilon: float) -> Value:
    mean, variance, weight, bias = (
        _stored(tensor, what, x.shape[:1]).reshape(-1, *(1,) * (x.rank - 1))
        for tensor, what in zip(tensors, ("mean", "variance", "weight", "bias"), strict=True)
    )
    return layers.batch_norm(x, mean, variance, weight, bias, epsilon)


def _gather(x: Value, indices: ValueOrArray, axis: int) -> Value:
    array = indices.array if isinstance(indices, Value) else indices
    if array is None:
        return values.gather(x, indices, axis)
    size = x.shape[axis] if -x.rank <= axis < x.rank else 0
    if not np.all((array >= 0) & (array < size) & (array == np.floor(array))):
        raise GraphError(f"its indices must be whole numbers within axis {axis} of {x.type}")
    return values.gather(x, array, axis)


def _recurrent(builder: Builder, op: str, x: Value, *tensors: Value) -> Value:
    if tensors[1].rank != 2:
        raise GraphError(f"its weight_hh must be a matrix, not {tensors[1].type}")
    return layers.recurrent(builder, x, tensors, is_lstm=op == "lstm")


def _pair(setting: int | tuple[int, int]) -> tuple[int, int]:
    return (setting, setting) if isinstance(setting, int) else setting


def _padding(padding: Any, x: Value, span: Sequence[int], stride: Sequence[int]) -> tuple[int, ...]:
    """The padding of the four sides. `same` is as in Flax and TensorFlow: the odd pixel goes last."""
    if padding != "same":
        return (padding,) * 4 if isinstance(padding, int) else tuple(padding)
    return windows.sides(windows.same_padding(x, span, stride))


def _conv2d(x: Value, *tensors: Value, stride: Any, padding: Any, dilation: Any, groups: int) -> Value:
    stride, dilation = _pair(stride), _pair(dilation)
    padding = _padding(padding, x, windows.spans(tensors[0].shape[2:], dilation), stride)
    return layers.conv2d(
        computed(x), *tensors, stride=stride, padding=padding, dilation=dilation, groups=groups
    )


def _pool(op: type[ops.Pool]) -> Callable[..., Value]:
    def pool(x: Value, kernel: Any, stride: Any, padding: Any) -> Value:
        kernel, stride = _pair(kernel), _pair(stride)
        padding = _padding(padding, x, kernel, stride)
        return apply(op, computed(x), kernel=kernel, stride=stride, padding=padding)

    return pool


def _slice(x: Value, axis: int, start: int, stop: Any) -> Value:
    size = x.shape[axis] if -x.rank <= axis < x.rank else 0
    first, last = (end + size if end < 0 else end for end in (start, size if stop is UNSET else stop))
    return x.slice(first, last, axis)


def _reshape(x: Value, shape: tuple[int, ...]) -> Value:
    if shape.count(-1) > 1 or 0 in shape:
        raise GraphError("its sizes must be positive, but for one -1")
    return x.reshape(*shape)


_ON_ARRAYS: dict[str, Callable[..., Value]] = {
    "standardize": _standardize,
    "layer_norm": _layer_norm,
    "batch_norm": _batch_norm,
    "gather": _gather,
}
_ON_VALUES: dict[str, Callable[..., Value]] = {
    **form.ACTIVATIONS,
    "conv2d": _conv2d,
    "max_pool2d": _pool(ops.MaxPool2d),
    "avg_pool2d": _pool(ops.AvgPool2d),
    "cast": Value.cast,
    "reduce_sum": Value.sum,
    "reduce_max": Value.max,
    "reduce_mean": Value.mean,
    "argmax": Value.argmax,
    "softmax": Value.softmax,
    "reshape": _reshape,
    "transpose": lambda x, axes: x.transpose(*axes),
    "slice": _slice,
    "concat": lambda *parts, axis: values.concat(parts, axis),
    "broadcast": lambda x, shape: computed(x.broadcast(*shape)),
}
