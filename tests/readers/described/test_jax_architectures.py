"""Descriptors for weights as Flax's users save them, against the modules themselves."""

import json

import distrax
import jax
import numpy as np
import pytest
from flax import linen, nnx, serialization, traverse_util
from orbax import checkpoint as ocp
from safetensors.numpy import save_file

import rebuild
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

FOLDER = ROOT / "architectures"
RNG = np.random.default_rng(0)


def disturbed(tree):
    return jax.tree.map(lambda x: np.asarray(x) + RNG.standard_normal(x.shape, np.float32) / 3, tree)


class ActorCritic(linen.Module):
    @linen.compact
    def __call__(self, obs):
        def tower(outputs):
            x = obs
            for _ in range(2):
                x = linen.tanh(linen.Dense(4)(x))
            return linen.Dense(outputs)(x)

        return distrax.Categorical(logits=tower(3)), tower(1)


class Actor(linen.Module):
    @linen.compact
    def __call__(self, x):
        for _ in range(2):
            x = linen.relu(linen.Dense(8)(x))
        return 2 * linen.tanh(linen.Dense(1)(x))


@pytest.mark.parametrize("saver", ["orbax", "jaxmarl"])
def test_purejaxrl(saver, tmp_path):
    obs, descriptor = RNG.standard_normal((64, 4), np.float32), FOLDER / "purejaxrl_actor.json"
    params = disturbed(ActorCritic().init(jax.random.key(0), obs))
    if saver == "orbax":
        ocp.PyTreeCheckpointer().save(tmp_path / "weights", params)
    else:
        save_file(traverse_util.flatten_dict(params, sep=","), tmp_path / "weights")
        (tmp_path / "net.json").write_text(descriptor.read_text().replace("params.Dense", "params,Dense"))
        descriptor = tmp_path / "net.json"
    expected = ActorCritic().apply(params, obs)[0].mode()
    assert len(np.unique(expected)) > 1
    np.testing.assert_array_equal(
        rebuild.extract(tmp_path / "weights", architecture=descriptor).predict(obs)[0], expected
    )


def test_cleanrl(tmp_path):
    obs = RNG.standard_normal((16, 3), np.float32)
    actor, critic = (disturbed(Actor().init(jax.random.key(0), obs)) for _ in range(2))
    (tmp_path / "td3.cleanrl_model").write_bytes(serialization.to_bytes([actor, critic]))
    policy = rebuild.extract(tmp_path / "td3.cleanrl_model", architecture=FOLDER / "cleanrl_jax_actor.json")
    np.testing.assert_allclose(policy.predict(obs)[0], Actor().apply(actor, obs), atol=1e-5)


def test_the_layers_of_nnx_whose_square_kernel_must_be_transposed(tmp_path):
    net = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.LayerNorm(4, rngs=nnx.Rngs(0)))
    nnx.update(net, disturbed(nnx.state(net)))
    ocp.PyTreeCheckpointer().save(tmp_path / "state", nnx.state(net))
    nodes = [
        {"op": "linear", "layer": "layers.0"},
        {"op": "layer_norm", "layer": "layers.1", "epsilon": 1e-6},
    ]
    (tmp_path / "net.json").write_text(json.dumps({"inputs": [{"shape": [4]}], "nodes": nodes}))
    policy = rebuild.extract(tmp_path / "state", architecture=tmp_path / "net.json")
    obs = RNG.standard_normal((16, 4), np.float32)
    np.testing.assert_allclose(policy.predict(obs)[0], net(obs), atol=1e-5)
