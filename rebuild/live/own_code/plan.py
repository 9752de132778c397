"""What the oracle takes from the reader's result. No other module here knows the reader's types."""

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rebuild.containers.source import Source
from rebuild.options import Options
from rebuild.readers.own_code import policy

GLOBAL, ATTRIBUTE = "global ", "self."
"""What the name of a global or of an attribute starts with in `Plan.settled`. An argument's has no prefix."""

LENGTH = ".__len__"
"""What the name of a list's length ends with there."""

RESULT = "()"
"""What stands there for the result of any stand-in's call, such as the config that `yaml.safe_load` gives."""

_OF_A_RESULT = re.compile(r"(len\()?a call\(.*#\d+((?:\.\w+|\[\d+\])+)(?(1)\))")
_KEY = re.compile(r"(len\()?(?:(.*):|\w+(\.))(\w+(?:\.\w+|\[\d+\])*)(?(1)\))")


@dataclass(frozen=True)
class Plan:
    """Which code acts, and how it is called. Nothing here is a number that the reader computed with."""

    file: Path
    owner: str
    """The global that is the class, the network or the function. Empty for a pickled object."""
    method: str
    """Empty if `owner` is a function that acts."""
    label: str
    parameter: str
    """The one that takes the observation. Empty if the method is torch's own."""
    is_tensor: bool
    is_batched: bool
    flags: dict[str, bool]
    state_parameters: tuple[str, ...]
    state_shapes: list[tuple[int, ...]]
    part: str | None
    """The index or the key of the action, among several results."""
    is_final: bool

    network: str
    """The name of the class that takes the weights."""
    network_parameters: set[str]
    """The arguments that are given that network."""
    key: str
    """Where the policy lies in the file."""
    is_whole: bool
    tensors: dict[str, str]
    """For each of the network's tensors, its dotted name in the file."""

    settings: dict[str, ast.expr]
    settled: dict[str, Any]
    """The sizes that the weights show, by names such as `envs.single_action_space.n` or `widths[0]`."""
    switches: dict[str, bool]
    """By the same names, the truth values with which the code was found to fit the weights."""

    find: Callable[[Path, str, int], list[Path]]
    """From a file, a module's name and an import's level to the project's files that it may mean."""
    notebook: ast.Module | None
    place: Callable[[int], str]
    """From a line of `file` to words for it, which name the cell of a notebook."""


def make_plan(source: Source, options: Options) -> Plan:
    acted = policy.find(source, options)
    call, run = acted.call, acted.run
    project, saved, facts = run.context.project, run.saved, run.way.facts
    choices = [(key[0], key[-1], side) for key, side in facts.items() if isinstance(key, tuple)]
    return Plan(
        file=project.main.path,
        owner=call.subject.owner,
        method=call.subject.method,
        label=call.subject.label,
        parameter=run.observation_parameter,
        is_tensor=call.is_tensor,
        is_batched=call.is_batched,
        flags=dict(call.flags),
        state_parameters=call.state.parameters if call.state else (),
        state_shapes=[value.shape for value in call.state.values] if call.state else [],
        part=acted.part.key if acted.part else None,
        is_final=acted.is_final,
        network=run.network.name if run.network else "",
        network_parameters={_name(key) for kind, key, side in choices if kind == "network" and side},
        key=saved.key,
        is_whole=saved.whole is not None,
        tensors=dict(saved.names),
        settings=dict(run.context.settings),
        settled={name: value for key, value in facts.items() if (name := _name(key))},
        switches={name: bool(side) for kind, key, side in choices if kind == "if" and (name := _name(key))},
        find=lambda importer, module, level: project.find(project.read(importer), module, level),
        notebook=project.main.tree if project.main.path.suffix.lower() == ".ipynb" else None,
        place=project.main.place,
    )


def _name(key: object) -> str:
    """The name for one of the reader's keys. Empty for one that was computed from others."""
    if isinstance(key, str) and (parts := _OF_A_RESULT.fullmatch(key)):
        return f"{RESULT}{parts[2]}{LENGTH if parts[1] else ''}"
    if not isinstance(key, str) or "@" in key or not (parts := _KEY.fullmatch(key)):
        return ""
    is_length, scope, is_attribute, name = parts.groups()
    prefix = ATTRIBUTE if is_attribute else GLOBAL if scope.lower().endswith((".py", ".ipynb")) else ""
    return f"{prefix}{name}{LENGTH if is_length else ''}"
