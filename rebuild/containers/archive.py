"""One view of a zip or a folder, however it was packed."""

import contextlib
import io
import itertools
import os
import shutil
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Protocol

from rebuild import limits
from rebuild.containers.damage import damaged
from rebuild.containers.kinds import file_kind
from rebuild.errors import CheckpointError

HEAD_BYTES = 4096
_GIVE_WHOLE = "Give the whole checkpoint, as it was saved."
_ZIP_ERRORS = (
    zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, ValueError, OverflowError, RuntimeError,
)  # fmt: skip


class Archive(Protocol):
    """Files by their relative names, with `/` between folders."""

    label: str

    def __contains__(self, name: Any) -> bool: ...

    def names(self) -> list[str]:
        """Every file, at any depth."""

    def children(self, folder: str = "") -> list[str]:
        """The names directly inside `folder`, with that prefix. A folder's name ends in `/`."""

    def head(self, name: str) -> bytes:
        """The first bytes of one member."""

    def read(self, name: str) -> bytes:
        """The whole of one member, within the limits."""

    def read_part(self, name: str, start: int, size: int) -> bytes:
        """Up to `size` bytes of one member, from `start` on, with no checksum where that would take more."""

    def open(self, name: str) -> IO[bytes]:
        """One member for random access, read no further than needed where that can be done."""


def read_file(path: Path, most: int = limits.MEMBER_BYTES, advice: str = "") -> bytes:
    """The bytes of a regular file that is within the limit. `advice` is for when there is no such file."""
    if not path.is_file():
        raise CheckpointError(f"{path} is {'not a regular file' if path.exists() else 'missing'}.", advice)
    admit_bytes(str(path), path.stat().st_size, most)
    return path.read_bytes()


class Folder:
    def __init__(self, path: Path, closer: contextlib.ExitStack) -> None:
        self.path, self.label, self._closer = path, str(path), closer

    def __contains__(self, name: str) -> bool:
        # On Windows `/file` and `C:file` lead outside too, though they are not absolute.
        inside = ".." not in Path(name).parts and not Path(name).anchor
        # Not Path.is_file, which raises in a folder that we may not enter.
        return inside and os.path.isfile(self.path / name)  # noqa: PTH113

    def names(self) -> list[str]:
        found: list[str] = []
        for count, (folder, _, files) in enumerate(os.walk(self.path)):
            found += (Path(folder, file).relative_to(self.path).as_posix() for file in files)
            if count + len(found) > limits.ZIP_MEMBERS:
                raise CheckpointError(f"{self.label} is past the limit of {limits.ZIP_MEMBERS:,} files.")
        return sorted(name for name in found if not _is_litter(name))

    def children(self, folder: str = "") -> list[str]:
        with os.scandir(self.path / folder) as entries:
            names = [f"{folder}{entry.name}{'/' if entry.is_dir() else ''}" for entry in entries]
        return sorted(name for name in names if not _is_litter(name))

    def head(self, name: str) -> bytes:
        return self.read_part(name, 0, HEAD_BYTES)

    def read_part(self, name: str, start: int, size: int) -> bytes:
        with self._file(name).open("rb") as file:
            return _read_stretch(file, start, size)

    def read(self, name: str) -> bytes:
        return read_file(self._file(name))

    def open(self, name: str) -> IO[bytes]:
        return self._closer.enter_context(self._file(name).open("rb"))

    def _file(self, name: str) -> Path:
        if name not in self:
            raise CheckpointError(f"{self.label} has no {name}.", _GIVE_WHOLE)
        return self.path / name


