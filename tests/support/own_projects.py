"""A user's project in a folder. Python imports its files for real, and the command line reads them."""

import importlib
import re
import shlex
import sys
import textwrap
import time
import warnings
from pathlib import Path

import torch

import rebuild
from tests.support.own_code import IMPORTS, assert_acts_alike, observations, true_actions
from tests.support.scripts import disturbed

SOURCE = "--source model.py"
PLAIN = f"{SOURCE} --head none"
QUICK = 5
"""The seconds of processor time that a refusal may take on a slow machine."""

_NETWORK = """{before}
class Net(nn.Module):
    def __init__(self, {takes}):
        super().__init__()
        self.first, self.last = nn.Linear(4, 5), nn.Linear(5, 3)
{init}
    def forward(self, x):
        h = torch.tanh(self.first(x))
{forward}
        return self.last(h)
{members}
{after}
"""
_INDENTS = {"before": 0, "takes": 0, "init": 8, "forward": 8, "members": 4, "after": 0}

AGENT = """
class Agent:
    def __init__(self):
        self.net = Net()

    def act(self, obs):
        return self.net(torch.from_numpy(obs * 2).float().unsqueeze(0)).argmax().item()
"""


def network(**parts):
    """The source of a small class `Net`, with more code in the places that `parts` name."""
    assert parts.keys() <= _INDENTS.keys()
    filled = {name: textwrap.indent(parts.get(name, ""), " " * width) for name, width in _INDENTS.items()}
    return _NETWORK.format(**filled)


def method(head, *lines):
    """The source of a function, from what follows `def` and the lines of its body."""
    return f"def {head}:\n" + textwrap.indent("\n".join(lines), " " * 4) + "\n"


def agent_class(*methods, takes="", init="self.net = Net()"):
    """The source of a class `Agent` with these methods."""
    members = method(f"__init__(self, {takes})", init) + "".join(methods)
    return "class Agent:\n" + textwrap.indent(members, " " * 4)


def on_arrays(function):
    """A function of a batch of tensors, as a function of one observation."""
    return lambda obs: function(torch.as_tensor(obs)[None])


def advised(message, option):
    """The first use of the option in a refusal's advice, with its value, as a user would copy it."""
    found = re.search(rf"""{option} ('[^']*'|"[^"]*"|\S+?)(?=[.,]?(\s|$))""", message.partition("\n")[2])
    assert found, f"No {option} in: {message}"
    return found[0]


class Project:
    def __init__(self, folder, cli):
        self.folder, self.cli = folder, cli
        self.summary = ""
        """What the last extraction printed, on one line."""
        (folder / ".git").mkdir()  # The search for sources stops here, short of other tests' folders.

    def write(self, name, text, imports=IMPORTS):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(imports + textwrap.dedent(text), "utf-8")
        return path

    def run(self, module="model"):
        """The module, after Python has run it as it is now."""
        self.forget()
        importlib.invalidate_caches()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return importlib.import_module(module)

    def forget(self):
        names = {path.stem for path in self.folder.iterdir()} & sys.modules.keys()
        for name in [name for name in sys.modules if name.partition(".")[0] in names] if names else ():
            del sys.modules[name]

    def save(self, module, name="weights.pth"):
        """Saves weights that no fresh module has, and returns the module, ready to act."""
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save(disturbed(module).state_dict(), self.folder / name)
        return module.eval()

    def train(self, text, *args, **keywords):
        """Writes model.py, and the weights of its `Net`, which is returned."""
        self.write("model.py", text)
        return self.save(self.run().Net(*args, **keywords))

    def train_agent(self, text, *args):
        """The same for its `Agent`, whose `net` is saved."""
        self.write("model.py", text)
        self.save((agent := self.run().Agent(*args)).net)
        return agent

    def write_subclass(self, *lines, takes="x"):
        """Takes the advice to write a subclass of `Net` that acts. Returns the options that give its file."""
        act = textwrap.indent(method(f"act(self, {takes})", *lines), " " * 4)
        self.write("mine.py", f"from model import Net\nclass Mine(Net):\n{act}")
        return "--source mine.py --head none"

    def place(self, fragment, name="model.py"):
        """How a refusal names the first line that holds the fragment."""
        lines = (self.folder / name).read_text("utf-8").splitlines()
        return f"{Path(name).name}, line {next(n for n, line in enumerate(lines, 1) if fragment in line)}"

    def refusal(self, options=PLAIN, *words, weights="weights.pth"):
        """The message of a quick refusal, which has all these words."""
        start = time.process_time()
        status, out, message = self.cli("extract", weights, *shlex.split(options), "-o", "refused")
        assert status == 1 and not (self.folder / "refused").exists(), out + message
        assert all(word in message for word in words), message
        assert "not laid out as expected" not in message, message
        assert time.process_time() - start < QUICK, f"A slow refusal: {message}"
        return message

    def extract(self, options=PLAIN, weights="weights.pth"):
        status, out, message = self.cli("extract", weights, *shlex.split(options))
        assert status == 0, message
        self.summary = " ".join((out + message).split())
        return rebuild.load("bundle")

    def check(self, act, options=PLAIN, weights="weights.pth", shape=(4,)):
        """Extracts with these options, and compares with `act`, which may be a module."""
        assert_acts_as(self.extract(options, weights), act, observations(*shape, steps=20))


def assert_acts_as(policy, act, episode=None):
    episode = observations(4, steps=20) if episode is None else episode
    act = on_arrays(act) if isinstance(act, torch.nn.Module) else act
    assert_acts_alike(policy, episode, true_actions(act, episode))
