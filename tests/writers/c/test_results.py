"""What the C computes, against the NumPy reference."""

import contextlib
import math
import subprocess

import numpy as np
import pytest

from rebuild.compose import activations, layers
from rebuild.errors import GraphError
from rebuild.graph import ops, ports, reference
from rebuild.graph.builder import Builder
from rebuild.graph.values import apply, concat, elementwise, gather, matmul, where
from rebuild.writers.c import literals
from rebuild.writers.c.lowering import LOWERINGS
from tests.support.c_builds import EACH_WIDTH, STRICT, check, compiled, need, run, weights, width_flags
from tests.support.graphs import BINARY, random_graph

pytestmark = pytest.mark.slow


def test_every_op_has_a_lowering():
    assert set(LOWERINGS) == set(ops.OPS.values())


@pytest.mark.parametrize("seed", range(16))
def test_random_policies(tmp_path, seed):
    check(random_graph(seed), tmp_path / "c", EACH_WIDTH[seed % 4])


def tangle(seed, steps=60):
    """Ops on views of views, some read again much later: a trial of strides and of shared scratch."""
    rng, builder = np.random.default_rng(seed), Builder()
    shapes = [(*rng.integers(1, 6, rng.integers(0, 4)), rng.integers(1, 40)) for _ in range(3)]
    values = [
        builder.observation("float32", shape, ports.Box(-2, 2), key=str(i)) for i, shape in enumerate(shapes)
    ]

    def pick(items):
        return items[rng.integers(len(items))]

    def partner(x):
        alike = [y for y in values if y.shape == x.shape]
        thinned = [size if rng.random() < 0.5 else 1 for size in x.shape]
        return pick([pick(alike), pick(alike).mean(pick(range(x.rank)), True), rng.normal(size=thinned)])

    def window(x):
        return {
            "stride": tuple(rng.integers(1, 3, 2).tolist()),
            "padding": tuple(rng.integers(0, 2, 4).tolist()),
        }

    moves = [
        lambda x, axis: x.transpose(*rng.permutation(x.rank)),
        lambda x, axis: x.slice(*sorted(rng.choice(x.shape[axis] + 1, 2, replace=False)), axis),
        lambda x, axis: x.reshape(*rng.permutation(x.shape)),
        lambda x, axis: x.mean(axis, True).broadcast(*x.shape),
        lambda x, axis: x.broadcast(2, *x.shape),
        lambda x, axis: x.max(axis),
        lambda x, axis: x.softmax(axis),
        lambda x, axis: concat([x, activations.relu(x), x], axis),
        lambda x, axis: gather(x, rng.integers(0, x.shape[axis], 3), axis),
        lambda x, axis: activations.tanh(x),
        lambda x, axis: elementwise(pick(BINARY), partner(x), x),
        lambda x, axis: elementwise(pick(BINARY), x, partner(x)).clip(-3.0, 3.0),
        lambda x, axis: where(rng.random(x.shape[axis:]) < 0.5, x, partner(x)),
        lambda x, axis: layers.linear(activations.relu(x), *weights(rng, rng.integers(1, 80), x.shape[-1])),
        lambda x, axis: layers.layer_norm(x, *rng.normal(size=(2, x.shape[-1])), 0.1),
        lambda x, axis: matmul(x, x.transpose(*range(x.rank - 2), -1, -2)) / (4.0 * x.shape[-1]),
        lambda x, axis: layers.conv2d(
            x, *weights(rng, rng.integers(1, 40), x.shape[-min(3, x.rank)], 2, 2), **window(x)
        ),
        lambda x, axis: apply(pick([ops.MaxPool2d, ops.AvgPool2d]), x, kernel=(2, 3), **window(x)),
    ]
    while len(values) < steps:
        x = pick(values[-3:] if rng.random() < 0.7 else values)
        with contextlib.suppress(GraphError):
            y = pick(moves)(x, pick(range(x.rank)))
            values += [y] * (y.size <= 3000 and 1 <= y.rank <= 5)
    return builder.finish(values[-1], None, {f"value_{i}": values[i] for i in range(0, steps, 4)})


