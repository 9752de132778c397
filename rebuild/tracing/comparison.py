"""Compares a graph with the live object that it came from, on inputs that neither has seen."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from rebuild.bundle import Bundle
from rebuild.errors import CheckpointError, InputError, UnsupportedError
from rebuild.graph import agreement, reference
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Input, Output
from rebuild.graph.samples import ENOUGH, sample_inputs, with_telling_rows
from rebuild.readers import refusing_surprises
from rebuild.tracing.refusals import running_their_code

Oracle = Callable[[Sequence[Array]], Mapping[str, Array]]
"""The live object's outputs by name, for one batch of each of the graph's inputs."""

_MOST_ELEMENTS = 1 << 25
_STEPS = 4
_REAL_EXAMPLE = "Check its weights, and give a real observation as the example."
_CAUSES = (
    "Look for a step that a trace cannot see or float32 cannot follow: randomness, a change from "
    "call to call, an overridden predict, or float64."
)
_PROVES_LITTLE = (
    "The action was the same, or at its bounds, on nearly every input that was tried, so the comparison "
    "with the live policy shows little. Compare the two on real observations."
)


def check(graph: Graph, oracle: Oracle, rows: int, examples: Sequence[Array] = ()) -> bool:
    """Refuse the policy unless they agree, and tell whether a wrong graph would have been likely to fail.

    `examples` are the user's batches of one, for the first inputs.
    """
    return _tells(graph, _compare(graph, oracle, _inputs(graph, rows, examples))[0])


def check_episode(graph: Graph, oracle: Oracle, rows: int) -> bool:
    """The same over the first steps of an episode, for an oracle that keeps its own state."""
    if graph.state is None:
        return check(graph, oracle, rows)
    feeds, actions = _inputs(graph, rows, ()), []
    state = np.zeros_like(feeds.pop())
    for step in range(_STEPS):
        action, *_, state = _compare(graph, oracle, [*(np.roll(feed, step, 0) for feed in feeds), state])
        actions.append(action)
    return _tells(graph, np.concatenate(actions))


def read_or_trace(
    read: Callable[[], Bundle], trace: Callable[[], Bundle], check: Callable[[Graph], bool]
) -> Bundle:
    """What a file reader makes of the policy if that is shown to act like the live one, and else its trace.

    A reader goes by the names of classes, so only the comparison ties its graph to the code that runs.
    """
    with contextlib.suppress(UnsupportedError, CheckpointError):
        with refusing_surprises(Path()):
            bundle = read()
        if check(bundle.graph):
            return bundle
    return checked(trace(), check)


def checked(traced: Bundle, check: Callable[[Graph], bool]) -> Bundle:
    return traced if check(traced.graph) else replace(traced, notes=(*traced.notes, _PROVES_LITTLE))


def _tells(graph: Graph, actions: Array) -> bool:
    return bool(agreement.telling(graph.action, actions).sum() >= ENOUGH)


def _compare(graph: Graph, oracle: Oracle, feeds: list[Array]) -> list[Array]:
    """Compare each output that the oracle has, and give the graph's own."""
    with running_their_code("It must take any observation of the right shape and type."):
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
    result = agreement.compare(graph, feeds, port, got, theirs if is_fraction else theirs.astype(got.dtype))
    if not result.holds:
        differing = f"{result.wrong + result.near_ties} of {result.rows} fresh inputs"
        raise UnsupportedError(f"The rebuilt {port.name} differs from the live one on {differing}.", _CAUSES)


def _inputs(graph: Graph, rows: int, examples: Sequence[Array]) -> list[Array]:
    rng = np.random.default_rng(0)
    work = sum(kind.size for kind in graph.types.values() if not kind.constant)
    feeds = sample_inputs(graph, max(16, min(rows, _MOST_ELEMENTS // work)), rng)
    for port, feed in zip(graph.inputs, feeds, strict=True):
        if port.space is None and not port.is_discrete:
            # Rows at made-up bounds are full of ties, which a library may break in any order.
            feed *= rng.uniform(0.9, 1, feed.shape)
    for port, feed, example in zip(graph.inputs, feeds, examples, strict=False):
        # With no space to go by, only the example shows where real observations lie.
        feed[::2] = _around(port, example.reshape(port.shape), len(feed[::2]), rng)
    return with_telling_rows(graph, _answerable(graph, feeds), rng)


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

    def problem(rows: slice) -> str:
        try:
            reference.run(graph, [feed[rows] for feed in feeds])
        except InputError as error:
            return error.problem
        return ""

    if not (cause := problem(slice(None))):
        return feeds
    kept = [row for row in range(len(feeds[0])) if not problem(slice(row, row + 1))]
    if len(kept) < 4:
        raise UnsupportedError(
            f"The policy has no action for the inputs that it was to be checked on. {cause}",
            _REAL_EXAMPLE,
        )
    return [feed[kept] for feed in feeds]
