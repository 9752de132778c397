"""Counts the instructions of one action on a Cortex-M4, under QEMU. They are not cycles.

It needs Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm.
"""

import itertools
import subprocess
import tempfile
from pathlib import Path

import report
import torch

import rebuild

TOOLS = "arm-none-eabi-gcc", "qemu-system-arm"
PROGRAMS = Path(__file__).parents[2] / "tests" / "writers" / "c" / "programs"
FLAGS = ("-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-nostartfiles")
SIZES = (17, 64, 64, 6)
CALLS = 8

# It stands in for the self-test, which the start-up code of the tests calls by a macro of the header.
MAIN = """
#include "policy.h"
static const float obs[] = {%s};
int policy_self_test(policy_t *p) {
    float action[POLICY_ACTION_SIZE];
    for (int i = 0; i < %d; i++) if (policy_act(p, obs + i * POLICY_OBS_SIZE, action)) return 1;
    return 0;
}
"""


def instructions(folder, level, obs, calls):
    (folder / "main.c").write_text(MAIN % (", ".join(map(str, obs.flatten().tolist())), calls))
    compiler = ["arm-none-eabi-gcc", level, *FLAGS, "-I."]
    start = [*compiler, "-c", PROGRAMS / "cortex_m4.c"]
    link = [*compiler, "-T", PROGRAMS / "cortex_m4.ld", "cortex_m4.o", "main.c", "policy.c", "-lm"]
    link.append("-Wl,--allow-multiple-definition")  # The first self-test counts, which is that of main.c.
    run = ["qemu-system-arm", "-M", "mps2-an386", "-display", "none", "-semihosting", "-kernel", "a.out"]
    for command in (start, link, [*run, "-singlestep", "-d", "exec,nochain", "-D", "trace"]):
        subprocess.run(command, cwd=folder, check=True)
    return (folder / "trace").read_text().count("Trace")


def table():
    rows = []
    for activation, options in (
        (torch.nn.Tanh, {}),
        (torch.nn.ReLU, {}),
        (torch.nn.ReLU, {"weights": "float16"}),
    ):
        torch.manual_seed(0)
        layers = [m for sizes in itertools.pairwise(SIZES) for m in (torch.nn.Linear(*sizes), activation())]
        obs = torch.randn(CALLS, SIZES[0])
        policy = rebuild.extract(torch.nn.Sequential(*layers[:-1]), example=obs[:1], **options)
        with tempfile.TemporaryDirectory() as scratch:
            policy.export(folder := Path(scratch, "c"), "c")
            counts = [
                (instructions(folder, level, obs, CALLS) - instructions(folder, level, obs, 0)) // CALLS
                for level in ("-Os", "-O2")
            ]
        assert min(counts) > 0, "the program did not act"
        rows.append(
            [", ".join([activation.__name__, *options.values()]), *(f"{count:,}" for count in counts)]
        )
    return report.table(["Instructions", "-Os", "-O2"], rows)


if __name__ == "__main__":
    print(table())
