"""Looks into a run's records without trusting their shape."""

from collections.abc import Mapping
from typing import Any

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


def ends_early(env: Section) -> bool:
    """Whether an env.yaml stops before it has said what the observation and the action are."""
    if "observations" not in env:
        return env.keys() <= _BEFORE_THE_OBSERVATION
    if not (actions := list(listed_under(env, "actions").values())):
        return True
    return list(env)[-1] == "actions" and not {"clip", "scale"} & actions[-1].keys()
