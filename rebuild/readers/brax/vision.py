"""The CNNs of Brax's vision network, one for each camera."""

from typing import Any

import numpy as np

from rebuild.compose import layers, windows
from rebuild.containers.arrays import as_int
from rebuild.containers.records import describe
from rebuild.errors import OptionError, UnsupportedError
from rebuild.graph import ops, ports
from rebuild.graph.builder import Builder
from rebuild.graph.values import Value, concat, constant
from rebuild.options import Options
from rebuild.readers.brax.config import Config
from rebuild.readers.brax.saved import DESCRIBE
from rebuild.readers.common import jax_activations
from rebuild.readers.common.flax import LAYER_NORM_EPSILON, Scope
from rebuild.readers.common.notes import Notes

# Before 0.14.2 these were fixed, and the convolutions had no bias.
NATURE_CNN = {
    "cnn_output_channels": [32, 64, 64], "cnn_kernel_size": [8, 4, 3], "cnn_stride": [4, 2, 1],
    "cnn_padding": "zeros", "cnn_activation": "relu", "cnn_max_pool": False, "cnn_global_pool": "avg",
}  # fmt: skip


def require_settings(config: Config) -> None:
    recorded = NATURE_CNN.keys() & config.arguments.keys()
    is_whole = {"normalise_channels", "policy_obs_key"} <= config.arguments.keys() and views(config)
    if not is_whole or (recorded and recorded != NATURE_CNN.keys()):
        raise OptionError(
            "This is a vision network, whose cameras, strides and pooling only its config records.",
            "Give a ppo_network_config.json that has them with --config, or the live policy to "
            "`rebuild.extract`.",
        )


def views(config: Config) -> list[str]:
    """The cameras' keys, in the order that `jax.jit` gives a dict in training."""
    return sorted(key for key in config.entries() if key.startswith("pixels/"))


def activation_name(saved: Any) -> str:
    """The CNN's activation. A config has the name that the user gave, or else the function's attributes."""
    if isinstance(saved, dict) and str(saved.get("__module__")).startswith("jax."):
        saved = saved.get("__name__")
    if not isinstance(saved, str) or not saved.isidentifier():
        problem = f"The config does not name its cnn_activation: {describe(saved)}."
        raise UnsupportedError(problem, 'Write its name into the config, as in "cnn_activation": "relu".')
    return saved


def features(builder: Builder, trunk: Scope, config: Config, options: Options, notes: Notes) -> list[Value]:
    parts = []
    for key in views(config):
        shape = recorded = config.shape(key) or ()
        if options.obs_shape or len(shape) != 3:
            shape = tuple(options.obs_shape or ())
        if len(shape) != 3 or shape[-len(recorded) :] != recorded:
            raise OptionError(
                f"The image {key!r} has a height, a width and channels, and the config has {list(recorded)}.",
                "Give all three as they were in training, as in --obs-shape 64,64,3.",
            )
        x = builder.observation("float32", shape, ports.Box(), key=key, layout="hwc").transpose(2, 0, 1)
        if config.arguments["normalise_channels"]:
            notes.built_in.append("each channel of an image standardised")
            x = layers.group_norm(x, 0, x.shape[0], None, None, LAYER_NORM_EPSILON)
        x = _cnn(x, trunk.child("CNN"), config)
        parts.append(_pooled(x, (NATURE_CNN | config.arguments)["cnn_global_pool"]))
    return parts


def _cnn(x: Value, scope: Scope, config: Config) -> Value:
    settings = NATURE_CNN | config.arguments
    activation = jax_activations.by_name(activation_name(settings["cnn_activation"]))
    padding = settings["cnn_padding"]
    if str(padding).lower() not in ("zeros", "same", "valid"):
        raise UnsupportedError(
            f"The CNN has the padding {describe(padding)}, which is not supported.", DESCRIBE
        )
    sizes = (settings[f"cnn_{name}"] for name in ("output_channels", "kernel_size", "stride"))
    for index, (channels, kernel, stride) in enumerate(zip(*sizes, strict=False)):
        shape = scope.params[f"Conv_{index}.kernel"].shape
        if shape != (wanted := (kernel, kernel, x.shape[0], channels)):
            config.misfit(f"the kernel of Conv_{index}", list(wanted), list(shape))
        is_padded, has_bias = str(padding).lower() != "valid", "cnn_stride" in config.arguments
        x = activation(scope.conv(x, as_int(stride, "cnn_stride"), is_padded, has_bias))
        if settings["cnn_max_pool"]:
            x = windows.pool(ops.MaxPool2d, x, (2, 2), (2, 2), windows.same_padding(x, (2, 2), (2, 2)))
    return x


def _pooled(x: Value, kind: Any) -> Value:
    match kind:
        case "avg":
            return x.flatten(1).mean()
        case "max":
            return x.flatten(1).max()
        case "none":
            return x.transpose(1, 2, 0).flatten()
        case "spatial_softmax":
            grids = np.meshgrid(*(np.linspace(-1, 1, size) for size in x.shape[1:]), indexing="ij")
            attention = x.flatten(1).softmax()
            return concat([(attention * constant(grid.ravel(), "positions")).sum() for grid in grids])
    raise UnsupportedError(f"The CNN has the pooling {describe(kind)}, which is not supported.", DESCRIBE)
