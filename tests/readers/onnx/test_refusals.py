"""Each bad file gets a refusal that names its fault."""

import re
import sys
import time

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import rebuild
from rebuild.readers.onnx.rules import RULES, Rule
from tests.support.onnx_files import File, edit, ints, weights

ROW, IMAGE, STEP = [1, 4], [1, 2, 5, 5], [1, 1, 4]
BODY = helper.make_graph(
    [helper.make_node("Identity", ["x"], ["z"])], "", [], [onnx.ValueInfoProto(name="z")]
)
SPARSE = helper.make_sparse_tensor(numpy_helper.from_array(weights(1)), numpy_helper.from_array(ints(0)), [4])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.onnx"


def refuses(path, words, **options):
    start = time.process_time()
    with pytest.raises(rebuild.RebuildError, match=re.compile(words, re.DOTALL)):
        rebuild.extract(path, **options)
    assert time.process_time() - start < 3


def plain(path, opset=17):
    f = File(opset)
    return f.save(path, y=f.dense(f.input("x", ROW), 4, 3))


def lstm(f, x, *more, **attributes):
    return f("LSTM", x, weights(1, 8, 4), weights(1, 8, 2), *more, hidden_size=2, **attributes)


def whole(f, x):
    return f("Cast", x, to=TensorProto.INT64)


def resized(f, x, width, **attributes):
    return f("Resize", x, None, None, ints(1, width), **attributes)


def doubled(f, x, operator, **attributes):
    for _ in range(40):
        x = f(operator, x, x, **attributes)
    return x


