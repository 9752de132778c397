"""The ways in which real projects lay out their code and their weights, and the search for a source."""

import json
import os
import subprocess
import sys
import types

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import rebuild
from tests.support.own_code import IMPORTS
from tests.support.own_projects import AGENT, PLAIN, advised, assert_acts_as, network, on_arrays
from tests.support.scripts import disturbed

SOURCE = "--source model.py"


@pytest.mark.parametrize(
    ("imports", "name"),
    [
        ("from lander.nets.mlp import Net", "Net"),
        ("from lander.nets import Net", "Net"),
        ("import lander.nets.mlp", "lander.nets.mlp.Net"),
        ("import lander.nets.mlp as m", "m.Net"),
        ("from lander import nets", "nets.mlp.Net"),
        ("from ..nets.mlp import Net as Brain", "Brain"),
        ("from .. import nets", "nets.Net"),
        ("from ..nets import *", "Net"),
        ("from lander.nets.mlp import *", "Net"),
        ("try:\n    from ..nets import Net\nexcept ImportError:\n    from lander.nets import Net", "Net"),
    ],
)
def test_a_package_with_weights_in_a_sibling_folder(project, imports, name):
    project.write("lander/__init__.py", "")
    project.write("lander/config.py", "SCALE = 1.5")
    project.write("lander/nets/__init__.py", "from .mlp import Net\n__all__ = ['Net']")
    project.write("lander/nets/mlp.py", network(before="from ..config import SCALE", forward="h = h * SCALE"))
    project.write("lander/agents/dqn.py", imports + AGENT.replace("Net()", f"{name}()"))
    project.save((agent := project.run("lander.agents.dqn").Agent()).net, "runs/1/best.pth")
    project.check(agent.act, "--source lander/agents/dqn.py", "runs/1/best.pth")
    assert "Agent.act in dqn.py, which uses Net" in project.summary


def test_paths_from_another_folder(project, monkeypatch):
    project.write("model.py", network())
    project.write("agent.py", "from model import Net" + AGENT)
    project.save((agent := project.run("agent").Agent()).net, "runs/best.pth")
    monkeypatch.chdir("runs")
    message = project.refusal("", weights="best.pth")
    assert advised(message, "--source") == f"--source {os.path.join('..', 'agent.py')}"  # noqa: PTH118
    project.check(agent.act, advised(message, "--source"), "best.pth")


def write_notebook(project, *cells):
    cells = [
        {"cell_type": "markdown", "source": ["class Net: the policy"]},
        *({"cell_type": "code", "source": x.splitlines(True), "outputs": [{"text": "x"}]} for x in cells),
    ]
    project.write("train.ipynb", json.dumps({"cells": cells, "nbformat": 4}), imports="")


def test_a_notebook(project):
    agent = project.train_agent(network(forward="h = h * (7\n% 4)", after=AGENT))
    (project.folder / "model.py").unlink()
    code = network(forward="h = h * (7\n% 4)")
    magic = f"!pip install gym\n%matplotlib inline\n{IMPORTS}"
    write_notebook(project, magic, "%%bash\nls -l $HOME", code, "Net?", code, f"%%time\n{AGENT}")
    project.check(agent.act, advised(project.refusal("", "Net in train.ipynb"), "--source"))


def test_a_refusal_names_the_cell(project):
    project.train(network())
    write_notebook(project, IMPORTS, network(forward="h = h.digamma()"))
    project.refusal("--source train.ipynb", "train.ipynb, cell 3, line 9")


def training_state(net):
    optimizer = torch.optim.Adam(net.parameters(), lr=0)
    net(torch.ones(1, 4)).sum().backward()
    optimizer.step()
    return {"optimizer": optimizer.state_dict(), "episode": 7, "scores": np.arange(3.0), "eps": np.float64(1)}


def fresh(net):
    return type(net)().state_dict()


def prefixed(prefix, net):
    return {prefix + name: x for name, x in net.state_dict().items()}


