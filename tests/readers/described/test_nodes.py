"""The conveniences of a descriptor, against torch and Flax, and bundles as descriptors."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import rebuild
from rebuild import bundle
from rebuild.checking.samples import sample_inputs
from rebuild.graph import ops, reference
from rebuild.readers.described.form import ACTIVATIONS
from tests.support.graphs import bundle_of, op_graph, random_graph

SOME = {"w": torch.arange(12.0).reshape(3, 4)}


def assert_replays(graph, folder):
    bundle.save(bundle_of(graph), folder)
    replayed = rebuild.extract(folder / "weights.safetensors", architecture=folder / "architecture.json")
    feeds = sample_inputs(graph, 5, np.random.default_rng(0))
    for got, expected in zip(
        reference.run(replayed._bundle.graph, feeds), reference.run(graph, feeds), strict=True
    ):
        np.testing.assert_allclose(got, expected, rtol=1e-6, strict=True)
    others = {"fingerprint": "", "built_in": []}
    assert replayed.describe() | others == rebuild.load(folder).describe() | others


@pytest.mark.parametrize("kind", ops.OPS)
def test_a_bundle_with_each_op_is_a_descriptor(tmp_path, kind):
    assert_replays(op_graph(kind), tmp_path / "bundle")


@settings(max_examples=30)
@given(seed=st.integers(0, 10**6))
def test_any_bundle_is_a_descriptor(tmp_path, seed):
    assert_replays(random_graph(seed), tmp_path / "bundle")


@pytest.mark.parametrize(
    ("nodes", "function"),
    [
        *(([{"op": name}], getattr(functional, name)) for name in ACTIVATIONS),
        ([{"op": "reduce_mean", "axis": -2}], lambda x: x.mean(-2)),
        ([{"op": "softmax"}], lambda x: x.softmax(-1)),
        ([{"op": "slice", "start": -3, "stop": -1}], lambda x: x[..., -3:-1]),
        ([{"op": "slice", "start": 1, "axis": 0}], lambda x: x[:, 1:]),
        (
            [{"op": "transpose", "axes": [-1, 0]}, {"op": "reshape", "shape": [-1, 2]}],
            lambda x: x.mT.reshape(-1, 6, 2),
        ),
        ([{"op": "gather", "axis": -1, "inputs": ["_", [3, 0]]}], lambda x: x[..., [3, 0]]),
        (
            [{"op": "clip", "inputs": ["_", "-inf", [0, 1, "inf", 2]]}],
            lambda x: x.minimum(torch.tensor([0, 1, 99, 2])),
        ),
        (
            [{"op": "sub", "inputs": [1, "_"]}, {"op": "mul", "inputs": ["_", "w"]}],
            lambda x: (1 - x) * SOME["w"],
        ),
        (
            [{"op": "concat", "inputs": ["_", [[1], [2], [3]]]}],
            lambda x: torch.cat([x, 0 * x[..., :1] + SOME["w"][:, :1] / 4 + 1], -1),
        ),
        (
            [{"op": "layer_norm", "inputs": ["_", 1, 0], "epsilon": 0.5}],
            lambda x: functional.layer_norm(x, [4], eps=0.5),
        ),
        (
            [{"op": "sqrt", "inputs": ["w"]}, {"op": "add", "inputs": ["obs", "_"]}],
            lambda x: x + SOME["w"].sqrt(),
        ),
    ],
)
def test_functions(described, nodes, function):
    obs = 4 * torch.randn(6, 3, 4, generator=torch.Generator().manual_seed(0))
    np.testing.assert_allclose(described(SOME, nodes, (3, 4)).predict(obs)[0], function(obs), atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "node", "shape"),
    [
        (nn.Linear(4, 3, bias=False), {"op": "linear"}, (2, 4)),
        (nn.LayerNorm(4, 0.1), {"op": "layer_norm", "epsilon": 0.1}, (2, 4)),
        (nn.LayerNorm(4, 0.1, bias=False), {"op": "layer_norm", "epsilon": 0.1}, (4,)),
        (nn.BatchNorm1d(4, 0.1, affine=False), {"op": "batch_norm", "epsilon": 0.1}, (4,)),
        (nn.BatchNorm2d(4, 0.1), {"op": "batch_norm", "epsilon": 0.1}, (4, 4, 4)),
        (
            nn.Conv2d(4, 6, 3, (2, 1), 1, groups=2),
            {"op": "conv2d", "stride": [2, 1], "padding": 1, "groups": 2},
            (4, 7, 6),
        ),
        (nn.Conv2d(4, 2, 3, 1, "same", 2), {"op": "conv2d", "padding": "same", "dilation": 2}, (4, 7, 6)),
    ],
)
def test_layers(described, disturbed, layer, node, shape):
    weights = nn.ModuleDict({"it": disturbed(layer)}).state_dict()
    policy, obs = described(weights, [node | {"layer": "it"}], shape), torch.randn(5, *shape)
    np.testing.assert_allclose(policy.predict(obs)[0], layer(obs), atol=1e-5)
    assert not any("unused" in note for note in policy.notes)


@pytest.mark.parametrize("cls", [nn.GRU, nn.GRUCell, nn.LSTMCell])
@pytest.mark.parametrize("bias", [True, False])
def test_cells_keep_their_state(described, disturbed, cls, bias):
    cell = disturbed(cls(4, 3, bias=bias))
    op = cls.__name__.removesuffix("Cell").lower()
    by_prefix = described(cell.state_dict(), [{"op": op, "layer": ""}])
    by_name = described(cell.state_dict(), [{"op": op, "inputs": ["_", *cell.state_dict()]}])
    for policy in (by_prefix, by_name):
        ours = theirs = None
        for obs in torch.randn(4, 2, 4):
            action, ours = policy.predict(obs, ours)
            theirs = cell(obs[None], theirs)[1] if cls is nn.GRU else cell(obs, theirs)
            np.testing.assert_allclose(action, theirs if cls is nn.GRUCell else theirs[0], atol=1e-5)


def test_flax_layouts(described, tmp_path):
    import flax
    import jax
    from flax import linen

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.Conv(3, (4, 3), 2)(x)
            x = linen.max_pool(x, (2, 2), (2, 2), "SAME").reshape(len(x), -1)
            return linen.Dense(18)(linen.LayerNorm()(x))

    random = np.random.default_rng(0)
    obs = random.normal(size=(5, 9, 8, 2)).astype("f4")
    shapes = jax.eval_shape(Net().init, jax.random.key(0), obs)
    params = jax.tree.map(lambda leaf: random.normal(0, 0.5, leaf.shape).astype("f4"), shapes)
    (tmp_path / "net.msgpack").write_bytes(flax.serialization.to_bytes(params))
    body = [
        {"op": "transpose", "axes": [2, 0, 1]},
        {"op": "conv2d", "layer": "params.Conv_0", "stride": 2, "padding": "same"},
        {"op": "max_pool2d", "kernel": 2, "stride": 2, "padding": "same"},
        {"op": "transpose", "axes": [1, 2, 0]},
        {"op": "reshape", "shape": [-1]},
        {"op": "layer_norm", "layer": "params.LayerNorm_0", "epsilon": 1e-6},
    ]
    kernel = {"tensor": "params.Dense_0.kernel", "transposed": True}
    expected = jax.jit(Net().apply)(params, obs)
    for last in ({"layer": "params.Dense_0"}, {"inputs": ["_", kernel, "params.Dense_0.bias"]}):
        policy = described(tmp_path / "net.msgpack", [*body, {"op": "linear", **last}], (9, 8, 2))
        np.testing.assert_allclose(policy.predict(obs)[0], expected, atol=1e-5)


def test_float64_statistics_keep_their_digits(described):
    mean = torch.full((4,), 1e4 + 1e-4, dtype=torch.float64)
    policy = described({"mean": mean}, [{"op": "standardize", "inputs": ["_", "mean", 1e-4]}])
    np.testing.assert_allclose(policy.predict(np.full(4, 1e4))[0], -1, atol=1e-5)


def test_entries_a_mask_and_further_outputs(described):
    inputs = [
        {"name": "goal", "shape": [], "space": {"type": "discrete", "n": 2}},
        {"name": "action_mask", "shape": [3]},
        {"name": "Arm joints", "shape": [2]},
    ]
    nodes = [
        {"op": "one_hot", "inputs": ["goal"], "depth": 2},
        {"op": "concat", "inputs": ["Arm joints", "_"]},
        {"op": "linear", "inputs": ["_", "w"], "name": "logits"},
        {"op": "where", "inputs": ["action_mask", "_", "-inf"]},
        {"op": "argmax"},
    ]
    outputs = [{"name": "scores", "value": "logits"}, {"name": "action"}]
    policy = described(SOME, nodes, inputs=inputs, outputs=outputs)
    results = policy.run({"goal": 1, "Arm joints": [1, 2]}, action_masks=[True, True, False])
    assert (results["action"], results["scores"].tolist()) == (1, [5, 21, 37])
    assert policy.describe()["outputs"][0]["space"] == {"type": "discrete", "n": 3}
    only = described(SOME, nodes, inputs=inputs, outputs=outputs, options={"outputs": "action"})
    assert [port["name"] for port in only.describe()["outputs"]] == ["action"]


def test_a_state_of_ones_own(described):
    inputs = [{"shape": [4]}, {"name": "state", "shape": [4]}]
    outputs = [{"name": "action"}, {"name": "next_state", "value": "obs"}]
    policy = described(SOME, [{"op": "sub", "inputs": ["_", "state"]}], inputs=inputs, outputs=outputs)
    first, state = policy.predict([1, 2, 3, 4])
    assert (first.tolist(), policy.predict([5, 5, 5, 5], state)[0].tolist()) == ([1, 2, 3, 4], [4, 3, 2, 1])
