"""A path that the user gave, opened once for every reader to look at."""

import contextlib
from functools import cached_property
from pathlib import Path
from typing import IO

from rebuild.containers.archive import HEAD_BYTES, ZIP_MAGIC, Archive, Folder, Zip
from rebuild.errors import CheckpointError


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
        return Zip(self.file, str(self.path)) if self.head.startswith(ZIP_MAGIC) else None

    def open(self, path: Path) -> "Source":
        """Another file or folder, to be closed with this one."""
        return self.enter_context(Source(path))
