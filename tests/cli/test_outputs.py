"""Outputs appear whole or not at all, and cost nobody a file."""

import contextlib
import errno
import itertools
import os
import pickle
import re
import runpy
import shutil
import stat
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures import TimeoutError as FutureTimeout
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace
from unittest import mock

import click
import pytest
import torch

import rebuild
from rebuild import bundle, locking, output
from rebuild.cli import main
from rebuild.containers import archive
from rebuild.errors import ExportError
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


NAMES = ("first", "second", "third")


def write_folder(target, author):
    with output.staged_folder(target, NAMES, False) as scratch:
        for name in NAMES:
            (scratch / name).write_text(f"{output.STAMP} {author}")


def authors(target):
    return {(target / name).read_text().split()[-1] for name in NAMES}


@pytest.fixture(params=["absent", "ours", "shared", "linked", "windows"])
def make_target(request, tmp_path, monkeypatch):
    """Makes a target for each way in which a folder is put in place."""
    monkeypatch.setattr(output, "IS_WINDOWS", request.param == "windows")

    def make(number):
        target = tmp_path / str(number) / "out"
        target.parent.mkdir()
        if request.param != "absent":
            write_folder(target, "earlier")
        if request.param == "shared":
            (target / "main.c").touch()
        if request.param == "linked":
            (link := tmp_path / f"link{number}").symlink_to(target)
            return link, target
        return target, target

    return make


def test_a_second_command_that_starts_at_any_move_leaves_no_mixture(make_target, monkeypatch):
    real = os.replace
    for step in itertools.count():
        (one, other), calls, second = make_target(step), itertools.count(), []
        with ThreadPoolExecutor(1) as thread, monkeypatch.context() as patch:

            def paused(*arguments, step=step, calls=calls, second=second, other=other, thread=thread):
                if threading.current_thread() is threading.main_thread() and next(calls) == step:
                    second.append(thread.submit(write_folder, other, "b"))
                    with contextlib.suppress(FutureTimeout):
                        second[0].result(0.1)
                real(*arguments)

            patch.setattr(os, "replace", paused)
            write_folder(one, "a")
            if not second:
                break
            second[0].result()
        assert authors(other) in ({"a"}, {"b"})
        assert set(os.listdir(other)) - {"main.c"} == set(NAMES)
        assert os.listdir(other.parent) == ["out"]
    assert step > 0


def test_many_commands_at_once_all_succeed_and_leave_one_output(make_target):
    with ThreadPoolExecutor(4) as threads:
        for number in range(10):
            paths = make_target(number)
            list(threads.map(write_folder, paths * 2, "abcd"))
            assert len(authors(paths[1])) == 1


def test_a_command_that_holds_the_folder_too_long_is_named(tmp_path, monkeypatch):
    write_folder(target := tmp_path / "out", "a")
    monkeypatch.setattr(locking, "_LOCK_SECONDS", 0.05)
    with locking.locked(target), pytest.raises(ExportError, match="Another command is writing"):
        write_folder(target, "b")
    assert authors(target) == {"a"}
    write_folder(target, "b")
    assert authors(target) == {"b"}


def test_a_command_that_always_finds_its_place_taken_gives_up(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "replace", mock.Mock(side_effect=OSError(errno.ENOTEMPTY, "")))
    with pytest.raises(ExportError, match="keep writing"):
        write_folder(tmp_path / "out", "a")
    assert os.listdir(tmp_path) == []


def test_a_file_that_appears_while_a_command_works_is_not_replaced(tmp_path):
    target = tmp_path / "out"
    with pytest.raises(ExportError, match="--force"), output.staged_folder(target, ["first"], False) as new:
        (new / "first").write_text(output.STAMP)
        target.mkdir()
        (target / "first").write_text("mine")
    assert snapshot(target) == {str(target / "first"): b"mine"}


def test_a_file_system_without_locks_takes_an_output(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "")))
    for author in "ab":
        write_folder(tmp_path / "out", author)
    assert authors(tmp_path / "out") == {"b"}


def test_a_mounted_drive_of_windows_takes_an_output(tmp_path, windows, monkeypatch):
    monkeypatch.setattr(output, "IS_WINDOWS", False)
    for author in "ab":
        write_folder(tmp_path / "out", author)
    assert authors(tmp_path / "out") == {"b"}
    assert sorted(os.listdir(tmp_path / "out")) == list(NAMES)


