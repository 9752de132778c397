"""--engine: what is refused, the check before writing, and what other commands make of the file."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper

import rebuild
from rebuild.graph import ports
from rebuild.graph.values import one_hot
from rebuild.writers.onnx.engines import actions, godot, sensors
from tests.support.paths import PENDULUM
from tests.writers.onnx.games import Unity, choosing, made

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

UNITY, GODOT = "--engine ml-agents", "--engine godot"
MOVING, MIXED = f"{GODOT} --actions move:6", f"{GODOT} --actions aim:2,fire:2:discrete,move:3"
CAMERA = ("uint8", (3, 4, 5), None, "chw")


def two_branches(**more):
    return made(head=lambda y: y.reshape(2, 3).argmax(), space=ports.MultiDiscrete((3, 3)), **more)


def deep_one_hot():
    return made(head=lambda y: one_hot(y.reshape(1, 1, 2, 3).argmax(), 3).flatten())


def four_masked():
    return made(head=lambda y: y.slice(0, 4).argmax(), space=ports.Discrete(4), mask=6)


REFUSALS = [
    (made, "--engine unreal", "no engine 'unreal'.\n--engine can be: ml-agents, godot"),
    (made, "--sensors 4", "--sensors applies only to ML-Agents"),
    (choosing, f"{GODOT} --branches 3,2", "--branches applies only to ML-Agents"),
    (made, f"{UNITY} --actions move:6", "--actions applies only to Godot"),
    (made, "--actions move:6", "Pass --engine godot"),
    (made, f"{GODOT} --actions move", "'move' in --actions is not NAME:SIZE"),
    (made, f"{GODOT} --actions move:6,fire:0", "'fire:0' in --actions"),
    (made, f"{GODOT} --actions move:6:binary", "'move:6:binary' in --actions"),
    (made, f"{GODOT} --actions a:3,a:3", "the name 'a' twice"),
    (made, f"{GODOT} --actions a:3,b:2", "a:3, b:2 do not fit|6 continuous elements"),
    (made, f"{GODOT} --actions a:5,b:3:discrete", "must have two choices"),
    (lambda: made(space=ports.Box(0, 1), head=lambda y: y), f"{GODOT} --actions a:7", "6 continuous"),
    (lambda: made(space=ports.Box(-1, 0), head=lambda y: y), MIXED, "both sides of zero"),
    (choosing, MOVING, "is discrete, with 6 choices"),
    (two_branches, f"{GODOT} --actions a:3:discrete,b:2:discrete", "with 3, 3 choices"),
    (lambda: made({"b": (2,), "a": (2,), "c": (3,)}), UNITY, "entries 'a', 'b'|--sensors 2,2,3"),
    (lambda: made(("uint8", (4, 4, 4), None, "chw")), UNITY, "have one size|--sensors, in which it is 4x4x4"),
    (lambda: made(("float32", (3, 4, 5), ports.Box(-1, 1), "chw")), UNITY, "is from -1 to 1|rescaled"),
    (made, f"{UNITY} --opset 16", "Opset 16 does not suit ML-Agents|from 9 to 15"),
    (made, f"{UNITY} --opset 0", "Opset 0 does not suit ML-Agents"),
    (made, f"{MOVING} --opset 19", "Opset 19|1.15.1|from 9 to 18"),
    (made, f"{UNITY} --sensors 2,1", "add up to 3|takes 4 numbers"),
    (made, f"{UNITY} --sensors 4,1", "add up to 5|takes 4 numbers"),
    (made, f"{UNITY} --sensors 4,3x4000x4000", "--sensors is past the limit of 16,777,216"),
    (choosing, f"{UNITY} --branches {10**3000},{10**3000}", "--branches is past the limit"),
    (made, f"{UNITY} --sensors 4,0", "positive sizes"),
    (made, f"{UNITY} --sensors 4,1x1x1x1", "positive sizes"),
    (lambda: made({"a": (1,), "b": (3,)}), f"{UNITY} --sensors 3,1", "3 numbers for the entry 'b'|rename"),
    (lambda: made(CAMERA), f"{UNITY} --sensors 4x5x3", "a camera of 3x4x5"),
    (lambda: made(CAMERA), f"{UNITY} --sensors 60", "a camera of 3x4x5"),
    (lambda: made(("uint8", (4, 5, 3), None, "hwc")), f"{UNITY} --sensors 4x5x3", "a camera of 3x4x5"),
    (lambda: made((4, 5, 3)), UNITY, "which axis of the observation, [4, 5, 3], has the channels"),
    (lambda: made((2, 4, 5, 3)), UNITY, "at most 3 axes"),
    (choosing, f"{UNITY} --branches 2,2", "4 combinations|6 choices"),
    (made, f"{UNITY} --branches 3,2", "continuous action"),
    (two_branches, f"{UNITY} --branches 9", "9 combinations|branches of 3, 3"),
    (lambda: choosing(mask=6), f"{UNITY} --branches 3,2", "mask of 6 entries|Leave out --branches"),
    (lambda: choosing(mask=6), f"{UNITY} --branches 1,2,3", "mask of 6 entries|Leave out --branches"),
    (four_masked, UNITY, "mask of 6 entries|branches of 4"),
    (lambda: made(mask=6), UNITY, "mask of 6 entries|a continuous action"),
    (deep_one_hot, UNITY, "5 axes with the batch, and Unity takes 4|--opset 15"),
    (lambda: made(head=lambda y: y.reshape(*[1] * 7, 6).clip(-1.0, 1.0)), UNITY, "9 axes"),
    (lambda: made(noise=True), UNITY, "without --sample"),
    (lambda: made(noise=True), GODOT, "without --sample"),
    (lambda: made((2, 4), lambda y: y.reshape(2, 3)), UNITY, "2 agents"),
    (lambda: made((2, 4), lambda y: y.reshape(2, 3).argmax(), ports.Discrete(3)), GODOT, "2 agents"),
    (lambda: made(head=lambda y: y.cast("int64"), space=None), UNITY, "how many choices"),
    (lambda: made(memory=3), GODOT, "a state of 3 numbers"),
    (lambda: choosing(mask=6), GODOT, "action mask"),
    (lambda: made(CAMERA), GODOT, "no images|uint8[3, 4, 5]"),
    (lambda: made({"state_ins": (2,)}), GODOT, "the key 'state_ins'"),
    (lambda: made({"": (2,)}), GODOT, "the key ''"),
    (
        lambda: made(head=lambda y: y, space=ports.Box(-1, (1, 1, 1.5, 1, 1, 1))),
        GODOT,
        "element 2|-1 to 1.5|--action-scale",
    ),
    (lambda: made(head=lambda y: y, space=ports.Box(-1, 1.000002)), GODOT, "-1 to 1.000002"),
    (lambda: made(head=lambda y: y, space=None), GODOT, "-inf to inf|clamp(-1, 1)"),
]


@pytest.mark.parametrize("policy, options, words", REFUSALS, ids=[it[2].split("\n")[0] for it in REFUSALS])
def test_a_refusal_gives_the_numbers_and_writes_nothing(policy, options, words, cli):
    policy().save("bundle")
    status, _, err = cli("onnx", "bundle", *options.split())
    assert status == 1 and [it for it in words.split("|") if it not in err] == [], err
    assert [path.name for path in Path().iterdir()] == ["bundle"]


@pytest.mark.parametrize("option, text", [("--sensors", "5 6"), ("--sensors", "3x"), ("--branches", "3x2")])
def test_text_that_is_no_list_of_sizes(option, text, cli):
    status, _, err = cli("onnx", PENDULUM, *UNITY.split(), option, text)
    assert status == 2 and "is not a list of sizes" in err


@pytest.mark.parametrize("keyword", ["sensors", "branches"])
@pytest.mark.parametrize("value", ["4", 4, [], [4.0], [True], [()]])
def test_a_keyword_that_is_no_list_of_sizes(keyword, value, tmp_path):
    with pytest.raises(rebuild.OptionError, match=f"--{keyword} must be a list of positive sizes"):
        choosing().export(tmp_path / "policy.onnx", engine="ml-agents", **{keyword: value})


def test_the_command_and_the_keywords_write_the_same(cli):
    choosing({"a": CAMERA, "b": (4,)}).save("bundle")
    policy = rebuild.load("bundle")
    status, out, _ = cli("onnx", "bundle", *UNITY.split(), "--sensors", "1, 3x4x5, 3", "--branches", "3,2")
    assert status == 0 and "sensors of size 1, 3x4x5, 3 and discrete branches of size 3, 2" in out
    policy.export("same.onnx", engine="ml-agents", sensors=(np.int64(1), [3, 4, 5], 3), branches=(3, 2))
    assert Path("same.onnx").read_bytes() == Path("policy.onnx").read_bytes()
    assert Unity(Path("same.onnx")).sizes == [3, 2]


def test_the_actions_as_text_and_as_a_list(cli):
    made().save("bundle")
    status, out, _ = cli("onnx", "bundle", *GODOT.split(), "--actions", "a b: 5:continuous, c:2:discrete")
    assert status == 0 and "must have a b:5, c:2:discrete, in that order" in out
    rebuild.load("bundle").export("same.onnx", engine="godot", actions=["a b:5", "c:2:discrete"])
    assert Path("same.onnx").read_bytes() == Path("policy.onnx").read_bytes()
    for wrong in (6, [], [6], {"move": 6}):
        with pytest.raises(rebuild.OptionError, match="--actions"):
            made().export("wrong.onnx", engine="godot", actions=wrong)


@pytest.mark.parametrize(
    "policy, options, fault",
    [
        (lambda: made(CAMERA), UNITY, (sensors, "_SLACK", -0.5)),
        (choosing, GODOT, (godot, "_MARGIN", 10.0)),
        (made, UNITY, (actions.FlatAction, "flatten", lambda self, x: -x)),
    ],
)
def test_a_wrong_file_is_not_put_in_place(policy, options, fault, cli, monkeypatch):
    policy().save("bundle")
    monkeypatch.setattr(*fault)
    status, _, err = cli("onnx", "bundle", *options.split())
    assert status == 1 and ("does not match" in err or "would misread" in err)
    assert not Path("policy.onnx").exists()


def test_an_action_that_leaves_its_stated_bounds_is_not_left_to_be_clamped(tmp_path):
    with pytest.raises(rebuild.ExportError, match="does not match"):
        made(head=lambda y: y).export(tmp_path / "policy.onnx", engine="godot", actions="move:6")


@pytest.mark.parametrize("bound", [torch.tanh, lambda x: x.clamp(-1, 1)])
def test_a_last_tanh_or_clip_is_bounds_enough_for_godot(bound, tmp_path):
    inner = made(head=lambda y: y, space=None).to_torch()
    policy = rebuild.extract(lambda obs: bound(inner(obs)).reshape(1, 2, -1), example=torch.zeros(1, 4))
    policy.export(tmp_path / "policy.onnx", engine="godot", actions="move:6")
    session, obs = onnxruntime.InferenceSession(tmp_path / "policy.onnx"), np.float32([[3, -2, 1, 0.5]])
    (output,) = session.run(["output"], {"obs": obs, "state_ins": np.ones(1, np.float32)})
    np.testing.assert_allclose(output, bound(inner(torch.tensor(obs))), atol=1e-6)


def _stored(test, change):
    def edit(model):
        tensor = next(it for it in model.graph.initializer if test(it))
        tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor)), tensor.name))

    return edit


def _other_deterministic_action(model):
    next(it for it in model.graph.node if it.output[0].startswith("deterministic")).op_type = "Neg"


def _one_more_input(model):
    model.graph.input.append(onnx.helper.make_tensor_value_info("obs_7", 1, ["batch", 2]))


def _renamed_output(model):
    model.graph.output[0].name = "actions"
    next(it for it in model.graph.node if it.output[0] == "output").output[0] = "actions"


def _recorded(**settings):
    def edit(model):
        description = json.loads(model.metadata_props[0].value)
        description["engine"]["settings"] |= settings
        model.metadata_props[0].value = json.dumps(description)

    return edit


OTHER_WEIGHTS = _stored(lambda it: list(it.dims) == [6, 4], lambda x: x[::-1].copy())
SPLIT = f"{UNITY} --sensors 1,3 --branches 3,2"


@pytest.mark.parametrize(
    "policy, options, edit, words",
    [
        (lambda: two_branches(mask=6, memory=2, scores=True), UNITY, OTHER_WEIGHTS, "action"),
        (choosing, SPLIT, _stored(lambda it: it.name == "version_number", lambda x: x - 1), "version_number"),
        (choosing, SPLIT, _stored(lambda it: it.name.endswith("_shape"), np.fliplr), "[[3.0, 2.0]]"),
        (choosing, SPLIT, _stored(lambda it: list(it.dims) == [2], lambda x: -x), "within the branches"),
        (choosing, SPLIT, _recorded(sensors=[5]), "does not fit this bundle"),
        (made, UNITY, _other_deterministic_action, "deterministic_continuous_actions differ"),
        (made, UNITY, _one_more_input, "its inputs are not obs_0"),
        (made, MOVING, OTHER_WEIGHTS, "action"),
        (made, MIXED, _recorded(actions=["aim:2", "fire:3", "move:2:discrete"]), "plugin"),
        (made, MIXED, _stored(lambda it: not it.dims and it.raw_data == bytes(4), lambda x: x + 9), "action"),
        (made, MOVING, _recorded(actions=None), "does not record the game's actions"),
        (made, MOVING, _renamed_output, "not declared as 6 floats"),
        (choosing, GODOT, _stored(lambda it: it.data_type == onnx.TensorProto.BOOL, np.zeros_like), "plugin"),
    ],
)
def test_verify_takes_the_file_and_notices_a_wrong_one(policy, options, edit, words, cli):
    policy().save("bundle")
    assert cli("onnx", "bundle", *options.split())[0] == cli("verify", "bundle", "policy.onnx")[0] == 0
    edit(model := onnx.load("policy.onnx"))
    onnx.save(model, "policy.onnx")
    status, out, err = cli("verify", "bundle", "policy.onnx")
    assert status == 1 and words in " ".join((out + err).split())


@pytest.mark.parametrize("engine", ["ml-agents", "godot"])
def test_the_file_passes_for_no_other_bundle_and_is_a_doubtful_source(engine, cli):
    made().save("bundle")
    made(head=lambda y: y.clip(-0.5, 1.0), space=ports.Box(-0.5, 1)).export("policy.onnx", engine=engine)
    status, out, err = cli("verify", "bundle", "policy.onnx")
    assert status == 1 and "made from another bundle" in out + err
    for command in (
        ["extract", "policy.onnx", "-o", "again"],
        ["verify", "bundle", "--against", "policy.onnx"],
    ):
        status, _, err = cli(*command)
        assert status == 1 and "was written with --engine" in err


def test_an_assumption_is_a_warning_in_python_and_a_line_of_the_command(cli, recwarn):
    choosing().save("bundle")
    assert "takes no mask" in cli("onnx", "bundle", *UNITY.split())[1]
    made(head=lambda y: y.clip(-1.0, 1.0), space=ports.Box(-1, 1)).export("plain.onnx", engine="ml-agents")
    assert not recwarn
    choosing().export("policy.onnx", engine="ml-agents")
    (warning,) = recwarn
    assert "takes no mask" in str(warning.message) and warning.filename == __file__
