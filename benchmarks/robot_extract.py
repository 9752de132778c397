"""`rebuild extract` on an rsl_rl run of Isaac Lab's usual size, with its optimiser and a long env.yaml."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import yaml
from processes import REBUILD, machine, measure
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

CRITIC = {
    "class_name": "MLPModel",
    "hidden_dims": [512, 256, 128],
    "activation": "elu",
    "obs_normalization": True,
}
CONFIG = {
    "num_steps_per_env": 4,
    "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
    "actor": CRITIC | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
    "critic": CRITIC,
    "algorithm": {"class_name": "PPO"},
}
REWARDS = {f"term_{i}": {"weight": 0.5, "params": {"ids": slice(None), "range": (0, i)}} for i in range(200)}


def save_run(folder: Path) -> None:
    (folder / "params").mkdir()
    (folder / "params" / "agent.yaml").write_text(yaml.dump(CONFIG))
    (folder / "params" / "env.yaml").write_text(yaml.dump({"decimation": 4, "rewards": REWARDS}))
    obs = TensorDict({"policy": torch.zeros(4, 235)}, [4])
    env = SimpleNamespace(get_observations=lambda: obs, num_envs=4, num_actions=12, cfg={})
    algorithm = OnPolicyRunner(env, CONFIG).alg
    (algorithm.actor(obs).sum() + algorithm.critic(obs).sum()).backward()
    algorithm.optimizer.step()
    torch.save(algorithm.save() | {"iter": 1, "infos": None}, folder / "model_1.pt")


def main() -> None:
    with tempfile.TemporaryDirectory() as run, tempfile.TemporaryDirectory() as scratch:
        save_run(Path(run))
        (cost,) = measure([REBUILD, "extract", run, "-o", Path(scratch, "bundle")], runs=7)
        size = Path(run, "model_1.pt").stat().st_size / 1e6
    print(machine())
    print(f"rebuild extract on {size:.1f} MB: {cost.seconds:.2f} s, {cost.megabytes:.0f} MB")


if __name__ == "__main__":
    main()
