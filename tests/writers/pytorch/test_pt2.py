import json
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO

import rebuild
from rebuild.graph import ops
from rebuild.writers.pytorch import spelling
from tests.support import baselines
from tests.support.paths import PENDULUM


def exported(model, folder):
    path, options = baselines.save(model, folder)
    rebuild.extract(path, **options).export(folder / "policy.pt2")
    extra = {"rebuild.json": ""}
    program = torch.export.load(folder / "policy.pt2", extra_files=extra)
    return program.module(), json.loads(extra["rebuild.json"])


@pytest.mark.slow
def test_any_batch_with_keys_in_any_order_and_a_mask(tmp_path):
    space = spaces.Dict(image=baselines.IMAGE, goal=baselines.VECTOR)
    model = baselines.make_model(
        MaskablePPO, "MultiInputPolicy", baselines.make_env(space, spaces.Discrete(5))
    )
    module, _ = exported(model, tmp_path)
    for rows in (1, 2, 37):
        obs = baselines.observations(space, rows)
        mask = (np.arange(5) + np.arange(rows)[:, None]) % 3 > 0
        for keys in (sorted(obs), sorted(obs, reverse=True)):
            action = module({key: torch.from_numpy(obs[key]) for key in keys}, torch.from_numpy(mask))
            baselines.assert_same(action.numpy(), baselines.library_action(model, obs, action_masks=mask))


@pytest.mark.slow
def test_a_recurrent_program_starts_from_zeros_of_the_described_size(tmp_path):
    env = baselines.make_env(clip_obs=2.0)
    model = baselines.make_model(RecurrentPPO, "MlpLstmPolicy", env, policy_kwargs={"lstm_hidden_size": 6})
    module, description = exported(model, tmp_path)
    ours, theirs = torch.zeros(3, *description["inputs"][-1]["shape"]), None
    for step in range(4):
        obs = baselines.observations(baselines.VECTOR, 3, seed=step)
        action, ours = module(torch.from_numpy(obs), ours)
        expected, theirs = model.predict(env.normalize_obs(obs), theirs, deterministic=True)
        baselines.assert_same(action.numpy(), expected)


def test_the_command_is_quiet_repeatable_and_names_no_folder(cli, recwarn):
    for _ in range(2):
        status, _, err = cli("pt2", PENDULUM)
        assert (status, err) == (0, "")
    assert not recwarn.list
    assert str(Path(torch.__file__).parent).encode() not in Path("policy.pt2").read_bytes()


def test_a_wrong_program_is_not_put_in_place(cli, monkeypatch):
    monkeypatch.setitem(spelling.LAYERS, ops.Tanh, lambda node, x: "nn.Sigmoid()")
    status, _, err = cli("pt2", PENDULUM)
    assert status == 1 and "does not match the NumPy reference" in err
    assert not list(Path().iterdir())
