"""Varied inputs for a graph, with which an export or a traced policy is checked."""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np

from rebuild.checking.agreement import TOLERANCE, UNBOUNDED, informative_rows, saturated, scaled_errors
from rebuild.errors import InputError
from rebuild.graph import ops, reference
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Input

_WIDE = 1e4
"""Within a bound beyond this, real observations may be of any magnitude."""
_FURTHEST = 1e9
"""Samples go no further from zero, or from the bound nearest to it, so that their squares stay finite."""

ENOUGH = 4
"""With fewer telling rows, a comparison is too easily passed by a wrong policy."""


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


def with_informative_rows(graph: Graph, feeds: Sequence[Array], rng: np.random.Generator) -> list[Array]:
    """`feeds`, and more rows if the action is saturated or the same on nearly all of these."""
    feeds, rows = list(feeds), len(feeds[0])
    actions = reference.run(graph, feeds)[0]
    draws: list[Callable[[Input], Array]] = [
        lambda port: typical(graph, port, rows, rng, 10 ** rng.uniform(-3, 1.5, rows)),
        lambda port: in_patches(port, rows, rng),
        lambda port: near_zero(port, rows, rng),
    ]
    for draw in draws * 2:
        if informative_rows(graph.action, actions).sum() >= ENOUGH:
            break
        more = [draw(port) for port in graph.inputs]
        # The policy need not be defined everywhere.
        with contextlib.suppress(InputError):
            joined = np.concatenate([actions, reference.run(graph, more)[0]])
            found = np.flatnonzero(informative_rows(graph.action, joined)[len(actions) :])[: 2 * ENOUGH]
            feeds = [np.concatenate([feed, new[found]]) for feed, new in zip(feeds, more, strict=True)]
            actions = np.concatenate([actions, joined[len(actions) + found]])
    return feeds


def telling_rows(graph: Graph, feeds: Sequence[Array], actions: Array) -> Array:
    """The rows whose continuous action is evidence by itself, since it follows the observation closely.

    An action at a limit does not, nor that of a network which is dead, nor that for an observation of zeros.
    """
    port = graph.action
    # The elements move unevenly, since a layer norm would undo one factor for all.
    moved = [
        _fitted(given, x * np.resize([0.9, 1.1], given.shape)) if given in graph.observations else x
        for given, x in zip(graph.inputs, feeds, strict=True)
    ]
    with contextlib.suppress(InputError):
        if not port.is_discrete:
            errors = scaled_errors(port, reference.run(graph, moved)[0], actions).reshape(len(actions), -1)
            return np.asarray((errors > 10 * TOLERANCE).any(1) & ~saturated(port, actions, None))
    return np.zeros(len(actions), bool)


def typical(
    graph: Graph, port: Input, rows: int, rng: np.random.Generator, spread: Array | float = 1.0
) -> Array:
    """Rows that the input's normaliser, if it has one, turns into normal numbers, with a spread for each."""
    steps = _normaliser(graph, port.value)
    shifted = any(isinstance(step, ops.Add | ops.Sub) for step in steps)
    if port.role == "state" or (port.is_discrete and not shifted):
        return across(port, rows, rng)
    x = rng.standard_normal((rows, *graph.types[steps[-1].name if steps else port.value].shape))
    # Two more rows show where the bulk of them lies.
    x = np.concatenate([(x.T * spread).T, np.ones((1, *x.shape[1:])), -np.ones((1, *x.shape[1:]))])
    with np.errstate(all="ignore"):
        for step in reversed(steps):
            x = _undo(graph, step, x)
    x, (low, high) = np.nan_to_num(x, posinf=0, neginf=0), port.bounds()
    # Clipping would leave such an element at one bound in nearly every row.
    is_outside = (x[rows:].max(0) <= low) | (x[rows:].min(0) >= high)
    inside = _fitted(port, x[:rows])
    return np.where(is_outside, across(port, rows, rng), inside) if is_outside.any() else inside


def across(port: Input, rows: int, rng: np.random.Generator) -> Array:
    """Rows spread evenly over the space, or near zero where it is unbounded."""
    size = (rows, *port.shape)
    if port.role == "state":
        return rng.uniform(-1, 1, size).astype(np.float32)
    if port.role == "action_mask":
        chance = rng.random(size)
        return np.asarray((chance > 0.4) | (chance == chance.max(-1, keepdims=True)))
    low, high = _finite_bounds(port)
    if (is_wide := high - low > _WIDE).any():
        # About half of the rows span the space, and the others a part of it of any magnitude.
        share = np.minimum(rng.uniform(0, 2, _for_each_row(port, rows)), 1)
        reach = np.where(is_wide, 3 * (np.maximum(high - low, 3) / 3) ** share, np.inf)
        low, high = np.maximum(low, _centre(port) - reach), np.minimum(high, _centre(port) + reach)
    if port.is_discrete:
        return _fitted(port, np.floor(rng.uniform(low, high + 1, size)))
    return _fitted(port, rng.uniform(low, high, size))


