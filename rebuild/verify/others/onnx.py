"""An ONNX file in ONNX Runtime. It has the reader's rules for its ports, and none of its operators."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import numpy as np

from rebuild.containers.source import Source
from rebuild.errors import CheckpointError, OptionError, blaming
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Input
from rebuild.options import Options
from rebuild.readers import refusing_surprises
from rebuild.readers.common import foreign
from rebuild.readers.onnx.model import Model, Port
from rebuild.readers.onnx.session import Session
from rebuild.readers.onnx.wiring import wire
from rebuild.verify.others import SAME_POLICY, Player, matched, turned


class File:
    def __init__(self, path: Path, graph: Graph, options: Options) -> None:
        options.allow_only(str(path), "action_output", "state_pair")
        with refusing_surprises(path), Source(path) as source:
            if source.kind != "onnx":
                raise foreign.explain(source)
            self._wiring = wiring = wire(Model(source), options)
        with blaming(CheckpointError, f"ONNX Runtime cannot load {path}"):
            self._session = Session(wiring.part)
        self._path, self._inputs = path, graph.inputs
        # A file that samples gets zero noise, as the bundle does.
        roles = {port.name: wiring.roles.get(port.name) for port in wiring.given}
        theirs = {
            roles[port.name] or wiring.description.port(port.name).key or port.name: port
            for port in wiring.given
            if roles[port.name] != "noise"
        }
        self._ports = {theirs[name]: port for name, port in matched(list(theirs), graph.inputs, path).items()}
        self._shapes = {port: self._fed_as(port, ours) for port, ours in self._ports.items()}
        self._rows = max(rows for rows, _ in self._shapes.values())
        runtime = f"ONNX Runtime {import_module('onnxruntime').__version__}"
        self.description = f"The output {wiring.action!r} of {path}, run row by row in {runtime}."

    def _fed_as(self, port: Port, ours: Input) -> tuple[int, tuple[int, ...]]:
        """How often the file needs one sample repeated, and the shape that it then takes."""
        fixed = port.shape()[:1]
        if ours.dtype != "float32" or "float" in port.dtype:
            for shape in (ours.shape, turned(ours, np.empty(ours.shape)).shape):
                for batch in ((1,), (), (1, 1), fixed):
                    if port.takes((*batch, *shape)):
                        return max(batch, default=1), (*batch, *shape)
        raise OptionError(
            f"{self._path} takes {port} as {port.dtype}, and the bundle {ours.type}.", SAME_POLICY
        )

    def start(self) -> Player:
        state: dict[str, Array] = {}
        inputs = {port.name: port for port in self._wiring.part.inputs}

        def play(samples: Sequence[Array]) -> Array:
            feeds = dict(state)
            for port, ours in self._ports.items():
                x, (_, shape) = samples[self._inputs.index(ours)], self._shapes[port]
                fits = shape[len(shape) - x.ndim :] == x.shape
                feeds[port.name] = np.broadcast_to(x if fits else turned(ours, x), shape)
            results = self._session.run(feeds, self._rows)
            for name, output in self._wiring.state.items():
                state[name] = results[output].reshape(inputs[name].shape(self._rows))
            action = results[self._wiring.action]
            return action[0, ...] if self._rows > 1 else action

        return play
