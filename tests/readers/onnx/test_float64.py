"""A normaliser in float64 gives ONNX Runtime's action, or says what float32 loses."""

import numpy as np
import pytest
from onnx import TensorProto

import rebuild
from tests.support.onnx_files import File, assert_same, ints, run, weights

MEAN = np.array([1000.123456789, -2, 1.00000005, 0.5])
VARIANCE = np.array([1e-4, 0.2, 1e-10, 0.01])
WAYS = {
    "divided": lambda f, x, mean, std: f("Div", f("Sub", x, mean), std),
    "scaled first": lambda f, x, mean, std: f(
        "Sub", f("Reshape", f("Mul", f("Reciprocal", std), x), ints(-1, 4)), f("Div", mean, std)
    ),
    "divided in float32": lambda f, x, mean, std: f("Div", narrow(f, f("Sub", mean, x)), narrow(f, std)),
    "batch norm": lambda f, x, mean, std: f(
        "BatchNormalization", x, np.ones(4), np.full(4, 0.5), mean, f("Mul", std, std), epsilon=0.0
    ),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.onnx"


def narrow(f, x):
    return f("Cast", x, to=TensorProto.FLOAT)


def normalised(path, way, mean=MEAN, variance=VARIANCE, dtype="float32"):
    f = File()
    x = f("Cast", f.input("x", ["batch", 4], dtype), to=TensorProto.DOUBLE)
    y = way(f, x, mean, f("Sqrt", f("Add", variance, np.array(1e-12))))
    return f.save(path, y=f.dense(f("Clip", narrow(f, y), -5.0, 5.0), 4, 2))


def holds(path, mean=MEAN, variance=VARIANCE, dtype="float32"):
    """On observations as in training, which float32 holds."""
    x = np.float32(mean.clip(-1e20, 1e20) + np.sqrt(variance.clip(0, 1e40)) * weights(64, 4))
    policy = rebuild.extract(path)
    assert_same(policy.predict(x)[0], run(path, x=x.astype(dtype))["y"])
    return " ".join(policy.notes)


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_an_element_that_hardly_varies_keeps_its_digits(path, way):
    assert "rounding" not in holds(normalised(path, way))


@pytest.mark.parametrize("mean, variance", [(3, np.inf), (1e18, 1e40), (1e45, 1e90)])
@pytest.mark.parametrize("way", ["divided", "scaled first", "batch norm"])
def test_statistics_beyond_float32(path, way, mean, variance):
    statistics = np.array([mean, 1, 2, 3.0]), np.array([variance, 1, 2, 3])
    notes = holds(normalised(path, WAYS[way], *statistics), *statistics)
    assert ("1 of its 4 elements" in notes) == (way == "divided" and variance > 1e80)


def test_an_infinite_variance_in_float32_is_ignored_too_but_nan_is_not(path):
    way, variance = WAYS["divided in float32"], np.array([np.inf, 1, 2, 3])
    assert "1 of its 4 elements" in holds(normalised(path, way, variance=variance), variance=variance)
    with pytest.raises(rebuild.CheckpointError, match="holds NaN"):
        rebuild.extract(normalised(path, way, variance=variance * np.nan))


def test_the_rounding_of_a_float64_input_is_noted_or_doubted(path):
    way = WAYS["divided"]
    assert "by 6e-03 standard deviations" in holds(normalised(path, way, dtype="float64"), dtype="float64")
    assert "rounding" not in holds(normalised(path, way, MEAN, MEAN**2, "float64"), MEAN, MEAN**2, "float64")
    with pytest.raises(rebuild.OptionError, match=r"6e-02 standard.*\n.*mean off.*--accept precision"):
        rebuild.extract(normalised(path, way, MEAN * 10, dtype="float64"))
    holds(normalised(path, way, MEAN * 0, dtype="float64"), MEAN * 0, dtype="float64")


def test_the_rounding_of_an_input_is_followed_through_other_steps(path):
    def in_two_parts(f, x, mean, std):
        centred = f("Sub", x, mean)
        halves = [f("Slice", centred, ints(start), ints(start + 2), ints(1)) for start in (0, 2)]
        return f("Div", f("Concat", *halves, axis=1), std)

    with pytest.raises(rebuild.OptionError, match=r"2e-02 standard.*\n.*--accept precision"):
        rebuild.extract(normalised(path, in_two_parts, np.full(4, 4000.1), np.full(4, 1e-4), "float64"))


@pytest.mark.parametrize(
    "layer", [lambda f, x, w, b: f("Gemm", x, w, b), lambda f, x, w, b: f("Add", f("MatMul", x, w), b)]
)
def test_a_normaliser_that_is_merged_into_a_layer_is_in_doubt(path, layer):
    def merged(f, x, mean, std):
        return layer(f, x, np.diag(VARIANCE**-0.5), -mean * VARIANCE**-0.5)

    with pytest.raises(rebuild.OptionError, match=r"up to 1e\+05.*\n.*step of its own.*--accept precision"):
        rebuild.extract(normalised(path, merged))


def test_a_large_offset_of_the_action_is_no_doubt(path):
    f = File()
    y = f("Tanh", f("Cast", f.input("x", ["batch", 4]), to=TensorProto.DOUBLE))
    holds(f.save(path, y=f("Add", f("Mul", y, np.array(499.9)), np.array(1500.1))))


def test_other_digits_that_float32_loses_are_in_doubt(path):
    def cancelling(dtype):
        f = File()
        x = f("Cast", f.input("x", [1, 4]), to=dtype)
        large = f("Mul", f("Relu", f("Sub", x, f("CastLike", 2.5, x))), f("CastLike", 1e5, x))
        return f.save(path, y=f("Sub", f("Add", x, large), large))

    with pytest.raises(
        rebuild.OptionError, match=r"moves its action by up to.*\n.*in float32.*--accept prec"
    ):
        rebuild.extract(cancelling(TensorProto.DOUBLE))
    rebuild.extract(cancelling(TensorProto.FLOAT))
