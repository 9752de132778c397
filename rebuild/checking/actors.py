"""The one way in which every form of a policy is driven: reset it, then step it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from rebuild.errors import ExportError
from rebuild.graph import reference
from rebuild.graph.graph import Graph
from rebuild.graph.ports import NEXT_STATE, Array

Step = list[Array]
"""One batch for each input but the state."""

Episode = list[Step]
"""Steps with the same number of rows, from a reset on."""

Outputs = dict[str, Array]

Runner = Callable[[Sequence[Array]], Sequence[Array]]
"""From one batch for each input of the graph to one for each output. `Stateless` makes an actor of it."""


class Actor(Protocol):
    """A policy that keeps its own state, as it would when deployed."""

    def reset(self, rows: int) -> None:
        """Start this many episodes."""

    def step(self, step: Step) -> Outputs:
        """The outputs, or at least the action, with a row for each episode."""


class Stateless:
    """An actor made of something that takes its state as an argument, and returns the next."""

    def __init__(
        self, graph: Graph, run: Runner, initial_state: Callable[[int], Array] | None = None
    ) -> None:
        self._graph, self._run, self._initial_state = graph, run, initial_state
        self.state: list[Array] = []
        """The last feed of the next step. Empty for a feed-forward policy."""

    def reset(self, rows: int) -> None:
        if port := self._graph.state:
            initial = self._initial_state
            self.state = [initial(rows) if initial else np.zeros((rows, *port.shape), np.float32)]

    def step(self, step: Step) -> Outputs:
        names = [port.name for port in self._graph.outputs]
        results = self._run([*step, *self.state])
        if len(results) != len(names):
            raise ValueError(f"it gives {len(results)} results, and the bundle {len(names)}")
        outputs = dict(zip(names, results, strict=True))
        if self._graph.state:
            self.state = [outputs[NEXT_STATE]]
        return outputs


class Carrying:
    """An actor made of a function that takes and gives a state of its own kind, which is not the graph's."""

    def __init__(self, act: Callable[[Step, Any], tuple[Outputs, Any]], start: Callable[[int], Any]) -> None:
        self._act, self._start = act, start

    def reset(self, rows: int) -> None:
        self._state = self._start(rows)

    def step(self, step: Step) -> Outputs:
        outputs, self._state = self._act(step, self._state)
        return outputs


class Export(NamedTuple):
    description: dict[str, Any] | None
    """What the export says of the bundle that it came from, if anything."""
    start: Callable[[], Actor]
    """Makes the actor. Call it only if the export's inputs and outputs are the bundle's."""
    other_calls: Callable[[], dict[str, Actor]] = dict
    """After `start`, an actor for each further function by which the export acts, by its name."""


class MissingRuntimeError(ExportError):
    """What would run an export is not installed, which says nothing against the export."""


def actor_of(graph: Graph) -> Stateless:
    return Stateless(graph, partial(reference.run, graph))


def play(actor: Actor, episodes: Sequence[Episode]) -> Outputs:
    """Each output, with the rows of all steps one after another."""
    steps: list[Outputs] = []
    for episode in episodes:
        actor.reset(len(episode[0][0]))
        steps += map(actor.step, episode)
    return joined(steps)


def joined(steps: Sequence[Outputs]) -> Outputs:
    return {name: np.concatenate([outputs[name] for outputs in steps]) for name in steps[0]}
