"""A recurrent policy can be chaotic: then rounding in its state grows until no two runtimes agree."""

from collections.abc import Sequence

import numpy as np

from rebuild.checking.actors import Episode
from rebuild.checking.agreement import TOLERANCE, rounding
from rebuild.graph import reference
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array

_RUNS = 2
_ADRIFT = TOLERANCE / 10
"""Below the tolerance, since another runtime's rounding may have grown further than ours."""


def drifted_rows(graph: Graph, episodes: Sequence[Episode]) -> Array:
    """For each row of each step, whether rounding has carried the state away by then."""
    port, disturb, rows = graph.outputs[-1], rounding(1), []
    for episode in episodes:
        exact = np.zeros((len(episode[0][0]), *port.shape), np.float32)
        rounded, adrift = [exact] * _RUNS, np.zeros(len(exact), bool)
        for step in episode:
            rows.append(adrift)
            exact = reference.evaluate(graph, [*step, exact])[port.value]
            rounded = [reference.evaluate(graph, [*step, state], disturb)[port.value] for state in rounded]
            apart = np.abs(np.subtract(rounded, exact)).max((0, 2))
            adrift = adrift | (apart > _ADRIFT * np.abs(exact).max(1, initial=1))
    return np.concatenate(rows)
