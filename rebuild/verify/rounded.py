"""Judges a bundle whose weights were rounded, which is not meant to give exactly the reference's actions."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from rebuild.checking.actors import Episode, actor_of, play
from rebuild.checking.agreement import TOLERANCE, Agreement, any_in_row, scaled_errors
from rebuild.checking.float16 import out_of_reach
from rebuild.graph import reference
from rebuild.graph.graph import Graph
from rebuild.graph.ports import ACTION, Array

NOTE = (
    "The bundle's large weights were rounded to float16. Exports are held to the bundle, at the usual "
    "tolerance."
)
LIMIT = (
    "A fault that moves the actions no more than the rounding does cannot be seen here. To rule one out, "
    "verify a bundle that was extracted without --weights."
)
NO_RETURNS = "Only returns show whether the rounding does harm: pass --against CHECKPOINT with --env ID."

_FAR = 0.05
"""A row that differs by this much, on the scale of the tolerance, is no evidence for the bundle."""
_STANDARD_ERRORS, _SHARE = 3, 0.02
"""A loss of return counts if it is past both: this many standard errors, and this share of the return."""


def within_rounding(
    graph: Graph, rounded: Sequence[str], episodes: Sequence[Episode], feeds: Sequence[Array], got: Array,
    expected: Array,
) -> Agreement:  # fmt: skip
    """How `got`, the bundle's actions in these episodes, compare with the reference's."""

    def act(trial: Graph, rows: Array) -> Array:
        if graph.state:
            return play(actor_of(trial), episodes)[ACTION][rows]
        return reference.run(trial, [feed[rows] for feed in feeds])[0]

    errors = scaled_errors(graph.action, got, expected)
    differs, beyond = errors > TOLERANCE, out_of_reach(graph, rounded, act, got, expected)
    wrong, far, moved = map(any_in_row, (beyond, errors > _FAR, differs))
    first = tuple(np.argwhere(beyond)[0].tolist()) if wrong.any() else ()
    counts = int(wrong.sum()), int((far & ~wrong).sum())
    return Agreement(ACTION, len(got), float(errors.max()), *counts, first, int((moved & ~wrong).sum()))


def paired_returns(ours: Sequence[float], theirs: Sequence[float]) -> tuple[str, bool]:
    """The difference on the same seeds in words, and whether it is clearly a loss."""
    gains = np.subtract(ours, theirs)
    gain, error = float(gains.mean()), float(gains.std(ddof=1)) / math.sqrt(len(gains))
    usual = statistics.fmean(theirs)
    text = (
        f"On the same {len(gains)} seeds, the bundle's return less the library's is {gain:+.4g} on average, "
        f"with a standard error of {error:.2g}. The library's mean return is {usual:.6g}."
    )
    return text, not -gain <= max(_STANDARD_ERRORS * error, _SHARE * abs(usual))
