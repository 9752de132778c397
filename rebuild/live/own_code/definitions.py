"""The project's files as namespaces that start empty. A global is made when running code first asks for it.

So a file's top level never runs: only the statements that bind that one name do, under their `if` and `try`.
"""

import __future__

import ast
import builtins
import copy
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from rebuild.errors import cause
from rebuild.live.own_code import calls, imports
from rebuild.live.own_code.plan import GLOBAL
from rebuild.live.own_code.stand_ins import MISSING, Stage, StandIn
from rebuild.readers.own_code.settings import USUAL_IMPORTS

MODULE = __name__.rpartition(".")[0]
"""The `__name__` of the project's other files. A dataclass needs that of a module which is imported."""

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LEFT_OUT = ("open", "input", "breakpoint", "exit", "quit")


class Project:
    def __init__(self, stage: Stage, made: Callable[[Any], None]) -> None:
        """`made` is told of each global's value, which may hold a network."""
        self.stage, self.made = stage, made
        self.files: dict[Path, File] = {}
        self.main = self.file(stage.plan.file)
        self._settings: dict[str, Any] = {}
        stage.evaluate = self._setting

    def file(self, path: Path) -> "File":
        if (key := path.resolve()) not in self.files:
            self.files[key] = File(self, path, is_main=not self.files)
        return self.files[key]

    def module(self, importer: "File", name: str, level: int = 0) -> Any:
        """What an import of this whole name gives."""
        is_outside = not level and imports.is_real(name)
        if is_outside or not (paths := self.stage.plan.find(importer.path, name, level)):
            return imports.outside(self.stage, "." * level + name)
        is_other = len(paths) > 1 and self.stage.decide((importer.path, name))
        return _Module(self.file(paths[is_other]))

    def failure(self, error: BaseException) -> str:
        """An error in words, with the last line of the project that it passed."""
        files = {str(file.path): file for file in self.files.values()}
        text = cause(error) if isinstance(error, Exception) else "it exits"
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            if file := files.get(frame.f_code.co_filename):
                place = self.stage.plan.place(line) if file is self.main else f"{file.path.name}, line {line}"
                return f"{text}, at {place}"
        return text

    def _setting(self, name: str) -> Any:
        """A value of --set, as Python computes it in the source. A word that means nothing there is text."""
        if name not in self.stage.plan.settings:
            return MISSING
        if name not in self._settings:
            self._settings[name] = MISSING  # The value may mention the name itself.
            node, words = self.stage.plan.settings[name], {}
            called = {getattr(part.func, "id", "") for part in ast.walk(node) if isinstance(part, ast.Call)}
            for word in {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}:
                if (value := self.main.value(word)) is not MISSING:
                    words[word] = value
                elif word in USUAL_IMPORTS:
                    words[word] = imports.outside(self.stage, USUAL_IMPORTS[word])
                elif word not in called:
                    words[word] = word
            code = compile(ast.fix_missing_locations(ast.Expression(node)), "--set", "eval")
            with self.stage.phase(is_acting=False):
                self._settings[name] = eval(code, words)
        return self._settings[name]


class _Builtins(dict[str, Any]):
    """Python looks here for a global that it lacks, from a function and from a class's body alike."""

    def __init__(self, file: "File") -> None:
        super().__init__({name: value for name, value in vars(builtins).items() if name.startswith("__")})
        # Python's own C code takes these straight from the dict.
        self.update(getattr=getattr, iter=iter, __import__=file.imported)
        self.update({calls.CALL: partial(calls.call, file.project.stage), calls.UNPACK: calls.unpack})
        self._file = file

    def __missing__(self, name: str) -> Any:
        if (value := self._file.value(name)) is MISSING:
            if name in _LEFT_OUT or not hasattr(builtins, name):
                return self._file.project.stage.named(GLOBAL + name, f"{name}, which no definition gives")
            value = self[name] = getattr(builtins, name)
        return value


