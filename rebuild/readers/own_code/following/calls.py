"""Calls: of the user's functions, of those that are computed here, and of all that is not followed."""

import ast
import functools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rebuild import limits
from rebuild.errors import CheckpointError
from rebuild.readers.own_code.following import arrays, modules, names, objects, operators, sampling, tensors
from rebuild.readers.own_code.following.run import Run
from rebuild.readers.own_code.following.values import (
    KEPT,
    MISSING,
    PLAIN,
    REST,
    Bound,
    Builtin,
    Cause,
    Class,
    External,
    Function,
    Instance,
    Jump,
    Scope,
    Stopped,
    Super,
    Unknown,
)
from rebuild.readers.own_code.project import local_names
from rebuild.readers.own_code.syntax import has_yield, is_mutator

# These keep or show what they are given, and a class's constructor is taken to do no more than keep it.
_ONLY_READS = re.compile(
    r"[A-Z]\w*|_?(append|extend|add|push|put|store|record|remember|save|dump|log|info|debug|warn|error|"
    r"write|print|plot|imshow|summary|watch|seed|deque|sample|choice|uniform|log_prob)\w*"
)
_ASKS_A_TEXT = re.compile(
    "lower|upper|strip|capitalize|title|startswith|endswith|split|items|keys|values|copy"
)
_REACH_ANYTHING = ("builtins.exec", "builtins.globals", "builtins.locals")


class Returned(Jump):
    def __init__(self, value: Any) -> None:
        self.value = value


