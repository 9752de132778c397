"""`env=`: from the bare environment's observation to the action that it gets, beside the real wrappers."""

import copy
import io
import pickle

import gymnasium as gym
import numpy as np
import pytest
import sbx
from gymnasium import spaces, wrappers
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO, SAC
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor

import rebuild
from tests.support.baselines import BOUNDS, VECTOR, Noise, doubted, make_model, not_seen
from tests.support.episodes import Bare, assert_plays_alike, copies

pytestmark = pytest.mark.slow

IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
MIXED = spaces.Dict(
    [
        ("z", VECTOR),
        ("pick", spaces.Discrete(3, start=2)),
        ("a", spaces.MultiDiscrete([2, 3])),
        ("bits", spaces.MultiBinary(2)),
    ]
)
OPEN = spaces.Box(-np.inf, np.inf, (3,))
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
    model = make_model(cls, f"{kind}LstmPolicy" if cls is RecurrentPPO else f"{kind}Policy", env)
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


def clipping(bound):
    return lambda env: vec_env.VecNormalize(env, clip_obs=bound)


@pytest.mark.parametrize(
    "settings",
    [
        {"space": VECTOR},
        {"space": VECTOR, "outer": [clipping(0.4)]},
        {"space": VECTOR, "outer": [clipping(np.linspace(0.1, 1, 5)), frames(2)], "cls": RecurrentPPO},
        {"space": spaces.Box(-4, 4, (3,), np.int16), "inner": [stack(2)], "outer": [frames(2)]},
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
    assert not any("wrapper" in note for note in policy.notes) and not not_seen(policy)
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


def test_a_wrapper_that_cannot_be_shown_to_shape_only_rewards_can_be_left_out():
    class ScoredByNorm(gym.Wrapper):
        def step(self, action):
            obs, reward, *rest = self.env.step(action)
            return obs, reward + np.dot(obs, obs), *rest

    model, env = made(VECTOR, BOUNDS, [ScoredByNorm, rescale])
    with pytest.raises(
        rebuild.UnsupportedError, match=r"ScoredByNorm may change.*\n.*an environment without it"
    ):
        rebuild.extract(model, env=env)
    assert_plays_alike(
        doubted("wrappers", "ScoredByNorm", model, env=rescale(Noise(VECTOR, BOUNDS))), model, env
    )


def test_other_refusals():
    model, env = made(VECTOR, outer=[vec_env.VecNormalize])
    model.learn(24)
    fresh = vec_env.VecNormalize(copies(VECTOR, WIDE))
    mixed = vec_env.DummyVecEnv([lambda: Bare(VECTOR, WIDE, 2), lambda: patched(Bare(VECTOR, WIDE, 2))])
    for keywords, words in [
        ({"env": "Pendulum-v1"}, "Give a VecEnv"),
        ({"env": env, "vecnormalize": False}, "--no-vecnormalize does not go with env="),
        ({"env": env.venv}, "has a VecNormalize, and `env` has none"),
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


@pytest.fixture(scope="module")
def normalised():
    """A model that was trained under NormalizeObservation, in three copies, whose space has no bounds."""
    model, env = made(OPEN, inner=[wrappers.NormalizeObservation])
    for member in env.envs:
        member.set_wrapper_attr("update_running_mean", True)
    return model.learn(72), env


def reloaded(model, env=None):
    model.save(file := io.BytesIO())
    return type(model).load(io.BytesIO(file.getvalue()), env)


def test_a_new_normalize_observation(normalised):
    model, env = normalised
    fresh = copies(OPEN, WIDE, wrappers.NormalizeObservation, [4])
    doubted("statistics", "NormalizeObservation has seen only 0 ", model.policy, env=fresh)
    fresh.reset()
    loaded = reloaded(model, fresh)
    doubted("statistics", "seen only 1 .* 24 steps.*`obs_rms`", loaded, env=fresh)
    fresh.envs[0].obs_rms = copy.deepcopy(env.envs[0].get_wrapper_attr("obs_rms"))
    policy = rebuild.extract(loaded, env=fresh)
    assert policy.describe()["fingerprint"] == rebuild.extract(model, env=env).describe()["fingerprint"]
    assert "wrappers that training had" in not_seen(policy)
    fresh.envs[0].obs_rms.mean += 5
    doubted("statistics", "other statistics than", model, env=fresh)


def test_an_environment_without_the_models_wrappers(normalised):
    model, _ = normalised
    doubted("wrappers", "wrapped in NormalizeObservation, and `env` in nothing", model, env=Noise(OPEN, WIDE))
    doubted("wrappers", "gives observations in", reloaded(model), env=Noise(BOUNDS, WIDE))


def test_an_environment_with_other_wrappers_of_the_same_spaces():
    model, _ = made(OPEN, inner=[stack(2)])
    doubted("wrappers", "with padding", model, env=stack(2, padding_type="zero")(Noise(OPEN, WIDE)))
    model = made(OPEN)[0].learn(24)
    env = wrappers.NormalizeObservation(Noise(OPEN, WIDE))
    for _ in range(9):
        env.reset()
    doubted("wrappers", "wrapped in nothing, and `env` in NormalizeObservation", model, env=env)


@pytest.mark.parametrize("cls", [PPO, SAC])
def test_an_environment_with_another_vecnormalize_or_none(cls):
    model, env = made(OPEN, outer=[vec_env.VecNormalize], cls=cls)
    model.learn(24)
    other = vec_env.VecNormalize(copies(OPEN, WIDE, lengths=[9]), training=False)
    other.obs_rms = copy.deepcopy(env.obs_rms)
    assert_plays_alike(rebuild.extract(model, env=other), model, other)
    other.obs_rms.mean += 1
    doubted("statistics", "does not normalise as", model, env=other)
    doubted("statistics", "`env` has none", model, env=env.venv)
    if cls is PPO:
        doubted("statistics", "VecNormalize.load", reloaded(model), env=env.venv)


@pytest.mark.parametrize(
    "cls, method, wrong",
    [
        (vec_env.VecNormalize, "_normalize_obs", lambda self, obs, running: obs - running.mean),
        (vec_env.VecFrameStack, "reset", lambda self: np.concatenate([self.venv.reset()] * 2, -1)),
        (wrappers.NormalizeObservation, "observation", lambda self, obs: obs),
        (wrappers.RescaleAction, "action", lambda self, action: action),
    ],
)
def test_the_result_is_compared_with_the_real_wrappers(cls, method, wrong, monkeypatch):
    model, env = made(VECTOR, BOUNDS, [wrappers.NormalizeObservation, rescale], [clipping(2), frames(2)])
    monkeypatch.setattr(cls, method, wrong)
    with pytest.raises(rebuild.UnsupportedError, match="do not act as those that rebuild built in"):
        rebuild.extract(model, env=env)


def test_the_comparison_leaves_the_environment_as_it_was():
    model, env = made(VECTOR, inner=[wrappers.NormalizeObservation, stack(2)], outer=[clipping(2), frames(2)])
    member, env.venv.training = env.unwrapped.envs[0], True
    member.set_wrapper_attr("update_running_mean", True)

    def state():
        kept = [member.get_wrapper_attr(name) for name in ("obs_rms", "obs_queue", "padding_value")]
        return pickle.dumps([env.stacked_obs, env.venv, env.venv.returns, member.unwrapped, *kept])

    before = state()
    rebuild.extract(model, env=env)
    assert state() == before


def test_wrappers_in_other_processes():
    model, _ = made(spaces.Box(-8, 8, (3,)), spaces.Box(-2, 2, (1,)))
    env = vec_env.SubprocVecEnv([lambda: wrappers.FlattenObservation(gym.make("Pendulum-v1"))], "fork")
    try:
        with pytest.raises(rebuild.OptionError, match="in a DummyVecEnv"):
            rebuild.extract(model, env=env)
    finally:
        env.close()