NODES = {
    "by the operator RandomUniform": (ROW, lambda f, x: f("Add", x, f("RandomUniform", shape=ROW))),
    "Dropout .* training mode": (ROW, lambda f, x: f("Dropout", x, 0.5, np.array(True))),
    "does not read in opset 21: NonZero, Guess": (ROW, lambda f, x: f("Guess", f("NonZero", x))),
    "does not read in opset 21: Swish": (ROW, lambda f, x: f("Swish", x)),
    "custom operator or function Relu of the domain 'mine'": (ROW, lambda f, x: f("Relu", x, domain="mine")),
    "control flow.* If": (ROW, lambda f, x: f("If", np.array(True), then_branch=BODY, else_branch=BODY)),
    "a sparse tensor": (ROW, lambda f, x: f("Add", x, f("Constant", sparse_value=SPARSE))),
    "'lost' is no input": (ROW, lambda f, x: f("Add", x, "lost")),
    "comes before its input 't0_0'": (ROW, lambda f, x: f("Add", x, "t0_0")),
    "Unrecognized attribute: slope": (ROW, lambda f, x: f("Relu", x, slope=2.0)),
    "its input B cannot be float64": (ROW, lambda f, x: f("Add", x, np.ones(4))),
    "Gemm .* does not fit, at a batch of one": (ROW, lambda f, x: f.dense(x, 5, 3)),
    "its shape computed from the observation": (ROW, lambda f, x: f("Reshape", x, whole(f, x))),
    "is no shape": (ROW, lambda f, x: f("Reshape", x, ints(-1, -1))),
    "with the axis 2, of 2": (ROW, lambda f, x: f("Softmax", x, axis=2)),
    "an axis twice": (ROW, lambda f, x: f("ReduceSum", x, ints(1, -1))),
    "an empty list of axes": (ROW, lambda f, x: f("Squeeze", x, ints())),
    "backwards": (ROW, lambda f, x: f("Slice", x, ints(3), ints(2**63 - 1), ints(1), ints(-1))),
    "with sorted=0": (ROW, lambda f, x: f("TopK", x, ints(2), sorted=0, results=2)[0]),
    "has no top 5": (ROW, lambda f, x: f("TopK", x, ints(5), results=2)[0]),
    "is no equation for 1 inputs": (ROW, lambda f, x: f("Einsum", x, equation="i1->i")),
    "letters of both cases": (ROW, lambda f, x: f("Einsum", x, equation="aB")),
    "to take a diagonal": (IMAGE, lambda f, x: f("Einsum", x, equation="bcii->bci")),
    "with mode='linear'": (ROW, lambda f, x: resized(f, x, 8, mode="linear")),
    "nearest_mode='up'": (ROW, lambda f, x: resized(f, x, 8, nearest_mode="up")),
    "'tf_crop": (ROW, lambda f, x: resized(f, x, 8, coordinate_transformation_mode="tf_crop_and_resize")),
    "policy='not_larger'": (ROW, lambda f, x: resized(f, x, 8, keep_aspect_ratio_policy="not_larger")),
    "cannot be resized to": (ROW, lambda f, x: resized(f, x, 0)),
    "either scales or sizes": (ROW, lambda f, x: f("Resize", x)),
    "rounding decides": ([1, 14], lambda f, x: resized(f, x, 19)),
    "keep the shape": (ROW, lambda f, x: f("Resize", x, None, np.float32([1, 1.2]), nearest_mode="floor")),
    "cannot be split": (ROW, lambda f, x: f("Split", x, ints(1, 2), results=2, axis=1)[0]),
    "differ in more than axis 1": (ROW, lambda f, x: f("Concat", x, weights(2, 4), axis=1)),
    "mode='mirror'": (ROW, lambda f, x: f("Pad", x, ints(0, 1, 0, 1), mode="mirror")),
    "index is out of range": (ROW, lambda f, x: f("Gather", x, ints(4), axis=1)),
    "a place of its own": ([4], lambda f, x: f("ScatterND", x, ints(1, 1)[:, None], weights(2))),
    "reduction='add'": ([4], lambda f, x: f("ScatterND", x, ints(1)[:, None], weights(1), reduction="add")),
    "approximate='sigmoid'": (ROW, lambda f, x: f("Gelu", x, approximate="sigmoid")),
    "in float16": (ROW, lambda f, x: f("Cast", x, to=TensorProto.FLOAT16)),
    "in uint32": (ROW, lambda f, x: f("Cast", x, to=TensorProto.UINT32)),
    "to string": (ROW, lambda f, x: f("Cast", x, to=TensorProto.STRING)),
    "is complex64": (ROW, lambda f, x: f("CastLike", x, np.ones(1, np.complex64))),
    "ReduceMean .* on int64": (ROW, lambda f, x: f("ReduceMean", whole(f, x))),
    "divisor of zero": (ROW, lambda f, x: f("Div", whole(f, x), ints(0))),
    "divisor computed": (ROW, lambda f, x: f("Mod", ints(5), whole(f, x))),
    "an integer above 16,777,216": (ROW, lambda f, x: f("Add", whole(f, x), ints(2**24 + 1))),
    "is above 16,777,216": (ROW, lambda f, x: f("Reshape", x, f("Mul", ints(5001), ints(5001)))),
    "holds NaN": (ROW, lambda f, x: f("Mul", x, np.float32([1, 1, np.nan, 1]))),
    "further output": (IMAGE, lambda f, x: f("MaxPool", x, results=2, kernel_shape=[2, 2])[1]),
    "over 3 axes": ([1, 1, 3, 3, 3], lambda f, x: f("Conv", x, weights(1, 1, 2, 2, 2))),
    "kernel_shape is": (IMAGE, lambda f, x: f("Conv", x, weights(1, 2, 2, 2), kernel_shape=[3, 3])),
    "pads do not fit": (IMAGE, lambda f, x: f("Conv", x, weights(1, 2, 2, 2), pads=[1, 1])),
    "auto_pad='SAME' and pads": (IMAGE, lambda f, x: f("Conv", x, weights(1, 2, 2, 2), auto_pad="SAME")),
    "gaps": (IMAGE, lambda f, x: f("Conv", x, weights(1, 2, 2, 2), auto_pad="SAME_UPPER", dilations=[2, 2])),
    "ceil_mode": (IMAGE, lambda f, x: f("MaxPool", x, kernel_shape=[2, 2], auto_pad="VALID", ceil_mode=1)),
    "window is larger": (IMAGE, lambda f, x: f("MaxPool", x, kernel_shape=[6, 6])),
    "only padding": (IMAGE, lambda f, x: f("MaxPool", x, kernel_shape=[1, 1], pads=[1] * 4)),
    "training_mode=1": (ROW, lambda f, x: f("BatchNormalization", x, *[weights(4)] * 4, training_mode=1)),
    "of the batch": (ROW, lambda f, x: f("BatchNormalization", x, *[weights(4)] * 4, results=3)[0]),
    "direction='reverse'": (STEP, lambda f, x: lstm(f, x, direction="reverse")),
    "clip=1.0": (STEP, lambda f, x: lstm(f, x, clip=1.0)),
    "input_forget=1": (STEP, lambda f, x: lstm(f, x, input_forget=1)),
    "layout=1": (STEP, lambda f, x: lstm(f, x, layout=1)),
    "activations": (STEP, lambda f, x: lstm(f, x, activations=["Sigmoid", "Relu", "Tanh"])),
    "peepholes": (STEP, lambda f, x: lstm(f, x, None, None, None, None, weights(1, 6))),
    "sequence lengths": (STEP, lambda f, x: lstm(f, x, None, np.int32([0]))),
    "its state does not fit": (STEP, lambda f, x: lstm(f, x, None, None, weights(1, 1, 1))),
    "ONNX Runtime cannot run the file": (ROW, lambda f, x: f("Gemm", x, weights(4, 2), weights(3, 2))),
    "depends on no observation": (ROW, lambda f, x: f("Shape", x)),
    "leaves the shape of the input 'x' .* open.*--obs-shape": (["batch", "n"], lambda f, x: x),
    "rows affect each other.*--obs-shape": (["moves", 4], lambda f, x: f("Softmax", x, axis=0)),
    "first axis is dynamic, but is no batch": (["n", 4], lambda f, x: f("ReduceMax", x, ints(0))),
    "Expand .* past the limit": (ROW, lambda f, x: f("Expand", x, ints(2**40, 1))),
    "ConstantOfShape .* limit": (ROW, lambda f, x: f("Add", x, f("ConstantOfShape", ints(2**31, 4)))),
    "Range .* past the limit": (ROW, lambda f, x: f("Add", x, f("Range", 0.0, 1e12, 1.0))),
    "Tile .* past the limit": (ROW, lambda f, x: f("Tile", x, ints(2**20, 2**20))),
    "expands its data": (ROW, lambda f, x: f("Add", x, doubled(f, weights(1), "Concat", axis=0))),
    "elements in all": ([2**24], lambda f, x: doubled(f, x, "Add")),
    "past the limit of 8 axes": ([2**20, 2**20], lambda f, x: x),
}  # fmt: skip


