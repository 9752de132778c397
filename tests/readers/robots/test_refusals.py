import pytest
import torch

import rebuild
from rebuild import CheckpointError, OptionError, UnsupportedError

OLD, NEW, CNN, RESIDUAL = "rsl_rl-2.3.3-lstm", "rsl_rl-4", "rsl_rl-6.1.0-cnn", "rsl_rl-6.1.0-sac"
VARYING, GAMES, SAC, SKRL = (
    "rsl_rl-3.3.0-state",
    "rl_games-1.6.1-lstm",
    "rl_games-1.6.5-sac",
    "skrl-1.4.3-separate",
)
CAMERA, NET = "skrl-1.4.3-camera", "models.policy.network.0"
ONE = torch.ones(1)


def refused(run, error, words, **options):
    with pytest.raises(error) as caught:
        run.extract(**({"obs_shape": (1, 12, 17)} if "--obs-shape" in run.arguments else {}) | options)
    assert words in str(caught.value)


@pytest.mark.parametrize(
    "name, setting, value, words",
    [
        (OLD, "policy.class_name", "ActorCriticTanh", "'ActorCriticTanh', which rebuild does not know"),
        (NEW, "actor.class_name", "mine.models:RNNModel", "mine.models:RNNModel"),
        (OLD, "policy.last_activation", "tanh", "policy.last_activation in agent.yaml is a setting"),
        (OLD, "policy.activation", "prelu", "It knows elu, selu"),
        (VARYING, "policy.state_dependent_std", False, "has no std"),
        (CNN, "actor.cnn_cfg.padding", "reflect", "'reflect'"),
        (CNN, "actor.distribution_cfg.class_name", "Categorical", "'Categorical'"),
        (GAMES, "params.network.name", "amp", "'amp'"),
        (GAMES, "params.model.name", "continuous_a2c_tanh", "'continuous_a2c_tanh'"),
        (GAMES, "params.algo.name", "amp_continuous", "'amp_continuous'"),
        (GAMES, "params.network.mlp.d2rl", True, "mlp.d2rl"),
        (GAMES, "params.network.inputs", {"pose": 3}, "Dict observations"),
        (GAMES, "params.config.use_action_masks", True, "action masks"),
        (SKRL, "agent.class", "Dreamer", "'Dreamer'"),
        (SKRL, "agent.state_preprocessor", "MinMaxScaler", "'MinMaxScaler'"),
        (SKRL, "agent.gae_lambda", 0.9, "STATES is the critic's"),
        (SKRL, f"{NET}.input", "__import__('os').system('true')", "cannot read: it has"),
        (SKRL, f"{NET}.input", "STATES ** 9 ** 9 ** 9", "cannot read: it has"),
        (SKRL, f"{NET}.input", "STATES +", "not one short expression"),
        (SKRL, f"{NET}.input", "-" * 2000 + "STATES", "not one short expression"),
        (SKRL, f"{NET}.input", "2.0", "gives no tensor"),
        (SKRL, f"{NET}.input", "STATES['joints']", "no observation with the part"),
        (CAMERA, f"{NET}.input", "one_hot_encoding(OBSERVATION_SPACE, OBSERVATIONS)", "no discrete"),
        (SKRL, f"{NET}.layers.0", {"lstm": 24}, "'lstm'"),
        (SKRL, f"{NET}.layers.0", {"flatten": [2]}, "a flatten of only some axes"),
        (CAMERA, f"{NET}.activations", "softmax", "softmax only of a vector"),
        (CAMERA, f"{NET}.layers.0.conv2d.padding_mode", "circular", "padding_mode"),
        ("skrl-1.4.3-jax", f"{NET}.layers.1", {"conv2d": [16, 1]}, "convolutions of skrl's JAX"),
    ],
)  # fmt: skip
def test_a_setting_that_is_not_known(case, name, setting, value, words):
    refused(case(name).set(setting, value), UnsupportedError, words)


