"""Real Stable-Baselines3 and SBX models with disturbed weights, and comparison with their `predict`."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import rebuild

VECTOR = spaces.Box(-3, 3, (5,))
IMAGE = spaces.Box(0, 255, (2, 36, 44), np.uint8)
BOUNDS = spaces.Box(np.float32([-2, 0.1, -1]), np.float32([0.5, 3, 1]))
OFF_POLICY = {"SAC", "TD3", "DDPG", "DQN", "TQC", "QRDQN", "CrossQ"}


class Noise(gym.Env):
    """Random observations from any space, in episodes of five steps."""

    def __init__(self, observation_space, action_space):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = copy.deepcopy(action_space)
        self.observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), float(np.sum(action)), self.steps == 5, False, {}


def make_env(observation_space=VECTOR, action_space=BOUNDS, **normalize):
    """With any keyword, a VecNormalize that has statistics far from the fresh ones."""
    env = DummyVecEnv([lambda: Noise(observation_space, action_space)])
    if not normalize:
        return env
    env = VecNormalize(env, **normalize)
    env.reset()
    rng = np.random.default_rng(1)
    running = getattr(env, "obs_rms", {})
    for statistics in running.values() if isinstance(running, dict) else [running]:
        scale = 60 if statistics.mean.max() > 10 else 1
        statistics.mean = rng.uniform(0.5, 2, statistics.mean.shape) * scale
        statistics.var = rng.uniform(0.2, 3, statistics.var.shape) * scale**2
    return env


def make_model(cls, policy, env, seed=0, **settings):
    """A model of either library whose weights, targets and running statistics all differ from fresh ones."""
    if cls.__name__ in OFF_POLICY:
        settings = {"buffer_size": 20} | settings
    elif cls.__name__ != "ARS":
        settings = {"n_steps": 8} | ({} if cls.__name__ == "A2C" else {"batch_size": 8}) | settings
    model = cls(policy, env, seed=seed, device="cpu", **copy.deepcopy(settings))
    (_disturb_flax if cls.__module__.startswith("sbx") else _disturb_torch)(
        model, np.random.default_rng(seed)
    )
    return model


def _disturbed(name, array, fan_in, rng):
    if name.endswith("var"):
        return rng.uniform(0.5, 2, array.shape)
    return rng.normal(size=array.shape) * (1.3 / np.sqrt(fan_in) if array.ndim > 1 else 0.3) + name.endswith(
        "scale"
    )


def _disturb_torch(model, rng):
    for name, tensor in model.policy.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(torch.as_tensor(_disturbed(name, tensor, np.prod(tensor.shape[1:]), rng)))


def _disturb_flax(model, rng):
    import jax

    def disturb(path, array):
        if np.ndim(array) == 0:
            return array
        return jax.device_put(np.float32(_disturbed(path[-1].key, array, np.prod(array.shape[:-1]), rng)))

    for name in ("actor_state", "qf_state", "vf_state"):
        if (state := getattr(model.policy, name, None)) is not None:
            trees = [tree for tree in ("params", "target_params", "batch_stats") if hasattr(state, tree)]
            changed = {
                tree: jax.tree_util.tree_map_with_path(disturb, getattr(state, tree)) for tree in trees
            }
            setattr(model.policy, name, state.replace(**changed))


def observations(space, rows=12, seed=0):
    space = copy.deepcopy(space)
    space.seed(seed)
    samples = [space.sample() for _ in range(rows)]
    if isinstance(space, spaces.Dict):
        return {key: np.stack([sample[key] for sample in samples]) for key in space.spaces}
    return np.stack(samples)


def library_action(model, obs, **keywords):
    vecnormalize = model.get_vec_normalize_env()
    return model.predict(
        vecnormalize.normalize_obs(obs) if vecnormalize else obs, deterministic=True, **keywords
    )[0]


def assert_same(got, expected):
    expected = np.asarray(expected)
    assert got.shape == expected.shape
    if got.dtype.kind == "f":
        np.testing.assert_allclose(got, expected, rtol=0, atol=5e-5 * max(1, np.abs(expected).max()))
    else:
        np.testing.assert_array_equal(got, expected)


def doubted(name, words, source, **options):
    """The policy that --accept gives, after a refusal with these words, which then are a note."""
    with pytest.raises(rebuild.OptionError, match=rf"(?s){words}.*--accept {name}\.") as refusal:
        rebuild.extract(source, **options)
    policy = rebuild.extract(source, accept=name, **options)
    assert policy.notes[0] in refusal.value.problem
    return policy


def not_seen(policy):
    return policy._bundle.not_seen


def save(model, folder):
    """Saves the model, and gives its path and the options that `extract` then needs."""
    model.save(folder / "model.zip")
    if (vecnormalize := model.get_vec_normalize_env()) is None:
        return folder / "model.zip", {}
    vecnormalize.save(folder / "stats.pkl")
    return folder / "model.zip", {"vecnormalize": folder / "stats.pkl"}
