"""Network D in C, read from an rsl_rl checkpoint and imported from ONNX. It fails past a gap of 5%."""

import ctypes
import itertools
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from processes import machine
from torch import nn

import rebuild

SIZES, ROWS, ROUNDS, ALLOWED = (48, 512, 256, 128, 12), 256, 301, 0.05
FLAGS = os.environ.get("CFLAGS", "-O2 -march=native")
LOOP = f"""#include "policy.h"
void run(const float *obs, float *actions) {{
    static policy_t policy;
    for (int row = 0; row < {ROWS}; row++)
        policy_act(&policy, obs + row * {SIZES[0]}, actions + row * {SIZES[-1]});
}}
"""


class Actor(nn.Module):
    """As Isaac Lab exports one: the normaliser, and then the layers."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        layers = [part for sizes in itertools.pairwise(SIZES) for part in (nn.Linear(*sizes), nn.ELU())]
        self.actor = nn.Sequential(*layers[:-1])
        self.mean, self.std = torch.randn(1, SIZES[0]) / 10, torch.rand(1, SIZES[0]) + 0.5

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return self.actor((obs - self.mean) / (self.std + 0.01))


def policies(folder: Path) -> dict[str, rebuild.Policy]:
    net, checkpoint, exported = Actor().eval(), folder / "model_1.pt", folder / "policy.onnx"
    saved = {
        "model_state_dict": {**net.state_dict(), "std": torch.ones(SIZES[-1])},
        "obs_norm_state_dict": {"_mean": net.mean, "_std": net.std, "_var": net.std**2},
    }
    torch.save(saved | {"iter": 1, "infos": None}, checkpoint)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(net, (torch.zeros(1, SIZES[0]),), exported, opset_version=11, dynamo=False)
    return {"checkpoint": rebuild.extract(checkpoint, activation="elu"), "ONNX": rebuild.extract(exported)}


def compiled(policy: rebuild.Policy, folder: Path) -> ctypes.CDLL:
    policy.export(folder, "c")
    (folder / "loop.c").write_text(LOOP)
    command = [os.environ.get("CC", "cc"), *shlex.split(FLAGS), "-shared", "-fPIC", "-Wl,-Bsymbolic"]
    subprocess.run([*command, "policy.c", "loop.c", "-o", "loop.so", "-lm"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "loop.so"))


def main() -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        loops = {name: compiled(it, Path(scratch, name)) for name, it in policies(Path(scratch)).items()}
    obs = np.random.default_rng(0).standard_normal((ROWS, SIZES[0]), np.float32)
    actions = {name: np.zeros((ROWS, SIZES[-1]), np.float32) for name in loops}
    times: dict[str, list[float]] = {name: [] for name in loops}
    # In turns, so that a busy moment slows both.
    for _ in range(ROUNDS):
        for name, loop in loops.items():
            start = time.perf_counter()
            loop.run(obs.ctypes, actions[name].ctypes)
            times[name].append((time.perf_counter() - start) / ROWS * 1e6)
    np.testing.assert_allclose(actions["ONNX"], actions["checkpoint"], atol=1e-5)
    ratio = statistics.median(np.divide(times["ONNX"], times["checkpoint"]))
    print(f"{machine()}, {FLAGS}")
    for name, each in times.items():
        print(f"{name}: {statistics.median(each):.2f} us")
    print(f"The import takes {ratio - 1:+.1%}, as the median over {ROUNDS} rounds.")
    return ratio > 1 + ALLOWED


if __name__ == "__main__":
    sys.exit(int(main()))
