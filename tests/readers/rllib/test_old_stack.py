"""Settings that no recorded case has. Each edit leaves a checkpoint that must still give Ray's actions."""

import shutil
from contextlib import contextmanager

import numpy as np
import pytest

import rebuild
from rebuild.containers.records import Global
from rebuild.containers.source import Source
from rebuild.readers.common.notes import Notes
from rebuild.readers.rllib import layout
from rebuild.readers.rllib.weights import saved_weights
from tests.support.rllib import POLICY, as_text, old_box, rename


@contextmanager
def spec_of(recorded):
    with recorded.editing(POLICY) as state:
        yield state["policy_spec"]


def test_with_connectors_off_the_filter_is_the_workers(case, tmp_path):
    recorded = case("v2-9-ppo-mean-std-filter")
    with recorded.editing(POLICY) as state:
        del state["connector_configs"]
    recorded.check()
    alone = shutil.copytree((recorded.path / POLICY).parent, tmp_path / "alone")
    with pytest.raises(rebuild.CheckpointError, match="statistics are not in these files"):
        rebuild.extract(alone)


@pytest.mark.parametrize("name", ["APPO", "Impala", "MARWIL"])
def test_algorithms_with_the_same_model(case, name):
    recorded = case("v2-9-ppo-discrete")
    with spec_of(recorded) as spec:
        spec["policy_class"] = f"{name}TorchPolicy"
    policy = recorded.extract()
    recorded.check(policy)
    assert policy.describe()["provenance"]["algorithm"] == name.upper()


def test_128_numbers_are_taken_for_atari_memory(case):
    recorded = case("v2-9-sac")
    with spec_of(recorded) as spec:
        spec["observation_space"] = {
            "space": old_box((128,), -1, 1),
            "original_space": {"space": old_box((128,))},
        }
    with recorded.weights() as weights:
        first = "action_model._hidden_layers.0._model.0.weight"
        weights[first] = np.pad(weights[first], ((0, 0), (0, 123)))
    recorded.check(obs=np.pad(recorded.obs, ((0, 0), (0, 123))) * 128 + 128)


def test_a_tuple_is_flattened_before_the_filter(case):
    recorded = case("v2-9-ppo-mean-std-filter")
    with spec_of(recorded) as spec:
        parts = {"space": "tuple", "spaces": [old_box((2,)), old_box((3,))]}
        spec["observation_space"]["original_space"] = {"space": parts}
    recorded.check(obs={"0": recorded.obs[:, :2], "1": recorded.obs[:, 2:]})


def test_a_discrete_observation_counts_from_its_start(case):
    recorded = case("v2-9-ppo-dict-obs")
    with spec_of(recorded) as spec:
        spec["observation_space"]["original_space"]["space"]["spaces"]["alpha"]["start"] = -2
    recorded.check(obs=recorded.obs | {"alpha": recorded.obs["alpha"] - 2})


def test_a_matrix_goes_through_the_complex_input_network(case):
    recorded = case("v2-9-ppo-mean-std-filter")
    with spec_of(recorded) as spec:
        spec["observation_space"]["original_space"] = {
            "space": {"space": "dict", "spaces": {"m": old_box((5, 1))}}
        }
        spec["config"]["model"].update(
            fcnet_hiddens=[12], post_fcnet_hiddens=[8], post_fcnet_activation="tanh"
        )
    with recorded.weights() as weights:
        rename(weights, "_hidden_layers.0", "flatten.0._hidden_layers.0")
        rename(weights, "_hidden_layers.1", "post_fc_stack._hidden_layers.0")
        rename(weights, "_logits.", "logits_layer.")
        weights["flatten_0._hidden_layers.0._model.0.bias"] = weights[
            "flatten.0._hidden_layers.0._model.0.bias"
        ]
    recorded.check(obs={"m": recorded.obs[..., None]})


def test_an_image_beside_an_index_with_no_preprocessor(case):
    recorded = case("v2-9-ppo-cnn")
    with recorded.editing(POLICY) as state:
        spec = state["policy_spec"]
        parts = {"image": spec["observation_space"]["space"], "a": {"space": "discrete", "n": 3}}
        spec["observation_space"] = {"space": {"space": "dict", "spaces": parts}}
        spec["config"]["model"]["fcnet_hiddens"] = []
        del state["connector_configs"]["agent"][1][0]
    with recorded.weights() as weights:
        rename(weights, "_convs.", "cnns.1._convs.")
        rename(weights, "_logits._model.1", "logits_layer._model.0")
        last = "logits_layer._model.0.weight"
        weights[last] = np.pad(weights[last][..., 0, 0], ((0, 0), (3, 0)))
    recorded.check(obs={"image": recorded.obs, "a": np.arange(len(recorded.obs)) % 3})


def test_the_last_hidden_layer_after_convolutions_has_no_activation(case):
    recorded = case("v2-9-ppo-cnn")
    with spec_of(recorded) as spec:
        spec["config"]["model"]["post_fcnet_hiddens"] = [6]
    with recorded.weights() as weights:
        rename(weights, "_logits._model.1", "_logits._model.0")
        weights["_logits._model.0.weight"] = -weights["_logits._model.0.weight"][..., 0, 0]
        weights.update({"_convs.4._model.0.weight": -np.eye(6), "_convs.4._model.0.bias": np.zeros(6)})
    recorded.check()


