"""Padding, indexing and scattering against NumPy and torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from rebuild.compose import indexing
from rebuild.graph.values import constant
from tests.support.composed import GENERATORS, assert_close, assert_same, batch, run, some_shape

MOVES = {
    "transpose": lambda x, y, rng: x.transpose(rng.permutation(x.ndim)),
    "flip": lambda x, y, rng: np.flip(x, rng.integers(x.ndim)),
    "roll": lambda x, y, rng: np.roll(x, rng.integers(5)),
    "tile": lambda x, y, rng: np.tile(x, rng.integers(1, 3, x.ndim)),
    "take": lambda x, y, rng: x.take(rng.integers(4, size=(2, 2)), rng.integers(x.ndim), mode="wrap"),
    "shuffle": lambda x, y, rng: rng.permutation(x.ravel()),
    "pairs": lambda x, y, rng: x[:, rng.integers(x.shape[1], size=5), rng.integers(x.shape[2], size=5)],
    "diagonal": lambda x, y, rng: x.diagonal(),
    "one element": lambda x, y, rng: x.flat[rng.integers(x.size)],
    "two sources": lambda x, y, rng: np.where(rng.random(x.shape) < 0.5, x, y),
    "only the second": lambda x, y, rng: y[::2],
}


@pytest.mark.parametrize("name", MOVES)
@settings(max_examples=10)
@given(GENERATORS, st.integers(0, 99))
def test_any_move_of_elements_is_replayed(name, rng, seed):
    def move(sources):
        return MOVES[name](*sources, np.random.default_rng(seed))

    shape = some_shape(rng, int(rng.integers(3, 5)))
    x, y = batch(rng, *shape), batch(rng, *shape)
    got = run(lambda *sources: indexing.moved(sources, move), x, y)
    assert_same(got, [move(sample) for sample in zip(x, y, strict=True)])


@settings(max_examples=20)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=5), st.integers(0, 1))
def test_take_by_neighbouring_or_repeated_indices(indices, axis):
    x = np.arange(16.0).reshape(1, 4, 4)
    assert_same(run(lambda x: indexing.take(x, np.array(indices), axis), x), x.take(indices, axis + 1))


@settings(max_examples=20)
@given(GENERATORS, st.integers(-3, -1))
def test_computed_indices_may_be_smaller_than_the_source_as_in_gather(rng, axis):
    x = batch(rng, *some_shape(rng, 3))
    indices = rng.integers(x.shape[axis], size=(len(x), *rng.integers(1, np.add(x.shape[1:], 1))))
    got = run(lambda x, indices: indexing.take_along(x, indices, axis), x, indices)
    assert_same(got, torch.tensor(x).gather(axis, torch.tensor(indices)))


@settings(max_examples=30)
@given(GENERATORS, st.sampled_from([0.0, 1.5, -np.inf]))
def test_padding_adds_or_cuts_on_each_side(rng, fill):
    x, widths = batch(rng, 5, 6), rng.integers(-2, 3, (2, 2))
    got = run(lambda x: indexing.pad(x, widths.tolist(), fill), x)
    assert_same(got, F.pad(torch.tensor(x), widths[::-1].ravel().tolist(), value=fill))


def test_a_join_keeps_stored_infinities():
    got = run(lambda x: indexing.join([constant([np.inf, 2, -np.inf]), x], 0), np.float32([[0, 1]]))
    assert_same(got, [[np.inf, 2, -np.inf, 0, 1]])


@pytest.mark.parametrize("how", ["sum", "product", "max", "min"])
@settings(max_examples=20)
@given(GENERATORS, st.booleans(), st.booleans())
def test_a_scatter_is_that_of_torch(how, rng, with_base, in_whole_rows):
    rows, senders, width = some_shape(rng, 3)
    base, updates = batch(rng, rows, width), batch(rng, senders, width)
    targets = rng.integers(-1, rows * width, (senders, width))
    if in_whole_rows:
        targets = rng.integers(rows, size=(senders, 1)) * width + np.arange(width)
    got = run(lambda base, updates: indexing.scatter(base, targets, updates, how, with_base), base, updates)
    sent, index = torch.tensor(updates[:, targets >= 0]), torch.tensor(targets[targets >= 0])
    name = {"product": "prod", "max": "amax", "min": "amin"}.get(how, how)
    flat = torch.tensor(base).flatten(1)
    expected = flat.scatter_reduce(1, index.expand_as(sent), sent, name, include_self=with_base)
    assert_close(got, expected.reshape(base.shape))


@settings(max_examples=25)
@given(GENERATORS, st.booleans())
def test_of_updates_to_one_place_the_last_stays_or_all_add_up(rng, adds):
    base, updates = batch(rng, *some_shape(rng, 2, most=3)), batch(rng, 5)
    places, expected = rng.integers(base[0].size, size=updates.shape), base.copy()
    for (row, turn), place in np.ndenumerate(places):
        expected[row].flat[place] = updates[row, turn] + (expected[row].flat[place] if adds else 0)
    assert_close(run(lambda *values: indexing.put(*values, adds), base, places, updates), expected)
