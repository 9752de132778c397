"""Sample inputs must lie where real observations may."""

import numpy as np
import pytest

from rebuild.checking import samples
from rebuild.compose import activations, layers
from rebuild.graph import ports
from tests.support.small_graphs import graph_of


def test_typical_samples_lie_near_the_normalisers_statistics():
    graph = graph_of(lambda x: layers.standardize(x, [100, -5], [0.01, 3]).clip(-10.0, 10.0), ports.Box())
    drawn = samples.typical(graph, graph.inputs[0], 2000, np.random.default_rng(0)).astype(float)
    np.testing.assert_allclose([drawn.mean(0), drawn.std(0)], [[100, -5], [0.01, 3]], rtol=0.1)


@pytest.mark.parametrize(
    ("dtype", "space"),
    [
        ("float32", ports.Box(0, 1e5)),
        ("float32", ports.Box(-1e8, 1e8)),
        ("float32", ports.Box(5e4, 1e5)),
        ("int64", ports.Discrete(50000)),
    ],
)
def test_samples_span_wide_bounds(dtype, space):
    graph, rng = graph_of(activations.tanh, space, dtype), np.random.default_rng(0)
    (port,), (feed,) = graph.inputs, samples.sample_inputs(graph, 256, rng)
    low, high = (bound[0] for bound in port.bounds())
    assert (feed.min(), feed.max()) == (low, high)
    assert np.histogram(feed, 5, (low, high))[0].min() >= 5
    # Bounds are often far too generous.
    assert (np.abs(samples.across(port, 256, rng) - np.clip(0, low, high)) < 300).sum() >= 20


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 3.4e38), ("int64", 2**31 - 1), ("int64", 2.0**63)])
def test_the_limits_of_a_type_are_no_bounds(dtype, limit):
    graph = graph_of(activations.tanh, ports.Box(-limit, limit), dtype)
    assert np.abs(samples.sample_inputs(graph, 64, np.random.default_rng(0))[0]).max() < 6


def test_typical_rows_vary_in_a_space_far_from_zero():
    graph = graph_of(activations.tanh, ports.Box(10, 20))
    assert samples.typical(graph, graph.inputs[0], 64, np.random.default_rng(0)).std(0).min() > 2