def call(run: Run, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    match callee := run.current(callee):
        case Bound():
            return call(run, callee.function, [*callee.args, *args], callee.keywords | keywords)
        case Function():
            return _follow(run, callee, args, keywords)
        case Builtin():
            return _compute(run, callee, args, keywords)
        case Class():
            return objects.instantiate(run, callee.mro, args, keywords)
        case Instance() if method := run.special_method(callee, "__call__"):
            return call(run, method, args, keywords)
        case External():
            return _external(run, callee.name, args, keywords)
        case Unknown():
            return _unknown(run, callee, args, keywords)
    if isinstance(callee, (*PLAIN, list, tuple, dict, Instance)):
        run.fail("TypeError", f"{getattr(callee, 'name', type(callee).__name__)} cannot be called")
    return _unknown(run, run.unknown("a call"), args, keywords)


def _compute(run: Run, callee: Builtin, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    try:
        return run.current(callee.function(*map(run.current, args), **keywords))
    except CheckpointError as error:
        # These limits are worded for a checkpoint, and here the source has reached them.
        if error.problem.startswith(("The checkpoint repeats", "The policy is past")):
            run.past_limit("what its tensors may hold and compute in all")
        raise
    except tensors.CANNOT_COMPUTE as error:
        why = tensors.why_not(run, callee.name, error)
    if callee.name.startswith("numpy."):
        unknown = arrays.not_followed(run, callee.name, *args, **keywords)
        return replace(unknown, causes=(unknown.causes[0]._replace(why=why),))
    given = [callee.receiver, args, keywords]
    unknown = run.unknown(callee.name, why, given, aliases=tuple(args))
    run.spoil(
        [callee.receiver, args[:1] if callee.name.endswith("setattr") else (), keywords.get("out")], unknown
    )
    return unknown


def _external(run: Run, name: str, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if name in modules.CLASSES or name in sampling.CLASSES:
        return objects.instantiate(run, objects.lineage(run, External(name)), args, keywords)
    if function := names.CALLS.get(name):
        return _compute(
            run, Builtin(name.removeprefix("builtins."), functools.partial(function, run)), args, keywords
        )
    owner, _, method = name.rpartition(".")
    if (owner in modules.CLASSES or owner in sampling.CLASSES) and args and isinstance(args[0], Instance):
        bases = objects.lineage(run, External(owner))
        return call(run, run.attribute(Super(args[0], bases), method), args[1:], keywords)
    if name.startswith("torch.nn.init.") and args:
        run.spoil(args[0], run.unknown(name, "fills a tensor that is not in the file"))
        return args[0]
    if name.startswith("numpy."):
        return arrays.not_followed(run, name, *args, **keywords)
    changes_a_module = name.startswith(("torch.nn.utils.", "torch.ao.", "torch.quantization."))
    if (
        name.startswith(("torch.", "builtins.", "math."))
        and not changes_a_module
        and name not in _REACH_ANYTHING
    ):
        return tensors.not_followed(run, name.removeprefix("builtins."), *args, **keywords)
    unknown = run.unknown(name.removeprefix("builtins."), operands=[args, keywords], aliases=tuple(args))
    if name in _REACH_ANYTHING:
        raise Stopped(unknown)
    if not _ONLY_READS.fullmatch(method):
        run.spoil([args, keywords], unknown)
    return unknown


def _unknown(run: Run, callee: Unknown, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    owner, method = callee.member or (None, callee.name)
    if owner and owner.name and (answer := _method_of_argument(run, owner, method, args)) is not MISSING:
        return answer
    if (
        owner
        and method in ("to", "cuda", "cpu")
        and not owner.name
        and all(map(tensors.is_device, (*args, *keywords.values())))
    ):
        return owner
    if not args and method in ("prod", "item", "size", "numel"):
        return run.current(run.derived("a call", [callee], is_pure=True))
    result = run.derived("a call", [callee, args, keywords], aliases=(*callee.aliases, *args))
    if callee.name and names.OUTSIDE in callee.causes[0].why:
        result.causes = (callee.causes[0]._replace(can_be_set=False),)
    if method in ("sample", "rsample"):
        run.trace.draws += 1
        result.is_random = run.is_acting
    result.is_statistic |= method in ("log_prob", "entropy")
    only_reads = _ONLY_READS.fullmatch(method) or (method == "step" and "env" in callee.key.lower())
    if not only_reads and not (owner and (owner.is_learned or owner.is_statistic)):
        run.spoil([args, keywords], result)
    if owner and run.is_acting and method in ("append", "appendleft", "extend") and not owner.is_learned:
        name = owner.causes[0].name
        run.stand_ins[owner.key] = Unknown(f"memory {owner.key}", (Cause(name, run.place, KEPT),))
    if is_mutator(method) or not (owner or only_reads):
        run.spoil(callee, result)
    return result


def _method_of_argument(run: Run, owner: Unknown, method: str, args: Sequence[Any]) -> Any:
    """The result of a method that shows the unknown to be a dict, a list or a text. Else MISSING."""
    if method in ("get", "pop") and args and isinstance(args[0], str):
        return _entry(run, owner, *args)
    if method in ("insert", "append", "extend", "pop") and not run.is_acting:
        run.stand_ins[owner.key] = items = list(operators.iterate(run, owner))
        return call(run, run.attribute(items, method), args, {})
    if _ASKS_A_TEXT.fullmatch(method) or method in tensors.MOVES:
        return run.current(run.derived(method, [owner, args], is_pure=True))
    return MISSING


def _entry(run: Run, settings: Unknown, key: str, default: Any = None) -> Any:
    """`settings.get(key, default)`. Two calls with other defaults may differ."""
    if not isinstance(entry := operators.part_of(run, settings, f".{key}"), Unknown):
        return entry
    return run.current(replace(entry, key=run.derived("get", [entry, default], is_pure=True).key))


@functools.lru_cache(4096)
def locals_of(node: ast.FunctionDef | ast.Lambda) -> frozenset[str]:
    return frozenset(local_names(node))


def _follow(run: Run, function: Function, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    node, caller = function.node, (run.file, run.line)
    if run.depth >= limits.NESTING // 2:
        run.past_limit(f"{limits.NESTING // 2} calls within each other")
    run.trace.entered.add(node)
    run.file, run.line = function.scope.file, node.lineno
    run.depth += 1
    try:
        scope = Scope(
            function.scope.file, _arguments(run, function, args, keywords), function.scope, function
        )
        if isinstance(node, ast.Lambda):
            return run.evaluate(node.body, scope)
        if has_yield(node):
            return run.generate(node.body, scope)
        run.execute(node.body, scope)
    except Returned as returned:
        return returned.value
    except Jump:
        run.fail("SyntaxError", "`break` or `continue` is outside a loop")
    finally:
        run.depth -= 1
        run.file, run.line = caller
    return None


def _arguments(run: Run, function: Function, args: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    signature, others = function.node.args, dict(keywords)
    positional = [node.arg for node in (*signature.posonlyargs, *signature.args)]
    given, rest = dict(zip(positional, args, strict=False)), others.pop(REST, None)
    for name in function.parameters:
        if name in given:
            continue
        default = function.defaults.get(name, MISSING)
        if name in others:
            given[name] = others.pop(name)
        elif rest is not None:
            given[name] = run.argument(
                f"{function.name}:{name}", names.argument_cause(run, name, function.name, default)
            )
        elif default is MISSING:
            run.fail("TypeError", f"{function.name} needs {name}")
        else:
            given[name] = default
    if (len(args) > len(positional) and not signature.vararg) or (others and not signature.kwarg):
        run.fail("TypeError", f"{function.name} is given other arguments than it takes")
    for node, stars, known in (
        (signature.vararg, "*", tuple(args[len(positional) :])),
        (signature.kwarg, "**", others),
    ):
        if node and (rest is None or (known and stars == "*")):
            given[node.arg] = known
        elif node:
            key = f"{stars}{function.name}:{node.arg}"
            given[node.arg] = run.named(key, names.argument_cause(run, node.arg, function.name, MISSING))
            run.stand_ins |= {f"{key}.{name}": value for name, value in others.items()}
    return given
