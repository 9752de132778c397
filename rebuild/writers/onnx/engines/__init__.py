"""--engine: a file with the inputs and outputs that a game engine's own code feeds and fetches."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rebuild.bundle import Bundle
from rebuild.errors import ExportError, OptionError, RebuildError
from rebuild.options import flags
from rebuild.writers.onnx.engines.engine import Engine
from rebuild.writers.onnx.engines.godot import Godot
from rebuild.writers.onnx.engines.ml_agents import MLAgents

_ENGINES = {kind.name: kind for kind in (MLAgents, Godot)}


def choose(bundle: Bundle, engine: object, **settings: Any) -> Engine | None:
    """The engine of this name, or None for a plain file. Raises if the engine cannot run the policy."""
    if engine not in (None, *_ENGINES):
        raise OptionError(f"There is no engine {engine!r}.", f"--engine can be: {', '.join(_ENGINES)}.")
    given = {name: value for name, value in settings.items() if value is not None}
    for other in _ENGINES.values():
        if other.name != engine and (extra := flags(name for name in given if name in other.options)):
            advice = f"Pass --engine {other.name}, or leave it out."
            raise OptionError(f"{extra} applies only to {other.title}.", advice)
    return None if engine is None else _ENGINES[str(engine)](bundle, **given)


def recorded(bundle: Bundle, description: Mapping[str, Any], path: Path) -> Engine | None:
    """The engine that a file's description names, with the settings that the file was written with."""
    record = description.get("engine", {})
    try:
        return choose(bundle, record.get("name"), **record.get("settings", {}))
    except RebuildError as error:
        problem = f"{path} was written for an engine, in a way that does not fit this bundle: {error.problem}"
        advice = "Name the bundle that it was made from, or export this one again."
        raise ExportError(problem, advice) from None
