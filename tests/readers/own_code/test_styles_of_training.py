"""Common ways in which training leaves its mark outside the weights: settings, normalisers and memory."""

import types

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.own_projects import (
    PLAIN,
    SOURCE,
    advised,
    agent_class,
    method,
    network,
    on_arrays,
)

SWITCHED = network(takes="squash", init="self.squash = squash", forward="h = h if self.squash else 2 * h")


@pytest.mark.parametrize("word", ["false", "FALSE", "null"])
def test_a_word_of_yaml_is_false(project, word):
    project.check(project.train(SWITCHED, False), f"{PLAIN} --set squash={word}")


@pytest.mark.parametrize("word", ["no", "none"])
def test_a_word_that_only_sounds_false(project, word):
    net = project.train(SWITCHED, False)
    message = project.refusal(f"{PLAIN} --set squash={word}", "compares squash with False")
    project.check(net, f"{PLAIN} {advised(message, '--set')}")


@pytest.mark.parametrize("word", ["Tanh", "nn.Tanh"])
def test_a_value_that_is_nearly_the_text_in_the_source(project, word):
    init = "self.step = nn.Tanh() if kind == 'tanh' else nn.ReLU()"
    net = project.train(network(takes="kind", init=init, forward="h = self.step(h)"), "tanh")
    message = project.refusal(f"{PLAIN} --set kind={word}", "compares kind with 'tanh'")
    project.check(net, f"{PLAIN} {advised(message, '--set')}")


TOWER = """
def tower(sizes, step):
    layers = []
    for i in range(len(sizes) - 1):
        layers += [nn.Linear(sizes[i], sizes[i + 1]), step() if i < len(sizes) - 2 else nn.Identity()]
    return nn.Sequential(*layers)

class Net(nn.Module):
    def __init__(self, hidden, step):
        super().__init__()
        self.actor = tower([4] + list(hidden) + [3], step)
    def forward(self, x):
        return self.actor(x)
"""


def test_a_word_in_place_of_a_class(project):
    net = project.train(TOWER, [5], nn.Tanh)
    project.refusal(f"{PLAIN} --set step=tanh", "cannot be built", "as the source would: nn.Tanh")
    project.check(net, f"{PLAIN} --set step=nn.Tanh")


def test_the_depths_of_several_towers_are_settled_one_by_one(project):
    towers = """
        step = {'elu': nn.ELU, 'relu': nn.ReLU, 'selu': nn.SELU, 'tanh': nn.Tanh}[step]
        self.encoder, self.critic = tower([4, *early, 4], step), tower([4, *late, 1], step)
        self.actor ="""
    text = TOWER.replace("hidden, step", "hidden, early, late, step").replace(
        "\n        self.actor =", towers
    )
    net = project.train(
        text.replace("actor(x)", "actor(self.encoder(x))"), [6, 5, 7], [8, 9], [7, 6, 5], "elu"
    )
    message = project.refusal(PLAIN, "depends on step")
    assert message.count("--set") == 1
    project.check(net, f"{PLAIN} {advised(message, '--set').replace('VALUE', 'elu')}")


def test_the_end_of_a_name_that_two_values_share(project):
    parts = {"init": "self.cfg = cfg", "forward": "h = (h * self.cfg.obs.scale).tanh() * self.cfg.act.scale"}
    group = types.SimpleNamespace
    net = project.train(network(takes="cfg", **parts), group(obs=group(scale=3), act=group(scale=2)))
    project.refusal(f"{PLAIN} --set scale=2", "may mean cfg.act.scale, cfg.obs.scale", "its whole name")
    project.check(net, f"{PLAIN} --set cfg.obs.scale=3 --set cfg.act.scale=2")


def test_a_list_serves_for_the_bounds_of_a_space(project):
    init = "self.reach = torch.FloatTensor((space.high - space.low) / 2)"
    space = types.SimpleNamespace(high=np.arange(5.0), low=-np.ones(5))
    net = project.train(network(takes="space", init=init, forward="h = h * self.reach"), space)
    project.refusal(PLAIN, "--set space.high=VALUE --set space.low=VALUE")
    project.check(net, f"{PLAIN} --set space.high=[0,1,2,3,4] --set space.low=[-1,-1,-1,-1,-1]")


