"""The least time that a network's products can take on this core."""

from typing import NamedTuple

import numpy as np

from rebuild.graph import ops, reference


class Work(NamedTuple):
    """What one layer must do for one observation."""

    multiply_adds: float
    weight_bytes: float


def work_of(graph, observations=None):
    """With `observations`, a linear layer on a single vector skips the share of its inputs that are zero."""
    if observations is not None:
        # Any state would do but zeros, which a recurrent layer meets only as an episode starts.
        state = [np.ones((len(observations), *graph.state.shape), np.float32)] if graph.state else []
        values = reference.evaluate(graph, [observations, *state])
    work = []
    for node in graph.nodes:
        x, results = graph.types[node.inputs[0]], graph.types[node.name].size
        weights = [graph.tensors[name] for name in node.inputs[:2] if name in graph.tensors]
        weight_bytes = sum(weight.nbytes for weight in weights)
        if isinstance(node, ops.Linear | ops.Conv2d):
            skips = observations is not None and x.rank == 1
            share = np.count_nonzero(values[node.inputs[0]]) / (len(observations) * x.size) if skips else 1
            work.append(Work(share * results * weights[0][0].size, share * weight_bytes))
        elif isinstance(node, ops.Matmul):
            work.append(Work(results * x.shape[-1], weight_bytes))
        elif isinstance(node, ops.Gather) and x.constant:
            work.append(Work(0, 4 * results))
    return work


def floor(work, rows, multiply_add_rate, byte_rate):
    """Each layer waits for the multipliers or for its weights, which a batch reads once."""
    return sum(
        max(rows * layer.multiply_adds / multiply_add_rate, layer.weight_bytes / byte_rate) for layer in work
    )
