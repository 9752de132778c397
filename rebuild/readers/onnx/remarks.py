"""What the user must know about an imported policy, and what its metadata says."""

import re
from collections.abc import Mapping

from rebuild.errors import listed
from rebuild.readers.common.notes import Notes
from rebuild.readers.onnx.model import Model
from rebuild.readers.onnx.shapes import Shape
from rebuild.readers.onnx.wiring import Wiring

_WORTH_KEEPING = re.compile(
    r"joint|stiffness|damping|gain|(\b|_)k[pd]s?(\b|_)|action|obs|command|body|default|scale|decimation|(\b|_)dt\b",
    re.IGNORECASE,
)
_MOST_ENTRIES, _LONGEST = 32, 2000
_MOST_PORTS = 32


def describe(
    model: Model, wiring: Wiring, shapes: Mapping[str, Shape], dtypes: set[str], notes: Notes
) -> None:
    """`dtypes` are those of all the tensors that were interpreted."""
    notes.built_in += wiring.description.built_in
    notes.specific += wiring.description.notes
    notes.specific += _possible_state(model, wiring)
    if "float64" in dtypes:
        notes.specific.append("The file has float64 tensors. Exports take and compute float32.")
    if whole := [port for port in wiring.given if shapes[port.name].batch is None and len(port.shape()) > 1]:
        notes.specific.append(
            f"No axis of {listed(whole)} is taken for a batch: all of it is one observation."
        )
    # Some exporters list every weight as an input. If only a few are, they are meant to be given.
    stored = {tensor.name for tensor in wiring.part.stored}
    if 0 < len(defaults := [name for name in model.defaults if name in stored]) < len(stored):
        notes.specific.append(
            f"These inputs are fixed at the default that the file gives them: {listed(defaults)}."
        )
    if wiring.description.inputs:
        return

    if wiring.state:
        pairs = listed(f"{output} to {name}" for name, output in wiring.state.items())
        notes.general.append(f"The state starts from zero, and feeds back {pairs}.")
        fed = [wiring.state[name] for name in model.inputs if name in wiring.state]
        if fed != sorted(fed, key=list(model.outputs).index):
            notes.specific.append(
                f"Check that these pairs are not crossed. The file's order differs: {pairs}."
            )
    used = {*wiring.state, *(port.name for port in wiring.given)}
    if idle := [name for name in model.inputs if name not in used]:
        notes.general.append(f"Inputs that the action does not depend on are left out: {listed(idle)}.")
    if others := [name for name in model.outputs if name not in wiring.part.outputs]:
        notes.general.append(f"The other outputs are left out: {listed(others)}.")
    kept = [(key, text) for key, text in model.metadata.items() if text and _WORTH_KEEPING.search(str(key))]
    notes.general += [
        f"The file's metadata has {key!s:.80}: {text!s:.{_LONGEST}}{' ...' * (len(text) > _LONGEST)}"
        for key, text in kept[:_MOST_ENTRIES]
    ]
    notes.general.append(
        f"The action is the file's output {wiring.action!r} as it is. That may be means or logits, which the "
        "program around the file still clips, scales, adds to a pose or takes the largest of."
    )


def _possible_state(model: Model, wiring: Wiring) -> list[str]:
    """A shape proves nothing, so such a pair is only pointed out."""
    if len(wiring.observations) == 1 or wiring.description.inputs:
        return []
    outputs = [port for port in model.outputs.values() if port.name not in wiring.part.outputs]
    pairs: list[str] = []
    free = wiring.observations[:_MOST_PORTS][::-1]
    # States come last, and in the same order on both sides.
    for output in outputs[:_MOST_PORTS][::-1]:
        port = next((port for port in free if output.takes(port.shape())), None)
        if port and not model.sampler(model.sources([output.name])):
            pairs.insert(0, f"{port.name}={output.name}")
            free.remove(port)
    note = (
        "An input that is taken for an observation has the shape of an output. If that output must be fed "
        f"back to it, pass --state-pair: {listed(pairs)}."
    )
    return [note] if pairs else []