class File:
    def __init__(self, project: Project, path: Path, is_main: bool) -> None:
        self.project, self.path = project, path
        notebook = project.stage.plan.notebook if is_main else None
        self._body = (notebook or ast.parse(b"" if path.is_dir() else path.read_bytes())).body
        imported = [node for node in self._body if isinstance(node, ast.ImportFrom)]
        is_postponed = any(node.module == "__future__" and _binding(node, "annotations") for node in imported)
        self._flags = __future__.annotations.compiler_flag if is_postponed else 0
        self._making: dict[str, dict[str, Any]] = {}
        self.globals: dict[str, Any] = {
            "__name__": "__main__" if is_main else MODULE,
            "__file__": str(path),
            "__builtins__": _Builtins(self),
        }

    def value(self, name: str) -> Any:
        """The value of a global, or MISSING."""
        if name in self._making:
            return self._making[name].get(name, MISSING)
        if name not in self.globals:
            self._making[name] = {}
            try:
                with self.project.stage.phase(is_acting=False):
                    if (value := self._make(name)) is MISSING:
                        return MISSING
                    self.project.made(value)
            finally:
                del self._making[name]
            self.globals[name] = value
        return self.globals[name]

    def _make(self, name: str) -> Any:
        stage, scope, body = self.project.stage, self._making[name], _slice(self._body, name)
        kinds = {type(node) for node in _flattened(body)}
        is_variable = bool(kinds & {ast.Assign, ast.AnnAssign, ast.AugAssign})
        key, why = GLOBAL + name, f"the global {name}, which only the script's top level gives"
        if is_variable and key in stage.plan.settled:
            return stage.plan.settled[key]
        if is_variable and self._is_given(name):
            return stage.named(key, why)
        # Of a notebook's definitions of one name, it need not be the last that was trained.
        while len(body) > 1 and isinstance(body[-1], _DEFINITIONS) and stage.decide((key, len(body))):
            body.pop()
        for node in body:
            try:
                if (star := _star(node)) is None:
                    self._run(node, scope)
                elif (found := self._starred(star, name)) is not MISSING:
                    scope[name] = found
            except (Exception, SystemExit) as error:
                scope[name] = StandIn(stage, f"{name}, which fails ({self.project.failure(error)})")
        if isinstance(value := scope.get(name, MISSING), StandIn) and self._is_given(name):
            return stage.named(key, value.cause_)
        return value

    def _is_given(self, name: str) -> bool:
        """Whether --set or the weights give this global, or a part of it."""
        stage, key = self.project.stage, GLOBAL + name
        return name not in stage.arguments and (stage.given(key) is not MISSING or stage.has_given_parts(key))

    def _run(self, node: ast.stmt, scope: dict[str, Any]) -> None:
        tree = ast.fix_missing_locations(ast.Module([calls.Routing().visit(copy.deepcopy(node))], []))
        exec(compile(tree, str(self.path), "exec", self._flags, dont_inherit=True), self.globals, scope)

    def _starred(self, node: ast.ImportFrom, name: str) -> Any:
        module = self.project.module(self, node.module or "", node.level)
        if isinstance(module, _Module):
            listed = module.file_.value("__all__")
            is_public = name in listed if isinstance(listed, list | tuple) else not name.startswith("_")
            return module.file_.value(name) if is_public else MISSING
        is_public = name in getattr(module, "__all__", [name]) and not name.startswith("_")
        return (
            getattr(module, name, MISSING) if is_public and isinstance(module, imports.Library) else MISSING
        )

    def imported(
        self, name: str, scope: Any = None, inner: Any = None, fromlist: Any = None, level: int = 0
    ) -> Any:
        """The file's `__import__`."""
        if isinstance(fromlist, list):  # An import statement gives a tuple. This is a library's C code.
            return builtins.__import__(name)
        whole = self.project.module(self, name, level)
        return whole if fromlist else self.project.module(self, name.partition(".")[0])


class _Module:
    """One of the project's files, as another one imports it."""

    def __init__(self, file: File) -> None:
        self.file_ = file

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        file = self.file_
        if (value := file.value(name)) is not MISSING:
            return value
        folder = file.path.parent if file.path.name == "__init__.py" else file.path
        for path in (folder / name / "__init__.py", folder / f"{name}.py", folder / name):
            if path.exists():
                return _Module(file.project.file(path))
        return StandIn(file.project.stage, f"{name}, which {file.path.name} does not define")


def _star(node: ast.stmt) -> ast.ImportFrom | None:
    return node if isinstance(node, ast.ImportFrom) and node.names[0].name == "*" else None


def _flattened(body: list[ast.stmt]) -> Iterator[ast.AST]:
    for node in body:
        yield from [node] if isinstance(node, _DEFINITIONS) else ast.walk(node)


def _binding(node: ast.stmt, name: str) -> ast.stmt | None:
    """As much of a simple statement as binds the name, if any of it does."""
    if isinstance(node, _DEFINITIONS):
        return node if node.name == name else None
    if isinstance(node, ast.Import | ast.ImportFrom):
        part = copy.copy(node)
        part.names = [x for x in node.names if (x.asname or x.name.partition(".")[0]) in (name, "*")]
        return part if part.names else None
    if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        names = (x for target in targets for x in ast.walk(target) if isinstance(x, ast.Name))
        return node if any(x.id == name and isinstance(x.ctx, ast.Store) for x in names) else None
    return None


def _slice(body: list[ast.stmt], name: str) -> list[ast.stmt]:
    """The statements that bind a name, under their conditions. Loops are left out."""
    kept: list[ast.stmt] = []
    for node in body:
        if isinstance(node, ast.With):
            kept += _slice(node.body, name)
        elif isinstance(node, ast.If | ast.Try):
            part = copy.copy(node)
            blocks: list[ast.AST] = [part]
            if isinstance(part, ast.Try):
                part.handlers = [copy.copy(handler) for handler in part.handlers]
                blocks += part.handlers
            inner = []
            for block in blocks:
                for field in {"body", "orelse", "finalbody"} & set(block._fields):
                    sliced = _slice(getattr(block, field), name)
                    # Python would make all the names of `import *` at once.
                    kept += [x for x in sliced if _star(x)]
                    inner += (sliced := [x for x in sliced if not _star(x)])
                    setattr(block, field, sliced or ([ast.Pass()] if getattr(block, field) else []))
            kept += [part] if inner else []
        elif binding := _binding(node, name):
            kept.append(binding)
    return kept