@pytest.mark.parametrize("words", NODES)
def test_nodes(path, words):
    f, (dims, build) = File(21), NODES[words]
    refuses(f.save(path, y=build(f, f.input("x", dims))), words)


def test_upsample_does_not_shrink(path):
    f = File(9)
    refuses(f.save(path, y=f("Upsample", f.input("x", ROW), np.float32([1, 0.5]))), "a scale below 1")


def test_the_choices_are_listed(path):
    f = File()
    mean = f.dense(f.input("x", ROW), 4, 3)
    f.save(path, mu=mean, drawn=f("Multinomial", mean), version=f("Identity", 3.0))
    choices = r"--action-output: mu, drawn \(a sample, by Multinomial\), version \(a constant\)"
    refuses(path, f"several outputs.*{choices}")
    refuses(path, f"no output 'pi'.*{choices}", action_output="pi")
    refuses(path, "drawn by the operator Multinomial.*--action-output: mu.$", action_output="drawn")
    refuses(path, "no input 'h' for --state-pair.*It has: x", state_pair={"h": "mu"})
    refuses(path, "no output 'h' for --state-pair.*It has: mu", state_pair={"x": "h"})
    refuses(path, r"--obs-shape 5 does not fit 'x' \[1, 4\]", action_output="mu", obs_shape=[5])
    refuses(path, "--channels-last does not apply", channels_last=True)


@pytest.mark.parametrize(
    ("words", "name", "dims", "dtype"),
    [
        ("do not share their dynamic axis", "moves", [4], "float32"),
        ("do not share their dynamic axis", "moves", ["n_moves", 4], "float32"),
        ("'goal' .* is float16", "goal", ["batch", 4], "float16"),
        ("'h_in' .* is int64", "h_in", ["batch", 4], "int64"),
        ("open axis besides the batch", "h_in", ["batch", "width"], "float32"),
        (r"would feed it is float32\[1, 4\]", "h_in", ["batch", 1], "float32"),
    ],
)
def test_inputs(path, words, name, dims, dtype):
    f = File()
    y = f("Add", f.input("x", ["batch", 4]), f("Cast", f.input(name, dims, dtype), to=TensorProto.FLOAT))
    refuses(f.save(path, action=y, h_out=y), words)


