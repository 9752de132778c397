"""Sources that are damaged, endless, huge or oddly written, and the promise that none of them is run."""

import codecs
import json
import subprocess
import sys
import time

import pytest
import torch

import rebuild
from rebuild import limits
from tests.support.own_code import IMPORTS
from tests.support.own_projects import AGENT, PLAIN, QUICK, advised, assert_acts_as, network


def edit(project, **parts):
    """Gives the trained `Net` more code, which Python never runs."""
    net = project.train(network())
    project.write("model.py", network(**parts))
    return net


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"x = 1\nclass Net(:\n", "line 2"),
        (b"print 'hello'\n", "line 1"),
        (b"if 1:\n\tx = 1\n        y = 2\n", "line 3"),
        (b"x = 1\n<<<<<<< HEAD\n", "line 2"),
        (b"x = 1\0\n", "null bytes"),
        (b"x = 1\ny = '\xe9'\n", "line 2"),
        (b"# coding: nothing\n", "nothing"),
        ("x = 1\n".encode("utf-16"), ""),
        (b"x = " + b"(" * 500 + b")" * 500, "nested"),
        (b"x = " + b"9" * 5000, "digits"),
    ],
    ids="syntax python2 tabs conflict null latin1 coding utf16 brackets digits".split(),  # noqa: SIM905
)
def test_a_source_that_does_not_parse(project, text, words):
    project.train(network())
    (project.folder / "model.py").write_bytes(text)
    assert "None" not in project.refusal(PLAIN, "model.py does not parse as Python", words)


def test_an_import_that_does_not_parse_matters_only_if_it_is_needed(project):
    project.write("old.py", "print 'hello'")
    project.check(edit(project, before="import old", after="def plot():\n    old.plot()"))
    edit(project, before="from old import SCALE", forward="h = h * SCALE")
    project.refusal(PLAIN, "old.py", "does not parse")


def test_a_broken_file_that_the_action_does_not_need(project):
    project.write("plots.py", "print 'hello'")
    project.check(edit(project, before="from plots import plot"))


@pytest.mark.parametrize("text", ["", "# Nothing yet.\n", "x = 1\n"])
def test_a_source_with_no_class(project, text):
    project.train(network())
    project.write("model.py", text, imports="")
    project.refusal(PLAIN, "No class in model.py fits weights.pth", "first.weight")


def test_a_folder_is_no_source(project):
    project.train(network())
    (project.folder / "folder.py").mkdir()
    project.refusal("--source folder.py", "folder.py")


@pytest.mark.parametrize(
    ("old", "new", "difference"),
    [
        ("5", "6", "its first.weight is [6, 4], and the file's is [5, 4]"),
        ("self.last", "self.out", "it has out.weight, which the file lacks"),
        ("nn.Linear(5, 3)", "nn.Linear(5, 3, bias=False)", "it lacks the file's last.bias"),
        ("nn.Linear(5, 3)", "nn.Linear(5, 3); self.norm = nn.LayerNorm(5)", "it has norm.weight"),
    ],
    ids=["wider", "renamed", "no bias", "one more layer"],
)
def test_a_source_that_changed_after_training(project, old, new, difference):
    project.train(network())
    project.write("model.py", network(after=AGENT).replace(old, new))
    project.refusal(PLAIN, f"The nearest is Net: {difference}", "as it was when these weights were trained")


def test_two_classes_that_fit_and_differ(project):
    net = project.train(network() + network(forward="h = h.relu()").replace("Net", "Other"))
    message = project.refusal(PLAIN, "Net.forward and Other.forward fit the weights, and act differently")
    project.check(net, f"{advised(message, '--source')} --head none")
    project.check(project.save(project.run().Other()), "--source model.py:Other --head none")


def test_two_classes_that_fit_and_agree(project):
    project.check(project.train(network() + network(forward="h = h.clone()").replace("Net", "Other")))


