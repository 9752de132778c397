"""Each refusal, doubt and note of --source. Its advice, as typed, gives the author's action."""

import json
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import rebuild
from rebuild import limits
from tests.support.own_projects import AGENT, PLAIN, SOURCE, advised, assert_acts_as, network, on_arrays
from tests.support.scripts import disturbed

SUBCLASS = "write a subclass with an `act` method in a new file"


@pytest.mark.parametrize(
    ("head", "step"),
    [
        ("argmax", torch.argmax),
        ("tanh", torch.tanh),
        ("clip --action-low -0.5 --action-high 0.25", lambda x: x.clamp(-0.5, 0.25)),
        ("none", lambda x: x),
    ],
    ids=["argmax", "tanh", "clip", "none"],
)
def test_a_bare_network_needs_a_head(project, head, step):
    net = project.train(network())
    project.refusal(SOURCE, "Net.forward gives float32[3]", f"--head {head.split()[0]}")
    project.check(on_arrays(lambda x: step(net(x))), f"{SOURCE} --head {head}")


def test_a_name_is_no_proof_of_a_head(project):
    net = project.train(network(members="def get_action(self, x):\n    return self(x).softmax(-1)"))
    message = project.refusal(SOURCE, "Net.get_action", "nothing in it shows")
    project.check(on_arrays(lambda x: net(x).argmax()), f"{SOURCE} {advised(message, '--head')}")


def test_an_agent_that_ends_in_a_softmax_needs_a_head(project):
    agent = project.train_agent(network(after=AGENT.replace("argmax().item()", "softmax(-1)")))
    message = project.refusal(SOURCE, "Agent.act")
    project.check(lambda obs: agent.act(obs).argmax(), f"{SOURCE} {advised(message, '--head')}")


def test_a_second_tanh_gets_a_note(project):
    net = project.train(network().replace("self.last(h)", "self.last(h).tanh()"))
    project.check(on_arrays(lambda x: net(x).tanh()), f"{SOURCE} --head tanh")
    assert "a second time" in project.summary


SCALED = {"init": "self.scale = 2.5", "forward": "h = h * self.scale"}
OPEN_VALUES = {
    "an argument": (
        {"takes": "scale=2.5", "init": "self.scale = scale", "forward": "h = h * self.scale"},
        "def __init__",
        "Its default is 2.5",
    ),
    "an attribute that changes": (
        SCALED | {"members": "def anneal(self):\n    self.scale *= 0.9"},
        "*= 0.9",
        "changed",
    ),
    "a global with two values": (
        {"before": "SCALE = 1.0\nSCALE = 2.5", "forward": "h = h * SCALE"},
        "SCALE = 2.5",
        "has more than one value",
    ),
    "a global that changes": (
        {"before": "SCALE = 2.5\ndef tune():\n    global SCALE\n    SCALE = 3", "forward": "h = h * SCALE"},
        "global SCALE",
        "is changed there",
    ),
    "a global from the environment": (
        {"before": "import os\nSCALE = float(os.environ.get('NO_SCALE', 2.5))", "forward": "h = h * SCALE"},
        "SCALE = ",
        "comes from",
    ),
    "a parsed argument": (
        {
            "before": "import argparse\nparser = argparse.ArgumentParser()\n"
            "parser.add_argument('--scale', default=2.5)\nargs = parser.parse_args([])",
            "forward": "h = h * args.scale",
        },
        "args = ",
        "args.scale",
    ),
}


@pytest.mark.parametrize("name", OPEN_VALUES)
def test_an_open_value_is_named_with_its_line_and_its_set(project, name):
    parts, line, why = OPEN_VALUES[name]
    net = project.train(network(**parts))
    message = project.refusal(PLAIN, project.place(line), why, "=VALUE")
    project.check(net, f"{PLAIN} {advised(message, '--set').replace('VALUE', '2.5')}")


def test_all_the_open_values_are_named_at_once(project):
    text = network(
        takes="gain, shift", init="self.g, self.s = gain, shift", forward="h = h * self.g + self.s"
    )
    net = project.train(text, 2.0, 0.5)
    project.refusal(PLAIN, "It also depends on", "--set gain=VALUE --set shift=VALUE")
    project.check(net, f"{PLAIN} --set gain=2 --set shift=0.5")


