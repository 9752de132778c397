"""Against the real rl_games' players."""

import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import rebuild
from tests.support.robots import assert_close, doubted, dump, rl_games_player, sample

pytestmark = pytest.mark.slow

DEFAULT = {"name": "default"}
VECTOR, UNIT = spaces.Box(-np.inf, np.inf, (6,)), spaces.Box(-1, 1, (3,))
LOW, HIGH = [-2.0, 0.0, -1.0], [2.0, 0.5, 3.0]
ACTIVATIONS = ["relu", "tanh", "sigmoid", "elu", "selu", "swish", "gelu", "softplus", "None"]


def params(
    network=(), config=(), head=(), activation="elu", units=(10, 6), model="continuous_a2c_logstd", **more
):
    head = {"mu_activation": "None", "sigma_activation": "None", "fixed_sigma": True} | dict(head)
    space = {"continuous": head | {"mu_init": DEFAULT, "sigma_init": DEFAULT}}
    mlp = {"units": list(units), "activation": activation, "initializer": DEFAULT}
    return {
        "algo": {"name": "a2c_continuous"},
        "model": {"name": model},
        "network": {"name": "actor_critic", "space": space, "mlp": mlp} | dict(network),
        "config": {"normalize_input": True, "normalize_value": True} | dict(config),
        "env": {"clip_actions": 1.0},
    } | more


def act(player, obs):
    return player.get_action(torch.from_numpy(obs), is_deterministic=True)


def model_outputs(player, obs, is_train=False):
    inputs = {"obs": torch.from_numpy(obs), "rnn_states": player.states, "prev_actions": torch.zeros(3)}
    return player.model(inputs | {"is_train": is_train})


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(tmp_path, activation):
    settings = params(
        {"normalization": "layer_norm"}, activation=activation, head={"mu_activation": activation}
    )
    player = rl_games_player(tmp_path, settings, VECTOR, UNIT)
    assert_close(rebuild.extract(tmp_path).predict(obs := sample(6))[0], act(player, obs))


@pytest.mark.parametrize("is_scaled", [True, False])
def test_isaac_lab_scales_to_its_clip_and_clamps_the_observation_first(tmp_path, is_scaled):
    settings = params(config={"clip_actions": is_scaled}, env={"clip_actions": 1.5, "clip_observations": 2})
    player = rl_games_player(tmp_path, settings, VECTOR, spaces.Box(-1.5, 1.5, (3,)))
    action = rebuild.extract(tmp_path).predict(obs := sample(6))[0]
    assert_close(action, act(player, obs.clip(-2, 2)).clamp(-1.5, 1.5))


@pytest.mark.parametrize(
    "clips", [{"clipActions": 3.0, "clipObservations": 1.5}, {"clipActions": 0.5}, {"a": 1}]
)
def test_isaac_gym_envs_never_scales(tmp_path, clips):
    player = rl_games_player(tmp_path, settings := params(env=None), VECTOR, UNIT)
    (tmp_path / "params" / "agent.yaml").unlink()
    settings["seed"] = "${...seed}"
    dump(tmp_path / "config.yaml", {"task": {"env": clips}, "train": {"params": settings}})
    most, limit = clips.get("clipObservations", np.inf), clips.get("clipActions", np.inf)
    action = rebuild.extract(tmp_path).predict(obs := sample(6))[0]
    assert_close(action, act(player, obs.clip(-most, most)).clamp(-limit, limit))


@pytest.mark.parametrize("has_config", [True, False])
def test_plain_rl_games_scales_to_the_given_bounds(tmp_path, has_config):
    player = rl_games_player(
        tmp_path, params(env=None), VECTOR, spaces.Box(np.float32(LOW), np.float32(HIGH))
    )
    if not has_config:
        (tmp_path / "params" / "agent.yaml").unlink()
    options = {"action_low": LOW, "action_high": HIGH, "activation": "elu"}
    if has_config:
        assert not (policy := rebuild.extract(tmp_path, **options)).notes
    else:
        policy = doubted("defaults", "no mu_activation.*--config", tmp_path, **options)
    assert_close(policy.predict(obs := sample(6))[0], act(player, obs))


