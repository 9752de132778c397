"""Loads the file with torch, and gives its weights to the networks that the user's code has built."""

import pickle
import re
from collections import deque
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from rebuild.live.own_code import imports
from rebuild.live.own_code.calls import SIZES
from rebuild.live.own_code.definitions import MODULE, Project
from rebuild.live.own_code.stand_ins import Stage, StandIn

_OF_PICKLES = ("copyreg", "copy_reg", "_codecs", "__builtin__")
_DEEPEST, _WIDEST = 8, 1000


class _Inert:
    """A pickled object of a class that is not imported."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self)[str(key)] = value

    def extend(self, items: Any) -> None:
        pass


def load(path: Path, kind: str, project: Project) -> Any:
    """All that the file holds. A pickled object gets the class of its name in the project."""
    if kind == "safetensors":
        return import_module("safetensors.torch").load_file(path)
    if kind == "torch" and not project.stage.plan.is_whole:
        try:
            return torch.load(path, "cpu", weights_only=True)
        except pickle.UnpicklingError:
            pass  # A training checkpoint holds other objects beside its weights.

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if not imports.is_left_out(module) or module in _OF_PICKLES:
                return super().find_class(module, name)
            return _own_class(project, module, name)

    if kind == "pickle":
        with path.open("rb") as file:
            return Unpickler(file).load()
    reading = SimpleNamespace(
        __name__="pickle", Unpickler=Unpickler, load=lambda file, **options: Unpickler(file, **options).load()
    )
    return torch.load(path, "cpu", reading, weights_only=False)


def _own_class(project: Project, module: str, name: str) -> Any:
    first, *inner = name.split(".")
    found = None if imports.is_real(module) else project.main.value(first)
    if not callable(found) or isinstance(found, StandIn):
        found = getattr(project.module(project.main, module), first)
    for each in inner:
        found = getattr(found, each)
    return type(name, (_Inert,), {}) if isinstance(found, StandIn) else found


def by_name(value: Any, name: str = "", depth: int = _DEEPEST) -> Iterator[tuple[str, Any]]:
    """What a file's containers hold, with the keys that lead to each joined by dots."""
    yield name, value
    if isinstance(value, dict | list | tuple) and depth:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from by_name(item, f"{name}.{key}" if name else str(key), depth - 1)


def objects_in(root: Any) -> Iterator[Any]:
    """The modules and the objects of the user's classes that can be reached from `root`."""
    pending, seen = deque([root]), set()
    while pending:
        if id(value := pending.popleft()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict | list | tuple):
            items = value.values() if isinstance(value, dict) else value
            pending += items if len(items) <= _WIDEST else ()
        elif isinstance(value, nn.Module) or is_users(value):
            yield value
            pending += getattr(value, "__dict__", {}).values()


def is_users(value: Any) -> bool:
    return type(value).__module__ in ("__main__", MODULE)


class Networks:
    """The modules that the code has built. Each one that is of the policy's class, and fits, is loaded."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self.tensors: dict[str, torch.Tensor] = {}
        self.modules: list[nn.Module] = []
        self.misfit = f"it builds no {stage.plan.network}"

    def adopt(self, root: Any) -> None:
        objects, sizes = list(objects_in(root)), dict[int, tuple[StandIn, int]]()
        known = set(map(id, self.modules))
        for module in [x for x in objects if isinstance(x, nn.Module) and id(x) not in known]:
            self.modules.append(module)
            if isinstance(module, nn.DataParallel):
                module.device_ids = []
            if self.tensors and type(module).__name__ == self._stage.plan.network:
                self._load(module, sizes)
        for attributes in (getattr(x, "__dict__", {}) for x in objects):
            attributes |= {name: sizes[id(x)][1] for name, x in attributes.items() if id(x) in sizes}
        for part in objects_in(self._stage.whole) if root is self._stage.whole else ():
            if isinstance(part, nn.Module):
                self._stage.weights |= set(map(id, nn.Module.parameters(part)))

    def _load(self, module: nn.Module, sizes: dict[int, tuple[StandIn, int]]) -> None:
        """`sizes` gains each stand-in that a layer has for a size, by its id, with the size in the file."""
        own = nn.Module.state_dict(module, keep_vars=True)
        names = {_plain(name): name for name in own if not name.endswith("num_batches_tracked")}
        if odd := sorted(names.keys() ^ self.tensors.keys()):
            self.misfit = f"only one of its {type(module).__name__} and the file has {odd[0]}"
            return
        saved = {name: self.tensors[plain] for plain, name in names.items()}
        resized = [x for x in saved if not nn.parameter.is_lazy(own[x]) and own[x].shape != saved[x].shape]
        for name in resized:
            # A size that was a stand-in has been built as one.
            pairs = zip(own[name].shape, saved[name].shape, strict=False)
            if any(built not in (1, wanted) for built, wanted in pairs):
                self.misfit = (
                    f"its {name} is {list(own[name].shape)}, and the file's {list(saved[name].shape)}"
                )
                return
        for name in resized:
            own[name].data = own[name].new_empty(saved[name].shape)
        nn.Module.load_state_dict(module, saved, strict=False)
        self._stage.weights |= set(map(id, own.values()))
        for layer in nn.Module.modules(module):
            tensors = [*layer._parameters.values(), *layer._buffers.values()]
            first = next((x for x in tensors if x is not None), None)
            for name, axis in SIZES.items():
                is_stock = type(layer).__module__.startswith("torch.")
                if is_stock and first is not None and isinstance(size := vars(layer).get(name), StandIn):
                    sizes[id(size)] = size, first.shape[axis]


def _plain(name: str) -> str:
    return re.sub(r"^(module\.)+", "", name.replace("_orig_mod.", ""))
