"""An ONNX file in ONNX Runtime. It has the reader's rules for its ports, and none of its operators."""

from importlib import import_module
from pathlib import Path

import numpy as np

from rebuild.checking.actors import Outputs, Step
from rebuild.containers.source import Source
from rebuild.errors import CheckpointError, OptionError, UnsupportedError, blaming
from rebuild.graph.graph import Graph
from rebuild.graph.ports import ACTION, NEXT_STATE, Input
from rebuild.options import Options
from rebuild.readers import refusing_surprises
from rebuild.readers.common import foreign
from rebuild.readers.onnx.model import ModelFile, Port
from rebuild.readers.onnx.session import Feed, Session
from rebuild.readers.onnx.wiring import wire
from rebuild.verify.foreign_exports import SAME_POLICY, matched, other_axes

_NO_LIKELIEST = "Only a bundle that was extracted with --head argmax can be compared with it."
_ONLY_LIKELIEST = "Only its likeliest choices were compared: the file itself samples, and acts otherwise."


class File:
    def __init__(self, path: Path, graph: Graph, options: Options) -> None:
        with refusing_surprises(path), Source(path) as source:
            if source.kind != "onnx":
                raise foreign.explain(source)
            wiring = wire(ModelFile(source), options, _NO_LIKELIEST)
        if (doubt := wiring.description.doubt(path)) and doubt.name not in options.accept:
            raise UnsupportedError(doubt.seen, "To check the file, run `rebuild verify BUNDLE FILE`.")
        # A file that samples gets zero noise, as the bundle does.
        roles = {port.name: wiring.roles.get(port.name) for port in wiring.given}
        theirs = {
            roles[port.name] or wiring.description.port(port.name).key or port.name: port
            for port in wiring.given
            if roles[port.name] != "noise"
        }
        feeds, copies = {}, [1]
        for name, ours in matched(list(theirs), graph.inputs, path).items():
            batch, axes, shape = _form(theirs[name], ours, path)
            feeds[theirs[name].name] = Feed(graph.inputs.index(ours), (*batch, *shape), bool(batch), axes)
            copies += batch
        with blaming(CheckpointError, f"ONNX Runtime cannot load {path}"):
            self._session = Session(wiring, feeds, max(copies))
        self.takes_float64 = any(port.dtype == "float64" for port in wiring.given)
        runtime = f"ONNX Runtime {import_module('onnxruntime').__version__}"
        run = f"{path} with an arg-max in the place of each Multinomial" if wiring.was_sampled else path
        self.description = f"The output {wiring.action!r} of {run}, run row by row in {runtime}."
        self.caveat = _ONLY_LIKELIEST if wiring.was_sampled else ""

    def reset(self, rows: int) -> None:
        self._state = self._session.initial_state(rows)

    def step(self, step: Step) -> Outputs:
        results = self._session.each_row(step, self._state)
        self._state = results[NEXT_STATE]
        return {ACTION: results[ACTION]}


def _form(
    port: Port, ours: Input, path: Path
) -> tuple[tuple[int, ...], tuple[int, ...] | None, tuple[int, ...]]:
    """The axes that the file wants in front of one sample, its transposition, and its shape after that."""
    if ours.dtype != "float32" or "float" in port.dtype:
        for axes in (None, other_axes(ours)):
            shape = np.empty(ours.shape).transpose(axes).shape if axes else ours.shape
            for batch in ((1,), (), (1, 1), port.shape()[:1]):
                if port.takes((*batch, *shape)):
                    return batch, axes, shape
    raise OptionError(f"{path} takes {port} as {port.dtype}, and the bundle {ours.type}.", SAME_POLICY)