def test_a_config_that_lacks_the_runs_wrapper(tmp_path):
    player = rl_games_player(tmp_path, settings := params(env=None), VECTOR, UNIT)
    del settings["env"]
    given = dump(tmp_path / "params" / "agent.yaml", {"params": settings})
    bounds = {"action_low": -1, "action_high": 1}
    env = dump(tmp_path / "params" / "env.yaml", {"observation_space": 6})
    doubted("wrappers", "a run of Isaac Lab", tmp_path, **bounds)
    env.unlink()
    given = dump(given.rename(tmp_path / "train.yaml"), {"params": settings | {"seed": "${...seed}"}})
    doubted("wrappers", "whole config.yaml", tmp_path, config=given, **bounds)
    dump(tmp_path / "config.yaml", {"task": {"env": {"clipObservations": 1}}, "train": {"params": settings}})
    doubted("wrappers", "Leave out --config", tmp_path, config=given, **bounds)
    assert_close(rebuild.extract(tmp_path).predict(obs := sample(6))[0], act(player, obs.clip(-1, 1)))


@pytest.mark.parametrize(
    "model, head",
    [
        ("continuous_a2c_logstd", {}),
        ("continuous_a2c_logstd", {"fixed_sigma": False}),
        ("continuous_a2c", {"fixed_sigma": False, "sigma_activation": "sigmoid"}),
    ],
)
def test_outputs(tmp_path, model, head):
    player = rl_games_player(tmp_path, params(model=model, head=head), VECTOR, UNIT)
    got = rebuild.extract(tmp_path, outputs="mean,log_std,value").run(obs := sample(6))
    # Outside training, rl_games 1.6.5 fails to run continuous_a2c.
    wanted = model_outputs(player, obs, is_train=model == "continuous_a2c")
    assert_close(got["mean"], wanted["mus"])
    assert_close(got["log_std"], wanted["sigmas"].log())
    if model.endswith("logstd"):
        assert_close(got["value"], wanted["values"])


FLAGS = dict.fromkeys(("before_mlp", "concat_input", "concat_output", "layer_norm"), st.booleans())


@settings(max_examples=30)
@given(
    st.fixed_dictionaries(FLAGS | {"name": st.sampled_from(["lstm", "gru"]), "layers": st.integers(1, 2)}),
    st.booleans(),
    st.sampled_from([(6, 6), (6,), ()]),
)
def test_recurrent_with_equal_sizes_everywhere(tmp_path_factory, rnn, separate, units):
    if rnn["before_mlp"] and rnn["concat_output"] and not units:
        return  # rl_games cannot run it.
    folder, network = tmp_path_factory.mktemp("run"), {"rnn": rnn | {"units": 6}, "separate": separate}
    player = rl_games_player(folder, params(network, units=units), VECTOR, UNIT)
    policy, state = rebuild.extract(folder, outputs="value"), None
    for step in range(3):
        got = policy.run(obs := sample(6, seed=step), state)
        assert_close(got["value"], model_outputs(player, obs)["values"])
        assert_close(got["action"], act(player, obs))
        state = got["next_state"]


@pytest.mark.parametrize("is_last", [True, False])
@pytest.mark.parametrize("normalises", [True, False])
def test_a_cubic_image(tmp_path, is_last, normalises):
    convs = [
        {"filters": 4, "kernel_size": 3, "strides": 2, "padding": 1},
        {"filters": 2, "kernel_size": [2, 1], "strides": 1, "padding": 0},
    ]
    cnn = {
        "type": "conv2d",
        "activation": "tanh",
        "initializer": DEFAULT,
        "convs": convs,
        "permute_input": is_last,
    }
    settings = params({"cnn": cnn}, {"normalize_input": normalises})
    player = rl_games_player(tmp_path, settings, spaces.Box(0, 1, (6, 6, 6)), UNIT)
    policy = rebuild.extract(tmp_path, obs_shape=None if normalises else (6, 6, 6))
    assert_close(policy.predict(obs := sample(6, 6, 6))[0], act(player, obs))
    assert "uint8" in policy.describe()["not_seen"]
    dump(tmp_path / "params" / "env.yaml", {"observation_space": [6, 6, 6]})
    assert rebuild.extract(tmp_path).describe()["fingerprint"] == policy.describe()["fingerprint"]


