"""SBX policies against their own `predict`."""

import collections
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sbx
from gymnasium import spaces
from sbx.common.policies import SquashedGaussianActor
from sbx.td3.policies import Actor

import rebuild
from tests.support.baselines import (
    BOUNDS,
    IMAGE,
    VECTOR,
    assert_same,
    library_action,
    make_env,
    make_model,
    observations,
    save,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

UNSORTED = spaces.Dict(collections.OrderedDict(zeta=spaces.Box(-1, 1, (2,)), alpha=spaces.Box(-2, 2, (3,))))
DROQ = {"dropout_rate": 0.1, "layer_norm": True}
CASES = {
    "TD3": (sbx.TD3, "MultiInputPolicy", UNSORTED, BOUNDS, {}),
    "DDPG": (sbx.DDPG, "MlpPolicy", VECTOR, BOUNDS, {}),
    "SAC": (sbx.SAC, "MlpPolicy", VECTOR, BOUNDS, DROQ),
    "TQC": (sbx.TQC, "MlpPolicy", VECTOR, BOUNDS, {"activation_fn": nn.gelu}),
    "SAC (SimBa)": (sbx.SAC, "SimbaPolicy", VECTOR, BOUNDS, {}),
    "TQC (SimBa)": (sbx.TQC, "SimbaPolicy", VECTOR, BOUNDS, {}),
    "CrossQ": (sbx.CrossQ, "MlpPolicy", VECTOR, BOUNDS, {}),
    "CrossQ, no norm": (sbx.CrossQ, "MlpPolicy", VECTOR, BOUNDS, {"batch_norm_actor": False}),
    "CrossQ (SimBa)": (sbx.CrossQ, "SimbaPolicy", VECTOR, BOUNDS, {}),
    "PPO, matrices": (sbx.PPO, "MlpPolicy", spaces.Box(-2, 2, (1, 5)), spaces.Box(-0.5, 1, (3, 1)), {}),
    "PPO, discrete": (sbx.PPO, "MlpPolicy", spaces.Discrete(5, start=-2), spaces.Discrete(3), {}),
    "PPO, several": (
        sbx.PPO,
        "MlpPolicy",
        spaces.MultiDiscrete([3] * 5),
        spaces.MultiDiscrete([3, 2, 3]),
        {},
    ),
    "PPO, bits": (sbx.PPO, "MlpPolicy", spaces.MultiBinary(5), spaces.MultiBinary(4), {}),
    "PPO, CNN": (sbx.PPO, "CnnPolicy", IMAGE, BOUNDS, {"features_extractor_kwargs": {"features_dim": 8}}),
    "DQN": (sbx.DQN, "MlpPolicy", VECTOR, spaces.Discrete(3), {}),
    "DQN, CNN": (sbx.DQN, "CnnPolicy", IMAGE, spaces.Discrete(3), {}),
}


def further_outputs(model, obs):
    """What the library's own modules give for each further output."""
    policy = model.policy
    obs = policy.prepare_obs(obs)[0]
    if isinstance(model, sbx.DQN):
        return {"scores": policy.qf_state.apply_fn(policy.qf_state.params, obs)}
    state = policy.actor_state
    if isinstance(model, sbx.TD3):
        return {}
    variables = (
        {"params": state.params, "batch_stats": state.batch_stats}
        if hasattr(state, "batch_stats")
        else state.params
    )
    distribution, outputs = state.apply_fn(variables, obs), {}
    if isinstance(model, sbx.PPO):
        outputs["value"] = policy.vf_state.apply_fn(policy.vf_state.params, obs)
    else:
        distribution = distribution.distribution
    if isinstance(model.action_space, spaces.Box):
        shape = (-1, *model.action_space.shape)
        return outputs | {
            "mean": distribution.mean().reshape(shape),
            "log_std": np.log(distribution.stddev()).reshape(shape),
        }
    logits = np.asarray(getattr(distribution, "distribution", distribution).logits)
    return outputs | {"scores": logits[np.isfinite(logits)].reshape(len(obs), -1)}


@pytest.mark.parametrize("case", CASES)
def test_a_stock_policy_and_its_further_outputs(case, tmp_path):
    cls, name, space, actions, kwargs = CASES[case]
    model = make_model(cls, name, make_env(space, actions), policy_kwargs={"net_arch": [8, 8]} | kwargs)
    obs = observations(space)
    expected = {"action": library_action(model, obs)} | further_outputs(model, obs)
    policy = rebuild.extract(save(model, tmp_path)[0], outputs=list(expected))
    for output, ours in policy.run(obs).items():
        assert_same(ours, expected.pop(output))
    assert not expected
    assert policy.describe()["provenance"]["algorithm"] == case.split(",")[0]


def test_vecnormalize_applies_to_each_key_before_they_are_joined(tmp_path):
    env = make_env(UNSORTED, norm_obs_keys=["alpha"], clip_obs=1.5)
    model = make_model(sbx.TD3, "MultiInputPolicy", env, policy_kwargs={"net_arch": [8, 8]})
    path, options = save(model, tmp_path)
    obs = observations(UNSORTED)
    assert_same(rebuild.extract(path, **options).predict(obs)[0], library_action(model, obs))
    with pytest.raises(rebuild.OptionError, match=r"stats\.pkl"):
        rebuild.extract(path)


def test_the_epsilon_of_simbas_layer_norm(tmp_path):
    """It shows only where the features vary about as little."""
    model = make_model(sbx.SAC, "SimbaPolicy", make_env(), policy_kwargs={"net_arch": [8, 8]})
    state, obs = model.policy.actor_state, observations(VECTOR)
    params = state.params["params"]
    small = {"Dense_0": jax.tree_util.tree_map(lambda x: x * 1e-3, params["Dense_0"])}
    model.policy.actor_state = state.replace(params={"params": params | small})
    assert_same(rebuild.extract(save(model, tmp_path)[0]).predict(obs)[0], library_action(model, obs))


@pytest.mark.parametrize("trust_code", [False, True])
def test_the_policy_keeps_its_spaces_when_the_model_is_given_others(trust_code, tmp_path):
    path, _ = save(make_model(sbx.TD3, "MlpPolicy", make_env(), policy_kwargs={"net_arch": [8, 8]}), tmp_path)
    others = {"action_space": spaces.Box(-9, 9, (3,)), "observation_space": spaces.Box(-1, 1, (5,))}
    model, obs = sbx.TD3.load(path, custom_objects=others), observations(VECTOR)
    policy = rebuild.extract(save(model, tmp_path)[0], trust_code=trust_code)
    assert_same(policy.predict(obs)[0], library_action(model, obs))
    assert "other action bounds" in policy.notes[0] and "other observation bounds" in policy.notes[1]


@pytest.fixture(scope="module")
def td3_with():
    """One model whose actor gets another activation: building a model for each would take a minute."""
    model = make_model(sbx.TD3, "MlpPolicy", make_env(), policy_kwargs={"net_arch": [8, 8]})

    def swap(activation):
        actor = Actor(net_arch=[8, 8], action_dim=3, activation_fn=activation)
        model.policy.actor_state = model.policy.actor_state.replace(apply_fn=actor.apply)
        return model

    return swap


NAMES = (
    "relu relu6 tanh sigmoid silu swish mish selu celu elu gelu leaky_relu softplus soft_sign log_sigmoid "
    "hard_tanh hard_sigmoid hard_swish squareplus identity"
)


@pytest.mark.parametrize(
    "activation",
    [
        *(getattr(jax.nn, name) for name in NAMES.split()),
        *(jnp.sin, jnp.cos, jax.lax.tanh, jax.lax.logistic, jax.jit(nn.gelu)),
        functools.partial(nn.gelu, approximate=False),
        functools.partial(nn.leaky_relu, negative_slope=0.3),
        functools.partial(nn.celu, alpha=2.0),
        jax.tree_util.Partial(nn.elu, alpha=0.3),
    ],
    ids=lambda it: getattr(it, "func", it).__name__,
)
def test_every_activation(activation, td3_with, tmp_path):
    model, obs = td3_with(activation), observations(VECTOR)
    assert_same(rebuild.extract(save(model, tmp_path)[0]).predict(obs)[0], library_action(model, obs))


def impostor():
    @jax.jit
    def relu(x):
        return jnp.maximum(x, 1)

    return relu


@pytest.mark.parametrize(
    "activation",
    [lambda x: x * 2, impostor(), functools.wraps(nn.gelu)(lambda x: 2 * nn.gelu(x)), nn.standardize],
    ids=["lambda", "same name", "wraps", "unknown"],
)
def test_another_activation_is_refused(activation, td3_with, tmp_path):
    with pytest.raises(rebuild.UnsupportedError, match=r"activation function.*\n.*--trust-code"):
        rebuild.extract(save(td3_with(activation), tmp_path)[0])


def test_a_custom_actor_is_refused_by_name(tmp_path):
    class Shifted(SquashedGaussianActor):
        pass

    model = make_model(
        sbx.SAC, "MlpPolicy", make_env(), policy_kwargs={"net_arch": [8, 8], "actor_class": Shifted}
    )
    with pytest.raises(rebuild.UnsupportedError, match=r"Shifted.*\n.*--trust-code"):
        rebuild.extract(save(model, tmp_path)[0])
