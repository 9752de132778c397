"""Finds a model's VecNormalize file. Not by the reader's search, whose mistake would then go unseen."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rebuild.errors import CheckpointError
from rebuild.live.baselines.load import load_vecnormalize
from rebuild.readers.baselines import nearby
from rebuild.readers.baselines.evidence import Evidence
from rebuild.readers.baselines.locating import Place
from rebuild.readers.baselines.vecnormalize import looks_like_vecnormalize


def nearby_normalisers(place: Place) -> Iterator[tuple[Path, Any]]:
    """Each VecNormalize that may be this model's, as the library loads it. No other pickle is loaded."""
    for name in _candidates(place):
        file = Path(place.shown(name))
        yield file, load_vecnormalize(place.around.read(name), file)


def likeliest(place: Place, evidence: Evidence) -> str:
    """A further sentence, if the saved observation speaks for one of the files beside the model."""
    best = nearby.ranked(nearby.candidates(place.around, [place.folder], evidence), evidence)[:1]
    is_supported = best and evidence.supports(best[0].error)
    return f" The likeliest is {nearby.listed(best, evidence)}." if is_supported else ""


def normalisers_above(place: Place, evidence: Evidence) -> tuple[list[tuple[Path, Any]], str]:
    """The VecNormalize one folder up that the saved observation speaks for, if any, and a sentence that
    names all that fit. Other runs' files lie there too, so fitting is not enough."""
    archive, folder = place.above
    candidates = nearby.candidates(archive, [folder], evidence)
    found = nearby.ranked((file for file in candidates if file.normalises and file.fits), evidence)
    own = []
    if found and evidence.supports(found[0].error):
        path = Path(found[0].shown)
        own.append((path, load_vecnormalize(archive.read(found[0].name), path)))
    return own, f"One folder up lie statistics that fit: {nearby.listed(found, evidence)}." if found else ""


def _candidates(place: Place) -> list[str]:
    around, folder = place.around, place.folder

    def holds_statistics(name: str) -> bool:
        with contextlib.suppress(OSError, CheckpointError):
            return name in around and looks_like_vecnormalize(around.head(name))
        return False

    same_step = re.sub(r"_(\d+_steps)$", r"_vecnormalize_\1.pkl", place.stem)
    for own in (folder + same_step, f"{folder}{place.stem}/vecnormalize.pkl"):
        if holds_statistics(own):
            return [own]
    beside = around.children(folder)
    inside = around.children(folder + place.name) if place.name.endswith("/") else []
    # RL Zoo keeps one file for all the models of a run.
    zoo = [
        f"{name}vecnormalize.pkl"
        for name in beside
        if name.endswith("/") and (f"{name}args.yml" in around or f"{name}config.yml" in around)
    ]
    return sorted(filter(holds_statistics, {*beside, *inside, *zoo}))
