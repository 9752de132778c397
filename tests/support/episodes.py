"""Plays a real vectorised environment whose copies end their episodes at different times."""

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv

from tests.support.baselines import Noise, assert_same


class Bare(Noise):
    """It keeps the last observation that it gave, and the last action that it got."""

    def __init__(self, observation_space, action_space, length):
        super().__init__(observation_space, action_space)
        self.observation_space.seed(length)
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.frame, info = super().reset()
        return self.frame, info

    def step(self, action):
        self.frame, reward, _, _, info = super().step(action)
        self.action = action
        return self.frame, reward, self.steps == self.length, False, info


def copies(observation_space, action_space, wrap=lambda env: env, lengths=(1, 3, 7)):
    return DummyVecEnv([lambda n=n: wrap(Bare(observation_space, action_space, n)) for n in lengths])


def assert_plays_alike(policy, model, env, steps=12):
    """The policy gets the bare frames, and must give what the bare environments then get."""
    bare = [member.unwrapped for member in env.unwrapped.envs]
    obs, starts, ours, theirs, seen = env.reset(), np.ones(len(bare), bool), None, None, []
    for _ in range(steps):
        frames = [member.frame for member in bare]
        is_dict = isinstance(bare[0].observation_space, gym.spaces.Dict)
        frames = (
            {key: np.stack([it[key] for it in frames]) for key in frames[0]} if is_dict else np.stack(frames)
        )
        got, ours = policy.predict(frames, ours, starts)
        action, theirs = model.predict(obs, theirs, starts, deterministic=True)
        obs, _, starts, _ = env.step(action)
        assert_same(got, np.stack([member.action for member in bare]))
        seen.append(got)
    assert len(np.unique(seen)) > steps
