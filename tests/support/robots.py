"""Runs of the real rsl_rl, rl_games and skrl, with disturbed weights, saved as Isaac Lab lays them out."""

import copy
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml

import rebuild
from tests.support import jit
from tests.support.paths import ROOT

RECORDED = ROOT / "tests" / "readers" / "robots" / "recorded"
ROWS = 16
RL_GAMES_TRAINING = {
    "name": "robot", "env_name": "rlgpu", "reward_shaper": {}, "num_actors": ROWS, "gamma": 0.99, "tau": 0.95,
    "normalize_advantage": True, "learning_rate": 3e-4, "grad_norm": 1.0, "entropy_coef": 0.0, "e_clip": 0.2,
    "mini_epochs": 1, "critic_coef": 1, "clip_value": True, "train_dir": "runs", "full_experiment_name": "a",
}  # fmt: skip


def disturb(*modules):
    torch.manual_seed(0)
    for module in modules:
        for name, tensor in module.state_dict().items():
            if name.endswith(("var", "variance", "_std", "std_param")) and "log" not in name:
                tensor.copy_(torch.rand(tensor.shape) ** 4 * 2 + 1e-3)
            elif tensor.is_floating_point() and "range_" not in name:
                tensor += torch.randn(tensor.shape) * 0.25


def sample(*shape, seed=1):
    """Mostly usual, with a row of zeros and one past every clip."""
    x = np.random.default_rng(seed).normal(size=(ROWS, *shape)).astype(np.float32)
    x[0], x[1] = 0, x[1] * 20
    return x


def dump(path, config):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.dump(config, sort_keys=False))
    return path


def assert_close(got, wanted):
    wanted = np.asarray(wanted.detach() if isinstance(wanted, torch.Tensor) else wanted)
    assert got.shape == wanted.shape
    np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-5 * max(1, np.abs(wanted).max()))


def doubted(name, words, source, **options):
    """The policy that --accept gives, after a refusal that has these words and names this doubt."""
    with pytest.raises(rebuild.OptionError, match=rf"(?s){words}.*--accept {name}\.$"):
        rebuild.extract(source, **options)
    policy = rebuild.extract(source, accept=name, **options)
    assert policy.describe()["accepted"] == name.split(",")
    return policy


def rsl_rl_runner(folder, actor, shapes=None, groups=None, actions=3, critic=None, algorithm=None, **more):
    from rsl_rl.runners import OnPolicyRunner
    from tensordict import TensorDict

    shapes = shapes or {"policy": (7,)}
    config = {
        "num_steps_per_env": 4,
        "obs_groups": groups or {"actor": list(shapes), "critic": list(shapes)},
        "actor": actor,
        "critic": critic or {key: value for key, value in actor.items() if key != "distribution_cfg"},
        "algorithm": algorithm or {"class_name": "PPO"},
    } | more
    dump(folder / "params" / "agent.yaml", config)
    obs = TensorDict({name: sample(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}, [ROWS])
    env = SimpleNamespace(
        get_observations=lambda: obs, num_envs=ROWS, num_actions=actions, cfg={}, device="cpu"
    )
    runner = OnPolicyRunner(env, copy.deepcopy(config))
    disturb(*(it for it in vars(runner.alg).values() if isinstance(it, torch.nn.Module)))
    runner.current_learning_iteration = 50
    torch.save(runner.alg.save() | {"iter": 50, "infos": None}, folder / "model_50.pt")
    return runner, obs


def rl_games_player(folder, params, observation_space, action_space):
    from rl_games.algos_torch import players

    kind = {"sac": "SACPlayer", "a2c_discrete": "PpoPlayerDiscrete"}.get(params["algo"]["name"])
    params["config"] = RL_GAMES_TRAINING | params["config"]
    dump(folder / "params" / "agent.yaml", {"params": params})
    params = copy.deepcopy(params)
    spaces = {"observation_space": observation_space, "action_space": action_space}
    params["config"] |= {"env_info": spaces, "device_name": "cpu"}
    with jit.public_script():
        player = getattr(players, kind or "PpoPlayerContinuous")(params)
    disturb(player.model)
    saved = {"model": player.model.state_dict()}
    if kind == "SACPlayer":
        saved = {name: getattr(player.model.sac_network, name).state_dict() for name in ("actor", "critic")}
        saved |= {"running_mean_std": player.model.running_mean_std.state_dict()}
    (folder / "nn").mkdir(exist_ok=True)
    torch.save(
        saved | {"epoch": 1, "frame": 8, "last_mean_rewards": np.float32(1)}, folder / "nn" / "robot.pth"
    )
    player.has_batch_dimension, player.batch_size = True, ROWS
    player.reset()
    return player


def skrl_agent(folder, models, observation_space, action_space, **agent):
    from skrl.utils.runner.torch import Runner

    config = {
        "models": models,
        "memory": {"class": "RandomMemory", "memory_size": 4},
        "agent": {"class": "PPO", "experiment": {"write_interval": 0, "checkpoint_interval": 0}} | agent,
        "trainer": {"class": "SequentialTrainer", "timesteps": 1, "close_environment_at_exit": False},
    }
    dump(folder / "params" / "agent.yaml", config)
    spaces = {"observation_space": observation_space, "state_space": None, "action_space": action_space}
    env = SimpleNamespace(**spaces, device="cpu", num_envs=ROWS, num_agents=1)
    made = Runner(env, copy.deepcopy(config)).agent
    disturb(*(it for it in made.checkpoint_modules.values() if isinstance(it, torch.nn.Module)))
    (folder / "checkpoints").mkdir(exist_ok=True)
    made.save(folder / "checkpoints" / "agent_10.pt")
    return made


class Case:
    """A copy of a recorded run, which a test may change."""

    def __init__(self, name, scratch):
        (source,) = RECORDED.glob(f"{name}*")
        self.folder = Path(shutil.copytree(source, scratch / "run"))
        case = json.loads((self.folder / "case.json").read_text())
        self.checkpoint, self.arguments = self.folder / case["checkpoint"], case["extract_args"]
        self.recorded = dict(np.load(self.folder / "expected.npz"))
        self.config = self.folder / "params" / "agent.yaml"

    def set(self, dotted, value):
        """Changes one setting of the config. `...` takes it out."""
        *parents, name = (int(part) if part.isdigit() else part for part in dotted.split("."))
        config = section = yaml.unsafe_load(self.config.read_text())
        for parent in parents:
            section = section[parent]
        section[name] = value
        if value is ...:
            del section[name]
        dump(self.config, config)
        return self

    def edit(self, change):
        """Changes the checkpoint."""
        change(saved := torch.load(self.checkpoint, weights_only=False))
        torch.save(saved, self.checkpoint)
        return self

    def extract(self, **options):
        return rebuild.extract(self.checkpoint, **options)

    def check(self, policy):
        recorded, state = self.recorded, None
        entries = {name[4:]: x for name, x in recorded.items() if name.startswith("obs.")}
        for row, wanted in enumerate(recorded["action"]):
            obs = {name: x[row] for name, x in entries.items()} or recorded["obs"][row]
            is_first = "episode_start" in recorded and recorded["episode_start"][row]
            action, state = policy.predict(obs, None if is_first else state)
            assert_close(action, wanted)
