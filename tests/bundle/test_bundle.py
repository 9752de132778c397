import hashlib
import json
import re
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rebuild
from rebuild import bundle
from rebuild.graph import ops
from tests.support.graphs import bundle_of, op_graph, random_graph
from tests.support.paths import ROOT

SCHEMA = ROOT / "architectures" / "bundle.schema.json"


@pytest.fixture
def folder(tmp_path):
    rebuild.extract(ROOT / "examples" / "sbx_td3.zip").save(tmp_path / "bundle")
    return tmp_path / "bundle"


def edit(folder, change):
    path = folder / "architecture.json"
    descriptor = json.loads(path.read_text())
    change(descriptor)
    path.write_text(json.dumps(descriptor))


@pytest.mark.slow
@pytest.mark.parametrize("graph", [*map(op_graph, ops.OPS), *map(random_graph, range(10))])
def test_a_bundle_is_strict_json_fits_the_schema_and_survives_saving(graph, tmp_path):
    bundle.save(bundle_of(graph), tmp_path / "first")
    loaded = bundle.load(tmp_path / "first")
    assert (loaded.graph.inputs, loaded.graph.nodes, loaded.graph.outputs) == (
        graph.inputs,
        graph.nodes,
        graph.outputs,
    )
    for name, tensor in graph.tensors.items():
        np.testing.assert_array_equal(loaded.graph.tensors[name], tensor, strict=True)

    bundle.save(loaded, tmp_path / "second")
    for name in ("architecture.json", "weights.safetensors"):
        assert (tmp_path / "first" / name).read_bytes() == (tmp_path / "second" / name).read_bytes()
    descriptor = json.loads(
        (tmp_path / "first" / "architecture.json").read_text(), parse_constant=pytest.fail
    )
    descriptor["nodes"] = list({node["op"]: node for node in descriptor["nodes"]}.values())
    jsonschema.Draft202012Validator(json.loads(SCHEMA.read_text())).validate(descriptor)


def test_metadata_is_free_and_kept(folder, tmp_path):
    edit(folder, lambda it: it.update(metadata={"robot": {"joints": [1, 2]}}))
    rebuild.load(folder).save(tmp_path / "again")
    assert json.loads((tmp_path / "again" / "architecture.json").read_text())["metadata"] == {
        "robot": {"joints": [1, 2]}
    }


def test_a_descriptor_saved_by_a_windows_editor(folder):
    before, path = rebuild.load(folder).describe(), folder / "architecture.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert rebuild.load(folder).describe() == rebuild.load(path).describe() == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "change, words",
    [
        (lambda it: it.update(version=2, nodes="anything"), "version 2, which is newer"),
        (lambda it: it.update(version=0), "version"),
        (lambda it: it.update(format="other"), "format 'other'"),
        (lambda it: it.update(extra=1), "unknown field `extra`"),
        (lambda it: it["nodes"][1].update(op="swiglu"), r"swiglu.*nodes\[1\]"),
        (lambda it: it["nodes"][1].update(slope=2), r"slope.*nodes\[1\]"),
        (lambda it: it["nodes"][1].update(inputs=["later"]), r"nodes\[1\].*'later' is not"),
        (lambda it: it["nodes"][1].update(inputs=[]), "cannot take 0 inputs"),
        (lambda it: it["nodes"][1].update(inputs=["linear_1.bias"]), "all of its inputs are stored"),
        (lambda it: it["nodes"][1].update(name="linear_1"), "used twice"),
        (lambda it: it["nodes"][1].update(name="x); import os; ("), "not a valid name"),
        (lambda it: it["inputs"][0].update(shape=[4], space=None), r"must have shape \[64, 4\]"),
        (lambda it: it["inputs"][0].update(shape=[2**20, 2**20]), "past the limit"),
        (lambda it: it["inputs"][0].update(dtype="int64"), "takes float32"),
        (lambda it: it["inputs"][0].update(role="state"), "one observation"),
        (lambda it: it["inputs"][0].update(layout="chw"), "three axes"),
        (lambda it: it["inputs"][0]["space"].update(low=[1, 2]), "does not fit"),
        (lambda it: it["inputs"][0]["space"].update(low=99), "lower bound above"),
        (lambda it: it["outputs"][0].update(shape=[2]), "not a computed"),
        (lambda it: it["outputs"][0].update(name="torque"), "start with 'action'"),
        (lambda it: it["outputs"].append(it["outputs"][0] | {"name": "next_state"}), "go together"),
    ],
)
def test_an_invalid_descriptor(folder, change, words):
    edit(folder, change)
    with pytest.raises(rebuild.BundleError, match=words):
        rebuild.load(folder)