def at_bounds(port: Input, rows: int, rng: np.random.Generator) -> Array:
    """Rows in which every element is at one of its bounds."""
    if port.role in ("state", "action_mask"):
        return across(port, rows, rng)
    return _fitted(port, np.where(rng.random((rows, *port.shape)) < 0.5, *_finite_bounds(port)))


def near_zero(port: Input, rows: int, rng: np.random.Generator) -> Array:
    """Rows of many sizes, down to very small. A policy that saturates on all others may not on these."""
    drawn, centre = across(port, rows, rng), _centre(port)
    if port.role == "action_mask":
        return drawn
    shrunk = centre + (drawn - centre) * 10 ** rng.uniform(-3, 0, _for_each_row(port, rows))
    # Rounded at random, so that a few pixels stay lit in the darkest image.
    whole: Array = np.floor(shrunk + rng.random(shrunk.shape)) if port.is_discrete else shrunk
    return whole.astype(port.dtype)


def in_patches(port: Input, rows: int, rng: np.random.Generator) -> Array:
    """Rows with one level in a block and another around it. To a network, all images of noise look alike."""
    if port.role in ("state", "action_mask"):
        return across(port, rows, rng)
    each, in_block = _for_each_row(port, rows), np.ones((rows, *port.shape), bool)
    for size, place in zip(port.shape, np.indices(port.shape, sparse=True), strict=True):
        in_block &= (place + rng.integers(size, size=each)) % size <= rng.integers(size, size=each)
    low, high = _finite_bounds(port)
    level = np.where(in_block, rng.random(each), rng.random(each))
    return _fitted(port, low + (high - low) * level)


def rounded(graph: Graph, port: Input, feed: Array, rng: np.random.Generator) -> Array:
    """The rows of `feed` as whole numbers, halves, tenths or hundredths, some of them scaled up first.

    A few elements are the policy's own thresholds and divisors instead, or multiples of them.
    """
    if port.is_discrete:
        return feed
    each = _for_each_row(port, len(feed))
    parts = rng.choice([1, 1, 2, 10, 10, 100], each)
    x = np.rint(feed * rng.choice([1.0, 1.0, 4.0], each) * parts) / parts
    tests = (node for node in graph.nodes if isinstance(node, ops.Comparison | ops.Fmod | ops.Div))
    names = (name for node in tests for name in node.inputs if name in graph.tensors)
    stored = [graph.tensors[name].ravel()[:16] for name in names]
    # By way of text, so that 3 times 0.1 is the 0.3 that a person would write.
    marks = np.unique(np.concatenate([np.ones(1, np.float32), *stored])).astype(str)
    usable = [mark for mark in map(float, marks) if 1 / _WIDE < abs(mark) < _WIDE]
    multiples = rng.choice(usable, x.shape) * rng.choice([1, 1, 1, -1, 2, 3, 5, 10], x.shape)
    return _fitted(port, np.where(rng.random(x.shape) < 0.3, multiples, x))


def levelled(port: Input, feed: Array, rng: np.random.Generator) -> Array:
    """The rows of `feed` with some or all elements at one level: zero of either sign, or one of their own."""
    if port.role == "action_mask":
        return feed
    rows, each = np.arange(len(feed)), _for_each_row(port, len(feed))
    own = feed.reshape(len(feed), -1)[:, 0].astype(np.float64)
    levels = np.choose(rows % 4, [0.0, own, -0.0, own]).reshape(each)
    shares = np.where(rows < 4, 1, rng.uniform(0.2, 1.2, len(feed))).reshape(each)
    return _fitted(port, np.where(rng.random(feed.shape) < shares, levels, feed))


def as_written(feed: Array) -> Array:
    """The feed for code that takes float64, which should get its own round 0.1 and not float32's."""
    return feed.astype(str).astype(np.float64) if feed.dtype == np.float32 else feed


def _for_each_row(port: Input, rows: int) -> tuple[int, ...]:
    return (rows, *[1] * len(port.shape))


def _centre(port: Input) -> Array:
    return np.asarray(np.clip(0, *port.bounds()))


def _finite_bounds(port: Input) -> tuple[Array, Array]:
    low, high = port.bounds()
    if port.dtype != "float32" and port.space is None and np.isinf(low).all():
        # Integers with no stated range may be indices, and 0 and 1 are the safest of those.
        return np.zeros(port.shape), np.ones(port.shape)
    # The limits of an integer type stand for no bound too.
    none, centre = UNBOUNDED if port.dtype == "float32" else 2**31 - 1, _centre(port)
    near = np.maximum(np.abs(centre), 3)
    far = np.maximum(near, _FURTHEST)
    return (
        np.where(low <= -none, centre - near, np.maximum(low, centre - far)),
        np.where(high >= none, centre + near, np.minimum(high, centre + far)),
    )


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
    return np.asarray(inverse(x, graph.tensors[step.inputs[1]]))
