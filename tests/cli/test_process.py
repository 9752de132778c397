"""The command as a process: its streams, its folder and its signals."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.paths import PENDULUM

EXTRACT = f"'{sys.executable}' -m rebuild extract '{PENDULUM}'"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        (f"PYTHONIOENCODING=cp1252 {EXTRACT} -o 出力", 0, r"Wrote     \u51fa\u529b/"),
        (f"{EXTRACT} >&- && ls bundle", 0, "architecture.json"),
        (f"{EXTRACT} 2>&-", 0, "Wrote"),
        (f"{EXTRACT} 1</dev/null", 1, "any file that the printed text is sent to"),
        (f"ln -s loop loop && {EXTRACT} -o loop", 1, "--force"),
        (f"mkdir gone && cd gone && rmdir ../gone && {EXTRACT} --trust-code", 1, "current folder"),
    ],
    ids=["encoding", "no stdout", "no stderr", "unwritable stdout", "looping link", "deleted folder"],
)
def test_no_surroundings_give_a_traceback(command, status, words, tmp_path):
    done = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == status
    assert words in done.stdout + done.stderr
    assert len(done.stderr.splitlines()) <= 2


def stopped_in_mid_write(stop, folder, before=""):
    script = f"""
import os, signal, sys
from rebuild.cli import run
{before}
os.fsync = lambda file: signal.raise_signal({stop:d})
sys.exit(run())
"""
    return subprocess.run([sys.executable, "-c", script, "c", PENDULUM, "-o", "out/c"], cwd=folder).returncode


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_in_mid_write_leaves_nothing(stop, tmp_path):
    assert stopped_in_mid_write(stop, tmp_path, f"signal.signal({stop:d}, signal.SIG_DFL)") == 128 + stop
    assert not os.listdir(tmp_path)


def test_nohup_still_holds(tmp_path):
    assert stopped_in_mid_write(signal.SIGHUP, tmp_path, "signal.signal(signal.SIGHUP, signal.SIG_IGN)") == 0
