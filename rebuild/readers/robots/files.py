"""The files that lie around a checkpoint: its library's config, and the settings of its environment."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from rebuild.containers import pickles
from rebuild.containers.archive import Archive, Folder, read_file
from rebuild.containers.kinds import file_kind
from rebuild.errors import CheckpointError, OptionError
from rebuild.options import StrPath
from rebuild.readers.common.notes import Notes
from rebuild.readers.robots import clips
from rebuild.readers.robots.config import OWN_CONFIG, Config
from rebuild.readers.robots.locating import Found

_CONFIGS = ("params/agent.yaml", "agent.yaml", "cfgs.pkl", "config.yaml")
RESTORE = "Copy the run's own {} again."


class SideFiles:
    def __init__(self, places: list[tuple[Archive, str]], notes: Notes) -> None:
        """`places` are the folders in which the run's files may be, nearest first."""
        self._places, self._notes = places, notes
        self.config = Config()
        self.whole_config: Any = None
        self.damaged: list[str] = []
        """The names of the side files that could not be read."""

    def has(self, *names: str) -> bool:
        return any(folder + name in archive for archive, folder in self._places for name in names)

    def _read(self, *names: str) -> tuple[bytes, str]:
        """The data and the label of the nearest file with one of these names."""
        places = ((archive, folder + name) for archive, folder in self._places for name in names)
        archive, path = next((archive, path) for archive, path in places if path in archive)
        return archive.read(path), str(Path(archive.label, path))

    def side_file(self, name: str, kinds: tuple[type, ...] = (dict,), holds_clips: bool = False) -> Any:
        """What a file holds that a run can do without. None if it is missing or damaged."""
        if not self.has(f"params/{name}", name):
            return None
        data = b""
        try:
            data, label = self._read(f"params/{name}", name)
            values = _parse(data, label) or {}
        except CheckpointError:
            values = None
        if isinstance(values, kinds):
            return values
        self.damaged.append(name)
        problem = f"{name} is damaged, or past a limit, and was not read."
        if holds_clips or re.search(rb"(?m)^ *(%b):" % clips.NAME.encode(), data):
            seen = f"{problem} The export lacks any clip of the observation or the action that it sets."
            self._notes.doubt("config", seen, RESTORE.format(name))
        else:
            self._notes.specific.append(problem)
        return None

    @property
    def has_env(self) -> bool:
        """Whether Isaac Lab or mjlab wrote this run's folder."""
        return self.has("params/env.yaml", "env.yaml")

    @cached_property
    def env(self) -> Config:
        """Isaac Lab's or mjlab's settings of the environment. Hydra's config has them beside the agent's."""
        whole = self.whole_config
        if not self.has_env and isinstance(whole, dict) and whole.get("agent") is self.config.values:
            return Config(whole, self.config.file).section("env")
        return Config(self.side_file("env.yaml") or {}, "env.yaml", advice=RESTORE.format("env.yaml"))

    @cached_property
    def deploy(self) -> Config:
        """unitree_rl_lab's record of the controller."""
        return Config(
            self.side_file("deploy.yaml") or {}, "deploy.yaml", advice=RESTORE.format("deploy.yaml")
        )

    @cached_property
    def genesis(self) -> list[Config]:
        """Genesis's settings of the task: those of the environment, of the observation, and any others."""
        parts, name = self.whole_config, self.config.file
        if not isinstance(parts, list | tuple):
            name = "cfgs.pkl"
            parts = self.side_file(name, (list, tuple, dict), holds_clips=True)
        if isinstance(parts, dict):  # Some scripts save the parts by name.
            parts = [parts] if "algorithm" in parts else parts.values()
        sections = (part for part in parts or () if isinstance(part, dict))
        return [Config(section, name) for section in sections if "algorithm" not in section]


class Files(SideFiles):
    """A checkpoint's side files, and its library's config."""

    def __init__(self, found: Found, given: StrPath | None, keys: Sequence[str], notes: Notes) -> None:
        """`keys` are at the top of this library's config, and of no other's. It must have the first."""
        super().__init__([(found.archive, folder) for folder in found.folders], notes)
        if given is None:
            self.config, self.whole_config = self._find_config(found.library, keys)
            return
        path = Path(given)
        self.whole_config = _parse(read_file(path, advice=OWN_CONFIG), str(path))
        if (own := _part_with(keys[0], self.whole_config)) is None:
            raise OptionError(f"{path} is no config of {found.library}: it lacks `{keys[0]}`.", OWN_CONFIG)
        self._places.append((Folder(path.parent, found.source), ""))
        self.config = Config(own, path.name)

    def _find_config(self, library: str, keys: Sequence[str]) -> tuple[Config, Any]:
        """The library's own part of the config, and the whole file."""
        for name in _CONFIGS:
            if not self.has(name):
                continue
            whole = _parse(*self._read(name))
            if (own := _part_with(keys[0], whole)) is not None:
                return Config(own, PurePosixPath(name).name), whole
            # Many programs write a config.yaml.
            if name != "config.yaml" or any(_part_with(key, whole) for key in keys):
                raise CheckpointError(f"{name} is no config of {library}: it lacks `{keys[0]}`.", OWN_CONFIG)
        return Config(), None


def _parse(data: bytes, label: str) -> Any:
    if file_kind(data) == "pickle" or label.endswith(".pkl"):
        return pickles.loads(data, label)
    from rebuild.containers import yamls

    return yamls.loads(data, label)


def _part_with(key: str, whole: Any) -> dict[Any, Any] | None:
    """The part of a config that has `key`. Genesis saves a list, and Hydra and some scripts name parts."""
    parts = whole if isinstance(whole, list | tuple) else [whole]
    if isinstance(whole, dict):
        parts = [whole, *map(whole.get, ("train", "agent", "train_cfg"))]
    return next((part for part in parts if isinstance(part, dict) and key in part), None)
