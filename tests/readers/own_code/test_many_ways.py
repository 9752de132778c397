"""Agents whose code has many branches that play no part in the action."""

import random

import numpy as np
import pytest
import torch

from tests.support.own_projects import SOURCE, agent_class, method, network

GREEDY = method("act(self, obs)", "return self.net(torch.as_tensor(obs)).argmax().item()")
BRANCHES = "\n".join(f"if settings[{n}]:\n    self.option{n} = {n}" for n in range(14))
SETTINGS = [False] * 14


def test_an_environment_of_the_users_own_is_not_built(project):
    environment = agent_class(method("reset(self)", "return [0.0] * 4"), takes="settings", init=BRANCHES)
    init = "self.env = MazeEnv(settings)\nself.width = len(self.env.reset())\nself.net = Net(self.width)"
    text = network(takes="width=4", after=environment.replace("Agent", "MazeEnv"))
    agent = project.train_agent(text + agent_class(GREEDY, takes="settings", init=init), SETTINGS)
    project.check(agent.act, SOURCE)


def test_a_helper_of_the_constructor_that_the_action_does_not_need(project):
    tidy, init = method("tidy(self, settings)", BRANCHES), "self.net = Net()\nself.tidy(settings)"
    text = network(after=agent_class(GREEDY, tidy, takes="settings", init=init))
    project.check(project.train_agent(text, SETTINGS).act, SOURCE)


@pytest.mark.parametrize("other", ["torch.cuda.FloatTensor", "lambda x: 2 * torch.FloatTensor(x)"])
def test_a_global_that_either_side_of_a_branch_sets(project, other):
    choice = f"if False:\n    Convert = {other}\nelse:\n    Convert = torch.FloatTensor\n"
    act = method("act(self, obs)", "return self.net(Convert(obs)).argmax().item()")
    agent = project.train_agent(network(after=choice + agent_class(act)))
    if "lambda" in other:
        project.refusal(SOURCE, "Convert", "more than one value", "--set Convert=VALUE")
    project.check(agent.act, f"{SOURCE} --set Convert=torch.FloatTensor" if "lambda" in other else SOURCE)


def test_exploration_that_draws_until_a_move_is_allowed(project, monkeypatch):
    act = method(
        "act(self, obs)",
        "import random",
        "if random.random() < 0.1:",
        "    while True:",
        "        move = random.randrange(3)",
        "        if self.allows(move):",
        "            return move",
        "return self.net(torch.as_tensor(obs)).argmax().item()",
    )
    text = network(after=agent_class(act, takes="allows", init="self.net, self.allows = Net(), allows"))
    monkeypatch.setattr(random, "random", lambda: 1.0)
    project.check(project.train_agent(text, bool).act, SOURCE)


def test_a_noise_process_that_is_always_on(project):
    sample = method(
        "sample(self)", "self.x += np.array([np.random.random() for _ in self.x])", "return self.x"
    )
    noise = agent_class(sample, init="self.x = np.zeros(3)").replace("Agent", "OUNoise")
    act = method(
        "act(self, obs)",
        "action = self.net(torch.from_numpy(obs)).detach().numpy()",
        "action += self.noise.sample()",
        "return np.clip(action, -1, 1)",
    )
    text = network(after=noise + agent_class(act, init="self.net, self.noise = Net(), OUNoise()"))
    net = project.train_agent(text).net
    project.check(lambda obs: np.clip(net(torch.from_numpy(obs)).detach().numpy(), -1, 1), SOURCE)


DOUBLED = method("forward(self, x)", "return 2 * super().forward(x)")


@pytest.mark.parametrize(("base", "is_only_a_base"), [("_Layers", True), ("Plain", False)])
def test_a_base_class_that_fits_too(project, base, is_only_a_base):
    subclass = f"class Net({base}):\n" + "".join(f"    {line}\n" for line in DOUBLED.splitlines())
    net = project.train(network().replace("Net", base) + subclass)
    if is_only_a_base:
        project.check(net)
    else:
        project.refusal(f"{SOURCE} --head none", "Plain.forward and Net.forward", "act differently")


def test_a_branch_that_takes_another_size_of_observation(project):
    text = network(takes="twice", init="self.twice = twice", after="").replace(
        "self.first(x)", "self.first(torch.cat([x, x], -1) if self.twice else x)"
    )
    assert "self.twice else" in text
    net = project.train(text, True)
    project.check(net, f"{SOURCE} --head none --set twice=True --obs-shape 2", shape=(2,))
    project.refusal(f"{SOURCE} --head none", "twice")
