"""Folds a batch norm into the linear or convolution layer before it, where that is accurate.

A trace leaves only arithmetic of a batch norm, so it is known by its steps: less the mean, times a scale or
two, plus a shift. Each step has one stored number for each of the layer's channels.
"""

import itertools
import re
from collections.abc import Iterator

import numpy as np

from rebuild.graph import ops, reference
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, apply

_STEPS = re.compile(r"(sub )?((mul |div ){1,2})(add )?")
_MOST_STEPS = 4
_LARGEST_TERM = 32
"""Folded, the products are rounded before the mean is taken off. So the mean, the bias and the shift must be
no more than this together, in units of the result, which keeps the error near 2e-6."""


class Folding:
    """Called with each value of the graph in turn, it gives the one to use in its place."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._outputs = graph, {port.value for port in graph.outputs}
        self._absorbed: set[str] = set()

    @np.errstate(all="ignore")
    def __call__(self, value: Value) -> Value:
        if value.name in self._absorbed:
            return next(x for x in value.operands if not x.type.constant)
        if not isinstance(value.op, ops.Linear | ops.Conv2d) or not (steps := self._batch_norm(value)):
            return value
        x, weight, *bias = value.operands
        rows = np.asarray(weight.array, np.float64).reshape(weight.shape[0], -1)
        if len(self._graph.users[weight.name]) > 1 or _has_round_row(rows):
            return value
        shift = np.asarray(bias[0].array, np.float64) if bias else np.zeros(len(rows))
        scale, terms = np.ones(len(rows)), np.abs(shift)
        for node, numbers in steps:
            if isinstance(node, ops.Add | ops.Sub):
                shift = shift + (numbers if isinstance(node, ops.Add) else -numbers)
                terms = terms + abs(numbers)
            else:
                factor = numbers if isinstance(node, ops.Mul) else 1 / numbers
                scale, shift, terms = scale * factor, shift * factor, terms * abs(factor)
        scaled = (rows * scale[:, None]).astype(np.float32).reshape(weight.shape)
        if not (terms.max() <= _LARGEST_TERM and np.isfinite(scaled).all()):
            return value
        self._absorbed.update(node.name for node, _ in steps)
        folded = apply(type(value.op), x, scaled, shift, **value.op.settings)
        folded.name = value.name
        return folded

    def _batch_norm(self, layer: Value) -> list[tuple[ops.Op, Array]]:
        steps = list(itertools.islice(self._steps_after(layer), _MOST_STEPS))
        found = _STEPS.match("".join(f"{node.kind()} " for node, _ in steps))
        # A trace drops a mean of zero. After a linear layer, what is left is more likely an action's scale.
        if not found or not (found[1] or isinstance(layer.op, ops.Conv2d)):
            return []
        return steps[: len(found[0].split())]

    def _steps_after(self, layer: Value) -> Iterator[tuple[ops.Op, Array]]:
        """The steps that alone read the layer's result, each with its number for each channel."""
        graph, name, count = self._graph, layer.name, layer.operands[1].shape[0]
        shape = (count, 1, 1) if isinstance(layer.op, ops.Conv2d) else (count,)
        channels = np.broadcast_to(np.arange(count).reshape(shape), layer.shape)
        while len(graph.users[name]) == 1 and name not in self._outputs:
            (node,) = graph.users[name]
            if isinstance(node, ops.Reshape | ops.Transpose):
                channels = reference.compute(node, [channels[None]], [graph.types[name]], 1)[0]
            elif (stored := self._stored_operand(node, name)) is not None:
                numbers = np.zeros(count)
                numbers[channels] = stored
                if not (numbers[channels] == stored).all():
                    return
                yield node, numbers
            else:
                return
            name = node.name

    def _stored_operand(self, node: ops.Op, name: str) -> Array | None:
        graph = self._graph
        if not isinstance(node, ops.Add | ops.Sub | ops.Mul | ops.Div):
            return None
        other = node.inputs[0 if isinstance(node, ops.Add | ops.Mul) and node.inputs[1] == name else 1]
        # An observation's normaliser follows a layer where a fixed one resizes or greys an image.
        if other.startswith("obs_") or graph.types[node.name] != graph.types[name]:
            return None
        return graph.tensors.get(other)


def _has_round_row(rows: Array) -> bool:
    """Weights such as 50 and -50 give exact products, and so an exact difference. Scaled, they do not."""
    is_round = np.frexp(rows)[0] * 1024 % 1 == 0
    return bool((is_round.all(1) & rows.any(1)).any())
