import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper
from stable_baselines3 import DQN, PPO, SAC, TD3

import rebuild
from rebuild.checking.samples import sample_inputs
from rebuild.compose import activations, layers
from rebuild.graph import ops, ports, reference
from rebuild.graph.builder import Builder
from rebuild.graph.values import apply, elementwise, gather, one_hot, where
from rebuild.policy import Policy
from rebuild.writers.onnx import operators, runtime
from rebuild.writers.onnx.model import build_model
from tests.support import baselines
from tests.support.graphs import bundle_of, op_graph, random_graph
from tests.support.paths import PENDULUM

pytestmark = pytest.mark.slow

NEWEST = runtime.newest_opset()
OPSETS = (9, 15, NEWEST)
NO_ACTION = -(2**31)

# What Barracuda 3's importer takes, of all that a policy could need, with the attributes that it honours.
PLAIN = """Abs Add And Cos Div Erf Exp Expand Floor Greater Identity Less Log MatMul Max Min Mul Not OneHot Or
Pow Relu Reshape Shape Sigmoid Sign Sin Softplus Sqrt Sub Tanh Where"""
BARRACUDA = {
    **dict.fromkeys(PLAIN.split(), ""),
    **dict.fromkeys(["ArgMax", "ReduceMax", "ReduceMean", "ReduceSum"], "axis axes keepdims"),
    **dict.fromkeys(["Concat", "Gather", "Softmax"], "axis"),
    **dict.fromkeys(["AveragePool", "MaxPool"], "kernel_shape strides pads"),
    **dict.fromkeys(["Elu", "LeakyRelu"], "alpha"),
    "Cast": "to", "Clip": "min max", "Conv": "kernel_shape strides pads dilations group", "Gemm": "transB",
    "Pad": "pads", "Slice": "starts ends axes", "Transpose": "perm",
}  # fmt: skip


def session_of(graph, opset=15):
    content = build_model(bundle_of(graph), opset).SerializeToString()
    onnx.checker.check_model(content, full_check=True)
    return runtime.runner(graph, runtime.session(content))


def assert_matches_reference(graph, opset):
    feeds = sample_inputs(graph, 9, np.random.default_rng(2))
    for got, expected in zip(session_of(graph, opset)(feeds), reference.run(graph, feeds), strict=True):
        np.testing.assert_allclose(got, expected, rtol=2e-5, atol=2e-5, strict=True)


def assert_barracuda_imports(model):
    for node in model.graph.node:
        assert {attribute.name for attribute in node.attribute} <= set(BARRACUDA[node.op_type].split())


@pytest.mark.parametrize("kind", ops.OPS)
def test_each_op_at_each_opset_that_changes_a_spelling(kind):
    graph = op_graph(kind)
    for opset in sorted({9, 10, 11, 13, 15, min(17, NEWEST), min(18, NEWEST), NEWEST}):
        assert_matches_reference(graph, opset)
    assert_barracuda_imports(build_model(bundle_of(graph), 9))


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(9, NEWEST))
def test_random_policies_at_any_opset(seed, opset):
    assert_matches_reference(random_graph(seed), opset)


OBSERVATIONS = {
    "MlpPolicy": baselines.VECTOR,
    "CnnPolicy": baselines.IMAGE,
    "MultiInputPolicy": spaces.Dict(image=baselines.IMAGE, goal=baselines.VECTOR, room=spaces.Discrete(4)),
}


@pytest.mark.parametrize("policy", OBSERVATIONS)
@pytest.mark.parametrize("algorithm", [PPO, SAC, TD3, DQN])
def test_matches_stable_baselines(algorithm, policy, tmp_path):
    space = OBSERVATIONS[policy]
    normalize = {"MlpPolicy": {"clip_obs": 2.0}, "MultiInputPolicy": {"norm_obs_keys": ["goal"]}}.get(
        policy, {}
    )
    env = baselines.make_env(space, spaces.Discrete(5) if algorithm is DQN else baselines.BOUNDS, **normalize)
    model = baselines.make_model(algorithm, policy, env, policy_kwargs={"net_arch": [24, 16]})
    path, options = baselines.save(model, tmp_path)
    obs = baselines.observations(space)
    extracted = rebuild.extract(path, **options)
    for opset in OPSETS:
        file = tmp_path / f"{opset}.onnx"
        extracted.export(file, opset=opset)
        session = onnxruntime.InferenceSession(file)
        (action,) = session.run(["action"], obs if isinstance(obs, dict) else {"obs": obs})
        baselines.assert_same(action, baselines.library_action(model, obs))
        assert [(it.domain, it.version) for it in onnx.load(file).opset_import] == [("", opset)]
    assert_barracuda_imports(onnx.load(tmp_path / "9.onnx"))


