"""How the environment stacked its observations, and whether --frame-stack does the same."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rebuild.errors import listed
from rebuild.passes.frames import GYMNASIUM, ISAAC_LAB, Stacking
from rebuild.readers.common.notes import Notes
from rebuild.readers.robots import terms
from rebuild.readers.robots.terms import Section

_THREE_NUMBERS = (
    r"(isaaclab|omni\.isaac\.lab|mjlab)\.envs\.mdp[\w.]*[.:](base_lin_vel|base_ang_vel|projected_gravity)"
)
_IN_THE_LOOP = "Leave out --frame-stack, --stacked-by and --frame-terms, and give the whole observation."


class History(NamedTuple):
    file: str
    counts: list[Any]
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


def recorded(env: Section, deploy: Section, groups: Sequence[str]) -> History | None:
    """The history, if a file lists the terms. One in env.yaml, which training wrote, outranks deploy.yaml."""
    trained, deployed = _env_history(env, groups), _deploy_history(deploy)
    if not (trained and trained.is_kept):
        return deployed or trained
    if deployed and len(deployed.sizes) == len(trained.sizes) > 1:
        return trained._replace(sizes=deployed.sizes)
    return trained


def _env_history(env: Section, groups: Sequence[str]) -> History | None:
    found = {name: list(group.values()) for name, group in terms.of_groups(env, groups).items()}
    if not (found and all(found.values())):
        return None
    parts = [_parts(env, terms.at(env, "observations", name), group) for name, group in found.items()]
    counts = _counts(term for group in found.values() for term in group)
    return History("env.yaml", counts, [size for part in parts for size in part] if all(parts) else [])


def _parts(env: Section, group: Section, own: list[Section]) -> list[int | None]:
    """`History.sizes` for one group, whose terms are `own`."""
    order, is_joined = group.get("history_order", "term"), group.get("concatenate_terms", True)
    is_plain = is_joined and group.get("concatenate_dim", -1) == -1
    # Terms that keep an axis for their frames are joined frame by frame.
    has_frame_axis = all(term.get("flatten_history_dim") is False for term in own)
    if is_plain and (has_frame_axis or (order == "time" and group.get("history_length"))):
        return [None]
    if order != "term" or has_frame_axis or (len(own) == 1 and terms.ends_early(env)):
        return []
    return [3 if is_joined and re.fullmatch(_THREE_NUMBERS, str(term["func"])) else None for term in own]


def _deploy_history(deploy: Section) -> History | None:
    if not (own := list(terms.listed_under(deploy, "observations").values())):
        return None
    if terms.at(deploy, "observations").get("use_gym_history"):
        return History("deploy.yaml", _counts(own), [None])
    scales = (term.get("scale") for term in own)
    return History("deploy.yaml", _counts(own), [len(x) if isinstance(x, list) else None for x in scales])


def _counts(own: Iterable[Section]) -> list[Any]:
    counts = (term.get("history_length") or 1 for term in own)
    return list(dict.fromkeys(count if isinstance(count, int) else "?" for count in counts))
