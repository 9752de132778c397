"""Isaac Lab's env.yaml: its robot and its action terms."""

from rebuild.controller.description import ActionTerm, Numbers, Selection, TargetType
from rebuild.errors import CheckpointError
from rebuild.readers.robots import terms
from rebuild.readers.robots.config import Config
from rebuild.readers.robots.controller.managers import ManagerRecord, stock_name
from rebuild.readers.robots.controller.record import Gain, names, texts

_TYPES: dict[str | None, TargetType] = {
    "JointPositionAction": "position", "JointVelocityAction": "velocity", "JointEffortAction": "effort",
}  # fmt: skip
_ACTION_KEYS = (
    "class_type", "asset_name", "debug_vis", "clip", "joint_names", "scale", "offset", "preserve_order",
    "use_default_offset",
)  # fmt: skip


class IsaacLabRecord(ManagerRecord):
    def joint_order(self) -> list[str]:
        """Isaac Lab 3 may list the joints. A word in that place names an order that no file has."""
        is_listed = isinstance(self.articulation.get("joint_ordering"), list | tuple)
        return names(self.articulation, "joint_ordering") if is_listed else []

    def motor_order(self) -> list[str | None]:
        """unitree_rl_lab lists the motors, with no name for a gap."""
        return [name or None for name in names(self.articulation, "joint_sdk_names", has_gaps=True)]

    def default_pose(self) -> Numbers | None:
        if not (state := self.articulation.section("init_state")):
            return None
        return self.robot.by_motor(self.per_joint(state, "joint_pos", self.robot.everything(), 0.0))

    def gains(self, name: Gain) -> Numbers | None:
        """A gain that is null comes from the robot's USD file, and stays unknown."""
        of_motor: dict[int, float | None] = {}
        of_pattern: dict[str, float | None] = {}
        actuators = self.articulation.section("actuators")
        for key in terms.listed_under(self.articulation.values, "actuators"):
            if (group := actuators.section(key)).get(name) is None:
                continue
            self.imitates_delay |= bool(group.get("max_delay"))
            joints = self.robot.select(
                texts(group, "joint_names_expr"), False, group.place("joint_names_expr")
            )
            values = self.per_joint(group, name, joints, 0.0)
            if isinstance(values, dict):
                of_pattern |= {f"{pattern} of {key}": value for pattern, value in values.items()}
            elif joints.motors is None:
                of_pattern |= dict.fromkeys(joints.patterns, None if isinstance(values, tuple) else values)
            else:
                each = values if isinstance(values, tuple) else (values,) * len(joints.motors)
                for motor, value in zip(joints.motors, each, strict=True):
                    if of_motor.setdefault(motor, value) != value:
                        problem = (
                            f"{group.place(name)} is the second that {(self.robot.motors or ())[motor]} gets."
                        )
                        raise CheckpointError(problem, f"Write a controller file with `from` and `{name}`.")
        if of_motor:
            return self.robot.by_motor(tuple(map(of_motor.get, self.robot.joint_motors or ())))
        return of_pattern or None

    def action_term(self, key: str, term: Config) -> ActionTerm:
        type = _TYPES.get(stock_name(term.get("class_type")))
        if type is None or term.get("asset_name", self.asset) != self.asset:
            why = "which rebuild does not know" if type is None else f"for another asset than {self.asset}"
            problem = f"The action term {key} in {self.file.file} is {term.get('class_type')}, {why}."
            self.cannot_build(problem, "action")
            return ActionTerm(name=key, type=None, joints=Selection())
        last = "offset" if type == "effort" else "use_default_offset"
        term.require("Isaac Lab", "joint_names", "scale", "offset", last)
        if (
            list(self.file.values)[-1] == "actions"
        ):  # The oldest releases lack this key, and so may a cut file.
            term.require("Isaac Lab", "preserve_order")
        self.require_known(term, _ACTION_KEYS, "action")
        patterns = texts(term, "joint_names")
        joints = self.robot.select(patterns, term.flag("preserve_order"), term.place("joint_names"))
        is_reordering = term.flag("preserve_order") and joints.motors != self.robot.joint_motors
        is_all = sorted(joints.motors or ()) == sorted(self.robot.joint_motors or ())
        if is_reordering and is_all and str(term.get("class_type")).startswith("omni."):
            problem = (
                f"{term.place('preserve_order')} reorders all joints, which most of Isaac Lab 1 ignored."
            )
            self.cannot_build(problem, "action")
        return self.joint_action(key, type, term, joints)
