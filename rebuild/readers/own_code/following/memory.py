"""Finds what one call of the acting method leaves for the next, by comparing all that outlives the call.

`changes.py` finds the same by name. This also sees a change through an alias, a closure or a default value.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from rebuild.readers.own_code.following.run import Run
from rebuild.readers.own_code.following.values import (
    KEPT,
    MISSING,
    NOISE,
    Bound,
    Cause,
    Class,
    Function,
    Instance,
    Slot,
    Unknown,
    is_plain,
    tensor_in,
)
from rebuild.symbolic_torch.tensors import Tensor

SAVED_NOISE = re.compile(
    r"(weight|bias)_?(eps|noise)\w*$|\.(eps|epsilon|noise)_?(weight|bias|in|out|[wbpq])\w*$"
)


class Watch:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._seen: dict[int, Any] = {}
        self.reassigned: set[str] = set()
        """The names that a call assigns anew, with those that were unknown before it."""
        self._checks: list[Callable[[], list[str]]] = []

    def add(self, path: str, value: Any) -> None:
        """Watch a value and all that it holds. What an earlier pass saw change is unknown from here on."""
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        self._run.step()
        match value:
            case Instance():
                self._add_parts(path, value)
                if isinstance(value.mro[0], Class):
                    self._add_names(path, value.attributes)
                    self.add(value.name, value.mro[0])
                elif value.is_module:
                    self._add_names(path, value.attributes, is_deep=False)
                self.add(f"{path}'s hooks", [hook for _, hook in value.hooks])
            case Class():
                self._add_names(value.name, value.members)
                self.add(f"{path}'s bases", value.mro[1:])
            case Function():
                for name, default in value.defaults.items():
                    self.add(f"the default of {name} in {value.name}", default)
                scope = value.scope
                while scope.parent is not None:
                    if id(scope) not in self._seen and scope.cls is None:
                        self._seen[id(scope)] = scope
                        self._add_closure(f"{path}'s closure", scope.variables)
                    scope = scope.parent
            case Bound():
                self.add(f"{path}'s function", [value.function, *value.args, *value.keywords.values()])
            case Slot():
                # A noisy layer draws new noise into its buffers.
                value.memory = self._memory(path) and (
                    NOISE if SAVED_NOISE.search(path) else self._memory(path)
                )
                self._checks.append(lambda: [path] if not value.memory and self._is_written(value) else [])
            case Iterator():
                self._run.lose(value, self._unknown(path))
            case list() | dict() | set() | tuple():
                self._add_container(path, value)
            case _ if tensor := tensor_in(value):
                self._add_tensor(path, value, tensor)

    def _add_container(self, path: str, value: Any) -> None:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not is_plain(item, 0):
                self.add(f"{path}[{key if is_plain(key) else '...'}]", item)
        if unknown := self._memory(path):
            self._run.lose(value, unknown)
        if self._run.current(value) is value and not isinstance(value, tuple):
            before = _contents(value)
            self._checks.append(
                lambda: (
                    []
                    if self._run.current(value) is value and _are_same(before, _contents(value))
                    else [path]
                )
            )

    def _add_closure(self, path: str, variables: dict[str, Any]) -> None:
        for name, place in self._run.context.changes.nonlocals.items():
            if name in variables:
                variables[name] = Unknown(f"{path}.{name}", (Cause(name, place, "is changed there"),))
        self._add_names(path, variables)

    def _add_tensor(self, path: str, value: Any, tensor: Tensor) -> None:
        def state() -> tuple[Any, ...]:
            return self._run.current(value) is value, tensor.memory.storage.writes, tensor.shape

        if unknown := self._memory(path):
            self._run.spoil(value, unknown)
        before = state()
        self._checks.append(lambda: [path] if before[0] and state() != before else [])

    def _add_parts(self, path: str, module: Instance) -> None:
        for name, part in module.registered.items():
            self.add(f"{path}.{name}", part)
        if unknown := self._memory(path):
            self._run.lose(module, unknown)
        before = _contents(module.registered)
        self._checks.append(lambda: [] if _are_same(before, _contents(module.registered)) else [path])

    def _add_names(self, path: str, names: dict[str, Any], is_deep: bool = True) -> None:
        """Watch which values the names have. A name that a call assigns anew has a path that ends in `=`."""
        for name, item in names.items() if is_deep else ():
            if not is_plain(item, 0):
                self.add(f"{path}.{name}", item)
        for key in self._run.memories:
            if key.endswith("=") and key.rpartition(".")[0] == path:
                names[key.rpartition(".")[2][:-1]] = self._unknown(key[:-1])
        before = dict(names)

        def changed() -> list[str]:
            new = [name for name in names if not _are_same([before.get(name, MISSING)], [names[name]])]
            self.reassigned |= {f"{path}.{name}=" for name in new}
            return [f"{path}.{name}=" for name in new if not isinstance(before.get(name), Unknown)]

        self._checks.append(changed)

    def _is_written(self, slot: Slot) -> bool:
        if (tensor := tensor_in(slot.content)) is None or slot.is_assigned:
            return slot.is_assigned
        return bool(tensor.memory.storage.writes) or self._run.current(tensor) is not tensor

    def _memory(self, path: str) -> Unknown | None:
        return self._unknown(path) if path in self._run.memories else None

    def _unknown(self, path: str) -> Unknown:
        return Unknown(f"memory {path}", (Cause(path, self._run.file.path.name, KEPT),))

    def changed(self) -> set[str]:
        return {path for check in self._checks for path in check()} - self._run.memories


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _are_same(old: list[Any], new: list[Any]) -> bool:
    pairs = zip(old, new, strict=False)
    return len(old) == len(new) and all(
        a is b or (is_plain(a, 0) and type(a) is type(b) and a == b) for a, b in pairs
    )
