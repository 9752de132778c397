"""Finds the objects that a policy's code can reach, and puts back what it does to them.

The search goes by the names in the code, and only what the code can write is put back. So a trainer that
holds the policy keeps what another thread does to it meanwhile.
"""

import collections
import contextlib
import dis
import functools
import itertools
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rebuild.tracing import threads
from rebuild.tracing.refusals import is_installed

Restore = Callable[[], Any]

_FRAMEWORKS = {"flax", "jax", "jaxlib", "numpy", "rebuild", "torch", *sys.stdlib_module_names}
"""The packages whose code is not searched, since it would lead everywhere."""
_WAYS_IN = {"__call__", "__getitem__", "__wrapped__", "_modules", "forward", "predict"}
"""Attributes that are used without being named."""
_ASSIGNING = {"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "STORE_DEREF"}
_FILLING = {
    "STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR", "add", "append", "appendleft", "clear", "extend", "fill",
    "insert", "pop", "popleft", "remove", "setdefault", "update",
}  # fmt: skip
_CONTAINERS = (dict, list, set, collections.deque)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_ATOMS = {bool, bytes, float, int, str, type(None)}
_MOST = 20_000
"""The search stops at so many objects, the nearest first. A container of more holds data, not a policy."""


@dataclass
class _Names:
    used: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)
    filled: set[str] = field(default_factory=set)
    """The names used by a function that changes some container in place."""