@pytest.mark.parametrize("squash", [True, False])
def test_a_branch_that_the_tensors_do_not_show(project, squash):
    text = network(
        takes="squash=True", init="self.squash = squash", forward="if self.squash: h = h.sigmoid()"
    )
    net = project.train(text, squash)
    message = project.refusal(PLAIN, "--set squash=VALUE")
    project.check(net, f"{PLAIN} {advised(message, '--set').replace('VALUE', str(squash))}")


def test_a_statement_that_may_raise(project):
    init = "self.gain = 2\ntry: import some_library\nexcept ImportError: self.gain = 3"
    net = project.train(network(init=init, forward="h = h * self.gain"))
    project.refusal(PLAIN, project.place("try:"), "may or may not raise", SUBCLASS)
    project.check(net, project.write_subclass("return self.last(self.first(x).tanh() * 3)"))


def test_too_many_branches(project, monkeypatch):
    monkeypatch.setattr(limits, "SOURCE_WAYS", 12)
    steps = "\n".join(f"if self.cfg.use_{n}: h = h + {n}" for n in range(1, 5))
    text = network(takes="cfg", init="self.cfg = cfg", forward=steps)
    net = project.train(text, type("Config", (), {f"use_{n}": n % 2 for n in range(1, 5)}))
    project.refusal(PLAIN, "12 ways", "cfg.use_1, cfg.use_2", "--set NAME=VALUE")
    project.check(net, PLAIN + "".join(f" --set cfg.use_{n}={n % 2}" for n in range(1, 5)))


def test_a_set_that_nothing_reads(project):
    net = project.train(network())
    project.refusal(f"{PLAIN} --set scael=2", "scael", "Leave out that --set")
    project.check(net)


def test_a_set_of_an_object_is_given_as_text(project):
    net = project.train(network(takes="act", init="self.f = act", forward="h = self.f(h)"), nn.ELU(0.5))
    with pytest.raises(rebuild.OptionError, match=r"(?s)cannot take a ELU.*as text|cannot take an ELU"):
        rebuild.extract("weights.pth", source="model.py", head="none", set={"act": nn.ELU(0.5)})
    policy = rebuild.extract("weights.pth", source="model.py", head="none", set={"act": "nn.ELU(0.5)"})
    assert_acts_as(policy, net)


IMAGES = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.out = nn.Conv2d(2, 3, 3), {norm}, nn.Linear(27, 3)

    def forward(self, x):
        return self.out(self.norm(self.conv(x)).relu().flatten(1))
