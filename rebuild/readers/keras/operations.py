"""Arithmetic on tensors, which Keras 3 saves as operations, and Keras 2 as layers around TensorFlow's."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rebuild.compose import arithmetic, indexing
from rebuild.errors import GraphError, NoRule
from rebuild.graph.values import Value, concat, constant
from rebuild.readers.keras.rules import OPERATIONS, Call, axes_of, axis_of, layer, operation, promoted

_KERAS_KEYWORDS = {
    "clip_value_min": "x_min",
    "clip_value_max": "x_max",
    "shape": "newshape",
    "slice_spec": "key",
    "keep_dims": "keepdims",
    "DstT": "dtype",
}
"""TensorFlow's names for arguments, and Keras's."""


@layer("TFOpLambda", "SlicingOpLambda")
def _function(call: Call, first: Any, *, function: str, **keywords: Any) -> Any:
    if function not in OPERATIONS:
        raise NoRule(f"of tf.{function}")
    return _as_operation(call, function, [first], keywords)


@layer("TensorFlowOpLayer")
def _graph_op(call: Call, tensors: Any, *, node_def: dict[str, Any], constants: dict[str, Any]) -> Any:
    """How TensorFlow up to 2.3 saves an op. `constants` has its other inputs, by their position."""
    name, attributes = node_def["op"], dict(node_def.get("attr", {}))
    args = list(tensors) if isinstance(tensors, list) else [tensors]
    for position in sorted(constants, key=int):
        args.insert(int(position), constants[position])
    if name not in OPERATIONS:
        raise NoRule(f"of the op {name}")
    # What is left out says which types it takes, and where it ran.
    keywords = {
        key: _attribute(value)
        for key, value in attributes.items()
        if key not in ("T", "Tidx", "Tdim", "Tshape", "SrcT", "Truncate") and key[0] != "_"
    }
    return _as_operation(call, name, args, keywords)


def _as_operation(call: Call, name: str, args: list[Any], keywords: dict[str, Any]) -> Any:
    renamed = {_KERAS_KEYWORDS.get(key, key): value for key, value in keywords.items()}
    return call.apply(OPERATIONS[name], args, renamed)


def _attribute(saved: dict[str, Any]) -> Any:
    """An op's attribute, which is saved under a key for its type."""
    (value,) = saved.values()
    return {"DT_FLOAT": "float32", "DT_DOUBLE": "float64"}.get(value, value) if "type" in saved else value


def sample_constant(numbers: Any, beside: Value) -> Value:
    """Numbers that Keras broadcasts against a batch of `beside`, as those for one sample."""
    array = np.asarray(numbers)
    if array.dtype.kind not in "biuf":
        raise NoRule("with something other than numbers")
    if array.ndim > beside.rank + 1 or (array.ndim > beside.rank and len(array) > 1):
        raise NoRule("with numbers that differ from row to row of a batch, or that add an axis to it")
    return constant(array[0] if array.ndim > beside.rank else array)


def _doubt_rows(call: Call, cause: str) -> None:
    call.context.notes.doubt(
        "rows",
        f"{call.layer} {cause}, so in Keras the rows of a batch affect each other. The export gives what "
        "Keras gives for a batch of one.",
        "That is right if your script acts on one observation at a time.",
    )


def _binary(combine: Callable[[Value, Value], Value], divides: bool = False) -> Callable[..., Value]:
    def compute(call: Call, x: Any, y: Any) -> Value:
        tensors = [part for part in (x, y) if isinstance(part, Value)]
        if tensors[0].rank != tensors[-1].rank:
            _doubt_rows(call, "lines the batch axis up with another axis")
        operands = [part if isinstance(part, Value) else sample_constant(part, tensors[0]) for part in (x, y)]
        has_fraction = any(
            np.asarray(part).dtype.kind == "f" for part in (x, y) if not isinstance(part, Value)
        )
        if not (divides or has_fraction):
            promoted(tensors)
        return combine(*(part.cast("float32") for part in operands))

    return compute


operation("Add", "AddV2", "math.add", "__operators__.add")(_binary(Value.__add__))
operation("Subtract", "Sub", "math.subtract")(_binary(Value.__sub__))
operation("Multiply", "Mul", "math.multiply")(_binary(Value.__mul__))
operation("Divide", "TrueDivide", "RealDiv", "math.divide", "math.truediv")(
    _binary(Value.__truediv__, divides=True)
)
operation("Maximum", "math.maximum")(_binary(arithmetic.maximum))
operation("Minimum", "math.minimum")(_binary(arithmetic.minimum))
operation("Power", "Pow", "math.pow")(_binary(arithmetic.power))

