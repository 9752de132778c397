"""Images with room around them, so that padding one takes no copy."""

from rebuild.graph import ops
from rebuild.writers.c.forward import Forward
from rebuild.writers.c.literals import number
from rebuild.writers.c.views import WIDEST_VECTOR, View


def image(forward: Forward, shape: tuple[int, ...], padding: ops.Padding, channels_last: bool) -> View:
    """Fresh scratch of [..., channels, height, width]."""
    (*leading, channels, lines, columns), (top, left, bottom, right) = shape, padding
    plane = top + lines + bottom, left + columns + right
    inner = (*plane, channels) if channels_last else (channels, *plane)
    # A whole vector may be stored from any element.
    whole = forward.program.buffer((*leading, *inner), slack=WIDEST_VECTOR)
    whole = whole.moved(-1, -3) if channels_last else whole
    inside = whole.sliced(-2, top, top + lines).sliced(-1, left, left + columns)
    forward.with_margins[inside, padding] = whole
    return inside


def padded(
    forward: Forward,
    source: View,
    padding: ops.Padding,
    value: float,
    by_channel: bool,
    without_gaps: bool = False,
) -> View:
    """The image with `value` around it. `by_channel` asks for the channels of a pixel side by side, and
    `without_gaps` for the pixels of a line too."""
    is_misplaced = by_channel and source.shape[-3] > 1 and not source.is_channels_last
    is_misplaced |= without_gaps and source.strides[-1] != source.shape[-3]
    if is_misplaced or (any(padding) and (source, padding) not in forward.with_margins):
        inside = image(forward, source.shape, padding, by_channel or source.is_channels_last)
        order = inside.memory_order()
        forward.program.copy(inside.transposed(order), source.transposed(order))
        source = inside
    if not any(padding):
        return source
    whole, (lines, columns) = forward.with_margins[source, padding], source.shape[-2:]
    down, across = whole.strides[-2:]
    length, before = columns * across, source.offset - whole.offset
    after = whole.shape[-2] * down - before - (lines - 1) * down - length
    planes = whole.outer(3 if across > 1 else 2)
    forward.call("fill_margins", [planes], number(value), lines, length, before, down - length, after)
    return whole
