"""Each activation against torch's, at its kinks too."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from rebuild.compose import activations
from tests.support.composed import GENERATORS, ROUND, assert_close, batch, run, some_shape

POSITIVE = st.sampled_from([0.5, 1.0, 2.0, 3.0]) | st.floats(0.125, 4, width=32)
SIGNED = st.sampled_from(ROUND.tolist())
# In torch's order. Both sides are also called with none, which compares the defaults.
SETTINGS = {
    **dict.fromkeys(["relu", "relu6", "tanh", "sigmoid", "silu", "mish", "selu", "softsign"], ()),
    **dict.fromkeys(["hardsigmoid", "hardswish", "log_sigmoid", "tanhshrink"], ()),
    **dict.fromkeys(["elu", "celu", "softshrink", "hardshrink"], (POSITIVE,)),
    "leaky_relu": (SIGNED,),
    "softplus": (POSITIVE, st.sampled_from([1.0, 3.0, 6.0, 17.0, 20.0])),
    "hardtanh": (POSITIVE.map(lambda bound: -bound), POSITIVE),
    "gelu": (),
}
POINTS = np.float32([[*ROUND, *np.linspace(-9, 9, 50), -100, -20, 20, 100, np.nan]])


@pytest.mark.parametrize("name", SETTINGS)
@settings(max_examples=8)
@given(st.data())
def test_an_activation_is_that_of_torch(name, data):
    ours, theirs = getattr(activations, name), getattr(F, name.replace("log_", "log"))
    for given_settings in ((), data.draw(st.tuples(*SETTINGS[name]))):
        got = run(lambda x, chosen=given_settings: ours(x, *chosen), POINTS)
        assert_close(got, theirs(torch.tensor(POINTS), *given_settings), atol=1e-6)


@settings(max_examples=20)
@given(SIGNED, SIGNED)
def test_a_threshold_replaces_what_equals_it(threshold, value):
    got = run(lambda x: activations.threshold(x, threshold, value), POINTS)
    assert_close(got, F.threshold(torch.tensor(POINTS), threshold, value), atol=0)


def test_the_tanh_form_of_gelu():
    got = run(lambda x: activations.gelu(x, "tanh"), POINTS)
    assert_close(got, F.gelu(torch.tensor(POINTS), approximate="tanh"), atol=1e-6)


def test_squareplus():
    assert_close(run(activations.squareplus, POINTS), (POINTS + np.hypot(POINTS, 2)) / 2)
    assert_close(run(lambda x: activations.squareplus(x, 9), POINTS), (POINTS + np.hypot(POINTS, 3)) / 2)


@settings(max_examples=10)
@given(GENERATORS)
def test_prelu_has_a_slope_for_each_element(rng):
    x, slope = batch(rng, 6), rng.choice(ROUND, 6)
    assert_close(run(lambda x: activations.prelu(x, slope), x), F.prelu(torch.tensor(x), torch.tensor(slope)))


@settings(max_examples=15)
@given(GENERATORS, st.sampled_from([1, 1000]))
def test_log_softmax_does_not_overflow(rng, scale):
    x = batch(rng, *some_shape(rng)) * scale
    axis = int(rng.integers(1 - x.ndim, 0))
    assert_close(run(lambda x: activations.log_softmax(x, axis), x), torch.tensor(x).log_softmax(axis))
