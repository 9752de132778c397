"""`rebuild extract --source` on 256-256 networks, and the search for a source. It fails past a target."""

import runpy
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from processes import REBUILD, machine, measure

from rebuild.containers.source import Source
from rebuild.readers.own_code import search
from rebuild.readers.own_code.saved import find_saved

RUNS, FILES = 7, 1000
MOST_SECONDS, MOST_MEGABYTES = 0.5, 64

NETWORK = """
import torch
from torch import nn


class Actor(nn.Module):
    def __init__(self, inputs, outputs, width=256):
        super().__init__()
        self.first, self.second = nn.Linear(inputs, width), nn.Linear(width, width)
        self.last = nn.Linear(width, outputs)

    def forward(self, obs):
        return self.last(self.second(self.first(obs).relu()).relu()).tanh()
"""
AGENT = """
import copy

import numpy as np
import torch
from torch import nn

from network import Actor


class Critic(nn.Module):
    def __init__(self, inputs, width=256):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1)
        )

    def forward(self, obs, action):
        return self.layers(torch.cat([obs, action], -1))


class Agent:
    def __init__(self, inputs, outputs, rate=3e-4):
        self.actor, self.critic = Actor(inputs, outputs), Critic(inputs + outputs)
        self.target = copy.deepcopy(self.critic)
        self.optimizer = torch.optim.Adam([*self.actor.parameters(), *self.critic.parameters()], rate)

    def act(self, obs, explore=True):
        with torch.no_grad():
            action = self.actor(torch.as_tensor(obs, dtype=torch.float32)).numpy()
        if explore:
            action = action + np.random.normal(0, 0.1, action.shape)
        return action.clip(-1, 1)

    def learn(self, obs):
        self.optimizer.zero_grad()
        (-self.critic(obs, self.actor(obs)).mean()).backward()
        self.optimizer.step()
"""


def save_project(folder: Path) -> None:
    (folder / ".git").mkdir()  # The search stops at a repository's root.
    (folder / "network.py").write_text(NETWORK)
    (folder / "agent.py").write_text(AGENT)
    sys.path.insert(0, str(folder))
    agent = runpy.run_path(str(folder / "agent.py"))["Agent"](17, 6)
    agent.learn(torch.randn(8, 17))
    torch.save(agent.actor.state_dict(), folder / "network.pt")
    parts = ("actor", "critic", "target", "optimizer")
    torch.save({name: getattr(agent, name).state_dict() for name in parts}, folder / "agent.pt")


def add_other_files(folder: Path) -> None:
    """Networks of about 7 kB to a file. They have other tensors, and their names sort before the policy's."""
    other = NETWORK.replace("first", "stem").replace("second", "trunk")
    for number in range(FILES - 2):
        classes = (other.replace("Actor", f"Model{number}_{index}") for index in range(20))
        (folder / f"ablation_{number}.py").write_text("".join(classes))


def search_seconds(weights: Path) -> float:
    start = time.perf_counter()
    with Source(weights) as source:
        refusal = search.find_source(find_saved(source))
    seconds = time.perf_counter() - start
    if not (refusal and "agent.py" in refusal.advice):
        raise SystemExit(f"The search did not suggest agent.py: {refusal}")
    return seconds


def main() -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        save_project(folder := Path(scratch))
        commands = {
            "plain network": [REBUILD, "extract", "network.pt", "--source", "network.py", "--head", "none"],
            "agent": [REBUILD, "extract", "agent.pt", "--source", "agent.py"],
        }
        costs = measure(*commands.values(), runs=RUNS, cwd=folder)
        add_other_files(folder)
        refusal = [REBUILD, "extract", "network.pt"]
        (refused,) = measure(refusal, runs=RUNS, cwd=folder, status=1)
        searched = statistics.median(search_seconds(folder / "network.pt") for _ in range(RUNS))
    print(f"{machine()}. The targets are {MOST_SECONDS} s and {MOST_MEGABYTES} MB.")
    for name, cost in zip(commands, costs, strict=True):
        print(f"extract --source, {name}: {cost.seconds:.2f} s, {cost.megabytes:.0f} MB")
    print(f"The search among {FILES:,} files: {searched:.2f} s")
    print(f"The whole refusal, with that search: {refused.seconds:.2f} s, {refused.megabytes:.0f} MB")
    is_slow = max(searched, *(cost.seconds for cost in costs)) > MOST_SECONDS
    return is_slow or any(cost.megabytes > MOST_MEGABYTES for cost in costs)


if __name__ == "__main__":
    sys.exit(int(main()))
