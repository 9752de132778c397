"""An action as engines take it: a row of floats, or of indices from 0 with one for each branch."""

import math

import numpy as np

from rebuild.errors import OptionError, UnsupportedError, listed
from rebuild.graph import ops
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Box, MultiBinary
from rebuild.graph.values import Value, apply


class FlatAction:
    def __init__(self, graph: Graph, branches: tuple[int, ...]) -> None:
        """`branches` may be those that one discrete action was made of, with the last varying fastest."""
        port = graph.action
        if port.is_discrete and isinstance(port.space, Box | None):
            raise UnsupportedError(
                f"The action is {port.type}, but the policy does not record how many choices there are.",
                "Leave out --engine, or extract a policy whose action is the arg-max of its scores.",
            )
        self._port = port
        self.low, self.high = (bound.ravel() for bound in _bounds(graph))
        own = tuple(map(int, self.high - self.low + 1)) if port.is_discrete else ()
        self.branches = branches or own
        """The number of choices in each branch. Empty for a continuous action."""
        self.is_split = self.branches != own
        if self.is_split and own != (math.prod(branches),):
            has = f"branches of {listed(own)}" if own[1:] else f"{own[0]} choices" if own else "no branches"
            raise OptionError(
                f"--branches {listed(branches)} make {math.prod(branches)} combinations, but the policy's "
                f"{'discrete' if own else 'continuous'} action has {has}.",
                "Give --branches only for one discrete action that stands for each of their combinations.",
            )
        self.width = len(self.branches) or port.type.size

    def notes(self) -> list[str]:
        port, notes = self._port, []
        if self.branches and self.low.any():
            notes.append(
                f"The policy counts its choices from {listed(map(int, self.low))}, and the file from 0."
            )
        if isinstance(port.space, MultiBinary):
            notes.append("Each bit of the action is a discrete action with two choices.")
        if sum(size > 1 for size in port.shape) > 1:
            notes.append(f"The action, of shape {list(port.shape)}, is given row by row.")
        if self.is_split:
            notes.append("The action is split with the last branch varying fastest, as by flatten_branched.")
        return notes

    def flatten(self, action: Value) -> Value:
        x = action.reshape(-1)
        if self.branches and self.low.any():
            x = x.cast("float32") - self.low
        if self.is_split:
            sizes = np.array(self.branches)
            # The half keeps each quotient away from a whole number, however a chip divides.
            x, spans = x.cast("float32") + 0.5, np.cumprod(sizes[::-1])[::-1]
            x = apply(ops.Floor, x / (spans // sizes)) - apply(ops.Floor, x / spans) * sizes
        return x.cast("int64") if self.branches else x

    def restore(self, rows: Array) -> Array:
        """The bundle's action for what an engine got."""
        if self.is_split:
            rows = rows @ (math.prod(self.branches) // np.cumprod(self.branches))[:, None]
        if self.branches:
            rows = (rows + self.low).astype(self._port.dtype)
        return rows.reshape(-1, *self._port.shape)


def _bounds(graph: Graph) -> tuple[Array, Array]:
    """The action's bounds. A traced or imported policy records none, but its last step may show them."""
    low, high = graph.action.bounds()
    last = graph.producers.get(graph.action.value)
    while isinstance(last, ops.Reshape):
        last = graph.producers.get(last.inputs[0])
    if isinstance(last, ops.Clip):
        lows, highs = (graph.tensors[name] for name in last.inputs[1:])
        return np.maximum(low, lows.min()), np.minimum(high, highs.max())
    return (np.maximum(low, -1), np.minimum(high, 1)) if isinstance(last, ops.Tanh) else (low, high)
