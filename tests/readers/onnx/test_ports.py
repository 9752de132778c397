"""Which port is what, the batch axis, and what the notes say."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import rebuild
from rebuild.graph.ports import Discrete, MultiDiscrete
from tests.support.exports import disturb, kinds
from tests.support.onnx_files import File, assert_same, check, edit, export, ints, run, weights


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.onnx"


def inputs_of(policy):
    return {it["name"]: (it["dtype"], tuple(it["shape"])) for it in policy.describe()["inputs"]}


def noted(policy, words):
    return any(words in note for note in policy.notes)


@pytest.mark.parametrize(
    ("dims", "obs_shape", "shape"),
    [
        (["batch", 4], None, (4,)), ([1, 4], [4], (4,)), ([4], None, (4,)), ([None, 1, 4], None, (1, 4)),
        (["batch", "steps", 4], [3, 4], (3, 4)), (["features"], [4], (4,)), (["moves", 4], [5, 4], (5, 4)),
        (None, [4], (4,)), ([6, 4], None, (6, 4)),
    ],
)  # fmt: skip
def test_a_dynamic_fixed_or_absent_batch_axis(path, dims, obs_shape, shape):
    f = File()
    f.save(path, y=f("Tanh", f("MatMul", f.input("x", dims), weights(4, 2))))
    x = weights(*shape) if dims and len(dims) == len(shape) else weights(1, *shape)
    policy = check(path, x, obs_shape=obs_shape)
    assert inputs_of(policy) == {"obs": ("float32", shape)}
    assert policy.predict(weights(7, *shape))[0].shape == (7, *shape[:-1], 2)
    assert noted(policy, "all of it is one observation") == (x.shape == shape and len(shape) > 1)


def test_obs_shape_fixes_the_one_input_with_a_dynamic_axis(path):
    f = File()
    f.save(path, y=f("MatMul", f.input("moves", ["n_moves", 3]), f.input("state", [3])))
    policy, obs = rebuild.extract(path, obs_shape=[5, 3]), {"moves": weights(5, 3), "state": weights(3)}
    assert_same(policy.predict(obs)[0], run(path, **obs)["y"])
    policy.export(again := path.with_name("again.onnx"))
    assert [it.name for it in onnx.load(again).graph.input] == ["moves", "state"]


@pytest.mark.parametrize(
    ("names", "options", "chosen"),
    [
        (["value", "actions"], {}, 1), (["output", "value"], {}, 0), (["a", "b"], {"action_output": "b"}, 1),
        (["action", "deterministic_discrete_actions"], {}, 1), (["state_outs", "mu"], {}, 1),
    ],
)  # fmt: skip
def test_the_action_among_several_outputs(path, names, options, chosen):
    f = File()
    f.input("x", [1, 4]), f.input("state_ins", [1])
    f.save(path, **{name: f.dense("x", 4, 2, seed) for seed, name in enumerate(names)})
    policy, x = rebuild.extract(path, **options), weights(1, 4)
    assert_same(policy.predict(x)[0], run(path, x=x, state_ins=weights(1))[names[chosen]])
    assert inputs_of(policy) == {"obs": ("float32", (4,))}
    assert noted(policy, f"action is the output {names[chosen]!r}") and noted(policy, "left out: state_ins")


def test_a_lone_input_is_no_state_and_only_what_the_action_needs_is_judged(path):
    f = File()
    y = f.dense(f.input("x_in", [1, 4]), 4, 4)
    f.save(path, x_out=y, sample=f("Multinomial", y), odd=f("Mine", y, domain="mine"), dead="nothing")
    assert inputs_of(rebuild.extract(path, action_output="x_out")) == {"obs": ("float32", (4,))}


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = kind(5, 4, num_layers=2), nn.Linear(4, 3)
        disturb(self)

    def forward(self, obs, *state):
        y, state = self.rnn(obs[None], state if len(state) == 2 else state[0] if state else None)
        return self.head(y[0]), *(state if isinstance(state, tuple) else [state])


@pytest.mark.parametrize(
    ("kind", "pairs", "is_named", "opset"),
    [
        (nn.LSTM, {"h_in": "h_out", "c_in": "c_out"}, False, 9),
        (nn.LSTM, {"h0": "hn", "c0": "cn"}, True, 18),
        (nn.GRU, {"rnn_states": "output_rnn_states"}, False, 14),
    ],
)
def test_state_is_carried_from_zero(path, kind, pairs, is_named, opset):
    state = {name: np.zeros((2, 1, 4), np.float32) for name in pairs}
    examples = {"obs": torch.zeros(1, 5)} | {name: torch.tensor(x) for name, x in state.items()}
    axes = {"obs": {0: "batch"}} | {name: {1: "batch"} for name in pairs}
    export(Recurrent(kind), path, examples, ["actions", *pairs.values()], opset, dynamic_axes=axes)
    policy, ours = rebuild.extract(path, state_pair=pairs if is_named else None), None
    for obs in weights(5, 1, 5):
        results = run(path, obs=obs, **state)
        state = {name: results[output] for name, output in pairs.items()}
        action, ours = policy.predict(obs, ours)
        assert_same(action, results["actions"])
    assert len(policy.notes) == 1 and noted(policy, "starts from zero")


def test_a_plain_file_has_no_note_and_is_not_called_a_bare_network(path, cli):
    f = File()
    f.save(path, y=f.dense(f("Div", f("Sub", f.input("x", [1, 4]), weights(4)), 2.0), 4, 2))
    printed = cli("inspect", path)[1]
    assert [words in printed for words in ("nothing but", "Notes", "normaliser", "Not seen")] == [0, 0, 1, 1]


def test_beside_a_fixed_state_a_dynamic_axis_may_be_time_but_may_not_mix_rows(path):
    f = File()
    x, h = f.input("x", ["steps", 1, 4]), f.input("h_in", [1, 1, 2])
    y, h = f("GRU", x, weights(1, 6, 4), weights(1, 6, 2), None, None, h, hidden_size=2, results=2)
    assert inputs_of(rebuild.extract(f.save(path, y=y, h_out=h)))["obs"] == ("float32", (1, 4))
    with pytest.raises(rebuild.OptionError, match="its rows affect each other"):
        rebuild.extract(f.save(path, y=f("Softmax", y, axis=0), h_out=h))


def test_an_input_that_reaches_the_action_only_through_the_state_is_kept(path):
    f = File()
    f.save(path, y=f("Add", f.input("x", [1, 2]), f.input("old_in", [1, 2])), old_out=f.input("late", [1, 2]))
    policy, obs = rebuild.extract(path), {"x": weights(2), "late": weights(2, seed=1)}
    assert_same(policy.predict(obs, policy.predict(obs)[1])[0], obs["x"] + obs["late"])


@pytest.mark.parametrize("is_unity", [True, False])
def test_only_the_mask_of_ml_agents_becomes_ours(path, is_unity):
    f = File(9)
    scores = f("Mul", f("Exp", f.input("obs_0", ["batch", 5])), f.input("action_masks", ["batch", 5]))
    branches = (f("ArgMax", part, axis=1) for part in f("Split", scores, results=2, axis=1, split=[2, 3]))
    marks = {"version_number": np.float32([3])} if is_unity else {}
    f.save(path, action=f("Concat", *branches, axis=1), **{k: f("Identity", v) for k, v in marks.items()})
    policy, obs, mask = rebuild.extract(path), weights(9, 5), weights(9, 5, seed=1) > 0
    feeds = {"obs_0": obs, "action_masks": np.float32(mask)}
    action, _ = policy.predict(obs, action_masks=mask) if is_unity else policy.predict(feeds)
    assert_same(action, run(path, **feeds)["action"])
    assert policy._bundle.graph.action.space == MultiDiscrete((2, 3))


def test_an_index_as_the_observation_and_as_the_action(path):
    f = File()
    f.save(
        path, y=f("ArgMax", f("Gather", weights(6, 3), f.input("x", ["batch"], "int64")), axis=1, keepdims=0)
    )
    policy = check(path, ints(4), ints(-1))
    assert (inputs_of(policy), policy._bundle.graph.action.space) == ({"obs": ("int64", ())}, Discrete(3))


def test_an_integer_that_float32_would_round_gives_no_action(path):
    f = File()
    f.save(
        path, y=f("Where", f("Equal", f("Mod", f.input("x", [1, 1], "int64"), ints(2)), ints(1)), 2.0, 3.0)
    )
    policy = check(path, ints(2**24 - 1)[None])
    with pytest.raises(rebuild.InputError):
        policy.predict(ints(2**40 + 1))


def test_notes_keep_joint_names_and_gains_as_plain_text(path):
    f = File()
    metadata = {"joint_names": "hip,\x1b[2Jknee", "joint_stiffness": "60.0," * 900, "run_path": "/home/me"}
    policy = rebuild.extract(f.save(path, metadata, y=f("Neg", f.input("x", [1, 2], "float64"))))
    assert (
        noted(policy, r"joint_names: hip,\x1b[2Jknee")
        and noted(policy, "60.0, ...")
        and noted(policy, "float64")
    )
    assert not noted(policy, "/home/me")


def test_an_input_with_a_default_is_noted_unless_every_weight_is_one(path):
    f = File()
    y = f.dense(f.input("x", [1, 4]), 4, 2)
    f.input("w1", [2])
    assert noted(rebuild.extract(f.save(path, y=y)), "default that the file gives them: w1")
    f.input("w0", [2, 4])
    assert not noted(rebuild.extract(f.save(path, y=y)), "default")


def test_external_data_and_a_newer_opset_than_the_runtime_has(path, monkeypatch):
    f = File()
    f.save(path, y=f("Relu", f("MatMul", f.input("x", [1, 4]), weights(4, 30))))
    wanted = run(path, x=weights(1, 4))["y"]
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.data", size_threshold=0)
    edit(path, lambda model: setattr(model.opset_import[0], "version", onnx.defs.onnx_opset_version()))
    monkeypatch.chdir("/")
    policy = rebuild.extract(path)
    assert_same(policy.predict(weights(1, 4))[0], wanted)
    assert not noted(policy, "not compared")


@pytest.mark.parametrize("opset", [9, 20])
def test_layers_and_activations_are_recovered(path, opset):
    layers = (
        nn.Conv2d(2, 3, 2),
        nn.SiLU(),
        nn.Flatten(2),
        nn.Linear(9, 4),
        nn.Mish(),
        nn.Flatten(),
        nn.Linear(12, 2),
    )
    disturb(net := nn.Sequential(*layers))
    policy = check(export(net, path, {"x": torch.zeros(1, 2, 4, 4)}, ["y"], opset), weights(1, 2, 4, 4))
    assert [it for it in kinds(policy) if it != "reshape"] == ["conv2d", "silu", "linear", "mish", "linear"]


def test_states_that_are_not_paired_by_name_are_pointed_out_in_order(path):
    f = File()
    x, h, c = (f.input(name, [1, 4]) for name in ("x", "a", "b"))
    f.save(path, action=f("Add", f("Add", x, h), c), p=f("Tanh", h), q=f("Relu", c))
    assert noted(rebuild.extract(path), "--state-pair a=p --state-pair b=q.")
