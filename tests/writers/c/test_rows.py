"""Sines, fused chains and the kernels for many short rows, on each vector width."""

import platform
import re

import numpy as np
import pytest

from rebuild.compose import activations, layers
from rebuild.graph import ops, ports, reference
from rebuild.graph.builder import Builder
from rebuild.graph.values import apply, concat, elementwise, where
from tests.support.c_builds import EACH_WIDTH, check, compiled, width_flags, written
from tests.support.row_kernels import row_kernels

pytestmark = pytest.mark.slow

_NAN = -77.0
"""Stands for NaN in a result, since a policy gives none out."""


def marked(x):
    return where(elementwise(ops.Equal, x, x), x, _NAN)


def test_the_policy_for_other_builds_reaches_the_kernels_that_it_is_for(tmp_path):
    source = (written(row_kernels(), tmp_path / "c") / "policy.c").read_text()
    layers_and_forward = source[source.index("LAYER void fused") : source.index("#undef LANES")]
    expected = {"op_sin", "op_cos", "op_floor", "v_sqrt", "v_gelu_erf", "first_lanes", "FOR_FEW_VECTORS"}
    expected |= {"FOR_VECTORS", "less_largest", "over_total", "row_scale"}
    assert expected <= set(re.findall(r"\w+", layers_and_forward))


@pytest.mark.parametrize("width", EACH_WIDTH)
def test_sines_roots_and_floors_of_any_float(tmp_path, width):
    rng, builder = np.random.default_rng(0), Builder()
    quarter_turns = (np.arange(9000) * np.pi / 2).astype(np.float32)
    sizes = [[0, np.inf, 12000], np.geomspace(1e-45, 3e38, 5000), rng.uniform(0, 20, 9000), quarter_turns]
    points = np.concatenate([*sizes, np.nextafter(quarter_turns, 0), np.arange(99) / 2]).astype(np.float32)
    rows = np.resize(rng.permutation(np.concatenate([points, -points])), (260, 251))
    x = builder.observation("float32", (251,), ports.Box(-4, 4))
    functions = {ops.Sin: np.sin, ops.Cos: np.cos, ops.Sqrt: np.sqrt, ops.Floor: np.floor}
    # The product gives each function an operand to overwrite.
    graph = builder.finish(concat([marked(apply(op, x * np.ones(251))) for op in functions]))
    results = np.split(compiled(graph, tmp_path / "c", "-O1", *width_flags(width))([rows])[0], 4, axis=1)
    for exact, got, rtol in zip(functions.values(), results, (2.5e-7, 2.5e-7, 0, 0), strict=True):
        with np.errstate(invalid="ignore"):
            expected = exact(rows.astype(np.float64)).astype(np.float32)
        np.testing.assert_allclose(got, np.where(np.isnan(expected), _NAN, expected), rtol=rtol, atol=0)
    sine, cosine, is_tiny = *results[:2], abs(rows) < 1e-4
    assert sine[is_tiny].tobytes() == rows[is_tiny].tobytes()
    assert (cosine[is_tiny] == 1).all()
    assert abs(np.stack([sine, cosine])[:, np.isfinite(rows)]).max() == 1


