"""`verify --against CHECKPOINT` and `--env` for bundles that stack, scale or sample."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import rebuild
from tests.support import brax
from tests.support.baselines import make_model, save

pytestmark = pytest.mark.slow

FRAMES = ("--frame-stack", "3", "--stacked-by", "VecFrameStack")


@pytest.mark.parametrize("is_inside", [True, False])
def test_stacked_normalised_scaled_and_sampling(cli, verify, tmp_path, is_inside):
    env = DummyVecEnv([lambda: gym.make("Pendulum-v1", max_episode_steps=20)])
    env = VecFrameStack(VecNormalize(env), 3) if is_inside else VecNormalize(VecFrameStack(env, 3))
    path, _ = save(make_model(PPO, "MlpPolicy", env).learn(16), tmp_path)
    flags = [
        *FRAMES,
        "--vecnormalize",
        "stats.pkl",
        "--sample",
        "--action-scale",
        "3",
        "--action-offset",
        "1",
    ]
    assert cli("extract", path, *flags)[0] == cli("onnx", "bundle")[0] == 0
    status, report, _ = verify(
        "bundle", "policy.onnx", "--against", path, "--trust-code", "--env", "Pendulum-v1"
    )
    assert (status, report["verdict"]) == (0, "match")
    cli("extract", path, *flags[:6], "-o", "plain")
    plain = verify("plain", "--env", "Pendulum-v1")[1]["returns"]["bundle"]
    np.testing.assert_allclose(report["returns"]["bundle"][:1], plain[:1], rtol=0.05)

    descriptor = json.loads((file := tmp_path / "bundle" / "architecture.json").read_text())
    for part, name, wrong in (("frames", "way", "CatFrames"), ("scaling", "offset", [0])):
        changed = json.loads(json.dumps(descriptor))
        changed["metadata"]["rebuild.around"][part][name] = wrong
        file.write_text(json.dumps(changed))
        assert verify("bundle", "--against", path, "--trust-code")[1]["verdict"] == "mismatch"
    descriptor["metadata"]["rebuild.around"] = {"frames": 3}
    file.write_text(json.dumps(descriptor))
    assert "metadata rebuild.around is invalid" in verify("bundle", "--env", "Pendulum-v1")[2]


def test_an_environment_that_takes_the_scaled_action(cli, verify, tmp_path):
    env = gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(-1), np.float32(1))
    model = make_model(PPO, "MlpPolicy", env)
    rebuild.extract(save(model, tmp_path)[0], action_scale=2).save("scaled")
    rebuild.extract(model, env=env).save("wrapped")
    first, second = (
        verify(it, "--env", "Pendulum-v1")[1]["returns"]["bundle"] for it in ("scaled", "wrapped")
    )
    np.testing.assert_allclose(first[0], second[0], rtol=0.05)
    assert "RescaleAction built in" in verify("wrapped", "--against", "model.zip", "--trust-code")[2]


@pytest.mark.parametrize(
    "way", ["FrameStackObservation", "CatFrames", "newest-first", "IsaacLab --frame-terms 1,2"]
)
def test_each_way_with_torchrl(verify, cli, way):
    torch.manual_seed(0)
    torch.save(torch.nn.Sequential(torch.nn.Linear(9, 2)), "net.pt")
    flags = [*FRAMES[:3], *way.split()]
    assert verify("net.pt", *flags, "--against", "net.pt", "--trust-code")[1]["verdict"] == "match"


def test_brax(verify, cli, tmp_path):
    path = brax.Agent(sizes=6).pickle(tmp_path)
    flags = [*FRAMES, "--sample", "--activation", "swish", "--normalize"]
    assert verify(path, *flags, "--against", path, "--trust-code")[1]["verdict"] == "match"
