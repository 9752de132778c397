"""Signs that a model's observation is a stack of frames, as the flags that would build the stacking in."""

import math
from typing import NoReturn

import numpy as np

from rebuild.errors import UnsupportedError
from rebuild.options import Options
from rebuild.readers.baselines.vecnormalize import by_key, is_image
from rebuild.readers.common import spaces
from rebuild.readers.common.notes import Notes

_MOST_FRAMES = 64


def refuse_truncated() -> NoReturn:
    raise UnsupportedError(
        "VecFrameStack keeps these frames as integers, so it cuts off what VecNormalize made of them.",
        "That is probably a fault of the training. Make the observation float32, and train again.",
    )


def flags(count: int | str) -> str:
    return f"--frame-stack {count} --stacked-by VecFrameStack"


def is_vec_frame_stack(options: Options) -> bool:
    return str(options.stacked_by).lower() == "vecframestack"


def look_for_frames(space: spaces.Space, options: Options, notes: Notes) -> None:
    """Name the flags for a space that looks stacked, and doubt flags that cannot have made it."""
    leaves = [leaf for leaf in by_key(space).values() if isinstance(leaf, spaces.Box) and leaf.shape]
    if len(leaves) < len(by_key(space)):
        return
    count = math.gcd(*map(_count, leaves))
    if options.frame_stack:
        if count > 1:
            _check_flags(leaves, count, options, notes)
    elif count > 1:
        advice = f"To pass one at a time, add {flags(count)}."
        # Both wrappers make the same space of grey images.
        if all(is_image(leaf) and leaf.shape[0] == count for leaf in leaves):
            advice += " If FrameStackObservation stacked them, name that: it starts otherwise."
        notes.specific.append(f"The observation looks like {count} stacked frames. {advice}")
    elif len(leaves) == 1 and _has_equal_rows(leaves[0]):
        notes.specific.append(
            "The observation looks like stacked frames, or a list of like things. For frames, pass "
            f"--frame-stack {leaves[0].shape[0]} --stacked-by FrameStackObservation."
        )


def _check_flags(leaves: list[spaces.Box], count: int, options: Options, notes: Notes) -> None:
    frames = options.frame_stack or 1
    seen = (
        f"The observation's space looks like {flags(count)}, and you gave {frames} and {options.stacked_by}."
    )
    repeats_in_place = bool(options.frame_terms) or (is_vec_frame_stack(options) and count % frames == 0)
    if not (repeats_in_place or all(_repeats_whole(leaf, frames) for leaf in leaves)):
        notes.doubt(
            "inputs",
            f"{seen} Frames that are stacked so would not have its bounds.",
            f"If VecFrameStack stacked them, pass {flags(count)}.",
        )
    elif frames != count:
        notes.specific.append(f"{seen} Check that the export's input has the size of one frame.")


def _repeats_whole(box: spaces.Box, frames: int) -> bool:
    """Whether the bounds are those of one frame after another, along the first or the last axis."""
    bounds = np.stack([box.low, box.high])
    splits = [np.split(bounds, frames, axis) for axis in (1, -1) if bounds.shape[axis] % frames == 0]
    return any(all(np.array_equal(part, parts[0]) for part in parts) for parts in splits)


def _has_equal_rows(box: spaces.Box) -> bool:
    if len(box.shape) != 2 or not 1 < box.shape[0] <= _MOST_FRAMES:
        return False
    return all((bound == bound[0]).all() for bound in (box.low, box.high)) and len(set(box.high[0])) > 1


def _count(space: spaces.Box) -> int:
    """How many frames a space seems to hold. 0 if it fits any number."""
    if is_image(space):
        channels = space.shape[0]
        return channels // 3 if channels % 3 == 0 else channels
    # VecFrameStack repeats each bound in its place. Two pairs alone are more often a point and a speed.
    low, high = (bound.reshape(-1, space.shape[-1]) for bound in (space.low, space.high))
    changes = np.flatnonzero(((low[:, 1:] != low[:, :-1]) | (high[:, 1:] != high[:, :-1])).any(0)) + 1
    if not changes.size:
        return 0
    count = math.gcd(space.shape[-1], *changes.tolist())
    return count if count <= _MOST_FRAMES and count * len(changes) > 3 else 1
