import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

import rebuild
from rebuild import bundle
from rebuild.graph.builder import Builder
from tests.support.graphs import bundle_of
from tests.support.paths import PENDULUM


def test_extract_prints_a_summary_and_the_next_command(cli):
    status, printed, error = cli("extract", PENDULUM)
    assert (status, error) == (0, "")
    for words in (
        "SBX TD3",
        "obs: float32[3], from [-1, -1, -8] to [1, 1, 8]",
        "action: float32[1], from -2 to 2",
        "linear 3->64, relu, linear 64->64, relu, linear 64->1, tanh (4,481 parameters)",
        "rescaling to the action bounds",
        "such as VecNormalize (give one with --vecnormalize)",
        "rebuild torchscript bundle",
    ):
        assert words in printed
    assert sorted(os.listdir("bundle")) == ["architecture.json", "weights.safetensors"]


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_inspect_shows_the_same_for_a_checkpoint_and_its_bundle(flags, cli):
    direct = cli("inspect", PENDULUM, *flags)
    assert not os.listdir()
    cli("extract", PENDULUM)
    assert cli("inspect", "bundle", *flags) == direct
    if flags:
        assert [node["op"] for node in json.loads(direct[1])["nodes"]][-3:] == ["linear", "tanh", "mul"]
    else:
        assert "linear_2.weight[64, 64]" in direct[1]


@pytest.mark.parametrize(
    "command, output", [("torchscript", "policy.torchscript.pt"), ("pytorch", "policy_torch")]
)
def test_an_exporter_takes_a_checkpoint_and_its_options(command, output, cli):
    status, printed, _ = cli(command, PENDULUM, "--no-vecnormalize")
    assert (status, os.listdir()) == (0, [output])
    assert "SBX TD3" in printed


@pytest.mark.parametrize(
    "arguments, status, words",
    [
        (["extract", "missing.zip"], 1, "missing.zip does not exist"),
        (["torchscript", "missing"], 1, "missing does not exist.\nGive a checkpoint, or a bundle"),
        (["torchscript", "x" * 300], 1, "x does not exist"),
        (["extract", "bundle"], 1, "is a bundle already"),
        (["extract", PENDULUM, "--group", "agents"], 1, "--group does not apply"),
        (["extract", PENDULUM, "--vecnormalize", "x.pkl"], 1, "x.pkl is missing.\nGive the file that"),
        (["extract", PENDULUM, "--vecnormalize", "x.pkl", "--no-vecnormalize"], 1, "contradict"),
        (["torchscript", "bundle", "--channels-last"], 1, "applies to a checkpoint"),
        (["extract"], 2, "Missing argument"),
        (["extract", PENDULUM, "--obs-shape", "3x84"], 2, "with commas"),
        (["convert"], 2, "No such command"),
    ],
)
def test_an_error_is_two_plain_lines(arguments, status, words, cli):
    cli("extract", PENDULUM)
    got, printed, error = cli(*arguments)
    assert (got, printed, os.listdir()) == (status, "", ["bundle"])
    assert words in error
    assert len(error.splitlines()) <= 2


def test_text_from_a_file_cannot_drive_the_terminal(cli):
    builder, text = Builder(), "\x1b[2J[bold]\r\n\u202e"
    graph = builder.finish(builder.observation("float32", (2,), key=text) * 2.0)
    bundle.save(bundle.Bundle(graph, bundle.Provenance(text, text), (text,), (text,)), Path("bundle"))
    for printed in (
        cli("inspect", "bundle")[1],
        cli("inspect", "bundle", "--json")[1],
        cli("inspect", text)[2],
    ):
        assert "[bold]" in printed
        assert printed.replace("\n", "").isprintable()


def test_the_module_runs_and_help_loads_nothing_heavy():
    script = "import sys; from rebuild.cli import main; main(['--help']); print(*sys.modules)"
    assert not {"numpy", "torch", "rich"} & set(
        subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1].split()
    )
    version = subprocess.check_output([sys.executable, "-m", "rebuild", "--version"], text=True)
    assert version == f"rebuild {rebuild.__version__}\n"


@pytest.mark.slow
def test_long_work_shows_progress_on_a_terminal(tmp_path):
    builder = Builder()
    bundle.save(bundle_of(builder.finish(builder.observation("float32", (2,)) * 2.0)), tmp_path / "bundle")
    ours, theirs = pty.openpty()
    script = "import rebuild.cli as cli; cli.progress._QUIET_SECONDS = 0; cli.main(['pytorch', 'bundle'])"
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=tmp_path, stdout=theirs, stderr=theirs, env=environment
    ):
        os.close(theirs)
        shown = b""
        while b"Wrote" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    assert b"Writing policy_torch" in shown
    assert b"Warning" not in shown


def test_an_export_in_the_wrong_place_is_named_as_one(cli):
    cli("extract", PENDULUM)
    cli("c", "bundle")
    assert "rebuild verify BUNDLE EXPORT" in cli("verify", "policy_c")[2]
    assert "Give its folder, policy_c" in cli("verify", "bundle", "policy_c/policy.c")[2]


def test_a_second_policy_in_a_c_folder_is_remarked_on(cli):
    assert "no longer" not in cli("c", PENDULUM, "--name", "arm")[1]
    assert "now builds leg, and no longer arm" in cli("c", PENDULUM, "--name", "leg")[1]


def test_a_name_that_suggests_another_format_is_remarked_on(cli):
    assert "its name suggests torchscript" in cli("onnx", PENDULUM, "-o", "policy.pt")[1]
    assert "suggests" not in cli("onnx", PENDULUM)[1]


@pytest.mark.parametrize("command", ["extract", "inspect", "c", "verify"])
def test_help_lists_each_option_under_its_source(cli, command):
    sections = dict(part.split(":\n", 1) for part in cli(command, "--help")[1].split("\n\n") if ":\n" in part)
    assert "--vecnormalize" in sections["Stable-Baselines3 and SBX"]
    assert "--outputs" in sections["Any checkpoint"]
    assert "--help" in sections["Options"]
    assert "--outputs" not in sections["Options"]


def test_an_export_says_which_policy_the_bundle_held(cli):
    cli("extract", PENDULUM)
    assert "bundle: SBX TD3, from obs float32[3] to float32[1]\n" in cli("c", "bundle")[1]


def test_the_list_of_commands_cuts_no_sentence(cli):
    assert "..." not in cli("--help")[1].partition("Commands:")[2]
