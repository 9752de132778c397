"""The wrappers of a live model that its export lacks are refused or named, and no others."""

import re
import runpy
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from sb3_contrib.common.wrappers import ActionMasker, TimeFeatureWrapper
from stable_baselines3 import A2C
from stable_baselines3.common import vec_env
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv, WarpFrame
from stable_baselines3.common.monitor import Monitor

import rebuild
from rebuild.live.baselines.wrappers import acts
from tests.support.baselines import BOUNDS, Noise, doubted, make_model, not_seen
from tests.support.episodes import assert_plays_alike, copies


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


class Shaped(gym.Wrapper):
    def reset(self, **settings):
        self.last = 0
        return super().reset(**settings)

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        reward -= np.square(action - self.last).sum() + abs(obs[0])
        self.last, speed = action.copy(), 1
        self.seen = obs
        info["height"] = obs[0]
        if obs[2] > speed:
            return obs, reward, True, truncated, info
        return obs, reward, terminated, truncated, info


class Counted(gym.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        return self.env.step(action)


class Scored(gym.Wrapper):
    def step(self, action):
        obs, _, *rest = self.env.step(action)
        return obs, self.score(obs), *rest

    def score(self, state):
        x, y, _ = state
        return x * y


class VecLogged(vec_env.VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_async(self, actions):
        self.venv.step_async(actions)

    def step_wait(self):
        result = self.venv.step_wait()
        print(result[1])
        return result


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


class Shortened(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = spaces.Box(-1, 1, (2,))

    def observation(self, obs):
        return obs[:2]


def small(env):
    return make_model(A2C, "MlpPolicy", env, policy_kwargs={"net_arch": [4]})


def named(env, **options):
    """The wrappers that are refused, and those that are only noted, each with its sentence."""
    model, problem = small(env), ""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        notes = rebuild.extract(model, accept="wrappers", **options).notes
    try:
        rebuild.extract(model, **options)
    except rebuild.OptionError as refusal:
        problem = refusal.problem
        assert refusal.advice.startswith("Pass env=model.get_env()")
    found = {match[1]: note for note in notes if (match := re.match(r"The environment's (\w+)", note))}
    refused = {name: note for name, note in found.items() if note in problem}
    return refused, {name: note for name, note in found.items() if name not in refused}


HARMLESS = (
    Monitor,
    Bonus,
    Idle,
    Shaped,
    Scored,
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
}
RESIZING = {
    "TimeFeatureWrapper": TimeFeatureWrapper,
    "Shortened": Shortened,
    "FrameStackObservation": lambda env: wrappers.FrameStackObservation(env, 2),
}


def test_harmless_wrappers_stay_quiet():
    env = vec_env.VecNormalize(vec_env.VecCheckNan(vec_env.DummyVecEnv([pendulum(*HARMLESS[1:])])))
    assert named(VecLogged(vec_env.VecMonitor(env))) == ({}, {})


def test_wrappers_that_have_nothing_to_do_stay_quiet():
    env = pendulum(wrappers.FlattenObservation, lambda env: wrappers.DtypeObservation(env, np.float64))
    assert named(env()) == ({}, {})
    assert set(named(wrappers.DtypeObservation(pendulum()(), np.float16))[0]) == {"DtypeObservation"}


def test_env_may_have_wrappers_that_only_shape_rewards():
    env = copies(BOUNDS, BOUNDS, lambda env: Counted(CHANGING["RescaleAction"](env)))
    model = small(env)
    assert_plays_alike(rebuild.extract(model, env=model.get_env()), model, env)


STEP = "obs, *rest = self.env.step(action)"


@pytest.mark.parametrize(
    "lines",
    [
        (STEP, "obs *= 2"),
        (STEP, "obs[0] = 0"),
        (STEP, "obs = obs / 2"),
        (STEP, "obs.fill(0)"),
        (STEP, "np.clip(obs, -1, 1, out=obs)"),
        (STEP, "np.random.shuffle(obs)"),
        (STEP, "part = obs[:2]", "part -= 1"),
        (STEP, "view = np.asarray(obs)", "view -= 1"),
        (STEP, "for part in obs: part -= 1"),
        (STEP, "self.halve(obs)"),
        (STEP, "self.kept = obs", "self.kept[0] = 0"),
        (STEP, "self.kept = obs", "self.halve_kept()"),
        (STEP, "if rest[1]: return -obs, *rest"),
        (STEP, "if rest[1]: obs, _ = self.env.reset()"),
        (STEP, STEP),
        (f"for _ in range(4): {STEP}",),
        ("action = action * 2", STEP),
        ("if action[0] < 0: action[0] = 0", STEP),
        ("self.halve(action)", STEP),
        ("obs, *rest = self.env.unwrapped.step(action)",),
        ("_, *rest = self.env.step(action)", "obs = self.unwrapped.state"),
    ],
)
def test_a_step_that_may_change_something_is_not_taken_to_pass_it_on(lines, tmp_path):
    def wrapper(name, *lines):
        body = "".join(f"        {line}\n" for line in (*lines, "return obs, *rest"))
        helpers = "    def halve(self, x): x /= 2\n    def halve_kept(self): self.kept /= 2\n"
        (tmp_path / name).write_text(f"class Own(gym.Wrapper):\n{helpers}    def step(self, action):\n{body}")
        return runpy.run_path(str(tmp_path / name), {"gym": gym})["Own"](Noise(BOUNDS, BOUNDS))

    assert acts(wrapper("changing.py", *lines)) and not acts(wrapper("passing.py", STEP))


def test_each_gymnasium_wrapper_that_changes_something_is_refused_unless_the_size_shows_it():
    refused, noted = named(pendulum(*HARMLESS, *CHANGING.values(), *RESIZING.values(), Idle, patched)())
    assert (set(refused), set(noted)) == ({*CHANGING, "Idle"}, set(RESIZING))
    assert "changes observations" in refused["Doubled"] and "changes actions" in refused["RescaleAction"]


def test_a_time_feature_does_not_hide_the_wrapper_whose_space_it_overwrites():
    refused, noted = named(pendulum(Doubled, TimeFeatureWrapper)())
    assert (set(refused), set(noted)) == ({"Doubled"}, {"TimeFeatureWrapper"})


def test_atari_preprocessing_is_only_noted():
    env = MaxAndSkipEnv(Noise(spaces.Box(0, 255, (9, 8, 3), np.uint8), BOUNDS))
    assert set(named(env, channels_last=True)[0]) == {"MaxAndSkipEnv"}
    # The class is the library's, but its constructor needs OpenCV.
    warped = gym.ObservationWrapper(env)
    warped.__class__ = WarpFrame
    refused, noted = named(warped, channels_last=True)
    assert (refused, set(noted)) == ({}, {"MaxAndSkipEnv", "WarpFrame"})


def test_every_member_of_a_vec_env_is_looked_at():
    assert set(named(vec_env.DummyVecEnv([pendulum(), pendulum(Doubled)]))[0]) == {"Doubled"}


def test_the_advice_gives_the_action_of_training():
    env = copies(BOUNDS, BOUNDS, CHANGING["RescaleAction"])
    model = small(env)
    doubted("wrappers", "RescaleAction changes actions", model)
    assert_plays_alike(rebuild.extract(model, env=model.get_env()), model, env)
    scale, offset = (BOUNDS.high - BOUNDS.low) / 2, (BOUNDS.high + BOUNDS.low) / 2
    assert_plays_alike(rebuild.extract(model, action_scale=scale, action_offset=offset), model, env)
    doubted("wrappers", "RescaleAction", model, action_scale=scale)


def test_a_rescaling_to_the_same_bounds_is_none():
    assert named(wrappers.RescaleAction(pendulum()(), np.float32(-2), np.float32(2))) == ({}, {})


def test_a_wrapper_after_vecnormalize_cannot_be_applied_in_front_of_the_export():
    stacked = vec_env.VecFrameStack(vec_env.DummyVecEnv([pendulum(Doubled)]), 2)
    refused, noted = named(VecShifted(vec_env.VecNormalize(stacked)))
    after = {name: "vecnormalize=False" in note for name, note in refused.items()}
    assert (after, set(noted)) == ({"VecShifted": True, "Doubled": False}, {"VecFrameStack"})


def test_a_wrapper_after_the_frames_that_are_built_in_is_refused_whatever_its_size():
    env = pendulum(RESIZING["FrameStackObservation"], wrappers.FlattenObservation, Shortened)()
    refused, noted = named(env, frame_stack=2, stacked_by="FrameStackObservation")
    assert (set(refused), noted) == ({"Shortened"}, {})


def test_turning_images_is_built_in_with_channels_last():
    env = Noise(spaces.Box(0, 255, (4, 5, 3), np.uint8), BOUNDS)
    assert "channels_last=True" in named(env)[1]["VecTransposeImage"]
    assert named(env, channels_last=True) == ({}, {})


def test_wrappers_in_worker_processes():
    def make():
        class OnlyThere(gym.Wrapper):
            pass

        return OnlyThere(pendulum(*HARMLESS, Doubled, wrappers.NormalizeObservation, TimeFeatureWrapper)())

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # JAX warns of a fork, although the worker never uses it.
        env = vec_env.SubprocVecEnv([make], "fork")
    model = small(env)
    try:
        refused, noted = named(env)
        assert set(refused) - {"TimeLimit"} == {"OnlyThere", "Doubled", "NormalizeObservation"}
        assert set(noted) == {"TimeFeatureWrapper"}
        assert env.reset().shape == (1, 4)
    finally:
        env.close()
    assert "SubprocVecEnv" in not_seen(rebuild.extract(model))
