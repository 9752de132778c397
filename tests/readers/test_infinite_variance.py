"""A normaliser with an infinite variance, or one too large for float32, against each real library."""

import json

import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from torch import nn

import rebuild
from tests.support import baselines, jit, robots, scripts
from tests.support.robots import assert_close, sample

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

VECTOR, UNIT = spaces.Box(-np.inf, np.inf, (5,)), spaces.Box(-1, 1, (3,))
BLOWN = [1, 3]


def blow_up(mean, variance, large=1e50):
    """The second mean is as large as its deviation, so that it shows in which type the library divides."""
    mean[..., 1], variance[..., 1] = 1e20, np.inf
    mean[..., 3], variance[..., 3] = large**0.5 / 2, large


def assert_noted(policy, names="obs[1], obs[3]"):
    assert any(f"too large for float32, for {names}. " in note for note in policy.notes), policy.notes


def test_rl_games_and_its_scripted_normaliser(tmp_path, tmp_path_factory):
    from tests.readers.robots.test_rl_games import act, params

    player = robots.rl_games_player(tmp_path, params(), VECTOR, UNIT)
    normaliser, path = player.model.running_mean_std, tmp_path / "nn" / "robot.pth"
    blow_up(normaliser.running_mean, normaliser.running_var)
    torch.save({"model": player.model.state_dict(), "epoch": 1}, path)
    assert_noted(policy := rebuild.extract(path))
    assert_close(policy.predict(obs := sample(5))[0], act(player, obs))
    assert np.isnan(policy.predict(np.array([0, np.nan, 0, 0, 0]))[0]).all()
    traced = jit.trace(nn.Sequential(normaliser, nn.Linear(5, 2)).eval(), torch.zeros(1, 5))
    outside_the_run = tmp_path_factory.mktemp("script") / "policy.pt"
    assert_noted(scripts.check(scripts.saved(traced, outside_the_run), (5,)))


def test_skrl(tmp_path):
    from tests.readers.robots.test_skrl import SCALER, check, models

    agent = robots.skrl_agent(tmp_path, models(), VECTOR, UNIT, **SCALER)
    scaler = agent.checkpoint_modules["observation_preprocessor"]
    blow_up(scaler.running_mean, scaler.running_variance)
    agent.save(tmp_path / "checkpoints" / "agent_10.pt")
    assert_noted(check(tmp_path, agent, sample(5)))


def test_rsl_rl_with_its_export_and_its_live_module(tmp_path):
    from tests.readers.robots.test_rsl_rl import MLP

    runner, obs = robots.rsl_rl_runner(tmp_path, MLP | {"obs_normalization": True}, {"policy": (5,)})
    actor = runner.get_inference_policy()
    actor.obs_normalizer._std[:, BLOWN] = actor.obs_normalizer._var[:, BLOWN] = np.inf
    torch.save(runner.alg.save() | {"iter": 50, "infos": None}, tmp_path / "model_50.pt")
    export = scripts.saved(actor.as_jit(), tmp_path / "policy.pt")
    for policy in (
        rebuild.extract(tmp_path / "model_50.pt"),
        rebuild.extract(export),
        rebuild.extract(actor.as_jit(), example=torch.zeros(1, 5)),
    ):
        assert_noted(policy)
        assert_close(policy.predict(obs["policy"].numpy())[0], actor(obs))


def test_vecnormalize_keeps_the_mean_that_float64_does_not_lose(tmp_path):
    from stable_baselines3 import PPO

    env = baselines.make_env(clip_obs=5.0)
    blow_up(env.obs_rms.mean, env.obs_rms.var, 1e100)
    model = baselines.make_model(PPO, "MlpPolicy", env, policy_kwargs={"net_arch": [8]})
    path, options = baselines.save(model, tmp_path)
    obs = baselines.observations(env.observation_space)
    for policy in (rebuild.extract(path, **options), rebuild.extract(model)):
        assert_noted(policy)
        baselines.assert_same(policy.predict(obs)[0], baselines.library_action(model, obs))
    env.obs_rms.mean[1] = np.inf
    env.save(options["vecnormalize"])
    with pytest.raises(rebuild.CheckpointError, match="an infinite mean"):
        rebuild.extract(path, **options)


@pytest.mark.ci_only
def test_the_wrapper_of_a_live_environment():
    from tests.live.baselines.test_environment import made

    model, env = made(baselines.VECTOR, inner=[wrappers.NormalizeObservation])
    for copy in env.envs:
        copy.get_wrapper_attr("obs_rms").var[BLOWN] = np.inf
    assert_noted(rebuild.extract(model, env=env))  # It is compared with the real wrapper.


@pytest.mark.ci_only
def test_brax(tmp_path):
    from tests.support.brax import Agent

    agent = Agent()
    statistics, *networks = agent.params
    agent.params = statistics.replace(std=statistics.std.at[np.array(BLOWN)].set(np.inf)), *networks
    assert_noted(agent.check(agent.pickle(tmp_path), activation="silu", normalize=True))