def random_chains(seed, count=10):
    """Chains over operands that are whole, sliced, transposed, broadcast or stored. Some end in a sum."""
    rng, builder = np.random.default_rng(seed), Builder()
    obs = builder.observation("float32", (1300,), ports.Box(-2, 2))

    def operand(shape):
        shape = [size if rng.random() < 0.75 else 1 for size in shape]
        order = rng.permutation(3) if rng.random() < 0.15 else np.arange(3)
        start = rng.integers(0, 2) * 7
        x = obs.slice(start, start + np.prod(shape)).reshape(*np.take(shape, order))
        x = x.transpose(*np.argsort(order))
        return [x, activations.relu(x), rng.normal(size=shape), 0.75][rng.integers(4)]

    def binary(x, y):
        op = rng.choice([ops.Add, ops.Sub, ops.Mul, ops.Maximum, ops.Minimum])
        return elementwise(op, *((x, y) if rng.random() < 0.5 else (y, x)))

    unary = [
        *(activations.relu, activations.tanh, activations.sigmoid, activations.silu, activations.gelu),
        lambda x: activations.elu(x, 0.5),
        lambda x: activations.leaky_relu(x, rng.choice([-0.5, 0, 0.2, 1, 1.5])),
        lambda x: apply(rng.choice([ops.Sin, ops.Cos, ops.Abs]), x),
        lambda x: x.clip(-1.0, rng.random(x.shape[-1])),
    ]
    results = []
    for _ in range(count):
        length = int(rng.choice([2, 3, 8, 15, 16, 33, 64, 65, 127, 520]))
        shape = (2, max(150 // length, 1), length)
        operands = [operand(shape) for _ in range(3)]
        values = [obs.slice(0, np.prod(shape)).reshape(*shape) * 0.5]
        for other in operands:
            values.append(binary(values[-1], other if rng.random() < 0.8 else values[0]))
            if rng.random() < 0.5:
                values.append(rng.choice(unary)(values[-1]))
        results.append(values[-1].mean(rng.choice([1, 2, 2])) if rng.random() < 0.5 else values[-1])
        # A step that is seen from outside must not be lost in its chain.
        results += [values[rng.integers(len(values))]] * (rng.random() < 0.3)
    return builder.finish(concat([y.flatten() for y in results]))


@pytest.mark.parametrize("seed", range(8))
def test_random_chains(tmp_path, seed):
    check(random_chains(seed), tmp_path / "c", EACH_WIDTH[seed % 4], "-O0")
    assert (tmp_path / "c" / "policy.c").read_text().count("LAYER void fused") > 10


@pytest.mark.parametrize("width", EACH_WIDTH)
def test_a_chain_of_several_operands_rounds_as_separate_steps_do(tmp_path, width):
    rng, builder = np.random.default_rng(0), Builder()
    x = builder.observation("float32", (9, 37), ports.Box(-1, 1))
    graph = builder.finish(activations.leaky_relu(x * rng.normal(size=37) + x.slice(0, 1), 0.3) + x)
    rows = rng.uniform(-1, 1, (5, 9, 37)).astype(np.float32)
    policy = compiled(graph, tmp_path / "c", "-O2", "-ffp-contract=fast", *width_flags(width))
    np.testing.assert_array_equal(policy([rows])[0], reference.run(graph, [rows])[0])


@pytest.mark.parametrize("width", EACH_WIDTH)
def test_nan_and_infinity_stay_in_their_own_row(tmp_path, width):
    rng, builder = np.random.default_rng(0), Builder()
    obs = builder.observation("float32", (131, 33), ports.Box(0, 1))
    logs, results = apply(ops.Log, obs), []
    for rows, length in ((1, 5), (3, 1), (131, 2), (40, 7), (33, 8), (20, 15), (9, 33)):
        x = logs.slice(0, rows, 0).slice(0, length)
        results += [x.softmax(), x.softmax(0), layers.layer_norm(x, *rng.normal(size=(2, length)), 0.1)]
        # Past the end of a row, this chain makes NaN of the zeros that it loads.
        results.append((x * rng.normal(size=length) * np.float32(3) / x).sum(-1))
        results.append(activations.leaky_relu(x, [0.0, 0.2, 1.0, 2.0][length % 4]))
    graph = builder.finish(concat([marked(y).flatten() for y in results]))
    feed = rng.uniform(0.01, 0.9, (12, *obs.shape)).astype(np.float32)
    is_odd = rng.random(feed.shape) < 0.03
    feed[is_odd] = rng.choice([-1, 0, np.inf], is_odd.sum())
    (expected,) = reference.run(graph, [feed])
    assert 0.05 < (expected == _NAN).mean() < 0.6
    (got,) = compiled(graph, tmp_path / "c", "-O0", *width_flags(width))([feed])
    np.testing.assert_allclose(got, expected, rtol=5e-6, atol=5e-6)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x87")
def test_silu_of_a_huge_negative_number_is_zero_with_x87_too(tmp_path):
    builder = Builder()
    graph = builder.finish(activations.silu(builder.observation("float32", (2,))))
    policy = compiled(graph, tmp_path / "c", "-O2", "-std=gnu99", "-mfpmath=387", "-DREBUILD_PORTABLE")
    assert policy([np.float32([[-3e38, -1e36]])])[0].tolist() == [[0, 0]]
