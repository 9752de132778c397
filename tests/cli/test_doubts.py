"""--accept and --act-as, whatever the source."""

import json
import re
from pathlib import Path

import pytest

import rebuild
from rebuild import OptionError, readers
from rebuild.doubts import DOUBTS
from rebuild.readers.common.notes import Notes
from tests.support.paths import ROOT

PENDULUM = ROOT / "examples" / "sbx_td3.zip"


@pytest.fixture
def doubted(monkeypatch):
    """Every checkpoint raises two doubts."""
    bundle, notes = rebuild.extract(PENDULUM)._bundle, Notes()
    notes.doubt("wrappers", "A wrapper \x1b[2J is left out.", "Build it in.")
    notes.doubt("statistics", "The statistics are new.", "Give those of training.")
    monkeypatch.setattr(readers, "read_checkpoint", lambda *_: notes.bundle(bundle.graph, bundle.provenance))


@pytest.mark.parametrize("command", ["extract", "c"])
def test_one_refusal_tells_of_every_doubt_and_nothing_is_written(doubted, cli, command):
    status, _, error = cli(command, PENDULUM)
    order = "A wrapper.*The statistics.*Build it in.*Give those.*--accept statistics,wrappers"
    assert status == 1 and re.search(order, error, re.DOTALL) and "\x1b" not in error
    assert not list(Path().iterdir())


def test_a_name_overrules_only_its_own_doubt(doubted):
    with pytest.raises(OptionError, match="--accept statistics,wrappers") as refusal:
        rebuild.extract(PENDULUM, accept="wrappers")
    assert refusal.value.problem == "The statistics are new."


def test_the_bundle_and_its_exports_record_what_was_accepted(doubted, cli):
    status, out, _ = cli("extract", PENDULUM, "--accept", "wrappers, statistics,rows")
    assert status == 0 and "Accepted  statistics, wrappers" in out
    assert json.loads(Path("bundle/architecture.json").read_text())["accepted"] == ["statistics", "wrappers"]
    assert rebuild.load("bundle").describe()["accepted"] == ["statistics", "wrappers"]
    assert cli("c", "bundle")[0] == 0
    assert "The statistics are new." in Path("policy_c/policy.h").read_text()


def test_accept_may_be_repeated(doubted, cli):
    assert cli("extract", PENDULUM, "--accept", "wrappers", "--accept", "statistics")[0] == 0


@pytest.mark.parametrize(
    "options, words",
    [
        ({"accept": "all"}, "does not know 'all'"),
        ({"accept": ["wrappers", "wrapper"]}, "does not know 'wrapper'"),
        ({"accept": True}, "must be a list of names"),
        ({"act_as": "train"}, "takes training or inference"),
        ({"act_as": "training"}, "--act-as does not apply"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(OptionError, match=words):
        rebuild.extract(PENDULUM, **options)


def test_every_name_is_raised_somewhere():
    source = "".join(path.read_text() for path in (ROOT / "rebuild").rglob("*.py"))
    assert set(re.findall(r'[dD]oubt\(\s*"(\w+)"', source)) == set(DOUBTS)
