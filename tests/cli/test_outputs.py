"""Outputs appear whole or not at all, and cost nobody a file."""

import errno
import itertools
import os
import pickle
import shutil
import stat
import zipfile
from pathlib import Path

import pytest
import torch

import rebuild
from rebuild import bundle
from tests.support.graphs import bundle_of, random_graph
from tests.support.paths import PENDULUM

COMMANDS = ["extract", "torchscript", "pytorch", "pt2", "onnx", "c"]


def snapshot(folder="."):
    return {str(path): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_an_earlier_output_is_replaced_and_anything_else_needs_force(command, cli):
    assert cli(command, PENDULUM, "-o", "deep/down/out")[0] == 0
    assert cli(command, PENDULUM, "-o", "deep/down/out")[0] == 0
    assert os.listdir("deep/down") == ["out"]

    Path("mine").write_text("my notes")
    status, _, error = cli(command, PENDULUM, "-o", "mine")
    assert (status, Path("mine").read_text()) == (1, "my notes")
    assert "--force" in error
    assert cli(command, PENDULUM, "-o", "mine", "--force")[0] == 0


def test_no_other_file_in_a_folder_is_ever_removed(cli):
    Path("bundle").mkdir()
    Path("bundle/notes.txt").write_text("mine")
    assert cli("extract", PENDULUM)[0] == 1
    assert cli("extract", PENDULUM, "--force")[0] == 0
    assert cli("extract", PENDULUM)[0] == 0
    assert Path("bundle/notes.txt").read_text() == "mine"
    assert cli("torchscript", PENDULUM, "-o", "bundle", "--force")[0] == 1
    assert sorted(os.listdir("bundle")) == ["architecture.json", "notes.txt", "weights.safetensors"]


@pytest.mark.parametrize("command", ["extract", "torchscript"])
@pytest.mark.parametrize(
    "target", ["model.zip", "other", "weights.pt", "stats.pkl", "unpacked", "unpacked/data", "link"]
)
def test_a_checkpoint_is_never_replaced(command, target, cli):
    shutil.copy(PENDULUM, "model.zip")
    shutil.copy(PENDULUM, "other")
    torch.save({"weight": torch.ones(2)}, "weights.pt")
    Path("stats.pkl").write_bytes(pickle.dumps({}))
    zipfile.ZipFile(PENDULUM).extractall("unpacked")
    Path("link").symlink_to("model.zip")
    before = snapshot()
    assert cli(command, "model.zip", "-o", target, "--force")[0] == 1
    assert snapshot() == before


@pytest.mark.parametrize("command", ["torchscript", "pytorch"])
@pytest.mark.parametrize("target", ["bundle/weights.safetensors", "bundle/architecture.json"])
def test_a_bundle_is_never_overwritten_by_its_own_export(command, target, cli):
    cli("extract", PENDULUM)
    before = snapshot()
    assert cli(command, "bundle", "-o", target, "--force")[0] == 1
    assert snapshot() == before


def test_files_get_the_usual_permissions(cli):
    Path("plain").touch()
    Path("folder").mkdir()
    cli("extract", PENDULUM)
    for ours, usual in (("bundle", "folder"), ("bundle/weights.safetensors", "plain")):
        assert stat.S_IMODE(Path(ours).stat().st_mode) == stat.S_IMODE(Path(usual).stat().st_mode)


@pytest.mark.slow
@pytest.mark.parametrize("earlier", [True, False])
@pytest.mark.parametrize("call", ["os.fsync", "os.replace", "os.mkdir"])
def test_a_failure_at_any_step_changes_nothing(call, earlier, cli, monkeypatch):
    if earlier:
        bundle.save(bundle_of(random_graph(0)), Path("out/bundle"))
    before, real = snapshot(), getattr(os, call.removeprefix("os."))
    for step in itertools.count():
        calls = itertools.count()

        def failing(*arguments, step=step, calls=calls):
            if next(calls) == step:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*arguments)

        monkeypatch.setattr(call, failing)
        status, _, error = cli("extract", PENDULUM, "-o", "out/bundle")
        if status == 0:
            break
        assert "No space left" in error
        assert snapshot() == before
    assert rebuild.load("out/bundle").describe()["provenance"]["algorithm"] == "TD3"


def test_a_kill_at_any_step_leaves_the_old_output_or_the_new_or_none(tmp_path, monkeypatch):
    old, new, folder = bundle_of(random_graph(0)), bundle_of(random_graph(1)), tmp_path / "out" / "bundle"
    bundle.save(old, folder)
    real, left = os.replace, []

    def watched(*arguments):
        real(*arguments)
        left.append(shutil.copytree(tmp_path / "out", tmp_path / f"killed{len(left)}") / "bundle")

    monkeypatch.setattr(os, "replace", watched)
    bundle.save(new, folder)
    monkeypatch.undo()
    assert left
    for remains in left:
        if remains.exists():
            assert bundle.load(remains).fingerprint() in (old.fingerprint(), new.fingerprint())
        bundle.save(new, remains)


@pytest.mark.parametrize("call", ["replace", "mkdir"])
def test_an_interrupt_right_after_any_step_changes_nothing(call, cli, monkeypatch):
    bundle.save(bundle_of(random_graph(0)), Path("bundle"))
    before, real = snapshot(), getattr(os, call)
    for step in itertools.count():
        calls = itertools.count()

        def interrupted(*arguments, step=step, calls=calls):
            real(*arguments)
            if next(calls) == step:
                raise KeyboardInterrupt

        monkeypatch.setattr(os, call, interrupted)
        if cli("extract", PENDULUM)[0] == 0:
            break
        assert snapshot() == before
    assert step > 1


@pytest.mark.parametrize("ours", [True, False])
def test_a_pt2_file_in_the_layout_of_torch_2_7(ours, cli):
    with zipfile.ZipFile("policy.pt2", "w") as old:
        for name in ("serialized_exported_program.json", "serialized_state_dict.pt", "version"):
            old.writestr(name, "{}")
        if ours:
            old.writestr("extra_files/rebuild.json", "{}")
    assert cli("onnx", PENDULUM, "-o", "policy.pt2")[0] == (0 if ours else 1)
    assert cli("onnx", PENDULUM, "-o", "policy.pt2", "--force")[0] == 0
