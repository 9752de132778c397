"""Winograd convolutions and sliding depthwise ones: their results, and where the direct sum must stay."""

import re

import numpy as np
import pytest

from rebuild.checking.agreement import TOLERANCE
from rebuild.compose import activations, layers
from rebuild.graph import ops, ports, reference
from rebuild.graph.builder import Builder
from rebuild.graph.values import apply, concat, constant, matmul, where
from rebuild.writers.c import lowering, schemes
from rebuild.writers.c.interface import Interface
from tests.support.c_builds import EACH_WIDTH, compiled, float16, weights, width_flags
from tests.support.convolutions import conv, convolutions, residual_block

VECTOR_WIDTHS = [width for width in EACH_WIDTH if width != "portable"]


def image(*shape):
    builder = Builder()
    return np.random.default_rng(0), builder, builder.observation("float32", shape, ports.Box(-1, 1))


def dense(rng, x):
    return layers.linear(x.flatten(), *weights(rng, 4, x.size))


def plans(graph):
    return lowering.plans(graph, Interface(graph, "policy"))


def assert_agrees(graph, folder, width, *feeds):
    policy = compiled(graph, folder, "-O0", *width_flags(width))
    policy.memory[:] = np.nan
    for got, wanted in zip(policy(feeds), reference.run(graph, feeds), strict=True):
        for row, expected in zip(got, wanted, strict=True):
            np.testing.assert_allclose(
                row, expected, rtol=0, atol=TOLERANCE * np.abs(expected).max(initial=1)
            )
    return policy


def test_the_shared_graph_reaches_every_kernel_but_not_on_a_microcontroller():
    vector, plain = ("\n".join(plan.functions.values()) for plan in plans(convolutions()))
    assert {"op_sliding", "finish_results", "op_relu", "collect_patches"} <= set(re.findall(r"\w+", vector))
    chosen = schemes.choose(convolutions())
    assert len(chosen) == 6
    assert {cuts.points for s in chosen.values() for cuts in (s.shape.lines, s.shape.columns)} == {4, 5, 6}
    assert not re.search("winograd|sliding", plain)


@pytest.mark.slow
def test_the_shared_graph(tmp_path):
    rng = np.random.default_rng(0)
    feeds = (
        rng.integers(0, 256, (2, 3, 75, 74), np.uint8),
        rng.uniform(-1, 1, (2, 9, 8, 13)).astype(np.float32),
    )
    assert assert_agrees(convolutions(), tmp_path / "c", "avx512", *feeds).self_test() == 0


