"""What --frame-stack adds to one call of the Nature CNN in C, with a plain -O2."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from processes import machine
from torch import nn

import rebuild
from rebuild.writers.c.runner import CompiledPolicy

ROUNDS, CALLS = 41, 50
CASES = {
    "no stacking": {},
    "VecFrameStack": {"frame_stack": 4, "stacked_by": "VecFrameStack"},
    "CatFrames": {"frame_stack": 4, "stacked_by": "CatFrames"},
}


def nature_cnn() -> nn.Module:
    torch.manual_seed(0)
    convs = (nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3))
    layers = [part for conv in convs for part in (conv, nn.ReLU())]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 6))


def main() -> None:
    net, rng, calls = nature_cnn(), np.random.default_rng(0), {}
    example = torch.zeros(1, 4, 84, 84, dtype=torch.uint8)
    with tempfile.TemporaryDirectory() as scratch:
        for name, options in CASES.items():
            policy = rebuild.extract(
                lambda x: net(x / 255).argmax(1), example=example, channels_last=True, **options
            )
            policy.export(folder := Path(scratch, name), "c")
            graph = policy._bundle.graph
            frames = rng.integers(0, 256, (CALLS, *graph.inputs[0].shape), np.uint8)
            calls[name] = CompiledPolicy(graph, folder / "policy.h"), frames
    times: dict[str, list[float]] = {name: [] for name in CASES}
    action = np.zeros(1, np.int32)
    for _ in range(ROUNDS):
        for name, (compiled, frames) in calls.items():
            start = time.perf_counter()
            for frame in frames:
                compiled.act(frame, action)
            times[name].append((time.perf_counter() - start) / CALLS * 1e6)
    print(machine())
    bare = statistics.median(times["no stacking"])
    for name, each in times.items():
        print(f"{name}: {statistics.median(each):.0f} us, {statistics.median(each) / bare - 1:+.1%}")


if __name__ == "__main__":
    main()
