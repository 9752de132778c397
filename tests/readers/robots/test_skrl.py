"""Against agents of the real skrl's runner."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from skrl.utils.spaces.torch import flatten_tensorized_space, tensorize_space

import rebuild
from rebuild.readers.robots.skrl.expressions import ACTIVATIONS
from tests.support.robots import ROWS, assert_close, doubted, dump, sample, skrl_agent

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Implicit dimension")]

VECTOR, UNIT = spaces.Box(-np.inf, np.inf, (6,)), spaces.Box(-1, 1, (3,))
SCALER = {"observation_preprocessor": "RunningStandardScaler", "observation_preprocessor_kwargs": {}}


def net(layers=(8, 6), activations="elu", input="OBSERVATIONS", name="net"):
    return {"name": name, "input": input, "layers": list(layers), "activations": activations}


def models(*network, separate=True, mixin="GaussianMixin", output="ACTIONS", **policy):
    network = list(network or [net()])
    return {
        "separate": separate,
        "policy": {"class": mixin, "network": network, "output": output} | policy,
        "value": {"class": "DeterministicMixin", "network": network, "output": "ONE"},
    }


def infer(agent, obs):
    flat = flatten_tensorized_space(tensorize_space(agent.observation_space, obs, device="cpu")).float()
    action, outputs = agent.act(flat, None, timestep=0, timesteps=1)
    return outputs | {"action": outputs.get("mean_actions", action), "flat": flat}


def check(folder, agent, obs, **options):
    policy = rebuild.extract(folder, **options)
    assert_close(policy.predict(obs)[0], infer(agent, obs)["action"])
    return policy


@pytest.mark.parametrize("activation", [*ACTIVATIONS, "ReLU", ["tanh"], [], ["", "relu"]])
def test_each_activation(tmp_path, activation):
    check(
        tmp_path, skrl_agent(tmp_path, models(net(activations=activation)), VECTOR, UNIT, **SCALER), sample(6)
    )


def test_an_unknown_activation_builds_nothing(tmp_path):
    agent = skrl_agent(tmp_path, models(net(activations=["gelu", "tanh"])), VECTOR, UNIT)
    assert "skrl has no activation 'gelu'" in check(tmp_path, agent, sample(6)).notes[0]


@pytest.mark.parametrize("separate", [True, False])
@pytest.mark.parametrize("output", ["ACTIONS", "2.0 * tanh(ACTIONS)", "softsign(ACTIONS) / 4 - -1 + a"])
def test_outputs_and_expressions(tmp_path, separate, output):
    network = [
        net(
            [{"linear": {"features": "ACTIONS", "use_bias": False}}],
            "tanh",
            "OBSERVATIONS[:, [4, 0, 2]]",
            "a",
        ),
        net([{"linear": [3, True]}], "relu", "concatenate([OBSERVATIONS[:, ::2], a * a])", "b"),
        net([3], "selu", "a + b"),
    ]
    settings = models(*network, separate=separate, output=output, min_log_std=-0.1, clip_actions=True)
    scalers = SCALER | {"value_preprocessor": "RunningStandardScaler", "value_preprocessor_kwargs": {}}
    scalers["observation_preprocessor_kwargs"] = {"epsilon": 0.1, "clip_threshold": 2}
    agent = skrl_agent(tmp_path, settings, VECTOR, UNIT, **scalers)
    got = check(tmp_path, agent, obs := sample(6), outputs="mean,log_std,value").run(obs)
    wanted = infer(agent, obs)
    assert_close(got["mean"], wanted["action"])
    assert_close(got["log_std"], wanted["log_std"].expand(ROWS, 3))
    value, _ = agent.value.act(
        {"observations": agent._observation_preprocessor(wanted["flat"])}, role="value"
    )
    assert_close(got["value"], agent._value_preprocessor(value, inverse=True))


def test_a_shared_model_whose_critic_comes_first(tmp_path):
    settings = models(separate=False)
    settings = {"separate": False, "value": settings["value"], "policy": settings["policy"]}
    check(tmp_path, skrl_agent(tmp_path, settings, VECTOR, UNIT), sample(6))
    settings["value"]["network"] = [net(activations="tanh")]
    skrl_agent(tmp_path, settings, VECTOR, UNIT)
    with pytest.raises(rebuild.UnsupportedError, match="their networks differ"):
        rebuild.extract(tmp_path)


def test_skrl_1_ignores_clip_mean_actions(case):
    run = case("skrl-1.4.3-separate").set("models.policy.clip_mean_actions", True)
    run.check(run.extract())


def test_a_value_that_cannot_be_rebuilt(case):
    run = case("skrl-1.4.3-separate").set("models.value.network.0.input", "STATES")
    assert "value" in run.extract(outputs="value").run(run.recorded["obs"])
    run.set("agent.state_preprocessor", None).edit(lambda saved: saved.pop("state_preprocessor"))
    dump(run.folder / "params" / "env.yaml", {"state_space": 9})
    with pytest.raises(rebuild.UnsupportedError, match="privileged state"):
        run.extract(outputs="value")
    with pytest.raises(rebuild.OptionError, match="no output 'value'"):
        run.set("models.value.clip_actions", True).extract(outputs="value")


@pytest.mark.parametrize("separate", [True, False])
def test_with_no_config(tmp_path, separate):
    agent = skrl_agent(tmp_path, models(net(activations="selu"), separate=separate), VECTOR, UNIT, **SCALER)
    (tmp_path / "params" / "agent.yaml").unlink()
    policy = doubted("defaults", "no tanh.*--config", tmp_path, activation="selu")
    assert_close(policy.predict(obs := sample(6))[0], infer(agent, obs)["action"])


@pytest.mark.parametrize("is_bounded", [True, False])
@pytest.mark.parametrize(
    "policy", [{"clip_mean_actions": True}, {"mixin": "DeterministicMixin", "clip_actions": True}]
)
def test_clipping(tmp_path, policy, is_bounded):
    low, high = ([-0.5, 0, -2], [0.1, 1, 2]) if is_bounded else (-np.inf, np.inf)
    # skrl 1 clips to infinite bounds, which skrl 2 cannot.
    space = spaces.Box(*(np.full(3, it, np.float32).clip(-1e30, 1e30) for it in (low, high)))
    agent = skrl_agent(tmp_path, models(**policy), VECTOR, space)
    action, outputs = agent.policy.act({"observations": torch.from_numpy(obs := sample(6))}, role="policy")
    got = rebuild.extract(tmp_path, action_low=low, action_high=high).predict(obs)[0]
    assert_close(got, outputs.get("mean_actions", action))


@pytest.mark.parametrize(
    "source, shape", [("permute(OBSERVATIONS, (0, 3, 1, 2))", (7, 9, 2)), ("OBSERVATIONS", (2, 7, 9))]
)
def test_a_camera(tmp_path, source, shape):
    layers = [
        {"conv2d": [4, 3, 2, 1, False]},
        {"conv2d": {"features": 2, "kernel_size": [2, 3], "padding": "same", "dilation": 2, "groups": 2}},
        {"conv2d": {"out_channels": 2, "kernel_size": 2, "strides": [1, 2], "padding": "VALID"}},
        "flatten",
        5,
    ]
    agent = skrl_agent(tmp_path, models(net(layers, input=source)), spaces.Box(0, 1, shape), UNIT, **SCALER)
    with pytest.raises(rebuild.OptionError, match="--obs-shape"):
        rebuild.extract(tmp_path)
    check(tmp_path, agent, sample(*shape), obs_shape=shape)


def as_dumped(space):
    """As Isaac Lab writes an object: by its attributes, with NumPy's tags."""
    if isinstance(space, dict):
        return {key: as_dumped(it) for key, it in space.items()}
    if isinstance(space, tuple):
        return tuple(map(as_dumped, space))
    return as_dumped(vars(space)) if isinstance(space, spaces.Space) else space