ENDLESS = {
    "while": ("while True: pass", "steps"),
    "for": ("for _ in range(10**15): pass", "model.py, line"),
    "sum": ("h = h * sum(range(10**12))", "model.py, line"),
    "count": ("for _ in itertools.count(): h = h + 1", "model.py, line"),
    "layers": ("while True: h = torch.tanh(h)", "limit"),
    "growing list": ("a = [1]\nfor each in a: a.append(each)", "model.py, line"),
    "recursion": ("h = self.forward(x)", "calls within each other"),
    "recursion by a call": ("h = self(x)", "calls within each other"),
    "recursion that is caught": ("try: h = self(x)\nexcept RecursionError: pass", "calls within each other"),
    "wide recursion": ("f = lambda n: f(n - 1) + f(n - 1) if n else 1\nh = h * f(28)", "steps"),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_code_that_never_ends(project, monkeypatch, name):
    if name != "while":  # One wait for the real limit is enough.
        monkeypatch.setattr(limits, "SOURCE_STEPS", 5000)
    lines, words = ENDLESS[name]
    edit(project, forward=lines)
    project.refusal(PLAIN, words)


def test_code_that_never_ends_and_is_never_called(project):
    loop = "while True: pass"
    project.check(
        edit(project, members=f"def wait(self):\n    {loop}", after=f"def main():\n    {loop}\n{loop}")
    )


def test_files_and_classes_in_a_circle(project):
    project.write("one.py", "from two import *\nfrom two import SCALE")
    project.write("two.py", "from one import *\nfrom one import SCALE")
    circle = "from one import *\nfrom one import SCALE\nclass A(B): pass\nclass B(A): pass"
    project.check(edit(project, before=circle))
    edit(project, before=circle, forward="h = h * SCALE")
    project.refusal(PLAIN, "SCALE")


@pytest.mark.parametrize(
    "parts",
    [
        {"forward": "h = h" + " + 1" * 900},
        {"forward": "h = h" + ".clone()" * 900},
        {"forward": "h = " + "-" * 50_000 + "h"},
        {"init": "self.me = self"},
        {"init": "self.f = nn.ReLU()\nfor _ in range(99): self.f = nn.Sequential(self.f)"},
    ],
    ids=["sum", "calls", "signs", "a module in itself", "modules"],
)
def test_very_deep_code(project, parts):
    edit(project, **parts)
    message = project.refusal()
    assert "nests" in message or "does not parse" in message


def test_a_deep_expression_can_be_split(project):
    project.check(project.train(network(forward=("h = h" + " + 0.001" * 30 + "\n") * 8)))


def test_a_deep_expression_that_is_never_called(project):
    project.check(project.train(network(after="def score(a):\n    return a" + " + 1" * 900)))


# Each gives `big` a value that Python would take hours or gigabytes to make, and says how to get a number.
HUGE = {
    "power": ("big = 10**10**10", "big"),
    "pow": ("big = pow(10, 10**10)", "big"),
    "shift": ("big = 1 << 10**12", "big"),
    "squares": ("big = 3\nfor _ in range(60): big = big * big", "big"),
    "factorial": ("big = math.factorial(10**9)", "big"),
    "list": ("big = [0] * 10**12", "len(big)"),
    "range": ("big = list(range(10**12))", "len(big)"),
    "bytes": ("big = bytes(10**12)", "len(big)"),
    "text": ("big = 'a' * 10**12", "len(big)"),
    "doubled list": ("big = [0]\nfor _ in range(60): big = big + big", "len(big)"),
    "extended list": ("big = [0]\nfor _ in range(60): big.extend(big)", "len(big)"),
    "doubled text": ("big = 'a'\nfor _ in range(60): big += big", "len(big)"),
    "formatted text": ("big = 'a'\nfor _ in range(60): big = f'{big}{big}'", "len(big)"),
    "replaced text": ("big = 'aa'\nfor _ in range(9): big = big.replace('a', big)", "len(big)"),
    "joined text": ("big = ('a' * 10**5).join(['b'] * 10**4)", "len(big)"),
    "wide f-string": ("big = f'{1:>{10**12}}'", "len(big)"),
    "wide format": ("big = '{:1000000000000}'.format(1)", "len(big)"),
    "wide percent": ("big = '%1000000000000d' % 1", "len(big)"),
    "padded": ("big = 'a'.zfill(10**12)", "len(big)"),
    "zeros": ("big = torch.zeros(10**6, 10**6)", "big.sum()"),
    "eye": ("big = torch.eye(10**6)", "big.sum()"),
    "arange": ("big = torch.arange(10**12)", "big.sum()"),
    "linspace": ("big = torch.linspace(0, 1, 10**12)", "big.sum()"),
    "repeat": ("big = torch.ones(2).repeat(10**6, 10**6)", "big.sum()"),
    "expand": ("big = torch.ones(1).expand(10**6, 10**6)", "big.exp().sum()"),
    "broadcast": ("big = torch.ones(10**5, 1) + torch.ones(10**5)", "big.sum()"),
    "doubled tensor": ("big = torch.ones(1)\nfor _ in range(60): big = torch.cat([big, big])", "big.sum()"),
    "np.zeros": ("big = np.zeros((10**6, 10**6))", "big.sum()"),
    "np.eye": ("big = np.eye(10**6)", "big.sum()"),
    "np.tile": ("big = np.tile(np.ones(2), 10**12)", "big.sum()"),
}


@pytest.mark.parametrize("name", HUGE)
def test_a_huge_value_that_reaches_the_action(project, name):
    lines, number = HUGE[name]
    edit(project, init=f"{lines}\nself.big = big", forward=f"big = self.big\nh = h * {number}")
    message = project.refusal(PLAIN, "model.py, line")
    assert any(words in message for words in ("limit", "large", "does not follow")), message


# Tensors that double use up what a whole source may compute, and are refused wherever they stand.
@pytest.mark.parametrize("name", [name for name in HUGE if name != "doubled tensor"])
def test_a_huge_value_that_does_not(project, name):
    net, start = edit(project, init=f"{HUGE[name][0]}\nself.big = big"), time.process_time()
    project.check(net)
    assert time.process_time() - start < QUICK


@pytest.mark.parametrize("step", ["h.repeat(10**6, 10**6)", "h.expand(10**12, 5)", "F.pad(h, (0, 10**12))"])
def test_a_huge_tensor_made_from_the_observation(project, step):
    edit(project, forward=f"h = h * {step}.exp().sum()")
    project.refusal(PLAIN, project.place(step), "limit")


def test_a_huge_value_does_not_rule_out_its_branch(project):
    init = "self.gain = 1\nif wide:\n    self.gain, self.mask = 2, torch.ones(1).expand(10**5, 10**5)"
    project.train(network(takes="wide", init=init, forward="h = h * self.gain"), True)
    project.refusal()


def test_a_huge_layer(project):
    net = project.train(network())
    huge = network().replace("nn.Linear(4, 5)", "nn.Linear(10**9, 10**9)")
    project.write("model.py", huge)
    project.refusal(PLAIN, "its first.weight is [1000000000, 1000000000]")
    project.write("model.py", network() + huge.replace("Net", "Critic"))
    project.check(net)


def test_a_huge_number_of_layers(project, monkeypatch):
    monkeypatch.setattr(limits, "SOURCE_STEPS", 5000)
    edit(project, init="self.more = nn.ModuleList(nn.Linear(5, 5) for _ in range(10**9))")
    project.refusal(PLAIN, project.place("self.more"))


@pytest.mark.parametrize("value", ["10**10**10", "[0]*10**12", "(" * 300, "open('ran','w')", "lambda:", ""])
def test_a_bad_value_of_set(project, value):
    edit(project, takes="scale", init="self.scale = scale", forward="h = h * self.scale")
    project.refusal(f'{PLAIN} --set "scale={value}"')
    assert not (project.folder / "ran").exists()


def test_a_huge_observation(project):
    project.train(network())
    project.refusal(f"{PLAIN} --obs-shape 1000000,1000000,4", "limit")


def test_an_import_from_outside_the_projects_folders(project):
    net = project.train(network(forward="h = h * 2"))
    project.write("settings.py", "SCALE = 3")
    (project.folder / "repository" / ".git").mkdir(parents=True)
    imports = "import sys\nsys.path.append('..')\nfrom settings import SCALE\nimport gym, wandb"
    project.write("repository/net.py", network(before=imports, forward="h = h * SCALE"))
    options = "--source repository/net.py --head none"
    place = project.place("import SCALE", "repository/net.py")
    message = project.refusal(options, "SCALE", place, "outside the project's folders")
    project.check(net, f"{options} {advised(message, '--set').replace('VALUE', '2')}")
    project.write("repository/net.py", network(before=imports, init="wandb.log(SCALE)", forward="h = h * 2"))
    project.check(net, options)


def test_a_base_class_from_outside(project):
    project.train(network())
    project.write("model.py", "from some_library import Base" + network().replace("nn.Module", "Base"))
    project.refusal(PLAIN, "Base", "outside the project's folders")


NORMALISER = """
class Running:
    def __init__(self):
        self.mean, self.std = np.zeros(4), np.ones(4)

    def update(self, batch):
        self.mean, self.std = batch.mean(0), batch.std(0)

class Agent:
    def __init__(self):
        self.net, self.running = Net(), Running()

    def act(self, obs):
        scaled = (obs - self.running.mean) / self.running.std
        return self.net(torch.tensor({}, dtype=torch.float32)).argmax().item()
"""


def test_a_normaliser_that_was_never_saved(project):
    agent = project.train_agent(network(after=NORMALISER.format("scaled")))
    message = project.refusal("--source model.py", "mean", project.place("batch.mean"), "=VALUE")
    agent.running.mean, agent.running.std = [1.0, -2.0, 0.5, 0.0], [2.0, 1.0, 0.5, 3.0]
    typed = message[message.index("--set") :].strip().removesuffix(".")
    for name, values in vars(agent.running).items():
        typed = typed.replace(f"{name}=VALUE", f"{name}={values}".replace(" ", ""))
    project.check(agent.act, f"--source model.py {typed}")


def test_a_normaliser_that_does_not_reach_the_action(project):
    project.check(project.train_agent(network(after=NORMALISER.format("obs"))).act, "--source model.py")


ACCENTED = IMPORTS + network(before="größe = 2  # Größe", forward="h = h * größe").replace("last", "tête")
SPELLINGS = {
    "crlf": ACCENTED.replace("\n", "\r\n").encode(),
    "cr": ACCENTED.replace("\n", "\r").encode(),
    "tabs": ACCENTED.replace("    ", "\t").encode(),
    "form feed": ACCENTED.replace("class", "\fclass").replace("data\f", "data").encode(),
    "byte-order mark": codecs.BOM_UTF8 + ACCENTED.encode(),
    "coding line": f"#!/usr/bin/python\n# -*- coding: latin-1 -*-\n{ACCENTED}".encode("latin-1"),
    "gbk": f"# coding=gbk\n{IMPORTS}{network()}".replace("last", "输出").encode("gbk"),
    "normalised names": (IMPORTS + network()).replace("self.first(", "self.\ufb01rst(").encode(),
    "private names": (IMPORTS + network()).replace("last", "__last").encode(),
    "private names beyond ASCII": (IMPORTS + network()).replace("last", "__输出").encode(),
    "private method": (
        IMPORTS + network(forward="h = self.__twice(h)", members="def __twice(self, __h): return __h * 2")
    ).encode(),
    "warnings": (IMPORTS + network(before="PATTERN = '\\d'\nSAME = 1 is 1")).encode(),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_source_reads_as_python_reads_it(project, name):
    (project.folder / "model.py").write_bytes(SPELLINGS[name])
    net = project.save(project.run().Net())
    project.check(net)


@pytest.mark.parametrize("name", ["crlf", "coding line", "private names"])
def test_the_search_finds_such_a_source(project, name):
    (project.folder / "model.py").write_bytes(SPELLINGS[name])
    project.save(project.run().Net())
    project.refusal("", "pass --source model.py")


def test_lines_are_counted_alike_with_crlf(project):
    edit(project, forward="h = h.digamma()")
    place, path = project.place("digamma"), project.folder / "model.py"
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    project.refusal(PLAIN, place)


@pytest.mark.parametrize("name", ["my project/my model.py", "run 12:30/model.py", "a.py/b.py", "模型[1].PY"])
def test_an_odd_path(project, name):
    net = project.train(network())
    path = project.write(name, network())
    for source in (path, f"{name}:Net", f"{path}:Net.forward"):
        assert_acts_as(rebuild.extract("weights.pth", source=source, head="none"), net)


ESCAPE = "\x1b[2J\x07\r\n*/ #error \\"


def assert_harmless(text):
    assert all(line.isprintable() for line in text.split("\n")), ascii(text)


def test_control_characters_do_not_reach_the_terminal(project):
    net = project.train(network())
    torch.save({ESCAPE: net.state_dict(), "other": net.state_dict()}, "two.pth")
    assert_harmless(project.refusal(PLAIN, "several networks", weights="two.pth"))
    edit(project, forward=f"raise ValueError({ESCAPE!r})")
    assert_harmless(project.refusal(PLAIN, "ValueError"))
    edit(project, forward=f"h = getattr(self, {ESCAPE!r})")
    assert_harmless(project.refusal(f"{PLAIN} --obs-shape 4", "Net has no"))
    project.write("\x1b[2J.py", network())
    assert_harmless(project.refusal("", "fit"))


@pytest.mark.parametrize("target", ["c", "extract"])
def test_control_characters_do_not_reach_an_export(project, target):
    text = network(
        init=f"self.add_module({ESCAPE!r}, nn.Linear(5, 5))", forward=f"h = getattr(self, {ESCAPE!r})(h)"
    )
    net = project.train(text.replace("self.last(h)", f"{{{ESCAPE!r}: self.last(h), 'value': h.sum()}}"))
    torch.save({ESCAPE: net.state_dict()}, "weights.pth")
    source = (project.folder / "model.py").rename("\x1b[2J\n#error.py")
    status, out, err = project.cli(target, "weights.pth", "--source", source, "--head", "none", "-o", "out")
    assert status == 0, err
    assert_harmless(out + err)
    for path in (project.folder / "out").glob("*.[ch]*"):
        assert_harmless(code := path.read_bytes().decode())
        assert "*/ #error" not in code and "\n#error.py" not in code


CELL = {"cell_type": "code", "source": IMPORTS + network()}


@pytest.mark.parametrize(
    "text",
    [
        b"",
        json.dumps({"cells": [CELL]}).encode()[:-20],
        b"[]",
        b'{"worksheets": []}',
        b'{"cells": [1]}',
        b'{"cells": [{"cell_type": "code", "source": [1]}]}',
        b'{"cells": [{"cell_type": "code", "source": "\xff"}]}',
        b'{"cells": [], "metadata": ' + b"[" * 100_000,
        b"<!DOCTYPE html>",
    ],
    ids=["empty", "cut", "list", "version 3", "cell", "source", "bytes", "deep", "html"],
)
def test_a_damaged_notebook(project, text):
    project.train(network())
    (project.folder / "train.ipynb").write_bytes(text)
    project.refusal("--source train.ipynb", "train.ipynb is not a Jupyter notebook")


def test_a_notebook_whose_class_does_not_parse(project):
    project.train(network())
    (project.folder / "model.py").unlink()
    cells = [{"cell_type": "markdown", "source": "# Title"}, CELL | {"source": CELL["source"] + "  )"}]
    project.write("train.ipynb", json.dumps({"cells": cells}), imports="")
    project.refusal("--source train.ipynb", "train.ipynb", "were skipped: 2")


WRITES = "open('ran', 'w').close()"


def test_nothing_in_the_source_is_run(project):
    project.write("helpers/__init__.py", f"{WRITES}\nSCALE = 1")
    net = edit(
        project,
        before=f"import os, pathlib\nfrom helpers import SCALE\n{WRITES}\nLOG = open('ran', 'w')",
        init=f"{WRITES}\nos.mkdir('ran')\npathlib.Path('ran').touch()\nself.log = LOG",
        forward="np.save('ran', np.ones(1))\ntorch.save(1, 'ran')\nh = h * SCALE",
        members=WRITES,
    )
    before = set(project.folder.rglob("*"))
    project.refusal("", "--source model.py")
    assert_acts_as(rebuild.extract("weights.pth", source="model.py", head="none"), net)
    assert set(project.folder.rglob("*")) == before


@pytest.mark.slow
def test_torch_is_not_needed(project):
    agent = project.train_agent(network(after=AGENT))
    torch.save(agent, "whole.pth")
    code = """if 1:
        import sys
        sys.modules.update(torch=None, model=None)
        import rebuild
        for name in ("weights", "whole"):
            rebuild.extract(f"{name}.pth", source="model.py").save(name)
    """
    subprocess.run([sys.executable, "-c", code], check=True)
    for name in ("weights", "whole"):
        assert_acts_as(rebuild.load(name), agent.act)
