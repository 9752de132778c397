"""Counts the instructions of one action on AArch64 with NEON, under QEMU. They are not cycles.

    python benchmarks/c/aarch64.py [NETWORK ...]

It needs Debian's gcc-aarch64-linux-gnu and qemu-user.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import floor
import networks
import numpy as np
import report
from ours import for_c

import rebuild

TOOLS = COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
NETWORKS = "shared8", "A", "D", "transformer", "depthwise"

# It acts if it has an argument, and does all else either way.
MAIN = """
#include <stdio.h>
#include "policy.h"
static policy_t policy;
static float obs[POLICY_OBS_SIZE], action[POLICY_ACTION_SIZE];
int main(int count, char **arguments) {
    if (fread(obs, 1, sizeof obs, stdin) == 0) return 1;
    if (count > 1 && policy_act(&policy, (const void *)obs, (void *)action) != 0) return 1;
    return fwrite(action, sizeof action, 1, stdout) != 1;
}
"""


def traced(folder, obs, *arguments):
    """The number of instructions that the program runs, and what it prints."""
    command = [QEMU, "-singlestep", "-d", "exec,nochain", "-D", "trace", "program", *arguments]
    printed = subprocess.check_output(command, cwd=folder, input=obs.tobytes())
    with (folder / "trace").open("rb") as trace:
        return sum(line.startswith(b"Trace") for line in trace), printed


def instructions(network):
    with tempfile.TemporaryDirectory() as scratch:
        rebuild.Policy(network.bundle).export(folder := Path(scratch, "c"), "c")
        (folder / "main.c").write_text(MAIN)
        command = [COMPILER, "-O2", "-static", "main.c", "policy.c", "-lm", "-o", "program"]
        subprocess.run(command, cwd=folder, check=True)
        obs, expected = for_c(network.observations[:1]), for_c(network.actions[0].ravel())
        (idle, _), (acting, action) = traced(folder, obs), traced(folder, obs, "act")
    np.testing.assert_allclose(np.frombuffer(action, expected.dtype), expected, atol=5e-5)
    return acting - idle


def table(names=NETWORKS):
    rows = []
    for name in names:
        network = networks.load(name)
        count = instructions(network)
        products = sum(layer.multiply_adds for layer in floor.work_of(network.graph))
        rows.append([name, f"{count:,}", f"{products:,}", f"{count / products:.2f}"])
    return report.table(["Network", "Instructions", "Multiply-adds", "Instructions for each"], rows)


if __name__ == "__main__":
    print(table(sys.argv[1:] or NETWORKS))
