"""What a library's network must offer to be put between the shared observation and action handling."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rebuild.graph.builder import Builder
from rebuild.graph.values import Value
from rebuild.readers.baselines.vecnormalize import DictKey
from rebuild.readers.common import spaces
from rebuild.readers.common.notes import Notes


class Observed(NamedTuple):
    """The observation, or one entry of it, as the library's `predict` gets it: after VecNormalize."""

    value: Value
    space: spaces.Leaf


class Decision(NamedTuple):
    action: Value
    extra_outputs: Mapping[str, Callable[[], Value]] = {}
    """What --outputs may ask for. Each is built only then, so that a critic is otherwise never read."""


@dataclass(frozen=True)
class Network:
    algorithm: str
    forward: Callable[[Builder, dict[DictKey, Observed], Notes], Decision]
    """The entries come in the stored order of the space."""
    convolved: Collection[DictKey] = field(default_factory=tuple)
    """The entries that a CNN takes as channel-first images."""
    one_hot: bool = True
    """Whether discrete observations are one-hot encoded, which ignores where their space starts."""
    library: str = ""
    """If it is not the one that wrote the zip."""
