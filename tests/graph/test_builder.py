"""A finished graph can be called on new values."""

import numpy as np
import pytest

import rebuild
from rebuild.checking.samples import sample_inputs
from rebuild.errors import GraphError
from rebuild.graph import ops, reference
from rebuild.graph.builder import Builder
from rebuild.graph.traits import Traits
from tests.support.paths import ROOT

FOLDER = ROOT / "tests/bundle/format_1"


def graph_of(name):
    return rebuild.load(FOLDER / name)._bundle.graph


@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.iterdir()))
def test_a_pass_that_changes_nothing_gives_the_same_graph(name):
    old, builder = graph_of(name), Builder()
    outputs = builder.call(old)
    new = builder.finish(outputs.pop("action"), old.action.space, outputs)
    assert (new.inputs, new.outputs, new.nodes) == (old.inputs, old.outputs, old.nodes)
    np.testing.assert_equal(dict(new.tensors), dict(old.tensors))


def test_each_call_of_a_recurrent_graph_has_a_state_of_its_own():
    old, builder = graph_of("sb3_recurrent_ppo_mlp"), Builder()
    obs = builder.observation("float32", old.inputs[0].shape)
    first, second = (builder.call(old, {"obs": x})["action"] for x in (obs, obs * 2))
    new = builder.finish(first, None, {"second": second})
    x, state = sample_inputs(new, 5, np.random.default_rng(0))
    state = np.random.default_rng(1).normal(size=state.shape).astype(np.float32)
    a, b = (reference.run(old, feeds) for feeds in zip((x, x * 2), np.split(state, 2, 1), strict=True))
    np.testing.assert_equal(reference.run(new, [x, state]), [a[0], b[0], np.hstack([a[-1], b[-1]])])


def test_a_value_of_another_type_is_refused():
    builder = Builder()
    with pytest.raises(GraphError, match=r"its input 'obs' takes float32\[3\], not float32\[4\]"):
        builder.call(graph_of("sbx_td3_pendulum_trained"), {"obs": builder.observation("float32", (4,))})


@pytest.mark.parametrize("op", ops.OPS.values())
def test_an_op_states_its_own_traits(op):
    assert isinstance(vars(op)["traits"], Traits)
