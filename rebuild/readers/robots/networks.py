"""torch's layers, known only by their tensors."""

from typing import Any

from rebuild.compose import layers, windows
from rebuild.compose.activations import Activation
from rebuild.graph.builder import Builder
from rebuild.graph.values import Value, constant
from rebuild.readers.common.weights import Weights
from rebuild.readers.robots.config import Config

_EPSILON = 1e-5


def widths(weights: Weights[Any]) -> list[int]:
    """Of each linear layer of a Sequential in which they alternate with activations."""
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


def batch_norm(weights: Weights[Any], x: Value) -> Value:
    weights.skip("num_batches_tracked")
    names = ("running_mean", "running_var", "weight", "bias")
    mean, variance, weight, bias = (layers.per_channel(weights[name], x, 0) for name in names)
    return layers.batch_norm(x, mean, variance, weight, bias, _EPSILON)


def layer_norm(weights: Weights[Any], x: Value) -> Value:
    """Over every axis."""
    normal = layers.layer_norm(x.flatten(), weights["weight"].ravel(), weights["bias"].ravel(), _EPSILON)
    return normal.reshape(*x.shape)


def conv(
    weights: Weights[Any], x: Value, settings: Config, filters: str, stride: str, has_bias: bool
) -> Value:
    """A Conv2d with torch's arguments, of which the libraries name two differently."""
    weight, strides, dilation = (
        constant(weights["weight"]),
        pair(settings, stride, 1),
        pair(settings, "dilation", 1),
    )
    settings.confirm(filters, weight.shape[0])
    if pair(settings, "kernel_size", 0) != weight.shape[2:]:
        raise settings.misfit("kernel_size", str(list(weight.shape[2:])))
    padding: windows.Widths = [(0, 0), (0, 0)]
    if (named := str(settings.get("padding")).lower()) == "same":
        padding = windows.same_padding(x, windows.spans(weight.shape[2:], dilation), (1, 1))
    elif named != "valid":
        padding = [(width, width) for width in pair(settings, "padding", 0)]
    bias = weights["bias"] if has_bias else None
    return windows.convolve(x, weight, strides, padding, dilation, settings.get("groups", 1), bias)


def pair(settings: Config, name: str, default: int) -> tuple[int, int]:
    """A convolution's setting, for height and width."""
    match settings.get(name, default):
        case int(both):
            return both, both
        case [int(height), int(width)]:
            return height, width
    raise settings.wrong(name, "one or two whole numbers")
