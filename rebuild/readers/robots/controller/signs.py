"""Signs in a run's other files that a controller, though whole, is not that of training."""

from typing import Any

from rebuild.controller.description import Controller
from rebuild.errors import listed
from rebuild.readers.common.notes import Notes
from rebuild.readers.robots.config import Config
from rebuild.readers.robots.controller import deploy
from rebuild.readers.robots.controller.record import MJLAB_STILL_BELOW
from rebuild.readers.robots.controller.run import RunRecords

_POSE_SLACK, _SCALE_SLACK = 0.02, 0.006
"""People write two decimals into deploy.yaml, and a task may move each environment's pose by 0.01."""


def doubt_other_order(joints: list[str], run: RunRecords, notes: Notes) -> None:
    recorded = list(run.joints)
    if joints != recorded and sorted(joints) == sorted(recorded):
        notes.doubt(
            "config",
            f"`joints` is in another order than the run records for the simulator: {listed(recorded, 40)}.",
            "Leave out `joints`, and give the hardware's order as `motors`.",
        )


def doubt_phase(controller: Controller, run: RunRecords, notes: Notes) -> None:
    has_phase = any(term.kind == "phase" for term in controller.terms)
    if has_phase and not (run.env or run.is_mjlab) and deploy.follows_limbs(run.deploy):
        notes.doubt(
            "config",
            f"The joints of {run.deploy.file} come limb by limb, as in unitree_rl_mjlab, whose gait_phase is "
            "zero while the command is small. That of unitree_rl_lab never is. No file shows which.",
            f"Write a controller file with `from: {run.deploy.file}` and `phase_still_below`: "
            f"{MJLAB_STILL_BELOW} for unitree_rl_mjlab, or 0 for unitree_rl_lab.",
        )


def doubt_metadata(controller: Controller, exported: Controller, own: Config, notes: Notes) -> None:
    """Compare the pose and the action's scale of deploy.yaml with those in the export's metadata."""
    joints, terms = controller.joint_motors or (), controller.action or ()
    if len(exported.joint_motors or ()) != len(joints):
        return
    pose = [controller.by_motor("default_pose")[motor] for motor in joints]
    checks = [("default_pose", "default pose", joints, pose, exported.default_pose, _POSE_SLACK)]
    if len(terms) == 1 and exported.action:
        motors, scale = terms[0].joints.motors or (), terms[0].scale
        scales: list[Any] = list(scale) if isinstance(scale, tuple) else [scale] * len(motors)
        checks.append(("action", "action's scale", motors, scales, exported.action[0].scale, _SCALE_SLACK))
    for key, what, motors, values, recorded, slack in checks:
        others = (recorded,) * len(values) if isinstance(recorded, float) else recorded
        if key in own.values or not isinstance(others, tuple) or len(others) != len(values):
            continue
        if apart := [
            f"{controller.motor_name(motor)} has {value:g} and {other:g}"
            for motor, value, other in zip(motors, values, others, strict=True)
            if value is not None and other is not None and abs(value - other) > slack
        ]:
            notes.doubt(
                "config",
                f"deploy.yaml and the ONNX file's metadata disagree on the {what}: {listed(apart, 4)}.",
                f"Training wrote the metadata. Mend deploy.yaml, or give `{key}` in a file with `from`.",
            )
