"""Varied inputs for a graph, with which an export or a traced policy is checked."""

import numpy as np

from rebuild.graph import ops
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Input

_WIDE = 1e4
"""A bound beyond this says nothing about where real observations lie."""


def sample_inputs(graph: Graph, rows: int, rng: np.random.Generator) -> list[Array]:
    """One batch for each input. Half of the rows are typical, most others span the space, the rest touch
    its bounds."""
    feeds = []
    for port in graph.inputs:
        edge = rows // 8
        wide = rows // 2 - edge
        parts = (
            typical(graph, port, rows - wide - edge, rng),
            across(port, wide, rng),
            at_bounds(port, edge, rng),
        )
        feeds.append(np.concatenate(parts))
    return feeds


def typical(graph: Graph, port: Input, rows: int, rng: np.random.Generator) -> Array:
    """Rows that the input's normaliser, if it has one, turns into standard normal numbers."""
    steps = _normaliser(graph, port.value)
    shifted = any(isinstance(step, ops.Add | ops.Sub) for step in steps)
    if port.role == "state" or (port.is_discrete and not shifted):
        return across(port, rows, rng)
    x = rng.standard_normal((rows, *graph.types[steps[-1].name if steps else port.value].shape))
    with np.errstate(all="ignore"):
        for step in reversed(steps):
            x = _undo(graph, step, x)
    return _fitted(port, np.nan_to_num(x, posinf=0, neginf=0))


def across(port: Input, rows: int, rng: np.random.Generator) -> Array:
    """Rows spread evenly over the space, or near zero where it is unbounded."""
    size = (rows, *port.shape)
    if port.role == "state":
        return rng.uniform(-1, 1, size).astype(np.float32)
    if port.role == "action_mask":
        return _some_allowed(rng.random(size))
    low, high = _finite_bounds(port)
    return _fitted(port, _whole(low, high, size, rng) if port.is_discrete else rng.uniform(low, high, size))


def at_bounds(port: Input, rows: int, rng: np.random.Generator) -> Array:
    """Rows in which every element is at one of its bounds."""
    if port.role in ("state", "action_mask"):
        return across(port, rows, rng)
    return _fitted(port, np.where(rng.random((rows, *port.shape)) < 0.5, *_finite_bounds(port)))


def _whole(low: Array, high: Array, size: tuple[int, ...], rng: np.random.Generator) -> Array:
    whole: Array = np.floor(rng.uniform(low, high + 1, size))
    return whole


def _some_allowed(chance: Array) -> Array:
    allowed: Array = (chance > 0.4) | (chance == chance.max(-1, keepdims=True))
    return allowed


def _finite_bounds(port: Input) -> tuple[Array, Array]:
    low, high = port.bounds()
    if port.dtype != "float32" and port.space is None and np.isinf(low).all():
        # Integers with no stated range may be indices, and 0 and 1 are the safest of those.
        return np.zeros(port.shape), np.ones(port.shape)
    centre = np.clip(0, low, high)
    return np.where(low < -_WIDE, centre - 3, low), np.where(high > _WIDE, centre + 3, high)


def _fitted(port: Input, x: Array) -> Array:
    inside: Array = np.clip(np.rint(x) if port.is_discrete else x, *port.bounds())
    with np.errstate(over="ignore", invalid="ignore"):
        return inside.astype(port.dtype)


def _normaliser(graph: Graph, name: str) -> list[ops.Op]:
    """The nodes that only move, shift and scale an input, as far as they follow one another."""
    steps: list[ops.Op] = []
    while len(graph.users[name]) == 1:
        (node,) = graph.users[name]
        scales = (
            isinstance(node, ops.Add | ops.Sub | ops.Mul | ops.Div)
            and node.inputs[1] in graph.tensors
            and graph.types[node.name].shape == graph.types[name].shape
        )
        if not (scales or isinstance(node, ops.Cast | ops.Reshape | ops.Transpose)):
            break
        steps.append(node)
        name = node.name
    return steps


def _undo(graph: Graph, step: ops.Op, x: Array) -> Array:
    if isinstance(step, ops.Transpose):
        return x.transpose(0, *(np.argsort(step.axes) + 1))
    if isinstance(step, ops.Cast | ops.Reshape):
        return x.reshape(len(x), *graph.types[step.inputs[0]].shape)
    inverse = {"add": np.subtract, "sub": np.add, "mul": np.divide, "div": np.multiply}[step.kind()]
    undone: Array = inverse(x, graph.tensors[step.inputs[1]])
    return undone
