"""Convolutions and pools over one or two axes, for x of [..., channels, *space]."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from rebuild import limits
from rebuild.compose import layers
from rebuild.compose.indexing import pad
from rebuild.errors import NoRule
from rebuild.graph import ops
from rebuild.graph.graph import check_size
from rebuild.graph.ports import Array, Type
from rebuild.graph.values import Operand, Value, apply, concat, gather, matmul, stack

Widths = Sequence[tuple[int, int]]


def convolve(
    x: Value, weight: Value, stride: Sequence[int], padding: Widths, dilation: Sequence[int], groups: int,
    bias: Operand | None = None,
) -> Value:  # fmt: skip
    """The weight is [out, channels / groups, *kernel]. A negative padding crops."""
    if not weight.type.constant:
        raise NoRule("with a kernel that is computed from the observation")
    if len(padding) == 1:
        x, weight = _as_row(x), _as_row(weight)
        return convolve(x, weight, (1, *stride), [(0, 0), *padding], (1, *dilation), groups, bias).flatten(-2)
    if len(padding) != 2:
        raise NoRule(f"over {len(padding)} axes")
    x = pad(x, [(0, 0)] * (x.rank - 2) + [(min(before, 0), min(after, 0)) for before, after in padding], 0.0)
    return layers.conv2d(
        x, weight, bias, stride=stride, padding=sides(padding), dilation=dilation, groups=groups
    )


def spans(kernel: Sequence[int], dilation: Sequence[int]) -> list[int]:
    return [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation, strict=False)]


def same_padding(x: Value, span: Sequence[int], stride: Sequence[int]) -> Widths:
    """Padding for one window for each stride. The odd element goes last. A stride past the span may crop."""
    axes = zip(x.shape[-len(span) :], span, stride, strict=False)
    totals = [(size - 1) // step * step + window - size for size, window, step in axes]
    return [(total // 2, total - total // 2) for total in totals]


def pool(
    op: type[ops.Pool], x: Value, kernel: Sequence[int], stride: Sequence[int], padding: Widths
) -> Value:
    if len(kernel) == 1:
        return pool(op, _as_row(x), (1, *kernel), (1, *stride), [(0, 0), *padding]).flatten(-2)
    if len(kernel) != 2:
        raise NoRule(f"over {len(kernel)} axes")
    planes = x.reshape(*(1,) * (3 - x.rank), *x.shape)
    y = apply(
        op, planes, kernel=tuple(map(int, kernel)), stride=tuple(map(int, stride)), padding=sides(padding)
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
        limits.spend(elements=x.shape[axis] // step * size + size)
        starts = np.arange(0, x.shape[axis] - (size - 1) * gap, step)
        x = along(gather(x, starts[:, None] + np.arange(size) * gap, axis), axis + 1)
    return x


def max_pool(
    x: Value, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int],
    ceil_mode: bool,
) -> Value:  # fmt: skip
    """torch's max pool over two axes."""
    span = spans(kernel, dilation)
    widths = _pool_widths(x, span, stride, padding, ceil_mode)
    if span == list(kernel):
        return pool(ops.MaxPool2d, x, kernel, stride, widths)
    return dilated_pool(Value.max, -np.inf, x, kernel, stride, widths, dilation)


def average_pool(
    x: Value, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], ceil_mode: bool = False,
    counts_padding: bool = True, divisor: int | None = None,
) -> Value:  # fmt: skip
    """torch's average pool over two axes. What hangs over the padding never counts."""
    y = pool(ops.AvgPool2d, x, kernel, stride, _pool_widths(x, kernel, stride, padding, ceil_mode))
    counts = []
    for size, out, span, step, width in zip(x.shape[-2:], y.shape[-2:], kernel, stride, padding, strict=True):
        starts, margin = np.arange(out) * step - width, width if counts_padding else 0
        counts.append(np.minimum(starts + span, size + margin) - np.maximum(starts, -margin))
    correction = math.prod(kernel) / np.asarray(divisor or np.outer(*counts))
    return y if np.all(correction == 1) else y * correction


def _pool_widths(
    x: Value, span: Sequence[int], stride: Sequence[int], padding: Sequence[int], ceil_mode: bool
) -> Widths:
    """`ceil_mode` adds a last window that hangs over the edge, unless it would start beyond the input."""
    widths = []
    for size, window, step, width in zip(x.shape[-2:], span, stride, padding, strict=True):
        after = width + -(size + 2 * width - window) % step
        widths.append((width, after if ceil_mode and after < window else width))
    return widths


def adaptive_pool(op: type[ops.Pool], x: Value, sizes: Sequence[int]) -> Value:
    """torch's adaptive pool, to this height and width."""
    axes = list(zip(x.shape[-2:], sizes, strict=True))
    if all(whole % size == 0 for whole, size in axes):
        kernel = [whole // size for whole, size in axes]
        return pool(op, x, kernel, kernel, [(0, 0), (0, 0)])
    for whole, size in axes:
        check_size(Type("float32", (size, whole)))
    rows, columns = (
        [(i * whole // size, -(-(i + 1) * whole // size)) for i in range(size)] for whole, size in axes
    )
    if op is ops.MaxPool2d:
        x = stack([x.slice(*ends).max() for ends in columns], -1)
        return concat([x.slice(*ends, -2).max(-2, keepdims=True) for ends in rows], -2)
    return matmul(_means(rows), layers.linear(x, _means(columns)))


def _means(bins: Widths) -> Array:
    """The matrix that averages over each of these ranges."""
    shares = np.zeros((len(bins), bins[-1][1]))
    for row, (start, stop) in enumerate(bins):
        shares[row, start:stop] = 1 / (stop - start)
    return shares


def _as_row(x: Value) -> Value:
    return x.reshape(*x.shape[:-1], 1, x.shape[-1])


def sides(padding: Widths) -> tuple[int, ...]:
    """Top, left, bottom and right, as the ops take them."""
    return tuple(max(int(widths[end]), 0) for end in (0, 1) for widths in padding)
