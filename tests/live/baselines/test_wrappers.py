"""The wrappers of a live model that its export lacks are named, and no others."""

import re
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from sb3_contrib.common.wrappers import ActionMasker, TimeFeatureWrapper
from stable_baselines3 import A2C
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor

import rebuild
from tests.support.baselines import BOUNDS, Noise, make_model


class Doubled(gym.ObservationWrapper):
    def observation(self, obs):
        return 2 * obs


class Reversed(gym.Wrapper):
    def step(self, action):
        return self.env.step(-action)


class Bonus(gym.RewardWrapper):
    def reward(self, reward):
        return reward + 1


class Idle(gym.Wrapper):
    pass


class TimeLimit(Reversed):
    """Not the library's."""


class VecShifted(vec_env.VecEnvWrapper):
    def reset(self):
        return self.venv.reset() + 1

    def step_wait(self):
        obs, *rest = self.venv.step_wait()
        return obs + 1, *rest


def pendulum(*layers):
    def make():
        env = gym.make("Pendulum-v1")
        for layer in layers:
            env = layer(env)
        return env

    return make


def patched(env):
    env.step = lambda action: env.env.step(-action)
    return env


def named(env, policy="MlpPolicy", **options):
    """The notes on wrappers, by name. Each must also be a warning, at the caller's line."""
    model = make_model(A2C, policy, env, policy_kwargs={"net_arch": [4]})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        notes = rebuild.extract(model, **options).notes
    assert [str(it.message) for it in caught] == list(notes[: len(caught)])
    assert all(it.filename == __file__ for it in caught)
    found = {match[1]: note for note in notes if (match := re.match(r"The environment's (\w+)", note))}
    assert len(found) == len(caught)
    return found


HARMLESS = (
    Monitor,
    Bonus,
    Idle,
    wrappers.NormalizeReward,
    wrappers.RecordEpisodeStatistics,
    lambda env: wrappers.ClipReward(env, -1, 1),
    lambda env: ActionMasker(env, lambda env: None),
)
CHANGING = {
    "Doubled": Doubled,
    "Reversed": Reversed,
    "TimeLimit": TimeLimit,
    "NormalizeObservation": wrappers.NormalizeObservation,
    "RescaleAction": lambda env: wrappers.RescaleAction(env, np.float32(-1), np.float32(1)),
    "TimeFeatureWrapper": TimeFeatureWrapper,
    "FrameStackObservation": lambda env: wrappers.FrameStackObservation(env, 2),
}


def test_harmless_wrappers_stay_quiet():
    env = vec_env.VecNormalize(vec_env.VecCheckNan(vec_env.DummyVecEnv([pendulum(*HARMLESS[1:])])))
    assert named(vec_env.VecMonitor(env)) == {}


def test_each_gymnasium_wrapper_that_changes_something_is_named():
    found = named(pendulum(*HARMLESS, *CHANGING.values(), Idle, patched)())
    assert set(found) == {*CHANGING, "Idle"}
    assert "changes observations" in found["Doubled"] and "changes actions" in found["RescaleAction"]


def test_every_member_of_a_vec_env_is_looked_at():
    assert set(named(vec_env.DummyVecEnv([pendulum(), pendulum(Doubled)]))) == {"Doubled"}


def test_a_wrapper_after_vecnormalize_cannot_be_applied_in_front_of_the_export():
    stacked = vec_env.VecFrameStack(vec_env.DummyVecEnv([pendulum()]), 2)
    found = named(VecShifted(vec_env.VecNormalize(stacked)))
    assert {name: "vecnormalize=False" in note for name, note in found.items()} == {
        "VecShifted": True,
        "VecFrameStack": False,
    }


def test_turning_images_is_built_in_with_channels_last():
    env = Noise(spaces.Box(0, 255, (4, 5, 3), np.uint8), BOUNDS)
    assert "channels_last=True" in named(env)["VecTransposeImage"]
    assert named(env, channels_last=True) == {}


def test_wrappers_in_worker_processes():
    def make():
        class OnlyThere(gym.Wrapper):
            pass

        return OnlyThere(pendulum(*HARMLESS, Doubled, wrappers.NormalizeObservation)())

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # JAX warns of a fork, although the worker never uses it.
        env = vec_env.SubprocVecEnv([make], "fork")
    model = make_model(A2C, "MlpPolicy", env, policy_kwargs={"net_arch": [4]})
    try:
        assert set(named(env)) - {"TimeLimit"} == {"OnlyThere", "Doubled", "NormalizeObservation"}
        assert env.reset().shape == (1, 3)
    finally:
        env.close()
    with pytest.warns(UserWarning, match="cannot be seen"):
        assert "SubprocVecEnv" in rebuild.extract(model).notes[0]
