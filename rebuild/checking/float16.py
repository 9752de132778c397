"""What rounding a policy's weights to float16 did to its actions, and what it can have done."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from rebuild.checking.actors import actor_of, play
from rebuild.checking.agreement import TOLERANCE, any_in_row, informative_rows, scaled_errors
from rebuild.checking.samples import sample_inputs, with_informative_rows
from rebuild.errors import InputError
from rebuild.graph.graph import Graph
from rebuild.graph.ports import ACTION, Array

_ROWS, _FEWEST_ROWS, _ELEMENTS, _STEPS = 256, 32, 1 << 24, 16
_PAIRS, _GAIN = 64, 2.5
"""Together, the trials reach about six standard deviations of the error that rounding gives an action."""

_NO_PROOF = (
    "Made-up observations can hide a loss, since a policy is most sensitive on those of its own episodes: "
    "only returns show it."
)


def movement(exact: Graph, rounded: Graph) -> str:
    """How far the actions moved, in words. The last digits vary by machine, so no bundle may hold them."""
    rng, port = np.random.default_rng(0), exact.action
    rows = min(max(_ELEMENTS // exact.elements, _FEWEST_ROWS), _ROWS)
    try:
        feeds = with_informative_rows(exact, sample_inputs(exact, rows, rng), rng)
        # A state carries its error from step to step.
        steps = [[np.roll(x, by, 0) for x in feeds[:-1]] for by in range(_STEPS)] if exact.state else [feeds]
        before, after = (play(actor_of(graph), [steps])[ACTION] for graph in (exact, rounded))
    except InputError:
        return "The policy has no action for made-up observations, so how far the actions moved is unknown."
    if not (telling := informative_rows(port, before)).any():
        found = f"the action was the same, or at its bounds, on all {len(before)} made-up observations"
        return f"How far the actions moved is unknown: {found}. {_NO_PROOF}"
    if port.is_discrete:
        changed = any_in_row(before != after).sum()
        return f"Rounding changed the action on {changed} of {len(before)} made-up observations. {_NO_PROOF}"
    gaps = np.abs(before - after).reshape(len(before), -1).max(1)
    return (
        f"Rounding moved the action by up to {np.fmax.reduce(gaps):.1e} on {len(before)} made-up "
        f"observations, and by {np.nanmean(gaps[telling]):.1e} on average over the {telling.sum()} on which "
        f"it varies within its bounds. {_NO_PROOF}"
    )


def out_of_reach(
    graph: Graph, rounded: Sequence[str], act: Callable[[Graph, Array], Array], got: Array, expected: Array
) -> Array:
    """The elements of `expected` that no weights which round to the graph's are likely to give.

    `got` is the graph's own action, and `act` gives another graph's for the rows of a mask.
    """
    port, low, high = graph.action, got.copy(), got.copy()
    beyond: Array = scaled_errors(port, got, expected) > TOLERANCE
    for trial in _trials(graph, rounded):
        if not (rows := any_in_row(beyond)).any():
            break
        with contextlib.suppress(InputError):
            actions = act(trial, rows)
            low[rows], high[rows] = np.fmin(low[rows], actions), np.fmax(high[rows], actions)
            if port.is_discrete:
                beyond[rows] &= actions != expected[rows]
            else:
                nearest = np.clip(np.nan_to_num(expected), low, high)
                beyond &= scaled_errors(port, nearest, expected) > TOLERANCE
    return beyond


def _trials(graph: Graph, rounded: Sequence[str]) -> Iterator[Graph]:
    """The graph with each rounded weight moved at random, further than rounding did, then the other way."""
    rng = np.random.default_rng(0)
    with np.errstate(over="ignore"):
        gaps = {name: np.spacing(np.abs(graph.tensors[name]).astype(np.float16)) for name in rounded}
    # The largest float16 has no neighbour above it.
    spans = {name: _GAIN * np.minimum(gap, 32).astype(np.float32) for name, gap in gaps.items()}
    for _ in range(_PAIRS):
        moves = {name: (rng.random(span.shape, np.float32) - 0.5) * span for name, span in spans.items()}
        for sign in (1, -1):
            moved = {name: graph.tensors[name] + sign * move for name, move in moves.items()}
            yield replace(graph, tensors={**graph.tensors, **moved})
