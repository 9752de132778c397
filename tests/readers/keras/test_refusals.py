"""What the Keras reader refuses, and that the advice works."""

import json
import os
from collections import OrderedDict

import h5py
import numpy as np
import pytest

import rebuild
from tests.support.exports import assert_close
from tests.support.keras_models import L, chain, disturb, functional, keras, observations, ops, save
from tests.support.paths import ROOT


def refused(file, message, **options):
    with pytest.raises(rebuild.RebuildError, match=message):
        rebuild.extract(file, **{"head": "none"} | options)


def test_the_head_is_required(mlp, saved, cli):
    status, _, error = cli("c", mlp.h5)
    assert (status, sorted(os.listdir())) == (1, ["model.h5", "model.keras"])
    assert "suggests scores" in error and "--head argmax" in error and "--head none" in error
    assert "suggests" not in cli("c", saved(chain((3,), L.Dense(2, "tanh"))).h5)[2]


def test_a_lambda_and_the_way_around_it(cli, tmp_path):
    def dueling(combine):
        return functional((3,), lambda obs: combine(L.Dense(1, name="v")(obs), L.Dense(4, name="a")(obs)))

    arithmetic = lambda v, a: v + a - keras.ops.mean(a, axis=1, keepdims=True)  # noqa: E731
    model = disturb(dueling(lambda *parts: L.Lambda(lambda x: arithmetic(*x), name="q")(list(parts))))
    obs = observations(model.inputs[0])
    for suffix in ("h5", "keras"):
        file = save(model, tmp_path / f"model.{suffix}")
        refused(file, "Lambda 'q' holds Python code.*\n.*--architecture", head=None)
        assert "[3, 4]" in cli("inspect", file)[1]
        (plain := dueling(arithmetic)).load_weights(file)
        policy = rebuild.extract(save(plain, tmp_path / "plain.keras"), head="none")
        assert_close(policy.predict(obs)[0], model.predict(obs, verbose=0))


def test_a_subclassed_model_and_the_way_around_it(tmp_path):
    class Agent(keras.Model):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.hidden, self.out = L.Dense(4), L.Dense(2)

        def call(self, x):
            return self.out(ops.relu(self.hidden(x / 2)))

    model, obs = Agent(), observations(tensor := keras.Input((3,)))
    model(obs)
    refused(save(disturb(model), tmp_path / "agent.keras"), r"custom class Agent.*\n.*model\.call\(x\)")
    policy = rebuild.extract(
        save(keras.Model(tensor, model.call(tensor)), tmp_path / "plain.keras"), head="none"
    )
    assert_close(policy.predict(obs)[0], model.predict(obs, verbose=0))


class Dense(L.Dense):
    def call(self, x):
        return -super().call(x)


class Noisy(L.Dense):
    pass


def mirror(x):
    return -x


def test_custom_objects(saved):
    refused(saved(chain((3,), Dense(2, name="own"))).zip, "Dense 'own' is custom code")
    for model, name in [(chain((3,), Noisy(2)), "Noisy"), (chain((3,), L.Dense(2, mirror)), "mirror")]:
        for file in ((files := saved(model)).h5, files.zip):
            refused(file, f"{name}.* is custom code")


def with_state(obs):
    return L.GRU(2)(obs, initial_state=L.Dense(2)(obs[:, 0]))


def twice_stateful(obs):
    layer = L.GRU(2, stateful=True, return_sequences=True)
    return layer(layer(obs))


