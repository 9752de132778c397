"""Convolution, pooling and group norm. Their results are channels last."""

from dataclasses import replace

import numpy as np

from rebuild.graph import ops
from rebuild.graph.ports import Array
from rebuild.writers.c import margins, packing, pixels, tiles
from rebuild.writers.c.forward import Forward, Pixels
from rebuild.writers.c.literals import number
from rebuild.writers.c.products import weight_and_bias
from rebuild.writers.c.views import View, padded


def conv2d(forward: Forward, node: ops.Conv2d) -> View:
    relu = tiles.relu_after(forward, node)
    result = margins.image(forward, forward.shape(node), forward.padding_after((relu or node).name), True)
    if isinstance(source := forward.values.get(node.inputs[0]), Pixels):
        for image, padding, lines in pixels.bands(forward, source, node):
            _convolve(forward, node, image, padding, result.sliced(-2, *lines), bool(relu))
    else:
        _convolve(forward, node, forward.first(node), node.padding, result, bool(relu))
    forward.values |= {relu.name: result} if relu else {}
    return result


def _convolve(
    forward: Forward, node: ops.Conv2d, image: View, padding: ops.Padding, result: View, has_relu: bool
) -> None:
    weight, bias = weight_and_bias(forward, node)
    is_depthwise = node.groups == len(weight) == image.shape[-3] > 1
    groups = 1 if is_depthwise else node.groups
    image = margins.padded(forward, image, padding, 0.0, by_channel=is_depthwise)
    spacing = np.multiply(image.strides[-3:], (1, *node.dilation))
    offsets = spacing @ np.indices(weight.shape[1:]).reshape(3, -1)
    order, channels = np.argsort(offsets, kind="stable"), len(weight) // groups
    grouped = packing.as_stored(weight).reshape(groups, channels, -1)[..., order]
    stored = (
        forward.program.constant(node.name, packing.panels(grouped, packing.TILE_PANEL)),
        forward.program.constant(f"{node.name}_bias", packing.padded_rows(bias.reshape(groups, -1))),
    )
    views = [view.split(view.rank - 3, groups).outer(3) for view in (result, image)]
    views += [view.outer().broadcast(views[0].shape) for view in stored]
    grid = _windows(forward, node, result, image, offsets[order])
    tiles.multiply(forward, views, grid, channels, is_depthwise=is_depthwise, has_relu=has_relu)


def pool(forward: Forward, node: ops.Pool) -> View:
    is_max = isinstance(node, ops.MaxPool2d)
    image = margins.padded(forward, forward.first(node), node.padding, -np.inf if is_max else 0.0, True)
    result = margins.image(forward, forward.shape(node), forward.padding_after(node.name), True)
    offsets = np.array(image.strides[-2:]) @ np.indices(node.kernel).reshape(2, -1)
    name = forward.program.function(
        node.kind(),
        "float *y, const float *x",
        _windows(forward, node, result, image, offsets),
        f"op_pool(y, x, g, {result.shape[-3]}, {int(is_max)});",
    )
    forward.call(name, [result.outer(3), image.outer(3)])
    return result


def _windows(forward: Forward, node: ops.Conv2d | ops.Pool, result: View, image: View, offsets: Array) -> str:
    results = replace(result, shape=result.shape[-2:], strides=result.strides[-2:])
    steps = tuple(stride * step for stride, step in zip(node.stride, image.strides[-2:], strict=True))
    return tiles.windows(forward, results, replace(results, strides=steps), offsets)


def group_norm(forward: Forward, node: ops.Reshape) -> View | None:
    """A group norm is a plain layer norm between two reshapes. If this is the first of them, and the image is
    channels last, all three are lowered, with no transposes."""
    source, norm = forward.first(node), forward.follower(node.name)
    if not (isinstance(norm, ops.LayerNorm) and source.is_channels_last):
        return None
    (channels, lines, columns), back = source.shape[-3:], forward.follower(norm.name)
    weight, bias = weight_and_bias(forward, norm)
    groups = channels * lines * columns // len(weight)
    is_plain = (weight == 1).all() and not bias.any()
    fits = groups and channels % groups == 0 and groups * len(weight) == channels * lines * columns
    if not (is_plain and fits and isinstance(back, ops.Reshape) and back.shape == source.shape):
        return None
    source = forward.program.contiguous(source.moved(-3, -1))
    result, room = forward.program.buffer(source.shape), padded(channels)
    scratch = forward.program.buffer((2 * room,)).pointer
    settings = scratch, f"{scratch} + {room}", lines * columns, channels, groups, number(norm.epsilon)
    forward.call("op_group_norm", [result.outer(3), source.outer(3)], *settings)
    forward.values[norm.name] = forward.values[back.name] = result = result.moved(-1, -3)
    return result
