"""Finds the one saved model in whatever the user gave: a zip, a folder, or something around them."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from rebuild import limits
from rebuild.containers.archive import Archive, Folder, Zip
from rebuild.containers.kinds import file_kind
from rebuild.containers.source import Source
from rebuild.errors import CheckpointError
from rebuild.readers.baselines.saved import VERSION_MEMBER

ZOO_MARKS = ("args.yml", "config.yml")
"""What RL Zoo writes into a run's `<env>/` folder."""

_DEEPEST_FOLDER = 4
_MOST_LISTED = 8


@dataclass(frozen=True)
class Place:
    """A saved model, and the folder that it lies in, which may itself be inside a zip."""

    members: Archive
    prefix: str
    """Where in `members` the model's own files are."""
    around: Archive
    folder: str
    """Where in `around` the model lies."""
    name: str
    outside: Archive
    """The folder that holds `around`."""

    @property
    def above(self) -> tuple[Archive, str]:
        """The folder that is one up from the model's, and where in that archive it is."""
        if not self.folder:
            return self.outside, ""
        return self.around, "".join(self.folder[:-1].rpartition("/")[:2])

    @property
    def stem(self) -> str:
        return self.name.removesuffix("/").removesuffix(".zip")

    def shown(self, name: str) -> str:
        """A name in `around`, as the user would type it."""
        return str(Path(self.around.label, name))

    def subfolders(self) -> list[str]:
        return [name for name in listing(self.around, self.folder) if name.endswith("/")]


def listing(archive: Archive, folder: str) -> list[str]:
    """The names in a folder. Empty if we may not list it."""
    with contextlib.suppress(OSError):
        return archive.children(folder)
    return []


def locate(source: Source) -> Place | None:
    path, archive = source.path, source.archive
    if archive is None:
        return None
    if _holds_model(archive, ""):
        return place_of(source, archive)
    # RL Zoo keeps `<env>.zip` beside a folder `<env>`, and Stable-Baselines3 lets users leave out `.zip`.
    if path.is_dir() and (zipped := Path(f"{path}.zip")).is_file() and "args.yml" in archive:
        return locate(source.open(zipped))
    return _search(archive, Folder(_parent(path), source), "", _DEEPEST_FOLDER, limits.ZIP_NESTING)


def place_of(source: Source, members: Archive | None = None) -> Place:
    """The place of the very file or folder that was given. A policy alone has no `members`."""
    path = source.path.resolve() if source.path.name in ("", "..") else source.path
    around, name = Folder(path.parent, source), f"{path.name}/" if path.is_dir() else path.name
    return Place(members or around, "", around, "", name, Folder(_parent(path.parent), source))


def _parent(path: Path) -> Path:
    return path / ".." if path.name in ("", "..") else path.parent


def _holds_model(archive: Archive, prefix: str) -> bool:
    marks = ("policy.pth", VERSION_MEMBER, "pytorch_variables.pth")
    return prefix + "data" in archive and any(prefix + mark in archive for mark in marks)


def _search(around: Archive, outside: Archive, folder: str, depth: int, nesting: int) -> Place | None:
    children = around.children(folder)
    folders = dict.fromkeys(name for name in children if name.endswith("/"))
    zips = [name for name in children if name.endswith(".zip") and name in around]
    unpacked = [name for name in folders if name[:-1] + ".zip" not in around and _holds_model(around, name)]
    # An RL Zoo run: its final model has a folder of the same name, and outranks the checkpoints beside it.
    final = [name for name in zips if any(f"{name[:-4]}/{mark}" in around for mark in ZOO_MARKS)]
    models = final or zips + unpacked
    if len(models) > 1:
        listed = ", ".join(name.removeprefix(folder) for name in models[:_MOST_LISTED])
        problem = f"{Path(around.label, folder)} holds {len(models)} models or zips, so it is unclear which"
        raise CheckpointError(f"{problem} is meant.", f"Give one of them: {listed}.")
    if not models:
        descends = depth and len(folders) == 1
        return _search(around, outside, next(iter(folders)), depth - 1, nesting) if descends else None

    (model,) = models
    if model in unpacked:
        return Place(around, model, around, folder, model.removeprefix(folder), outside)
    if file_kind(around.head(model)) != "zip":
        raise CheckpointError(
            f"{Path(around.label, model)} is not a zip.", "Give that file, to learn what it is."
        )
    if not nesting:
        raise CheckpointError(
            f"{around.label} is past the limit of {limits.ZIP_NESTING} zips around a model."
        )
    inner = Zip(around.open(model), str(Path(around.label, model)))
    if _holds_model(inner, ""):
        return Place(inner, "", around, folder, model.removeprefix(folder), outside)
    return _search(inner, around, "", _DEEPEST_FOLDER, nesting - 1)
