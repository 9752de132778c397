"""What the observations in a zip show of VecNormalize, and what they must not be taken to show."""

import collections
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib as contrib
import sbx
import stable_baselines3 as sb3
import yaml
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import rebuild
from tests.support.baselines import (
    BOUNDS,
    Noise,
    assert_same,
    doubted,
    library_action,
    make_model,
    not_seen,
    observations,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

NARROW = spaces.Box(4, 6, (3,))
UNBOUNDED = spaces.Box(-np.inf, np.inf, (3,))
DOUBLE = spaces.Box(-np.inf, np.inf, (3,), np.float64)
GOAL = spaces.Dict(near=NARROW, far=UNBOUNDED)
OBS = observations(NARROW)


class Drift(gym.Env):
    """Observations that move slowly around `centre`, whatever the space says."""

    action_space = BOUNDS

    def __init__(self, space, centre=5.0, length=100):
        self.observation_space, self.centre, self.length = space, centre, length

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), 1.0, self.steps == self.length, False, {}

    def observe(self):
        obs = self.centre + 0.5 * np.sin(0.1 * self.steps + np.arange(3))
        return dict.fromkeys(GOAL, obs) if self.observation_space is GOAL else obs


def drift(space=UNBOUNDED, envs=1, **settings):
    return DummyVecEnv([lambda: Drift(space, **settings)] * envs)


def trained(env, cls=sb3.SAC, steps=8, callback=None, **settings):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    return make_model(cls, policy, env, policy_kwargs={"net_arch": [4]}, **settings).learn(steps, callback)