class Zip:
    """A zip, without the folders that enclose all of it and without what archivers add."""

    def __init__(self, file: IO[bytes], label: str) -> None:
        self.label, self._file = label, file
        with self._reading():
            # zipfile builds an object for every member before it can be asked how many there are.
            end = zipfile._EndRecData(file)  # type: ignore[attr-defined]
            if end and end[zipfile._ECD_SIZE] > limits.ZIP_DIRECTORY_BYTES:  # type: ignore[attr-defined]
                raise CheckpointError(f"{label} is past the limit on the size of its list of members.")
            self._zip = zipfile.ZipFile(file)
        if len(self._zip.filelist) > limits.ZIP_MEMBERS:
            raise CheckpointError(f"{label} is past the limit of {limits.ZIP_MEMBERS:,} members.")
        if not any(info.CRC for info in self._zip.filelist):  # As after torch's `set_crc32_options(False)`.
            for info in self._zip.filelist:
                del info.CRC  # zipfile then checks none.
        members: dict[str, zipfile.ZipInfo] = {}
        for info in self._zip.filelist:
            name = info.filename.replace("\\", "/")
            if name.endswith("/") or _is_litter(name):
                continue
            if name in members:
                raise CheckpointError(f"{label} holds {name} twice, so it is unclear which is meant.")
            members[name] = info
        levels = zip(*(name.split("/")[:-1] for name in members), strict=False)
        shared = itertools.takewhile(lambda folders: len(set(folders)) == 1, levels)
        root = sum(len(folders[0]) + 1 for folders in shared)
        self.enclosing = next(iter(members), "")[:root]
        """The folders that were left out of every name."""
        self._members = {name[root:]: info for name, info in members.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def names(self) -> list[str]:
        return sorted(self._members)

    def children(self, folder: str = "") -> list[str]:
        inside = (name[len(folder) :] for name in self._members if name.startswith(folder))
        return sorted({folder + "".join(name.partition("/")[:2]) for name in inside})

    def head(self, name: str) -> bytes:
        with self._reading(), self._zip.open(self._member(name)) as member:
            return member.read(HEAD_BYTES)

    def read(self, name: str) -> bytes:
        info = self._member(name)
        admit_bytes(f"{name} in {self.label}", info.file_size, limits.MEMBER_BYTES)
        if info.file_size > max(limits.ZIP_RATIO_FROM_BYTES, limits.ZIP_RATIO * info.compress_size):
            problem = f"{name} in {self.label} is past the limit of {limits.ZIP_RATIO}-fold compression."
            raise CheckpointError(problem, "If it is a real checkpoint, unpack it and give the folder.")
        with self._reading(), self._zip.open(info) as member:
            # In pieces, or zipfile inflates all that is there before it looks at the declared size, and
            # holds that several times.
            shutil.copyfileobj(member, content := io.BytesIO(), 1 << 20)
            return content.getvalue()

    def read_part(self, name: str, start: int, size: int) -> bytes:
        window = self._window(name)
        return _read_stretch(window or io.BytesIO(self.read(name)), start, size)

    def open(self, name: str) -> IO[bytes]:
        # An inner zip has checksums of its own. Any other member is read whole, so that its CRC is checked.
        window = self._window(name)
        if window is None or file_kind(_read_stretch(window, 0, HEAD_BYTES)) != "zip":
            return io.BytesIO(self.read(name))
        window.seek(0)
        return window

    def _window(self, name: str) -> IO[bytes] | None:
        """A member where it lies in the file, unless it is compressed."""
        info = self._member(name)
        if info.compress_type != zipfile.ZIP_STORED:
            return None
        with self._reading():
            name_and_extra = struct.unpack("<HH", _read_stretch(self._file, info.header_offset + 26, 4))
        window = _Window(self._file, info.header_offset + 30 + sum(name_and_extra), info.file_size)
        # Python 3.14's default of 128 KB would read far past each small member that is sought.
        return io.BufferedReader(window, buffer_size=8192)

    def _member(self, name: str) -> zipfile.ZipInfo:
        if name not in self._members:
            raise CheckpointError(f"{self.label} has no {name}.", _GIVE_WHOLE)
        info = self._members[name]
        if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            problem = f"{self.label} is encrypted, or compressed with another method than deflate."
            raise CheckpointError(problem, "Unpack it and give the folder.")
        if not 0 <= info.header_offset <= self._file.seek(0, os.SEEK_END) - info.compress_size:
            raise damaged(self.label, "zip")
        return info

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except NotImplementedError as error:
            problem = f"{self.label} is a kind of zip that rebuild does not read ({error})."
            raise CheckpointError(problem, "Unpack it and give the folder.") from None
        except _ZIP_ERRORS as error:
            raise damaged(self.label, f"zip ({error})") from None


class _Window(io.RawIOBase):
    """A stretch of another file. zipfile's own members read through everything that they seek over."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file, self._start, self._position = file, start, 0
        self._size = max(0, min(size, file.seek(0, os.SEEK_END) - start))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        data = self._file.read(max(0, min(len(buffer), self._size - self._position, 1 << 20)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _read_stretch(file: IO[bytes], start: int, size: int) -> bytes:
    end = file.seek(0, os.SEEK_END)
    return file.read(min(size, end - file.seek(min(start, end))))


def _is_litter(name: str) -> bool:
    parts = name.split("/")
    return "__MACOSX" in parts or parts[-1] in (".DS_Store", "Thumbs.db") or parts[-1].startswith("._")


def admit_bytes(what: str, size: int, most: int) -> None:
    if size > most:
        raise CheckpointError(f"{what} has {size:,} bytes, which is past the limit of {most:,}.")
    limits.credit_bytes(size)
