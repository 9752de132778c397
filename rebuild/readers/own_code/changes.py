"""Finds what any code in the project changes, whether or not that code is followed.

A constructor's value for an attribute is no longer true if training changes it, as with a normaliser's first
zeros. Objects are told apart only by their names, so the answers err towards a change.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from rebuild.readers.own_code.project import Project, SourceFile, local_names

ANY_NAME = "*"
HOOKS = "register_forward_hook"
"""Two names under which changes are listed: those of `setattr` and `__dict__`, and hooks."""

_CONSTRUCTORS = ("__init__", "__post_init__")
_MUTATORS = frozenset(
    """append appendleft extend insert pop popleft popitem remove clear update sort reverse fill add put
    setdefault add_module resize""".split()  # noqa: SIM905
)
_NOT_MUTATORS = ("requires_grad_", "share_memory_", "detach_")
_MOVES = ("to", "cuda", "cpu", "float")
_VIEWS = ("detach", "view", "numpy", "reshape", "cpu")
_WRITE_TO_FIRST = ("copyto", "shuffle", "putmask", "place", "fill_diagonal")
_SETTINGS = re.compile(r"arg|conf|cfg|opt|param|setting", re.IGNORECASE)


class Change(NamedTuple):
    statement: ast.stmt
    place: str
    method: str
    """The outermost function that the statement is in. Empty at the top level."""
    cls: str
    """If a method changes its own object, the name of the method's class."""
    receiver: str
    """The last name of the object that is changed."""
    is_in_place: bool
    made_by: str
    """The function or class whose result is assigned, if one is called."""


def is_mutator(method: str) -> bool:
    is_in_place = method.endswith("_") and not method.endswith("__") and method not in _NOT_MUTATORS
    return is_in_place or method in _MUTATORS


def last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def unmoved(value: ast.expr) -> ast.expr:
    """The expression without the calls at its end that move it to a device."""
    while isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute) and value.func.attr in _MOVES:
        value = value.func.value
    return value


def only_moves(node: ast.stmt) -> bool:
    """Whether the statement is like `x = x.to(device)`."""
    if not isinstance(node, ast.Assign) or not isinstance(
        value := unmoved(node.value), ast.Name | ast.Attribute
    ):
        return False
    return [ast.unparse(target) for target in node.targets] == [ast.unparse(value)]


class Changes:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._scanned: set[SourceFile] = set()
        self.attributes: dict[str, list[Change]] = defaultdict(list)
        self.rebound: dict[tuple[SourceFile, str], str] = {}
        """Where a function assigns to each global."""
        self.mutated: dict[tuple[SourceFile | None, str], str] = {}
        """Where the value of each global is written to. The file is None for one that was imported."""
        self.imported: set[str] = set()
        self.mentions: dict[str, set[str]] = defaultdict(set)
        """For each attribute, the functions that read it."""
        self.set_to_train: set[str] = set()
        self.names: dict[str, str] = {}
        """Every name that is called or inherited from, with its first place."""

    def update(self) -> None:
        """Scan the files that have been read since the last call."""
        if len(self._scanned) < len(self._project.files):
            for file in self._project.files.values():
                if file not in self._scanned:
                    self._scanned.add(file)
                    _Scan(self, file).block(file.tree.body)

    def of_attribute(
        self, name: str, classes: Collection[str], executed: Collection[ast.stmt]
    ) -> Iterator[Change]:
        """The changes to an attribute of an object with these classes, but for those of its construction."""
        for change in self.attributes.get(name, ()):
            is_followed = bool(change.cls) or change.statement in executed
            if (not change.cls or change.cls in classes) and not (
                is_followed and self._constructs(change.method)
            ):
                yield change

    def of_any_attribute(self, classes: Collection[str], executed: Collection[ast.stmt]) -> Iterator[Change]:
        holds_settings = any(map(_SETTINGS.search, classes))
        for change in self.of_attribute(ANY_NAME, classes, executed):
            if holds_settings or not _SETTINGS.search(change.receiver):
                yield change

    def of_module(self, name: str) -> Change | None:
        """A change that other code makes to a name in a module, as in `config.SCALE = 2`."""
        return next((x for x in self.attributes.get(name, ()) if x.receiver in self.imported), None)

    def _constructs(self, method: str, callees: tuple[str, ...] = ()) -> bool:
        """Whether this is a constructor, or a method that only constructors call."""
        if method in _CONSTRUCTORS or method in callees:
            return True
        callers = self.mentions.get(method, ())
        return (
            bool(callers)
            and len(callees) < 8
            and all(self._constructs(x, (*callees, method)) for x in callers)
        )


