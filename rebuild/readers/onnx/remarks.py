"""What the user must know about an imported policy, and what its metadata says."""

import re
from collections.abc import Mapping

from rebuild import limits
from rebuild.controller.run_facts import RunFacts
from rebuild.errors import listed
from rebuild.readers.common import imported
from rebuild.readers.common.notes import Notes
from rebuild.readers.onnx.model import ModelFile
from rebuild.readers.onnx.shapes import Shape
from rebuild.readers.onnx.wiring import Wiring

_WORTH_KEEPING = re.compile(
    r"joint|stiffness|damping|gain|(\b|_)k[pd]s?(\b|_)|action|obs|command|body|default|scale|decimation|(\b|_)dt\b",
    re.IGNORECASE,
)
_MOST_ENTRIES, _LONGEST = 32, 2000


def describe(
    model: ModelFile, wiring: Wiring, shapes: Mapping[str, Shape], dtypes: set[str], notes: Notes
) -> None:
    """`dtypes` are those of all the tensors that were interpreted."""
    if not wiring.description.built_in:
        notes.built_in.append(imported.BUILT_IN)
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

    notes.not_seen, notes.lacks_head = imported.NOT_SEEN, True
    if wiring.state:
        pairs = listed(f"{output} to {name}" for name, output in wiring.state.items())
        notes.specific.append(f"The export's `state` starts from zero, and feeds back {pairs}.")
    used = {*wiring.state, *(port.name for port in wiring.given)}
    if flag := wiring.first_step:
        used.add(flag.name)
        notes.specific.append(
            f"The export sets {flag.name!r} itself, while the last element of `state` is still zero."
        )
    if idle := [name for name in model.inputs if name not in used]:
        notes.specific.append(f"Inputs that the action does not depend on are left out: {listed(idle)}.")
    if others := [name for name in model.outputs if name not in wiring.part.outputs]:
        notes.specific.append(
            f"The action is the output {wiring.action!r}. These are left out: {listed(others)}."
        )


def metadata_notes(model: ModelFile) -> list[str]:
    kept = [(key, text) for key, text in model.metadata.items() if text and _WORTH_KEEPING.search(str(key))]
    return [
        f"{imported.METADATA} {key!s:.80}: {text!s:.{_LONGEST}}{' ...' if len(text) > _LONGEST else ''}"
        for key, text in kept[:_MOST_ENTRIES]
    ]


def run_facts(model: ModelFile) -> RunFacts:
    """The joints in the simulator's order, from the metadata of mjlab's and BeyondMimic's exporters.

    Its terms have only their keys, and its numbers three decimals. These serve only to check a record.
    """
    names = str(model.metadata.get("joint_names", "")).split(",")
    is_known_exporter = {"default_joint_pos", "observation_names"} <= model.metadata.keys()
    is_sound = len(set(names)) == len(names) <= limits.JOINTS and all(
        0 < len(x) <= limits.JOINT_NAME for x in names
    )
    if not (is_known_exporter and is_sound):
        return RunFacts()
    pose, scale = (_numbers(str(model.metadata.get(key))) for key in ("default_joint_pos", "action_scale"))
    return RunFacts(joints=tuple(names), default_pose=pose, action_scale=scale)


def _numbers(text: str) -> tuple[float, ...]:
    parts = text.split(",")
    is_sound = len(parts) <= limits.JOINTS and all(re.fullmatch(r"-?\d{1,9}(\.\d{1,20})?", x) for x in parts)
    return tuple(map(float, parts)) if is_sound else ()
