"""--act-as, where `predict` differs from training. The oracle is what the environment gets in a rollout."""

import functools
import zipfile
from pathlib import Path

import numpy as np
import pytest
import sb3_contrib as contrib
import sbx
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback

import rebuild
from tests.support.baselines import BOUNDS, VECTOR, assert_same, make_env, make_model, observations, save

pytestmark = pytest.mark.slow

OBS = observations(VECTOR)
OLD = Path(__file__).with_name("old_releases")
UNIT = spaces.Box(-1, 1, (3,))
SQUASHED = {"use_sde": True, "policy_kwargs": {"squash_output": True, "net_arch": [6]}}


class Rollout(BaseCallback):
    """Keeps eight steps of training, and ends it before the first update."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def _on_step(self):
        self.steps.append((self.model._last_obs.copy(), np.array(self.locals["clipped_actions"])))
        return len(self.steps) < 8


def without_noise(model):
    if isinstance(model, contrib.RecurrentPPO):
        model.policy.forward = functools.partial(model.policy.forward, deterministic=True)
        return model
    state = model.policy.actor_state
    params = state.params["params"] | {"log_std": state.params["params"]["log_std"] - 30}
    model.policy.actor_state = state.replace(params={"params": params})
    return model


def old_sbx_ppo(bounds=BOUNDS):
    """Before 0.20 it had squash_output on. Its rollouts clipped then as they do now."""
    model = make_model(sbx.PPO, "MlpPolicy", make_env(VECTOR, bounds), policy_kwargs={"net_arch": [6]})
    model.policy._squash_output = True
    return without_noise(model)


def sbx_ppo_with_other_bounds():
    model = without_noise(make_model(sbx.PPO, "MlpPolicy", make_env(VECTOR, UNIT)))
    model.action_space = BOUNDS
    return model


def recurrent_ppo():
    return make_model(contrib.RecurrentPPO, "MlpLstmPolicy", make_env(), **SQUASHED)


@pytest.mark.parametrize("make", [old_sbx_ppo, sbx_ppo_with_other_bounds, recurrent_ppo])
def test_the_user_chooses_between_training_and_inference(make, tmp_path):
    model = make()
    path, _ = save(model, tmp_path)
    routes = [(path, {}), (path, {"trust_code": True}), (model, {})]
    routes += [] if make is sbx_ppo_with_other_bounds else [(model.policy, {"env": model.get_env()})]
    policies = []
    for source, options in routes:
        with pytest.raises(rebuild.OptionError, match="--act-as training"):
            rebuild.extract(source, **options)
        policies.append(rebuild.extract(source, act_as="training", **options))
    inference = rebuild.extract(path, act_as="inference").predict(OBS)[0]
    assert_same(inference, model.predict(OBS, deterministic=True)[0])

    without_noise(model).learn(8, rollout := Rollout())
    for policy in policies:
        assert np.abs(policy.predict(OBS)[0] - inference).max() > 0.1
        state = None
        for step, (obs, expected) in enumerate(rollout.steps):
            action, state = policy.predict(obs, state, np.array([step % 5 == 0]))
            assert_same(action, expected)


@pytest.mark.parametrize("make", [old_sbx_ppo, sbx_ppo_with_other_bounds, recurrent_ppo])
def test_verify_has_the_library_act_as_the_user_chose(make, cli, tmp_path):
    path, _ = save(make(), tmp_path)
    for choice in ("training", "inference"):
        rebuild.extract(path, act_as=choice).save(tmp_path / choice)
        assert cli("verify", tmp_path / choice, "--against", path, "--trust-code")[0] == 0


def test_where_the_two_agree_nothing_is_asked(tmp_path):
    for model in (old_sbx_ppo(UNIT), make_model(sb3.PPO, "MlpPolicy", make_env(), **SQUASHED)):
        path, _ = save(model, tmp_path)
        assert_same(rebuild.extract(path).predict(OBS)[0], model.predict(OBS, deterministic=True)[0])
        with pytest.raises(rebuild.OptionError, match="--act-as does not apply"):
            rebuild.extract(model, act_as="training")


def test_before_2_2_training_did_not_rescale_what_gsde_squashed(tmp_path):
    model = make_model(sb3.PPO, "MlpPolicy", make_env(), **SQUASHED)
    with zipfile.ZipFile(save(model, tmp_path)[0]) as new, zipfile.ZipFile(tmp_path / "old.zip", "w") as old:
        for name in new.namelist():
            old.writestr(name, "2.1.0" if name.endswith("_version") else new.read(name))
    with pytest.raises(rebuild.OptionError, match=r"before 2\.2 only clipped"):
        rebuild.extract(tmp_path / "old.zip")
    squashed = model.policy(model.policy.obs_to_tensor(OBS)[0], deterministic=True)[0].detach().numpy()
    for trust_code in (False, True):
        policy = rebuild.extract(tmp_path / "old.zip", act_as="training", trust_code=trust_code)
        assert_same(policy.predict(OBS)[0], np.clip(squashed, BOUNDS.low, BOUNDS.high))


@pytest.mark.parametrize("case", ["sbx-v0-12-ppo-box", "sb3-v1-8-ppo-squash-without-gsde"])
def test_a_file_of_an_old_release_clips_its_mean_in_training(case):
    obs = np.load(OLD / case / "expected.npz")["obs"]
    trained, inference = (
        rebuild.extract(OLD / case / "model.zip", act_as=choice, outputs="mean")
        for choice in ("training", "inference")
    )
    bounds = trained.describe()["outputs"][0]["space"]
    expected = np.clip(inference.run(obs)["mean"], bounds["low"], bounds["high"])
    assert_same(trained.predict(obs)[0], expected)
    assert np.abs(inference.predict(obs)[0] - expected).max() > 0.1
