"""Signs in a run's other files that a controller, though whole, is not that of training."""

from collections.abc import Sequence
from typing import Any

from rebuild.controller.description import COMMAND, Controller
from rebuild.controller.run_facts import RunFacts
from rebuild.controller.wording import shown
from rebuild.errors import listed
from rebuild.readers.common.notes import Notes
from rebuild.readers.robots import clips
from rebuild.readers.robots.config import Config
from rebuild.readers.robots.controller import deploy
from rebuild.readers.robots.controller.checked import CheckedRecord
from rebuild.readers.robots.controller.record import MJLAB_STILL_BELOW, Record, names
from rebuild.readers.robots.controller.run import RunRecords

_POSE_SLACK, _SCALE_SLACK = 0.02, 0.006
"""People write two decimals into deploy.yaml, and a task may move each environment's pose by 0.01."""


def review(controller: Controller, own: Config, record: Record, run: RunRecords, notes: Notes) -> None:
    """Raise a doubt for each. `own` is the written file, and `record` the one that it builds on, if any."""
    joints = names(own, "joints")
    _doubt_other_order(joints, run, notes)
    keys = list(map(str, record.file.values))
    if record.file is not own and "observation" not in own.values and len(keys) > 4 and keys == sorted(keys):
        notes.doubt(
            "config",
            f"The keys of {record.file.file} are in alphabetical order, so its terms may be too.",
            "Give the file as training wrote it. PyYAML keeps the order only with sort_keys=False.",
        )
    if not isinstance(record, CheckedRecord):
        return
    for seen in record.disagreements:
        notes.doubt("config", seen, "Training followed env.yaml, so give that to --controller.")
    if not {"clip_action", "clip_observation"} & own.values.keys():
        clips.doubt_unapplied(record.file, (), notes)
    if joints and joints != list(run.joints):
        _doubt_other_map(controller, run, notes)
    _doubt_metadata(controller, run.facts, own, notes)
    if not {"observation", "phase_still_below"} & own.values.keys():
        _doubt_phase(controller, run, notes)


def _doubt_other_order(joints: list[str], run: RunRecords, notes: Notes) -> None:
    recorded = [name for name in run.joints if name in joints]
    if recorded != [name for name in joints if name in recorded]:
        notes.doubt(
            "config",
            f"`joints` is in another order than the run records for the simulator: {listed(recorded, 40)}.",
            "Give `joints` in that order, and the hardware's order as `motors`.",
        )


def _doubt_other_map(controller: Controller, run: RunRecords, notes: Notes) -> None:
    if controller.joint_motors != (recorded := deploy.recorded_robot(run.deploy).joint_motors):
        notes.doubt(
            "config",
            f"`joints` and `motors` give the joints the motors {shown(controller.joint_motors)}, but "
            f"joint_ids_map in {run.deploy.file} is {shown(recorded)}.",
            "Unless your motors are in another order than that file's, leave out `joints`.",
        )


def _doubt_phase(controller: Controller, run: RunRecords, notes: Notes) -> None:
    size = next((term.size for term in controller.terms if term.name == COMMAND), 3)
    if size != 3 and any(term.still_below for term in controller.terms):
        notes.doubt(
            "config",
            f"The phase of unitree_rl_mjlab rests while the command is small. This command has {size} "
            "numbers, so it is a fork's, whose phase may look at only some of them.",
            "Give gait_phase another key in deploy.yaml, and compute that input as the fork does.",
        )
    has_phase = any(term.kind == "phase" for term in controller.terms)
    if has_phase and not (run.env or run.is_mjlab) and deploy.follows_limbs(run.deploy):
        notes.doubt(
            "config",
            f"The joints of {run.deploy.file} come limb by limb, as in unitree_rl_mjlab, whose gait_phase is "
            "zero while the command is small. That of unitree_rl_lab never is. No file shows which.",
            f"Write a controller file with `from: {run.deploy.file}` and `phase_still_below`: "
            f"{MJLAB_STILL_BELOW} for unitree_rl_mjlab, or 0 for unitree_rl_lab.",
        )


def _doubt_metadata(controller: Controller, exported: RunFacts, own: Config, notes: Notes) -> None:
    """Compare the pose and the action's scale of deploy.yaml with those in the export's metadata."""

    def compare(key: str, what: str, values: dict[int, Any], recorded: Sequence[float], slack: float) -> None:
        if key not in own.values and (misfit := _first_misfit(list(values.values()), recorded, slack)):
            motor = list(values)[misfit[0]]
            notes.doubt(
                "config",
                f"deploy.yaml and the ONNX file's metadata disagree on the {what}: "
                f"{controller.motor_name(motor)} has {values[motor]:g} and {misfit[1]:g}.",
                f"Training wrote the metadata. Mend deploy.yaml, or give `{key}` in a file with `from`.",
            )

    if isinstance(pose := controller.default_pose, tuple):
        values = {motor: pose[motor] for motor in controller.joint_motors or () if pose[motor] is not None}
        compare("default_pose", "default pose", values, exported.default_pose, _POSE_SLACK)
    if len(terms := controller.action or ()) == 1:
        motors, scale = terms[0].joints.motors or (), terms[0].scale
        scales = (
            dict(zip(motors, scale, strict=True))
            if isinstance(scale, tuple)
            else dict.fromkeys(motors, scale)
        )
        recorded = exported.action_scale * (len(motors) if len(exported.action_scale) == 1 else 1)
        compare("action", "action's scale", scales, recorded, _SCALE_SLACK)


def _first_misfit(
    values: Sequence[float], recorded: Sequence[float], slack: float
) -> tuple[int, float] | None:
    """The index of the first value that `recorded` lacks, and its own. It may have further joints."""
    place = 0
    for index, value in enumerate(values if len(values) <= len(recorded) else ()):
        candidates = range(place, len(recorded) - len(values) + index + 1)
        found = next((other for other in candidates if abs(recorded[other] - value) <= slack), None)
        if found is None:
            return index, recorded[place]
        place = found + 1
    return None
