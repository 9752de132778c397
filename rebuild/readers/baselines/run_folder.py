"""Chooses a model's VecNormalize statistics, from the options and from the files around it."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from rebuild.containers.archive import read_file
from rebuild.errors import OptionError
from rebuild.options import Options
from rebuild.readers.baselines import nearby, stacking, vecnormalize, zoo
from rebuild.readers.baselines.evidence import MISSED, REPRODUCED, Evidence
from rebuild.readers.baselines.locating import Place
from rebuild.readers.baselines.saved import Saved
from rebuild.readers.baselines.vecnormalize import VecNormalize
from rebuild.readers.common.notes import Notes

_CHECKPOINT = re.compile(r"(.*)_(\d+_steps)")
_MOST_NEARBY_FOLDERS = 50
_CHOOSE = (
    "Pass --vecnormalize {} if they were saved with this model, or --no-vecnormalize if its observations "
    "were not normalised."
)


def find_vecnormalize(place: Place, saved: Saved, options: Options, notes: Notes) -> VecNormalize | None:
    """The statistics to build in. Refuses wherever it cannot be sure whether there should be some."""
    config, evidence = zoo.RunConfig(place), Evidence(saved)
    notes.specific += config.wrapper_notes(is_stacked=bool(options.frame_stack))
    chosen = _choose(place, evidence, config.normalises or evidence.used, options, notes)
    notes.specific += config.damage
    return chosen


def read_given(path: Path) -> VecNormalize:
    return vecnormalize.parse(
        read_file(path, advice="Give the file that `VecNormalize.save()` wrote."), str(path)
    )


def _choose(
    place: Place, evidence: Evidence, used: bool | None, options: Options, notes: Notes
) -> VecNormalize | None:
    if options.vecnormalize is not None:
        given = read_given(Path(options.vecnormalize))
        _note_better(place, evidence, given, notes)
        evidence.check(given, notes)
        return given
    if options.no_vecnormalize:
        if used:
            notes.specific.append(
                "Training ran under VecNormalize, but --no-vecnormalize was given: unless it normalised only "
                "rewards, you must normalise each observation yourself."
            )
        return None
    if used is not False and (name := _by_layout(place, notes)):
        return vecnormalize.parse(place.around.read(name), place.shown(name))
    if used:
        _refuse_forgotten(place, evidence)
    _look_around(place, evidence, notes)
    if used is None:
        evidence.note_unknown(notes, "extract again with --vecnormalize FILE.")
    return None


def _note_better(place: Place, evidence: Evidence, given: VecNormalize, notes: Notes) -> None:
    if not MISSED < evidence.error(given) < math.inf:
        return
    beside = nearby.candidates(place.around, [place.folder], evidence)
    if better := [it.name.rpartition("/")[2] for it in beside if it.normalises and it.error <= REPRODUCED]:
        notes.specific.append(
            f"The given VecNormalize may be the wrong one: {better[0]}, beside the model, reproduces the "
            "last observation that the model saw, and the given one does not."
        )


def _by_layout(place: Place, notes: Notes) -> str | None:
    """The statistics file that can only belong to this model."""
    if step := _CHECKPOINT.fullmatch(place.stem):
        name = f"{step[1]}_vecnormalize_{step[2]}.pkl"
        if place.folder + name in place.around:
            notes.specific.append(
                f"Found {name}, which CheckpointCallback saved at the same step, and used it."
            )
            return place.folder + name
    run = zoo.env_folder(place)
    if run is None or f"{run}vecnormalize.pkl" not in place.around:
        return None
    notes.specific.append(f"Found RL Zoo's {run.removeprefix(place.folder)}vecnormalize.pkl, and used it.")
    if run != f"{place.folder}{place.stem}/":
        notes.specific.append(
            "RL Zoo keeps one VecNormalize file for a whole run, so its statistics may be from a later step "
            "than this model. RL Zoo itself runs the model with them."
        )
    return f"{run}vecnormalize.pkl"


def _refuse_forgotten(place: Place, evidence: Evidence) -> NoReturn:
    folders = [place.folder, *place.subfolders()[:_MOST_NEARBY_FOLDERS]]
    found = nearby.candidates(place.around, folders, evidence) + _above(place, evidence)
    found = nearby.ranked(
        (it for it in found if (it.fits or it.matches_raw) and not it.is_contradicted), evidence
    )
    problem = f"{evidence.saved.label} was trained under VecNormalize, and does not hold its statistics."
    advice = (
        "Pass --vecnormalize with the file that `VecNormalize.save()` wrote. --no-vecnormalize is right only "
        "if it normalised rewards alone, or if you will normalise each observation yourself."
    )
    if found and not found[0].fits:
        advice = (
            f"Frames were stacked or reshaped after normalising. If they were stacked, pass --vecnormalize "
            f"{found[0].shown} {stacking.flags(evidence.frames or 'N')}. Else pass --no-vecnormalize, and "
            "normalise each frame yourself."
        )
    raise OptionError(f"{problem} Nearby: {nearby.listed(found, evidence)}." if found else problem, advice)


def _look_around(place: Place, evidence: Evidence, notes: Notes) -> None:
    """For a model that does not show a need for statistics: refuse it if some seem to be its own."""
    label = evidence.saved.label
    zoo_like = [folder for folder in place.subfolders() if f"{folder}args.yml" in place.around]
    own = [place.folder + place.name] if place.name.endswith("/") else []
    folders = [place.folder, *own, *zoo_like[:_MOST_NEARBY_FOLDERS]]
    beside = [it for it in nearby.candidates(place.around, folders, evidence) if it.normalises and it.fits]
    # Callbacks write into a folder of their own. But what lies one up may as well be another run's.
    above = [it for it in _above(place, evidence) if it.normalises and it.fits]
    if found := nearby.ranked(beside + [it for it in above if evidence.supports(it.error)], evidence):
        raise OptionError(
            f"{label} may need VecNormalize statistics that lie near it: {nearby.listed(found, evidence)}.",
            _CHOOSE.format(found[0].shown),
        )
    if place.members is not place.around and not own and (inside := nearby.names_in(place.members, "")):
        problem = f"{label} holds {inside[0]}, with VecNormalize statistics that the model may need."
        raise OptionError(problem, "Unpack it. " + _CHOOSE.format("FILE"))
    if above:
        # Without their folder, so that the bundle does not depend on where the run lies.
        names = nearby.listed([replace(it, shown=it.name.rpartition("/")[2]) for it in above], evidence)
        notes.specific.append(
            f"One folder up lie VecNormalize statistics that fit: {names}. Nothing in the checkpoint speaks "
            "for them, so none is built in. If they are this run's, extract again with --vecnormalize."
        )


def _above(place: Place, evidence: Evidence) -> list[nearby.Candidate]:
    archive, folder = place.above
    return nearby.candidates(archive, [folder], evidence)