def by_other_keys(obs):
    a, b = keras.Input((2, 2), name="a"), keras.Input((2, 2), name="b")
    return keras.Model({"a": a, "b": b}, a - b)([obs, obs * 2])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "compute, message",
    [
        (lambda x: L.Dropout(0.5)(x, training=True), "training=True"),
        (lambda x: chain((2, 2), L.BatchNormalization())(x, training=True), "training=True"),
        (lambda x: L.LSTM(2)(L.Masking()(x)), "Masking 'masking.*' is custom code, or a part of Keras"),
        (lambda x: L.Softmax()(x, mask=x), "with the setting 'mask'"),
        (lambda x: L.Softmax(axis=(1, 2))(x), "along several axes"),
        (lambda x: ops.softmax(x, None), "over the whole batch"),
        (lambda x: L.LayerNormalization(rms_scaling=True)(x), "rms_scaling"),
        (lambda x: L.Dense(2, lora_rank=1)(x), "lora_"),
        (lambda x: L.Dense(2, "sparsemax")(x), "'sparsemax'"),
        (with_state, "initial_state"),
        (twice_stateful, "stateful and called twice"),
        (lambda x: L.Bidirectional(L.GRU(2), merge_mode=None)(x)[0], "gives several results"),
        (
            lambda x: L.Flatten(data_format="channels_first")(L.Rescaling([1, 2])(x)),
            "a scale for each channel",
        ),
        (lambda x: x - ops.mean(x, axis=0), "along the batch axis"),
        (lambda x: x[0], "along the batch axis"),
        (lambda x: x[:, 2:], "takes no element"),
        (lambda x: ops.reshape(x, (-1, 2)), "changes or fixes the batch axis"),
        (lambda x: x * np.ones((3, 1, 1), np.float32), "differ from row to row"),
        (lambda x: ops.concatenate([x, np.ones((3, 2, 2), np.float32)], 1), "stored for a whole batch"),
        (lambda x: ops.cast(x, "int32"), "in int32"),
        (lambda x: ops.round(x), "Round"),
        (lambda x: chain((2, 2), L.Dense(2), dtype="int32")(x), "casts float32.* to int32"),
        (lambda x: L.Bidirectional(L.GRU(2, return_state=True))(x)[0], "around a layer that gives several"),
        (lambda x: L.Embedding(3, 2, mask_zero=True)(x), "mask_zero"),
        (lambda x: L.Add()([x, np.ones((3, 2), np.float32)]), "lack an axis"),
        (lambda x: functional((2, 2), lambda y: OrderedDict(mu=y * 2, log_std=-y))(x)["mu"], "alphabetical"),
        (by_other_keys, "under other keys"),
    ],
)
def test_what_cannot_be_followed(compute, message, tmp_path):
    obs = keras.Input(batch_shape=(3, 2, 2))
    refused(save(keras.Model(obs, compute(obs)), tmp_path / "model.keras"), message)


def test_arithmetic_that_wraps(saved):
    refused(saved(functional((2,), lambda obs: obs - 128, "uint8")).zip, "Subtract .* in uint8")


def test_a_sequential_with_several_results_and_the_way_around_it(tmp_path):
    heads = functional((3,), lambda obs: {"critic": L.Dense(1)(obs), "policy": L.Dense(2)(obs)})
    model, obs = disturb(chain((3,), L.Dense(3), heads)), observations(x := keras.Input((3,)))
    refused(save(model, tmp_path / "model.keras"), r"several results.*\n.*call its layers")
    outer = keras.Model(x, heads(model.layers[0](x))["policy"])
    policy = rebuild.extract(save(outer, tmp_path / "model.keras"), head="none")
    assert_close(policy.predict(obs)[0], model.predict(obs, verbose=0)["policy"])


def test_lower_precision(saved):
    model = saved(chain((3,), L.Dense(2, dtype="mixed_bfloat16")))
    refused(model.zip, "mixed_bfloat16.*\n.*--accept precision")
    (exact := chain((3,), L.Dense(2))).set_weights(model.model.get_weights())
    policy = rebuild.extract(model.zip, head="none", accept="precision")
    assert_close(policy.predict(model.obs)[0], exact.predict(model.obs, verbose=0))
    model.model.quantize("int8")
    refused(save(model.model, model.zip), "int8")


def setting(layer, **settings):
    return lambda layers: layers[layer]["config"].update(settings)


