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
_CHOOSE_ANY = "Pass --vecnormalize FILE if training ran under one, or --no-vecnormalize if it did not."


def find_vecnormalize(place: Place, saved: Saved, options: Options, notes: Notes) -> VecNormalize | None:
    """The statistics to build in. Refuses wherever it cannot be sure whether there should be some."""
    config, evidence = zoo.RunConfig(place), Evidence(saved)
    config.check(options, notes)
    used = config.normalises or evidence.used
    is_undecided = evidence.is_undecided and not (config.is_whole or options.no_vecnormalize)
    chosen = _choose(place, evidence, used, is_undecided, options, notes)
    notes.not_seen = saved.not_seen(is_undecided and chosen is None)
    return chosen


def read_given(path: Path) -> VecNormalize:
    data = read_file(path, advice="Give the file that `VecNormalize.save()` wrote.")
    return vecnormalize.parse(data, str(path))


def _choose(
    place: Place, evidence: Evidence, used: bool | None, is_undecided: bool, options: Options, notes: Notes
) -> VecNormalize | None:
    if options.vecnormalize is not None:
        given = read_given(Path(options.vecnormalize))
        _check(place, evidence, given, notes)
        return given
    if options.no_vecnormalize:
        if used:
            notes.specific.append(
                "Training ran under VecNormalize, but --no-vecnormalize was given: unless it normalised only "
                "rewards, you must normalise each observation yourself."
            )
        return None
    if used is not False:
        found = _checkpoint_statistics(place, evidence, notes) or _zoo_statistics(place, evidence, notes)
        if found:
            return found
    if used:
        _refuse_forgotten(place, evidence)
    _check_nearby(place, evidence, is_undecided, notes)
    if is_undecided:
        evidence.doubt_if_shrunk(notes, _CHOOSE_ANY)
    return None


def _check(place: Place, evidence: Evidence, file: VecNormalize, notes: Notes) -> None:
    """Check statistics against the zip, or against a file nearby that is shown to be the model's own."""
    is_unproven = file.statistics and evidence.used is not False and evidence.error(file) > REPRODUCED
    for other in nearby.ranked(_all_nearby(place, evidence) if is_unproven else [], evidence):
        if other.file is None or not other.normalises or other.is_contradicted:
            continue
        distance = file.distance(other.file)
        if other.error <= REPRODUCED and evidence.supports(other.error):
            evidence.refuse_contradicted(file)
            # Where the right file need not reproduce the observation, another may do so by chance.
            if distance > (REPRODUCED if evidence.is_comparable else MISSED):
                _prefer(other, "reproduces the last observation that the model saw", notes)
            return
        # An observation that can judge the statistics says more than their count does.
        is_timelier = evidence.is_of_same_step(other.file) and not (
            evidence.is_comparable or evidence.is_of_same_step(file)
        )
        if distance > REPRODUCED and (is_timelier or Path(other.name).name == _same_step_name(place)):
            _prefer(other, "was saved at the same step", notes)
            break
    evidence.check(file, notes)


def _prefer(better: nearby.Candidate, sign: str, notes: Notes) -> None:
    notes.doubt(
        "statistics",
        f"{Path(better.name).name}, near the model, {sign}. The chosen VecNormalize has other statistics, so "
        "it is from another run or step.",
        f"Pass --vecnormalize {better.shown}.",
    )


def _same_step_name(place: Place) -> str:
    """What CheckpointCallback would call this model's statistics. Empty if it did not name the model."""
    step = _CHECKPOINT.fullmatch(place.stem)
    return f"{step[1]}_vecnormalize_{step[2]}.pkl" if step else ""


def _read_found(place: Place, name: str) -> VecNormalize:
    return vecnormalize.parse(place.around.read(name), place.shown(name))


def _checkpoint_statistics(place: Place, evidence: Evidence, notes: Notes) -> VecNormalize | None:
    """The file that CheckpointCallback saved with this model."""
    name = _same_step_name(place)
    if not name or place.folder + name not in place.around:
        return None
    notes.specific.append(f"Found {name}, which CheckpointCallback saved at the same step, and used it.")
    file = _read_found(place, place.folder + name)
    evidence.check(file, notes)
    return file


def _zoo_statistics(place: Place, evidence: Evidence, notes: Notes) -> VecNormalize | None:
    run = zoo.env_folder(place)
    if run is None or f"{run}vecnormalize.pkl" not in place.around:
        return None
    notes.specific.append(f"Found RL Zoo's {run.removeprefix(place.folder)}vecnormalize.pkl, and used it.")
    file = _read_found(place, f"{run}vecnormalize.pkl")
    if run == f"{place.folder}{place.stem}/":
        _check(place, evidence, file, notes)
    else:
        evidence.refuse_contradicted(file)
        notes.specific.append(
            "RL Zoo keeps one VecNormalize file for a whole run, so its statistics may be from a later step "
            "than this model. RL Zoo itself runs the model with them."
        )
    return file


def _refuse_forgotten(place: Place, evidence: Evidence) -> NoReturn:
    fitting = (file for file in _all_nearby(place, evidence) if file.fits or file.matches_raw)
    found = nearby.ranked((file for file in fitting if not file.is_contradicted), evidence)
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


def _check_nearby(place: Place, evidence: Evidence, is_undecided: bool, notes: Notes) -> None:
    """For a model that does not show a need for statistics: refuse it if some seem to be its own."""
    label = evidence.saved.label
    zoo_like = [folder for folder in place.subfolders() if f"{folder}args.yml" in place.around]
    own = [place.folder + place.name] if place.name.endswith("/") else []
    folders = [place.folder, *own, *zoo_like[:_MOST_NEARBY_FOLDERS]]
    beside = nearby.candidates(place.around, folders, evidence)
    beside = [file for file in beside if file.normalises and file.fits]
    # Callbacks write into a folder of their own. But what lies one up may as well be another run's.
    above = [file for file in _above(place, evidence) if file.normalises and file.fits]
    if found := nearby.ranked(beside + [file for file in above if evidence.supports(file.error)], evidence):
        raise OptionError(
            f"{label} may need VecNormalize statistics that lie near it: {nearby.listed(found, evidence)}.",
            _CHOOSE.format(found[0].shown),
        )
    if place.members is not place.around and not own and (inside := nearby.names_in(place.members, "")):
        problem = f"{label} holds {inside[0]}, with VecNormalize statistics that the model may need."
        raise OptionError(problem, "Unpack it. " + _CHOOSE.format("FILE"))
    if not (above and is_undecided):
        return
    # Without their folder, so that the bundle does not depend on where the run lies.
    names = nearby.listed([replace(file, shown=Path(file.name).name) for file in above], evidence)
    seen = f"One folder up lie VecNormalize statistics that fit, and are not built in: {names}."
    if untested := [file for file in above if file.error == math.inf and not file.is_contradicted]:
        seen += " The checkpoint cannot show whether they are this run's."
        notes.doubt("statistics", seen, _CHOOSE.format(untested[0].shown))
    else:
        notes.specific.append(f"{seen} The observation that the model saved speaks against them.")


def _all_nearby(place: Place, evidence: Evidence) -> list[nearby.Candidate]:
    folders = [place.folder, *place.subfolders()[:_MOST_NEARBY_FOLDERS]]
    return nearby.candidates(place.around, folders, evidence) + _above(place, evidence)


def _above(place: Place, evidence: Evidence) -> list[nearby.Candidate]:
    archive, folder = place.above
    return nearby.candidates(archive, [folder], evidence)
