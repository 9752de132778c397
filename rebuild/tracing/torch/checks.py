"""Tells a check of the data, which can only end the call with an error, from a branch on the data.

A trace may drop the first, and would freeze the second. Whatever is in doubt counts as a branch.
"""

import ast
import builtins
import dis
import functools
import inspect
import linecache
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch

_CHECKS_OF_ARGUMENTS = inspect.getfile(torch.distributions.Distribution)
_TRUSTED = ("torch", "tensordict", "torchrl", "rebuild")
"""The packages whose handlers and context managers pass an error of the policy on."""
_HARMLESS_CONTEXTS = (*_TRUSTED, "numpy", "warnings", "_thread", "threading")
_CAUGHT_UNSEEN = {"StopIteration", "AttributeError", "NotImplementedError"}
"""The errors that a `for`, a `getattr` or tensordict takes for an answer."""
_HANDLING = {"PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"}

_READS = {"bool", "float", "int", "item", "tolist", "numpy", "array", "asarray", "equal", "allclose"}
_PURE = {
    "abs", "all", "any", "bool", "float", "int", "isinstance", "len", "max", "min", "range", "round", "sum",
}  # fmt: skip
_PURE_MODULES = {"torch", "th", "np", "numpy", "math"}


def only_raises(frames: Sequence[FrameType]) -> bool:
    """Whether the value that is being read can do nothing but end the call. `frames` run inside out."""
    for frame in frames:
        if frame.f_code.co_filename == _CHECKS_OF_ARGUMENTS:
            return lets_errors_out(frames)
        if _package(frame.f_globals.get("__name__")) != "torch":
            return frame.f_lineno in _lines_of_checks(_source(frame)) and lets_errors_out(frames)
    return False


def lets_errors_out(frames: Iterable[FrameType]) -> bool:
    """Whether an error that is raised now would pass through all these frames."""
    return not any(map(_may_catch, frames))


def _may_catch(frame: FrameType) -> bool:
    if _package(frame.f_globals.get("__name__")) in _TRUSTED or not _has_handlers(frame.f_code):
        return False
    if (tree := _parsed(_source(frame))) is None:
        return True
    for node in ast.walk(tree):
        if isinstance(node, ast.With | ast.AsyncWith) and _is_within(node, frame):
            if not all(_is_harmless(item.context_expr, frame) for item in node.items):
                return True
        elif hasattr(node, "handlers") and _is_within(node, frame) and _catches(node, frame.f_lineno):
            return True
    return False


@functools.lru_cache(maxsize=256)
def _has_handlers(code: CodeType) -> bool:
    return any(instruction.opname in _HANDLING for instruction in dis.get_instructions(code))


def _is_within(node: Any, frame: FrameType) -> bool:
    """Whether the frame is running inside a statement. One around the function's definition is long over."""
    return bool(frame.f_code.co_firstlineno <= node.lineno <= frame.f_lineno <= node.end_lineno)


def _catches(node: Any, line: int) -> bool:
    """Whether this `try` may carry on after an error in that line."""
    handlers = node.handlers if line <= node.body[-1].end_lineno else []
    statements = (inner for outer in (*handlers, *node.finalbody) for inner in ast.walk(outer))
    leaves = any(isinstance(inner, ast.Return | ast.Break | ast.Continue) for inner in statements)
    return leaves or not all(_is_fatal(handler.body[-1]) for handler in handlers)


def _is_fatal(statement: ast.stmt) -> bool:
    names = (node.id for node in ast.walk(statement) if isinstance(node, ast.Name))
    return isinstance(statement, ast.Raise) and _CAUGHT_UNSEEN.isdisjoint(names)


def _is_harmless(context: ast.expr, frame: FrameType) -> bool:
    if isinstance(context, ast.IfExp):
        return _is_harmless(context.body, frame) and _is_harmless(context.orelse, frame)
    manager = _looked_up(context.func if isinstance(context, ast.Call) else context, frame)
    maker = manager if inspect.isclass(manager) or inspect.isfunction(manager) else type(manager)
    return _package(maker.__module__) in _HARMLESS_CONTEXTS or maker.__name__ == "nullcontext"


def _looked_up(name: ast.expr, frame: FrameType) -> Any:
    """What a dotted name stands for, without running any code. None for any other expression."""
    if isinstance(name, ast.Attribute):
        return inspect.getattr_static(_looked_up(name.value, frame), name.attr, None)
    scope = {**vars(builtins), **frame.f_globals, **frame.f_locals}
    return scope.get(name.id) if isinstance(name, ast.Name) else None


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _source(frame: FrameType) -> str:
    return "".join(linecache.getlines(frame.f_code.co_filename))


@functools.lru_cache(maxsize=32)
def _parsed(source: str) -> ast.Module | None:
    try:
        return ast.parse(source) if source else None
    except SyntaxError:  # A notebook's cell may not be plain Python.
        return None


@functools.lru_cache(maxsize=32)
def _lines_of_checks(source: str) -> set[int]:
    """The lines that hold the condition of `assert ...` or of `if ...: raise`, and no other statement."""
    tree = _parsed(source)
    checks: set[int] = set()
    others: set[int] = set()
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Assert) or (
            isinstance(node, ast.If) and _is_fatal(node.body[0]) and not node.orelse
        ):
            lines = range(node.lineno, (node.test.end_lineno or node.lineno) + 1)
            (others if _may_leak(node.test) else checks).update(lines)
        elif isinstance(node, ast.stmt) and not isinstance(node, ast.Raise):
            others.update((node.lineno,) if hasattr(node, "body") else (node.lineno, node.end_lineno or 0))
    return checks - others


def _may_leak(test: ast.expr) -> bool:
    """Whether a condition may store what it reads, hand it on, or let it decide what else is run."""
    for node in ast.walk(test):
        if isinstance(node, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await):
            return True
        if isinstance(node, ast.Call) and not _is_pure(node):
            arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
            if any(_is_read(inner) for argument in arguments for inner in ast.walk(argument)):
                return True
        for call in (inner for part in _run_on_condition(node) for inner in ast.walk(part)):
            if isinstance(call, ast.Call) and not (_is_pure(call) or _is_tensor_method(call)):
                return True
    return False


def _run_on_condition(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.BoolOp):
        yield from node.values[1:]
    elif isinstance(node, ast.IfExp):
        yield from (node.body, node.orelse)
    elif isinstance(node, ast.Compare):
        yield from node.comparators[1:]
    elif isinstance(node, ast.GeneratorExp | ast.ListComp | ast.SetComp):
        yield node.elt


def _is_read(node: ast.AST) -> bool:
    return isinstance(node, ast.Not | ast.BoolOp | ast.IfExp) or (
        isinstance(node, ast.Call) and _called(node) in _READS
    )


def _is_pure(call: ast.Call) -> bool:
    if isinstance(call.func, ast.Attribute):
        return ast.unparse(call.func).partition(".")[0] in _PURE_MODULES and not _called(call).endswith("_")
    return _called(call) in _PURE


def _is_tensor_method(call: ast.Call) -> bool:
    name = _called(call)
    return isinstance(call.func, ast.Attribute) and hasattr(torch.Tensor, name) and not name.endswith("_")


def _called(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))
