"""Finds the one state dict, or the one whole module, that a file holds for the policy."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from rebuild import limits
from rebuild.containers.arrays import LazyTensor
from rebuild.containers.records import Record
from rebuild.containers.source import Source
from rebuild.errors import OptionError, UnsupportedError, listed
from rebuild.readers.common.named_tensors import named_tensors
from rebuild.readers.common.torch_modules import is_module
from rebuild.symbolic_torch.functions import FUNCTIONS, creation
from rebuild.symbolic_torch.tensors import TYPES, Tensor

CRITIC = re.compile(r"(?<!actor)(?<!actor[_-])critic|(?<![a-z])(value|vf|qf)(?![a-z])", re.IGNORECASE)
_COPY = re.compile(
    r"target|(?<![a-z])(tgt|targ|fixed|frozen|old|next|prev)(?![a-z])|optim|sched", re.IGNORECASE
)
_ACTOR = re.compile(r"actor|policy|(?<![a-z])pi(?![a-z])", re.IGNORECASE)
_Q_OR_V = re.compile(r"(?<![a-z])[qv](?![a-z])", re.IGNORECASE)
_DEEPEST = 4


@dataclass(eq=False)
class Saved:
    path: Path
    key: str
    """Where the policy lies in the file. Empty if it is all of it."""
    names: dict[str, str]
    """For each of its tensors, by `plain_name`, the name that it has among `tensors`."""
    tensors: dict[str, LazyTensor]
    """All that the file holds."""
    tree: Any
    whole: Record | None = None
    """The pickled module or agent, if the file holds more than weights."""
    _read: dict[Any, Tensor] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.key!r} in {self.path.name}" if self.key else self.path.name

    @cached_property
    def most_repeats(self) -> int:
        """One more than the layers in the longest list that the tensors' names allow."""
        children: dict[str, set[str]] = defaultdict(set)
        for name in self.names:
            steps = re.sub(r"\w+(_l\d+)$", r"\1.weight", name).split(".")[:-1]
            for depth, step in enumerate(steps):
                if re.search(r"\d", step):
                    children[".".join(steps[:depth])].add(step)
        return max([2, *map(len, children.values())]) + 1

    def shape(self, name: str) -> tuple[int, ...]:
        return self.tensors[self.names[name]].shape

    def tensor(self, name: str, saved: LazyTensor | None = None) -> Tensor:
        """A fresh tensor, for one pass through the code. The file is read only once."""
        if name not in self._read:
            array = (saved or self.tensors[self.names[name]]).read()
            wide = "float32" if array.dtype.kind == "f" else "int64"
            self._read[name] = creation.from_array(
                array, array.dtype.name if array.dtype.name in TYPES.values() else wide
            )
            self._read[name].read().label = name
        copy: Tensor = FUNCTIONS["clone"](self._read[name])
        return copy


def plain_name(name: str) -> str:
    """A tensor's name without what DataParallel and torch.compile put into it."""
    return re.sub(r"^(module\.)+", "", name.replace("_orig_mod.", ""))


def find_saved(source: Source, module: str | None = None, takes_any: bool = False) -> Saved:
    """`module` is the key or the prefix of --module. With `takes_any`, the first of several will do."""
    if source.kind not in ("torch", "pickle", "safetensors"):
        raise UnsupportedError(
            f"--source goes with what `torch.save` wrote, or with a safetensors file, and {source.path} is "
            "neither.",
            "Leave out --source, and rebuild reads the file or says what it is.",
        )
    tensors = named_tensors(source.tree, source.path)
    found = dict(_networks(source.tree, "", tensors, 0))
    if not found and tensors and isinstance(source.tree, dict):
        found = {"": source.tree}
    if not found:
        raise UnsupportedError(
            f"{source.path} holds no state dict.", "Give the file that `torch.save` wrote of one."
        )
    key = _likeliest(source.path, list(found), takes_any) if module is None else module
    if key in found and isinstance(held := found[key], Record):
        return Saved(source.path, key, _under(tensors, key), tensors, source.tree, held)
    if key in found:
        own = [name for name in found[key] if _joined(key, str(name)) in tensors]
        return Saved(
            source.path, key, _under({_joined(key, name): None for name in own}, key), tensors, source.tree
        )
    for prefix in (
        key,
        *(_joined(outer, key) for outer in found),
        *(_joined(outer, f"module.{key}") for outer in found),
    ):
        if prefix and (names := _under(tensors, prefix.removesuffix("."))):
            return Saved(source.path, key, names, tensors, source.tree)
    choices = [name for name in found if name] or sorted({name.partition(".")[0] for name in tensors})
    raise OptionError(f"{source.path} has no dict or prefix {key!r}.", f"--module can be: {listed(choices)}.")


def _joined(key: str, name: str) -> str:
    return f"{key}.{name}" if key else name


def _under(names: Mapping[str, Any], key: str) -> dict[str, str]:
    prefix = _joined(key, "")
    inner = (name for name in names if name.startswith(prefix) and not name.endswith("num_batches_tracked"))
    return {plain_name(name.removeprefix(prefix)): name for name in inner}


def _networks(
    value: Any, key: str, tensors: Mapping[str, LazyTensor], depth: int
) -> Iterator[tuple[str, Any]]:
    """The state dicts and the whole modules within `value`, by their keys."""
    limits.spend(opcodes=1)
    if isinstance(value, Record) and (is_module(value) or any(map(is_module, value.attributes.values()))):
        yield key, value
    elif isinstance(value, dict | list | tuple) and depth < _DEEPEST:
        items = dict(value if isinstance(value, dict) else enumerate(value))
        if "param_groups" in items:
            return
        inner = [
            pair
            for name, x in items.items()
            for pair in _networks(x, _joined(key, str(name)), tensors, depth + 1)
        ]
        own = [
            tensors.get(_joined(key, name))
            for name in items
            if isinstance(name, str) and (not inner or "." in name)
        ]
        yield from [(key, value)] if any(x and len(x.shape) > 1 for x in own) else inner


def _likeliest(path: Path, keys: list[str], takes_any: bool) -> str:
    left = [key for key in keys if not _COPY.search(key)] or keys
    left = [key for key in left if not CRITIC.search(key)] or left
    if any(map(_ACTOR.search, left)):
        left = [key for key in left if _ACTOR.search(key) or not _Q_OR_V.search(key)]
    if len(left) > 1 and not takes_any:
        raise OptionError(
            f"{path} holds several networks: {listed(left)}.", "Name the policy's with --module."
        )
    return left[0]