operation("Negative", "Neg", "math.negative")(lambda call, x: -x)
operation("Absolute", "Abs", "math.abs")(lambda call, x: arithmetic.absolute(x))
operation("Square", "math.square")(lambda call, x: x * x)
operation("Sqrt", "math.sqrt")(lambda call, x: arithmetic.sqrt(x))
operation("Log", "math.log")(lambda call, x: arithmetic.log(x))
operation("Sin", "math.sin")(lambda call, x: arithmetic.sin(x))
operation("Cos", "math.cos")(lambda call, x: arithmetic.cos(x))
operation("StopGradient", "stop_gradient", "identity")(lambda call, x: x)


@operation("Clip", "clip_by_value")
def _clip(call: Call, x: Value, x_min: Any, x_max: Any) -> Value:
    return x.clip(sample_constant(x_min, x), sample_constant(x_max, x))


@operation("Cast", "cast")
def _cast(call: Call, x: Value, dtype: str) -> Value:
    if dtype not in ("float32", "float64"):
        raise NoRule(f"to {dtype}")
    return x.cast("float32")


def _without_axes(x: Value, axes: list[int]) -> Value:
    return x.reshape(*(size for axis, size in enumerate(x.shape) if axis not in axes))


def _reduction(along: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def compute(call: Call, x: Value, axis: int | list[int] | None = None, keepdims: bool = False) -> Value:
        if axis is None or axis == list(range(x.rank + 1)):
            _doubt_rows(call, "takes all the rows of a batch at once")
            axis = list(range(1, x.rank + 1))
        axes = axes_of(x, axis)
        y = arithmetic.reduce(promoted([x])[0], axes, along)
        return y if keepdims else _without_axes(y, axes)

    return compute


operation("Mean", "math.reduce_mean")(_reduction(Value.mean))
operation("Sum", "math.reduce_sum")(_reduction(Value.sum))
operation("Max", "Amax", "math.reduce_max")(_reduction(Value.max))
operation("Min", "Amin", "math.reduce_min")(_reduction(arithmetic.smallest))


@layer("Concatenate")
@operation("Concatenate", "concat")
def _concatenate(call: Call, parts: list[Value] | Value, axis: int) -> Value:
    parts = parts if isinstance(parts, list) else [parts]
    if not all(isinstance(part, Value) for part in parts):
        raise NoRule("with numbers that are stored for a whole batch")
    parts = promoted(parts) if len({part.dtype for part in parts}) > 1 else parts
    return concat(parts, axis_of(parts[0], axis))


@operation("Split", "split")
def _split(
    call: Call, x: Value, *, axis: int = 0, indices_or_sections: int | list[int] | None = None,
    num_or_size_splits: int | list[int] | None = None,
) -> list[Value]:  # fmt: skip
    """A list holds the places of the cuts in Keras 3, and the sizes of the parts in TensorFlow."""
    axis, parts = axis_of(x, axis), indices_or_sections or num_or_size_splits or 0
    if isinstance(parts, int):
        return x.chunk(parts, axis)
    return x.split(np.diff([0, *parts, x.shape[axis]]).tolist() if indices_or_sections else parts, axis)


@operation("ExpandDims", "expand_dims")
def _expand(call: Call, x: Value, axis: int) -> Value:
    axis = axis_of(x.with_rank(x.rank + 1), axis)
    return x.reshape(*x.shape[:axis], 1, *x.shape[axis:])


@operation("Squeeze", "squeeze", "compat.v1.squeeze")
def _squeeze(call: Call, x: Value, axis: int | list[int] | None = None) -> Value:
    return _without_axes(x, axes_of(x, 0 if axis is None else axis))


@operation("Reshape", "reshape")
def _reshape(call: Call, x: Value, newshape: list[int]) -> Value:
    if newshape[0] != -1 or math.prod(newshape[1:]) != x.size:
        raise NoRule("that changes or fixes the batch axis")
    return x.reshape(*newshape[1:])


@operation("GetItem", "__operators__.getitem")
def _get_item(call: Call, x: Value, key: Any) -> Value:
    key = key if isinstance(key, list) else [key]
    if not all(part is None or part is ... or isinstance(part, slice) or type(part) is int for part in key):
        raise NoRule("with other indices than numbers and slices")
    if key[0] != slice(None) and key[0] is not ...:
        raise NoRule("along the batch axis")
    # The same key without the batch axis. NumPy refuses one that has too many indices for a sample.
    sample_key = tuple(key if key[0] is ... else key[1:])
    if not np.broadcast_to(0, x.shape)[sample_key].size:
        raise GraphError("it takes no element")
    return indexing.moved([x], lambda numbers: numbers[0][sample_key])
