"""Trains the biped with PPO, and saves the bare network as policy.pt.

It does not use rebuild. `Robots.observe` and `Robots.step` are what controller.yaml has to describe.
"""

import io
import zipfile
from pathlib import Path

import mujoco
import numpy as np
import torch
from mujoco import rollout
from torch import nn

HERE = Path(__file__).parent
ROBOTS, HORIZON, UPDATES = 256, 24, 500
PERIOD, GAIT_PERIOD, EPISODE = 0.02, 0.5, 400
POSE = np.tile([0, 0, -0.4, 0.8, -0.4], 2)
STIFFNESS, DAMPING = 20.0, 0.6
HEIGHT = 0.405

random = np.random.default_rng(0)


def in_base_frame(quat: np.ndarray, vector: np.ndarray) -> np.ndarray:
    twice = 2 * np.cross(quat[:, 1:], vector)
    return vector - quat[:, :1] * twice + np.cross(quat[:, 1:], twice)


class Robots:
    def __init__(self) -> None:
        self.model = model = mujoco.MjModel.from_xml_path(str(HERE / "scene.xml"))
        model.actuator_gainprm[:, 0] = STIFFNESS
        model.actuator_biasprm[:, 1:3] = -STIFFNESS, -DAMPING
        self.data = mujoco.MjData(model)
        self.state = np.zeros((ROBOTS, 1 + model.nq + model.nv))
        _, self.qpos, self.qvel = np.split(self.state, [1, 1 + model.nq], axis=1)
        self.command, self.action = np.zeros((ROBOTS, 3)), np.zeros((ROBOTS, 10))
        self.steps = np.zeros(ROBOTS)
        self.reset(np.ones(ROBOTS, bool))

    def reset(self, which: np.ndarray) -> None:
        count = which.sum()
        self.state[which] = self.action[which] = self.steps[which] = 0
        self.qpos[which] = [0, 0, HEIGHT, 1, 0, 0, 0, *POSE]
        self.qvel[which] = random.normal(0, 0.1, (count, self.model.nv))
        self.command[which] = random.uniform([-0.3, -0.2, -0.8], [0.7, 0.2, 0.8], (count, 3))

    def observe(self) -> torch.Tensor:
        """The actor's 41 numbers, and then the velocity and the height, which only the critic sees."""
        quat, angle = self.qpos[:, 3:7], 2 * np.pi * self.steps * PERIOD / GAIT_PERIOD
        terms = [
            self.qvel[:, 3:6] * 0.5,
            in_base_frame(quat, np.array([0.0, 0.0, -1.0])) * 3,
            self.command * [3, 3, 1.5],
            (self.qpos[:, 7:] - POSE) * 3,
            self.qvel[:, 6:] * 0.1,
            self.action,
            np.stack([np.sin(angle), np.cos(angle)], axis=1),
            in_base_frame(quat, self.qvel[:, :3]) * 3,
            (self.qpos[:, 2:3] - HEIGHT) * 10,
        ]
        return torch.from_numpy(np.hstack(terms)).float()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The reward, and who fell."""
        pushed = random.random(ROBOTS) < 0.005
        self.qvel[pushed, :2] += random.uniform(-0.3, 0.3, (pushed.sum(), 2))
        # Joint 0 is the free one.
        targets = (POSE + 0.25 * action)[:, None, self.model.actuator_trnid[:, 0] - 1]
        substeps = round(PERIOD / self.model.opt.timestep)
        states, feet = rollout.rollout(self.model, self.data, self.state, targets.repeat(substeps, axis=1))
        self.state[:] = states[:, -1]
        self.steps += 1

        quat, joints = self.qpos[:, 3:7], self.qpos[:, 7:] - POSE
        tilt = np.square(in_base_frame(quat, np.array([0.0, 0.0, -1.0]))[:, :2]).sum(1)
        miss = np.square(in_base_frame(quat, self.qvel[:, :3]) - self.command)[:, :2].sum(1)
        swing = np.sin(2 * np.pi * self.steps * PERIOD / GAIT_PERIOD)[:, None] * [1, -1]
        lift = feet[:, -1, [2, 5]] - 0.04 - 0.05 * swing.clip(0)
        reward = (
            1.5 * np.exp(-miss / 0.1)
            + 0.7 * np.exp(-np.square(self.qvel[:, 5] - self.command[:, 2]) / 0.4)
            + np.exp(-np.square(lift).sum(1) / 0.001)
            + 0.5 * np.exp(-tilt / 0.02)
            - 0.5 * np.square(joints[:, [0, 1, 5, 6]]).sum(1)
            - 0.02 * np.square(action - self.action).sum(1)
        )
        self.action = action.copy()
        return 0.05 * reward, (self.qpos[:, 2] < 0.3) | (tilt > 0.4)


def network(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 96), nn.ELU(), nn.Linear(96, 64), nn.ELU(), nn.Linear(64, outputs))


def save(module: torch.jit.ScriptModule, path: Path) -> None:
    """Without the debugging records, which hold the paths of the machine that trained it."""
    torch.jit.save(module, buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as whole, zipfile.ZipFile(path, "w") as kept:
        for entry in whole.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                kept.writestr(entry, whole.read(entry))


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    robots, actor, critic = Robots(), network(41, 10), network(45, 1)
    actor[-1].weight.data *= 0.1
    log_std = nn.Parameter(torch.full((10,), -0.8))
    parameters = [*actor.parameters(), *critic.parameters(), log_std]
    optimizer = torch.optim.Adam(parameters)

    def policy(seen: torch.Tensor) -> torch.distributions.Normal:
        return torch.distributions.Normal(actor(seen[:, :41]), log_std.exp(), validate_args=False)

    for update in range(UPDATES):
        optimizer.param_groups[0]["lr"] = 1.5e-3 * (1 - update / UPDATES)
        rows, errors, rewards, falls = [], [], 0.0, 0
        with torch.no_grad():
            for _ in range(HORIZON):
                seen = robots.observe()
                choice, value = policy(seen), critic(seen)[:, 0]
                action = choice.sample()
                reward, fell = robots.step(action.numpy())
                future = critic(robots.observe())[:, 0] * torch.from_numpy(~fell)
                ended = fell | (robots.steps >= EPISODE)
                robots.reset(ended)
                rows.append((seen, action, choice.log_prob(action).sum(1), value))
                errors.append((torch.from_numpy(reward).float() + 0.97 * future - value, ended))
                rewards, falls = rewards + reward.mean() / HORIZON, falls + fell.sum()
        advantages = [torch.zeros(ROBOTS)]
        for error, ended in reversed(errors):
            advantages.insert(0, error + 0.97 * 0.92 * advantages[0] * torch.from_numpy(~ended))
        seen, action, old, value = map(torch.cat, zip(*rows, strict=True))
        advantage = torch.cat(advantages[:-1])
        returns, advantage = value + advantage, (advantage - advantage.mean()) / advantage.std()

        for _ in range(4):
            for batch in torch.randperm(len(seen)).chunk(6):
                ratio = (policy(seen[batch]).log_prob(action[batch]).sum(1) - old[batch]).exp()
                gain = torch.minimum(ratio * advantage[batch], ratio.clamp(0.8, 1.2) * advantage[batch])
                loss = (critic(seen[batch])[:, 0] - returns[batch]).square().mean() - gain.mean()
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(parameters, 1.0)
                optimizer.step()
        if update % 20 == 0:
            print(f"update {update}: reward {rewards:.3f}, {falls} falls", flush=True)

    save(torch.jit.script(actor), HERE / "policy.pt")


if __name__ == "__main__":
    main()
