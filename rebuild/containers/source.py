"""A path that the user gave, opened and parsed once for every reader to look at."""

import contextlib
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from rebuild.containers import torch_files
from rebuild.containers.archive import HEAD_BYTES, Archive, Folder, Zip, read_file
from rebuild.containers.kinds import KERAS_WEIGHTS, ORBAX_FILES, TORCH_PICKLE, Kind, file_kind, torch_kind
from rebuild.errors import CheckpointError, UnsupportedError
from rebuild.packages import needing_packages

if TYPE_CHECKING:
    from rebuild.containers.hdf5 import File
    from rebuild.containers.orbax import Checkpoint

_PARSERS = {"pickle": "pickles", "msgpack": "msgpacks", "safetensors": "safetensors_files"}


class Source(contextlib.ExitStack):
    """A file or a folder. Use it in a `with` block, which closes all that was opened through it."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        if not (path.is_file() or path.is_dir()):
            problem = "is not a regular file or a folder" if path.exists() else "does not exist"
            raise CheckpointError(f"{path} {problem}.", "Give the path of a saved checkpoint.")
        self.path = path

    @cached_property
    def file(self) -> IO[bytes]:
        return self.enter_context(self.path.open("rb"))

    @cached_property
    def head(self) -> bytes:
        """The first bytes of a file. Empty for a folder."""
        if self.path.is_dir():
            return b""
        self.file.seek(0)
        return self.file.read(HEAD_BYTES)

    @cached_property
    def archive(self) -> Archive | None:
        """The members, if this is a folder or a zip."""
        if self.path.is_dir():
            return Folder(self.path, self)
        return Zip(self.file, str(self.path)) if file_kind(self.head) == "zip" else None

    @cached_property
    def kind(self) -> Kind:
        if self.archive is None:
            return file_kind(self.head)
        if KERAS_WEIGHTS in self.archive and "config.json" in self.archive:
            return "keras"
        if self.path.is_dir():
            return torch_kind(self.archive) or "folder"
        is_npz = any(name.endswith(".npy") for name in self.archive.names())
        return torch_kind(self.archive) or ("npz" if is_npz else "zip")

    @cached_property
    def pickle_head(self) -> bytes:
        """The first bytes of a torch file's pickle, by which a reader can know its own without parsing it."""
        if self.kind != "torch":
            return b""
        return self.head if self.archive is None else self.archive.read_part(TORCH_PICKLE, 0, HEAD_BYTES)

    @cached_property
    def tree(self) -> Any:
        """The one object that the file holds, as inert data. None if it is not of a kind that holds one."""
        label = str(self.path)
        if self.kind in ("torch", "torchscript"):
            if self.archive is None:
                return torch_files.load(self.file, label)
            return torch_files.load_archive(self.archive)
        if self.kind not in _PARSERS:
            return None
        return import_module(f"{__package__}.{_PARSERS[self.kind]}").loads(read_file(self.path), label)

    @cached_property
    def orbax(self) -> "Checkpoint | None":
        """The Orbax checkpoint that this is, holds, or is the main file of."""
        from rebuild.containers import orbax

        if self.archive is None and self.path.name in ORBAX_FILES:
            folder = Folder(self.path.parent, self)
            return orbax.Checkpoint(folder, "") if orbax.is_checkpoint(folder) else None
        return orbax.find(self.archive) if self.archive and self.kind in ("folder", "zip") else None

    @cached_property
    def hdf5(self) -> "File":
        """The HDF5 file that this is or, for the kind "keras", holds."""
        with needing_packages(UnsupportedError, "A Keras or HDF5 file"):
            from rebuild.containers.hdf5 import File

        if self.archive is None:
            return File(self.file, str(self.path), self)
        return File(self.archive.open(KERAS_WEIGHTS), f"{KERAS_WEIGHTS} in {self.path}", self)

    def open(self, path: Path) -> "Source":
        """Another file or folder, to be closed with this one."""
        return self.enter_context(Source(path))
