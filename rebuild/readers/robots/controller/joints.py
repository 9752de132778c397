"""A robot's joints and motors, and the patterns by which a record chooses among them."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from rebuild import limits
from rebuild.controller.description import Numbers, Selection
from rebuild.errors import CheckpointError, OptionError, listed

T = TypeVar("T")

_CHECK = "A pattern is a regular expression for a whole name, such as .*_knee. Check it, and `joints`."


@dataclass(frozen=True)
class Robot:
    """While the joints are unknown, patterns are passed on as they are."""

    motors: tuple[str | None, ...] | None = None
    joint_motors: tuple[int, ...] | None = None

    @classmethod
    def named(cls, joints: Sequence[str], motors: Sequence[str | None], whose: str) -> "Robot":
        """`whose` says where the names of the motors come from."""
        if missing := [name for name in joints if name not in motors]:
            raise OptionError(
                f"{whose} lacks the joints {listed(missing)}. It has {listed(filter(None, motors))}.",
                "`motors` must have every name of `joints`, in the hardware's order.",
            )
        return cls(tuple(motors), tuple(map(motors.index, joints)))

    @classmethod
    def in_order(cls, joints: Sequence[str]) -> "Robot":
        """A robot whose motors are its joints."""
        return cls(tuple(joints), tuple(range(len(joints))))

    @property
    def joints(self) -> tuple[str, ...] | None:
        """Their names in the simulator's order, if all are known."""
        names = tuple(filter(None, ((self.motors or ())[motor] for motor in self.joint_motors or ())))
        return names if names and len(names) == len(self.joint_motors or ()) else None

    def everything(self) -> Selection:
        return Selection(motors=self.joint_motors)

    def select(
        self, patterns: Sequence[str], preserve_order: bool, place: str, among: Selection | None = None
    ) -> Selection:
        """The joints that match: in the simulator's order, or with `preserve_order` pattern by pattern."""
        if self.joint_motors is None:
            return Selection(patterns=tuple(patterns), preserve_order=preserve_order)
        matched = self._match(patterns, among or self.everything(), place)
        order = (
            sorted(matched, key=lambda motor: patterns.index(matched[motor])) if preserve_order else matched
        )
        return Selection(motors=tuple(order))

    def by_index(self, indices: Sequence[int], place: str) -> Selection:
        if self.joint_motors is None:
            return Selection(patterns=tuple(f"joint {index}" for index in indices), preserve_order=True)
        if max(indices) >= len(self.joint_motors):
            problem = f"{place} has the index {max(indices)}, but there are {len(self.joint_motors)} joints."
            raise CheckpointError(problem, "Check the list of joints.")
        return Selection(motors=tuple(self.joint_motors[index] for index in indices))

    def by_pattern(
        self, values: Mapping[str, T], joints: Selection, default: T, place: str
    ) -> tuple[T, ...] | dict[str, T]:
        """One value for each of the joints. It is `default` where no pattern matches."""
        if joints.motors is None:
            return dict(values)
        matched = self._match(list(values), joints, place)
        return tuple(values[matched[motor]] if motor in matched else default for motor in joints.motors)

    def by_motor(self, values: Numbers | None) -> Numbers | None:
        """Values for all joints in the simulator's order, as values for all motors in the hardware's."""
        if self.joint_motors is None or values is None or isinstance(values, dict):
            return values
        each = values if isinstance(values, tuple) else (values,) * len(self.joint_motors)
        of_motor = dict(zip(self.joint_motors, each, strict=True))
        found = tuple(map(of_motor.get, range(len(self.motors or ()))))
        return None if set(found) == {None} else found

    def _match(self, patterns: Sequence[str], among: Selection, place: str) -> dict[int, str]:
        """The one pattern that matches each motor's joint. The rules are those of Isaac Lab and mjlab."""
        if self.joints is None:
            problem = f"{place} has patterns, but deploy.yaml does not name its joints."
            raise OptionError(problem, "Add `joints`, with their names in the simulator's order.")
        names = {motor: str((self.motors or ())[motor]) for motor in among.motors or ()}
        matched: dict[int, str] = {}
        for pattern in patterns:
            matches = compiled(pattern, place).fullmatch
            if not (found := [motor for motor, name in names.items() if matches(name)]):
                problem = f"The pattern {pattern!r} of {place} matches none of {listed(names.values(), 40)}."
                raise OptionError(problem, _CHECK)
            if twice := [motor for motor in found if motor in matched]:
                problem = f"In {place}, both {matched[twice[0]]!r} and {pattern!r} match {names[twice[0]]}."
                raise OptionError(problem, _CHECK)
            matched |= dict.fromkeys(found, pattern)
        return {motor: matched[motor] for motor in names if motor in matched}


def compiled(pattern: str, place: str) -> re.Pattern[str]:
    # Python's matcher backtracks, so each further repeat or choice multiplies its time.
    if (
        len(re.findall(r"[(?]", pattern)) > 12
        or re.search(r"\)[*+{]", pattern)
        or _repeats(pattern) > limits.PATTERN_REPEATS
    ):
        raise OptionError(
            f"The pattern {pattern!r} of {place} is past the limit of {limits.PATTERN_REPEATS} repeats and "
            "12 groups or options, or repeats a group.",
            "Write it as several simpler patterns.",
        )
    try:
        return re.compile(pattern)
    except re.error as error:
        raise OptionError(f"The pattern {pattern!r} of {place} is not valid: {error}.", _CHECK) from None


def _repeats(pattern: str) -> int:
    """The most repeats on one way through a pattern's alternatives."""

    def most(alternatives: str) -> int:
        return max(len(re.findall(r"[*+{]", choice)) for choice in alternatives.split("|"))

    # A bar or a bracket is a plain letter after a backslash, or in a class.
    text, groups = re.sub(r"\\.|\[\^?\]?(?:\\.|[^\]\\]){0,200}\]", "x", pattern), 1
    while groups:
        text, groups = re.subn(r"\(([^()]*)\)", lambda group: "*" * most(group[1]), text)
    return most(text)


def check_names(names: Collection[str], place: str) -> None:
    if len(names) > limits.JOINTS or max(map(len, names), default=0) > limits.JOINT_NAME:
        problem = f"{place} is past the limit of {limits.JOINTS} names of {limits.JOINT_NAME} characters."
        raise OptionError(problem)
    if twice := [name for name in dict.fromkeys(names) if list(names).count(name) > 1]:
        raise OptionError(f"{place} has {twice[0]!r} twice.", "Give each joint and motor a name of its own.")
