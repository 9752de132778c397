"""Convolution, pooling and group norm. Their results are channels last."""

from dataclasses import replace

import numpy as np

from rebuild.graph import ops
from rebuild.graph.ports import Array
from rebuild.writers.c import elementwise, endings, margins, packing, pixels, tiles, winograd
from rebuild.writers.c.forward import Forward, Pixels
from rebuild.writers.c.literals import number
from rebuild.writers.c.products import weight_and_bias
from rebuild.writers.c.views import View, padded

_MOST_PLANES = 16
_WIDEST_SLIDING = 7


def conv2d(forward: Forward, node: ops.Conv2d) -> View:
    if node.name in forward.schemes:
        return _by_winograd(forward, node)
    result, _, has_relu = endings.take(forward, node)
    if isinstance(source := forward.values.get(node.inputs[0]), Pixels):
        for image, padding, lines in pixels.bands(forward, source, node):
            _convolve(forward, node, image, padding, result.sliced(-2, *lines), has_relu)
    else:
        _convolve(forward, node, forward.first(node), node.padding, result, has_relu)
    return result


def relu(forward: Forward, node: ops.Relu) -> View:
    """A Winograd convolution may take the operand as it is, and apply the ReLU while it reads."""
    reader = forward.follower(node.name)
    scheme = forward.schemes.get(reader.name) if reader else None
    return forward.first(node) if scheme and scheme.source != node.name else elementwise.unary(forward, node)


def _by_winograd(forward: Forward, node: ops.Conv2d) -> View:
    padding, end = forward.schemes[node.name].padding, endings.take(forward, node, may_add=True)
    source = forward.values.get(node.inputs[0])
    source = pixels.whole(forward, source, padding) if isinstance(source, Pixels) else forward.first(node)
    image = margins.padded(forward, source, padding, 0.0, by_channel=True, without_gaps=True)
    direct = _direct(forward, node, image, end.result, end.has_relu and not end.residual)
    winograd.convolve(forward, node, image, end, direct)
    return end.result


def _convolve(
    forward: Forward, node: ops.Conv2d, image: View, padding: ops.Padding, result: View, has_relu: bool
) -> None:
    # A window that spans many planes would evict its own cache lines.
    by_channel = _is_depthwise(forward, node) or image.shape[-3] // node.groups > _MOST_PLANES
    image = margins.padded(forward, image, padding, 0.0, by_channel)
    function, *stored = _direct(forward, node, image, result, has_relu)
    views = [view.split(view.rank - 3, stored[0].shape[0]).outer(3) for view in (result, image)]
    forward.call(function, views + [view.outer().broadcast(views[0].shape) for view in stored])


def _direct(forward: Forward, node: ops.Conv2d, image: View, result: View, has_relu: bool) -> winograd.Direct:
    """For one group of a padded image. The constants have a row for each group."""
    (weight, bias), is_depthwise = weight_and_bias(forward, node), _is_depthwise(forward, node)
    groups = 1 if is_depthwise else node.groups
    spacing = np.multiply(image.strides[-3:], (1, *node.dilation))
    offsets = spacing @ np.indices(weight.shape[1:]).reshape(3, -1)
    order, channels = np.argsort(offsets, kind="stable"), len(weight) // groups
    grouped = packing.as_stored(weight).reshape(groups, channels, -1)[..., order]
    weights = forward.program.constant(node.name, packing.panels(grouped, packing.TILE_PANEL))
    biases = forward.program.constant(f"{node.name}_bias", packing.padded_rows(bias.reshape(groups, -1)))
    if is_depthwise and _slides(forward, node, image):
        sizes = (
            *result.shape[-3:],
            *weight.shape[-2:],
            *node.stride,
            *image.strides[-2:],
            *result.strides[-2:],
        )
        function = forward.program.function(
            "sliding",
            "float *y, const float *x, const void *w, const float *bias",
            f"const sliding s = {tiles.braces(*sizes, int(weights.is_half), int(has_relu))};",
            "op_sliding(y, x, w, bias, s);",
        )
    else:
        grid = _windows(forward, node, result, image, offsets[order])
        function = tiles.function(
            forward, grid, channels, is_half=weights.is_half, is_depthwise=is_depthwise, has_relu=has_relu
        )
    return winograd.Direct(function, weights, biases)


def _slides(forward: Forward, node: ops.Conv2d, image: View) -> bool:
    """Whether neighbouring windows of a depthwise layer share pixels, as `op_sliding` needs."""
    width, (down, across) = forward.graph.types[node.inputs[1]].shape[-1], image.strides[-2:]
    # The weights are in the order in which a window's pixels lie.
    is_line_by_line = down >= width * across > 0 and node.dilation == (1, 1)
    overlaps = node.stride[1] < width <= _WIDEST_SLIDING and node.stride[0] <= image.shape[-2]
    return forward.has_vectors and is_line_by_line and overlaps and forward.shape(node)[-1] >= 4


def _is_depthwise(forward: Forward, node: ops.Conv2d) -> bool:
    return node.groups == forward.shape(node)[-3] == forward.graph.types[node.inputs[0]].shape[-3] > 1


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
