"""The kernels for many rows, images and float16, at odd sizes, against the NumPy reference."""

import contextlib
import re
from pathlib import Path

import numpy as np
import pytest

from rebuild.compose import activations, layers
from rebuild.errors import GraphError
from rebuild.graph import ops, ports, reference
from rebuild.graph.builder import Builder
from rebuild.graph.values import apply, concat, gather, matmul
from rebuild.policy import Policy
from tests.support.c_builds import (
    EACH_WIDTH,
    check,
    compiled,
    float16,
    forward_pass,
    tuned,
    weights,
    width_flags,
    written,
)
from tests.support.graphs import bundle_of

pytestmark = pytest.mark.slow


def test_the_tuned_policy_reaches_the_kernels_that_it_is_for(folders):
    forward = forward_pass(folders["tuned"], has_vectors=False)
    expected = {"fused_layer", "depthwise_layer", "fill_margins", "op_group_norm", "op_gather_float16"}
    expected |= {f"op_linear{kind}_float16" for kind in ("", "_sparse", "_narrow")}
    assert expected | {"op_reduce_sum_down", "op_reduce_max_down", "op_transpose"} <= set(
        re.findall(r"\w+", forward)
    )
    assert forward.count("from_uint8") == 4


@pytest.mark.parametrize("width", EACH_WIDTH)
def test_the_tuned_policy(tmp_path, width):
    check(tuned(), tmp_path / "c", width, "-O0")


@pytest.mark.parametrize("width", EACH_WIDTH)
def test_rows_around_the_sizes_of_tiles(tmp_path, width):
    rng, builder = np.random.default_rng(0), Builder()
    x = builder.observation("float32", (2, 19, 37), ports.Box(-2, 2))
    results = []
    for rows in (1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 19):
        for outputs in rng.choice([1, 2, 7, 8, 9, 16, 17, 24, 31, 32, 33, 47, 64, 65, 100], 3):
            some = x.slice(0, rows, 1)
            shared = layers.linear(some.select(0), *rng.choice([weights, float16])(rng, outputs, 37))
            own = matmul(some, weights(rng, 2, 37, outputs)[0])
            computed = matmul(some.slice(0, 19), x.slice(0, min(outputs, 37))) / 8.0
            results += [activations.relu(shared), own, computed]
    check(builder.finish(concat([y.flatten() for y in results])), tmp_path / "c", width, "-O0")


def random_cnn(seed):
    """Images of either layout and type, some large enough for bands, through layers that feed one another."""
    rng, builder = np.random.default_rng(seed), Builder()

    def size(low, high, count=None):
        return rng.integers(low, high + 1, count).tolist()

    def window():
        return {"stride": tuple(size(1, 2, 2)), "padding": tuple(size(0, size(0, 2), 4))}

    def conv(x, groups, outputs, **settings):
        shape = outputs, x.shape[-3] // groups, *size(1, 5, 2)
        settings = window() | {"dilation": size(1, 2, 2), "groups": groups} | settings
        return layers.conv2d(x, *rng.choice([weights, float16])(rng, *shape), **settings)

    def divisor(x):
        return int(rng.choice([n for n in range(1, x.shape[-3] + 1) if x.shape[-3] % n == 0]))

    def normed(x):
        return layers.group_norm(x, x.rank - 3, divisor(x), *rng.normal(size=(2, x.shape[-3])), 0.1)

    def grouped(x):
        return conv(x, groups := divisor(x), groups * size(1, 3))

    leading, is_hwc = (2,) * (seed % 3 == 0), seed % 2
    shape = size(3, 4), *size(76, 90, 2)
    x = builder.observation("uint8", (*leading, *np.roll(shape, -is_hwc)), ports.Box(0, 255)).cast("float32")
    x = x / 128.0 - 1.0
    x = x.transpose(*range(len(leading)), -1, -3, -2) if is_hwc else x
    values = [conv(x, 1, size(2, 24), stride=size(4, 7, 2))]
    moves = [
        *[lambda x: conv(x, 1, size(1, 40))] * 2,
        lambda x: conv(x, x.shape[-3], x.shape[-3]),
        grouped,
        normed,
        lambda x: apply(rng.choice([ops.MaxPool2d, ops.AvgPool2d]), x, kernel=(3, 3), **window()),
        *[activations.relu, activations.hardswish, activations.selu],
        lambda x: x + activations.tanh(x),
        lambda x: concat([x, activations.relu(x)], size(-3, -1)),
        lambda x: x.transpose(*range(x.rank - 3), *(x.rank - 3 + rng.permutation(3))),
        lambda x: x.slice(1, x.shape[axis := size(-3, -1)], axis),
    ]
    while len(values) < 30:
        with contextlib.suppress(GraphError):
            y = rng.choice(moves)(values[-1] if rng.random() < 0.7 else rng.choice(values))
            values += [y] * (y.size <= 8000)
    ends = [
        lambda x: layers.linear(activations.relu(x.flatten()), *weights(rng, size(1, 20), x.size)),
        lambda x: x.flatten(-2).mean(-1),
        lambda x: x.max(size(-3, -1)),
        lambda x: x,
    ]
    return builder.finish(concat([rng.choice(ends)(x).flatten() for x in values[::-4]]))