SAVED = {
    "training state": (lambda net: {"model_state_dict": net.state_dict(), **training_state(net)}, ""),
    "target": (lambda net: {"target_net": fresh(net), "policy_net": net.state_dict()}, ""),
    "critic": (lambda net: {"critic": fresh(net), "q1": fresh(net), "actor": net.state_dict()}, ""),
    "nested": (lambda net: {"agent": {"nets": {"online": net.state_dict()}}}, ""),
    "tuple": (lambda net: (net.state_dict(), training_state(net)), ""),
    "key": (lambda net: {"actor": fresh(net), "actor_target": net.state_dict()}, "actor_target"),
    "nested key": (lambda net: {"agents": [fresh(net), net.state_dict()]}, "agents.1"),
    "number as a key": (lambda net: {0: fresh(net), 1: net.state_dict()}, "1"),
    "prefix": (lambda net: prefixed("pi.", net) | prefixed("pi2.", type(net)()), "pi"),
    "prefix with a dot": (lambda net: prefixed("pi.", net) | prefixed("v.", type(net)()), "pi."),
    "prefix in a dict": (lambda net: {"model": prefixed("pi.", net) | prefixed("v.", type(net)())}, "pi"),
    "key and prefix": (lambda net: {"a": prefixed("pi.", type(net)()), "b": prefixed("pi.", net)}, "b.pi"),
    "DataParallel": (lambda net: nn.DataParallel(net).state_dict(), ""),
    "prefix in DataParallel": (lambda net: prefixed("module.pi.", net), "pi"),
    "compiled": (lambda net: prefixed("_orig_mod.", net), ""),
    "compiled DataParallel": (lambda net: prefixed("_orig_mod.module.", net), ""),
    "parameters": (lambda net: dict(net.named_parameters()), ""),
    "whole": (lambda net: net, ""),
    "whole in a dict": (lambda net: {"model": net, **training_state(net)}, ""),
    "whole by its key": (lambda net: {"a": type(net)(), "b": net}, "b"),
    "whole DataParallel": (nn.DataParallel, ""),
    "part of a whole": (lambda net: nn.ModuleDict({"pi": net, "v": type(net)()}), "pi"),
}


@pytest.mark.parametrize("name", SAVED)
def test_what_torch_saved(project, name):
    net, (make, module) = project.train(network()), SAVED[name]
    torch.save(make(net), "weights.pth")
    project.check(net, f"{PLAIN} --module {module}" if module else PLAIN)


@pytest.mark.parametrize("is_whole", [False, True])
def test_torchs_old_stream_format(project, is_whole):
    net = project.train(network())
    torch.save(net if is_whole else net.state_dict(), "weights.pth", _use_new_zipfile_serialization=False)
    project.check(net)


def test_safetensors(project):
    net = project.train(network(init="self.norm = nn.BatchNorm1d(5)", forward="h = self.norm(h)"))
    safetensors.torch.save_file(net.state_dict(), "model.safetensors")
    message = project.refusal("", "Net in model.py fits the weights", weights="model.safetensors")
    project.check(net, f"{advised(message, '--source')} --head none", "model.safetensors")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_another_precision(project, dtype):
    net = project.train(network())
    torch.save(net.to(dtype).state_dict(), "weights.pth")
    project.check(net.float())


BOUNDED = network(
    takes="bound, act", init="self.bound, self.f = bound, act", forward="h = self.f(h) * self.bound"
)


@pytest.mark.parametrize(
    ("bound", "act"),
    [
        (2.0, nn.ELU(0.5)),
        (np.float32(2), nn.functional.softplus),
        (torch.arange(5.0), torch.sigmoid),
        (nn.Parameter(torch.ones(5)), nn.Sequential(nn.Dropout(), nn.LayerNorm(5))),
    ],
    ids=["number", "numpy", "tensor", "parameter"],
)
def test_a_whole_module_records_its_arguments(project, bound, act):
    torch.save(net := project.train(BOUNDED, bound, act), "weights.pth")
    project.check(net)


def test_a_whole_module_from_a_script(project, monkeypatch):
    net = project.train(network())
    monkeypatch.setattr(type(net), "__module__", "__main__")
    monkeypatch.setattr(sys.modules["__main__"], "Net", type(net), raising=False)
    torch.save(net, "weights.pth")
    project.check(net)


def test_a_whole_agent(project):
    agent = """
class Agent:
    def __init__(self, high):
        self.target, self.net, self.high = Net(), Net(), high
        self.optimizer = torch.optim.Adam(self.net.parameters())
        self.memory = collections.deque([np.ones(4)], maxlen=100)

    def act(self, obs):
        return self.net(torch.from_numpy(obs)).tanh().detach().numpy() * self.high
"""
    torch.save(agent := project.train_agent(network(after=agent), np.array([1.0, 2, 3])), "weights.pth")
    project.check(agent.act, SOURCE)


