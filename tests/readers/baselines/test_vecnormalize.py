"""VecNormalize: applied exactly, found where that is safe, and never forgotten in silence."""

import collections
import shutil

import numpy as np
import pytest
import stable_baselines3 as sb3
import yaml
from gymnasium import spaces
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.vec_env import VecNormalize

import rebuild
from tests.support.baselines import (
    IMAGE,
    VECTOR,
    assert_same,
    doubted,
    library_action,
    make_env,
    make_model,
    not_seen,
    observations,
    save,
)

pytestmark = pytest.mark.filterwarnings("ignore")

OBS = observations(VECTOR)
SMALL = {"policy_kwargs": {"net_arch": [8]}}


@pytest.fixture(scope="module")
def ppo():
    return make_model(sb3.PPO, "MlpPolicy", make_env(clip_obs=2), **SMALL).learn(8)


@pytest.fixture(scope="module")
def sac():
    return make_model(sb3.SAC, "MlpPolicy", make_env(clip_obs=2), **SMALL).learn(8)


def zoo_run(folder, model, **config):
    (folder / "Env-v1").mkdir()
    model.save(folder / "Env-v1.zip")
    model.save(folder / "best_model.zip")
    model.get_vec_normalize_env().save(folder / "Env-v1" / "vecnormalize.pkl")
    (folder / "Env-v1" / "args.yml").write_text("[]")
    (folder / "Env-v1" / "config.yml").write_text(
        yaml.dump(collections.OrderedDict(config, policy="MlpPolicy"))
    )
    return folder


def assert_normalised(policy, model):
    assert_same(policy.predict(OBS)[0], library_action(model, OBS))


def test_an_on_policy_zip_shows_that_it_was_used(ppo, tmp_path):
    ppo.save(tmp_path / "model.zip")
    with pytest.raises(
        rebuild.OptionError, match=r"trained under VecNormalize.*\n.*--vecnormalize.*--no-vecnormalize"
    ):
        rebuild.extract(tmp_path / "model.zip")
    (tmp_path / "stats").mkdir()
    ppo.get_vec_normalize_env().save(tmp_path / "stats" / "env")
    with pytest.raises(rebuild.OptionError, match=r"Nearby: .*stats.env"):
        rebuild.extract(tmp_path / "model.zip")
    bare = rebuild.extract(tmp_path / "model.zip", vecnormalize=False)
    assert_same(bare.predict(OBS)[0], ppo.predict(OBS, deterministic=True)[0])
    assert "normalise each observation yourself" in " ".join(bare.notes)


def test_an_off_policy_zip_says_that_it_cannot_show_it(sac, tmp_path):
    sac.save(tmp_path / "model.zip")
    assert "--vecnormalize" in not_seen(rebuild.extract(tmp_path / "model.zip"))


@pytest.mark.parametrize("name", ["vec_normalize.pkl", "stats", "rl_model_vecnormalize_9_steps.pkl"])
def test_statistics_beside_a_zip_are_named_and_not_guessed_at(sac, name, tmp_path):
    sac.save(tmp_path / "rl_model_5_steps.zip")
    sac.get_vec_normalize_env().save(tmp_path / name)
    with pytest.raises(rebuild.OptionError, match=f"--vecnormalize .*{name} "):
        rebuild.extract(tmp_path / "rl_model_5_steps.zip")
    assert_normalised(rebuild.extract(tmp_path / "rl_model_5_steps.zip", vecnormalize=tmp_path / name), sac)


def test_statistics_of_another_shape_or_of_rewards_only_do_not_stop_it(sac, tmp_path):
    sac.save(tmp_path / "model.zip")
    make_env(spaces.Box(-1, 1, (4,)), clip_obs=2).save(tmp_path / "other.pkl")
    make_env(norm_obs=False).save(tmp_path / "rewards.pkl")
    assert_same(
        rebuild.extract(tmp_path / "model.zip").predict(OBS)[0], sac.predict(OBS, deterministic=True)[0]
    )


def test_checkpoint_callback_pairs_are_matched_by_step(tmp_path):
    model = make_model(sb3.SAC, "MlpPolicy", make_env(clip_obs=2), **SMALL)
    model.learn(8, CheckpointCallback(4, tmp_path, "run_1", save_vecnormalize=True))
    for step in (4, 8):
        stats = VecNormalize.load(tmp_path / f"run_1_vecnormalize_{step}_steps.pkl", make_env())
        policy = rebuild.extract(tmp_path / f"run_1_{step}_steps.zip")
        assert_normalised(policy, sb3.SAC.load(tmp_path / f"run_1_{step}_steps.zip", stats))
        assert f"Found run_1_vecnormalize_{step}_steps.pkl" in policy.notes[0]


@pytest.mark.parametrize("given", ["", "Env-v1.zip", "Env-v1", "best_model.zip"])
def test_an_rl_zoo_run(sac, given, tmp_path):
    policy = rebuild.extract(zoo_run(tmp_path, sac, normalize=True) / given)
    assert_normalised(policy, sac)
    assert "Found RL Zoo's Env-v1/vecnormalize.pkl" in policy.notes[0]
    assert ("from a later step" in policy.notes[-1]) == (given == "best_model.zip")


