"""Keras's files as users keep them, and weights alone."""

import json
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest

import rebuild
from tests.support.exports import assert_close
from tests.support.keras_models import L, chain, frozen
from tests.support.paths import ROOT

MLP = ROOT / "architectures/keras_mlp.json"


def assert_acts_as(saved, file, **options):
    assert_close(rebuild.extract(file, head="none", **options).predict(saved.obs)[0], saved.predict())


def test_renamed_unpacked_and_zipped_again(mlp, tmp_path):
    assert_acts_as(mlp, shutil.copy(mlp.h5, tmp_path / "agent.keras"))
    assert_acts_as(mlp, shutil.copy(mlp.zip, tmp_path / "agent.h5"))
    assert_acts_as(mlp, folder := mlp.unpacked())
    assert_acts_as(mlp, shutil.make_archive(tmp_path / "again", "zip", tmp_path, folder.name))


def test_a_folder_of_models(mlp, tmp_path):
    with pytest.raises(rebuild.CheckpointError, match=r"the file itself, unpacked: model\.h5, model\.keras"):
        rebuild.extract(tmp_path, head="none")


def test_paths_from_windows(mlp):
    with h5py.File((folder := mlp.unpacked()) / "model.weights.h5", "r+") as file:
        for name in list(file["layers"]):
            file.move(f"layers/{name}", f"layers\\{name}")
    assert_acts_as(mlp, folder)


def test_a_trained_model_with_its_optimiser(mlp):
    mlp.model.compile("adam", "mse")
    mlp.model.fit(mlp.obs, mlp.obs, verbose=0)
    for file in (mlp.h5, mlp.zip):
        mlp.model.save(file)
        assert_acts_as(mlp, file)


def test_the_config_of_early_keras_2(mlp):
    """It is a list of layers, of which the first has the input's shape. Long lists of names are split."""
    with h5py.File(mlp.h5, "r+") as file:
        _, first, *rest = json.loads(file.attrs["model_config"])["config"]["layers"]
        first["config"] |= {"batch_input_shape": [None, 4], "dtype": "float32"}
        config = json.dumps({"class_name": "Sequential", "config": [first, *rest]})
        file.attrs.update(model_config=np.bytes_(config), keras_version=np.bytes_("2.1.6"))
        attributes = file["model_weights/dense"].attrs
        for index, name in enumerate(attributes.pop("weight_names")):
            attributes[f"weight_names{index}"] = [np.bytes_(name)]
    assert_acts_as(mlp, mlp.h5)


def test_an_inner_models_weights_with_numbered_names(saved):
    """In graph mode, the second model that a process builds names `dense`'s weights `dense_1/kernel`."""
    inner = [frozen(L.Dense(3, name="dense")), L.BatchNormalization(), L.Dense(3, name="dense_1")]
    nested = saved(chain((3,), trunk := chain((3,), *inner)))

    def renamed(change):
        with h5py.File(nested.h5, "r+") as file:
            group = file[f"model_weights/{trunk.name}"]
            tensors = change([(name, group.pop(name)[()]) for name in group.attrs["weight_names"]])
            group.update(tensors)
            group.attrs["weight_names"] = [name for name, _ in tensors]
        return nested.h5

    numbered = lambda name: name.replace("/dense_1/", "/dense_1_1/").replace("/dense/", "/dense_1/")  # noqa: E731
    assert_acts_as(nested, renamed(lambda tensors: [(numbered(name) + ":0", x) for name, x in tensors]))
    with pytest.raises(rebuild.CheckpointError, match="in another order"):
        rebuild.extract(renamed(lambda tensors: tensors[::-1]), head="none")


def test_a_version_that_is_no_text(mlp, tmp_path):
    ((folder := mlp.unpacked()) / "metadata.json").write_text('{"keras_version": "3.\\ud800"}')
    rebuild.extract(folder, head="none").save(tmp_path / "bundle")
    assert rebuild.load(tmp_path / "bundle").describe()["provenance"]["versions"] == {"keras": "3.\\ud800"}


def test_reading_imports_no_framework(mlp):
    code = f"import rebuild, sys; rebuild.extract({str(mlp.zip)!r}, head='argmax'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"h5py", "keras", "torch", "jax", "tensorflow"} & set(modules.split()) == {"h5py"}


def test_without_h5py(mlp):
    """In a new process, where no module of the reader has been imported yet."""
    code = "import sys; sys.modules['h5py'] = None; from rebuild.cli import run; sys.exit(run())"
    for arguments in (["extract", mlp.h5, "--head", "none"], ["extract", mlp.zip, "--architecture", MLP]):
        done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
        assert (done.returncode, "Traceback" in done.stderr) == (1, False)
        assert "the extra `keras`" in done.stderr


@pytest.fixture
def weights(mlp, tmp_path):
    mlp.model.save_weights(tmp_path / "dqn.weights.h5")
    return tmp_path / "dqn.weights.h5"