class ReachableObjects:
    def __init__(self, *codes: Any) -> None:
        self._names, count = _Names(set(_WAYS_IN)), 0
        # Each method that is found brings names, which may lead further from objects that were seen before.
        while count < len(self._names.used):
            count = len(self._names.used)
            self._found = self._search(codes)
        with_state = (item for item in self.of_type(_GENERATORS) if not isinstance(item, random.SystemRandom))
        self._generators = [(generator, pickle.dumps(generator)) for generator in with_state]

    def of_type(self, kind: Any) -> list[Any]:
        return list({id(item): item for _, item in self._found if issubclass(type(item), kind)}.values())

    def assigns(self, name: str) -> bool:
        return name in self._names.assigned

    def uses(self, name: str) -> bool:
        return name in self._names.used

    def has_drawn(self) -> bool:
        """Whether one of the policy's own Python or NumPy generators has moved since the search."""
        return any(pickle.dumps(generator) != before for generator, before in self._generators)

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for generator, before in self._generators:
                stack.callback(_rewind, generator, pickle.loads(before))
            written = self._names.assigned | self._names.filled
            for item in {id(item): item for name, item in self._found if name in written}.values():
                for undo in undoing_contents(item):
                    stack.callback(undo)
            for item in self.of_type(object):
                for undo in self._undoing_assignments(item):
                    stack.callback(undo)
            stack.enter_context(threads.sparing_global_generators())
            yield

    def _search(self, codes: tuple[Any, ...]) -> list[tuple[str, Any]]:
        """Each object with each name that leads to it. The items of a container go by its name."""
        found, seen = [("", code) for code in codes], set()
        for name, item in itertools.islice(found, _MOST):
            for key, part in self._parts(name, item):
                if type(part) not in _ATOMS and (key, id(part)) not in seen:
                    seen.add((key, id(part)))
                    found.append((key, part))
        return found

    def _parts(self, name: str, item: Any) -> Iterator[tuple[str, Any]]:
        kind = type(item)
        if kind is types.FunctionType:
            yield from self._referred_to(item)
        elif issubclass(kind, functools.partial):
            # Any of the function's arguments may stand for these.
            for argument in getattr(getattr(item.func, "__code__", None), "co_varnames", ()) or [name]:
                yield from ((argument, part) for part in (*item.args, *item.keywords.values()))
            yield name, item.func
        elif kind in (types.MethodType, types.BuiltinMethodType, classmethod, staticmethod, property):
            yield from ((name, getattr(item, key, None)) for key in ("__self__", "__func__", "fget", "fset"))
        elif issubclass(kind, (*_CONTAINERS, tuple)) and len(item) <= _MOST:
            yield from ((name, part) for part in list(dict.values(item) if issubclass(kind, dict) else item))
        if issubclass(kind, types.ModuleType) and _is_library(_attributes(item)):
            return
        bases = item.__mro__ if issubclass(kind, type) else kind.__mro__
        class_tables = [vars(base) for base in bases if not _is_framework(base.__module__)]
        for table in (_attributes(item), *class_tables):
            for key in self._names.used.intersection(table):
                part = table.get(key)
                yield key, _slot(part, item) if type(part) is types.MemberDescriptorType else part

    def _referred_to(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        code = function.__code__
        parameters, defaults = code.co_varnames[: code.co_argcount], function.__defaults__ or ()
        yield from zip(reversed(parameters), reversed(defaults), strict=False)
        yield from (function.__kwdefaults__ or {}).items()
        yield from zip(code.co_freevars, map(_contents, function.__closure__ or ()), strict=True)
        if not _is_framework(function.__globals__.get("__name__")):
            own = _names_in(code)
            self._names.used |= own.used
            self._names.assigned |= own.assigned
            self._names.filled |= own.filled
        if not _is_library(function.__globals__):
            yield from ((key, function.__globals__.get(key)) for key in own.used)

    def _undoing_assignments(self, item: Any) -> Iterator[Restore]:
        assigned, kind, attributes = self._names.assigned, type(item), _attributes(item)
        if issubclass(kind, types.ModuleType) and _is_library(attributes):
            return
        # A torch module keeps its tensors in tables of their own.
        for table in (attributes, attributes.get("_buffers"), attributes.get("_parameters")):
            if isinstance(table, dict):
                yield _undoing_entries(table, assigned)
        if kind is types.FunctionType and not _is_library(item.__globals__):
            own = _names_in(item.__code__).assigned
            yield _undoing_entries(item.__globals__, own)
            for key, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
                if key in own:
                    yield functools.partial(setattr, cell, "cell_contents", _contents(cell))
        for base in kind.__mro__:
            for key in () if _is_framework(base.__module__) else assigned.intersection(vars(base)):
                if type(slot := vars(base)[key]) is types.MemberDescriptorType:
                    yield functools.partial(slot.__set__, item, _slot(slot, item))


def undoing_contents(item: Any) -> Iterator[Restore]:
    """What gives a container or an array the items back that it has now. Nothing for any other object."""
    if type(item) is np.ndarray and item.flags.writeable:
        yield functools.partial(np.copyto, item, item.copy())
    elif issubclass(type(item), _CONTAINERS):
        yield functools.partial(_refill, item, _items(item))


def _items(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [x for pair in list(container.items()) for x in pair]
    return [*container]


def _refill(container: Any, items: list[Any]) -> None:
    if list(map(id, _items(container))) == list(map(id, items)):
        return
    if isinstance(container, dict):
        # The dict is never empty in between: another thread may be reading it.
        for key in container.keys() - set(items[::2]):
            del container[key]
        container.update(dict(zip(items[::2], items[1::2], strict=True)))
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _undoing_entries(table: dict[str, Any], keys: set[str]) -> Restore:
    entries = {key: table[key] for key in keys.intersection(table)}

    def undo() -> None:
        for key in keys.intersection(table) - entries.keys():
            del table[key]
        table.update(entries)

    return undo


def _rewind(generator: Any, earlier: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = earlier.bit_generator.state
    else:
        generator.__setstate__(earlier.__getstate__())


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> _Names:
    steps = list(dis.get_instructions(code))
    texts = {text for text in code.co_consts if isinstance(text, str) and text.isidentifier()}
    names = _Names({*code.co_names, *texts}, {step.argval for step in steps if step.opname in _ASSIGNING})
    for inner in (_names_in(part) for part in code.co_consts if isinstance(part, types.CodeType)):
        names.used |= inner.used
        names.assigned |= inner.assigned
        names.filled |= inner.filled
    if _FILLING.intersection([*code.co_names, *(step.opname for step in steps)]):
        names.filled |= {*names.used, *code.co_freevars, *code.co_varnames}
    return names


def _is_framework(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _FRAMEWORKS


def _is_library(scope: dict[str, Any]) -> bool:
    """Whether these are a library's globals. They hold nothing of the user's, so only its methods count."""
    return _is_framework(scope.get("__name__")) or is_installed(str(scope.get("__file__")))


def _attributes(item: Any) -> dict[str, Any]:
    """The object's `__dict__`, read without running any of its code."""
    with contextlib.suppress(AttributeError, TypeError):
        if isinstance(table := object.__getattribute__(item, "__dict__"), dict):
            return table
    return {}


def _slot(descriptor: Any, item: Any) -> Any:
    with contextlib.suppress(AttributeError, TypeError):
        return descriptor.__get__(item)


def _contents(cell: types.CellType) -> Any:
    # A variable may have no value yet.
    with contextlib.suppress(ValueError):
        return cell.cell_contents
