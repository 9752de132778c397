"""What `VecNormalize.save()` wrote, and whether it fits a policy's observation."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from rebuild.containers import pickles
from rebuild.containers.archive import HEAD_BYTES
from rebuild.containers.arrays import as_array, as_float, find_array
from rebuild.containers.kinds import file_kind
from rebuild.containers.records import Record, class_name, describe, expect, is_call
from rebuild.errors import CheckpointError, OptionError, UnsupportedError
from rebuild.graph.ports import Array
from rebuild.readers.common import spaces

DictKey = str | None
"""A key of a Dict observation, or None for a plain observation."""


@dataclass(frozen=True, eq=False)
class Statistics:
    mean: Array
    std: Array
    clip: Array
    """One bound, or one for each element in the shape of `mean`."""

    def normalise(self, raw: Array) -> Array:
        return np.asarray(np.clip((raw - self.mean) / self.std, -self.clip, self.clip), np.float32)

    def distance(self, other: "Statistics") -> float:
        """By how many standard deviations the two differ, on observations that are typical for `other`."""
        if self.mean.shape != other.mean.shape or np.any(self.clip != other.clip):
            return math.inf
        spread = np.where(np.isinf(other.std), 1, other.std)
        typical = np.stack([other.mean - spread, other.mean + spread])
        return float(np.sqrt(np.mean((self.normalise(typical) - other.normalise(typical)) ** 2)))


@dataclass(frozen=True, eq=False)
class VecNormalize:
    label: str
    statistics: dict[DictKey, Statistics]
    """The statistics of each normalised entry. Empty if only rewards are normalised."""
    space: dict[DictKey, spaces.Leaf]
    hidden_images: frozenset[DictKey]
    """The entries that are uint8 images, although VecNormalize gave them a float32 space."""
    count: float
    """How many observations it has seen."""
    is_fresh: bool
    """Whether every mean is still 0 and every variance 1."""
    last_raw: dict[DictKey, Array]
    """The last batch of observations that it was given, if any."""

    def distance(self, other: "VecNormalize") -> float:
        """The distance between the statistics of the entry in which the two differ most."""
        if self.statistics.keys() != other.statistics.keys():
            return math.inf
        return max((own.distance(other.statistics[key]) for key, own in self.statistics.items()), default=0)

    def misfit(self, space: spaces.Space) -> str:
        """Why these statistics cannot belong to this observation space. Empty if they can."""
        leaves = by_key(space)
        for key, statistics in self.statistics.items():
            if key not in leaves:
                return f"they are for {_keys(self.statistics)}, and the policy takes {_keys(leaves)}"
            leaf, shape = leaves[key], statistics.mean.shape
            # Before 1.7 an image stayed one, and could be made channel-first after it was normalised.
            transposed = is_image(leaf) and shape == (*leaf.shape[1:], leaf.shape[0])
            if shape != leaf.shape and not transposed:
                what = "the observation" if key is None else repr(key)
                return f"their shape is {list(shape)}, and that of {what} is {list(leaf.shape)}"
        return ""

    def require_fit(self, space: spaces.Space) -> None:
        if misfit := self.misfit(space):
            raise OptionError(
                f"The statistics in {self.label} do not fit this policy: {misfit}.",
                "Give this run's own VecNormalize file. If frames were stacked after normalising, add "
                "--frame-stack N --stacked-by VecFrameStack.",
            )


def by_key(space: spaces.Space) -> dict[DictKey, spaces.Leaf]:
    return {**space} if isinstance(space, dict) else {None: space}  # type: ignore[dict-item]


def is_image(space: spaces.Leaf) -> bool:
    """Whether Stable-Baselines3 takes this space for an image."""
    if not (isinstance(space, spaces.Box) and len(space.shape) == 3 and space.dtype == np.uint8):
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def looks_like_vecnormalize(head: bytes) -> bool:
    """Whether a file with these first bytes is a pickled VecNormalize, or a subclass of it."""
    names = pickles.leading_names(head)
    return "VecNormalize" in names[:2] or {"norm_obs", "obs_rms"} <= set(names)


def parse(data: bytes, label: str) -> VecNormalize:
    advice = "--vecnormalize takes what `VecNormalize.save()` wrote."
    if file_kind(data[:HEAD_BYTES]) not in ("pickle", "lfs pointer"):
        raise OptionError(f"{label} is not a pickle.", advice)
    saved = pickles.loads(data, label)
    if not is_call(saved, "stable_baselines3.common.vec_env.vec_normalize", "VecNormalize"):
        if isinstance(saved, Record) and "obs_rms" in saved.attributes:
            raise UnsupportedError(
                f"{label} holds a {class_name(saved)}, whose code may normalise in a way of its own.",
                "If it does not, copy its statistics into a plain VecNormalize and save that.",
            )
        raise OptionError(f"{label} holds {describe(saved)}, not a VecNormalize.", advice)

    space = by_key(spaces.read_space(saved["observation_space"], f"the observation space in {label}"))
    clip, epsilon = (as_array(saved[name], name).astype(np.float64) for name in ("clip_obs", "epsilon"))
    running = {key: expect(rms, Record, "obs_rms") for key, rms in _by_key(saved.get("obs_rms")).items()}
    keys: list[DictKey] = []
    if saved["norm_obs"]:
        if not running:
            raise CheckpointError(f"{label} normalises observations, but holds no statistics.")
        # Before 1.4 every key was normalised, and no list was kept.
        keys = list(running) if None in running else _listed(saved.get("norm_obs_keys", running))
    last = arrays_by_key(saved.get("old_obs"))
    return VecNormalize(
        label,
        {key: _statistics(running[key], epsilon, clip, label) for key in keys},
        space,
        frozenset(key for key in running if key in space and _hides_image(space[key], clip, last.get(key))),
        max((as_float(rms.get("count", 0), "obs_rms.count") for rms in running.values()), default=0),
        all(map(_is_fresh, running.values())),
        last,
    )


def arrays_by_key(saved: Any) -> dict[DictKey, Array]:
    """A saved batch of observations, without any entry that is not plain numbers."""
    found = {key: find_array(value) for key, value in _by_key(saved).items()}
    return {key: array for key, array in found.items() if isinstance(array, np.ndarray) and array.size}


def _by_key(saved: Any) -> dict[DictKey, Any]:
    return saved if isinstance(saved, dict) else {} if saved is None else {None: saved}


def _listed(keys: Any) -> list[DictKey]:
    """`norm_obs_keys`, which is any collection, as a list. Protocol 3 saves a set as a call on a list."""
    if is_call(keys, "builtins", "set", "frozenset"):
        keys = keys.args[0]
    return list(keys) if isinstance(keys, tuple | dict) else expect(keys, list, "norm_obs_keys")


def _is_fresh(running: Record) -> bool:
    mean, variance = (as_array(running[name], f"obs_rms.{name}") for name in ("mean", "var"))
    return not mean.any() and bool((variance == 1).all())


def _statistics(running: Record, epsilon: Array, clip: Array, label: str) -> Statistics:
    mean, variance = (
        as_array(running[name], f"obs_rms.{name}").astype(np.float64) for name in ("mean", "var")
    )
    epsilon = _for_each_element(epsilon, variance.shape, f"epsilon in {label}")
    clip = _for_each_element(clip, mean.shape, f"clip_obs in {label}")
    sound = np.isfinite(mean).all() and (variance + epsilon > 0).all()
    if not sound or mean.shape != variance.shape:
        problem = f"The statistics in {label} hold NaN, an infinite mean or a variance that is not positive."
        raise CheckpointError(problem, "An observation was probably NaN in training: use an earlier file.")
    return Statistics(mean, np.sqrt(variance + epsilon), clip)


def _for_each_element(setting: Array, shape: tuple[int, ...], what: str) -> Array:
    """A setting as NumPy broadcasts it over one observation, or one number if all are the same."""
    with contextlib.suppress(ValueError):
        spread = np.broadcast_to(setting, (1, *shape))[0]
        if spread.size and not np.isnan(spread).any():
            return np.asarray(spread.flat[0] if np.all(spread == spread.flat[0]) else spread)
    raise CheckpointError(
        f"The {what} is neither a number, nor one for each element of an observation of shape {list(shape)}.",
        "Give the VecNormalize that training ran under.",
    )


def _hides_image(space: spaces.Leaf, clip: Array, last_raw: Array | None) -> bool:
    if not (isinstance(space, spaces.Box) and len(space.shape) == 3 and space.dtype == np.float32):
        return False
    if last_raw is not None:
        return bool(last_raw.dtype == np.uint8)
    return bool(np.array_equal(space.low, -space.high) and np.isin(space.high, clip.astype(np.float32)).all())


def _keys(entries: dict[DictKey, Any]) -> str:
    return "a plain observation" if None in entries else f"the keys {list(entries)}"
