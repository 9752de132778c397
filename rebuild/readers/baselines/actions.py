"""From a network's last layer to the action, as `predict` does it."""

import itertools
from collections.abc import Sequence

import numpy as np

from rebuild.compose import activations
from rebuild.errors import GraphError, UnsupportedError
from rebuild.graph import ports
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, concat, constant
from rebuild.readers.common import spaces
from rebuild.readers.common.heads import clip_to_bounds
from rebuild.readers.common.notes import Notes


def port_space(space: spaces.Leaf, notes: Notes) -> ports.Space:
    if isinstance(space, spaces.Box):
        if space.dtype.kind != "f":
            notes.specific.append(
                f"The action space is {space.dtype}, but `predict` does not round, nor does this."
            )
        return space.port_space()
    if isinstance(space, spaces.MultiBinary):
        return ports.MultiBinary()
    if space.start:
        notes.specific.append(
            f"The action space starts at {space.start}, but `predict` counts from 0, and so does the export."
        )
    return ports.Discrete(space.n) if isinstance(space, spaces.Discrete) else ports.MultiDiscrete(space.nvec)


def box(space: spaces.Leaf) -> spaces.Box:
    if not isinstance(space, spaces.Box):
        raise GraphError(f"a continuous policy has a {type(space).__name__} action space")
    return space


def squashed(mean: Value, space: spaces.Box, notes: Notes) -> Value:
    notes.built_in.append("tanh squashing")
    return unscaled(activations.tanh(mean), space, notes)


def unscaled(x: Value, space: spaces.Box, notes: Notes) -> Value:
    """[-1, 1] mapped onto the bounds."""
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    with np.errstate(all="ignore"):
        # In the space's own type, as `predict` does it, where that can round or overflow.
        half = (space.high - space.low).astype(np.float64) / 2
    if not np.all(np.abs([low, high, half]) < 1e38):
        raise UnsupportedError(
            "The policy rescales its actions to bounds that are infinite, which gives NaN."
        )
    if np.any(half < 0):
        notes.specific.append(
            f"The distance between the action bounds overflows {space.dtype}, so `predict` gives actions "
            "outside them. So does the export."
        )
    x = x.reshape(*space.shape)
    if np.all(low == -1) and np.all(high == 1):
        return x
    notes.built_in.append("rescaling to the action bounds")
    if np.all(low == -half):
        return x * constant(_compact(half), "action_scale")
    # From the lower bound, not the middle, so that a saturated action is exactly that bound.
    return (x + 1.0) * constant(_compact(half), "action_scale") + constant(_compact(low), "action_low")


def clipped(mean: Value, space: spaces.Box, notes: Notes) -> Value:
    mean = mean.reshape(*space.shape)
    if np.isinf(space.low).all() and np.isinf(space.high).all():
        return mean
    return clip_to_bounds(mean, _compact(space.low), _compact(space.high), notes)


def best(scores: Value, space: spaces.Leaf, notes: Notes) -> Value:
    """The arg-max of each block of scores. A MultiBinary action has two scores for each bit."""
    notes.built_in.append("arg-max")
    if isinstance(space, spaces.Discrete):
        return scores.reshape(space.n).argmax()
    if isinstance(space, spaces.Box):
        raise GraphError("a discrete policy has a Box action space")
    runs = equal_runs(space.nvec if isinstance(space, spaces.MultiDiscrete) else [2] * space.shape[0])
    parts = scores.split([count * size for count, size in runs])
    return concat([part.reshape(*run).argmax() for part, run in zip(parts, runs, strict=True)])


def equal_runs(sizes: Sequence[int]) -> list[tuple[int, int]]:
    """How many of each size follow one another. A run is one node, however long it is."""
    return [(len(list(run)), size) for size, run in itertools.groupby(sizes)]


def _compact(bound: Array) -> Array:
    return np.asarray(bound.flat[0]) if np.all(bound == bound.flat[0]) else bound
