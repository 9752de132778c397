"""What the archive holds: the code as syntax trees, and the saved objects, each loaded when it is needed."""

import ast
import functools
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rebuild import limits
from rebuild.compose import arithmetic
from rebuild.containers import torch_files
from rebuild.containers.records import Record, class_name, describe, expect, is_call
from rebuild.containers.source import Source
from rebuild.errors import TRUST_CODE, CheckpointError
from rebuild.graph.values import Value, constant
from rebuild.symbolic_torch.refusals import refuse
from rebuild.symbolic_torch.tensors import CPU, TYPES, Memory, Storage, Tensor

_TYPED = ("restore_type_tag", "build_tensorlist", "build_intlist", "build_doublelist", "build_boollist")


class SavedList(list[Any]):
    """A list of the file, which outlives a call, unlike one that the code makes."""


class SavedDict(dict[Any, Any]):
    """A dict of the file, which outlives a call."""


class Definition(NamedTuple):
    """A class or a function of the file."""

    name: str
    node: ast.ClassDef | ast.FunctionDef
    members: dict[str, ast.stmt]

    def derives_from(self, base: str) -> bool:
        return any(getattr(node, "id", "") == base for node in getattr(self.node, "bases", ()))


@dataclass(eq=False)
class Instance:
    cls: Definition
    record: Record | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    found: dict[str, Any] = field(default_factory=dict)
    """The attributes that this call read before it set them, as they were then."""


class Script:
    """A TorchScript file. Nothing in it changes."""

    def __init__(self, source: Source, is_limited: bool = True) -> None:
        """The limit on the size of the code is for files that we did not just write."""
        assert source.archive is not None
        self._archive, self._bytes, self._is_limited = source.archive, 0, is_limited
        self.label = str(source.path)
        self.root = expect(source.tree, Record, "the module")
        name = ".data/version" if ".data/version" in self._archive else "version"
        self.version = int(self._archive.head(name))
        """The format's version, which tells what a few calls meant when the file was written."""
        self.is_from_torch_2 = "byteorder" in self._archive
        self._files: dict[str, dict[str, Definition]] = {}
        self._values: dict[Hashable, tuple[Value, Value | None]] = {}

    @functools.cached_property
    def constants(self) -> dict[str, Any]:
        saved = expect(torch_files.load_archive(self._archive, "constants.pkl"), tuple, "the constants")
        return {f"c{index}": item for index, item in enumerate(saved)}

    @property
    def root_class(self) -> Definition:
        return self.definition(class_name(self.root))

    def definition(self, name: str) -> Definition:
        module, _, last = name.rpartition(".")
        if module not in self._files:
            nodes = self._parsed(f"code/{module.replace('.', '/')}.py")
            self._files[module] = {
                node.name: Definition(f"{module}.{node.name}", node, dict(map(_member, node.body)))
                for node in nodes
                if isinstance(node, ast.ClassDef | ast.FunctionDef)
            }
        if last not in self._files[module]:
            refuse(f"uses {name}, which the file does not define")
        return self._files[module][last]

    def values(self, key: Hashable, saved: torch_files.SavedTensor) -> tuple[Value, Value | None]:
        """A stored tensor, and what float32 drops of it."""
        if key not in self._values:
            array = saved.read()
            value = arithmetic.stored(array)
            with np.errstate(all="ignore"):
                rest = np.nan_to_num(array - value.array, posinf=0, neginf=0) if saved.dtype == "f8" else None
            self._values[key] = value, None if rest is None else constant(rest)
        return self._values[key]

    def _parsed(self, member: str) -> list[ast.stmt]:
        if member not in self._archive:
            return []
        text = self._archive.read(member)
        self._bytes += len(text)
        if self._is_limited and self._bytes > limits.SCRIPT_BYTES:
            problem = f"The code in {self._archive.label} is past the limit of {limits.SCRIPT_BYTES:,} bytes."
            raise CheckpointError(problem, TRUST_CODE)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(text.decode()).body
        except (SyntaxError, ValueError, MemoryError, RecursionError) as error:
            refuse(f"in {member} cannot be parsed ({error})")


def _member(node: ast.stmt) -> tuple[str, ast.stmt]:
    match node:
        case ast.FunctionDef(name) | ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]):
            return name, node
    return "", node


