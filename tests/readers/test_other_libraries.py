"""Files of libraries that have no reader are known, and their refusals name a route.

The layouts are those of TensorFlow 2.15, d3rlpy 2.8, Tianshou 0.5 to 2.1 and Sample Factory 2.1.
"""

import pickle
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import rebuild
from rebuild.readers.own_code import search

GRAPH = b"\x08\x01\x12\x90\xa3\x02\n\xdf\x0e"
SHARD = "data-00000-of-00001"
OBJECTS, NAMES = b"\0\0\x06_CHECKPOINTABLE_OBJECT_GRAPH", b"\0\0\x06dense/bias"
SAVED_MODEL = {
    "saved_model.pb": GRAPH,
    "fingerprint.pb": b"\x08\x8c\xd6",
    "keras_metadata.pb": b"\n\xe2\x06",
    "variables/variables.index": OBJECTS,
    f"variables/variables.{SHARD}": b"\x12\n",
}
WEIGHTS = {"checkpoint": b'model_checkpoint_path: "dqn"', "dqn.index": OBJECTS, f"dqn.{SHARD}": b"\xa0I"}
VERSION_1 = WEIGHTS | {"dqn.index": NAMES, "dqn.meta": b"\n\xda\x1e"}
UNKNOWN = "checkpoint that rebuild knows"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(search, "folders_around", lambda _: [tmp_path])  # Not all of the temporary folder.


def write(files, folder="run"):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content)


def refusal(path):
    with pytest.raises(rebuild.RebuildError) as caught:
        rebuild.extract(path)
    return str(caught.value)


def zipped():
    return shutil.make_archive("packed", "zip", ".", "run")


def state(*names):
    return {name: torch.ones(1) for name in names}


@pytest.mark.parametrize("given", ["", "variables", *SAVED_MODEL])
def test_any_part_of_a_saved_model(given):
    write(SAVED_MODEL, "my actor")
    said = refusal(Path("my actor", given))
    assert "a TensorFlow SavedModel." in said
    assert "`python -m tf2onnx.convert --saved-model 'my actor' --output policy.onnx`" in said


def test_a_saved_model_that_is_zipped_or_renamed():
    write(SAVED_MODEL)
    for path in (zipped(), shutil.copy("run/saved_model.pb", "actor.pb")):
        assert "in a folder DIR" in (said := refusal(path)) and "--saved-model DIR" in said


def test_a_frozen_graph_and_a_tflite_file():
    write({"frozen.pb": b"\n=\n\x03obs", "policy.bin": b"\x1c\0\0\0TFL3\x14\0"})
    assert "--graphdef run/frozen.pb --inputs INPUT:0" in refusal("run/frozen.pb")
    assert "--tflite run/policy.bin --output" in refusal("run/policy.bin")


@pytest.mark.parametrize("given", ["", "dqn", *VERSION_1])
def test_any_part_of_a_checkpoint_with_its_graph(given):
    write(VERSION_1)
    assert "--checkpoint run/dqn.meta --inputs" in refusal(Path("run", given))


def test_the_step_is_not_chosen_for_the_user():
    write(VERSION_1 | {name.replace("dqn", "dqn-2"): content for name, content in VERSION_1.items()})
    assert "--checkpoint NAME.meta" in refusal("run")
    assert "--checkpoint run/dqn-2.meta" in refusal("run/dqn-2")
    assert "Unpack it. Convert it" in refusal(zipped())


@pytest.mark.parametrize("given", ["", "dqn", *WEIGHTS])
def test_any_part_of_a_checkpoint_of_weights(cli, given):
    write(WEIGHTS)
    status, _, said = cli("c", Path("run", given))
    assert status and "a TensorFlow checkpoint, which has only weights" in said and "model.keras" in said


@pytest.mark.parametrize("start", [b"\x08", b"\x80", b"\x85"], ids=["onnx", "pickle", "msgpack"])
def test_weights_that_start_as_another_format_does(start):
    write(WEIGHTS | {f"dqn.{SHARD}": start + b"\x01\x02\x03"})
    assert "TensorFlow checkpoint" in refusal(f"run/dqn.{SHARD}")


@pytest.mark.parametrize(("gone", "lacks"), [("dqn.meta", "its graph"), (f"dqn.{SHARD}", "its weights")])
def test_a_checkpoint_that_lacks_a_file(gone, lacks):
    write({name: content for name, content in VERSION_1.items() if name != gone})
    assert f"lacks {lacks}" in refusal("run/dqn")


