"""Where ONNX Runtime's quick operators would be wrong, and that hidden layers keep them."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import rebuild
from rebuild.compose import activations, layers
from rebuild.graph.builder import Builder
from rebuild.writers.onnx.model import build_model
from tests.support.graphs import bundle_of
from tests.writers.onnx.test_onnx import PENDULUM, assert_barracuda_imports, session_of

LINE = np.linspace(-30, 30, 60000, dtype=np.float32).reshape(-1, 3)


def graph_of(function, **more):
    return rebuild.extract(function, example=torch.tensor([[0.1, 0.5, -0.3]]), **more)._bundle.graph


@pytest.mark.parametrize("opset", [9, 15])
def test_a_squashed_action_stays_in_its_box(opset):
    graph = rebuild.extract(PENDULUM)._bundle.graph
    (action,) = session_of(graph, opset)([np.random.default_rng(0).normal(0, 5, (20000, 3)).astype("f")])
    assert np.abs(action).max() == 2
    assert np.abs(session_of(graph_of(torch.tanh), opset)([LINE])[0]).max() == 1


@pytest.mark.slow
@pytest.mark.parametrize("opset", [9, 15])
@pytest.mark.parametrize(
    ("function", "tolerance"),
    [
        (lambda x: x.sigmoid() / x.sigmoid().sum(1, keepdim=True), 1e-6),
        (lambda x: x.sigmoid().log(), 1e-5),
        (lambda x: x.clamp(max=-15).sigmoid() * 1e7, 1e-5),
        (lambda x: (x - 40).sigmoid().argmax(1), 0),
        (lambda x: F.silu(-x.abs() - 1).abs().log(), 1e-5),
        (lambda x: F.elu(x * 1e-9).sign(), 0),
        (lambda x: ((x.tanh() + 1) * 2).floor().clamp(max=3) * (x.abs() > 0.6), 0),
        # One unit in the last place of a tanh near 1 moves this root by 3.5e-4.
        (lambda x: (1 - x.tanh() ** 2).sqrt(), 4e-4),
    ],
)
def test_code_may_rely_on_the_range_and_the_tail(function, tolerance, opset):
    graph = graph_of(function)
    (got,) = session_of(graph, opset)([LINE])
    np.testing.assert_allclose(got, function(torch.tensor(LINE)), rtol=0, atol=tolerance)
    assert_barracuda_imports(build_model(bundle_of(graph), 9))


def test_the_range_holds_through_the_state():
    graph = graph_of(lambda x, state: ((1 - state).sqrt(), x.tanh()), state=torch.zeros(1, 3))
    run = session_of(graph)
    assert (run([LINE, run([LINE, LINE * 0])[1]])[0] >= 0).all()


@pytest.mark.parametrize("is_lstm", [False, True])
def test_hidden_layers_and_gates_keep_the_quick_operators(is_lstm):
    builder, gates = Builder(), 4 if is_lstm else 3
    x = builder.observation("float32", (2,))
    for activation in (activations.tanh, activations.sigmoid, activations.silu, activations.elu):
        x = activation(layers.linear(x, np.ones((2, 2))))
    x = layers.recurrent(builder, x, [np.ones((2 * gates, 2))] * 2, is_lstm=is_lstm)
    graph = builder.finish(layers.linear(x, np.ones((2, 2))).argmax())
    assert not {"Clip", "Exp", "Div"} & {it.op_type for it in build_model(bundle_of(graph), 15).graph.node}
