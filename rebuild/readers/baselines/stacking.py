"""Signs that a model's observation is a stack of frames, as the flags that would build the stacking in."""

import math
from collections.abc import Iterator

import numpy as np

from rebuild.readers.baselines.vecnormalize import by_key, is_image
from rebuild.readers.common import spaces

_MOST_FRAMES = 64


def flags(count: int | str) -> str:
    return f"--frame-stack {count} --stacked-by VecFrameStack"


def hints(space: spaces.Space) -> Iterator[str]:
    counts = [_count(leaf) for leaf in by_key(space).values()]
    if (count := math.gcd(*counts)) > 1:
        yield f"The observation looks like {count} stacked frames. To give just one, pass {flags(count)}."


def _count(space: spaces.Leaf) -> int:
    """How many frames it seems to hold. 0 if it fits any number."""
    if not isinstance(space, spaces.Box) or not space.shape:
        return 1
    if is_image(space):
        channels = space.shape[0]
        return channels // 3 if channels % 3 == 0 else channels
    # VecFrameStack repeats each bound in its place. Two pairs alone are more often a point and a speed.
    low, high = (bound.reshape(-1, space.shape[-1]) for bound in (space.low, space.high))
    changes = np.flatnonzero(((low[:, 1:] != low[:, :-1]) | (high[:, 1:] != high[:, :-1])).any(0)) + 1
    count = math.gcd(space.shape[-1], *changes.tolist())
    return 0 if not changes.size else count if count <= _MOST_FRAMES and count * len(changes) > 3 else 1
