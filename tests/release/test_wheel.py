"""The wheel holds all that the commands need, and the public names stay as they were released."""

import inspect
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

import rebuild
from tests.support.paths import ROOT


@pytest.mark.slow
def test_a_wheel_holds_every_file_and_runs_outside_the_checkout(tmp_path):
    shutil.copytree(
        ROOT / "rebuild", tmp_path / "source" / "rebuild", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    files = {
        path.relative_to(tmp_path / "source").as_posix() for path in tmp_path.glob("source/rebuild/**/*.*")
    }
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path / "source", check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("rebuild_rl-*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("rebuild/")} == files
        wheel.extractall(tmp_path / "site")

    script = "import sys, rebuild.cli; print(rebuild.__file__); sys.exit(rebuild.cli.main(sys.argv[1:]))"
    command = [sys.executable, "-c", script, "c", ROOT / "examples" / "sbx_td3.zip"]
    printed = subprocess.check_output(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": "site"}, text=True
    )
    assert printed.startswith(str(tmp_path / "site"))
    assert (tmp_path / "policy_c" / "policy.c").is_file()


def test_the_public_api():
    def parameters(function):
        return " ".join(name for name in inspect.signature(function).parameters if name != "self")

    members = {name: member for name, member in vars(rebuild.Policy).items() if not name.startswith("_")}
    assert {name: callable(member) and parameters(member) for name, member in members.items()} == {
        "notes": False,
        "describe": "",
        "predict": "observation state episode_start action_masks deterministic rng",
        "run": "observation state episode_start action_masks noise",
        "compile": "",
        "save": "path force",
        "to_torch": "",
        "export": "path format force opset name engine sensors branches actions",
    }
    assert set(parameters(rebuild.extract).split()) == {
        "source", "example", "state", "env", "vecnormalize", "no_vecnormalize", "channels_last", "outputs",
        "group", "module", "agents", "obs_shape", "action_low", "action_high", "architecture", "trust_code",
        "config", "activation", "normalize", "no_normalize", "obs_key", "frame_stack", "stacked_by",
        "frame_terms", "action_scale", "action_offset", "sample", "action_output", "state_pair", "weights",
        "accept", "act_as", "policy_or_path", "set", "head", "controller",
    }  # fmt: skip
    errors = [getattr(rebuild, name) for name in rebuild.__all__ if name.endswith("Error")]
    assert [issubclass(error, rebuild.RebuildError) for error in errors] == [True] * 7
