"""Modules of the user's own class, saved whole."""

import sys

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import TanhModule

import rebuild

OBS = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))


class Acts(nn.Module):
    def __init__(self):
        super().__init__()
        self.pi, self.v, self.cell = nn.Linear(4, 3), nn.Linear(4, 1), nn.GRUCell(4, 3)

    def act(self, x):
        return self.pi(x).argmax(-1)


class Pair(Acts):
    def forward(self, x):
        return self.v(x), self.pi(x)


class Remembers(Acts):
    def forward(self, x, h):
        return self.cell(x, h)


class Forgets(Acts):
    def forward(self, x, h=None):
        return self.cell(x, h)


class Distribution(Acts):
    def forward(self, x):
        return torch.distributions.Normal(self.pi(x), 1, validate_args=False)


class Samples(Acts):
    def forward(self, x):
        return self.pi(x) + torch.randn(3)


@pytest.fixture
def saved(tmp_path):
    def save(module):
        torch.save(module, tmp_path / "whole.pt")
        return tmp_path / "whole.pt"

    return save


def test_one_of_several_results_with_a_head(saved, cli):
    path = saved(net := Pair())
    with pytest.raises(rebuild.OptionError, match="--action-output"):
        rebuild.extract(path, trust_code=True)
    assert "--head" in rebuild.extract(path, trust_code=True, action_output="1").notes[0]
    flags = ["--trust-code", "--action-output", "1"]
    status, printed, _ = cli("extract", path, *flags, "--head", "argmax")
    assert status == 0 and "--head" not in printed
    np.testing.assert_array_equal(rebuild.load("bundle").predict(OBS)[0], net.act(OBS))
    assert cli("verify", "bundle", "--against", path, *flags)[0] == 0


@pytest.mark.parametrize(
    "cls, words",
    [
        (Acts, "has no forward"),
        (Remembers, r"takes \(x, h\)"),
        (Forgets, "--accept memory"),
        (Distribution, "returns no tensor"),
        (Samples, "samples"),
    ],
)
def test_what_cannot_be_traced_is_sent_to_the_source(saved, cls, words):
    with pytest.raises(rebuild.RebuildError, match=words) as refusal:
        rebuild.extract(saved(cls()), trust_code=True)
    assert refusal.value.advice.startswith("Pass --source FILE")


def test_a_tensordict_policy_takes_a_head_only_if_it_has_none(saved):
    bare = TensorDictModule(nn.Linear(4, 3), ["observation"], ["action"])
    whole = TensorDictSequential(bare, TanhModule(["action"]))
    for trust_code in (False, True):
        assert rebuild.extract(saved(bare), head="tanh", trust_code=trust_code)
        with pytest.raises(rebuild.OptionError, match="TorchRL's own last step"):
            rebuild.extract(saved(whole), head="tanh", trust_code=trust_code)
    with pytest.raises(rebuild.OptionError, match="--action-output does not apply"):
        rebuild.extract(saved(bare), trust_code=True, action_output="0")


def test_the_advice_leads_with_the_source(saved, monkeypatch):
    def advice(path, **options):
        with pytest.raises(rebuild.RebuildError) as refusal:
            rebuild.extract(path, **options)
        return refusal.value.advice

    assert advice(saved(Pair())).startswith("Pass --source FILE")
    assert "--trust-code" in advice(saved(Pair()))
    with monkeypatch.context() as patch:
        patch.setattr(Pair, "__module__", "__main__")
        patch.setattr(sys.modules["__main__"], "Pair", Pair, raising=False)
        path = saved(nn.Sequential(Pair()))
    assert advice(path).startswith("Pass --source FILE") and "--trust-code" not in advice(path)
    assert "--source FILE" in advice(path, trust_code=True)
