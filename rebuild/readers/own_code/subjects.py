"""Lists the methods and functions in the source that may give the action, the likeliest first."""

import ast
import contextlib
import enum
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from rebuild.errors import OptionError, listed
from rebuild.readers.own_code.following.run import Run
from rebuild.readers.own_code.following.values import MODULE, Class, Function, Instance, Unknown
from rebuild.readers.own_code.project import SourceFile, Unreadable, typed
from rebuild.readers.own_code.syntax import last_name

ACTS = re.compile(
    r"act|action|act_(inference|deterministic|greedy)|"
    r"(get|select|choose|take|pick|sample|next|compute|predict|make|decide)_?(best_|greedy_|next_)?(action|"
    r"move)s?(_and_value)?",
    re.IGNORECASE,
)
_MAY_ACT = re.compile(
    r"(^|_)act($|_)|action|move|policy|predict|decide|greedy|exploit|infer|^(step|pi|forward|__call__)$",
    re.IGNORECASE,
)
_DOES_OTHER_WORK = re.compile(
    r"update|store|save|load|learn|train|optimi|loss|random|reset|init|decay|log_?prob|evaluate_action|"
    r"remember|^set_",
    re.IGNORECASE,
)
_OF_A_TRANSITION = re.compile(r"reward|next_|episodes|batch_size")
_CHOOSES = ("sample", "rsample", "multinomial", "randn_like", "normal", "argmax")
EXPLORATION_SWITCH = re.compile(
    r"nois|explor|exploit|determin|eval|test|greedy|train|stochastic|sampl|random|infer|mean|mode$|best|play|^det$",
    re.IGNORECASE,
)
FOR_INFERENCE = re.compile(
    r"^act_|infer|deploy|student|greedy|determin|exploit|^best|test|eval", re.IGNORECASE
)
"""The names of the methods that may be meant for the trained policy, beside one that is used in training."""
NETWORK = re.compile(
    r"(?!.*(target|critic|value))\w*(model|net|network)|policy|actor|dqn|q|brain|actor_critic|ac|agent",
    re.IGNORECASE,
)
"""The names of the arguments that may be given the network."""


class Rank(enum.IntEnum):
    AGENT = 0
    """A method of a class that holds a network, or a function."""
    NETWORK = 1
    FORWARD = 2


class Subject(NamedTuple):
    """A way to get from the observation to the action."""

    owner: str
    """The global that is a class, a network, or a function that makes one. Empty for a pickled object."""
    method: str
    """Empty if `owner` is a function that acts."""
    rank: Rank
    is_clear: bool
    """Whether its name says that it acts, so that it may not be passed over."""
    is_imported: bool
    label: str
    mentions: frozenset[str] = frozenset()
    """The names in its code."""
    calls: frozenset[str] = frozenset()
    """The names of what it calls."""


def list_subjects(run: Run, named: str) -> list[Subject]:
    """`named` is the NAME[.METHOD] of --source, if there is one."""
    file, (name, _, method) = run.context.project.main, named.partition(".")
    found: list[Subject] = []
    if (whole := run.restored()) and name in ("", whole.name):
        found += _of_class("", whole.mro, method, getattr(whole.mro[0], "file", None) is not file)
    elif name and not isinstance(run.global_value(file, name), Class | Function | Instance):
        raise OptionError(
            f"{file.path.name} has no class or function {name} that rebuild can follow.",
            f"It has {listed(_definitions(file, run)) or 'none'}.",
        )
    for each in [name] if name else _definitions(file, run):
        value = run.global_value(file, each)
        is_imported = all(binding.alias for binding in file.bindings.get(each, ()))
        if isinstance(value, Class | Instance) and not (whole and value.mro[0] is whole.mro[0]):
            found += _of_class(each, value.mro, method, is_imported)
            if base := next((x for x in value.mro if isinstance(x, Unknown)), None):
                cause = base.causes[0]
                run.context.project.gaps[f"{each} extends {cause.name}, which {cause.why}."] = None
        elif isinstance(value, Function):
            found += _of_function(each, value, method, bool(name), is_imported)
    if name and not found:
        problem = f"{name} has no method {method or 'that is named as if it acts'}."
        raise OptionError(problem, f"Name the one that acts, with --source {typed(file.path)}:{name}.METHOD.")
    return found