def test_opset_9_is_right_even_if_cast_does_nothing():
    """As in Barracuda, which holds everything as floats."""
    builder = Builder()
    x = builder.observation("float32", (6,), ports.Box(-4, 4))
    graph = builder.finish(x.cast("int64").cast("float32") + activations.relu(x).cast("bool").cast("float32"))
    model = build_model(bundle_of(graph), 9)
    for node in model.graph.node:
        if node.op_type == "Cast":
            node.attribute[0].i = onnx.TensorProto.FLOAT
    feeds = sample_inputs(graph, 8, np.random.default_rng(0))
    (got,) = runtime.runner(graph, runtime.session(model.SerializeToString()))(feeds)
    np.testing.assert_array_equal(got, reference.run(graph, feeds)[0])


def test_opset_9_groups_only_depthwise_convolutions():
    model = build_model(bundle_of(op_graph("conv2d")), 9)
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    grouped = [
        (helper.get_attribute_value(it), shapes[node.input[1]][:2])
        for node in model.graph.node
        for it in node.attribute
        if it.name == "group"
    ]
    assert [entry for entry in grouped if entry[0] > 1] == [(4, [4, 1])]


def test_opset_9_refuses_what_barracuda_cannot_import(tmp_path):
    builder = Builder()
    policy = Policy(
        bundle_of(builder.finish(builder.observation("float32", [2] * 6).transpose(5, 4, 3, 2, 1, 0)))
    )
    with pytest.raises(rebuild.UnsupportedError, match=r"Barracuda.*transpose"):
        policy.export(tmp_path / "policy.onnx", opset=9)
    assert not list(tmp_path.iterdir())
    policy.export(tmp_path / "policy.onnx", opset=10)


def test_the_file_stands_alone_and_describes_itself(cli):
    assert cli("onnx", PENDULUM)[0] == 0
    first = Path("policy.onnx").read_bytes()
    status, out, err = cli("onnx", PENDULUM)
    assert (status, err) == (0, "") and "Opset 15" in out
    assert Path("policy.onnx").read_bytes() == first
    assert [path.name for path in Path().iterdir()] == ["policy.onnx"]

    session = onnxruntime.InferenceSession("policy.onnx")
    ports = [(it.name, it.shape) for it in session.get_inputs() + session.get_outputs()]
    assert ports == [("obs", ["batch", 3]), ("action", ["batch", 1])]
    description = json.loads(session.get_modelmeta().custom_metadata_map["rebuild.json"])
    assert description["outputs"][0].pop("on_fault") == "nan"
    assert description == rebuild.extract(PENDULUM).describe()


@pytest.mark.parametrize(
    "key, is_recurrent, names",
    [
        *((key, False, [key]) for key in ("state", "next_state", "action_mask", "noise")),
        ("state", True, ["obs_state", "state"]),
        ("next_state", True, ["obs_next_state", "state"]),
    ],
)
def test_a_key_keeps_its_name_unless_it_collides(key, is_recurrent, names):
    builder = Builder()
    x = builder.observation("float32", (2,), key=key)
    if is_recurrent:
        builder.update(h := builder.state(2), x := x + h)
    graph = builder.finish(x * 2)
    assert [it.name for it in build_model(bundle_of(graph), 15).graph.input] == names
    assert_matches_reference(graph, 15)


def test_keys_that_collide_get_a_prefix():
    builder = Builder()
    keys = ["", "action", "add_1", "näme/0", "obs", "obs_state", "scores", "state"]
    total = sum(builder.observation("float32", (2,), key=key) * (2.0**i) for i, key in enumerate(keys))
    h = builder.state(2)
    builder.update(h, total + h)
    graph = builder.finish(total, None, {"scores": total, "old": h})
    model = build_model(bundle_of(graph), 15)
    assert [it.name for it in model.graph.input] == [
        "obs_", "obs_action", "add_1", "näme/0", "obs", "obs_state", "obs_scores", "obs_obs_state", "state",
    ]  # fmt: skip
    assert [it.name for it in model.graph.output] == ["action", "scores", "old", "next_state"]
    described = json.loads(model.metadata_props[0].value)["inputs"]
    assert [it["name"] for it in described] == [it.name for it in model.graph.input]
    assert [it.get("key") for it in described] == [*keys, None]
    assert_matches_reference(graph, 15)


def test_the_description_tells_a_fault_from_a_negative_action():
    builder = Builder()
    scores = builder.observation("float32", (3,))
    action = (scores.argmax().cast("float32") - 1.0).cast("int64")
    graph = builder.finish(action, ports.Discrete(3, -1), {"scores": scores})
    described = json.loads(build_model(bundle_of(graph), 15).metadata_props[0].value)["outputs"]
    assert [it["on_fault"] for it in described] == [NO_ACTION, "nan"]
    actions, scores = session_of(graph)([np.float32([[2, 1, 0], [2, np.nan, 0]])])
    assert actions.tolist() == [-1, NO_ACTION] and np.isnan(scores).sum(1).tolist() == [0, 3]


def test_an_output_may_be_the_input_itself():
    builder = Builder()
    assert_matches_reference(builder.finish(builder.observation("float32", (2,)).clip(-np.inf, np.inf)), 15)


def _pooled(x):
    return apply(ops.MaxPool2d, x.reshape(1, 2, 2), kernel=(2, 2), stride=(1, 1)).flatten()


def _hidden(x):
    return activations.relu(layers.linear(x, np.ones((40, 4)), np.ones(40)))


