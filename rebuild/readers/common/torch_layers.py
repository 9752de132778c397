"""The layers of `torch.nn`, in evaluation mode.

Each takes the module, its input and `lead`: how many of the input's first axes torch saw as part of the
batch, as it does the agents in a ConvNet, or under vmap.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from rebuild.compose import activations, layers, windows
from rebuild.errors import GraphError, UnsupportedError
from rebuild.graph import ops
from rebuild.graph.values import Value, constant, gather
from rebuild.readers.common import torch_activations
from rebuild.readers.common.torch_modules import Module

Layer = Callable[[Module, Value, int], Value]

LINEAR = ("nn.Linear", "torchrl.NoisyLinear")
BATCH_NORMS = ("nn.BatchNorm1d", "nn.BatchNorm2d", "torchrl.BatchRenorm1d")
INERT = (
    "nn.Identity", "nn.Dropout", "nn.Dropout1d", "nn.Dropout2d", "nn.Dropout3d", "nn.AlphaDropout",
    "nn.FeatureAlphaDropout", "torchrl.ConsistentDropout",
)  # fmt: skip
_PADDING_MODES: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def find(module: Module) -> Layer | None:
    return _activation if torch_activations.is_activation(module.cls) else _LAYERS.get(module.kind)


def sample_axis(module: Module, dim: int, rank: int, lead: int = 0) -> int:
    """The axis of one sample that torch's `dim` is. A positive one counts from a single batch axis."""
    axis = dim + rank if dim < 0 else dim - 1 + lead
    if axis < lead:
        problem = f"A {module.name} works along dim {dim}, which is the batch."
        raise UnsupportedError(problem, "Count its dims from the end, or check --obs-shape.")
    if axis >= rank:
        raise GraphError(f"a {module.name} works along dim {dim}, but its input has only {rank} axes")
    return axis


def merged(x: Value, first: int, last: int) -> Value:
    return x.reshape(*x.shape[:first], -1, *x.shape[last + 1 :])


def weight_name(module: Module) -> str:
    return "weight_mu" if module.kind == "torchrl.NoisyLinear" else "weight"


def _activation(module: Module, x: Value, lead: int) -> Value:
    settings = dict(module.settings)
    if settings.get("dim") is not None:
        settings["dim"] = sample_axis(module, module.integer("dim"), x.rank, lead) - x.rank
    elif "dim" in settings and x.rank == lead + 1:
        settings["dim"] = -1
    return torch_activations.from_attributes(module.cls, settings)(x)


def _linear(module: Module, x: Value, lead: int) -> Value:
    weight = weight_name(module)
    return layers.linear(x, module.array(weight), module.optional(weight.replace("weight", "bias")))


def _embedding(module: Module, x: Value, lead: int) -> Value:
    return gather(module.array("weight"), x)


def _prelu(module: Module, x: Value, lead: int) -> Value:
    return activations.prelu(x, layers.per_channel(module.array("weight"), x, lead))


def _glu(module: Module, x: Value, lead: int) -> Value:
    value, gate = x.chunk(2, sample_axis(module, module.integer("dim"), x.rank, lead))
    return value * activations.sigmoid(gate)


def _flatten(module: Module, x: Value, lead: int) -> Value:
    first, last = (sample_axis(module, module.integer(end), x.rank, lead) for end in ("start_dim", "end_dim"))
    return merged(x, first, last)


def _unflatten(module: Module, x: Value, lead: int) -> Value:
    axis = sample_axis(module, module.integer("dim"), x.rank, lead)
    return x.reshape(*x.shape[:axis], *module.integers("unflattened_size"), *x.shape[axis + 1 :])


# Normalisation


def _normalized_axes(module: Module, x: Value) -> Value:
    """x, with the axes that are normalised together merged into the last."""
    shape = module.integers("normalized_shape")
    if x.shape[-len(shape) :] != shape:
        raise GraphError(f"a {module.name} over {list(shape)} does not fit {x.type}")
    return x.flatten(-len(shape))


def _layer_norm(module: Module, x: Value, lead: int) -> Value:
    weight, bias = (
        None if (a := module.optional(name)) is None else a.ravel() for name in ("weight", "bias")
    )
    normal = layers.layer_norm(_normalized_axes(module, x), weight, bias, module.number("eps", 1e-5))
    return normal.reshape(*x.shape)


def _rms_norm(module: Module, x: Value, lead: int) -> Value:
    flat, weight = _normalized_axes(module, x), module.optional("weight")
    epsilon = _default_rms_epsilon(module) if module.get("eps") is None else module.number("eps", 0)
    normal = layers.rms_norm(flat, epsilon).reshape(*x.shape)
    return normal if weight is None else normal * weight


def _default_rms_epsilon(module: Module) -> float:
    """It follows the input's type. For half precision, it also follows the version of torch."""
    types = {module.tensors["weight"].torch_type} if "weight" in module.tensors else module.weight_types
    dtype, *others = sorted(types) or ["float32"]
    if others or dtype not in ("float32", "float64"):
        raise UnsupportedError(
            f"A {module.name} has no eps, so torch chooses one by the type of its input. The weights are "
            f"{' and '.join([dtype, *others])}, which does not settle it.",
            "Set its `eps` to the number that it had in training, and save the policy again.",
        )
    return layers.default_rms_epsilon(dtype)