def test_a_device_is_not_asked_for(project):
    init = "self.gains = torch.linspace(args.least, 2, 5).to(device=args.device)"
    args = types.SimpleNamespace(least=-1, device="cpu")
    net = project.train(network(takes="args", init=init, forward="h = h * self.gains"), args)
    assert "device" not in project.refusal(PLAIN, "--set args.least=VALUE")
    project.check(net, f"{PLAIN} --set least=-1")


def test_a_saved_range_settles_its_length(project):
    init = "self.register_buffer('atoms', torch.linspace(-9, 9, steps=atoms))\n"
    init += "self.out, self.sizes = nn.Linear(3, n * atoms), (n, atoms)"
    act = method("act(self, x)", "return (self.out(self(x)).view(self.sizes).softmax(1) * self.atoms).sum(1)")
    project.check(on_arrays(project.train(network(takes="n, atoms", init=init, members=act), 2, 7).act))


def test_a_default_that_the_script_overrides_is_asked_for(project):
    act = method("act(self, obs, halve=False)", "return self.net(obs / 2 if halve else obs).tanh()")
    play = method("play(agent, env)", "env.step(agent.act(env.reset(), halve=True))")
    agent = project.train_agent(network(after=agent_class(act) + play))
    option = advised(project.refusal(SOURCE, "depends on halve"), "--set")
    project.check(on_arrays(lambda x: agent.act(x, True)), f"{SOURCE} {option.replace('VALUE', 'True')}")


OWN_NORMALISER = """
class Normalization:
    def __init__(self):
        self.mean = np.zeros(4)
    def __call__(self, x):
        self.mean = 0.99 * self.mean + 0.01 * x
        return x - self.mean

def main(env, net):
    state_norm = Normalization()
    state = env.reset()
    state = state_norm(state)
    env.step(net(state))
"""


@pytest.mark.parametrize("sign", ["its Normalization", "state_mean.npy"])
def test_a_normaliser_outside_the_checkpoint(project, sign):
    net = project.train(network(after=OWN_NORMALISER * sign.startswith("its")))
    if sign.endswith(".npy"):
        np.save(sign, np.full(4, 0.5))
    project.refusal(PLAIN, sign, "If it has them from elsewhere", "--no-normalize")
    options = project.write_subclass("return self(x - 0.5)")
    project.check(on_arrays(lambda x: net(x - 0.5)), f"{options} --no-normalize")


@pytest.mark.parametrize(
    ("keys", "sign"), [(("obs_mean", "obs_std"), "obs_mean, obs_std"), ((0, 1), "item 0, item 1")], ids=str
)
def test_statistics_in_the_checkpoint_that_are_no_tensors(project, keys, sign):
    net, mean, std = project.train(network()), [0.5] * 4, [2.0] * 4
    named = {"obs_mean": mean, "obs_std": std, "model": net.state_dict()}
    torch.save(named if keys[0] else [np.array(mean), np.array(std), net.state_dict()], "weights.pth")
    project.refusal(PLAIN, sign, "torch.load('weights.pth')[KEY]")
    mean, std = (f"torch.tensor(torch.load('weights.pth')[{key!r}]).float()" for key in keys)
    options = project.write_subclass(f"return self((x - {mean}) / {std})")
    project.check(on_arrays(lambda x: net((x - 0.5) / 2)), options)


def carried(step, state=None):
    """A policy from a function of an observation and a state, which gives an action and the next state."""

    def act(x):
        nonlocal state
        action, state = step(x, state)
        return action

    return on_arrays(act)


def train_recurrent(project, layer, takes, *lines):
    """Trains a network whose `forward` is these lines, with a recurrent `core` between its layers."""
    init = method(
        "__init__(self)", "super().__init__()", f"self.core, self.last = nn.{layer}, nn.Linear(5, 3)"
    )
    members = (init + method(f"forward(self, {takes})", *lines)).replace("\n", "\n    ")
    return project.train(f"class Net(nn.Module):\n    {members}")


