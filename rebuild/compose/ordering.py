"""Sorting and searching, by comparing every element with every other."""

import math
from collections.abc import Sequence

import numpy as np

from rebuild.compose.arithmetic import at_most, choose, equal, less
from rebuild.errors import NoRule
from rebuild.graph import reference
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, constant

# The names of two stored tensors, by which a finished graph shows that it depends on how ties are broken.
_OPEN_TIES, _OPEN_ORDER = "open_ties", "open_order"


class Order:
    """Where the `count` smallest elements along `axis` lie. A later key decides ties, and then the position.

    `is_open` says that the library may put equal elements in any order.
    """

    def __init__(self, keys: Sequence[Value], axis: int, count: int, is_open: bool) -> None:
        shape = keys[0].shape or (1,)
        self._outer, self._size = math.prod(shape[: axis % len(shape)]), shape[axis]
        self._is_open = is_open and self._size > 1
        ahead = constant(np.tri(self._size, k=-1)[..., None], _OPEN_TIES if self._is_open else "")
        for key in reversed(keys):
            mine, others = key.reshape(self._outer, self._size, 1, -1), self._rows(key)
            ahead = less(others, mine) + equal(mine, others) * ahead
        self._chosen = equal(self._rows(ahead.sum(2)), np.arange(count).reshape(count, 1, 1))
        # NaN has no rank, and must not be lost.
        self._nan = self._rows(keys[0]).clip(0.0, 0.0).sum(2)

    def indices(self) -> Value:
        positions = constant(np.arange(self._size)[:, None], _OPEN_ORDER if self._is_open else "")
        return (self._chosen * positions).sum(2) + self._nan

    def of_key(self, key: Value) -> Value:
        return choose(self._chosen, self._rows(key), 0.0).sum(2) + self._nan

    def of_other(self, x: Value) -> Value:
        """The elements of x that lie where those of the keys do."""
        zero = constant(0.0, _OPEN_ORDER if self._is_open else "")
        return choose(self._chosen, self._rows(x), zero).sum(2) + self._nan

    def _rows(self, x: Value) -> Value:
        return x.reshape(self._outer, 1, self._size, -1)


def insertion_points(boundaries: Value, x: Value, right: bool) -> Value:
    """`searchsorted`. The boundaries are one sorted row, or one for each row of x."""
    if boundaries.array is not None and (boundaries.array[..., 1:] < boundaries.array[..., :-1]).any():
        raise NoRule("with boundaries that are not sorted")
    rows, x = boundaries.reshape(*boundaries.shape[:-1], 1, -1), x.reshape(*(x.shape or (1,)), 1)
    counts = (at_most(rows, x) if right else less(rows, x)).sum()
    # NaN lies in no bucket, and must not be lost.
    return counts + x.flatten(-2).clip(0.0, 0.0)


def has_open_order(graph: Graph) -> bool:
    return any(name.startswith(_OPEN_ORDER) for name in graph.tensors)


def open_ties(graph: Graph, feeds: Sequence[Array]) -> Array:
    """The rows in which the library is free to choose other indices."""
    tied = np.zeros(len(feeds[0]), bool)
    if has_open_order(graph):
        values = reference.evaluate(graph, feeds)
        for node in graph.nodes:
            if any(name.startswith(_OPEN_TIES) for name in node.inputs):
                tied |= values[node.name].reshape(len(tied), -1).any(1)
    return tied
