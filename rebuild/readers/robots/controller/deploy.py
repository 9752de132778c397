"""unitree_rl_lab's deploy.yaml, in which the simulator has settled the sizes and the joints' order."""

from typing import Any

from rebuild import limits
from rebuild.controller.description import (
    COMMAND,
    JOINT_TERMS,
    SENSORS,
    ActionTerm,
    Group,
    Numbers,
    Selection,
    TargetType,
    Term,
    TermKind,
)
from rebuild.errors import CheckpointError, UnsupportedError
from rebuild.readers.robots import terms
from rebuild.readers.robots.config import Config
from rebuild.readers.robots.controller.joints import Robot
from rebuild.readers.robots.controller.record import (
    MJLAB_STILL_BELOW,
    SINE_AND_COSINE,
    Gain,
    Record,
    frames,
    indices,
    interval,
    numbers,
    positive,
)

_KINDS: dict[str, tuple[TermKind, set[str]]] = {
    "base_lin_vel": ("base_lin_vel", {"asset_cfg"}),
    "base_ang_vel": ("base_ang_vel", {"asset_cfg"}),
    "projected_gravity": ("projected_gravity", {"asset_cfg"}),
    "joint_pos": ("joint_pos", {"asset_cfg"}),
    "joint_pos_rel": ("joint_pos_rel", {"asset_cfg"}),
    "joint_vel_rel": ("joint_vel", {"asset_cfg"}),
    "last_action": ("last_action", {"action_name"}),
    "gait_phase": ("phase", {"period"}),
}
"""The file has no functions, so the key is all there is. With other parameters, it is a fork's own term."""

_TYPES: dict[str, TargetType] = {"JointPositionAction": "position", "JointVelocityAction": "velocity"}
_COMMAND = "velocity_commands"
_SWITCHES = ("use_gym_history", "scale_first")


def recorded_robot(deploy: Config) -> Robot:
    """There are as many motors as gains, and none has a name."""
    if len(set(joint_motors := indices(deploy, "joint_ids_map"))) < len(joint_motors):
        raise deploy.wrong("joint_ids_map", "a motor of its own for each joint")
    motors = max(min(len(deploy.items("stiffness")), limits.JOINTS), max(joint_motors) + 1)
    return Robot((None,) * motors, tuple(joint_motors))


def _keys(observations: Config) -> list[str]:
    """The keys of the terms, whether or not they are in groups."""
    inner = (key for group in observations.values.values() for key in terms.at(group))
    return list(map(str, [*observations.values, *inner]))


def follows_limbs(deploy: Config) -> bool:
    """Whether the joints come limb by limb, as in MuJoCo. In PhysX they come level by level."""
    motors = recorded_robot(deploy).joint_motors or ()
    return len(motors) >= 10 and all(motors[start + 1] == motors[start] + 1 for start in (0, 1, 3, 4))


