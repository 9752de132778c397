"""Finds the values for which ONNX Runtime's quick operators are not good enough.

Its Tanh passes 1, its Sigmoid and Elu are only right to about 1e-7 near zero, and its Where may turn minus
zero into zero. A layer's sum drowns all that. A logarithm, a division or a choice does not.
"""

from collections.abc import Iterable

import numpy as np

from rebuild.graph import ops
from rebuild.graph.graph import Graph
from rebuild.graph.ports import NEXT_STATE

_GENTLE_GAIN = 64


class Precision:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.in_outputs = self._sources(port.value for port in graph.outputs if port.name != NEXT_STATE)
        """Values that reach an output with no layer in between. They must stay in their range."""
        self.magnified = self._sources(
            name for node in graph.nodes if self._magnifies(node) for name in node.inputs
        )
        """Values in which a tiny error can become a large one."""
        self.divisors = self._sources(node.inputs[1] for node in graph.nodes if isinstance(node, ops.Div))
        """Values in which the sign of a zero can matter."""

    def _magnifies(self, node: ops.Op) -> bool:
        stored = [np.abs(self._graph.tensors[name]) for name in node.inputs if name in self._graph.tensors]
        if isinstance(node, ops.Mul):
            return any(factor.max() > _GENTLE_GAIN for factor in stored)
        if isinstance(node, ops.Div) and node.inputs[1] in self._graph.tensors:
            return bool(stored[0].min() < 1 / _GENTLE_GAIN)
        return node.traits.magnifies

    def _sources(self, names: Iterable[str]) -> set[str]:
        """These values and all that they are computed from, back to the layers and through the state."""
        graph, found, pending = self._graph, set(), list(names)
        operands = {node.name: node.inputs for node in graph.nodes if not self._is_layer(node)}
        if graph.state:
            operands[graph.state.value] = (graph.outputs[-1].value,)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += operands.get(name, ())
        return found

    def _is_layer(self, node: ops.Op) -> bool:
        has_weight = any(name in self._graph.tensors for name in node.inputs)
        return has_weight and isinstance(node, ops.Linear | ops.Conv2d | ops.Matmul)
