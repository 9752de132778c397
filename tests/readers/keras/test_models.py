"""Models of the real Keras, disturbed and saved, against its own `predict`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rebuild
from tests.support import keras_models as models
from tests.support.exports import assert_close, assert_exports_match, kinds
from tests.support.keras_models import L, chain, disturb, functional, keras, observations, ops, save
from tests.support.paths import ROOT

RECORDED = ROOT / "tests/readers/keras/recorded"
FORMATS = ("h5", "keras")


def check(model, folder, formats=FORMATS, **options):
    obs = observations(model.inputs[0])
    expected = disturb(model).predict(obs, verbose=0)
    for suffix in formats:
        policy = rebuild.extract(save(model, folder / f"model.{suffix}"), head="none", **options)
        assert_close(policy.predict(obs)[0], expected)
    return policy


@pytest.mark.parametrize("make", models.MODELS)
def test_keras_3(make, tmp_path):
    assert check(make(), tmp_path).notes == ()


@pytest.mark.parametrize("case", sorted(path.name for path in RECORDED.iterdir()))
def test_keras_2(case):
    (file,), recorded = (RECORDED / case).glob("model.*"), np.load(RECORDED / case / "expected.npz")
    if case == "2.15-shared_between_models-h5":  # Keras cannot load it either.
        with pytest.raises(rebuild.CheckpointError, match="Dense 'dense' is part of two models"):
            rebuild.extract(file, head="none")
    else:
        assert_close(rebuild.extract(file, head="none").predict(recorded["obs"])[0], recorded["action"])


@pytest.mark.ci_only
@pytest.mark.parametrize("make", [models.images, models.recurrent])
def test_exports(make, tmp_path):
    policy = check(model := make(), tmp_path, ["keras"])
    sample = lambda rows: [observations(model.inputs[0], rows)]  # noqa: E731
    assert_exports_match(
        policy, tmp_path, sample, lambda feeds, _: (model.predict(feeds[0], verbose=0), None)
    )


def test_the_arg_max_of_a_dqn(tmp_path):
    model = disturb(chain((1, 4), L.Flatten(), L.Dense(16, activation="relu"), L.Dense(5)))
    obs = observations(model.inputs[0], 50)
    expected = model.predict(obs, verbose=0).argmax(1)
    assert len(set(expected)) > 2
    policy = rebuild.extract(save(model, tmp_path / "dqn.h5"), head="argmax")
    np.testing.assert_array_equal(policy.predict(obs)[0], expected)
    assert "normaliser" in policy.describe()["not_seen"]


def test_an_image_is_turned_only_once(tmp_path):
    convolutions = [L.Conv2D(4, 3, activation="relu"), L.Conv2D(4, 2), L.LeakyReLU(), L.MaxPooling2D()]
    policy = check(chain((9, 8, 2), *convolutions, L.Flatten(), L.Dense(3)), tmp_path)
    assert kinds(policy).count("transpose") == 1


def test_every_named_activation(tmp_path):
    from rebuild.readers.keras.activations import ELEMENTWISE

    names = [*ELEMENTWISE, "softmax", "log_softmax"]
    check(functional((5,), lambda x: L.Concatenate()([L.Activation(name)(x) for name in names])), tmp_path)


def test_the_operations_of_keras_3(tmp_path):
    def compute(x):
        names = "relu tanh sigmoid softplus exp silu selu elu leaky_relu softmax sin cos stop_gradient"
        parts = [getattr(ops, name)(x) for name in names.split()]
        parts += [ops.log(x * x + 1), ops.minimum(0.2, x), ops.min(x, 1, True), x[..., 1:], ops.divide(2, x)]
        parts += [ops.leaky_relu(x, 0.5), ops.elu(x, 0.5), keras.activations.relu(x, 0.1, 1.0, 0.5)]
        parts += [ops.cast(x, "float32") * np.float32([[1, 2, 3, 4]]), L.Activation(ops.tanh)(x)]
        parts += [L.Activation(ops.gelu)(x), L.Add()([x, np.float32([[1, 2, 3, 4]])])]
        return ops.concatenate(parts, 1)

    check(functional((4,), compute), tmp_path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("windows")


@settings(max_examples=40)
@given(
    data=st.data(),
    axes=st.sampled_from([1, 2]),
    kind=st.sampled_from(["Conv", "MaxPooling", "AveragePooling"]),
)
def test_any_window(data, axes, kind, folder):
    sizes = lambda low, high: data.draw(st.tuples(*[st.integers(low, high)] * axes))  # noqa: E731
    layout = data.draw(st.sampled_from(["channels_last", "channels_first"]))
    padding = data.draw(st.sampled_from(["valid", "same"]))
    options = {"strides": sizes(1, 4), "padding": padding, "data_format": layout}
    window = getattr(L, f"{kind}{axes}D")(*[3] * (kind == "Conv"), sizes(1, 4), **options)
    shape = (*sizes(4, 7), 4) if layout == "channels_last" else (4, *sizes(4, 7))
    flatten = L.Flatten(data_format=data.draw(st.sampled_from(["channels_last", "channels_first"])))
    check(chain(shape, window, flatten, L.Dense(2)), folder, ["keras"])


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_stateful_layer_carries_its_state(suffix, tmp_path):
    steps = [L.LSTM(3, stateful=True, return_sequences=True), L.GRU(2, stateful=True), L.Dense(2)]
    model = disturb(keras.Sequential([keras.Input(batch_shape=(6, 2, 3)), *steps]))
    model.predict(observations(model.inputs[0]), verbose=0)  # It is saved in the middle of an episode.
    policy, state = rebuild.extract(save(model, tmp_path / f"model.{suffix}"), head="none"), None
    assert kinds(policy).count("linear") == 2 * 2 * 2 + 1  # No step is computed again for the state.
    for layer in steps[:2]:
        layer.reset_state()
    for seed in range(3):
        obs = observations(model.inputs[0], seed=seed)
        action, state = policy.predict(obs, state)
        assert_close(action, model.predict(obs, verbose=0))


def test_several_inputs_are_a_dict_and_those_of_the_loss_are_left_out(tmp_path):
    state, goal, advantage = (keras.Input((3,), name=name) for name in ("state", "goal", "advantage"))
    action, loss = L.Dense(2, name="actor")(L.Subtract()([state, goal])), L.Lambda(lambda x: -x)(advantage)
    model = disturb(keras.Model([state, goal, advantage], [loss, action]))
    obs = {"state": observations(state), "goal": observations(goal, seed=1)}
    expected = model.predict([*obs.values(), obs["goal"]], verbose=0)[1]
    for suffix in FORMATS:
        policy = rebuild.extract(
            save(model, tmp_path / f"model.{suffix}"), head="none", action_output="actor"
        )
        assert_close(policy.predict(obs)[0], expected)
        assert "left out: advantage" in policy.notes[0]


def test_outputs_by_key_and_by_position(tmp_path):
    obs, shared = keras.Input((3,)), L.Dense(3, name="shared")
    once, rows = shared(obs), observations(obs)
    outputs = [once, shared(once)]
    for given_outputs, name in [(outputs, "shared:1"), (dict(zip("ba", outputs, strict=True)), "a")]:
        model = disturb(keras.Model(obs, given_outputs))
        policy = rebuild.extract(save(model, tmp_path / "model.keras"), head="none", action_output=name)
        assert_close(policy.predict(rows)[0], keras.Model(obs, outputs[1]).predict(rows, verbose=0))


def test_a_window_of_open_length(tmp_path):
    model, obs = disturb(chain((None, 3), L.LSTM(2))), np.float32(np.arange(30).reshape(2, 5, 3) / 10)
    file = save(model, tmp_path / "model.keras")
    with pytest.raises(rebuild.OptionError, match=r"it is \[\?, 3\].\nGive it with --obs-shape"):
        rebuild.extract(file, head="none")
    with pytest.raises(rebuild.OptionError, match=r"--obs-shape is \[5, 4\]"):
        rebuild.extract(file, head="none", obs_shape=(5, 4))
    policy = rebuild.extract(file, head="none", obs_shape=(5, 3))
    assert_close(policy.predict(obs)[0], model.predict(obs, verbose=0))


def test_a_normaliser_of_constant_and_of_large_inputs(tmp_path):
    rows = np.random.default_rng(0).normal([0, 3, 1e4], [1, 0, 10], (100, 3)).astype(np.float32)
    (normaliser := L.Normalization()).adapt(rows)
    model = chain((3,), normaliser)
    policy = rebuild.extract(save(model, tmp_path / "model.keras"), head="none")
    assert_close(policy.predict(rows)[0], model.predict(rows, verbose=0))


def test_an_infinite_variance(tmp_path):
    policy = check(chain((2,), L.Normalization(mean=[1, 2], variance=[np.inf, 3]), L.Dense(2)), tmp_path)
    assert "obs[0]" in policy.notes[0]


def test_float64(tmp_path):
    normaliser = L.Normalization(dtype="float64")
    model = disturb(chain((2,), normaliser, L.Dense(2, dtype="float64"), dtype="float64"))
    normaliser.set_weights([np.float64([0.1, 1e5]), np.float64([1, 1e-2]), np.int64(1)])
    normaliser.finalize_state()
    obs = np.float64([[0.5, 1e5], [-1, 1e5 + 0.125]])
    policy = rebuild.extract(save(model, tmp_path / "model.keras"), head="none")
    assert_close(policy.predict(obs)[0], model.predict(obs, verbose=0))
    assert "is float64" in policy.notes[0]


@pytest.mark.parametrize("dtype", ["uint8", "int32", "bool"])
def test_whole_numbers_become_floats_beside_floats(dtype, tmp_path):
    def compute(obs):
        q = L.Dense(3)(obs * 0.01)
        return L.Concatenate()([L.Multiply()([q, obs]), obs, q - obs])

    check(functional((3,), compute, dtype), tmp_path)


def test_an_embedding_takes_a_discrete_observation(tmp_path):
    model, obs = disturb(chain((1,), L.Embedding(7, 3), L.Flatten(), L.Dense(2))), np.arange(7)[:, None]
    policy = rebuild.extract(save(model, tmp_path / "taxi.h5"), head="none")
    assert_close(policy.predict(obs)[0], model.predict(obs, verbose=0))
    assert policy.describe()["inputs"][0]["space"]["n"] == 7
    policy.export(tmp_path / "policy.onnx")


def test_whole_numbers_as_input(tmp_path):
    policy = check(chain((2, 2), L.Flatten(), L.Rescaling(0.01), L.Dense(2), dtype="int32"), tmp_path)
    assert policy.describe()["inputs"][0]["dtype"] == "int64"


@pytest.mark.parametrize(
    "centre",
    [lambda a: a - ops.mean(a), lambda a: a - ops.mean(a, axis=1), lambda a: a - ops.max(a, (0, 1), True)],
)
def test_arithmetic_across_a_batch_is_that_of_one_row(centre, tmp_path):
    model = disturb(functional((3,), lambda obs: centre(L.Dense(3)(obs))))
    file, obs = save(model, tmp_path / "model.keras"), observations(model.inputs[0])
    with pytest.raises(rebuild.OptionError, match="--accept rows"):
        rebuild.extract(file)
    policy = rebuild.extract(file, head="none", accept="rows")
    assert_close(policy.predict(obs)[0], model.predict(obs, batch_size=1, verbose=0))
