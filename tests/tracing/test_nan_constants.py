"""A NaN that code writes for "undefined" is no diverged weight. No bundle may store either."""

import distrax
import jax
import numpy as np
import pytest
import torch
from jax import numpy as jnp
from tensorflow_probability.substrates.jax import distributions as tfd

import rebuild
from tests.support.exports import assert_exports_match, runners

pytestmark = pytest.mark.slow

OBS = np.random.default_rng(0).standard_normal((7, 3), np.float32)
W = np.random.default_rng(1).standard_normal((3, 2), np.float32)
FIXED, MASK = np.float32([2, 3]), np.array([True, False])


def above_one(x):
    return 1.1 + jax.nn.softplus(x @ W)


MODES = {
    "distrax beta": lambda x: distrax.Beta(above_one(x), above_one(-x)).mode(),
    "distrax beta, half fixed": lambda x: distrax.Beta(above_one(x), FIXED - 1.5).mode(),
    "tfp beta": lambda x: tfd.Beta(above_one(x), above_one(-x)).mode(),
    "tfp gamma, fixed condition": lambda x: tfd.Gamma(FIXED, above_one(x)).mode(),
    "partly picked": lambda x: jnp.where(MASK, jnp.array([1, jnp.nan]), x @ W),
    "torch": lambda x: torch.where(torch.ones(3) > 0, torch.as_tensor(x).tanh(), torch.nan),
}


@pytest.mark.parametrize("name", MODES)
def test_a_nan_that_is_never_picked(name, tmp_path):
    policy = rebuild.extract(MODES[name], example=torch.tensor(OBS[:1]) if name == "torch" else OBS[:1])
    # The first release loads no bundle with a stored NaN.
    assert not any(np.isnan(tensor).any() for tensor in policy._bundle.graph.tensors.values())
    assert_exports_match(policy, tmp_path, lambda rows: [OBS[:rows]], lambda x, _: (MODES[name](x[0]), None))


def test_an_undefined_mode_does_not_become_an_action(tmp_path):
    policy = rebuild.extract(lambda x: distrax.Beta(jnp.exp(x), jnp.exp(x)), example=jnp.ones((1, 1)))
    script, onnx, c = runners(policy, tmp_path)
    undefined = [np.float32([[-1]])]
    assert np.isnan([policy.predict(undefined[0])[0], script(undefined)[0], onnx(undefined)[0]]).all()
    with pytest.raises(rebuild.RebuildError, match="NaN"):
        c(undefined)


BROKEN = np.float32([np.nan, 1])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: distrax.Beta(above_one(x) + BROKEN, above_one(-x)),
        lambda x: distrax.Beta(above_one(x), 2 + BROKEN),
        lambda x: tfd.Gamma(2 + BROKEN, above_one(x)),
        lambda x: jnp.where(MASK, BROKEN, x @ W),
        lambda x: jnp.where(x @ W > 1e9, BROKEN, x @ W),
    ],
)
def test_nan_weights_are_refused(function):
    with pytest.raises(rebuild.CheckpointError, match="diverged"):
        rebuild.extract(function, example=OBS[:1])
