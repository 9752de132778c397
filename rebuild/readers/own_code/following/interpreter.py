"""Joins the parts of the interpreter, which reach each other only through `Run`."""

import ast
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from rebuild.readers.own_code.following import calls, expressions, names, objects, statements
from rebuild.readers.own_code.following.memory import Watch
from rebuild.readers.own_code.following.run import Context, Run
from rebuild.readers.own_code.following.values import MISSING, External, Instance, Scope
from rebuild.readers.own_code.following.ways import Way
from rebuild.readers.own_code.project import SourceFile
from rebuild.readers.own_code.settings import USUAL_IMPORTS
from rebuild.readers.own_code.syntax import last_name


class Interpreter(Run):
    """It lacks only what concerns the saved weights."""

    def __init__(self, context: Context, way: Way) -> None:
        super().__init__(context, way)
        self.watch = Watch(self)
        self._globals: dict[tuple[SourceFile, str], Any] = {}

    def evaluate(self, node: ast.expr, scope: Scope) -> Any:
        return expressions.evaluate(self, node, scope)

    def execute(self, body: Sequence[ast.stmt], scope: Scope) -> None:
        statements.execute(self, body, scope)

    def generate(self, body: Sequence[ast.stmt], scope: Scope) -> Iterator[Any]:
        return statements.generate(self, body, scope)

    def assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        statements.assign(self, target, value, scope)

    def call(self, callee: Any, args: Sequence[Any] = (), keywords: dict[str, Any] | None = None) -> Any:
        return calls.call(self, callee, args, keywords or {})

    def attribute(self, owner: Any, name: str) -> Any:
        return objects.attribute(self, self.current(owner), name)

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        objects.set_attribute(self, owner, name, value)

    def special_method(self, owner: Instance, name: str) -> Any:
        return objects.special_method(self, owner, name)

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Within the block, code makes objects that outlive one call of the acting method."""
        before, start = (self.is_acting, self.file, self.line), len(self.instances)
        self.is_acting = False
        try:
            yield
            objects.finish_building(self, self.instances[start:])
        finally:
            self.is_acting, self.file, self.line = before

    def global_value(self, file: SourceFile, name: str) -> Any:
        if (file, name) in self.assigned_globals:
            return self.assigned_globals[file, name]
        if (file, name) not in self._globals:
            self._globals[file, name] = MISSING  # Files may import each other.
            with self.building():
                value = self._globals[file, name] = names.look_up(self, file, name)
            if self.is_acting:
                self.watch.add(name, value)
        return self._globals[file, name]

    def start_acting(self, owner: Any) -> None:
        self.is_acting = True
        self.watch.add("self", owner)
        for (_, name), value in list(self._globals.items()):
            self.watch.add(name, value)

    def setting_value(self, node: ast.expr) -> Any:
        """A value of --set is followed like the source. A word that means nothing there is text."""
        file, parts = self.context.project.main, list(ast.walk(node))
        called = {last_name(part.func) for part in parts if isinstance(part, ast.Call)}
        scope = Scope(file)
        for word in (part.id for part in parts if isinstance(part, ast.Name)):
            if self.global_value(file, word) is MISSING and word not in called:
                scope.variables[word] = External(USUAL_IMPORTS[word]) if word in USUAL_IMPORTS else word
        with self.building():
            return self.evaluate(node, scope)