def random_layers(seed):
    """Layers of any size side by side, on views of one image that lie in any order."""
    rng, builder = np.random.default_rng(seed), Builder()
    leading = ((), (2,), (1, 2))[seed % 3]
    whole = builder.observation("float32", (*leading, 20, 20, 20), ports.Box(-1, 1))

    def size(low, high, count=None):
        return rng.integers(low, high + 1, count).tolist()

    def layer():
        x = whole.transpose(*range(len(leading)), *(len(leading) + rng.permutation(3)))
        padding, stride = size(0, size(0, 3), 4), size(1, size(1, 3), 2)
        for axis in (-3, -2, -1):
            x = x.slice(size(0, 1), size(2, 20), axis)
        kernel = [size(1, min(7, x.shape[-2 + axis] + sum(padding[axis::2]))) for axis in (0, 1)]
        if rng.random() < 0.25:
            stored = rng.choice([weights, float16])(rng, x.shape[-3], 1, *kernel)
            y = layers.conv2d(x, *stored, stride=stride, padding=padding, groups=x.shape[-3])
        else:
            y = conv(rng, x, size(1, size(4, 35)), kernel, stride, padding)
        y = residual_block(rng, y) if rng.random() < 0.3 else y
        return (activations.relu(y) if rng.random() < 0.5 else y).flatten()

    return builder.finish(concat([layer() for _ in range(10)]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_random_layers_with_any_cuts(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(schemes.Shape, "cost", property(lambda _: rng.random()))
    monkeypatch.setattr(schemes, "_FEWEST_INPUTS", 1)
    graph = random_layers(seed)
    # The last row goes to the direct kernel.
    rows = rng.uniform(-1, 1, (3, *graph.inputs[0].shape)).astype(np.float32)
    rows[-1] *= 1e4
    assert_agrees(graph, tmp_path / "c", VECTOR_WIDTHS[seed % 3], rows)
    assert "winograd_layer(" in (tmp_path / "c" / "policy.c").read_text()


@pytest.mark.slow
def test_convolutions_along_one_axis_need_no_step_between_them(tmp_path):
    rng, builder, x = image(24, 50)
    for _ in range(2):
        x = activations.relu(conv(rng, x.reshape(24, 1, 50), 24, (1, 3)).reshape(24, 50))
    graph = builder.finish(dense(rng, x))
    calls = re.findall(r"\w+(?=\()", " ".join(line for s in plans(graph).vector.steps for line in s.lines))
    assert calls.count("op_transpose") == 1
    assert "op_relu" not in calls
    assert len(schemes.choose(graph)) == 2
    assert_agrees(graph, tmp_path / "c", "avx2", rng.uniform(-1, 1, (2, 24, 50)).astype(np.float32))


@pytest.mark.slow
def test_a_huge_pixel_does_not_reach_results_that_do_not_see_it(tmp_path):
    rng, builder, x = image(16, 12, 11)
    graph = builder.finish(activations.tanh(conv(rng, x, 16)))
    assert schemes.choose(graph)
    sizes = [*np.geomspace(4, 1e4, 30), 65535, -1e9, 3e38, np.inf, -np.inf]
    rows = rng.uniform(-1, 1, (len(sizes), *x.shape)).astype(np.float32)
    for row, size in zip(rows, sizes, strict=True):
        row[tuple(rng.integers(x.shape))] = size
    rows[-1, -1, -1, -1] = rows[-1].min()
    with np.errstate(all="ignore"):
        assert_agrees(graph, tmp_path / "c", "baseline", rows)


@pytest.mark.slow
def test_the_first_of_equal_moves_wins_on_a_blank_board(tmp_path):
    rng, builder, x = image(16, 12, 12)
    scores = conv(rng, activations.relu(conv(rng, x, 16, padding=(0, 0, 0, 0))), 1, (1, 1))
    graph = builder.finish(scores.flatten().argmax(), ports.Discrete(100))
    blank = np.broadcast_to(rng.random((8, 16, 1, 1), np.float32), (8, *x.shape))
    assert not compiled(graph, tmp_path / "c")([blank])[0].any()


def _by_place(x):
    return x.flatten(-2).transpose(1, 0)


def _picked(rng, x):
    return layers.linear(x.flatten(), 0.3 * np.eye(x.size)[rng.permutation(x.size)[:50]], None)


def _place_by_place(rng, x):
    weight = constant(weights(rng, 1, 16)[0], "weight")
    return concat([layers.linear(_by_place(x).select(place, 0), weight, None) for place in (9, 10)])


NEEDS_THE_DIRECT_SUM = {
    "one place after another": lambda rng, x: _place_by_place(rng, x).argmax(),
    "arg-max": lambda rng, x: x.flatten().argmax(),
    "top-k": lambda rng, x: apply(ops.TopK, x.flatten(), axis=0, count=3),
    "comparison": lambda rng, x: dense(rng, where(apply(ops.Less, x, 0.5), x, 0.0)),
    "floor": lambda rng, x: dense(rng, apply(ops.Floor, x)),
    "cast": lambda rng, x: x.cast("int64"),
    "root": lambda rng, x: dense(rng, apply(ops.Sqrt, activations.relu(x))),
    "divisor": lambda rng, x: dense(rng, 1.0 / x),
    "linear at each place": lambda rng, x: layers.linear(_by_place(x), *weights(rng, 1, 16)).argmax(0),
    "product at each place": lambda rng, x: matmul(_by_place(x), weights(rng, 16, 1)[0]).argmax(0),
    "table of moves": lambda rng, x: _picked(rng, x).argmax(),
    "norm at each place": lambda rng, x: dense(rng, layers.layer_norm(_by_place(x), None, None, 1e-6)),
    "norm of each plane": lambda rng, x: dense(rng, layers.layer_norm(x.flatten(-2), None, None, 1e-6)),
    "one of two heads": lambda rng, x: concat([dense(rng, x), x.flatten()]).argmax(),
}
ALLOWS_WINOGRAD = {
    "dense": lambda rng, x: dense(rng, x).argmax(),
    "mean": lambda rng, x: dense(rng, x.flatten(-2).mean(-1)).argmax(),
    "window of the whole image": lambda rng, x: conv(rng, x, 5, (8, 8), padding=(0,) * 4).flatten().argmax(),
    "group norm": lambda rng, x: dense(rng, layers.group_norm(x, 0, 4, np.ones(16), np.zeros(16), 1e-5)),
    "hardswish": lambda rng, x: dense(rng, activations.hardswish(x)).argmax(),
}


@pytest.mark.parametrize("name", NEEDS_THE_DIRECT_SUM | ALLOWS_WINOGRAD)
def test_what_follows_a_layer_decides(name):
    rng, builder, x = image(16, 8, 8)
    result = (NEEDS_THE_DIRECT_SUM | ALLOWS_WINOGRAD)[name](rng, conv(rng, x, 16))
    assert bool(schemes.choose(builder.finish(result.cast("float32")))) == (name in ALLOWS_WINOGRAD)


def test_a_choice_in_the_next_step_counts():
    rng, builder, x = image(16, 8, 8)
    memory = builder.state(x.size)
    builder.update(memory, conv(rng, x, 16).flatten())
    assert not schemes.choose(builder.finish(memory.argmax(), ports.Discrete(x.size)))


@pytest.mark.parametrize("kind", ["whole", "one whole row", "float16", "infinite"])
def test_weights_that_keep_the_direct_sum(kind):
    rng, builder, x = image(16, 8, 8)
    weight, bias = (float16 if kind == "float16" else weights)(rng, 16, 16, 3, 3)
    if kind == "whole":
        weight = rng.integers(0, 5000, weight.shape).astype(np.float32)
    elif kind == "one whole row":
        weight[3] = 1
    elif kind == "infinite":
        weight[3, 0, 0, 0] = np.inf
    assert not schemes.choose(builder.finish(dense(rng, layers.conv2d(x, weight, bias, padding=(1,) * 4))))


def test_weights_grow_only_up_to_a_bound(monkeypatch):
    rng, builder, x = image(32, 16, 16)
    small = conv(rng, apply(ops.MaxPool2d, conv(rng, x, 32), kernel=(2, 2), stride=(2, 2)), 32)
    graph = builder.finish(dense(rng, small))
    first, second = (node.name for node in graph.nodes if isinstance(node, ops.Conv2d))
    assert set(schemes.choose(graph)) == {first, second}
    stored = sum(tensor.size for tensor in graph.tensors.values())
    monkeypatch.setattr(schemes, "_MOST_WEIGHTS", stored + schemes._NEW_SHAPE + 50_000)
    assert set(schemes.choose(graph)) == {first}