def _definitions(file: SourceFile, run: Run, depth: int = 0) -> list[str]:
    """The globals that may be, or may make, a network or an agent."""
    project, names = run.context.project, []
    for name, bindings in file.bindings.items():
        for node, alias in bindings:
            paths = (
                project.find(file, node.module or "", node.level) if isinstance(node, ast.ImportFrom) else []
            )
            is_own = isinstance(node, ast.ClassDef | ast.FunctionDef) or (
                not alias and _makes_a_sequential(node)
            )
            if name != "*" and (paths or is_own):
                names.append(name)
            elif paths and depth < 2:
                with contextlib.suppress(Unreadable):
                    names += _definitions(project.read(paths[0]), run, depth + 1)
    return list(dict.fromkeys(names))


def _makes_a_sequential(node: ast.AST) -> bool:
    return any(isinstance(part, ast.Call) and last_name(part.func) == "Sequential" for part in ast.walk(node))


def _of_class(owner: str, mro: list[Any], named: str, is_imported: bool) -> Iterator[Subject]:
    classes, is_module = [base for base in mro if isinstance(base, Class)], MODULE in mro
    methods = {name: x for base in reversed(classes) for name, x in base.members.items()}
    label, rank = (
        classes[0].name if classes else owner or "Sequential",
        Rank.NETWORK if is_module else Rank.AGENT,
    )
    if is_module and named in ("", "forward"):
        yield Subject(owner, "forward", Rank.FORWARD, bool(named), is_imported, f"{label}.forward")
    for name, method in methods.items():
        if name == "forward" and is_module:
            continue
        is_clear = name == named or bool(ACTS.fullmatch(name))
        if name == named or (not named and isinstance(method, Function) and _may_act(name, method, 1)):
            yield Subject(
                owner, name, rank, is_clear, is_imported, f"{label}.{name}", _mentions(method), _calls(method)
            )


def _mentions(function: Any) -> frozenset[str]:
    nodes = ast.walk(function.node) if isinstance(function, Function) else ()
    return frozenset(getattr(node, "arg", None) or last_name(node) for node in nodes)


def _calls(function: Any) -> frozenset[str]:
    nodes = ast.walk(function.node) if isinstance(function, Function) else ()
    return frozenset(last_name(node.func) for node in nodes if isinstance(node, ast.Call))


def _may_act(name: str, function: Function, own_parameters: int) -> bool:
    """`own_parameters` is 1 for a method, which takes `self`, and else 0."""
    if ACTS.fullmatch(name):
        return True
    parameters, called = function.parameters[own_parameters:], _calls(function)
    # A loop over episodes, or a step of learning, is the script around the policy.
    is_around = any(map(_OF_A_TRANSITION.search, parameters)) or not called.isdisjoint(("backward", "step"))
    is_likely = (
        _MAY_ACT.search(name)
        or (name == "evaluate" and len(parameters) == 1)
        or (own_parameters and not called.isdisjoint(_CHOOSES))
    )
    return bool(parameters and is_likely and not is_around and not _DOES_OTHER_WORK.search(name))


def _of_function(
    name: str, function: Function, method: str, is_named: bool, is_imported: bool
) -> Iterator[Subject]:
    if method or (_makes_a_sequential(function.node) and not ACTS.fullmatch(name)):
        method = method or "forward"
        yield Subject(
            name,
            method,
            Rank.FORWARD if method == "forward" else Rank.NETWORK,
            is_named,
            is_imported,
            f"{name}().{method}",
        )
    elif is_named or _may_act(name, function, 0):
        yield Subject(
            name,
            "",
            Rank.AGENT,
            is_named or bool(ACTS.fullmatch(name)),
            is_imported,
            name,
            _mentions(function),
            _calls(function),
        )
