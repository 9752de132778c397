"""`verify --against`: the bundle and its exports against the real library."""

import base64
import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecNormalize

import rebuild
from rebuild.graph import reference
from rebuild.graph.graph import Graph
from rebuild.policy import Policy
from tests.support import baselines
from tests.support.graphs import bundle_of
from tests.support.paths import PENDULUM, SBX_LOADS_PENDULUM

pytestmark = pytest.mark.slow

AGAINST = ("--against", "model.zip", "--trust-code")
SMALL = {"policy_kwargs": {"net_arch": [12]}}


def saved(model, **options):
    """Writes model.zip, stats.pkl if there is a normaliser, and the bundle."""
    path, needed = baselines.save(model, Path())
    policy = rebuild.extract(path, **(options or needed))
    policy.save("bundle")
    return policy


def normalised(algorithm=SAC):
    return baselines.make_model(algorithm, "MlpPolicy", baselines.make_env(clip_obs=2.0), **SMALL)


def save_with_tensors(policy, change):
    graph = policy._bundle.graph
    tensors = {name: tensor.copy() for name, tensor in graph.tensors.items()}
    change(tensors)
    Policy(bundle_of(Graph(graph.inputs, graph.outputs, graph.nodes, tensors))).save("bundle")


def rewrite_zip(path, member, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile("model.zip", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, change(content) if name == member else content)


DICT = spaces.Dict(goal=baselines.VECTOR, room=spaces.Discrete(4), image=baselines.IMAGE)
MODELS = {
    "dict": (PPO, "MultiInputPolicy", DICT, spaces.MultiBinary(3), {"norm_obs_keys": ["goal"]}),
    "image": (DQN, "CnnPolicy", spaces.Box(0, 255, (36, 44, 2), np.uint8), spaces.Discrete(4), {}),
    "masked": (MaskablePPO, "MlpPolicy", baselines.VECTOR, spaces.MultiDiscrete([3, 4]), {}),
    "recurrent": (RecurrentPPO, "MlpLstmPolicy", baselines.VECTOR, baselines.BOUNDS, {"clip_obs": 2.0}),
}


@pytest.mark.parametrize("name", MODELS)
def test_agrees_with_stable_baselines(verify, name):
    algorithm, policy, observation, action, normalize = MODELS[name]
    model = baselines.make_model(
        algorithm, policy, baselines.make_env(observation, action, **normalize), **SMALL
    )
    saved(model, **{"channels_last": True} if name == "image" else {}).export("p.onnx")
    status, report, err = verify("bundle", "p.onnx", *AGAINST)
    assert (status, err, report["reference"]) == (0, "", "library")
    assert ("from stats.pkl" in report["reference_description"]) == bool(normalize)
    to_library = [it["subject"] for it in report["comparisons"] if it["reference"] == "library"]
    assert to_library == ["bundle", "p.onnx"]


@pytest.mark.skipif(not SBX_LOADS_PENDULUM, reason="needs the Python that saved the example")
def test_agrees_with_sbx(cli, verify):
    cli("extract", PENDULUM)
    status, report, _ = verify("bundle", "--against", PENDULUM, "--trust-code")
    assert (status, report["verdict"]) == (0, "match")
    assert "predict of sbx-rl" in report["reference_description"]


def test_runs_nothing_without_trust(cli, verify):
    cli("extract", PENDULUM)
    status, report, err = verify("bundle", "--against", PENDULUM)
    assert (status, report) == (1, None) and "--trust-code" in err


def test_catches_a_dropped_normaliser(verify):
    saved(normalised(), no_vecnormalize=True).export("p.onnx")
    assert verify("bundle", "p.onnx")[0] == 0
    status, report, _ = verify("bundle", "p.onnx", *AGAINST)
    assert status == 1 and all(it["wrong"] for it in report["comparisons"])
    assert any("stats.pkl was found and applied" in note for note in report["notes"])
    assert verify("bundle", *AGAINST, "--no-vecnormalize")[0] == 0


def change_a_weight(tensors):
    next(tensor for tensor in tensors.values() if tensor.shape == (12, 5))[3, 1] += 0.01


def swap_the_bounds(tensors):
    tensors["action_low"], tensors["action_scale"] = baselines.BOUNDS.high, -tensors["action_scale"]


@pytest.mark.parametrize("fault", [change_a_weight, swap_the_bounds])
def test_catches_a_fault_in_the_bundle(verify, fault):
    save_with_tensors(saved(normalised()), fault)
    status, report, err = verify("bundle", *AGAINST)
    assert (status, report["verdict"]) == (1, "mismatch")
    assert "bundle differs from the library" in err


def test_catches_a_state_that_is_never_reset(verify, monkeypatch):
    settings = {"policy_kwargs": {"lstm_hidden_size": 6, "net_arch": []}}
    graph = saved(
        baselines.make_model(RecurrentPPO, "MlpLstmPolicy", baselines.make_env(), **settings)
    )._bundle.graph
    kept = {}

    def forgetful(graph, feeds):
        *obs, state = feeds
        results = run(graph, [*obs, kept.get(len(state), state)])
        kept[len(state)] = results[-1]
        return results

    run = reference.run
    assert graph.state and verify("bundle", *AGAINST)[0] == 0
    monkeypatch.setattr(reference, "run", forgetful)
    assert verify("bundle", *AGAINST)[1]["verdict"] == "mismatch"


@pytest.mark.parametrize(
    ("model", "statistics"),
    [
        ("rl_model_50_steps.zip", "rl_model_vecnormalize_50_steps.pkl"),
        ("Env-v0.zip", "Env-v0/vecnormalize.pkl"),
    ],
)
def test_prefers_the_statistics_that_belong_to_the_model(verify, model, statistics):
    trained = normalised()
    saved(trained)
    Path(statistics).parent.mkdir(exist_ok=True)
    Path("model.zip").rename(model), Path("stats.pkl").rename(statistics)
    trained.get_vec_normalize_env().obs_rms.mean += 1
    trained.get_vec_normalize_env().save("rl_model_vecnormalize_100_steps.pkl")
    status, report, _ = verify("bundle", "--against", model, "--trust-code")
    assert status == 0 and statistics in report["reference_description"]


def test_finds_the_statistics_inside_a_zipped_run(verify):
    saved(normalised())
    with zipfile.ZipFile("run.zip", "w") as archive:
        archive.write("model.zip", "run/Env-v0.zip")
        archive.write("stats.pkl", "run/Env-v0/vecnormalize.pkl")
    Path("stats.pkl").unlink()
    status, report, _ = verify("bundle", "--against", "run.zip", "--trust-code")
    assert status == 0 and "vecnormalize.pkl" in report["reference_description"]


def test_does_not_guess_between_statistics_and_loads_no_other_pickle(verify):
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("sprung"),)

    saved(normalised())
    Path("buffer.pkl").write_bytes(pickle.dumps(Trap()))
    Path("other.pkl").write_bytes(Path("stats.pkl").read_bytes())
    status, _, err = verify("bundle", *AGAINST)
    assert status == 1 and "other.pkl, stats.pkl" in err
    assert verify("bundle", *AGAINST, "--vecnormalize", "stats.pkl")[0] == 0
    assert not Path("sprung").exists()