@pytest.mark.parametrize("seed", range(12))
def test_random_tangles_of_views(tmp_path, seed):
    check(tangle(seed), tmp_path / "c", EACH_WIDTH[seed % 4], "-O0")


@pytest.mark.parametrize("width", EACH_WIDTH)
def test_linear_layers_around_the_sizes_of_vectors_and_panels(tmp_path, width):
    rng, builder = np.random.default_rng(0), Builder()
    x = builder.observation("float32", (131,), ports.Box(-2, 2))
    sizes = (1, 8, 9, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 192, 200)
    results = [
        layers.linear(source.slice(0, inputs), *weights(rng, outputs, inputs))
        for source in (x, activations.relu(x), activations.relu(x - 9.0))
        for outputs in sizes
        for inputs in (int(rng.choice(sizes[:-2])), 131)
    ]
    check(builder.finish(concat(results)), tmp_path / "c", width, "-O0")


def test_a_policy_whose_weights_are_written_as_words(tmp_path):
    rng, builder = np.random.default_rng(0), Builder()
    x = builder.observation("float32", (4099,), ports.Box(-2, 2)) * rng.normal(size=4099)
    check(builder.finish(layers.linear(x, *weights(rng, 64, 4099))), tmp_path / "c", "baseline")
    assert (tmp_path / "c" / "policy.c").read_text().count("uint64_t words[") == 2


@pytest.mark.parametrize("language", ["-std=c99", "-xc++"])
def test_the_largest_policies_keep_every_byte_of_their_weights_in_strings(tmp_path, monkeypatch, language):
    need("cc")
    monkeypatch.setattr(literals, "_MOST_DECIMALS", 0)
    monkeypatch.setattr(literals, "_MOST_WORDS", 0)
    # Random bytes, and those that could start a trigraph, end the string or lengthen an escape.
    data = b'??/??="\\\x001\n7' * 4 + np.random.default_rng(0).bytes(20_000)
    arrays = {"floats": np.frombuffer(data, "<f4"), "halves": np.frombuffer(data, "<f2")}
    writes = " + ".join(f"!fwrite({name}, sizeof {name}, 1, stdout)" for name in arrays)
    lines = "#include <stdint.h>", "#include <stdio.h>", "#define LONG_STRING __extension__", "#define STORED"
    lines += "#define ALIGNED", literals.definitions(arrays), f"int main(void) {{ return {writes}; }}", ""
    (tmp_path / "main.c").write_text("\n".join(lines))
    run("cc", language, *STRICT, tmp_path / "main.c", "-o", tmp_path / "main")
    assert subprocess.check_output(tmp_path / "main") == data * 2


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


ACTIVATIONS = {
    "tanh": (activations.tanh, np.tanh),
    "sigmoid": (activations.sigmoid, _sigmoid),
    "exp": (lambda x: apply(ops.Exp, x), np.exp),
    "elu": (activations.elu, lambda x: np.where(x > 0, x, np.expm1(x))),
    "silu": (lambda x: apply(ops.Silu, x), lambda x: x * _sigmoid(x)),
    "softplus": (lambda x: apply(ops.Softplus, x), lambda x: np.logaddexp(x, 0)),
    "mish": (lambda x: apply(ops.Mish, x), lambda x: x * np.tanh(np.logaddexp(x, 0))),
    "gelu_erf": (
        lambda x: activations.gelu(x, "erf"),
        lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    ),
    "gelu_tanh": (
        lambda x: activations.gelu(x, "tanh"),
        lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    ),
}


@pytest.mark.parametrize("width", EACH_WIDTH)
def test_activations_are_accurate_everywhere(tmp_path, width):
    sizes = np.concatenate([[0], np.geomspace(1e-30, 3e38, 5000), np.linspace(0, 110, 45000)])
    points = np.concatenate([sizes, -sizes, [np.inf]]).astype(np.float32)
    builder = Builder()
    rows = np.resize(points, (98, 1031))
    x = builder.observation("float32", (1031,), ports.Box(-4, 4))
    graph = builder.finish(x, None, {name: ours(x) for name, (ours, _) in ACTIVATIONS.items()})
    _, *results = compiled(graph, tmp_path / "c", "-O1", *width_flags(width))([rows])
    for (name, (_, exact)), got in zip(ACTIVATIONS.items(), results, strict=True):
        with np.errstate(all="ignore"):
            expected = exact(rows.astype(np.float64)).astype(np.float32)
        floor = 4e-7 if "gelu" in name else 1e-36
        np.testing.assert_allclose(got, expected, rtol=4e-7, atol=floor, err_msg=name)
    tanh, sigmoid = results[:2]
    assert (tanh.min(), tanh.max(), sigmoid.min(), sigmoid.max()) == (-1, 1, 0, 1)


