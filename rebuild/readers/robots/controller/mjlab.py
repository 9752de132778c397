"""mjlab's env.yaml: its robot and its action terms."""

from rebuild.containers.records import Record as Saved
from rebuild.controller.description import ActionTerm, Numbers, Selection
from rebuild.readers.robots import terms
from rebuild.readers.robots.config import Config
from rebuild.readers.robots.controller.joints import compiled
from rebuild.readers.robots.controller.managers import ManagerRecord
from rebuild.readers.robots.controller.record import Gain, finite, texts

_ACTION_KEYS = (
    "class_type", "entity_name", "asset_name", "clip", "transmission_type", "actuator_names", "scale",
    "offset", "preserve_order", "use_default_offset",
)  # fmt: skip


def is_mjlab(env: Config) -> bool:
    return bool(terms.at(env.values, "scene", "entities") or terms.at(env.values, "sim", "mujoco"))


class MjlabRecord(ManagerRecord):
    def default_pose(self) -> Numbers | None:
        """A joint takes the first pattern that matches the start of its name. Null is the XML's keyframe."""
        state = self.articulation.section("init_state")
        if state.values.get("joint_pos") is None:
            return None
        pose = state.section("joint_pos")
        values: dict[str, float | None] = {str(pattern): finite(pose, pattern) for pattern in pose.values}
        if self.robot.joints is None:
            return values
        starts = [(compiled(pattern, state.place("joint_pos")).match, x) for pattern, x in values.items()]
        firsts = (next((x for matches, x in starts if matches(name)), 0.0) for name in self.robot.joints)
        return self.robot.by_motor(tuple(firsts))

    def _actuators(self) -> list[tuple[Config, Selection]]:
        """Each group of actuators that drives joints, with those joints."""
        found = []
        for group in self.articulation.section("articulation").sections("actuators"):
            self.imitates_delay |= bool(group.get("delay_max_lag"))
            group = group.section("base_cfg") or group  # A delayed actuator wraps another.
            key = "target_names_expr" if group.get("target_names_expr") else "joint_names_expr"
            if _drives_joints(group):
                found.append((group, self.robot.select(texts(group, key), False, group.place(key))))
        return found

    def gains(self, name: Gain) -> Numbers | None:
        groups = [(finite(x, name), joints) for x, joints in self._actuators() if x.get(name) is not None]
        if self.robot.joint_motors is None:
            return {pattern: gain for gain, joints in groups for pattern in joints.patterns} or None
        of_motor = {motor: gain for gain, joints in groups for motor in joints.motors or ()}
        return self.robot.by_motor(tuple(map(of_motor.get, self.robot.joint_motors)))

    def action(self) -> tuple[ActionTerm, ...] | None:
        actions = self.file.section("actions")
        keys = terms.listed_under(self.file.values, "actions")
        return tuple(self._action_term(str(key), actions.section(key)) for key in keys) or None

    def _action_term(self, key: str, term: Config) -> ActionTerm:
        # Position and velocity terms have the same fields and no class. mjlab's exporter goes by the key.
        is_position = key == "joint_pos" and "use_default_offset" in term.values and _drives_joints(term)
        if not is_position or (term.get("entity_name") or term.get("asset_name", self.asset)) != self.asset:
            problem = f"{self.file.file} does not show that the action term {key} gives joint positions."
            self.cannot_build(problem, "action")
            return ActionTerm(name=key, type=None, joints=Selection())
        term.require("mjlab", "actuator_names", "scale", "offset")
        self.require_known(term, _ACTION_KEYS, "action")
        actuated = {motor for _, joints in self._actuators() for motor in joints.motors or ()}
        among = Selection(motors=tuple(x for x in self.robot.joint_motors or () if x in actuated))
        # mjlab ignores this term's preserve_order.
        joints = self.robot.select(texts(term, "actuator_names"), False, term.place("actuator_names"), among)
        return self.joint_action(key, "position", term, joints)


def _drives_joints(section: Config) -> bool:
    transmission = section.get("transmission_type", "joint")
    return (transmission.args if isinstance(transmission, Saved) else (transmission,)) == ("joint",)
