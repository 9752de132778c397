"""The controller file that people write."""

import difflib
from collections.abc import Sequence
from typing import Any, get_args

from msgspec.structs import replace

from rebuild import limits
from rebuild.containers.records import describe
from rebuild.controller.description import (
    JOINT_TERMS,
    SENSORS,
    TARGET_TYPES,
    ActionTerm,
    Group,
    HistoryOrder,
    Numbers,
    Selection,
    Term,
    TermKind,
)
from rebuild.errors import OptionError, listed
from rebuild.readers.robots.config import Config
from rebuild.readers.robots.controller.record import (
    SINE_AND_COSINE,
    Gain,
    Record,
    count,
    finite,
    frames,
    interval,
    numbers,
    positive,
    texts,
)

KEYS = (
    "from", "period", "joints", "motors", "default_pose", "stiffness", "damping", "observation", "history",
    "history_order", "clip_observation", "clip_action", "action", "sizes", "phase_still_below",
)  # fmt: skip
_KINDS = tuple(kind for kind in get_args(TermKind) if kind != "input")
_SELECTING = ("joints", "preserve_order")
_OWN_KEYS = {"input": ("input", "size"), "phase": ("term", "period", "shifts")}
_OWN_KEYS |= dict.fromkeys(JOINT_TERMS, ("term", *_SELECTING))
_ACTION_KEYS = ("type", "scale", "offset", "clip", *_SELECTING)


def check_keys(section: Config, known: Sequence[str]) -> None:
    """Refuse any other key, which would be ignored. A known one with no value is a slip too."""
    for key, value in section.values.items():
        if key not in known:
            near = "".join(f"Did you mean `{x}`? " for x in difflib.get_close_matches(str(key), known, 1))
            problem = f"{section.place(key)} is not a key that rebuild knows."
            raise OptionError(problem, f"{near}The keys there are {', '.join(known)}.")
        if value is None or value in ([], {}):
            raise OptionError(f"{section.place(key)} has no value.", "Give it one, or take it out.")


def _choice(section: Config, name: str, known: Sequence[Any], default: Any = None) -> Any:
    if (value := section.get(name, default)) not in known:
        further = " Give any other as {input: NAME, size: N}, and compute it." if name == "term" else ""
        problem = f"{section.place(name)} is {describe(value)}, which rebuild does not know."
        raise OptionError(problem, f"It can be {', '.join(known)}.{further}")
    return value


