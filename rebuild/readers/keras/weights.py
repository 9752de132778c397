"""Which of a file's tensors belong to each layer. Names can mislead, so the rules are Keras's own."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from rebuild.containers.arrays import LazyTensor
from rebuild.containers.hdf5 import File
from rebuild.errors import CheckpointError, listed
from rebuild.readers.keras.config import Layer
from rebuild.readers.keras.recurrent import GATES
from rebuild.readers.keras.rules import DESCRIBE, is_operation, rule_of

Roles = dict[str, LazyTensor]

_STATISTICS = re.compile(r"moving_\w+|renorm_\w+|mean|variance|count")
"""The weights that training does not set by their gradient."""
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

    def __init__(self, file: File, model: Layer, has_own_config: bool) -> None:
        self._file, self._has_own_config = file, has_own_config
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
        name = self._file.text(f"{group}vars", "name") if roles and self._has_own_config else None
        if name not in (None, layer.name):
            _contradiction(self._file, f"the group {group} is that of {name!r}, and not of {layer}")
        variables = f"{group}cell/vars" if layer.kind in GATES else f"{group}vars"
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
        left = self._groups_by_class(group)
        placed: dict[str, list[Layer]] = defaultdict(list)
        for layer in model.inner.values():
            if layer not in self._groups and not is_operation(layer):
                placed[kind := layer.kind.lower().replace("_", "")].append(layer)
                self._place(layer, left[kind].pop(0) if left[kind] else None)
        for kind, layers in placed.items():
            # With a group too few or too many, none of the class is known to be in its place.
            if left.pop(kind) or self._groups[layers[-1]] is None:
                self._groups.update({inner: None for layer in layers for inner in layer.walk()})
        others = tuple(group for groups in left.values() for group in groups)
        if strays := [path for path in self._file.tensors if path.startswith(others)]:
            _contradiction(self._file, f"it has no layer for {listed(strays)}")

    def _groups_by_class(self, model: str | None) -> dict[str, list[str]]:
        """The groups of a model's layers in the order of their numbers, which may have gaps."""
        by_class: dict[str, list[str]] = defaultdict(list)
        for folder in [] if model is None else [model + container for container in _CONTAINERS]:
            for name in sorted(self._children[folder], key=lambda name: (len(name), name)):
                by_class[re.sub(r"_\d+$|_", "", name)].append(f"{folder}/{name}/")
        return by_class


class _Slot(NamedTuple):
    layer: Layer
    role: str


class ByName:
    """The layout of .h5: a group for each of the model's layers, with one list of all the weights within."""

    def __init__(self, file: File, model: Layer, root: str, has_own_config: bool) -> None:
        self._file, self._root, self._model = file, root, model
        self._is_keras_3 = (file.text("", "keras_version") or "").startswith("3")
        self._owners = {inner: name for name, layer in model.inner.items() for inner in layer.walk()}
        self._found: dict[str, dict[_Slot, str]] = {}
        self._groups = {name: name for name in model.inner}
        saved = [name for name in file.texts(root.rstrip("/"), "layer_names") if self._names(name)]
        if strays := [name for name in saved if name not in model.inner]:
            # A twin, such as a target network, has other names. Like Keras, go by their order.
            weighted = [] if has_own_config else [name for name, x in model.inner.items() if _in_order(x)]
            if len(weighted) != len(saved):
                _contradiction(file, f"it has no layer {listed(map(repr, strays))}")
            self._groups = dict(zip(weighted, saved, strict=True))

    def __call__(self, layer: Layer) -> Roles:
        if (group := self._groups.get(owner := self._owners[layer])) is None:
            return {}
        if owner not in self._found:
            self._found[owner] = self._match(self._model.inner[owner], self._names(group))
        paths = {
            role: f"{self._root}{group}/{self._found[owner][_Slot(layer, role)]}" for role in roles_of(layer)
        }
        if missing := [path for path in paths.values() if path not in self._file.tensors]:
            _contradiction(self._file, f"the tensor {missing[0]} is missing")
        return {role: self._file.tensors[path] for role, path in paths.items()}

    def _names(self, group: str) -> list[str]:
        return self._file.texts(self._root + group, "weight_names")

    def _match(self, owner: Layer, names: list[str]) -> dict[_Slot, str]:
        """By name where each weight is named after its own layer, and else by Keras's order. A model that
        was built or loaded twice has numbered names: those of `dense` may start with `dense_1`."""
        slots = list(dict.fromkeys(itertools.chain(*self._trained_and_fixed(owner))))
        _check_count(self._file, owner, slots, names)
        if len({slot.layer for slot in slots}) <= 1:
            return dict(zip(slots, names, strict=True))
        named = {(part, _role(name)): name for name in names for part in name.split("/")[:-1]}
        by_name = {slot: named.get((slot.layer.name, slot.role), "") for slot in slots}
        if sorted(by_name.values()) == sorted(names):
            return by_name
        if [slot.role for slot in slots] != list(map(_role, names)):
            _contradiction(self._file, f"the tensors of {owner} are in another order than its layers")
        return dict(zip(slots, names, strict=True))

    def _trained_and_fixed(self, layer: Layer) -> tuple[list[_Slot], list[_Slot]]:
        """Keras's `trainable_weights` and `non_trainable_weights`, which it saves one after the other."""
        own = [_Slot(layer, role) for role in roles_of(layer)]
        trained = [slot for slot in own if not _STATISTICS.fullmatch(slot.role)]
        fixed = [slot for slot in own if slot not in trained]
        for inner in layer.inner.values():
            more_trained, more_fixed = self._trained_and_fixed(inner)
            trained, fixed = trained + more_trained, fixed + more_fixed
        if layer.settings.get("trainable", True):
            return trained, fixed
        # In Keras 2, a frozen model still has the layers that are marked as trainable first.
        return [], trained + fixed if layer.is_model and not self._is_keras_3 else _in_order(layer)


def _in_order(layer: Layer) -> list[_Slot]:
    return [_Slot(inner, role) for inner in layer.walk() for role in roles_of(inner)]


def _role(name: str) -> str:
    """`kernel`, of `dense/kernel_1:0`."""
    return re.sub(r"(_\d+)*(:\d+)?$", "", name.rpartition("/")[2], count=1)
