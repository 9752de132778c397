"""Whole files: how a module is called, what it returns, and what is said about it."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import rebuild
from tests.support import jit
from tests.support.scripts import (
    assert_acts_alike,
    check,
    disturbed,
    episode_of,
    kinds,
    saved,
    scripted,
    torch_actions,
)  # fmt: skip

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


@pytest.mark.parametrize(
    "folder", sorted(Path(__file__).with_name("recorded").iterdir()), ids=lambda it: it.name
)
def test_reading_imports_no_torch(folder, tmp_path):
    """These files are the fuzzer's seeds too."""
    case, recorded = json.loads((folder / "case.json").read_text()), np.load(folder / "expected.npz")
    arguments = ["extract", str(folder / "policy.pt"), *case["extract_args"], "-o", str(tmp_path / "bundle")]
    code = f"import sys, rebuild.cli; print(rebuild.cli.main({arguments}), 'torch' in sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.endswith("\n0 False\n")
    policy = rebuild.load(tmp_path / "bundle")
    assert repr(policy).startswith("<Policy TorchScript ")
    first = (0,) * (recorded["obs"].ndim - 1)
    np.testing.assert_allclose(
        policy.predict(recorded["obs"][first])[0], recorded["action"][first], atol=1e-5
    )


class Deterministic(nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, obs):
        return self.policy(obs, deterministic=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Box", "Discrete", "MultiDiscrete", "MultiBinary", "SAC"])
def test_traces_of_stable_baselines3(kind, path):
    from gymnasium import spaces
    from stable_baselines3.common.policies import ActorCriticPolicy
    from stable_baselines3.sac.policies import SACPolicy

    box = spaces.Box(-1, 1, (3,))
    if kind == "SAC":
        network = SACPolicy(box, box, lambda _: 0.0, net_arch=[8]).actor
    else:
        space = box if kind == "Box" else getattr(spaces, kind)([3, 2] if kind == "MultiDiscrete" else 3)
        network = ActorCriticPolicy(box, space, lambda _: 0.0, net_arch=[8], ortho_init=False)
    traced = jit.trace(Deterministic(disturbed(network)).eval(), torch.zeros(1, 3), check_trace=False)
    for module in (traced, jit.optimize_for_inference(jit.freeze(traced))):
        policy = check(saved(module, path), (3,), lambda result: result if kind == "SAC" else result[0])
        assert any("the first is taken" in note for note in policy.notes) == (kind != "SAC")


class Result(NamedTuple):
    value: torch.Tensor
    action: torch.Tensor


def doubling(module, given: tuple[torch.Tensor], result: torch.Tensor) -> torch.Tensor:
    return result * 2


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)
        self.layer.register_forward_hook(doubling)

    def forward(self, x, gain: float = 3.0):
        result = Result(x.sum(), self.layer(x))
        print(result.value)
        return Result(result.value, result.action * gain)


def test_named_results_hooks_of_layers_and_default_arguments(path, capfd):
    policy = check(saved(disturbed(Named()), path), (4,), lambda result: result[1])
    assert policy.notes[0] == "The module's argument gain is left at its default, 3.0."
    capfd.readouterr()
    rebuild.extract(path, obs_shape=(4,))
    assert capfd.readouterr().out == ""


def test_several_results_need_a_choice(path):
    saved(scripted("x * 2, x[:, :1], None"), path)
    with pytest.raises(
        rebuild.OptionError, match=r"0 of shape \[1, 4\], 1 of shape \[1, 1\].\n.*--action-out"
    ):
        rebuild.extract(path, obs_shape=(4,))
    with pytest.raises(rebuild.OptionError, match="no result '2'"):
        rebuild.extract(path, obs_shape=(4,), action_output="2")
    check(path, (4,), lambda result: result[1], action_output="1")
    check(saved(scripted("{'value': x, 'actions': -x}"), path), (4,), lambda result: result["actions"])


def test_a_module_that_takes_no_batch(path):
    saved(scripted("torch.cat([x[2:], x[:1] * 2])"), path)
    episode = episode_of((4,))
    assert_acts_alike(rebuild.extract(path, obs_shape=(4,)), episode, torch_actions(path, episode[:, 0]))


@pytest.mark.parametrize("trust_code", [False, True])
@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("x.unsqueeze(0).softmax(1)", (4,)),
        ("x.softmax(1)", (1, 4)),
        ("x - x.mean(0)", (3, 4)),
        ("x.mean(0)", (3, 4)),
    ],
)
def test_code_that_means_another_thing_without_a_batch_axis_is_refused(path, body, shape, trust_code):
    with pytest.raises(rebuild.UnsupportedError, match="another without it"):
        rebuild.extract(saved(scripted(body), path), obs_shape=shape, trust_code=trust_code)


def test_a_policy_too_large_to_try_both_ways_is_compared_by_its_nodes(path):
    body = "y = x.sum(-1).expand(1024, 1024); (y @ y).sum() * x"
    assert "matmul" in kinds(rebuild.extract(saved(scripted(body), path), obs_shape=(4,)))
    with pytest.raises(rebuild.UnsupportedError, match="another without it"):
        rebuild.extract(saved(scripted(body + ".softmax(0)"), path), obs_shape=(4,))


def test_a_batch_that_is_read_from_the_first_axis_is_no_doubt(path):
    check(saved(scripted("x + torch.ones(x.size(0), 4)"), path), (4,))


def test_an_export_of_our_own_is_not_read_back(path, tmp_path):
    rebuild.extract(saved(nn.Linear(4, 2), path), obs_shape=(4,)).export(ours := tmp_path / "ours.pt")
    with pytest.raises(rebuild.CheckpointError, match="an output of rebuild"):
        rebuild.extract(ours, obs_shape=(4,))
    check(ours, (4,), trust_code=True)


def test_what_surrounds_a_network_can_be_built_in(path):
    saved(scripted("x * 3"), path)
    assert rebuild.extract(path, obs_shape=(1,), action_offset=1).predict(np.ones(1))[0] == 4
    with pytest.raises(rebuild.OptionError, match="--sample"):
        rebuild.extract(path, obs_shape=(1,), sample=True)


@pytest.mark.parametrize("trust_code", [False, True])
def test_an_archive_of_libtorch_takes_a_descriptor(tmp_path, trust_code):
    """torch::save wrote this Sequential of Linear, Tanh and Linear. The action is that of C++."""
    archive, descriptor = Path(__file__).with_name("libtorch_sequential.pt"), tmp_path / "net.json"
    with pytest.raises(rebuild.UnsupportedError, match=r"libtorch's torch::save.*\n.*--architecture"):
        rebuild.extract(archive, trust_code=trust_code)
    nodes = [{"op": "linear", "layer": "0"}, {"op": "tanh"}, {"op": "linear", "layer": "2"}]
    descriptor.write_text(json.dumps({"inputs": [{"shape": [4]}], "nodes": nodes}))
    action, _ = rebuild.extract(archive, architecture=descriptor).predict(np.array([0.5, -1, 2, 0.25]))
    np.testing.assert_allclose(action, [-0.34613669, 0.22786239], atol=1e-6)


def test_a_module_with_another_method_than_forward(path):
    module = jit.script(nn.Module())
    module.define("def act(self, x):\n    return x * 2\n")
    with pytest.raises(rebuild.UnsupportedError, match=r"but only act.*\n.*module\.METHOD"):
        rebuild.extract(saved(module, path))
    loaded = jit.load(path)
    assert rebuild.extract(lambda obs: loaded.act(obs), example=torch.zeros(1, 1)).predict(np.ones(1))[0] == 2
