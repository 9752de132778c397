"""RL Zoo's layout of a run, and what its config.yml says of normalising and of wrappers."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from rebuild.containers.records import describe
from rebuild.readers.baselines import stacking
from rebuild.readers.baselines.locating import ZOO_MARKS, Place

_LARGEST_CONFIG = 1 << 16
_WRAPPERS = {"env_wrapper": "environment", "vec_env_wrapper": "vectorised environment"}
_TAG = b"!!python/object/apply:collections.OrderedDict"


def env_folder(place: Place) -> str | None:
    """The `<env>/` folder of the run that this model is part of."""
    own = f"{place.folder}{place.stem}/"
    if any(own + name in place.around for name in ("vecnormalize.pkl", "config.yml")):
        return own
    if place.stem != "best_model" and not re.fullmatch(r"rl_model_\d+_steps", place.stem):
        return None
    runs = [folder for folder in place.subfolders() if _is_env_folder(place, folder)]
    return runs[0] if len(runs) == 1 else None


def _is_env_folder(place: Place, folder: str) -> bool:
    names = (f"{folder[:-1]}.zip", *(folder + mark for mark in ZOO_MARKS))
    return any(name in place.around for name in names)


class RunConfig:
    """The hyperparameters of the run, with every scalar as text. There are none if it is not RL Zoo's."""

    def __init__(self, place: Place) -> None:
        self._settings: dict[str, Any] = {}
        self.damage: list[str] = []
        """A note, if the file is not whole."""
        folders = [folder for folder in (env_folder(place), place.folder) if folder is not None]
        folder = next((folder for folder in folders if f"{folder}config.yml" in place.around), None)
        if folder is None:
            return
        text = place.around.read(f"{folder}config.yml")
        settings, is_whole = _parse(text)
        is_whole &= "policy" in settings
        # Beside the model, a file of this name may be the user's own.
        is_zoos = folder != place.folder or f"{folder}args.yml" in place.around or _TAG in text
        if not (is_zoos or "n_timesteps" in settings):
            return
        self._settings = settings
        if not is_whole:
            self.damage.append(
                f"RL Zoo's {folder.removeprefix(place.folder)}config.yml is damaged or incomplete, so it may "
                "not show that the run normalised observations, stacked frames or used wrappers. Check those."
            )

    @property
    def normalises(self) -> bool:
        setting = self._settings.get("normalize", "false")
        if isinstance(setting, dict):
            setting = setting.get("norm_obs", "true")
        return isinstance(setting, str) and not re.search(
            r"^(false|no|null|~)?$|norm_obs\W*false", setting.lower()
        )

    def wrapper_notes(self, is_stacked: bool) -> Iterator[str]:
        for key, kind in _WRAPPERS.items():
            wrappers = self._settings.get(key) or []
            names = [_wrapper(it) for it in (wrappers if isinstance(wrappers, list) else [wrappers])]
            if names and names != ["null"]:
                yield f"RL Zoo's config.yml wraps the {kind} in {', '.join(names)}. No wrapper is built in."
        if (
            isinstance(frames := self._settings.get("frame_stack"), str)
            and frames.isdecimal()
            and not is_stacked
        ):
            yield f"RL Zoo's config.yml has frame_stack {frames}. Build it in with {stacking.flags(frames)}."


def _parse(text: bytes) -> tuple[dict[str, Any], bool]:
    """The settings that can be read, and whether those are all."""
    import yaml

    # BaseLoader ignores tags, and so builds nothing but text, lists and dicts.
    with contextlib.suppress(yaml.YAMLError, RecursionError, ValueError):
        match yaml.load(text, yaml.BaseLoader) if len(text) <= _LARGEST_CONFIG else None:
            case [[*entries]]:  # An OrderedDict, as RL Zoo dumps it.
                pairs = [
                    it for it in entries if isinstance(it, list) and len(it) == 2 and isinstance(it[0], str)
                ]
                return dict(pairs), len(pairs) == len(entries)
            case dict(plain):
                return plain, True
    return {}, False


def _wrapper(entry: Any) -> str:
    if isinstance(entry, dict):
        return ", ".join(f"{name} with {describe(settings)}" for name, settings in entry.items())
    return entry if isinstance(entry, str) else describe(entry)
