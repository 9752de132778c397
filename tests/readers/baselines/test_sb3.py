"""Stable-Baselines3 and sb3-contrib policies against their own `predict`."""

import collections
import functools
import tempfile
from pathlib import Path

import numpy as np
import pytest
import sb3_contrib as contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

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

partial = functools.partial
ACTIVATIONS = [
    *(
        nn.ReLU,
        nn.ReLU6,
        nn.Tanh,
        nn.Sigmoid,
        nn.SiLU,
        nn.Mish,
        nn.SELU,
        nn.CELU,
        nn.ELU,
        nn.GELU,
        nn.LeakyReLU,
    ),
    *(nn.Softplus, nn.Softsign, nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid, nn.LogSigmoid, nn.Tanhshrink),
    *(nn.Softshrink, nn.Hardshrink, nn.Identity, nn.RReLU, nn.PReLU, nn.Softmax),
    partial(nn.LeakyReLU, 0.3, True),
    partial(nn.ELU, alpha=0.4, inplace=True),
    partial(nn.CELU, 2.0),
    partial(nn.GELU, approximate="tanh"),
    partial(nn.Softplus, beta=3, threshold=2),
    partial(nn.Hardtanh, -0.5, max_val=2),
    partial(nn.Threshold, 0.2, -1.0),
    partial(nn.Softshrink, np.float32(0.1)),
    partial(nn.PReLU, num_parameters=8),
    partial(nn.Softmin, dim=-1),
    partial(nn.LogSoftmax, dim=1),
]
LEAVES = [
    VECTOR,
    IMAGE,
    spaces.Box(-2, 2, (2, 3), np.float64),
    spaces.Box(0, 255, (40, 36, 3), np.uint8),
    spaces.Box(0, 3, (2, 3, 2), np.uint8),
    spaces.Box(-4, 4, (3,), np.int32),
    spaces.Discrete(6),
    spaces.MultiDiscrete([3, 3, 5, 2]),
    spaces.MultiBinary(4),
    spaces.MultiBinary([2, 3]),
]
BOXES = [BOUNDS, spaces.Box(-1, 1, (1,)), spaces.Box(-2, 2, (2, 2))]
DISCRETE = [spaces.Discrete(5), spaces.Discrete(3, start=-1)]
SEVERAL = [spaces.MultiDiscrete([4, 2, 2, 3]), spaces.MultiBinary(3)]
ACTIONS = {
    **dict.fromkeys([sb3.PPO, sb3.A2C, contrib.TRPO, contrib.RecurrentPPO], BOXES + DISCRETE + SEVERAL),
    **dict.fromkeys([sb3.SAC, sb3.TD3, sb3.DDPG, contrib.TQC, contrib.CrossQ], BOXES),
    **dict.fromkeys([sb3.DQN, contrib.QRDQN], DISCRETE),
    contrib.MaskablePPO: DISCRETE + SEVERAL,
    contrib.ARS: BOXES + DISCRETE,
}


def is_image(space):
    return isinstance(space, spaces.Box) and space.high.max() == 255


