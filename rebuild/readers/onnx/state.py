"""Signs that a file's recurrent state is not fed back as it should be."""

import re

from rebuild.errors import listed
from rebuild.graph.graph import Graph
from rebuild.readers.common.memory import doubt_memory
from rebuild.readers.common.notes import Notes
from rebuild.readers.onnx.model import EXPORT_THE_STATE, ModelFile
from rebuild.readers.onnx.wiring import Wiring, first_step_flag

_MOST_PORTS = 32
_MEMORY = re.compile(r"\b(?:[hc][xtn]?|hidden|hxs|cell|carry|memory|recurrent|rnn|lstm|gru)\b")
_TIMES = {"in", "ins", "input", "prev", "previous", "last", "old", "out", "outs", "output", "next", "new"}


def doubt_wiring(model: ModelFile, wiring: Wiring, graph: Graph, notes: Notes) -> None:
    joined = wiring.joins.certain
    if any(joined.get(name, output) != output for name, output in wiring.state.items()):
        seen = (
            f"The state is fed back as {_text(wiring.state)}, and the file's recurrent nodes join "
            f"{_text(joined)}, so the memory would be mixed up."
        )
        notes.doubt("memory", seen, f"Pass {_flags(joined)}.")
        return
    if lost := _unfed_memory(model, wiring):
        seen = (
            f"The file has TorchRL's 'is_init', and no output feeds {listed(map(repr, lost))}. The export "
            "would take that as an observation, and so lack its memory."
        )
        notes.doubt("memory", seen, f"Name the output with --state-pair IN=OUT, if any. {EXPORT_THE_STATE}")
        return
    alike, count = _alike(model, wiring), len(notes.doubts)
    advice = f"If these are the outputs that follow the inputs, pass {_flags(alike)}."
    if not alike:
        advice = f"Name the output that feeds each such input, with --state-pair IN=OUT. {EXPORT_THE_STATE}"
    doubt_memory(graph, notes, EXPORT_THE_STATE, if_given=advice)
    if len(notes.doubts) > count or not alike:
        return
    if likely := {name: output for name, output in alike.items() if _is_likely(model, name, output)}:
        seen = (
            f"By their names and shapes, these inputs and outputs are a recurrent state: {_text(likely)}. "
            "The export would take the inputs as observations, drop the outputs, and so have no memory."
        )
        notes.doubt("memory", seen, f"Pass {_flags(likely)}.")
    else:
        notes.specific.append(
            "An input that is taken for an observation has the shape of an output. If that output must be "
            f"fed back to it, pass {_flags(alike)}."
        )


def _unfed_memory(model: ModelFile, wiring: Wiring) -> list[str]:
    """In a recurrent policy of TorchRL, the observations that may be state, by their names."""
    if wiring.description.inputs or not first_step_flag(model):
        return []
    names = (port.name for port in wiring.observations)
    return [x for x in names if f"next_{x}" in model.outputs or _MEMORY.search(" ".join(_words(x)))]


def _alike(model: ModelFile, wiring: Wiring) -> dict[str, str]:
    """Observations that have the shape of an unused output, which by itself proves nothing."""
    if len(wiring.observations) == 1 or wiring.description.inputs:
        return {}
    outputs = [port for port in model.outputs.values() if port.name not in wiring.part.outputs]
    outputs = [port for port in outputs[:_MOST_PORTS] if not model.sampler(model.sources([port.name]))]
    free = wiring.observations[:_MOST_PORTS][::-1]
    pairs: dict[str, str] = {}
    # States come last, and in the same order on both sides, unless their names say otherwise.
    for by_name in (True, False):
        for output in (port for port in outputs[::-1] if port.name not in pairs.values()):
            fitting = [port for port in free if output.takes(port.shape())]
            if fitting := [port for port in fitting if not by_name or _are_namesakes(port.name, output.name)]:
                pairs[fitting[0].name] = output.name
                free.remove(fitting[0])
    return {name: pairs[name] for name in model.inputs if name in pairs}


def _is_likely(model: ModelFile, name: str, output: str) -> bool:
    """Whether the names, too, speak of a state. What a model predicts of the observation is none."""
    words = " ".join(_words(name))
    if _MEMORY.search(words) and _MEMORY.search(" ".join(_words(output))):
        return True
    is_named = _MEMORY.search(words) or (_are_namesakes(name, output) and "obs" not in words)
    return bool(is_named) and name in model.sources([output])


def _are_namesakes(name: str, output: str) -> bool:
    first, second = ([word for word in _words(x) if word not in _TIMES] for x in (name, output))
    return bool(first) and first == second


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:200]).lower())


def _text(pairs: dict[str, str]) -> str:
    return listed(f"{name}={output}" for name, output in pairs.items())


def _flags(pairs: dict[str, str]) -> str:
    return " ".join(f"--state-pair {name}={output}" for name, output in pairs.items())