def test_a_parameter_as_torch_0_4_pickled_it(project, monkeypatch):
    net = project.train(network())
    monkeypatch.setattr(nn.Parameter, "__reduce_ex__", lambda self, _: (nn.Parameter, (self.data, True)))
    for saved in (net, dict(net.named_parameters())):
        torch.save(saved, "weights.pth", _use_new_zipfile_serialization=False)
        assert b"torch.nn.parameter\nParameter" in (project.folder / "weights.pth").read_bytes()
        project.check(net)


LAYERS = "nn.Sequential(nn.Linear(4, {0}), nn.ELU(), nn.Linear({0}, 3))"


@pytest.mark.parametrize("name", ["", ":policy"])
def test_a_sequential_at_the_top_level(project, name):
    project.write("model.py", f"HIDDEN = 6\npolicy = {LAYERS.format('HIDDEN')}.to('cpu')")
    net = project.save(project.run().policy)
    project.check(net, f"{advised(project.refusal(''), '--source')}{name} --head none")


@pytest.mark.parametrize("name", ["", ":make", ":make.forward"])
def test_a_function_that_makes_the_network(project, name):
    project.write("model.py", f"def make(hidden=64):\n    return {LAYERS.format('hidden')}")
    project.check(project.save(project.run().make(6)), f"{SOURCE}{name} --head none")


def test_a_function_that_makes_the_users_class(project):
    project.write("model.py", BOUNDED + "def make():\n    return Net(2.0, nn.ELU())")
    project.check(project.save(project.run().make()), f"{SOURCE}:make.forward --head none")


EXPLORING = """
steps = 0
def select_action({}):
    global steps
    steps += 1
    if random.random() < EPSILON / steps:
        return torch.tensor([[random.randrange(3)]])
    with torch.no_grad():
        return policy_net(state * 2).max(1).indices.view(1, 1)
"""


@pytest.mark.parametrize("takes", ["state", "policy_net, state", "state, policy_net"])
def test_a_function_that_acts(project, takes):
    nets = "target_net = Net()\npolicy_net = Net().to('cpu')" if takes == "state" else ""
    project.write("model.py", network(after=f"EPSILON = 1e-30\n{nets}" + EXPLORING.format(takes)))
    script = project.run()
    net = project.save(script.policy_net if nets else script.Net())
    given = {} if nets else {"policy_net": net}
    project.check(on_arrays(lambda x: script.select_action(state=x, **given)), SOURCE)
    assert "select_action in model.py, which uses Net" in project.summary


@pytest.mark.parametrize("name", ["model", "q_network", "approximator"])
def test_an_agent_that_is_given_its_network(project, name):
    given = AGENT.replace("(self):", f"(self, {name}):").replace("Net()", name)
    net = project.train(network(after=given))
    agent, options = project.run().Agent(net), SOURCE
    if name == "approximator":  # Nothing says that it is the network.
        options += ":Agent.act --set 'approximator=Net()'"
    project.check(agent.act, options)


def test_an_embedding_takes_an_integer(project):
    net = project.train(network().replace("nn.Linear(4, 5)", "nn.Embedding(7, 5)"))
    assert_acts_as(policy := project.extract(), net, np.arange(7))
    assert "obs: int64[], whole numbers from 0 to 6" in project.summary
    with pytest.raises(rebuild.InputError):
        policy.predict(7)