def test_each_way_forward_from_weights_alone(mlp, weights, cli, tmp_path):
    status, _, error = cli("extract", weights, "--head", "argmax")
    assert status == 1
    assert all(word in error for word in ("Keras", "`save`", "--config", "--architecture"))
    (config := tmp_path / "dqn.json").write_text(mlp.model.to_json())
    assert_acts_as(mlp, weights, config=config)
    assert "layers/dense_2/vars/0" in cli("inspect", weights)[1]
    expected = mlp.predict().argmax(1)
    assert len(set(expected)) > 1
    for file in (weights, mlp.zip):
        np.testing.assert_array_equal(rebuild.extract(file, architecture=MLP).predict(mlp.obs)[0], expected)


def test_the_config_of_a_twin_with_other_names(mlp, weights, tmp_path):
    hidden = [L.Dense(4, "relu", name=name) for name in ("dense", "other")]
    twin = chain((4,), *hidden, L.Dropout(0.5), L.Dense(4, name="q"))
    (config := tmp_path / "twin.json").write_text(twin.to_json())
    with h5py.File(mlp.h5, "r+") as file:
        del file.attrs["model_config"]
    for file in (weights, mlp.h5):
        assert_acts_as(mlp, file, config=config)


def test_a_config_that_lacks_a_kind_of_layer(tmp_path):
    chain((4,), L.BatchNormalization(), L.Dense(2)).save_weights(weights := tmp_path / "dqn.weights.h5")
    (config := tmp_path / "dqn.json").write_text(chain((4,), L.Dense(2)).to_json())
    with pytest.raises(rebuild.CheckpointError, match="no layer for layers/batch_normalization/vars/0"):
        rebuild.extract(weights, head="none", config=config)


def test_a_config_that_does_not_belong(mlp, weights, tmp_path):
    (config := tmp_path / "dqn.json").write_text(chain((4,), *(L.Dense(4) for _ in range(2))).to_json())
    with pytest.raises(rebuild.CheckpointError, match="not one for each layer"):
        rebuild.extract(weights, head="none", config=config)
    with pytest.raises(rebuild.OptionError, match="holds its own"):
        rebuild.extract(mlp.h5, head="none", config=config)
    with pytest.raises(rebuild.CheckpointError, match="not the config of a Keras model"):
        rebuild.extract(weights, head="none", config=MLP)


def described(tmp_path, width, *nodes):
    (path := tmp_path / "network.json").write_text(
        json.dumps({"inputs": [{"shape": [width]}], "nodes": nodes})
    )
    return path


def test_a_descriptor_names_the_layers_of_keras_2(tmp_path):
    case = ROOT / "tests/readers/keras/recorded/2.15-shared_between_models-h5"
    layers = [
        "dense_4/dense_4",
        "dense/dense",
        "model/dense_2",
        "dense/dense",
        "model/dense_1",
        "dense_3/dense_3",
    ]
    nodes = [{"op": "linear", "layer": f"model_weights/{layer}"} for layer in layers]
    nodes = [*nodes[:2], {"op": "tanh"}, *nodes[2:4], {"op": "tanh"}, *nodes[4:]]
    policy = rebuild.extract(case / "model.h5", architecture=described(tmp_path, 3, *nodes))
    recorded = np.load(case / "expected.npz")
    assert_close(policy.predict(recorded["obs"])[0], recorded["action"])

    kernel = {"tensor": "model_weights/dense/dense/kernel:0", "transposed": True}
    with pytest.raises(rebuild.OptionError, match="dense/bias:0"):
        rebuild.extract(
            case / "model.h5", architecture=described(tmp_path, 3, {"op": "linear", "inputs": ["_", kernel]})
        )


def test_a_descriptor_that_leaves_out_a_normaliser_or_a_bias(saved, tmp_path):
    model = saved(chain((4,), L.Normalization(), L.Dense(2)))
    dense, statistics = {"op": "linear", "layer": "layers/dense"}, "layers/normalization/vars"
    with pytest.raises(rebuild.OptionError, match=f"{statistics}/0, {statistics}/1\\."):
        rebuild.extract(model.zip, architecture=described(tmp_path, 4, dense))
    nodes = [{"op": "sqrt", "inputs": [f"{statistics}/1"], "name": "std"}]
    nodes += [{"op": "standardize", "inputs": ["obs", f"{statistics}/0", "std"]}]
    assert_acts_as(model, model.zip, architecture=described(tmp_path, 4, *nodes, dense))
    bare = {"op": "linear", "inputs": ["_", {"tensor": "layers/dense/vars/0", "transposed": True}]}
    with pytest.raises(rebuild.OptionError, match="layers/dense/vars/1"):
        rebuild.extract(model.zip, architecture=described(tmp_path, 4, *nodes, bare))