@pytest.mark.parametrize("ours", [True, False])
def test_a_pt2_file_in_the_layout_of_torch_2_7(ours, cli):
    with zipfile.ZipFile("policy.pt2", "w") as old:
        for name in ("serialized_exported_program.json", "serialized_state_dict.pt", "version"):
            old.writestr(name, "{}")
        if ours:
            old.writestr("extra_files/rebuild.json", "{}")
    assert cli("onnx", PENDULUM, "-o", "policy.pt2")[0] == (0 if ours else 1)
    assert cli("onnx", PENDULUM, "-o", "policy.pt2", "--force")[0] == 0


@pytest.fixture
def windows(monkeypatch):
    """Windows' rules for renaming. Gives a list for the files and folders that other programs are using."""
    elsewhere, replace, access = [], os.replace, os.access

    def in_use():
        opened = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        mapped = re.findall(r" (/.*)", Path("/proc/self/maps").read_text())
        return [Path(path).absolute() for path in (*elsewhere, *opened, *mapped)]

    def is_read_only(path):
        return os.path.exists(path) and not os.stat(path).st_mode & stat.S_IWUSR  # noqa: PTH110, PTH116

    def windows_replace(origin, destination):
        ends = Path(origin).absolute(), Path(destination).absolute()
        is_used = any(path.is_relative_to(end) for path in in_use() for end in ends)
        if is_used or ends[1].is_dir() or is_read_only(destination):
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(origin, destination)

    if not Path("/proc/self/maps").exists():
        pytest.skip("needs /proc, to see which files are open")
    monkeypatch.setattr(output, "IS_WINDOWS", True)
    monkeypatch.setattr(os, "replace", windows_replace)
    monkeypatch.setattr(os, "access", lambda path, mode: access(path, mode) and not is_read_only(path))
    return elsewhere


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS[1:])
def test_on_windows_we_hold_no_file_open_that_must_move(command, cli, windows):
    assert cli("extract", PENDULUM)[0] == 0
    assert cli(command, "bundle", "-o", "out")[0] == 0
    assert cli("extract", PENDULUM)[0] == 0


def test_on_windows_a_loaded_policy_does_not_lock_its_files(cli, windows):
    cli("extract", PENDULUM)
    cli("pytorch", "bundle", "-o", "out")
    loaded = rebuild.load("bundle"), runpy.run_path("out/policy.py")["load"]()
    loaded[0].save("bundle")
    loaded[0].export("out", "pytorch")


def test_on_windows_a_folder_that_a_terminal_is_in_gets_its_new_files(cli, windows):
    bundle.save(bundle_of(random_graph(0)), Path("bundle"))
    windows.append("bundle")
    assert cli("extract", PENDULUM)[0] == 0
    assert rebuild.load("bundle").describe()["provenance"]["algorithm"] == "TD3"


@pytest.mark.parametrize("name", ["architecture.json", "weights.safetensors"])
@pytest.mark.parametrize("words", ["Close any program", "is read-only"])
def test_on_windows_a_file_that_is_open_or_read_only_stops_the_command(name, words, cli, windows):
    bundle.save(bundle_of(random_graph(0)), Path("bundle"))
    before = snapshot()
    if words == "is read-only":
        Path("bundle", name).chmod(0o444)
    else:
        windows.append(f"bundle/{name}")
    status, _, error = cli("extract", PENDULUM, "--force")
    assert (status, snapshot()) == (1, before)
    assert words in error


@pytest.mark.parametrize("is_windows", [True, False])
def test_the_scratch_folder_is_private_except_on_windows(is_windows, tmp_path, monkeypatch):
    """There a file keeps the permissions of the folder that it was made in."""
    monkeypatch.setattr(output, "IS_WINDOWS", is_windows)
    with mock.patch("os.mkdir", wraps=os.mkdir) as mkdir, output.staged_file(tmp_path / "out", False) as file:
        file.touch()
    assert (mkdir.call_args.args[1] == 0o700) != is_windows


def test_on_windows_a_list_is_not_taken_for_a_pattern_of_file_names(cli, monkeypatch):
    Path("2").touch()
    monkeypatch.setattr(click.core, "os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr("sys.argv", ["rebuild", "extract", str(PENDULUM), "--action-scale", "[0.25]"])
    assert main() == 0
    assert rebuild.load("bundle")._bundle.graph.action.bounds()[1] == 0.5


@pytest.mark.parametrize("name", ["C:file", "\\file"])
def test_on_windows_a_name_with_a_drive_or_a_root_is_outside_its_folder(name, tmp_path, monkeypatch):
    (tmp_path / name).touch()
    monkeypatch.setattr(archive, "Path", PureWindowsPath)
    assert name not in archive.Folder(tmp_path, contextlib.ExitStack())


def test_on_windows_the_suggested_command_has_double_quotes(cli, windows):
    assert 'rebuild torchscript "my bundle"' in cli("extract", PENDULUM, "-o", "my bundle")[1]
