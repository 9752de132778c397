"""The file's tensors as a descriptor asks for them: by name, or by the prefix of a layer."""

import re
from collections.abc import Collection, Mapping

import numpy as np

from rebuild import limits
from rebuild.compose.layers import cell_weights
from rebuild.containers.arrays import LazyTensor
from rebuild.graph.ports import Array
from rebuild.readers.common.weights import Weights
from rebuild.readers.described.parsing import Mistake, nearest

_LIST_THEM = "`rebuild inspect` lists the file's tensors."

_MOST_LISTED = 10

# What each kind of layer holds, in the order of its op's inputs. Of several names, the later are Flax's.
_ROLES = {
    "linear": ("weight kernel", "bias"),
    "conv2d": ("weight kernel", "bias"),
    "layer_norm": ("weight scale", "bias"),
    "batch_norm": ("running_mean", "running_var", "weight", "bias"),
    "lstm": cell_weights(),
    "gru": cell_weights(),
}
_REQUIRED = {"batch_norm": 2, "lstm": 2, "gru": 2}
_KERAS_VARIABLE = re.compile(r"/vars/[01]$")
"""Keras 3 numbers a layer's kernel and bias."""


class Tensors(Weights[LazyTensor]):
    def __init__(self, stored: Mapping[str, LazyTensor]) -> None:
        super().__init__(stored, lambda tensor, _: tensor.read(), "its descriptor", _LIST_THEM)
        self._elements_left = 2 * limits.TENSOR_ELEMENTS
        self._layers: dict[str, dict[str, str]] = {}
        for name in (name for name, tensor in stored.items() if not tensor.is_attribute):
            prefix, member = _split(name)
            self._layers.setdefault(prefix, {})[member] = name

    def spend(self, elements: int, where: str) -> None:
        """Count a tensor that was read or computed, since a short descriptor can ask for very many."""
        self._elements_left -= elements
        if self._elements_left < 0:
            raise Mistake(
                where, f"the tensors pass the limit of {2 * limits.TENSOR_ELEMENTS:,} elements in all"
            )

    def take(self, name: str, where: str, transposed: bool = False) -> Array:
        if name not in self.tensors:
            raise Mistake(where, f"the file has no tensor {name!r}", self.suggest(name))
        array = self[name]
        self.spend(array.size, where)
        if transposed and array.ndim < 2:
            raise Mistake(where, f"{self.with_shape(name)} has too few axes to be transposed")
        return np.moveaxis(array, (-1, -2), (0, 1)) if transposed else array

    def layer(self, op: str, prefix: str, where: str) -> list[list[str | None]]:
        """The names of a layer's tensors, with None for one that it lacks. A deep RNN has several lists."""
        members = dict(self._layers.get(prefix, {}))
        members.pop("num_batches_tracked", None)
        depth = 0
        while f"weight_ih_l{depth}" in members:
            depth += 1
        found = [
            [_pop_first(members, [f"{name}{suffix}" for name in role.split()]) for role in _ROLES[op]]
            for suffix in [f"_l{index}" for index in range(depth)] or [""]
        ]
        if any(None in names[: _REQUIRED.get(op, 1)] for names in found):
            first = {f"{name}{suffix}" for name in _ROLES[op][0].split() for suffix in ("", "_l0")}
            layers = [other for other, parts in self._layers.items() if first & parts.keys()]
            advice = f"The nearest are: {', '.join(nearest(prefix, layers))}. " if layers else ""
            raise Mistake(where, f"the file has no {op} layer {prefix!r}", advice + _LIST_THEM)
        if members:
            raise Mistake(
                where,
                f"{prefix!r} also holds {', '.join(list(members)[:_MOST_LISTED])}, which {op} has no use for",
                "If the op is right, name its tensors in `inputs`.",
            )
        return found

    def with_shape(self, name: str) -> str:
        return f"{name} {list(self.tensors[name].shape)}" if name in self.tensors else name

    def suggest(self, name: str, *others: str) -> str:
        """Advice that lists the nearest among the tensors' names and `others`."""
        found = nearest(name, [*others, *self.tensors])
        return f"The nearest are: {', '.join(map(self.with_shape, found)) or 'none'}. {_LIST_THEM}"

    def suggest_weights(self, name: str, rank: int, width: int) -> str:
        """Advice for a weight that does not fit an input of this width."""

        def fits(other: str, transposed: bool) -> bool:
            shape = self.tensors[other].shape
            return len(shape) == rank and shape[-2 if transposed else 1] == width

        advice = []
        if fitting := [other for other in self.tensors if other != name and fits(other, is_kernel(other))]:
            advice.append(
                f"The nearest that fit are: {', '.join(map(self.with_shape, nearest(name, fitting)))}."
            )
        if fits(name, True) and not fits(name, False):
            advice.append(f'If it ends in [in, out], write {{"tensor": "{name}", "transposed": true}}.')
        return " ".join(advice) or self.suggest(name)

    def unused(self) -> list[str]:
        """The names of the unused tensors. Several under a prefix that is wholly unused are one item."""
        touched = {prefix for name in self.used for prefix in _prefixes(name)}
        groups: dict[str, list[str]] = {}
        for name in self.tensors:
            if name not in self.used and not name.endswith(".num_batches_tracked"):
                prefix = next((prefix for prefix in _prefixes(name) if prefix not in touched), name)
                groups.setdefault(prefix, []).append(name)
        return sorted(
            names[0] if len(names) == 1 else f"{prefix}* ({len(names)})" for prefix, names in groups.items()
        )


def is_kernel(name: str) -> bool:
    """Whether a tensor is named as Flax's weights are, whose shapes end in [in, out]."""
    return _split(name)[1].endswith("kernel")


def bias_beside(tensors: Collection[str], weight: str) -> str | None:
    """The name of the bias that belongs to this weight, if the file has one."""
    if _KERAS_VARIABLE.search(weight):
        bias = f"{weight[:-1]}1"
    else:
        bias = re.sub(r"(?:weight|kernel)(?=(?:_[ih]h(?:_l\d+)?|[./,]value|:0)?$)", "bias", weight)
    return bias if bias != weight and bias in tensors else None


def _split(name: str) -> tuple[str, str]:
    """A tensor's layer, and its name there. NNX wraps each in a `value`, JaxMARL joins with commas, and
    Keras 2 adds `:0`."""
    if _KERAS_VARIABLE.search(name):
        return name[: -len("/vars/0")], ("kernel", "bias")[int(name[-1])]
    name = re.sub(r"\b(kernel|bias|scale)(?:[./,]value|:0)$", r"\1", name)
    cut = max(map(name.rfind, "./,"))
    return name[: max(cut, 0)], name[cut + 1 :]


def _pop_first(members: dict[str, str], names: list[str]) -> str | None:
    return next((members.pop(name) for name in names if name in members), None)


def _prefixes(name: str) -> list[str]:
    return [name[: separator.end()] for separator in re.finditer(r"[./,]", name)]
