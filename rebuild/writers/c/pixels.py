"""A large image of bytes becomes floats a band at a time, since all of it would be most of a policy's RAM."""

import itertools
from collections.abc import Iterator

from msgspec.structs import replace

from rebuild.graph import ops
from rebuild.writers.c import elementwise, fusion
from rebuild.writers.c.forward import Forward, Pixels
from rebuild.writers.c.views import View, inverse, merged

_LARGE_IMAGE = 1 << 14
_BANDS = 4


def defer(forward: Forward, name: str, view: View) -> bool:
    """Leave this input as bytes, if it is large and only scaled on its way to a convolution."""
    found = {name: (pixels := Pixels(view, []))}
    while not isinstance(node := forward.follower(name), ops.Conv2d):
        if isinstance(node, ops.Transpose):
            pixels = Pixels(pixels.bytes.transposed(node.axes), pixels.steps)
        elif node and fusion.is_step(forward, node, [name]):
            # The node reads the step before it, whatever transposes lay between them.
            scaled = pixels.steps[-1].name if pixels.steps else name
            pixels = Pixels(pixels.bytes, [*pixels.steps, replace(node, inputs=(scaled, *node.inputs[1:]))])
        elif not (isinstance(node, ops.Cast) and node.to == "float32"):
            return False
        name = node.name
        found[name] = pixels
    # Each band must hold some of the image, and not only padding.
    if view.size <= _LARGE_IMAGE or max(node.padding[::2]) >= _height(forward, node):
        return False
    forward.values |= found
    return True


def bands(
    forward: Forward, pixels: Pixels, node: ops.Conv2d
) -> Iterator[tuple[View, ops.Padding, tuple[int, int]]]:
    """Each band as floats, with its padding, and the lines of the result that come from it."""
    (top, left, _, right), height = node.padding, pixels.bytes.shape[-2]
    edges = sorted({forward.shape(node)[-2] * band // _BANDS for band in range(_BANDS + 1)})
    for first, last in itertools.pairwise(edges):
        start, stop = first * node.stride[0] - top, (last - 1) * node.stride[0] - top + _height(forward, node)
        padding = max(-start, 0), left, max(stop - height, 0), right
        band = pixels._replace(bytes=pixels.bytes.sliced(-2, max(start, 0), min(stop, height)))
        yield whole(forward, band, padding), padding, (first, last)


def whole(forward: Forward, pixels: Pixels, room: ops.Padding) -> View:
    """As floats, after their arithmetic."""
    image, steps = _as_floats(forward, pixels.bytes), pixels.steps
    return elementwise.mapped(forward, fusion.kernel(forward, steps), image, room) if steps else image


def _as_floats(forward: Forward, source: View) -> View:
    order = source.memory_order()
    source = source.transposed(order)
    result = forward.program.buffer(source.shape)
    rows = merged([result, source])
    if rows[1].step == 1:
        forward.call("from_uint8", [view.outer() for view in rows], rows[0].shape[-1])
    else:
        forward.call("from_uint8", rows, 1)
    return result.transposed(inverse(order))


def _height(forward: Forward, node: ops.Conv2d) -> int:
    """The height of one window of the convolution."""
    return int(forward.graph.tensors[node.inputs[1]].shape[-2] - 1) * node.dilation[0] + 1
