"""Finds the rows of a batch for which a graph has no result, such as those with an index out of range."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rebuild.errors import InputError
from rebuild.graph import ops, reference
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Type


class Domain(NamedTuple):
    answered: Array
    """For each row, whether the graph has a result."""
    out_of_range: Array
    """For each row, whether it is refused for an index. The only other cause is NaN."""
    problem: str
    """Why the first of the refused rows is refused."""


class _IndexOutOfRange(InputError):
    pass


def domain_of(graph: Graph, feeds: Sequence[Array]) -> Domain:
    rows = len(feeds[0])
    answered, out_of_range, problem = np.ones(rows, bool), np.zeros(rows, bool), ""
    if _refusal(graph, feeds):
        for row in range(rows):
            if error := _refusal(graph, [feed[row : row + 1] for feed in feeds]):
                answered[row], out_of_range[row] = False, isinstance(error, _IndexOutOfRange)
                problem = problem or error.problem
    return Domain(answered, out_of_range, problem)


def with_finite_results(graph: Graph, feeds: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """The rows on which no export may report a fault, and the graph's results for them."""
    try:
        results = reference.run(graph, feeds)
    except InputError:
        answered = domain_of(graph, feeds).answered
        feeds = [feed[answered] for feed in feeds]
        if not answered.any():
            return feeds, [np.zeros((0, *port.shape), port.dtype) for port in graph.outputs]
        results = reference.run(graph, feeds)
    finite = np.all([np.isfinite(result).reshape(len(result), -1).all(1) for result in results], 0)
    return [feed[finite] for feed in feeds], [result[finite] for result in results]


def _refusal(graph: Graph, feeds: Sequence[Array]) -> InputError | None:
    try:
        reference.evaluate(graph, feeds, step=_compute, only=())
    except InputError as error:
        return error
    return None


def _compute(node: ops.Op, operands: Sequence[Array], types: Sequence[Type], batch: int) -> Array:
    try:
        return reference.compute(node, operands, types, batch)
    except InputError as error:
        if isinstance(node, ops.Gather | ops.OneHot | ops.TakeAlong):
            raise _IndexOutOfRange(error.problem) from None
        raise
