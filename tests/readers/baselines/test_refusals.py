"""Odd models of Stable-Baselines3 and SBX: each is refused for its cause, and none is called damaged."""

import base64
import copy
import functools
import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, SAC

import rebuild
from rebuild import CheckpointError, OptionError, UnsupportedError
from tests.support.baselines import BOUNDS, VECTOR, make_env, make_model

pytestmark = pytest.mark.filterwarnings("ignore")

SMALL = {"net_arch": [4]}


def refused(error, words, path, **options):
    with pytest.raises(error) as caught:
        rebuild.extract(path, **options)
    assert words in caught.value.problem
    assert "damaged" not in str(caught.value)


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as packed:
        for name, content in members.items():
            packed.writestr(name, content)
    return file.getvalue()


@functools.cache
def members_of(cls):
    env = make_env(action_space=spaces.Discrete(3) if cls is DQN else BOUNDS)
    model = make_model(cls, "MlpLstmPolicy" if cls is RecurrentPPO else "MlpPolicy", env, policy_kwargs=SMALL)
    model.save(file := io.BytesIO())
    with zipfile.ZipFile(file) as packed:
        return {name: packed.read(name) for name in packed.namelist()}


def edited(cls, entries=None, tensors=None):
    """A model's zip with other entries in its `data`, and other tensors. None deletes all that start so."""
    members = dict(members_of(cls))
    data, weights = json.loads(members["data"]), torch.load(io.BytesIO(members["policy.pth"]))
    for name, value in (entries or {}).items():
        data[name] = {":serialized:": base64.b64encode(pickle.dumps(value)).decode()}
        if value is None:
            del data[name]
    for name, tensor in (tensors or {}).items():
        weights = {key: it for key, it in weights.items() if not key.startswith(name)}
        weights |= {} if tensor is None else {name: tensor}
    torch.save(weights, file := io.BytesIO())
    return zipped(members | {"data": json.dumps(data), "policy.pth": file.getvalue()})


SB3 = [
    (SAC, {"action_space": spaces.Discrete(3)}, {}, CheckpointError, "has a Discrete action space"),
    (DQN, {"action_space": BOUNDS}, {}, CheckpointError, "has a Box action space"),
    (SAC, {"action_space": spaces.Box(-np.inf, 1, (3,))}, {}, UnsupportedError, "bounds that are infinite"),
    (DQN, {"action_space": spaces.MultiBinary([3, 1])}, {}, UnsupportedError, "space of shape (3, 1)"),
    (DQN, {"observation_space": spaces.Dict({1: VECTOR})}, {}, UnsupportedError, "must be strings"),
    (DQN, {"observation_space": spaces.Dict()}, {}, UnsupportedError, "at least one"),
    (DQN, {"observation_space": spaces.Text(3)}, {}, UnsupportedError, "text.Text"),
    (DQN, {"policy_kwargs": None}, {}, CheckpointError, "does not record the model's policy_kwargs"),
    (DQN, {}, {"q_net.q_net.0.weight": torch.ones(5)}, CheckpointError, "0.weight is not a matrix"),
    (DQN, {}, {"q_net.q_net.0.bias": torch.ones(4).cfloat()}, CheckpointError, "ComplexFloatStorage"),
    (RecurrentPPO, {"policy_kwargs": {"lstm_kwargs": {"proj_size": 2}}}, {}, UnsupportedError, "'proj_size'"),
    (RecurrentPPO, {}, {"lstm_actor.": None}, CheckpointError, "has no tensor lstm_actor.weight_ih_l0"),
    (RecurrentPPO, {}, {"action_net.": None}, CheckpointError, "has no tensor action_net.weight"),
]


@pytest.mark.parametrize(("cls", "entries", "tensors", "error", "words"), SB3, ids=[row[-1] for row in SB3])
def test_an_odd_sb3_model(tmp_path, cls, entries, tensors, error, words):
    (tmp_path / "model.zip").write_bytes(edited(cls, entries, tensors))
    refused(error, words, tmp_path / "model.zip")


def test_no_log_std_where_gsde_has_a_network_of_its_own(tmp_path):
    tensors = {"actor.log_std": torch.ones(4, 3), "actor.sde_features_extractor.0.weight": torch.ones(4, 5)}
    (tmp_path / "model.zip").write_bytes(edited(SAC, {}, tensors))
    refused(UnsupportedError, "sde_net_arch", tmp_path / "model.zip", outputs=["log_std"])


