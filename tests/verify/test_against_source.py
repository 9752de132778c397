"""`verify --against WEIGHTS --source FILE`, which runs the user's own class."""

import json
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from rebuild.live.own_code import oracle, stand_ins
from rebuild.verify import samples

HEADER = """\
import os, random
import numpy as np
import torch, torch.nn as nn
import a_logger_that_is_not_installed as logger
"""
TOP_LEVEL = "\nopen('the top level has run', 'w')\nraise SystemExit\n"
ACTOR = """
SCALE = 2.0

class Actor(nn.Module):
    def __init__(self, n_in, n_out, width=64, gain=1.0):
        super().__init__()
        self.a, self.b, self.gain = nn.Linear(n_in, width), nn.Linear(width, n_out), gain

    def forward(self, x):
        return SCALE * self.b(torch.relu(self.a(x))) * self.gain
"""
AGENT = """
class Agent:
    def __init__(self, env, rate, folder, device="cuda"):
        self.n_in = int(np.prod(env.observation_space.shape))
        self.actor = Actor(self.n_in, env.action_space.n, 8).to(device)
        self.optimizer = torch.optim.Adam(self.actor.parameters(), lr=rate)
        self.past = torch.zeros(10**6, 10**6)
        self.epsilon, self.log = 1.0, logger.Writer(folder)
        os.makedirs("runs")
        torch.save(self.actor.state_dict(), "first.pth")

    def cool(self):
        self.epsilon *= 0.9

    def act(self, obs):
        scores = self.actor(torch.as_tensor(obs).view(-1, self.n_in))
        {}
"""
PLAIN = ("--source", "model.py", "--set", "gain=3")


@pytest.fixture(autouse=True)
def few_rows(monkeypatch):
    monkeypatch.setattr(samples, "_MOST_ROWS", 32)


def write(code, name="model.py"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(HEADER + code + TOP_LEVEL)


def save(**layers):
    torch.manual_seed(0)
    layers = layers or {"a": nn.Linear(4, 8), "b": nn.Linear(8, 3)}
    network = nn.ModuleDict(layers)
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if "var" in name else -1, 1)
    torch.save(network.state_dict(), "weights.pth")
    return network


@pytest.fixture
def extract(cli):
    def run(*options):
        status, _, error = cli("extract", "weights.pth", *options)
        assert status == 0, error

    return run


@pytest.fixture
def against(verify):
    return lambda *options, path="bundle": verify(path, "--against", "weights.pth", "--trust-code", *options)


@pytest.fixture
def matches(extract, against):
    def run(*options):
        extract(*options)
        before = set(Path().rglob("*"))
        status, report, error = against(*options)
        assert status == 0, error
        assert (report["conclusion"], set(Path().rglob("*"))) == ("bundle agrees with the source.", before)

    return run


@pytest.fixture
def actor(extract):
    write(ACTOR)
    save()
    extract(*PLAIN, "--head", "none")


@pytest.mark.parametrize(
    "head", [["none"], ["argmax"], ["tanh"], ["clip", "--action-low=-9", "--action-high=9"]], ids=str
)
def test_the_bundles_head_is_put_after_the_source(head, matches, against):
    write(ACTOR)
    save()
    matches(*PLAIN, "--head", *head)
    assert against(*PLAIN)[0] == 0


def test_the_weights_may_stand_in_for_the_bundle(actor, against):
    assert against(*PLAIN, "--head", "argmax", path="weights.pth")[1]["verdict"] == "match"


@pytest.mark.parametrize(
    ("old", "new", "gain"), [("relu", "tanh", 3), ("SCALE * ", "", 3), ("2.0", "2.01", 3), ("", "", 2)]
)
def test_an_edit_or_another_setting_is_a_mismatch(old, new, gain, actor, against):
    write(ACTOR.replace(old, new))
    status, report, _ = against("--source", "model.py", "--set", f"gain={gain}")
    assert (status, report["verdict"]) == (1, "mismatch")


def test_a_fault_of_the_reader_is_a_mismatch(extract, against, monkeypatch):
    from rebuild.readers.own_code.following import names

    monkeypatch.setitem(names.CALLS, "torch.relu", names.CALLS["torch.tanh"])
    write(ACTOR)
    save()
    extract(*PLAIN, "--head", "none")
    assert against(*PLAIN)[1]["verdict"] == "mismatch"


