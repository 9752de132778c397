"""Every type in every container is read, or named. None may go missing, as a bias could without a trace."""

import io
import json
import pickle

import ml_dtypes
import msgspec
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import rebuild

WEIGHT, BIAS = np.eye(2, 4, dtype="f4"), np.array([3.0, 6.0], "f4")
NODES = [{"op": "linear", "layer": "a"}]


def written(save):
    def write(tree):
        save(tree, file := io.BytesIO())
        return file.getvalue()

    return write


def with_jax(tree):
    import jax

    return pickle.dumps(jax.tree.map(jax.numpy.asarray, tree))


def with_flax(tree):
    import flax

    return flax.serialization.to_bytes(tree)


OF_ARRAYS = {
    "pickle": pickle.dumps,
    "jax": with_jax,
    "flax": with_flax,
    "npz": written(lambda tree, file: np.savez(file, **tree)),
}
OF_TENSORS = {
    "torch": written(torch.save),
    "pickled torch": pickle.dumps,
    "safetensors": safetensors.torch.save,
}


def saved(folder, container, bias):
    weight = torch.from_numpy(WEIGHT) if container in OF_TENSORS else WEIGHT
    (folder / "weights").write_bytes(
        (OF_ARRAYS | OF_TENSORS)[container]({"a.weight": weight, "a.bias": bias})
    )
    return folder / "weights"


def bias_as(dtype, container):
    if container in OF_TENSORS:
        return torch.from_numpy(BIAS).to(getattr(torch, dtype))
    return BIAS.astype(getattr(ml_dtypes, dtype, dtype))


@pytest.mark.parametrize("container", OF_ARRAYS | OF_TENSORS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "uint16", "uint32", "int8"])
def test_a_type_that_one_container_gives_comes_from_all(described, tmp_path, container, dtype):
    path = saved(tmp_path, container, bias_as(dtype, container))
    nodes = [
        {"op": "cast", "inputs": ["a.bias"], "to": "float32", "name": "bias"},
        {"op": "linear", "inputs": ["obs", "a.weight", "bias"]},
    ]
    if (container, dtype) == ("npz", "bfloat16"):
        with pytest.raises(rebuild.CheckpointError, match=r"a\.bias is void16 .*bfloat16"):
            described(path, nodes)
    else:
        assert described(path, nodes).predict(np.ones(4))[0].tolist() == [4, 7]


@pytest.mark.parametrize("container", OF_ARRAYS | OF_TENSORS)
@pytest.mark.parametrize(
    ("dtype", "name"),
    [("float8_e4m3fn", "float8|F8_E4M3"), ("float8_e5m2", "e5m2"), ("complex64", "complex|C64")],
)
def test_any_other_type_is_named_when_it_is_needed(described, tmp_path, container, dtype, name):
    path = saved(tmp_path, container, bias_as(dtype, container))
    with pytest.raises(rebuild.CheckpointError, match=rf"(?i)tensor a\.bias is .*({name})"):
        described(path, NODES)
    without = described(path, [{"op": "linear", "inputs": ["_", "a.weight"]}], options={"accept": "config"})
    assert "unused: a.bias" in without.notes[-1]


@pytest.mark.parametrize(
    ("container", "bias", "name"),
    [
        ("torch", torch.from_numpy(BIAS).to_sparse(), "_rebuild_sparse_tensor"),
        ("pickle", np.ma.array(BIAS, mask=[True, False]), "MaskedArray"),
        ("pickle", BIAS.view(np.recarray), "recarray"),
    ],
    ids=["sparse", "masked", "subclass"],
)
def test_any_other_kind_of_array_is_named(described, cli, tmp_path, container, bias, name):
    path = saved(tmp_path, container, bias)
    with pytest.raises(rebuild.CheckpointError, match=rf"tensor a\.bias is .*{name}"):
        described(path, NODES)
    assert name in json.loads(cli("inspect", path, "--json")[1])["tensors"]["a.bias"]["dtype"]


def test_a_complex_array_of_msgpack_numpy(described, tmp_path):
    def packed(array):
        return {b"nd": True, b"type": array.dtype.str, b"shape": array.shape, b"data": array.tobytes()}

    tree = {"a": {"weight": packed(WEIGHT), "bias": packed(BIAS.astype("<c8"))}}
    (tmp_path / "weights").write_bytes(msgspec.msgpack.encode(tree))
    with pytest.raises(rebuild.CheckpointError, match=r"a\.bias is <c8"):
        described(tmp_path / "weights", NODES)


def test_a_type_that_is_newer_than_safetensors(described, tmp_path):
    (tmp_path / "weights").write_bytes(safetensors.numpy.save({"a.weight": WEIGHT}).replace(b"F32", b"Z32"))
    with pytest.raises(rebuild.CheckpointError, match="is Z32, which rebuild does not read"):
        described(tmp_path / "weights", NODES)


def test_a_png_is_not_taken_for_damaged_msgpack(described, cli, tmp_path):
    (tmp_path / "weights").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(100))
    with pytest.raises(rebuild.CheckpointError, match="not a checkpoint that rebuild knows"):
        described(tmp_path / "weights", NODES)
    assert "msgpack" not in cli("inspect", "weights")[2]


def test_inspect_tells_of_damage_in_a_file_of_weights(cli, tmp_path):
    (tmp_path / "weights").write_bytes(pickle.dumps({"a": WEIGHT})[:-9])
    assert "truncated or damaged pickle" in cli("inspect", "weights")[2]


def test_one_array_under_many_names_is_not_converted_without_end(described, tmp_path):
    array = np.ones((1000, 1000), ml_dtypes.bfloat16)
    (tmp_path / "weights").write_bytes(pickle.dumps([array] * 5000))
    with pytest.raises(rebuild.CheckpointError, match="past the limit"):
        described(tmp_path / "weights", [{"op": "linear", "inputs": ["_", "4999"]}], (1000,))