@pytest.mark.parametrize(
    "kind, space",
    [("discrete", spaces.Discrete(4)), ("multi_discrete", spaces.Tuple(map(spaces.Discrete, (3, 2, 3))))],
)
def test_choices(tmp_path, kind, space):
    settings = params({"space": {kind: None}}, model=f"{kind}_a2c", algo={"name": "a2c_discrete"})
    player = rl_games_player(tmp_path, settings, VECTOR, space)
    np.testing.assert_array_equal(rebuild.extract(tmp_path).predict(obs := sample(6))[0], act(player, obs))


def sac_player(folder, low, high):
    network = {"name": "soft_actor_critic", "separate": True, "log_std_bounds": [-5, 2]}
    settings = params(network, model="soft_actor_critic", algo={"name": "sac"}, env=None)
    return rl_games_player(folder, settings, VECTOR, spaces.Box(np.float32(low), np.float32(high)))


def test_sac_is_scaled_in_training_and_clipped_by_the_player(tmp_path):
    from rl_games.algos_torch.sac_agent import SACAgent

    player = sac_player(tmp_path, low := [-0.5, 0, 0], high := [0.25, 2, 1])
    options = {"action_low": low, "action_high": high, "outputs": "mean,log_std"}
    with pytest.raises(rebuild.OptionError, match="--act-as training"):
        rebuild.extract(tmp_path, **options)
    got = rebuild.extract(tmp_path, act_as="inference", **options).run(obs := sample(6))
    assert_close(got["action"], act(player, obs))
    gaussian = player.model.actor(player.model.norm_obs(torch.from_numpy(obs)))
    assert_close(got["mean"], gaussian.loc)
    assert_close(got["log_std"], gaussian.scale.log())

    agent = SACAgent.__new__(SACAgent)  # Its constructor starts an environment.
    agent.model, agent.action_low, agent.action_high = player.model, torch.tensor(low), torch.tensor(high)
    agent.action_scale = (agent.action_high - agent.action_low) / 2
    agent.action_bias = (agent.action_high + agent.action_low) / 2
    trained = rebuild.extract(tmp_path, act_as="training", **options)
    assert_close(trained.predict(obs)[0], agent.act(torch.from_numpy(obs), 3))


def test_sac_needs_no_choice_in_bounds_of_one(tmp_path):
    player, bounds = sac_player(tmp_path, [-1] * 3, [1] * 3), {"action_low": -1, "action_high": 1}
    assert_close(rebuild.extract(tmp_path, **bounds).predict(obs := sample(6))[0], act(player, obs))
    with pytest.raises(rebuild.OptionError, match="--act-as does not apply"):
        rebuild.extract(tmp_path, act_as="training", **bounds)


def test_sac_of_earlier_releases(case):
    def as_in_1_6_1(saved):
        del saved["running_mean_std"]
        saved["actor_optimizer"]["param_groups"][0]["fused"] = None

    run = case("rl_games-1.6.5-sac").edit(as_in_1_6_1)
    run.config = run.folder / "ppo_robot.yaml"
    options = {"config": run.config, "action_low": -0.8, "action_high": 0.8}
    with pytest.raises(rebuild.CheckpointError, match="did not save the statistics"):
        run.extract(**options)
    with pytest.raises(rebuild.OptionError, match="for such a run, choose inference"):
        run.set("params.config.normalize_input", False).extract(**options)
    doubted("bounds", "--act-as inference", run.checkpoint, act_as="training", **options)
    played = run.extract(act_as="inference", **options).describe()["fingerprint"]
    run.edit(lambda saved: saved.update(steps=saved.pop("frame")))
    assert run.extract(**options).describe()["fingerprint"] == played
    with pytest.raises(rebuild.OptionError, match="no output 'log_std'"):
        run.extract(outputs="log_std", **options)


def test_the_layout_of_the_first_release(case):
    def as_in_1_1(saved):
        model = {name.replace("rnn.rnn.", "rnn."): x for name, x in saved["model"].items()}
        prefix = "running_mean_std."
        saved["running_mean_std"] = {
            n.removeprefix(prefix): model.pop(n) for n in list(model) if n.startswith(prefix)
        }
        saved["model"] = model

    run = case("rl_games-1.6.1-lstm").edit(as_in_1_1)
    run.check(run.extract())
    assert "central_value_config" in yaml.safe_load(run.config.read_text())["params"]["config"]
    with pytest.raises(rebuild.OptionError, match="no output 'value'"):
        run.extract(outputs="value")
