"""Models that Keras 2 and Keras 3 can both build, and what Keras itself predicts for them.

Run as a script with TensorFlow 2.13 or 2.15 installed, it records that version's files for the tests:

    python tests/support/keras_models.py tests/readers/keras/recorded
"""

import json
import logging
import os
import sys
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path

import numpy as np

os.environ.setdefault("KERAS_BACKEND", "torch")
os.environ.setdefault("KERAS_HOME", tempfile.gettempdir())  # Importing Keras writes a file there.

import keras
from keras import layers as L

logging.getLogger("absl").setLevel(logging.ERROR)  # It calls .h5 a legacy format at each save.

VERSION = ".".join(version("keras").split(".")[:2])
if hasattr(keras, "ops"):
    ops = keras.ops
    mean, total, largest, clip, join = ops.mean, ops.sum, ops.max, ops.clip, ops.concatenate
else:
    import tensorflow as ops

    mean, total, largest = ops.reduce_mean, ops.reduce_sum, ops.reduce_max
    clip, join = ops.clip_by_value, ops.concat


def chain(shape, *layers, dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *layers])


def functional(shape, compute, dtype=None):
    obs = keras.Input(shape, dtype=dtype)
    return keras.Model(obs, compute(obs))


def frozen(layer):
    layer.trainable = False
    return layer


def arithmetic():
    def compute(obs):
        x = L.Dense(6)(obs / 4 - 0.5)
        value, advantage = L.Dense(1)(x[:, :3]), L.Dense(3)(x[:, 3:] * np.float32([1, 2, 3]))
        q = value + advantage - mean(advantage, axis=1, keepdims=True)
        rows = ops.reshape(x, (-1, 2, 3))
        parts = [q, 2 - ops.tanh(q) * 2.5, clip(-q, -0.3, 0.4), total(rows, axis=-1), largest(rows, axis=1)]
        parts += [ops.maximum(q, 0.1), ops.exp(q) / (ops.square(q) + 1), ops.sqrt(ops.abs(q) + 1), q**2]
        parts += [ops.expand_dims(x[:, 0], 1), ops.squeeze(rows[:, :1, -2:], axis=1), x[:, None][:, 0, 1::2]]
        parts += [*ops.split(x, 2, axis=1)[::-1], ops.split(x, [1, 5], axis=-1)[1], ops.nn.log_softmax(q)]
        return join(parts, axis=-1)

    return functional((5,), compute)


def merges():
    def compute(obs):
        a, b, c = (L.Dense(3)(obs) for _ in range(3))
        row = L.Dense(3)(L.Flatten()(obs))
        merged = [kind()([a, b, c]) for kind in (L.Add, L.Multiply, L.Average, L.Maximum, L.Minimum)]
        merged += [L.Subtract()([b, a]), L.Add()([a, row]), L.RepeatVector(2)(row)]
        return L.Reshape((-1,))(L.Permute((2, 1))(L.Concatenate(axis=1)(merged)))

    return functional((3, 2), compute)


def norms():
    variance = [[4.0, 0.25, 1], [2, 9, 0.5]]
    return chain(
        (2, 3),
        L.Normalization(axis=(1, 2), mean=np.eye(2, 3).tolist(), variance=variance),
        L.Normalization(),
        L.Normalization(axis=None, mean=1.0, variance=2.0),
        L.Rescaling(0.5, -1),
        L.BatchNormalization(axis=1, center=False),
        L.BatchNormalization(scale=False, epsilon=0.1),
        L.LayerNormalization(axis=[1, 2]),
        L.LayerNormalization(axis=1, scale=False, epsilon=0.5),
        L.LayerNormalization(center=False),
        L.Normalization(axis=1, invert=True),
    )


