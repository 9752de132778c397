"""The comparison that an export must pass."""

import functools

import numpy as np
import pytest

from rebuild.checking.exports import check_export
from rebuild.compose import activations, arithmetic
from rebuild.errors import ExportError
from rebuild.graph import ports, reference
from rebuild.graph.values import concat
from rebuild.policy import Policy
from tests.support.graphs import bundle_of
from tests.support.small_graphs import graph_of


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


def test_an_export_is_checked_at_its_jumps():
    graph = graph_of(lambda x: arithmetic.floor(x * 10.0), ports.Box(), shape=(8,))
    assert check_export(graph, lambda feeds: [np.floor(feeds[0] * np.float32(10))], "export") == ""
    with pytest.raises(ExportError, match="rows with round, equal or zero elements"):
        check_export(graph, lambda feeds: [np.float32(np.floor(np.float64(feeds[0]) * 10))], "export")


def test_an_export_gets_no_round_row_for_which_the_graph_has_no_result():
    for function in (lambda x: x / x, lambda x: (x / x * x).argmax()):
        graph = graph_of(function, ports.Box())

        def run(feeds, graph=graph):
            assert feeds[0].all()
            return reference.run(graph, feeds)

        check_export(graph, run, "export")


@pytest.mark.parametrize("target", ["torchscript", "onnx", "pytorch"])
def test_an_exporter_says_when_its_check_proves_little(cli, target):
    varying, constant = steep(1.0), graph_of(lambda x: activations.relu(x - 2.0), ports.Box(-1, 1))
    assert check_export(varying, functools.partial(reference.run, varying), "export") == ""
    Policy(bundle_of(constant)).save("bundle")
    status, printed, _ = cli(target, "bundle")
    assert status == 0 and "shows little" in " ".join(printed.split())
