"""The clips that a task's own code applies around the policy, as far as its settings show them."""

import contextlib
import math
import re
from collections.abc import Collection, Sequence
from typing import Any

from rebuild.containers.records import describe
from rebuild.readers.common.notes import Notes
from rebuild.readers.robots.config import Config

NAME = r"clip_?(act|obs)\w*|(action|obs|observation)s?_clip\w*"
"""Matches the name of any setting that may be such a clip."""

KNOWN = {"action": "clip_actions", "observation": "clip_observations"}
"""legged_gym's names, which Genesis took over. Each is the x of a clip from -x to x, next to the policy."""

_OFF: tuple[Any, ...] = (None, False, math.inf, {}, [], "None")


def sections(env: Config, genesis: Sequence[Config]) -> list[Config]:
    """The sections in which Genesis, and the tasks that follow legged_gym, set their own clips."""
    is_section = isinstance(env.values.get("normalization"), dict)
    return [*genesis, *([env.section("normalization")] if is_section else [])]


def limit(sections: Sequence[Config], what: str) -> float:
    """The tightest clip of the action or the observation. Infinite if there is none."""
    limits = (_as_limit(section.values.get(KNOWN[what])) for section in sections)
    return min(filter(None, limits), default=math.inf)


def doubt_unapplied(section: Config, built_in: Collection[str], notes: Notes) -> None:
    """Raise a doubt for each clip in `section` that is switched on, and is no limit named in `built_in`."""
    for name, value in section.values.items():
        is_built_in = name in built_in and _as_limit(value)
        if re.fullmatch(NAME, str(name)) and value not in _OFF and not is_built_in:
            notes.doubt(
                "wrappers",
                f"{section.place(name)} is {describe(value)}. Only the task's code shows what this clips, "
                "so the export lacks that clip.",
                "Clip in your control loop as the task's code does.",
            )


def doubt_unknown(clipping: Sequence[Config], env: Config, notes: Notes) -> None:
    """Raise a doubt for each of the task's clips that `limit` does not give."""
    for section in clipping:
        doubt_unapplied(section, KNOWN.values(), notes)
    doubt_unapplied(env, (), notes)


def doubt_missing(agent: Config, notes: Notes) -> None:
    """Every release of Isaac Lab or mjlab that writes obs_groups writes clip_actions too, if only as null."""
    if "clip_actions" not in agent.values:
        seen = f"{agent.place('clip_actions')} is missing, so the file may be cut short."
        notes.doubt("config", f"{seen} If the run clipped its action, the export lacks that.", agent.advice)


def _as_limit(value: Any) -> float | None:
    # To YAML, 1e2 is text.
    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(value, bool) and float(value) > 0:
            return float(value)
    return None
