"""The robot's body in a scene: where it starts, what it senses, and whether it has fallen."""

import math
from collections.abc import Sequence

import mujoco
import numpy as np

from rebuild.controller.description import BASE_ANG_VEL, BASE_LIN_VEL, BASE_QUAT, JOINT_POS, JOINT_VEL
from rebuild.errors import SimulationError, listed
from rebuild.graph.ports import Array

_MOST_TILT = math.radians(60)
_LEAST_HEIGHT, _LEAST_HEIGHT_ON_BELLY = 0.5, 0.85
"""As shares of the height at the start."""

_FARTHEST_GROUND = 10.0


class Robot:
    """Its base is the topmost of the bodies that hold the joints `used`."""

    def __init__(
        self, model: mujoco.MjModel, joints: dict[int, int], used: Sequence[int], count: int
    ) -> None:
        """`joints` are the scene's by motor, and `count` is the number of motors, with any gaps."""
        self.model, self.data = model, mujoco.MjData(model)
        roots = sorted({int(model.body_rootid[model.jnt_bodyid[joint]]) for joint in used})
        if len(roots) > 1:
            names = listed(model.body(root).name or f"body {root}" for root in roots)
            problem = f"The motors belong to {len(roots)} separate bodies of the scene: {names}."
            raise SimulationError(problem, "Leave one robot in the scene, and name its joints in `motors`.")
        self.base = roots[0]
        first = model.body_jntadr[self.base]
        self.is_free = first >= 0 and int(model.jnt_type[first]) == int(mujoco.mjtJoint.mjJNT_FREE)
        self._free = model.jnt_qposadr[first]
        self._motors, self._count = list(joints), count
        self._qpos = model.jnt_qposadr[list(joints.values())]
        self._qvel = model.jnt_dofadr[list(joints.values())]
        self._up, self._ground, self._height = np.zeros(3), 0.0, 0.0

    def start(self, pose: Array, heading: float) -> None:
        """At rest in `pose`, turned by `heading` about the vertical, and just touching the ground."""
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[:] = pose
        if self.is_free:
            quat = self.data.qpos[self._free + 3 : self._free + 7]
            turn = np.array([math.cos(heading / 2), 0, 0, math.sin(heading / 2)])
            mujoco.mju_mulQuat(quat, turn, quat.copy())
            for step in (0.02, 0.0005):
                self._move_until(step, touching=False)
                self._move_until(-step, touching=True)
        self.data.warning.number[:] = 0  # Deep in the ground, there may have been too many contacts.
        self.refresh()
        self._up = self._rotation[2].copy()
        self._ground = min(self._supports()[0], default=0.0)
        self._height = self._altitude - self._ground

    def refresh(self) -> None:
        """After a step, MuJoCo's positions and velocities of bodies are still those from before it."""
        mujoco.mj_kinematics(self.model, self.data)
        mujoco.mj_comPos(self.model, self.data)
        mujoco.mj_comVel(self.model, self.data)

    def sense(self) -> dict[str, Array]:
        """Every sensor that a controller can take. A gap among the motors reads zero."""
        velocity, joints = np.zeros(6), np.zeros((2, self._count))
        # XBODY is the body's own frame. BODY would be that of its principal axes of inertia.
        mujoco.mj_objectVelocity(self.model, self.data, mujoco.mjtObj.mjOBJ_XBODY, self.base, velocity, 1)
        joints[:, self._motors] = self.data.qpos[self._qpos], self.data.qvel[self._qvel]
        return {
            BASE_ANG_VEL: velocity[:3],
            BASE_LIN_VEL: velocity[3:],
            BASE_QUAT: self.data.xquat[self.base].copy(),
            JOINT_POS: joints[0],
            JOINT_VEL: joints[1],
        }

    def place(self) -> Array:
        """The base's x, y and heading."""
        return np.array([*self.data.xpos[self.base, :2], math.atan2(*self._rotation[1::-1, 0])])

    def fall(self) -> str | None:
        """How the robot has fallen, if it has. It must be asked at every step, to follow the ground."""
        if not self.is_free:
            return None
        tilt = math.acos(np.clip(self._rotation[2] @ self._up, -1, 1))
        heights, bodies = self._supports()
        self._ground = min(heights, default=self._ground)
        share = _LEAST_HEIGHT_ON_BELLY if self.base in bodies else _LEAST_HEIGHT
        if tilt <= _MOST_TILT and self._altitude - self._ground >= share * self._height:
            return None
        return "tipped over" if tilt > _MOST_TILT / 3 else "sank"

    @property
    def _altitude(self) -> float:
        """That of the whole robot's centre of mass, since a base's origin can be anywhere."""
        return float(self.data.subtree_com[self.base, 2])

    @property
    def _rotation(self) -> Array:
        return np.reshape(self.data.xmat[self.base], (3, 3))

    def _touches(self) -> tuple[Array, Array]:
        """Which contacts are between the robot and anything else, and the two bodies of each contact."""
        geoms = self.data.contact.geom
        bodies = np.where(geoms < 0, 0, self.model.geom_bodyid[geoms])  # A flex has no geom.
        is_ours = self.model.body_rootid[bodies] == self.base
        return is_ours[:, 0] != is_ours[:, 1], bodies

    def _supports(self) -> tuple[Array, Array]:
        """The heights and the bodies of the contacts that the robot could stand on, unlike a wall's."""
        touches, bodies = self._touches()
        is_level = touches & (np.abs(self.data.contact.frame[:, 2]) > 0.5)
        return self.data.contact.pos[is_level, 2], bodies[is_level]

    def _move_until(self, step: float, touching: bool) -> None:
        for _ in range(round(_FARTHEST_GROUND / abs(step))):
            mujoco.mj_fwdPosition(self.model, self.data)
            if (self._touches()[0] & (self.data.contact.dist <= 0)).any() == touching:
                return
            self.data.qpos[self._free + 2] += step
        if self.data.warning.number.any():
            raise mujoco.FatalError("it has too little memory for the contacts.")
        raise SimulationError(
            f"The robot finds no ground within {_FARTHEST_GROUND:g} m of where the scene puts it.",
            'Give the scene and not just the robot, or add <geom type="plane" size="0 0 1"/> to <worldbody>.',
        )
