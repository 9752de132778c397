"""RLlib's spaces, which may nest, as flat lists of leaves."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rebuild import limits
from rebuild.containers.arrays import as_int, checked_shape, whole
from rebuild.containers.records import describe, expect, is_call
from rebuild.errors import CheckpointError, UnsupportedError
from rebuild.readers.common import spaces
from rebuild.readers.common.spaces import Box, Discrete, Leaf, MultiBinary, MultiDiscrete
from rebuild.readers.rllib.saved import array_of, refuse

LeafPath = tuple[str, ...]
"""The Dict keys and Tuple positions that lead to a leaf. Empty for a space that is itself one."""

_MOST_LEAVES = 2000


@dataclass(frozen=True)
class Tree:
    leaves: dict[LeafPath, Leaf]
    """The leaf spaces, in the order in which RLlib flattens them: by position, and by sorted key."""
    was_sorted: bool = True
    """Whether every Dict was saved in that order."""

    @property
    def only(self) -> Leaf | None:
        """The space, unless it is a Dict or a Tuple."""
        return self.leaves.get(())


def from_record(saved: Any, what: str) -> Tree:
    """A space of the new stack: Gymnasium's own objects."""

    def parts(space: Any) -> Any:
        is_tuple = is_call(space, "gymnasium.spaces.tuple", "Tuple")
        return space["spaces"] if is_tuple or spaces.space_kind(space) == "Dict" else None

    return _tree(saved, what, parts, spaces.read_leaf)


def from_dict(saved: Any, what: str) -> Tree:
    """A space of the old stack: plain data."""
    return _tree(saved, what, lambda space: expect(space, dict, what).get("spaces"), _leaf_from_dict)


def action_leaf(tree: Tree) -> Leaf:
    if tree.only is None:
        refuse("A Dict or Tuple action space", "an export returns its action as one tensor")
    if isinstance(tree.only, MultiBinary):
        refuse("A MultiBinary action space")
    return tree.only


def flat_size(leaf: Leaf) -> int:
    """How many numbers a leaf has once its indices are one-hot."""
    if isinstance(leaf, Discrete):
        return leaf.n
    return sum(leaf.nvec) if isinstance(leaf, MultiDiscrete) else math.prod(leaf.shape)


def signature(leaf: Leaf, bounds: bool = True) -> object:
    """A hashable key that is equal for equal spaces."""
    if not isinstance(leaf, Box):
        return leaf
    return leaf.shape, leaf.dtype, *((leaf.low.tobytes(), leaf.high.tobytes()) if bounds else ())


def _tree(saved: Any, what: str, parts_of: Callable[[Any], Any], leaf_of: Callable[[Any, str], Leaf]) -> Tree:
    visited, was_sorted = 0, True

    def walk(space: Any, path: LeafPath) -> Iterator[tuple[LeafPath, Leaf]]:
        nonlocal visited, was_sorted
        visited += 1
        if visited > _MOST_LEAVES or len(path) > limits.NESTING:
            raise CheckpointError(f"The parts of {what} are past the limit of {_MOST_LEAVES:,}, or too deep.")
        parts = parts_of(space)
        if parts is None:
            yield path, leaf_of(space, f"{'.'.join(path)!r} in {what}" if path else what)
            return
        keys = sorted(parts) if isinstance(parts, dict) else list(range(len(parts)))
        was_sorted &= not isinstance(parts, dict) or keys == list(parts)
        for key in keys:
            if not isinstance(key, str | int):
                raise UnsupportedError(f"The key {describe(key)} in {what} is not a string or an integer.")
            yield from walk(parts[key], (*path, str(key)))

    leaves = dict(walk(saved, ()))
    return Tree(leaves, was_sorted)


def _leaf_from_dict(saved: dict[str, Any], what: str) -> Leaf:
    match saved["space"]:
        case "box":
            low, high = array_of(saved["low"], what), array_of(saved["high"], what)
            return Box(low, np.broadcast_to(high, low.shape), low.dtype)
        case "discrete":
            return Discrete(as_int(saved["n"], what), as_int(saved.get("start", 0), what))
        case "multi-discrete":
            nvec = whole(array_of(saved["nvec"], what), what)
            return MultiDiscrete(tuple(nvec.ravel().tolist()), nvec.shape)
        case "multi-binary":
            sizes = whole(array_of(saved["n"], what), what).ravel().tolist()
            return MultiBinary(checked_shape(sizes, limits.VALUE_ELEMENTS))
    refuse(f"The type {describe(saved['space'])} of {what}")
