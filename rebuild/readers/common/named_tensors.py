"""The tensors in a file's nested containers and modules, by dotted name."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rebuild import limits
from rebuild.containers import torch_files
from rebuild.containers.arrays import Array, LazyTensor, Unreadable, find_array
from rebuild.containers.records import Record, class_name, describe, identity
from rebuild.errors import CheckpointError

_MOST_VALUES = 500_000
_LONGEST_NAME = 1000
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
# What torch itself keeps in a module, beside those parts.
_BOOKKEEPING = re.compile(r"_flat_weight.*|_\w*_hooks\w*")


def named_tensors(tree: Any, label: object) -> dict[str, LazyTensor]:
    """The tensors in `tree`, with the keys that lead to each joined by dots. `label` names the file."""
    tensors: dict[str, LazyTensor] = {}
    walk = _Walk()
    for name, tensor in walk.tensors(tree, ()):
        if name in tensors:
            raise CheckpointError(f"Two tensors in {label} have the name {name!r}.", "Rename one.")
        tensors[name] = tensor
    for name, tensor in walk.attributes():
        tensors.setdefault(name, tensor)
    return tensors


class _Walk:
    """Finds the tensors in nested containers, modules and other objects, which may share parts or loop."""

    def __init__(self) -> None:
        self._budget = _MOST_VALUES
        self._open: set[int] = set()
        self._modules: dict[int, tuple[Record, tuple[str, ...]]] = {}
        """The modules seen, by id, each with the first path that led to it."""

    def attributes(self) -> Iterator[tuple[str, LazyTensor]]:
        """The tensors in the other attributes of the modules seen, where a normaliser often is.

        These can lead anywhere, as to a replay buffer, so a limit only ends the search.
        """
        self._open.update(self._modules)
        with contextlib.suppress(CheckpointError):
            for module, path in list(self._modules.values()):
                others = {
                    key: part
                    for key, part in module.attributes.items()
                    if key not in _MODULE_PARTS and not _BOOKKEEPING.fullmatch(str(key))
                }
                for name, tensor in self.tensors(others, path):
                    yield name, replace(tensor, is_attribute=True)

    def tensors(self, value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, LazyTensor]]:
        self._budget -= 1
        if self._budget < 0 or len(path) > limits.NESTING or sum(map(len, path)) > _LONGEST_NAME:
            raise CheckpointError(
                f"The file is past the limit of {_MOST_VALUES:,} values, or nests them too deep.",
                "Save the policy's state dict alone.",
            )
        if (tensor := _as_lazy(value, path)) is not None:
            if path:
                yield ".".join(path), tensor
        elif id(value) not in self._open:
            self._open.add(id(value))
            if _is_module(value):
                self._modules.setdefault(id(value), (value, path))
            for key, part in _parts(value):
                if isinstance(part, dict | list | tuple | Record | LazyTensor | Unreadable | np.ndarray):
                    yield from self.tensors(part, (*path, key if isinstance(key, str) else describe(key)))
            # A module or a container can have several names. Any other object keeps its first.
            if not isinstance(value, Record) or "_modules" in value.attributes:
                self._open.remove(id(value))


def _as_lazy(value: Any, path: tuple[str, ...]) -> LazyTensor | None:
    if isinstance(value, LazyTensor):
        return value
    if not isinstance(value, Record | Unreadable | np.ndarray):
        return None
    array: Array | Unreadable | None
    try:
        if tensor := torch_files.as_tensor(value):
            if not (array := tensor.unreadable):
                return LazyTensor(tensor.dtype.name, tensor.shape, tensor.read)
        elif isinstance(value, Record) and torch_files.is_tensor(value):
            array = Unreadable(f"a result of {describe(value.callee)}")
        else:
            array = find_array(value)
    except CheckpointError as refusal:  # A training checkpoint holds all sorts beside its weights.
        array = Unreadable(f"unknown ({refusal.problem})")
    return None if array is None else LazyTensor.of(array, ".".join(path))


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if not isinstance(value, Record) or identity(value) or re.match(r"numpy\.|torch\._", class_name(value)):
        return []
    attributes = value.attributes
    if _is_module(value):
        return [item for part in _MODULE_PARTS for item in attributes[part].items()]
    # A FrozenDict is made from its dict, and a named tuple from its fields.
    arguments = value.args[0] if len(value.args) == 1 and isinstance(value.args[0], dict) else value.args
    return [*attributes.items(), *value.items.items(), *_parts(arguments)]


def _is_module(value: Any) -> bool:
    return isinstance(value, Record) and all(isinstance(value.get(part), dict) for part in _MODULE_PARTS)
