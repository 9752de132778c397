"""Latency of our ONNX files, against a torch export written by hand.

    python benchmarks/export_latency.py

Both sides compute the same action from the same raw observation, one observation a call, on one thread.
The status is 1 if one of ours takes more than 1.25 times as long.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import copy
import itertools
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import torch
from stable_baselines3 import DQN, SAC
from torch import nn

import rebuild

GOAL = 1.25
ROUNDS = 301
ROUND_SECONDS = 0.002


class Spaces(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space


class SquashedActor(nn.Module):
    """With bounds of -1 and 1, as HalfCheetah has, there is nothing to rescale."""

    def __init__(self, model):
        super().__init__()
        self.net = copy.deepcopy(nn.Sequential(*model.actor.latent_pi, model.actor.mu, nn.Tanh()))

    def forward(self, obs):
        return self.net(obs)


class GreedyCnn(nn.Module):
    def __init__(self, model):
        super().__init__()
        features = model.q_net.features_extractor
        self.net = copy.deepcopy(nn.Sequential(*features.cnn, *features.linear, *model.q_net.q_net))

    def forward(self, obs):
        return self.net(obs.float() / 255.0).argmax(1)


class Pixels(nn.Sequential):
    def forward(self, obs):
        return super().forward(obs.float() / 255.0)


class Codes(nn.Module):
    """One-hot codes of these depths, side by side before an MLP."""

    def __init__(self, depths):
        super().__init__()
        self.depths = depths
        sizes = itertools.pairwise([sum(depths), 64, 64, 6])
        self.net = nn.Sequential(*(layer for size in sizes for layer in (nn.Linear(*size), nn.Tanh())))

    def forward(self, obs):
        codes = [nn.functional.one_hot(obs[:, at], depth).float() for at, depth in enumerate(self.depths)]
        return self.net(torch.cat(codes, 1))


def batch_norm_cnn():
    layers = []
    for before, after in itertools.pairwise([3, 16, 32, 32]):
        norm = nn.BatchNorm2d(after)
        norm.running_mean.normal_(0, 0.2), norm.running_var.uniform_(0.5, 2)
        layers += [nn.Conv2d(before, after, 3, 2, 1), norm, nn.ReLU()]
    return Pixels(*layers, nn.Flatten(), nn.Linear(2048, 6), nn.Tanh())


def networks(folder):
    """The name, the policy, the module written by hand and the observation's space."""
    cheetah = Spaces(gym.spaces.Box(-np.inf, np.inf, (17,)), gym.spaces.Box(-1, 1, (6,)))
    atari = Spaces(gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(6))
    for name, model, module in [
        ("B 17-256-256-6, ReLU", SAC("MlpPolicy", cheetah, buffer_size=1, seed=0), SquashedActor),
        ("E Nature CNN, 4x84x84", DQN("CnnPolicy", atari, buffer_size=1, seed=0), GreedyCnn),
    ]:
        model.save(folder / "model.zip")
        yield name, rebuild.extract(folder / "model.zip"), module(model), model.observation_space
    traced = {"CNN with batch norm": (batch_norm_cnn(), gym.spaces.Box(0, 255, (3, 64, 64), np.uint8))}
    for name, depths in [
        ("One-hot of 5000", [5000]),
        ("20 one-hots of 10", [10] * 20),
        ("20 one-hots of 3 to 22", list(range(3, 23))),
    ]:
        traced[name] = Codes(depths), gym.spaces.MultiDiscrete(depths)
    for name, (module, space) in traced.items():
        space.seed(0)
        yield name, rebuild.extract(module.eval(), example=torch.tensor(space.sample()[None])), module, space


def onnx_calls(policy, by_hand, observations, folder):
    policy.export(folder / "ours.onnx")
    torch.onnx.export(
        by_hand,
        (torch.from_numpy(observations[0]),),
        folder / "hand.onnx",
        input_names=["obs"],
        output_names=["action"],
        dynamic_axes={"obs": {0: "batch"}, "action": {0: "batch"}},
        opset_version=15,
        dynamo=False,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    feeds = [{"obs": obs} for obs in observations]
    for name in ("ours.onnx", "hand.onnx"):
        session = onnxruntime.InferenceSession(folder / name, options, ["CPUExecutionProvider"])
        yield (lambda feed, session=session: session.run(["action"], feed)[0]), feeds


def seconds_a_call(call, inputs, count):
    start = time.perf_counter()
    for index in range(count):
        call(inputs[index % len(inputs)])
    return (time.perf_counter() - start) / count


def race(ours, theirs, fewest_calls=8):
    """The median of each, and of their ratio, over short rounds in which they take turns to go first."""
    for mine, other in zip(ours[1], theirs[1], strict=True):
        np.testing.assert_allclose(np.asarray(ours[0](mine)), np.asarray(theirs[0](other)), atol=5e-5)
    count = max(fewest_calls, int(ROUND_SECONDS / seconds_a_call(*theirs, 50)))
    rounds = []
    for index in range(ROUNDS):
        turn = 1 if index % 2 else -1
        rounds.append([seconds_a_call(*side, count) for side in (ours, theirs)[::turn]][::turn])
    return *map(statistics.median, zip(*rounds, strict=True)), statistics.median(a / b for a, b in rounds)


def main():
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    print(f"torch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}; median microseconds a call")
    print(f"{'network':24}{'rebuild':>9}{'by hand':>9}{'ratio':>7}")
    ratios = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, policy, module, space in networks(folder):
            by_hand = module.eval().requires_grad_(False)
            space.seed(0)
            observations = [space.sample()[None] for _ in range(16)]
            ours, theirs, ratio = race(*onnx_calls(policy, by_hand, observations, folder))
            print(f"{name:24}{ours * 1e6:9.1f}{theirs * 1e6:9.1f}{ratio:7.2f}", flush=True)
            ratios.append(ratio)
    return int(max(ratios) > GOAL)


if __name__ == "__main__":
    sys.exit(main())
