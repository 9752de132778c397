"""`env=`: from the bare environment's observation to the action that it gets, beside the real wrappers."""

import gymnasium as gym
import numpy as np
import pytest
import sbx
from gymnasium import spaces, wrappers
from stable_baselines3 import PPO
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor

import rebuild
from tests.support.baselines import BOUNDS, VECTOR, Noise, make_model
from tests.support.episodes import Bare, assert_plays_alike, copies

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:The environment's")]

IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
MIXED = spaces.Dict(
    [
        ("z", VECTOR),
        ("pick", spaces.Discrete(3, start=2)),
        ("a", spaces.MultiDiscrete([2, 3])),
        ("bits", spaces.MultiBinary(2)),
    ]
)
WIDE = spaces.Box(-50, 50, (2,))


def stack(count, **settings):
    return lambda env: wrappers.FrameStackObservation(env, count, **settings)


def rescale(env):
    return wrappers.RescaleAction(env, np.float32(-7), np.float32(9))


def bounded(env):
    """Stable-Baselines3 wants bounds, which ClipAction takes away."""
    env = wrappers.ClipAction(env)
    env.action_space = spaces.Box(-50, 50, env.action_space.shape)
    return env


def made(space, actions=WIDE, inner=(), outer=(), cls=PPO, lengths=(1, 3, 7)):
    def wrap(env):
        for wrapper in inner:
            env = wrapper(env)
        return Monitor(env)

    env = copies(space, actions, wrap, lengths)
    for wrapper in outer:
        env = wrapper(env)
    kind = (
        "MultiInput"
        if isinstance(env.observation_space, spaces.Dict)
        else "Cnn"
        if env.observation_space.dtype == np.uint8
        else "Mlp"
    )
    model = make_model(cls, f"{kind}Policy", env)
    env.reset()
    for _ in range(10):
        env.step(np.zeros((len(lengths), *actions.shape), np.float32))
    if normaliser := model.get_vec_normalize_env():
        normaliser.training = False
    if wrappers.NormalizeObservation in inner:
        for member in env.unwrapped.envs:
            member.set_wrapper_attr("update_running_mean", False)
    return model, env


def frames(count, **settings):
    return lambda env: vec_env.VecFrameStack(env, count, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"space": VECTOR},
        {"space": VECTOR, "outer": [vec_env.VecNormalize, frames(3), vec_env.VecMonitor]},
        {"space": VECTOR, "outer": [frames(2), vec_env.VecNormalize], "cls": sbx.SAC},
        {"space": spaces.Box(-1, 1, (2, 3)), "outer": [frames(2, channels_order="first"), frames(2)]},
        {"space": IMAGE, "outer": [frames(2)]},
        {"space": IMAGE, "outer": [vec_env.VecTransposeImage, frames(2)]},
        {
            "space": spaces.Dict(image=IMAGE, state=VECTOR),
            "outer": [frames(2), lambda it: vec_env.VecNormalize(it, norm_obs_keys=["state"])],
        },
        {
            "space": VECTOR,
            "inner": [wrappers.NormalizeObservation, stack(3), wrappers.FlattenObservation],
            "lengths": [4],
        },
        {"space": VECTOR, "inner": [stack(2, padding_type="zero")], "outer": [vec_env.VecNormalize]},
        {"space": MIXED, "inner": [wrappers.FlattenObservation]},
        {"space": MIXED, "inner": [stack(2), wrappers.FlattenObservation]},
        {"space": VECTOR, "actions": BOUNDS, "inner": [rescale]},
        {"space": VECTOR, "actions": BOUNDS, "inner": [rescale, bounded]},
        {"space": VECTOR, "actions": BOUNDS, "inner": [bounded, rescale]},
    ],
)
def test_the_wrappers_are_built_in_in_their_order(settings):
    model, env = made(**settings)
    policy = rebuild.extract(model, env=model.get_env())
    assert_plays_alike(policy, model, env)
    assert not any("wrapper" in note for note in policy.notes)
    # `predict` turns images by itself, so the environment that the user made serves too.
    assert_plays_alike(rebuild.extract(model.policy, env=env), model, env)


