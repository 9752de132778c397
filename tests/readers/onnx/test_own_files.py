"""A file that rebuild wrote reads back with the same ports and the same actions."""

from dataclasses import replace

import numpy as np
import pytest

import rebuild
from rebuild.checking.samples import sample_inputs
from rebuild.compose import layers
from rebuild.graph import ports, reference
from rebuild.graph.builder import Builder
from rebuild.graph.values import concat, one_hot, where
from rebuild.policy import Policy
from tests.support.graphs import bundle_of, random_graph
from tests.support.onnx_files import assert_same, edit, weights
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


POLICIES = {
    "pendulum": lambda: rebuild.extract(PENDULUM),
    "masked": masked_and_recurrent,
    **{f"random {seed}": lambda seed=seed: Policy(bundle_of(random_graph(seed))) for seed in range(3)},
}


@pytest.mark.parametrize("opset", [9, 15])
@pytest.mark.parametrize("name", POLICIES)
def test_it_reads_back(tmp_path, name, opset):
    first = POLICIES[name]()
    first.export(path := tmp_path / "policy.onnx", opset=opset)
    second = rebuild.extract(path)
    before, after = first.describe(), second.describe()
    assert (after["inputs"], after["outputs"][0]) == (before["inputs"], before["outputs"][0])
    assert second.notes == first.notes
    feeds = sample_inputs(first._bundle.graph, 16, np.random.default_rng(1))
    wanted, got = (reference.run(policy._bundle.graph, feeds) for policy in (first, second))
    assert_same(got[0], wanted[0])
    if first._bundle.graph.state:
        assert_same(got[-1], wanted[-1])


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
