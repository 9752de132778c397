"""Finds the recurrent cells in an imported or traced graph, and doubts those whose state is not carried.

A cell is known by its arithmetic, since that is all that an exporter or a trace leaves of most.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from types import UnionType
from typing import NamedTuple

import numpy as np

from rebuild.graph import ops
from rebuild.graph.graph import Graph
from rebuild.graph.ports import NEXT_STATE, Array
from rebuild.readers.common.notes import Notes

_KINDS = {4: "LSTM", 3: "GRU"}
"""The kind of a cell, by its number of gates."""
_MOVES = ops.Reshape | ops.Transpose | ops.Slice | ops.Concat | ops.Broadcast | ops.Cast
_ELEMENT_BITS = 32


class _Cell(NamedTuple):
    """One step of an LSTM or a GRU, by the names of an LSTM's c or a GRU's h."""

    kind: str
    before: str
    after: str
    forget_gate: str = ""
    """The name of an LSTM's forget gate. Empty for a GRU."""


def lost(kind: str) -> str:
    """The doubt's text for a recurrent layer that starts afresh at every call."""
    return (
        f"The policy's {kind} has lost its memory: it starts from the same state at every call, and runs for "
        "one step. If training carried that state from step to step, the actions are wrong."
    )


def doubt_memory(
    graph: Graph, notes: Notes, advice: str, weights: Iterable[tuple[Array, Array]] = (), if_given: str = ""
) -> None:
    """Doubt each recurrent cell whose state is not carried from one call to the next.

    `advice` says how to get a memory, and `if_given` replaces it where the state is an input already.
    `weights` has the input's and the state's weights of torch's recurrent layers, if these are known. A plain
    RNN, whose arithmetic is that of any layer, shows only by them.
    """
    flow = _Origins(graph)
    cells = [cell for node in graph.nodes if (cell := flow.cell(node))]
    new_states = {cell.after for cell in cells}
    # Over a window of frames, each step but the last hands its state to the next.
    handed_on = flow.sources([cell.before for cell in cells], new_states)
    observations = {port.value for port in graph.observations}
    is_given_out = not new_states.isdisjoint(flow.copied(graph.action.value))
    for cell in cells:
        is_alone = cell.after not in handed_on
        if cell.before in flow.fixed:
            if is_alone:
                notes.doubt("memory", lost(cell.kind), advice)
        elif (origins := flow.copied(cell.before)) <= observations and not is_given_out:
            names = ", ".join(repr(port.name) for port in graph.observations if port.value in origins)
            seen = (
                f"The policy's {cell.kind} takes its state from the observation {names}, and the export "
                "would not give back the next one, so it would have no memory."
            )
            notes.doubt("memory", seen, if_given or advice)
        elif graph.state and origins == {graph.state.value} and is_alone and not flow.feeds_back(cell):
            seen = (
                f"The new state of the policy's {cell.kind} does not come back where the old one was taken "
                "from, so the memory would be lost or mixed up."
            )
            notes.doubt("memory", seen, if_given or advice)
    for of_input, of_state in weights:
        # With a fixed state, the product with its weights is computed once, and they are dropped.
        if graph_holds(graph, of_input) and not graph_holds(graph, of_state):
            notes.doubt("memory", lost(_KINDS.get(of_state.shape[0] // of_state.shape[-1], "RNN")), advice)


def graph_holds(graph: Graph, matrix: Array) -> bool:
    """Whether the graph has kept this matrix of weights, either way round."""
    forms = (matrix.astype(np.float32), matrix.astype(np.float32).T)
    return any(np.array_equal(tensor, form) for tensor in graph.tensors.values() for form in forms)


class _Origins:
    """Follows each element of a graph through the nodes that only move it."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._names = graph, list(graph.types)
        self._numbers = {name: number for number, name in enumerate(self._names)}
        self._origins: dict[str, Array] = {}
        self.fixed = set(graph.tensors)
        """The values that are the same at every call."""
        zeros = {name for name, tensor in graph.tensors.items() if not np.count_nonzero(tensor)}
        for node in graph.nodes:
            is_zero = isinstance(node, ops.Mul) and not zeros.isdisjoint(node.inputs)
            if is_zero or self.fixed.issuperset(node.inputs):
                self.fixed.add(node.name)
        self._next_state = next((port.value for port in graph.outputs if port.name == NEXT_STATE), "")
        self._remembered = self.sources([self._next_state])

    def cell(self, node: ops.Op) -> _Cell | None:
        """The cell whose new state this node is."""
        if not isinstance(node, ops.Add):
            return None
        for kept, added in (node.inputs, node.inputs[::-1]):
            for gate, old in self._operands(kept, ops.Mul):
                if self._producer(gate, ops.Sigmoid):
                    # forget * c + input * tanh(...)
                    for other, new in self._operands(added, ops.Mul):
                        if self._producer(other, ops.Sigmoid) and self._producer(new, ops.Tanh):
                            return _Cell("LSTM", old, node.name, gate)
                    # update * (h - new) + new
                    if (step := self._producer(old, ops.Sub)) and self._is_candidate(added):
                        return _Cell("GRU", step.inputs[0], node.name)
                # update * h + (1 - update) * new, or with the shares exchanged
                for share, new in self._operands(added, ops.Mul):
                    if self._are_shares(gate, share) and self._is_candidate(new):
                        return _Cell("GRU", old, node.name)
        return None

    def feeds_back(self, cell: _Cell) -> bool:
        """Whether a cell that reads the graph's state finds its own new state there at the next call."""
        return all(self._comes_back(*pair) for pair in ((cell.before, cell.after), *self._hidden_pair(cell)))

    def _comes_back(self, before: str, after: str) -> bool:
        if after not in self.copied(self._next_state):
            # It may be clipped or normalised on the way.
            return after in self._remembered
        places = self._elements(before).ravel() & ((1 << _ELEMENT_BITS) - 1)
        return np.array_equal(self._elements(self._next_state)[places], self._elements(after).ravel())

    def _hidden_pair(self, cell: _Cell) -> list[tuple[str, str]]:
        """An LSTM's old and new h, if the old one is plainly a part of the state, as its c is."""
        gate = self._producer(cell.forget_gate, ops.Sigmoid) if cell.forget_gate else None
        total = self._producer(gate.inputs[0], ops.Add) if gate else None
        layers = [layer for x in (total.inputs if total else ()) if (layer := self._producer(x, ops.Linear))]
        types, state = self._graph.types, self.copied(cell.before)
        olds = [
            old
            for old in (layer.inputs[0] for layer in layers)
            if self.copied(old) == state and types[old].size == types[cell.after].size
        ]
        news = self._outputs.get(cell.after, [])
        return [(olds[0], news[0])] if len(olds) == len(news) == 1 else []

    @cached_property
    def _outputs(self) -> dict[str, list[str]]:
        """For each value c, the nodes that compute `gate * tanh(c)`."""
        found = defaultdict(list)
        for node in (node for node in self._graph.nodes if isinstance(node, ops.Mul)):
            for gate, squashed in (node.inputs, node.inputs[::-1]):
                if self._producer(gate, ops.Sigmoid) and (tanh := self._producer(squashed, ops.Tanh)):
                    for origin in self.copied(tanh.inputs[0]):
                        found[origin].append(node.name)
        return found

    def sources(self, names: Iterable[str], boundary: Collection[str] = ()) -> set[str]:
        found = set(names)
        for node in reversed(self._graph.nodes):
            if node.name in found and node.name not in boundary:
                found.update(node.inputs)
        return found

    def copied(self, name: str) -> set[str]:
        """The inputs, tensors and computed values whose elements this value is made of."""
        if not self._moved(name):
            return {name}
        return {self._names[number] for number in np.unique(self._elements(name) >> _ELEMENT_BITS)}

    def _is_candidate(self, name: str) -> bool:
        """Whether a value is a GRU's tanh, with a reset gate just before it, which a highway layer lacks."""
        near = [new] if (new := self._producer(name, ops.Tanh)) else []
        for _ in range(4):
            operands = dict.fromkeys(x for node in near for x in node.inputs)
            gates = (gate for x in operands for gate, _ in self._operands(x, ops.Mul))
            if any(self._producer(gate, ops.Sigmoid) for gate in gates):
                return True
            near = [node for x in operands if (node := self._producer(x, ops.Add | ops.Linear | ops.Matmul))]
        return False

    def _are_shares(self, first: str, second: str) -> bool:
        """Whether one is a gate, and the other what that gate leaves of a constant."""
        return any(
            self._producer(gate, ops.Sigmoid)
            and constant in self.fixed
            and self._producer(taken, ops.Sigmoid)
            for gate, rest in ((first, second), (second, first))
            for constant, taken in self._operands(rest, ops.Sub)
        )

    def _operands(self, name: str, kind: type[ops.Binary]) -> Iterator[tuple[str, ...]]:
        """The operands of the node that made this value, in both orders, if it is of this kind."""
        if node := self._producer(name, kind):
            yield from (node.inputs, node.inputs[::-1])

    def _producer(self, name: str, kind: type[ops.Op] | UnionType) -> ops.Op | None:
        origin, *others = self.copied(name)
        node = self._graph.producers.get(origin)
        return node if not others and isinstance(node, kind) else None

    def _moved(self, name: str) -> tuple[str, ...]:
        """The operands whose elements this value only moves. A mask that resets a state counts as a move."""
        node, types = self._graph.producers.get(name), self._graph.types
        if isinstance(node, _MOVES):
            return node.inputs
        if isinstance(node, ops.Gather) and types[node.inputs[1]].constant:
            return node.inputs[:1]
        if isinstance(node, ops.Where) and types[node.inputs[0]].constant:
            # As a write to a part of a tensor gives.
            return node.inputs[1:]
        if isinstance(node, ops.Mul | ops.Where):
            computed = sorted((x for x in node.inputs if x not in self.fixed), key=lambda x: types[x].size)
            if len(computed) == 2 and types[computed[0]].size == 1 < types[computed[1]].size:
                return (computed[1],)
        return ()

    def _elements(self, name: str) -> Array:
        """For each element, the number of the value that it comes from, joined with its place there."""
        pending = [name]
        while pending:
            moved = self._moved(pending[-1])
            if missing := [x for x in moved if x not in self._origins]:
                pending += missing
            elif (last := pending.pop()) not in self._origins:
                self._origins[last] = self._traced(last, [self._origins[x] for x in moved])
        return self._origins[name]

    def _traced(self, name: str, operands: list[Array]) -> Array:
        type = self._graph.types[name]
        if not operands:
            places = np.arange(type.size, dtype=np.int64).reshape(type.shape)
            return np.asarray(places + (self._numbers[name] << _ELEMENT_BITS))
        match node := self._graph.producers[name]:
            case ops.Reshape():
                return operands[0].reshape(type.shape)
            case ops.Transpose():
                return operands[0].transpose(node.axes)
            case ops.Slice():
                return operands[0].take(np.arange(node.start, node.stop), node.axis)
            case ops.Concat():
                return np.concatenate(operands, node.axis)
            case ops.Where() if len(operands) == 2:
                operands = [np.where(self._graph.tensors[node.inputs[0]], *operands)]
            case ops.Gather():
                return operands[0].take(self._graph.tensors[node.inputs[1]], node.axis, mode="clip")
        return np.broadcast_to(operands[0], type.shape)
