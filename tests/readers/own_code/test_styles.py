"""Common ways to write an agent: which method acts, which result is the action, and what only explores."""

import pytest
import torch

from tests.support.own_code import observations
from tests.support.own_projects import (
    AGENT,
    PLAIN,
    SOURCE,
    advised,
    agent_class,
    assert_acts_as,
    method,
    network,
    on_arrays,
)
from tests.support.scripts import disturbed

SCORES = "self.net(torch.as_tensor(obs))"
CHOICE = "(torch.as_tensor(obs) * -2).argmax().item()"
"""What follows a network's name, to call it on a changed observation and choose."""
SAMPLE = method("act(self, x)", "return D.Normal(self(x), 1.0).sample()")
GREEDY = {
    "a method of any name": agent_class(method("best(self, obs)", f"return self.net{CHOICE}")),
    "a method that takes the environment": agent_class(
        method(
            "epsilon_greedy(self, obs, env)",
            f"return env.action_space.sample() if random.random() < 0.1 else self.net{CHOICE}",
        )
    ),
    "a network given under a long name": agent_class(
        method("act(self, obs)", f"return self.net{CHOICE}"), takes="main_net", init="self.net = main_net"
    ),
    "a network given under a short name": method("select_action(pi, obs)", f"return pi{CHOICE}"),
    "a global and an array": "policy = Net()\n"
    + method("select_action(obs)", "return policy(torch.from_numpy(obs * -2)).argmax()"),
    "a global and a fixed width": "policy = Net()\n"
    + method("select_action(obs)", "return policy(torch.tensor(obs).view(1, 4) * -2).argmax()"),
    "a global that main makes": method("main()", "global policy", "policy = Net()")
    + method("select_action(obs)", f"return policy{CHOICE}"),
    "a subclass that replaces a step": """
class Base:
    def __init__(self):
        self.net = Net()
    def prepare(self, obs):
        return obs
    def act(self, obs):
        return self.net(torch.as_tensor(self.prepare(obs))).argmax().item()
class Agent(Base):
    def prepare(self, obs):
        return obs * -2
""",
}


@pytest.mark.parametrize("name", GREEDY)
def test_the_steps_of_an_agent_are_found(project, name):
    net = project.train(network(after=GREEDY[name]))
    project.check(on_arrays(lambda x: net(x * -2).argmax()), SOURCE)


@pytest.mark.parametrize("name", ["act_inference", "act_student"])
def test_a_method_for_inference_is_offered_before_one_that_samples(project, name):
    members = SAMPLE + method(f"{name}(self, x)", "return self.last(self.student(x).tanh())")
    net = project.train(network(init="self.student = nn.Linear(4, 5)", members=members))
    message = project.refusal(SOURCE, f"Net.{name} and Net.act", "act differently")
    project.check(on_arrays(getattr(net, name)), f"{advised(message, '--source')} --head none")


DRAWS = method("select_action(self, obs)", f"return D.Normal({SCORES}, 1.0).sample()")
RIVALS = {
    "exploit": (SAMPLE, "", "Net.act"),
    "test_action": ("", DRAWS, "Agent.select_action"),
    "predict": ("", "", "Net.forward"),
    "step": ("", "", "Net.forward"),
}


@pytest.mark.parametrize("name", RIVALS)
def test_an_agents_method_that_adds_steps_is_offered_first(project, name):
    members, beside, rival = RIVALS[name]
    own = method(f"{name}(self, obs)", f"return 2 * {SCORES}.tanh()")
    agent = project.train_agent(network(members=members, after=agent_class(beside, own)))
    message = project.refusal(SOURCE, f"Agent.{name} and {rival}", "act differently")
    project.check(getattr(agent, name), advised(message, "--source"))


def test_an_agents_one_hot_is_not_lost(project):
    step = method("step(self, obs)", f"y = {SCORES}", "return (y == y.max(-1, keepdim=True)[0]).float()")
    agent = project.train_agent(network(after=agent_class(step)))
    message = project.refusal(PLAIN, "Agent.step and Net.forward")
    project.check(agent.step, f"{advised(message, '--source')} --head none")


def test_a_method_that_fails_on_a_flat_observation_is_not_passed_over(project):
    predict = method("predict(self, obs)", "return self.net(torch.cat([obs[1, :2], obs[0, :2]])).argmax()")
    agent = project.train_agent(network(after=agent_class(predict)))
    project.refusal(f"{SOURCE} --head argmax", "Agent.predict fails", "--obs-shape")
    project.check(lambda obs: agent.predict(torch.as_tensor(obs)), f"{SOURCE} --obs-shape 2,2", shape=(2, 2))


