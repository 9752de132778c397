"""Convolutions and pools over one or two axes, for x of [..., channels, *space]."""

from collections.abc import Callable, Sequence

import numpy as np

from rebuild.compose import layers
from rebuild.compose.arithmetic import reduce
from rebuild.compose.indexing import pad
from rebuild.errors import NoRule
from rebuild.graph import ops
from rebuild.graph.values import Value, apply, concat, gather, matmul, stack

Widths = Sequence[tuple[int, int]]


def convolve(
    x: Value, weight: Value, stride: Sequence[int], padding: Widths, dilation: Sequence[int], groups: int
) -> Value:
    """The weight is [out, channels / groups, *kernel]."""
    if not weight.type.constant:
        raise NoRule("with a kernel that is computed from the observation")
    if len(padding) == 1:
        y = convolve(_as_row(x), _as_row(weight), (1, *stride), [(0, 0), *padding], (1, *dilation), groups)
        return y.flatten(-2)
    if len(padding) != 2:
        raise NoRule(f"over {len(padding)} axes")
    x = pad(x, [(0, 0)] * (x.rank - 2) + [(min(before, 0), min(after, 0)) for before, after in padding], 0.0)
    sides = [max(width, 0) for width in _sides(padding)]
    return layers.conv2d(x, weight, stride=stride, padding=sides, dilation=dilation, groups=groups)


def pool(
    op: type[ops.Pool], x: Value, kernel: Sequence[int], stride: Sequence[int], padding: Widths
) -> Value:
    if len(kernel) == 1:
        return pool(op, _as_row(x), (1, *kernel), (1, *stride), [(0, 0), *padding]).flatten(-2)
    if len(kernel) != 2:
        raise NoRule(f"over {len(kernel)} axes")
    planes = x.reshape(*(1,) * (3 - x.rank), *x.shape)
    y = apply(
        op, planes, kernel=tuple(map(int, kernel)), stride=tuple(map(int, stride)), padding=_sides(padding)
    )
    return y.reshape(*x.shape[:-2], *y.shape[-2:])


def dilated_pool(
    along: Callable[[Value, int], Value], fill: float, x: Value, kernel: Sequence[int], stride: Sequence[int],
    padding: Widths, dilation: Sequence[int],
) -> Value:  # fmt: skip
    """Axis by axis, each window is gathered and then reduced with `along`. The padding holds `fill`."""
    x = pad(x, [(0, 0)] * (x.rank - len(padding)) + list(padding), fill)
    for axis, (size, step, gap) in enumerate(
        zip(kernel, stride, dilation, strict=True), x.rank - len(kernel)
    ):
        starts = np.arange(0, x.shape[axis] - (size - 1) * gap, step)
        x = along(gather(x, starts[:, None] + np.arange(size) * gap, axis), axis + 1)
    return x


def adaptive_average(x: Value, sizes: Sequence[int]) -> Value:
    if all(size == 1 for size in sizes):
        return reduce(x, (-2, -1), Value.mean)
    if all(whole % size == 0 for whole, size in zip(x.shape[-2:], sizes, strict=True)):
        kernel = [whole // size for whole, size in zip(x.shape[-2:], sizes, strict=True)]
        return pool(ops.AvgPool2d, x, kernel, kernel, [(0, 0), (0, 0)])
    down, across = (np.zeros((size, whole)) for whole, size in zip(x.shape[-2:], sizes, strict=True))
    for shares in (down, across):
        for row, (start, stop) in enumerate(_bins(shares.shape[1], len(shares))):
            shares[row, start:stop] = 1 / (stop - start)
    return matmul(down, layers.linear(x, across))


def adaptive_max(x: Value, sizes: Sequence[int]) -> Value:
    x = stack([x.slice(start, stop).max() for start, stop in _bins(x.shape[-1], sizes[1])], -1)
    return concat([x.slice(*rows, -2).max(-2, keepdims=True) for rows in _bins(x.shape[-2], sizes[0])], -2)


def _bins(whole: int, count: int) -> list[tuple[int, int]]:
    return [(index * whole // count, -(-(index + 1) * whole // count)) for index in range(count)]


def _as_row(x: Value) -> Value:
    return x.reshape(*x.shape[:-1], 1, x.shape[-1])


def _sides(padding: Widths) -> tuple[int, int, int, int]:
    (top, bottom), (left, right) = padding
    return int(top), int(left), int(bottom), int(right)
