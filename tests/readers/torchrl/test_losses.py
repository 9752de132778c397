"""A loss module is refused, with a route to the policy inside it that works."""

import pytest
import torch
from torch import nn
from torchrl import data, modules, objectives

import rebuild
from tests.readers.torchrl.oracle import act, assert_same, disturb, random

pytestmark = pytest.mark.slow


def ddpg():
    critic = modules.ValueOperator(modules.MLP(6, 1, num_cells=[4]), ["observation", "action"])
    return objectives.DDPGLoss(modules.Actor(modules.MLP(4, 2, num_cells=[8])), critic)


def dqn():
    actor = modules.QValueActor(nn.Linear(4, 3), spec=data.Categorical(3))
    return objectives.DQNLoss(actor, action_space="categorical")


@pytest.mark.parametrize(("make", "network"), [(ddpg, "actor_network"), (dqn, "value_network")])
def test_the_policy_inside_a_loss(tmp_path, make, network):
    loss, path, obs = disturb(make()), tmp_path / "loss.pt", random(4)
    expected, route = (
        act(getattr(loss, network), {"observation": obs})["action"],
        rf"extract\(loss\.{network}\)",
    )

    def assert_refused(words):
        for trust_code in (False, True):
            with pytest.raises(rebuild.UnsupportedError, match=rf"{words}.*\n.*{route}"):
                rebuild.extract(path, trust_code=trust_code)

    torch.save(loss, path)
    assert_refused("is a TorchRL loss module")
    loaded = torch.load(path, weights_only=False)
    for saved in ({"loss_module": loss.state_dict()}, loss.state_dict()):
        torch.save(saved, path)
        assert_refused("state_dict of a TorchRL loss module")
    (rebuilt := make()).load_state_dict(torch.load(path, weights_only=False))
    for restored in (loaded, rebuilt):
        assert_same(rebuild.extract(getattr(restored, network)).predict(obs.numpy())[0], expected)
