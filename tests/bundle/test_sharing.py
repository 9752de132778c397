"""A policy in other threads and other processes."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import rebuild
from tests.support.paths import PENDULUM, PENDULUM_ACTIONS

RECORDED = PENDULUM_ACTIONS


@pytest.mark.parametrize(
    "folder", sorted(Path(__file__).with_name("format_1").iterdir()), ids=lambda p: p.name
)
def test_a_copy_of_a_policy_is_the_same_policy(folder):
    policy = rebuild.load(folder)
    for other in (pickle.loads(pickle.dumps(policy)), copy.deepcopy(policy)):
        assert other.describe() == policy.describe()


@pytest.mark.slow
def test_a_saved_module_acts_in_another_process_and_can_be_saved_again(tmp_path):
    module = copy.deepcopy(rebuild.extract(PENDULUM).to_torch())
    torch.save(module.double(), tmp_path / "module.pt")
    script = f"""
import numpy as np, torch
module = torch.load("module.pt", weights_only=False)
assert not module.training
np.save("action", module(torch.from_numpy(np.load({str(RECORDED)!r})["obs"]).double()).numpy())
torch.save(module, "again.pt")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "action.npy"), np.load(RECORDED)["action"], atol=5e-5)
    assert type(torch.load(tmp_path / "again.pt", weights_only=False)) is type(module)


@pytest.mark.slow
def test_traces_and_exports_from_several_threads(tmp_path):
    torch.manual_seed(0)
    networks = [nn.Sequential(nn.Linear(3, 4 + index), nn.Tanh()) for index in range(4)]
    obs, before = torch.randn(5, 3), dict(vars(nn.Module))

    def job(index):
        policy = rebuild.extract(networks[index], example=obs[:1])
        policy.export(tmp_path / f"{index}.{'pt2' if index % 2 else 'pt'}")
        return policy.to_torch()(obs)

    with ThreadPoolExecutor(4) as pool:
        actions = list(pool.map(job, range(4)))
    for network, action in zip(networks, actions, strict=True):
        torch.testing.assert_close(action, network(obs))
    assert dict(vars(nn.Module)) == before
