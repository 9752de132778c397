"""Sorting and searching."""

import math
from collections.abc import Sequence

import numpy as np

from rebuild.compose.arithmetic import at_most, choose, equal, less
from rebuild.errors import NoRule
from rebuild.graph import ops, reference
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, apply, constant, take_along

# The name of a stored tensor, by which a finished graph shows that it depends on how ties are broken.
_OPEN_ORDER = "open_order"

BREAK_TIES = "Use a stable sort, such as `argsort(stable=True)`, or add a small offset for each position."
TIES_NOTE = (
    "The policy uses the indices of a top-k or of a sort that is not stable. Where keys are equal, its "
    "library may break the tie in any way, and the export takes the first, so the action can differ on a "
    f"grid or with padded entries. {BREAK_TIES}"
)


class Order:
    """Where the `count` smallest elements along `axis` lie. A later key decides ties, and then the position.

    `is_open` says that the library may put equal elements in any order.
    """

    def __init__(self, keys: Sequence[Value], axis: int, count: int, is_open: bool) -> None:
        shape = keys[0].shape or (1,)
        self._outer, self._size = math.prod(shape[: axis % len(shape)]), shape[axis]
        self._is_open = is_open and self._size > 1
        # One stable pass for each key, the first key last. Each pass holds places in the result of the last.
        self._passes: list[Value] = []
        for at, key in reversed(list(enumerate(keys))):
            rows = self._moved(key, self._passes)
            scores = choose(equal(rows, rows), -rows, 0.0)
            self._passes.append(apply(ops.TopK, scores, axis=1, count=self._size if at else int(count)))
        # NaN has no rank, and must not be lost. It is no error yet, since a `where` may still discard it.
        first, *others = (self._moved(key, []).clip(0.0, 0.0).sum(1, keepdims=True) for key in keys)
        self._nan = sum(others, first)

    def indices(self) -> Value:
        first, *others = self._marked_passes()
        return self._moved(first.cast("float32"), others, first.shape[1]) + self._nan

    def of_key(self, key: Value) -> Value:
        return self._moved(key, self._passes) + self._nan

    def of_other(self, x: Value) -> Value:
        """The elements of x that lie where those of the keys do."""
        return self._moved(x, self._marked_passes()) + self._nan

    def _marked_passes(self) -> list[Value]:
        *earlier, last = self._passes
        if self._is_open:
            last = last.cast("float32").clip(constant(0.0, _OPEN_ORDER), np.inf).cast("int64")
        return [*earlier, last]

    def _moved(self, x: Value, passes: Sequence[Value], size: int = 0) -> Value:
        x = x.reshape(self._outer, size or self._size, -1)
        for places in passes:
            x = take_along(x, places, 1)
        return x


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
            if any(name.startswith(_OPEN_ORDER) for name in node.inputs):
                while not isinstance(node, ops.TopK):
                    node = graph.producers[node.inputs[0]]
                # The first that is left out may tie with the last that is taken.
                best = np.sort(np.moveaxis(values[node.inputs[0]], node.axis + 1, -1))[..., -node.count - 1 :]
                tied |= (best[..., 1:] == best[..., :-1]).reshape(len(tied), -1).any(1)
    return tied
