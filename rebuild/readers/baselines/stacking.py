"""Signs that a model's observation is a stack of frames, as the flags that would build the stacking in."""

import math
from collections.abc import Iterator
from typing import NoReturn

import numpy as np

from rebuild.errors import UnsupportedError
from rebuild.options import Options
from rebuild.readers.baselines.vecnormalize import by_key, is_image
from rebuild.readers.common import spaces

_MOST_FRAMES = 64


def refuse_truncated() -> NoReturn:
    raise UnsupportedError(
        "VecFrameStack keeps these frames as integers, so it cuts off what VecNormalize made of them.",
        "That is probably a fault of the training. Make the observation float32, and train again.",
    )


def flags(count: int | str) -> str:
    return f"--frame-stack {count} --stacked-by VecFrameStack"


def hints(space: spaces.Space, options: Options) -> Iterator[str]:
    leaves = [leaf for leaf in by_key(space).values() if isinstance(leaf, spaces.Box) and leaf.shape]
    if len(leaves) < len(by_key(space)):
        return
    if (count := math.gcd(*map(_count, leaves))) > 1:
        # Both wrappers make the same space of grey images.
        is_grey = all(is_image(leaf) and leaf.shape[0] == count for leaf in leaves)
        ways = ("vecframestack", *["framestackobservation"] * is_grey)
        if not options.frame_stack:
            other = " If FrameStackObservation stacked them, name that: it starts otherwise." * is_grey
            advice = f"To pass one at a time, add {flags(count)}.{other}"
            yield f"The observation looks like {count} stacked frames. {advice}"
        elif options.frame_stack != count or str(options.stacked_by).lower() not in ways:
            yield (
                f"Check the stacking: the observation's space looks like {flags(count)}, and you gave "
                f"{options.frame_stack} and {options.stacked_by}."
            )
    elif len(leaves) == 1 and _has_equal_rows(box := leaves[0]) and not options.frame_stack:
        way = f"--frame-stack {box.shape[0]} --stacked-by FrameStackObservation"
        yield f"The observation looks like stacked frames, or a list of like things. For frames, pass {way}."


def _has_equal_rows(box: spaces.Box) -> bool:
    if len(box.shape) != 2 or not 1 < box.shape[0] <= _MOST_FRAMES:
        return False
    return all((bound == bound[0]).all() for bound in (box.low, box.high)) and len(set(box.high[0])) > 1


def _count(space: spaces.Box) -> int:
    """How many frames it seems to hold. 0 if it fits any number."""
    if is_image(space):
        channels = space.shape[0]
        return channels // 3 if channels % 3 == 0 else channels
    # VecFrameStack repeats each bound in its place. Two pairs alone are more often a point and a speed.
    low, high = (bound.reshape(-1, space.shape[-1]) for bound in (space.low, space.high))
    changes = np.flatnonzero(((low[:, 1:] != low[:, :-1]) | (high[:, 1:] != high[:, :-1])).any(0)) + 1
    count = math.gcd(space.shape[-1], *changes.tolist())
    return 0 if not changes.size else count if count <= _MOST_FRAMES and count * len(changes) > 3 else 1