class DeployRecord(Record):
    def __init__(self, file: Config, robot: Robot, is_mjlab: bool) -> None:
        """unitree_rl_mjlab writes the same file, and there `gait_phase` is zero at rest."""
        super().__init__(file, robot)
        self._still_below = MJLAB_STILL_BELOW if is_mjlab else None

    def idles_at_zero(self) -> bool:
        return True

    def period(self) -> float | None:
        return positive(self.file, "step_dt")

    def default_pose(self) -> Numbers | None:
        return self.robot.by_motor(
            self.per_joint(self.file, "default_joint_pos", self.robot.everything(), None)
        )

    def gains(self, name: Gain) -> Numbers | None:
        """These alone are in the motors' order, which a written file may have changed."""
        if (values := numbers(self.file, name)) is None:
            return None
        own = recorded_robot(self.file)
        if not isinstance(values, tuple) or len(values) != len(own.motors or ()):
            raise CheckpointError(
                f"{self.file.place(name)} has {len(self.file.items(name))} numbers, and the robot has "
                f"{len(own.motors or ())} motors.",
                f"Write a controller file with `from: {self.file.file}`, and give `stiffness` and `damping` "
                "there, each as a list in the order of the joints.",
            )
        if (own.joint_motors, len(values)) == (self.robot.joint_motors, len(self.robot.motors or ())):
            return values
        return self.robot.by_motor(tuple(values[motor] for motor in own.joint_motors or ()))

    def observation(self) -> tuple[Group, ...] | None:
        observations = self.file.section("observations")
        if not (parts := terms.listed_under(self.file.values, "observations")):
            return None
        # For a network with several inputs, the file has a level for each.
        if any({"params", "scale", "history_length"} & part.keys() for part in parts.values()):
            return (self._group("obs", observations),)
        return tuple(self._group(str(name), observations.section(name)) for name in parts)

    def _group(self, name: str, group: Config) -> Group:
        found, scale_first = [], False
        for key in group.values:
            if key == "scale_first":  # It holds for the terms after it.
                scale_first = group.flag(key)
            elif key not in _SWITCHES and group.values[key] is not None:
                found.append(self._term(str(key), group.section(key), scale_first))
        if not group.flag("use_gym_history"):
            return Group(name=name, terms=tuple(found))
        if len({term.history for term in found}) > 1:
            problem = f"{group.place('use_gym_history')} joins whole frames, but the terms' histories differ."
            self.cannot_build(problem, "observation")
        return Group(name=name, terms=tuple(found), history_order="time")

    def _term(self, key: str, term: Config, scale_first: bool) -> Term:
        self.require_known(term, ("params", "clip", "scale", "history_length"), "observation")
        if "scale" not in term.values:
            term.require("unitree_rl_lab", "scale")
        parameters, scale = term.section("params"), numbers(term, "scale")
        common: dict[str, Any] = {"clip": interval(term, "clip"), "history": frames(term, "history_length")}
        common |= {
            "scale": 1.0 if scale is None else scale,
            "scale_first": scale_first and bool(common["clip"]),
        }
        kind, known = _KINDS.get(key, ("input", set()))
        asset = parameters.section("asset_cfg")
        if kind == "input" or not parameters.values.keys() <= known or asset.get("name", "robot") != "robot":
            return self._input(key, common)
        if kind == "phase":
            parameters.require("unitree_rl_lab", "period")
            common |= {"period": positive(parameters, "period"), "shifts": SINE_AND_COSINE}
            common["still_below"] = self._still_below
        joints = self.indexed(asset) if kind in JOINT_TERMS else None
        return Term(
            name=key, kind=kind, joints=joints, action=parameters.text("action_name") or None, **common
        )

    def _input(self, key: str, common: dict[str, Any]) -> Term:
        if key in SENSORS:
            problem = (
                f"{self.file.file} does not show what computes the term {key}. As an input, it would be "
                "taken for the sensor of that name."
            )
            advice = "Give the run's env.yaml. Or give the term another key, under which the export takes it."
            self.obstacles.append(UnsupportedError(problem, advice))
        # The C++ of the forks has a key for each device that gives the command, such as a keyboard.
        commands = {name for name in _keys(self.file.section("observations")) if name.endswith(_COMMAND)}
        if key != _COMMAND and commands != {key}:
            return Term(name=key, kind="input", **common)
        return Term(
            name=COMMAND, kind="input", size=None if isinstance(common["scale"], tuple) else 3, **common
        )

    def action(self) -> tuple[ActionTerm, ...] | None:
        actions = self.file.section("actions")
        keys = terms.listed_under(self.file.values, "actions")
        return tuple(self._action_term(str(key), actions.section(key)) for key in keys) or None

    def _action_term(self, key: str, term: Config) -> ActionTerm:
        # Under any other key, the file's writer records an offset of 0 in place of the pose.
        if (type := _TYPES.get(key)) is None:
            problem = f"The action term {key} in {self.file.file} is none of {', '.join(_TYPES)}."
            self.cannot_build(problem, "action")
            return ActionTerm(name=key, type=None, joints=Selection())
        self.require_known(term, ("clip", "joint_names", "scale", "offset", "joint_ids"), "action")
        for name in {"scale", "offset"} - term.values.keys():
            term.require("unitree_rl_lab", name)
        joints = self.indexed(term)
        offset = self.per_joint(term, "offset", joints, 0.0)
        pose = self.default_pose()
        if (
            type == "position"
            and isinstance(pose, tuple)
            and offset == tuple(pose[x] for x in joints.motors or ())
        ):
            offset = None
        return self.scaled_action(key, type, term, joints, offset)
