"""However a function reaches a module, that runs in evaluation mode, and gets its own mode back."""

import functools
import types
from importlib import import_module

import flax.linen as linen
import jax
import pytest
import torch
from flax import nnx
from jax import numpy as jnp
from torch import nn

import rebuild
from tests.support import jit
from tests.support.exports import assert_close, disturb

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Converting a tensor"
)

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


@pytest.mark.slow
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


@pytest.mark.parametrize("reach", [lambda net: lambda x: net(x), by_a_list])
def test_a_scripted_module(reach):
    net = jit.script(disturb(Agent()).net)
    policy = rebuild.extract(reach(net), example=OBS[:1])
    assert all(module.training for module in net.modules())
    assert_close(policy.predict(OBS.numpy())[0], net.eval()(OBS).detach())


def test_a_frozen_module_has_no_mode():
    net = jit.freeze(jit.script(disturb(Agent()).net.eval()))
    policy = rebuild.extract(net, example=OBS[:1])
    assert not hasattr(net, "training")
    assert_close(policy.predict(OBS.numpy())[0], net(OBS))


class StubbornNorm(nn.BatchNorm1d):
    def train(self, mode=True):
        return self


def batch_only():
    return nn.BatchNorm1d(3, track_running_stats=False)


def linen_norm(kind=linen.BatchNorm, **settings):
    norm = kind(use_running_average=False)
    variables = norm.init(jax.random.key(0), jnp.ones((2, 3)))
    return lambda x: jax.tree.leaves(norm.apply(variables, x, **settings))[0]


def nnx_norm():
    return nnx.BatchNorm(3, rngs=nnx.Rngs(0))


def merged_norm(**settings):
    parts = nnx.split(nnx_norm())
    return lambda x: nnx.merge(*parts, **settings)(x)


SEQUENCE = OBS.T[None]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "example"),
    [
        (batch_only, OBS[:1]),
        (batch_only, SEQUENCE),
        (lambda: jit.script(batch_only()), SEQUENCE),
        (lambda: nn.Sequential(nn.Flatten(0, 1), batch_only()), OBS[None]),
        (lambda: StubbornNorm(3), SEQUENCE),
        (lambda: jit.trace(nn.BatchNorm1d(3), SEQUENCE), SEQUENCE),
        (
            lambda: lambda x: nn.functional.batch_norm(x, torch.zeros(3), torch.ones(3), training=True),
            SEQUENCE,
        ),
        (linen_norm, jnp.ones((1, 3))),
        (lambda: linen_norm(mutable="batch_stats"), jnp.ones((1, 3))),
        (
            lambda: linen_norm(import_module("sbx.common.jax_layers").BatchRenorm, mutable="batch_stats"),
            jnp.ones((1, 3)),
        ),
        (lambda: jax.jit(linen_norm(mutable="batch_stats")), jnp.ones((1, 5, 3))),
        (lambda: functools.partial(nnx_norm(), use_running_average=False), jnp.ones((1, 3))),
        (lambda: merged_norm(copy=True), jnp.ones((1, 3))),
        (merged_norm, jnp.ones((1, 3))),
    ],
)
def test_a_batch_norm_that_uses_the_batch_is_refused(make, example):
    with pytest.raises(rebuild.UnsupportedError, match=r"eval\(\)"):
        rebuild.extract(make(), example=example)


def test_what_only_resembles_it_is_not():
    norm, critic = nn.InstanceNorm1d(3), batch_only()
    for function in (norm, jit.script(norm), lambda x: (norm(x), critic(x))[0]):
        assert_close(rebuild.extract(function, example=SEQUENCE).predict(SEQUENCE.numpy())[0], norm(SEQUENCE))

    # JAX keeps the trace of `mean`, with the stack of its first caller, which is the batch norm here.
    unused, obs = linen_norm(mutable="batch_stats"), jnp.asarray(OBS[None, :7])
    policy = rebuild.extract(lambda x: (unused(x), x.mean((0, 1))[None])[1], example=obs)
    assert_close(policy.predict(obs)[0], obs.mean(1))