@st.composite
def models(draw, cls):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    space, actions = one_of(*LEAVES), one_of(*ACTIONS[cls])
    if cls not in (contrib.ARS, contrib.CrossQ) and one_of(False, True):
        keys = draw(st.permutations(["zeta", "alpha", "mid"]))
        others = [leaf for leaf in LEAVES if not is_image(leaf)]
        space = spaces.Dict(collections.OrderedDict(zip(keys, [space, one_of(*others), VECTOR], strict=True)))
    # The library itself cannot size an LSTM for a MultiDiscrete observation.
    assume(cls is not contrib.RecurrentPPO or "MultiDiscrete" not in repr(space))
    policy = "MultiInput" if isinstance(space, spaces.Dict) else "Mlp"
    kwargs = {"net_arch": [8] * one_of(2, 0, 1, 3), "activation_fn": one_of(*ACTIVATIONS)}
    extra, normalize = {}, {}
    if isinstance(space, spaces.Dict):
        kwargs["features_extractor_kwargs"] = {"cnn_output_dim": 8}
        if one_of(False, True):
            normalize = {"norm_obs_keys": [keys[2]], "clip_obs": 1.5}
    elif is_image(space) and cls not in (contrib.ARS, contrib.CrossQ) and one_of(True, False):
        policy, kwargs["features_extractor_kwargs"] = "Cnn", {"features_dim": 8}
    elif isinstance(space, spaces.Box) and one_of(False, True):
        normalize = {"epsilon": 0.01, "clip_obs": one_of(1.5, 10.0)}
    if cls in (sb3.PPO, sb3.A2C, contrib.TRPO, contrib.RecurrentPPO, sb3.SAC, contrib.TQC, contrib.CrossQ):
        kwargs["share_features_extractor"] = one_of(False, True)
        if isinstance(actions, spaces.Box) and one_of(False, True):
            extra["use_sde"] = True
            off_policy = ACTIONS[cls] is BOXES
            kwargs |= (
                {"clip_mean": one_of(0.0, 0.4)} if off_policy else {"squash_output": one_of(True, False)}
            )
    if cls is contrib.RecurrentPPO:
        policy += "Lstm"
        kwargs |= {
            "lstm_hidden_size": 7,
            "n_lstm_layers": one_of(1, 2),
            "lstm_kwargs": {"bias": one_of(True, False)},
        }
    if cls is contrib.CrossQ:
        kwargs |= {"batch_norm": one_of(True, False), "batch_norm_eps": one_of(0.001, 0.1)}
    if cls is contrib.QRDQN:
        kwargs["n_quantiles"] = 4
    if cls is contrib.ARS:
        policy = one_of("Mlp", "Linear")
        kwargs = kwargs if policy == "Mlp" else {}
        kwargs |= {"with_bias": one_of(True, False), "squash_output": one_of(True, False)}
    env, seed = make_env(space, actions, **normalize), draw(st.integers(0, 99))
    return space, make_model(cls, f"{policy}Policy", env, seed, policy_kwargs=kwargs, **extra)


def extract(model, folder, **options):
    path, needed = save(model, folder)
    return rebuild.extract(path, **needed, **options)


def assert_acts_alike(policy, model, space):
    vecnormalize, theirs, ours = model.get_vec_normalize_env(), None, None
    rng = np.random.default_rng(0)
    for step in range(3):
        obs, starts, masks = observations(space, 6, step), rng.random(6) < 0.3, {}
        if isinstance(model, contrib.MaskablePPO):
            masks = {"action_masks": rng.random((6, model.policy.action_net.out_features)) < 0.6}
        seen = vecnormalize.normalize_obs(obs) if vecnormalize else obs
        expected, theirs = model.predict(seen, theirs, starts, deterministic=True, **masks)
        action, ours = policy.predict(obs, ours, starts, **masks)
        assert action.dtype == (np.float32 if isinstance(model.action_space, spaces.Box) else np.int64)
        assert_same(action, expected)


@pytest.mark.parametrize("cls", ACTIONS, ids=lambda cls: cls.__name__)
@settings(max_examples=25)
@given(data=st.data())
def test_any_stock_policy_acts_as_its_library_does(cls, data):
    space, model = data.draw(models(cls))
    with tempfile.TemporaryDirectory() as folder:
        is_squashed = cls is contrib.RecurrentPPO and model.policy.squash_output
        rescales = is_squashed and isinstance(box := model.action_space, spaces.Box) and np.any(box.high != 1)
        policy = extract(model, Path(folder), act_as="inference" if rescales else None)
    assert_acts_alike(policy, model, space)
    assert policy.describe()["provenance"]["algorithm"].replace("-", "") == cls.__name__


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda it: getattr(it, "func", it).__name__)
def test_every_activation(activation, tmp_path):
    kwargs = {"net_arch": [8, 8], "activation_fn": activation}
    model = make_model(
        sb3.A2C, "MlpPolicy", make_env(VECTOR, spaces.Box(-99, 99, (3,))), policy_kwargs=kwargs
    )
    assert_acts_alike(extract(model, tmp_path), model, VECTOR)


def test_images_that_are_not_divided_by_255(tmp_path):
    space = spaces.Dict({"depth": spaces.Box(-1, 1, (1, 36, 40)), "rgb": IMAGE})
    kwargs = {
        "normalize_images": False,
        "features_extractor_kwargs": {"cnn_output_dim": 4, "normalized_image": True},
    }
    model = make_model(
        sb3.PPO, "MultiInputPolicy", make_env(space, spaces.Box(-999, 999, (2,))), policy_kwargs=kwargs
    )
    assert_acts_alike(extract(model, tmp_path), model, space)


def test_a_setting_that_is_a_numpy_false_is_false(tmp_path):
    model = make_model(
        sb3.PPO, "MlpPolicy", make_env(), use_sde=True, policy_kwargs={"squash_output": np.False_}
    )
    assert_acts_alike(extract(model, tmp_path), model, VECTOR)


