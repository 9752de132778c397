"""Finds the statements of an agent's constructor that its acting method does not need.

Critics, optimisers and replay buffers take most of a constructor, and each of their branches would double
the ways through it. What a skipped statement assigns is unknown, so skipping too much ends in a refusal.
"""

import ast
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rebuild.readers.own_code.project import local_names
from rebuild.readers.own_code.syntax import is_mutator, last_name

_ONLY_READ = ("parameters", "named_parameters", "state_dict", "load_state_dict", "get", "items", "deepcopy")
_WEIGHTS_ONLY = ("data", "requires_grad")


class _Step(NamedTuple):
    """A statement with none under it. A variable is `self.NAME`, or a local name after its function's id."""

    node: ast.stmt
    writes: frozenset[str]
    reads: frozenset[str]
    is_needed: bool
    """Whether it may do more than write to `writes`."""
    around: tuple[ast.stmt, ...]


@functools.lru_cache(64)
def unneeded(methods: tuple[ast.FunctionDef, ...], acting: str) -> frozenset[ast.stmt]:
    """`methods` are those of the class and of its bases."""
    reached = _reached(methods, acting)
    needed = {name for method in reached for name in _variables(method, method) if name.startswith("self")}
    if "self" in needed or "self.__dict__" in needed:
        return frozenset()
    names = {method.name for method in methods}
    building = [method for method in _reached(methods, "__init__") if method not in reached]
    steps = [step for method in building for step in _steps(method.body, method, names, ())]
    kept: set[ast.stmt] = set()
    while more := [x for x in steps if x.node not in kept and (x.is_needed or x.writes & needed)]:
        for step in more:
            kept.update((step.node, *step.around))
            needed |= step.reads
    return frozenset(node for step in steps for node in (step.node, *step.around) if node not in kept)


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
    body: Sequence[ast.stmt], method: ast.FunctionDef, names: set[str], around: tuple[ast.stmt, ...]
) -> Iterator[_Step]:
    for node in body:
        if isinstance(node, ast.If | ast.For | ast.With):
            yield from _steps([*node.body, *getattr(node, "orelse", ())], method, names, (*around, node))
            for part in _heading(node):
                yield _step(node, part, method, names, around)
        else:
            yield _step(node, node, method, names, around)


def _assigned_in(method: ast.FunctionDef) -> set[str]:
    return local_names(method) - {node.arg for node in method.args.args}


def _heading(node: ast.stmt) -> list[ast.AST]:
    return [part for part in ast.iter_child_nodes(node) if not isinstance(part, ast.stmt)]


def _step(
    node: ast.stmt, code: ast.AST, method: ast.FunctionDef, names: set[str], around: tuple[ast.stmt, ...]
) -> _Step:
    reads = {
        name
        for part in (code, *(x for outer in (node, *around) for x in _heading(outer)))
        for name in _variables(part, method)
    }
    is_needed = "self" in reads or not isinstance(
        node, ast.Assign | ast.AnnAssign | ast.Expr | ast.If | ast.For | ast.With | ast.Assert | ast.Raise
    )
    # A branch that raises rules out a value, as of an activation's name.
    is_needed |= isinstance(node, ast.Raise)
    writes = set[str]()
    for part in ast.walk(code):
        if isinstance(part, ast.Name | ast.Attribute | ast.Subscript) and not isinstance(part.ctx, ast.Load):
            writes.update(_variables(part, method))
            is_plain = isinstance(part, ast.Name) or (
                isinstance(part, ast.Attribute) and _is_own(part.value, method)
            )
            is_needed |= not is_plain and last_name(part) not in _WEIGHTS_ONLY
        elif isinstance(part, ast.Call) and (name := last_name(part.func)) not in _ONLY_READ:
            receiver = part.func.value if isinstance(part.func, ast.Attribute) else None
            if (receiver and _is_own(receiver, method) and (name in names or name == "__init__")) or (
                is_mutator(name) and not (receiver and last_name(receiver) in _WEIGHTS_ONLY)
            ):
                is_needed = True
            elif isinstance(node, ast.Expr) and receiver and last_name(receiver) in _assigned_in(method):
                is_needed = True  # The variable may be another name for an attribute.
            elif not name[:1].isupper():
                # A method may change its object, and a function the attributes that it is given.
                writes.update(
                    _variables(receiver, method) if isinstance(receiver, ast.Attribute | ast.Name) else ()
                )
                given = (x for each in (*part.args, *part.keywords) for x in _variables(each, method))
                writes.update(x for x in given if x.startswith("self.") and isinstance(node, ast.Expr))
    return _Step(node, frozenset(writes), frozenset(reads), is_needed, around)