HIDERS = {
    "relu": (lambda x: layers.linear(_hidden(x), np.ones((2, 40))), None),
    "conv and relu": (
        lambda x: activations.relu(layers.conv2d(x.reshape(1, 2, 2), np.ones((16, 1, 2, 2)))),
        None,
    ),
    "clip": (lambda x: _hidden(x).clip(-1.0, 1.0), None),
    "clip to vectors": (lambda x: _hidden(x).clip(-np.arange(40.0), np.arange(40.0)), None),
    "max pool": (_pooled, None),
    "reduce max": (lambda x: x.max(), None),
    "argmax": (lambda x: x.argmax(), ports.Discrete(4)),
    "masked argmax": (lambda x: where(np.arange(5) > 0, x.sum(keepdims=True), -np.inf).argmax(), None),
    "argmax as a float": (lambda x: x.argmax().cast("float32") + 1.0, None),
    "argmax into a table": (lambda x: gather(np.ones((4, 2)), x.argmax()), None),
    "argmax as one-hot": (lambda x: one_hot(x.argmax(), 4), None),
    "cast": (lambda x: x.sum().cast("int64"), None),
    "bits": (lambda x: elementwise(ops.Less, 0.0, _hidden(x)).cast("float32"), ports.MultiBinary()),
}


@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.parametrize("name", HIDERS)
def test_nan_shows_in_the_action_of_its_row_only(name, opset):
    head, space = HIDERS[name]
    builder = Builder()
    graph = builder.finish(head(builder.observation("float32", (4,))), space)
    obs = np.tile(np.float32([1, 3, -2, 2]), (5, 1))
    np.fill_diagonal(obs, np.nan)
    (action,) = session_of(graph, opset)([obs])
    assert (np.isnan(action[:4]) if action.dtype == np.float32 else action[:4] == NO_ACTION).all()
    np.testing.assert_array_equal(action[4:], reference.run(graph, [obs[4:]])[0])


@pytest.mark.parametrize("opset", OPSETS)
def test_infinite_scores_and_exact_ties_are_no_fault(opset):
    builder = Builder()
    graph = builder.finish(builder.observation("float32", (3,)).argmax())
    scores = np.float32([[-np.inf, np.inf, 0], [-np.inf, -np.inf, -np.inf], [1, 2, 2]])
    assert session_of(graph, opset)([scores])[0].tolist() == [1, 0, 1]


@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.parametrize("embed", [lambda i: one_hot(i, 3), lambda i: gather(np.eye(3), i)])
def test_an_index_out_of_range_gives_no_action(embed, opset):
    builder = Builder()
    graph = builder.finish(embed(builder.observation("int64", (), ports.Discrete(3))).argmax())
    (action,) = session_of(graph, opset)([np.array([-1, 0, 2, 3, 2**32 + 1])])
    assert action.tolist() == [NO_ACTION, 0, 2, NO_ACTION, NO_ACTION]


def test_a_wrong_model_is_not_put_in_place(cli, monkeypatch):
    monkeypatch.setitem(operators.OPERATORS, ops.Tanh, lambda tape, node, x: tape("Sigmoid", x))
    status, _, err = cli("onnx", PENDULUM)
    assert status == 1 and "does not match the NumPy reference" in err
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("kind", "opset", "is_suggested"),
    [("layer_norm", 16, True), ("layer_norm", 17, False), ("relu", 15, False)],
)
def test_layer_norm_gets_the_suggestion_of_opset_17(cli, kind, opset, is_suggested):
    Policy(bundle_of(op_graph(kind))).save("bundle")
    assert ("--opset 17" in cli("onnx", "bundle", "--opset", opset)[1]) == is_suggested


@pytest.mark.parametrize("opset", [8, -1, NEWEST + 1, 10**30])
def test_an_opset_out_of_range_is_refused(cli, opset):
    status, _, err = cli("onnx", PENDULUM, "--opset", opset)
    assert status == 1 and f"from 9 to {NEWEST}" in err
    assert not list(Path().iterdir())


def test_the_newest_opset_is_the_last_that_onnx_runtime_takes():
    if onnx.defs.onnx_opset_version() > NEWEST:
        with pytest.raises(runtime.ERRORS):
            runtime.session(build_model(bundle_of(op_graph("relu")), NEWEST + 1).SerializeToString())
    assert NEWEST >= 21


def run_without(package, folder):
    code = f"import sys; sys.modules[{package!r}] = None; from rebuild.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "onnx", PENDULUM]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_needs_no_torch(tmp_path):
    assert run_without("torch", tmp_path).returncode == 0
    assert (tmp_path / "policy.onnx").is_file()


@pytest.mark.parametrize("package", ["onnx", "onnxruntime"])
def test_a_missing_package_is_named(package, tmp_path):
    result = run_without(package, tmp_path)
    assert result.returncode == 1
    assert result.stderr.splitlines() == [
        f"error: The onnx target needs the package {package}, which could not be imported.",
        "Run `pip install onnx onnxruntime`, which is the extra `onnx`.",
    ]