def test_a_state_that_done_clears(project):
    net = train_recurrent(
        project,
        "LSTM(4, 5)",
        "x, state, done",
        "rows, steps = state[0].shape[1], []",
        "for h, d in zip(x.reshape(-1, rows, 4), done.reshape(-1, rows)):",
        "    kept = (1.0 - d).view(1, -1, 1)",
        "    h, state = self.core(h.unsqueeze(0), (kept * state[0], kept * state[1]))",
        "    steps += [h]",
        "return self.last(torch.cat(steps).flatten(0, 1)), state",
    )
    project.check(carried(lambda x, state: net(x, state, torch.zeros(1)), (torch.zeros(1, 1, 5),) * 2))


def test_a_state_that_masks_clear(project):
    lines = "state = self.core(x, state * masks)", "return self.last(state), state"
    net = train_recurrent(project, "GRUCell(4, 5)", "x, state, masks", *lines)
    project.check(carried(lambda x, state: net(x, state, 1.0), torch.zeros(1, 5)))


def test_a_state_in_one_argument_with_the_observation(project):
    lines = "x, (h, c) = inputs", "h, c = self.core(x, (h, c))", "return self.last(h), (h, c)"
    net = train_recurrent(project, "LSTMCell(4, 5)", "inputs", *lines)
    assert "--obs-shape" not in project.refusal(PLAIN, "unpacked", "write a subclass")
    options = project.write_subclass("return self((x, state))", takes="x, state")
    project.check(carried(lambda *inputs: net(inputs), (torch.zeros(1, 5),) * 2), options)


def test_a_state_that_is_taken_and_not_returned(project):
    net = train_recurrent(project, "GRUCell(4, 5)", "x, h=None", "return self.last(self.core(x, h))")
    project.refusal(PLAIN, "has lost its memory", "returns the next one beside the action")
    options = project.write_subclass("h = self.core(x, h)", "return self.last(h), h", takes="x, h")
    project.check(carried(lambda x, h: (net(x, h), net.core(x, h))), options)


def test_a_window_whose_state_may_be_carried(project):
    lines = "y, h = self.core(x, h)", "return self.last(y[:, -1]), h"
    net = train_recurrent(project, "GRU(4, 5, batch_first=True)", "x, h=None", *lines)
    message = project.refusal(f"{PLAIN} --obs-shape 2,4", "a window of steps", "takes h with no default")
    options = f"{PLAIN} --obs-shape 2,4 {advised(message, '--set')}"
    project.check(on_arrays(lambda x: net(x)[0]), options, shape=(2, 4))
    options = project.write_subclass("return self(x, h)", takes="x, h")
    project.check(carried(net), f"{options} --obs-shape 2,4", shape=(2, 4))


def test_a_memory_without_a_recurrent_layer(project):
    lines = (
        "hidden = self.core(x) + (0 if hidden is None else hidden)",
        "return self.last(hidden).argmax(), hidden",
    )
    net = train_recurrent(project, "Linear(4, 5)", "x, hidden=None", *lines)
    message = project.refusal(PLAIN, "takes hidden and returns it", "--accept memory")
    project.check(on_arrays(lambda x: net(x)[0]), f"{PLAIN} {advised(message, '--set')}")


KEPT = "self.core, self.critic, self.h = nn.GRUCell(4, 5), nn.Linear(4, 1), None"


def test_a_critic_is_not_offered_in_place_of_a_method_with_a_memory(project):
    members = method("act(self, x)", "self.h = self.core(x, self.h)", "return self.last(self.h)")
    project.train(network(init=KEPT, members=members + method("evaluate(self, x)", "return self.critic(x)")))
    assert "evaluate" not in project.refusal(PLAIN, "is a memory")


@pytest.mark.parametrize("name", ["act", "act_inference"])
def test_a_subclass_passes_the_state_that_its_base_keeps(project, name):
    kept = method(f"{name}(self, x)", "self.h = self.core(x, self.h)", "return self.last(self.h)")
    net = project.train(network(init=KEPT, members=kept))
    project.refusal(PLAIN, "is a memory", "returns the next one beside the action")
    options = project.write_subclass("h = self.core(x, h)", "return self.last(h), h", takes="x, h")
    project.check(on_arrays(getattr(net, name)), options)
