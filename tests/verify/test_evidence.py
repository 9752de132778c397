"""A comparison must be able to fail: its samples must vary, and rounding must excuse nothing else."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from rebuild.checking import samples
from rebuild.checking.agreement import compare
from rebuild.checking.exports import check_export
from rebuild.compose import activations, layers
from rebuild.errors import ExportError
from rebuild.graph import ops, ports, reference
from rebuild.graph.builder import Builder
from rebuild.graph.values import apply, concat, where
from rebuild.policy import Policy
from tests.support.graphs import bundle_of


def graph_of(function, space, dtype="float32", shape=(2,), action_space=None):
    builder = Builder()
    return builder.finish(function(builder.observation(dtype, shape, space).cast("float32")), action_space)


def write(graph):
    policy = Policy(bundle_of(graph))
    policy.save("bundle")
    policy.export("p.onnx")


def test_a_counter_in_the_state_excuses_nothing(verify):
    """It acts otherwise from the 22nd step on, and the export from the 23rd."""
    builder = Builder()
    x, count = builder.observation("float32", (2,), ports.Box(-1, 1)), builder.state(1)
    builder.update(count, apply(ops.Floor, count + 1.0))
    write(builder.finish(where(apply(ops.Floor, count / 20.5).cast("bool"), -x, x)))
    assert verify("bundle", "p.onnx")[1]["verdict"] == "match"
    model = onnx.load("p.onnx")
    (limit,) = (it for it in model.graph.initializer if numpy_helper.to_array(it).ravel().tolist() == [20.5])
    limit.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(limit) + np.float32(1), limit.name))
    onnx.save(model, "p.onnx")
    # Only the long episodes get that far.
    assert verify("bundle", "p.onnx")[1]["verdict"] == "mismatch"


@pytest.mark.parametrize("discrete", [True, False])
def test_one_action_in_every_row_is_inconclusive(verify, discrete):
    def act(x):
        scores = layers.linear(activations.relu(x - 2.0), np.eye(2), np.float32([0.5, 0.25]))
        return scores.argmax() if discrete else scores

    write(graph_of(act, ports.Box(-1, 1), action_space=ports.Discrete(2) if discrete else ports.Box(-1, 1)))
    status, report, err = verify("bundle", "p.onnx")
    assert (status, report["verdict"]) == (1, "inconclusive") and "same action in every row" in err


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


def test_an_ill_conditioned_element_excuses_only_itself():
    graph = graph_of(lambda x: concat([apply(ops.Sin, x * 30000.0), x]), ports.Box(-1, 1), shape=(1,))
    feeds = [np.linspace(0.31117, 0.93119, 8, dtype=np.float32)[:, None]]
    (expected,) = reference.run(graph, feeds)

    def judged(error):
        got = expected.copy()
        got[:4] += np.float32(error)
        result = compare(graph, feeds, graph.action, got, expected)
        return result.wrong, result.near_ties

    assert judged([2e-4, 0]) == (0, 4)
    assert judged([0, 2e-4]) == judged([2e-4, 2e-4]) == (4, 0)


def test_large_inputs_that_cancel_may_be_summed_in_any_order():
    graph = graph_of(
        lambda x: layers.linear(x, np.float32([[0.7, 0.3, -0.7]])), ports.Box(0, 1e5), shape=(3,)
    )
    x = np.random.default_rng(0).uniform(0, [1e5, 1], (50, 2)).astype(np.float32)[:, [0, 1, 0]]
    (rounded,), exact = reference.run(graph, [x]), np.float32(0.3) * x[:, 1:2]
    assert compare(graph, [x], graph.action, rounded, exact).wrong == 0
    assert compare(graph, [x], graph.action, rounded, exact + np.float32(0.2)).wrong == 50


def test_a_huge_row_hides_no_error_in_a_small_one():
    graph, feeds = graph_of(lambda x: x * 2.0, ports.Box(0, 1e8)), [np.float32([[1e8, 1e8], [1, 2]])]
    assert not compare(graph, feeds, graph.action, np.float32([[2e8, 2e8], [2, 5]]), 2 * feeds[0]).holds


def steep(gain):
    return graph_of(lambda x: activations.tanh(x * gain), ports.Box(-1, 1), action_space=ports.Box(-1, 1))


def bright_side(margin):
    def act(x):
        left, right = (half.flatten().mean(keepdims=True) for half in x.chunk(2))
        return concat([left, right + margin]).argmax()

    return graph_of(act, ports.Box(0, 255), "uint8", (1, 32, 32), ports.Discrete(2))


@pytest.mark.parametrize(
    ("right", "wrong"), [(steep(1e3), steep(2e3)), (bright_side(40.1), bright_side(300.0))]
)
def test_an_export_is_checked_where_its_action_can_differ(right, wrong):
    check_export(right, lambda feeds: reference.run(right, feeds), "export")
    with pytest.raises(ExportError, match="does not match"):
        check_export(right, lambda feeds: reference.run(wrong, feeds), "export")
