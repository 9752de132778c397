"""All that running a graph in NumPy can work out before the first observation."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from rebuild.graph import ops, windows
from rebuild.graph.formulas import formula_of, without_nan
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array

_BLOCK_ELEMENTS = 1 << 16
"""The size of the largest value for one block of rows, at which a layer's result stays in the cache."""
_VALUES_PER_WEIGHT = 4
"""Each block reads all the weights again. So it has enough rows that its values outnumber them by this."""


class _Step(NamedTuple):
    """Values are known by their places in one list."""

    formula: Callable[..., Array]
    operands: Callable[[list[Any]], Sequence[Any]]
    result: int
    freed: tuple[int, ...]


class Plan:
    """It never changes, so threads can share it. It holds no reference to its graph."""

    def __init__(self, graph: Graph) -> None:
        # The list of values starts with the batch size and the feeds.
        places = {port.value: place for place, port in enumerate(graph.inputs, 1)}
        self._input_count = len(places)
        self._start: list[Any] = [None] * (1 + len(places))
        self._steps: list[_Step] = []
        given_out, kernels = {port.value for port in graph.outputs}, _kernels(graph)
        nowhere = self._place(None)
        for node in graph.nodes:
            for name in graph.nan_checks.get(node.name, ()):
                self._steps.append(_Step(without_nan, _getter([places[name]]), nowhere, (nowhere,)))
            operands = [
                places[name] if name in places else self._place(_stored(graph, node, index, kernels))
                for index, name in enumerate(node.inputs)
            ]
            if isinstance(node, ops.Broadcast):
                operands.append(0)
            spent = [name for name in graph.last_read_by(node) if name in places and name not in given_out]
            formula = formula_of(node, [graph.types[name] for name in node.inputs])
            places[node.name] = result = self._place(None)
            self._steps.append(
                _Step(formula, _getter(operands), result, tuple(map(places.__getitem__, spent)))
            )
        self._outputs = _getter([places[port.value] for port in graph.outputs])
        self._block_rows = _block_rows(graph)

    def run(self, feeds: Sequence[Array]) -> list[Array]:
        """A new array for each output."""
        if len(feeds) != self._input_count:
            raise ValueError(f"{len(feeds)} feeds were given for {self._input_count} inputs")
        rows = len(feeds[0])
        if rows < 2 * self._block_rows:
            return [result.copy() for result in self._run_block(feeds)]
        # The blocks are alike in size, since a short last one would read the weights for little.
        blocks, outputs = rows // self._block_rows, list[Array]()
        for index in range(blocks):
            block = slice(rows * index // blocks, rows * (index + 1) // blocks)
            results = self._run_block([feed[block] for feed in feeds])
            outputs = outputs or [np.empty((rows, *result.shape[1:]), result.dtype) for result in results]
            for output, result in zip(outputs, results, strict=True):
                output[block] = result
        return outputs

    def _run_block(self, feeds: Sequence[Array]) -> Sequence[Array]:
        values = self._start.copy()
        values[: 1 + len(feeds)] = len(feeds[0]), *feeds
        for formula, operands, result, freed in self._steps:
            values[result] = formula(*operands(values))
            for place in freed:
                values[place] = None
        return self._outputs(values)

    def _place(self, value: Array | None) -> int:
        self._start.append(value)
        return len(self._start) - 1


def _getter(places: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """Gives a sequence even for one place, where a plain `itemgetter` gives the item."""
    return itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1))


def _kernels(graph: Graph) -> dict[str, Array]:
    """The only weights that a plan copies. Reordering them in each call can cost more than the product."""
    names = {node.inputs[1] for node in graph.nodes if isinstance(node, ops.Conv2d)}
    return {name: windows.channels_last(graph.tensors[name]) for name in names}


def _stored(graph: Graph, node: ops.Op, index: int, kernels: dict[str, Array]) -> Array:
    """A node's stored operand, in the form in which its formula is fastest."""
    name = node.inputs[index]
    tensor = graph.tensors[name]
    if isinstance(node, ops.Conv2d) and index == 1:
        return kernels[name]
    # NumPy has a short cut for operands of one shape. With a batch axis, these take it for a single row.
    is_bias = isinstance(node, ops.Linear) and index == 2
    if is_bias or node.traits.own_axes == 0 or isinstance(node, ops.LayerNorm):
        return tensor.reshape(()) if tensor.size == 1 else tensor[None]
    return tensor


def _block_rows(graph: Graph) -> int:
    largest = max(type.size for type in graph.types.values() if not type.constant)
    weights = sum(tensor.size for tensor in graph.tensors.values())
    return max(1, _BLOCK_ELEMENTS // largest, _VALUES_PER_WEIGHT * weights // graph.elements)