@pytest.mark.parametrize(
    "name, setting, value",
    [
        (OLD, "policy.actor_hidden_dims", [16, 24]),
        (OLD, "policy.class_name", "ActorCritic"),
        (OLD, "policy.class_name", "StudentTeacherRecurrent"),
        (OLD, "policy.rnn_type", "gru"),
        (OLD, "policy.rnn_num_layers", 1),
        (OLD, "policy.state_dependent_std", True),
        (OLD, "empirical_normalization", False),
        (VARYING, "policy.actor_obs_normalization", False),
        (NEW, "actor", ...),
        (CNN, "actor.obs_normalization", False),
        (CNN, "actor.distribution_cfg", {"class_name": "BetaDistribution"}),
        (CNN, "actor.cnn_cfg.kernel_size", 3),
        (CNN, "actor.cnn_cfg.output_channels", ...),
        (CNN, "obs_groups", {"actor": ["policy"]}),
        (RESIDUAL, "actor.network_cfg", ...),
        (GAMES, "params.network.mlp.units", [8]),
        (GAMES, "params.network.rnn", ...),
        (GAMES, "params.network.rnn.name", "gru"),
        (GAMES, "params.config.normalize_input", False),
        (GAMES, "params.model.name", "discrete_a2c"),
        (SKRL, "models.policy", ...),
        (SKRL, "models.separate", False),
        (SKRL, "models.policy.class", "DeterministicMixin"),
        (SKRL, "agent.state_preprocessor", None),
        (CAMERA, "agent.state_preprocessor", "RunningStandardScaler"),
    ],
)
def test_the_config_of_another_run(case, name, setting, value):
    refused(case(name).set(setting, value), CheckpointError, f"{setting} in agent.yaml is ")


@pytest.mark.parametrize(
    "name, setting, value, words",
    [
        (OLD, "clip_actions", "${clip}", "Hydra left unresolved"),
        (OLD, "clip_actions", True, "where a number belongs"),
        (OLD, "clip_actions", 0, "where a positive number belongs"),
        (OLD, "policy", "mlp", "where a section belongs"),
        (OLD, "policy.actor_hidden_dims", 24, "where a list belongs"),
        (OLD, "policy.activation", 1, "where a name belongs"),
        (OLD, "algorithm", ..., "agent.yaml is no config of rsl_rl"),
        (GAMES, "params.config.clip_actions", "False", "where true or false belongs"),
        (SKRL, f"{NET}.name", "trunk", "a container named 'net'"),
        (SKRL, f"{NET}.layers", [24, 8], "out_features in agent.yaml is 8"),
        (SKRL, f"{NET}.layers.0", "relu", "a number, linear, conv2d or flatten"),
        (SKRL, f"{NET}.activations", ["elu"] * 3, "one for each layer"),
        ("skrl-1.1", "models.policy.output_activation", ..., "an activation, or null"),
        (SKRL, "models.policy.network", [], "a list of containers"),
        (CAMERA, f"{NET}.layers.0", 4, "not a linear layer"),
        (CAMERA, f"{NET}.layers.0.conv2d.kernel_size", 3, "kernel_size in agent.yaml is 3"),
        (CAMERA, f"{NET}.layers.0.conv2d.stride", "2", "one or two whole numbers"),
        (CAMERA, "models.policy.output", "OBSERVATIONS", "not a vector"),
    ],
)
def test_a_setting_that_cannot_be_right(case, name, setting, value, words):
    refused(case(name).set(setting, value), CheckpointError, words)


@pytest.mark.parametrize(
    "name, part, tensor, words",
    [
        (OLD, "model_state_dict", "adaptation_module.0.weight", "adaptation_module.0.weight"),
        (OLD, "model_state_dict", "actor.1.weight", "actor.1.weight"),
        (OLD, "model_state_dict", "memory_a.rnn.weight_ih_l0_reverse", "weight_ih_l0_reverse"),
        (OLD, "obs_norm_state_dict", "_clip", "obs_norm_state_dict._clip"),
        (OLD, "estimator_state_dict", "0.weight", "estimator_state_dict.0.weight"),
        (NEW, "amp_encoder_state_dict", "0.weight", "amp_encoder_state_dict"),
        (GAMES, "model", "a2c_network.env_mlp.0.weight", "env_mlp"),
        (GAMES, "model", "a2c_network.actor_mlp.1.weight", "actor_mlp.1.weight"),
        (GAMES, "amp_input_mean_std", "running_mean", "amp_input_mean_std"),
        (SKRL, "policy", "lstm.weight_ih_l0", "hand-written class"),
        (SKRL, "policy", "net_container.9.weight", "net_container.9"),
        (SKRL, "encoder", "0.weight", "encoder.0.weight"),
    ],
)
def test_a_forks_tensor(case, name, part, tensor, words):
    run = case(name).edit(lambda saved: saved.setdefault(part, {}).update({tensor: ONE}))
    refused(run, UnsupportedError, words)
    refused(run, UnsupportedError, "--architecture")


