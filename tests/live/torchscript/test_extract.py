"""TorchScript and .pt2 files under --trust-code."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import rebuild
from rebuild.policy import Policy
from tests.support import jit
from tests.support.paths import PENDULUM
from tests.support.scripts import (
    assert_acts_alike,
    check,
    disturbed,
    episode_of,
    saved,
    scripted,
    torch_actions,
)  # fmt: skip

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
HELD = {"a": torch.zeros(1, 4), "b": (torch.ones(1, 4), torch.tensor(False)), "n": 0}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.pt"


@pytest.mark.parametrize(
    "body, has_state",
    [
        ("for i in range(2):\n  x = x.view(1, 4).cumsum(1); x.squeeze()", False),
        ("self.n += 1; self.a = x.sum(); x * self.a", False),
        ("self.a[:] = self.a * 0.5 + x; self.a.clone()", True),
        ("y, seen = self.b; self.b = (x, ~seen); torch.where(seen, y, -y)", True),
    ],
)
def test_scripts(body, has_state, path):
    policy = check(saved(scripted(body, **HELD), path), (4,), trust_code=True)
    assert repr(policy).startswith("<Policy TorchScript traced code")
    assert ("state" in repr(policy)) == has_state


def test_a_frozen_module_with_the_options_of_a_plain_one(path):
    network = disturbed(nn.Sequential(nn.Conv2d(3, 2, 2), nn.Flatten())).eval()
    saved(jit.freeze(jit.script(network)), path)
    policy, episode = (
        rebuild.extract(path, obs_shape=(3, 2, 4), channels_last=True, trust_code=True),
        episode_of((3, 2, 4)),
    )
    assert_acts_alike(policy, np.moveaxis(episode, 2, -1), torch_actions(path, episode))
    saved(scripted("-x"), path)
    assert "[3, 4]" in repr(rebuild.extract(path, obs_shape=(4,), agents=3, trust_code=True))


def test_our_own_file_keeps_what_was_said_of_the_policy(path):
    said = {"notes": ("A doubt.",), "not_seen": "wrappers", "accepted": ("bounds",), "acts_as": "training"}
    Policy(replace(rebuild.extract(PENDULUM)._bundle, **said)).export(path)
    again = rebuild.extract(path, obs_shape=(3,), trust_code=True)._bundle
    assert {name: getattr(again, name) for name in said} == said


def test_a_module_that_takes_no_batch(path):
    saved(scripted("x[2] * x"), path)
    policy, episode = rebuild.extract(path, obs_shape=(4,), trust_code=True), episode_of((4,))
    assert_acts_alike(policy, episode, torch_actions(path, episode[:, 0]))


@pytest.mark.parametrize(
    "body, signature, words",
    [
        ("y: List[float] = x[0].tolist(); x * 0 if y[0] > 1000.0 else x", "x", "tolist"),
        ("self.n += 1; x * 0 if self.n > 1000 else x", "x", "keeps n from one call"),
        ("self.c += x; torch.where(self.a > 1000, x, -x)", "x", "c shares its memory"),
        ("x.softmax(0)", "x", "another without it"),
        ("x + torch.rand(4)", "x", "samples"),
        ("x + h", "x, h", r"takes \(x: Tensor, h: Tensor\)"),
        ("x[:, 9]", "x", "Check --obs-shape"),
    ],
)
def test_refusals(body, signature, words, path):
    saved(scripted(body, signature, **HELD, c=HELD["a"][:, :]), path)
    with pytest.raises(rebuild.UnsupportedError, match=words):
        rebuild.extract(path, obs_shape=(4,), trust_code=True)


class Smoothing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)
        self.register_buffer("last", torch.zeros(1, 2))

    def forward(self, x):
        self.last.copy_(self.last * 0.5 + self.layer(x))
        return self.last.tanh()


def test_a_program_with_two_inputs(tmp_path):
    torch.export.save(torch.export.export(nn.MSELoss(), tuple(torch.zeros(2, 1, 4))), tmp_path / "policy.pt2")
    with pytest.raises(rebuild.UnsupportedError, match="not just one tensor"):
        rebuild.extract(tmp_path / "policy.pt2", trust_code=True)


def test_a_program_of_torch_export(tmp_path):
    module, path, episode = disturbed(Smoothing()), tmp_path / "policy.pt2", episode_of((4,))
    torch.export.save(torch.export.export(module, (torch.zeros(1, 4),)), path)
    with pytest.raises(rebuild.UnsupportedError, match=r"torch\.export program.*\n.*--trust-code"):
        rebuild.extract(path)
    policy = rebuild.extract(path, trust_code=True)
    assert repr(policy).startswith("<Policy torch.export traced code")
    with torch.no_grad():
        assert_acts_alike(policy, episode, np.stack([module(torch.tensor(obs)).numpy() for obs in episode]))


def test_verify_gives_each_row_its_own_memory_and_sees_a_bundle_that_has_none(cli, monkeypatch):
    monkeypatch.setattr("rebuild.verify.samples._MOST_ROWS", 12)
    module, example = disturbed(Smoothing()), torch.zeros(1, 4)
    torch.export.save(torch.export.export(module, (example,)), "policy.pt2")
    rebuild.extract("policy.pt2", trust_code=True).save("whole")
    rebuild.extract(nn.Sequential(module.layer, nn.Tanh()), example=example).save("forgetful")
    statuses = [
        cli("verify", it, "--against", "policy.pt2", "--trust-code")[0] for it in ("whole", "forgetful")
    ]
    assert statuses == [0, 1]


def test_a_fused_layer_with_a_result_of_none_is_refused_by_name(tmp_path):
    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    path = saved(
        scripted("self.layer(x, x, x, need_weights=False)[0]", layer=attention), tmp_path / "policy.pt"
    )
    with pytest.raises(rebuild.UnsupportedError, match="native_multi_head_attention"):
        rebuild.extract(path, obs_shape=(5, 8), trust_code=True)