def test_a_module_around_the_saved_network(project):
    outer = "class Policy(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
    outer += "        self.net = Net()\n    def forward(self, x):\n        return self.net(x / 5).tanh()"
    project.write("model.py", network(after=outer))
    project.save((policy := project.run().Policy()).net)
    project.refusal(PLAIN, "act differently", option := f"{SOURCE}:Policy.forward")
    project.check(policy, f"{option} --head none")


def test_the_weights_may_be_those_of_a_class_that_no_agent_uses(project):
    other = "class Actor(Net):\n    def forward(self, x):\n        return self.last(self.first(x).relu())"
    project.write("model.py", network(after=other + AGENT))
    actor = project.save(project.run().Actor())
    project.refusal(SOURCE, "Agent.act and Actor.forward", option := f"{SOURCE}:Actor.forward")
    project.check(actor, f"{option} --head none")


def test_an_agent_in_another_file_that_changes_the_observation(project):
    net = project.train(network())
    project.write("agent.py", "from model import Net\n" + AGENT.replace("* 2", "* -2"))
    for options, words in ((SOURCE, "the file that acts with it"), (PLAIN, "changes the observation")):
        message = project.refusal(options, words)
        project.check(on_arrays(lambda x: net(x * -2).argmax()), advised(message, "--source"))
    project.check(net, f"{PLAIN} {advised(message, '--accept')}")


def test_an_agent_in_another_file_that_needs_a_value_gets_a_note(project):
    net = project.train(network())
    scaled = AGENT.replace("act(self, obs)", "act(self, obs, gain=2)").replace("* 2", "* gain")
    project.write("agent.py", f"from model import Net\n{scaled}")
    project.check(net)
    assert "may add steps. To build in its steps, pass --source agent.py" in project.summary
    project.check(on_arrays(lambda x: net(x * -2).argmax()), "--source agent.py --set gain=-2")


def test_a_sample_is_not_final_beside_an_agent_that_lacks_its_network(project):
    act = method("select_action(self, obs)", "return self.inner.act(obs).tanh()")
    after = agent_class(act, takes="make", init="self.inner = make()")
    net = project.train(network(members=SAMPLE, after=after))
    project.refusal(SOURCE, "nothing in it shows", "--head tanh")
    project.check(on_arrays(lambda x: net(x).tanh()), f"{SOURCE} --head tanh")
    assert "The steps of Agent.select_action are not built in" in project.summary


@pytest.mark.parametrize("name", ["pi", "think"])
def test_a_network_with_no_forward(project, name):
    net = project.train(network().replace("def forward", f"def {name}"))
    if name == "pi":
        project.check(on_arrays(net.pi))
    else:
        option = advised(project.refusal(PLAIN, "Net has no forward"), "--source")
        project.check(on_arrays(net.think), f"{option.replace('METHOD', name)} --head none")


def test_a_method_that_takes_the_mean_is_offered_beside_a_sample_with_no_mode(project):
    law = f"law = D.Beta({SCORES}.exp() + 1, torch.ones(3) * 2)"
    methods = (
        method(f"{name}(self, obs)", law, f"return law.{end}")
        for name, end in (("choose_action", "sample()"), ("evaluate", "mean"))
    )
    agent = project.train_agent(network(after=agent_class(*methods)))
    message = project.refusal(SOURCE, "a sample of Beta", "If Agent.evaluate acts")
    project.check(agent.evaluate, f"{advised(message, '--source')} --head none")


def test_a_call_on_the_network_through_a_local_of_the_constructor(project):
    parts = {"init": "self.gain = 1.0", "forward": "h = h * self.gain"}
    members = method("set_gain(self, gain)", "self.gain = gain")
    init = "self.net = Net()\nfor each in [self.net]:\n    each.set_gain(2.0)"
    after = agent_class(method("act(self, obs)", f"return {SCORES}.tanh()"), init=init)
    project.check(project.train_agent(network(**parts, members=members, after=after)).act, SOURCE)


def test_an_observation_that_is_an_index(project):
    act = method("act(self, obs)", "x = torch.zeros(4)", "x[obs] = 1", "return self.net(x).tanh()")
    agent = project.train_agent(network(after=agent_class(act)))
    assert_acts_as(project.extract(SOURCE), agent.act, torch.arange(4).numpy())


def test_a_second_input_is_joined_to_the_first(project):
    members = method("act(self, obs, history)", "return self(torch.cat([obs, self.encoder(history)], -1))")
    net = project.train(network(init="self.encoder = nn.Linear(6, 2)", members=members))
    project.refusal(PLAIN, "depends on history", "`act` method takes one joined observation")
    options = project.write_subclass("return super().act(x[:, :2], x[:, 2:])")
    project.check(on_arrays(lambda x: net.act(x[:, :2], x[:, 2:])), f"{options} --obs-shape 8", shape=(8,))


