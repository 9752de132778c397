"""Times whole processes, as a user meets them: start-up and imports included."""

import os
import platform
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

REBUILD = Path(sys.executable).with_name("rebuild")

# A child starts with its parent's peak memory on record, so a bare interpreter stands in between.
_LAUNCHER = """
import os, sys, time
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(time.perf_counter() - start, usage.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Cost(NamedTuple):
    seconds: float
    """Wall time."""
    megabytes: float
    """Peak resident memory, in millions of bytes."""


def measure(
    *commands: Sequence[object], runs: int = 5, cwd: Path | None = None, status: int = 0
) -> list[Cost]:
    """For each command the median of several runs, after one that warms the caches.

    The commands take turns, so that a busy spell on the machine costs them all alike. Each must exit
    with `status`.
    """
    rounds = [[_run(command, cwd, status) for command in commands] for _ in range(runs + 1)]
    return [
        Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in zip(*rounds[1:], strict=True)
    ]


def _run(command: Sequence[object], cwd: Path | None, status: int) -> Cost:
    # pip compiles what it installs, except in editable mode. There the warm-up must be free to do it.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    words = [*map(str, command)]
    done = subprocess.run(
        [sys.executable, "-S", "-c", _LAUNCHER, *words], cwd=cwd, env=env, capture_output=True, text=True
    )
    if done.returncode != status:
        raise SystemExit(f"{' '.join(words)} ended with status {done.returncode}:\n{done.stderr}")
    seconds, peak = map(float, done.stdout.split())
    return Cost(seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6)


def machine() -> str:
    return f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