def saved(thing, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    thing.save(path)
    return Path(path)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def hidden():
    """Trained under VecNormalize, which its zip alone does not show."""
    return trained(VecNormalize(drift()))


@pytest.fixture(scope="module")
def ppo():
    return trained(VecNormalize(drift()), sb3.PPO)


@pytest.fixture(scope="module")
def elsewhere():
    """The statistics of another run, with the same shape."""
    return trained(VecNormalize(drift(centre=-40.0))).get_env()


SHOWN = {
    "another type": lambda: trained(VecNormalize(drift(DOUBLE))),
    "outside the space": lambda: trained(VecNormalize(drift(NARROW))),
    "several environments": lambda: trained(VecNormalize(drift(NARROW, envs=2)), sb3.TD3),
    "one key": lambda: trained(VecNormalize(drift(GOAL), norm_obs_keys=["near"])),
    "stacked first": lambda: trained(VecNormalize(VecFrameStack(drift(NARROW), 2))),
    "another shape": lambda: trained(VecFrameStack(VecNormalize(drift()), 2), steps=0),
    "SBX": lambda: trained(VecNormalize(drift(NARROW)), sbx.TD3),
}


def fine_tuned_without():
    model = trained(VecNormalize(drift(NARROW)))
    model.set_env(drift(NARROW))
    return model.learn(4)


def with_another_type_after_a_step():
    """Worker processes pass on whichever type the environment gives, and VecNormalize gives no float64."""
    model = trained(drift())
    model._last_obs = model._last_obs.astype(np.float64)
    return model


def with_an_unreadable_observation():
    model = trained(drift())
    model._last_obs = collections.deque([1])
    return model


NOT_SHOWN = {
    "float64": lambda: trained(drift(DOUBLE)),
    "rewards only": lambda: trained(VecNormalize(drift(DOUBLE), norm_obs=False)),
    "rewards only, then stacked": lambda: trained(
        VecFrameStack(VecNormalize(drift(), norm_obs=False), 2), steps=0
    ),
    "bounds ignored": lambda: trained(drift(NARROW, centre=9.0)),
    "turned images": lambda: trained(
        DummyVecEnv([lambda: Noise(spaces.Box(0, 255, (4, 5, 3), np.uint8), BOUNDS)])
    ),
    "a Dict": lambda: trained(drift(GOAL, envs=2)),
    "a new stack's zeros": lambda: trained(VecFrameStack(drift(NARROW, length=8), 2)),
    "fine-tuned without": fine_tuned_without,
    "another type": with_another_type_after_a_step,
    "unreadable": with_an_unreadable_observation,
    "HER": lambda: trained(
        DummyVecEnv([lambda: BitFlippingEnv(3, continuous=True)]), replay_buffer_class=sb3.HerReplayBuffer
    ),
}


@pytest.mark.parametrize("case", SHOWN)
def test_an_off_policy_zip_shows_that_it_was_normalised(case):
    model = SHOWN[case]()
    path = saved(model, "model.zip")
    for keywords in ({}, {"trust_code": True}):
        with pytest.raises(rebuild.OptionError, match=r"trained under VecNormalize.*\n.*--no-vecnormalize"):
            rebuild.extract(path, **keywords)
    assert "normalise each observation yourself" in rebuild.extract(path, vecnormalize=False).notes[0]
    if case != "another shape":
        policy = rebuild.extract(path, vecnormalize=saved(model.get_vec_normalize_env(), "stats.pkl"))
        obs = observations(model.observation_space)
        assert_same(policy.predict(obs)[0], library_action(model, obs))
        assert not any("VecNormalize" in note for note in policy.notes)


@pytest.mark.parametrize("case", NOT_SHOWN)
def test_nothing_else_is_taken_for_normalising(case):
    model = NOT_SHOWN[case]()
    policy, obs = rebuild.extract(saved(model, "model.zip")), observations(model.observation_space)
    assert_same(policy.predict(obs)[0], model.predict(obs, deterministic=True)[0])
    assert not any("VecNormalize" in note for note in policy.notes)
    # VecNormalize gives float32, so an observation of another type rules it out.
    is_ruled_out = case in ("float64", "rewards only", "turned images", "another type", "HER")
    assert ("--vecnormalize" in not_seen(policy)) != is_ruled_out


@pytest.mark.parametrize("cls", [sb3.PPO, sb3.SAC, sbx.TD3])
def test_a_stock_zip_has_no_note(cls):
    path = saved(trained(drift(), cls), "model.zip")
    policy = rebuild.extract(path)
    assert policy.notes == () and "wrappers" in not_seen(policy)
    assert ("--vecnormalize" in not_seen(policy)) == (cls is not sb3.PPO)
    assert "VecNormalize" not in not_seen(rebuild.extract(path, vecnormalize=False))


def test_a_last_observation_far_smaller_than_the_raw_one():
    model = trained(VecNormalize(drift(centre=300.0)))
    path, obs = saved(model, "a/model.zip"), OBS + 295
    doubted("statistics", "far smaller.*--vecnormalize FILE.*--no-vecnormalize", path)
    doubted("statistics", "far smaller", sb3.SAC.load(path))
    assert rebuild.extract(path, vecnormalize=False).notes == ()
    policy = rebuild.extract(path, vecnormalize=saved(model.get_env(), "b/stats.pkl"))
    assert_same(policy.predict(obs)[0], library_action(model, obs))


def test_a_float64_episode_that_ends_far_from_its_start_is_no_sign():
    model = trained(drift(DOUBLE))
    model._last_original_obs = model._last_original_obs + 300
    assert rebuild.extract(saved(model, "model.zip")).notes == ()


@pytest.mark.parametrize(
    ("folder", "given"),
    [
        (".", "run/models/best.zip"),
        (".", "run/models"),
        (".", "run"),
        (".", "run.zip"),
        ("run", "models/best"),
        ("run/models", "best.zip"),
        ("run/models", "."),
        ("run/models/logs", "../best.zip"),
    ],
)
def test_its_own_statistics_one_folder_up_are_named(hidden, folder, given, monkeypatch):
    saved(hidden, "run/models/best.zip"), saved(hidden.get_env(), "run/stats.pkl")
    shutil.make_archive("run", "zip", ".", "run")
    Path(folder).mkdir(exist_ok=True), monkeypatch.chdir(folder)
    with pytest.raises(rebuild.OptionError, match=r"stats\.pkl \(which reproduces") as refusal:
        rebuild.extract(given)
    if given != "run.zip":
        advised = refusal.value.advice.split()[2]
        assert_same(rebuild.extract(given, vecnormalize=advised).predict(OBS)[0], library_action(hidden, OBS))


def test_statistics_with_a_misleading_suffix_or_left_in_git_lfs_are_not_passed_over(hidden):
    saved(hidden.get_env(), "a/vecnorm.pth")
    with pytest.raises(rebuild.OptionError, match=r"vecnorm\.pth \(which reproduces"):
        rebuild.extract(saved(hidden, "a/model.zip"))
    Path("vec_normalize.pkl").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\n")
    with pytest.raises(rebuild.OptionError, match=r"--vecnormalize vec_normalize\.pkl"):
        rebuild.extract(saved(hidden, "model.zip"))
    with pytest.raises(rebuild.CheckpointError, match="git lfs pull"):
        rebuild.extract("model.zip", vecnormalize="vec_normalize.pkl")


def test_statistics_that_were_saved_later_than_the_model_are_named():
    model = trained(VecNormalize(drift()), steps=60, callback=CheckpointCallback(30, "checkpoints"))
    saved(model.get_env(), "stats.pkl")
    with pytest.raises(rebuild.OptionError, match=r"stats\.pkl \(which comes nearest"):
        rebuild.extract("checkpoints/rl_model_30_steps.zip")


@pytest.mark.parametrize("cls", [sb3.SAC, sb3.PPO])
def test_another_runs_statistics_one_folder_up_do_not_stop_it(cls, hidden):
    model = trained(drift(), cls)
    saved(hidden.get_env(), "stats.pkl")
    policy = rebuild.extract(saved(model, "plain/model.zip").resolve())
    assert_same(policy.predict(OBS)[0], model.predict(OBS, deterministic=True)[0])
    assert ["stats.pkl" in note for note in policy.notes] == [True] * (cls is sb3.SAC)


def test_statistics_one_folder_up_that_nothing_can_test(ppo):
    path, statistics = saved(ppo.policy, "models/policy.pth"), saved(ppo.get_env(), "stats.pkl")
    doubted("statistics", r"One folder up.*--vecnormalize \S*stats\.pkl", path)
    assert_same(rebuild.extract(path, vecnormalize=statistics).predict(OBS)[0], library_action(ppo, OBS))
    doubted("statistics", "only 0 observations", path, vecnormalize=saved(VecNormalize(drift()), "new.pkl"))


@pytest.mark.parametrize("name", ["hidden", "ppo"])
def test_among_several_files_the_one_that_reproduces_the_observation_comes_first(name, elsewhere, request):
    model = request.getfixturevalue(name)
    for other in "abcd":
        saved(elsewhere, f"models/{other}.pkl")
    saved(model.get_env(), "z.pkl")
    with pytest.raises(rebuild.OptionError, match=r": z\.pkl \(which reproduces[^)]*\), models.a\.pkl, "):
        rebuild.extract(saved(model, "models/model.zip"))


@pytest.mark.parametrize("name", ["hidden", "ppo"])
@pytest.mark.parametrize("is_reset", [False, True])
def test_statistics_that_were_never_updated_are_refused(name, is_reset, request):
    fresh = VecNormalize(drift(), training=False)
    if is_reset:
        fresh.reset()
    path = saved(request.getfixturevalue(name), "model.zip")
    with pytest.raises(rebuild.OptionError, match=r"fresh\.pkl .* never updated"):
        rebuild.extract(path, vecnormalize=saved(fresh, "fresh.pkl"))
    with pytest.raises(rebuild.OptionError, match="never updated"):
        rebuild.extract(type(request.getfixturevalue(name)).load(path, fresh))


@pytest.mark.parametrize("cls", [sb3.SAC, sb3.PPO])
def test_training_can_run_under_frozen_statistics(cls):
    model = trained(VecNormalize(drift(), training=False, clip_obs=5.0), cls)
    path, statistics = saved(model, "model.zip"), saved(model.get_env(), "stats.pkl")
    model.get_env().reset()
    for policy in (rebuild.extract(path, vecnormalize=statistics), rebuild.extract(model)):
        assert_same(policy.predict(OBS)[0], library_action(model, OBS))


def test_statistics_of_rewards_are_refused_for_a_model_that_shows_normalised_observations():
    path = saved(trained(VecNormalize(drift(NARROW))), "model.zip")
    with pytest.raises(rebuild.OptionError, match="norm_obs off"):
        rebuild.extract(path, vecnormalize=saved(VecNormalize(drift(NARROW), norm_obs=False), "rewards.pkl"))


def test_frames_that_were_stacked_after_normalising():
    own, other = VecNormalize(drift()), VecNormalize(VecFrameStack(drift(), 2))
    path = saved(trained(VecFrameStack(own, 2), sb3.PPO), "model.zip")
    other.reset(), saved(own, "own.pkl"), saved(other, "other.pkl")
    with pytest.raises(rebuild.OptionError, match=r"shape is \[6\], and the raw observation .* \[3\]"):
        rebuild.extract(path, vecnormalize="other.pkl")
    with pytest.raises(
        rebuild.OptionError, match=r"Nearby: own\.pkl \(which reproduces.*\n.*normalise each frame"
    ):
        rebuild.extract(path)


@pytest.mark.parametrize("name", ["hidden", "ppo"])
@pytest.mark.parametrize("trust_code", [False, True])
def test_another_runs_statistics_are_refused(name, trust_code, elsewhere, request):
    model = request.getfixturevalue(name)
    path, other = saved(model, "run/model.zip"), saved(elsewhere, "other/stats.pkl")
    options = {"vecnormalize": other, "trust_code": trust_code}
    doubted("statistics", "misses the model's last observation", path, **options)
    own = saved(model.get_env(), "run/own.pkl")
    accepted = doubted(
        "statistics", r"own\.pkl, near the model.*--vecnormalize run.own\.pkl", path, **options
    )
    assert_same(accepted.predict(OBS)[0], model.predict(elsewhere.normalize_obs(OBS), deterministic=True)[0])
    policy = rebuild.extract(path, vecnormalize=own, trust_code=trust_code)
    assert_same(policy.predict(OBS)[0], library_action(model, OBS))
    assert policy.notes == () and "VecNormalize" not in not_seen(policy)


def test_a_copy_of_the_right_statistics_that_ran_on_is_cleared_by_the_original(ppo):
    path, own = saved(ppo, "run/model.zip"), saved(ppo.get_env(), "run/own.pkl")
    evaluated = VecNormalize.load(own, drift(centre=9.0))
    evaluated.training = False
    evaluated.reset()
    for source, statistics in [(path, saved(evaluated, "eval/stats.pkl")), (ppo, evaluated)]:
        assert_same(
            rebuild.extract(source, vecnormalize=statistics).predict(OBS)[0], library_action(ppo, OBS)
        )
    own.unlink()
    doubted(
        "statistics", "ran on before they were saved.*evaluate_policy", path, vecnormalize="eval/stats.pkl"
    )


def test_another_runs_statistics_for_one_frame(elsewhere):
    path = saved(trained(VecFrameStack(VecNormalize(drift()), 2), sb3.PPO), "run/model.zip")
    options = {"vecnormalize": saved(elsewhere, "other.pkl"), "frame_stack": 2, "stacked_by": "VecFrameStack"}
    doubted("statistics", "misses the model's last observation", path, **options)


@pytest.mark.parametrize(("cls", "words"), [(sb3.PPO, "last trained without"), (sb3.SAC, "misses the")])
def test_statistics_for_a_model_that_had_none(cls, words, hidden):
    model, statistics = trained(drift(), cls), saved(hidden.get_env(), "other/stats.pkl")
    path = saved(model, "run/model.zip")
    doubted("statistics", words, path, vecnormalize=statistics)
    doubted("statistics", "does not normalise as the environment does", model, vecnormalize=statistics)
    rewards = saved(VecNormalize(drift(), norm_obs=False), "other/rewards.pkl")
    for choice in (False, rewards):
        policy = rebuild.extract(path, vecnormalize=choice)
        assert_same(policy.predict(OBS)[0], model.predict(OBS, deterministic=True)[0])


def test_statistics_that_saw_far_fewer_steps():
    (barely := VecNormalize(drift(envs=2))).reset()
    path = saved(trained(VecNormalize(drift()), sb3.A2C, 24), "model.zip")
    doubted("statistics", "has seen only 2 .* 24 steps", path, vecnormalize=saved(barely, "barely.pkl"))
    doubted("statistics", "has seen only 2 ", sb3.A2C.load(path, barely))


@pytest.mark.parametrize("cls", [sb3.A2C, sb3.SAC])
def test_statistics_that_a_callback_saved_are_a_step_ahead_and_right(cls):
    trained(VecNormalize(drift(length=5)), cls, 16, CheckpointCallback(4, "steps", save_vecnormalize=True))
    for step in (4, 8, 12, 16):
        path, statistics = f"steps/rl_model_{step}_steps.zip", f"steps/rl_model_vecnormalize_{step}_steps.pkl"
        assert rebuild.extract(path, vecnormalize=statistics).notes == ()
        assert len(rebuild.extract(path).notes) == 1


@pytest.mark.parametrize(("name", "own"), [("a_8_steps", "a_vecnormalize_8_steps"), ("best_model", "best")])
def test_later_statistics_are_refused_beside_those_of_the_models_own_step(name, own):
    model = trained(
        VecNormalize(drift(length=4)), sb3.A2C, 15, CheckpointCallback(8, "steps", "a", False, True)
    )
    final, path = saved(model.get_env(), "final/stats.pkl"), f"steps/{name}.zip"
    Path("steps/a_8_steps.zip").rename(path)
    Path("steps/a_vecnormalize_8_steps.pkl").rename(f"steps/{own}.pkl")
    doubted("statistics", rf"same step.*--vecnormalize steps.{own}\.pkl", path, vecnormalize=final)
    policy = rebuild.extract(path, vecnormalize=f"steps/{own}.pkl")
    expected = sb3.A2C.load(path, VecNormalize.load(f"steps/{own}.pkl", drift()))
    assert_same(policy.predict(OBS)[0], library_action(expected, OBS))


def test_ars_keeps_no_last_observation_to_miss():
    ars = contrib.ARS("LinearPolicy", env := VecNormalize(drift(length=5)), n_delta=2).learn(10)
    assert rebuild.extract(saved(ars, "ars.zip"), vecnormalize=saved(env, "ars.pkl")).notes == ()


@pytest.mark.parametrize(
    ("model", "statistics"),
    [("Env-v0.zip", "Env-v0/vecnormalize.pkl"), ("run_8_steps.zip", "run_vecnormalize_8_steps.pkl")],
)
def test_statistics_that_are_found_by_their_name_are_checked_too(model, statistics, hidden, elsewhere):
    saved(elsewhere, statistics)
    doubted("statistics", "misses the model's last observation", saved(hidden, model))


def test_stacking_that_the_space_speaks_against():
    env = VecFrameStack(DummyVecEnv([lambda: gym.make("Pendulum-v1")]), 4)
    path = saved(make_model(sb3.A2C, "MlpPolicy", env), "model.zip")
    for count, way in [(4, "newest-first"), (4, "FrameStackObservation"), (3, "VecFrameStack")]:
        doubted(
            "inputs",
            "pass --frame-stack 4 --stacked-by VecFrameStack",
            path,
            frame_stack=count,
            stacked_by=way,
        )
    assert rebuild.extract(path, frame_stack=4, stacked_by="vecframestack").notes == ()
    assert "size of one frame" in rebuild.extract(path, frame_stack=2, stacked_by="VecFrameStack").notes[0]


@pytest.mark.parametrize("kind", [tuple, set, dict.fromkeys])
def test_any_collection_of_keys(kind):
    model = trained(VecNormalize(drift(GOAL), norm_obs_keys=kind(["far"])), sb3.A2C)
    policy = rebuild.extract(saved(model, "model.zip"), vecnormalize=saved(model.get_env(), "stats.pkl"))
    assert_same(policy.predict(observations(GOAL))[0], library_action(model, observations(GOAL)))


def test_a_loaded_off_policy_model_is_held_to_its_zip():
    path = saved(trained(VecNormalize(drift(NARROW))), "model.zip")
    with pytest.raises(rebuild.OptionError, match="trained under VecNormalize"):
        rebuild.extract(sb3.SAC.load(path))
    assert "vecnormalize=" in not_seen(rebuild.extract(sb3.SAC.load(path, drift(NARROW))))
    doubted("statistics", "looks normalised", sb3.SAC.load(path, drift(NARROW), force_reset=False))
    policy = rebuild.extract(trained(drift(NARROW)))
    assert (policy.notes, not_seen(policy)) == ((), "")


CONFIG = yaml.dump(collections.OrderedDict(frame_stack=4, n_timesteps=8, normalize=True, policy="MlpPolicy"))


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(length=st.integers(0, len(CONFIG)))
def test_an_rl_zoo_config_that_is_cut_short_is_never_passed_over(hidden, tmp_path_factory, length):
    path = saved(hidden, tmp_path_factory.mktemp("run") / "Env-v0.zip")
    path.with_suffix("").mkdir()
    (path.with_suffix("") / "config.yml").write_text(CONFIG[:length])
    with pytest.raises(
        rebuild.OptionError, match=r"trained under VecNormalize|Env-v0/config\.yml is damaged"
    ):
        rebuild.extract(path)


@pytest.mark.parametrize("text", ["", "a: [", "normalize: true", "- 1"])
def test_a_config_beside_the_model_is_rl_zoos_only_if_something_says_so(hidden, text):
    path = saved(hidden, "model.zip")
    Path("config.yml").write_text(text)
    assert "config.yml" not in str(rebuild.extract(path).notes)
    Path("args.yml").touch()
    doubted("config", r"config\.yml is damaged", path, vecnormalize=False)
