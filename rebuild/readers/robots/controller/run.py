"""Joins the records of one run, and a written file, into one description."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from rebuild.controller.description import Controller
from rebuild.controller.sizes import with_evident_sizes
from rebuild.errors import OptionError, RebuildError
from rebuild.readers.robots.config import Config
from rebuild.readers.robots.controller import genesis
from rebuild.readers.robots.controller.checked import CheckedRecord
from rebuild.readers.robots.controller.deploy import DeployRecord, recorded_robot
from rebuild.readers.robots.controller.isaac_lab import IsaacLabRecord
from rebuild.readers.robots.controller.joints import Robot, check_names
from rebuild.readers.robots.controller.managers import ManagerRecord
from rebuild.readers.robots.controller.mjlab import MjlabRecord, is_mjlab
from rebuild.readers.robots.controller.record import Record

T = TypeVar("T")


def is_deploy(file: Config) -> bool:
    return "joint_ids_map" in file.values


def is_env(file: Config) -> bool:
    return not is_deploy(file) and bool({"decimation", "observations"} & file.values.keys())


@dataclass(frozen=True)
class RunRecords:
    env: Config = field(default_factory=Config)
    deploy: Config = field(default_factory=Config)
    groups: Sequence[str] = ()
    """The observation groups that the policy reads, if its config names them."""
    exported_joints: Sequence[str] = ()
    """The joints in the simulator's order, as an export's metadata has them."""

    def _names(self) -> tuple[Sequence[str], Sequence[str | None]]:
        """The joints in the simulator's order and the motors in the hardware's, as far as a file has them."""
        env = IsaacLabRecord(self.env, Robot(), self.groups)
        joints, motors = env.joint_order() or self.exported_joints, env.motor_order()
        check_names(list(filter(None, motors)), "joint_sdk_names in env.yaml")
        if self.deploy and not joints:
            mapped = recorded_robot(self.deploy)
            if len(motors) == len(mapped.motors or ()):
                joints = Robot(tuple(motors), mapped.joint_motors).joints or ()
        return joints, motors

    @property
    def joints(self) -> Sequence[str]:
        return self._names()[0]

    def trained_robot(self, joints: Sequence[str] = (), motors: Sequence[str] = ()) -> Robot:
        """The robot of env.yaml, with the names that a written file gives in place of the recorded ones."""
        recorded_joints, recorded_motors = self._names()
        if not (joints := joints or recorded_joints):
            return Robot()
        whose = "`motors`" if motors else "joint_sdk_names in env.yaml"
        return Robot.named(joints, motors or recorded_motors or joints, whose)

    def deployed_robot(self, joints: Sequence[str] = (), motors: Sequence[str] = ()) -> Robot:
        """The robot of deploy.yaml. Names for its joints or its motors keep its map, and both replace it."""
        mapped = recorded_robot(self.deploy)
        joint_motors, count = mapped.joint_motors or (), len(mapped.motors or ())
        recorded_joints, recorded_motors = self._names()
        if joints and len(joints) != len(joint_motors):
            problem = f"`joints` has {len(joints)} names, and deploy.yaml has {len(joint_motors)} joints."
            raise OptionError(problem, "Name each joint of joint_ids_map, in its order.")
        joints = joints or (recorded_joints if len(recorded_joints) == len(joint_motors) else ())
        if joints and motors:
            return Robot.named(joints, motors, "`motors`")
        if motors and len(motors) != count:
            problem = f"`motors` has {len(motors)} names, and deploy.yaml has gains for {count} motors."
            raise OptionError(problem, "Name each of them, gaps too, in the hardware's order.")
        names: list[str | None] = list(motors or recorded_motors)
        names = names if len(names) == count else [None] * count
        for motor, name in zip(joint_motors, joints, strict=False):
            names[motor] = name
        return Robot(tuple(names), joint_motors)

    def trained(self, robot: Robot) -> ManagerRecord:
        kind = MjlabRecord if is_mjlab(self.env) else IsaacLabRecord
        return kind(self.env, robot if robot.joints else Robot(), self.groups)

    def deployed(self, robot: Robot) -> CheckedRecord:
        return CheckedRecord(DeployRecord(self.deploy, robot, self.is_mjlab), self.trained(robot))

    @property
    def is_mjlab(self) -> bool:
        """Without env.yaml, the sign is an export with the metadata that mjlab writes."""
        return is_mjlab(self.env) if self.env else bool(self.exported_joints)


def of_genesis(env: Config) -> Record:
    joints = genesis.joint_order(env)
    return genesis.GenesisRecord(env, Robot.named(joints, joints, "") if joints else Robot())


def describe(records: Sequence[Record]) -> tuple[Controller, list[RebuildError]]:
    """Each part from the first record that has it, and all that stands in the way of building it in."""
    faults: list[RebuildError] = []

    def first(read: Callable[[Record], T | None]) -> T | None:
        try:
            return next((part for part in map(read, records) if part is not None), None)
        except RebuildError as fault:
            faults.append(fault)
            return None

    controller = Controller(
        period=first(lambda record: record.period()),
        motors=records[0].robot.motors,
        joint_motors=records[0].robot.joint_motors,
        default_pose=first(lambda record: record.default_pose()),
        stiffness=first(lambda record: record.gains("stiffness")),
        damping=first(lambda record: record.gains("damping")),
        observation=first(lambda record: record.observation()),
        action=first(lambda record: record.action()),
    )
    controller = replace(
        controller,
        idles_at_zero=records[-1].idles_at_zero(),
        imitates_delay=any(record.imitates_delay for record in records),
    )
    return with_evident_sizes(controller), [*faults, *(x for record in records for x in record.obstacles)]
