"""Looks for the source of bare weights nearby, to suggest it. What it finds is never used unasked."""

import contextlib
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from rebuild import limits
from rebuild.containers.source import Source
from rebuild.errors import Advice, RebuildError, Remedy, UnsupportedError, listed_with_and
from rebuild.options import Options
from rebuild.readers.own_code import choosing
from rebuild.readers.own_code.attempt import Pass
from rebuild.readers.own_code.following.values import Raised, Stopped
from rebuild.readers.own_code.following.ways import TooManyWays, Way, explore
from rebuild.readers.own_code.project import SUFFIXES, folders_around, start_of
from rebuild.readers.own_code.saved import Saved, find_saved
from rebuild.readers.own_code.subjects import Rank, Subject

_SKIPPED = re.compile(r"[._].*|.*venv.*|node_modules|site-packages|wandb")
_MOST_ENTRIES, _MOST_BYTES, _MOST_TRIED, _DEEPEST = 20_000, 64 << 20, 6, 4
_STEPS = 60_000
"""The steps that the code of one file may take."""


def suggest(source: Source) -> UnsupportedError | None:
    """The refusal of bare weights with the source that fits them, if one does."""
    try:
        saved = find_saved(source)
    except RebuildError:
        return None
    texts = dict(_sources_near(source.path))
    words = {os.fsencode(name.partition(".")[0]) for name in saved.names}
    words = {b"Sequential" if word.isdigit() else word for word in words}
    likely = [path for path, text in texts.items() if all(word in text for word in words) and b"nn" in text]
    fits = [
        (path, names[0]) for path in likely[:_MOST_TRIED] if (names := _fitting(path, saved, Rank.FORWARD))
    ]
    if not fits:
        return None
    path, name = fits[0]
    found = listed_with_and(f"{cls} in {_shown(file)}" for file, cls in fits)
    found += " fits them" if len(fits) == 1 else " fit them"
    users = [
        file
        for file, text in texts.items()
        if os.fsencode(name) in text and re.search(rb"def \w*(act|move)", text)
    ]
    users.sort(key=lambda file: (file != path, file.parent != path.parent))
    if agent := next((file for file in users[: _MOST_TRIED // 2] if _fitting(file, saved, Rank.AGENT)), None):
        found, path = found + f", and {_shown(agent)} acts with {'it' if len(fits) == 1 else name}", agent
    advice = f"If they were trained with that code, pass --source {_shown(path)}. Nothing in it is run."
    return UnsupportedError(f"{source.path} holds only weights. {found}.", Advice(advice, Remedy.DESCRIPTOR))


def _shown(path: Path) -> str:
    with contextlib.suppress(ValueError):  # It may be on another drive.
        return os.path.relpath(path)
    return str(path)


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


def _fitting(path: Path, saved: Saved, rank: Rank) -> Sequence[str]:
    """The classes of this rank that the file defines, and that fit the weights or hold a network that does."""
    found = []
    with contextlib.suppress(RebuildError, OSError, RecursionError, TooManyWays), limits.metered():
        context = choosing.open_source(saved, Options(source=path), with_neighbours=False)
        context.steps = limits.SOURCE_STEPS_IN_ALL - _STEPS
        subjects = choosing.subjects_in(context, saved, "")

        def fits(subject: Subject, way: Way) -> bool:
            run = Pass(context, way, saved)
            with contextlib.suppress(Raised, Stopped):
                owner = run.build(subject)
                is_whole = rank == Rank.FORWARD and getattr(owner, "is_module", False)
                return (run.give_weights(owner) if is_whole else run.nearest_misfit()) is None
            return False

        for subject in {x.owner: x for x in subjects if x.rank == rank and not x.is_imported}.values():
            if any(is_fit for _, is_fit in explore(lambda way, x=subject: fits(x, way))):  # type: ignore[misc]
                found.append(subject.owner)
    return found
