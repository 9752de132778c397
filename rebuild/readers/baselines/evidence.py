"""What the two observations in a model's zip show of VecNormalize.

`_last_obs` is the last observation that the policy was given. Under VecNormalize, `_last_original_obs` is the
same one before normalising (off-policy), or the first one of the run (on-policy and ARS). Without it, an
off-policy model keeps the observation of the step before there, and the others keep None.
"""

import contextlib
import math
from functools import cached_property

import numpy as np

from rebuild.errors import OptionError, RebuildError
from rebuild.graph.ports import Array
from rebuild.readers.baselines.saved import Saved
from rebuild.readers.baselines.vecnormalize import DictKey, VecNormalize, arrays_by_key, by_key
from rebuild.readers.common import spaces
from rebuild.readers.common.notes import Notes

REPRODUCED = 0.01
"""The error, in standard deviations, that a few more steps of training can explain."""

MISSED = 10 * REPRODUCED
"""An error past which the statistics are in doubt."""

_DEFAULT_CLIP = 10


class Evidence:
    def __init__(self, saved: Saved) -> None:
        self.saved = saved
        self._seen, self._raw = (self._observation(name) for name in ("_last_obs", "_last_original_obs"))
        # HER before 1.1 can have a Dict in one and a flat array in the other.
        self._pairs = {key: (self._seen[key], raw) for key, raw in self._raw.items() if key in self._seen}

    @cached_property
    def used(self) -> bool | None:
        """Whether training ran under VecNormalize. None if the file cannot show it."""
        data = self.saved.data
        if self.saved.is_off_policy:
            # Stacking or transposing changes the shape, but keeps the values unless they were normalised.
            reshaped = any(
                seen.shape[1:] != raw.shape[1:] and not np.isin(raw, seen).all()
                for seen, raw in self._pairs.values()
            )
            return True if reshaped or self._shows_normalising else None
        if data.get("_last_original_obs") is not None:
            return True
        return False if data.get("num_timesteps") and "_last_original_obs" in data else None

    @property
    def frames(self) -> int | None:
        """How many times as large the policy's last observation is as the raw one."""
        return next(
            (seen.size // raw.size for seen, raw in self._pairs.values() if seen.size > raw.size), None
        )

    def note_unknown(self, notes: Notes, advice: str) -> None:
        """For a model that gets no statistics, and does not show whether it needs them."""
        sizes = ((np.abs(seen).max(), np.abs(raw).max()) for seen, raw in self._pairs.values())
        if any(seen <= _DEFAULT_CLIP and raw > 2 * _DEFAULT_CLIP for seen, raw in sizes):
            notes.specific.append(
                "The last observation that the policy saw is far smaller than the raw one saved with it, as "
                f"under VecNormalize or when an episode ends. None is built in. If one was used, {advice}"
            )
        else:
            subject = "This checkpoint" if "num_timesteps" in self.saved.data else "A policy alone"
            notes.general.append(
                f"{subject} cannot show whether VecNormalize was used, and none is built in. If it was used, "
                f"{advice}"
            )

    def error(self, file: VecNormalize) -> float:
        """How far from the policy's last observation these statistics bring the raw one. Infinite if unknown.

        An on-policy zip lacks that raw one, but a file that was saved at the same time has it.
        """
        raw = self._raw if self.saved.is_off_policy else file.last_raw
        if any(key not in raw or raw[key].shape[1:] != it.mean.shape for key, it in file.statistics.items()):
            return math.inf
        return self._distance(raw | {key: it.normalise(raw[key]) for key, it in file.statistics.items()})

    def supports(self, error: float) -> bool:
        """Whether statistics with this error explain the saved observation better than none do."""
        if self.saved.is_off_policy:
            return error < self._distance(self._raw)
        return bool(self.used) and error <= REPRODUCED

    def matches_raw(self, file: VecNormalize) -> bool:
        """Whether it has statistics, and they are known to have the shape that training's had."""
        return (
            bool(file.statistics) and set(file.statistics) <= set(self._raw) and not self._other_width(file)
        )

    def contradiction(self, file: VecNormalize) -> str:
        """Why training cannot have run under these statistics. Empty if it can."""
        if other_width := self._other_width(file):
            return other_width
        # Training can run under statistics that are frozen from the start.
        if not (file.is_fresh and self._raw) or self.error(file) <= REPRODUCED:
            return ""
        if file.statistics:
            return "they were never updated (every mean is 0, and every variance 1), as in a new wrapper"
        return (
            "they have norm_obs off, and its observations were normalised" if self._shows_normalising else ""
        )

    def check(self, file: VecNormalize, notes: Notes) -> None:
        """Refuse statistics that the zip contradicts, and note those that it gives reason to doubt."""
        label, steps = self.saved.label, self.saved.data.get("num_timesteps")
        if contradiction := self.contradiction(file):
            raise OptionError(
                f"The statistics in {file.label} are not those that trained {label}: {contradiction}.",
                "Give the file that the training environment saved. If that left observations as they were, "
                "pass --no-vecnormalize.",
            )
        if self.used is False:
            notes.specific.append("A VecNormalize is built in, but the model was last trained without one.")
        elif file.statistics and isinstance(steps, int) and 1 < 10 * file.count < steps:
            notes.specific.append(
                f"The given VecNormalize has seen only {file.count:,.0f} observations, and the model "
                f"{steps:,}. Check that it is the training environment's."
            )
        elif self._is_comparable and MISSED < (error := self.error(file)) < math.inf:
            notes.specific.append(
                f"The given VecNormalize misses the model's last observation by {error:.2g} standard "
                "deviations. Check that it is from the same run, and from about the same step."
            )

    @property
    def _is_comparable(self) -> bool:
        """Whether the right statistics would reproduce the last observation. Not for ARS, which keeps its
        first one, or from a callback, which saves when the statistics' last one is a step ahead."""
        data = self.saved.data
        steps, total = data.get("num_timesteps"), data.get("_total_timesteps")
        has_finished = isinstance(steps, int) and isinstance(total, int) and steps >= total
        return self.saved.is_off_policy or (has_finished and "n_steps" in data)

    @cached_property
    def _shows_normalising(self) -> bool:
        """Whether observations were normalised, and not only rewards."""
        # VecNormalize gives float32. Its first releases gave float64.
        is_early = not self.saved.version or self.saved.version.startswith("0.")
        given = (np.float32, np.float64) if is_early else (np.float32,)
        return any(
            seen.dtype != raw.dtype or (self.saved.is_off_policy and self._leaves_space(key, seen, raw))
            for key, (seen, raw) in self._pairs.items()
            if seen.shape == raw.shape and seen.dtype in given
        )

    def _leaves_space(self, key: DictKey, seen: Array, raw: Array) -> bool:
        """Whether only the first lies outside. If both do, the environment ignores its bounds."""
        space = self._spaces.get(key)
        if not isinstance(space, spaces.Box) or space.shape != seen.shape[1:]:
            return False

        def outside(x: Array) -> bool:
            # Not by rounding, nor by the zeros that fill a stack of frames when an episode starts.
            return bool(((x != 0) & ~np.isclose(x, np.clip(x, space.low, space.high), 1e-3, 1e-6)).any())

        return outside(seen) and not outside(raw)

    @cached_property
    def _spaces(self) -> dict[DictKey, spaces.Leaf]:
        """The environment's. A descriptor can stand in for a space that is not supported."""
        with contextlib.suppress(RebuildError):
            return by_key(spaces.read_space(self.saved["observation_space"], "the observation space"))
        return {}

    def _other_width(self, file: VecNormalize) -> str:
        for key, statistics in file.statistics.items():
            if key in self._raw and (shape := self._raw[key].shape[1:]) != statistics.mean.shape:
                theirs = list(statistics.mean.shape)
                return f"their shape is {theirs}, and the raw observation that it saved has {list(shape)}"
        return ""

    def _distance(self, obs: dict[DictKey, Array]) -> float:
        """The root mean square of the differences from the policy's last observation."""
        if not obs or any(
            key not in self._seen or self._seen[key].shape != x.shape for key, x in obs.items()
        ):
            return math.inf
        differences = [np.subtract(x, self._seen[key], dtype=np.float64).ravel() for key, x in obs.items()]
        distance = float(np.sqrt(np.mean(np.concatenate(differences) ** 2)))
        return math.inf if math.isnan(distance) else distance

    def _observation(self, name: str) -> dict[DictKey, Array]:
        """The policy does not depend on it, so one that cannot be read only shows nothing."""
        with contextlib.suppress(RebuildError, ValueError, TypeError):
            return arrays_by_key(self.saved.get(name))
        return {}
