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
_OWN_FILE = "Give the statistics that the training environment had when the model was saved."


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
        ratios = (seen.size // raw.size for seen, raw in self._pairs.values() if seen.size > raw.size)
        return next(ratios, None)

    @cached_property
    def is_undecided(self) -> bool:
        """Whether observations may have been normalised, although nothing shows it."""
        if self.used is not None:
            return False
        if self._spaces and not any(isinstance(space, spaces.Box) for space in self._spaces.values()):
            return False
        return not self._pairs or any(
            seen.dtype in self._normalised_types or seen.size != raw.size
            for seen, raw in self._pairs.values()
        )

    def doubt_if_shrunk(self, notes: Notes, advice: str) -> None:
        """Doubt a model that gets no statistics, if what its policy last saw looks normalised."""
        if any(
            seen.dtype in self._normalised_types
            and np.abs(seen).max() <= _DEFAULT_CLIP < np.abs(raw).max() / 2
            for seen, raw in self._pairs.values()
        ):
            notes.doubt(
                "statistics",
                "The last observation that the policy saw is far smaller than the raw one saved with it, as "
                "under VecNormalize or when an episode ends. No VecNormalize is built in.",
                advice,
            )

    def error(self, file: VecNormalize) -> float:
        """How far from the policy's last observation these statistics bring the raw one. Infinite if unknown.

        An on-policy zip lacks that raw one, but a file that was saved at the same time has it.
        """
        raw = self._raw if self.saved.is_off_policy else file.last_raw
        entries = file.statistics.items()
        if any(key not in raw or raw[key].shape[1:] != own.mean.shape for key, own in entries):
            return math.inf
        return self._distance(raw | {key: own.normalise(raw[key]) for key, own in entries})

    def supports(self, error: float) -> bool:
        """Whether statistics with this error explain the saved observation better than none do."""
        if self.saved.is_off_policy:
            return error < self._distance(self._raw)
        return bool(self.used) and error <= REPRODUCED

    def is_of_same_step(self, file: VecNormalize) -> bool:
        """Whether the file has counted the model's steps, and each environment's first observation."""
        steps, each = self.saved.steps, self.steps_of_each_env
        return bool(steps and each and round(file.count) == steps + steps // each)

    def matches_raw(self, file: VecNormalize) -> bool:
        """Whether the file has statistics, and they have the shape of the raw observation in the zip."""
        keys = set(file.statistics)
        return bool(keys) and keys <= set(self._raw) and not self._other_width(file)

    def contradiction(self, file: VecNormalize) -> str:
        """Why training cannot have run under these statistics. Empty if it can."""
        if other_width := self._other_width(file):
            return other_width
        # Training can run under statistics that are frozen from the start.
        if not (file.is_fresh and self._raw) or self.error(file) <= REPRODUCED:
            return ""
        if file.statistics:
            return "they were never updated (every mean is 0, and every variance 1), as in a new wrapper"
        if self._shows_normalising:
            return "they have norm_obs off, and its observations were normalised"
        return ""

    def refuse_contradicted(self, file: VecNormalize) -> None:
        if contradiction := self.contradiction(file):
            raise OptionError(
                f"The statistics in {file.label} are not those that trained {self.saved.label}: "
                f"{contradiction}.",
                "Give the file that the training environment saved. If that left observations as they were, "
                "pass --no-vecnormalize.",
            )

    def check(self, file: VecNormalize, notes: Notes) -> None:
        """Refuse statistics that the zip contradicts, and doubt those that it speaks against."""
        self.refuse_contradicted(file)
        error = self.error(file)
        if not file.statistics or (error <= REPRODUCED and self.used is not False):
            return
        self.check_history(file, notes)
        if self.is_comparable and MISSED + self._last_update < error < math.inf:
            notes.doubt(
                "statistics",
                f"The VecNormalize misses the model's last observation by {error:.2g} standard deviations, "
                "so its statistics are from another run or step, or their environment ran on before they "
                "were saved.",
                f"{_OWN_FILE} If that environment only ran on, as in `evaluate_policy`, accept this.",
            )
        for key, theirs in file.space.items():
            if key in file.statistics and _have_other_bounds(self._spaces.get(key), theirs):
                what = "The observation" if key is None else f"The entry {key!r}"
                notes.doubt(
                    "statistics",
                    f"{what} has other bounds in the VecNormalize than in the model, as if the two were "
                    "from different runs.",
                    _OWN_FILE,
                )

    def check_history(self, file: VecNormalize, notes: Notes) -> None:
        """Doubt statistics that cannot have been gathered while the model was trained."""
        steps = self.saved.steps
        if self.used is False:
            notes.doubt(
                "statistics",
                "The model was last trained without VecNormalize, so normalised observations are new to it.",
                "Leave the VecNormalize out, with --no-vecnormalize.",
            )
        elif is_too_few(file.count, file.is_fresh, steps):
            notes.doubt("statistics", too_few("The VecNormalize", file.count, steps), _OWN_FILE)

    @property
    def steps_of_each_env(self) -> int | None:
        """The steps that one environment took. Not by `n_envs`, which `load` sets to the new count."""
        steps, starts = self.saved.steps, self._observation("_last_episode_starts").get(None)
        return steps if steps is None or starts is None else steps // starts.size

    @property
    def is_comparable(self) -> bool:
        """Whether the right statistics would reproduce the last observation. Not for ARS, which keeps its
        first one, or from a callback, which saves when the statistics' last one is a step ahead."""
        return self.saved.is_off_policy or (self._has_finished and "n_steps" in self.saved.data)

    @property
    def _has_finished(self) -> bool:
        """Whether training had ended. The step count cannot tell: a callback can save at the last step."""
        remaining = self.saved.data.get("_current_progress_remaining")
        return isinstance(remaining, int | float) and remaining <= 0

    @property
    def _last_update(self) -> float:
        """The error that the right statistics may have, since a callback saves them one update later."""
        steps = self.steps_of_each_env
        return 0 if self._has_finished or not steps else 4 / steps

    @property
    def _normalised_types(self) -> tuple[type, ...]:
        """The types that VecNormalize may have given: float32, and in its first releases float64."""
        is_early = not self.saved.version or self.saved.version.startswith("0.")
        return (np.float32, np.float64) if is_early else (np.float32,)

    @cached_property
    def _shows_normalising(self) -> bool:
        """Whether observations were normalised, and not only rewards."""
        return any(
            seen.dtype != raw.dtype or (self.saved.is_off_policy and self._leaves_space(key, seen, raw))
            for key, (seen, raw) in self._pairs.items()
            if seen.shape == raw.shape and seen.dtype in self._normalised_types
        )

    def _leaves_space(self, key: DictKey, seen: Array, raw: Array) -> bool:
        """Whether only `seen` lies outside the space. If both do, the environment ignores its bounds."""
        space = self._spaces.get(key)
        if not isinstance(space, spaces.Box) or space.shape != seen.shape[1:]:
            return False

        def outside(x: Array) -> bool:
            # Not by rounding, nor by the zeros that fill a stack of frames when an episode starts.
            return bool(((x != 0) & ~np.isclose(x, np.clip(x, space.low, space.high), 1e-3, 1e-6)).any())

        return outside(seen) and not outside(raw)

    @cached_property
    def _spaces(self) -> dict[DictKey, spaces.Leaf]:
        """The environment's observation spaces. Empty if unsupported, as a descriptor can stand in."""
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
        seen = {key: _newest_frame(self._seen[key], x.shape) for key, x in obs.items() if key in self._seen}
        if not obs or any(key not in seen or seen[key].shape != x.shape for key, x in obs.items()):
            return math.inf
        differences = [np.subtract(x, seen[key], dtype=np.float64).ravel() for key, x in obs.items()]
        distance = float(np.sqrt(np.mean(np.concatenate(differences) ** 2)))
        return math.inf if math.isnan(distance) else distance

    def _observation(self, name: str) -> dict[DictKey, Array]:
        """A saved observation. Empty if it cannot be read, since the policy does not depend on it."""
        with contextlib.suppress(RebuildError, ValueError, TypeError):
            return arrays_by_key(self.saved.get(name))
        return {}


def is_too_few(count: float, is_fresh: bool, steps: int | None) -> bool:
    """Whether statistics of `count` observations are not those of a training of `steps` steps."""
    if count < 1 and not is_fresh:
        return False  # They were assigned, so their count says nothing.
    return is_fresh if steps is None else 10 * count < steps


def too_few(subject: str, count: float, steps: int | None) -> str:
    """The message for statistics of which `is_too_few` holds."""
    trained = "" if steps is None else f", against {steps:,} steps of training"
    return (
        f"{subject} has seen only {count:,.0f} observations{trained}, so its statistics are a new wrapper's."
    )


def _newest_frame(seen: Array, shape: tuple[int, ...]) -> Array:
    """The part of `seen` with this shape, if VecFrameStack stacked what VecNormalize gave."""
    is_stacked = len(shape) == 2 and seen.shape[:-1] == shape[:-1] and seen.shape[-1] % shape[-1] == 0
    return seen[:, -shape[-1] :] if is_stacked else seen


def _have_other_bounds(space: spaces.Leaf | None, theirs: spaces.Leaf) -> bool:
    if not (isinstance(space, spaces.Box) and isinstance(theirs, spaces.Box) and space.shape == theirs.shape):
        return False
    is_same = np.allclose(space.low, theirs.low) and np.allclose(space.high, theirs.high)
    return bool(np.isfinite(space.low).any()) and not is_same
