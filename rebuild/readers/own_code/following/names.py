"""Looks up a file's globals and imports when they are needed. The top level itself is never followed."""

import ast
import builtins as python_builtins
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rebuild.readers.own_code.changes import ANY_NAME
from rebuild.readers.own_code.following import arrays, builtins, layers, modules, operators, sampling, tensors
from rebuild.readers.own_code.following.run import Run
from rebuild.readers.own_code.following.values import (
    MISSING,
    PLAIN,
    Cause,
    Class,
    External,
    Function,
    Instance,
    Package,
    Raised,
    Scope,
    Unknown,
    is_plain,
)
from rebuild.readers.own_code.project import Binding, SourceFile, Unreadable, module_at
from rebuild.readers.own_code.syntax import last_name, only_moves

CALLS: dict[str, Callable[..., Any]] = {
    **tensors.CALLS,
    **arrays.CALLS,
    **sampling.CALLS,
    **builtins.CALLS,
    "torch.nn.Parameter": modules.parameter,
}
_CONSTANTS = {**tensors.CONSTANTS, **arrays.CONSTANTS, **builtins.CONSTANTS}
_LIBRARIES = {name.partition(".")[0] for name in CALLS}
# A class has one name here, however deep in its package it is imported from.
_SUBMODULE = re.compile(
    r"^(torch\.nn|torch\.distributions)\.(?:(?:modules|parallel)\.\w+|[a-z_]+)\.(_?[A-Z]\w*)$"
)
_SYNONYMS = {"torch.nn.functional.F": "torch.nn.functional", "torch.functional.F": "torch.nn.functional",
             "torch.nn.Buffer": "torch.nn.Parameter", "torch.torch": "torch"}  # fmt: skip
OUTSIDE = "is imported from outside the project's folders"


def external(name: str) -> Any:
    name = _SUBMODULE.sub(r"\1.\2", _SYNONYMS.get(name, name))
    return _CONSTANTS.get(name, External(name))


def argument_cause(run: Run, name: str, function: str, default: Any) -> Cause:
    why = f"is an argument of {function} that no file records"
    if is_plain(default) or isinstance(default, External):
        shown = getattr(default, "name", None) or repr(default)
        why += f". Its default is {shown:.60}, but training may have passed another value"
    return Cause(name, run.place, why)


def attribute_setting(run: Run, name: str) -> Any:
    """What --set gives to an attribute. The name alone means an argument, if one has it."""
    if not run.context.settings:
        return MISSING
    given = run.setting(f"self.{name}")
    return (
        run.setting(name) if given is MISSING and name not in run.arguments and name != "training" else given
    )


def module_attribute(run: Run, module: External | Package, name: str) -> Any:
    if change := run.context.changes.of_module(name):
        return run.named(f"module.{name}", Cause(name, change.place, "is changed there"))
    if isinstance(module, External):
        return module.name.rpartition(".")[2] if name == "__name__" else external(f"{module.name}.{name}")
    if (found := run.global_value(module.file, name)) is not MISSING:
        return found
    return _submodule(run, module.file, name) or run.unknown(
        f"{module.file.path.stem}.{name}", "is not defined"
    )


def _submodule(run: Run, file: SourceFile, name: str) -> Package | None:
    folder = file.path.parent if file.path.name == "__init__.py" else file.path
    return _package(run, path) if (path := module_at(folder / name)) else None


def _package(run: Run, path: Path) -> Package:
    package = Package(run.context.project.read(path))
    run.context.changes.update()
    return package


def _module(run: Run, file: SourceFile, name: str, level: int = 0) -> External | Package | None:
    if not level and name.partition(".")[0] in _LIBRARIES:
        return External(name)
    if not (paths := run.context.project.find(file, name, level)):
        return None
    return _package(
        run, paths[_one_of(run, Cause(name, run.place, "may be either of two files"), len(paths))]
    )


def _one_of(run: Run, cause: Cause, count: int) -> int:
    if count == 1:
        return 0
    run.context.asked[key := ("which", run.file.path, cause.name)] = Unknown(cause.name, (cause,))
    return run.way.choose(key, count)


def imported(run: Run, file: SourceFile, node: ast.Import | ast.ImportFrom, alias: ast.alias) -> Any:
    """The value of one name in an import."""
    try:
        return _imported(run, file, node, alias)
    except Unreadable as error:
        return run.unknown(alias.name, f"cannot be imported: {error.problem.removesuffix('.')}")


def _imported(run: Run, file: SourceFile, node: ast.Import | ast.ImportFrom, alias: ast.alias) -> Any:
    if isinstance(node, ast.Import):
        whole = alias.name if alias.asname else alias.name.partition(".")[0]
        found: Any = _module(run, file, whole)
    elif (
        isinstance(found := _module(run, file, node.module or "", node.level), Package) and found.file is file
    ):
        found = _submodule(run, file, alias.name)
    elif found:
        found = module_attribute(run, found, alias.name)
    if found is not None:
        return external(found.name) if isinstance(found, External) else found
    origin = whole if isinstance(node, ast.Import) else f"{node.module}.{alias.name}"
    name = alias.asname or alias.name.partition(".")[0]
    return run.named(origin, Cause(name, file.place(node.lineno), f"{OUTSIDE} ({origin})"))