def test_a_plain_environment_with_sampling_and_scaling():
    model, env = made(VECTOR, BOUNDS, [stack(2), rescale], lengths=[5])
    policy = rebuild.extract(model, env=env.envs[0], sample=True, action_scale=1)
    assert_plays_alike(policy, model, env)
    assert policy.describe()["outputs"][0]["space"]["low"] == [-2, 0.1, -1]


def test_each_copy_has_its_own_normaliser():
    model, env = made(VECTOR, inner=[wrappers.NormalizeObservation])
    assert "The first one's is built in" in rebuild.extract(model, env=env).notes[0]
    env.envs[0].get_wrapper_attr("obs_rms").mean[0] = np.nan
    with pytest.raises(rebuild.UnsupportedError, match="hold NaN"):
        rebuild.extract(model, env=env)


class Mine(wrappers.FlattenObservation):
    pass


def patched(env):
    env = wrappers.FlattenObservation(env)
    env.observation = np.negative
    return env


@pytest.mark.parametrize(
    "wrap, words",
    [
        (wrappers.TimeAwareObservation, "TimeAwareObservation may change"),
        (Mine, "Mine may change"),
        (patched, "FlattenObservation may change"),
        (stack(2, padding_type=np.ones(5, np.float32)), "frames that are not zero"),
        (
            lambda env: bounded(wrappers.RescaleAction(wrappers.ClipAction(env), -np.inf, np.inf)),
            "infinite bounds",
        ),
    ],
)
def test_a_wrapper_that_cannot_be_built_in(wrap, words):
    model, _ = made(VECTOR)
    env = wrap(wrappers.TimeLimit(Noise(VECTOR, WIDE), 5))
    with pytest.raises(rebuild.UnsupportedError, match=words):
        rebuild.extract(model, env=env)


def test_other_refusals():
    model, env = made(VECTOR, outer=[vec_env.VecNormalize])
    model.learn(24)
    fresh = vec_env.VecNormalize(copies(VECTOR, WIDE))
    mixed = vec_env.DummyVecEnv([lambda: Bare(VECTOR, WIDE, 2), lambda: patched(Bare(VECTOR, WIDE, 2))])
    for keywords, words in [
        ({"env": "Pendulum-v1"}, "Give a VecEnv"),
        ({"env": env, "vecnormalize": False}, "--no-vecnormalize does not go with env="),
        ({"env": env.venv}, "trained under VecNormalize"),
        ({"env": fresh}, "never updated"),
        ({"env": vec_env.VecFrameStack(env, 2)}, "does not fit the model"),
        ({"env": Noise(VECTOR, BOUNDS)}, "takes actions in"),
        ({"env": mixed}, "different wrappers"),
    ]:
        with pytest.raises(rebuild.OptionError, match=words):
            rebuild.extract(model, **keywords)
    model, _ = made(spaces.Dict(a=VECTOR))
    with pytest.raises(rebuild.OptionError, match="lacks 'a'"):
        rebuild.extract(model, env=Noise(spaces.Dict(b=VECTOR), WIDE))
    with pytest.raises(rebuild.UnsupportedError, match="holds a Tuple"):
        rebuild.extract(model, env=Noise(spaces.Tuple([VECTOR]), WIDE))


def test_wrappers_in_other_processes():
    model, _ = made(spaces.Box(-8, 8, (3,)), spaces.Box(-2, 2, (1,)))
    env = vec_env.SubprocVecEnv([lambda: wrappers.FlattenObservation(gym.make("Pendulum-v1"))], "fork")
    try:
        with pytest.raises(rebuild.OptionError, match="in a DummyVecEnv"):
            rebuild.extract(model, env=env)
    finally:
        env.close()
