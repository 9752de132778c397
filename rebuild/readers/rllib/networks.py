"""A policy's weights, and the layers that both stacks build from them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rebuild.compose import activations, layers
from rebuild.compose.activations import Activation
from rebuild.containers.arrays import Array, as_float, as_int
from rebuild.containers.records import Global, as_partial, describe
from rebuild.errors import CheckpointError, GraphError, UnsupportedError, listed
from rebuild.graph.builder import Builder
from rebuild.graph.values import Value, constant
from rebuild.readers.common import torch_activations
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


class Weights:
    """A state dict that remembers which of its tensors were used."""

    def __init__(self, saved: Mapping[Any, Any]) -> None:
        self._saved, self._unused = saved, set(saved)

    def __contains__(self, name: str) -> bool:
        return name in self._saved

    def __getitem__(self, name: str) -> Array:
        if name not in self._saved:
            problem = f"The policy has no tensor {name}, so its network is not RLlib's own for its settings."
            raise CheckpointError(problem, DESCRIBE)
        self._unused.discard(name)
        return array_of(self._saved[name], name)

    def has_module(self, prefix: str) -> bool:
        return any(isinstance(name, str) and name.startswith(f"{prefix}.") for name in self._saved)

    def linear(self, x: Value, layer: str) -> Value:
        # A noisy layer of the new stack acts with its means.
        suffix = "_mu" if f"{layer}.weight_mu" in self else ""
        weight = self[f"{layer}.weight{suffix}"]
        if weight.ndim != 2:
            raise GraphError(f"{layer}.weight is not a matrix")
        return layers.linear(x, weight, self[f"{layer}.bias{suffix}"])

    def conv(self, x: Value, layer: str, stride: Any, same: bool) -> Value:
        """With `same`, the odd pixel of padding goes last, and a stride past the kernel can crop."""
        weight, strides = self[f"{layer}.weight"], _pair(stride)
        before, after = [0, 0], [0, 0]
        for side in range(2 if same else 0):
            size, step = x.shape[side + 1], strides[side]
            total = (size - 1) // step * step + weight.shape[side + 2] - size
            first, last = total // 2, total - total // 2
            x = x.slice(max(-first, 0), size + min(last, 0), side + 1)
            before[side], after[side] = max(first, 0), max(last, 0)
        return layers.conv2d(x, weight, self[f"{layer}.bias"], stride=strides, padding=before + after)

    def lstm(self, builder: Builder, x: Value, layer: str) -> Value:
        tensors = [self[f"{layer}.{kind}_{side}_l0"] for kind in ("weight", "bias") for side in ("ih", "hh")]
        return layers.recurrent(builder, x, tensors, is_lstm=True)

    def check_used(self, irrelevant: re.Pattern[str]) -> None:
        """Refuse a tensor that was not used, unless its name starts with a match of `irrelevant`."""
        if left := [name for name in self._unused if not (isinstance(name, str) and irrelevant.match(name))]:
            names = listed(name if isinstance(name, str) else describe(name) for name in left)
            raise UnsupportedError(
                f"The policy has tensors that RLlib's own networks lack: {names}.", DESCRIBE
            )


def activation(config: Mapping[str, Any], setting: str) -> Activation:
    """RLlib takes a name of its own, the name of a class in `torch.nn`, or a class."""
    saved = config.get(setting)
    if saved is None or (isinstance(saved, str) and saved.lower() == "linear"):
        return activations.identity
    cls, arguments, keywords = as_partial(saved) or (saved, (), {})
    if isinstance(saved, str):
        name = _ALIASES.get(saved.lower(), saved)
        cls = Global(f"torch.nn.modules.{'linear' if name == 'Identity' else 'activation'}", name)
    # The axis of a softmax would depend on whether RLlib adds one for time.
    if not torch_activations.is_activation(cls) or cls.name in ("Softmax", "Softmin", "LogSoftmax"):
        refuse(f"{setting} = {describe(saved)}")
    return torch_activations.from_call(cls, arguments, keywords)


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