def test_a_zip_without_weights(tmp_path):
    members = {name: content for name, content in members_of(DQN).items() if name != "policy.pth"}
    (tmp_path / "model.zip").write_bytes(zipped(members))
    refused(CheckpointError, "has no policy.pth", tmp_path / "model.zip")


def test_a_folder_whose_only_zip_is_none(tmp_path):
    (tmp_path / "model.zip").write_text("<html>")
    refused(CheckpointError, "model.zip is not a zip", tmp_path)


def test_too_many_zips_around_a_model(tmp_path):
    data = zipped(members_of(DQN))
    for _ in range(3):
        data = zipped({"inner.zip": data})
    (tmp_path / "model.zip").write_bytes(data)
    refused(CheckpointError, "limit of 2 zips around a model", tmp_path / "model.zip")


def test_a_file_that_may_not_be_read(tmp_path, monkeypatch):
    def deny(path, *_):
        raise PermissionError(13, "Permission denied", str(path))

    (tmp_path / "model.zip").write_bytes(zipped(members_of(DQN)))
    monkeypatch.setattr(Path, "open", deny)  # Permissions do not bind root, who may be running this.
    refused(CheckpointError, "model.zip: Permission denied", tmp_path / "model.zip")


def test_statistics_that_were_put_into_the_models_zip(tmp_path):
    statistics = pickle.dumps(make_env(norm_obs=True))
    (tmp_path / "model.zip").write_bytes(zipped(members_of(DQN) | {"vecnormalize.pkl": statistics}))
    refused(OptionError, "holds vecnormalize.pkl", tmp_path / "model.zip")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda env: delattr(env, "obs_rms"), "holds no statistics"),
        (lambda env: env.obs_rms.mean.fill(np.nan), "hold NaN"),
        (lambda env: env.obs_rms.var.fill(-1), "a variance that is not positive"),
    ],
)
def test_unsound_statistics(tmp_path, spoil, words):
    spoil(env := make_env(norm_obs=True))
    env.save(tmp_path / "stats.pkl")
    (tmp_path / "model.zip").write_bytes(zipped(members_of(DQN)))
    refused(CheckpointError, words, tmp_path / "model.zip", vecnormalize=tmp_path / "stats.pkl")


@functools.cache
def sbx_ppo():
    import sbx

    return make_model(sbx.PPO, "MlpPolicy", make_env(), policy_kwargs=SMALL)


def with_state(**changes):
    return lambda policy: setattr(policy, "actor_state", policy.actor_state.replace(**changes))


def with_field(name, value):
    def change(policy):
        actor = copy.copy(policy.actor)
        del actor.__dict__["apply"]
        object.__setattr__(actor, name, value)
        with_state(apply_fn=actor.apply)(policy)

    return change


def with_parameters(change):
    return lambda policy: with_state(params={"params": change(policy.actor_state.params["params"])})(policy)


def with_odd_activation(policy):
    import jax

    with_field("activation_fn", functools.partial(jax.nn.elu, beta=2))(policy)


SBX = [
    (lambda policy: setattr(policy, "_predict", print), UnsupportedError, "The policy's own _predict"),
    (with_state(apply_fn=functools.partial(print)), UnsupportedError, "The apply_fn of the actor is custom"),
    (with_state(apply_fn=print), UnsupportedError, "The apply_fn of the actor is custom"),
    (
        lambda policy: setattr(policy, "observation_space", spaces.Dict(a=VECTOR, b=spaces.Discrete(3))),
        UnsupportedError,
        "a Dict with a Discrete entry, as 'b' is",
    ),
    (with_field("temperature", 2.0), UnsupportedError, "has the setting 'temperature'"),
    (with_field("features_extractor", Path), UnsupportedError, "Path is custom"),
    (with_odd_activation, UnsupportedError, "elu with the argument 'beta'"),
    (with_parameters(lambda it: it | {"gate": np.ones(2)}), UnsupportedError, "explain: actor_state.gate"),
    (
        with_parameters(lambda it: it | {"Dense_0": it["Dense_0"] | {"gain": np.ones(4)}}),
        UnsupportedError,
        "explain: actor_state.Dense_0.gain",
    ),
    (
        with_parameters(lambda it: {"Dense_0": it["Dense_0"]}),
        CheckpointError,
        "no tensor actor_state.Dense_1.kernel",
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(("change", "error", "words"), SBX, ids=[row[-1] for row in SBX])
def test_an_odd_sbx_policy(tmp_path, change, error, words):
    model = copy.copy(sbx_ppo())
    model.policy = copy.copy(model.policy)
    change(model.policy)
    model.save(tmp_path / "model.zip")
    refused(error, words, tmp_path / "model.zip")