def test_asks_for_statistics_that_training_used(verify):
    saved(normalised(PPO).learn(8))
    Path("stats.pkl").unlink()
    status, report, err = verify("bundle", *AGAINST)
    assert (status, report) == (1, None) and "--vecnormalize FILE" in err


def test_a_match_without_the_statistics_that_training_used_says_so(verify):
    saved(normalised(PPO).learn(8), no_vecnormalize=True)
    status, report, _ = verify("bundle", *AGAINST, "--no-vecnormalize")
    assert status == 0 and any("Training ran under VecNormalize" in note for note in report["notes"])


def test_asks_about_statistics_beside_a_model_that_was_last_trained_without(verify):
    normalised().get_vec_normalize_env().save("stats.pkl")
    saved(
        baselines.make_model(PPO, "MlpPolicy", baselines.make_env(), **SMALL).learn(8), no_vecnormalize=True
    )
    status, report, err = verify("bundle", *AGAINST)
    assert (status, report) == (1, None) and "stats.pkl fits it" in err
    assert verify("bundle", *AGAINST, "--no-vecnormalize")[0] == 0


def test_asks_for_statistics_that_an_off_policy_zip_shows(verify):
    env = baselines.make_env(spaces.Box(4, 6, (5,)), clip_obs=2.0)
    saved(baselines.make_model(SAC, "MlpPolicy", env, **SMALL).learn(8), no_vecnormalize=True)
    Path("stats.pkl").unlink()
    status, report, err = verify("bundle", *AGAINST)
    assert (status, report) == (1, None) and "trained under VecNormalize" in err


