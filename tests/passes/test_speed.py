"""Batch norm, padding and one-hot codes: the same actions as the library, from fewer steps."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import PPO
from torch import nn
from torch.nn import functional

import rebuild
from rebuild import limits
from rebuild.compose import activations, indexing, layers
from rebuild.graph import ops, reference
from rebuild.graph.builder import Builder
from rebuild.graph.values import concat, elementwise, one_hot, stack
from rebuild.passes.speed import speed_up
from rebuild.writers.onnx import runtime
from rebuild.writers.onnx.model import build_model
from rebuild.writers.pytorch.module import runner
from tests.support import baselines
from tests.support.graphs import bundle_of, op_graph


def kinds(graph):
    return [node.kind() for node in graph.nodes if not isinstance(node, ops.Reshape | ops.Transpose)]


def traced(function, obs):
    """The graph, once it is seen to act as the function does."""
    policy = rebuild.extract(function, example=obs[:1])
    with torch.no_grad():
        baselines.assert_same(policy.predict(np.asarray(obs))[0], function(obs))
    return policy._bundle.graph


def sped_up(body, shape, dtype="float32"):
    builder = Builder()
    action, *others = body(builder.observation(dtype, shape))
    before = bundle_of(builder.finish(action, None, {f"other_{at}": x for at, x in enumerate(others)}))
    return before.graph, speed_up(before).graph


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def norm(x, mean=0.3, variance=2.0, shape=(4,)):
    return layers.batch_norm(x, mean + normal(*shape), variance + np.zeros(shape), normal(*shape), 0.5, 1e-5)


def test_batch_norm_and_padding_in_torch():
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.ZeroPad2d((1, 4, 0, 2)), nn.Conv2d(4, 6, 3, 2, 1, groups=2, bias=False), nn.BatchNorm2d(6),
        nn.ReLU(), nn.Flatten(2), nn.ConstantPad1d((2, 0), 0), nn.Conv1d(6, 3, 2, dilation=2),
        nn.BatchNorm1d(3), nn.Tanh(), nn.Flatten(), nn.Linear(72, 5), nn.BatchNorm1d(5),
    ).eval()  # fmt: skip
    for name, tensor in net.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(0.5 if name.endswith("var") else -2, 2)
    assert kinds(traced(net, torch.randn(9, 4, 6, 7))) == ["conv2d", "relu", "conv2d", "tanh", "linear"]


@pytest.mark.slow
def test_batch_norm_padding_and_codes_in_flax():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            code = jax.nn.one_hot(x[:, 0, :, 0].astype(int), 9).reshape(len(x), -1)
            x = linen.Conv(4, (3, 3), padding="VALID")(jnp.pad(x, ((0, 0), (1, 3), (2, 0), (0, 0))))
            x = linen.relu(linen.BatchNorm(True)(x)).reshape(len(x), -1)
            return linen.BatchNorm(True)(linen.Dense(5)(jnp.hstack([x, code])))

    rng = np.random.default_rng(0)
    # In JAX, an index out of range is a code of zeros.
    obs = jnp.asarray(rng.integers(-4, 22, (40, 3, 4, 2)) / 2)
    shapes = jax.eval_shape(Net().init, jax.random.key(0), obs)
    weights = jax.tree.map(
        lambda x: np.float32(rng.uniform(-0.2 if x.ndim > 1 else 0.5, 0.6, x.shape)), shapes
    )
    found = kinds(traced(jax.jit(lambda x: Net().apply(weights, x)), obs))
    assert "gather" in found and not {"concat", "sub", "mul"} & set(found)


def dense(x, weight=None):
    return layers.linear(x, normal(4, 4) if weight is None else weight, normal(4))


def shared(x):
    first = dense(x)
    return [norm(first), layers.linear(x, first.operands[1])]


def padded(x, fill, widths=((0, 0), (1, 1), (1, 1))):
    x = indexing.pad(x.reshape(1, 4, 4), widths, fill)
    return [layers.conv2d(x, normal(2, x.shape[0], 2, 2))]


LEFT_ALONE = {
    "a mean far from zero": lambda x: [norm(dense(x), mean=1000.0)],
    "a tiny variance": lambda x: [norm(dense(x), mean=1.0, variance=0.0)],
    "a bias that the mean cancels": lambda x: [norm(layers.linear(x, normal(4, 4), np.full(4, 1e3)), 1e3)],
    "exact differences": lambda x: [norm(dense(x, np.eye(4) - np.eye(4, k=1)))],
    "exact differences, scaled": lambda x: [norm(dense(x, 50 * (np.eye(4) - np.eye(4, k=1))))],
    "weights that would overflow": lambda x: [(layers.linear(x, normal(4, 4) * 1e30) - 1e-12) * 1e12],
    "an observation normaliser": lambda x: [layers.standardize(dense(x), normal(4), np.full(4, 2.0))],
    "a norm before the layer": lambda x: [dense(norm(x))],
    "a norm along another axis": lambda x: [norm(dense(x), shape=(4, 1))],
    "a norm that adds an axis": lambda x: [norm(dense(x).reshape(4, 1, 4), shape=(2, 4))],
    "a result that is given out": lambda x: [norm(y := dense(x)), y],
    "a result with another reader": lambda x: [norm(y := dense(x)) + y],
    "a shared weight": shared,
    "the scale of an action": lambda x: [dense(x) * normal(4) + 1.0],
    "steps the other way round": lambda x: [(1.0 - dense(x)) * 2.0, 2.0 / (dense(x) - 1.0)],
    "padding with ones": lambda x: padded(x, 1.0),
    "padding of channels": lambda x: padded(x, 0.0, [(1, 0), (0, 0), (0, 0)]),
    "padding that a reshape scatters": lambda x: [
        layers.conv2d(indexing.pad(x, [(0, 0), (1, 1)], 0.0).reshape(1, 6, 4), normal(2, 1, 2, 2))
    ],
    "a short code": lambda x: [dense(one_hot(x.argmax(), 4))],
    "a layer across codes": lambda x: [dense(one_hot(x.argmax(), 9).transpose(1, 0))],
    "a layer on parts of a code": lambda x: [dense(one_hot(x.argmax(), 8).reshape(8, 4))],
    "a comparison with other numbers": lambda x: [
        layers.linear(elementwise(ops.Equal, x.slice(0, 1), np.arange(1, 10)).cast("float32"), normal(2, 9))
    ],
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_would_be_wrong_or_no_gain_is_left_alone(name):
    before, after = sped_up(LEFT_ALONE[name], (4, 4))
    assert after is before


@pytest.mark.parametrize("kind", ops.OPS)
def test_a_graph_with_nothing_to_gain_is_the_same_bundle(kind):
    bundle = bundle_of(op_graph(kind))
    assert speed_up(bundle) is bundle


def test_a_rewrite_that_would_pass_a_limit_is_not_made(monkeypatch):
    builder = Builder()
    graph = builder.finish(
        layers.linear(one_hot(builder.observation("int64", ()), 9), normal(2, 9), normal(2))
    )
    monkeypatch.setattr(limits, "NODES", len(graph.nodes))
    assert speed_up(bundle_of(graph)).graph is graph


@settings(max_examples=60)
@given(st.integers(0, 10**6))
def test_any_padding_layout_and_norm_keeps_the_results(seed):
    rng = np.random.default_rng(seed)

    def layout(x):
        order = rng.permutation(x.rank)
        return rng.choice([x, x.transpose(*order), x.reshape(*(x.shape[axis] for axis in order))])

    def body(x):
        for _ in range(2):
            x = layout(indexing.pad(x, rng.integers(0, 3, (3, 2)) * (rng.random((3, 1)) < 0.5), 0.0))
        weight = rng.normal(size=(3, x.shape[0], 1, min(x.shape[2], 2)))
        y = layout(layers.conv2d(x, weight, stride=rng.integers(1, 3, 2), padding=rng.integers(0, 2, 4)))
        normed = norm(y, shape=tuple(np.where(np.arange(3) == rng.integers(3), y.shape, 1)))
        return [activations.tanh(normed), *[x, y][: rng.integers(-3, 3).clip(0)]]

    shape = tuple(rng.integers(1, 4, 3))
    before, after = sped_up(body, shape)
    feeds = [np.float32(rng.normal(size=(3, *shape)))]
    for got, expected in zip(reference.run(after, feeds), reference.run(before, feeds), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5, strict=True)


@settings(max_examples=60)
@given(st.integers(0, 10**6))
def test_any_codes_keep_the_results(seed):
    rng = np.random.default_rng(seed)
    leading = tuple(rng.integers(1, 4, rng.integers(3)))

    def part(x):
        start, depth = rng.integers(3), rng.choice([3, 4, 9, 12])
        index = x.slice(start, rng.integers(start, 3) + 1)
        code, column = one_hot(index, depth), index.cast("float32").reshape(*index.shape, 1)
        lenient = elementwise(ops.Equal, column * 2.5, np.arange(depth)).cast("float32")
        stacked = stack([one_hot(x.select(at, -1), depth) for at in range(2)], -2)
        return rng.choice([code, code, lenient, stacked, column]).flatten(-2)

    def body(x):
        joined = concat(
            [concat([part(x) for _ in range(rng.integers(1, 3))]) for _ in range(rng.integers(1, 4))]
        )
        return [layers.linear(joined, rng.normal(size=(5, joined.shape[-1])), [None, normal(5)][seed % 2])]

    before, after = sped_up(body, (*leading, 3), "int64")
    feeds = [rng.integers(0, 3, (6, *leading, 3))]
    onnx = runtime.runner(
        after, runtime.session(build_model(bundle_of(after), 9 + seed % 9).SerializeToString())
    )
    for (got,) in (reference.run(after, feeds), onnx(feeds)):
        np.testing.assert_allclose(got, reference.run(before, feeds)[0], atol=1e-5, strict=True)


def test_the_codes_of_a_dict_observation_in_stable_baselines(cli, tmp_path):
    space = spaces.Dict(
        room=spaces.Discrete(30), goal=baselines.VECTOR, doors=spaces.MultiDiscrete([3, 3, 11])
    )
    model = baselines.make_model(PPO, "MultiInputPolicy", baselines.make_env(space))
    path, _ = baselines.save(model, tmp_path)
    policy, obs = rebuild.extract(path), baselines.observations(space, 40)
    baselines.assert_same(policy.predict(obs)[0], baselines.library_action(model, obs))
    assert "one_hot" not in kinds(policy._bundle.graph)
    actor = [*model.policy.mlp_extractor.policy_net.parameters(), *model.policy.action_net.parameters()]
    out = cli("extract", path)[1]
    assert "look-up 47->64" in out and f"({sum(it.numel() for it in actor):,} parameters)" in out


@pytest.mark.parametrize("depths", [[9], [4, 4, 4], [9, 3, 5, 3]])
def test_an_index_out_of_range_never_reads_the_rows_of_another_code(depths):
    layer = nn.Linear(sum(depths), 3)

    def act(x):
        return layer(torch.cat([functional.one_hot(x[:, at], n) for at, n in enumerate(depths)], 1).float())

    graph = traced(act, torch.tensor([[1] * len(depths), [0] * len(depths), [n - 1 for n in depths]]))
    assert "linear" not in kinds(graph)
    policy = rebuild.Policy(bundle_of(graph))
    onnx = runtime.runner(graph, runtime.session(build_model(bundle_of(graph), 15).SerializeToString()))
    module = runner(graph, policy.to_torch())
    for at, depth in enumerate(depths):
        for index in (-1, depth):
            obs = np.ones((2, len(depths)), np.int64)
            obs[0, at] = index
            with pytest.raises(rebuild.InputError, match=f"index {index} is out .* from 0 to {depth - 1}"):
                policy.predict(obs)
            with pytest.raises((IndexError, RuntimeError)):
                module([obs])
            assert np.isnan(onnx([obs])[0]).sum(1).tolist() == [3, 0]


EDGES = np.array([4, 0, 0, 3, 4, 1, 2])


def test_a_gather_of_rows_has_one_index_for_each():
    def act(x):
        return torch.cat([x[:, EDGES].flatten(1), x[:, :, EDGES[:6].reshape(2, 3)].flatten(1)], 1)

    graph = traced(act, torch.randn(3, 5, 6, 4))
    assert sorted(tensor.size for tensor in graph.tensors.values()) == [6, 7]


@settings(max_examples=60)
@given(st.integers(0, 10**6))
def test_any_fixed_indices_take_what_numpy_takes(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 4, rng.integers(1, 5)))
    key = tuple(rng.integers(0, size, 4) if rng.random() < 0.4 else slice(None) for size in shape)
    graph, _ = sped_up(lambda x: [indexing.moved([x], lambda numbers: numbers[0][key])], shape)
    obs = np.float32(rng.normal(size=shape))
    np.testing.assert_array_equal(reference.run(graph, [obs[None]])[0][0], obs[key], strict=True)


@pytest.mark.slow
def test_a_computed_gather_in_jax_has_one_index_for_each_row():
    table = jnp.asarray(normal(5, 6, 4))

    def act(x):
        best = x[0, :, :, 0].argmax(0) % 5
        parts = table[best], x[0][best], x[0][:, best], x[0][best, best], jax.vmap(jnp.take)(x[0], best[:5])
        return jnp.hstack([part.ravel() for part in parts])[None]

    graph = traced(act, jnp.asarray(normal(1, 5, 6, 4)))
    takers = [node for node in graph.nodes if isinstance(node, ops.Gather | ops.TakeAlong)]
    assert max(graph.types[node.inputs[1]].size for node in takers) == 5 * 6


@pytest.mark.filterwarnings("ignore:jax.nn.one_hot input")
def test_nan_is_no_class_of_a_code_that_is_looked_up():
    weight = np.random.default_rng(0).normal(size=(10, 3)).astype(np.float32)
    policy = rebuild.extract(
        lambda x: jax.nn.one_hot(jnp.floor(x[:, 0] / x[:, 1]), 10) @ weight, example=jnp.ones((1, 2))
    )
    assert "gather" in kinds(policy._bundle.graph)
    assert policy.predict([[7, 2], [50, 1], [1, 0]])[0].tolist() == [weight[3].tolist(), [0] * 3, [0] * 3]
    with pytest.raises(rebuild.InputError, match="NaN"):
        policy.predict([0, 0])