def test_the_own_network_of_a_q_learner_may_be_named_as_a_value(project):
    net = project.train(network())
    fixed = {name: -x for name, x in net.state_dict().items()}
    torch.save({"value_net": net.state_dict(), "fixed_net": fixed}, "weights.pth")
    project.check(net)


SIZED = network(takes="n=1").replace("nn.Linear(5, 3)", "nn.Linear(5, n)")


def test_a_critic_of_the_actors_class_that_is_called_first(project):
    lines = "value = self.critic(obs)", "return D.Normal(self.net(obs).tanh(), 0.1).sample(), value"
    init = "self.net, self.critic = Net(n), Net(1)"
    net = project.train(SIZED + agent_class(method("act(self, obs)", *lines), takes="n", init=init))
    project.check(on_arrays(lambda x: net(x).tanh()), SOURCE)


def test_a_critics_weights_that_fit_an_actor_with_one_choice(project):
    act = method("act(self, obs)", f"return D.Categorical(logits={SCORES}).sample().item()")
    net = project.train(SIZED + agent_class(act, takes="n", init="self.net = Net(n)"), 3)
    torch.save(disturbed(type(net)(1)).state_dict(), "critic.pth")
    project.refusal(SOURCE, "would always be 0", "Give the actor's weights", weights="critic.pth")
    project.check(on_arrays(lambda x: net(x).argmax()), SOURCE)


def test_an_observation_with_a_row_for_each_choice(project):
    agent = project.train_agent(
        SIZED + agent_class(method("act(self, obs)", f"return {SCORES}[:, 0].argmax().item()"))
    )
    project.refusal(SOURCE, "the arg-max of one score", "--obs-shape")
    project.check(agent.act, f"{SOURCE} --obs-shape 5,4", shape=(5, 4))


@pytest.mark.parametrize(
    ("name", "script"),
    [("q_values", ""), ("y", "def run(env, agent):\n    env.step(np.argmax(agent.act(env.reset())))")],
    ids=["by their name", "by the script's arg-max"],
)
def test_an_agent_that_gives_scores_needs_a_head(project, name, script):
    act = method("act(self, obs)", f"{name} = {SCORES}", f"return {name}.numpy()")
    agent = project.train_agent(network(after=agent_class(act) + script))
    message = project.refusal(SOURCE, "Agent.act gives float32[3]")
    project.check(lambda obs: agent.act(obs).argmax(), f"{SOURCE} {advised(message, '--head')}")


def test_an_agent_that_gives_one_chance_needs_a_head(project):
    act = method("act(self, obs)", f"return {SCORES}.sigmoid().item()")
    agent = project.train_agent(SIZED + agent_class(act))
    project.refusal(SOURCE, "Agent.act gives float32[1]", "--head none")
    project.check(agent.act, PLAIN)


DRAW = "D.Normal(y, 1.0).sample()"
UNCLEAR = {
    "a clipped sample and the raw one": (
        f"action = {DRAW}; clipped = action.clamp(-0.5, 0.5); return clipped, action",
        lambda y: y.clamp(-0.5, 0.5),
    ),
    "a squashed sample and the raw one": (
        f"raw_action = {DRAW}; torque = raw_action.tanh(); return torque, raw_action",
        torch.tanh,
    ),
    "two samples": (
        "action = D.Categorical(logits=y).sample(); fire = D.Categorical(logits=z).sample()\n"
        "return action, fire",
        torch.argmax,
    ),
    "a choice and its parameters": ("return y.argmax().item(), z.tanh()", torch.argmax),
    "numbers and a flag": ("return y.tanh(), y.abs().max().item() > 0.9", torch.tanh),
    "log-probabilities and scores": (
        "log_probs, q_values = y.log_softmax(-1), z; return log_probs, q_values",
        lambda y: y.log_softmax(-1),
    ),
}
CLEAR = {
    "log-probabilities and a baseline": (
        "log_probs, baseline = y.log_softmax(-1), z[:, :1]; return log_probs, baseline",
        lambda y: y.log_softmax(-1),
    ),
    "a mean and a scale": (
        "mean_value, scale = y[:, :1], F.softplus(z[:, :1]); return mean_value, scale",
        lambda y: y[:, :1],
    ),
    "a choice and its score": (
        "action = y.argmax(1); return action, y[torch.arange(1), action]",
        torch.argmax,
    ),
}


def train_with_results(project, end, step):
    """Trains a network whose `act` ends so. Returns the policy that takes `step` after `forward`."""
    members = method("act(self, x)", "y, z = self(x), self.other(x)", end)
    net = project.train(network(init="self.other = nn.Linear(4, 2)", members=members))
    return on_arrays(lambda x: step(net(x)))


