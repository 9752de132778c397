"""Bytes that break their own format. A file that parses is never called damaged, however odd its contents."""

from rebuild.containers.kinds import file_kind
from rebuild.errors import DOWNLOAD, Advice, CheckpointError, Remedy

LFS_POINTER = "a Git LFS pointer, not the file that it points to"
LFS_PULL = Advice("Run `git lfs pull` to fetch the file.", Remedy.DOWNLOAD)


def damaged(what: str, kind: str, head: bytes = b"") -> CheckpointError:
    """The error for a file that should be of this kind, and whose first bytes are `head`."""
    if file_kind(head) == "lfs pointer":
        return CheckpointError(f"{what} is {LFS_POINTER}.", LFS_PULL)
    return CheckpointError(f"{what} is a truncated or damaged {kind}.", DOWNLOAD)
