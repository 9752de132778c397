"""Runs a graph in NumPy. Every export is checked against this."""

from collections.abc import Callable, Collection, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from rebuild.graph import ops
from rebuild.graph.formulas import formula_of, without_nan
from rebuild.graph.graph import Graph
from rebuild.graph.plan import Plan
from rebuild.graph.ports import Array, Type
from rebuild.graph.quiet import quietly

Disturb = Callable[[ops.Op, Array], Array]
"""From a node and its result to the result that later nodes get."""

_PLANS: WeakKeyDictionary[Graph, Plan] = WeakKeyDictionary()


def run(graph: Graph, feeds: Sequence[Array]) -> list[Array]:
    """The outputs for one batch. `feeds` has one array for each input, of its exact type.

    Each output is a new array.
    """
    if (plan := _PLANS.get(graph)) is None:
        plan = _PLANS[graph] = Plan(graph)
    return quietly(plan.run, feeds)


def evaluate(
    graph: Graph,
    feeds: Sequence[Array],
    disturb: Disturb = lambda node, result: result,
    step: Callable[[ops.Op, Sequence[Array], Sequence[Type], int], Array] | None = None,
    only: Collection[str] | None = None,
) -> dict[str, Array]:
    """Every value for one batch, by name. `step` replaces `compute`, and its results pass `disturb`.

    With `only`, any other value is freed after its last use.
    """
    values = {**graph.tensors, **{port.value: feed for port, feed in zip(graph.inputs, feeds, strict=True)}}
    for node in graph.nodes:
        for name in graph.nan_checks.get(node.name, ()):
            without_nan(values[name])
        operands = [values[name] for name in node.inputs]
        types = [graph.types[name] for name in node.inputs]
        values[node.name] = disturb(node, (step or compute)(node, operands, types, len(feeds[0])))
        for name in () if only is None else graph.last_read_by(node):
            if name not in (only or ()):
                del values[name]
    return values


def compute(node: ops.Op, operands: Sequence[Array], types: Sequence[Type], batch: int) -> Array:
    """One node's result. Operands have a batch axis unless their type is constant."""
    arguments = [*operands, batch] if isinstance(node, ops.Broadcast) else operands
    return quietly(formula_of(node, types), *arguments)


def portable(node: ops.Op, operands: Sequence[Array], types: Sequence[Type], batch: int) -> Array:
    """`compute` in double precision, rounded once, for numbers that go into a file.

    The last bits of a sum or of exp follow the processor and the BLAS, and this rounds them away. Plain
    arithmetic keeps its float32 result.
    """
    wide = [x.astype(np.float64) if x.dtype == np.float32 else x for x in operands]
    result = compute(node, wide, types, batch)
    with np.errstate(over="ignore"):
        return result.astype(np.float32) if result.dtype == np.float64 else result
