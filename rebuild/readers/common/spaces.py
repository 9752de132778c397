"""Gym and Gymnasium spaces, from their pickled records."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from rebuild import limits
from rebuild.containers.arrays import as_array, as_dtype, as_int, checked_shape, whole
from rebuild.containers.records import Global, Record, class_name, describe, expect
from rebuild.errors import UnsupportedError
from rebuild.graph import ports
from rebuild.graph.ports import Array

_MODULES = {
    "Box": "box",
    "Discrete": "discrete",
    "MultiDiscrete": "multi_discrete",
    "MultiBinary": "multi_binary",
    "Dict": "dict",
}


@dataclass(frozen=True, eq=False)
class Box:
    low: Array
    high: Array
    dtype: np.dtype[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    def port_space(self) -> ports.Box:
        return ports.Box.between(self.low, self.high)


@dataclass(frozen=True)
class Discrete:
    n: int
    start: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return ()


@dataclass(frozen=True)
class MultiDiscrete:
    nvec: tuple[int, ...]
    """The number of choices of each element, flat whatever the shape."""
    shape: tuple[int, ...]
    start: tuple[int, ...] = ()
    """The first choice of each element. Empty if all start at 0."""


@dataclass(frozen=True)
class MultiBinary:
    shape: tuple[int, ...]


Leaf = Box | Discrete | MultiDiscrete | MultiBinary
Space = Leaf | dict[str, Leaf]
"""A Dict space is a dict, in its stored order."""


def read_space(saved: Any, what: str) -> Space:
    """A leaf space, or a Dict of them. `what` is "the observation space" or the like."""
    if space_kind(saved) != "Dict":
        return read_leaf(saved, what)
    entries = expect(saved["spaces"], dict, what)
    if not entries or not all(isinstance(key, str) for key in entries):
        raise UnsupportedError(f"The keys of {what} must be strings, and there must be at least one.")
    return {key: read_leaf(entry, f"{key!r} in {what}") for key, entry in entries.items()}


def read_leaf(saved: Any, what: str) -> Leaf:
    match space_kind(saved):
        case "Box":
            shape = _shape(saved.get("_shape", saved.get("shape")), what)
            low, high = (as_array(saved[bound], what).reshape(shape) for bound in ("low", "high"))
            return Box(low, high, as_dtype(saved["dtype"], what))
        case "Discrete":
            return Discrete(as_int(saved["n"], what), as_int(saved.get("start", 0), what))
        case "MultiDiscrete":
            nvec, start = (
                whole(as_array(value, what), what) for value in (saved["nvec"], saved.get("start", 0))
            )
            limits.spend(elements=16 * nvec.size)  # Each becomes a Python object.
            starts = tuple(start.ravel().tolist()) if start.any() else ()
            return MultiDiscrete(tuple(nvec.ravel().tolist()), nvec.shape, starts)
        case "MultiBinary":
            return MultiBinary(_shape(saved["n"], what))
    found = class_name(saved) if isinstance(saved, Record) else describe(saved)
    raise UnsupportedError(
        f"The type of {what} is {found}, which is not supported there.",
        "rebuild reads Box, Discrete, MultiDiscrete and MultiBinary, and a Dict of those as observation.",
    )


def space_kind(saved: Any) -> str:
    """The class name of a space that is one of Gym's or Gymnasium's own, else an empty string."""
    callee = saved.callee if isinstance(saved, Record) else None
    if not isinstance(callee, Global) or callee.name not in _MODULES:
        return ""
    modules = [f"{package}.spaces.{_MODULES[callee.name]}" for package in ("gym", "gymnasium")]
    return callee.name if callee.module in modules else ""


def _shape(saved: Any, what: str) -> tuple[int, ...]:
    shape = checked_shape(whole(as_array(saved, what), what).ravel().tolist(), limits.VALUE_ELEMENTS)
    limits.spend(elements=math.prod(shape))
    return shape
