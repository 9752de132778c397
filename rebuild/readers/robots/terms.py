"""The terms of Isaac Lab's and mjlab's env.yaml, and of unitree_rl_lab's deploy.yaml."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rebuild.containers.records import Global

Section = Mapping[Any, Any]

_BEFORE_THE_OBSERVATION = {
    "class_type", "viewer", "sim", "ui_window_class_type", "seed", "decimation", "is_finite_horizon",
    "episode_length_s", "scene", "recorders", "events",
}  # fmt: skip
"""All that env.yaml can hold before a task's `observations`, or a direct task's `observation_space`."""


def at(values: Any, *names: Any) -> Section:
    """The section under these names. It is empty where a file has another shape."""
    for name in names:
        values = at(values).get(name)
    return values if isinstance(values, dict) else {}


def listed_under(record: Section, name: str) -> dict[Any, Section]:
    """The terms of one section, without its settings and the terms that are switched off."""
    return {key: term for key, term in at(record, name).items() if at(term)}


def of_groups(env: Section, groups: Sequence[str]) -> dict[str, dict[Any, Section]]:
    """The terms of each group that the policy reads. A group's history overrides its terms'."""
    found = {}
    for name in groups or [name for name in ("actor", "policy") if at(env, "observations", name)][:1]:
        group = at(env, "observations", name)
        shared = {}
        if group.get("history_length") is not None:
            shared = {key: group.get(key) for key in ("history_length", "flatten_history_dim")}
        terms = at(group, "terms") or group
        found[name] = {key: term | shared for key, term in terms.items() if "func" in at(term)}
    return found


def of_action(env: Section, deploy: Section) -> dict[Any, Section]:
    return listed_under(deploy, "actions") or listed_under(env, "actions")


def recorded_width(deploy: Section) -> int | None:
    """The observation's width, where deploy.yaml has the size of every term."""
    width = 0
    for term in listed_under(deploy, "observations").values():
        scale, frames = term.get("scale"), term.get("history_length") or 1
        if not (isinstance(scale, list) and isinstance(frames, int)):
            return None
        width += len(scale) * frames
    return width or None


def ends_early(env: Section) -> bool:
    """Whether an env.yaml stops before it has said what the observation and the action are."""
    if "observations" not in env:
        return env.keys() <= _BEFORE_THE_OBSERVATION
    if not (actions := list(listed_under(env, "actions").values())):
        return True
    return list(env)[-1] == "actions" and not {"clip", "scale"} & actions[-1].keys()


def short_name(function: Any) -> str | None:
    """The name of a function or class that a file gives with its module."""
    if isinstance(function, Global) or (isinstance(function, str) and re.fullmatch(r"[\w.]+:\w+", function)):
        return re.split("[.:]", str(function))[-1]
    return None
