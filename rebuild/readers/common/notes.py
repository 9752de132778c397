"""What a reader has to say about a policy, gathered while it builds the graph."""

from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from rebuild.bundle import Bundle, Provenance
from rebuild.errors import TRUST_CODE, Advice, CheckpointError, UnsupportedError, printable
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array


@dataclass
class Notes:
    built_in: list[str] = field(default_factory=list)
    """Short phrases for the steps around the network, in the order in which they happen."""
    specific: list[str] = field(default_factory=list)
    """Whole sentences on what this policy shows in particular: a danger, or a quirk of its library."""
    general: list[str] = field(default_factory=list)
    """What no policy of this kind records. These come last, so that they hide no warning."""

    def note_rounding(self, what: str, mean: Array, std: Array) -> None:
        """Say so if a normaliser makes it matter that a float64 observation is rounded to float32."""
        rounding = float(np.max(np.abs(mean) / std)) * 2.0**-24
        if rounding > 1e-5:
            self.specific.append(
                f"{what} is float64, and exports take float32. One element varies so little around its mean "
                f"that this rounding can move it by {rounding:.0e} standard deviations, and the action too."
            )

    def bundle(self, graph: Graph, provenance: Provenance) -> Bundle:
        if name := graph.unsound_tensor():
            raise CheckpointError(
                f"The policy's tensor {name} holds NaN or infinity, so its actions would mean nothing.",
                "Training probably diverged: use an earlier checkpoint.",
            )
        built_in, notes = (
            tuple(dict.fromkeys(map(printable, texts)))
            for texts in (self.built_in, self.specific + self.general)
        )
        return Bundle(graph, provenance, built_in, notes)


def refuse_custom(what: str, advice: Advice = TRUST_CODE) -> NoReturn:
    """Stop at a class or function whose behaviour only its code could tell."""
    raise UnsupportedError(f"{what} is custom code, which cannot be rebuilt from the file alone.", advice)
