"""Forks of rsl_rl, as modules in their manner: AMP is read, and HIM and RMA are sent to their descriptors."""

import json
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import rebuild
from tests.support.paths import ROOT
from tests.support.robots import assert_close, disturb

FOLDER = ROOT / "architectures"


def mlp(*sizes):
    layers = (layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ELU()))
    return nn.Sequential(*list(layers)[:-1])


def assert_sent_to(descriptor, path):
    with pytest.raises(rebuild.UnsupportedError, match=rf"fork of rsl_rl.*\n.*{descriptor}.*--architecture"):
        rebuild.extract(path)


def him(path, *hidden):
    estimator = {"encoder": mlp(270, 16, 8, 19), "target": mlp(45, 8, 16), "proto": nn.Embedding(4, 16)}
    parts = {"estimator": nn.ModuleDict(estimator), "actor": mlp(64, *hidden, 12), "critic": mlp(9, 4, 1)}
    disturb(model := nn.ModuleDict(parts))
    torch.save({"model_state_dict": model.state_dict(), "iter": 1, "infos": None}, path)
    return model


def test_him(tmp_path):
    model, obs = him(path := tmp_path / "model_1.pt", 16, 8, 8), torch.randn(20, 270)
    assert_sent_to("rsl_rl_him.json", path)
    velocity, latent = model.estimator.encoder(obs).split([3, 16], 1)
    expected = model.actor(torch.cat([obs[:, :45], velocity, nn.functional.normalize(latent)], 1))
    assert_close(rebuild.extract(path, architecture=FOLDER / "rsl_rl_him.json").predict(obs)[0], expected)


def test_a_deeper_actor_is_not_cut_short(tmp_path):
    him(path := tmp_path / "model_1.pt", 16, 8, 8, 8)
    with pytest.raises(rebuild.RebuildError, match=r"outputs\[0\]\.shape"):
        rebuild.extract(path, architecture=FOLDER / "rsl_rl_him.json")


@pytest.mark.parametrize("takes_one_frame", [False, True])
def test_rma(tmp_path, takes_one_frame):
    obs, frame, path = torch.randn(20, 2100), torch.randn(20, 42), tmp_path / "ac_weights_last.pt"
    seen = frame if takes_one_frame else obs
    parts = {"adaptation_module": mlp(2100, 8, 8, 2), "actor_body": mlp(seen.shape[1] + 2, 16, 8, 8, 12)}
    disturb(model := nn.ModuleDict(parts))
    torch.save(model.state_dict(), path)
    assert_sent_to("rsl_rl_rma.json", path)
    descriptor = json.loads((FOLDER / "rsl_rl_rma.json").read_text())
    if takes_one_frame:
        descriptor["inputs"] = [{"name": "history", "shape": [2100]}, {"name": "frame", "shape": [42]}]
        descriptor["nodes"][0]["inputs"], descriptor["nodes"][5]["inputs"][0] = ["history"], "frame"
    (tmp_path / "net.json").write_text(json.dumps(descriptor))
    policy = rebuild.extract(path, architecture=tmp_path / "net.json")
    action, _ = policy.predict({"history": obs, "frame": frame} if takes_one_frame else obs)
    assert_close(action, model.actor_body(torch.cat([seen, model.adaptation_module(obs)], 1)))


def test_what_serves_the_reward_of_amp_is_passed_over(case):
    run = case("rsl_rl-4")
    stock, discriminator = run.extract(), mlp(6, 4, 1).state_dict()
    names = """discriminator_state_dict amp_discriminator_state_dict amp_discriminator_normalizer_state_dict
        amp_normalizer_state_dict amp_state_dict amp_state"""
    run.edit(lambda saved: saved.update(dict.fromkeys(names.split(), discriminator)))
    run.edit(lambda saved: saved.update(amp_normalizer=SimpleNamespace(mean=torch.ones(6))))
    assert run.extract().describe() == stock.describe()
