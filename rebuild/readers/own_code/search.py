"""Looks for the source of bare weights nearby, to suggest it. What it finds is never used unasked."""

import contextlib
import itertools
import os
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rebuild import limits
from rebuild.containers.source import Source
from rebuild.errors import Advice, RebuildError, Remedy, listed_with_and
from rebuild.options import Options
from rebuild.readers.own_code import choosing
from rebuild.readers.own_code.agreeing import Follower
from rebuild.readers.own_code.project import SUFFIXES, folders_around, start_of, typed
from rebuild.readers.own_code.saved import Saved, find_saved
from rebuild.readers.own_code.subjects import Rank

_SKIPPED = re.compile(r"[._].*|.*venv.*|node_modules|site-packages|wandb")
_DEFINES_AN_ACT = re.compile(rb"def \w*([aA]ct|[mM]ove)")
_MOST_ENTRIES, _MOST_BYTES, _DEEPEST = 20_000, 64 << 20, 4
_MOST_TRIED, _MOST_NAMED = 40, 3
_STEPS = 60_000
"""The steps that the code of one file may take."""


class Found(NamedTuple):
    text: str
    advice: str


def with_suggestion(refusal: RebuildError, source: Source) -> RebuildError:
    """The refusal of weights that need a descriptor, with the source that fits them if one does."""
    found = None
    with contextlib.suppress(RebuildError):
        found = find_source(find_saved(source, takes_any=True))
    if found is None:
        return refusal
    # The source that fits may be another experiment's, so the other way forward stays.
    advice = f"{found.advice} Or describe the network with --architecture FILE."
    return type(refusal)(f"{refusal.problem} {found.text}.", Advice(advice, Remedy.DESCRIPTOR))


def find_source(saved: Saved, besides: Path | None = None) -> Found | None:
    texts = {
        path: text
        for path, text in _sources_near(saved.path)
        if not (besides and os.path.realpath(path) == os.path.realpath(besides))
    }
    words = {_searched(name.partition(".")[0]) for name in saved.names}
    words = {b"Sequential" if word.isdigit() else word for word in words}
    likely = [path for path, text in texts.items() if all(word in text for word in words) and b"nn" in text]
    tried = ((path, _fitting(path, saved, Rank.FORWARD)) for path in likely[:_MOST_TRIED])
    fits = list(itertools.islice((pair for pair in tried if pair[1]), _MOST_NAMED))
    if not fits:
        return None
    path, name = fits[0]
    text = listed_with_and(f"{cls} in {typed(file)}" for file, cls in fits)
    text += " fits the weights" if len(fits) == 1 else " fit the weights"
    users = [
        file for file, code in texts.items() if os.fsencode(name) in code and _DEFINES_AN_ACT.search(code)
    ]
    users.sort(key=lambda file: (file != path, file.parent != path.parent))
    agents = ((file, _fitting(file, saved, Rank.AGENT)) for file in users[: 2 * _MOST_NAMED])
    if agent := next((pair for pair in agents if pair[1]), None):
        path = agent[0]
        text += f", and {agent[1]} in {typed(path)} acts with {'it' if len(fits) == 1 else name}"
    return Found(
        text, f"If they were trained with that code, pass --source {typed(path)}. Nothing in it is run."
    )


def _searched(name: str) -> bytes:
    """The part of a layer's name that stands in the source in any encoding, and before Python renames it."""
    words: list[bytes] = re.findall(rb"\w*", name.rpartition("__")[2].encode(errors="replace"))
    return max(words, key=len)


def _sources_near(weights: Path) -> Iterator[tuple[Path, bytes]]:
    """The sources under the file's folder and under its nearest parents, the nearest first."""
    seen, entries, size = set[str](), 0, 0
    for root in folders_around(weights):
        pending = deque([(str(root), 0)] if root.parent != root else [])
        while pending and entries < _MOST_ENTRIES:
            folder, depth = pending.popleft()
            if folder in seen:
                continue
            seen.add(folder)
            with contextlib.suppress(OSError), os.scandir(folder) as listing:
                for entry in sorted(listing, key=lambda entry: entry.name):
                    entries += 1
                    if entry.name.endswith(SUFFIXES) and size < _MOST_BYTES:
                        size += len(text := start_of(path := Path(entry.path)))
                        yield path, text
                    elif (
                        depth < _DEEPEST
                        and entry.is_dir(follow_symlinks=False)
                        and not _SKIPPED.fullmatch(entry.name)
                    ):
                        pending.append((entry.path, depth + 1))


def _fitting(path: Path, saved: Saved, rank: Rank) -> str:
    """A class of this rank that the file defines, and that fits the weights or builds a network that does."""
    with contextlib.suppress(RebuildError, OSError, RecursionError), limits.metered():
        context = choosing.open_source(saved, Options(source=path), with_neighbours=False)
        context.steps = limits.SOURCE_STEPS_IN_ALL - _STEPS
        follower = Follower(context, saved)
        for subject in choosing.subjects_in(context, saved, ""):
            if subject.rank == rank and not subject.is_imported and follower.fits(subject):
                return subject.owner
    return ""