@pytest.mark.parametrize("name", UNCLEAR)
def test_results_of_which_either_may_be_the_action(project, name):
    act = train_with_results(project, *UNCLEAR[name])
    project.refusal(PLAIN, "not clear which result is the action", "--action-output")
    project.check(act, f"{PLAIN} --action-output 0")


@pytest.mark.parametrize("name", CLEAR)
def test_results_of_which_one_only_goes_with_the_action(project, name):
    project.check(train_with_results(project, *CLEAR[name]))


DRIFT = """
class Drift:
    def __init__(self, size):
        self.state = np.zeros(size)
    def sample(self):
        self.state = 0.85 * self.state + np.array([random.random() for _ in range(len(self.state))])
        return self.state
"""
EXPLORING = {
    "noise with a memory": ("add_noise=True", "if add_noise:\n    y += self.noise.sample()"),
    "uniform noise": ("", "if np.random.rand() < 0.3:\n    y = y + np.random.uniform(-0.1, 0.1, 3)"),
    "noise from torch's helper": ("", "y = y + 0.1 * _standard_normal(y.shape, y.dtype, y.device)"),
    "a switch with a short name": ("det=False", f"if not det:\n    return {DRAW}"),
    "a switch after the draw": ("deterministic=False", f"a = {DRAW}\nif not deterministic:\n    return a"),
    "a switch with no default": ("step, eval_mode", f"if not eval_mode:\n    return {DRAW}"),
}


def train_agent_that_clips(project, takes, step, init=""):
    """Trains an agent whose `act` takes this step before a clip. Returns the policy without the step."""
    act = method(f"act(self, obs, {takes})", f"y = {SCORES}", step, "return y.clip(-0.5, 0.5)")
    before = f"from torch.distributions.utils import _standard_normal\n{DRIFT}"
    after = agent_class(act, takes="n", init=f"self.net, self.noise = Net(), Drift(n)\n{init}")
    net = project.train(network(before=before, after=after))
    return on_arrays(lambda x: net(x).clip(-0.5, 0.5))


@pytest.mark.parametrize("name", EXPLORING)
def test_exploration_is_left_out(project, name):
    project.check(train_agent_that_clips(project, *EXPLORING[name]), SOURCE)


def test_a_switch_in_an_attribute_is_asked_for(project):
    step = f"if not self.deterministic:\n    return {DRAW}"
    act = train_agent_that_clips(project, "", step, init="self.deterministic = False")
    option = advised(project.refusal(SOURCE, "a script may switch it"), "--set")
    project.check(act, f"{SOURCE} {option.replace('VALUE', 'True')}")


def test_a_switch_between_two_results_is_not_taken_for_a_second_input(project):
    step = f"drawn = {DRAW}\nif not evaluate:\n    return drawn"
    project.check(train_agent_that_clips(project, "evaluate", step), SOURCE)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ("return y + ou_noise(y)", "explores with more than added noise"),
        ("return y + pull(y)", "added noise"),
        ("return (1 - 0.3) * y + 0.3 * torch.randn(3)", "otherwise than as added noise"),
        ("return np.random.choice(np.flatnonzero(y == y.max()))", "is random, and an export is not"),
    ],
    ids=["a pull that is named as noise", "a pull of any name", "a blend", "a tie that is broken at random"],
)
def test_exploration_that_is_more_than_added_noise(project, step, words):
    pull = method("pull(y)", "return 0.6 * (0 - y) + 0.3 * torch.randn(3)") + "ou_noise = pull\n"
    net = project.train(network(after=pull + agent_class(method("act(self, obs)", f"y = {SCORES}", step))))
    message = project.refusal(SOURCE, words, "To export the network alone")
    project.check(net, f"{advised(message, '--source')} --head none")


def test_a_draw_between_two_actions_takes_the_likelier(project):
    act = method("act(self, obs)", f"return 2 if np.random.uniform() < {SCORES}.sigmoid() else 3")
    net = project.train(SIZED + agent_class(act))
    policy = project.extract(SOURCE)
    assert_acts_as(policy, on_arrays(lambda x: 2 if net(x) > 0 else 3), observations(4, steps=40))


def test_the_saved_noise_of_a_noisy_layer_is_applied_with_a_note(project):
    init = "self.register_buffer('eps_in', torch.randn(5))\nself.register_buffer('eps_out', torch.randn(5))"
    project.check(project.train(network(init=init, forward="h = h + h @ self.eps_out.ger(self.eps_in)")))
    assert "applies the noise that is saved in eps_in, eps_out" in project.summary
