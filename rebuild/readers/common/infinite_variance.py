"""Builds in what a normaliser with an infinite variance does: it gives 0 for that input.

One blow-up of a simulator can leave such a variance beside sound weights. A bundle holds no infinite divisor,
so the input is multiplied by zero instead. That gives the same for every number, and keeps NaN too.
"""

import numpy as np

from rebuild.errors import listed
from rebuild.graph import ops, reference
from rebuild.graph.builder import Builder
from rebuild.graph.graph import Graph
from rebuild.graph.ports import ACTION, Array
from rebuild.graph.values import Value, constant
from rebuild.readers.common.notes import Notes

_MOST_NAMED = 40
_MOVES = ops.Reshape | ops.Transpose | ops.Slice | ops.Concat | ops.Gather | ops.Broadcast
_ELSEWHERE = -1
"""The origin of an element that stands for no single element of the observation."""


def zero_infinite_variance(graph: Graph, notes: Notes) -> Graph:
    """The graph without its divisions of the observation by infinity, or else the very same graph.

    Only for a reader whose library divides by infinity there too. One that computes in float64 does not, if
    it was our float32 that overflowed. What is left infinite is refused by `Notes.bundle`.
    """
    divisions = [
        node
        for node in graph.nodes
        if isinstance(node, ops.Div) and np.isposinf(graph.tensors.get(node.inputs[1], 0)).any()
    ]
    if not divisions:
        return graph
    origins = _origins(graph)
    zeroed = {}
    for node in divisions:
        if node.name in origins:
            is_infinite = np.isposinf(graph.tensors[node.inputs[1]])
            zeroed[node.name] = origins[node.name][np.broadcast_to(is_infinite, origins[node.name].shape)]
    elements = np.unique(np.concatenate([np.zeros(0, np.int64), *zeroed.values()]))
    # An infinity after a layer, or one for every input, does show a run that diverged.
    if (
        not zeroed
        or elements[0] == _ELSEWHERE
        or len(elements) == sum(x.type.size for x in graph.observations)
    ):
        return graph
    notes.specific.append(
        "The normaliser's variance is infinite, or too large for float32, for "
        f"{listed(_names(graph, elements), _MOST_NAMED)}. So it hides these inputs from the network, in the "
        "export as in the original. A simulator may have blown up in training."
    )

    def rewrite(value: Value) -> Value:
        if value.name not in zeroed:
            return value
        x, std = value.operands[0], np.asarray(value.operands[1].array)
        is_infinite = np.isposinf(std)
        return x * constant(~is_infinite, "obs_kept") / constant(np.where(is_infinite, 1, std), "obs_std")

    builder = Builder()
    outputs = builder.call(graph, rewrite=rewrite)
    return builder.finish(outputs.pop(ACTION), graph.action.space, outputs)


def _origins(graph: Graph) -> dict[str, Array]:
    """For the values before any layer, the number of the observation's element that each one stands for."""
    origins, start = {}, 0
    for port in graph.observations:
        origins[port.value] = start + np.arange(port.type.size).reshape(port.shape)
        start += port.type.size
    for node in graph.nodes:
        types = [graph.types[name] for name in node.inputs]
        computed = [name for name in node.inputs if name not in graph.tensors]
        if origins.keys().isdisjoint(computed):
            continue
        if isinstance(node, ops.Concat):
            parts = (origins.get(name, np.full(graph.types[name].shape, _ELSEWHERE)) for name in node.inputs)
            origins[node.name] = np.concatenate(list(parts), node.axis)
        elif isinstance(node, _MOVES) and computed == [node.inputs[0]]:
            operands = [origins[computed[0]][None], *(graph.tensors[name] for name in node.inputs[1:])]
            origins[node.name] = reference.compute(node, operands, types, 1)[0]
        elif node.traits.own_axes == 0 and len(computed) == 1 and not isinstance(node, ops.OneHot):
            origins[node.name] = np.broadcast_to(origins[computed[0]], graph.types[node.name].shape)
    return origins


def _names(graph: Graph, elements: Array) -> list[str]:
    names, start = [], 0
    for port in graph.observations:
        for index in elements[(start <= elements) & (elements < start + port.type.size)] - start:
            place = ", ".join(map(str, np.unravel_index(index, port.shape)))
            names.append(f"{port.name}[{place}]" if place else port.name)
        start += port.type.size
    return names