def look_up(run: Run, file: SourceFile, name: str) -> Any:
    """The value of a global, or MISSING."""
    bindings = [binding for binding in file.bindings.get(name, ()) if not only_moves(binding.node)]
    run.file, run.line = file, bindings[-1].node.lineno if bindings else 0
    key, place, last_line = f"{file.path}:{name}", run.place, run.line
    is_variable = not all(x.alias or isinstance(x.node, ast.FunctionDef | ast.ClassDef) for x in bindings)
    if is_variable and name not in run.arguments and (given := run.setting(name)) is not MISSING:
        return given
    # A later `import *` replaces what an earlier statement has bound.
    for star in reversed(file.bindings.get("*", ())):
        if star.node.lineno > last_line and (found := _starred(run, file, star, name)) is not MISSING:
            is_same = all(binding.alias for binding in bindings)
            return found if is_same else run.named(key, Cause(name, place, "has more than one value"))
    if not bindings and (file, name) not in run.context.changes.rebound:
        return MISSING
    distinct = bindings if len(bindings) == 1 else list({_text(x): x for x in bindings}.values())
    if changed_at := _where_assigned(run, file, name, is_variable):
        # A global that a function assigns is as open as an argument, and may be the network.
        return run.argument(key, Cause(name, changed_at, "is changed there"))
    if is_variable and (not _are_alternatives(file, distinct) or bindings[0].node in file.in_loops):
        return run.named(key, Cause(name, place, "has more than one value"))
    why = "has more than one value" if is_variable else "is defined twice. Keep only the one that was trained"
    index = _one_of(run, Cause(name, place, why, can_be_set=is_variable), len(distinct))
    value = _bound_value(run, file, name, distinct[: index + 1])
    mutated = run.context.changes.mutated
    if (
        is_variable
        and can_be_written(value)
        and (at := mutated.get((file, name)) or mutated.get((None, name)))
    ):
        return run.named(key, Cause(name, at, "is changed there"))
    if is_variable and isinstance(value, Unknown) and not value.name:
        first = value.causes[0]
        return run.named(key, Cause(name, place, f"comes from {first.name}, which {first.why}"))
    return value


def _are_alternatives(file: SourceFile, bindings: list[Binding]) -> bool:
    """Whether only one of these statements can have run, so that each is a way of its own."""
    nodes = [binding.node for binding in bindings]
    for branch in (node for node in file.tree.body if isinstance(node, ast.If) and len(nodes) == 2):
        if nodes[0] in branch.body and nodes[1] in branch.orelse:
            return True
    return len(nodes) == 1


def _where_assigned(run: Run, file: SourceFile, name: str, is_variable: bool) -> str | None:
    """The place of an assignment to a global that is not at the file's top level."""
    changes = run.context.changes
    if not is_variable or (file, name) in changes.rebound:
        return changes.rebound.get((file, name))
    change = changes.of_module(name)
    return change.place if change else changes.rebound.get((file, ANY_NAME))


def can_be_written(value: Any) -> bool:
    """Whether a write in place changes it. What the user's own objects do is found in their methods."""
    if isinstance(value, Instance):
        return not isinstance(value.mro[0], Class) and value.stock not in layers.NAMES
    if isinstance(value, tuple):
        return any(map(can_be_written, value))
    return not isinstance(value, (*PLAIN, Class, Function, External))


def _text(binding: Binding) -> str:
    """Equal for two statements that bind the same value, as when a notebook repeats a cell."""
    node, alias = binding
    if alias is None:
        return ast.dump(node)
    if isinstance(node, ast.ImportFrom):
        return f"{node.module}.{alias.name}"
    return alias.name if alias.asname else alias.name.partition(".")[0]


def _bound_value(run: Run, file: SourceFile, name: str, bindings: list[Binding]) -> Any:
    """The value that the last of these statements gives to the name."""
    node, alias = bindings[-1]
    if alias and isinstance(node, ast.Import | ast.ImportFrom):
        return imported(run, file, node, alias)
    if not isinstance(node, ast.Assign | ast.AnnAssign | ast.FunctionDef | ast.ClassDef):
        return run.unknown("a statement at the top level", "is never run")
    scope = Scope(file)
    # A definition may build on the one before it, as `class Net(Net)` does.
    uses = (*getattr(node, "bases", ()), *getattr(node, "decorator_list", ()))
    if bindings[1:] and name in map(last_name, uses):
        scope.variables[name] = _bound_value(run, file, name, bindings[:-1])
    try:
        run.execute([node], scope)
    except Raised as error:
        return run.unknown(name, f"fails with {error}")
    return run.current(scope.variables[name]) if name in scope.variables else run.unknown(name)


def _starred(run: Run, file: SourceFile, star: Binding, name: str) -> Any:
    assert isinstance(star.node, ast.ImportFrom)
    module = _module(run, file, star.node.module or "", star.node.level)
    if isinstance(module, External):
        whole = f"{module.name}.{name}"
        is_known = (
            whole in CALLS or whole in _CONSTANTS or whole in modules.CLASSES or whole in sampling.CLASSES
        )
        return external(whole) if is_known and not hasattr(python_builtins, name) else MISSING
    if module is None or name.startswith("_"):
        return MISSING
    listed = run.global_value(module.file, "__all__")
    is_hidden = isinstance(listed, list | tuple) and not operators.compare(run, "in", name, listed)
    return MISSING if is_hidden else run.global_value(module.file, name)


def builtin(run: Run, name: str) -> Any:
    """What a name means that no file defines."""
    if hasattr(python_builtins, name) and not name.startswith("__"):
        return External(f"builtins.{name}")
    return run.named(name, Cause(name, run.place, "is not defined in the project's files"))
