"""The formulas that take short cuts for speed, against torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from rebuild.compose import activations, layers
from rebuild.graph import ops, windows
from rebuild.graph.values import apply
from tests.support.composed import EXTREME, GENERATORS, ROUND, assert_close, batch, run, some_shape


def images(rng, channels, least):
    """Perhaps behind an axis of agents, in any memory order, and with NaN in the first sample."""
    x = batch(rng, *some_shape(rng, 1)[: rng.integers(2)], channels, *(least + rng.integers(0, 6, 2)))
    x[0].flat[rng.integers(x[0].size)] = np.nan
    order = rng.permutation(x.ndim)
    return np.ascontiguousarray(x.transpose(order)).transpose(np.argsort(order))


def in_torch(function, x, padding, fill):
    top, left, bottom, right = padding
    y = function(F.pad(torch.tensor(x).double().flatten(0, -4), (left, right, top, bottom), value=fill))
    return y.unflatten(0, x.shape[:-3])


@settings(max_examples=80)
@given(GENERATORS, st.sampled_from(["plain", "depthwise", "grouped"]), st.booleans())
def test_a_convolution(rng, kind, has_bias):
    groups = 1 if kind == "plain" else int(rng.integers(2, 7))
    inputs, outputs = (1, 1) if kind == "depthwise" else some_shape(rng, 2, 6)
    kernel, stride, dilation = (some_shape(rng, 2, 3) for _ in range(3))
    padding = rng.integers(0, 3, 4) * rng.integers(2)
    x = images(rng, groups * inputs, (np.array(kernel) - 1) * dilation + 1)
    weight = rng.standard_normal((groups * outputs, inputs, *kernel), np.float32) / 4
    stored = [weight, rng.standard_normal(len(weight), np.float32)][: 1 + has_bias]
    shared = {"stride": stride, "dilation": dilation, "groups": groups}
    exact = [torch.tensor(tensor).double() for tensor in stored]
    expected = in_torch(lambda x: F.conv2d(x, *exact, **shared), x, padding, 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "_WINDOW_ELEMENTS", int(rng.integers(1, 3000)))
        for rows in (4, 1, 0):
            got = run(lambda x: layers.conv2d(x, *stored, padding=padding, **shared), x[:rows])
            assert_close(got, expected[:rows])


@pytest.mark.parametrize(
    ("op", "pool", "fill"), [(ops.MaxPool2d, F.max_pool2d, -np.inf), (ops.AvgPool2d, F.avg_pool2d, 0)]
)
@settings(max_examples=40)
@given(GENERATORS)
def test_a_pool(op, pool, fill, rng):
    kernel, stride = some_shape(rng, 2), some_shape(rng, 2, 3)
    padding = tuple(rng.integers(0, kernel * 2).tolist())
    x = images(rng, rng.integers(1, 7), np.array(kernel))
    expected = in_torch(lambda x: pool(x, kernel, stride), x, padding, fill)
    for rows in (4, 0):
        got = run(lambda x: apply(op, x, kernel=kernel, stride=stride, padding=padding), x[:rows])
        assert_close(got, expected[:rows])


@pytest.mark.parametrize("alpha", [1.0, 1.7, -0.5, 0.0, 3e38])
def test_elu_keeps_its_digits_near_zero(alpha):
    x = np.float32([[*ROUND, *EXTREME, *-(10 ** np.random.default_rng(0).uniform(-30, 2, 20_000))]])
    expected = F.elu(torch.tensor(x).double(), alpha)
    np.testing.assert_allclose(run(lambda x: activations.elu(x, alpha), x), expected, rtol=4e-7)


@pytest.mark.parametrize("slope", [0.2, 1.0, 1.5, 0.0, 1e-60, -0.3])
def test_leaky_relu_is_exact_for_any_slope(slope):
    x = np.float32([[*ROUND, *EXTREME]])
    got, expected = (
        run(lambda x: apply(ops.LeakyRelu, x, slope=slope), x),
        F.leaky_relu(torch.tensor(x), slope),
    )
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got[x == 0]), np.signbit(expected.numpy()[x == 0]))


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (3, 1), (3, 3)])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_weight_of_zero_does_not_hide_nan_or_infinity(shape, rows):
    for broken in (np.nan, np.inf):
        x = np.full((rows, shape[1]), broken)
        assert np.isnan(run(lambda x: apply(ops.Linear, x, np.zeros(shape)), x)).all()
