"""Reshaping and joining, with as little copying as will do."""

import numpy as np

from rebuild.graph import ops
from rebuild.writers.c import images
from rebuild.writers.c.elementwise import UNARY
from rebuild.writers.c.forward import Forward
from rebuild.writers.c.views import View


def reshape(forward: Forward, node: ops.Reshape) -> View:
    source = forward.first(node)
    return (
        images.group_norm(forward, node)
        or source.reshaped(node.shape)
        or _flat_as_it_lies(forward, node, source)
        or forward.program.reshaped(source, node.shape)
    )


def _flat_as_it_lies(forward: Forward, node: ops.Reshape, source: View) -> View | None:
    """Flattens with no copy if only a linear layer reads the result: its weights are reordered instead."""
    reader, order = forward.follower(node.name), source.memory_order()
    while isinstance(reader, UNARY):
        reader = forward.follower(reader.name)
    if not isinstance(reader, ops.Linear) or node.shape != (source.size,):
        return None
    forward.input_orders[reader.name] = np.arange(source.size).reshape(source.shape).transpose(order).ravel()
    return forward.program.reshaped(source.transposed(order), node.shape)


def concat(forward: Forward, node: ops.Concat) -> View:
    parts, shape, start = list(map(forward.view, node.inputs)), forward.shape(node), 0
    if all(part.is_channels_last for part in parts):
        result = forward.program.buffer((*shape[:-3], *shape[-2:], shape[-3]), parts[0].is_int).moved(-1, -3)
    else:
        result = forward.program.buffer(shape, parts[0].is_int)
    order = result.memory_order()
    for part in parts:
        target = result.sliced(node.axis, start, start + part.shape[node.axis])
        forward.program.copy(target.transposed(order), part.transposed(order))
        start += part.shape[node.axis]
    return result
