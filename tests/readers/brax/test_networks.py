"""Brax's networks, against its own inference functions."""

import json

import jax
import numpy as np
import pytest
from brax.training import networks
from brax.training.agents.ppo.losses import PPONetworkParams
from flax import linen, serialization
from flax.core import freeze
from hypothesis import given, settings
from hypothesis import strategies as st

import rebuild
from tests.support.brax import DICT, PIXELS, SMALL_CNN, Agent, edit_config

pytestmark = pytest.mark.slow

NOT_ELEMENTWISE = {
    "compact",
    "glu",
    "log_softmax",
    "logsumexp",
    "normalize",
    "one_hot",
    "softmax",
    "standardize",
}


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(
    ("algorithm", "activation"),
    [("ppo", "swish"), ("sac", "relu"), ("es", "ReLU"), ("apg", "elu"), ("ars", None)],
)
def test_each_algorithm_from_a_pickle(algorithm, activation, normalize, tmp_path):
    agent = Agent(algorithm, normalize=normalize)
    policy = agent.check(agent.pickle(tmp_path), activation=activation, normalize=normalize)
    assert ("behaviour cloning" in policy.describe()["not_seen"]) == (algorithm in ("sac", "es", "apg"))
    assert policy.notes == ()


@pytest.mark.parametrize("name", sorted(networks.ACTIVATION))
def test_each_activation_that_brax_can_save(name, tmp_path):
    agent = Agent(**({} if name in NOT_ELEMENTWISE else {"activation": networks.ACTIVATION[name]}))
    if name in NOT_ELEMENTWISE:
        with pytest.raises(rebuild.UnsupportedError, match=f"'{name}' is not an elementwise one"):
            rebuild.extract(agent.pickle(tmp_path), activation=name, normalize=True)
    else:
        agent.check(agent.pickle(tmp_path), activation=name, normalize=True)


@settings(max_examples=14)
@given(
    head=st.sampled_from(["normal", "tanh_normal"]),
    noise=st.sampled_from(["log", "scalar"]),
    dependent=st.booleans(),
    clip=st.sampled_from([None, 2.5]),
    key=st.sampled_from([None, *DICT]),
    normalize=st.booleans(),
    actions=st.integers(1, 4),
    hidden=st.sampled_from([(8,), (5, 5)]),
)
def test_any_ppo_folder(tmp_path_factory, head, noise, dependent, clip, key, normalize, actions, hidden):
    arguments = {
        "distribution_type": head,
        "noise_std_type": noise,
        "state_dependent_std": dependent,
        "mean_clip_scale": clip,
    }
    arguments |= {
        "policy_obs_key": key or "state",
        "policy_hidden_layer_sizes": hidden,
        "activation": linen.tanh,
    }
    agent = Agent("ppo", DICT if key else 5, normalize, actions, **arguments)
    policy = agent.check(agent.save(tmp_path_factory.mktemp("run")), key)
    assert [port["name"] for port in policy.describe()["inputs"]] == ["obs"]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"distribution_type": "normal", "init_noise_std": 3.0},
        {"distribution_type": "normal", "noise_std_type": "log"},
        {"distribution_type": "normal", "noise_std_type": "log", "state_dependent_std": True},
    ],
)
@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_the_mean_and_the_deviation(algorithm, arguments, tmp_path):
    agent = Agent(
        algorithm, **arguments, **({"policy_network_layer_norm": True} if algorithm == "sac" else {})
    )
    obs = agent.observations()
    got, normal = agent.check(agent.save(tmp_path), outputs="mean,log_std").run(obs), agent.distribution(obs)
    np.testing.assert_allclose(got["mean"], normal.loc, atol=2e-5)
    np.testing.assert_allclose(got["log_std"], np.log(normal.scale), atol=2e-5)


@pytest.mark.parametrize(
    "arguments",
    [
        {"cnn_global_pool": "avg", "policy_obs_key": "state"},
        {"cnn_global_pool": "max", "cnn_padding": "valid", "cnn_activation": "elu"},
        {"cnn_global_pool": "none", "cnn_max_pool": True, "normalise_channels": True},
        {
            "cnn_global_pool": "spatial_softmax",
            "distribution_type": "normal",
            "mean_clip_scale": 2.0,
            "policy_obs_key": "state",
        },
    ],
)
def test_a_vision_network_with_two_cameras(arguments, tmp_path):
    agent = Agent(sizes=dict(sorted(PIXELS.items())), **SMALL_CNN, **arguments)
    step = agent.save(tmp_path)
    inputs = agent.check(step).describe()["inputs"]
    assert ("state" in [port["name"] for port in inputs]) == ("policy_obs_key" in arguments)
    # A trainer keeps only the last axis.
    edit_config(
        step, {"observation_size": {key: {"shape": shape[-1:], "dtype": ""} for key, shape in PIXELS.items()}}
    )
    agent.check(step, obs_shape=(9, 8, 2), channels_last=True)


