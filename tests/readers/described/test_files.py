"""Every kind of file that holds bare weights, and what `inspect` says of them."""

import json
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import rebuild
from rebuild import limits
from tests.support.rllib import Case

OBS = torch.linspace(-2, 2, 12).reshape(3, 4)


def arrays(layer, prefix=""):
    return {prefix + name: tensor.numpy() for name, tensor in layer.state_dict().items()}


def training_checkpoint(layer, path):
    optimizer = torch.optim.Adam(layer.parameters())
    saved = {"step": 3, "agents": [{"model": layer.state_dict()}], "optimizer": optimizer.state_dict()}
    saved["again"] = saved
    torch.save(saved | {"random": np.random.default_rng(), "names": np.array(["a"])}, path)


def zip_of_sb3(layer, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed, packed.open("policy.pth", "w") as member:
        torch.save(nn.ModuleDict({"action_net": layer}).state_dict(), member)


def numpy_with(save, **more):
    def write(layer, path):
        with path.open("wb") as file:
            save(file, **arrays(layer, "params/dense/"), **more)

    return write


def flax_msgpack(layer, path):
    import flax

    path.write_bytes(flax.serialization.to_bytes({"step": 1, "nets": [arrays(layer)]}))


WRITERS = {
    "state dict": ("", lambda layer, path: torch.save(layer.state_dict(), path)),
    "old torch": (
        "",
        lambda layer, path: torch.save(layer.state_dict(), path, _use_new_zipfile_serialization=False),
    ),
    "training checkpoint": ("agents.0.model", training_checkpoint),
    "whole module": ("actor", lambda layer, path: torch.save({"actor": layer, "tied": layer}, path)),
    "safetensors": (
        "",
        lambda layer, path: safetensors.torch.save_file(layer.state_dict(), path, {"a": "b"}),
    ),
    "npz": ("params/dense", numpy_with(np.savez)),
    "compressed npz": ("params/dense", numpy_with(np.savez_compressed, settings={"pickled": True})),
    "msgpack": ("nets.0", flax_msgpack),
    "pickle": ("1", lambda layer, path: path.write_bytes(pickle.dumps((None, arrays(layer))))),
    "SB3": ("action_net", zip_of_sb3),
}


@pytest.fixture
def layer(disturbed):
    return disturbed(nn.Linear(4, 2))


@pytest.mark.parametrize("kind", WRITERS)
def test_each_kind_is_read_whatever_its_name(described, layer, tmp_path, kind):
    prefix, write = WRITERS[kind]
    write(layer, tmp_path / "renamed")
    policy = described(tmp_path / "renamed", [{"op": "linear", "layer": prefix}])
    np.testing.assert_allclose(policy.predict(OBS)[0], layer(OBS), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "kind"), [("policy_state.pt", "state dict"), ("policy_state.pkl", "pickle")]
)
def test_a_name_alone_does_not_make_a_file_rllibs(described, layer, tmp_path, name, kind):
    prefix, write = WRITERS[kind]
    write(layer, tmp_path / name)
    policy = described(tmp_path / name, [{"op": "linear", "layer": prefix}])
    np.testing.assert_allclose(policy.predict(OBS)[0], layer(OBS), atol=1e-6)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_truncated_file_is_refused(described, layer, tmp_path, kind):
    prefix, write = WRITERS[kind]
    path = tmp_path / "cut"
    write(layer, path)
    whole = path.read_bytes()
    for length in (0, 5, len(whole) // 2, len(whole) - 9):
        path.write_bytes(whole[:length])
        with pytest.raises(rebuild.CheckpointError):
            described(path, [{"op": "linear", "layer": prefix}])


@pytest.mark.parametrize("kind", [kind for kind in WRITERS if kind not in ("SB3", "whole module")])
def test_inspect_lists_the_tensors(cli, layer, tmp_path, kind):
    prefix, write = WRITERS[kind]
    write(layer, tmp_path / "weights")
    name = f"{prefix}{'/' if '/' in prefix else '.' * bool(prefix)}weight"
    status, printed, _ = cli("inspect", "weights", "--json")
    assert (status, json.loads(printed)["tensors"][name]) == (0, {"dtype": "float32", "shape": [2, 4]})
    status, printed, _ = cli("inspect", "weights")
    assert status == 0
    assert [name, "float32", "[2,", "4]"] in [line.split() for line in printed.splitlines()]
    status, _, error = cli("extract", "weights")
    assert (status, "--architecture" in error) == (1, True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("kind", ["state dict", "safetensors"])
def test_other_precisions(described, layer, tmp_path, kind, dtype):
    WRITERS[kind][1](layer.to(dtype), tmp_path / "weights")
    policy = described(tmp_path / "weights", [{"op": "linear", "layer": ""}])
    np.testing.assert_allclose(policy.predict(OBS)[0], layer.float()(OBS), atol=1e-6)


def test_a_real_sb3_zip(described, tmp_path):
    from stable_baselines3 import TD3

    from tests.support.baselines import make_env, make_model

    model = make_model(TD3, "MlpPolicy", make_env(), policy_kwargs={"net_arch": [8]})
    model.save(tmp_path / "model.zip")
    nodes = [{"op": "linear", "layer": "actor.mu.0"}, {"op": "relu"}, {"op": "linear", "layer": "actor.mu.2"}]
    policy, obs = described(tmp_path / "model.zip", [*nodes, {"op": "tanh"}], (5,)), torch.randn(4, 5)
    np.testing.assert_allclose(policy.predict(obs)[0], model.actor(obs).detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "hidden", "last", "clip"),
    [
        (
            "v2-9-ppo-mean-std-filter",
            ["_hidden_layers.0._model.0", "_hidden_layers.1._model.0"],
            "_logits._model.0",
            "inf",
        ),
        (
            "ppo-mean-std-filter",
            ["encoder.encoder.net.mlp.0", "encoder.encoder.net.mlp.2"],
            "pi.net.mlp.0",
            4,
        ),
    ],
)
def test_rllib_gives_its_filter_too(described, tmp_path, name, hidden, last, clip):
    recorded = Case(name, tmp_path)
    space = recorded.extract().describe()["outputs"][0]["space"]
    low, high = np.broadcast_arrays(space["low"], space["high"])
    nodes = [
        {"op": "standardize", "inputs": ["_", "observation_filter.mean", "observation_filter.std"]},
        {"op": "clip", "inputs": ["_", "-inf" if clip == "inf" else -clip, clip]},
        *(node for layer in hidden for node in ({"op": "linear", "layer": layer}, {"op": "tanh"})),
        {"op": "linear", "layer": last},
        {"op": "slice", "stop": 3},
        {"op": "clip", "inputs": ["_", -1, 1]},
        {"op": "mul", "inputs": ["_", ((high - low) / 2).tolist()]},
        {"op": "add", "inputs": ["_", ((high + low) / 2).tolist()]},
    ]
    recorded.check(described(recorded.path, nodes, (5,)))
    with pytest.raises(rebuild.OptionError, match=r"unused: observation_filter.mean, observation_filter.std"):
        described(recorded.path, nodes[2:], (5,))
    forgetful = described(recorded.path, nodes[2:], (5,), no_normalize=True)
    assert "connectors" in forgetful.describe()["not_seen"]
    assert any("MeanStdFilter" in note for note in forgetful.notes)


def test_inspect_lists_an_rllib_custom_model(cli, tmp_path):
    status, printed, _ = cli("inspect", Case("v2-9-dqn-custom-model", tmp_path).path)
    assert status == 0
    assert "advantage_module.A._model.0.weight" in printed
    assert "custom_model" in printed


def test_inspect_still_refuses_what_has_no_tensors(cli, tmp_path):
    (tmp_path / "settings.pkl").write_bytes(pickle.dumps({"gamma": 0.9}))
    assert cli("inspect", "settings.pkl")[:2] == (1, "")


def test_a_module_is_chosen_only_in_rllib(described, tmp_path):
    recorded = Case("multi-agent-two-modules", tmp_path)
    nodes = [{"op": "linear", "layer": "encoder.encoder.net.mlp.0"}]
    left, right = (
        described(recorded.path, nodes, (5,), {"module": it}).describe() for it in ("left", "right")
    )
    assert left["fingerprint"] != right["fingerprint"]
    with pytest.raises(rebuild.OptionError, match="left, right"):
        described(recorded.path, nodes, (5,))
    with pytest.raises(rebuild.OptionError, match="only to an RLlib checkpoint"):
        described({"w": OBS}, [], options={"module": "left"})


def test_names_that_clash_or_multiply(described):
    with pytest.raises(rebuild.CheckpointError, match=r"Two tensors .* 'a\.b'"):
        described({"a.b": OBS, "a": {"b": OBS}}, [])
    nested = [OBS]
    for _ in range(70):
        nested = [nested, nested]
    with pytest.raises(rebuild.CheckpointError, match="past the limit"):
        described({"tree": nested}, [])


def test_vecnormalize_is_not_forgotten_under_a_descriptor(described, tmp_path):
    from stable_baselines3 import PPO

    from tests.support import baselines

    env = baselines.make_env(action_space=baselines.spaces.Discrete(6), clip_obs=2.0)
    model = baselines.make_model(PPO, "MlpPolicy", env, policy_kwargs={"net_arch": []}).learn(8)
    path, options = baselines.save(model, tmp_path)
    nodes = [{"op": "linear", "layer": "action_net"}, {"op": "argmax", "axis": 0}]
    with pytest.raises(rebuild.OptionError, match=r"trained under VecNormalize.*stats\.pkl"):
        described(path, nodes, (5,))
    with pytest.raises(rebuild.OptionError, match=r"shape \[5\], and the descriptor has no such input"):
        described(path, nodes, (1, 5), options)

    obs = baselines.observations(baselines.VECTOR, 50)
    built_in, left_out = (described(path, nodes, (5,), it) for it in (options, {"no_vecnormalize": True}))
    baselines.assert_same(built_in.predict(obs)[0], baselines.library_action(model, obs))
    baselines.assert_same(left_out.predict(obs)[0], model.predict(obs, deterministic=True)[0])
    assert (built_in.predict(obs)[0] != left_out.predict(obs)[0]).any()


def test_a_large_safetensors_file_is_within_the_limits(described, tmp_path, monkeypatch):
    monkeypatch.setattr(limits._Allowance.__init__, "__defaults__", (1000, 1000, 1000))
    layer = nn.Linear(4, 5000).requires_grad_(False)
    safetensors.torch.save_file(layer.state_dict(), tmp_path / "weights")
    policy = described(tmp_path / "weights", [{"op": "linear", "layer": ""}])
    np.testing.assert_allclose(policy.predict(OBS)[0], layer(OBS), atol=1e-6)


@pytest.mark.parametrize("value", ["1e999", r'"\ud800"'])
def test_metadata_that_no_bundle_could_hold(layer, tmp_path, value):
    torch.save(layer.state_dict(), tmp_path / "weights")
    fields = '"inputs": [{"shape": [4]}], "nodes": [{"op": "linear", "layer": ""}]'
    (tmp_path / "net.json").write_text(f'{{{fields}, "metadata": {{"a": {value}}}}}')
    with pytest.raises(rebuild.BundleError, match="not valid JSON"):
        rebuild.extract(tmp_path / "weights", architecture=tmp_path / "net.json")