def activations():
    names = "relu tanh sigmoid hard_sigmoid elu selu gelu swish mish softplus softsign exponential softmax"

    def compute(obs):
        x = L.Dense(4)(obs * 3)
        steps = [L.Activation(name) for name in names.split()]
        steps += [L.LeakyReLU(), L.LeakyReLU(0.05), L.ELU(0.5), L.ReLU(), L.ReLU(1.5), L.ReLU(None, 0.1)]
        steps += [L.ReLU(2, 0.25, 0.5), L.PReLU(), L.PReLU(shared_axes=[1]), L.Softmax(axis=1)]
        steps += [L.Dense(4, activation=L.LeakyReLU(0.1)), L.Dense(4, activation=L.PReLU(), use_bias=False)]
        steps += [L.Dropout(0.5), L.GaussianNoise(1.0), L.SpatialDropout1D(0.5)]
        return L.Concatenate()([step(x) for step in steps])

    return functional((2, 3), compute)


def images():
    def compute(obs):
        x = L.Conv2D(4, (4, 3), strides=2, padding="same", activation="relu")(L.Rescaling(1 / 255)(obs))
        y = L.BatchNormalization()(L.Conv2D(4, 2, dilation_rate=2, padding="same", use_bias=False)(x))
        x = L.ZeroPadding2D(((1, 0), (0, 2)))(L.ReLU()(L.Add()([x, y])))
        ends = [L.MaxPooling2D(3, 2, padding="same"), L.AveragePooling2D(2, padding="same"), L.MaxPooling2D()]
        ends += [L.Cropping2D(((1, 2), (3, 1))), L.Conv2D(2, 1, strides=4, padding="same", groups=2)]
        ends += [L.GlobalAveragePooling2D(), L.GlobalMaxPooling2D(keepdims=True)]
        ends += [L.Conv2D(3, 3, activation="softmax")]
        return L.Concatenate()([L.Dense(2)(L.Flatten()(end(x))) for end in ends])

    return functional((11, 8, 3), compute, "uint8")


def series():
    return chain(
        (12, 3),
        L.Conv1D(4, 3, padding="causal", dilation_rate=2, activation="tanh"),
        L.ZeroPadding1D((2, 1)),
        L.Conv1D(4, 4, strides=2, padding="same"),
        L.MaxPooling1D(2, 1, padding="same"),
        L.Cropping1D((0, 1)),
        L.AveragePooling1D(2),
        L.TimeDistributed(L.Dense(4)),
        L.TimeDistributed(
            chain((4,), L.Reshape((2, 2)), L.Conv1D(3, 1), L.BatchNormalization(), L.Flatten())
        ),
        L.GlobalAveragePooling1D(),
    )


def recurrent():
    def compute(obs):
        x = L.LSTM(3, return_sequences=True, dropout=0.5)(obs)
        x = L.Bidirectional(L.GRU(2, return_sequences=True))(x)
        ends = [L.LSTM(2, activation="relu", recurrent_activation="hard_sigmoid", use_bias=False)]
        ends += [L.GRU(3, reset_after=False, go_backwards=True), L.GRU(2, use_bias=False), L.SimpleRNN(2)]
        ends += [L.Bidirectional(L.LSTM(2), merge_mode="ave")]
        ends += [L.Bidirectional(L.LSTM(2), backward_layer=L.GRU(2, go_backwards=True), merge_mode="mul")]
        _, h, c = L.LSTM(2, return_state=True)(x)
        return L.Concatenate()([*(end(x) for end in ends), c, h])

    return functional((4, 3), compute)


def nested():
    """All its weights have one of two shapes, so that only the right order gives the right result."""
    shared = L.Dense(3, activation="tanh")
    parts = [frozen(L.Dense(3, name="b")), L.BatchNormalization(), L.Dense(3, name="a")]
    trunk = chain((3,), *parts, frozen(chain((3,), L.BatchNormalization(), L.Dense(3))), L.Dense(3))
    a, b = keras.Input((3,)), keras.Input((3,))
    pair = keras.Model([a, b], [L.Dense(3)(a), L.Dense(3)(L.Subtract()([a, b]))])
    deferred = keras.Sequential([L.Dense(3), L.Dense(3)])
    last = functional((3,), L.Dense(3))

    def compute(obs):
        first, second = pair([trunk(shared(obs)), trunk(shared(shared(obs)))])
        return last(deferred(last(L.Subtract()([pair([second, first])[1], deferred(first)]))))

    return functional((3,), compute)


