"""Each descriptor in architectures/, against the real thing."""

import gc
import json
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
import torch
from torch import nn

import rebuild
from tests.support.paths import ROOT
from tests.support.rllib import Case

FOLDER = ROOT / "architectures"
DESCRIPTORS = sorted(path.name for path in FOLDER.glob("*.json") if "schema" not in path.name)


@pytest.fixture
def extract(tmp_path):
    def saved_and_extracted(weights, name):
        torch.save(weights, tmp_path / "weights.pt")
        return rebuild.extract(tmp_path / "weights.pt", architecture=FOLDER / name)

    return saved_and_extracted


@pytest.mark.parametrize("name", DESCRIPTORS)
def test_it_meets_the_schema_and_is_in_the_readme(name):
    validator = jsonschema.Draft202012Validator(json.loads((FOLDER / "descriptor.schema.json").read_text()))
    descriptor = json.loads((FOLDER / name).read_text())
    validator.validate(descriptor)
    descriptor["nodes"][0]["strides"] = 2
    assert not validator.is_valid(descriptor)
    assert name in (FOLDER / "README.md").read_text()


def test_mlp(extract, disturbed):
    net = disturbed(
        nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 2))
    )
    obs = torch.randn(30, 8)
    policy = extract(net.state_dict(), "mlp.json")
    np.testing.assert_allclose(policy.predict(obs)[0], net(obs).clamp(-1, 1), atol=1e-5)
    assert policy.describe()["outputs"][0]["space"] == {"type": "box", "low": -1, "high": 1}
    gc.collect()  # Some unions of types crash msgspec here.


def test_nature_cnn(extract, disturbed):
    layers = [nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3)]
    layers += [nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 6)]
    net = disturbed(nn.ModuleDict({"network": nn.Sequential(*layers)}))
    obs = torch.randint(256, (12, 4, 84, 84), dtype=torch.uint8)
    net.network[-1].bias -= net.network(obs / 255).mean(0)
    expected = net.network(obs / 255).argmax(1)
    assert len(expected.unique()) > 2
    np.testing.assert_array_equal(extract(net.state_dict(), "nature_cnn.json").predict(obs)[0], expected)


@pytest.mark.parametrize("depth", [1, 2])
def test_lstm(extract, disturbed, depth):
    parts = {
        "encoder": nn.Linear(8, 16),
        "lstm": nn.LSTM(16, 12, depth),
        "actor": nn.Linear(12, 5, bias=False),
    }
    net = disturbed(nn.ModuleDict(parts))
    policy, state, actions = extract(net.state_dict(), "lstm.json"), None, []
    episode = 3 * torch.randn(20, 7, 8)
    for obs in episode:
        action, state = policy.predict(obs, state)
        actions.append(action)
    features, (h, c) = net.lstm(net.encoder(episode).relu())
    np.testing.assert_array_equal(actions, net.actor(features).argmax(-1))
    np.testing.assert_allclose(state, torch.stack([h, c], 1).permute(2, 0, 1, 3).flatten(1), atol=1e-5)


def test_torchrl_tanh_normal(extract, disturbed):
    from tensordict import TensorDict
    from tensordict.nn import NormalParamExtractor, TensorDictModule
    from torchrl.envs import ExplorationType, set_exploration_type
    from torchrl.modules import MLP, ProbabilisticActor, TanhNormal

    net = disturbed(nn.Sequential(MLP(8, 6, num_cells=[32, 32]), NormalParamExtractor()))
    actor = ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": torch.tensor([-2.0, -2, 0]), "high": torch.tensor([2.0, 2, 1])},
    )
    obs = torch.randn(30, 8)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        expected = actor(TensorDict({"observation": obs}, [30]))["action"]
    policy = extract(actor.state_dict(), "torchrl_tanh_normal.json")
    np.testing.assert_allclose(policy.predict(obs)[0], expected, atol=1e-5)


def test_rsl_rl_actor(extract, disturbed):
    from rsl_rl.algorithms import PPO
    from rsl_rl.models import MLPModel
    from tensordict import TensorDict

    obs = TensorDict({"policy": 3 + torch.randn(30, 48) * torch.linspace(0.01, 4, 48)}, [30])
    settings = {"hidden_dims": (32, 24, 16), "obs_normalization": True}
    gaussian = {"class_name": "GaussianDistribution"}
    actor = MLPModel(obs, {"actor": ["policy"]}, "actor", 12, distribution_cfg=gaussian, **settings)
    critic = MLPModel(obs, {"critic": ["policy"]}, "critic", 1, **settings)
    saved = PPO(actor, critic, SimpleNamespace()).save() | {"iter": 7, "infos": None}
    actor.update_normalization(obs)
    disturbed(actor.mlp)
    saved["actor_state_dict"] = actor.state_dict()
    policy = extract(saved, "rsl_rl_actor.json")
    np.testing.assert_allclose(policy.predict(obs["policy"])[0], actor(obs).detach(), atol=2e-5)
    assert "critic_state_dict.* (12)" in policy.notes[0]
    assert not any("normaliser" in note for note in policy.notes)


def test_rllib_dueling_dqn(tmp_path):
    recorded = Case("v2-9-dqn-dueling", tmp_path)
    recorded.check(recorded.extract(architecture=FOLDER / "rllib_dueling_dqn.json"))


def test_rllib_custom_model(tmp_path):
    recorded = Case("v2-9-dqn-custom-model", tmp_path)
    descriptor = json.loads((FOLDER / "rllib_dueling_dqn.json").read_text())
    with pytest.raises(AssertionError):
        recorded.check(recorded.extract(architecture=FOLDER / "rllib_dueling_dqn.json"))
    # The model first multiplies the observation by the sign of its first element.
    descriptor["nodes"][:0] = [
        {"op": "slice", "stop": 1, "name": "first"},
        {"op": "less", "inputs": [0, "first"]},
        {"op": "where", "inputs": ["_", "obs", 0], "name": "kept"},
        {"op": "less", "inputs": ["first", 0]},
        {"op": "where", "inputs": ["_", "obs", 0]},
        {"op": "sub", "inputs": ["kept", "_"]},
    ]
    (tmp_path / "gated.json").write_text(json.dumps(descriptor))
    recorded.check(recorded.extract(architecture=tmp_path / "gated.json"))
