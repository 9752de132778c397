"""A policy's weights, and the layers that both stacks build from them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rebuild.compose import activations, windows
from rebuild.compose.activations import Activation
from rebuild.containers.arrays import as_float, as_int
from rebuild.containers.records import Global, as_partial, describe
from rebuild.errors import GraphError
from rebuild.graph.builder import Builder
from rebuild.graph.values import Value, constant
from rebuild.readers.common import saved_layers
from rebuild.readers.common.weights import Weights
from rebuild.readers.rllib.saved import DESCRIBE, array_of, refuse

_ALIASES = {"relu": "ReLU", "tanh": "Tanh", "elu": "ELU", "swish": "SiLU", "silu": "SiLU"}

# The strides of RLlib's own filters for an image of this size, in the order in which it tries the sizes.
# Their kernels and channels have changed between releases, and are plain from the weights.
_DEFAULT_STRIDES: dict[tuple[int, ...], tuple[Any, ...]] = {
    (480, 640): ((14, 18), 4, 1),
    (240, 320): ((7, 9), 4, 1),
    (96, 96): (4, 2, 2),
    (84, 84): (4, 2, 1),
    (64, 64): (2, 2, 2, 2),
    (42, 42): (2, 2, 1),
    (10, 10): (2, 2),
}


class RayWeights(Weights[object]):
    def __init__(self, saved: Mapping[Any, object]) -> None:
        super().__init__(saved, array_of, "RLlib's own network for its settings", DESCRIBE)

    def dense(self, x: Value, layer: str) -> Value:
        """A noisy layer of the new stack acts with its means."""
        return self.linear(x, layer, has_bias=True, suffix="_mu" if f"{layer}.weight_mu" in self else "")

    def conv(self, x: Value, layer: str, stride: object, same: bool) -> Value:
        weight, strides = constant(self[f"{layer}.weight"]), _pair(stride)
        padding = windows.same_padding(x, weight.shape[2:], strides) if same else [(0, 0)] * 2
        return windows.convolve(x, weight, strides, padding, (1, 1), 1, self[f"{layer}.bias"])

    def lstm(self, builder: Builder, x: Value, layer: str) -> Value:
        return self.under(layer).recurrent(builder, x, "_l0", is_lstm=True, has_bias=True)


def activation(config: Mapping[str, Any], setting: str) -> Activation:
    """RLlib takes a name of its own, the name of a class in `torch.nn`, or a class."""
    saved = config.get(setting)
    if saved is None or (isinstance(saved, str) and saved.lower() == "linear"):
        return activations.identity
    cls, arguments, keywords = as_partial(saved) or (saved, (), {})
    if isinstance(saved, str):
        cls = Global("torch.nn.modules.activation", _ALIASES.get(saved.lower(), saved))
    function = saved_layers.activation(cls, arguments, keywords)
    # The axis of a softmax would depend on whether RLlib adds one for time.
    if function is None or cls.name in ("Softmax", "Softmin", "LogSoftmax"):
        refuse(f"{setting} = {describe(saved)}")
    return function


def conv_filters(config: Mapping[str, Any], image: Value) -> Sequence[Sequence[Any]]:
    """Each layer's channels, kernel, stride and perhaps padding. Only the last two are of use."""
    if filters := config.get("conv_filters"):
        return list(filters)
    for size, strides in _DEFAULT_STRIDES.items():
        if size in (image.shape[:2], image.shape[1:]):
            return [(None, None, stride) for stride in strides]
    refuse(f"An image of shape {list(image.shape)} without conv_filters", "its default strides are unknown")


def expected_values(logits: Value, config: Mapping[str, Any]) -> Value:
    """The Q-values of a distributional DQN, from logits of [actions, atoms]."""
    low, high = (as_float(config[bound], bound) for bound in ("v_min", "v_max"))
    return (logits.softmax() * constant(np.linspace(low, high, logits.shape[-1]), "atoms")).sum()


def _pair(stride: Any) -> tuple[int, int]:
    down, across = (
        as_int(step, "a stride") for step in (stride if isinstance(stride, list | tuple) else [stride] * 2)
    )
    if min(down, across) < 1:
        raise GraphError(f"{describe(stride)} is not a stride")
    return down, across
