"""Keras's convolutions, pools, paddings and croppings, over one or two axes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rebuild.compose import indexing, windows
from rebuild.errors import GraphError, NoRule
from rebuild.graph import ops
from rebuild.graph.values import Value, constant
from rebuild.readers.common import channels_last
from rebuild.readers.keras.activations import activation_of
from rebuild.readers.keras.rules import Call, layer, with_bias


def _kinds(*stems: str) -> list[str]:
    return [f"{stem}{axes}D" for stem in stems for axes in (1, 2)]


def _with_channels_first(
    call: Call, x: Value, data_format: str | None, step: Callable[[Value], Value]
) -> Value:
    """The result of `step`, which takes and gives the channels first, in the layer's own layout."""
    axes = int(call.layer.kind[-2])
    if x.rank != axes + 1:
        raise GraphError(f"it takes {axes + 1} axes for each sample, not {x.type}")
    if data_format == "channels_first":
        return step(x.cast("float32"))
    if data_format not in (None, "channels_last"):
        raise NoRule(f"with the data_format {data_format!r}")
    return channels_last.channels_last(step(channels_last.channels_first(x.cast("float32"))))


def _check_same_padding(call: Call, x: Value, span: Sequence[int], strides: Sequence[int]) -> None:
    """Keras's torch backend once differed from the others. Before 3.10 it cropped where a stride is past
    the span, and before 3.16 it filled an average pool's uneven padding with copies of the edge."""
    widths, version = windows.same_padding(x, span, strides), call.context.version
    crops = any(before < 0 for before, _ in widths) and version < (3, 10)
    is_uneven = any(before != after for before, after in widths)
    copies = is_uneven and any(after and size > 2 for (_, after), size in zip(widths, span, strict=True))
    if version < (3,) or not (crops or (copies and "Average" in call.layer.kind and version < (3, 16))):
        return
    if call.context.backend == "torch":
        raise NoRule("with a padding of 'same' that this version's torch backend computes in its own way")
    if not call.context.backend:
        call.context.notes.specific.append(
            f"{call.layer} is padded as in TensorFlow and JAX. This version's torch backend pads it in "
            "another way, and the file does not say which backend ran it."
        )


@layer(*_kinds("Conv"), roles=with_bias("kernel"))
def _convolution(
    call: Call, x: Value, *, filters: int, kernel_size: list[int], strides: list[int], padding: str,
    dilation_rate: list[int], use_bias: bool, data_format: str | None = None, groups: int = 1,
    activation: Any = None,
) -> Value:  # fmt: skip
    if call.context.backend == "theano":
        raise NoRule("from Theano, which flips its kernels")

    def step(x: Value) -> Value:
        kernel = call.weight("kernel", *kernel_size, x.shape[0] // groups, filters)
        bias = call.optional("bias", filters)
        if padding == "same":
            _check_same_padding(call, x, windows.spans(kernel_size, dilation_rate), strides)
        return channels_last.convolve(x, kernel, bias, strides, padding, dilation_rate, groups)

    return activation_of(call)(_with_channels_first(call, x, data_format, step))


@layer(*_kinds("MaxPooling", "AveragePooling"))
def _pool(
    call: Call, x: Value, *, pool_size: list[int], strides: list[int], padding: str,
    data_format: str | None = None,
) -> Value:  # fmt: skip
    def step(x: Value) -> Value:
        if padding == "same":
            _check_same_padding(call, x, pool_size, strides)
        same = channels_last.same_padding(x, pool_size, strides)
        widths = {"valid": [(0, 0)] * len(same), "same": same}[padding]
        if call.layer.kind.startswith("Max"):
            return windows.pool(ops.MaxPool2d, x, pool_size, strides, widths)
        average = functools.partial(
            windows.pool, ops.AvgPool2d, kernel=pool_size, stride=strides, padding=widths
        )
        # The padding does not count.
        return average(x) / average(constant(np.ones((1, *x.shape[1:])))) if np.any(widths) else average(x)

    return _with_channels_first(call, x, data_format, step)


@layer(*_kinds("GlobalMaxPooling", "GlobalAveragePooling"))
def _global_pool(call: Call, x: Value, *, data_format: str | None = None, keepdims: bool = False) -> Value:
    def step(x: Value) -> Value:
        rows = x.flatten(1)
        return (rows.max() if "Max" in call.layer.kind else rows.mean()).reshape(-1, *(1,) * (x.rank - 1))

    y = _with_channels_first(call, x, data_format, step)
    return y if keepdims else y.flatten()


def _padded(call: Call, x: Value, data_format: str | None, widths: Sequence[Any]) -> Value:
    pairs = [(0, 0), *map(tuple, np.reshape(widths, (-1, 2)).tolist())]
    if len(pairs) != x.rank:
        raise GraphError(f"it has widths for {len(pairs) - 1} axes, and takes {x.type}")
    return _with_channels_first(call, x, data_format, lambda x: indexing.pad(x, pairs, 0.0))


@layer(*_kinds("ZeroPadding"))
def _zero_padding(call: Call, x: Value, *, padding: list[Any], data_format: str | None = None) -> Value:
    return _padded(call, x, data_format, padding)


@layer(*_kinds("Cropping"))
def _cropping(call: Call, x: Value, *, cropping: list[Any], data_format: str | None = None) -> Value:
    return _padded(call, x, data_format, np.negative(cropping).tolist())