@pytest.mark.parametrize("seed", range(12))
def test_random_cnns(tmp_path, seed):
    check(random_cnn(seed), tmp_path / "c", EACH_WIDTH[seed % 4], "-O0")


@pytest.mark.parametrize("width", [*EACH_WIDTH, "dispatch"])
def test_every_half_is_read_exactly(tmp_path, width):
    every = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    table = every[np.isfinite(every)].astype(np.float32).reshape(64, -1)
    builder = Builder()
    graph = builder.finish(gather(table, builder.observation("int64", (), ports.Discrete(64))))
    (got,) = compiled(graph, tmp_path / "c", "-O1", *width_flags(width))([np.arange(64)])
    assert got.tobytes() == table.tobytes()
    assert "op_gather_float16" in (tmp_path / "c" / "policy.c").read_text()


@pytest.mark.parametrize(("change", "item_bytes"), [(0, 2), (1e-6, 4), (1e6, 4)])
def test_weights_take_half_the_flash_only_if_each_is_a_half(cli, change, item_bytes):
    weight, bias = float16(np.random.default_rng(0), 64, 4100)
    weight[5, 7] += change
    builder = Builder()
    graph = builder.finish(
        layers.linear(builder.observation("float32", (4100,), ports.Box(-1, 1)), weight, bias)
    )
    Policy(bundle_of(graph)).save("bundle")
    assert f"Flash: {weight.size * item_bytes + 4 * 64:,} bytes" in cli("c", "bundle")[1]
    assert compiled(graph, Path("policy_c")).self_test() == 0


def test_the_nature_cnn_needs_under_100_kb_of_ram(tmp_path):
    rng, builder = np.random.default_rng(0), Builder()
    x = builder.observation("uint8", (4, 84, 84), ports.Box(0, 255), layout="chw").cast("float32") / 255.0
    for channels, size, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
        x = activations.relu(
            layers.conv2d(x, *weights(rng, channels, x.shape[0], size, size), stride=(stride,) * 2)
        )
    # Only the inputs of the first linear layer count, so it is narrow here, to be quick.
    header = (
        written(builder.finish(layers.linear(x.flatten(), *weights(rng, 16, 3136))), tmp_path / "c")
        / "policy.h"
    )
    assert 4 * sum(map(int, re.findall(r"(?:scratch|indices)\[(\d+)", header.read_text()))) < 100_000


@pytest.mark.parametrize("width", EACH_WIDTH)
def test_fused_steps_round_as_separate_ones_do(tmp_path, width):
    builder = Builder()
    x = builder.observation("float32", (301,), ports.Box(-1, 1))
    graph = builder.finish((x * 0.37 + 1.21) * x - 0.9)
    rows = np.random.default_rng(0).uniform(-1, 1, (5, 301)).astype(np.float32)
    policy = compiled(graph, tmp_path / "c", "-O2", "-ffp-contract=fast", *width_flags(width))
    np.testing.assert_array_equal(policy([rows])[0], reference.run(graph, [rows])[0])
    assert "fused_layer(" in (tmp_path / "c" / "policy.c").read_text()


def test_the_mean_of_a_large_blank_image_is_accurate(tmp_path):
    builder = Builder()
    pixel = builder.observation("float32", (1, 16), ports.Box(0, 1))
    levels = np.random.default_rng(0).random((1, 1, 16), np.float32)
    (means,) = compiled(builder.finish(pixel.broadcast(224 * 224, 16).mean(0)), tmp_path / "c")([levels])
    np.testing.assert_allclose(means, levels[0], rtol=3e-6)
    assert "op_reduce_sum_down(" in (tmp_path / "c" / "policy.c").read_text()
