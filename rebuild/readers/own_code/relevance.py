"""Finds the statements of an agent's constructor that its acting method does not need.

Critics, optimisers and replay buffers take most of a constructor, and each of their branches would double
the ways through it. What a skipped statement assigns is unknown, so skipping too much ends in a refusal.
"""

import ast
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rebuild.readers.own_code.project import local_names
from rebuild.readers.own_code.syntax import ENVIRONMENT, is_mutator, last_name

_ONLY_READ = ("parameters", "named_parameters", "state_dict", "load_state_dict", "get", "items", "deepcopy")
_PLAIN_STATEMENTS = (ast.Assign, ast.AnnAssign, ast.Expr, ast.If, ast.For, ast.With, ast.Assert)
_WEIGHTS_ONLY = ("data", "requires_grad")


class _Step(NamedTuple):
    """A statement with none under it. A variable is `self.NAME`, or a local name after its function's id."""

    node: ast.stmt
    method: ast.FunctionDef
    around: tuple[ast.stmt, ...]
    writes: set[str]
    reads: set[str]
    is_needed: bool
    """Whether it may do more than write to `writes`, and call the object's own methods."""


@functools.lru_cache(64)
def unneeded(methods: tuple[ast.FunctionDef, ...], acting: str) -> frozenset[ast.stmt]:
    """`methods` are those of the class and of its bases."""
    reached = _reached(methods, acting)
    needed = {name for method in reached for name in _variables(method, method) if name.startswith("self")}
    if "self" in needed or "self.__dict__" in needed:
        return frozenset()
    building = [method for method in _reached(methods, "__init__") if method not in reached]
    steps = [step for method in building for step in _steps(method.body, method, ())]
    kept: set[ast.stmt] = set()
    # A call of one of the object's own methods is needed if a statement in that method is.
    useful = {"self.__init__", *(f"self.{method.name}" for method in reached)}

    def is_needed(step: _Step) -> bool:
        is_used = step.is_needed or step.writes & needed or step.reads & useful
        return bool(is_used) and step.node not in kept and not _makes_an_environment(step.node)

    while more := list(filter(is_needed, steps)):
        for step in more:
            kept.update((step.node, *step.around))
            needed |= step.reads
            useful.add(f"self.{step.method.name}")
    return frozenset(node for step in steps for node in (step.node, *step.around) if node not in kept)


def _makes_an_environment(node: ast.stmt) -> bool:
    """An environment is unknown in any case, so what it is made from is not needed."""
    match node:
        case ast.Assign(_, ast.Call(function)):
            return bool(ENVIRONMENT.fullmatch(last_name(function)))
    return False


def _reached(methods: Sequence[ast.FunctionDef], start: str) -> list[ast.FunctionDef]:
    """The methods of this name, and all that they mention."""
    names, found = {start}, list[ast.FunctionDef]()
    while more := [method for method in methods if method.name in names and method not in found]:
        found += more
        names |= {
            node.attr
            for method in more
            for node in ast.walk(method)
            if isinstance(node, ast.Attribute) and _is_own(node.value, method)
        }
    return found


def _is_own(node: ast.expr, method: ast.FunctionDef) -> bool:
    """Whether this is `self`, `super()` or a base class."""
    if isinstance(node, ast.Name):
        return node.id[0].isupper() or [node.id] == [x.arg for x in method.args.args[:1]]
    return isinstance(node, ast.Call) and last_name(node.func) == "super"


def _variables(node: ast.AST, method: ast.FunctionDef) -> Iterator[str]:
    if isinstance(node, ast.Attribute) and _is_own(node.value, method):
        yield f"self.{node.attr}"
    elif isinstance(node, ast.Name):
        is_self = [node.id] == [x.arg for x in method.args.args[:1]]
        yield "self" if is_self else f"{id(method)}.{node.id}"
    else:
        for child in ast.iter_child_nodes(node):
            yield from _variables(child, method)


def _steps(
    body: Sequence[ast.stmt], method: ast.FunctionDef, around: tuple[ast.stmt, ...]
) -> Iterator[_Step]:
    for node in body:
        if isinstance(node, ast.If | ast.For | ast.With):
            yield from _steps([*node.body, *getattr(node, "orelse", ())], method, (*around, node))
            yield from (_step(node, part, method, around) for part in _heading(node))
        else:
            yield _step(node, node, method, around)


def _assigned_in(method: ast.FunctionDef) -> set[str]:
    return local_names(method) - {node.arg for node in method.args.args}


def _heading(node: ast.stmt) -> list[ast.AST]:
    return [part for part in ast.iter_child_nodes(node) if not isinstance(part, ast.stmt)]


def _step(node: ast.stmt, code: ast.AST, method: ast.FunctionDef, around: tuple[ast.stmt, ...]) -> _Step:
    headings = (part for outer in around for part in _heading(outer))
    reads, writes = {name for part in (code, *headings) for name in _variables(part, method)}, set[str]()
    # A `raise` is needed too, since it rules out a value, as of an activation's name.
    is_needed = "self" in reads or not isinstance(node, _PLAIN_STATEMENTS)
    for part in ast.walk(code):
        if isinstance(part, ast.Name | ast.Attribute | ast.Subscript) and not isinstance(part.ctx, ast.Load):
            writes.update(_variables(part, method))
            is_own = isinstance(part, ast.Attribute) and _is_own(part.value, method)
            is_needed |= not (is_own or isinstance(part, ast.Name) or last_name(part) in _WEIGHTS_ONLY)
        elif isinstance(part, ast.Call) and (name := last_name(part.func)) not in _ONLY_READ:
            receiver = part.func.value if isinstance(part.func, ast.Attribute) else ast.Constant(None)
            # A variable of the constructor may be another name for an attribute.
            is_needed |= isinstance(node, ast.Expr) and last_name(receiver) in _assigned_in(method)
            # What is done to a global, as by `os.remove`, is found by `changes.py`.
            is_global = isinstance(receiver, ast.Name) and receiver.id not in local_names(method)
            is_needed |= is_mutator(name) and last_name(receiver) not in _WEIGHTS_ONLY and not is_global
            if not name[:1].isupper() and not (_is_own(receiver, method) or isinstance(receiver, ast.Call)):
                writes.update(_variables(receiver, method))  # A method may change its object.
            if not name[:1].isupper() and isinstance(node, ast.Expr):
                given = (x for each in (*part.args, *part.keywords) for x in _variables(each, method))
                writes.update(x for x in given if x.startswith("self."))  # And a function its arguments.
    return _Step(node, method, around, writes, reads, is_needed)
