"""A lock on an output folder, so that commands that write it take turns."""

import contextlib
import errno
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rebuild.errors import ExportError

LOCK_FILE = ".rebuild-lock"
_LOCK_SECONDS = 10.0
"""How long to wait for another command, which holds the lock only while it checks or moves files."""


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Keeps other commands and threads from changing the folder. Gives False if there is no such folder."""
    path, deadline = folder / LOCK_FILE, time.monotonic() + _LOCK_SECONDS
    with contextlib.ExitStack() as release:
        while True:
            try:
                release.enter_context(_lock_file(path))
                exists = True
                break
            except (FileNotFoundError, NotADirectoryError):
                exists = False
                break
            except (BlockingIOError, PermissionError) as error:
                is_late = time.monotonic() > deadline
                if is_late and os.path.lexists(path):
                    advice = f"Let it finish, or choose another path with -o. If none runs, delete {path}."
                    raise ExportError(f"Another command is writing {folder}.", advice) from None
                # A lock of another user, or one that Windows is deleting, also gives a PermissionError.
                if is_late or (isinstance(error, PermissionError) and not os.access(folder, os.W_OK)):
                    raise
                time.sleep(0.01)
        yield exists


if sys.platform == "win32":

    @contextlib.contextmanager
    def _lock_file(path: Path) -> Iterator[None]:
        """Raises BlockingIOError if the lock is taken. Windows deletes the file even if we are killed."""
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
        except FileExistsError:
            raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN)) from None
        try:
            yield
        finally:
            os.close(descriptor)

else:
    import fcntl

    @contextlib.contextmanager
    def _lock_file(path: Path) -> Iterator[None]:
        """Raises BlockingIOError if the lock is taken. The file that a killed command left is no lock."""

        def is_in_place() -> bool:
            """Whoever holds the lock deletes the file at the end, or moves it away with its folder."""
            with contextlib.suppress(FileNotFoundError):
                return os.path.samestat(os.fstat(descriptor), path.stat())
            return False

        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                # A file system without locks must still take an output.
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                    raise
            if not is_in_place():
                raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    if is_in_place():
                        path.unlink()
        finally:
            os.close(descriptor)
