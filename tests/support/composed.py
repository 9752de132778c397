"""Runs a composition of ops on the NumPy reference, with inputs at which mistakes show."""

import numpy as np
from hypothesis import strategies as st

from rebuild.graph import reference
from rebuild.graph.builder import Builder

GENERATORS = st.integers(0, 2**32).map(np.random.default_rng)
ROUND = np.float32([-6, -3, -2.5, -2, -1.5, -1, -0.5, -0.0, 0, 0.5, 1, 1.5, 2, 2.5, 3, 6])
EXTREME = np.float32([-np.inf, -1e30, -1e-30, 1e-30, 1e30, np.inf, np.nan])


def graph_of(body, shape, dtype="float32"):
    builder = Builder()
    return builder.finish(body(builder.observation(dtype, shape)))


def run(body, *batches):
    """`body` on one computed value for each batch."""
    builder = Builder()
    values = [builder.observation("float32", x.shape[1:], key=f"x{i}") for i, x in enumerate(batches)]
    graph = builder.finish(body(*values))
    assert graph.unsound_tensor() is None
    return reference.run(graph, [np.asarray(x, np.float32) for x in batches])[0]


def batch(rng, *shape):
    """Four samples: ordinary numbers, round ones with ties, one number throughout, and zeros."""
    ordinary, tied = rng.normal(0, 2, shape), rng.choice(ROUND, shape)
    return np.float32([ordinary, tied, np.full(shape, rng.choice(ROUND)), np.zeros(shape)])


def some_shape(rng, rank=None, most=4):
    return tuple(rng.integers(1, most + 1, rank or rng.integers(1, 4)).tolist())


def assert_close(got, expected, atol=1e-5):
    """The shapes must be equal too, since broadcasting would hide a lost axis."""
    assert got.shape == tuple(expected.shape)
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=atol)


def assert_same(got, expected):
    np.testing.assert_array_equal(got, np.asarray(expected, np.float32), strict=True)
