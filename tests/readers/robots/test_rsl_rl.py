"""Against the real rsl_rl's inference policy."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rebuild
from rebuild.readers.robots.rsl_rl.model import ACTIVATIONS
from tests.support.robots import assert_close, doubted, dump, rsl_rl_runner

pytestmark = pytest.mark.slow

GAUSSIAN = {"class_name": "GaussianDistribution"}
MLP = {"class_name": "MLPModel", "hidden_dims": [12, -1], "activation": "elu", "distribution_cfg": GAUSSIAN}


@pytest.mark.parametrize("activation", [*ACTIVATIONS, "ELU"])
def test_each_activation_with_the_normaliser_and_the_clip(tmp_path, activation):
    actor = MLP | {"activation": activation, "obs_normalization": True}
    runner, obs = rsl_rl_runner(tmp_path, actor, clip_actions=0.75)
    action = rebuild.extract(tmp_path).predict(obs["policy"].numpy())[0]
    assert_close(action, runner.get_inference_policy()(obs).clamp(-0.75, 0.75))


@pytest.mark.parametrize(
    "distribution",
    [
        GAUSSIAN | {"std_range": (0.3, 0.9)},
        GAUSSIAN | {"std_type": "log"},
        {"class_name": "HeteroscedasticGaussianDistribution"},
        {"class_name": "rsl_rl.modules:HeteroscedasticGaussianDistribution", "std_type": "log"},
        {"class_name": "SquashedGaussianDistribution", "action_range": ([-1, 0, 2], [1, 3, 2.5])},
        {"class_name": "SquashedGaussianDistribution", "action_range": (-2, 2), "std_range": (0.1, 2)},
        {"class_name": "BetaDistribution"},
        {"class_name": "BetaDistribution", "action_range": (0, 4)},
    ],
)
def test_each_head_and_its_outputs(tmp_path, distribution):
    runner, obs = rsl_rl_runner(tmp_path, MLP | {"distribution_cfg": distribution})
    is_gaussian = "Gaussian" in str(distribution)
    policy = rebuild.extract(tmp_path, outputs="mean,log_std,value" if is_gaussian else "value")
    got, actor = policy.run(obs["policy"].numpy()), runner.get_inference_policy()
    assert_close(got["action"], actor(obs))
    assert_close(got["value"], runner.alg.critic(obs))
    if is_gaussian:
        actor(obs, stochastic_output=True)
        mean, std = actor.output_distribution_params
        assert_close(got["mean"], mean)
        assert_close(got["log_std"], std.log())


@pytest.mark.parametrize("kind, depth", [("lstm", 1), ("LSTM", 3), ("gru", 2)])
def test_recurrent_with_its_critic(tmp_path, kind, depth):
    rnn = {"class_name": "RNNModel", "rnn_type": kind, "rnn_hidden_dim": 7, "rnn_num_layers": depth}
    runner, obs = rsl_rl_runner(tmp_path, MLP | rnn | {"obs_normalization": True})
    policy, actor, state = rebuild.extract(tmp_path, outputs="value"), runner.get_inference_policy(), None
    for _ in range(4):
        got = policy.run(obs["policy"].numpy(), state)
        assert_close(got["action"], actor(obs))
        assert_close(got["value"], runner.alg.critic(obs))
        state = got["next_state"]


def test_a_student_that_never_samples(tmp_path):
    student, groups = MLP | {"distribution_cfg": None}, {"student": ["policy"], "teacher": ["policy"]}
    algorithm = {"class_name": "Distillation"}
    runner, obs = rsl_rl_runner(
        tmp_path, MLP, None, groups, algorithm=algorithm, student=student, teacher=dict(MLP)
    )
    assert_close(
        rebuild.extract(tmp_path).predict(obs["policy"].numpy())[0], runner.get_inference_policy()(obs)
    )


def test_a_residual_network_needs_no_activation(tmp_path):
    network = {"class_name": "ResidualMLP", "hidden_dim": 8, "num_blocks": 3, "expansion": 1}
    runner, obs = rsl_rl_runner(
        tmp_path, {"class_name": "MLPModel", "network_cfg": network, "distribution_cfg": GAUSSIAN}
    )
    assert_close(
        rebuild.extract(tmp_path).predict(obs["policy"].numpy())[0], runner.get_inference_policy()(obs)
    )


def test_groups_are_joined_in_the_configs_order_and_a_critic_of_another_order_is_not_offered(tmp_path):
    groups = {"actor": ["b", "a"], "critic": ["a", "b"]}
    runner, obs = rsl_rl_runner(tmp_path, MLP, {"a": (3,), "b": (3,)}, groups)
    policy = rebuild.extract(tmp_path)
    assert policy.notes[0] == "Join the observation groups in this order: b, a."
    assert_close(policy.predict(np.hstack([obs["b"], obs["a"]]))[0], runner.get_inference_policy()(obs))
    with pytest.raises(rebuild.OptionError, match="no output 'value'"):
        rebuild.extract(tmp_path, outputs="value")


def test_an_old_critic_is_offered_unless_the_environment_has_a_group_for_it(case):
    run = case("rsl_rl-3.0.1").set("obs_groups", {})

    def same_as_the_actor(saved):
        model = saved["model_state_dict"]
        for name in [name for name in model if name.startswith("critic")]:
            del model[name]
        model |= {name.replace("actor", "critic"): x for name, x in model.items() if name.startswith("actor")}

    run.edit(same_as_the_actor).set("policy.critic_hidden_dims", [24, 16]).set("clip_actions", None)
    got = run.extract(outputs="value").run(run.recorded["obs"])
    np.testing.assert_array_equal(got["value"], got["action"])
    dump(run.folder / "params" / "env.yaml", {"observations": {"critic": {"history_length": 1}}})
    with pytest.raises(rebuild.OptionError, match="no output 'value'"):
        run.extract(outputs="value")
    (run.folder / "params" / "env.yaml").unlink()
    assert "no observation of its own" in run.extract(outputs="value").notes[0]


def per_layer(values):
    return st.one_of(values, st.lists(values, min_size=2, max_size=2))


CNNS = st.fixed_dictionaries(
    {
        "output_channels": st.just([3, 2]),
        "kernel_size": per_layer(st.integers(2, 3)),
        "stride": per_layer(st.integers(1, 2)),
        "dilation": per_layer(st.integers(1, 2)),
        "max_pool": per_layer(st.booleans()),
        "norm": per_layer(st.sampled_from(["none", "batch", "layer"])),
        "padding": st.sampled_from(["none", "zeros"]),
        "global_pool": st.sampled_from(["none", "max", "avg"]),
    },
    optional={"activation": st.sampled_from(["relu", "tanh"])},
)


@settings(max_examples=25)
@given(st.one_of(CNNS, st.fixed_dictionaries({"rgb": CNNS, "depth": CNNS})), st.booleans())
def test_cameras(tmp_path_factory, cnn, has_vector):
    folder = tmp_path_factory.mktemp("run")
    shapes = {"rgb": (3, 27, 30), **({"state": (4,)} if has_vector else {}), "depth": (1, 27, 30)}
    actor = MLP | {
        "class_name": "CNNModel",
        "hidden_dims": [8],
        "cnn_cfg": cnn,
        "obs_normalization": has_vector,
    }
    runner, obs = rsl_rl_runner(folder, actor, shapes)
    policy = rebuild.extract(folder, obs_shape=(3, 27, 30), outputs="value", channels_last=has_vector)
    feeds = {name: (x.movedim(1, -1) if has_vector else x).numpy() for name, x in obs.items()}
    assert_close((got := policy.run(feeds))["action"], runner.get_inference_policy()(obs))
    assert_close(got["value"], runner.alg.critic(obs))


def test_a_critic_that_shares_the_actors_cnn(tmp_path):
    cnn = {"output_channels": [2], "kernel_size": 2}
    actor, critic = (
        MLP | {"class_name": "CNNModel", "cnn_cfg": cnn | {"activation": it}} for it in ("tanh", "relu")
    )
    algorithm, critic["distribution_cfg"] = {"class_name": "PPO", "share_cnn_encoders": True}, None
    runner, obs = rsl_rl_runner(tmp_path, actor, {"depth": (1, 3, 3)}, critic=critic, algorithm=algorithm)
    got = rebuild.extract(tmp_path, obs_shape=(1, 3, 3), outputs="value").run({"depth": obs["depth"].numpy()})
    assert_close(got["value"], runner.alg.critic(obs))


def test_crelu_is_relu_in_the_first_release(case):
    run = case("rsl_rl-1.0.2")
    runner = {"policy_class_name": "ActorCriticRecurrent", "algorithm_class_name": "PPO"}
    steps, policy = {"num_steps_per_env": 24}, {"activation": "crelu"}
    old = dump(run.folder / "old.yaml", {"algorithm": {}, "policy": policy, "runner": runner | steps})
    config = {"algorithm": {"class_name": "PPO"}, "policy": policy | {"class_name": "ActorCriticRecurrent"}}
    new = dump(run.folder / "new.yaml", config | steps | {"empirical_normalization": False})
    for path, name in ((old, "relu"), (new, "elu")):
        assert (
            run.extract(config=path).describe()["fingerprint"]
            == run.extract(activation=name).describe()["fingerprint"]
        )


def test_a_compiled_model(case):
    def compiled(saved):
        saved["actor_state_dict"] = {f"_orig_mod.{name}": x for name, x in saved["actor_state_dict"].items()}
        saved |= {"rnd_state_dict": {"x": torch.ones(1)}, "seconds": 12.5, "rewards": [1.0, 2.0]}

    run = case("rsl_rl-4.0.1").edit(compiled)
    run.check(run.extract())


@pytest.mark.parametrize("setting", ["algorithm.class_name", "class_name", "runner_class_name"])
def test_a_trainer_of_ones_own(case, setting):
    run = case("rsl_rl-4.0.1").set(setting, "Mirrored")
    run.check(doubted("custom", "Mirrored, which trained this run", run.folder))


def test_a_run_of_isaac_lab_that_lost_its_config(case, tmp_path):
    run = case("rsl_rl-2.3.3-lstm")
    kept = run.config.rename(tmp_path / "kept.yaml")
    unclipped = doubted("defaults", "no clip_actions.*--config", run.folder, activation="elu")
    assert not any("clip" in step for step in unclipped.describe()["built_in"])
    run.check(run.extract(config=kept))
