"""`verify` of a bundle with rounded weights: their error is allowed for, and no other."""

import gymnasium as gym
import numpy as np
import onnx
import pytest
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN

import rebuild
from rebuild.compose import activations, layers
from rebuild.graph import ops, ports
from rebuild.graph.builder import Builder
from rebuild.graph.values import apply
from rebuild.passes.rounding import round_weights
from rebuild.verify.rounded import paired_returns
from tests.support import baselines
from tests.support.graphs import bundle_of
from tests.support.paths import PENDULUM

RNG = np.random.default_rng(0)
OBS = np.float32(RNG.uniform(-1, 1, (400, 3)))
HIDDEN, LAST = RNG.normal(size=(400, 3)), RNG.normal(size=(2, 400)) / 20


def recorded(policy):
    np.savez("steps.npz", obs=OBS, action=policy.predict(OBS)[0])
    return "--against", "steps.npz"


def small(head, space):
    builder = Builder()
    x = activations.tanh(layers.linear(builder.observation("float32", (3,)), HIDDEN))
    return bundle_of(builder.finish(head(layers.linear(x, LAST)), space))


def test_against_a_recording_exports_are_still_held_to_the_bundle(cli, verify):
    cli("extract", PENDULUM, "--weights", "float16"), cli("onnx", "bundle")
    against = recorded(rebuild.extract(PENDULUM))
    status, report, _ = verify("bundle", "policy.onnx", *against)
    ours, export = report["comparisons"]
    assert (status, report["verdict"]) == (0, "within rounding") and "float16" in report["notes"][0]
    assert ours["moved"] > 50 and ours["largest_error"] > 2e-4
    assert export["reference"] == "bundle" and export["largest_error"] < 5e-5

    # This export is nearer to the recording than the bundle is, and is still not the bundle's.
    cli("onnx", PENDULUM)
    model = onnx.load("policy.onnx")
    del model.metadata_props[:]
    onnx.save(model, "policy.onnx")
    status, report, _ = verify("bundle", "policy.onnx", *against)
    assert status == 1 and report["conclusion"].startswith("policy.onnx differs from the bundle")


@pytest.mark.parametrize("bound", [1.0, 1e-3])
@pytest.mark.parametrize("fault", [None, lambda x: x * 1.01, lambda x: x + (x - x) / (x - x)])
def test_a_small_fault_is_more_than_rounding_explains(verify, fault, bound):
    def policy(change):
        return small(lambda x: activations.tanh(change(x) if change else x) * bound, ports.Box(-bound, bound))

    rebuild.Policy(round_weights(policy(fault))).save("bundle")
    status, report, _ = verify("bundle", *recorded(rebuild.Policy(policy(None))))
    assert status == ("by more than its rounded weights explain" in report["conclusion"]) == bool(fault)


def test_a_discrete_action_may_differ_only_where_rounding_can_decide_it(verify):
    exact = small(lambda x: (x * 300.0).cast("int64"), None)
    rebuild.Policy(round_weights(exact)).save("bundle")
    status, report, _ = verify("bundle", *recorded(rebuild.Policy(exact)))
    assert (status, report["verdict"]) == (0, "within rounding") and report["comparisons"][0]["near_ties"] > 5
    actions = np.load("steps.npz")["action"]
    actions[7, 1] += 3
    np.savez("steps.npz", obs=OBS, action=actions)
    status, report, _ = verify("bundle", "--against", "steps.npz")
    assert status == 1 and any("row 7, element 1" in note for note in report["notes"])


def test_if_rounding_decides_most_actions_nothing_is_shown(verify):
    exact = small(lambda x: apply(ops.Sin, x * 2e3).clip(-0.7, 0.7), ports.Box(-2, 2))
    rebuild.Policy(round_weights(exact)).save("bundle")
    status, report, _ = verify("bundle", *recorded(rebuild.Policy(exact)))
    assert (status, report["verdict"]) == (1, "inconclusive")


@pytest.mark.slow
def test_a_recurrent_policy_against_its_library(cli, verify, tmp_path):
    settings = {"policy_kwargs": {"lstm_hidden_size": 32, "net_arch": []}}
    model = baselines.make_model(RecurrentPPO, "MlpLstmPolicy", baselines.make_env(), **settings)
    path, _ = baselines.save(model, tmp_path)
    assert "Rounding moved the action" in cli("extract", path, "--weights", "float16")[1]
    status, report, _ = verify("bundle", "--against", path, "--trust-code")
    assert (status, report["verdict"]) == (0, "within rounding")


class Picky(baselines.Noise):
    """Pays for the first action, on an observation at which the two scores are a hair apart."""

    def step(self, action):
        return self.reset()[0], float(action == 0), True, False, {}

    def reset(self, *, seed=None, options=None):
        return np.full(5, 0.5, np.float32), {}


@pytest.mark.slow
@pytest.mark.parametrize("loses", [False, True])
def test_returns_on_the_same_seeds_enter_the_verdict(cli, verify, tmp_path, monkeypatch, loses):
    pair = baselines.VECTOR, spaces.Discrete(2)
    spec = gym.envs.registration.EnvSpec("Picky-v0", lambda: Picky(*pair), disable_env_checker=True)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    model = baselines.make_model(
        DQN, "MlpPolicy", baselines.make_env(*pair), policy_kwargs={"net_arch": [400]}
    )
    path, _ = baselines.save(model, tmp_path)
    exact, rounded = (
        np.diff(rebuild.extract(path, outputs="scores", weights=it).run(np.full(5, 0.5))["scores"])[0]
        for it in (None, "float16")
    )
    head = model.q_net.q_net[-1]
    head.bias.data[1] -= (exact + rounded) / 2
    if (rounded > exact) != loses:
        head.weight.data.neg_(), head.bias.data.neg_()
    baselines.save(model, tmp_path)
    cli("extract", path, "--weights", "float16")
    status, report, _ = verify("bundle", "--against", path, "--trust-code", "--env", spec.id)
    assert report["returns"] == {"library": [loses] * 20, "bundle": [not loses] * 20}
    assert (status, report["comparisons"][0]["wrong"]) == (loses, 0)
    assert ("earns less" in report["conclusion"]) == loses and "same 20 seeds" in report["notes"][1]


@pytest.mark.parametrize(
    ("ours", "loses"),
    [([99, 99, 99, 99], False), ([20, 150, 60, 110], False), ([90, 92, 89, 91], True), ([np.nan] * 4, True)],
)
def test_a_loss_counts_if_it_is_neither_small_nor_noise(ours, loses):
    assert paired_returns(ours, [100] * 4)[1] == loses
