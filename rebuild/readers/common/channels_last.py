"""The layers of Flax and Keras, whose kernels end in [in, out] and whose images have their channels last."""

from collections.abc import Sequence

import numpy as np

from rebuild.compose import layers
from rebuild.graph import ops
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, constant


def channels_first(x: Value) -> Value:
    return x.transpose(-1, *range(x.rank - 1))


def channels_last(x: Value) -> Value:
    return x.transpose(*range(1, x.rank), 0)


def dense(x: Value, kernel: Array, bias: Array | None) -> Value:
    """If x is an image that was turned and then flattened, the kernel's rows are reordered in its place."""
    image = x.before_reshape
    if isinstance(image.op, ops.Transpose) and kernel.shape[:-1] == x.shape == (image.size,):
        rows = kernel.reshape(*image.shape, -1).transpose(*np.argsort(image.op.axes), -1)
        x, kernel = image.operands[0].flatten(), rows.reshape(kernel.shape)
    return layers.linear(x, kernel.T, bias)


def same_padding(x: Value, span: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """The padding that both call SAME, for x with its channels first. It never crops."""
    from rebuild.compose import windows  # Not at the top, as most policies have no image and start sooner.

    return [(max(before, 0), max(after, 0)) for before, after in windows.same_padding(x, span, strides)]


def convolve(
    x: Value, kernel: Array, bias: Array | None, strides: Sequence[int], padding: str = "valid",
    dilation: Sequence[int] | None = None, groups: int = 1,
) -> Value:  # fmt: skip
    """A convolution of x with its channels first. `padding` is valid, same or causal."""
    from rebuild.compose import windows

    weight = constant(np.moveaxis(kernel, (-1, -2), (0, 1)))
    dilation = dilation or [1] * len(strides)
    span = windows.spans(weight.shape[2:], dilation)
    widths = {
        "valid": [(0, 0)] * len(span),
        "same": same_padding(x, span, strides),
        "causal": [(size - 1, 0) for size in span],
    }
    return windows.convolve(x, weight, strides, widths[padding], dilation, groups, bias)
