"""What the engines have in common: they feed floats for one agent, and fetch one flat action."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import onnx

from rebuild.bundle import Bundle
from rebuild.checking.actors import Runner
from rebuild.errors import ExportError, OptionError, UnsupportedError, listed
from rebuild.graph import ops
from rebuild.graph.builder import Builder
from rebuild.graph.graph import Graph
from rebuild.graph.ports import ACTION, NEXT_STATE, Discrete, Input
from rebuild.graph.values import Value, apply, elementwise, where
from rebuild.writers.onnx.engines.actions import FlatAction

BY_HAND = "Leave out --engine, and call the file from your own script."


class Engine(ABC):
    """A policy as one engine runs it."""

    name: ClassVar[str]
    title: ClassVar[str]
    opsets: ClassVar[range]
    default_opset: ClassVar[int]
    runtime: ClassVar[str]
    """The library in which the engine loads the file."""
    options: ClassVar[tuple[str, ...]]
    """The export's settings that describe a game in this engine."""

    def __init__(self, bundle: Bundle, branches: tuple[int, ...] = ()) -> None:
        self.bundle, graph = bundle, bundle.graph
        if graph.noise:
            raise UnsupportedError(
                f"This policy was extracted with --sample, and {self.title} has no noise to give it.",
                "Extract it again without --sample.",
            )
        if (agents := _agents(graph)) > 1:
            raise UnsupportedError(
                f"This policy seems to act for {agents} agents at once: its observation and its action both "
                f"have {agents} rows. {self.title} runs a model for each agent on its own.",
                BY_HAND,
            )
        kept = tuple(port for port in graph.outputs if port.name in (ACTION, NEXT_STATE))
        self.served = replace(graph, outputs=kept)
        """The bundle's graph, with only the outputs that the engine fetches."""
        self.action = FlatAction(graph, branches)
        self.settings: dict[str, Any] = {}
        self.notes = self.action.notes()
        if extra := [port.name for port in graph.outputs if port not in kept]:
            self.notes.append(f"{self.title} reads only the action, so the file leaves out: {listed(extra)}.")

    @abstractmethod
    def model(self, opset: int) -> onnx.ModelProto: ...

    @abstractmethod
    def runner(self, session: Any) -> Runner:
        """Takes and gives what `served` does, and in between calls the file as the engine would."""

    @abstractmethod
    def needs(self) -> list[str]:
        """The sizes that the game must have."""

    @abstractmethod
    def assumptions(self, opset: int) -> list[str]:
        """What could make the file act wrongly in a game of those sizes."""

    def remarks(self, opset: int) -> list[str]:
        return self.needs() + self.assumptions(opset)

    def opset(self, asked: int | None) -> int:
        if asked is not None and asked not in self.opsets:
            raise OptionError(
                f"Opset {asked!r} does not suit {self.title}, which runs models in {self.runtime}.",
                f"Choose an --opset from {self.opsets[0]} to {self.opsets[-1]}, or leave it out for "
                f"{self.default_opset}.",
            )
        return self.default_opset if asked is None else asked

    def description(self, opset: int) -> dict[str, Any]:
        """The bundle's interface, and what `verify` needs to call the file."""
        record = {"name": self.name, "settings": self.settings, "notes": self.remarks(opset)}
        return self.bundle.interface() | {"engine": record}

    def flat_graph(self, builder: Builder, floats: Mapping[str, Value]) -> Graph:
        """The graph from the floats for each observation to the flat action."""
        given = {port.name: self._typed(port, floats[port.name]) for port in self.served.observations}
        return builder.finish(self.action.flatten(builder.call(self.served, given)[ACTION]))

    def require(self, holds: object, what: str) -> None:
        """Refuse the file unless this holds. The runner meets whatever file `verify` is given."""
        if not holds:
            raise ExportError(f"{self.title} would misread the file: {what}.", "Export it again.")

    def _typed(self, port: Input, x: Value) -> Value:
        x = x.reshape(*port.shape)
        if port.dtype != "int64":
            return x.cast("bool") if port.dtype == "bool" else x
        self.notes.append(f"The game must give {named(port)} as whole numbers, and not as a one-hot code.")
        # A cast would turn a fraction into a plausible index.
        return where(elementwise(ops.Less, apply(ops.Floor, x), x), math.nan, x)


def named(port: Input) -> str:
    return f"the entry {port.name!r}" if port.role == "entry" else "the observation"


def _agents(graph: Graph) -> int:
    """The number of agents. No bundle records it, but a team's observation and action have a row for each."""
    action = graph.action
    has_rows = len(action.shape) > (0 if isinstance(action.space, Discrete) else 1)
    tables = (port for port in graph.observations if len(port.shape) > 1 and not port.layout)
    return action.shape[0] if has_rows and any(port.shape[0] == action.shape[0] for port in tables) else 1
