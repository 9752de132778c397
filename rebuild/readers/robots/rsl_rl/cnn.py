"""The encoders of an rsl_rl model's images."""

import math
from typing import Any

from rebuild.compose import windows
from rebuild.errors import OptionError
from rebuild.graph.ports import Box
from rebuild.graph.values import Value
from rebuild.readers.common.observations import Observation
from rebuild.readers.common.weights import Weights
from rebuild.readers.robots import networks
from rebuild.readers.robots.config import OWN_CONFIG, Config
from rebuild.readers.robots.rsl_rl.model import ACTIVATIONS, RoleNetwork
from rebuild.readers.robots.run import Run
from rebuild.symbolic_torch.samples import run_layer

_PER_LAYER = ("output_channels", "kernel_size", "stride", "dilation", "norm", "max_pool")
_NORMS = {"batch": "BatchNorm2d", "layer": "LayerNorm"}
_POOLS = {"max": "AdaptiveMaxPool2d", "avg": "AdaptiveAvgPool2d"}


def declare_images(run: Run, actor: RoleNetwork) -> dict[str, Value]:
    """The image inputs, in the order in which their features are joined."""
    if not actor.cameras:
        return {}
    if not run.config:
        raise OptionError("The checkpoint does not record the strides and pools of its CNN.", OWN_CONFIG)
    if not set(actor.cameras) <= set(actor.groups):
        raise run.config.misfit("obs_groups", f"CNNs for {', '.join(actor.cameras)}")
    first, *size = run.obs_shape("CHANNELS,HEIGHT,WIDTH")
    channels = {
        name: actor.cnns[f"{name}.0.weight"].shape[1] for name in actor.groups if name in actor.cameras
    }
    if first not in channels.values():
        problem = f"--obs-shape starts with {first}, but the CNN takes {min(channels.values())} channels."
        raise OptionError(problem, "Give it as CHANNELS,HEIGHT,WIDTH.")
    images = {
        name: Observation((count, *size), space=Box(), layout="chw") for name, count in channels.items()
    }
    channels_last = run.options.channels_last
    return {
        name: image.declare(run.builder, name, run.notes, channels_last) for name, image in images.items()
    }


def features(model: RoleNetwork, images: dict[str, Value]) -> list[Value]:
    settings = model.settings.section(f"{model.prefix}cnn_cfg")
    has_one_each = all(isinstance(value, dict) for value in settings.values.values())
    return [
        _encode(model.cnns.under(name), image, settings.section(name) if has_one_each else settings)
        for name, image in images.items()
    ]


def _encode(weights: Weights[Any], x: Value, settings: Config) -> Value:
    settings.allow_only("|".join([*_PER_LAYER, "padding|activation|global_pool|flatten"]))
    activation = ACTIVATIONS[settings.choice("activation", ACTIVATIONS, "elu", any_case=True)]
    is_padded = settings.choice("padding", ("none", "zeros"), "none") == "zeros"
    if not (count := len(settings.items("output_channels"))):
        raise settings.misfit("output_channels", "a CNN")
    index = 0  # Each step takes one, with tensors or without.
    for depth in range(count):
        given = {name: settings.get(name) for name in _PER_LAYER}
        own = {name: each[depth] if isinstance(each, list | tuple) else each for name, each in given.items()}
        layer, weight = Config(own, settings.file, settings.path), weights[f"{index}.weight"]
        layer.confirm("output_channels", weight.shape[0])
        layer.confirm("kernel_size", weight.shape[-1])
        stride, dilation = networks.pair(layer, "stride", 1), networks.pair(layer, "dilation", 1)
        axes = zip(x.shape[1:], stride, windows.spans(weight.shape[2:], dilation), strict=True)
        padding = [
            math.ceil((span - step - size % step) / 2) if is_padded else 0 for size, step, span in axes
        ]
        bias = weights[f"{index}.bias"]
        x = run_layer(
            "Conv2d", x, weight=weight, bias=bias, stride=stride, padding=padding, dilation=dilation
        )
        if norm := _NORMS.get(layer.choice("norm", ("none", *_NORMS), "none")):
            x, index = networks.norm(norm, weights.under(str(index + 1)), x), index + 1
        x, index = activation(x), index + 2
        if layer.flag("max_pool"):
            x, index = run_layer("MaxPool2d", x, kernel_size=3, stride=2, padding=1), index + 1
    pool = _POOLS.get(settings.choice("global_pool", ("none", *_POOLS), "none"))
    return (run_layer(pool, x, output_size=1) if pool else x).flatten()
