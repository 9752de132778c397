"""Checkpoints as Ray wrote them, wherever and however users keep them."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rebuild
from tests.support.rllib import CONSTRUCTOR, FIXTURES, INBOUND, MODULE, POLICY, Case

ACCEPTED = sorted(path.stem for path in FIXTURES.glob("*.zip") if "custom" not in path.stem)


@pytest.mark.parametrize("name", ACCEPTED)
def test_gives_the_recorded_actions(case, name):
    recorded = case(name)
    recorded.check(recorded.extract(module="right" if "multi-agent" in name else None))


@pytest.mark.parametrize(
    "name", ["dqn-dueling", "dqn-distributional", "v2-9-dqn-dueling", "v2-9-ppo-discrete"]
)
def test_the_best_score_is_the_recorded_action(case, name):
    recorded = case(name)
    outputs = recorded.extract(outputs="action,scores").run(recorded.obs)
    assert list(outputs) == ["action", "scores"]
    np.testing.assert_array_equal(outputs["scores"].argmax(1), recorded.action)


@pytest.mark.parametrize(
    ("name", "bias"),
    [("dqn-dueling", "vf.net.mlp.2.bias"), ("v2-9-dqn-dueling", "value_module.V._model.0.bias")],
)
def test_scores_are_whole_q_values(case, name, bias):
    recorded = case(name)
    before = recorded.extract(outputs="scores").run(recorded.obs)["scores"]
    with recorded.weights() as weights:
        weights[bias] = weights[bias] + 3
        advantages = "af.net.mlp.2.bias" if name == "dqn-dueling" else "advantage_module.A._model.0.bias"
        weights[advantages] = weights[advantages] + 5  # Centring takes this out again.
    after = recorded.extract(outputs="scores").run(recorded.obs)["scores"]
    np.testing.assert_allclose(after, before + 3, atol=1e-5)


@pytest.mark.parametrize("name", ["ppo-mean-std-filter", "sac", "v2-9-sac", "v2-9-ppo-mean-std-filter"])
def test_a_stock_checkpoint_gets_no_note(case, name):
    policy = case(name).extract()
    assert not policy.notes and "environment wrappers" in policy.describe()["not_seen"]


def test_the_new_sac_acts_as_the_user_chooses(case):
    recorded = case("sac")
    with pytest.raises(rebuild.OptionError, match=r"(?s)applies no tanh.*--act-as training"):
        rebuild.extract(recorded.path)
    trained = recorded.extract(act_as="training")
    space = trained.describe()["outputs"][0]["space"]
    low, high = np.array(space["low"]), np.array(space["high"])
    # Where Ray did not clip its action, that shows the mean, of which training took the tanh.
    is_inside = (recorded.action > low + 1e-4) & (recorded.action < high - 1e-4)
    mean = 2 * (recorded.action - low) / (high - low) - 1
    expected = low + (np.tanh(mean) + 1) / 2 * (high - low)
    assert np.abs(expected - recorded.action)[is_inside].max() > 0.1
    np.testing.assert_allclose(recorded.actions(trained)[is_inside], expected[is_inside], rtol=0, atol=2e-5)
    assert trained.describe()["acts_as"] == "training"


@pytest.mark.parametrize("name", ["v2-9-sac", "ppo-mean-std-filter"])
def test_no_choice_is_taken_where_training_and_inference_agree(case, name):
    with pytest.raises(rebuild.OptionError, match="--act-as does not apply"):
        case(name).extract(act_as="training")


@pytest.mark.parametrize(
    ("name", "file", "steps"),
    [
        ("ppo-mean-std-filter", "env_runner/state.pkl", "num_env_steps_sampled_lifetime"),
        ("v2-9-ppo-mean-std-filter", POLICY, "global_timestep"),
    ],
)
def test_a_filter_that_missed_the_training_is_doubted(case, name, file, steps):
    recorded = case(name)
    with recorded.editing(file) as saved:
        saved[steps] = 1_000_000
    with pytest.raises(rebuild.OptionError, match=r"(?s)took 1,000,000 steps.*--accept statistics"):
        recorded.extract()
    recorded.check(recorded.extract(accept="statistics"))


def test_quirks_are_noted(case):
    assert any("leave their bounds" in note for note in case("ppo-half-open-bounds").extract().notes)


def test_provenance_and_a_newer_ray(case):
    recorded = case("appo-multidiscrete")
    origin = recorded.extract().describe()["provenance"]
    assert origin == {"library": "RLlib", "algorithm": "APPO", "versions": {"ray": "2.61.0"}}
    (recorded.path / "rllib_checkpoint.json").write_text(json.dumps({"ray_version": "2.100.0"}))
    assert any("2.100.0 is read by the rules of" in note for note in recorded.extract().notes)
    (recorded.path / "rllib_checkpoint.json").write_text(json.dumps({"ray_version": "2.38.0"}))
    with pytest.raises(rebuild.UnsupportedError, match=r"Ray 2\.38\.0 is not supported"):
        recorded.extract()


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("ppo-mean-std-filter", "rllib_checkpoint.json"),
        ("ppo-mean-std-filter", "learner_group"),
        ("ppo-mean-std-filter", MODULE),
        ("ppo-mean-std-filter", f"{MODULE}module_state.pkl"),
        ("ppo-mean-std-filter", f"{INBOUND}MeanStdFilter"),
        ("v2-9-ppo-mean-std-filter", "policies"),
        ("v2-9-ppo-mean-std-filter", POLICY),
        ("v2-9-ppo-mean-std-filter", "algorithm_state.pkl"),
        ("v2-9-ppo-mean-std-filter", ".."),
    ],
)
def test_a_part_stands_for_its_checkpoint(case, name, part):
    recorded = case(name)
    assert rebuild.extract(recorded.path / part).describe() == recorded.extract().describe()


@pytest.mark.parametrize("name", ["ppo-msgpack-filter", "v2-9-sac"])
@pytest.mark.parametrize("enclosed", [False, True])
def test_a_zip_reads_like_its_folder(case, tmp_path, name, enclosed):
    recorded = case(name)
    packed = shutil.make_archive(
        tmp_path / "packed", "zip", recorded.path.parent if enclosed else recorded.path
    )
    assert rebuild.extract(packed).describe() == recorded.extract().describe()


def test_a_tune_trial_gives_its_last_checkpoint(case, tmp_path):
    trial = tmp_path / "experiment" / "PPO_a"
    last = case("v2-9-sac")
    shutil.copytree(case("sac").path, trial / "checkpoint_9")
    shutil.copytree(last.path, trial / "checkpoint_000010")
    (trial / "params.json").write_text("{}")
    for path in (trial, trial.parent, shutil.make_archive(tmp_path / "packed", "zip", trial.parent)):
        policy = rebuild.extract(path)
        last.check(policy)
        assert "last of the trial's 2 checkpoints, checkpoint_000010" in policy.notes[0]
    shutil.copytree(trial, trial.with_name("PPO_b"))
    with pytest.raises(rebuild.CheckpointError, match="several RLlib checkpoints or trials: PPO_a/, PPO_b/"):
        rebuild.extract(trial.parent)


def test_a_trial_with_no_checkpoint(tmp_path):
    for name in ("params.json", "params.pkl"):
        (tmp_path / name).touch()
    with pytest.raises(rebuild.CheckpointError, match="checkpoint_at_end"):
        rebuild.extract(tmp_path)


def test_choosing_a_module(case):
    recorded = case("multi-agent-two-modules")
    for module in (None, "middle"):
        with pytest.raises(rebuild.OptionError, match="--module: left, right"):
            recorded.extract(module=module)
    folder = recorded.path / MODULE.replace("default_policy", "right")
    recorded.check(rebuild.extract(folder))
    with pytest.raises(rebuild.OptionError, match="folder of 'right', but --module names 'left'"):
        rebuild.extract(folder, module="left")


def test_a_part_that_was_copied_out(case, tmp_path):
    old = case("v2-9-ppo-mean-std-filter")
    old.check(rebuild.extract(shutil.copytree((old.path / POLICY).parent, tmp_path / "policy")))
    old.check(rebuild.extract(shutil.copy(old.path / POLICY, tmp_path)))
    new = case("ppo-mean-std-filter")
    for index, part in enumerate((MODULE, "learner_group")):
        with pytest.raises(rebuild.CheckpointError, match="without the rest of its checkpoint"):
            rebuild.extract(shutil.copytree(new.path / part, tmp_path / f"part{index}"))


@pytest.mark.parametrize("lost", ["env_runner", f"{INBOUND}MeanStdFilter", "learner_group"])
def test_a_lost_part_is_never_done_without(case, lost):
    recorded = case("ppo-mean-std-filter")
    shutil.rmtree(recorded.path / lost)
    with pytest.raises(rebuild.CheckpointError, match="Give the whole checkpoint"):
        recorded.extract()


@pytest.mark.parametrize(
    ("name", "word"), [("custom-rl-module", "GatedPPOModule"), ("v2-9-dqn-custom-model", "custom_model")]
)
def test_custom_code_is_refused(case, cli, name, word):
    status, _, error = cli("extract", case(name).path)
    assert status == 1
    assert word in error
    assert "--architecture" in error


def test_a_folder_that_was_saved_into_twice(case):
    recorded = case("sac")
    shutil.copytree(case("v2-9-sac").path / "policies", recorded.path / "policies")
    with pytest.raises(rebuild.CheckpointError, match="both API stacks"):
        recorded.extract()
    recorded = case("ppo-msgpack-filter")
    (recorded.path / MODULE / "module_state.pkl").touch()
    with pytest.raises(rebuild.CheckpointError, match="unclear which is meant"):
        recorded.extract()


def test_other_options_are_refused(case):
    with pytest.raises(rebuild.OptionError, match="--group does not apply"):
        case("v2-9-sac").extract(group="agents")


def test_no_framework_and_no_replay_buffer_is_loaded(case):
    paths = [case(name).path for name in ("dqn-dueling", "v2-9-ppo-mean-std-filter")]
    for path in paths:
        (path / "algorithm_state.pkl").write_bytes(b"where a replay buffer would be")
    script = (
        "import sys, rebuild; [rebuild.extract(path) for path in sys.argv[1:]];"
        "assert not {'torch', 'gymnasium', 'ray', 'jax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, *paths], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("ppo-dict-obs-flatten", INBOUND + CONSTRUCTOR),
        ("ppo-cnn-same-padding", MODULE + CONSTRUCTOR),
        ("ppo-msgpack-filter", f"{INBOUND}MeanStdFilter/state.msgpack"),
        ("v2-9-ppo-msgpack", "policies/default_policy/policy_state.msgpck"),
    ],
)
def test_damage_gives_a_policy_or_our_own_error(tmp_path, name, file):
    recorded = Case(name, tmp_path)
    whole = (recorded.path / file).read_bytes()
    refusals = []

    @settings(max_examples=40)
    @given(st.integers(0, len(whole) - 1), st.binary(max_size=3))
    def damage(place, replacement):
        (recorded.path / file).write_bytes(whole[:place] + replacement + whole[place + 1 :])
        try:
            recorded.extract()
        except rebuild.RebuildError as refusal:
            refusals.append(refusal)

    damage()
    assert refusals


def test_channels_last_needs_an_image(case):
    with pytest.raises(rebuild.OptionError, match="no image"):
        case("sac").extract(channels_last=True)
    assert case("v2-9-ppo-cnn").extract(channels_last=True).describe()["inputs"][0]["layout"] == "hwc"