class WrittenRecord(Record):
    def period(self) -> float | None:
        return positive(self.file, "period")

    def default_pose(self) -> Numbers | None:
        if self.file.get("default_pose") is None:
            return None
        elsewhere = None if "from" in self.file.values else 0.0  # The record has the other joints' pose.
        return self.robot.by_motor(
            self.per_joint(self.file, "default_pose", self.robot.everything(), elsewhere)
        )

    def gains(self, name: Gain) -> Numbers | None:
        gains = self.robot.by_motor(self.per_joint(self.file, name, self.robot.everything(), None))
        if isinstance(gains, tuple) and any(gain is not None and gain < 0 for gain in gains):
            raise self.file.wrong(name, "a gain of zero or more")
        return gains

    def observation(self) -> tuple[Group, ...] | None:
        if not (found := tuple(map(self._term, self.file.sections("observation")))):
            return None
        return (Group(name="observation", terms=found),)

    def _term(self, term: Config) -> Term:
        kind: Any = "input" if "input" in term.values else _choice(term, "term", _KINDS)
        check_keys(term, (*_OWN_KEYS.get(kind, ("term",)), "clip", "scale", "history"))
        if {"history"} <= term.values.keys() & self.file.values.keys():
            problem = f"{term.place('history')} and the `history` for all terms are both given."
            raise OptionError(problem, "Give one for all, or one for each term that has a history.")
        own: dict[str, Any] = {"name": kind}
        if kind == "input":
            own = {"name": term.text("input"), "size": count(term, "size", 1, limits.TERM_SIZE)}
            if own["name"] in (*SENSORS, ""):
                problem = f"{term.place('input')} is {own['name']!r}, which is a sensor's name or none."
                raise OptionError(
                    problem, "Write `term` for a term that rebuild computes, or choose another name."
                )
        elif kind == "phase":
            if term.get("period") is None:
                raise term.wrong("period", "the seconds of one cycle")
            shifts = numbers(term, "shifts") if "shifts" in term.values else SINE_AND_COSINE
            own |= {
                "period": positive(term, "period"),
                "shifts": shifts if isinstance(shifts, tuple) else (shifts,),
            }
        if kind in JOINT_TERMS:
            own["joints"] = joints = self._joints(term)
            scale = self.per_joint(term, "scale", joints, 1.0)
        else:
            scale = numbers(term, "scale")
        own |= {"scale": 1.0 if scale is None else scale, "history": frames(term, "history")}
        return Term(kind=kind, clip=interval(term, "clip"), **own)

    def _joints(self, term: Config) -> Selection:
        if not (patterns := texts(term, "joints")):
            return self.robot.everything()
        return self.robot.select(patterns, term.flag("preserve_order"), term.place("joints"))

    def action(self) -> tuple[ActionTerm, ...] | None:
        if isinstance(self.file.get("action"), dict):
            return (self._action_term("action", self.file.section("action")),)
        found = enumerate(self.file.sections("action"))
        return tuple(self._action_term(f"action.{index}", term) for index, term in found) or None

    def _action_term(self, name: str, term: Config) -> ActionTerm:
        check_keys(term, _ACTION_KEYS)
        type, joints = _choice(term, "type", TARGET_TYPES, "position"), self._joints(term)
        offset = self.per_joint(term, "offset", joints, None if type == "position" else 0.0)
        if isinstance(offset, tuple) and None in offset:
            pairs = zip(joints.motors or (), offset, strict=True)
            left = listed((self.robot.motors or ())[motor] for motor, x in pairs if x is None)
            raise OptionError(
                f"{term.place('offset')} leaves out {left}, whose offset could be 0 or the default pose.",
                "Give every joint's offset, or leave it out for the default pose.",
            )
        return self.scaled_action(name, type, term, joints, offset)

    def completed(self, groups: tuple[Group, ...]) -> tuple[Group, ...]:
        """The groups, from this file or its record, with what this file says of all terms."""
        sizes = self.file.section("sizes")
        inputs = [term.name for group in groups for term in group.terms if term.kind == "input"]
        if unknown := [name for name in sizes.values if name not in inputs]:
            problem = f"{sizes.place(unknown[0])} is no term that your program computes."
            raise OptionError(problem, f"Those are: {listed(inputs) or 'none'}.")
        has_phase = any(term.kind == "phase" for group in groups for term in group.terms)
        if "phase_still_below" in self.file.values and not has_phase:
            raise OptionError(
                f"{self.file.place('phase_still_below')} has no phase to act on.", "Take it out."
            )
        return tuple(self._completed(group, sizes) for group in groups)

    def _completed(self, group: Group, sizes: Config) -> Group:
        found = []
        for term in group.terms:
            size = count(sizes, term.name, 1, limits.TERM_SIZE) if term.kind == "input" else None
            history = frames(self.file, "history") if "history" in self.file.values else term.history
            found.append(replace(term, size=size or term.size, history=history))
            if term.kind == "phase" and "phase_still_below" in self.file.values:
                if not 0 <= (least := finite(self.file, "phase_still_below")) < 1e18:
                    raise self.file.wrong("phase_still_below", "a number of zero or more")
                found[-1] = replace(found[-1], still_below=least)
        order = group.history_order
        if "history_order" in self.file.values:
            order = _choice(self.file, "history_order", get_args(HistoryOrder))
        if order == "time" and len(lengths := {term.history for term in found}) > 1:
            problem = (
                f"Whole frames cannot be joined by time: the terms keep {listed(sorted(lengths))} frames."
            )
            raise OptionError(problem, "Give one `history` for all terms.")
        return replace(group, terms=tuple(found), history_order=order)
