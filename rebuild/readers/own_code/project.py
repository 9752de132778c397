"""The user's source files: their syntax trees, the names at their top level, and the imports between them."""

import ast
import contextlib
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec

from rebuild import limits
from rebuild.errors import CheckpointError, OptionError, listed

SUFFIXES = (".py", ".ipynb")
_PARENTS = 3
_MOST_NEIGHBOURS = 200
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_MAGIC = re.compile(r"^([ \t]*)[%!].*$", re.MULTILINE)
_PRIVATE = re.compile(r"\b__\w*[^\W_]_?\b")


class Unreadable(CheckpointError):
    """A source does not parse, or is too large."""


class _Cell(msgspec.Struct):
    cell_type: str
    source: str | list[str] = ""


class _Notebook(msgspec.Struct):
    cells: list[_Cell]


class Binding(NamedTuple):
    """A statement of the top level that gives a name a value."""

    node: ast.stmt
    alias: ast.alias | None = None
    """The part of an import that binds the name."""


@dataclass(eq=False)
class SourceFile:
    path: Path
    tree: ast.Module
    skipped_cells: tuple[int, ...] = ()
    cell_starts: tuple[tuple[int, int], ...] = ()
    """For a notebook, the line before each code cell, and the cell's number."""

    def place(self, line: int) -> str:
        for start, number in reversed(self.cell_starts):
            if line > start:
                return f"{self.path.name}, cell {number}, line {line - start}"
        return f"{self.path.name}, line {line}"

    @cached_property
    def bindings(self) -> dict[str, list[Binding]]:
        """Each global with all that binds it, in order. `*` has the imports that may bind any name."""
        found = defaultdict(list)
        for node in _statements(self.tree.body):
            if isinstance(node, _DEFINITIONS):
                found[node.name].append(Binding(node))
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    found[alias.asname or alias.name.partition(".")[0]].append(Binding(node, alias))
            elif not (isinstance(node, ast.AnnAssign) and node.value is None):
                for name in _names_bound_by(node):
                    found[name].append(Binding(node))
        return dict(found)

    @cached_property
    def in_loops(self) -> set[ast.stmt]:
        loops = (node for node in _statements(self.tree.body) if isinstance(node, ast.For | ast.While))
        return {inner for loop in loops for inner in _statements(loop.body)}


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements of a scope, with those under its `if`, `try`, `with` and loops."""
    for node in body:
        yield node
        if not isinstance(node, _DEFINITIONS):
            parts = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
            for block in (
                getattr(part, name, ()) for part in parts for name in ("body", "orelse", "finalbody")
            ):
                yield from _statements(list(block))


def _names_bound_by(node: ast.stmt) -> set[str]:
    """The names that the statement itself assigns, without those of the statements under it."""
    names: set[str] = set()
    pending = list(ast.iter_child_nodes(node))
    while pending:
        part = pending.pop()
        if isinstance(part, ast.Name) and not isinstance(part.ctx, ast.Load):
            names.add(part.id)
        elif not isinstance(part, ast.stmt | ast.comprehension | ast.Lambda):
            pending += ast.iter_child_nodes(part)
    return names


def local_names(function: ast.FunctionDef | ast.Lambda) -> set[str]:
    """The function's parameters, and the names that it assigns and does not declare global or nonlocal."""
    names = {node.arg for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)}
    declared: set[str] = set()
    for node in _statements(function.body) if isinstance(function.body, list) else ():
        if isinstance(node, ast.Global | ast.Nonlocal):
            declared.update(node.names)
        names |= {node.name} if isinstance(node, _DEFINITIONS) else _names_bound_by(node)
    return names - declared


def read_source(path: Path) -> SourceFile:
    is_notebook = path.suffix.lower() == ".ipynb"
    most = limits.NOTEBOOK_BYTES if is_notebook else limits.SOURCE_BYTES
    if not path.is_file():
        raise OptionError(f"The source {path} does not exist.", "Give the path of a .py or .ipynb file.")
    if path.stat().st_size > most:
        raise Unreadable(f"{path} is past the limit of {most:,} bytes.", "Move the policy's classes out.")
    if is_notebook:
        return _read_notebook(path)
    try:
        return SourceFile(path, _parse(path.read_bytes()))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line = getattr(error, "lineno", None)
        cause = f"{f'line {line}: ' if line else ''}{getattr(error, 'msg', None) or type(error).__name__}"
        raise Unreadable(
            f"{path} does not parse as Python ({cause}).",
            "Mend it. If it has the syntax of a newer Python, run rebuild with that one.",
        ) from None


def _parse(code: str | bytes) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(code)
    if _PRIVATE.search(code if isinstance(code, str) else code.decode("latin-1")):
        _mangle(tree, "")
    return tree


def _mangle(node: ast.AST, cls: str) -> None:
    """Within a class, Python renames `__x` to `_Class__x`, and the saved tensors have that name."""
    for field in ("attr", "id", "arg", "name"):
        name = getattr(node, field, None)
        is_private = isinstance(name, str) and name.startswith("__") and not name.endswith("__")
        if cls and is_private and not isinstance(node, ast.keyword):
            setattr(node, field, f"_{cls}{name}")
    for child in ast.iter_child_nodes(node):
        _mangle(child, node.name.lstrip("_") if isinstance(node, ast.ClassDef) else cls)


