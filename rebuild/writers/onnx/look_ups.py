"""`gather`, and the `concat` of gathers that only check indices.

A look-up of several one-hot codes checks the indices of each depth by gathering from 0, 1, 2 and so on. Here
a check takes ten operators, so those that are joined are checked as one.
"""

import numpy as np

from rebuild.graph import ops
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array
from rebuild.writers.onnx.guards import require_indices
from rebuild.writers.onnx.tape import Recorded, Tape


def gather(tape: Tape, node: ops.Gather, x: Recorded, indices: Recorded) -> str:
    if indices.type.constant:
        return tape("Gather", x, indices, axis=node.axis + 1)
    if any(_checked_sizes(tape.graph, user) is not None for user in tape.graph.users[node.name]):
        return indices.name
    return tape("Gather", x, require_indices(tape, indices, x.type.shape[0]), axis=0)


def concat(tape: Tape, node: ops.Concat, *parts: Recorded) -> str:
    joined = tape("Concat", *parts, axis=node.axis + 1)
    if (sizes := _checked_sizes(tape.graph, node)) is None:
        return joined
    return tape.cast(require_indices(tape, Recorded(joined, tape.graph.types[node.name]), sizes), "float32")


def _checked_sizes(graph: Graph, node: ops.Op) -> Array | None:
    """If the node joins checks along the last axis, and nothing else reads them, the size for each index."""
    if not isinstance(node, ops.Concat) or node.axis != graph.types[node.name].rank - 1:
        return None
    sizes = []
    for name in node.inputs:
        source = graph.producers.get(name)
        is_alone = graph.users[name] == [node] and all(port.value != name for port in graph.outputs)
        table = graph.tensors.get(source.inputs[0]) if isinstance(source, ops.Gather) and is_alone else None
        if table is None or not np.array_equal(table, np.arange(len(table))):
            return None
        sizes += [len(table)] * graph.types[name].shape[-1]
    return np.array(sizes)