BOX, CHOICE, CHOICES = spaces.Box(-1, 1, (2,)), spaces.Discrete(3), spaces.MultiDiscrete([2, 4])
RNG = np.random.default_rng(0)
CHOSEN, BOTH_CHOSEN = RNG.integers(3, size=ROWS), RNG.integers([2, 4], size=(ROWS, 2))


@pytest.mark.parametrize("form", ["shorthand", "attributes", "object"])
@pytest.mark.parametrize(
    "space, shorthand, source, obs",
    [
        (
            spaces.Dict(state=BOX, a=BOX),
            {"state": 2, "a": [2]},
            'OBSERVATIONS["state"] - OBSERVATIONS["a"]',
            {"state": sample(2), "a": sample(2, seed=2)},
        ),
        (spaces.Tuple([BOX, CHOICE]), (2, {3}), "OBSERVATIONS[0] * OBSERVATIONS[1]", (sample(2), CHOSEN)),
        (CHOICE, {3}, "one_hot_encoding(OBSERVATION_SPACE, OBSERVATIONS)", CHOSEN),
        (CHOICES, [{2}, {4}], "one_hot_encoding(OBSERVATION_SPACE, OBSERVATIONS)", BOTH_CHOSEN),
    ],
)
def test_spaces_in_env_yaml(tmp_path, space, shorthand, source, obs, form):
    scaler = {} if "one_hot" in source else SCALER
    agent = skrl_agent(tmp_path, models(net(input=source)), space, UNIT, **scaler)
    recorded = {"shorthand": shorthand, "attributes": as_dumped(space), "object": space}[form]
    dump(tmp_path / "params" / "env.yaml", {"observation_space": recorded})
    entries = dict(zip("01", obs, strict=True)) if isinstance(obs, tuple) else obs
    assert_close(rebuild.extract(tmp_path).predict(entries)[0], infer(agent, obs)["action"])


