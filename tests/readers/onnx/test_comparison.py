"""An import is held against ONNX Runtime, and doubted where that cannot be done."""

import sys

import numpy as np
import pytest
from onnx import TensorProto

import rebuild
from rebuild.readers.onnx.rules import RULES, Rule
from tests.support.onnx_files import File, assert_same, binning, check, ints, run, weights

BATCH = ["batch", 4]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.onnx"


@pytest.fixture
def no_runtime(monkeypatch):
    monkeypatch.setitem(sys.modules, "rebuild.checking.onnx_runtime", None)


def test_float64_that_falls_on_the_other_side_of_a_jump_is_refused(path):
    check(binning(path, TensorProto.FLOAT), np.float32([[0.7, 0.9]]))
    with pytest.raises(rebuild.UnsupportedError, match="round, equal or zero elements"):
        rebuild.extract(binning(path, TensorProto.DOUBLE))


def test_a_float64_input_gets_its_own_round_numbers(path, cli):
    f = File()
    f.save(path, y=f("Greater", f.input("x", [1, 4], "float64"), np.array(0.1)))
    check(path, np.array([[0.1, 0.2, 0, 0.11]]))
    assert cli("verify", path, "--against", path)[0] == 0


def test_a_rule_that_refuses_an_index_which_the_runtime_takes_is_caught(path, monkeypatch):
    f = File()
    at = f("Cast", f("Clip", f("Abs", f.input("x", [1, 1])), 0.0, 1.0), to=TensorProto.INT64)
    check(f.save(path, y=f("Gather", weights(2), at)), np.float32([[2.5]]))
    monkeypatch.setitem(RULES, "Clip", Rule(lambda x, low, high: x, takes_data=False))
    with pytest.raises(rebuild.UnsupportedError, match="ONNX Runtime has one"):
        rebuild.extract(path)


def test_the_runtime_may_lose_a_nan(path):
    f = File()
    root = f("Sqrt", f.input("x", [1, 4]))
    check(f.save(path, y=f("Max", f("Relu", root), 0.5)), np.float32([[0.1, 1, 4, 9]]))


def test_a_comparison_that_proves_little_says_so(path):
    f = File()
    policy = rebuild.extract(f.save(path, y=f("Relu", f("Sub", f("Tanh", f.input("x", [1, 4])), 2.0))))
    assert any("with ONNX Runtime shows little" in note for note in policy.notes)


def test_rows_may_not_mix_in_the_state_either(path):
    f = File()
    y = f("Add", f.input("x", BATCH), f.input("h_in", BATCH))
    with pytest.raises(rebuild.OptionError, match="its rows affect each other"):
        rebuild.extract(f.save(path, y=y, h_out=f("Softmax", y, axis=0)))


MIXING = {
    "softmax": lambda f, x: f("Softmax", x, axis=0),
    "softmax from the end": lambda f, x: f("Softmax", x, axis=-2),
    "mean": lambda f, x: f("Sub", x, f("ReduceMean", x, axes=[0])),
    "mean of all": lambda f, x: f("Sub", x, f("ReduceMean", x)),
    "attention": lambda f, x: f("MatMul", f("MatMul", x, f("Transpose", x)), x),
    "transposed product": lambda f, x: f("MatMul", x, f("Gemm", x, x, transA=1)),
    "broadcast": lambda f, x: f("ReduceSum", f("Add", f("Unsqueeze", x, ints(1)), x), ints(1)),
    "first row": lambda f, x: f("Add", x, f("Slice", x, ints(0), ints(1), ints(0))),
    "first row by index": lambda f, x: f("Add", x, f("Gather", x, ints(0))),
    "flattened": lambda f, x: f("Softmax", f("Flatten", x, axis=0)),
    "reshaped": lambda f, x: f("Softmax", f("Reshape", x, ints(1, -1))),
    "running sum": lambda f, x: f("CumSum", x, np.array(0)),
    "norm": lambda f, x: f("LayerNormalization", x, weights(4), axis=0),
}


@pytest.mark.parametrize("build", MIXING.values(), ids=MIXING)
def test_without_the_runtime_a_dynamic_axis_is_in_doubt(path, no_runtime, build):
    f = File()
    f.save(path, y=build(f, f.input("x", BATCH)))
    with pytest.raises(rebuild.OptionError, match=r"not installed.*\n.*extra `onnx`.*--accept rows"):
        rebuild.extract(path)
    policy, x = rebuild.extract(path, accept="rows"), weights(1, 4)
    assert policy.describe()["accepted"] == ["rows"]
    assert_same(policy.predict(x)[0], run(path, x=x)["y"])


def test_with_its_axis_fixed_such_a_file_needs_no_runtime(path, no_runtime):
    f = File()
    f.save(path, y=f("Softmax", f.input("x", BATCH), axis=0))
    x = weights(3, 4)
    assert_same(rebuild.extract(path, obs_shape=(3, 4)).predict(x)[0], run(path, x=x)["y"])


def test_ordinary_layers_prove_that_rows_stay_apart(path, no_runtime):
    f = File()
    image = f("Div", f.input("x", ["batch", 4, 4, 2]), 255.0)
    maps = f("Relu", f("Conv", f("Transpose", image, perm=[0, 3, 1, 2]), weights(2, 2, 3, 3)))
    joined = f("Concat", f("Flatten", maps), f("Reshape", image, ints(-1, 32)), axis=-1)
    hidden = f("LayerNormalization", f.dense(joined, 40, 6), weights(6))
    scores = f("MatMul", f("Slice", hidden, ints(0), ints(4), ints(1)), weights(4, 3))
    f.save(path, y=f("Sub", f("Softmax", scores), f("ReduceMax", scores, axes=[1])))
    policy, x = rebuild.extract(path), weights(5, 4, 4, 2) * 100
    assert_same(policy.predict(x)[0], run(path, x=x)["y"])
    assert any("not compared with ONNX Runtime" in note for note in policy.notes)


def test_a_file_that_is_too_large_to_compare_is_in_doubt_too(path, monkeypatch):
    monkeypatch.setattr("rebuild.readers.onnx.comparison._WORK", 1)
    f = File()
    with pytest.raises(rebuild.OptionError, match=r"too large.*\n.*--obs-shape.*--accept rows"):
        rebuild.extract(f.save(path, y=f("Softmax", f.input("x", BATCH), axis=0)))


def test_without_the_runtime_a_jump_in_float64_is_in_doubt(path, no_runtime):
    rebuild.extract(binning(path, TensorProto.FLOAT))
    with pytest.raises(rebuild.OptionError, match=r"float64.*\n.*extra `onnx`.*--accept precision"):
        rebuild.extract(binning(path, TensorProto.DOUBLE))
    assert rebuild.extract(path, accept="precision").predict([0.75, 0.95])[0].tolist() == [7, 9]