def test_the_fixed_cnn_of_earlier_releases(tmp_path):
    agent = Agent(sizes={"pixels/view_0": (20, 20, 1), "state": (5,)}, policy_obs_key="state")
    for layer in agent.params[1]["params"]["CNN_0"].values():
        layer.update(bias=layer["bias"] * 0, kernel=layer["kernel"] / 8)
    whole = agent.params
    agent.params = jax.tree.map(lambda x: x, whole)
    for layer in agent.params[1]["params"]["CNN_0"].values():
        del layer["bias"]
    step, agent.params = agent.save(tmp_path), whole
    edit_config(step, without=[name for name in agent.config.network_factory_kwargs if "cnn" in name])
    agent.check(step)


def test_the_trees_of_earlier_releases_and_of_flax(tmp_path):
    agent = Agent()
    statistics, policy, critic = whole = agent.params
    agent.params = statistics, PPONetworkParams(freeze(policy), critic)
    path, agent.params = agent.pickle(tmp_path), whole
    assert agent.check(path, activation="silu", normalize=True).describe()["provenance"]["algorithm"] == "PPO"
    path.write_bytes(serialization.to_bytes(whole))
    agent.check(path, activation="silu", normalize=True)


def test_the_only_entry_that_fits_is_taken(tmp_path):
    agent = Agent(sizes=DICT)
    policy = agent.check(agent.pickle(tmp_path), "state", activation="swish", normalize=True)
    assert "obs is the entry 'state' of the observation" in policy.describe()["built_in"]


@pytest.mark.parametrize(("algorithm", "default"), [("ppo", "swish"), ("sac", "relu")])
def test_a_config_from_before_activations_were_recorded(algorithm, default, tmp_path):
    agent = Agent(algorithm)
    statistics, *rest = whole = agent.params
    agent.params = (
        {name: getattr(statistics, name) for name in ("mean", "std", "count", "summed_variance")},
        *rest,
    )
    step, agent.params = agent.save(tmp_path), whole
    edit_config(step, without=["activation"])
    assert f"an activation other than {default}" in agent.check(step).describe()["not_seen"]
    assert "mish" in str(rebuild.extract(step, activation="mish")._bundle.graph.nodes)
    # A factory of the user's own, which has only some of the arguments.
    edit_config(step, without=["value_obs_key", "q_network_layer_norm"])
    with pytest.raises(rebuild.OptionError, match="needs --activation"):
        rebuild.extract(step)
    agent.check(step, activation=default)


def test_a_sensor_that_never_moved_is_named_and_stays_exact(tmp_path):
    agent = Agent()
    statistics = agent.params[0]
    statistics = statistics.replace(mean=statistics.mean.at[3].set(0.7), std=statistics.std.at[3].set(1e-6))
    agent.params, obs = (statistics, *agent.params[1:]), agent.observations()
    obs[:, 3] = 0.7
    policy = rebuild.extract(agent.save(tmp_path))
    np.testing.assert_allclose(policy.predict(obs)[0], agent.act(obs), atol=2e-5)
    assert "hardly varied in training: 3 (always 0.7)" in policy.notes[0]
    assert rebuild.extract(Agent().save(tmp_path, 2)).notes == ()


def test_a_pickle_with_the_config_that_the_refusal_spells_out(tmp_path):
    agent = Agent(distribution_type="normal")
    options = {"activation": "swish", "normalize": True}
    with pytest.raises(rebuild.OptionError, match="--config FILE for mean_clip_scale") as refusal:
        rebuild.extract(agent.pickle(tmp_path), **options)
    problem = refusal.value.problem
    text = json.dumps(json.loads(problem[problem.index("{") : problem.rindex("}") + 1]), indent=1)
    (tmp_path / "mine.json").write_text(text, "utf-8-sig", newline="\r\n")
    agent.check(tmp_path / "params", config=tmp_path / "mine.json", **options)


@pytest.mark.parametrize("kind", ["dict", "ars", "vision"])
def test_verify_against_brax(kind, cli, tmp_path):
    if kind == "ars":
        path, options = Agent("ars").pickle(tmp_path), ["--normalize"]
    else:
        agent = (
            Agent(sizes=PIXELS, **SMALL_CNN)
            if kind == "vision"
            else Agent(sizes=DICT, distribution_type="normal", mean_clip_scale=2.0)
        )
        path, options = agent.save(tmp_path), []
    assert cli("extract", path, "--trust-code", *options)[0] == 0
    status, out, _ = cli("verify", "bundle", "--against", path, "--trust-code", *options)
    assert (status, "agrees with the library" in out) == (0, True)
    if kind == "ars":
        assert "mismatch" in cli("verify", "bundle", "--against", path, "--trust-code", "--no-normalize")[1]