@pytest.mark.parametrize(
    "end",
    [
        "return random.randrange(3) if random.random() < self.epsilon else scores.argmax().item()",
        "return scores.argmax().item() if np.random.rand() > self.epsilon else np.random.randint(3)",
        "return torch.distributions.Categorical(logits=scores).sample()",
        "return np.random.choice(3, p=scores.softmax(1)[0].detach().numpy())",
        "return torch.distributions.Normal(scores, self.epsilon).rsample().tanh()",
        "return (scores + self.epsilon * torch.randn_like(scores)).data.numpy() + np.random.normal(0, 1, 3)",
    ],
)
def test_an_agent_neither_explores_nor_writes_and_leaves_the_draws_as_they_were(end, matches):
    write(ACTOR + AGENT.format(end))
    save()
    states = random.getstate(), torch.get_rng_state(), torch.get_num_threads()
    matches("--source", "model.py")
    assert (random.getstate(), torch.get_num_threads()) == states[::2]
    assert torch.equal(torch.get_rng_state(), states[1])
    assert torch.randn(3).all()


def test_a_notebook_with_a_package_keywords_and_a_switch_that_the_weights_settle(matches):
    write(ACTOR, "nets/dense.py")
    write("from .dense import *", "nets/__init__.py")
    cell = """%matplotlib inline
import nets
class Agent:
    def __init__(self, is_dense=False, **options):
        self.__dict__.update(options)
        self.net = nets.Actor(self.n_in, self.n_out, self.width) if is_dense else nn.Linear(4, 3)
        self.log = logger.Writer(self.folder)
    def act(self, obs, top=1):
        return self.net(obs).clamp(-top, top)
"""
    cells = [{"cell_type": "code", "source": code} for code in (HEADER, cell, TOP_LEVEL)]
    Path("study.ipynb").write_text(json.dumps({"cells": cells}))
    save()
    matches("--source", "study.ipynb", "--set", "top=5")


def test_a_part_of_a_config_is_set_by_the_end_of_its_name(matches):
    write(
        ACTOR.replace("width=64, gain=1.0):", "config):\n        width, gain = config.width, config.net.gain")
    )
    save()
    matches(*PLAIN, "--head", "none")


def test_sizes_from_a_config_file_are_those_of_the_weights(matches):
    write("""
import yaml
class Net(nn.Sequential):
    def __init__(self, path):
        sizes = [4] + yaml.safe_load(open(path))["actor"]["sizes"]
        super().__init__(*(nn.Linear(a, b) for a, b in zip(sizes, sizes[1:])))
""")
    save(**{"0": nn.Linear(4, 8), "1": nn.Linear(8, 3)})
    matches("--source", "model.py", "--head", "none")


def test_a_function_is_given_its_network(matches):
    write(ACTOR + "def select_action(model, state):\n    return model(state).argmax()")
    save()
    matches(*PLAIN)


def test_a_method_that_torch_lets_take_only_an_array_is_given_one(matches):
    write(ACTOR + "def select_action(model, state):\n    return model(torch.tensor([state])).argmax()")
    save()
    matches(*PLAIN)


def test_a_whole_module_of_main_keeps_its_attributes(matches, monkeypatch):
    write(ACTOR)
    scope = {"__name__": "__main__", "torch": torch, "nn": nn}
    exec(ACTOR, scope)
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules["__main__"], "Actor", scope["Actor"], raising=False)
        actor = scope["Actor"](4, 3, gain=np.float32(5))
        torch.save(
            {"actor": actor, "folder": Path("runs"), "data": torch.utils.data.Dataset()}, "weights.pth"
        )
    matches("--source", "model.py", "--head", "none")


def test_a_state_is_carried_through_each_episode(matches):
    write("""
class Net(nn.Module):
    def __init__(self, n_in, width):
        super().__init__()
        self.core, self.out = nn.LSTMCell(n_in, width), nn.Linear(width, 3)
    def forward(self, x, state=None):
        h, c = self.core(x, state)
        return self.out(h), (h, c)
""")
    save(core=nn.LSTMCell(4, 3), out=nn.Linear(3, 3))
    matches("--source", "model.py", "--head", "none")


def test_the_mode_is_that_of_evaluation_unless_it_is_set(matches, against):
    write("""
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop, self.out = nn.BatchNorm2d(2), nn.Dropout(), nn.Linear(8, 3)
    def forward(self, x):
        return self.out(self.drop(self.norm(x)).flatten(1))
""")
    save(norm=nn.BatchNorm2d(2), out=nn.Linear(8, 3))
    options = "--source", "model.py", "--obs-shape", "2,2,2", "--head", "none", "--set"
    matches(*options, "training=False")
    assert against(*options, "training=True")[1]["verdict"] == "mismatch"


