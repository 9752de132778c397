"""Finds a model's VecNormalize file. Not by the reader's search, whose mistake would then go unseen."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rebuild.errors import CheckpointError
from rebuild.readers.baselines.locating import Place
from rebuild.readers.baselines.vecnormalize import looks_like_vecnormalize
from rebuild.tracing.loading import load_vecnormalize


def trained_with_normaliser(place: Place) -> bool | None:
    """None if the checkpoint cannot show it. An off-policy model keeps a raw observation in any case."""
    data = json.loads(place.members.read(place.prefix + "data"))
    if "buffer_size" in data or "_last_original_obs" not in data:
        return None
    return True if data["_last_original_obs"] is not None else False if data.get("num_timesteps") else None


def nearby_normalisers(place: Place) -> Iterator[tuple[Path, Any]]:
    """Each VecNormalize that may be this model's, as the library loads it. No other pickle is loaded."""
    for name in _candidates(place):
        file = Path(place.shown(name))
        yield file, load_vecnormalize(place.around.read(name), file)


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