@pytest.mark.parametrize("name", ["architecture.json", "weights.safetensors"])
@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_a_damaged_bundle_writes_nothing(folder, name, damage, cli):
    path = folder / name
    path.unlink() if damage == "missing" else path.write_bytes(path.read_bytes()[:200])
    status, _, error = cli("torchscript", folder)
    assert (status, name in error, "rebuild extract" in error) == (1, True, True)
    assert not Path("policy.torchscript.pt").exists()


def test_one_flipped_bit_anywhere_in_the_weights(folder):
    path = folder / "weights.safetensors"
    whole = path.read_bytes()
    for position in np.random.default_rng(0).integers(0, len(whole), 30):
        path.write_bytes(
            whole[:position] + bytes([whole[position] ^ 1 << position % 8]) + whole[position + 1 :]
        )
        with pytest.raises(rebuild.BundleError, match="SHA-256"):
            rebuild.load(folder)


def test_a_changed_digit_anywhere_in_the_graph(folder):
    path = folder / "architecture.json"
    text = path.read_text()
    for digit in re.compile(r"\d").finditer(text, text.index('"provenance"'), text.index('"metadata"')):
        path.write_text(text[: digit.start()] + chr(ord(digit[0]) ^ 1) + text[digit.end() :])
        with pytest.raises(rebuild.BundleError):
            rebuild.load(folder)


def test_an_edited_graph_serves_only_as_a_descriptor(folder):
    before = rebuild.load(folder).predict([1, 0, 0.5])[0]
    edit(folder, lambda it: it["nodes"][1].update(op="tanh"))
    with pytest.raises(rebuild.BundleError, match=r"(?s)damaged or was edited.*--architecture"):
        rebuild.load(folder)
    edited = rebuild.extract(folder / "weights.safetensors", architecture=folder / "architecture.json")
    assert abs(edited.predict([1, 0, 0.5])[0] - before) > 1e-3


def test_a_formatter_may_sort_the_fields_and_shorten_whole_numbers(folder):
    before, path = rebuild.load(folder).describe(), folder / "architecture.json"
    text, count = re.subn(
        r"(\d)\.0(?=,|\s)", r"\1", json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True)
    )
    path.write_text(text)
    assert count and rebuild.load(folder).describe() == before


def test_weights_with_nan_are_reported_even_under_the_right_hash(folder):
    tensors = dict(bundle.load(folder).graph.tensors)
    weights = bundle.encode_tensors(tensors | {"linear_2.bias": tensors["linear_2.bias"] * np.nan})
    (folder / "weights.safetensors").write_bytes(weights)
    edit(folder, lambda it: it.update(weights_sha256=hashlib.sha256(weights).hexdigest()))
    with pytest.raises(rebuild.BundleError, match=r"linear_2\.bias holds NaN"):
        rebuild.load(folder)


@settings(max_examples=20)
@given(st.permutations(range(3)))
def test_tensors_are_saved_right_whatever_their_strides(axes):
    import safetensors.numpy

    tensor = np.arange(24, dtype=np.float32).reshape(2, 3, 4).transpose(axes)
    np.testing.assert_array_equal(safetensors.numpy.load(bundle.encode_tensors({"t": tensor}))["t"], tensor)


def test_a_huge_padding_cannot_hide_behind_a_huge_stride(tmp_path):
    bundle.save(bundle_of(op_graph("conv2d")), tmp_path)

    def pad(descriptor):
        node = next(node for node in descriptor["nodes"] if node["op"] == "conv2d")
        node.update(padding=[2**20] * 4, stride=[2**20] * 2)

    edit(tmp_path, pad)
    with pytest.raises(rebuild.BundleError, match="padded, it is past the limit"):
        rebuild.load(tmp_path)