def test_a_forks_last_layer(case):
    refused(
        case(OLD).edit(lambda saved: saved["model_state_dict"].update(std=ONE)), CheckpointError, "std has 1"
    )


@pytest.mark.parametrize(
    "name, options, words",
    [
        (OLD, {}, "--config FILE, or --activation NAME"),
        (OLD, {"activation": "silu"}, "--activation can be: elu"),
        (OLD, {"activation": "crelu"}, "ReLU in rsl_rl 1.0"),
        (VARYING, {"activation": "gelu"}, "which head it has"),
        (CNN, {"activation": "elu"}, "strides and pools"),
        (GAMES, {"activation": "elu"}, "CNN or RNN is wired"),
        (CAMERA, {"activation": "elu"}, "how its layers are joined"),
    ],
)
def test_with_no_config(case, name, options, words):
    (run := case(name)).config.unlink()
    refused(run, OptionError, words, **options)


@pytest.mark.parametrize(
    "name, options, words",
    [
        (OLD, {"activation": "relu"}, "contradicts policy.activation in agent.yaml"),
        (SKRL, {"activation": "relu"}, "--activation does not apply"),
        (OLD, {"action_low": -1, "action_high": 1}, "nor does --action-high"),
        (GAMES, {"action_low": -1, "action_high": 1}, "does not apply"),
        (OLD, {"obs_shape": (9,)}, "--obs-shape does not apply"),
        (OLD, {"channels_last": True}, "holds no image"),
        (CNN, {"obs_shape": None}, "--obs-shape CHANNELS,HEIGHT,WIDTH"),
        (CNN, {"obs_shape": (12, 17, 1)}, "the CNN takes 1 channels"),
        (CNN, {"obs_shape": (1, 12, 12)}, "do not fit the layer that follows"),
        (CAMERA, {"obs_shape": (14, 10, 3)}, "contradicts env.yaml's"),
    ],
)
def test_an_option_that_does_not_fit(case, name, options, words):
    refused(case(name), OptionError, words, **options)


@pytest.mark.parametrize(
    "bounds, words",
    [
        ({}, "no file records them"),
        ({"action_low": -1}, "go together"),
        ({"action_low": [0] * 9, "action_high": 1}, "does not fit an action of"),
        ({"action_low": 1, "action_high": 1}, "not below"),
        ({"action_low": float("-inf"), "action_high": 1}, "must be finite"),
    ],
)
def test_bounds(case, bounds, words):
    run = case(SAC)
    refused(run, OptionError, words, config=run.folder / "ppo_robot.yaml", **bounds)


def test_another_librarys_config(case):
    run = case(SAC)
    (path := run.folder / "agent.yml").write_text("models: {}")
    refused(run, OptionError, "is no config of rl_games", config=path)


def test_a_norm_in_rl_games_cnn(case):
    cnn = {"type": "conv2d", "activation": "relu", "convs": []}
    run = case("rl_games-1.6.1-clip").set("params.network.cnn", cnn)

    def with_cnn(saved):
        saved["model"] = {name: x for name, x in saved["model"].items() if not name.startswith("running")}
        saved["model"]["a2c_network.actor_cnn.2.weight"] = ONE

    refused(
        run.edit(with_cnn).set("params.config.normalize_input", False),
        UnsupportedError,
        "normalization layer",
        obs_shape=(4, 4, 1),
    )


def test_skrl_files_that_do_not_show_one_policy(case):
    run = (
        case(SKRL)
        .set("models.policy.class", ...)
        .edit(lambda saved: saved["policy"].pop("log_std_parameter"))
    )
    refused(run, OptionError, "a choice or a number")
    run.edit(lambda saved: saved.update(left={"policy": saved.pop("policy")}))
    refused(run, UnsupportedError, "several agents")
    torch.save(torch.load(run.checkpoint)["left"]["policy"], run.checkpoint)
    with pytest.raises(UnsupportedError, match="only a state_dict"):
        rebuild.extract(run.checkpoint)


def test_a_nested_space(case):
    run = case(CAMERA)
    (run.folder / "params" / "env.yaml").write_text("observation_space: {a: {b: 3}}")
    refused(run, UnsupportedError, "a space that rebuild does not read")