def shared_between_models():
    shared = L.Dense(3, activation="tanh")
    inner = functional((3,), lambda obs: L.Dense(3)(shared(L.Dense(3)(obs))))
    return functional((3,), lambda obs: L.Dense(3)(inner(shared(L.Dense(3)(obs)))))


def partly_frozen():
    """Keras 2 saves the second LSTM's weights first, and Keras 3 the first's."""
    steps = [L.Bidirectional(L.LSTM(2, return_sequences=True)) for _ in range(2)]
    base = frozen(functional((3, 4), lambda obs: steps[1](steps[0](obs))))
    steps[1].trainable = True
    each_step = L.TimeDistributed(functional((4,), L.Dense(2)))
    return functional((3, 4), lambda obs: each_step(base(obs)))


def ddpg():
    return functional((3,), lambda obs: clip(L.Dense(2)(obs) * np.float32([2, 3]), -1.5, 2.0) - 0.5)


def pixels():
    return functional(
        (3,), lambda obs: L.Dense(2)(ops.nn.leaky_relu(ops.cast(obs, "float32") - 99.0, 0.3)), "uint8"
    )


def dueling():
    def compute(obs):
        value, advantage = L.Dense(1)(obs), L.Dense(3)(obs)
        return value + (advantage - mean(advantage, axis=1, keepdims=True)) / 2.0

    return functional((3,), compute)


MODELS = [arithmetic, merges, norms, activations, images, series, recurrent, nested]
MODELS += [shared_between_models, partly_frozen]

RECORDED = {
    "2.13": {"keras": [nested]},
    "2.15": {
        "h5": MODELS,
        "keras": [recurrent, nested, shared_between_models],
        "graph.h5": [ddpg, dueling, pixels],
    },
}
"""What to record with each version. In graph mode, TensorFlow saves arithmetic as it did up to 2.3."""


def disturb(model, seed=0):
    """Fresh models hide bugs behind zero biases and unit scales."""
    rng, values = np.random.default_rng(seed), []
    for weight in model.weights:
        shape = tuple(weight.shape)
        if "variance" in weight.name or "stddev" in weight.name:
            values.append(rng.uniform(0.5, 2, shape))
        else:
            values.append(rng.normal(0, 1 / np.prod(shape[:-1]) ** 0.5 if len(shape) > 1 else 0.5, shape))
    model.set_weights(values)
    for layer in model.layers:
        if isinstance(layer, L.Normalization):
            layer.finalize_state()  # It computes with copies of its weights.
    return model


def observations(tensor, rows=6, seed=0):
    rng, shape = np.random.default_rng(seed), (rows, *tensor.shape[1:])
    dtype = getattr(tensor.dtype, "name", tensor.dtype)
    if dtype == "bool":
        return rng.random(shape) < 0.5
    return (rng.integers(0, 256, shape) if "int" in dtype else rng.normal(0, 1.5, shape)).astype(dtype)


def save(model, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.save(str(path))
    return path


def record(folder, makers, suffix):
    for make in makers:
        keras.backend.clear_session()
        model, case = disturb(make()), folder / f"{VERSION}-{make.__name__}-{suffix}"
        case.mkdir(parents=True, exist_ok=True)
        obs = observations(model.inputs[0])
        np.savez(case / "expected.npz", obs=obs, action=model.predict(obs, verbose=0))
        save(model, case / f"model.{suffix}")
        about = {"made_with": f"Keras {VERSION}", "oracle": "Keras's predict()"}
        fields = {"checkpoint": f"model.{suffix}", "extract_args": ["--head", "none"], **about}
        (case / "case.json").write_text(json.dumps(fields, indent=1) + "\n")


if __name__ == "__main__":
    for suffix, makers in RECORDED[VERSION].items():
        if suffix == "graph.h5":
            ops.compat.v1.disable_eager_execution()
        record(Path(sys.argv[1]), makers, suffix)
