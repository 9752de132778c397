"""Which of a file's tensors belong to each layer. Names can mislead, so the rules are Keras's own."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

from rebuild.containers.arrays import LazyTensor
from rebuild.containers.hdf5 import File
from rebuild.errors import CheckpointError, listed
from rebuild.readers.keras.config import Layer
from rebuild.readers.keras.rules import DESCRIBE, is_operation, rule_of

Roles = dict[str, LazyTensor]

_STATISTICS = re.compile(r"moving_\w+|renorm_\w+|mean|variance|count")
"""The weights that training does not set by their gradient."""
_RECURRENT = ("LSTM", "GRU", "SimpleRNN")
_CONTAINERS = ("layers", "_layer_checkpoint_dependencies")
"""The group that holds a model's layers. The second is that of Keras 2.12 and 2.13."""


def roles_of(layer: Layer) -> Sequence[str]:
    return () if layer.is_model or layer.kind == "InputLayer" else rule_of(layer).roles(layer.settings)


def _contradiction(file: File, problem: str) -> NoReturn:
    raise CheckpointError(f"The weights in {file.label} contradict the model's config: {problem}.", DESCRIBE)


def _check_count(file: File, layer: Layer, roles: Sequence[object], found: Sequence[str]) -> None:
    if len(roles) != len(found):
        _contradiction(file, f"{layer} needs {len(roles)} tensors, and has {len(found)}")


class ByClass:
    """The layout of .keras and .weights.h5: `layers/dense_1/vars/0` is the second Dense layer's kernel."""

    def __init__(self, file: File, model: Layer) -> None:
        self._file = file
        self._children: dict[str, set[str]] = defaultdict(set)
        for path in (*file.groups, *file.tensors):
            while path:
                path, _, name = path.rpartition("/")
                self._children[path].add(name)
        self._groups: dict[Layer, str | None] = {}
        self._place(model, "")

    def __call__(self, layer: Layer) -> Roles:
        roles, group = roles_of(layer), self._groups.get(layer)
        if group is None:
            if roles:
                _contradiction(self._file, f"the groups of the class {layer.kind} are not one for each layer")
            return {}
        if (name := self._file.text(f"{group}vars", "name")) not in (None, layer.name) and roles:
            _contradiction(self._file, f"the group {group} is that of {name!r}, and not of {layer}")
        variables = f"{group}cell/vars" if layer.kind in _RECURRENT else f"{group}vars"
        _check_count(self._file, layer, roles, list(self._children[variables]))
        return {role: self._file.tensors[f"{variables}/{index}"] for index, role in enumerate(roles)}

    def _place(self, layer: Layer, group: str | None) -> None:
        self._groups[layer] = group
        if layer.is_model:
            return self._place_layers(layer, group)
        for setting, inner in layer.inner.items():
            name = "forward_layer" if (layer.kind, setting) == ("Bidirectional", "layer") else setting
            if inner not in self._groups:
                self._place(inner, None if group is None else f"{group}{name}/")

    def _place_layers(self, model: Layer, group: str | None) -> None:
        """Each layer that was not saved before takes the next group of its class."""
        by_class: dict[str, list[tuple[int, str]]] = defaultdict(list)
        for folder in [] if group is None else [group + container for container in _CONTAINERS]:
            for name in self._children[folder]:
                stem = re.sub(r"_\d+$", "", name)
                by_class[stem.replace("_", "")].append((int(name[len(stem) + 1 :] or 0), f"{folder}/{name}/"))
        left = {kind: sorted(groups, reverse=True) for kind, groups in by_class.items()}
        placed: dict[str, list[Layer]] = defaultdict(list)
        uneven = set()
        for layer in model.inner.values():
            if layer not in self._groups and not is_operation(layer):
                kind = layer.kind.lower().replace("_", "")
                placed[kind].append(layer)
                if not left.get(kind):
                    uneven.add(kind)
                self._place(layer, left[kind].pop()[1] if left.get(kind) else None)
        for kind, layers in placed.items():
            if kind in uneven or left[kind]:
                self._groups.update({inner: None for layer in layers for inner in layer.walk()})


class _Slot(NamedTuple):
    layer: Layer
    role: str


class ByName:
    """The layout of .h5: a group for each of the model's layers, with one list of all the weights within."""

    def __init__(self, file: File, model: Layer, root: str) -> None:
        self._file, self._root = file, root
        self._owners = {inner: name for name, layer in model.inner.items() for inner in layer.walk()}
        self._model = model
        self._found: dict[str, dict[_Slot, str]] = {}
        names = file.texts(root.rstrip("/"), "layer_names")
        if strays := [name for name in names if name not in model.inner and self._names(name)]:
            _contradiction(file, f"it has no layer {listed(map(repr, strays))}")

    def __call__(self, layer: Layer) -> Roles:
        owner = self._owners[layer]
        if owner not in self._found:
            self._found[owner] = self._match(self._model.inner[owner], self._names(owner))
        paths = {
            role: f"{self._root}{owner}/{self._found[owner][_Slot(layer, role)]}" for role in roles_of(layer)
        }
        if missing := [path for path in paths.values() if path not in self._file.tensors]:
            _contradiction(self._file, f"the tensor {missing[0]} is missing")
        return {role: self._file.tensors[path] for role, path in paths.items()}

    def _names(self, layer: str) -> list[str]:
        return self._file.texts(self._root + layer, "weight_names")

    def _match(self, owner: Layer, names: list[str]) -> dict[_Slot, str]:
        """By name where each weight is named after its own layer. Else by Keras's order, in which the
        weights that are trained come first: a model that was loaded or built twice has numbered names."""
        is_trained = dict(_slots(owner, True))
        slots = sorted(is_trained, key=lambda slot: not is_trained[slot])
        _check_count(self._file, owner, slots, names)
        if len({slot.layer for slot in slots}) <= 1:
            return dict(zip(slots, names, strict=True))
        named = {(name.split("/")[-2:][0], _role(name)): name for name in names}
        by_name = {slot: named.get((slot.layer.name, slot.role), "") for slot in slots}
        if sorted(by_name.values()) == sorted(names):
            return by_name
        if [slot.role for slot in slots] != list(map(_role, names)):
            _contradiction(self._file, f"the tensors of {owner} are in another order than its layers")
        return dict(zip(slots, names, strict=True))


def _slots(layer: Layer, is_trainable: bool) -> Iterator[tuple[_Slot, bool]]:
    """Each weight within the layer, and whether it is trained."""
    is_trainable = is_trainable and layer.settings.get("trainable", True)
    for role in roles_of(layer):
        yield _Slot(layer, role), is_trainable and not _STATISTICS.fullmatch(role)
    for inner in layer.inner.values():
        yield from _slots(inner, is_trainable)


def _role(name: str) -> str:
    """`kernel`, of `dense/kernel_1:0`."""
    return re.sub(r"(_\d+)*(:\d+)?$", "", name.rpartition("/")[2], count=1)
