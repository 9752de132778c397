"""From a network's output to the action that TorchRL takes under ExplorationType.DETERMINISTIC."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from rebuild.compose.activations import tanh
from rebuild.errors import CheckpointError, OptionError
from rebuild.graph import ops
from rebuild.graph.ports import Array, Box
from rebuild.graph.values import Value, apply, constant, where
from rebuild.readers.common.heads import Head, best, clip_to_bounds
from rebuild.readers.common.notes import Notes

LOWEST = float(np.finfo(np.float32).min)
"""What QValueModule gives a masked action."""

TANH_LIMIT = 1 - 1e-6


@dataclass(frozen=True)
class Bounds:
    low: Array
    high: Array

    @classmethod
    def of(cls, low: npt.ArrayLike, high: npt.ArrayLike, x: Value) -> "Bounds":
        """Bounds from a file, in the shape of x."""
        low, high = (np.broadcast_to(fitted(bound, x, "action bounds"), x.shape) for bound in (low, high))
        if not (low <= high).all():
            raise CheckpointError("The policy's lower action bound is not below its upper one.")
        return cls(low, high)

    @property
    def middle(self) -> Array:
        return np.asarray((self.high + self.low) / 2)

    @property
    def radius(self) -> Array:
        return np.asarray((self.high - self.low) / 2)

    @property
    def box(self) -> Box:
        return Box.between(self.low, self.high)


def fitted(saved: npt.ArrayLike, x: Value, what: str) -> Array:
    """An array that broadcasts to x. Specs of batched environments have further axes, which only repeat."""
    array = np.asarray(saved, np.float64)
    while array.ndim > x.rank and (array == array[:1]).all():
        array = array[0]
    if array.ndim > x.rank:
        raise OptionError(
            f"The policy has {what} of shape {list(array.shape)}, for values of shape {list(x.shape)}.",
            f"If its observation has an axis for agents, pass --agents {array.shape[-x.rank - 1]}.",
        )
    return array


def squashed(x: Value, bounds: Bounds, notes: Notes, safe: bool = True) -> Value:
    """The tanh of x, stretched over the bounds. A safe one stays just inside them."""
    if not np.isfinite([bounds.low, bounds.high]).all():
        raise CheckpointError("The policy rescales a tanh to infinite bounds, so its actions would be NaN.")
    y = tanh(x).clip(-TANH_LIMIT, TANH_LIMIT) if safe else tanh(x)
    notes.built_in.append("tanh")
    if (bounds.radius != 1).any():
        y = y * constant(bounds.radius, "action_radius")
    if (bounds.radius != 1).any() or bounds.middle.any():
        notes.built_in.append("rescaling to the action bounds")
    return shifted(y, bounds)


def shifted(x: Value, bounds: Bounds) -> Value:
    return x + constant(bounds.middle, "action_middle") if bounds.middle.any() else x


def clipped(head: Head, bounds: Bounds, notes: Notes) -> Head:
    return Head(clip_to_bounds(head.action, bounds.low, bounds.high, notes), bounds.box, head.extra_outputs)


def tanh_delta(x: Value, bounds: Bounds, notes: Notes, safe: bool = True) -> Head:
    if bounds.middle.any():
        notes.specific.append(
            "TorchRL's TanhDelta adds the middle of the action bounds before the tanh as well as after it. "
            "The export does the same."
        )
    return Head(squashed(shifted(x, bounds), bounds, notes, safe), bounds.box)


def gaussian_outputs(loc: Value, scale: Callable[[], Value]) -> dict[str, Callable[[], Value]]:
    return {"mean": lambda: loc, "log_std": lambda: apply(ops.Log, scale()).broadcast(*loc.shape)}


def greedy(
    scores: Value, notes: Notes, mask: Value | None = None, filler: float = -np.inf, sizes: Sequence[int] = ()
) -> Head:
    """The best action, where a masked one scores `filler`. With `sizes`, the best of each part."""
    if mask is not None and filler > LOWEST:
        notes.specific.append(
            f"A masked action gets the logit {filler:g}, as in training, so it is chosen if every allowed "
            "action scores lower."
        )
    notes.built_in.append("argmax")
    return best(scores, sizes, mask and where(mask, scores, filler))
