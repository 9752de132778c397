"""The VecNormalize files that lie near a model, whatever their names, and how well each suits it."""

import contextlib
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from rebuild import limits
from rebuild.containers.archive import Archive
from rebuild.containers.kinds import file_kind
from rebuild.errors import RebuildError
from rebuild.readers.baselines import vecnormalize
from rebuild.readers.baselines.evidence import REPRODUCED, Evidence
from rebuild.readers.baselines.locating import listing

_NOT_PICKLES = re.compile(
    r"(/|\.(zip|pth?|npz|npy|csv|json|txt|md|py|ya?ml|png|jpg|gif|mp4|log|onnx))$", re.IGNORECASE
)
_MOST_LISTED = 3


@dataclass(frozen=True)
class Candidate:
    """A file that may hold the model's statistics. The defaults, for an unreadable one, rule out nothing."""

    name: str
    shown: str
    normalises: bool = True
    fits: bool = True
    """Whether the policy takes observations of its shape."""
    matches_raw: bool = False
    is_contradicted: bool = False
    error: float = math.inf
    file: vecnormalize.VecNormalize | None = None


def names_in(archive: Archive, folder: str) -> list[str]:
    found = []
    for name in listing(archive, folder):
        with contextlib.suppress(RebuildError, OSError):
            if _holds_statistics(archive, name):
                found.append(name)
    return found


def _holds_statistics(archive: Archive, name: str) -> bool:
    is_named_so = "norm" in name.rpartition("/")[2].lower()
    if _NOT_PICKLES.search(name) and not is_named_so:
        return False
    head = archive.head(name)
    is_unfetched = is_named_so and name.endswith(".pkl") and file_kind(head) == "lfs pointer"
    return is_unfetched or vecnormalize.looks_like_vecnormalize(head)


def candidates(archive: Archive, folders: Iterable[str], evidence: Evidence) -> list[Candidate]:
    names = [name for folder in folders for name in names_in(archive, folder)]
    # With an allowance of their own, so that many files cannot use up the model's.
    with limits.metered():
        return [_candidate(archive, name, evidence) for name in names]


def ranked(found: Iterable[Candidate], evidence: Evidence) -> list[Candidate]:
    """The candidates that the model's last observation speaks for, and then the rest in their order."""
    return sorted(found, key=lambda file: file.error if evidence.supports(file.error) else math.inf)


def listed(found: list[Candidate], evidence: Evidence) -> str:
    """The names of the first few candidates, and which of them the model's last observation speaks for."""
    names = [file.shown for file in found[:_MOST_LISTED]]
    if evidence.supports(found[0].error):
        how = "reproduces" if found[0].error <= REPRODUCED else "comes nearest to reproducing"
        names[0] += f" (which {how} the observation that the model saved)"
    return ", ".join(names)


def _candidate(archive: Archive, name: str, evidence: Evidence) -> Candidate:
    unread = Candidate(name, str(Path(archive.label, name)))
    with contextlib.suppress(RebuildError, OSError, LookupError, TypeError, ValueError):
        file = vecnormalize.parse(archive.read(name), unread.shown)
        return replace(
            unread,
            normalises=bool(file.statistics),
            fits=not file.misfit(evidence.saved.observation_space),
            matches_raw=evidence.matches_raw(file),
            is_contradicted=bool(evidence.contradiction(file)),
            error=evidence.error(file),
            file=file,
        )
    return unread
