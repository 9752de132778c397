"""Loads a MuJoCo scene, and keeps MuJoCo's warnings from going unseen."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import mujoco

from rebuild.errors import SimulationError, blaming

_MOST_SUBSTEPS = 2000


@contextlib.contextmanager
def caught_warnings() -> Iterator[list[str]]:
    """What MuJoCo would otherwise append to MUJOCO_LOG.TXT in the current folder."""
    messages: list[str] = []
    earlier = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(messages.append)
    try:
        yield messages
    finally:
        mujoco.set_mju_user_warning(earlier)


def load(path: Path) -> mujoco.MjModel:
    advice = "Give the XML file of a scene, in its place among the files that it includes and its meshes."
    if not os.path.isfile(path):  # noqa: PTH113
        raise SimulationError(f"{path} is not a file.", advice)
    with blaming(SimulationError, f"MuJoCo cannot load {path}", advice):
        return mujoco.MjModel.from_xml_path(str(path))


def fit_timestep(model: mujoco.MjModel, period: float) -> int:
    """The physics steps in one period. The timestep is shortened if it does not divide the period."""
    timestep = float(model.opt.timestep)
    if not period <= timestep * _MOST_SUBSTEPS < math.inf:
        raise SimulationError(
            f"The scene's timestep of {timestep:g} s does not suit the controller's period of {period:g} s.",
            f"Set <option timestep> so that a period takes at most {_MOST_SUBSTEPS} steps.",
        )
    substeps = math.ceil(period / timestep * (1 - 1e-6))
    model.opt.timestep = period / substeps
    return substeps


def joint_name(model: mujoco.MjModel, joint: int) -> str:
    return model.joint(joint).name or f"joint {joint}"


def actuators_joints(model: mujoco.MjModel) -> list[int | None]:
    """The hinge or slide that each actuator drives, and None for one that drives anything else."""
    on_joint = (int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT))
    joints = simple_joints(model)
    pairs = zip(model.actuator_trntype.tolist(), model.actuator_trnid[:, 0].tolist(), strict=True)
    return [joint if kind in on_joint and joint in joints else None for kind, joint in pairs]


def simple_joints(model: mujoco.MjModel) -> list[int]:
    """Those whose position is one number."""
    kinds = (int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE))
    return [joint for joint, kind in enumerate(model.jnt_type.tolist()) if kind in kinds]