@pytest.mark.parametrize("width", EACH_WIDTH)
def test_nan_goes_exactly_where_the_reference_puts_it(tmp_path, width):
    rng, builder = np.random.default_rng(0), Builder()
    obs = builder.observation("float32", (3, 4, 37), ports.Box(0, 1))
    x = apply(ops.Log, obs)
    infinite = weights(rng, 20, 37)[0]
    infinite[3, 5] = np.inf
    results = [
        *(ours(x) for ours, _ in ACTIVATIONS.values()),
        *(elementwise(op, *pair) for op in (ops.Maximum, ops.Minimum) for pair in ((x, obs), (obs, x))),
        *(
            x.clip(-1.0, 1.0),
            x.max(),
            x.max(0),
            x.sum(0),
            layers.conv2d(x, *weights(rng, 5, 3, 1, 1)),
            activations.relu(layers.conv2d(x, *weights(rng, 3, 1, 2, 2), groups=3)),
            activations.hardswish(x),
            x.softmax(),
            x.cast("bool").cast("float32"),
        ),
        *(activations.relu(x), activations.leaky_relu(x, 0.1), where(elementwise(ops.Less, x, 9.0), x, 0.0)),
        apply(ops.MaxPool2d, x, kernel=(2, 2), stride=(1, 1), padding=(1, 1, 1, 1)),
        *(layers.linear(activations.relu(x), weight) for weight in (weights(rng, 20, 37)[0], infinite)),
    ]
    graph = builder.finish(concat([elementwise(ops.Equal, y, y).flatten() for y in results]).cast("int64"))
    rows = rng.choice([-1, 0, np.inf, 0.5, 3], (20, *obs.shape), p=[0.01, 0.01, 0.01, 0.5, 0.47]).astype("f")
    (expected,) = reference.run(graph, [rows])
    assert 0.5 < expected.mean() < 0.99
    np.testing.assert_array_equal(
        compiled(graph, tmp_path / "c", "-O1", *width_flags(width))([rows])[0], expected
    )


def test_rescaling_rounds_as_the_library_does_even_where_the_compiler_may_fuse(tmp_path):
    rng, builder = np.random.default_rng(0), Builder()
    x = builder.observation("float32", (16,), ports.Box(-1, 1))
    graph = builder.finish(x * rng.normal(size=16) + rng.normal(size=16))
    rows = rng.uniform(-1, 1, (50, 16)).astype(np.float32)
    policy = compiled(graph, tmp_path / "c", "-O2", "-ffp-contract=fast", *width_flags("avx2"))
    np.testing.assert_array_equal(policy([rows])[0], reference.run(graph, [rows])[0])


def test_the_first_of_equal_scores_wins(tmp_path):
    builder = Builder()
    graph = builder.finish(builder.observation("float32", (4,), ports.Box()).argmax())
    rows = np.array([[1, 3, 3, 2], [0, 0, 0, 0], [-np.inf] * 4, [0, 1, np.inf, np.inf]], np.float32)
    assert compiled(graph, tmp_path / "c")([rows])[0].tolist() == [1, 0, 0, 2]


def test_outputs_may_be_inputs_and_old_state(tmp_path):
    builder = Builder()
    obs, first, second = builder.observation("float32", (3,), ports.Box()), builder.state(3), builder.state(3)
    builder.update(first, obs)
    builder.update(second, first)
    policy = compiled(builder.finish(second), tmp_path / "c")
    buffers = [np.full(3, step, np.float32) for step in (1, 2, 3, 4)]
    assert not any(policy.act(buffer, buffer) for buffer in buffers)
    assert [buffer[0] for buffer in buffers] == [0, 0, 1, 2]
