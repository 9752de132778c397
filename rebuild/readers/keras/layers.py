"""Keras's dense, normalising, reshaping and merging layers."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from rebuild.compose import arithmetic, layers
from rebuild.errors import GraphError, NoRule
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, constant, gather, stack
from rebuild.readers.common import channels_last
from rebuild.readers.keras.activations import activation_of
from rebuild.readers.keras.operations import sample_constant
from rebuild.readers.keras.rules import Call, axes_of, axis_of, layer, promoted, with_bias

_LEAST_DEVIATION = 1e-7
"""`keras.backend.epsilon()`, which no file records."""


@layer("Dense", roles=with_bias("kernel"))
def _dense(call: Call, x: Value, *, units: int, use_bias: bool, activation: Any = None) -> Value:
    kernel, bias = call.weight("kernel", *x.shape[-1:], units), call.optional("bias", units)
    return activation_of(call)(channels_last.dense(x.cast("float32"), kernel, bias))


@layer(
    "Identity", "Dropout", "SpatialDropout1D", "SpatialDropout2D", "AlphaDropout", "GaussianDropout",
    "GaussianNoise", "ActivityRegularization",
)  # fmt: skip
def _only_in_training(
    call: Call, x: Value, *, rate: Any = None, noise_shape: Any = None, data_format: Any = None,
    stddev: Any = None, l1: Any = None, l2: Any = None,
) -> Value:  # fmt: skip
    return x


@layer("Embedding", roles=lambda _: ["embeddings"])
def _embedding(
    call: Call, x: Value, *, input_dim: int, output_dim: int, mask_zero: bool, input_length: Any = None
) -> Value:
    if mask_zero:
        raise NoRule("with mask_zero")
    return gather(call.weight("embeddings", input_dim, output_dim), x.cast("int64"))


@layer("TimeDistributed")
def _time_distributed(call: Call, x: Value) -> Value:
    inner = call.layer.inner["layer"]
    if inner.kind == "Dense" and not inner.inner and x.rank > 1:  # It takes all the steps at once.
        return call.run("layer", x)
    return stack([call.run("layer", x.select(step)) for step in range(x.shape[0])])


# Normalising


def _scale_and_shift(settings: dict[str, Any]) -> list[str]:
    return [role for role, key in (("gamma", "scale"), ("beta", "center")) if settings.get(key, True)]


def _batch_norm_roles(settings: dict[str, Any]) -> list[str]:
    for_training = ["moving_stddev", "renorm_mean", "renorm_stddev"] if settings.get("renorm") else []
    return [*_scale_and_shift(settings), "moving_mean", "moving_variance", *for_training]


def _spread_over(x: Value, axes: Sequence[int]) -> list[int]:
    """The shape in which numbers that vary along these axes broadcast against x."""
    return [size if axis in axes else 1 for axis, size in enumerate(x.shape)][min(axes, default=x.rank) :]


@layer("BatchNormalization", "BatchNormalizationV1", roles=_batch_norm_roles)
def _batch_norm(
    call: Call, x: Value, *, axis: int | list[int], epsilon: float, center: bool, scale: bool,
    renorm: bool = False,
) -> Value:  # fmt: skip
    axis = axis_of(x, axis)

    def numbers(role: str, otherwise: float = 0) -> Array:
        saved = call.optional(role, x.shape[axis])
        return layers.per_channel(np.full(x.shape[axis], otherwise) if saved is None else saved, x, axis)

    statistics = numbers("moving_mean"), numbers("moving_variance")
    return layers.batch_norm(x.cast("float32"), *statistics, numbers("gamma", 1), numbers("beta"), epsilon)


@layer("LayerNormalization", roles=_scale_and_shift)
def _layer_norm(
    call: Call, x: Value, *, axis: int | list[int], epsilon: float, center: bool, scale: bool,
    rms_scaling: bool = False,
) -> Value:  # fmt: skip
    if rms_scaling:
        raise NoRule("with rms_scaling")
    axes = axes_of(x, axis)
    order = [*(other for other in range(x.rank) if other not in axes), *axes]
    turned = x.cast("float32").transpose(*order)
    saved = (call.optional(role, *turned.shape[-len(axes) :]) for role in ("gamma", "beta"))
    gamma, beta = (None if numbers is None else numbers.ravel() for numbers in saved)
    normal = layers.layer_norm(turned.flatten(-len(axes)), gamma, beta, epsilon)
    return normal.reshape(*turned.shape).transpose(*np.argsort(order))


@layer("Normalization", roles=lambda given: ["mean", "variance", "count"] * (given.get("mean") is None))
def _normalization(
    call: Call, x: Value, *, axis: int | list[int] | None, mean: Any = None, variance: Any = None,
    invert: bool = False,
) -> Value:  # fmt: skip
    axes = axes_of(x, [] if axis is None else axis)
    sizes = [x.shape[axis] for axis in axes]
    if mean is None:
        mean, variance = call.weight("mean", *sizes), call.weight("variance", *sizes)
    is_wide = call.layer.dtype == "float64"
    with np.errstate(invalid="ignore", over="ignore"):
        mean, variance = (
            np.broadcast_to(np.asarray(numbers, "f8" if is_wide else "f4"), sizes).reshape(
                _spread_over(x, axes)
            )
            for numbers in (mean, variance)
        )
        deviation = np.maximum(np.sqrt(variance), _LEAST_DEVIATION)
    if invert:
        return x.cast("float32") * constant(deviation) + constant(mean)
    call.context.notes.built_in.append("the model's Normalization layer")
    if is_wide:
        call.context.notes.note_rounding(f"The input of {call.layer}", mean, deviation)
    return layers.standardize(x.cast("float32"), mean, deviation)


@layer("Rescaling")
def _rescaling(call: Call, x: Value, *, scale: Any, offset: Any = 0) -> Value:
    if np.ndim(scale) and call.context.has_channels_first:
        # Keras then turns the scale if a global setting says so, which no file records.
        raise NoRule("with a scale for each channel, in a model that has its channels first")
    return x.cast("float32") * sample_constant(scale, x) + sample_constant(offset, x)


# Reshaping


@layer("Flatten")
def _flatten(call: Call, x: Value, *, data_format: str | None = None) -> Value:
    return (channels_last.channels_last(x) if data_format == "channels_first" and x.rank else x).flatten()


@layer("Reshape")
def _reshape(call: Call, x: Value, *, target_shape: list[int]) -> Value:
    return x.reshape(*target_shape)


@layer("Permute")
def _permute(call: Call, x: Value, *, dims: list[int]) -> Value:
    return x.transpose(*(axis_of(x, dim) for dim in dims))


@layer("RepeatVector")
def _repeat(call: Call, x: Value, *, n: int) -> Value:
    return x.broadcast(n, *x.shape)


# Merging


def _merging(combine: Callable[[list[Value]], Value]) -> Callable[[Call, Any], Value]:
    def compute(call: Call, parts: Any) -> Value:
        if not isinstance(parts, list):
            raise NoRule("with one input, where Keras's own takes a list")
        tensors = promoted([part for part in parts if isinstance(part, Value)])
        # Keras takes the first axis of stored numbers for the batch, however few they have.
        if any(np.ndim(part) != tensors[0].rank + 1 for part in parts if not isinstance(part, Value)):
            raise NoRule("with stored numbers that lack an axis")
        return combine(
            [x.cast("float32") if isinstance(x, Value) else sample_constant(x, tensors[0]) for x in parts]
        )

    return compute


def _difference(parts: list[Value]) -> Value:
    if len(parts) != 2:
        raise GraphError(f"it takes two inputs, not {len(parts)}")
    return parts[0] - parts[1]


layer("Add")(_merging(partial(reduce, Value.__add__)))
layer("Subtract")(_merging(_difference))
layer("Multiply")(_merging(partial(reduce, Value.__mul__)))
layer("Average")(_merging(lambda parts: reduce(Value.__add__, parts) / len(parts)))
layer("Maximum")(_merging(partial(reduce, arithmetic.maximum)))
layer("Minimum")(_merging(partial(reduce, arithmetic.minimum)))
