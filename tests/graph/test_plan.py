"""`reference.run` follows a plan. It must act as the plain `reference.evaluate` does."""

import gc
import itertools
import pickle
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rebuild.checking.samples import sample_inputs
from rebuild.errors import InputError
from rebuild.graph import ops, plan, quiet, reference
from rebuild.graph.builder import Builder
from rebuild.graph.values import constant
from tests.support.composed import assert_close, graph_of
from tests.support.graphs import op_graph, random_graph


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(plan, "_block_rows", lambda graph: 3)


@pytest.mark.parametrize("which", [*ops.OPS, *range(12)])
def test_any_batch_gives_what_evaluate_does_and_changes_no_feed(which, small_blocks):
    graph = op_graph(which) if which in ops.OPS else random_graph(which)
    feeds = sample_inputs(graph, 11, np.random.default_rng(0))
    for array in (*feeds, *graph.tensors.values()):
        array.flags.writeable = False
    values = reference.evaluate(graph, feeds)
    for rows in (0, 1, 5, 11):
        results = reference.run(graph, [feed[:rows] for feed in feeds])
        for port, result in zip(graph.outputs, results, strict=True):
            assert result.dtype == port.dtype
            assert_close(result, values[port.value][:rows])


@pytest.mark.parametrize("rows", [1, 7])
def test_each_result_has_its_own_memory(rows, small_blocks):
    builder = Builder()
    x = builder.observation("float32", (2, 3))
    doubled, stored = x * 2, constant(np.ones(3)).broadcast(3)
    outputs = {"same": doubled, "view": doubled.flatten(), "turned": x.transpose(1, 0), "stored": stored}
    graph, obs = builder.finish(doubled, None, outputs), np.ones((rows, 2, 3), np.float32)
    results = [*reference.run(graph, [obs]), *reference.run(graph, [obs])]
    assert all(result.flags.writeable and result.flags.c_contiguous for result in results)
    for a, b in itertools.combinations([*results, obs, *graph.tensors.values()], 2):
        assert not np.shares_memory(a, b)


@pytest.mark.parametrize("body", [lambda x: x.argmax(), lambda x: x.cast("int64")])
def test_nan_in_the_last_block_is_refused(body, small_blocks):
    obs = np.zeros((10, 2), np.float32)
    obs[-1, 0] = np.nan
    with pytest.raises(InputError, match="NaN"):
        reference.run(graph_of(body, (2,)), [obs])


@pytest.mark.parametrize("has_context", {False, quiet._HAS_CONTEXT})
def test_overflow_is_silent_and_the_callers_settings_stay(has_context, monkeypatch):
    monkeypatch.setattr(quiet, "_HAS_CONTEXT", has_context)
    with warnings.catch_warnings(), np.errstate(all="raise"):
        warnings.simplefilter("error")
        assert reference.run(graph_of(lambda x: x * x, ()), [np.float32([1e30])]) == [np.inf]
        assert set(np.geterr().values()) == {"raise"}


def test_threads_share_a_plan():
    graph = op_graph("conv2d")
    batches = [sample_inputs(graph, 2, np.random.default_rng(seed)) for seed in range(4)] * 10
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feeds: reference.run(graph, feeds), batches))
    np.testing.assert_equal(results, [reference.run(graph, feeds) for feeds in batches])


def test_a_plan_is_not_pickled_and_does_not_keep_its_graph_alive():
    graph = op_graph("conv2d")
    size = len(pickle.dumps(graph))
    reference.run(graph, sample_inputs(graph, 1, np.random.default_rng(0)))
    assert len(pickle.dumps(graph)) == size
    alive = weakref.ref(graph)
    del graph
    gc.collect()
    assert alive() is None
