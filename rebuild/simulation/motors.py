"""Makes the scene's actuators follow a controller's targets.

Each motor obeys `stiffness * (position - q) + damping * (velocity - dq) + effort`, as a robot's drives do.
"""

from typing import NamedTuple

import mujoco
import numpy as np

from rebuild.controller.description import TARGET_TYPES, Controller
from rebuild.errors import SimulationError, listed
from rebuild.graph.ports import Array
from rebuild.simulation.scene import actuators_joints, joint_name

_LAGS = (int(mujoco.mjtDyn.mjDYN_FILTER), int(mujoco.mjtDyn.mjDYN_FILTEREXACT))
_ADD_MOTOR = 'Give each one <motor joint="NAME"/> or <position joint="NAME"/> under <actuator>.'


class _Drive(NamedTuple):
    name: str
    joint: int
    actuator: int
    control: int
    """Its place in `data.ctrl`."""
    gear: float
    own_gains: tuple[float, float] | None
    """A servo's stiffness and damping at the joint. None for a torque motor."""


class Motors:
    """The scene's actuators, whose servos are changed in place to have the controller's gains."""

    def __init__(self, model: mujoco.MjModel, controller: Controller, joints: dict[int, int]) -> None:
        self.notes: list[str] = []
        self.pose = np.array(model.qpos0)
        """The whole scene's position, with the robot in its default pose."""
        for motor, position in enumerate(controller.by_motor("default_pose")):
            if motor in joints and position is not None:
                self.pose[model.jnt_qposadr[joints[motor]]] = position

        targets = controller.targets or ()
        self._drives = drives = _drives(model, {joints[target.motor] for target in targets})
        places = {drive.joint: place for place, drive in enumerate(drives)}
        self._target_types = [TARGET_TYPES.index(target.type) for target in targets]
        self._target_drives = [places[joints[target.motor]] for target in targets]
        self._controls = np.array([drive.control for drive in drives])
        self._qpos, self._qvel = model.jnt_qposadr[list(places)], model.jnt_dofadr[list(places)]
        self._stiffness, self._damping = self._gains(controller, joints)
        self._idle = self.pose[self._qpos]
        if controller.idles_at_zero:
            trained = [joints.get(motor) for motor in controller.joint_motors or ()]
            self._idle = np.where([joint in trained for joint in places], 0, self._idle)
        self._is_torque = np.array([drive.own_gains is None for drive in drives])
        self._ranges = np.array([_target_range(model, drive) for drive in drives]).T
        self._beyond = np.zeros(len(drives), bool)
        self._demand = np.zeros(len(drives))

        for drive, stiffness, damping in zip(drives, self._stiffness, self._damping, strict=True):
            if drive.own_gains:
                # MuJoCo keeps the feedback, which it can integrate implicitly. The control is all the rest.
                model.actuator_gainprm[drive.actuator, 0] = 1
                model.actuator_biasprm[drive.actuator, :3] = np.divide(
                    [0, -stiffness, -damping], drive.gear**2
                )
                model.actuator_ctrllimited[drive.control] = False
        self._torque_per_control = np.array(
            [drive.gear * model.actuator_gainprm[drive.actuator, 0] for drive in drives]
        )

    def aim(self, action: Array | None) -> None:
        """Takes the policy's targets. A joint with no position among them is held as it was in training."""
        goals = np.zeros((len(TARGET_TYPES), len(self._drives)))
        goals[0] = self.pose[self._qpos] if action is None else self._idle
        if action is not None:
            goals[self._target_types, self._target_drives] = action
        position, velocity, effort = goals
        self._beyond |= (position < self._ranges[0]) | (position > self._ranges[1])
        self._demand = self._stiffness * position + self._damping * velocity + effort

    def drive(self, data: mujoco.MjData) -> None:
        """Sets the controls for one physics step. MuJoCo applies the scene's limits on the torque."""
        feedback = self._stiffness * data.qpos[self._qpos] + self._damping * data.qvel[self._qvel]
        torque = np.where(self._is_torque, self._demand - feedback, self._demand)
        data.ctrl[self._controls] = torque / self._torque_per_control

    def hold(self, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        """Starts in the default pose. An actuator that lags would otherwise start from a control of zero."""
        self.aim(None)
        self.drive(data)
        for drive in self._drives:
            if (state := model.actuator_actadr[drive.actuator]) >= 0:
                data.act[state] = data.ctrl[drive.control]

    def range_notes(self) -> list[str]:
        names = listed((self._drives[place].name for place in np.flatnonzero(self._beyond)), most=6)
        note = (
            f"Targets went past the servo's ctrlrange, and were not clamped: {names}. If training clamped "
            "them, give the controller's action a `clip`."
        )
        return [note] if names else []

    def _gains(self, controller: Controller, joints: dict[int, int]) -> Array:
        """The stiffness and the damping of each drive."""
        motors = {joint: motor for motor, joint in joints.items()}
        given = list(zip(controller.by_motor("stiffness"), controller.by_motor("damping"), strict=True))
        gains = []
        lacking, kept, held, limp = (list[str]() for _ in range(4))
        for drive in self._drives:
            motor = motors.get(drive.joint)
            types = {target.type for target in controller.targets or () if target.motor == motor}
            # A servo's own stiffness would fight a target that is a speed or an effort.
            needs = (not types or "position" in types, types != {"effort"})
            ours = (None, None) if motor is None else given[motor]
            missing = [need and gain is None for need, gain in zip(needs, ours, strict=True)]
            own = np.where(missing, drive.own_gains or 0.0, 0.0)
            pair = [other if gain is None else gain for gain, other in zip(ours, own, strict=True)]
            gains.append(pair)
            if not types:
                (held if pair[0] else limp).append(drive.name)
            elif any(missing):
                is_usable = drive.own_gains and pair[0 if "position" in types else 1]
                (kept if is_usable else lacking).append(drive.name)
        if lacking:
            raise SimulationError(
                f"The controller lacks the stiffness or damping of {listed(lacking)}, and the scene has no "
                "servo there to take them from.",
                "Give those of training as `stiffness` and `damping` in a controller file, which can take "
                "the rest from a record with `from`, and extract again.",
            )
        where = "at 0 if training had them" if controller.idles_at_zero else "where they start"
        remarks = {
            "The scene's servos keep the gains that the controller lacks": kept,
            f"Not driven by the policy, and held {where}": held,
            "Not driven by the policy, and limp for lack of a stiffness": limp,
        }
        self.notes += [f"{remark}: {listed(names, most=6)}." for remark, names in remarks.items() if names]
        return np.array(gains).T


def _drives(model: mujoco.MjModel, driven: set[int]) -> list[_Drive]:
    """Every plain actuator that has a joint to itself. Each of the joints `driven` must have one."""
    joints = actuators_joints(model)
    if unfit := [joint for joint in sorted(driven) if joints.count(joint) != 1]:
        counts = listed(f"{joint_name(model, joint)} has {joints.count(joint)}" for joint in unfit)
        raise SimulationError(f"Each driven joint needs one actuator in the scene: {counts}.", _ADD_MOTOR)
    alone = {joint: joints.index(joint) for joint in joints if joint is not None and joints.count(joint) == 1}
    drives = {joint: _drive(model, joint, actuator) for joint, actuator in alone.items()}
    if strange := [joint_name(model, joint) for joint in sorted(driven) if drives[joint] is None]:
        problem = f"The actuators of {listed(strange)} are neither torque motors nor plain servos."
        raise SimulationError(problem, _ADD_MOTOR)
    return [drive for drive in drives.values() if drive]


def _drive(model: mujoco.MjModel, joint: int, actuator: int) -> _Drive | None:
    # In older versions of MuJoCo, every actuator has one control and one output.
    control, output = (
        int(getattr(model, name)[actuator]) if hasattr(model, name) else actuator
        for name in ("actuator_ctrladr", "actuator_outadr")
    )
    gear, bias = float(model.actuator_gear[output, 0]), int(model.actuator_biastype[actuator])
    is_affine = bias == int(mujoco.mjtBias.mjBIAS_AFFINE)
    is_plain = (
        int(model.actuator_gaintype[actuator]) == int(mujoco.mjtGain.mjGAIN_FIXED)
        and int(model.actuator_dyntype[actuator]) in (int(mujoco.mjtDyn.mjDYN_NONE), *_LAGS)
        and (is_affine or bias == int(mujoco.mjtBias.mjBIAS_NONE))
        and model.actuator_plugin[actuator] < 0
    )
    stiffness, damping = -model.actuator_biasprm[actuator, 1:3] * gear**2
    gain = model.actuator_gainprm[actuator, 0]
    own_gains = (stiffness, damping) if is_affine and (stiffness or damping or not gain) else None
    if not (is_plain and gear and (own_gains or gain)):
        return None
    return _Drive(joint_name(model, joint), joint, actuator, control, gear, own_gains)


def _target_range(model: mujoco.MjModel, drive: _Drive) -> Array:
    """The positions that the scene's own servo would have accepted."""
    if drive.own_gains and drive.own_gains[0] and model.actuator_ctrllimited[drive.control]:
        return np.sort(model.actuator_ctrlrange[drive.control] / drive.gear)
    return np.array([-np.inf, np.inf])
