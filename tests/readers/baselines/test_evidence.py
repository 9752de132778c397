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
from tests.support.baselines import BOUNDS, Noise, assert_same, library_action, make_model, observations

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
    assert "cannot show whether VecNormalize was used" in policy.notes[0]


def test_a_last_observation_far_smaller_than_the_raw_one_is_noted():
    policy = rebuild.extract(saved(trained(VecNormalize(drift(centre=300.0))), "model.zip"))
    assert "far smaller" in policy.notes[0]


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
def test_another_runs_statistics_one_folder_up_are_only_noted(cls, hidden):
    model = trained(drift(), cls)
    saved(hidden.get_env(), "stats.pkl")
    Path("broken.pkl").write_bytes(Path("stats.pkl").read_bytes()[:300])
    policy = rebuild.extract(saved(model, "plain/model.zip").resolve())
    assert_same(policy.predict(OBS)[0], model.predict(OBS, deterministic=True)[0])
    assert "One folder up" in policy.notes[0] and " stats.pkl" in policy.notes[0]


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
    with pytest.raises(rebuild.OptionError, match=r"Nearby: own\.pkl\.\n.*normalise each frame"):
        rebuild.extract(path)


def test_doubtful_statistics_are_noted(hidden, elsewhere):
    notes = rebuild.extract(saved(hidden, "model.zip"), vecnormalize=saved(elsewhere, "other.pkl")).notes
    assert "misses the model's last observation" in notes[0]
    (barely := VecNormalize(drift())).reset()
    path = saved(trained(VecNormalize(drift()), sb3.A2C, 16), "model.zip")
    assert "has seen only 1 " in rebuild.extract(path, vecnormalize=saved(barely, "barely.pkl")).notes[0]


def test_another_runs_statistics_are_noted_for_an_on_policy_model():
    own, other = VecNormalize(drift()), VecNormalize(drift(length=5))
    model = trained(own, sb3.A2C, 20, CheckpointCallback(10, "steps", save_vecnormalize=True))
    path = saved(model, "model.zip")
    trained(other, sb3.A2C, 20)

    def first_note(model, statistics):
        return rebuild.extract(model, vecnormalize=statistics).notes[0]

    assert "misses the model's last observation" in first_note(path, saved(other, "other.pkl"))
    assert "VecNormalize" not in first_note(path, saved(own, "own.pkl"))
    assert "own.pkl, beside the model, reproduces" in first_note(path, "other.pkl")
    pair = "steps/rl_model_10_steps.zip", "steps/rl_model_vecnormalize_10_steps.pkl"
    assert "VecNormalize" not in first_note(*pair)
    ars = contrib.ARS("LinearPolicy", env := VecNormalize(drift(length=5)), n_delta=2).learn(10)
    assert "VecNormalize" not in first_note(saved(ars, "steps/ars.zip"), saved(env, "steps/ars.pkl"))


@pytest.mark.parametrize(
    ("count", "way", "is_noted"),
    [(4, "vecframestack", False), (2, "VecFrameStack", True), (4, "newest-first", True)],
)
def test_stacking_that_the_space_speaks_against_is_noted(count, way, is_noted):
    env = VecFrameStack(DummyVecEnv([lambda: gym.make("Pendulum-v1")]), 4)
    path = saved(make_model(sb3.A2C, "MlpPolicy", env), "model.zip")
    note = rebuild.extract(path, frame_stack=count, stacked_by=way).notes[0]
    assert ("looks like --frame-stack 4 --stacked-by VecFrameStack" in note) == is_noted


@pytest.mark.parametrize("kind", [tuple, set, dict.fromkeys])
def test_any_collection_of_keys(kind):
    model = trained(VecNormalize(drift(GOAL), norm_obs_keys=kind(["far"])), sb3.A2C)
    policy = rebuild.extract(saved(model, "model.zip"), vecnormalize=saved(model.get_env(), "stats.pkl"))
    assert_same(policy.predict(observations(GOAL))[0], library_action(model, observations(GOAL)))


def test_a_loaded_off_policy_model_is_held_to_its_zip():
    path = saved(trained(VecNormalize(drift(NARROW))), "model.zip")
    with pytest.raises(rebuild.OptionError, match="trained under VecNormalize"):
        rebuild.extract(sb3.SAC.load(path))
    assert "cannot show" in rebuild.extract(sb3.SAC.load(path, drift(NARROW))).notes[0]
    assert (
        "looks normalised" in rebuild.extract(sb3.SAC.load(path, drift(NARROW), force_reset=False)).notes[0]
    )
    assert "VecNormalize" not in str(rebuild.extract(trained(drift(NARROW))).notes)


CONFIG = yaml.dump(collections.OrderedDict(frame_stack=4, n_timesteps=8, normalize=True, policy="MlpPolicy"))


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(length=st.integers(0, len(CONFIG)))
def test_an_rl_zoo_config_that_is_cut_short_is_never_passed_over(hidden, tmp_path_factory, length):
    path = saved(hidden, tmp_path_factory.mktemp("run") / "Env-v0.zip")
    path.with_suffix("").mkdir()
    (path.with_suffix("") / "config.yml").write_text(CONFIG[:length])
    try:
        outcome = " ".join(rebuild.extract(path).notes)
    except rebuild.OptionError as error:
        outcome = error.problem
    assert "trained under VecNormalize" in outcome or "Env-v0/config.yml is damaged" in outcome


@pytest.mark.parametrize("text", ["", "a: [", "normalize: true", "- 1"])
def test_a_config_beside_the_model_is_rl_zoos_only_if_something_says_so(hidden, text):
    path = saved(hidden, "model.zip")
    Path("config.yml").write_text(text)
    assert "config.yml" not in str(rebuild.extract(path).notes)
    Path("args.yml").touch()
    assert "config.yml is damaged" in str(rebuild.extract(path, vecnormalize=False).notes)