class Objects:
    """The saved objects during one call, which may change them.

    `current(key, value)` gives the value that a stored tensor has at the start of this call.
    """

    def __init__(self, script: Script, current: Callable[[Hashable, Value], Value]) -> None:
        self.script, self._current = script, current
        self.instances: dict[Record, Instance] = {}
        self.tensors: dict[Hashable, Tensor] = {}
        self._storages: dict[Hashable, Storage] = {}
        self._containers: dict[int, Any] = {}

    def constant(self, name: str) -> Any:
        return self.loaded(self.script.constants[name], is_constant=True)

    def attribute(self, owner: Instance, name: str) -> Any:
        if name not in owner.attributes:
            if owner.record is None or name not in owner.record.attributes:
                refuse(f"reads {name} of {owner.cls.name}, which was not saved")
            is_mode = name == "training" and owner.cls.derives_from("Module")
            value = False if is_mode else self.loaded(owner.record[name])
            owner.attributes[name] = owner.found[name] = self._rebound((owner.record, name), value)
        return owner.attributes[name]

    def loaded(self, saved: Any, is_constant: bool = False) -> Any:
        if saved is None or isinstance(saved, bool | int | float | str):
            return saved
        if isinstance(saved, list | tuple | dict):
            if id(saved) not in self._containers:
                limits.spend(opcodes=len(saved))
                parts = saved.values() if isinstance(saved, dict) else saved
                items = [self.loaded(part, is_constant) for part in parts]
                self._containers[id(saved)] = (
                    SavedDict(zip(saved, items, strict=True))
                    if isinstance(saved, dict)
                    else (SavedList if isinstance(saved, list) else tuple)(items)
                )
            return self._containers[id(saved)]
        if is_call(saved, "torch.jit._pickle", *_TYPED):
            return self.loaded(saved.args[0], is_constant)
        if is_call(saved, "torch", "device"):
            return CPU
        if tensor := torch_files.as_tensor(saved):
            return self._tensor(tensor, is_constant)
        if is_constant or not class_name(saved).startswith("__torch__.") or saved.args:
            refuse(f"needs a saved {describe(saved)}")
        if saved not in self.instances:
            self.instances[saved] = Instance(cls := self.script.definition(class_name(saved)), saved)
            if "__setstate__" in cls.members:
                refuse(f"has a __setstate__ in {cls.name}, which runs as the file is loaded")
        return self.instances[saved]

    def _tensor(self, saved: torch_files.SavedTensor, is_constant: bool) -> Tensor:
        name, _, strides, _ = saved.place
        key = is_constant, saved.place, saved.shape, saved.torch_type
        if key not in self.tensors:
            if saved.torch_type not in TYPES.values() or 0 in saved.shape:
                refuse(f"needs a tensor of {saved.torch_type}{list(saved.shape)}")
            value, rest = self.script.values(key, saved)
            storage = self._storages.setdefault((is_constant, name), Storage())
            steps = [(size, step) for size, step in zip(saved.shape, strides, strict=True) if size > 1]
            is_contiguous = _is_dense(steps)
            # Elements of other layouts may overlap.
            storage.is_fixed |= is_constant or not _is_dense(sorted(steps, key=lambda axis: -axis[1]))
            current = self._current(key, value)
            memory = Memory(current, saved.torch_type, storage, rest=rest if current is value else None)
            self.tensors[key] = Tensor(memory, is_contiguous)
        return self.tensors[key]

    def _rebound(self, key: tuple[Any, ...], value: Any) -> Any:
        """An attribute's value, with a tensor of its own wherever an earlier call has assigned one."""
        if isinstance(value, Tensor):
            current = self._current(key, value.memory.value)
            return value if current is value.memory.value else Tensor(Memory(current, value.dtype))
        if isinstance(value, tuple | list) and any(isinstance(part, Tensor) for part in value):
            return type(value)(
                self._rebound((*key, index), part) if isinstance(part, Tensor) else part
                for index, part in enumerate(value)
            )
        return value


def _is_dense(steps: list[tuple[int, int]]) -> bool:
    """Whether axes of these sizes and strides lie one inside the other, without gaps."""
    inner = [size * step for size, step in steps[1:]]
    return [step for _, step in steps] == [*inner, 1][: len(steps)]