def test_a_sample_that_is_fed_back_as_state(path):
    f = File()
    y = f("Add", f.input("x", ROW), f.input("h_in", ROW))
    refuses(f.save(path, y=y, h_out=f("RandomNormalLike", f("Neg", y))), "RandomNormalLike")


EDITS = {
    "has opset 8.*version_converter": lambda m: setattr(m.opset_import[0], "version", 8),
    "has opset 99.*Upgrade onnx": lambda m: setattr(m.opset_import[0], "version", 99),
    "truncated or damaged ONNX file": lambda m: m.ClearField("opset_import"),
    "'w0' is defined twice": lambda m: m.graph.initializer.append(m.graph.initializer[0]),
    "'w0' .* past the limit": lambda m: m.graph.initializer[0].dims.append(2**40),
    "'w0' is a truncated or damaged": lambda m: m.graph.initializer[0].dims.append(2),
    "limit of 20,000 nodes": lambda m: m.graph.node.extend([onnx.NodeProto()] * 70_000),
    "function Gemm": lambda m: m.functions.add(name="Gemm"),
    "description .* cannot be read": lambda m: helper.set_model_props(m, {"rebuild.json": "[1"}),
}


@pytest.mark.parametrize("words", EDITS)
def test_files(path, words):
    refuses(edit(plain(path), EDITS[words]), words)


def test_a_truncated_file_and_its_folder(path):
    path.write_bytes(plain(path).read_bytes()[:100])
    refuses(path, "truncated or damaged ONNX file")
    refuses(path.parent, "holds an exported policy.*policy.onnx")


@pytest.mark.parametrize(
    ("location", "more", "words"),
    [
        ("gone.data", {}, "gone.data, which is missing"),
        ("../secret", {}, "not a file in the same folder"),
        ("{outside}", {}, "not a file in the same folder"),
        ("link", {}, "not a file in the same folder"),
        ("below/secret", {}, "not a file in the same folder"),
        ("data", {"offset": "400"}, "damaged external data"),
        ("data", {"offset": "-4"}, "damaged external data"),
        ("data", {"length": "4"}, "damaged external data"),
        ("pointer", {}, "Git LFS pointer"),
    ],
)
def test_external_data(tmp_path, location, more, words):
    (folder := tmp_path / "model").joinpath("below").mkdir(parents=True)
    for file in (tmp_path / "secret", folder / "below" / "secret", folder / "data"):
        file.write_bytes(bytes(400))
    (folder / "link").symlink_to(tmp_path / "secret")
    (folder / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n" + "oid " * 20)

    def move(model):
        tensor = model.graph.initializer[0]
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": location.format(outside=tmp_path / "secret"), **more}.items():
            tensor.external_data.add(key=key, value=value)

    refuses(edit(plain(folder / "policy.onnx"), move), words)


def test_a_wrong_rule_is_caught_by_the_runtime_or_else_the_import_says_that_it_is_unchecked(
    path, monkeypatch
):
    f = File()
    y = f("Add", f.input("x", ROW), f.input("h_in", ROW))
    f.save(path, y=y, h_out=f("Neg", y))
    monkeypatch.setitem(RULES, "Neg", Rule(lambda x: x * -1.001, takes_data=False))
    refuses(path, "does not match ONNX Runtime: its next_state differs")
    monkeypatch.setitem(sys.modules, "rebuild.checking.onnx_runtime", None)
    assert "not compared with ONNX Runtime, which is not installed" in rebuild.extract(path).notes[0]


@pytest.mark.parametrize(
    ("words", "dims", "build"),
    [
        ("too large", [1, 1, 2000, 2000], lambda f, x: f("MaxPool", x, kernel_shape=[1000, 1000])),
        ("gave no result", ROW, lambda f, x: f("Sqrt", f("Sub", -1.0, f("Abs", x)))),
        ("lacks something", ROW, lambda f, x: f("Neg", f("Where", f("Less", x, 0.0), *np.int16([[1], [2]])))),
    ],
)
def test_an_import_that_cannot_be_compared_says_why(path, words, dims, build):
    f = File()
    assert words in rebuild.extract(f.save(path, y=build(f, f.input("x", dims)))).notes[0]


def test_a_missing_package_names_the_extra(path, monkeypatch):
    plain(path)
    monkeypatch.setitem(sys.modules, "onnx", None)
    refuses(path, "needs the package onnx.*the extra `onnx`")
