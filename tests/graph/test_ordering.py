"""The ops top_k and take_along in every target, against torch and JAX, with ties, NaN and long rows."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import rebuild
from rebuild.checking.agreement import compare
from rebuild.errors import GraphError
from rebuild.graph import ops, reference
from rebuild.graph.values import apply, constant, take_along
from rebuild.writers.onnx import runtime
from rebuild.writers.onnx.model import build_model
from rebuild.writers.pytorch.module import runner
from tests.support.composed import graph_of
from tests.support.graphs import bundle_of

AWKWARD = np.float32([-np.inf, -1, -0.0, 0.0, 0.5, 1, np.inf])


def in_onnx(graph, opset):
    return runtime.runner(graph, runtime.session(build_model(bundle_of(graph), opset).SerializeToString()))


def in_torch(graph):
    return runner(graph, rebuild.Policy(bundle_of(graph)).to_torch())


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_every_target_orders_ties_as_a_stable_sort_in_torch_does(seed):
    rng = np.random.default_rng(seed)
    axis, shape = int(rng.integers(2)), tuple(rng.choice([1, 2, 5, 40], 2))
    count = int(rng.integers(shape[axis])) + 1
    graph, obs = (
        graph_of(lambda x: apply(ops.TopK, x, axis=axis, count=count), shape),
        rng.choice(AWKWARD, (4, *shape)),
    )
    expected = (
        torch.tensor(obs).argsort(dim=axis + 1, descending=True, stable=True).narrow(axis + 1, 0, count)
    )
    for run in (
        lambda feeds: reference.run(graph, feeds),
        in_torch(graph),
        in_onnx(graph, 9),
        in_onnx(graph, 11),
    ):
        np.testing.assert_array_equal(run([obs])[0], expected.numpy(), strict=True)


@pytest.mark.parametrize(
    ("body", "dtype", "fine", "broken", "problem"),
    [
        (lambda x: apply(ops.TopK, x, axis=0, count=1), "float32", [1, 2, 0], [1, 2, np.nan], "NaN"),
        (lambda x: take_along(constant([1, 0]), x, 0).cast("int64"), "int64", [0] * 3, [0, -1, 0], "index"),
        (lambda x: take_along(constant([1, 0]), x, 0).cast("int64"), "int64", [0] * 3, [0, 2, 0], "index"),
    ],
)
def test_nan_or_a_bad_index_gives_no_action(body, dtype, fine, broken, problem):
    graph, obs = graph_of(body, (3,), dtype), np.array([broken, fine], dtype)
    with pytest.raises(rebuild.InputError, match=problem):
        reference.run(graph, [obs])
    with pytest.raises((ValueError, RuntimeError), match=problem):
        in_torch(graph)([obs])
    for opset in (9, 15):
        assert [set(row) for row in in_onnx(graph, opset)([obs])[0].tolist()] == [{-(2**31)}, {1}]


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (lambda x: apply(ops.TopK, x, axis=1, count=4), "has no top 4"),
        (lambda x: apply(ops.TakeAlong, x, x, axis=0), "must be int64"),
        (lambda x: apply(ops.TakeAlong, x, x.argmax(), axis=0), "no indices"),
        (lambda x: apply(ops.TakeAlong, x.slice(0, 1), x.cast("int64"), axis=0), "no indices"),
        (lambda x: apply(ops.TakeAlong, np.ones((2, 3)), x.cast("int64"), axis=0), "broadcast first"),
    ],
)
def test_operands_that_do_not_fit_are_refused(body, problem):
    with pytest.raises(GraphError, match=problem):
        graph_of(body, (2, 3))


@pytest.mark.parametrize(
    "body", [lambda x: apply(ops.TopK, x, axis=0, count=5000), lambda x: take_along(x, x.cast("int64"), 0)]
)
def test_an_old_opset_refuses_what_would_take_gigabytes(body):
    with pytest.raises(rebuild.UnsupportedError, match="25,000,000 comparisons"):
        in_onnx(graph_of(body, (5000,)), 10)


def test_a_stored_table_with_infinities_can_be_taken_from():
    graph = graph_of(lambda x: take_along(constant(AWKWARD), x, 0), (7,), "int64")
    assert graph.unsound_tensor() is None
    np.testing.assert_array_equal(reference.run(graph, [np.arange(7)[None, ::-1]])[0][0], AWKWARD[::-1])


def test_a_long_row_in_torch_needs_no_table():
    def act(x):
        return torch.cat([x.gather(1, x.argsort(dim=1, stable=True)), x.topk(5).values, x.cumsum(1) / 50], 1)

    obs = torch.randn(4, 5000, generator=torch.Generator().manual_seed(0))
    policy = rebuild.extract(act, example=obs[:1])
    assert policy._bundle.graph.elements < 60 * 5000
    np.testing.assert_allclose(policy.predict(obs)[0], act(obs), atol=1e-5)


@pytest.mark.slow
def test_zeros_of_both_signs_and_several_keys_in_jax():
    def act(x):
        by_two = lax.sort((x[:, :20], x[:, 20:], jnp.arange(20.0)[None] + 0 * jnp.sign(x[:, :1])), num_keys=2)
        return jnp.hstack([lax.top_k(x, 25)[1], jnp.argsort(x), *by_two])

    obs = np.random.default_rng(0).choice(AWKWARD, (30, 40))
    np.testing.assert_array_equal(rebuild.extract(act, example=jnp.ones((1, 40))).predict(obs)[0], act(obs))


def test_only_close_neighbours_may_change_places():
    graph = graph_of(lambda x: apply(ops.TopK, x, axis=0, count=2), (4,))
    obs = np.float32([[0.9, 0.5000001, 0.5, 0.1]])

    def wrong(*got):
        return compare(graph, [obs], graph.action, np.array([got]), np.array([[0, 1]])).wrong

    assert (wrong(0, 2), wrong(0, 3), wrong(1, 0)) == (0, 1, 1)
