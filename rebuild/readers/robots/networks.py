"""torch's layers, from their tensors and a config."""

from typing import Any

from rebuild.compose.activations import Activation
from rebuild.graph.builder import Builder
from rebuild.graph.values import Value
from rebuild.readers.common.weights import Weights
from rebuild.readers.robots.config import Config
from rebuild.symbolic_torch.modules import LAYERS
from rebuild.symbolic_torch.samples import run_layer


def widths(weights: Weights[Any]) -> list[int]:
    """The output widths of a Sequential in which linear layers alternate with activations."""
    found: list[int] = []
    while (name := f"{2 * len(found)}.weight") in weights:
        found.append(len(weights[name]))
    return found


def mlp(weights: Weights[Any], x: Value, activation: Activation, count: int) -> Value:
    """The first `count` layers of such a Sequential, each with its activation."""
    for index in range(count):
        x = activation(weights.linear(x, str(2 * index), has_bias=True))
    return x


def rnn_layout(weights: Weights[Any]) -> tuple[str, int, int]:
    """The kind, the width and the depth of an LSTM or a GRU."""
    gates, width = weights["weight_hh_l0"].shape
    depth = sum(name.startswith("weight_hh_l") and name[-1].isdigit() for name in weights.names())
    return "lstm" if gates == 4 * width else "gru", width, depth


def rnn(weights: Weights[Any], builder: Builder, x: Value) -> Value:
    kind, _, depth = rnn_layout(weights)
    for layer in range(depth):
        x = weights.recurrent(builder, x, f"_l{layer}", is_lstm=kind == "lstm", has_bias=True)
    return x


def norm(name: str, weights: Weights[Any], x: Value) -> Value:
    """A BatchNorm, or a LayerNorm over every axis, with torch's defaults."""
    weights.skip("num_batches_tracked")
    return run_layer(name, x, normalized_shape=x.shape, **{key: weights[key] for key in LAYERS[name].tensors})


def conv(
    weights: Weights[Any], x: Value, settings: Config, filters: str, stride: str, has_bias: bool
) -> Value:
    """A Conv2d with torch's arguments, of which the libraries name two differently."""
    weight, padding = weights["weight"], str(settings.get("padding")).lower()
    settings.confirm(filters, weight.shape[0])
    if pair(settings, "kernel_size", 0) != weight.shape[2:]:
        raise settings.misfit("kernel_size", str(list(weight.shape[2:])))
    return run_layer(
        "Conv2d", x, weight=weight, bias=weights["bias"] if has_bias else None,
        stride=pair(settings, stride, 1), dilation=pair(settings, "dilation", 1),
        padding=padding if padding in ("same", "valid") else pair(settings, "padding", 0),
        groups=settings.get("groups", 1),
    )  # fmt: skip


def pair(settings: Config, name: str, default: int) -> tuple[int, int]:
    """A convolution's setting, for height and width."""
    match settings.get(name, default):
        case int(both):
            return both, both
        case [int(height), int(width)]:
            return height, width
    raise settings.wrong(name, "one or two whole numbers")
