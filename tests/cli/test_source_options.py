from pathlib import Path

import pytest

import rebuild
from rebuild.options import source_parts
from tests.support.paths import PENDULUM


@pytest.mark.parametrize(
    "given, file, name",
    [
        (Path("agent.py"), "agent.py", ""),
        (r"C:\runs\agent.py:Agent.act", r"C:\runs\agent.py", "Agent.act"),
        ("old.py/train.ipynb:Net", "old.py/train.ipynb", "Net"),
    ],
)
def test_the_name_is_split_off_after_the_suffix(given, file, name):
    assert source_parts(given) == (Path(file), name)


@pytest.mark.parametrize(
    "options, words",
    [
        ({"source": "agent.pyc"}, "takes a .py or .ipynb file"),
        ({"source": "agent.py:"}, "is not the name of a class"),
        ({"source": 3}, "must be a path"),
        ({"set": {"size": 3}}, "--set needs --source"),
        ({"source": "agent.py", "set": ["size=3"]}, "a dict from names to values"),
        ({"source": "agent.py", "architecture": "net.json"}, "contradict each other"),
        ({"source": "agent.py", "trust_code": True}, "Only `rebuild verify --against` runs the source"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(rebuild.OptionError, match=words):
        rebuild.extract(PENDULUM, **options)


def test_the_checkpoint_is_no_keyword():
    with pytest.raises(TypeError, match="policy_or_path"):
        rebuild.extract(source="model.zip")


def test_values_are_split_at_the_first_sign(cli, monkeypatch):
    given = {}

    def extract(path, **options):
        given.update(options)
        raise rebuild.OptionError("Enough.")

    monkeypatch.setattr(rebuild, "extract", extract)
    cli("extract", PENDULUM, "--source", "a.py:Net", "--set", "f=g(x=1)", "--set", "n=2")
    assert given == {"source": "a.py:Net", "set": {"f": "g(x=1)", "n": "2"}}
    for wrong in (["--set", "n"], ["--set", "=1"], ["--set", "n=1", "--set", "n=2"]):
        assert cli("extract", PENDULUM, "--source", "a.py", *wrong)[0] == 2


def test_the_source_is_never_written_over(cli):
    Path("agent.py").write_text("")
    status, _, error = cli("onnx", PENDULUM, "--source", "agent.py:Net", "-o", "agent.py", "--force")
    assert status == 1 and "is an input of this command" in error
