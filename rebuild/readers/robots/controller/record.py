"""What every record of a controller answers, and the kinds of value that all of them hold."""

import math
from typing import Literal

from rebuild import limits
from rebuild.containers.records import Record as Saved
from rebuild.containers.records import class_name
from rebuild.controller.description import ActionTerm, Group, Interval, Numbers, Selection, TargetType
from rebuild.errors import RebuildError, UnsupportedError
from rebuild.readers.robots.config import Config
from rebuild.readers.robots.controller.joints import Robot, check_names

Gain = Literal["stiffness", "damping"]
SINE_AND_COSINE = (0.0, 0.25)
MJLAB_STILL_BELOW = 0.1
"""The length of the command below which unitree_rl_mjlab's phase is zero."""

_LARGEST = 3e38


class Record:
    """A file that may hold any of these parts. Each is read when asked for, and is None if absent."""

    def __init__(self, file: Config, robot: Robot) -> None:
        self.file, self.robot = file, robot
        self.obstacles: list[RebuildError] = []
        """Why the parts that were read can be described, but not built in."""
        self.imitates_delay = False

    def idles_at_zero(self) -> bool:
        return False

    def period(self) -> float | None:
        return None

    def default_pose(self) -> Numbers | None:
        return None

    def gains(self, name: Gain) -> Numbers | None:
        return None

    def observation(self) -> tuple[Group, ...] | None:
        return None

    def action(self) -> tuple[ActionTerm, ...] | None:
        return None

    def cannot_build(self, problem: str, part: str) -> None:
        """Note an obstacle, which the user gets around by writing `part` out."""
        advice = (
            f"If you know what it does, write a controller file with `from: {self.file.file}` and an "
            f"`{part}` of its own. Or leave out --controller, and do this in your control loop."
        )
        self.obstacles.append(UnsupportedError(problem, advice))

    def require_known(self, section: Config, known: tuple[str, ...], part: str) -> None:
        """Note each setting that is switched on, and is not `known`."""
        for name, value in section.values.items():
            if name not in known and value not in (None, False, {}, [], ()):
                self.cannot_build(f"{section.place(name)} is a setting that rebuild does not know.", part)

    def per_joint(
        self, section: Config, name: str, joints: Selection, default: float | None
    ) -> Numbers | None:
        """One number, a list in the order of `joints`, or patterns, which leave `default` elsewhere."""
        if isinstance(section.get(name), dict):
            patterns = section.section(name)
            values = {str(key): finite(patterns, key) for key in patterns.values}
            return self.robot.by_pattern(values, joints, default, section.place(name))
        if (found := numbers(section, name)) is None:
            return default
        if isinstance(found, tuple) and joints.motors is not None and len(found) != len(joints.motors):
            raise section.wrong(name, f"one number, or one for each of the {len(joints.motors)} joints,")
        return found

    def scaled_action(
        self, name: str, type: TargetType, term: Config, joints: Selection, offset: Numbers | None
    ) -> ActionTerm:
        """An action term with its scale and its clip, which all records write alike."""
        scale, clip = self.per_joint(term, "scale", joints, 1.0), self._action_clip(term, joints)
        scale = 1.0 if scale is None else scale
        return ActionTerm(name=name, type=type, joints=joints, scale=scale, offset=offset, clip=clip)

    def _action_clip(
        self, term: Config, joints: Selection
    ) -> tuple[Interval, ...] | dict[str, Interval] | None:
        """One interval for all, a list with one for each of `joints`, or patterns."""
        if (clip := term.get("clip")) is None:
            return None
        if isinstance(clip, dict):
            patterns = term.section("clip")
            ends = {str(key): interval(patterns, key) or (None, None) for key in patterns.values}
            return self.robot.by_pattern(ends, joints, (None, None), term.place("clip"))
        items = term.elements("clip")
        if not isinstance(items.values.get(0), list | tuple):
            return (interval(term, "clip") or (None, None),) * len(joints.motors or [0])
        if joints.motors is not None and len(items.values) != len(joints.motors):
            raise term.wrong("clip", f"an interval for each of the {len(joints.motors)} joints")
        return tuple(interval(items, index) or (None, None) for index in items.values)

    def indexed(self, section: Config) -> Selection:
        """The joints that `joint_ids` gives: null or a whole slice for all, or else their indices."""
        given = section.get("joint_ids")
        if given is None or (isinstance(given, Saved) and class_name(given) == "builtins.slice"):
            if given is not None and set(given.args) != {None}:
                raise section.wrong("joint_ids", "a list of indices")
            return self.robot.everything()
        return self.robot.by_index(indices(section, "joint_ids"), section.place("joint_ids"))


def finite(section: Config, name: str) -> float:
    if not abs(value := section.number(name, math.nan)) < _LARGEST:
        raise section.wrong(name, "a finite number")
    return value


def positive(section: Config, name: str) -> float | None:
    if section.get(name) is None:
        return None
    if not (value := finite(section, name)) > 1e-9:
        raise section.wrong(name, "a positive number")
    return value


def numbers(section: Config, name: str) -> float | tuple[float, ...] | None:
    if not isinstance(section.get(name), list | tuple):
        return None if section.get(name) is None else finite(section, name)
    items = section.elements(name)
    return tuple(finite(items, index) for index in items.values)


def interval(section: Config, name: str) -> Interval | None:
    if section.get(name) is None:
        return None
    if len(section.items(name)) != 2:
        raise section.wrong(name, "[low, high]")
    low, high = section.interval(name, (0, 0))
    if low > high or low > _LARGEST or high < -_LARGEST:
        raise section.wrong(name, "[low, high]")
    return (low if low > -_LARGEST else None, high if high < _LARGEST else None)


def count(section: Config, name: str, least: int, most: int) -> int | None:
    if (value := section.get(name)) is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise section.wrong(name, f"a whole number from {least} to {most:,}")
    return value


def frames(section: Config, name: str) -> int:
    """The length of a history, in which 0 and 1 both mean one frame."""
    return count(section, name, 0, limits.FRAMES) or 1


def indices(section: Config, name: str) -> list[int]:
    if isinstance(section.get(name), int):
        return [count(section, name, 0, limits.JOINTS - 1) or 0]
    items = section.elements(name)
    if not 0 < len(items.values) <= limits.JOINTS or None in items.values.values():
        raise section.wrong(name, "a list of indices")
    return [count(items, index, 0, limits.JOINTS - 1) or 0 for index in items.values]


def texts(section: Config, name: str) -> list[str]:
    """One name or pattern, or a list of them."""
    items = [value] if isinstance(value := section.get(name), str) else section.items(name)
    if not all(isinstance(item, str) for item in items):
        raise section.wrong(
            name, "a list of names, with quotes around any that looks like a number or a truth,"
        )
    return items


def names(section: Config, name: str, has_gaps: bool = False) -> list[str]:
    """The names of joints or motors. With `has_gaps`, one may be empty."""
    if ("" in (found := texts(section, name)) and not has_gaps) or isinstance(section.get(name), str):
        raise section.wrong(name, "a list of names")
    check_names(list(filter(None, found)), section.place(name))
    return found
