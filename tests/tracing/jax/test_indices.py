"""Computed indices that are out of range, which JAX clamps or answers with a filler."""

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp

import rebuild
from rebuild.graph.values import gather
from rebuild.tracing.jax import rules

pytestmark = pytest.mark.slow

TABLE = np.random.default_rng(0).standard_normal((3, 2), np.float32)
ROWS = np.float32([[at, 0.3, -1.7, 0.9] for at in range(-6, 7)])


def window(row):
    return lax.dynamic_slice_in_dim(row, row[0].astype(int), 3)


def out_of_range(row):
    at, table = row[0].astype(int), jnp.asarray(TABLE)
    parts = [
        window(row),
        lax.dynamic_slice(table, (at, -at), (2, 1)),
        table[at],
        row[jnp.stack([at, -at])],
        jnp.take(table, at, 0, mode="clip"),
        jnp.take(table, at, 0, fill_value=7.5),
        jnp.where(jnp.abs(at) < 3, jnp.take(table, jnp.stack([at, -at]), 0), 0.25),
        jnp.take(table, jnp.stack([at, 1, at - 2]), 1),
        jnp.take(jnp.arange(3), at),
        jnp.take_along_axis(row, at[None], 0),
    ]
    return jnp.concatenate([part.astype(jnp.float32).ravel() for part in parts])


def on_a_row(function):
    return lambda x: function(x[0])[None]


def test_the_action_is_that_of_jax():
    policy = rebuild.extract(on_a_row(out_of_range), example=jnp.ones((1, 4)))
    np.testing.assert_array_equal(policy.predict(ROWS)[0], jax.vmap(out_of_range)(ROWS))


def test_the_comparison_finds_a_slice_that_may_start_too_far_out(monkeypatch):
    def too_far(x, start, sizes):
        return gather(x, (start.clip(0, x.size - 1) + np.arange(sizes[0])).cast("int64"))

    monkeypatch.setattr(rules, "_dynamic_slice", too_far)
    with pytest.raises(rebuild.UnsupportedError, match="live policy has one"):
        rebuild.extract(on_a_row(window), example=jnp.ones((1, 4)))
