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
from rebuild.readers.own_code.syntax import is_mutator, last_name, only_moves, unmoved, writes

ANY_NAME = "*"
ANY_BUFFER = "buffers()"
HOOKS = "register_forward_hook"
"""Names under which changes are listed too: those of `setattr` and `__dict__`, of all buffers, and hooks."""

_CONSTRUCTORS = ("__init__", "__post_init__")
_CALLED_BY_TORCH = ("train", "forward")
_GIVE_A_PART = ("detach", "view", "numpy", "reshape", "cpu", "get", "values", "items", "asarray", "squeeze")
_GIVE_THEIR_ARGUMENTS = ("zip", "enumerate", "reversed", "list", "tuple", "from_numpy", "asarray")
_WRITE_TO_FIRST = ("copyto", "shuffle", "putmask", "place", "fill_diagonal", "heapify", "heappush", "heappop")
_ASSIGN_BY_NAME = ("setattr", "delattr", "__setattr__", "add_module", "register_module", "register_buffer")
_OBSERVATION = re.compile(r"[so]_?|(next_|raw_)?(obs|observation|state)s?_?")
_NORMALISER = re.compile(r"_norm$|normali[sz]|scaler|rms|running", re.IGNORECASE)
_SETTINGS = re.compile(r"arg|conf|cfg|opt|param|setting", re.IGNORECASE)


class Change(NamedTuple):
    statement: ast.stmt
    place: str
    method: str
    """The function that the statement is in. Empty at the top level."""
    cls: str
    """If a method changes its own object, the name of the method's class."""
    within: str
    """The class that the statement is in."""
    receiver: str
    """The last name of the object that is changed."""
    is_in_place: bool
    made_by: str
    """The function or class whose result is assigned, if one is called."""


class _Use(NamedTuple):
    """An expression, with where it stands."""

    scan: "_Scan"
    statement: ast.stmt
    node: ast.expr


