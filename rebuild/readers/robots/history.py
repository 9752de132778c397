"""How the environment stacked its observations, and whether --frame-stack does the same."""

from typing import NamedTuple

from rebuild.controller.description import Controller, Group
from rebuild.errors import listed
from rebuild.passes.frames import GYMNASIUM, ISAAC_LAB, Stacking
from rebuild.readers.common.notes import Notes

_IN_THE_LOOP = "Leave out --frame-stack, --stacked-by and --frame-terms, and give the whole observation."


class History(NamedTuple):
    file: str
    counts: list[int]
    """The numbers of frames that the terms keep, each number once."""
    sizes: list[int | None]
    """The size in one frame of each part that keeps its frames together. Empty if the parts are unknown."""

    @property
    def is_kept(self) -> bool:
        return self.counts != [1]

    @property
    def statement(self) -> str:
        if not self.is_kept:
            return f"By {self.file} the observation has no history"
        if len(self.counts) > 1:
            return f"By {self.file} the terms keep different numbers of frames ({listed(self.counts)})"
        order = {0: "in an order that it does not show", 1: "whole and oldest first"}.get(
            len(self.sizes), f"oldest first within each of {len(self.sizes)} parts"
        )
        return f"By {self.file} the observation holds {self.counts[0]} frames, {order}"

    @property
    def flags(self) -> str:
        """The flags that build this history in. Empty if none can."""
        if not (self.is_kept and len(self.counts) == 1 and self.sizes):
            return ""
        if len(self.sizes) == 1:
            return f"--frame-stack {self.counts[0]} --stacked-by {GYMNASIUM}"
        sizes = ",".join(str(size or "SIZE") for size in self.sizes[:200])
        return f"--frame-stack {self.counts[0]} --stacked-by {ISAAC_LAB} --frame-terms {sizes}"

    def agrees_with(self, how: Stacking) -> bool:
        if self.counts != [how.frames]:
            return False
        if not self.is_kept:
            return True
        if not how.repeats_first or len(self.sizes) != max(len(how.terms), 1):
            return False
        return all(size in (None, given) for size, given in zip(self.sizes, how.terms, strict=False))

    def describe(self, notes: Notes) -> None:
        if self.is_kept:
            advice = f" To build that in, pass {self.flags}" if self.flags else ""
            notes.specific.append(f"{self.statement}.{advice}")

    def check(self, how: Stacking, notes: Notes) -> None:
        if not self.agrees_with(how):
            given = f"--frame-stack {how.frames} --stacked-by {how.way}"
            given += f" --frame-terms {','.join(map(str, how.terms))}" if how.terms else ""
            notes.doubt(
                "config",
                f"{self.statement}. With {given}, the network may get other inputs than in training.",
                f"Pass {self.flags} in their place." if self.flags else _IN_THE_LOOP,
            )


def recorded(trained: Controller | None, deployed: Controller | None, is_cut_short: bool) -> History | None:
    """The history, if a file lists the terms. One in env.yaml, which training wrote, outranks deploy.yaml."""
    by_env, by_deploy = _history("env.yaml", trained, is_cut_short), _history("deploy.yaml", deployed, False)
    if not (by_env and by_env.is_kept):
        return by_deploy or by_env
    if by_deploy and len(by_deploy.sizes) == len(by_env.sizes) > 1:
        return by_env._replace(sizes=by_deploy.sizes)
    return by_env


def _history(file: str, controller: Controller | None, is_cut_short: bool) -> History | None:
    groups = controller.observation if controller else None
    if not (groups and all(group.terms for group in groups)):
        return None
    parts = [_parts(group, is_cut_short) for group in groups]
    counts = list(dict.fromkeys(term.history for group in groups for term in group.terms))
    return History(file, counts, [size for part in parts for size in part] if all(parts) else [])


def _parts(group: Group, is_cut_short: bool) -> list[int | None]:
    """`History.sizes` for one group."""
    if group.history_order == "time":
        return [None]
    if group.history_order is None or (len(group.terms) == 1 and is_cut_short):
        return []
    return [term.size for term in group.terms]
