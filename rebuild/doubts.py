"""The table of doubts: signs in a file or an object that the action may be wrong.

A reader that sees one records it, and `extract` refuses unless the user overrules it by name with --accept.
"""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from rebuild.errors import OptionError

DoubtName = Literal[
    "bounds", "config", "custom", "defaults", "inputs", "memory", "output", "precision", "randomness", "rows",
    "statistics", "wrappers",
]  # fmt: skip

DOUBTS: dict[DoubtName, str] = {
    "bounds": "The action bounds may not be those of training",
    "config": "A config or a descriptor is damaged, or disagrees with the checkpoint or with an option",
    "custom": "The policy shows traces of your own code, which may change the action",
    "defaults": "Settings that no file records are taken to be the library's defaults",
    "inputs": "The export may take other inputs than the policy had in training",
    "memory": "The policy has a recurrent state that the export would not carry as in training",
    "output": "What is taken as the action may be something else",
    "precision": "The policy computes with more or fewer digits than the float32 of an export",
    "randomness": "The policy draws random numbers, and the export would always act on the same ones",
    "rows": "The rows of a batch may affect each other, and an export acts on each alone",
    "statistics": "The normaliser's statistics may not be those of training",
    "wrappers": "The environment changed observations or actions in a way that the export lacks",
}
"""Programs pass these names, so a name never changes."""


class Doubt(NamedTuple):
    name: DoubtName
    seen: str
    """What was seen, and what would then be wrong. If the doubt is accepted, this becomes a note."""
    advice: str
    """The way to the right action."""


def check_names(names: Collection[str]) -> None:
    if unknown := [name for name in names if name not in DOUBTS]:
        raise OptionError(
            f"--accept does not know {unknown[0]!r}.",
            f"Give the name that the refusal gave. The names are {', '.join(DOUBTS)}.",
        )


def refuse_unless_accepted(doubts: Sequence[Doubt], accepted: Collection[str]) -> None:
    """One refusal tells of every open doubt, so that accepting a name overrules nothing unseen."""
    if not (open_doubts := [doubt for doubt in doubts if doubt.name not in accepted]):
        return
    names = ",".join(sorted({doubt.name for doubt in doubts}))
    seen = " ".join(dict.fromkeys(doubt.seen for doubt in open_doubts))
    advice = " ".join(dict.fromkeys(doubt.advice for doubt in open_doubts))
    raise OptionError(seen, f"{advice} To go on as it is, pass --accept {names}.")
