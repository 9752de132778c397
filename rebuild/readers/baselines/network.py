"""What a library's network must offer to be put between the shared observation and action handling."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from rebuild.graph.builder import Builder
from rebuild.readers.baselines.vecnormalize import DictKey
from rebuild.readers.common.heads import Head
from rebuild.readers.common.notes import Notes
from rebuild.readers.common.observations import Observed


@dataclass(frozen=True)
class Network:
    algorithm: str
    forward: Callable[[Builder, dict[DictKey, Observed], Notes], Head]
    """The entries come in the stored order of the space."""
    convolved: Collection[DictKey] = field(default_factory=tuple)
    """The entries that a CNN takes as channel-first images."""
    one_hot: bool = True
    """Whether discrete observations are one-hot encoded, which ignores where their space starts."""
    library: str = ""
    """If it is not the one that wrote the zip."""