def test_a_scaled_choice_cannot_be_encoded(tmp_path):
    network = net(input="one_hot_encoding(OBSERVATION_SPACE, OBSERVATIONS)")
    skrl_agent(tmp_path, models(network), CHOICE, UNIT, **SCALER)
    with pytest.raises(rebuild.UnsupportedError, match="scales a discrete observation"):
        rebuild.extract(tmp_path)


def test_choices_are_the_likeliest(tmp_path):
    agent = skrl_agent(tmp_path, models(mixin="MultiCategoricalMixin"), VECTOR, CHOICES)
    with pytest.raises(rebuild.UnsupportedError, match="records their sizes"):
        rebuild.extract(tmp_path)
    (tmp_path / "params" / "env.yaml").write_text("action_space: [!!set {2}, !!set {4}]")
    policy = rebuild.extract(tmp_path)
    infer(agent, obs := sample(6))
    likeliest = torch.stack([it.probs.argmax(-1) for it in agent.policy._mc_distributions], -1)
    np.testing.assert_array_equal(policy.predict(obs)[0], likeliest)


def test_dqn(tmp_path):
    q = {"class": "DeterministicMixin", "network": [net()], "output": "ACTIONS"}
    settings = {"separate": True, "q_network": q, "target_q_network": dict(q)}
    agent = skrl_agent(tmp_path, settings, VECTOR, CHOICE, **SCALER, **{"class": "DQN"})
    np.testing.assert_array_equal(
        rebuild.extract(tmp_path).predict(obs := sample(6))[0], infer(agent, obs)["action"][:, 0]
    )


def test_the_state_scaler_is_the_critics_once_the_config_names_the_observations(case):
    run = case("skrl-1.4.3-separate").set("agent.observation_preprocessor", None)
    assert run.set("models.policy.network.0.input", "OBSERVATIONS").extract().describe()["built_in"] == []
    run.set("models.value.network.0.input", "OBSERVATIONS")
    policy = doubted("statistics", "take observation_preprocessor out", run.folder)
    assert policy.describe()["built_in"] == []
    run.check(run.set("agent.observation_preprocessor", ...).extract())


def test_the_jax_runner_ignores_separate(case):
    run = case("skrl-1.4.3-jax").set("models.separate", False)
    run.check(run.extract())
