"""Caps on what a file may ask of us, all far above real checkpoints."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from rebuild.errors import CheckpointError

MEMBER_BYTES = 2 << 30
"""One file or zip member that is read whole."""

ZIP_MEMBERS = 100_000
ZIP_DIRECTORY_BYTES = 16 << 20

ZIP_RATIO = 100
ZIP_RATIO_FROM_BYTES = 32 << 20
"""A member larger than this may not be compressed more than ZIP_RATIO times."""

ZIP_NESTING = 2
"""Zips around the checkpoint's own zip."""

PICKLE_OPCODES = 1_500_000
"""The opcodes of a pickle, and also the number of values in a JSON or msgpack file of a checkpoint."""

YAML_BYTES = 2 << 20
YAML_VALUES = 100_000

FREE_TEXT = 32 << 20
TEXT_PER_BYTE = 2
"""The characters that a parsed file may come to when written out: some free, more for each of its bytes."""

JOINTS = 1000
JOINT_NAME = 100
PATTERN_REPEATS = 4
"""A controller's joints or motors, the characters of a name, and a pattern's repeats, such as `*`."""

FRAMES = 10_000
TERM_SIZE = 1 << 20
"""The history of a controller's term, and the numbers in one frame of it."""

SCRIPT_BYTES = 1 << 20
SCRIPT_STEPS = 200_000
"""The code of a TorchScript file that is parsed, and the statements and expressions of one call of it."""

SOURCE_BYTES = 2 << 20
NOTEBOOK_BYTES = 64 << 20
SOURCE_FILES = 200
"""The code in one of the user's files, a notebook with its outputs, and the files that are read."""

SOURCE_STEPS = 200_000
SOURCE_STEPS_IN_ALL = 1_000_000
SOURCE_WAYS = 1000
"""The steps of one pass through that code, those of all passes, and the passes for one call of one method."""

SOURCE_ITEMS = 10_000
SOURCE_ELEMENTS = 1 << 17
"""A list or a text, and an array, that the code makes. A larger one, as in a replay buffer, is unknown."""

NESTING = 64
"""Depth of any structure that is walked: modules, wrappers, parameter trees."""

DESCRIPTOR_BYTES = 16 << 20
NODES = 20_000
RANK = 8

TENSOR_ELEMENTS = 1 << 28
"""One stored tensor."""

VALUE_ELEMENTS = 1 << 24
"""One input, one computed value for one sample, or one tensor that a file expands from less data."""

GRAPH_ELEMENTS = 1 << 26
"""All the inputs and computed values for one sample."""

FREE_ELEMENTS = 1 << 25
ELEMENTS_PER_BYTE = 2
"""The elements of tensors and spaces that a checkpoint may lead to: some free, more for each byte read."""


@dataclass
class _Allowance:
    opcodes: int = PICKLE_OPCODES
    nodes: int = 3 * NODES
    elements: int = FREE_ELEMENTS


_allowance: ContextVar[_Allowance | None] = ContextVar("allowance", default=None)


@contextlib.contextmanager
def metered() -> Iterator[None]:
    """Bound the whole of reading one checkpoint. By sharing references, a small file can ask for the same
    modest thing millions of times, which no cap on a single thing would stop."""
    token = _allowance.set(_Allowance())
    try:
        yield
    finally:
        _allowance.reset(token)


@contextlib.contextmanager
def trial() -> Iterator[None]:
    """Give back the nodes of a graph that is built only to be looked at. The caller bounds their number."""
    left = _allowance.get() or _Allowance()
    nodes = left.nodes
    try:
        yield
    finally:
        left.nodes = nodes


def credit_bytes(bytes_read: int) -> None:
    if left := _allowance.get():
        left.elements += ELEMENTS_PER_BYTE * bytes_read


def spend(*, opcodes: int = 0, nodes: int = 0, elements: int = 0) -> None:
    if (left := _allowance.get()) is None:
        return
    left.opcodes -= opcodes
    left.nodes -= nodes
    left.elements -= elements
    if left.opcodes < 0:
        raise CheckpointError(f"The checkpoint is past the limit of {PICKLE_OPCODES:,} opcodes or values.")
    if left.nodes < 0:
        raise CheckpointError(f"The policy is past the limit of {NODES:,} nodes.")
    if left.elements < 0:
        raise CheckpointError(
            "The checkpoint repeats or expands its data past the limit for a file of its size."
        )