def test_other_files_of_these_names_are_not_tensorflows():
    write({"scene.meta": b"fileFormatVersion: 2", "words.index": b"IxF2"})
    for given in ("run", "run/scene.meta", "run/words.index"):
        assert UNKNOWN in refusal(given)
    write(WEIGHTS | {"saved_model.pb": b"version https://git-lfs.github.com/spec/v1"})
    torch.save(state("weight"), "run/checkpoint")
    assert "only a state_dict" in refusal("run/checkpoint")
    assert "LFS" in refusal("run/saved_model.pb")


def test_an_export_beside_a_checkpoint_is_the_shorter_way():
    write(VERSION_1 | {"Walker.onnx": b"\x08\x07"})
    assert "Give the file itself" in refusal("run")


def test_a_d3_file_and_its_folder():
    write({"model_20.d3": pickle.dumps({"torch": b"PK", "config": "{}", "version": "2.8.1"})})
    for path in ("run/model_20.d3", "run", zipped()):
        assert 'd3rlpy.load_learnable(FILE).save_policy("policy.pt")' in refusal(path)
    write({"versions.pkl": pickle.dumps({"torch": "2.13", "numpy": "2.4"})})
    assert UNKNOWN in refusal("run/versions.pkl")


def test_a_run_of_sample_factory():
    write({"config.json": b"{}", "checkpoint_p0/checkpoint_000000006_768.pth": b"PK"})
    for path in ("run", "run/checkpoint_p0", zipped()):
        assert "checkpoints of Sample Factory" in refusal(path)


ACTOR = state("actor.preprocess.model.model.0.weight", "actor.mu.model.0.weight")
PROGRESS = {"train_step": 6, "env_steps": 768, "best_performance": 0.0}
STATE_DICTS = [
    ("d3rlpy", "from_json", {"q_funcs": state("0._encoder._layers.0.weight"), "actor_optim": {}}),
    ("d3rlpy", "from_json", {"imitator": state("_encoder._layers.0.weight"), "optim": {}}),
    ("Tianshou", "policy.map_action", ACTOR),
    ("Tianshou", "VectorEnvNormObs", {"model": ACTOR, "obs_rms": None}),
    ("Tianshou", "compute_q_value", state("model.model.model.0.weight", "model_old.model.model.0.weight")),
    ("Tianshou", "policy.map_action", state("policy.model.net.0.weight") | {"_optimizers": []}),
    (
        "Sample Factory",
        "prepare_and_normalize_obs",
        PROGRESS | {"model": state("action_parameterization.distribution_linear.weight")},
    ),
]


@pytest.mark.parametrize(("library", "route", "saved"), STATE_DICTS)
def test_a_state_dict_of_a_library(cli, library, route, saved):
    torch.save(saved, "saved.pt")
    assert f"a state_dict of {library}, which lacks" in (said := refusal("saved.pt")) and route in said
    status, listing, _ = cli("inspect", "saved.pt")
    assert status == 0 and ".weight" in listing and route in listing


@pytest.mark.parametrize(
    "saved",
    [
        state("model.model.model.0.weight"),
        state("model.0.weight", "model_old.0.weight"),
        state("actor.preprocess.0.weight", "actor.mu.model.0.weight"),
        state("policy.0.weight") | {"optimizers": [], 3: None},
        {"policy": state("_encoder.0.weight"), "q_funcs": state("0.fc.weight"), "actor_optim": {}},
        PROGRESS | {"model": state("fc.weight")},
    ],
)
def test_a_similar_state_dict_is_nobodys(saved):
    torch.save(saved, "saved.pt")
    assert "only a state_dict" in refusal("saved.pt")


def test_a_source_still_reads_a_state_dict_of_tianshou():
    layer = nn.Linear(3, 2)
    saved = {f"policy.model.fc.{name}": tensor for name, tensor in layer.state_dict().items()}
    torch.save(saved | {"_optimizers": []}, "saved.pt")
    Path("net.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.fc = nn.Linear(3, 2)\n"
        "    def forward(self, obs):\n"
        "        return self.fc(obs)\n"
    )
    assert "policy.map_action" in (said := refusal("saved.pt")) and "net.py" not in said
    policy = rebuild.extract("saved.pt", source="net.py", module="policy.model", head="none")
    np.testing.assert_allclose(policy.predict([1, 1, 1])[0], layer(torch.ones(3)).detach(), atol=1e-6)


@pytest.mark.parametrize("module", ["tianshou.policy.modelfree.sac", "tianshou.algorithm.modelfree.sac"])
def test_a_pickled_policy_of_tianshou(monkeypatch, module):
    cls = type("SAC", (nn.Module,), {"__module__": module})
    for name in ("tianshou", module):
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(SAC=cls))
    torch.save(cls(), "policy.pt")
    assert "a pickled policy of Tianshou" in (said := refusal("policy.pt")) and "map_action" in said