SETTINGS = {
    "number": ("v", "h * v", 2.5, "v=2.5"),
    "negative": ("v", "h * v", -1e-1, "v=-1e-1"),
    "expression": ("v", "h * v", np.pi / 2, "v=math.pi/2"),
    "numpy number": ("v", "h * v", np.float32(2.5), "v=np.float32(2.5)"),
    "infinity": ("v", "h.clamp(0, v)", float("inf"), "v=float('inf')"),
    "truth": ("v=True", "h if v else -h", False, "v=False"),
    "none": ("v=2", "-h if v is None else h * v", None, "v=None"),
    "word": ("v", "{'relu': F.relu, 'elu': F.elu}[v](h)", "elu", "v=elu"),
    "quoted": ("v", "h if v == 'a=b c' else -h", "a=b c", "v='a=b c'"),
    "word with a dash": ("v", "h if v == 'leaky-relu' else -h", "leaky-relu", "v=leaky-relu"),
    "word that is a builtin": ("v", "h if v == 'max' else -h", "max", "v=max"),
    "list": ("v", "h * torch.tensor(v)", [1.0, 2, 3, 4, 5], "v=[1.0, 2, 3, 4, 5]"),
    "words": ("v", "getattr(F, v[1])(h)", ["relu", "elu"], "v=[relu,elu]"),
    "tuple": ("v", "h.clamp(*v)", (-0.5, 0.25), "v=-0.5,0.25"),
    "dict": ("v", "h * v['gain']", {"gain": 2}, "v={'gain': 2}"),
    "dict with a class": ("v", "v['f']()(h)", {"f": nn.ELU}, "v={'f': nn.ELU}"),
    "array": ("v", "h * torch.from_numpy(v).float()", np.arange(5.0), "v=np.arange(5.0)"),
    "tensor": ("v", "h * v", torch.arange(5.0), "v=torch.arange(5.0)"),
    "class": ("v=nn.ReLU", "v()(h)", nn.ELU, "v=nn.ELU"),
    "function": ("v", "v(h)", nn.functional.elu, "v=F.elu"),
    "function of torch": ("v", "v(h)", torch.sigmoid, "v=torch.sigmoid"),
    "native function": ("v", "v(h)", nn.functional.gelu, "v=torch.nn.functional.gelu"),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_value_of_set_as_text_and_in_python(project, name):
    takes, step, value, text = SETTINGS[name]
    net = project.train(
        network(takes=takes, init="self.kept = v", forward=f"v = self.kept\nh = {step}"), value
    )
    project.check(net, f'{PLAIN} --set "{text}"')
    assert_acts_as(rebuild.extract("weights.pth", source="model.py", head="none", set={"v": value}), net)


@pytest.mark.parametrize(
    ("use", "name"),
    [
        ("cfg.actor.gain", "cfg.actor.gain"),
        ("cfg.actor.gain", "gain"),
        ("cfg.actor.gain", "self.gain"),
        ("cfg.table['gain']", "cfg.table['gain']"),
        ("cfg.table['gain']", "cfg.table.gain"),
        ("cfg.table.get('gain', 1)", "cfg.table.gain"),
    ],
)
def test_a_name_of_set(project, use, name):
    cfg = types.SimpleNamespace(actor=types.SimpleNamespace(gain=2), table={"gain": 2})
    net = project.train(network(takes="cfg", init=f"self.gain = {use}", forward="h = h * self.gain"), cfg)
    project.check(net, f'{PLAIN} --set "{name}=2"')


def test_a_set_gives_an_argument_of_the_method(project):
    net = project.train(network(members="def act(self, x, gain=1.0):\n    return self(x) * gain"))
    project.refusal(PLAIN, "--set gain=VALUE")
    project.check(on_arrays(lambda x: net.act(x, 3)), f"{PLAIN} --set gain=3")


NOISY = network(
    init="self.drop = nn.Dropout()",
    forward="h = self.drop(h)",
    after="""
class Agent:
    def __init__(self):
        self.net = Net()

    def act(self, obs, eps=0.1):
        if random.random() < eps:
            return np.random.uniform(-1, 1, 3)
        mean = D.Normal(self.net(torch.from_numpy(obs)), 0.5).sample().numpy()
        return np.clip(mean + np.random.normal(0, 0.1, 3), -1, 1)
""",
)


def test_the_summary_says_what_is_built_in(project):
    net = project.train(NOISY)
    project.check(on_arrays(lambda x: net(x).clamp(-1, 1)), SOURCE)
    for words in (
        "Policy PyTorch Agent.act",
        "Built in Agent.act in model.py, which uses Net",
        "no dropout",
        "no exploration",
        "the mode in place of a sample",
        "noise",
        "Not seen whatever your script does outside Agent.act, and any edit to the source since training",
    ):
        assert words in project.summary
    assert "outside Agent.act" in project.cli("inspect", "bundle")[1]


def test_the_summary_names_a_switch_that_was_turned(project):
    act = "def act(self, x, add_noise=True):\n    return self(x) + (torch.randn(3) if add_noise else 0)"
    project.check(project.train(network(members=act)))
    assert "Net.act in model.py, with add_noise=False" in project.summary


@pytest.mark.slow
def test_a_bundle_has_the_same_bytes_in_every_process(project):
    project.train(NOISY + "def make(w, env):\n    return w.ClipAction(w.FrameStack(w.RescaleAction(env)))")
    for seed in "12":
        command = [sys.executable, "-m", "rebuild", "extract", "weights.pth", *SOURCE.split(), "-o", seed]
        subprocess.run(command, check=True, capture_output=True, env=os.environ | {"PYTHONHASHSEED": seed})
    first, second = ({x.name: x.read_bytes() for x in (project.folder / seed).iterdir()} for seed in "12")
    assert first == second and str(project.folder).encode() not in first["architecture.json"]


def test_bare_weights_are_told_of_their_source(project):
    net = project.train(network())
    assert project.refusal("") == (
        "error: weights.pth is a torch file with only a state_dict: no activations, distribution or action "
        "bounds. Net in model.py fits the weights.\n"
        "If they were trained with that code, pass --source model.py. Nothing in it is run. "
        "Or describe the network with --architecture FILE.\n"
    )
    project.refusal("--head none", "only a state_dict")
    with pytest.raises(rebuild.UnsupportedError, match=r"--source model\.py"):
        rebuild.extract("weights.pth")
    project.check(net)


@pytest.mark.parametrize("folder", ["", "checkpoints/", "runs/lander/1/"])
def test_the_agents_file_is_suggested(project, folder):
    project.write("model.py", network())
    project.write("agent.py", "from model import Net" + AGENT)
    project.write("a_critic.py", network().replace("5", "6"))
    project.save((agent := project.run("agent").Agent()).net, weights := f"{folder}best.pth")
    message = project.refusal(
        "", "Net in model.py fits the weights, and Agent in agent.py acts with it", weights=weights
    )
    project.check(agent.act, advised(message, "--source"), weights)


def test_a_suggested_path_with_a_space_can_be_pasted(project):
    net = project.train(network())
    (project.folder / "model.py").rename("my model.py")
    project.check(net, f"{advised(project.refusal(''), '--source')} --head none")


def test_every_source_that_fits_is_named(project):
    project.train(network())
    project.write("old/model.py", network(forward="h = -h"))
    project.refusal("", "Net in model.py and Net in old", "fit the weights", "pass --source model.py")


def test_a_training_checkpoint_is_told_of_its_source(project):
    net = project.train(network())
    torch.save({"model": net.state_dict(), **training_state(net)}, "weights.pth")
    project.check(net, f"{advised(project.refusal(''), '--source')} --head none")


def test_bare_weights_with_no_source_nearby(project):
    torch.save(disturbed(nn.Linear(4, 3)).state_dict(), "weights.pth")
    project.write("model.py", network())
    message = project.refusal("", "only a state_dict", "--source FILE", "--architecture FILE")
    assert "torch.save" not in message and "model.py" not in message


def test_bad_sources_nearby_do_not_disturb_the_search(project):
    project.train(network())
    project.write("a_broken.py", network() + ")")
    project.write("b_endless.py", network(init="while True: pass"))
    project.write("c_recursive.py", network(init="Net()"))
    project.write("d_huge.py", network(init="self.more = nn.Linear(10**10**10, 10**9)"))
    project.write("e_cut.ipynb", '{"cells": "nn first last', imports="")
    (project.folder / "f_binary.py").write_bytes(bytes(range(256)))
    (project.folder / "g_gone.py").symlink_to("nowhere.py")
    (project.folder / "h_folder.py").mkdir()
    (project.folder / "loop").symlink_to(".")
    os.mkfifo("i_pipe.py")
    project.refusal("", "Net in model.py fits the weights", "pass --source model.py")
    project.write("other.py", "")
    project.refusal("--source other.py", "pass --source model.py")


def test_many_sources_that_nearly_fit_do_not_hide_the_one_that_does(project):
    project.train(network())
    for width in range(6, 14):
        project.write(f"experiment_{width}.py", network().replace("5", str(width)))
    project.refusal("", "pass --source model.py")