def test_nothing_runs_without_trust(actor, verify, monkeypatch):
    monkeypatch.setattr("rebuild.verify.run.verify", None)
    status, _, error = verify("bundle", "--against", "weights.pth", *PLAIN)
    assert status == 1
    assert "runs the code in model.py" in error
    assert "add --trust-code" in error


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ((), "Add --source FILE"),
        ((*PLAIN, "--head", "tanh"), "extracted with --head none"),
        ((*PLAIN, "--obs-shape", "5"), "one array of shape [5]"),
        (("--source", "model.py"), "--set gain=VALUE"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, words, actor, against):
    status, _, error = against(*options)
    assert status == 1
    assert words in error


def test_other_bounds_of_a_clip_are_refused(extract, against):
    write(ACTOR)
    save()
    extract(*PLAIN, "--head", "clip", "--action-low=-1", "--action-high=1")
    assert "with other bounds" in against(*PLAIN, "--head", "clip", "--action-low=-1", "--action-high=2")[2]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("super().__init__()", "super().__init__(); torch.gone()", "cannot be built without its script"),
        ("super().__init__()", "super().__init__(); torch.ones(1).backward()", "the code starts to train"),
        ("return SCALE", "torch.gone(); return SCALE", "has no attribute 'gone', at model.py, line 14"),
        ("return SCALE", "np.linalg.inv(np.eye(1) * x.sum().sign().add(1).item()); return SCALE", "fails on"),
    ],
)
def test_code_that_fails_is_refused_and_a_recording_serves(old, new, words, extract, against, verify):
    write(ACTOR.replace(old, new))
    network = save()
    extract(*PLAIN, "--head", "none")
    status, _, error = against(*PLAIN)
    assert status == 1
    assert words in error

    observations = list(torch.randn(20, 4))
    actions = [6 * network["b"](network["a"](x).relu()).detach().numpy() for x in observations]
    exec(error[error.index("numpy.savez") : error.index(", and run")], {"numpy": np, **locals()})
    assert "`rebuild verify BUNDLE --against recording.npz`" in error
    assert verify("bundle", "--against", "recording.npz")[1]["verdict"] == "match"


def test_an_agent_that_is_still_warming_up_is_told_to_set_its_counter(extract, against):
    end = "return random.randrange(3) if self.epsilon > 0.5 else scores.argmax().item()"
    write(ACTOR + AGENT.format(end))
    save()
    extract("--source", "model.py")
    assert "--set NAME=VALUE can end" in against("--source", "model.py")[2]
    assert against("--source", "model.py", "--set", "epsilon=0")[0] == 0


def test_an_observation_of_another_type_cannot_be_tried(extract, against):
    write(ACTOR.replace("return SCALE", "x = x / 255 if x.dtype == torch.uint8 else x; return SCALE"))
    save()
    options = *PLAIN, "--set", "observation.dtype=torch.uint8"
    extract(*options, "--head", "none")
    assert "names another type than the samples' float32" in against(*options)[2]


def test_asking_a_library_or_a_file_for_a_hidden_name_changes_nothing(matches):
    write("", "helper.py")
    asks = "hasattr(np.random, '_hidden'), hasattr(helper, '__hidden__')"
    write("import helper" + ACTOR.replace("super().__init__()", f"super().__init__(); {asks}"))
    save()
    matches(*PLAIN, "--head", "none")


RECURRENT = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.core, self.out = nn.GRUCell(4, 5), nn.Linear(5, 3)
    def forward(self, x, h=None):
        h = self.core(x, h)
        return self.out(h), h
"""


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("class Net(", "Net = logger.Net\nclass Other(", "it needs"),
        ("class Net(", "class Other(", "only the script's top level gives Net"),
        ("h = self.core(x, h)", "return x[..., :3], torch.zeros(1, 5)", "does not use the weights"),
        ("self.out(h), h", "self.out(h), None", "does not return its state"),
        ("self.out(h), h", "'left', h", "gives a str, and not numbers"),
        ("h = self.core(x, h)", "while True: logger.poll()", "a loop does not end"),
        ("self.out(h), h", "np.asarray(logger.rows), h", "its action depends on"),
    ],
)
def test_code_that_runs_otherwise_than_it_was_read(old, new, words, extract, against, monkeypatch):
    write(RECURRENT)
    save(core=nn.GRUCell(4, 5), out=nn.Linear(5, 3))
    extract("--source", "model.py", "--head", "none")

    def plan_and_edit(*args, make_plan=oracle.make_plan):
        plan = make_plan(*args)
        write(RECURRENT.replace(old, new))
        return plan

    monkeypatch.setattr(oracle, "make_plan", plan_and_edit)
    monkeypatch.setattr(stand_ins, "_MOST_USES", 100)
    status, _, error = against("--source", "model.py")
    assert status == 1
    assert words in error
    assert "--against recording.npz" in error
