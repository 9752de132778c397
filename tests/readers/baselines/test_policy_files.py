"""A policy without its model: from `policy.save()`, from `torch.save`, and live."""

import numpy as np
import pytest
import sb3_contrib as contrib
import sbx
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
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
    not_seen,
    observations,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

THREE = spaces.Discrete(3)
MIXED = spaces.Dict(z=VECTOR, mode=THREE)
SDE = {"use_sde": True}
LSTM = {"lstm_hidden_size": 4}
UNSHARED = {"share_features_extractor": False, "features_extractor_kwargs": {"features_dim": 4}}
NO_CRITIC_LSTM = LSTM | {"enable_critic_lstm": False}
SHARED_LSTM = NO_CRITIC_LSTM | {"shared_lstm": True}
TWO_LAYERS = {"net_arch": {"pi": [6, 5], "vf": [3]}}
CASES = {
    "PPO": (sb3.PPO, "Mlp", VECTOR, BOUNDS, TWO_LAYERS | {"activation_fn": nn.PReLU}),
    "PPO, gSDE": (sb3.PPO, "Mlp", VECTOR, BOUNDS, SDE | {"squash_output": True, "full_std": False}),
    "A2C, unshared CNN": (sb3.A2C, "Cnn", IMAGE, spaces.Box(-9, 9, (2,)), UNSHARED),
    "TRPO": (contrib.TRPO, "MultiInput", MIXED, spaces.MultiBinary(3), {"net_arch": []}),
    "MaskablePPO": (contrib.MaskablePPO, "Mlp", VECTOR, spaces.MultiDiscrete([3, 2]), {}),
    "RecurrentPPO": (contrib.RecurrentPPO, "MlpLstm", VECTOR, BOUNDS, LSTM | {"n_lstm_layers": 2}),
    "RecurrentPPO, shared": (contrib.RecurrentPPO, "MlpLstm", VECTOR, THREE, SHARED_LSTM),
    "RecurrentPPO, actor only": (contrib.RecurrentPPO, "MlpLstm", VECTOR, THREE, NO_CRITIC_LSTM),
    "SAC": (sb3.SAC, "MultiInput", MIXED, BOUNDS, {"net_arch": {"pi": [5], "qf": [3]}}),
    "SAC, gSDE": (sb3.SAC, "Mlp", VECTOR, BOUNDS, SDE | {"clip_mean": 0.5}),
    "TQC": (contrib.TQC, "Mlp", VECTOR, BOUNDS, {}),
    "CrossQ": (contrib.CrossQ, "Mlp", VECTOR, BOUNDS, {"batch_norm_eps": 0.3}),
    "TD3": (sb3.TD3, "Mlp", VECTOR, BOUNDS, {"activation_fn": nn.ELU}),
    "DQN": (sb3.DQN, "Mlp", VECTOR, THREE, {}),
    "QR-DQN": (contrib.QRDQN, "Mlp", VECTOR, THREE, {"n_quantiles": 4}),
    "ARS": (contrib.ARS, "Mlp", VECTOR, THREE, {"with_bias": False}),
}  # fmt: skip
PARTS = {
    "SAC": "actor",
    "SAC, gSDE": "actor",
    "TQC": "actor",
    "TD3": "actor",
    "DQN": "q_net",
    "QR-DQN": "quantile_net",
}


def model_of(case, **settings):
    cls, name, space, actions, kwargs = CASES[case]
    kwargs = {"net_arch": [6]} | kwargs | settings
    top = {"use_sde": True} if kwargs.pop("use_sde", False) else {}
    return make_model(cls, f"{name}Policy", make_env(space, actions), policy_kwargs=kwargs, **top)


def assert_acts_like(policy, model):
    obs = observations(model.observation_space)
    assert_same(policy.predict(obs)[0], library_action(model, obs))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.pkl"


@pytest.mark.parametrize("case", CASES)
def test_policy_save_gives_the_graph_of_the_models_zip(case, path):
    model = model_of(case)
    model.policy.save(path), model.save(path.with_name("model.zip"))
    outputs = ["value"] if hasattr(model.policy, "value_net") else []
    expected = rebuild.extract(path.with_name("model.zip"), outputs=outputs).describe()["fingerprint"]
    for trust_code in (False, True):
        policy = rebuild.extract(path, outputs=outputs, trust_code=trust_code)
        assert_acts_like(policy, model)
        assert policy.describe()["fingerprint"] == expected
        assert not_seen(policy).startswith("the policy's class, and")


