"""What the files around a model say of it: its VecNormalize statistics, and RL Zoo's record of wrappers."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rebuild.containers.archive import read_file
from rebuild.containers.records import describe
from rebuild.errors import OptionError, RebuildError
from rebuild.readers.baselines import vecnormalize
from rebuild.readers.baselines.locating import ZOO_MARKS, Place
from rebuild.readers.baselines.saved import Saved
from rebuild.readers.baselines.vecnormalize import VecNormalize
from rebuild.readers.options import Options
from rebuild.readers.report import Report

_CHECKPOINT = re.compile(r"(.*)_(\d+_steps)")
_NOT_PICKLES = re.compile(
    r"\.(zip|pth?|npz|npy|csv|json|txt|md|py|ya?ml|png|jpg|gif|mp4|log|onnx)$", re.IGNORECASE
)
_MOST_NEARBY_FOLDERS = 50
_MOST_LISTED = 3
_LARGEST_CONFIG = 1 << 16
_CHOOSE = (
    "Pass --vecnormalize {} if they were saved with this model, or --no-vecnormalize if its observations "
    "were not normalised."
)


def survey(place: Place, saved: Saved, options: Options, report: Report) -> VecNormalize | None:
    """The statistics to build in. Refuses wherever it cannot be sure whether there should be some."""
    config = _zoo_config(place)
    report.notes += _wrapper_notes(config)
    used = True if _config_normalises(config) else saved.used_vecnormalize
    if options.vecnormalize is not None:
        if used is False:
            report.notes.append("--vecnormalize was given, but the checkpoint was last trained without it.")
        path = Path(options.vecnormalize)
        pickled = read_file(path, advice="Give the file that `VecNormalize.save()` wrote.")
        return vecnormalize.parse(pickled, str(path))
    if options.no_vecnormalize:
        if used:
            report.notes.append(
                "Training ran under VecNormalize, but --no-vecnormalize was given: unless it normalised only "
                "rewards, you must normalise each observation yourself."
            )
        return None
    if used is not False and (name := _by_layout(place, report)):
        return vecnormalize.parse(place.around.read(name), place.shown(name))
    _refuse_if_forgotten(place, saved, used)
    if used is None:
        kind = "An off-policy checkpoint" if saved.is_off_policy else "This checkpoint"
        report.notes.append(
            f"{kind} cannot show whether VecNormalize was used, and none is built in. If it was used, "
            "extract again with --vecnormalize FILE."
        )
    return None


def _by_layout(place: Place, report: Report) -> str | None:
    """The statistics file that can only belong to this model."""
    if step := _CHECKPOINT.fullmatch(place.stem):
        name = f"{step[1]}_vecnormalize_{step[2]}.pkl"
        if place.folder + name in place.around:
            report.notes.append(
                f"Found {name}, which CheckpointCallback saved at the same step, and used it."
            )
            return place.folder + name
    zoo = _zoo_folder(place)
    if zoo is None or f"{zoo}vecnormalize.pkl" not in place.around:
        return None
    report.notes.append(f"Found RL Zoo's {zoo.removeprefix(place.folder)}vecnormalize.pkl, and used it.")
    if zoo != f"{place.folder}{place.stem}/":
        report.notes.append(
            "RL Zoo keeps one VecNormalize file for a whole run, so its statistics may be from a later step "
            "than this model. RL Zoo itself runs the model with them."
        )
    return f"{zoo}vecnormalize.pkl"


def _zoo_folder(place: Place) -> str | None:
    """The `<env>/` folder of the RL Zoo run that this model is part of."""
    own = f"{place.folder}{place.stem}/"
    if any(own + name in place.around for name in ("vecnormalize.pkl", "config.yml")):
        return own
    if place.stem != "best_model" and not re.fullmatch(r"rl_model_\d+_steps", place.stem):
        return None
    runs = [folder for folder in _subfolders(place) if _is_zoo_folder(place, folder)]
    return runs[0] if len(runs) == 1 else None


def _is_zoo_folder(place: Place, folder: str) -> bool:
    names = (f"{folder[:-1]}.zip", *(folder + mark for mark in ZOO_MARKS))
    return any(name in place.around for name in names)


def _refuse_if_forgotten(place: Place, saved: Saved, used: bool | None) -> None:
    subfolders = _subfolders(place)
    if used:
        folders = [place.folder, *subfolders[:_MOST_NEARBY_FOLDERS]]
        fitting = (place.shown(name) for name, file in _files(place, folders) if not _misfit(file, saved))
        found = ", ".join(itertools.islice(fitting, _MOST_LISTED))
        likely = f" Nearby: {found}." if found else ""
        raise OptionError(
            f"{saved.label} was trained under VecNormalize, and does not hold its statistics.{likely}",
            "Pass --vecnormalize with the file that `VecNormalize.save()` wrote. --no-vecnormalize is right "
            "only if it normalised rewards alone, or if you will normalise each observation yourself.",
        )
    zoo_like = [folder for folder in subfolders if f"{folder}args.yml" in place.around]
    own = [place.folder + place.name] if place.name.endswith("/") else []
    for name, file in _files(place, [place.folder, *own, *zoo_like[:_MOST_NEARBY_FOLDERS]]):
        if file is None or (file.statistics and not _misfit(file, saved)):
            raise OptionError(
                f"{place.shown(name)} lies beside {saved.label}, and may hold the VecNormalize statistics "
                "that it needs.",
                _CHOOSE.format(place.shown(name)),
            )
    if place.members is not place.around and not own:
        for name in filter(_may_be_pickle, place.members.children()):
            if vecnormalize.looks_like_vecnormalize(place.members.head(name)):
                problem = f"{saved.label} holds {name}, with VecNormalize statistics that the model may need."
                raise OptionError(problem, "Unpack it. " + _CHOOSE.format("FILE"))


def _misfit(file: VecNormalize | None, saved: Saved) -> bool:
    return file is not None and bool(file.misfit(saved.observation_space))


def _files(place: Place, folders: list[str]) -> Iterator[tuple[str, VecNormalize | None]]:
    """The VecNormalize files in these folders, whatever their names. None stands for an unreadable one."""
    for name in (name for folder in folders for name in _children(place, folder) if _may_be_pickle(name)):
        try:
            if not vecnormalize.looks_like_vecnormalize(place.around.head(name)):
                continue
        except (RebuildError, OSError):
            continue
        try:
            yield name, vecnormalize.parse(place.around.read(name), place.shown(name))
        except RebuildError:
            yield name, None


def _may_be_pickle(name: str) -> bool:
    return not name.endswith("/") and not _NOT_PICKLES.search(name)


def _children(place: Place, folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        return place.around.children(folder)
    return []


def _subfolders(place: Place) -> list[str]:
    return [name for name in _children(place, place.folder) if name.endswith("/")]


def _zoo_config(place: Place) -> dict[str, Any]:
    """The hyperparameters in RL Zoo's config.yml, with every scalar as text. Empty if there is none."""
    names = [f"{folder}config.yml" for folder in (_zoo_folder(place), place.folder) if folder is not None]
    name = next((name for name in names if name in place.around), None)
    if name is None or len(text := place.around.read(name)) > _LARGEST_CONFIG:
        return {}
    import yaml

    # BaseLoader ignores tags, and so builds nothing but text, lists and dicts.
    with contextlib.suppress(yaml.YAMLError, RecursionError, ValueError, TypeError):
        match yaml.load(text, yaml.BaseLoader):
            case [[*pairs]]:  # An OrderedDict, as RL Zoo dumps it.
                return dict(pairs)
            case {"policy": _, "n_timesteps": _} as plain:
                return dict(plain)
    return {}


def _config_normalises(config: dict[str, Any]) -> bool:
    setting = config.get("normalize", "false")
    if isinstance(setting, dict):
        setting = setting.get("norm_obs", "true")
    return isinstance(setting, str) and not re.search(
        r"^(false|no|null|~)?$|norm_obs\W*false", setting.lower()
    )


def _wrapper_notes(config: dict[str, Any]) -> Iterator[str]:
    for key, kind in (("env_wrapper", "environment"), ("vec_env_wrapper", "vectorised environment")):
        wrappers = config.get(key) or []
        names = [_wrapper(wrapper) for wrapper in (wrappers if isinstance(wrappers, list) else [wrappers])]
        if names and names != ["null"]:
            yield f"RL Zoo's config.yml wraps the {kind} in {', '.join(names)}. No wrapper is built in."
    if isinstance(frames := config.get("frame_stack"), str) and frames.isdecimal():
        yield f"RL Zoo's config.yml has frame_stack {frames}: stack the last {frames} observations yourself."


def _wrapper(entry: Any) -> str:
    if isinstance(entry, dict):
        return ", ".join(f"{name} with {describe(settings)}" for name, settings in entry.items())
    return entry if isinstance(entry, str) else describe(entry)
