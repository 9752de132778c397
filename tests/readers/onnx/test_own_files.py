"""A file that rebuild wrote reads back with the same ports and the same actions."""

from dataclasses import replace

import numpy as np
import pytest

import rebuild
from rebuild.checking.samples import sample_inputs
from rebuild.compose import layers
from rebuild.graph import ops, ports, reference
from rebuild.graph.builder import Builder
from rebuild.graph.values import concat, one_hot, where
from rebuild.policy import Policy
from tests.support.graphs import bundle_of, op_graph, random_graph
from tests.support.onnx_files import assert_same, edit, run, weights
from tests.support.paths import PENDULUM


def masked_and_recurrent():
    builder = Builder()
    index = builder.observation("int64", (), ports.Discrete(4), key="state")
    image = builder.observation("uint8", (1, 2, 2), ports.Box(0, 255), key="camera", layout="chw")
    builder.observation("float32", (2,), ports.Box(), key="unread")
    x = concat([one_hot(index, 4), image.cast("float32").flatten() / 255])
    x = layers.recurrent(builder, x, [weights(12, 8), weights(12, 3)], is_lstm=True) + builder.noise(
        [3], "gumbel"
    )
    action = where(builder.action_mask([3]), x, -np.inf).argmax()
    return Policy(bundle_of(builder.finish(action, ports.Discrete(3), {"scores": x})))


def choosing_by_scores(count=3):
    builder = Builder()
    scores = layers.linear(builder.observation("float32", (4,), ports.Box()), weights(count, 4))
    return Policy(bundle_of(builder.finish(scores.argmax(), ports.Discrete(count), {"scores": scores})))


POLICIES = {
    "pendulum": lambda: rebuild.extract(PENDULUM),
    "frames": lambda: rebuild.extract(PENDULUM, frame_stack=3, stacked_by="VecFrameStack", weights="float16"),
    "masked": masked_and_recurrent,
    **{f"random {seed}": lambda seed=seed: Policy(bundle_of(random_graph(seed))) for seed in range(3)},
}


def read_back(first, path, opset):
    first.export(path, opset=opset)
    second = rebuild.extract(path)
    assert second.describe()["inputs"] == first.describe()["inputs"]
    assert second.notes == first._bundle.notes
    graphs = [policy._bundle.graph for policy in (first, second)]
    assert [port.name for port in graphs[1].outputs] == [port.name for port in graphs[0].outputs]
    feeds = sample_inputs(graphs[0], 16, np.random.default_rng(1))
    for wanted, got in zip(*(reference.run(graph, feeds) for graph in graphs), strict=True):
        assert_same(got, wanted)
    return second


@pytest.mark.parametrize("opset", [9, 15])
@pytest.mark.parametrize("name", POLICIES)
def test_it_reads_back(tmp_path, name, opset):
    first = POLICIES[name]()
    assert (
        read_back(first, tmp_path / "policy.onnx", opset).describe()["outputs"] == first.describe()["outputs"]
    )


@pytest.mark.parametrize("opset", [15, *(pytest.param(it, marks=pytest.mark.ci_only) for it in (9, 10, 18))])
@pytest.mark.parametrize("kind", ops.OPS)
def test_every_op_reads_back(tmp_path, kind, opset):
    read_back(Policy(bundle_of(op_graph(kind))), tmp_path / "policy.onnx", opset)


def test_a_further_output_can_be_the_action_and_is_never_sampled_from(tmp_path):
    (first := choosing_by_scores()).export(path := tmp_path / "policy.onnx")
    got = rebuild.extract(path, action_output="scores").run(weights(4))
    assert list(got) == ["action"]
    assert_same(got["action"], first.run(weights(4))["scores"])
    # They may be Q-values.
    with pytest.raises(rebuild.OptionError, match="no distribution"):
        rebuild.extract(path, sample=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("engine, output", [("ml-agents", "discrete_actions"), ("godot", "output")])
def test_a_file_for_an_engine_gives_that_engines_tensors(tmp_path, cli, engine, output):
    choosing_by_scores(2).export(path := tmp_path / "policy.onnx", engine=engine)
    with pytest.raises(rebuild.OptionError, match=r"with --engine.*\n.*--accept output"):
        rebuild.extract(path)
    policy, x = rebuild.extract(path, accept="output"), weights(1, 4)
    others = {"obs_0": x, "action_masks": np.ones((1, 2), np.float32)}
    feeds = {"obs": x, "state_ins": np.ones(1, np.float32)} if engine == "godot" else others
    assert_same(policy.predict(x)[0], run(path, **feeds)[output])
    policy.save("bundle")
    assert "1792 of 1792" in cli("verify", "bundle", "--against", path)[1]


def test_it_keeps_what_was_said_of_the_policy(tmp_path):
    said = {"built_in": ("a step",), "not_seen": "wrappers", "accepted": ("bounds",), "acts_as": "training"}
    first = Policy(replace(rebuild.extract(PENDULUM)._bundle, notes=("A doubt.",), **said))
    first.export(path := tmp_path / "policy.onnx")
    second = rebuild.extract(path)
    assert ({name: getattr(second._bundle, name) for name in said}, second.notes) == (said, first.notes)
    with pytest.raises(rebuild.OptionError, match="extracted with --act-as training"):
        rebuild.extract(path, act_as="inference")


def test_an_index_out_of_range_still_gives_no_action(tmp_path):
    masked_and_recurrent().export(path := tmp_path / "policy.onnx")
    obs = {"state": 4, "camera": np.zeros((1, 2, 2)), "unread": np.zeros(2)}
    assert rebuild.extract(path).predict(obs)[0] == -(2**31)


def test_a_description_that_no_longer_fits_the_file_is_not_used(tmp_path):
    rebuild.extract(PENDULUM).export(path := tmp_path / "policy.onnx")

    def rename(model):
        model.graph.output[0].name = model.graph.node[-1].output[0] = "torque"

    assert rebuild.extract(edit(path, rename))._bundle.graph.inputs[0].space == ports.Box()