@pytest.mark.parametrize(
    "change, message",
    [
        (setting(1, units=5), r"Dense 'dense_2' .* a kernel of \[4, 5\], and it is \[4, 4\]"),
        (setting(1, use_bias=False), "Dense 'dense_2' needs 1 tensors, and has 2"),
        (setting(0, batch_shape=[None, 3]), r"a kernel of \[3, 4\]"),
        (setting(0, batch_shape=[None, 2**40]), "past the limit"),
        (setting(0, dtype="string"), "of the type string"),
        (lambda layers: layers.append({"class_name": "Add", "config": {"trainable": True}}), "takes a list"),
        (setting(1, gain=2), "with the setting 'gain'"),
        (setting(1, name="dense"), "two layers that are called 'dense'"),
        (lambda layers: layers[1]["config"].pop("units"), "other settings or inputs.*units"),
        (lambda layers: layers.pop(2), "it has no layer 'dense'"),
        (lambda layers: layers[2].update(class_name="Dropout", config={"name": "dense"}), "needs 0 tensors"),
    ],
)
def test_a_config_that_contradicts_its_weights(change, message, mlp):
    refused(mlp.with_config(change), message)


def test_weights_that_are_missing_or_misplaced(mlp):
    with h5py.File(mlp.h5, "r+") as file:
        del file[f"model_weights/dense/{mlp.model.name}/dense/bias"]
    refused(mlp.h5, "dense/bias is missing")
    with h5py.File((folder := mlp.unpacked()) / "model.weights.h5", "r+") as file:
        file.move("layers/dense", "layers/dense_3")
    refused(folder, "is that of 'dense', and not of Dense 'dense_2'")


def history(layer, *reference):
    return lambda layers: layers[layer]["inbound_nodes"][0]["args"][0]["config"].update(
        keras_history=reference
    )


@pytest.mark.parametrize(
    "change, message",
    [
        (history(1, "b", 0, 0), "in a circle"),
        (history(2, "a", 1, 0), "numbers the calls of its layer 'a' wrongly"),
        (history(1, "other", 0, 0), "call 0 of a layer 'other'"),
        (history(2, "a", 0, 1), "'a' has no result 1"),
        (lambda layers: layers[2]["inbound_nodes"][0]["kwargs"].update(mask=1), "more than its inputs"),
        (
            lambda layers: layers[2]["inbound_nodes"][0].update(
                args=[layers[2]["inbound_nodes"][0]["args"] * 2]
            ),
            "takes 1 inputs, not 2",
        ),
        (
            lambda layers: setting(0, batch_shape=[None, 3, 1])(layers[2]["config"]["layers"]),
            "for its InputLayer",
        ),
    ],
)
def test_broken_wiring(change, message, saved):
    inner = keras.Sequential([keras.Input((3,)), L.Dense(3)], name="b")
    refused(
        saved(functional((3,), lambda obs: inner(L.Dense(3, name="a")(obs)))).with_config(change), message
    )


def test_models_nested_too_deep(mlp):
    def nest(layers):
        for _ in range(70):
            layers[:] = [{"class_name": "Sequential", "config": {"name": "inner", "layers": list(layers)}}]

    refused(mlp.with_config(nest), "limit of 64 levels")


