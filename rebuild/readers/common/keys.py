"""Keys into nested dicts, such as a tensordict or a Flax module's parameters."""

from collections.abc import Callable, Mapping
from typing import Any

from rebuild import limits
from rebuild.containers.records import UNEXPECTED, describe
from rebuild.errors import CheckpointError

Key = tuple[str, ...]
"""A path into nested dicts, with one part for each level."""

MOST_KEYS = 256


def leaves(tree: Any, branches: Callable[[Any], Mapping[Any, Any] | None], what: str) -> dict[Key, Any]:
    """The leaves of a tree, in its order. `branches` gives a node's children, and None for a leaf."""
    found: dict[Key, Any] = {}
    pending: list[tuple[Key, Any]] = [((), tree)]
    nodes = 0
    while pending:
        key, node = pending.pop()
        if (children := branches(node)) is None:
            found[key] = node
        elif (nodes := nodes + len(children)) > 16 * MOST_KEYS or len(key) > limits.NESTING:
            raise CheckpointError(
                f"{what} is past the limit of {16 * MOST_KEYS:,} entries or {limits.NESTING} levels."
            )
        else:
            pending += reversed([(key + as_key(name), child) for name, child in children.items()])
    return found


def as_key(saved: Any) -> Key:
    parts = saved if isinstance(saved, tuple) else (saved,)
    # A key that is joined to its group's as `(group, key)` may be a tuple itself.
    parts = tuple(name for part in parts for name in (part if isinstance(part, tuple) else (part,)))
    if not (0 < len(parts) <= limits.NESTING and all(isinstance(part, str) for part in parts)):
        raise CheckpointError(f"{describe(saved)} is not the key of an entry.", UNEXPECTED)
    return parts


def shown(key: Key) -> str:
    """A key as its user wrote it."""
    return repr(key[0] if len(key) == 1 else key)