@pytest.mark.parametrize("algorithm", [SAC, PPO])
def test_applies_statistics_one_folder_up_only_if_the_zip_speaks_for_them(verify, algorithm):
    model = normalised(algorithm).learn(8)
    saved(model), model.save("models/best.zip")
    against = ("--against", "models/best.zip", "--trust-code")
    status, report, _ = verify("bundle", *against)
    assert status == 0 and "from stats.pkl" in report["reference_description"]

    model.get_env().clip_obs, model.get_env().obs_rms.mean = 50.0, np.full(5, 90.0)
    model.get_env().save("stats.pkl")
    status, report, err = verify("bundle", *against)
    assert status == 1 and "One folder up lie statistics that fit: stats.pkl" in f"{report} {err}"


def test_says_which_of_several_files_reproduces_the_saved_observation(verify):
    saved(normalised().learn(8))
    baselines.make_env(clip_obs=0.1).save("other.pkl")
    status, _, err = verify("bundle", *AGAINST)
    assert status == 1 and "The likeliest is stats.pkl (which reproduces" in err


def test_refuses_statistics_that_the_zip_contradicts(verify):
    saved(normalised(PPO).learn(8))
    VecNormalize(baselines.make_env()).save("fresh.pkl")
    status, report, err = verify("bundle", *AGAINST, "--vecnormalize", "fresh.pkl")
    assert (status, report) == (1, None) and "never updated" in err


@pytest.mark.parametrize("write", [BasePolicy.save, torch.save], ids=["policy.save", "torch.save"])
def test_a_policy_alone_is_run_by_predict(verify, write):
    model = normalised()
    policy = saved(model)
    write(model.policy, "policy.pt")
    against = ("--against", "policy.pt", "--trust-code")
    status, report, _ = verify("bundle", *against)
    assert status == 0 and "SACPolicy.predict" in report["reference_description"]
    save_with_tensors(policy, swap_the_bounds)
    assert verify("bundle", *against)[1]["verdict"] == "mismatch"


def test_a_checkpoint_that_stands_for_the_bundle_is_read_without_its_library(verify, monkeypatch):
    saved(baselines.make_model(PPO, "MlpPolicy", baselines.make_env(), **SMALL))
    assert verify("model.zip", *AGAINST)[0] == 0
    monkeypatch.setattr(torch.nn.Tanh, "forward", lambda self, x: x.sin())
    assert verify("model.zip", *AGAINST)[1]["verdict"] == "mismatch"


@pytest.mark.parametrize("option", [["--channels-last"], ["--action-low", "0"], ["--group", "a"]])
def test_an_option_that_does_not_apply_is_refused(verify, option):
    saved(normalised())
    status, report, err = verify("bundle", *AGAINST, *option)
    assert (status, report) == (1, None) and option[0] in err


def test_another_policy_is_named(cli, verify):
    saved(normalised())
    cli("extract", PENDULUM)
    status, _, err = verify("bundle", *AGAINST)
    assert status == 1 and "the bundle takes obs: float32[3]" in err


def test_a_partial_load_is_the_failure_of_stable_baselines(verify):
    def drop_a_tensor(content):
        weights, written = torch.load(io.BytesIO(content)), io.BytesIO()
        del weights["actor.mu.weight"]
        torch.save(weights, written)
        return written.getvalue()

    saved(normalised())
    rewrite_zip("model.zip", "policy.pth", drop_a_tensor)
    status, report, err = verify("bundle", *AGAINST)
    assert (status, report) == (1, None)
    assert "Stable-Baselines3 failed to load" in err and "nothing against the bundle" in err


def test_a_policy_that_does_not_unpickle_is_the_failure_of_sbx(cli, verify):
    """SBX's own `load` only warns of it, and then acts with fresh weights."""

    def rename_a_class(content):
        data = json.loads(content)
        pickled = base64.b64decode(data["policy"][":serialized:"]).replace(b"RLTrainState", b"RLTrainStats")
        data["policy"][":serialized:"] = base64.b64encode(pickled).decode()
        return json.dumps(data)

    cli("extract", PENDULUM)
    rewrite_zip(PENDULUM, "data", rename_a_class)
    status, report, err = verify("bundle", *AGAINST)
    assert (status, report) == (1, None) and "SBX failed to load" in err