@pytest.mark.parametrize(
    "case, old, new, message",
    [
        ("arithmetic-h5", '"math.tanh"', '"math.round"', "of tf.math.round"),
        ("arithmetic-h5", '"y": 0.5', '"y": "text"', "other than numbers"),
        ("arithmetic-h5", '{"start": null, "stop": 3, "step": null}', "[1, 0]", "other indices"),
        ("arithmetic-h5", '"axis": -1}', '"axis": 7}', "has no axis 7"),
        ("pixels-graph.h5", '"DstT": {"type": "DT_FLOAT"}', '"DstT": {"type": "DT_INT32"}', "to DT_INT32"),
        ("dueling-graph.h5", '"op": "Mean"', '"op": "Prod"', "of the op Prod"),
        ("dueling-graph.h5", '"keep_dims"', '"other"', "the setting 'other'"),
        ("recurrent-h5", '"time_major": false', '"time_major": true', "time_major"),
        ("activations-h5", '"alpha": 0.30000001192092896', '"alpha": null', "without a slope"),
        ("activations-h5", '"alpha": 0.30000001192092896', '"alpha": 1e300', "is no finite float32"),
        ("images-h5", '"channels_last"', '"other"', "data_format 'other'"),
        ("series-h5", "[null, 12, 3]", "[null, 2, 6, 3]", "takes 2 axes"),
        ("series-h5", '"padding": [2, 1]', '"padding": [[2, 1], [1, 1]]', "widths for 2 axes"),
        ("recurrent-h5", "[null, 4, 3]", "[null, 2, 2, 3]", "steps of features"),
        ("merges-h5", '"class_name": "Flatten"', '"class_name": "Model"', "Model 'flatten' is custom code"),
        ("merges-h5", '"class_name": "Average"', '"class_name": "Subtract"', "two inputs, not 3"),
    ],
)
def test_settings_of_keras_2(case, old, new, message, tmp_path):
    (recorded,) = (ROOT / f"tests/readers/keras/recorded/2.15-{case}").glob("model.*")
    (path := tmp_path / "model.h5").write_bytes(recorded.read_bytes())
    with h5py.File(path, "r+") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace(old, new)
    refused(path, message)


def test_versions_and_backends(saved):
    model = saved(chain((6, 2), L.Conv1D(2, 1, 2, "same", activation="gelu"), L.Activation("hard_sigmoid")))
    refused(model.with_attributes(keras_version="1.2.2"), "Keras 1.2.2")
    refused(model.with_attributes(keras_version="0.1.7"), "hard_sigmoid, which differs")
    refused(model.with_attributes(keras_version="3.5.0"), "torch backend computes in its own way")
    notes = rebuild.extract(model.with_attributes(backend=""), head="none").notes
    assert "does not say which backend" in " ".join(notes)
    (note,) = rebuild.extract(model.with_attributes(backend="jax"), head="none").notes
    assert "'gelu' is taken to be Keras's" in note
    refused(model.with_attributes(keras_version="2.2.4"), "no activation 'gelu'.*\n.*--accept custom")
    refused(model.with_attributes(backend="theano"), "Theano")


def test_diverged_weights(mlp):
    mlp.model.layers[0].bias.assign(np.full(4, np.nan))
    refused(save(mlp.model, mlp.zip), "NaN")


def test_the_choice_of_output_and_shapes(saved, tmp_path):
    a, b = keras.Input((None,), name="a"), keras.Input((2,), name="b")
    model = keras.Model([a, b], [L.Identity(name="value")(b), L.Add(name="policy")([a, b])])
    file = save(model, tmp_path / "model.keras")
    refused(file, "several outputs.*\n.*--action-output: value, policy")
    refused(file, "no output 'actor'", action_output="actor")
    refused(file, "fixed shapes", action_output="policy")
    refused(file, "several inputs: a, b", action_output="policy", obs_shape=[2])


def test_another_hdf5_file(tmp_path, cli):
    with h5py.File(path := tmp_path / "data.h5", "w") as file:
        file["net/w"] = np.ones((2, 3))
    refused(path, "not one of Keras")
    assert json.loads(cli("inspect", path, "--json")[1])["tensors"]["net/w"]["shape"] == [2, 3]


def test_a_live_model(mlp):
    refused(mlp.model, r"model\.save")


def test_verify_against_the_file(mlp, cli):
    cli("extract", mlp.zip, "--head", "none")
    assert "Record its observations" in cli("verify", "bundle", "--against", mlp.zip, "--trust-code")[2]
    np.savez("recorded.npz", obs=mlp.obs, action=mlp.predict())
    assert cli("verify", "bundle", "--against", "recorded.npz")[0] == 0
