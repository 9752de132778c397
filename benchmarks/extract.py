"""`rebuild extract` against loading with the library, as whole processes, and how it grows with the actor."""

import subprocess
import sys
import tempfile
from pathlib import Path

from processes import REBUILD, Cost, machine, measure

SBX = Path(__file__).resolve().parents[1] / "examples" / "sbx_td3.zip"

# One short update, so that the optimiser's state is in the file, as it is in any trained model.
MAKE_PPO = """
import sys
from stable_baselines3 import PPO
arch = {"net_arch": [int(sys.argv[2])] * 2}
model = PPO("MlpPolicy", "Pendulum-v1", n_steps=8, batch_size=8, n_epochs=1, policy_kwargs=arch)
model.learn(8).save(sys.argv[1])
"""
WIDTHS = {"4 thousand": 64, "2 million": 1412, "20 million": 4470}


def compare(name: str, checkpoint: Path, load: str, scratch: Path) -> Cost:
    ours, theirs = measure(
        [REBUILD, "extract", checkpoint, "-o", scratch / "bundle"],
        [sys.executable, "-c", f"{load}({str(checkpoint)!r})"],
        runs=7,
    )
    print(
        f"| {name} | {checkpoint.stat().st_size / 1e6:.1f} MB "
        f"| {ours.seconds:.2f} s, {ours.megabytes:.0f} MB "
        f"| {theirs.seconds:.2f} s, {theirs.megabytes:.0f} MB | {theirs.seconds / ours.seconds:.1f} |",
        flush=True,
    )
    return ours


def main() -> None:
    print(f"{machine()}\n\n| Checkpoint | File | `rebuild extract` | The library's `load` | Times faster |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        scratch, costs = Path(folder), []
        compare("SBX TD3, `examples/sbx_td3.zip`", SBX, "import sbx; sbx.TD3.load", scratch)
        for size, width in WIDTHS.items():
            checkpoint = scratch / f"ppo_{width}.zip"
            subprocess.run(
                [sys.executable, "-c", MAKE_PPO, checkpoint, str(width)], check=True, capture_output=True
            )
            load = "from stable_baselines3 import PPO; PPO.load"
            costs.append(compare(f"SB3 PPO, {size} actor parameters", checkpoint, load, scratch))
    _, small, large = costs
    print(
        f"\nAn actor 10 times as large takes {large.seconds / small.seconds:.1f} times the time "
        f"and {large.megabytes / small.megabytes:.1f} times the memory."
    )


if __name__ == "__main__":
    main()
