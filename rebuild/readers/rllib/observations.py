"""What both stacks do to an observation before the network sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rebuild.compose import layers
from rebuild.containers.arrays import Array, as_float, as_int
from rebuild.containers.records import UNEXPECTED, Record, expect
from rebuild.errors import CheckpointError, UnsupportedError
from rebuild.graph.builder import Builder
from rebuild.graph.values import Value, concat, one_hot
from rebuild.readers.common.notes import Notes
from rebuild.readers.common.observations import Observation, Observed
from rebuild.readers.common.spaces import Box, Discrete, MultiDiscrete
from rebuild.readers.rllib.saved import array_of, refuse
from rebuild.readers.rllib.spaces import LeafPath, Tree

_ADDED_TO_STD = 1e-6
_LEAST_SHARE_SEEN = 0.001
"""The share of training's steps that a filter must have seen. An unsynchronised runner sees only its own."""


Parts = dict[LeafPath, Observed]


def declare(builder: Builder, tree: Tree, notes: Notes, has_images: bool) -> Parts:
    """Declare the graph's inputs, and give each as float32 unless it holds indices."""
    keys = [".".join(path) for path in tree.leaves]
    if not keys or len(set(keys)) < len(keys):
        raise UnsupportedError("The observation space is empty, or two of its nested keys read the same.")
    if any(len(path) > 1 or path[0].isdecimal() for path in tree.leaves if path):
        notes.specific.append(
            "The observation is one flat dict: a Tuple's entries are named by position, and nested names are "
            "joined with a dot."
        )
    parts = {}
    for key, (path, leaf) in zip(keys, tree.leaves.items(), strict=True):
        known = Observation.of_space(leaf, "hwc" if has_images and isinstance(leaf, Box) else None)
        x = known.declare(builder, key if path else None, notes)
        parts[path] = Observed(x.cast("float32") if isinstance(leaf, Box) else x, leaf)
    return parts


def encoded(part: Observed, counts_from_start: bool) -> Value:
    """Indices as one-hot vectors, and anything else as it is."""
    value, space = part
    if not isinstance(space, Discrete | MultiDiscrete):
        return value
    if space.start and not counts_from_start:
        refuse(
            "A discrete observation that does not start at 0", "RLlib's one-hot encoding ignores the start"
        )
    if space.start:
        value = (value.cast("float32") - np.reshape(space.start, space.shape)).cast("int64")
    if isinstance(space, Discrete):
        return one_hot(value, space.n)
    return concat([one_hot(value.flatten().select(index), n) for index, n in enumerate(space.nvec)])


class Moments(NamedTuple):
    pushes: int
    mean: Array
    std: Array
    """The deviation, plus the epsilon that RLlib adds before it divides."""
    may_be_finite: bool
    """Whether a deviation is infinite only in those releases that round the variance to float32."""


@dataclass(frozen=True)
class Filter:
    """A MeanStdFilter, with its statistics frozen."""

    moments: Sequence[Moments]
    """The statistics of each leaf of the observation."""
    centres: bool
    scales: bool
    clip: float

    @classmethod
    def read(cls, saved: Mapping[str, Any]) -> "Filter":
        """The filter in the state of either stack's connector, or in the attributes of RLlib's filter."""
        names = ("demean", "destd", "clip")
        if "de_mean_to_zero" in saved:
            names = ("de_mean_to_zero", "de_std_to_one", "clip_by_value")
        if "running_stats" not in saved:
            why = "it saves its statistics in a form that rebuild does not know"
            refuse("The MeanStdFilter of this Ray", why)
        centres, scales, clip = (saved[name] for name in names)
        statistics = saved["running_stats"]
        statistics = [statistics.attributes] if isinstance(statistics, Record) else statistics
        moments = [_moments(one) for one in expect(statistics, list, "the statistics of MeanStdFilter")]
        return cls(moments, bool(centres), bool(scales), as_float(clip or 0, "the clip of MeanStdFilter"))

    def signature(self) -> object:
        """A hashable key that is equal for equal filters."""
        arrays = tuple((one.mean.tobytes(), one.std.tobytes()) for one in self.moments)
        return arrays, self.centres, self.scales, self.clip

    def check_seen_enough(self, trained_steps: Any, notes: Notes) -> None:
        """Doubt a filter that saw too few of `trained_steps`, which is the checkpoint's count or None."""
        steps = as_int(trained_steps or 0, "the number of steps")
        seen = max((one.pushes for one in self.moments), default=steps)
        if seen < _LEAST_SHARE_SEEN * steps:
            notes.doubt(
                "statistics",
                f"The saved MeanStdFilter has seen {seen:,} observations, and training took {steps:,} steps, "
                "so its statistics are not those that the policy learned with.",
                "Use a checkpoint that was saved with the env runners' filters synchronised.",
            )

    def check_range(self, notes: Notes) -> None:
        if self.scales and any(one.may_be_finite for one in self.moments):
            notes.doubt(
                "precision",
                "A variance of the MeanStdFilter is too large for float32. The export turns that input into "
                "0, as later releases of RLlib do. Earlier ones give a small constant.",
                "Use a checkpoint from before the observation blew up.",
            )

    def __call__(self, parts: Parts, notes: Notes) -> Parts:
        self.check_range(notes)
        if len(self.moments) != len(parts):
            raise CheckpointError("The statistics of MeanStdFilter do not fit the observation.", UNEXPECTED)
        clip = f", clipped at {self.clip:g}" if self.clip else ""
        notes.built_in.append(f"MeanStdFilter with its saved statistics{clip}")
        return {
            path: self._filtered(part, moments, notes)
            for (path, part), moments in zip(parts.items(), self.moments, strict=True)
        }

    def _filtered(self, part: Observed, moments: Moments, notes: Notes) -> Observed:
        x, space = part
        if isinstance(space, Discrete | MultiDiscrete):
            return part
        if not isinstance(space, Box) or space.dtype.name not in ("float32", "float64"):
            refuse("MeanStdFilter on integers or float16", "RLlib rounds its result back to that type")
        if moments.pushes < 2:
            raise CheckpointError(
                "The saved MeanStdFilter has seen fewer than two observations, so it has no statistics.",
                "Use a checkpoint from after training, with the env runners' filters synchronised.",
            )
        if not moments.mean.shape == moments.std.shape == x.shape:
            raise CheckpointError("The statistics of MeanStdFilter do not fit the observation.", UNEXPECTED)
        if space.dtype == np.float64:
            notes.note_rounding("The observation", moments.mean, moments.std)
        x = layers.standardize(x, moments.mean if self.centres else 0.0, moments.std if self.scales else 1.0)
        return Observed(x.clip(-self.clip, self.clip) if self.clip else x, space)


def _moments(saved: Any) -> Moments:
    what = "the statistics of MeanStdFilter"
    saved = expect(saved, dict, what)
    count = as_int(saved["num_pushes"], what)
    # Both names stand for the sum of squared differences.
    squares = array_of(saved["sum_sq_diff_array" if "sum_sq_diff_array" in saved else "std_array"], what)
    variance = np.maximum(squares, 0) / max(count - 1, 1)
    # RLlib rounds the variance to float32. Only some of the releases that save `std_array` do not.
    overflows = np.isfinite(variance) & (variance > np.finfo(np.float32).max)
    std = np.where(overflows, np.inf, np.sqrt(variance)) + _ADDED_TO_STD
    may_be_finite = "sum_sq_diff_array" not in saved and bool(overflows.any())
    return Moments(count, array_of(saved["mean_array"], what), np.asarray(std), may_be_finite)