def _read_notebook(path: Path) -> SourceFile:
    try:
        notebook = msgspec.json.decode(path.read_text("utf-8-sig"), type=_Notebook)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise CheckpointError(f"{path} is not a Jupyter notebook ({error}).", "Save it again.") from None
    cells = [
        ("".join(cell.source), n) for n, cell in enumerate(notebook.cells, 1) if cell.cell_type == "code"
    ]
    if sum(len(code) for code, _ in cells) > limits.SOURCE_BYTES:
        problem = f"The code in {path} is past the limit of {limits.SOURCE_BYTES:,} bytes."
        raise CheckpointError(problem, "Move the policy's classes out.")
    body, starts, skipped, lines = [], [], [], 0
    for code, number in cells:
        # Python comes first, since a continued line may start with `%` or `!=`.
        for text in (code, _MAGIC.sub(r"\1pass", code)):
            try:
                body += ast.increment_lineno(_parse(text), lines).body
                break
            except (SyntaxError, ValueError, RecursionError, MemoryError):
                continue
        else:
            skipped.append(number)
        starts.append((lines, number))
        lines += code.count("\n") + 1
    return SourceFile(path, ast.Module(body, []), tuple(skipped), tuple(starts))


def typed(path: Path) -> str:
    """A path as the user would type it."""
    text = str(path)
    with contextlib.suppress(ValueError):  # It may be on another drive.
        text = min(os.path.relpath(path), text, key=len)
    return f'"{text}"' if " " in text else text


def _absolute(path: Path) -> Path:
    """The path without `..`. Unlike `resolve`, this keeps a link in the folder where the user put it."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def folders_around(path: Path) -> list[Path]:
    """The file's folder and its nearest parents, up to the root of a Git repository."""
    folders = []
    for folder in list(_absolute(path).parents)[: _PARENTS + 1]:
        folders.append(folder)
        if os.path.exists(folder / ".git"):  # noqa: PTH110
            break
    return folders


class Project:
    """The file that the user named, and those that have been read for it."""

    def __init__(self, path: Path) -> None:
        self.files: dict[Path, SourceFile] = {}
        self.gaps: dict[str, None] = {}
        """Sentences on what could not be read, and may be why no class fits."""
        self.main = self.read(path)
        if cells := self.main.skipped_cells:
            self.gaps[f"These cells do not parse, and were skipped: {listed(cells)}."] = None
        self._folders = folders_around(path)
        self._found: dict[tuple[SourceFile, str, int], list[Path]] = {}

    def read(self, path: Path) -> SourceFile:
        if (key := _absolute(path)) not in self.files:
            if len(self.files) >= limits.SOURCE_FILES:
                raise CheckpointError(f"The source is past the limit of {limits.SOURCE_FILES} files.")
            try:
                self.files[key] = SourceFile(key, ast.Module([], [])) if key.is_dir() else read_source(path)
            except Unreadable as error:
                self.gaps[error.problem] = None
                raise
        return self.files[key]

    def find(self, importer: SourceFile, module: str, level: int = 0) -> list[Path]:
        """The project's files, or its folders with no `__init__.py`, that an import may mean."""
        if (importer, module, level) not in self._found:
            here = _absolute(importer.path)
            parts = module.split(".") if module else []
            if level:
                roots = list(here.parents)[level - 1 : level]
            else:
                # A package that is installed from the project's folder is imported by its whole name.
                packages = (folder.parent for folder in here.parents if folder.name == parts[0])
                roots = [*self._folders, here.parent, *packages]
            found = list(dict.fromkeys(filter(None, (module_at(root.joinpath(*parts)) for root in roots))))
            self._found[importer, module, level] = [path for path in found if path.suffix] or found[:1]
        return self._found[importer, module, level]

    def read_neighbours(self, weights: Path) -> None:
        """Read the scripts that import the named file, and those that it imports, for what they change."""
        imports = re.compile(rb"(import|from) [^\n]*\b%b\b" % re.escape(os.fsencode(self.main.path.stem)))
        paths = []
        for folder in dict.fromkeys([*self._folders[:2], folders_around(weights)[0]]):
            scripts = sorted(path for path in folder.glob("*.*") if path.suffix in SUFFIXES)
            paths += [path for path in scripts[:_MOST_NEIGHBOURS] if imports.search(start_of(path))]
        for bindings in self.main.bindings.values():
            for node, alias in bindings:
                if isinstance(node, ast.ImportFrom):
                    paths += self.find(self.main, node.module or "", node.level)
                elif alias:
                    paths += self.find(self.main, alias.name)
        for path in list(dict.fromkeys(paths))[: limits.SOURCE_FILES // 2]:
            try:
                self.read(path)
            except (CheckpointError, OSError):
                continue  # If the policy needs this file, following its import gives the refusal.


def module_at(stem: Path) -> Path | None:
    """The source of the module or package with this path and no suffix."""
    # Not Path's own tests, which raise for a name that is too long or a folder that we may not enter.
    for path in (stem / "__init__.py", Path(f"{stem}.py")):
        if os.path.isfile(path):  # noqa: PTH113
            return path
    return stem if os.path.isdir(stem) else None  # noqa: PTH112


def start_of(path: Path) -> bytes:
    """As much of a file as a source may hold, to search in. Empty if it cannot be read."""
    try:
        if not path.is_file():
            return b""
        with path.open("rb") as file:
            return file.read(limits.NOTEBOOK_BYTES if path.suffix == ".ipynb" else limits.SOURCE_BYTES)
    except OSError:
        return b""
