"""Joins the records of one run, and a written file, into one description."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from rebuild.controller.description import Controller, Numbers
from rebuild.controller.run_facts import RunFacts
from rebuild.controller.sizes import with_evident_sizes
from rebuild.errors import OptionError, RebuildError
from rebuild.readers.robots.config import Config
from rebuild.readers.robots.controller import genesis
from rebuild.readers.robots.controller.checked import CheckedRecord
from rebuild.readers.robots.controller.deploy import DeployRecord, recorded_robot
from rebuild.readers.robots.controller.isaac_lab import IsaacLabRecord
from rebuild.readers.robots.controller.joints import Robot
from rebuild.readers.robots.controller.managers import ManagerRecord
from rebuild.readers.robots.controller.mjlab import MjlabRecord, is_mjlab
from rebuild.readers.robots.controller.record import Record

T = TypeVar("T")

_SDK_NAMES = "joint_sdk_names in env.yaml"


def is_deploy(file: Config) -> bool:
    return "joint_ids_map" in file.values


def is_env(file: Config) -> bool:
    return not is_deploy(file) and bool({"decimation", "observations"} & file.values.keys())


@dataclass(frozen=True)
class RunRecords:
    env: Config = field(default_factory=Config)
    deploy: Config = field(default_factory=Config)
    facts: RunFacts = field(default_factory=RunFacts)

    def _names(self) -> tuple[Sequence[str], Sequence[str | None]]:
        """The joints in the simulator's order and the motors in the hardware's, as far as a file has them."""
        env = IsaacLabRecord(self.env, Robot(), self.facts.groups)
        joints, motors = env.joint_order() or self.facts.joints, env.motor_order()
        if self.deploy and not joints:
            mapped = recorded_robot(self.deploy)
            if len(motors) == len(mapped.motors or ()):
                joints = Robot(tuple(motors), mapped.joint_motors).joints or ()
        return joints, motors

    @property
    def joints(self) -> Sequence[str]:
        return self._names()[0]

    def trained_robot(self, joints: Sequence[str] = (), motors: Sequence[str | None] = ()) -> Robot:
        """The robot of env.yaml, with the names that a written file gives in place of the recorded ones."""
        recorded_joints, recorded_motors = self._names()
        if not (joints := joints or recorded_joints):
            return Robot()
        if motors or recorded_motors:
            return Robot.named(joints, motors or recorded_motors, "`motors`" if motors else _SDK_NAMES)
        # The hardware's order must not depend on which of a run's two records is given.
        if self.deploy and len(recorded_robot(self.deploy).joint_motors or ()) == len(joints):
            return self.deployed_robot(joints)
        return Robot.in_order(joints)

    def deployed_robot(self, joints: Sequence[str] = (), motors: Sequence[str | None] = ()) -> Robot:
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
        return kind(self.env, robot if robot.joints else Robot(), self.facts.groups)

    def deployed(self, robot: Robot) -> CheckedRecord:
        return CheckedRecord(DeployRecord(self.deploy, robot, self.is_mjlab), self.trained(robot))

    @property
    def is_mjlab(self) -> bool:
        """Without env.yaml, the sign is an export with the metadata that mjlab writes."""
        return is_mjlab(self.env) if self.env else bool(self.facts.joints)


def of_genesis(env: Config) -> Record:
    joints = genesis.joint_order(env)
    return genesis.GenesisRecord(env, Robot.in_order(joints) if joints else Robot())


def describe(records: Sequence[Record]) -> tuple[Controller, list[RebuildError]]:
    """Each part from the first record that has it, and all that stands in the way of building it in."""
    faults: list[RebuildError] = []

    def first(read: Callable[[Record], T | None], among: Sequence[Record] = records) -> T | None:
        try:
            return next((part for part in map(read, among) if part is not None), None)
        except RebuildError as fault:
            faults.append(fault)
            return None

    def completed(read: Callable[[Record], Numbers | None]) -> Numbers | None:
        """The first record's values, and for the joints that it leaves out those of the next."""
        values = first(read)
        if not isinstance(values, tuple) or all(
            values[x] is not None for x in records[0].robot.joint_motors or ()
        ):
            return values
        others = first(read, records[1:])
        if not isinstance(others, tuple):
            return values
        return tuple(other if value is None else value for value, other in zip(values, others, strict=True))

    controller = Controller(
        period=first(lambda record: record.period()),
        motors=records[0].robot.motors,
        joint_motors=records[0].robot.joint_motors,
        default_pose=completed(lambda record: record.default_pose()),
        stiffness=completed(lambda record: record.gains("stiffness")),
        damping=completed(lambda record: record.gains("damping")),
        observation=first(lambda record: record.observation()),
        action=first(lambda record: record.action()),
    )
    controller = replace(
        controller,
        idles_at_zero=records[-1].idles_at_zero(),
        imitates_delay=any(record.imitates_delay for record in records),
    )
    return with_evident_sizes(controller), [*faults, *(x for record in records for x in record.obstacles)]
