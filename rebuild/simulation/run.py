"""The loop: sensors to the policy, its targets to the motors, and physics for one period."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np

from rebuild.bundle import Bundle
from rebuild.controller.description import COMMAND
from rebuild.errors import SimulationError, listed
from rebuild.graph.ports import Array
from rebuild.simulation import scene
from rebuild.simulation.inputs import checked_controller
from rebuild.simulation.matching import find_joints, used_motors
from rebuild.simulation.motors import Motors
from rebuild.simulation.robot import Robot

Actor = Callable[[dict[str, Array], Any], tuple[Array, Any]]
"""From the inputs and the state, which is None at first, to the action and the next state, like `predict`."""

HEADINGS = (0, 120, 240)
"""In degrees. Gravity that is turned the wrong way, or a gyro in the world's frame, walks well from some."""

SECONDS = 10.0
SETTLING = 0.2
"""The share of a run that its mean speed leaves out."""

_PERIODS = (1e-4, 1.0)
_OUT_OF_MEMORY = (int(mujoco.mjtWarning.mjWARN_CONTACTFULL), int(mujoco.mjtWarning.mjWARN_CNSTRFULL))
_FASTEST = 1e4
"""In m/s or rad/s. MuJoCo itself objects only at 1e10, and by then a blow-up may have passed for a fall."""


class Moment(NamedTuple):
    time: float
    qpos: Array
    place: Array


class Trial(NamedTuple):
    heading: int
    moments: list[Moment]
    """The start, and the end of each period."""
    fall: str | None
    """How the robot fell at the last moment, if it did."""

    @property
    def speed(self) -> Array:
        """The mean forward, sideways and turning speed, in a level frame that turns with the robot."""
        moments = self.moments[int(SETTLING * len(self.moments)) :]
        x, y, heading = np.transpose([moment.place for moment in moments])
        heading = np.unwrap(heading)
        moved = np.sum(np.diff(x + 1j * y) * np.exp(-0.5j * (heading[1:] + heading[:-1])))
        seconds = moments[-1].time - moments[0].time
        return np.divide([moved.real, moved.imag, heading[-1] - heading[0]], seconds)


class Simulation:
    """A bundle's controller in a scene. Whatever does not fit is refused before anything runs."""

    def __init__(self, bundle: Bundle, path: Path, command: Sequence[float] | None) -> None:
        self._controller = controller = checked_controller(bundle, command)
        self._inputs = [port.name for port in bundle.graph.observations]
        self._command = np.array(command or (), np.float32)
        self.period = controller.period or 0.0
        if not _PERIODS[0] <= self.period <= _PERIODS[1]:
            problem = f"A period of {self.period:g} s is outside {_PERIODS[0]:g} to {_PERIODS[1]:g} s."
            raise SimulationError(problem, "Give `period` in seconds: 50 actions a second are 0.02.")
        with scene.caught_warnings() as self._warnings:
            self.model = model = scene.load(path)
        self._timestep = model.opt.timestep
        self._substeps = scene.fit_timestep(model, self.period)
        self.match = find_joints(model, controller)
        used = [self.match.joints[motor] for motor in used_motors(controller)]
        self.robot = Robot(model, self.match.joints, used, len(controller.motors or ()))
        self._motors = Motors(model, controller, self.match.joints)

    def run(self, actor: Actor, seconds: float = SECONDS) -> list[Trial]:
        headings = HEADINGS if self.robot.is_free else HEADINGS[:1]
        with scene.caught_warnings() as warnings:
            try:
                trials = [self._trial(actor, heading, round(seconds / self.period)) for heading in headings]
            except mujoco.FatalError as error:
                raise SimulationError(
                    f"MuJoCo gave up: {error}", 'If it lacks memory, raise <size memory="..."/> in the scene.'
                ) from None
        self._warnings += warnings
        return trials

    @property
    def notes(self) -> list[str]:
        """Where the simulation departs from the scene or the controller, in the runs so far."""
        notes = [*self._motors.notes, *self._motors.range_notes()]
        if not self.robot.is_free:
            notes.append("The base has no free joint, so there was one run, and no fall was looked for.")
        if not math.isclose(self._timestep, timestep := self.model.opt.timestep, rel_tol=1e-5):
            notes.append(
                f"The timestep is {timestep:.4g} s in place of {self._timestep:g} s, to divide the period."
            )
        return notes + [f"MuJoCo warned: {warning}" for warning in list(dict.fromkeys(self._warnings))[:3]]

    def _trial(self, actor: Actor, heading: int, steps: int) -> Trial:
        robot, motors, data = self.robot, self._motors, self.robot.data
        robot.start(motors.pose, math.radians(heading))
        motors.hold(self.model, data)
        moments, state, fall = [self._moment(0.0)], None, None
        while len(moments) <= steps and not fall:
            when = f"{moments[-1].time:.2f} s from the heading of {heading} degrees"
            readings = robot.sense() | {COMMAND: self._command}
            action, state = actor({name: readings[name].astype(np.float32) for name in self._inputs}, state)
            self._check_action(action, when)
            motors.aim(action)
            for _ in range(self._substeps):
                motors.drive(data)
                mujoco.mj_step(self.model, data)
            self._check_physics(when)
            robot.refresh()
            moments.append(self._moment(len(moments) * self.period))
            fall = robot.fall()
        return Trial(heading, moments, fall)

    def _moment(self, time: float) -> Moment:
        return Moment(time, self.robot.data.qpos.copy(), self.robot.place())

    def _check_action(self, action: Array, when: str) -> None:
        if not (is_finite := np.isfinite(action)).all():
            pairs = zip(self._controller.targets or (), is_finite, strict=True)
            names = listed(self._controller.motor_name(target.motor) for target, fine in pairs if not fine)
            raise SimulationError(
                f"The policy gave NaN or infinity for {names}, after {when}.",
                "Its inputs were finite. Check the command's size and the controller's scales, or take an "
                "earlier checkpoint.",
            )

    def _check_physics(self, when: str) -> None:
        """MuJoCo goes on after any of its warnings, and after some it puts the scene back to its start."""
        data = self.robot.data
        if (kinds := np.flatnonzero(data.warning.number)).size:
            sign = mujoco.mju_warningText(int(kinds[0]), int(data.warning.lastinfo[kinds[0]]))
            if kinds[0] in _OUT_OF_MEMORY:
                raise mujoco.FatalError(sign)
        elif not (fastest := np.abs(data.qvel).max()) < _FASTEST:
            sign = f"A joint's speed is {fastest:.3g}."
        else:
            return
        raise SimulationError(
            f"The simulation broke down after {when}, which is not a fall. {sign}",
            f"Check the gains and the action's scale. Stiff gains need a shorter <option timestep> than "
            f"{self.model.opt.timestep:.4g}, or joints with the `armature` of their motors.",
        )
