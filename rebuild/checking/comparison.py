"""Compares a graph with the live object that it came from, on inputs that neither has seen."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from rebuild.checking import agreement, jumps
from rebuild.checking.samples import ENOUGH, levelled, rounded, sample_inputs, with_informative_rows
from rebuild.compose import ordering
from rebuild.errors import InputError, UnsupportedError, blaming
from rebuild.graph import reference
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Input, Output

Oracle = Callable[[Sequence[Array]], Mapping[str, Array]]
"""The live object's outputs by name, for one batch of each of the graph's inputs."""

_MOST_ELEMENTS = 1 << 25
_STEPS = 4
_REAL_EXAMPLE = "Check its weights, and give a real observation as the example."
_CAUSES = (
    "Look for a step that a trace cannot see or float32 cannot follow: randomness, a change from "
    "call to call, an overridden predict, or float64."
)
_AT_A_JUMP = (
    "Such inputs lie right at a jump of `//`, `%`, `floor` or a comparison, where float64 or a fused step "
    "such as `lerp` can fall on the other side. Use plain float32, or move the jump off the round numbers."
)
BREAK_TIES = "Use a stable sort, such as `argsort(stable=True)`, or add a small offset for each position."


def check(graph: Graph, oracle: Oracle, rows: int, examples: Sequence[Array] = ()) -> bool:
    """Refuse the policy unless they agree, and tell whether a wrong graph would have been likely to fail.

    `examples` are the user's batches of one, for the first inputs.
    """
    feeds = _inputs(graph, rows, examples)
    actions = _compare(graph, oracle, feeds)[0]

    def in_their_precision(batch: Sequence[Array]) -> Mapping[str, Array]:
        # Code that takes float64 gets its own 0.1, not float32's.
        wide = {at for at, example in enumerate(examples) if example.dtype == np.float64}
        return oracle([x.astype(str).astype(np.float64) if at in wide else x for at, x in enumerate(batch)])

    for batch in _round_batches(graph, feeds):
        _compare_at_jumps(graph, in_their_precision, batch)
    return _is_informative(graph, actions)


def check_episode(graph: Graph, oracle: Oracle, rows: int) -> bool:
    """The same over the first steps of an episode, for an oracle that keeps its own state."""
    if graph.state is None:
        return check(graph, oracle, rows)
    feeds, actions = _inputs(graph, rows, ()), []
    state = np.zeros_like(feeds.pop())
    for step in range(_STEPS):
        action, *_, state = _compare(graph, oracle, [*(np.roll(feed, step, 0) for feed in feeds), state])
        actions.append(action)
    # A jump that falls the other way leaves the two in different states, so this is the last step.
    plain, level = _round_batches(graph, [*feeds, state], keep_state=True)
    half = len(state) // 2
    mixed = [np.concatenate([a[:half], b[half:]]) for a, b in zip(level, plain, strict=True)]
    _compare_at_jumps(graph, oracle, mixed, once=True)
    return _is_informative(graph, np.concatenate(actions))


def _is_informative(graph: Graph, actions: Array) -> bool:
    return bool(agreement.informative_rows(graph.action, actions).sum() >= ENOUGH)


def _compare(graph: Graph, oracle: Oracle, feeds: list[Array]) -> list[Array]:
    """Compare each output that the oracle has, and give the graph's own."""
    advice = "It must take any observation of the right shape and type."
    with blaming(UnsupportedError, "The policy failed when it was called", advice):
        expected = oracle([feed.copy() for feed in feeds])
    results = reference.run(graph, feeds)
    for port, got in zip(graph.outputs, results, strict=True):
        if port.name in expected:
            _compare_output(graph, feeds, port, got, np.asarray(expected[port.name]))
    return results


def _compare_output(graph: Graph, feeds: list[Array], port: Output, got: Array, theirs: Array) -> None:
    if theirs.size != got.size:
        raise UnsupportedError(f"The rebuilt {port.name} has another size than the live policy's.", _CAUSES)
    if not np.isfinite(theirs).any():
        problem = f"The live policy's {port.name} is NaN or infinite for every input that was tried."
        raise UnsupportedError(problem, _REAL_EXAMPLE)
    theirs = theirs.reshape(got.shape)
    # A fraction must not be rounded into agreement with an index.
    is_fraction = port.dtype == "int64" and (theirs % 1).any()
    theirs = theirs if is_fraction else theirs.astype(got.dtype)
    result = agreement.compare(graph, feeds, port, got, theirs)
    if result.holds:
        return
    problem = f"The rebuilt {port.name} differs from the live one on "
    problem += f"{result.wrong + result.near_ties} of {result.rows} fresh inputs."
    untied = ~ordering.open_ties(graph, feeds)
    if untied.sum() < ENOUGH and not untied.all():
        raise UnsupportedError(f"{problem} Its top-k or sort has ties, whose order is open.", BREAK_TIES)
    if not agreement.compare(graph, [x[untied] for x in feeds], port, got[untied], theirs[untied]).holds:
        raise UnsupportedError(problem, _CAUSES)


