"""The memory and the error function of the NumPy reference."""

import math
import tracemalloc

import numpy as np

from rebuild.compose import activations
from rebuild.graph import reference
from rebuild.graph.builder import Builder
from rebuild.graph.erf import erf


def test_a_value_is_freed_after_its_last_use_unless_it_is_given_out():
    builder = Builder()
    first = x = activations.tanh(builder.observation("float32", (1000,)))
    for _ in range(30):
        x = x * x + first
    graph, obs = builder.finish(x, None, {"first": first}), np.full((100, 1000), 0.1, np.float32)
    tracemalloc.start()
    results = reference.run(graph, [obs])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * obs.nbytes
    everything = reference.evaluate(graph, [obs])
    np.testing.assert_array_equal(results, [everything[port.value] for port in graph.outputs])


def test_erf_is_within_a_unit_in_the_last_place():
    rng = np.random.default_rng(0)
    x = np.float32([rng.uniform(-5, 5, 50_000), 10 ** rng.uniform(-44, 1, 50_000)]).T
    expected = np.vectorize(math.erf)(x.astype(np.float64))
    assert (np.abs(erf(x) - expected) < np.spacing(np.abs(np.float32(expected)))).all()
    with np.errstate(invalid="ignore"):
        ends = erf(np.float32([-0.0, np.inf, -np.inf, 3e38, np.nan]))
    np.testing.assert_array_equal(ends, np.float32([0, 1, -1, 1, np.nan]), strict=True)
    assert np.signbit(ends[0])
