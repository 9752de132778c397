"""The formulas of convolutions and pools.

A convolution's result has the axes [..., channels, height, width], but lies channels last in memory. Other
formulas keep that order, so the next convolution copies its windows in long runs.
"""

import math

import numpy as np

from rebuild.graph import ops
from rebuild.graph.ports import Array

_WINDOW_ELEMENTS = 1 << 17
"""About how much of the windows is copied at a time, so that the product finds it in the cache."""


def channels_last(weight: Array) -> Array:
    """The same weight, in the memory order that `conv2d` need not copy."""
    return np.ascontiguousarray(weight.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def conv2d(node: ops.Conv2d, x: Array, weight: Array, bias: Array | None = None) -> Array:
    images = x.reshape(-1, *x.shape[-3:]).transpose(0, 2, 3, 1)
    kernels = np.ascontiguousarray(weight.transpose(0, 2, 3, 1))
    windows = _windows(node, _padded(images, node.padding, 0), kernels.shape[1:3])
    y = np.empty((*windows.shape[:3], len(kernels)), np.result_type(x, weight))
    count = max(1, _WINDOW_ELEMENTS // math.prod(windows.shape[1:]))
    for start in range(0, len(y), count):
        part = y[start : start + count]
        _multiply(windows[start : start + count], kernels, node.groups, part)
        if bias is not None:
            part += bias
    return y.transpose(0, 3, 1, 2).reshape(*x.shape[:-3], len(kernels), *y.shape[1:3])


def max_pool(node: ops.MaxPool2d, x: Array) -> Array:
    return _pooled(node, np.maximum, x, -np.inf)


def average_pool(node: ops.AvgPool2d, x: Array) -> Array:
    return _pooled(node, np.add, x, 0) / math.prod(node.kernel)


def _padded(images: Array, padding: ops.Padding, fill: float) -> Array:
    """Of [image, height, width, channel]."""
    if not any(padding):
        return images
    (top, left, bottom, right), (count, height, width, channels) = padding, images.shape
    padded = np.empty((count, top + height + bottom, left + width + right, channels), images.dtype)
    padded.fill(fill)
    _copy(images, padded[:, top : top + height, left : left + width])
    return padded


def _copy(images: Array, target: Array) -> None:
    if images.shape[3] <= 4 and images.strides[3] > images.strides[2]:
        # NumPy's inner loop would run over these few channels.
        for channel in range(images.shape[3]):
            target[..., channel] = images[..., channel]
    else:
        target[...] = images


def _windows(node: ops.Conv2d, images: Array, kernel: tuple[int, ...]) -> Array:
    """A view of [image, row, column, row in the window, column in the window, channel]."""
    if not images.flags.c_contiguous:
        images, scattered = np.empty(images.shape, images.dtype), images
        _copy(scattered, images)
    (count, height, width, channels), (image, row, column, channel) = images.shape, images.strides
    (down, across), (gap_down, gap_across) = node.stride, node.dilation
    rows = (height - (kernel[0] - 1) * gap_down - 1) // down + 1
    columns = (width - (kernel[1] - 1) * gap_across - 1) // across + 1
    strides = image, row * down, column * across, row * gap_down, column * gap_across, channel
    return np.ndarray((count, rows, columns, *kernel, channels), images.dtype, images, 0, strides)


def _multiply(windows: Array, kernels: Array, groups: int, y: Array) -> None:
    """Fills y, which is [image, row, column, output]. The kernels are [output, row, column, channel]."""
    outputs, channels, size = len(kernels), windows.shape[-1], kernels[0].size
    if groups == 1:
        np.matmul(windows.reshape(-1, size), kernels.reshape(-1, size).T, y.reshape(-1, outputs))
    elif groups == channels == outputs:
        # With the taps repeated for each column, NumPy's inner loop runs along a whole row of the image.
        count, rows, columns, *kernel, _ = windows.shape
        taps = kernels.transpose(1, 2, 3, 0).repeat(columns, 2).reshape(*kernel, -1)
        lines = windows.transpose(0, 1, 3, 4, 2, 5).reshape(count, rows, *kernel, -1)
        np.einsum("nrijx,ijx->nrx", lines, taps, out=y.reshape(count, rows, -1))
    else:
        parts = np.moveaxis(windows.reshape(*windows.shape[:-1], groups, -1), -2, 0)
        products = parts.reshape(groups, -1, size) @ kernels.reshape(groups, -1, size).swapaxes(1, 2)
        y.reshape(-1, groups, outputs // groups)[...] = products.swapaxes(0, 1)


def _pooled(node: ops.Pool, combine: np.ufunc, x: Array, fill: float) -> Array:
    y = _padded(x.reshape(-1, *x.shape[-3:]).transpose(0, 2, 3, 1), node.padding, fill)
    for size, step in zip(node.kernel, node.stride, strict=True):  # Down, and then across.
        y = _pooled_down(combine, y, size, step).swapaxes(1, 2)
    return y.transpose(0, 3, 1, 2).reshape(*x.shape[:-2], *y.shape[1:3])


def _pooled_down(combine: np.ufunc, images: Array, size: int, step: int) -> Array:
    """Combines each `size` rows. It loops over the windows or over the rows of one, whichever are fewer."""
    starts = range(0, images.shape[1] - size + 1, step)
    if len(starts) < size:
        return np.stack([combine.reduce(images[:, start : start + size], 1) for start in starts], 1)
    y, *others = (images[:, row : row + starts.stop : step] for row in range(size))
    for other in others:
        y = combine(y, other)
    return y