def _round_batches(graph: Graph, feeds: Sequence[Array], keep_state: bool = False) -> list[list[Array]]:
    """Batches like `feeds`: of round numbers, and of those with zeros and equal elements."""
    rng = np.random.default_rng(1)

    def changed(change: Callable[..., Array], batch: Sequence[Array]) -> list[Array]:
        pairs = zip(graph.inputs, batch, strict=True)
        new = [x if keep_state and port.role == "state" else change(port, x, rng) for port, x in pairs]
        for row in _unanswerable(graph, new):
            for mine, old in zip(new, feeds, strict=True):
                mine[row] = old[row]
        return new

    plain, other = (changed(functools.partial(rounded, graph), feeds) for _ in range(2))
    return [plain, changed(levelled, other)]


def _compare_at_jumps(graph: Graph, oracle: Oracle, feeds: list[Array], once: bool = False) -> None:
    """`once` is for an oracle that keeps a state, and so cannot be asked again."""
    wrong = _jumping_rows(graph, oracle, feeds)
    if wrong.any() and "jax" in sys.modules and not once:
        # Compiled code fuses and reorders arithmetic. Step by step, JAX rounds as it is written.
        with sys.modules["jax"].disable_jit():
            wrong &= _jumping_rows(graph, oracle, feeds)
    if wrong.any():
        first = feeds[0][wrong.argmax()].ravel()
        shown = np.array2string(first, separator=", ", threshold=8, formatter={"all": str})
        raise UnsupportedError(
            f"The rebuilt policy differs from the live one on {wrong.sum()} of {len(wrong)} inputs with "
            f"round, equal or zero elements, such as {shown}.",
            _AT_A_JUMP,
        )


def _jumping_rows(graph: Graph, oracle: Oracle, feeds: list[Array]) -> Array:
    wrong = np.zeros(len(feeds[0]), bool)
    try:
        with np.errstate(all="ignore"):
            expected = oracle([feed.copy() for feed in feeds])
    except Exception:
        # It has answered other inputs, and is free to reject these.
        return wrong
    for port, got in zip(graph.outputs, reference.run(graph, feeds), strict=True):
        if port.name in expected:
            wrong |= jumps.unexplained(graph, feeds, port, got, np.reshape(expected[port.name], got.shape))
    return wrong & ~ordering.open_ties(graph, feeds)


def _inputs(graph: Graph, rows: int, examples: Sequence[Array]) -> list[Array]:
    rng = np.random.default_rng(0)
    feeds = sample_inputs(graph, max(16, min(rows, _MOST_ELEMENTS // graph.elements)), rng)
    for port, feed in zip(graph.inputs, feeds, strict=True):
        if port.space is None and not port.is_discrete:
            # Rows at made-up bounds are full of ties, which a library may break in any order.
            feed *= rng.uniform(0.9, 1, feed.shape)
    for port, feed, example in zip(graph.inputs, feeds, examples, strict=False):
        # With no space to go by, only the example shows where real observations lie.
        feed[::2] = _around(port, example.reshape(port.shape), len(feed[::2]), rng)
    return with_informative_rows(graph, _answerable(graph, feeds), rng)


def _around(port: Input, example: Array, rows: int, rng: np.random.Generator) -> Array:
    """The example itself, then rows in which more and more of its elements are changed."""
    shape, axes = (rows, *port.shape), (rows, *(1,) * len(port.shape))
    changed: Array
    if port.is_discrete:
        changed = rng.integers(min(int(example.min()), 0), int(example.max()) + 1, shape)
    else:
        changed = example * rng.uniform(0.5, 1.5, shape) + 0.1 * rng.standard_normal(shape)
    return np.where(rng.random(shape) < np.linspace(0, 1, rows).reshape(axes), changed, example)


def _answerable(graph: Graph, feeds: list[Array]) -> list[Array]:
    """Without the rows that lie outside what the policy is defined for, such as an index out of range."""
    causes = _unanswerable(graph, feeds)
    kept = [row for row in range(len(feeds[0])) if row not in causes]
    if len(kept) < 4:
        raise UnsupportedError(
            f"The policy has no action for the inputs that it was to be checked on. {causes[min(causes)]}",
            _REAL_EXAMPLE,
        )
    return [feed[kept] for feed in feeds]


def _unanswerable(graph: Graph, feeds: list[Array]) -> dict[int, str]:
    """The rows that the graph refuses, each with the reason."""

    def problem(rows: slice) -> str:
        try:
            reference.run(graph, [feed[rows] for feed in feeds])
        except InputError as error:
            return error.problem
        return ""

    doubted = range(len(feeds[0])) if problem(slice(None)) else ()
    return {row: cause for row in doubted if (cause := problem(slice(row, row + 1)))}
