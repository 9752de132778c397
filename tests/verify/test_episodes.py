"""`verify --env`."""

import contextlib
import os
import pty
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import pytest
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO

import rebuild
from rebuild.verify import episodes
from tests.support import baselines
from tests.support.paths import PENDULUM

OBSERVATION, TORQUE = spaces.Box(-np.float32([1, 1, 8]), np.float32([1, 1, 8])), spaces.Box(-2, 2, (1,))


@pytest.fixture
def register(monkeypatch):
    def register(make):
        spec = gym.envs.registration.EnvSpec("Made-v0", make, disable_env_checker=True)
        monkeypatch.setitem(gym.registry, spec.id, spec)
        return spec.id

    return register


def test_returns_are_those_of_seeded_episodes(cli, verify):
    cli("extract", PENDULUM), cli("onnx", "bundle")
    status, report, _ = verify("bundle", "policy.onnx", "--env", "Pendulum-v1")
    assert status == 0 and report["samples"][-1]["rows"] == 1000

    policy, env, total = rebuild.load("bundle"), gym.make("Pendulum-v1"), 0
    obs, _ = env.reset(seed=3)
    for _ in range(200):
        obs, reward, *_ = env.step(policy.predict(obs)[0])
        total += reward
    assert report["returns"]["bundle"][3] == pytest.approx(total)
    assert report["returns"]["policy.onnx"] == pytest.approx(report["returns"]["bundle"], abs=0.1)


def test_a_wrong_export_shows_in_the_steps_and_in_its_return(cli, monkeypatch):
    monkeypatch.setattr(episodes, "_EPISODES", 1)
    cli("onnx", PENDULUM)
    model = onnx.load("policy.onnx")
    next(node for node in model.graph.node if node.op_type == "Tanh").op_type = "Sigmoid"
    onnx.save(model, "policy.onnx")
    status, out, _ = cli("verify", PENDULUM, "policy.onnx", "--env", "Pendulum-v1")
    lines = [line.split() for line in out.splitlines()]
    assert status == 1 and any("MISMATCH:" in words and "Pendulum-v1" in words for words in lines)
    ours, theirs = (float(words[1]) for words in lines if len(words) == 3 and words[1].startswith("-"))
    assert ours > theirs + 100


class Masked(baselines.Noise):
    def action_masks(self):
        return np.arange(4) == self.steps % 4

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "policy", "env"),
    [(MaskablePPO, "MlpPolicy", Masked), (RecurrentPPO, "MlpLstmPolicy", baselines.Noise)],
)
def test_masks_and_state_against_the_library(verify, register, algorithm, policy, env):
    action_space = spaces.Discrete(4) if env is Masked else baselines.BOUNDS
    model = baselines.make_model(algorithm, policy, baselines.make_env(action_space=action_space))
    model.save("model.zip")
    rebuild.extract("model.zip").save("bundle")
    name = register(lambda: env(baselines.VECTOR, action_space))
    status, report, err = verify("bundle", "--against", "model.zip", "--trust-code", "--env", name)
    assert (status, err) == (0, "")
    assert list(report["returns"]) == ["library", "bundle"] and report["samples"][-1]["rows"] == 25


def test_a_module_in_the_current_folder_can_register_an_endless_environment(verify, monkeypatch):
    monkeypatch.setattr(episodes, "_MOST_STEPS", 7)
    monkeypatch.setattr(gym.envs.registration, "registry", dict(gym.registry))
    Path("my_pendulum.py").write_text(
        "import gymnasium\nprint('chatter')\n"
        "gymnasium.register('Endless-v0', 'gymnasium.envs.classic_control:PendulumEnv')\n"
    )
    status, report, _ = verify(PENDULUM, "--env", "my_pendulum:Endless-v0")
    del sys.modules["my_pendulum"]
    assert status == 0 and "stopped after 7 steps" in report["notes"][0]


@pytest.mark.parametrize(
    ("observation", "action", "named"),
    [
        (spaces.Box(-1, 1, (4,)), TORQUE, "its observation is Box(-1.0, 1.0, (4,)"),
        (spaces.Box(-1, 1, (3,)), TORQUE, "its observation is Box(-1.0, 1.0, (3,)"),
        (spaces.Dict(x=OBSERVATION), TORQUE, "its observation is Dict"),
        (OBSERVATION, spaces.Box(-1, 1, (1,)), "its action is Box(-1.0, 1.0"),
        (OBSERVATION, spaces.Discrete(3), "its action is Discrete(3)"),
    ],
)
def test_other_spaces_are_named(verify, register, observation, action, named):
    status, report, err = verify(PENDULUM, "--env", register(lambda: baselines.Noise(observation, action)))
    assert (status, report) == (1, None)
    assert "The spaces of Made-v0 differ" in err and named in err


@pytest.mark.parametrize("name", ["Pendulum-v99", "NoSuch-v0", "no_such_module:Env-v0", ""])
def test_an_unknown_environment_is_named(verify, name):
    status, report, err = verify(PENDULUM, "--env", name)
    assert (status, report, len(err.splitlines())) == (1, None, 2)
    assert f"The environment {name} could not be made" in err


def test_a_missing_gymnasium_is_named(verify, monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    status, _, err = verify(PENDULUM, "--env", "Pendulum-v1")
    assert status == 1 and "pip install gymnasium" in err


@pytest.mark.slow
def test_a_terminal_shows_progress_and_then_the_report(tmp_path):
    """The spinner starts while the environment's own printing is silenced."""
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(1.5)\n")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "rebuild", "verify", PENDULUM, "--env", "slow:Pendulum-v1"]
    settings = {"cwd": tmp_path, "env": os.environ | {"TERM": "xterm"}, "stdout": theirs, "stderr": theirs}
    shown = b""
    with subprocess.Popen(command, **settings) as process, os.fdopen(ours, "rb", buffering=0) as terminal:
        os.close(theirs)
        with contextlib.suppress(OSError):
            while chunk := terminal.read(4096):
                shown += chunk
    assert process.returncode == 0
    assert b"Making slow:Pendulum-v1" in shown and b"mean return" in shown
