"""Where a convolution may round differently from the direct sum.

The direct sum gives equal windows equal results, is exact for whole numbers, and takes nothing from outside a
window. Winograd's has none of these properties: its rounding error depends on a result's place in its patch,
and follows the largest pixel of that patch.
"""

import math

import numpy as np

from rebuild.graph import ops
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array

# How large a pixel may be, times the length of a row of weights. In the results near such pixels, the largest
# error is about 2e-6 of that product, and the usual one a tenth as much.
_IF_GIVEN_OUT = 16.0
_IF_MIXED = 32.0
"""A dense layer averages the errors."""
_IF_PASSED_ON = 256.0
"""The large results reach a dense layer too, and its own rounding error grows with them."""

_LEAST_LIMIT = 1.0
"""With a lower limit, even ordinary images would go to the direct kernel."""

_PASS_LARGE_VALUES = (
    ops.Conv2d, ops.Pool, ops.Relu, ops.LeakyRelu, ops.Elu, ops.Gelu, ops.Silu, ops.Mish, ops.Softplus,
    ops.Add, ops.Sub, ops.Div, ops.ReduceSum, ops.Reshape, ops.Transpose, ops.Concat,
)  # fmt: skip


def largest_pixel(graph: Graph, node: ops.Conv2d) -> float | None:
    """The largest input for which the layer's rounding does no harm, or None if any might.

    It is a power of two, so that layers of one shape mostly share their code.
    """
    weight = graph.tensors[node.inputs[1]]
    if not np.isfinite(weight).all() or _has_round_row(weight):
        return None
    reached = _before_dense_layers(graph, node)
    if any(_magnifies(graph, later, node) for later in reached):
        return None
    if {later.name for later in reached} & {port.value for port in graph.outputs}:
        product = _IF_GIVEN_OUT
    else:
        product = _IF_PASSED_ON if all(isinstance(n, _PASS_LARGE_VALUES) for n in reached) else _IF_MIXED
    # A running sum has the same order on every machine.
    squares = np.square(weight.reshape(len(weight), -1), dtype=np.float64).cumsum(1)[:, -1]
    # Small weights allow no larger pixels, since a later step may scale the results up.
    limit = product / max(math.sqrt(squares.max()), 1.0)
    return math.ldexp(0.5, math.frexp(limit)[1]) if limit >= _LEAST_LIMIT else None


def _has_round_row(weight: Array) -> bool:
    """Whether some output has weights that were set and not learned, or that were rounded to float16."""
    rows = weight.reshape(len(weight), -1)
    with np.errstate(over="ignore"):
        is_round = (rows.astype(np.float16) == rows) | (np.floor(rows) == rows)
    return bool((is_round.all(1) & rows.any(1)).any())


def _before_dense_layers(graph: Graph, node: ops.Conv2d) -> list[ops.Op]:
    """The node, and all that its results reach, in this step or a later one, before they are mixed."""
    reached: dict[str, ops.Op] = {node.name: node}
    waiting = [node.name]
    while waiting:
        name = waiting.pop()
        if graph.state and name == graph.outputs[-1].value != graph.state.value:
            waiting.append(graph.state.value)
        for user in graph.users[name]:
            if user.name not in reached and not _is_dense(graph, user, node):
                reached[user.name] = user
                waiting.append(user.name)
    return list(reached.values())


def _is_dense(graph: Graph, node: ops.Op, source: ops.Conv2d) -> bool:
    """Whether each result of the node has its own learned weights for all places of the source's image."""
    if not isinstance(node, ops.Linear | ops.Conv2d):
        return False
    weight = graph.tensors[node.inputs[1]]
    # Weights that several nodes share may be applied to one place after another.
    if len(graph.users[node.inputs[1]]) > 1 or not _is_one_row(graph, node, len(weight), source):
        return False
    # A table that only picks or adds results, as a map from planes to moves does, keeps their ties.
    rows = np.sort(weight.reshape(len(weight), -1), 1)
    return bool(np.median(np.count_nonzero(rows[:, 1:] != rows[:, :-1], 1)) >= 3)


def _is_one_row(graph: Graph, node: ops.Op, length: int, source: ops.Conv2d) -> bool:
    """Whether the node gives one row of this length for each image of the source."""
    return graph.types[node.name].size <= length * math.prod(graph.types[source.name].shape[:-3])


def _magnifies(graph: Graph, node: ops.Op, source: ops.Conv2d) -> bool:
    if isinstance(node, ops.LayerNorm):
        # In a blank part of the image, the variance of one pixel or one plane may be all rounding error.
        length, before = graph.types[node.name].shape[-1], graph.producers.get(node.inputs[0])
        image = graph.types[before.inputs[0]].shape if isinstance(before, ops.Reshape) else ()
        plane = math.prod(image[-2:])
        spans_planes = len(image) >= 3 and length > plane and length % plane == 0
        return not (spans_planes or _is_one_row(graph, node, length, source))
    is_scaling = isinstance(node, ops.Mul) or (isinstance(node, ops.Div) and node.inputs[1] in graph.tensors)
    return node.traits.magnifies and not is_scaling