def test_channels_last_declares_the_layout_of_the_environment(tmp_path):
    space = spaces.Box(0, 255, (40, 36, 3), np.uint8)
    model = make_model(sb3.PPO, "CnnPolicy", make_env(space))
    obs, policy = observations(space), extract(model, tmp_path, channels_last=True)
    assert policy.describe()["inputs"][0]["shape"] == [40, 36, 3]
    assert_same(policy.to_torch()(torch.from_numpy(obs)).numpy(), library_action(model, obs))
    assert_same(policy.predict(obs.transpose(0, 3, 1, 2))[0], library_action(model, obs))


def test_channels_last_needs_an_image(tmp_path):
    with pytest.raises(rebuild.OptionError, match="no image"):
        extract(make_model(sb3.PPO, "MlpPolicy", make_env()), tmp_path, channels_last=True)


def test_her(tmp_path):
    space = spaces.Dict({"observation": VECTOR, "achieved_goal": BOUNDS, "desired_goal": BOUNDS})
    model = make_model(
        sb3.SAC, "MultiInputPolicy", make_env(space, clip_obs=2), replay_buffer_class=sb3.HerReplayBuffer
    )
    policy = extract(model, tmp_path)
    assert_acts_alike(policy, model, space)
    assert policy.describe()["provenance"]["algorithm"] == "SAC with HER"


@pytest.mark.parametrize("cls, name", [(sb3.PPO, "MlpPolicy"), (contrib.RecurrentPPO, "MlpLstmPolicy")])
def test_evaluate_policy_gives_the_same_returns(cls, name, tmp_path):
    model = make_model(cls, name, make_env())
    ours, theirs = (
        evaluate_policy(agent, make_env(), 4, return_episode_rewards=True)[0]
        for agent in (extract(model, tmp_path), model)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


class Doubling(FlattenExtractor):
    def forward(self, observations):
        return 2 * super().forward(observations)


class OwnPolicy(ActorCriticPolicy):
    pass


class ReLU(nn.ReLU):
    pass


@pytest.mark.parametrize(
    "policy, kwargs, named",
    [
        ("MlpPolicy", {"features_extractor_class": Doubling}, "Doubling"),
        ("MlpPolicy", {"activation_fn": lambda: nn.ReLU()}, "activation_fn.*lambda"),
        ("MlpPolicy", {"activation_fn": ReLU}, "activation_fn.*ReLU"),
        ("MlpPolicy", {"activation_fn": partial(nn.Dropout, 0.5)}, "Dropout"),
        (OwnPolicy, {}, "OwnPolicy"),
    ],
)
def test_custom_code_is_refused_by_name(policy, kwargs, named, tmp_path):
    with pytest.raises(rebuild.UnsupportedError, match=f"{named}.*\n.*--trust-code"):
        extract(make_model(sb3.PPO, policy, make_env(), policy_kwargs=kwargs), tmp_path)


def test_a_layer_added_by_hand_is_refused(tmp_path):
    model = make_model(sb3.PPO, "MlpPolicy", make_env())
    model.policy.gate = nn.Linear(3, 3)
    with pytest.raises(rebuild.UnsupportedError, match=r"gate\.weight"):
        extract(model, tmp_path)


def test_a_setting_from_a_later_release_is_refused(tmp_path):
    model = make_model(sb3.PPO, "MlpPolicy", make_env())
    model.policy_kwargs["residual"] = True
    with pytest.raises(rebuild.UnsupportedError, match="residual"):
        extract(model, tmp_path)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_diverged_weights_are_reported(bad, tmp_path):
    model = make_model(sb3.TD3, "MlpPolicy", make_env())
    model.policy.actor.mu[2].weight.data[0, 0] = bad
    with pytest.raises(rebuild.CheckpointError, match="NaN or infinity"):
        extract(model, tmp_path)


@pytest.mark.parametrize(
    ("low", "high", "dtype"), [(-100, 100, np.int8), (-3, 20, np.int16), (-0.3, 1000, np.float16)]
)
def test_the_distance_between_the_bounds_is_taken_in_their_own_type(low, high, dtype, tmp_path):
    env = make_env(VECTOR, spaces.Box(low, high, (2,), dtype))
    model, obs = make_model(sb3.TD3, "MlpPolicy", env, policy_kwargs={"net_arch": [8]}), observations(VECTOR)
    policy = rebuild.extract(save(model, tmp_path)[0])
    assert_same(policy.predict(obs)[0], library_action(model, obs))
    assert ("overflows" in " ".join(policy.notes)) == (dtype is np.int8)
