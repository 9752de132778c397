"""deploy.yaml, held against the env.yaml that training wrote beside it.

deploy.yaml knows a term only by its key, is often edited by hand, and has three digits of each number. Where
the two agree, the numbers are taken from env.yaml.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec.structs import replace

from rebuild.controller.description import COMMAND, ActionTerm, Group, Numbers, Selection, Term
from rebuild.controller.wording import shown
from rebuild.errors import RebuildError
from rebuild.readers.robots.controller.deploy import DeployRecord
from rebuild.readers.robots.controller.managers import SENSOR, ManagerRecord
from rebuild.readers.robots.controller.record import Gain, Record

T = TypeVar("T")

_ROUNDING = 0.0051


class _Disagreement(Exception):
    pass


class CheckedRecord(Record):
    def __init__(self, deployed: DeployRecord, trained: ManagerRecord) -> None:
        super().__init__(deployed.file, deployed.robot)
        self._deployed, self._trained, self.obstacles = deployed, trained, deployed.obstacles
        self.disagreements: list[str] = []
        self._slack = trained.pose_spread()  # deploy.yaml has the pose that one environment drew.

    def _part(self, read: Callable[[Record], T | None], merge: Callable[[T, T], T]) -> T | None:
        """One part of deploy.yaml, merged with that of env.yaml. If they disagree, it stays as it is."""
        if (deployed := read(self._deployed)) is None:
            return None
        known_obstacles = len(self._trained.obstacles)
        try:
            trained = read(self._trained)
            self.imitates_delay |= self._trained.imitates_delay
            if fresh := self._trained.obstacles[known_obstacles:]:
                raise fresh[0]
            return deployed if trained is None else merge(deployed, trained)
        except RebuildError as error:
            self.disagreements.append(f"{self.file.file} may not say all that training did. {error.problem}")
        except _Disagreement as difference:
            what, own, other = difference.args
            self.disagreements.append(f"{what} is {own} in {self.file.file}, and {other} in env.yaml.")
        return deployed

    def idles_at_zero(self) -> bool:
        return (self._trained if self._trained.file else self._deployed).idles_at_zero()

    def period(self) -> float | None:
        return self._part(lambda record: record.period(), lambda *both: _exact("The period", *both))

    def default_pose(self) -> Numbers | None:
        return self._part(
            lambda record: record.default_pose(), lambda a, b: _exact("The pose", a, b, 0.0, self._slack)
        )

    def gains(self, name: Gain) -> Numbers | None:
        def merge(deployed: Numbers, trained: Numbers) -> Any:
            # Patterns do not show which motors they leave to the robot's own file.
            return deployed if isinstance(trained, dict) else _exact(f"The {name}", deployed, trained)

        return self._part(lambda record: record.gains(name), merge)

    def observation(self) -> tuple[Group, ...] | None:
        return self._part(lambda record: record.observation(), _observation)

    def action(self) -> tuple[ActionTerm, ...] | None:
        return self._part(lambda record: record.action(), self._action)

    def _action(
        self, deployed: tuple[ActionTerm, ...], trained: tuple[ActionTerm, ...]
    ) -> tuple[ActionTerm, ...]:
        _same("The action's types", *([term.type for term in side] for side in (deployed, trained)))
        return tuple(map(self._action_term, deployed, trained))

    def _action_term(self, own: ActionTerm, other: ActionTerm) -> ActionTerm:
        what = f"of the action term {own.name}"
        _same_joints(f"The motors {what}", own.joints, other.joints)
        offset = None
        if (own.offset, other.offset) != (None, None):
            offsets = _offsets(own, self._deployed), _offsets(other, self._trained)
            offset = _exact(f"The offset {what}", *offsets, 0.0, self._slack)
        unbounded = ((None, None),) * len(own.joints.motors or ())
        clip = _exact(f"The clip {what}", own.clip or unbounded, other.clip or unbounded, (None, None))
        scale = _exact(f"The scale {what}", own.scale, other.scale, 1.0)
        return replace(own, scale=scale, offset=offset, clip=own.clip and clip)


def _offsets(term: ActionTerm, record: Record) -> Any:
    if term.offset is not None:
        return term.offset
    pose = record.default_pose()
    return tuple(pose[motor] for motor in term.joints.motors or ()) if isinstance(pose, tuple) else pose


def _observation(deployed: tuple[Group, ...], trained: tuple[Group, ...]) -> tuple[Group, ...]:
    own, others = ([term for group in side for term in group.terms] for side in (deployed, trained))
    if len(own) != len(others):
        raise _Disagreement(
            "The observation", *(shown([term.name for term in side]) for side in (own, others))
        )
    places = {term.name: place for place, term in enumerate(others) if term.kind == "input"}
    for place, term in enumerate(own):
        if term.kind == "input" and term.name != COMMAND:
            _same(f"The place of the term {term.name}", place + 1, places.get(term.name, place) + 1)
    if any(term.history > 1 for term in own):
        orders = (
            {str(group.history_order) for group in side if len(group.terms) > 1}
            for side in (deployed, trained)
        )
        _same("The order of the history", *map(sorted, orders))
    merged = iter(map(_term, own, others))
    return tuple(replace(group, terms=tuple(next(merged) for _ in group.terms)) for group in deployed)


def _term(own: Term, other: Term) -> Term:
    what = f"of the term {own.name}"
    # Under a key that deploy.yaml does not define, env.yaml may well have a stock function.
    if own.kind == "input" and other.kind != "input":
        if not other.joints or other.joints.motors:
            own = replace(other, name=own.name, clip=own.clip, scale=own.scale, history=own.history)
    elif own.kind != other.kind and not (other.name == own.kind and str(other.function).startswith(SENSOR)):
        raise _Disagreement(f"The term {own.name}", own.kind, other.function or other.kind)
    elif own.joints and other.joints:
        _same_joints(f"The motors {what}", own.joints, other.joints)
    if own.kind == "phase":
        period = _exact(f"The period {what}", own.period, other.period)
        own = replace(own, period=period, still_below=other.still_below)
    _same(f"The history {what}", own.history, other.history)
    if own.scale_first:
        _same(f"The first step {what}", "its scale", "its clip")
    (clip,) = _exact(f"The clip {what}", (own.clip or (None, None),), (other.clip or (None, None),))
    scale = _exact(f"The scale {what}", own.scale, other.scale)
    return replace(
        own, scale=scale, clip=own.clip and clip, function=other.function if own.kind == "input" else None
    )


def _same(what: str, own: Any, other: Any) -> None:
    if own != other:
        raise _Disagreement(what, shown(own), shown(other))


def _same_joints(what: str, own: Selection, other: Selection) -> None:
    if other.motors is not None:
        _same(what, own.motors, other.motors)


def _exact(what: str, rounded: Any, exact: Any, default: Any = None, slack: float = 0.0) -> Any:
    """`rounded` with the digits of `exact`. With patterns there, each number must be one of theirs.

    A number may be off by `slack` as well. None in `exact` is unknown, but within an interval it is no bound.
    """
    if not isinstance(rounded, tuple) and isinstance(exact, tuple):
        return _exact(what, (rounded,) * len(exact), exact, default, slack)
    if isinstance(exact, dict):
        choices = [[*exact.values(), default]] * len(rounded if isinstance(rounded, tuple) else [0])
    elif isinstance(exact, tuple):
        choices = [[choice] for choice in exact]
    else:
        choices = [[exact]] * len(rounded if isinstance(rounded, tuple) else [0])
    values = rounded if isinstance(rounded, tuple) else (rounded,)
    if len(values) != len(choices):
        raise _Disagreement(what, shown(rounded), shown(exact))
    found: list[Any] = []
    for value, candidates in zip(values, choices, strict=True):
        nearest = value if candidates == [None] else min(candidates, key=lambda x: _apart(value, x))
        is_near = (
            slack and None not in (value, nearest) and abs(value - nearest) <= slack + _ROUNDING * abs(value)
        )
        if not (is_near or _apart(value, nearest) <= _ROUNDING):
            where = f"{what}, at index {len(found)}," if len(values) > 1 else what
            raise _Disagreement(where, shown(value), shown(exact if isinstance(exact, dict) else nearest))
        found.append(nearest)
    return tuple(found) if isinstance(rounded, tuple) else found[0]


def _apart(a: Any, b: Any) -> float:
    """The relative distance of two numbers, or of two intervals."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return max(map(_apart, a, b))
    if a is None or b is None or a == b:
        return 0.0 if a == b else math.inf
    return float(abs(a - b) / max(abs(a), abs(b)))
