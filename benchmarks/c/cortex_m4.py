"""Counts the instructions of one action on a Cortex-M4, under QEMU. They are not cycles.

It needs Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm.
"""

import itertools
import subprocess
import tempfile
from pathlib import Path

import torch

import rebuild

PROGRAMS = Path(__file__).parents[2] / "tests" / "writers" / "c" / "programs"
FLAGS = ("-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-nostartfiles")
SIZES = (17, 64, 64, 6)
CALLS = 8

# It stands in for the self-test, which is what the start-up code of the tests calls.
MAIN = """
#include "policy.h"
static const float obs[] = {%s};
int act(policy_t *p) {
    float action[POLICY_ACTION_SIZE];
    for (int i = 0; i < %d; i++) if (policy_act(p, obs + i * POLICY_OBS_SIZE, action)) return 1;
    return 0;
}
"""


def instructions(folder, level, obs, calls):
    (folder / "main.c").write_text(MAIN % (", ".join(map(str, obs.flatten().tolist())), calls))
    compiler = ["arm-none-eabi-gcc", level, *FLAGS, "-I."]
    start = [*compiler, "-Dpolicy_self_test=act", "-c", PROGRAMS / "cortex_m4.c"]
    link = [*compiler, "-T", PROGRAMS / "cortex_m4.ld", "cortex_m4.o", "main.c", "policy.c", "-lm"]
    run = ["qemu-system-arm", "-M", "mps2-an386", "-display", "none", "-semihosting", "-kernel", "a.out"]
    for command in (start, link, [*run, "-singlestep", "-d", "exec,nochain", "-D", "trace"]):
        subprocess.run(command, cwd=folder, check=True)
    return (folder / "trace").read_text().count("Trace")


def main():
    print("| Instructions | -Os | -O2 |\n| --- | ---: | ---: |")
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
        print(f"| {', '.join([activation.__name__, *options.values()])} | {counts[0]:,} | {counts[1]:,} |")


if __name__ == "__main__":
    main()
