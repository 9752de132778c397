"""Copies of a live environment's wrappers around a stand-in, which show what they make of any observation.

The user's environment is neither reset nor stepped, and its statistics and frames stay as they are.
"""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common import vec_env

from rebuild.live.baselines.wrappers import frame_stacks

_CHANGED_BY_STEPS = ("obs_queue", "stacked_obs")


class Replica:
    """The first steps of as many episodes as there are rows."""

    def __init__(self, wrappers: Sequence[Any], bare: Any, rows: int) -> None:
        """`wrappers` go from the bare environment outwards."""
        inner = [wrapper for wrapper in wrappers if isinstance(wrapper, gymnasium.Env)]
        self._stand_ins = [_StandIn(bare) for _ in range(rows)]
        members = [functools.partial(functools.reduce, _gym_copy, inner, env) for env in self._stand_ins]
        self._env = functools.reduce(_vec_copy, wrappers[len(inner) :], vec_env.DummyVecEnv(members))
        self._has_started = False

    def observe(self, frames: Sequence[Any]) -> Any:
        """The batch that the model is given when each bare environment has given its frame."""
        for stand_in, frame in zip(self._stand_ins, frames, strict=True):
            stand_in.frame = frame
        if self._has_started:
            return self._env.step(np.zeros(len(frames)))[0]
        self._has_started = True
        return self._env.reset()


class _StandIn(gymnasium.Env):  # type: ignore[misc]
    frame: Any

    def __init__(self, bare: Any) -> None:
        self.observation_space, self.action_space = bare.observation_space, bare.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self.frame, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self.frame, 0.0, False, False, {}


def _copy(wrapper: Any, **changes: Any) -> Any:
    """A copy with `changes`. Under `copy.copy`, a VecNormalize would drop some of its attributes."""
    replica, attributes = object.__new__(type(wrapper)), vars(wrapper)
    own = {name: copy.deepcopy(attributes[name]) for name in _CHANGED_BY_STEPS if name in attributes}
    vars(replica).update(attributes | own | changes)
    return replica


def _gym_copy(env: Any, wrapper: Any) -> Any:
    if "obs_rms" not in vars(wrapper):
        return _copy(wrapper, env=env)
    # Before 1.0, Gymnasium's NormalizeObservation has no switch that freezes it.
    return _copy(wrapper, env=env, obs_rms=_copy(wrapper.obs_rms, update=lambda batch: None))


def _vec_copy(venv: Any, wrapper: Any) -> Any:
    rows = venv.num_envs
    if isinstance(wrapper, vec_env.VecNormalize):
        return _copy(wrapper, venv=venv, num_envs=rows, training=False, returns=np.zeros(rows))
    replica = _copy(wrapper, venv=venv, num_envs=rows)
    if isinstance(wrapper, vec_env.VecFrameStack):
        for stack in frame_stacks(replica).values():
            stack.stacked_obs = np.repeat(stack.stacked_obs[:1], rows, 0)
    return replica
