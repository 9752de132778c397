"""Bytes that break their own format. A file that parses is never called damaged, however odd its contents."""

from rebuild.errors import CheckpointError

LFS_POINTER = b"version https://git-lfs"


class DamagedError(CheckpointError):
    """The file is not as it was written."""


def damaged(what: str, kind: str, head: bytes = b"") -> DamagedError:
    """For a file that should be of this kind, and whose first bytes are `head`."""
    if head.startswith(LFS_POINTER):
        problem = f"{what} is a Git LFS pointer, not the file that it points to."
        return DamagedError(problem, "Run `git lfs pull` to fetch the file.")
    return DamagedError(f"{what} is a truncated or damaged {kind}.", "Copy or download the file again.")
