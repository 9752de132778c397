"""`rebuild extract` on a folder of MuJoCo Playground's size, against restoring it with Orbax and Brax."""

import subprocess
import sys
import tempfile
from pathlib import Path

from processes import REBUILD, machine, measure

SAVE = """
import functools, sys, jax, numpy as np
from brax.training.acme import running_statistics
from brax.training.agents.ppo import checkpoint, networks
sizes, layers = {"state": (48,), "privileged_state": (123,)}, (512, 256, 128)
factory = functools.partial(
    networks.make_ppo_networks, policy_hidden_layer_sizes=layers, value_hidden_layer_sizes=layers,
    value_obs_key="privileged_state",
)
nets, key = factory(sizes, 12), jax.random.PRNGKey(0)
statistics = running_statistics.init_state({name: np.zeros(shape) for name, shape in sizes.items()})
params = statistics, nets.policy_network.init(key), nets.value_network.init(key)
checkpoint.save(sys.argv[1], 1, params, checkpoint.network_config(sizes, 12, True, factory))
"""
RESTORE = "import sys; from brax.training.agents.ppo import checkpoint; checkpoint.load(sys.argv[1])"


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([sys.executable, "-c", SAVE, scratch], check=True, capture_output=True)
        (step,) = Path(scratch).iterdir()
        extract = [REBUILD, "extract", step, "-o", Path(scratch, "bundle")]
        ours, theirs = measure(extract, [sys.executable, "-c", RESTORE, step], runs=7)
    print(machine())
    for name, cost in (("rebuild extract", ours), ("Brax's checkpoint.load", theirs)):
        print(f"{name}: {cost.seconds:.2f} s, {cost.megabytes:.0f} MB")
    print(f"{theirs.seconds / ours.seconds:.1f} times faster")


if __name__ == "__main__":
    main()
