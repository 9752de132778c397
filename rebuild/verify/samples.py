"""The samples of observations on which `verify` compares, each arranged in episodes."""

from collections.abc import Callable, Iterator

import numpy as np

from rebuild.checking import jumps, samples
from rebuild.checking.actors import Episode
from rebuild.checking.domain import with_finite_results
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Input

_MOST_ROWS, _FEWEST_ROWS = 256, 32
_ELEMENTS = 1 << 20
"""Large images get fewer rows, so that a sample holds about this many numbers."""

_LANES = 4

FAR_OUT = "far out"
"""A sample that shows a clip of the observation, which exporters often leave out."""

ROUND = "round"
"""A sample of round, whole, equal and zero numbers, which lie at the jumps of `floor` and comparisons."""

Draw = Callable[[Input, int, np.random.Generator], Array]


def draw_samples(
    graph: Graph, with_noise: bool = True, far_out: bool = False
) -> Iterator[tuple[str, list[Episode]]]:
    """Named samples, which are the same on every run."""
    draws: dict[str, Draw] = {
        "typical": lambda port, rows, rng: samples.typical(graph, port, rows, rng),
        "across the space": samples.across,
        "at the bounds": samples.at_bounds,
        "near zero": samples.near_zero,
        "in patches": samples.in_patches,
    }
    if far_out:
        draws[FAR_OUT] = lambda port, rows, rng: samples.typical(
            graph, port, rows, rng, 10 ** rng.uniform(0.5, 2.3, rows)
        )
    ports = [port for port in graph.inputs if port.role != "state"]
    rows, rng = _rows(graph), np.random.default_rng(0)

    def feed(draw: Draw, port: Input, lanes: int) -> Array:
        drawn = draw(port, lanes, rng)
        return np.zeros_like(drawn) if port.role == "noise" and not with_noise else drawn

    for name, draw in draws.items():
        episodes = [
            [[feed(draw, port, lanes) for port in ports] for _ in range(steps)]
            for steps, lanes in _arrangement(rows, recurrent=graph.state is not None)
        ]
        yield name, episodes


def draw_round(graph: Graph, with_noise: bool) -> list[Episode]:
    """Round inputs for only one step, since a jump that falls the other way would leave the states apart.

    Zeros lead many policies to NaN, and such rows are left out. If no row is left, there is no episode.
    """
    rows = _rows(graph) // (_LANES if graph.state else 1)
    drawn = jumps.round_batch(graph, samples.sample_inputs(graph, rows, np.random.default_rng(0)))
    zeroed = ("state",) if with_noise else ("state", "noise")
    feeds = [
        np.zeros_like(x) if port.role in zeroed else x for port, x in zip(graph.inputs, drawn, strict=True)
    ]
    feeds, _ = with_finite_results(graph, feeds)
    return [[feeds[:-1] if graph.state else feeds]] if len(feeds[0]) else []


def _rows(graph: Graph) -> int:
    size = sum(port.type.size for port in graph.inputs if port.role != "state")
    return min(max(_ELEMENTS // size, _FEWEST_ROWS), _MOST_ROWS)


def _arrangement(rows: int, recurrent: bool) -> list[tuple[int, int]]:
    """The steps and the batch size of each episode. A batch of one takes other code in most runtimes."""
    if not recurrent:
        return [(1, rows - 2), (2, 1)]
    # One long episode lets errors build up. Many short ones give a state that outlives a reset its chance.
    steps = (rows - 4) // _LANES
    return [(steps - steps // 4 * 2, _LANES), *[(2, _LANES)] * (steps // 4), (4, 1)]
