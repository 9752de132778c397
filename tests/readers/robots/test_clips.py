"""The clips that a task applies itself, beside those of the library's wrapper."""

import pickle

import numpy as np
import pytest

from tests.support.robots import assert_close, doubted, dump

GENESIS = "rsl_rl-2.2.4"


def change_cfgs(run, env=(), observation=()):
    parts = pickle.loads((path := run.folder / "cfgs.pkl").read_bytes())
    parts[0] |= dict(env)
    parts[1] |= dict(observation)
    path.write_bytes(pickle.dumps(parts))
    return parts


def test_genesis_clips_the_action_before_any_scaling(case):
    run = case(GENESIS)
    parts = change_cfgs(run, {"clip_actions": np.float32(0.25)})
    assert np.abs(run.recorded["action"]).max() > 0.25
    run.recorded["action"] = run.recorded["action"].clip(-0.25, 0.25)
    run.check(run.extract())
    run.check(run.extract(config=dump(run.folder / "train.yaml", parts[-1])))
    run.recorded["action"] = run.recorded["action"] * 3 + 1
    run.check(run.extract(action_scale=3, action_offset=1))


@pytest.mark.parametrize(
    "arrange", [lambda parts: parts[::-1], lambda parts: {"env_cfg": parts[0], "train_cfg": parts[-1]}]
)
def test_genesis_configs_that_a_script_arranged_otherwise(case, arrange):
    run = case(GENESIS)
    parts = change_cfgs(run, {"clip_actions": 0.25})
    (run.folder / "cfgs.pkl").write_bytes(pickle.dumps(arrange(parts)))
    run.recorded["action"] = run.recorded["action"].clip(-0.25, 0.25)
    run.check(run.extract())
    run.check(run.extract(config=dump(run.folder / "train.yaml", parts[-1])))


def test_genesis_clips_the_observation(case):
    run = case(GENESIS)
    wanted = run.extract().predict((obs := run.recorded["obs"]).clip(-0.5, 0.5))[0]
    change_cfgs(run, observation={"clip_observations": 0.5})
    assert_close(run.extract().predict(obs)[0], wanted)


def test_a_damaged_cfgs_pkl_beside_a_given_config(case):
    run = case(GENESIS)
    given = dump(run.folder / "train.yaml", change_cfgs(run)[-1])
    (run.folder / "cfgs.pkl").write_bytes(b"\x80\x04]")
    run.check(doubted("config", "cfgs.pkl is damaged", run.folder, config=given))


@pytest.mark.parametrize("name", ["rsl_rl-2.3.3-student", "rl_games-1.6.1-clip", "skrl-1.4.3-separate"])
def test_a_task_that_follows_legged_gym(case, name):
    run = case(name)
    wanted = run.extract().predict((obs := run.recorded["obs"]).clip(-0.5, 0.5))[0].clip(-0.1, 0.1)
    clips = {"clip_observations": 0.5, "clip_actions": 0.1}
    path = dump(run.folder / "params" / "env.yaml", {"normalization": clips})
    assert_close(run.extract().predict(obs)[0], wanted)
    path.write_text(path.read_text() + "a: [")
    run.check(doubted("config", "env.yaml is damaged", run.folder))


@pytest.mark.parametrize("setting", [{"clip_actions": [1, 2, 1, 2]}, {"action_clip": 3}, {"clip_obs": 5.0}])
def test_a_clip_that_only_the_tasks_code_explains(case, setting):
    run = case(GENESIS)
    change_cfgs(run, setting)
    run.check(doubted("wrappers", f"{min(setting)} in cfgs.pkl", run.folder))


def test_such_a_clip_in_isaac_labs_files(case):
    run = case("rsl_rl-4")
    dump(run.folder / "params" / "env.yaml", {"observation_space": 9, "clip_actions": 1.0, "clip_obs": None})
    doubted("wrappers", "clip_actions in env.yaml", run.folder)
    (run.folder / "params" / "env.yaml").unlink()
    doubted("wrappers", "clip_observations in agent.yaml", run.set("clip_observations", 5).folder)


def test_an_action_terms_clip_comes_after_the_scaling(case):
    run = case("rsl_rl-4")
    path = run.folder / "params" / "env.yaml"
    before, actions = path.read_text().split("\nactions:")
    whole = f"{before}\nactions:" + actions.replace("clip: null", "clip: {.*: [-1, 1]}")
    path.write_text(whole)
    run.check(policy := run.extract())
    assert not any("--action-scale" in note for note in policy.notes)
    doubted("wrappers", "term joint_pos after its scale", run.folder, action_scale=0.25)
    for text in ("a: [", before, whole.partition("    clip: {")[0]):
        path.write_text(text)
        doubted("config", "whether the scaled action was clipped", run.folder, action_scale=0.25)


@pytest.mark.parametrize(
    "name", ["rl_games-1.6.1-clip", "rl_games-1.6.1-lstm", "rsl_rl-2.3.3-lstm", "skrl-1.4.3-sep"]
)
def test_a_run_agrees_with_its_own_clips_under_a_controller(case, name):
    run = case(name)
    plain = run.extract()
    joints = [f"j{index}" for index in range(run.recorded["action"].shape[1])]
    keys = {"from": "params/env.yaml", "joints": joints, "default_pose": 0, "stiffness": 1, "damping": 1}
    keys |= {"observation": [{"input": "x"}], "action": {"scale": 1}}
    policy = run.extract(controller=dump(run.folder / "controller.yaml", keys))
    obs = run.recorded["obs"]
    assert_close(policy.predict({"x": obs})[0], plain.predict(obs)[0])
