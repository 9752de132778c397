"""Genesis's cfgs.pkl, which has the joints and the action, but not the terms or the period."""

from rebuild.controller.description import ActionTerm, Numbers
from rebuild.readers.robots.config import Config
from rebuild.readers.robots.controller.record import Gain, Record, finite, names, numbers


def joint_order(env: Config) -> list[str]:
    return names(env, "joint_names") or names(env, "dof_names")


class GenesisRecord(Record):
    def default_pose(self) -> Numbers | None:
        pose = self.file.section("default_joint_angles")
        if not pose or self.robot.joints is None:
            return None
        return self.robot.by_motor(tuple(finite(pose, name) for name in self.robot.joints))

    def gains(self, name: Gain) -> Numbers | None:
        key = "kp" if name == "stiffness" else "kd"
        return self.robot.by_motor(self.per_joint(self.file, key, self.robot.everything(), None))

    def action(self) -> tuple[ActionTerm, ...] | None:
        self.imitates_delay = self.file.flag("simulate_action_latency")
        if (scale := numbers(self.file, "action_scale")) is None:
            return None
        return (ActionTerm(name="action", type="position", joints=self.robot.everything(), scale=scale),)
