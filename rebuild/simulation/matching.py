"""Finds the scene's joint for each of a controller's motors."""

from typing import NamedTuple

import mujoco

from rebuild.controller.description import Controller
from rebuild.errors import SimulationError, listed
from rebuild.simulation.scene import actuators_joints, joint_name, simple_joints

_MOST_NAMES = 40
_NAME_THEM = (
    "Use the scene of this very robot, or name the scene's joints under `motors` and `joints` in a "
    "controller file, which can take the rest from a record with `from`."
)


class Match(NamedTuple):
    joints: dict[int, int]
    """The scene's joint, by motor. A motor that is neither read nor driven may be absent."""
    method: str
    """How they were found, in words."""


def used_motors(controller: Controller) -> list[int]:
    """Those that the policy reads or drives."""
    read = [motor for term in controller.terms if term.joints for motor in term.joints.motors or ()]
    return sorted({*read, *(target.motor for target in controller.targets or ())})


def find_joints(model: mujoco.MjModel, controller: Controller) -> Match:
    names = controller.motors or ()
    found = {motor: _named(model, name) for motor, name in enumerate(names) if name}
    joints = {motor: joint for motor, joint in found.items() if joint is not None}
    if not joints:
        return _in_order(model, controller)
    used = used_motors(controller)
    if missing := [controller.motor_name(motor) for motor in used if motor not in joints]:
        others = [joint_name(model, joint) for joint in simple_joints(model) if joint not in joints.values()]
        raise SimulationError(
            f"The scene has no joint for {len(missing)} of the {len(used)} motors that the policy uses: "
            f"{listed(missing)}. Its other joints are: {listed(others) or 'none'}.",
            _NAME_THEM,
        )
    taken = list(joints.values())
    if shared := [controller.motor_name(motor) for motor, joint in joints.items() if taken.count(joint) > 1]:
        raise SimulationError(f"The motors {listed(shared)} fit the same joint of the scene.", _NAME_THEM)
    return Match(joints, f"{len(joints)}, found by joint name")


def _named(model: mujoco.MjModel, name: str) -> int | None:
    names = {joint: model.joint(joint).name for joint in simple_joints(model)}
    exact = [joint for joint, other in names.items() if other == name]
    fitting = exact or [joint for joint, other in names.items() if other and _bare(other) == _bare(name)]
    if len(fitting) > 1:
        problem = f"The motor {name} fits several joints of the scene: {listed(map(names.get, fitting))}."
        raise SimulationError(problem, "Leave one robot in the scene.")
    return fitting[0] if fitting else None


def _bare(name: str) -> str:
    """A robot that is attached to a scene gets a prefix, and models of one robot differ in the suffix."""
    return name.rpartition("/")[2].removesuffix("_joint")


def _in_order(model: mujoco.MjModel, controller: Controller) -> Match:
    names, driven = controller.motors or (), actuators_joints(model)
    named = listed(filter(None, names), most=3)
    reason = f"no joint has a motor's name ({named})" if named else "the controller has no names"
    real = sorted({*(controller.joint_motors or range(len(names))), *used_motors(controller)})
    if len(driven) not in (len(names), len(real)):
        gaps = f", or {len(real)} without its gaps" if len(real) < len(names) else ""
        raise SimulationError(
            f"The motors can only be taken in the actuators' order, since {reason}. But the scene has "
            f"{len(driven)} actuators, and the controller has {len(names)} motors{gaps}.",
            _NAME_THEM,
        )
    has_gaps = len(driven) == len(names)
    joints: dict[int, int] = {}
    for rank, motor in enumerate(real):
        actuator = motor if has_gaps else rank
        if (joint := driven[actuator]) is None or joint in joints.values():
            problem = f"Actuator {actuator} of the scene has no hinge or slide of its own, and {reason}."
            raise SimulationError(problem, _NAME_THEM)
        joints[motor] = joint
    order = listed((joint_name(model, joint) for joint in joints.values()), _MOST_NAMES)
    skipped = "" if has_gaps else " with the gaps left out"
    return Match(joints, f"{len(joints)}, taken in the actuators' order{skipped}, since {reason}: {order}")
