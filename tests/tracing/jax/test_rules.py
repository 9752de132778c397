"""Each lowering rule against JAX itself, on a batch that the extraction has not seen."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp

import rebuild
from tests.support.exports import assert_close, kinds

pytestmark = pytest.mark.slow

W = np.random.default_rng(0).standard_normal((4, 6), np.float32)
EDGES = np.array([0, 2, 2, 0, 2, 1])


def joined(*parts):
    return jnp.concatenate([part.astype(jnp.float32).reshape(len(part), -1) for part in parts], 1)


def loops(x):
    last, steps = lax.scan(lambda h, row: (jnp.tanh(h + row), h * 2), x[:, 0], x.swapaxes(0, 1), reverse=True)
    counted = lax.while_loop(lambda it: it[0] < 3, lambda it: (it[0] + 1, jnp.sin(it[1])), (0, x))[1]
    return joined(
        last, steps.swapaxes(0, 1), counted, lax.cond(True, jnp.cos, jnp.sin, x), jax.checkpoint(jnp.exp)(x)
    )


def computed_indices(x):
    best = x.argmax(2)
    return joined(
        jnp.asarray(W)[best % 4],
        jnp.take(W, best, axis=1).swapaxes(0, 1),
        jnp.take_along_axis(x, best[..., None], 2),
        jax.nn.one_hot(best, 6),
        jax.vmap(lambda row, start: lax.dynamic_slice_in_dim(row, start, 2))(x, best[:, 0]),
        *lax.top_k(x, 2),
    )


FUNCTIONS = {
    "arithmetic": lambda x: joined(
        x**2,
        x**5,
        (x * x + 1) ** -2,
        jnp.abs(x) ** 1.7,
        lax.rsqrt(x * x + 1),
        jnp.expm1(x),
        jnp.log1p(x * x),
        jnp.arctan2(x, x[:, ::-1]),
        jnp.clip(x, -1, 0.5),
        lax.clamp(-1.0, x, 0.5),
        jax.scipy.special.logsumexp(x, 1),
    ),
    "whole numbers": lambda x: joined(
        jnp.round(x),
        lax.round(x),
        jnp.ceil(x),
        jnp.sign(x),
        x % 0.7,
        (x * 3).astype(int) // 2,
        (x * 3).astype(int) % 3,
        (x > 0) & (x <= 1),
        (x >= 0) ^ ~(x < 1),
        (x > 1).any(2),
        (x > -1).all(1),
        jnp.nan_to_num(jnp.log(x)),
    ),
    "reductions": lambda x: joined(
        x.sum((1, 2)),
        x.min(1),
        x.argmin(2),
        x.var(2),
        jnp.linalg.norm(x, axis=1),
        jnp.tanh(x).prod(1),
        x.cumsum(2),
        jax.nn.log_softmax(x, 1),
        jax.nn.standardize(x),
    ),
    "layout": lambda x: joined(
        x[:, ::2, 1::3],
        x[:, ::-1],
        jnp.roll(x, 2, 2),
        jnp.tile(x, (1, 2, 1)),
        x[:, EDGES],
        x[:, -1],
        *jnp.split(x, 2, 2),
        jnp.stack([x, x * 2], 2),
        jnp.pad(x, ((0, 0), (1, 0), (0, 2)), constant_values=2),
        x.at[:, 1].set(x[:, 0]),
        x.at[:, EDGES].add(x.swapaxes(1, 2)[..., :1]),
        x.at[:, :, EDGES].max(x * 2),
        jnp.repeat(x, 2, 1),
    ),
    "products": lambda x: joined(
        x @ W.T, W.T @ x, x @ x.swapaxes(1, 2), x @ W[0], jnp.einsum("bij,ij->bj", x, W)
    ),
    "activations": lambda x: joined(
        nn.relu6(x),
        nn.leaky_relu(x, 0.2),
        nn.elu(x, 0.7),
        nn.selu(x),
        nn.celu(x, 0.6),
        nn.hard_swish(x),
        nn.glu(x),
        nn.hard_tanh(x),
        nn.log_sigmoid(x),
        nn.soft_sign(x),
        jax.nn.squareplus(x),
    ),
    "pools": lambda x: joined(
        nn.max_pool(x, (3,), (2,), "SAME"),
        nn.pooling.min_pool(x, (2,)),
        lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2), (1, 1, 2), "SAME", window_dilation=(1, 2, 3)),
        lax.reduce_window(x, 0.0, lax.add, (1, 1, 2), (1, 1, 1), "SAME", window_dilation=(1, 1, 3)),
        nn.avg_pool(x[..., None], (2, 3), (1, 2), "SAME", count_include_pad=False),
    ),
    "sorting and running": lambda x: joined(
        jnp.sort(x, 1),
        jnp.median(x, 2),
        jnp.cumprod(x, 2),
        lax.cummax(x, 1, reverse=True),
        lax.cumlogsumexp(x, 2),
        x.at[:, EDGES].multiply(1.5),
        x.at[:, :, EDGES].subtract(x),
    ),
    "loops": loops,
    "computed indices": computed_indices,
}


def assert_traces(function, *shape):
    x = np.random.default_rng(1).standard_normal((6, *shape), np.float32)
    policy = rebuild.extract(function, example=x[:1])
    assert_close(policy.predict(x[1:])[0], jax.jit(function)(x[1:]))
    return policy


def bound(module, *shape):
    rng = np.random.default_rng(2)
    shapes = jax.eval_shape(module.init, jax.random.key(0), jnp.zeros((1, *shape)))
    params = jax.tree.map(lambda it: rng.standard_normal(it.shape, np.float32) * 0.4, shapes)
    return lambda x: module.apply(params, x)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    assert_traces(FUNCTIONS[name], 4, 6)


@pytest.mark.parametrize(
    ("activation", "kind"),
    [
        *(
            (getattr(jax.nn, name), name)
            for name in ("relu", "silu", "elu", "leaky_relu", "mish", "softplus")
        ),
        *((getattr(jax.nn, name), name) for name in ("gelu", "sigmoid", "tanh", "softmax")),
        (lambda x: nn.gelu(x, approximate=False), "gelu"),
    ],
)
def test_layers_and_activations_are_recovered(activation, kind):
    network = nn.Sequential([nn.Dense(5), nn.LayerNorm(), activation, nn.Dense(2)])
    assert kinds(assert_traces(bound(network, 3), 3)) == ["linear", "layer_norm", kind, "linear"]


def test_channels_last_layers_are_turned_once_on_each_side():
    network = nn.Sequential(
        [
            nn.Conv(3, (3, 2), (2, 1)), nn.relu, lambda x: nn.max_pool(x, (2, 2)),
            nn.Conv(4, (2, 2), kernel_dilation=2), nn.gelu, lambda x: nn.avg_pool(x, (2, 2)),
        ]
    )  # fmt: skip
    policy = assert_traces(bound(network, 9, 7, 2), 9, 7, 2)
    assert kinds(policy) == [
        "transpose",
        "conv2d",
        "relu",
        "max_pool2d",
        "conv2d",
        "gelu",
        "avg_pool2d",
        "transpose",
    ]


def test_norms_over_other_axes_are_not_mistaken_for_a_layer_norm():
    for layer in (
        nn.LayerNorm(reduction_axes=1),
        nn.LayerNorm(feature_axes=1),
        nn.GroupNorm(2),
        nn.RMSNorm(),
    ):
        assert_traces(bound(layer, 4, 4), 4, 4)


def test_a_users_function_is_not_taken_for_the_activation_of_the_same_name():
    @jax.jit
    def elu(x):
        return jnp.where(x > 1000, 0, jax.nn.elu(x))

    assert rebuild.extract(elu, example=jnp.ones((1, 1))).predict([2000.0])[0] == 0
