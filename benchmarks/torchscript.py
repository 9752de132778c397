"""What it costs to make a TorchScript file, and to call it.

    python benchmarks/torchscript.py [CHECKOUT]

Calls are compared with those of a module that is traced by hand, which needs a torch before 2.16. With the
path of another checkout of rebuild, that one's command and file are compared with ours instead.
"""

import itertools
import json
import os
import sys
import tempfile
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from export_latency import networks, race
from processes import REBUILD, machine, measure
from torch import nn

import rebuild

FROM_CHECKOUT = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); import rebuild.cli; sys.exit(rebuild.cli.run())"
)


def mlp(*sizes):
    layers = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), nn.ELU())]
    module, space = nn.Sequential(*layers[:-1]), gym.spaces.Box(-np.inf, np.inf, sizes[:1])
    policy = rebuild.extract(module, example=torch.zeros(1, sizes[0]))
    return f"{'-'.join(map(str, sizes))}, ELU", policy, module, space


def batches(space, rows):
    space.seed(0)
    return [torch.from_numpy(np.stack([space.sample() for _ in range(rows)])) for _ in range(4)]


def save_for_any_release(policy, folder):
    policy.save(folder)
    descriptor = json.loads((folder / "architecture.json").read_text())
    del descriptor["rebuild_version"]
    (folder / "architecture.json").write_text(json.dumps(descriptor))


def compare(name, policy, module, space, folder, checkout):
    bundle, ours, theirs = folder / "bundle", folder / "ours.pt", folder / "theirs.pt"
    save_for_any_release(policy, bundle)
    commands = [[REBUILD, "torchscript", bundle, "-o", ours]]
    if checkout:
        commands.append([sys.executable, "-c", FROM_CHECKOUT, checkout, "torchscript", bundle, "-o", theirs])
    else:
        torch.jit.trace(module.eval().requires_grad_(False), batches(space, 1)[0]).save(theirs)
    cells = [" / ".join(f"{cost.seconds:.2f} s, {cost.megabytes:.0f} MB" for cost in measure(*commands))]
    for rows in (1, 64):
        sides = ((torch.jit.load(path).forward, batches(space, rows)) for path in (ours, theirs))
        # Two large networks push each other out of the cache, so a turn must outlast the first, cold calls.
        mine, other, ratio = race(*sides, fewest_calls=max(2, 64 // rows))
        cells.append(f"{mine * 1e6:.0f} / {other * 1e6:.0f} µs, {ratio:.2f}")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main():
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    # Calls take one thread, and the commands what a user's would.
    torch.set_num_threads(1)
    del os.environ["OMP_NUM_THREADS"]
    checkout = Path(sys.argv[1]).absolute() if sys.argv[1:] else None
    print(f"{machine()}, torch {torch.__version__}\n")
    print("| Network | Making the file | 1 row: ours / theirs, ratio | 64 rows |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for network in [
            mlp(48, 512, 256, 128, 12),
            *itertools.islice(networks(folder), 2),
            mlp(48, 2048, 2048, 12),
        ]:
            compare(*network, folder, checkout)


if __name__ == "__main__":
    main()
