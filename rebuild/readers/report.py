"""What a reader has to say about a policy, gathered while it builds the graph."""

from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from rebuild.bundle import Bundle, Provenance
from rebuild.errors import CheckpointError, UnsupportedError, printable
from rebuild.graph import ops
from rebuild.graph.graph import Graph

TRUST_CODE = "If you trust the file, pass --trust-code to load it with its library and trace its code."


@dataclass
class Report:
    built_in: list[str] = field(default_factory=list)
    """Short phrases for the steps around the network, in the order in which they happen."""
    notes: list[str] = field(default_factory=list)
    """Whole sentences on what the checkpoint cannot record, and on quirks of its library."""

    def bundle(self, graph: Graph, provenance: Provenance) -> Bundle:
        _check_finite(graph)
        built_in, notes = (
            tuple(dict.fromkeys(map(printable, texts))) for texts in (self.built_in, self.notes)
        )
        return Bundle(graph, provenance, built_in, notes)


def refuse_custom(what: str) -> NoReturn:
    """Stop at a class or function whose behaviour only its code could tell."""
    raise UnsupportedError(f"{what} is custom code, which cannot be rebuilt from the file alone.", TRUST_CODE)


def _check_finite(graph: Graph) -> None:
    for name, tensor in graph.tensors.items():
        # Infinity is a fair bound, and a fair filler for a score that is masked out.
        bounds = ops.Clip | ops.Where | ops.Maximum | ops.Minimum | ops.Comparison
        may_be_infinite = all(isinstance(node, bounds) for node in graph.users[name])
        if np.isnan(tensor).any() if may_be_infinite else not np.isfinite(tensor).all():
            raise CheckpointError(
                f"The policy's tensor {name} holds NaN or infinity, so its actions would mean nothing.",
                "Training probably diverged: use an earlier checkpoint.",
            )
