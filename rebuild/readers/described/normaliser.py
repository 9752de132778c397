"""What a descriptor cannot say of a normaliser: another file's VecNormalize, and an infinite variance."""

import numpy as np

from rebuild.containers.source import Source
from rebuild.errors import OptionError, listed
from rebuild.graph.graph import Graph
from rebuild.graph.values import Value
from rebuild.options import Options
from rebuild.readers.baselines import assembly, run_folder
from rebuild.readers.baselines.locating import locate
from rebuild.readers.baselines.saved import Saved
from rebuild.readers.baselines.vecnormalize import DictKey, Statistics
from rebuild.readers.common.infinite_variance import zero_infinite_variance
from rebuild.readers.common.notes import Notes
from rebuild.readers.described.tensors import Tensors


class Normaliser:
    """Applies a Stable-Baselines3 zip's VecNormalize as its own reader would. Other files have none."""

    def __init__(self, source: Source, options: Options, notes: Notes) -> None:
        self.options: tuple[str, ...] = ()
        """The names of the options that it takes."""
        self._unapplied: dict[DictKey, Statistics] = {}
        self._notes = notes
        archive = source.archive
        if archive is not None and "policy.pth" in archive and (place := locate(source)):
            self.options = ("vecnormalize", "no_vecnormalize")
            found = run_folder.find_vecnormalize(place, Saved(place.members, place.prefix), options, notes)
            self._unapplied = dict(found.statistics) if found else {}

    def apply(self, key: DictKey, x: Value) -> Value:
        if key not in self._unapplied or self._unapplied[key].mean.shape != x.shape:
            return x
        return assembly.normalise(x, self._unapplied.pop(key), key, self._notes)

    def check_all_applied(self) -> None:
        for key, statistics in self._unapplied.items():
            raise OptionError(
                f"The VecNormalize statistics are for {'a plain observation' if key is None else repr(key)} "
                f"of shape {list(statistics.mean.shape)}, and the descriptor has no such input.",
                "Declare the inputs as the environment gives them, or pass --no-vecnormalize.",
            )


def with_infinite_variance(graph: Graph, tensors: Tensors, notes: Notes) -> Graph:
    """The graph with an infinite variance built in. No descriptor says in which type its library divides."""
    if (mended := zero_infinite_variance(graph, notes)) is graph:
        return graph
    doubles = {
        name: x.read() for name, x in tensors.tensors.items() if name in tensors.used and x.dtype == "float64"
    }
    largest = np.finfo(np.float32).max
    if names := [name for name, x in doubles.items() if (np.isfinite(x) & (np.abs(x) > largest)).any()]:
        notes.doubt(
            "precision",
            f"A number in {listed(names)} is too large for float32, so that input becomes 0, as in rl_games "
            "and skrl. A library that normalises in float64 gives a small constant.",
            "For such a library, save the deviation itself in float64, and name it in `standardize`.",
        )
    return mended
