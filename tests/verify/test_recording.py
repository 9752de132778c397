"""`verify --against recording.npz`."""

import numpy as np
import pytest

from rebuild.compose import activations
from rebuild.graph import ports
from rebuild.policy import Policy
from tests.support.graphs import bundle_of
from tests.support.robots import Case
from tests.support.small_graphs import graph_of


@pytest.fixture(params=["rsl_rl-2.3.3-lstm"])
def run(request, cli, tmp_path, monkeypatch):
    case = Case(request.param, tmp_path)
    assert cli("extract", case.folder, *case.arguments)[0] == 0
    return case


@pytest.mark.parametrize("run", ["rsl_rl-2.3.3-lstm", "rsl_rl-6.1.0-cnn", "skrl-1.1"], indirect=True)
def test_a_match_needs_no_trust_and_covers_the_exports(run, cli, verify):
    cli("onnx", "bundle")
    np.savez_compressed(
        "log.npz", reward=np.zeros(3), **{k: x.astype(float) for k, x in run.recorded.items()}
    )
    status, report, _ = verify("bundle", "policy.onnx", "--against", "log.npz")
    assert (status, report["conclusion"]) == (0, "bundle and policy.onnx agree with the recording.")
    assert report["samples"][0]["rows"] == len(run.recorded["action"])


@pytest.mark.parametrize("run", ["rsl_rl-2.3.3-lstm", "skrl-1.1"], indirect=True)
def test_a_mismatch_shows_the_first_wrong_row_and_element(run, verify):
    right = run.recorded["action"][17, 2]
    run.recorded["action"][[17, 30], [2, 0]] = 7.5
    np.savez("log.npz", **run.recorded)
    status, report, error = verify("bundle", "--against", "log.npz")
    assert (status, report["comparisons"][0]["wrong"]) == (1, 2)
    assert "differs from the recording" in error
    start, end = report["notes"][0].split(": it gives ")
    assert start == "bundle first differs in row 17, element 2, counted from 0"
    assert float(end.removesuffix(", and the recording has 7.5.")) == pytest.approx(right, abs=1e-5)


def test_a_checkpoint_with_a_wrong_option_is_found_out(cli, verify, tmp_path):
    run = Case("rsl_rl-1.0.2", tmp_path)
    for name, status in (("selu", 0), ("elu", 1)):
        assert verify(run.folder, "--activation", name, "--against", run.folder / "expected.npz")[0] == status


def test_recorded_noise_is_played_again(cli, verify, tmp_path):
    run = Case("skrl-1.4.3-jax", tmp_path)
    policy, noise = (
        run.extract(sample=True),
        np.random.default_rng(0).normal(size=run.recorded["action"].shape),
    )
    policy.save("bundle")
    assert verify("bundle", "--against", run.folder / "expected.npz")[0] == 0
    action = policy.run(run.recorded["obs"], noise=noise)["action"]
    for extra, status in (({"noise": noise}, 0), ({}, 1)):
        np.savez("log.npz", obs=run.recorded["obs"], action=action, **extra)
        assert verify("bundle", "--against", "log.npz")[0] == status


@pytest.mark.parametrize(
    "change, words",
    [
        (
            lambda it: it.update(observation=it.pop("obs")),
            "lacks obs. It has action, episode_start, observation",
        ),
        (lambda it: it.pop("episode_start"), "lacks episode_start"),
        (lambda it: it.update({name: x[:0] for name, x in it.items()}), "one or more: action has 0"),
        (lambda it: it.update(obs=it["obs"][:5]), "obs has 5"),
        (lambda it: it.update(obs=it["obs"][:, :7]), "[batch, 9], not [48, 7]"),
        (
            lambda it: it.update({name: x[:9] for name, x in it.items()}, obs=it["obs"][0]),
            "9 actions, and 1 obs",
        ),
        (lambda it: it.update(action=it["action"][:, :3]), "float32[3], and the policy's float32[4]"),
        (lambda it: it["obs"].put(9 * 6, np.nan), "obs in log.npz holds NaN or infinity, in row 6"),
        (lambda it: it["episode_start"].fill(False), "true in the first"),
        (lambda it: it.update(obs=np.full(48, "text")), "plain numbers"),
        (lambda it: it.update(action_mask=np.ones((48, 4))), "takes no action mask"),
    ],
)
def test_a_recording_that_does_not_fit(run, verify, change, words):
    change(run.recorded)
    np.savez("log.npz", **run.recorded)
    status, _, error = verify("bundle", "--against", "log.npz")
    assert (status, words in error) == (1, True), error


def test_other_refusals(run, verify, tmp_path):
    assert "does not exist" in verify("bundle", "--against", "log.npz")[2]
    (tmp_path / "log.npz").write_text("obs,action")
    assert "not an .npz file" in verify("bundle", "--against", "log.npz")[2]
    assert "--env does not go" in verify("bundle", "--against", "log.npz", "--env", "Pendulum-v1")[2]


@pytest.mark.parametrize("run", ["rsl_rl-2.3.3-lstm", "skrl-1.1"], indirect=True)
def test_one_row_decides(run, verify):
    first = {name: x[:1] for name, x in run.recorded.items()}
    for error, verdict in ((0, "match"), (0.01, "mismatch")):
        np.savez("log.npz", **first | {"action": first["action"] + error})
        assert verify("bundle", "--against", "log.npz")[1]["verdict"] == verdict


@pytest.mark.parametrize(
    ("function", "obs", "action", "verdict"),
    [
        (activations.tanh, [0.3, 30], [np.tanh(0.3), 1], "match"),
        (lambda x: x / x.sum(0), [1, 3], [0.25, 0.75], "match"),
        (activations.tanh, [-30, 30], [-1, 1], "inconclusive"),
        (lambda x: x + 0.37, [0, 0], [0.37, 0.37], "inconclusive"),
        (lambda x: activations.relu(x) + 0.37, [-1, -2], [0.37, 0.37], "inconclusive"),
        (lambda x: x.argmax(), [0.3, 0.8], 1, "inconclusive"),
    ],
)
def test_one_row_is_a_match_only_if_its_action_follows_the_observation(
    verify, function, obs, action, verdict
):
    Policy(bundle_of(graph_of(function, ports.Box()))).save("bundle")
    np.savez("log.npz", obs=[obs], action=[action])
    assert verify("bundle", "--against", "log.npz")[1]["verdict"] == verdict
