"""The short cuts of `feeds.prepare` give what its general path does."""

import warnings
from types import MappingProxyType

import numpy as np
import pytest

from rebuild.errors import InputError
from rebuild.graph.builder import Builder
from rebuild.graph.feeds import prepare


def recurrent_with_everything():
    builder = Builder()
    x, index = builder.observation("float32", (2,), key="a"), builder.observation("int64", (), key="b")
    mask, noise, state = builder.action_mask((2,)), builder.noise((2,), "normal"), builder.state(2)
    builder.update(state, state + x)
    return builder.finish(mask.cast("float32") + noise + state + index.cast("float32").reshape(1))


GRAPH = recurrent_with_everything()
OBS = {"a": np.ones((3, 2), np.float32), "b": np.arange(3)}
FORMS = [
    np.asarray,
    np.ndarray.tolist,
    np.ma.array,
    lambda x: x.astype(np.float64),
    lambda x: x.astype(x.dtype.newbyteorder()),
]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rows", [0, slice(1), slice(3)])
def test_every_form_of_an_input_gives_the_same_feeds(form, rows):
    exact = [*OBS.values(), np.eye(3, 2, dtype=bool), *np.arange(12, dtype=np.float32).reshape(2, 3, 2)]
    a, b, mask, noise, state = (form(array[rows, ...]) for array in exact)
    feeds, batched = prepare(GRAPH, MappingProxyType({"a": a, "b": b}), state, None, mask, noise)
    assert batched == (rows != 0)
    for feed, array in zip(feeds, exact, strict=True):
        assert type(feed) is np.ndarray
        np.testing.assert_array_equal(feed, array[rows or slice(1)], strict=True)


def test_what_is_left_out_allows_every_action_and_is_otherwise_zero():
    (*_, mask, noise, state), _ = prepare(GRAPH, OBS, None, None, None)
    np.testing.assert_array_equal(mask, np.ones((3, 2), bool), strict=True)
    np.testing.assert_array_equal([noise, state], np.zeros((2, 3, 2), np.float32), strict=True)


@pytest.mark.parametrize("starts", [None, False, True, [1], [0, 2, 0], np.array([[True], [False], [True]])])
def test_an_episode_starts_from_zeros_in_a_copy_of_the_state(starts):
    state = np.full((3, 2), np.nan, np.float32)
    feed = prepare(GRAPH, OBS, state, starts, None)[0][-1]
    np.testing.assert_array_equal(feed, np.where(np.array(starts, bool).reshape(-1, 1), 0, state))
    assert np.isnan(state).all() and not np.shares_memory(feed, state)


def test_a_float64_past_the_range_of_float32_becomes_infinite_without_a_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert np.isposinf(prepare(GRAPH, {"a": np.full(2, 1e300), "b": 0}, None, None, None)[0][0]).all()


@pytest.mark.parametrize(
    ("obs", "starts", "mask", "problem"),
    [
        (OBS | {"b": 1}, None, None, "different batch sizes"),
        (OBS | {"b": np.full(3, np.nan)}, None, None, "whole numbers"),
        ({"a": OBS["a"]}, None, None, r"lacks \['b'\]"),
        (OBS, [True, False], None, "must have 3 elements, not 2"),
        (OBS, None, np.full((3, 2), 2), "True and False"),
        (OBS, None, np.ones(2, bool), "has 1 rows"),
    ],
)
def test_refusals(obs, starts, mask, problem):
    with pytest.raises(InputError, match=problem):
        prepare(GRAPH, obs, None, starts, mask)
