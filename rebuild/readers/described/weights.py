"""Files of bare weights, as tensors by name."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from rebuild import limits
from rebuild.containers import npy, torch_files
from rebuild.containers.archive import Archive, Zip
from rebuild.containers.arrays import Array, LazyTensor, Unreadable, find_array
from rebuild.containers.records import Record, class_name, describe, identity
from rebuild.containers.source import Source
from rebuild.doubts import Doubt
from rebuild.errors import CheckpointError, OptionError
from rebuild.readers.common import foreign
from rebuild.readers.common.notes import Notes
from rebuild.readers.rllib import layout

_KINDS = "--architecture takes .pt, .safetensors, .npz, msgpack, pickle, SB3, RLlib and Orbax checkpoints."
_MOST_VALUES = 500_000
_LONGEST_NAME = 1000
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
# What torch itself keeps in a module, beside those parts.
_BOOKKEEPING = re.compile(r"_flat_weight.*|_\w*_hooks\w*")


@dataclass(frozen=True)
class WeightsFile:
    tensors: dict[str, LazyTensor]
    """The tensors by name, in which the keys of nested containers are joined with dots."""
    notes: tuple[str, ...] = ()
    doubts: tuple[Doubt, ...] = ()
    not_seen: str = ""


def read_weights(source: Source, module: str | None) -> WeightsFile:
    """The tensors of any file of weights. `module` chooses among the policies of an RLlib checkpoint."""
    notes = Notes()
    if (checkpoint := layout.find(source)) is not None:
        from rebuild.readers.rllib.weights import saved_weights

        tree = saved_weights(checkpoint, module, notes)
    elif module is not None:
        raise OptionError("--module applies only to an RLlib checkpoint.", "Leave it out.")
    else:
        tree = _load(source)
    tensors: dict[str, LazyTensor] = {}
    walk = _Walk()
    for name, tensor in walk.tensors(tree, ()):
        if name in tensors:
            raise CheckpointError(f"Two tensors in {source.path} have the name {name!r}.", "Rename one.")
        tensors[name] = tensor
    for name, tensor in walk.attributes():
        tensors.setdefault(name, tensor)
    if not tensors and source.kind != "safetensors":
        raise CheckpointError(f"{source.path} holds no named tensors.", _KINDS)
    return WeightsFile(tensors, tuple(notes.specific), tuple(notes.doubts), notes.not_seen)


def _load(source: Source) -> Any:
    if source.archive is not None and (tree := _load_archive(source.archive)) is not None:
        return tree
    if source.orbax is not None:
        return source.orbax.tree
    if source.tree is not None:
        return source.tree
    explained = foreign.explain(source)
    raise CheckpointError(explained.problem, f"{explained.advice} {_KINDS}")


def _load_archive(archive: Archive) -> Any:
    if "policy.pth" in archive:
        return torch_files.load(archive.open("policy.pth"), f"policy.pth in {archive.label}")
    if "parameter_list" in archive and "parameters" in archive:  # Stable-Baselines 2
        archive = Zip(archive.open("parameters"), f"parameters in {archive.label}")
    if not isinstance(archive, Zip):
        return None

    def member(name: str) -> Any:
        return npy.loads(archive.read(name), f"{name} in {archive.label}")

    # Each array is let go once it is measured, since most may never be needed.
    return {
        archive.enclosing + name.removesuffix(".npy"): (
            array
            if isinstance(array, Unreadable)
            else LazyTensor(array.dtype.name, array.shape, partial(member, name))
        )
        for name in archive.names()
        if name.endswith(".npy") and (array := member(name)) is not None
    } or None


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