class _Scan:
    """One scope of one file."""

    def __init__(
        self, changes: Changes, file: SourceFile, cls: str = "", method: str = "", self_name: str = "",
        local: Collection[str] = (),
    ) -> None:  # fmt: skip
        self._changes, self._file, self._local = changes, file, local
        self._cls, self._method, self._self_name = cls, method, self_name
        self._aliases: dict[str, list[ast.expr]] = defaultdict(list)
        self._statement: ast.stmt = ast.Pass()

    def block(self, body: list[ast.stmt]) -> None:
        for node in body:
            self._visit(node)

    def _visit(self, node: ast.AST) -> None:
        if isinstance(node, ast.stmt):
            self._statement = node
        if isinstance(node, ast.Attribute | ast.Name):
            name = last_name(node)
            if isinstance(node.ctx, ast.Load):
                self._changes.mentions[name].add(self._method)
            if name == "__dict__" and isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                self._record(node.value, ANY_NAME)
            elif isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
                self._assigned(node)
        elif isinstance(node, ast.FunctionDef):
            return self._function(node)
        elif isinstance(node, ast.ClassDef):
            for base in node.bases:
                self._changes.names.setdefault(last_name(base), self._place())
            return _Scan(self._changes, self._file, node.name, local=self._local).block(node.body)
        elif isinstance(node, ast.Call):
            self._call(node)
        elif isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            self._mutated(node.value)
        elif isinstance(node, ast.AugAssign):
            self._mutated(node.target)
        elif isinstance(node, ast.Assign | ast.For):
            self._alias(
                *((node.targets[0], node.value) if isinstance(node, ast.Assign) else (node.target, node.iter))
            )
        elif isinstance(node, ast.alias):
            self._changes.imported.add(node.asname or node.name.rpartition(".")[2])
        elif isinstance(node, ast.Global):
            self._changes.rebound |= {
                (self._file, name): self._place() for name in node.names if self._stores(name)
            }
        for child in ast.iter_child_nodes(node):
            self._visit(child)
        return None

    def _function(self, node: ast.FunctionDef) -> None:
        is_method = (
            self._cls and not self._method and "staticmethod" not in map(last_name, node.decorator_list)
        )
        self_name = node.args.args[0].arg if is_method and node.args.args else self._self_name
        local = {*self._local, *local_names(node)}
        # A function inside a constructor may be called at any later time.
        method = node.name if not self._method else f"{self._method}.{node.name}"
        inner = _Scan(self._changes, self._file, self._cls, method, self_name, local)
        inner._function_node = node
        inner.block(node.body)

    _function_node: ast.FunctionDef | None = None

    def _stores(self, name: str) -> bool:
        nodes = ast.walk(self._function_node) if self._function_node else ()
        return any(
            isinstance(x, ast.Name) and x.id == name and not isinstance(x.ctx, ast.Load) for x in nodes
        )

    def _place(self) -> str:
        return self._file.place(self._statement.lineno)

    def _alias(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for part, item in zip(target.elts, value.elts, strict=False):
                self._alias(part, item)
        elif isinstance(target, ast.Name):
            self._aliases[target.id] += value.elts if isinstance(value, ast.Tuple | ast.List) else [value]

    def _call(self, node: ast.Call) -> None:
        name, first = last_name(node.func), node.args[0] if node.args else None
        self._changes.names.setdefault(name, self._place())
        for keyword in node.keywords:
            if keyword.arg == "out":
                self._mutated(keyword.value)
        if name in ("setattr", "__setattr__", "delattr") and len(node.args) > 1:
            named = node.args[1]
            self._record(node.args[0], str(named.value) if isinstance(named, ast.Constant) else ANY_NAME)
        elif first and name in _WRITE_TO_FIRST:
            self._mutated(first)
        elif isinstance(node.func, ast.Attribute):
            receiver = node.func.value
            if re.fullmatch(r"register_(module_)?forward_(pre_)?hook", name):
                self._record(receiver, HOOKS)
            elif name == "train":
                self._changes.set_to_train.add(last_name(receiver))
            elif is_mutator(name):
                self._mutated(
                    first
                    if first and last_name(receiver) in ("init", "torch") and name[-1] == "_"
                    else receiver
                )

    def _assigned(self, target: ast.Attribute) -> None:
        if target.attr == "data":
            return self._mutated(target.value)
        if not only_moves(self._statement):
            value = unmoved(self._statement.value) if isinstance(self._statement, ast.Assign) else None
            made_by = last_name(value.func) if isinstance(value, ast.Call) else ""
            self._record(target.value, target.attr, made_by=made_by)
        return None

    def _mutated(self, node: ast.expr) -> None:
        """Record that the value of this expression, or of one that it is a part of, is written to."""
        match node:
            case ast.Subscript(whole) | ast.Attribute(whole, "data" | "T"):
                self._mutated(whole)
            case ast.Call(ast.Attribute(whole, method)) if method in _VIEWS or is_mutator(method):
                self._mutated(whole)
            case ast.Attribute(owner, "__dict__") | ast.Call(ast.Name("vars"), [owner]):
                self._record(owner, ANY_NAME)
            case ast.Call(ast.Name("globals")):
                self._changes.rebound[self._file, ANY_NAME] = self._place()
            case ast.Attribute(owner, name):
                self._record(owner, name, is_in_place=True)
            case ast.Name(name):
                for value in self._aliases.pop(name, ()):
                    self._mutated(value)
                if name not in self._local:
                    is_own = any(not binding.alias for binding in self._file.bindings.get(name, ()))
                    self._changes.mutated[self._file if is_own else None, name] = self._place()

    def _record(self, owner: ast.expr, name: str, is_in_place: bool = False, made_by: str = "") -> None:
        is_own = isinstance(owner, ast.Name) and owner.id == self._self_name
        cls, receiver = (self._cls, "") if is_own else ("", last_name(owner))
        change = Change(self._statement, self._place(), self._method, cls, receiver, is_in_place, made_by)
        self._changes.attributes[name].append(change)
