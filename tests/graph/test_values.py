"""The builder's values against NumPy."""

import numpy as np
import pytest

import rebuild
from rebuild.checking import samples
from rebuild.compose import activations, layers
from rebuild.errors import GraphError
from rebuild.graph import ops, reference
from rebuild.graph.builder import Builder
from rebuild.graph.values import concat, constant, gather, matmul, stack
from tests.support.composed import graph_of
from tests.support.graphs import bundle_of, op_graph

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(5, 2, 3)).astype(np.float32)


@pytest.mark.parametrize(
    "ours, numpy",
    [
        (lambda x: TABLE - x / 2.0, lambda x: TABLE - x / 2),
        (lambda x: x.select(1) * x, lambda x: x[1] * x),
        (lambda x: x.transpose(1, 0).transpose(1, 0).flatten(), lambda x: x.ravel()),
        (
            lambda x: x.broadcast(4, 2, 3).transpose(1, 2, 0).transpose(0, 2, 1),
            lambda x: np.stack([x] * 4, 1),
        ),
        (lambda x: x.mean(0, keepdims=True), lambda x: x.mean(0, keepdims=True)),
        (lambda x: stack([x, constant(TABLE[0])], -1), lambda x: np.stack([x, TABLE[0]], -1)),
        (lambda x: concat([TABLE[0], x], 0), lambda x: np.concatenate([TABLE[0], x])),
        (lambda x: matmul(TABLE, x.transpose(1, 0)), lambda x: TABLE @ x.T),
        (lambda x: gather(x, np.array([[2, 0], [1, 1]]), 1), lambda x: x[:, [[2, 0], [1, 1]]]),
        (lambda x: gather(TABLE, x.argmax(), 2), lambda x: TABLE[:, :, x.argmax(-1)]),
        (lambda x: gather(x, x.argmax(0)), lambda x: x[x.argmax(0)]),
        (lambda x: layers.linear(x, TABLE.transpose(1, 0, 2)), lambda x: np.einsum("oai,ai->ao", TABLE, x)),
    ],
)
def test_computed_and_folded_values_follow_numpy(ours, numpy):
    batch = RNG.normal(size=(4, 2, 3)).astype(np.float32)
    (got,) = reference.run(graph_of(ours, (2, 3)), [batch])
    np.testing.assert_allclose(got, np.stack([numpy(x) for x in batch]), atol=1e-5)
    np.testing.assert_allclose(ours(constant(batch[0])).array, numpy(batch[0]), atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: layers.linear(x, np.ones((4, 2))),
        lambda x: x + np.ones(2),
        lambda x: x.reshape(4, -1),
        lambda x: x.slice(2, 4),
        lambda x: x.sum(2),
        lambda x: x.argmax() + 1.0,
        lambda x: layers.conv2d(x.reshape(1, 2, 3), np.ones((1, 1, 3, 3))),
        lambda x: x.broadcast(2**20, 2**10, 2, 3),
    ],
)
def test_a_wrong_shape_or_type_fails_where_it_is_written(function):
    with pytest.raises(GraphError):
        function(Builder().observation("float32", (2, 3)))


def test_only_what_the_outputs_need_is_kept():
    graph = graph_of(lambda x: [layers.linear(x, np.eye(3)), activations.relu(x)][1], (3,))
    assert ([node.kind() for node in graph.nodes], graph.tensors) == (["relu"], {})


@pytest.mark.parametrize("kind", ops.OPS)
def test_the_reference_gives_the_types_that_the_rules_state(kind):
    graph = op_graph(kind)
    values = reference.evaluate(graph, samples.sample_inputs(graph, 3, RNG))
    assert kind in [node.kind() for node in graph.nodes]
    for node in graph.nodes:
        dtype, shape, _ = graph.types[node.name]
        assert (values[node.name].dtype, values[node.name].shape) == (dtype, (3, *shape))


def test_the_first_of_equal_scores_wins_and_nan_is_no_score():
    policy = rebuild.Policy(bundle_of(graph_of(lambda x: x.argmax(), (3,))))
    assert policy.predict([1, 2, 2])[0] == 1
    with pytest.raises(rebuild.InputError, match="NaN"):
        policy.predict([1, np.nan, 2])
