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


def measure(command: Sequence[object], runs: int = 5, cwd: Path | None = None) -> Cost:
    """The median of several runs, after one that warms the caches. The command must succeed."""
    launch = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
    # pip compiles what it installs, except in editable mode. There the warm-up must be free to do it.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    costs = []
    for _ in range(runs + 1):
        done = subprocess.run(launch, cwd=cwd, env=env, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
        seconds, peak = map(float, done.stdout.split())
        costs.append(Cost(seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6))
    return Cost(*map(statistics.median, zip(*costs[1:], strict=True)))


def machine() -> str:
    return f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
