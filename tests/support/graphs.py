"""Graphs for testing writers: one for each op, with its awkward cases, and seeded random ones."""

import numpy as np

from rebuild.bundle import Bundle, Provenance
from rebuild.compose import activations, layers
from rebuild.graph import ops, ports
from rebuild.graph.builder import Builder
from rebuild.graph.values import (
    apply,
    concat,
    constant,
    elementwise,
    gather,
    matmul,
    one_hot,
    take_along,
    where,
)

UNARY = (
    ops.Relu,
    ops.Silu,
    ops.Mish,
    ops.Softplus,
    ops.Tanh,
    ops.Sigmoid,
    ops.Erf,
    ops.Abs,
    ops.Sin,
    ops.Cos,
)
BINARY = (ops.Add, ops.Sub, ops.Mul, ops.Maximum, ops.Minimum)


def bundle_of(graph):
    return Bundle(graph, Provenance("test", "graph"))


def _weights(rng, *shape):
    """Scaled so that results stay near 1, where a tolerance means something."""
    return rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))


def _positive(x):
    return apply(ops.Abs, x) + 0.5


def _cases(kind, b, rng):
    """Several uses of one op. `b` has no inputs yet."""
    op = ops.OPS[kind]
    x = b.observation("float32", (2, 4, 5, 7), ports.Box(-4, 4), key="x")
    image, matrix = x.select(0), x.select(1).select(0)
    row, column = matrix.select(0), matrix.slice(0, 1)

    def w(*shape):
        return _weights(rng, *shape)

    if op in UNARY or op is ops.Exp:
        return [apply(op, matrix), apply(op, row * (1.0 if op is ops.Exp else 8.0))]
    if op in (ops.Log, ops.Sqrt):
        return [apply(op, _positive(matrix))]
    if issubclass(op, ops.Binary):
        if op is ops.Fmod:
            # Only exact steps before it, as it jumps.
            row, column = _positive(row), -_positive(column)
        if op in (ops.Div, ops.Pow):
            matrix, row, column = _positive(matrix) / 3.0, _positive(row) / 3.0, _positive(column)
        if op is ops.Equal:
            matrix, row, column = (apply(ops.Floor, it) for it in (matrix, row, column))
        stored = np.ceil(np.abs(w(7))) if op in (ops.Div, ops.Fmod, ops.Pow, ops.Equal) else w(7)
        pairs = (matrix, row), (column, row), (matrix, stored), (stored, column), (row, 2.0), (2.0, row)
        return [elementwise(op, *pair) for pair in pairs]
    if op is ops.TopK:
        # Whole numbers tie, and so do the zeros of both signs and the infinities.
        ties = apply(ops.Floor, x.flatten() / 2.0) * np.resize([1, -1, 1], x.size)
        ends = where(np.arange(7) % 3 > 0, np.array([1, -1, -1, 1, 1, -1, 1]) * np.inf, matrix)
        uses = [(image, 0, 2), (image, 1, 5), (x, 3, 3), (row, 0, 1), (row, 0, 7), (column, 1, 1)]
        uses += [(ties, 0, 9), (ties.slice(0, 67), 0, 67), (ties.reshape(70, 4), 0, 33), (ends, 1, 7)]
        return [apply(op, scores, axis=axis, count=count) for scores, axis, count in uses]
    if issubclass(op, ops.Reduction):
        return [apply(op, image, axis=axis) for axis in range(3)] + [apply(op, row, axis=0)]
    if issubclass(op, ops.Pool):
        return [
            apply(op, image, kernel=(2, 2), stride=(2, 2)),
            apply(op, image, kernel=(3, 3), stride=(2, 1), padding=(1, 1, 1, 1)),
            apply(op, x, kernel=(3, 2), stride=(1, 3), padding=(2, 0, 1, 1)),
        ]
    if op in (ops.OneHot, ops.Gather, ops.TakeAlong, ops.Cast):
        index = b.observation("int64", (), ports.Discrete(5), key="index")
        indices = b.observation("int64", (3,), ports.MultiDiscrete((2, 5, 4)), key="indices")
        pixels = b.observation("uint8", (2, 3), ports.Box(0, 255), key="pixels")
    positive = elementwise(ops.Less, 0.0, matrix)
    return {
        "linear": lambda: [
            layers.linear(row, w(11, 7), w(11)),
            layers.linear(image, w(3, 7), w(3)),
            layers.linear(activations.relu(x.flatten()), w(67, 280)),
        ],
        "conv2d": lambda: [
            layers.conv2d(image, w(3, 4, 3, 2), w(3), stride=(2, 1)),
            layers.conv2d(image, w(9, 4, 3, 3), padding=(1, 1, 1, 1)),
            layers.conv2d(image, w(6, 2, 2, 3), w(6), padding=(0, 2, 1, 0), dilation=(2, 1), groups=2),
            layers.conv2d(x, w(4, 1, 1, 3), w(4), stride=(2, 3), dilation=(1, 2), groups=4),
        ],
        "layer_norm": lambda: [
            layers.layer_norm(row, w(7), w(7), 1e-5),
            layers.layer_norm(image * 0.05, w(7), w(7), 1e-3),
        ],
        "matmul": lambda: [
            matmul(matrix, w(7, 3)),
            matmul(w(3, 5), image),
            matmul(x, w(4, 7, 2)),
            matmul(image, matrix.transpose(1, 0)) / 16.0,
        ],
        "leaky_relu": lambda: [activations.leaky_relu(matrix, 0.2), activations.leaky_relu(row, -1.5)],
        "elu": lambda: [activations.elu(matrix), activations.elu(row * 8.0, 0.3)],
        "gelu": lambda: [activations.gelu(matrix, "erf"), activations.gelu(matrix, "tanh")],
        "floor": lambda: [apply(ops.Floor, matrix)],
        "cast": lambda: [
            matrix.cast("int64"),
            pixels.cast("float32") / 255.0,
            pixels.cast("int64"),
            index.cast("float32"),
            indices.cast("bool"),
            activations.relu(row).cast("bool"),
            positive.cast("int64"),
        ],
        "clip": lambda: [
            matrix.clip(-1.0, 2.0),
            matrix.clip(-np.abs(w(7)), np.abs(w(5, 7))),
            row.clip(-np.inf, 0.5),
            row.clip(np.finfo(np.float32).min, np.finfo(np.float32).max),
            row.clip(np.array([-np.inf, -1, 0, 1, -2, -np.inf, 0]), 1.5),
        ],
        "where": lambda: [
            where(positive, row, w(7)),
            where(positive, 1.0, -2.0),
            where(w(7) > 0, matrix, column),
            where(b.action_mask((7,)), row, -3.0),
        ],
        "reshape": lambda: [image.reshape(7, 20), row.slice(2, 3).reshape(), positive.flatten()],
        "transpose": lambda: [x.transpose(2, 0, 3, 1), matrix.transpose(1, 0), positive.transpose(1, 0)],
        "slice": lambda: [image.slice(1, 4, 1), image.slice(2, 7), image.argmax().slice(1, 3, 0)],
        "concat": lambda: [
            concat([matrix, column, w(5, 2)]),
            concat([image, image], 1),
            concat([matrix.argmax(0), matrix.argmax(1)]),
        ],
        "broadcast": lambda: [column.broadcast(3, 5, 2), row.argmax().broadcast(4), constant(w(2, 3))],
        "gather": lambda: [
            gather(image, [4, 0, 0, 2], 1),
            gather(row, [6, 1]),
            gather(w(5, 3), index),
            gather(w(5, 2, 3), indices),
        ],
        "take_along": lambda: [
            take_along(row, indices, 0),
            take_along(matrix, index.reshape(1, 1), 1),
            take_along(image, indices.reshape(1, 3, 1), 1),
            take_along(image, image.argmax(0, keepdims=True), 0),
            take_along(x, x.argmax(2, keepdims=True).slice(0, 1, 1).broadcast(2, 1, 9, 7), 2),
            take_along(matrix.transpose(1, 0), indices.reshape(3, 1), 0),
            take_along(constant(w(3, 5)), indices.reshape(3, 1), 1),
            take_along(matrix, constant([[6, 0, 0]], dtype="int64"), 1),
        ],
        "one_hot": lambda: [one_hot(index, 5), one_hot(indices, 6), one_hot(matrix.argmax(), 7)],
    }[kind]()