class Changes:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._scanned: set[SourceFile] = set()
        self.attributes: dict[str, list[Change]] = defaultdict(list)
        self.rebound: dict[tuple[SourceFile, str], str] = {}
        """Where a function assigns to each global."""
        self.mutated: dict[tuple[SourceFile | None, str], str] = {}
        """Where the value of each global is written to. The file is None for one that was imported."""
        self.nonlocals: dict[str, str] = {}
        self.imported: set[str] = set()
        self.mentions: dict[str, set[str]] = defaultdict(set)
        """For each name, the functions that use it."""
        self.set_to_train: set[str] = set()
        self.names: dict[str, str] = {}
        """Every name that is called or inherited from, with its first place."""
        self.called: set[str] = set()
        self.given: set[tuple[str, int | str]] = set()
        """Each function's name, with the position or the keyword of each argument that a call gives it."""
        self.normalising: dict[ast.stmt, str] = {}
        """The statements that give an observation to something that is named like a normaliser."""
        self.arg_maxed: set[str] = set()
        """The functions of whose result some code takes the arg-max."""
        self.borrowed: set[tuple[str, str]] = set()
        """The methods that are called on another class's object, as in `Tuner.tune(net)`."""
        self.passed: dict[tuple[str, int | str], list[_Use]] = defaultdict(list)
        self.written: set[tuple[str, int | str]] = set()
        """What is given to each parameter of each function, and which of them the function writes to.
        A function's result counts as its parameter "return", and is written to by its callers."""

    def update(self) -> None:
        """Scan the files that have been read since the last call."""
        if len(self._scanned) == len(self._project.files):
            return
        for file in self._project.files.values():
            if file not in self._scanned:
                self._scanned.add(file)
                _Scan(self, file).block(file.tree.body)
        while keys := self.written & self.passed.keys():
            for use in [use for key in keys for use in self.passed.pop(key)]:
                use.scan.statement = use.statement
                use.scan.mutated(use.node)

    def of_attribute(
        self, name: str, classes: Collection[str], executed: Collection[ast.stmt]
    ) -> Iterator[Change]:
        """The changes to an attribute of an object with these classes, but for those of its construction."""
        for change in self.attributes.get(name, ()):
            applies = not change.cls or change.cls in classes or (change.cls, change.method) in self.borrowed
            is_followed = bool(change.cls) or change.statement in executed
            # The constructor of a class that nothing builds changes nothing.
            is_dead = change.method == "__init__" and not any(
                change.within in x for x in (classes, self.names)
            )
            if (
                applies
                and not (name == HOOKS and is_dead)
                and not (is_followed and self._constructs(change.method))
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

    def _constructs(self, method: str) -> bool:
        """Whether this is a constructor, or a method that only constructors call."""
        pending, seen = [method], {method}
        while pending:
            if (name := pending.pop()) not in _CONSTRUCTORS:
                if name in _CALLED_BY_TORCH or not (callers := self.mentions.get(name, set()) - {name}):
                    return False
                pending += callers - seen
                seen |= callers
        return not seen.isdisjoint(_CONSTRUCTORS)


class _Scan:
    """One scope of one file."""

    def __init__(
        self, changes: Changes, file: SourceFile, cls: str = "", outer: "_Scan | None" = None,
        function: ast.FunctionDef | None = None,
    ) -> None:  # fmt: skip
        self._changes, self._file, self._cls, self._function = changes, file, cls, function
        self._local: set[str] = set(outer._local) if outer else set()
        self._aliases: dict[str, list[ast.expr]] = defaultdict(list)
        self._method, self._self_name, self._parameters = "", "", list[str]()
        self.statement: ast.stmt = ast.Pass()
        if function and outer:
            decorators = list(map(last_name, function.decorator_list))
            self._local |= local_names(function)
            self._parameters = [node.arg for node in function.args.args]
            is_method = cls and not outer._method and "staticmethod" not in decorators and self._parameters
            self._self_name = self._parameters.pop(0) if is_method else outer._self_name
            # A function inside a constructor may be called at any later time, so its name matches none.
            name = f"{function.name}=" if "setter" in decorators else function.name
            self._method = f"{outer._method}.{name}" if outer._method else name

    def block(self, body: list[ast.stmt]) -> None:
        for node in body:
            self._visit(node)

    def _visit(self, node: ast.AST) -> None:
        if isinstance(node, ast.stmt):
            self.statement = node
        if isinstance(node, ast.FunctionDef):
            _Scan(self._changes, self._file, self._cls, self, node).block(node.body)
        elif isinstance(node, ast.ClassDef):
            for base in node.bases:
                self._changes.names.setdefault(last_name(base), self._place())
            _Scan(self._changes, self._file, node.name, self).block(node.body)
        else:
            self._note(node)
            for child in ast.iter_child_nodes(node):
                self._visit(child)

    def _note(self, node: ast.AST) -> None:
        changes = self._changes
        match node:
            case ast.Name(name, ast.Load()) | ast.Attribute(_, name, ast.Load()):
                changes.mentions[name].add(self._method)
            case ast.Attribute(_, name):
                changes.mentions[f"{name}="].add(self._method)
                self._assigned(node)
            case ast.Call():
                self._call(node)
            case ast.Subscript(ast.Attribute(owner, "_modules"), ast.Constant(str(name)), ast.Store()):
                self._record(owner, name, made_by=ANY_NAME)
            case ast.Subscript(whole, _, ast.Store() | ast.Del()) | ast.AugAssign(whole):
                self.mutated(whole)
            case ast.ListComp(item, loops) | ast.GeneratorExp(item, loops) if writes(item):
                for loop in loops:
                    self._note(ast.Assign([loop.target], loop.iter))
            case ast.Assign([target, *_], value) | ast.For(target, value):
                for part in ast.walk(target):
                    if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                        self._aliases[part.id].append(_matching(part, target, value))
            case ast.Return(ast.expr() as value):
                changes.passed[self._method, "return"].append(_Use(self, node, value))
            case ast.alias(name, asname):
                changes.imported.add(asname or name.rpartition(".")[2])
            case ast.Global(names):
                changes.rebound |= {(self._file, name): self._place() for name in names if self._stores(name)}
            case ast.Nonlocal(names):
                changes.nonlocals |= dict.fromkeys(names, self._place())

    def _stores(self, name: str) -> bool:
        nodes = (x for x in ast.walk(self._function or self.statement) if isinstance(x, ast.Name))
        return any(node.id == name and not isinstance(node.ctx, ast.Load) for node in nodes)

    def _place(self) -> str:
        return self._file.place(self.statement.lineno)

    def _call(self, node: ast.Call) -> None:
        name, args, changes = last_name(node.func), node.args, self._changes
        receiver = node.func.value if isinstance(node.func, ast.Attribute) else None
        changes.names.setdefault(name, self._place())
        keyed: list[tuple[int | str, ast.expr]] = [(x.arg or "", x.value) for x in node.keywords]
        for key, given in [*enumerate(args), *keyed]:
            changes.given.add((name, key))
            changes.passed[name, key].append(_Use(self, self.statement, given))
            if key == "out" or (key == "inplace" and args and getattr(given, "value", True)):
                self.mutated(given if key == "out" else args[0])
        called = f"{last_name(receiver) if receiver else ''}.{name}"
        takes_observation = args and (
            _OBSERVATION.fullmatch(last_name(args[0])) or re.search("obs|state_n", called)
        )
        if takes_observation and _NORMALISER.search(called) and self._method != "forward":
            changes.normalising[self.statement] = self._place()
        changes.called.add(name)
        if name == "argmax":
            scores = (
                x
                for part in (receiver, *args[:1])
                if part
                for x in (part, *self._aliases.get(last_name(part), ()))
            )
            changes.arg_maxed |= {
                last_name(x.func) for part in scores for x in ast.walk(part) if isinstance(x, ast.Call)
            }
        if name in _ASSIGN_BY_NAME:
            is_bound = receiver and len(args) < 3 and name != "setattr"
            given_first = [receiver, *args] if receiver and is_bound else args
            owner, named = [*given_first, ast.Name(""), ast.Name("")][:2]
            if isinstance(named, ast.Constant) or "attr" in name:
                self._record(
                    owner, str(named.value) if isinstance(named, ast.Constant) else ANY_NAME, made_by=ANY_NAME
                )
        if name == "exec":
            changes.rebound[self._file, ANY_NAME] = self._place()
            self._record(node, ANY_NAME)
        elif args and name in _WRITE_TO_FIRST:
            self.mutated(args[0])
        elif receiver:
            self._method_call(receiver, name, args)

    def _method_call(self, receiver: ast.expr, name: str, args: list[ast.expr]) -> None:
        if re.fullmatch(r"register_(module_)?forward_(pre_)?hook", name):
            self._record(receiver, HOOKS)
        elif name == "train":
            self._changes.set_to_train.add(last_name(receiver))
        elif is_mutator(name):
            is_function = args and last_name(receiver) in ("init", "torch") and name.endswith("_")
            self.mutated(args[0] if is_function else receiver)
        if args and last_name(receiver)[:1].isupper() and last_name(args[0]) != self._self_name:
            self._changes.borrowed.add((last_name(receiver), name))

    def _assigned(self, target: ast.Attribute) -> None:
        owner, name = target.value, target.attr
        if name == "data":
            self.mutated(owner)
        elif name == "__class__" and isinstance(owner, ast.Attribute):
            self._record(owner.value, owner.attr, made_by=ANY_NAME)
        elif name in ("__class__", "__dict__"):
            self._record(owner, "forward" if name == "__class__" else ANY_NAME)
        elif not only_moves(self.statement):
            value = unmoved(self.statement.value) if isinstance(self.statement, ast.Assign) else None
            self._record(owner, name, made_by=last_name(value.func) if isinstance(value, ast.Call) else "")

    def mutated(self, node: ast.expr) -> None:
        """Record that the value of this expression, or of one that it is a part of, is written to."""
        parts: list[ast.expr] = []
        match node:
            case ast.Subscript(whole) | ast.Attribute(whole, "data" | "T") | ast.Starred(whole):
                parts = [whole]
            case ast.Tuple(items) | ast.List(items):
                parts = items
            case ast.IfExp(_, first, second):
                parts = [first, second]
            case ast.Attribute(owner, "__dict__") | ast.Call(ast.Name("vars"), [owner]):
                self._record(owner, ANY_NAME)
            case ast.Call(ast.Name("globals")):
                self._changes.rebound[self._file, ANY_NAME] = self._place()
            case ast.Call(ast.Attribute(owner, "buffers" | "named_buffers")):
                self._record(owner, ANY_BUFFER)
            case ast.Call(function, args):
                self._changes.written.add((name := last_name(function), "return"))
                parts = list(args) if name in _GIVE_THEIR_ARGUMENTS else []
                if isinstance(function, ast.Attribute) and (name in _GIVE_A_PART or is_mutator(name)):
                    parts.append(function.value)
            case ast.Attribute(owner, name):
                self._record(owner, name, is_in_place=True)
            case ast.Name(name):
                parts = self._aliases.pop(name, [])
                self._mutated_variable(name)
        for part in parts:
            self.mutated(part)

    def _mutated_variable(self, name: str) -> None:
        if name in self._parameters:
            self._changes.written |= {(self._method, name), (self._method, self._parameters.index(name))}
        elif name not in self._local:
            is_own = any(not binding.alias for binding in self._file.bindings.get(name, ()))
            self._changes.mutated[self._file if is_own else None, name] = self._place()

    def _record(self, owner: ast.expr, name: str, is_in_place: bool = False, made_by: str = "") -> None:
        is_own = isinstance(owner, ast.Name) and bool(owner.id) and owner.id == self._self_name
        cls, receiver = (self._cls, "") if is_own else ("", last_name(owner))
        change = Change(
            self.statement, self._place(), self._method, cls, self._cls, receiver, is_in_place, made_by
        )
        self._changes.attributes[name].append(change)


def _matching(name: ast.Name, target: ast.expr, value: ast.expr) -> ast.expr:
    """The part of an assigned value that this name in the target gets, or all of it if that is not plain."""
    is_zip = isinstance(value, ast.Call) and last_name(value.func) == "zip"
    parts = value.args if is_zip and isinstance(value, ast.Call) else getattr(value, "elts", ())
    if isinstance(target, ast.Tuple) and name in target.elts and len(parts) == len(target.elts):
        return parts[target.elts.index(name)]
    return value
