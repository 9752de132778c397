"""What a reader has to say about a policy, gathered while it builds the graph."""

from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from rebuild.bundle import Bundle, Provenance
from rebuild.doubts import Doubt, DoubtName
from rebuild.errors import TRUST_CODE, Advice, CheckpointError, OptionError, UnsupportedError, printable
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array
from rebuild.options import Options

GIVE_THE_SOURCE = "Pass --source FILE, with the Python file that defines the class. Nothing in it is run."
IN_THE_SCRIPT = "The class was defined in the training script, so you can call rebuild.extract(policy) there."


@dataclass
class Notes:
    built_in: list[str] = field(default_factory=list)
    """Short phrases for the steps around the network, in the order in which they happen."""
    specific: list[str] = field(default_factory=list)
    """Whole sentences on this very policy. A sign that its action may be wrong is no note, but a doubt."""
    not_seen: str = ""
    """A short phrase for what could change the action, and no source of this kind can show."""
    doubts: list[Doubt] = field(default_factory=list)
    acts_as: str | None = None
    lacks_head: bool = False
    """Whether the source may be a bare network, whose result needs --head to become the action."""

    def doubt(self, name: DoubtName, seen: str, advice: str) -> None:
        """Record a sign that the action may be wrong. `extract` then refuses, unless it is accepted."""
        self.doubts.append(Doubt(name, printable(seen), advice))

    def acts_as_in_training(self, options: Options, difference: str) -> bool:
        """The user's choice, where the library's inference and its training differ as `difference` says."""
        if options.act_as is None:
            raise OptionError(
                difference,
                "Pass --act-as training for the action that the policy learned, or --act-as inference for "
                "the one that the library's inference gives.",
            )
        self.acts_as = options.act_as
        return options.act_as == "training"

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
            tuple(dict.fromkeys(map(printable, texts))) for texts in (self.built_in, self.specific)
        )
        return Bundle(
            graph, provenance, built_in, notes, self.not_seen, tuple(self.doubts),
            acts_as=self.acts_as, lacks_head=self.lacks_head,
        )  # fmt: skip


def refuse_custom(what: str, advice: Advice = TRUST_CODE) -> NoReturn:
    """Stop at a class or function whose behaviour only its code could tell."""
    raise UnsupportedError(f"{what} is custom code, which cannot be rebuilt from the file alone.", advice)