def op_graph(kind):
    """A graph whose outputs are several uses of the op of this name. Every input is an entry of a Dict."""
    builder = Builder()
    results = _cases(kind, builder, np.random.default_rng(list(kind.encode())))
    action, *further = (value.cast("int64") if value.dtype == "bool" else value for value in results)
    return builder.finish(action, None, {f"case_{index + 1}": value for index, value in enumerate(further)})


def random_graph(seed):
    """A policy of odd sizes: plain or Dict, perhaps with a CNN, agents, recurrent state or a mask."""
    rng, builder = np.random.default_rng(seed), Builder()

    def size(most=70):
        return int(rng.integers(1, most))

    def dense(x, width):
        return layers.linear(
            x, _weights(rng, width, x.shape[-1]), rng.normal(size=width) if size(5) > 1 else None
        )

    def activate(x):
        choices = [activations.relu, activations.relu, activations.elu, activations.gelu, activations.selu]
        return rng.choice(
            [*choices, activations.hardswish, *(lambda x, op=op: apply(op, x) for op in UNARY)]
        )(x)

    def observe(key):
        kind = rng.choice(["vector", "vector", "image", "index"])
        if kind == "index":
            n = size(9) + 1
            return one_hot(builder.observation("int64", (), ports.Discrete(n), key=key), n)
        if kind == "vector":
            x = builder.observation("float32", (size(),), ports.Box(), key=key)
            return layers.standardize(x, rng.normal(size=x.shape), rng.uniform(0.5, 2, x.shape)).clip(
                -5.0, 5.0
            )
        shape = (size(5), 8 + size(9), 8 + size(9))
        x = (
            builder.observation("uint8", shape, ports.Box(0, 255), key=key, layout="chw").cast("float32")
            / 255.0
        )
        for _ in range(size(3)):
            weight = _weights(rng, size(20), x.shape[0], size(4), size(4))
            settings = {"stride": rng.integers(1, 3, 2), "padding": rng.integers(0, 2, 4)}
            x = activate(layers.conv2d(x, weight, rng.normal(size=len(weight)), **settings))
        return x.flatten()

    x = concat([observe(key) for key in ([None] if size(3) == 1 else ["b", "a", "c"][: size(4)])])
    for _ in range(size(5)):
        step, width = rng.choice(["dense", "dense", "norm", "residual", "agents", "lstm", "gru"]), size(20)
        if step == "dense":
            x = activate(dense(x, size(150)))
        elif step == "norm":
            x = dense(x, width + 3)
            x = layers.layer_norm(x, rng.normal(size=x.shape), rng.normal(size=x.shape), 1e-3)
        elif step == "residual":
            x = elementwise(rng.choice(BINARY), activations.tanh(dense(activate(dense(x, width)), x.size)), x)
        elif step == "agents":
            x = dense(x, 3 * width).reshape(3, width)
            x = activate(layers.linear(x, _weights(rng, 3, 5, width), _weights(rng, 3, 5))).flatten()
        else:
            gates, h = 4 if step == "lstm" else 3, builder.state(width)
            weights = _weights(rng, gates * width, x.size), _weights(rng, gates * width, width)
            if step == "lstm":
                c = builder.state(width)
                x, next_c = layers.lstm_cell(x, h, c, *weights, rng.normal(size=gates * width))
                builder.update(c, next_c)
            else:
                x = layers.gru_cell(x, h, *weights, None, rng.normal(size=gates * width))
            builder.update(h, x)

    n = size(9) + 1
    out = dense(x, n)
    head = rng.choice(["squashed", "clipped", "discrete", "masked"])
    if head == "squashed":
        return builder.finish(activations.tanh(out) * 2.0 + 1.0, ports.Box(-1, 3))
    if head == "clipped":
        return builder.finish(out.clip(-2.0, 3.0), ports.Box(-2, 3), {"mean": out})
    allowed = where(builder.action_mask((n,)), out, -1e8) if head == "masked" else out
    return builder.finish(allowed.argmax(), ports.Discrete(n), {"scores": out})
