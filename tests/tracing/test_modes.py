"""However a function reaches a module, that runs in evaluation mode, and gets its own mode back."""

import types

import pytest
import torch
from torch import nn

import rebuild
from tests.tracing.exports import assert_close, disturb

OBS = torch.randn(9, 3, generator=torch.Generator().manual_seed(0))


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))

    def act(self, x):
        return self.net(x) * (0.5 if self.training else 1.0)

    forward = act


def by_a_helper(agent):
    def helper(x):
        return agent.act(x)

    return lambda x: helper(x)


def by_an_attribute(agent):
    runner = types.SimpleNamespace(agents={"first": agent})
    return lambda x: runner.agents["first"].act(x)


def by_a_method(agent):
    act = agent.act
    return lambda x: act(x)


def by_a_list(agent):
    agents = [agent]
    return lambda x: agents[0].forward(x)


@pytest.mark.parametrize(
    "reach",
    [
        lambda agent: lambda x: agent.act(x),
        lambda agent: lambda x, own=agent: own.act(x),
        by_a_helper,
        by_an_attribute,
        by_a_method,
        by_a_list,
    ],
)
def test_a_module_behind_a_function(reach):
    agent = disturb(Agent())
    agent.net[0].eval()
    modes = [module.training for module in agent.modules()]
    policy = rebuild.extract(reach(agent), example=OBS[:1])
    assert [module.training for module in agent.modules()] == modes and "training" not in vars(nn.Module)
    assert_close(policy.predict(OBS.numpy())[0], agent.eval().act(OBS).detach())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_module():
    net = torch.jit.script(disturb(Agent()).net)
    policy = rebuild.extract(lambda x: net(x), example=OBS[:1])
    assert net.training
    assert_close(policy.predict(OBS.numpy())[0], net.eval()(OBS).detach())
