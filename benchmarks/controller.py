"""What --controller adds to one call of a 512-256-128 ELU network in C. Exits with 1 if it is 10% or more."""

import ctypes
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from processes import machine
from torch import nn

import rebuild

GOAL = 0.1
FLAGS = ("-O2", "-O2 -march=native")
ROUNDS, CALLS, ROWS = 40, 100, 64
COPIES = 9
"""Where the weights land in memory changes the time by more than the controller does."""

TIMER = Path(__file__).parent / "c" / "timer.cpp"
CC, CXX = os.environ.get("CC", "cc"), os.environ.get("CXX", "c++")

# The timer hands over one row, which holds all the inputs.
ADAPTER = """#include "policy.h"
static policy_t policy;
int act(void *self, const float *row, float *action) {{ return policy_act(&policy, {inputs}, action); }}
"""


class Robot(NamedTuple):
    joints: int
    history: int

    @property
    def width(self) -> int:
        return (9 + 3 * self.joints) * self.history

    def controller(self) -> dict[str, object]:
        """With its motors in another order than its joints, and every clip, so that no step is saved."""
        rng, joints = np.random.default_rng(0), [f"joint_{index}" for index in range(self.joints)]
        terms = [
            {"term": "base_ang_vel", "scale": 0.2},
            {"term": "projected_gravity"},
            {"input": "command", "size": 3, "scale": [2, 2, 0.25]},
            {"term": "joint_pos_rel"},
            {"term": "joint_vel", "scale": 0.05},
            {"term": "last_action"},
        ]
        return {
            "period": 0.02,
            "joints": joints,
            "motors": rng.permutation(joints).tolist(),
            "default_pose": rng.uniform(-1, 1, self.joints).round(2).tolist(),
            "observation": [term | {"clip": [-50, 50]} for term in terms],
            "history": self.history,
            "clip_observation": 100,
            "clip_action": 100,
            "action": {"scale": 0.25, "clip": [-10, 10]},
        }

    def network(self) -> nn.Module:
        torch.manual_seed(0)
        sizes = itertools.pairwise((self.width, 512, 256, 128))
        hidden = [part for pair in sizes for part in (nn.Linear(*pair), nn.ELU())]
        return nn.Sequential(*hidden, nn.Linear(128, self.joints))


ROBOTS = {"quadruped, 12 joints": Robot(12, 1), "humanoid, 29 joints, 5 frames": Robot(29, 5)}


def timers(
    policy: rebuild.Policy, folder: Path, flags: str, time_warm: Callable
) -> list[Callable[[], float]]:
    """For each copy of the compiled policy, a function that gives the microseconds of one call."""
    policy.export(folder, "c")
    sizes = [port.type.size for port in policy._bundle.graph.observations]
    inputs = ", ".join(f"row + {start}" for start in itertools.accumulate([0, *sizes[:-1]]))
    (folder / "adapter.c").write_text(ADAPTER.format(inputs=inputs))
    build = CC, *flags.split(), "-shared", "-fPIC", "policy.c", "adapter.c", "-lm", "-o", "policy.so"
    subprocess.run(build, cwd=folder, check=True)
    rows = np.random.default_rng(0).standard_normal((ROWS, sum(sizes)), np.float32)
    action = np.zeros(policy._bundle.graph.action.shape, np.float32)

    def timer(copy: int) -> Callable[[], float]:
        act = ctypes.CDLL(shutil.copy(folder / "policy.so", str(folder / f"copy_{copy}.so"))).act
        # A call that gives no action returns early, and would seem quick.
        if any(act(None, row.ctypes, action.ctypes) for row in rows):
            sys.exit(f"The policy in {folder.name} did not act.")
        return lambda: time_warm(act, None, rows.ctypes, rows[0].nbytes, ROWS, action.ctypes, 0, CALLS)

    return list(map(timer, range(COPIES)))


def load_timer(scratch: Path) -> Callable:
    subprocess.run([CXX, "-O2", "-shared", "-fPIC", TIMER, "-o", scratch / "timer.so"], check=True)
    time_warm = ctypes.CDLL(str(scratch / "timer.so")).time_warm
    pointer, long = ctypes.c_void_p, ctypes.c_long
    time_warm.argtypes = pointer, pointer, pointer, long, long, pointer, long, long
    time_warm.restype = ctypes.c_double
    return time_warm


def microseconds(*contenders: list[Callable[[], float]]) -> list[float]:
    """For each contender, the median over its copies of their best round. All take turns."""
    turns = list(zip(*contenders, strict=True))
    times = [[[timer() for timer in turn] for turn in turns] for _ in range(ROUNDS)]
    return np.median(np.min(times, axis=0), axis=0).tolist()


def main() -> int:
    print(machine())
    shares = []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        time_warm, file = load_timer(scratch), scratch / "controller.yaml"
        folders = (scratch / f"export_{count}" for count in itertools.count())
        for title, robot in ROBOTS.items():
            file.write_text(json.dumps(robot.controller()))
            network, example = robot.network(), torch.zeros(1, robot.width)
            policies = [
                rebuild.extract(network, example=example, **more) for more in ({}, {"controller": file})
            ]
            for flags in FLAGS:
                bare, whole = microseconds(
                    *(timers(each, next(folders), flags, time_warm) for each in policies)
                )
                shares.append(whole / bare - 1)
                print(
                    f"{title}, {flags}: {bare:.2f} us, with the controller {whole:.2f} us, {shares[-1]:+.1%}"
                )
    return int(max(shares) >= GOAL)


if __name__ == "__main__":
    sys.exit(main())