def test_torchrl(tmp_path):
    from tensordict.nn import TensorDictSequential
    from torchrl.envs import ObservationNorm

    from tests.readers.torchrl import oracle

    scale = torch.tensor([0.5, np.inf, 2, np.inf, 3])
    norm = ObservationNorm(torch.arange(5.0), scale, in_keys=["observation"], standard_normal=True)
    policy = TensorDictSequential(norm, oracle.wrap(nn.Linear(5, 2)))
    assert_noted(oracle.check(policy, tmp_path, oracle.random(5)))


@pytest.mark.parametrize(
    ("name", "field", "accept"),
    [
        ("ppo-mean-std-filter", "sum_sq_diff_array", ()),
        ("v2-40-ppo-mean-std-filter", "std_array", "precision"),
    ],
)
def test_rllib_rounds_its_variance_to_float32(tmp_path, name, field, accept):
    """Ray's recorded actions for an input that is at its mean are those for one that becomes 0."""
    from rebuild.readers.rllib.saved import array_of
    from tests.readers.rllib.test_new_stack import FILTER
    from tests.support.rllib import Case, as_text

    recorded = Case(name, tmp_path)
    recorded.check(sound := recorded.extract())
    with recorded.editing(FILTER) as saved:
        (moments,) = saved[None]["running_stats"]
        mean, squares = (array_of(moments[key], key).astype(np.float64) for key in ("mean_array", field))
        at_mean = recorded.obs.copy()
        at_mean[:, BLOWN] = mean[BLOWN]
        blow_up(mean, squares)
        moments |= {"mean_array": as_text(mean), field: as_text(squares)}
    if accept:
        with pytest.raises(rebuild.OptionError, match=r"(?s)Earlier ones give a small.*--accept precision"):
            recorded.extract()
    assert_noted(policy := recorded.extract(accept=accept))
    recorded.check(policy, action=recorded.actions(sound, at_mean))


def normalising(body, **changes):
    mean, variance = torch.zeros(5, dtype=torch.float64), torch.ones(5, dtype=torch.float64)
    blow_up(mean, variance)
    return scripts.scripted(body, **{"mean": mean, "var": variance, "w": torch.randn(5, 5)} | changes)


def test_the_note_names_the_inputs_wherever_they_have_moved(tmp_path):
    body = "torch.cat([x[:, 4:].flip(1), x[:, :2].clamp(-1, 1)], 1) / self.var.float().sqrt()"
    policy = scripts.check(scripts.saved(normalising(body), tmp_path / "policy.pt"), (7,))
    assert_noted(policy, "obs[0], obs[5]")


@pytest.mark.parametrize(
    ("body", "changes"),
    [
        ("((x - self.mean) / self.var.sqrt()).float()", {}),
        ("x / (self.var * self.var).sqrt().float()", {"var": torch.tensor([1, 1e20, 1, 1, 1]).double()}),
        ("(x @ self.w) / self.var.float()", {}),
        ("x / self.var.float()", {"var": torch.full((5,), np.inf)}),
        ("x / self.var.float()", {"var": torch.tensor([1, np.inf, np.nan, 1, 1])}),
        ("(x - self.mean) / self.var.float()", {"mean": torch.tensor([0, np.inf, 0, 0, 0])}),
    ],
    ids=["in float64", "overflows later", "after a layer", "every input", "NaN", "infinite mean"],
)
def test_any_other_infinity_is_refused(tmp_path, body, changes):
    path = scripts.saved(normalising(body, **changes), tmp_path / "policy.pt")
    with pytest.raises(rebuild.CheckpointError, match="NaN or infinity"):
        rebuild.extract(path, obs_shape=(5,))


def test_a_trace_that_divides_in_float64_is_refused():
    mean, variance = (torch.tensor([1, large, 1, 1, 1], dtype=torch.float64) for large in (1e38, 1e78))
    module = normalising("((x - self.mean) / self.var.sqrt()).float()", mean=mean, var=variance)
    with pytest.raises(rebuild.UnsupportedError, match="differ"):
        rebuild.extract(module, example=torch.zeros(1, 5))


def test_a_descriptor(tmp_path):
    mean, variance, obs = torch.zeros(5).double(), torch.ones(5).double(), torch.randn(9, 5)
    blow_up(mean, variance)

    def extract(spread, *first, **options):
        torch.save({"mean": mean, "spread": spread}, tmp_path / "weights.pt")
        last = {"op": "standardize", "inputs": ["obs", "mean", "_" if first else "spread"]}
        (tmp_path / "net.json").write_text(json.dumps({"inputs": [{"shape": [5]}], "nodes": [*first, last]}))
        return rebuild.extract(tmp_path / "weights.pt", architecture=tmp_path / "net.json", **options)

    root = {"op": "sqrt", "inputs": ["spread"]}
    with pytest.raises(rebuild.OptionError, match=r"(?s)normalises in float64.*--accept precision"):
        extract(variance, root)
    assert_noted(policy := extract(variance, root, accept="precision"))
    assert_close(policy.predict(obs)[0], (obs - mean.float()) / variance.float().sqrt())
    assert_noted(policy := extract(variance.sqrt()), "obs[1]")
    assert_close(policy.predict(obs)[0], (obs - mean) / variance.sqrt())
