"""--weights float16: the large weights are rounded to half precision, and stay float32 in the bundle."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rebuild.bundle import Bundle
from rebuild.errors import OptionError
from rebuild.graph import ops
from rebuild.graph.graph import Graph
from rebuild.graph.ports import NEXT_STATE, Array
from rebuild.passes.record import surrounded

LARGE = 1024
"""The fewest elements of a weight that is rounded, and that C stores as float16."""

_HALF = np.finfo(np.float16)
_NOTE = (
    "The large weights were rounded to float16, so the actions are near the trained agent's, and not the "
    "same. Compare the returns, with `rebuild verify --against CHECKPOINT --trust-code --env ID`."
)
_NOTHING = (
    f"--weights float16 changed nothing. It rounds only weights of {LARGE:,} elements or more, and not those "
    "of a last layer."
)


def round_weights(bundle: Bundle) -> Bundle:
    graph, kept = bundle.graph, set(_of_last_layers(bundle.graph))
    float16 = {name: _rounded(name, graph.tensors[name]) for name in large_weights(graph) if name not in kept}
    changed = {name: x for name, x in float16.items() if not np.array_equal(x, graph.tensors[name])}
    if not changed:
        return replace(bundle, notes=(_NOTHING, *bundle.notes))
    graph = replace(graph, tensors={**graph.tensors, **changed})
    return surrounded(replace(bundle, notes=(_NOTE, *bundle.notes)), graph, [], [], rounded=tuple(changed))


def large_weights(graph: Graph) -> list[str]:
    """The large tensors that are read only as a layer's weight, a factor of a product or a table."""
    return [
        name
        for name, tensor in sorted(graph.tensors.items())
        if tensor.size >= LARGE and all(name in _weights(node) for node in graph.users[name])
    ]


def _weights(node: ops.Op) -> tuple[str, ...]:
    if isinstance(node, ops.Linear | ops.Conv2d):
        return node.inputs[1:2]
    if isinstance(node, ops.Gather):
        return node.inputs[:1]
    return node.inputs if isinstance(node, ops.Matmul) else ()


def _of_last_layers(graph: Graph) -> Iterator[str]:
    """The tensors whose error would reach an output with no layer after them to average it out."""
    reached = {port.value for port in graph.outputs if port.name != NEXT_STATE}
    for node in reversed(graph.nodes):
        if node.name in reached:
            yield from (stored := [name for name in _weights(node) if name in graph.tensors])
            if not stored or isinstance(node, ops.Gather):
                reached.update(node.inputs)


def _rounded(name: str, weight: Array) -> Array:
    largest = float(np.abs(weight).max())
    # Whole numbers are indices or counts. In a tensor of tiny numbers, float16 would keep only a few digits.
    if not (weight % 1).any() or largest < 16 * float(_HALF.smallest_normal):
        return weight
    with np.errstate(over="ignore"):
        half = weight.astype(np.float16)
    if np.isinf(half).any():
        raise OptionError(
            f"The weight {name} reaches {largest:.6g}, and float16 ends at {float(_HALF.max):.0f}.",
            "Leave out --weights.",
        )
    return half.astype(np.float32)