"""


def test_an_image_needs_its_shape(project):
    net = project.train(IMAGES.format(norm="nn.Identity()"))
    project.refusal(PLAIN, "starts with a convolution", "with --obs-shape")
    project.refusal(f"{PLAIN} --obs-shape 2,6,6", "[2, 6, 6]", "Check --obs-shape")
    project.check(net, f"{PLAIN} --obs-shape 2,5,5", shape=(2, 5, 5))


@pytest.mark.parametrize("training", [False, True])
def test_a_batch_norm_over_images_needs_its_mode(project, training):
    net = project.train(IMAGES.format(norm="nn.BatchNorm2d(3)")).train(training)
    options = f"{PLAIN} --obs-shape 2,5,5"
    project.refusal(options, "--set training=")
    project.check(net, f"{options} --set training={training}", shape=(2, 5, 5))
    assert ("as in training mode" in project.summary) == training


def test_a_method_that_takes_any_size(project):
    net = project.train(network().replace("self.first(x)", "self.first(x[:, :4])"))
    project.refusal(PLAIN, "Net.forward takes observations of several sizes", "--obs-shape")
    project.check(net, f"{PLAIN} --obs-shape 7", shape=(7,))


@pytest.mark.parametrize(
    ("step", "ways", "given"),
    [
        ("torch.as_tensor(x / x.std())", "as an array and as a tensor", "torch.as_tensor(x)"),
        ("x - x[0] / 2", "with a batch axis and without", "x.reshape(1, 4)"),
    ],
    ids=["kind", "batch"],
)
def test_a_method_that_acts_by_the_form_of_the_observation(project, step, ways, given):
    net = project.train(network().replace("self.first(x)", f"self.first({step})"))
    project.refusal(PLAIN, ways, SUBCLASS)
    project.check(net, project.write_subclass(f"return self({given})"))


TWO_RESULTS = network(init="self.other = nn.Linear(5, 3)").replace(
    "return self.last(h)", "left, right = self.last(h), self.other(h)\n        return left, right"
)


@pytest.mark.parametrize("name", ["1", "right"])
def test_two_results_that_may_be_the_action(project, name):
    net = project.train(TWO_RESULTS)
    project.refusal(PLAIN, "Net.forward returns 0 (left), 1 (right)", "--action-output")
    project.refusal(f"{PLAIN} --action-output up", "There is no result 'up'", "0 (left), 1 (right)")
    project.check(on_arrays(lambda x: net(x)[1]), f"{PLAIN} --action-output {name}")


def test_a_note_says_which_result_was_taken(project):
    net = project.train(TWO_RESULTS.replace("right", "log_std"))
    project.check(on_arrays(lambda x: net(x)[0]))
    assert "0 (left) is taken as the action" in project.summary


def test_an_acting_method_that_cannot_be_followed_is_not_passed_over(project):
    agent = project.train_agent(network(after=AGENT.replace("obs * 2", "np.unwrap(obs)")))
    message = project.refusal(SOURCE, "Agent.act", "unwrap", project.place("unwrap"), SUBCLASS)
    assert advised(message, "--source") == "--source model.py:Net.forward"
    project.check(agent.net, f"{advised(message, '--source')} --head none")


def test_a_subclass_spells_out_an_agents_steps(project):
    agent = project.train_agent(
        network(after=AGENT.replace("obs * 2", "np.einsum('i,->i', obs, 2, order='C')"))
    )
    project.refusal(SOURCE, SUBCLASS)
    project.write(
        "mine.py",
        """
        from model import Agent
        class Mine(Agent):
            def act(self, obs):
                return self.net(torch.from_numpy(obs * 2)).argmax().item()
        """,
    )
    project.check(agent.act, "--source mine.py")


def test_a_subclass_spells_out_a_forward(project):
    net = project.train(network(forward="h = torch.special.expit(torch.linalg.solve(torch.eye(5), h.T).T)"))
    project.refusal(PLAIN, "Net.forward", project.place("linalg"), SUBCLASS)
    project.check(net, project.write_subclass("return self.last(self.first(x).tanh().sigmoid())"))


def test_a_method_that_acts_is_offered_beside_one_that_stops(project):
    other = "\n    def choose_action(self, obs):\n        return self.act(np.unwrap(obs))\n"
    agent = project.train_agent(network(after=AGENT + other))
    message = project.refusal(SOURCE, "Agent.choose_action", "If Agent.act acts")
    project.check(agent.act, advised(message, "--source"))


def test_two_methods_that_act_differently(project):
    other = (
        "\n    def choose_action(self, obs):\n        return self.net(torch.tensor(obs)).argmin().item()\n"
    )
    agent = project.train_agent(network(after=AGENT + other))
    message = project.refusal(SOURCE, "Agent.act and Agent.choose_action", "act differently")
    project.check(agent.act, advised(message, "--source"))
    project.check(agent.choose_action, f"{SOURCE}:Agent.choose_action")


@pytest.mark.parametrize(
    ("result", "why"),
    [
        ("random.randrange(3)", "its result is random"),
        ("int(obs.argmax())", "does not come from the network"),
    ],
)
def test_a_method_that_gives_no_action(project, result, why):
    agent = project.train_agent(network(after=AGENT.replace("return ", "") + f"        return {result}"))
    message = project.refusal(SOURCE, "Agent.act gives no action", why)
    project.check(agent.net, f"{advised(message, '--source')} --head none")


def test_an_agent_that_lacks_its_network_gets_a_note(project):
    agent = "class Agent:\n    def act(self, obs):\n        return self.thing(obs * 2).argmax()"
    project.check(project.train(network(after=agent)))
    assert "The steps of Agent.act are not built in" in project.summary


def test_a_constructor_that_raises(project):
    net = project.train(text := network())
    project.write("model.py", text.replace("super().__init__()", "raise NotImplementedError('to do')"))
    project.refusal(PLAIN, "Net cannot be built", "to do", project.place("raise"), "Mend the source")
    project.write("model.py", text)
    project.check(net)


def test_a_name_that_the_source_lacks(project):
    net = project.train(network(after="class Player:\n    def go(self, x): return Net()(x)"))
    project.refusal(f"{SOURCE}:Nett", "no class or function Nett", "It has Net, Player")
    project.refusal(f"{SOURCE}:Net.act", "Net has no method act", "--source model.py:Net.METHOD")
    project.refusal(f"{SOURCE}:Player", "no method that is named as if it acts", "model.py:Player.METHOD")
    project.check(net, f"{SOURCE}:Net.forward --head none")


def test_the_advice_to_name_a_method_keeps_the_folder(project):
    net = project.train(network())
    project.write("src/nets.py", network())
    message = project.refusal("--source src/nets.py:Net.act", "Net has no method act")
    project.check(net, advised(message, "--source").replace("METHOD", "forward") + " --head none")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--source nothing.py", "does not exist"),
        ("--source model.txt", "takes a .py or .ipynb file"),
        ("--source model.py:3x", "not the name of a class"),
        ("--set a=1", "--set needs --source"),
        (f"{PLAIN} --trust-code", "never run"),
        (f"{PLAIN} --architecture net.json", "contradict"),
        (f"{PLAIN} --activation elu", "--activation does not apply"),
        (f"{SOURCE} --head clip", "--action-low and --action-high"),
    ],
)
def test_options_that_do_not_fit(project, options, words):
    project.train(network())
    project.refusal(options, words)


def test_files_that_hold_no_torch_weights(project):
    net = project.train(network())
    np.savez("arrays.npz", w=np.ones((2, 2)))
    project.refusal(PLAIN, "arrays.npz is neither", "Leave out --source", weights="arrays.npz")
    project.refusal("", "only arrays", weights="arrays.npz")
    torch.save({"episode": 3, "scores": [1.0]}, "log.pt")
    project.refusal(PLAIN, "holds no state dict", weights="log.pt")
    project.check(net)


def test_several_networks_in_one_file(project):
    net = project.train(network())
    torch.save({"left": type(net)().state_dict(), "right": net.state_dict()}, "weights.pth")
    project.refusal(PLAIN, "several networks: left, right", "--module")
    project.refusal(f"{PLAIN} --module up", "no dict or prefix 'up'", "--module can be: left, right")
    project.check(net, f"{PLAIN} --module right")
    assert "The weights are those of 'right' in weights.pth" in project.summary


def test_a_part_of_a_dict_is_never_taken_unasked(project):
    net = project.train(network())
    project.save(nn.ModuleDict({"pi": net, "v": nn.Linear(4, 1)}))
    project.refusal(PLAIN, "No class in model.py fits", "start with pi.first.weight", "--module")
    project.refusal(f"{PLAIN} --module actor", "--module can be: pi, v")
    project.check(net, f"{PLAIN} --module pi")


def test_the_wrong_file_is_told_of_the_right_one(project):
    net = project.train(network())
    project.write("buffer.py", "class Buffer:\n    pass")
    message = project.refusal(
        "--source buffer.py", "No class in buffer.py fits", "Net in model.py fits the weights"
    )
    project.check(net, f"{advised(message, '--source')} --head none")


def test_a_part_whose_source_is_missing(project):
    blocks = project.write("blocks.py", "class Block(nn.Linear):\n    pass")
    text = network(
        before="from blocks import Block", init="self.block = Block(5, 5)", forward="h = self.block(h)"
    )
    net = project.train(text)
    blocks.rename("blocks.txt")
    message = project.refusal(PLAIN, "Block", project.place("import Block"), "outside the project's folders")
    assert "beside this file" in message, message  # No value of --set can stand for a class of the user's.
    (project.folder / "blocks.txt").rename(blocks)
    project.check(net)


def test_a_part_that_is_not_followed_may_hold_the_tensors(project):
    project.train(network(init="self.block = nn.Bilinear(5, 5, 5)", forward="h = self.block(h, h)"))
    project.refusal(PLAIN, "Net", "Bilinear", project.place("Bilinear"))


def test_a_whole_module_needs_the_file_of_its_class(project):
    torch.save(net := project.train(network()), "weights.pth")
    message = project.refusal("", "--source")
    assert "torch.save" not in message
    (project.folder / "model.py").rename("nets.py")
    project.write("other.py", "class Other(nn.Module):\n    pass")
    project.refusal("--source other.py", "Net", "is not in the source", "the file that defines its class")
    project.check(net, "--source nets.py --head none")


def test_classes_that_are_defined_too_often(project, monkeypatch):
    monkeypatch.setattr(limits, "SOURCE_WAYS", 12)
    twice = "".join(f"class C{n}:\n    x = {x}\n" for n in range(5) for x in (1, 2))
    net = project.train(network(after=twice))
    status, _, message = project.cli("extract", "weights.pth", *PLAIN.split())
    assert status == 0 or "Copy the policy's classes into a file of their own" in message
    project.write("model.py", network())
    project.check(net)


def test_a_class_that_is_defined_twice(project):
    net = project.train(network(forward="h = -h") + network())
    message = project.refusal(PLAIN, "Net", "defined twice", "Keep only the one that was trained")
    assert "--set" not in message
    project.write("model.py", network())
    project.check(net)


def test_sources_past_the_limit_of_their_size(project, monkeypatch):
    monkeypatch.setattr(limits, "SOURCE_BYTES", 2000)
    net = project.train(network())
    project.write("long.py", network(after="# A comment.\n" * 200))
    cells = [{"cell_type": "code", "source": "x = 1\n" * 400}]
    project.write("long.ipynb", json.dumps({"cells": cells}), imports="")
    for name in ("long.py", "long.ipynb"):
        project.refusal(f"--source {name}", name, "limit of 2,000 bytes", "Move the policy's classes out")
    project.check(net)


def test_too_many_files(project, monkeypatch):
    monkeypatch.setattr(limits, "SOURCE_FILES", 4)
    for n in range(6):
        project.write(f"link_{n}.py", f"from link_{n + 1} import SCALE" if n < 5 else "SCALE = 2")
    project.train(network(before="from link_0 import SCALE", forward="h = h * SCALE"))
    project.refusal(PLAIN, "limit of 4 files")


def test_code_that_does_not_act_can_be_left_out_by_naming_what_does(project):
    waiting = "class Keyboard:\n    def act(self, obs):\n        return self.act(obs)"
    net = project.train(network(after=waiting))
    message = project.refusal(PLAIN, "calls within each other", "--source FILE:CLASS.METHOD")
    assert project.place("return self.act") in message
    project.check(net, f"{SOURCE}:Net.forward --head none")


def test_a_hook_outside_the_constructor(project):
    hook = "register_forward_hook(lambda module, args, result: result * 2)"
    net = project.train(network(after=f"def prepare(net):\n    net.first.{hook}"))
    message = project.refusal(PLAIN, project.place("register_"), "Register it in the network's constructor")
    project.check(net, f"{PLAIN} {advised(message, '--accept')}")
    assert "adds a hook" in project.summary
    project.check(project.train(network(init=f"self.first.{hook}")))


def test_weights_that_are_named_as_a_critics(project):
    text = network(takes="outputs").replace("nn.Linear(5, 3)", "nn.Linear(5, outputs)")
    actor = project.train(text, 3)
    critic = project.save(type(actor)(1), "critic.pth")
    message = project.refusal(PLAIN, "like a critic's", "Give the actor's weights", weights="critic.pth")
    project.check(critic, f"{PLAIN} {advised(message, '--accept')}", "critic.pth")
    project.check(actor)


RECURRENT = network(init="self.gru = nn.GRUCell(5, 5)", forward="h = self.gru(h)")


def test_a_recurrent_layer_with_no_state(project):
    net = project.train(RECURRENT)
    message = project.refusal(PLAIN, "GRU", "state as an argument and returns the next")
    project.check(net, f"{PLAIN} {advised(message, '--accept')}")
    step = "state = self.gru(self.first(x).tanh(), state); return self.last(state), state"
    options, states = project.write_subclass(step, takes="x, state"), [None]

    def act(x):
        states.append(net.gru(net.first(x).tanh(), states[-1]))
        return net.last(states[-1])

    project.check(on_arrays(act), options)
    assert "state as the state, from zeros" in project.summary


def test_a_state_that_the_module_keeps(project):
    kept = network(
        init="self.gru, self.h = nn.GRUCell(5, 5), None", forward="h = self.h = self.gru(h, self.h)"
    )
    project.train(kept)
    message = project.refusal(PLAIN, "h (")
    assert "subclass" in message, message  # With --set h=None the export would have no memory.


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"after": "def preprocess(frame):\n    return frame / 255"}, "Net.forward does not call preprocess"),
        (
            {"after": "def make(env, gym):\n    return gym.wrappers.ClipAction(env)"},
            "The source uses ClipAction",
        ),
        (
            {"members": "def act(self, x, flip=False):\n    return -self(x) if flip else self(x)"},
            "Net.act is called with its defaults for flip=False",
        ),
    ],
    ids=["preprocessing", "wrapper", "default"],
)
def test_a_note_on_what_the_script_may_do(project, parts, words):
    project.check(project.train(network(**parts)))
    assert words in project.summary


def test_no_normalize_without_a_normaliser_gets_a_note(project):
    project.check(project.train(network()), f"{PLAIN} --no-normalize")
    assert "--no-normalize changed nothing" in project.summary


@pytest.mark.parametrize("where", ["source", "script", "file", "beside"])
def test_a_normaliser_that_the_method_does_not_apply(project, where):
    wrapped = "def make(env, gym):\n    return gym.wrappers.NormalizeObservation(env)"
    net = project.train(network(after=wrapped * (where == "source")))
    statistics = {"mean": torch.full((4,), 0.5), "var": torch.full((4,), 4.0)}
    if where == "script":
        project.write("train.py", f"from model import Net\n{wrapped}")
    elif where == "file":
        torch.save({"model": net.state_dict(), "obs_rms": statistics}, "weights.pth")
    elif where == "beside":
        (project.folder / "obs_rms.pkl").write_bytes(pickle.dumps({"mean": [0.5] * 4}))
    sign = {"file": "obs_rms.mean", "beside": "obs_rms.pkl"}.get(where, "NormalizeObservation")
    project.refusal(PLAIN, sign, "--no-normalize", "a subclass whose `act` method applies the statistics")
    project.check(net, f"{PLAIN} --no-normalize")
    assert sign in project.summary

    if where == "file":
        saved = "s = torch.load('weights.pth')['obs_rms']"
        options = project.write_subclass(f"{saved}; return self((x - s['mean']) / s['var'].sqrt())")
    else:
        options = project.write_subclass("return self((x - 0.5) / 2)") + " --no-normalize"
    project.check(on_arrays(lambda x: net((x - 0.5) / 2)), options)


def test_weights_that_diverged(project):
    net = project.train(network())
    torch.save(net.state_dict() | {"last.bias": torch.full((3,), torch.nan)}, "weights.pth")
    project.refusal(PLAIN, "bias holds NaN")


# Each is a line of `forward` on which Python raises, with the words of the refusal.
ARRAY = "h.detach().numpy()"
MISTAKES = {
    f"{ARRAY}.transpose(0, 1, 2, 3)": "the axes do not match",
    f"{ARRAY}.squeeze(-1)": "longer than one",
    f"{ARRAY}.unsqueeze(0)": "a NumPy array has no unsqueeze",
    f"{ARRAY}.argmax(dim=1)": "called like a tensor's",
    "'text'.shape": "str has no shape",
    "[h](0)": "list cannot be called",
    "(lambda a: a)(h, h)": "other arguments than it takes",
    "(lambda a, b: a)(h)": "needs b",
    "h = later; later = h": "UnboundLocalError",
    "nn.Linear(1, 2, True, None, None, 3)": "too many arguments",
    "nn.Linear(5)": "Linear needs out_features",
    f"self.last({ARRAY})": "a NumPy array in place of a tensor",
    f"torch.relu({ARRAY})": "a NumPy array in place of a tensor",
    "self.table(h)": "an Embedding takes integers",
    "self.gru(h.reshape(1, 1, 1, 5))": "cannot take a tensor of shape [1, 1, 1, 5]",
    "self.gru(h, torch.zeros(1, 7))": "needs a state of shape",
    "self.missing": "Net has no missing",
    "Config()": "Config needs size",
    "for each in None: pass": "NoneType is not iterable",
    "x['image']": "the observation must be one array",
    f"np.random.choice(5, p={ARRAY}.reshape(1, 5))": "p must have one axis",
    "raise ValueError('not yet')": "not yet",
    "a, b = 1, 2, 3": "3 values are unpacked into 2",
    "assert h.shape[-1] == 6": "h.shape[-1] == 6",
    "h.item()": "is not one number",
    "torch.from_numpy(h)": "from_numpy is not given an array",
    "h.astype(float)": "a tensor has no astype",
    "h @ torch.ones(7, 2)": "RuntimeError",
    "h.view(7)": "RuntimeError",
    "1 / 0": "ZeroDivisionError",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_is_told_with_its_line(project, line):
    net = project.train(
        network(
            before="@dataclasses.dataclass\nclass Config:\n    size: int",
            init="self.table, self.gru = nn.Embedding(3, 5), nn.GRUCell(5, 5)",
            forward=line,
        )
    )
    with pytest.raises(Exception):  # noqa: B017
        net(torch.zeros(1, 4))
    project.refusal(f"{PLAIN} --obs-shape 4", "Net.forward fails", MISTAKES[line], project.place(line))


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("break", "outside a loop"),
        ("def rows():\n    yield h\n    break\nh = list(rows())[0]", "outside a loop"),
        ("h = torch.cat([])", "is given no tensors"),
        ("class Inner:\n    return 1", "a class's body returns"),
        ("h = await h", "Await"),
        ("h = h(x)", "a call"),
    ],
)
def test_a_mistake_that_python_may_not_even_compile(project, lines, words):
    project.train(network())
    project.write("model.py", network(forward=lines))
    project.refusal(f"{PLAIN} --obs-shape 4", words, "model.py, line")


def test_a_mistake_is_not_blamed_on_a_size_that_was_only_tried(project):
    project.train(network(forward="h = h * self.missing"))
    project.refusal(PLAIN, "Net has no missing", project.place("missing"))


# Each runs in Python, and is not followed: the layers, the lines of `forward`, and the words of the refusal.
NOT_FOLLOWED = {
    "type": ("", f"h = torch.tensor({ARRAY}.astype(np.complex64).real)", "complex64"),
    "out": ("", f"a = {ARRAY}; h = torch.tensor(np.exp(a, a))", "exp"),
    "dot": ("", f"h = torch.tensor(np.dot({ARRAY}.reshape(1, 1, 5), np.eye(5))[0]).float()", "dot"),
    "round": ("", "h = h * round(1.5, 400)", "round"),
    "max": ("", "h = h * max(h[..., :1], h[..., 1:2])", "max"),
    "setattr": ("Net.gain = 1", "setattr(Net, str(id(h))[:0] + 'gain', 2)\nh = h * self.gain", "id"),
    "a long range": ("", "h = h * torch.tensor(range(200_000))[2]", "past the limit"),
    "a generator that is given away": (
        "",
        "import heapq\ndef rows():\n    yield h.mul_(2)\nheapq.nlargest(1, rows())",
        "heapq",
    ),
    "setattr of a function": (
        "",
        "def f():\n    pass\nsetattr(f, str(id(h))[:0] + 'gain', 2)\nh = h * f.gain",
        "gain",
    ),
    "add_module": ("self.add_module(str(id(self))[:0] + 'x', nn.ReLU())", "h = self.x(h)", "add_module"),
    "eval": ("", "h = eval('h + 1')", "eval"),
    "exec": ("", "exec('h.add_(1)')", "exec"),
    "try": ("", "try: h = h * float(str(id(h))[:0] + '2')\nexcept ValueError: pass", "id"),
    "generator": ("", "def parts():\n    sent = yield h\nh = next(parts())", "Yield"),
    "callback": ("", "import timeit\ntimeit.timeit(lambda: h.add_(1), number=1)", "timeit"),
    "statement": ("", "async def later(): pass\nh = h * (later is not None)", "AsyncFunctionDef"),
    "pattern": ("", "match [h]:\n    case [one]: h = one * 2", "MatchSequence"),
    "while": ("", "while h.sum() > 1: h = h / 2", "model.py, line"),
    "branch": ("", "if h.sum() > 0: h = h[..., [1, 0, 2, 3, 4]].cumprod(-1).lgamma()", "model.py, line"),
    "del": ("", "a, b = [h], [h]\ndel (a, b)\nh = h.digamma()", "model.py, line"),
    "noise": ("", "h = h * torch.rand(5)", "random"),
    "both directions": (
        "self.rnn = nn.GRU(5, 5, bidirectional=True)",
        "h = self.rnn(h.reshape(1, 5))[0][:, :5]",
        "both directions",
    ),
    "projections": (
        "self.rnn = nn.LSTM(5, 6, proj_size=5)",
        "h = self.rnn(h.reshape(1, 5))[0]",
        "nn.LSTM",
    ),
    "no statistics": (
        "self.norm = nn.BatchNorm1d(5, track_running_stats=False)",
        "h = self.norm(torch.cat([h, -h]))[:1]",
        "no running statistics",
    ),
    "rows": (
        "self.norm = nn.BatchNorm1d(1, track_running_stats=False)",
        "h = self.norm(torch.stack([h, -h]))[0]",
        "the statistics of the batch",
    ),
    "attention": (
        "self.att = nn.MultiheadAttention(5, 1, add_bias_kv=True)",
        "h = self.att(h, h, h)[0]",
        "add_bias_kv",
    ),
    "part of attention": (
        "self.att = nn.TransformerEncoderLayer(5, 1, 4, batch_first=True, activation=lambda x: x.digamma())",
        "h = self.att(h.reshape(1, 1, 5))[0]",
        "digamma",
    ),
}


@pytest.mark.parametrize("name", NOT_FOLLOWED)
def test_a_step_that_is_not_followed_is_named(project, name):
    init, forward, words = NOT_FOLLOWED[name]
    project.train(network(init=init, forward=forward))(torch.zeros(1, 4))
    message = project.refusal(f"{PLAIN} --obs-shape 4", words, "model.py, line")
    assert "Put the source of that part" not in message  # These parts are torch's own.


def test_a_subclass_of_a_whole_module_has_no_constructor(project):
    torch.save(net := project.train(network()), "weights.pth")
    options = project.write_subclass("return self(x * 2)")
    with (project.folder / "mine.py").open("a") as file:
        file.write("    def __init__(self):\n        super().__init__()")
    project.refusal(options, "Mine.__init__", "Do its work in `act`")
    project.check(on_arrays(lambda x: net(x * 2)), project.write_subclass("return self(x * 2)"))


def test_a_whole_module_with_a_layer_that_is_not_followed(project):
    init, forward, words = NOT_FOLLOWED["both directions"]
    torch.save(project.train(network(init=init, forward=forward)), "weights.pth")
    project.refusal(PLAIN, words, project.place(forward))


def test_a_batch_norm_in_training_mode_on_several_rows(project):
    project.train(
        network(
            init="self.norm = nn.BatchNorm1d(1)", forward="h = self.norm(torch.stack([h, -h]).view(2, 1, 5))"
        )
    )
    project.refusal(f"{PLAIN} --set training=True", "on several rows", project.place("torch.stack"))


@pytest.mark.parametrize(
    ("members", "init", "words"),
    [
        ("def __setstate__(self, state):\n    self.__dict__.update(state)", "", "Net.__setstate__"),
        ("", "self.first.register_forward_hook(hook, with_kwargs=True)", "takes keywords"),
        ("", "self.gain = collections.deque([2.0])", "gain"),
    ],
    ids=["setstate", "hook", "attribute"],
)
def test_a_whole_module_that_cannot_be_restored(project, members, init, words):
    before = "def hook(module, args, keywords, result):\n    return result * 2"
    forward = "h = h * self.gain[0]" if "gain" in init else ""
    project.write("model.py", network(before=before, members=members, init=init, forward=forward))
    torch.save(disturbed(project.run().Net()), "weights.pth")
    project.refusal(PLAIN, words)
