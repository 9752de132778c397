"""Runs that hold only an export of their network."""

import shutil

import numpy as np
import onnxruntime
import pytest

import rebuild
from tests.support.controllers import ISAAC_LAB, MJLAB, WRITTEN, Robot
from tests.support.robots import assert_close, doubted, dump, sample


@pytest.fixture
def run(tmp_path):
    return Robot(ISAAC_LAB, tmp_path)


def outputs(path, obs):
    session = onnxruntime.InferenceSession(path)
    return np.concatenate([session.run(None, {session.get_inputs()[0].name: row[None]})[0] for row in obs])


@pytest.mark.parametrize("given", [".", "exported", "exported/policy.onnx"])
def test_it_gets_the_clip_of_its_run(run, given):
    shutil.copy(run.folder / "case.json", run.checkpoint.with_suffix(".pt"))
    policy, raw = rebuild.extract(run.folder / given), outputs(run.checkpoint, obs := sample(135))
    assert np.abs(raw).max() > 1
    assert_close(policy.predict(obs)[0], raw.clip(-1, 1))
    notes = " ".join(policy.notes)
    assert "clip_actions 1" in notes
    assert "give the run's env.yaml to --controller" in notes


def test_a_copy_outside_the_run_is_read_as_it_is(run, tmp_path):
    (tmp_path / "env.yaml").write_text("name: a conda environment")
    policy = rebuild.extract(shutil.copy(run.checkpoint, tmp_path))
    assert_close(policy.predict(obs := sample(135))[0], outputs(run.checkpoint, obs))
    assert not policy.notes
    assert policy.describe()["controller"] is None


def test_the_clips_lie_between_the_head_and_the_scale_and_verify_follows_them(run, cli):
    run.set("clip_actions", 0.5).replace(run.env, "seed: null", "normalization: {clip_observations: 1}")
    policy = rebuild.extract(run.checkpoint, head="tanh", action_scale=3, accept="wrappers")
    raw = outputs(run.checkpoint, (obs := sample(135)).clip(-1, 1))
    assert_close(policy.predict(obs)[0], 3 * np.tanh(raw).clip(-0.5, 0.5))
    policy.save("bundle")
    assert cli("verify", "bundle", "--against", run.checkpoint)[0] == 0


def test_mjlab_keeps_its_export_beside_params(tmp_path):
    notes = " ".join(rebuild.extract(Robot(MJLAB, tmp_path).folder).notes)
    assert "go1.onnx was read" in notes
    assert "The stiffness, in the motors' order: [15.89524," in notes
    assert "metadata" not in notes


def test_several_exports(run):
    other = shutil.copy(run.checkpoint, run.checkpoint.with_name("encoder.onnx"))
    with pytest.raises(rebuild.OptionError, match=r"several exports: encoder\.onnx, policy\.onnx"):
        rebuild.extract(run.folder)
    doubted("wrappers", "one of several exports", other)
    assert not rebuild.extract(run.checkpoint).describe()["accepted"]


@pytest.mark.parametrize(
    "damage", [lambda text: "a: [", lambda text: text[:8], lambda text: text[: text.index("clip_actions")]]
)
def test_an_agent_yaml_that_lost_its_clip(run, damage):
    run.config.write_text(damage(run.config.read_text()))
    doubted("config", "agent.yaml", run.checkpoint)
    doubted("config", "agent.yaml", run.checkpoint, controller=run.controller)


def test_a_record_without_agent_yaml_says_what_it_cannot_see(run):
    run.config.unlink()
    assert "the run's clip_actions" in run.extract().describe()["not_seen"]


def test_the_scaling_of_rl_games_is_doubted(run):
    dump(run.config, {"params": {"env": {"clip_actions": 3, "clip_observations": 5}}})
    doubted("wrappers", "multiplies it by 3", run.checkpoint)


def test_a_written_controller_gets_the_clip_of_the_run(tmp_path):
    run = Robot(WRITTEN, tmp_path)
    dump(run.config, {"num_steps_per_env": 4, "clip_actions": 1.2})
    run.check(run.replace(run.controller, "clip_action: 1.2\n", "").extract())


@pytest.mark.parametrize("layout", ["linked folder", "linked file", "renamed"])
def test_the_run_is_found_through_links_and_other_names(run, tmp_path, layout):
    path, holder = run.checkpoint, run.checkpoint.parent
    if layout == "linked folder":
        holder.symlink_to(holder.rename(tmp_path / "elsewhere"))
    elif layout == "linked file":
        (path := tmp_path / "latest.onnx").symlink_to(run.checkpoint)
    else:
        path = holder.rename(holder.with_name("step_300")) / path.name
    assert np.abs(rebuild.extract(path).predict(sample(135))[0]).max() == 1


def test_trusted_code_gets_the_clip_too(tmp_path):
    run = Robot(WRITTEN, tmp_path)
    dump(run.config, {"num_steps_per_env": 4, "clip_actions": 0.01})
    policy = rebuild.extract(run.checkpoint, trust_code=True, obs_shape=[23])
    assert np.abs(policy.predict(sample(23))[0]).max() == np.float32(0.01)


def test_scores_are_not_clipped(run):
    action = rebuild.extract(run.checkpoint, head="argmax").predict(obs := sample(135))[0]
    assert action.tolist() == outputs(run.checkpoint, obs).argmax(1).tolist()


def test_a_zip_of_such_a_run_is_to_be_unpacked(run, tmp_path):
    with pytest.raises(rebuild.CheckpointError, match=r"unpacked: exported/policy\.onnx"):
        rebuild.extract(shutil.make_archive(tmp_path / "run", "zip", tmp_path, "run"))


def test_a_clip_that_the_file_has_already_is_not_added_again(run):
    assert (
        "clipping of the action at 1"
        not in rebuild.extract(run.checkpoint, head="tanh").describe()["built_in"]
    )