@pytest.mark.parametrize("case", PARTS)
def test_the_acting_part_of_a_policy(case, path):
    model = model_of(case)
    part, outputs = getattr(model.policy, PARTS[case]), ["scores"] if "DQN" in case else []
    part.save(path)
    read, live = (rebuild.extract(source, outputs=outputs) for source in (path, part))
    for policy in (read, live, rebuild.extract(path, trust_code=True)):
        assert_acts_like(policy, model)
    obs = observations(model.observation_space)
    for name in outputs:
        assert_same(live.run(obs)[name], read.run(obs)[name])


def test_the_old_torch_format(path, monkeypatch):
    model, save = model_of("TD3"), torch.save
    monkeypatch.setattr(torch, "save", lambda *args: save(*args, _use_new_zipfile_serialization=False))
    model.policy.save(path)
    assert_acts_like(rebuild.extract(path), model)


class Squaring(FlattenExtractor):
    def forward(self, x):
        return super().forward(x) ** 2


@pytest.mark.parametrize("part", ["", "actor"])
def test_a_custom_extractor_needs_trust(part, path):
    model = model_of("TD3", features_extractor_class=Squaring)
    model.policy.get_submodule(part).save(path)
    with pytest.raises(rebuild.UnsupportedError, match=r"Squaring.*\n.*--trust-code"):
        rebuild.extract(path)
    assert_acts_like(rebuild.extract(path, trust_code=True), model)


class OwnLayers(ActorCriticPolicy):
    """Its tensors have the stock names, and its file has the stock activation, which it does not use."""

    def _build_mlp_extractor(self):
        super()._build_mlp_extractor()
        self.mlp_extractor.policy_net = nn.Sequential(nn.Linear(5, 64), nn.ReLU())


def ars():
    return make_model(contrib.ARS, "LinearPolicy", make_env()).policy


REFUSED = {
    "squashes its actions or clips them": ars,
    "epsilon of a CrossQ actor": lambda: model_of("CrossQ").actor,
    "holds no actor": lambda: model_of("TD3").critic,
    "holds no weights": lambda: (
        make_model(sbx.TD3, "MlpPolicy", make_env(), policy_kwargs={"net_arch": [4]}).policy
    ),
    "not a stock ActorCriticPolicy": lambda: make_model(sb3.PPO, OwnLayers, make_env()).policy,
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_the_file_leaves_open_is_refused(words, path):
    REFUSED[words]().save(path)
    for trust_code in (False, True):
        with pytest.raises(rebuild.RebuildError, match=rf"{words}.*\n.*model\.save"):
            rebuild.extract(path, trust_code=trust_code)


@pytest.mark.parametrize("case", ["PPO", "MaskablePPO", "RecurrentPPO", "SAC", "TD3", "DQN", "ARS"])
def test_a_whole_policy_gives_the_action_of_predict(case, path):
    model = model_of(case)
    torch.save(model.policy, path)
    with pytest.raises(rebuild.UnsupportedError, match="--trust-code"):
        rebuild.extract(path)
    assert_acts_like(rebuild.extract(path, trust_code=True), model)


@pytest.mark.parametrize("cls", [sb3.TD3, sbx.TD3])
def test_a_live_policy_gives_the_action_of_predict(cls):
    model = make_model(cls, "MlpPolicy", make_env(clip_obs=2), policy_kwargs={"net_arch": [6]})
    obs = observations(VECTOR)
    bare = rebuild.extract(model.policy, example=np.zeros((1, 5), np.float32))
    assert_same(bare.predict(obs)[0], model.predict(obs, deterministic=True)[0])
    assert "VecNormalize (give one with vecnormalize=)" in not_seen(bare)
    assert_acts_like(rebuild.extract(model.policy, vecnormalize=model.get_env()), model)
    with pytest.raises(rebuild.OptionError, match="`state` does not apply"):
        rebuild.extract(model.policy, state=np.zeros(1))


@pytest.mark.parametrize("write", [ActorCriticPolicy.save, torch.save], ids=["policy.save", "torch.save"])
def test_statistics_beside_a_policy_are_not_passed_over(write, path):
    model = make_model(sb3.PPO, "MlpPolicy", make_env(clip_obs=2), policy_kwargs={"net_arch": [6]})
    write(model.policy, path), model.get_env().save(path.with_name("stats.pkl"))
    with pytest.raises(rebuild.OptionError, match=r"stats\.pkl"):
        rebuild.extract(path, trust_code=True)
    assert_acts_like(rebuild.extract(path, trust_code=True, vecnormalize=path.with_name("stats.pkl")), model)
