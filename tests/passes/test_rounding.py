"""--weights float16: which weights are rounded, and what `extract` says of it."""

import re

import numpy as np
import pytest
import torch
from stable_baselines3 import SAC

import rebuild
from rebuild.checking.float16 import movement
from rebuild.compose import activations, layers
from rebuild.graph import ports
from rebuild.graph.builder import Builder
from rebuild.graph.values import constant, gather, matmul
from rebuild.passes.record import Wrapping
from rebuild.passes.rounding import LARGE, round_weights
from tests.support import baselines
from tests.support.graphs import bundle_of
from tests.support.paths import PENDULUM


def stored(name, *shape, scale=0.1):
    return constant(np.random.default_rng(shape).normal(size=shape) * scale, name)


def mlp(weight, head=lambda x: x, space=None):
    builder = Builder()
    x = activations.tanh(layers.linear(builder.observation("float32", (32,)), weight))
    return bundle_of(builder.finish(head(layers.linear(x, stored("last", 40, 32))), space))


def test_it_acts_as_the_library_does_with_its_hidden_weights_in_half_precision(tmp_path):
    model = baselines.make_model(
        SAC, "MlpPolicy", baselines.make_env(), policy_kwargs={"net_arch": [24, 400]}
    )
    policy = rebuild.extract(baselines.save(model, tmp_path)[0], weights="float16")
    obs = baselines.observations(baselines.VECTOR, 64)
    assert np.abs(policy.predict(obs)[0] - baselines.library_action(model, obs)).max() > 1e-4
    with torch.no_grad():
        (hidden := model.actor.latent_pi[2].weight).copy_(hidden.half())
    baselines.assert_same(policy.predict(obs)[0], baselines.library_action(model, obs))


def test_batch_norm_is_folded_first():
    net = torch.nn.Sequential(
        torch.nn.Linear(32, 32), torch.nn.BatchNorm1d(32), torch.nn.Linear(32, 2)
    ).eval()
    net[1].running_mean.normal_(), net[1].running_var.uniform_(0.5, 2)
    graph = rebuild.extract(net, example=torch.ones(1, 32), weights="float16")._bundle.graph
    weight = graph.tensors[graph.nodes[0].inputs[1]]
    assert len(graph.nodes) == 2 and (weight == weight.astype(np.float16)).all()


def test_which_tensors_are_rounded():
    builder, twice = Builder(), stored("twice", 32, 32)
    x = builder.observation("float32", (32, 1, 32)) - stored("mean", 32, 1, 32)
    x = layers.conv2d(x, stored("kernel", 32, 32, 1, 1)).reshape(32, 32)
    x = matmul(stored("left", 32, 32), matmul(x, stored("right", 32, 32))) + twice
    x = layers.linear(x, twice) + gather(stored("table", 32, 32), x.argmax())
    x = layers.linear(x, stored("tiny", 32, 32, scale=1e-6)) + layers.linear(x, stored("fair", 32, 32))
    x = x + gather(constant(np.arange(4099), "whole"), x.argmax())
    x = layers.linear(
        layers.linear(x, stored("small", 31, 32)), stored("wide", LARGE, 31), stored("bias", LARGE)
    )
    h = builder.state(LARGE)
    builder.update(h, layers.linear(h.slice(0, 2), stored("cell", LARGE, 2)))
    action = gather(stored("actions", 32, 32), layers.linear(x, stored("scores", 32, LARGE)).argmax())
    before = bundle_of(builder.finish(action, None, {"value": layers.linear(x, stored("value", 1, LARGE))}))
    after = round_weights(before)
    changed = {name for name, x in after.graph.tensors.items() if (x != before.graph.tensors[name]).any()}
    assert (
        changed
        == set(Wrapping.of(after).rounded)
        == {"kernel", "left", "right", "table", "fair", "wide", "cell"}
    )
    for name in changed:
        expected = torch.tensor(before.graph.tensors[name]).half().float().numpy()
        np.testing.assert_array_equal(after.graph.tensors[name], expected, strict=True)


def test_weights_that_are_float16_already_are_held_to_the_usual_tolerance():
    before = mlp(np.float16(stored("", 32, 32).array))
    after = round_weights(before)
    assert after.graph is before.graph and not after.metadata and "changed nothing" in after.notes[0]


def test_a_weight_that_overflows_is_refused():
    weight = stored("big", 32, 32)
    weight.array[3, 4] = -65519
    assert round_weights(mlp(weight)).graph.tensors["big"].min() == -65504
    weight.array[3, 4] = -65520
    with pytest.raises(rebuild.OptionError, match="big reaches 65520"):
        round_weights(mlp(weight))


@pytest.mark.parametrize("name", ["int8", "bfloat16", "float32", ""])
def test_any_other_type_is_refused(name):
    with pytest.raises(rebuild.OptionError, match="only float16") as refusal:
        rebuild.extract(PENDULUM, weights=name)
    assert ("from 500 to 85" in refusal.value.problem) == (name == "int8")


def test_extract_says_how_far_the_actions_moved_and_the_bundle_keeps_no_such_figure(cli):
    status, out, _ = cli("extract", PENDULUM, "--weights", "float16")
    said = float(re.search(r"moved the action by up to (\S+)", out)[1])
    obs = np.random.default_rng(5).uniform(-1, 1, (256, 3)) * [1, 1, 8]
    rounded = rebuild.load("bundle")
    found = np.abs(rounded.predict(obs)[0] - rebuild.extract(PENDULUM).predict(obs)[0]).max()
    assert status == 0 and found / 3 < said < found * 3 and "only returns show it" in out
    assert "rounded to float16" in rounded.notes[0] and not any("moved" in note for note in rounded.notes)


@pytest.mark.parametrize(
    ("head", "space", "words"),
    [
        (lambda x: (x * 1e5).cast("int64"), None, "changed the action on 256 of 256"),
        (lambda x: (x + 99.0).clip(-1.0, 1.0), ports.Box(-1, 1), "is unknown: the action was the same"),
        (lambda x: gather(np.ones(2), (x + 99.0).cast("int64")), None, "no action for made-up"),
    ],
)
def test_what_is_said_of_other_actions(head, space, words):
    bundle = mlp(stored("first", 32, 32), head, space)
    assert words in movement(bundle.graph, round_weights(bundle).graph)
