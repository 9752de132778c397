"""Sorting and searching against NumPy and torch, with ties and NaN."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rebuild.compose import ordering
from rebuild.errors import NoRule
from rebuild.graph.values import constant
from tests.support.composed import GENERATORS, ROUND, assert_same, batch, graph_of, run, some_shape


@settings(max_examples=30)
@given(GENERATORS, st.integers(1, 3), st.integers(-3, -1), st.booleans())
def test_later_keys_and_then_the_position_decide_ties(rng, key_count, axis, is_open):
    shape = some_shape(rng, 3, most=6)
    other, count = batch(rng, *shape), int(rng.integers(shape[axis])) + 1
    keys = [np.sign(batch(rng, *shape)) for _ in range(key_count)]
    indices = np.lexsort(keys[::-1], axis).take(range(count), axis)

    def ours(result):
        def body(other, *keys):
            order = ordering.Order(keys, axis, count, is_open)
            return result(order, keys[0], other).reshape(*indices.shape[1:])

        return run(body, other, *keys)

    assert_same(ours(lambda order, key, other: order.indices()), indices)
    assert_same(ours(lambda order, key, other: order.of_key(key)), np.take_along_axis(keys[0], indices, axis))
    assert_same(
        ours(lambda order, key, other: order.of_other(other)), np.take_along_axis(other, indices, axis)
    )


def test_nan_in_a_key_shows_in_its_own_row_and_can_be_discarded():
    def smallest_two(x):
        return ordering.Order([x], 1, 2, is_open=False).of_key(x).reshape(2, 2)

    assert_same(run(smallest_two, np.float32([[[3, 1, np.nan], [3, 1, 2]]])), [[[np.nan, np.nan], [1, 2]]])


@pytest.mark.parametrize("is_open", [True, False])
def test_only_ties_that_can_change_the_indices_are_open(is_open):
    graph = graph_of(lambda x: ordering.Order([x], 0, 2, is_open).indices(), (5,))
    obs = np.float32([[1, 1, 3, 4, 5], [1, 2, 2, 4, 5], [1, 2, 3, 3, 3]])
    assert ordering.open_ties(graph, [obs]).tolist() == [is_open, is_open, False]


def test_the_sorted_values_do_not_depend_on_ties():
    graph = graph_of(lambda x: ordering.Order([x], 0, 2, is_open=True).of_key(x), (5,))
    assert not ordering.has_open_order(graph)


@settings(max_examples=20)
@given(GENERATORS, st.booleans(), st.booleans())
def test_insertion_points_are_those_of_searchsorted(rng, right, is_shared):
    x, boundaries = batch(rng, 2, 9), np.sort(rng.choice(ROUND, 6 if is_shared else (2, 6)))
    got = run(lambda x: ordering.insertion_points(constant(boundaries), x, right), x)
    assert_same(
        got,
        np.stack([torch.searchsorted(torch.tensor(boundaries), torch.tensor(row), right=right) for row in x]),
    )


def test_nan_has_no_insertion_point():
    got = run(lambda x: ordering.insertion_points(constant([0, 1]), x, False), np.float32([[np.nan, np.inf]]))
    assert_same(got, [[np.nan, 2]])


def test_unsorted_boundaries_are_refused():
    with pytest.raises(NoRule, match="not sorted"):
        graph_of(lambda x: ordering.insertion_points(constant([1, 0]), x, False), (2,))