def _in_groups(module: Module, x: Value, axis: int, groups: int) -> Value:
    weight, bias = module.optional("weight"), module.optional("bias")
    return layers.group_norm(x, axis, groups, weight, bias, module.number("eps", 1e-5))


def _group_norm(module: Module, x: Value, lead: int) -> Value:
    return _in_groups(module, x, lead, module.integer("num_groups"))


def _instance_norm(module: Module, x: Value, lead: int) -> Value:
    if module.get("track_running_stats"):
        return _batch_norm(module, x, x.rank - 3)
    return _in_groups(module, x, x.rank - 3, x.shape[-3])


def _batch_norm(module: Module, x: Value, lead: int) -> Value:
    if not module.has("running_mean"):
        problem = (
            f"A {module.name} keeps no running statistics, so an action depends on the rest of its batch."
        )
        raise UnsupportedError(problem, "Train with track_running_stats=True, or with LayerNorm.")
    mean, variance, weight, bias = (
        layers.per_channel(module.array(name) if module.has(name) else np.array(default), x, lead)
        for name, default in (("running_mean", 0), ("running_var", 1), ("weight", 1), ("bias", 0))
    )
    return layers.batch_norm(x, mean, variance, weight, bias, module.number("eps", 1e-5))


# Convolution and pooling


def _conv(module: Module, x: Value, lead: int) -> Value:
    weight = constant(module.array("weight"))
    axes = weight.rank - 2
    stride, dilation = (module.integers(name, axes) for name in ("stride", "dilation"))
    padding: windows.Widths = [(0, 0)] * axes
    if (mode := module.get("padding_mode", "zeros")) != "zeros":
        # torch settles these in the constructor, and does not look at `padding` again.
        amounts = module.integers("_reversed_padding_repeated_twice")
        for axis, sides in [(-2, amounts[2:4]), (-1, amounts[:2])][-axes:]:
            if (max(sides) > x.shape[axis] and mode != "replicate") or max(sides) > 1 << 12:
                raise GraphError(f"a padding of {max(sides)} is too large for {x.type}")
            x = gather(x, np.pad(np.arange(x.shape[axis]), sides, _PADDING_MODES[mode]), axis)
    elif module["padding"] == "same":
        padding = windows.same_padding(x, windows.spans(weight.shape[2:], dilation), [1] * axes)
    elif module["padding"] != "valid":
        padding = [(width, width) for width in module.integers("padding", axes)]
    return windows.convolve(
        x, weight, stride, padding, dilation, module.integer("groups"), module.optional("bias")
    )


def _window(module: Module) -> list[tuple[int, ...]]:
    """Its kernel, stride and padding. An empty stride is the kernel."""
    kernel, stride, padding = (module.integers(name, 2) for name in ("kernel_size", "stride", "padding"))
    return [kernel, stride or kernel, padding]


def _max_pool(module: Module, x: Value, lead: int) -> Value:
    kernel, stride, padding = _window(module)
    return windows.max_pool(x, kernel, stride, padding, module.integers("dilation", 2), module["ceil_mode"])


def _avg_pool(module: Module, x: Value, lead: int) -> Value:
    kernel, stride, padding = _window(module)
    divisor = module.get("divisor_override") and module.integer("divisor_override")
    return windows.average_pool(
        x, kernel, stride, padding, module["ceil_mode"], module["count_include_pad"], divisor
    )


def _adaptive_pool(module: Module, x: Value, lead: int) -> Value:
    saved = module["output_size"]
    wanted = saved if isinstance(saved, tuple | list) and None in saved else module.integers("output_size", 2)
    sizes = [size if out is None else out for size, out in zip(x.shape[-2:], wanted, strict=True)]
    return windows.adaptive_pool(ops.MaxPool2d if "Max" in module.name else ops.AvgPool2d, x, sizes)


_LAYERS: dict[str, Layer] = {
    **dict.fromkeys(INERT, lambda module, x, lead: x),
    **dict.fromkeys(LINEAR, _linear),
    **dict.fromkeys(BATCH_NORMS, _batch_norm),
    **dict.fromkeys(("nn.Conv1d", "nn.Conv2d"), _conv),
    **dict.fromkeys(("nn.AdaptiveAvgPool2d", "nn.AdaptiveMaxPool2d"), _adaptive_pool),
    "nn.Embedding": _embedding,
    "nn.PReLU": _prelu,
    "nn.GLU": _glu,
    "nn.Flatten": _flatten,
    "nn.Unflatten": _unflatten,
    "nn.LayerNorm": _layer_norm,
    "nn.RMSNorm": _rms_norm,
    "nn.GroupNorm": _group_norm,
    "nn.InstanceNorm2d": _instance_norm,
    "nn.MaxPool2d": _max_pool,
    "nn.AvgPool2d": _avg_pool,
}
