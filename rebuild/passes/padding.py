"""Moves zeros that are joined around an image into the padding of the convolution that reads it."""

from collections.abc import Sequence

import numpy as np

from rebuild.graph import ops
from rebuild.graph.values import Value, apply, concat

_DEEPEST = 8
"""Steps between the image and the convolution. A real network has one for each side, and a layout or two."""


def fuse_padding(value: Value) -> Value:
    if not isinstance(value.op, ops.Conv2d):
        return value
    x, *weights = value.operands
    padding = list(value.op.padding)
    bare = _without_zeros(x, [x.rank - 2, x.rank - 1], padding, _DEEPEST)
    if bare is x:
        return value
    fused = apply(ops.Conv2d, bare, *weights, **value.op.settings | {"padding": tuple(padding)})
    fused.name = value.name
    return fused


def _without_zeros(x: Value, axes: Sequence[int | None], padding: list[int], depth: int) -> Value:
    """`axes` say where the image's height and width lie in x. What is taken off is added to `padding`."""
    if not depth or not isinstance(x.op, ops.Transpose | ops.Reshape | ops.Concat):
        return x
    inner = x.operands[0]
    if isinstance(x.op, ops.Transpose):
        axes = [None if axis is None else x.op.axes[axis] for axis in axes]
        bare = _without_zeros(inner, axes, padding, depth - 1)
        return x if bare is inner else bare.transpose(*x.op.axes)
    if isinstance(x.op, ops.Reshape):
        # Only axes of size one may come and go, as around a convolution in one dimension.
        mine, theirs = ([axis for axis, size in enumerate(side.shape) if size > 1] for side in (x, inner))
        if [x.shape[axis] for axis in mine] != [inner.shape[axis] for axis in theirs]:
            return x
        source: dict[int | None, int] = dict(zip(mine, theirs, strict=True))
        bare = _without_zeros(inner, [source.get(axis) for axis in axes], padding, depth - 1)
        shape = [bare.shape[source[axis]] if axis in source else 1 for axis in range(x.rank)]
        return x if bare is inner else bare.reshape(*shape)
    axis, kept = x.op.axis, [at for at, part in enumerate(x.operands) if not _is_zero(part)]
    if axis not in axes or not kept or (kept[0], kept[-1]) == (0, len(x.operands) - 1):
        return x
    padding[axes.index(axis)] += sum(part.shape[axis] for part in x.operands[: kept[0]])
    padding[axes.index(axis) + 2] += sum(part.shape[axis] for part in x.operands[kept[-1] + 1 :])
    return _without_zeros(concat(x.operands[kept[0] : kept[-1] + 1], axis), axes, padding, depth - 1)


def _is_zero(x: Value) -> bool:
    while isinstance(x.op, ops.Broadcast | ops.Reshape | ops.Transpose):
        (x,) = x.operands
    return x.array is not None and not np.any(x.array)
