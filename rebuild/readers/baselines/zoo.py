"""RL Zoo's layout of a run, and what its config.yml says of normalising and of wrappers."""

import contextlib
import re
from typing import Any, NamedTuple

from rebuild.containers.records import Global, describe, is_call
from rebuild.errors import CheckpointError
from rebuild.options import Options
from rebuild.readers.baselines import known_wrappers, stacking
from rebuild.readers.baselines.locating import ZOO_MARKS, Place
from rebuild.readers.common.notes import Notes

_WRAPPERS = {"env_wrapper": "environment", "vec_env_wrapper": "vectorised environment"}
_TAG = b"!!python/object/apply:collections.OrderedDict"
_BUILD_IN = (
    "Load the model into its environment in Python: rebuild.extract(model, env=model.get_env()) builds in "
    "the wrappers that it knows. Or do their work around the export, or with --action-scale and "
    "--action-offset, and accept this."
)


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


class _Wrapper(NamedTuple):
    module: str
    name: str
    """The class's name. Empty for an entry that names no class."""
    settings: Any

    def __str__(self) -> str:
        name = f"{self.module}.{self.name}".strip(".")
        return " with ".join(filter(None, [name, describe(self.settings) if self.settings else ""]))

    @property
    def is_vecnormalize(self) -> bool:
        return known_wrappers.is_vecnormalize(self.module, self.name)


class RunConfig:
    """The hyperparameters of the run. There are none if it is not RL Zoo's."""

    def __init__(self, place: Place) -> None:
        self._settings: dict[Any, Any] = {}
        self._name = ""
        self.is_whole = False
        """Whether there is a config, which can be trusted for what it does not name too."""
        folders = [folder for folder in (env_folder(place), place.folder) if folder is not None]
        folder = next((folder for folder in folders if f"{folder}config.yml" in place.around), None)
        if folder is None:
            return
        text = place.around.read(f"{folder}config.yml")
        settings = _parse(text)
        # Beside the model, a file of this name may be the user's own.
        is_zoos = folder != place.folder or f"{folder}args.yml" in place.around or _TAG in text
        if is_zoos or "n_timesteps" in settings:
            self._settings, self._name = settings, f"{folder.removeprefix(place.folder)}config.yml"
            self.is_whole = bool(settings.get("policy"))

    @property
    def normalises(self) -> bool:
        return self._normalisers > 0

    def check(self, options: Options, notes: Notes) -> None:
        """Doubt whatever the config shows of a step that the export lacks."""
        if self._name and not self.is_whole:
            notes.doubt(
                "config",
                f"RL Zoo's {self._name} is damaged or incomplete, so it may not show that the run normalised "
                "observations, stacked frames or used wrappers.",
                "Copy that file again from the run.",
            )
        for key, kind in _WRAPPERS.items():
            for wrapper in self._wrappers(key):
                self._check_wrapper(wrapper, kind, options, notes)
        self._check_frames(options, notes)

    def _check_wrapper(self, wrapper: _Wrapper, kind: str, options: Options, notes: Notes) -> None:
        # One VecNormalize is built in, as that of `normalize` is.
        if known_wrappers.passes_on(wrapper.module, wrapper.name) or (
            wrapper.is_vecnormalize and self._normalisers < 2
        ):
            return
        wraps = f"RL Zoo's config.yml wraps the {kind} in {wrapper}"
        if not known_wrappers.reshapes(wrapper.module, wrapper.name):
            seen = f"{wraps}, which may change observations or actions, and is not built in."
            notes.doubt("wrappers", seen, _BUILD_IN)
        elif not (options.frame_stack and wrapper.name.lower() == str(options.stacked_by).lower()):
            notes.specific.append(f"{wraps}. The export takes the observation as it is after that wrapper.")

    def _check_frames(self, options: Options, notes: Notes) -> None:
        frames = self._settings.get("frame_stack")
        if not isinstance(frames, int) or frames < 2:
            return
        has, flags = f"RL Zoo's config.yml has frame_stack {frames}", stacking.flags(frames)
        if not options.frame_stack:
            notes.specific.append(f"{has}. Build it in with {flags}.")
        elif options.frame_stack != frames or not stacking.is_vec_frame_stack(options):
            seen = f"{has}, for VecFrameStack, and you gave {options.frame_stack} and {options.stacked_by}."
            notes.doubt("config", seen, f"Pass {flags}.")

    @property
    def _normalisers(self) -> int:
        """How many VecNormalize wrappers act on observations."""
        listed = [wrapper for wrapper in self._wrappers("vec_env_wrapper") if wrapper.is_vecnormalize]
        settings = [self._settings.get("normalize"), *(wrapper.settings or True for wrapper in listed)]
        return sum(map(_normalises_observations, settings))

    def _wrappers(self, key: str) -> list[_Wrapper]:
        """The wrappers under `key`: one or a list, each a name or class, alone or as the key of settings."""
        if (entries := self._settings.get(key)) is None:
            return []
        wrappers = []
        for entry in entries if isinstance(entries, list) else [entries]:
            for cls, settings in _as_dict(entry).items() or [(entry, None)]:
                if isinstance(cls, str | Global):
                    module, _, name = str(cls).rpartition(".")
                    wrappers.append(_Wrapper(module, name, settings))
                else:
                    wrappers.append(_Wrapper("", "", entry))
        return wrappers


def _normalises_observations(setting: Any) -> bool:
    """Whether `setting` has norm_obs on. It is a flag, VecNormalize's keywords, or Python text for those."""
    if isinstance(setting, str):
        return not re.search(r"^$|norm_obs\W*false", setting.lower())
    return bool(_as_dict(setting).get("norm_obs", True) and (setting or setting == {}))


def _parse(text: bytes) -> dict[Any, Any]:
    """The settings in a config.yml. Empty if the text is damaged."""
    from rebuild.containers import yamls

    with contextlib.suppress(CheckpointError):
        return _as_dict(yamls.loads(text, "config.yml"))
    return {}


def _as_dict(value: Any) -> dict[Any, Any]:
    """A dict or an OrderedDict, which is what RL Zoo dumps. Empty for anything else."""
    if is_call(value, "collections", "OrderedDict"):
        with contextlib.suppress(TypeError, ValueError):
            return dict(*value.args)
    return value if isinstance(value, dict) else {}
