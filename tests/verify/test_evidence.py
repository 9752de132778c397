"""A verdict of `verify` must be able to fail."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from rebuild.compose import activations, layers
from rebuild.graph import ops, ports
from rebuild.graph.builder import Builder
from rebuild.graph.values import apply, where
from rebuild.policy import Policy
from tests.support.graphs import bundle_of
from tests.support.small_graphs import graph_of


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