def test_a_zipped_rl_zoo_run(sac, tmp_path):
    (tmp_path / "Env-v1_1").mkdir()
    zoo_run(tmp_path / "Env-v1_1", sac)
    assert_normalised(
        rebuild.extract(shutil.make_archive(tmp_path / "run", "zip", tmp_path, "Env-v1_1")), sac
    )


@pytest.mark.parametrize(
    "normalize, needed",
    [
        (True, True),
        ("{'norm_obs': True, 'norm_reward': False}", True),
        (False, False),
        ({"norm_obs": False}, False),
    ],
)
def test_rl_zoo_config_shows_what_an_off_policy_zip_cannot(sac, normalize, needed, cli, tmp_path):
    (zoo_run(tmp_path, sac, normalize=normalize) / "Env-v1" / "vecnormalize.pkl").unlink()
    status, _, error = cli("extract", "Env-v1.zip")
    assert (status, "--vecnormalize" in error) == (int(needed), needed)


@pytest.mark.parametrize(
    "space, problem",
    [(spaces.Box(-1, 1, (1,)), r"shape is \[1\]"), (spaces.Dict({"a": VECTOR}), r"keys \['a'\]")],
)
def test_statistics_that_do_not_fit_are_refused(ppo, space, problem, tmp_path):
    path, _ = save(ppo, tmp_path)
    make_env(space, clip_obs=2).save(tmp_path / "other.pkl")
    with pytest.raises(rebuild.OptionError, match=problem):
        rebuild.extract(path, vecnormalize=tmp_path / "other.pkl")


def test_statistics_with_other_bounds(tmp_path):
    make_env(spaces.Box(-7, 7, (5,)), clip_obs=2).save(tmp_path / "other.pkl")
    path, _ = save(make_model(sb3.PPO, "MlpPolicy", make_env(), **SMALL), tmp_path)
    doubted("statistics", "other bounds", path, vecnormalize=tmp_path / "other.pkl")


@pytest.mark.parametrize(
    "space, settings",
    [
        (VECTOR, {"clip_obs": np.array([0.1, 0.5, np.inf, 1, 0.3])}),
        (VECTOR, {"clip_obs": np.float32([[0.1, 0.5, 9, 1, 0.3]]), "epsilon": np.arange(5.0)}),
        (spaces.Box(-3, 3, (3, 2)), {"clip_obs": np.array([0.2, 0.9])}),
        (spaces.Dict(a=VECTOR, b=VECTOR), {"clip_obs": np.linspace(0.1, 1, 5)}),
    ],
)
def test_a_bound_for_each_element(space, settings, tmp_path):
    kind = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"
    model = make_model(sb3.PPO, kind, make_env(space, **settings), **SMALL)
    (path, options), obs = save(model, tmp_path), observations(space)
    for source, keywords in [(path, options), (model, {}), (model, {"env": model.get_env()})]:
        assert_same(rebuild.extract(source, **keywords).predict(obs)[0], library_action(model, obs))


@pytest.mark.parametrize("clip", [np.ones(4), np.ones((2, 5)), np.nan])
def test_bounds_that_fit_no_observation(clip, ppo, tmp_path):
    env = make_env(clip_obs=2)
    env.clip_obs = clip
    env.save(tmp_path / "other.pkl")
    with pytest.raises(rebuild.CheckpointError, match=r"clip_obs .* neither a number"):
        rebuild.extract(save(ppo, tmp_path)[0], vecnormalize=tmp_path / "other.pkl")


def test_another_file_is_not_taken_for_statistics(ppo, tmp_path):
    path, _ = save(ppo, tmp_path)
    with pytest.raises(rebuild.OptionError, match=r"VecNormalize\.save"):
        rebuild.extract(path, vecnormalize=path)


def test_a_subclass_is_refused(ppo, tmp_path):
    import cloudpickle

    class Scaled(VecNormalize):
        pass

    (tmp_path / "own.pkl").write_bytes(cloudpickle.dumps(Scaled(make_env())))
    with pytest.raises(rebuild.UnsupportedError, match="Scaled"):
        rebuild.extract(save(ppo, tmp_path)[0], vecnormalize=tmp_path / "own.pkl")


def test_a_large_mean_with_a_tiny_variance_keeps_its_precision(tmp_path):
    env = make_env(spaces.Box(-np.inf, np.inf, (5,), np.float64), epsilon=1e-12)
    env.obs_rms.mean, env.obs_rms.var = np.full(5, 1000.00003), np.full(5, 1e-6)
    model = make_model(sb3.PPO, "MlpPolicy", env, **SMALL)
    path, options = save(model, tmp_path)
    policy, obs = rebuild.extract(path, **options), np.float32(1000 + OBS * 1e-3)
    assert_same(policy.predict(obs)[0], library_action(model, obs))
    assert "float64" in policy.notes[0]


def test_an_image_that_vecnormalize_hid_is_still_uint8(tmp_path):
    model = make_model(
        sb3.PPO, "CnnPolicy", make_env(IMAGE, clip_obs=3), policy_kwargs={"normalize_images": False}
    )
    path, options = save(model, tmp_path)
    policy, obs = rebuild.extract(path, **options, channels_last=True), observations(IMAGE)
    assert policy.describe()["inputs"][0]["dtype"] == "uint8"
    assert_same(policy.predict(obs.transpose(0, 2, 3, 1))[0], library_action(model, obs))
