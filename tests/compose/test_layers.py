"""Layers, norms and recurrent cells against torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from rebuild.compose import layers
from rebuild.errors import GraphError
from rebuild.graph import reference
from rebuild.graph.builder import Builder
from tests.support.composed import GENERATORS, assert_close, batch, graph_of, run, some_shape

# Large enough to show where an epsilon is added.
EPSILONS = st.sampled_from([1e-3, 0.5])


def weights(rng, *shapes):
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def tensors(*arrays):
    return [None if array is None else torch.tensor(array) for array in arrays]


@settings(max_examples=20)
@given(GENERATORS, st.booleans(), st.booleans())
def test_a_linear_layer_is_shared_or_has_weights_for_each_agent(rng, is_shared, has_bias):
    agents, out, width = some_shape(rng, 3)
    x, lead = batch(rng, 2, agents, width), () if is_shared else (agents,)
    weight, bias = weights(rng, (*lead, out, width), (*lead, out))
    got = run(lambda x: layers.linear(x, weight, bias if has_bias else None), x)
    assert_close(got, (x[..., None, :] * weight).sum(-1) + (bias if has_bias else 0))


@settings(max_examples=15)
@given(GENERATORS, EPSILONS, st.booleans())
def test_norms_over_the_last_axis(rng, epsilon, is_affine):
    x = batch(rng, *some_shape(rng))
    shape = x.shape[-1:]
    affine = weights(rng, shape, shape) if is_affine else [None, None]
    expected = F.layer_norm(torch.tensor(x), shape, *tensors(*affine), epsilon)
    assert_close(run(lambda x: layers.layer_norm(x, *affine, epsilon), x), expected)
    assert_close(
        run(lambda x: layers.rms_norm(x, epsilon), x), F.rms_norm(torch.tensor(x), shape, eps=epsilon)
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_default_epsilon_of_rms_norm(dtype):
    x = batch(np.random.default_rng(0), 5) * np.finfo(dtype).eps ** 0.5
    got = run(lambda x: layers.rms_norm(x, layers.default_rms_epsilon(dtype)), x)
    assert_close(got, F.rms_norm(torch.tensor(x.astype(dtype)), [5]))


@settings(max_examples=15)
@given(GENERATORS, EPSILONS)
def test_batch_norm_with_a_variance_of_zero_too(rng, epsilon):
    x, (mean, spread, weight, bias) = batch(rng, 4), weights(rng, 4, 4, 4, 4)
    statistics = mean, spread**2 * np.float32([0, 1, 1, 1]), weight, bias
    expected = F.batch_norm(*tensors(x, *statistics), eps=epsilon)
    assert_close(run(lambda x: layers.batch_norm(x, *statistics, epsilon), x), expected)


@settings(max_examples=20)
@given(GENERATORS, EPSILONS, st.sampled_from([1, 2, 3, 6]), st.booleans())
def test_group_norm_behind_an_axis_of_agents(rng, epsilon, groups, is_affine):
    x, affine = batch(rng, 2, 6, *some_shape(rng)), weights(rng, 6, 6) if is_affine else [None, None]
    exact = [None if part is None else part.double() for part in tensors(x, *affine)]
    expected = F.group_norm(exact[0].flatten(0, 1), groups, *exact[1:], epsilon).reshape(x.shape)
    assert_close(run(lambda x: layers.group_norm(x, 1, groups, *affine, epsilon), x), expected)


@pytest.mark.parametrize("size", [0, 1, 1e2, 1e3, 1e6])
@settings(max_examples=5)
@given(GENERATORS)
def test_standardizing_keeps_the_digits_of_a_large_mean(size, rng):
    mean, std = rng.normal(size=5) * size, rng.uniform(0.01, 2, 5)
    x = np.float32(mean + batch(rng, 5) * std)
    assert_close(run(lambda x: layers.standardize(x, mean, std), x), (x - mean) / std)


@pytest.mark.parametrize("kind", [torch.nn.LSTMCell, torch.nn.GRUCell])
@settings(max_examples=8)
@given(GENERATORS, st.booleans())
def test_a_recurrent_layer_carries_its_state_as_torch_does(kind, rng, has_bias):
    torch.manual_seed(rng.integers(999))
    cell, is_lstm = kind(*some_shape(rng, 2), has_bias).requires_grad_(False), kind is torch.nn.LSTMCell
    builder, saved = Builder(), [getattr(cell, name).numpy() for name in layers.cell_weights(has_bias)]
    obs = builder.observation("float32", (cell.input_size,))
    graph = builder.finish(layers.recurrent(builder, obs, saved, is_lstm=is_lstm))
    state, theirs = np.zeros((4, *graph.state.shape), np.float32), None
    for x in (batch(rng, cell.input_size) for _ in range(3)):
        (got, state), theirs = reference.run(graph, [x, state]), cell(torch.tensor(x), theirs)
        assert_close(got, theirs[0] if is_lstm else theirs)
        assert_close(state, torch.cat(theirs, 1) if is_lstm else theirs)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (lambda x: layers.affine(x, np.ones(3), None, 0), "3 channels do not fit"),
        (lambda x: layers.gru_cell(x, x, np.ones((12, 2)), np.ones((12, 2))), "is not 3 gates"),
    ],
)
def test_weights_of_another_size_are_refused(body, problem):
    with pytest.raises(GraphError, match=problem):
        graph_of(body, (2,))
