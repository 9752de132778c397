"""The samples of observations on which `verify` compares, each arranged in episodes."""

from collections.abc import Callable, Iterator

import numpy as np

from rebuild.checking import samples
from rebuild.checking.actors import Episode
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Input

_MOST_ROWS, _FEWEST_ROWS = 256, 32
_ELEMENTS = 1 << 20
"""Large images get fewer rows, so that a sample holds about this many numbers."""

_LANES = 4

FAR_OUT = "far out"
"""A sample that shows a clip of the observation, which exporters often leave out."""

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
    rows = min(max(_ELEMENTS // sum(port.type.size for port in ports), _FEWEST_ROWS), _MOST_ROWS)
    rng = np.random.default_rng(0)

    def feed(draw: Draw, port: Input, lanes: int) -> Array:
        drawn = draw(port, lanes, rng)
        return np.zeros_like(drawn) if port.role == "noise" and not with_noise else drawn

    for name, draw in draws.items():
        episodes = [
            [[feed(draw, port, lanes) for port in ports] for _ in range(steps)]
            for steps, lanes in _arrangement(rows, recurrent=graph.state is not None)
        ]
        yield name, episodes


def _arrangement(rows: int, recurrent: bool) -> list[tuple[int, int]]:
    """The steps and the batch size of each episode. A batch of one takes other code in most runtimes."""
    if not recurrent:
        return [(1, rows - 2), (2, 1)]
    # One long episode lets errors build up. Many short ones give a state that outlives a reset its chance.
    steps = (rows - 4) // _LANES
    return [(steps - steps // 4 * 2, _LANES), *[(2, _LANES)] * (steps // 4), (4, 1)]
