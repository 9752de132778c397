"""Finds the values for which ONNX Runtime's quick operators are not good enough.

Its Tanh passes 1, its Sigmoid and Elu are only right to about 1e-7 near zero, and its Where may turn minus
zero into zero. A layer's sum drowns all that. A logarithm, a division or a choice does not.
"""

from collections.abc import Callable, Iterable

import numpy as np

from rebuild.graph import ops
from rebuild.graph.graph import Graph
from rebuild.graph.ports import NEXT_STATE

_LAYERS = ops.Linear | ops.Conv2d
_GENTLE = (
    ops.Matmul | ops.Pool | ops.LayerNorm | ops.Relu | ops.LeakyRelu | ops.Elu | ops.Gelu | ops.Silu
    | ops.Mish | ops.Softplus | ops.Tanh | ops.Sigmoid | ops.Abs | ops.Sin | ops.Cos | ops.Softmax | ops.Add
    | ops.Sub | ops.Maximum | ops.Minimum | ops.Clip | ops.Where | ops.ReduceSum | ops.ReduceMax | ops.Reshape
    | ops.Transpose | ops.Slice | ops.Concat | ops.Broadcast | ops.Gather
)  # fmt: skip
"""A tiny error in an operand of these stays tiny."""
_GENTLE_GAIN = 64


class Precision:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.given_out = self._sources(port.value for port in graph.outputs if port.name != NEXT_STATE)
        """Values that reach an output with no layer in between. They must stay in their range."""
        self.magnified = self._sources(self._operands(self._magnifies))
        """Values in which a tiny error can become a large one."""
        self.divisors = self._sources(node.inputs[1] for node in graph.nodes if isinstance(node, ops.Div))
        """Values in which the sign of a zero can matter."""

    def _operands(self, wanted: Callable[[ops.Op], bool]) -> Iterable[str]:
        return (name for node in self._graph.nodes if wanted(node) for name in node.inputs)

    def _magnifies(self, node: ops.Op) -> bool:
        stored = [np.abs(self._graph.tensors[name]) for name in node.inputs if name in self._graph.tensors]
        if isinstance(node, ops.Mul):
            return any(factor.max() > _GENTLE_GAIN for factor in stored)
        if isinstance(node, ops.Div) and node.inputs[1] in self._graph.tensors:
            return bool(stored[0].min() < 1 / _GENTLE_GAIN)
        return not isinstance(node, _LAYERS | _GENTLE)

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
        for_each_agent = isinstance(node, ops.Matmul) and not self._graph.tensors.keys().isdisjoint(
            node.inputs
        )
        return isinstance(node, _LAYERS) or for_each_agent
