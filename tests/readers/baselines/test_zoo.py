"""What RL Zoo's config.yml says of wrappers, in each spelling that RL Zoo takes."""

import collections

import numpy as np
import pytest
import stable_baselines3 as sb3
import yaml
from gymnasium import wrappers
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3.common import vec_env

import rebuild
from tests.support.baselines import BOUNDS, VECTOR, doubted, make_env, make_model, not_seen
from tests.support.episodes import assert_plays_alike, copies

RESCALE = "gymnasium.wrappers.RescaleAction"
UNIT = {"min_action": -1.0, "max_action": 1.0}


@pytest.fixture(scope="module")
def model():
    env = copies(VECTOR, BOUNDS, lambda env: wrappers.RescaleAction(env, np.float32(-1), np.float32(1)))
    return make_model(sb3.TD3, "MlpPolicy", env, policy_kwargs={"net_arch": [4]})


@pytest.fixture
def run(model, tmp_path):
    """Writes the config as RL Zoo does, and gives the model's path."""
    model.save(tmp_path / "Env-v1.zip")
    (tmp_path / "Env-v1").mkdir()

    def with_config(**settings):
        config = collections.OrderedDict(
            sorted((settings | {"n_timesteps": 8, "policy": "MlpPolicy"}).items())
        )
        (tmp_path / "Env-v1/config.yml").write_text(yaml.dump(config))
        return tmp_path / "Env-v1.zip"

    return with_config


@pytest.mark.parametrize("key", ["env_wrapper", "vec_env_wrapper"])
@pytest.mark.parametrize(
    "entry",
    [
        RESCALE,
        [RESCALE],
        {RESCALE: UNIT},
        ["sb3_contrib.common.wrappers.TimeFeatureWrapper", {RESCALE: UNIT}],
        wrappers.RescaleAction,
        [TimeFeatureWrapper, {wrappers.RescaleAction: {"min_action": np.float32([-1]), "max_action": 1}}],
        [collections.OrderedDict({RESCALE: UNIT})],
    ],
)
def test_a_wrapper_that_keeps_every_size_is_refused(run, key, entry):
    doubted("wrappers", "RescaleAction", run(**{key: entry}))


@pytest.mark.parametrize(
    "entry",
    [
        "mine.TimeFeatureWrapper",
        "mine.TimeLimit",
        "rl_zoo3.wrappers.FrameSkip",
        "gym.wrappers.NormalizeObservation",
        [5],
    ],
)
def test_only_the_libraries_own_names_are_known(run, entry):
    doubted("wrappers", "may change observations or actions", run(env_wrapper=entry))


def test_the_advice_gives_the_action_of_training(run, model):
    path, env = run(env_wrapper={RESCALE: UNIT}), model.get_env()
    loaded = sb3.TD3.load(path, env)
    assert_plays_alike(rebuild.extract(loaded, env=loaded.get_env()), model, env)
    scaling = {
        "action_scale": (BOUNDS.high - BOUNDS.low) / 2,
        "action_offset": (BOUNDS.high + BOUNDS.low) / 2,
    }
    assert_plays_alike(doubted("wrappers", "RescaleAction", path, **scaling), model, env)


def test_wrappers_that_change_the_size_are_notes(run):
    entries = [TimeFeatureWrapper, {"rl_zoo3.wrappers.HistoryWrapper": {"horizon": 2}}]
    time, history, frames = rebuild.extract(run(env_wrapper=entries, frame_stack=4)).notes
    assert "TimeFeatureWrapper" in time and "HistoryWrapper with {'horizon': 2}" in history
    assert "--frame-stack 4" in frames


@pytest.mark.parametrize(
    "settings",
    [
        {"env_wrapper": None, "frame_stack": 1},
        {"env_wrapper": [{"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 9}}]},
        {"env_wrapper": "utils.wrappers.DoneOnSuccessWrapper", "vec_env_wrapper": vec_env.VecMonitor},
    ],
)
def test_wrappers_that_change_nothing_stay_quiet(run, settings):
    policy = rebuild.extract(run(**settings))
    assert policy.notes == () and "VecNormalize" not in not_seen(policy)


def test_vecnormalize_among_the_wrappers(run, tmp_path):
    path = run(vec_env_wrapper=vec_env.VecNormalize)
    with pytest.raises(rebuild.OptionError, match="trained under VecNormalize"):
        rebuild.extract(path)
    make_env(clip_obs=2).save(tmp_path / "Env-v1/vecnormalize.pkl")
    assert "VecNormalize" in rebuild.extract(path).describe()["built_in"][0]
    doubted("wrappers", "VecNormalize", run(vec_env_wrapper=vec_env.VecNormalize, normalize=True))


def test_flags_that_contradict_frame_stack(run):
    path = run(frame_stack=5)
    doubted("config", "Pass --frame-stack 5 --stacked-by Vec", path, frame_stack=5, stacked_by="newest-first")
    assert rebuild.extract(path, frame_stack=5, stacked_by="VecFrameStack").notes == ()