def test_atoms_are_centred_over_actions_and_shifted_by_the_value(case):
    # With two atoms, the expected value rises with the second one's logit, here the recorded Q-value.
    recorded = case("v2-9-dqn-dueling")
    q_values = recorded.extract(outputs="scores").run(recorded.obs)["scores"]
    with spec_of(recorded) as spec:
        spec["config"].update(num_atoms=2, v_min=0.0, v_max=1.0)
    with recorded.weights() as weights:
        for name in [name for name in weights if ".A." in name or ".V." in name]:
            tensor = weights[name]
            weights[name] = np.stack([0 * tensor, tensor], 1).reshape(-1, *tensor.shape[1:])
    policy = recorded.extract(outputs="scores")
    recorded.check(policy)
    np.testing.assert_allclose(policy.run(recorded.obs)["scores"], 1 / (1 + np.exp(-q_values)), atol=1e-6)


def test_an_integer_box_is_a_choice_above_its_lower_bound(case):
    recorded = case("v2-9-ppo-discrete")
    with spec_of(recorded) as spec:
        count = spec["action_space"]["space"]["n"]
        spec["action_space"] = {"space": old_box((1,), -2, count - 3, "int64")}
    recorded.check(action=recorded.action[:, None] - 2)


def test_a_discrete_previous_action_is_one_hot_and_starts_as_0(case):
    recorded = case("v2-9-ppo-lstm-prev-action")
    with spec_of(recorded) as spec:
        spec["action_space"] = {"space": {"space": "discrete", "n": 3}}
    with recorded.weights() as weights:
        # A cell with no memory, whose output is its input: the action that follows the previous one.
        size = weights["lstm.weight_hh_l0"].shape[1]
        inputs = np.zeros_like(weights["lstm.weight_ih_l0"])
        inputs[2 * size : 2 * size + 3, -3:] = np.roll(np.eye(3), 1, 0)
        weights["lstm.weight_ih_l0"], weights["lstm.weight_hh_l0"] = inputs, np.zeros((4 * size, size))
        weights["lstm.bias_ih_l0"] = np.repeat([9.0, -9.0, 0.0, 9.0], size)
        weights["lstm.bias_hh_l0"] = np.zeros(4 * size)
        weights["_logits_branch._model.0.weight"] = np.eye(3, size)
        weights["_logits_branch._model.0.bias"] = np.zeros(3)
    steps = np.arange(len(recorded.starts))
    since_start = steps - np.maximum.accumulate(np.where(recorded.starts, steps, 0))
    recorded.check(action=(since_start + 1) % 3)


@pytest.mark.parametrize(
    ("name", "path", "value", "words"),
    [
        ("v2-9-sac", "config.framework", "tf2", "framework 'tf2'"),
        ("v2-9-sac", "policy_class", "DDPGTorchPolicy", "DDPGTorchPolicy"),
        ("v2-9-sac", "policy_class", Global("mine", "SACTorchPolicy"), "mine.SACTorchPolicy is custom"),
        ("v2-9-sac", "config.policy_model_config.custom_model", "net", "custom_model 'net'"),
        ("v2-9-sac", "config._use_beta_distribution", True, "_use_beta_distribution"),
        ("v2-9-sac", "config.model.custom_action_dist", "beta", "custom_action_dist"),
        ("v2-9-sac", "config.model.custom_preprocessor", "mine", "custom_preprocessor"),
        ("v2-9-sac", "config.observation_fn", Global("mine", "observe"), "observation_fn"),
        ("v2-9-sac", "config.observation_filter", Global("mine", "Filter"), "observation_filter"),
        ("v2-9-sac", "action_space.space.high", as_text(np.full(3, 1e39)), "overflows"),
        ("v2-9-ppo-discrete", "config.model.use_attention", True, "use_attention"),
        ("v2-9-ppo-discrete", "config._enable_new_api_stack", True, "_enable_new_api_stack"),
        ("v2-9-ppo-lstm-prev-action", "config.model.lstm_use_prev_reward", True, "lstm_use_prev_reward"),
        ("v2-9-dqn-dueling", "config.noisy", True, "noisy"),
        ("v2-9-dqn-dueling", "config.model.use_lstm", True, "use_lstm in DQN"),
        ("v2-9-dqn-dueling", "config.exploration_config.type", "ParameterNoise", "ParameterNoise"),
        ("v2-9-ppo-cnn", "observation_space.space", old_box((210, 160, 3), 0, 255, "uint8"), "Atari screen"),
        (
            "v2-9-ppo-dict-obs",
            "observation_space.original_space.space.spaces.beta",
            old_box((1,)),
            "not sorted",
        ),
        (
            "v2-9-ppo-dict-obs",
            "observation_space.original_space.space.spaces.zeta",
            {"space": "text"},
            "'text'",
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_refused_settings(case, name, path, value, words):
    recorded = case(name)
    *outer, last = path.split(".")
    with spec_of(recorded) as settings:
        for key in outer:
            settings = settings[key]
        settings[last] = value
    with pytest.raises(rebuild.UnsupportedError, match=words):
        recorded.extract()


def test_an_unknown_connector(case):
    recorded = case("v2-9-sac")
    with recorded.editing(POLICY) as state:
        state["connector_configs"]["action"][1].append(("JitterConnector", None))
    with pytest.raises(rebuild.UnsupportedError, match="JitterConnector"):
        recorded.extract()


def test_a_descriptor_is_doubted_if_the_filter_cannot_be_read(case, tmp_path):
    recorded = case("v2-9-ppo-mean-std-filter")
    with recorded.editing(POLICY) as state:
        del state["connector_configs"]
    notes = Notes()
    with Source(shutil.copytree((recorded.path / POLICY).parent, tmp_path / "alone")) as source:
        saved_weights(layout.find(source), None, notes)
    assert [doubt.name for doubt in notes.doubts] == ["statistics"]
    with Source(recorded.path) as source:
        assert "observation_filter" in saved_weights(layout.find(source), None, whole := Notes())
    assert not whole.doubts
