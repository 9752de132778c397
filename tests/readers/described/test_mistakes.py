"""A descriptor that is wrong gives the path to the bad value, and what was probably meant."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import rebuild
from rebuild import limits
from rebuild.readers.described.form import NODE_TYPES

PARTS = {"first": nn.Linear(4, 8), "last": nn.Linear(8, 2), "memory": nn.LSTM(4, 3, bidirectional=True)}
WEIGHTS = {
    "model": nn.ModuleDict(PARTS).state_dict(),
    "w": torch.ones(4, 6),
    "critic": PARTS["last"].state_dict(),
}
FIRST = {"op": "linear", "layer": "model.first"}


@pytest.mark.parametrize(
    ("node", "where", "words"),
    [
        ({"op": "lineer"}, "nodes[1].op", ["no op 'lineer'", "nearest are: linear"]),
        ({"layer": "last"}, "nodes[1]", ["missing required field `op`"]),
        ({"op": "conv2d", "strides": 2}, "nodes[1].strides", ["no such field", "nearest are: stride"]),
        ({"op": "conv2d", "padding": "SAME"}, "nodes[1].padding", ["'SAME'", "same"]),
        ({"op": "gelu"}, "nodes[1]", ["`form`"]),
        ({"op": "gelu", "form": "tan"}, "nodes[1].form", ["nearest are: tanh"]),
        ({"op": "argmax", "axis": "last"}, "nodes[1].axis", ["`int`"]),
        ({"op": "argmax", "axis": 1}, "nodes[1]", ["float32[8] has no axis 1"]),
        ({"op": "linear"}, "nodes[1]", ["2 or 3 inputs, not 1", '"layer"']),
        ({"op": "linear", "layer": "last"}, "nodes[1].layer", ["no linear layer 'last'", "are: model.last"]),
        ({"op": "linear", "layer": "model.lats"}, "nodes[1].layer", ["are: model.last"]),
        (
            {"op": "linear", "layer": "model.first"},
            "nodes[1]",
            ["[8, 8], not [8, 4]", "fit are: model.last.weight"],
        ),
        ({"op": "linear", "inputs": ["obs", "w"]}, "nodes[1]", ["w [4, 6]", '"transposed": true']),
        ({"op": "linear", "inputs": ["_", "w"], "layer": "critic"}, "nodes[1].inputs", ["one input"]),
        (
            {"op": "linear", "inputs": ["_", "critic.wieght"]},
            "nodes[1].inputs[1]",
            ["are: critic.weight [2, 8]"],
        ),
        ({"op": "add", "inputs": ["_", "hiden"]}, "nodes[1].inputs[1]", ["are: hidden"]),
        ({"op": "add", "inputs": ["_", {"tensor": "v"}]}, "nodes[1].inputs[1].tensor", ["no tensor 'v'"]),
        (
            {"op": "add", "inputs": ["_", {"tensor": "w", "transpose": True}]},
            "nodes[1].inputs[1].transpose",
            ["are: transposed"],
        ),
        ({"op": "add", "inputs": ["_", [1, [2]]]}, "nodes[1].inputs[1]", ["must hold numbers"]),
        ({"op": "add", "inputs": ["_", ["1"]]}, "nodes[1].inputs[1]", ["must hold numbers"]),
        ({"op": "add", "inputs": ["_", [1, 2]]}, "nodes[1]", ["cannot broadcast float32[8] with float32[2]"]),
        ({"op": "gather", "inputs": ["_", [8]], "axis": 0}, "nodes[1]", ["within axis 0"]),
        ({"op": "reshape", "shape": [-1, -1]}, "nodes[1]", ["positive, but for one -1"]),
        ({"op": "gru", "inputs": ["_", "w", "critic.bias"]}, "nodes[1]", ["weight_hh must be a matrix"]),
        (
            {"op": "standardize", "inputs": ["_", [1, 2], 1]},
            "nodes[1]",
            ["mean of shape [2] does not fit [8]"],
        ),
        ({"op": "standardize", "inputs": ["_", 0, "_"]}, "nodes[1]", ["std must not depend on an input"]),
        (
            {"op": "add", "inputs": ["_", {"tensor": "critic.bias", "transposed": True}]},
            "nodes[1].inputs[1].tensor",
            ["critic.bias [2] has too few axes"],
        ),
        ({"op": "slice", "stop": 9}, "nodes[1]", ["0:9 is not inside"]),
        (
            {"op": "lstm", "inputs": ["obs"], "layer": "model.memory"},
            "nodes[1].layer",
            ["weight_ih_l0_reverse"],
        ),
        ({"op": "relu", "name": "hidden"}, "nodes[1].name", ["'hidden' is taken"]),
        ({"op": "relu", "inputs": ["obs"]}, "nodes[0]", ["nothing uses the result"]),
        ({"op": "broadcast", "shape": [99999, 99999, 8]}, "nodes[1]", ["past the limit"]),
    ],
)
def test_a_bad_node(described, node, where, words):
    with pytest.raises(rebuild.BundleError) as caught:
        described(WEIGHTS, [FIRST | {"name": "hidden"}, node])
    assert f"net.json, {where}: " in caught.value.problem
    assert [word for word in words if word not in str(caught.value)] == []


@pytest.mark.parametrize(
    ("fields", "where", "word"),
    [
        ({"output": []}, "output", "are: outputs"),
        ({"version": 2, "future": 1}, "version", "Upgrade"),
        ({"inputs": [{"shape": [4], "dtype": "float"}]}, "inputs[0].dtype", "are: float32"),
        ({"inputs": [{"shape": [4], "space": {"type": "Box"}}]}, "inputs[0].space.type", "are: box"),
        ({"inputs": [{"shape": [4], "space": {"type": "box", "hi": 1}}]}, "inputs[0].space.hi", "are: high"),
        ({"inputs": [{"shape": [-1, 4]}]}, "inputs[0].shape[0]", ">= 1"),
        ({"inputs": [{"shape": [4], "dtype": "uint8"}]}, "nodes[0]", '"cast"'),
        (
            {"inputs": [{"name": "a", "shape": [4]}, {"name": "b", "shape": [4]}]},
            "nodes[0].inputs[0]",
            "Name its",
        ),
        ({"inputs": [{"shape": [4]}, {"name": "state", "shape": [4]}]}, "outputs", "next_state"),
        ({"inputs": [{"name": "x", "role": "state", "shape": [4]}]}, "inputs[0].name", "name of the state"),
        ({"inputs": [{"name": "state", "shape": [4], "dtype": "int64"}]}, "inputs[0]", "state is float32"),
        ({"outputs": [{"name": "action"}, {"name": "action"}]}, "outputs[1]", "a name of its own"),
        (
            {
                "inputs": [{"shape": [4]}, {"name": "state", "shape": [3]}],
                "outputs": [{"name": "action"}, {"name": "next_state"}],
            },
            "outputs",
            "[8]",
        ),
        ({"outputs": [{"name": "actions"}]}, "outputs", "none is named 'action'"),
        ({"outputs": [{"name": "action", "shape": [2]}]}, "outputs[0].shape", "float32[8]"),
        ({"outputs": [{"name": "action", "value": "ob"}]}, "outputs[0].value", "are: obs"),
    ],
)
def test_a_bad_field(described, fields, where, word):
    with pytest.raises(rebuild.BundleError) as caught:
        described(WEIGHTS, [FIRST], **fields)
    assert f"net.json, {where}: " in caught.value.problem
    assert word in str(caught.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{\n"nodes": [1,]}', "line 2 column"),
        ('{"nodes": [], "nodes": []}', "'nodes' twice"),
        ('{"nodes": [Infinity]}', '"inf"'),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "`object`"),
        (None, "is missing"),
    ],
    ids=["comma", "repeat", "infinity", "deep", "list", "missing"],
)
def test_bad_text(cli, text, words):
    torch.save(WEIGHTS, "weights.pt")
    if text is not None:
        Path("net.json").write_text(text)
    status, _, error = cli("extract", "weights.pt", "--architecture", "net.json")
    assert (status, words in error, len(error.splitlines()), Path("bundle").exists()) == (1, True, 2, False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_windows_editor_changes_nothing(cli, encoding):
    torch.save(WEIGHTS, "weights.pt")
    text = json.dumps(
        {"notes": ["±1"], "inputs": [{"shape": [4]}], "nodes": [FIRST]}, indent=1, ensure_ascii=False
    )
    Path("clean.json").write_bytes(text.encode())
    Path("windows.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    for name in ("clean", "windows"):
        assert cli("extract", "weights.pt", "--architecture", f"{name}.json", "-o", name)[0] == 0
    for file in Path("clean").iterdir():
        assert file.read_bytes() == Path("windows", file.name).read_bytes()


@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [("NODES", 3, "nodes: there are more than 3"), ("TENSOR_ELEMENTS", 15, "30 elements")],
)
def test_a_descriptor_past_a_limit(described, monkeypatch, limit, value, words):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(rebuild.BundleError, match=words):
        described(WEIGHTS, [FIRST, *[{"op": "relu"}] * 3])


@pytest.mark.parametrize(
    ("option", "value", "wanted"),
    [("trust_code", "false", "True or False"), ("agents", 0, "a positive integer"), ("module", 1, "a name")],
)
def test_an_option_of_the_wrong_type(described, option, value, wanted):
    with pytest.raises(rebuild.OptionError, match=f"{option} must be {wanted}"):
        described(WEIGHTS, [FIRST], options={option: value})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"vecnormalize": "stats.pkl", "no_vecnormalize": True}, "contradict each other"),
        ({"outputs": ["value"]}, "has no output 'value'"),
    ],
)
def test_options_that_do_not_fit(described, options, words):
    with pytest.raises(rebuild.OptionError, match=words):
        described(WEIGHTS, [FIRST], options=options)


def test_unused_tensors_are_reported(described):
    policy = described(WEIGHTS, [FIRST])
    assert policy.notes[0].endswith("critic.* (2), model.last.* (2), model.memory.* (8), w.")


def test_a_bundles_hash_is_checked(described, tmp_path):
    described(WEIGHTS, [FIRST]).save(tmp_path / "one")
    described({"model.first.weight": torch.ones(8, 4)}, [FIRST]).save(tmp_path / "other")
    with pytest.raises(rebuild.BundleError, match="weights_sha256"):
        rebuild.extract(
            tmp_path / "other/weights.safetensors", architecture=tmp_path / "one/architecture.json"
        )


NUMBERS = st.integers(-3, 5)
OPERANDS = st.sampled_from(
    ["_", "obs", "w", "critic.bias", "inf", {"tensor": "w", "transposed": True}, [], [0, 1], 2]
)
SETTINGS = (
    NUMBERS
    | st.lists(NUMBERS, max_size=4)
    | st.sampled_from(["same", "erf", "int64", "critic", "model.first"])
)


@st.composite
def any_node(draw):
    op = draw(st.sampled_from(sorted(NODE_TYPES)))
    fields = [
        field for field in NODE_TYPES[op].__struct_fields__ if field not in ("name", "inputs", "comment")
    ]
    chosen = draw(st.fixed_dictionaries({}, optional=dict.fromkeys(fields, SETTINGS)))
    return {"op": op, "inputs": draw(st.lists(OPERANDS, max_size=5)), **chosen}


@pytest.mark.slow
def test_any_node_gives_a_policy_or_the_place_of_its_mistake(described, tmp_path):
    torch.save(WEIGHTS, tmp_path / "once.pt")
    policies = []

    @settings(max_examples=150)
    @given(any_node(), st.sampled_from([(), (4,), (2, 4, 6)]))
    def attempt(node, shape):
        try:
            policies.append(described(tmp_path / "once.pt", [node], shape))
        except rebuild.BundleError as error:
            assert "net.json" in error.problem
        except rebuild.CheckpointError as error:
            assert "NaN or infinity" in error.problem

    attempt()
    assert policies
