"""A recurrent state is paired by the graph, and one that would not be carried is refused."""

import re

import numpy as np
import pytest
import torch
from torch import nn

import rebuild
from tests.support.exports import disturb
from tests.support.onnx_files import File, assert_same, check, export, run, weights

EPISODE = weights(4, 1, 5)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.onnx"


class Layers(nn.Module):
    """`call` is its forward."""

    def __init__(self, call):
        super().__init__()
        self.lstm, self.gru, self.head = nn.LSTM(5, 4, 2), nn.GRU(5, 4, 2), nn.Linear(4, 3)
        self.lstm_cell, self.gru_cell, self.call = nn.LSTMCell(5, 4), nn.GRUCell(5, 4), call
        disturb(self).requires_grad_(False)

    def forward(self, *inputs):
        features, *state = self.call(self, *inputs)
        return self.head(features), *state


def apart(m, obs, h, c):
    y, (h, c) = m.lstm(obs[None], (h, c))
    return y[0], h, c


def exchanged(m, obs, h, c):
    y, h, c = apart(m, obs, h, c)
    return y, c, h


def packed(m, obs, state, order=1):
    y, *state = apart(m, obs, *(x.reshape(1, 2, 4).transpose(0, 1) for x in state.chunk(2, 1)))
    return y, torch.cat([x.transpose(0, 1).flatten(1) for x in state[::order]], 1)


def by_layer(m, obs, first, second):
    y, h = m.gru(obs[None], torch.stack([first, second]))
    return y[0], h[0], h[1]


def lstm_by_layer(m, obs, *state, order=1):
    y, h, c = apart(m, obs, torch.stack(state[:2]), torch.stack(state[2:]))
    return y, *h.unbind()[::order], *c.unbind()


def masked(m, obs, h):
    y, h = m.gru(obs[None], h * obs[:, :1].sigmoid())
    return y[0], h


def cell(m, obs, h, c):
    h, c = m.lstm_cell(obs, (h, c))
    return h, h, c


def exported(call, path, shapes, outputs=None):
    """The module and its zero state. The names of the ports say nothing."""
    module, state = Layers(call), [torch.zeros(shape) for shape in shapes]
    inputs = {"obs": torch.zeros(1, 5)} | {f"a{i}": x for i, x in enumerate(state)}
    export(module, path, inputs, ["y", *(f"b{i}" for i in range(len(state) if outputs is None else outputs))])
    return module, state


def assert_remembers(policy, module, state):
    ours = None
    for obs in EPISODE:
        (action, ours), (wanted, *state) = policy.predict(obs, ours), module(torch.tensor(obs), *state)
        assert_same(action, wanted.numpy())


def advised_pairs(refusal):
    return dict(re.findall(r"--state-pair (\w+)=(\w+)", refusal.value.advice))


@pytest.mark.parametrize(
    ("call", "shapes"),
    [
        (apart, [(2, 1, 4)] * 2), (packed, [(1, 16)]), (by_layer, [(1, 4)] * 2), (masked, [(2, 1, 4)]),
        (lambda m, obs, h: masked(m, obs, h.reshape(2, 1, 4)), [(1, 8)]), (lstm_by_layer, [(1, 4)] * 4),
    ],
)  # fmt: skip
def test_a_recurrent_node_joins_its_state(path, call, shapes):
    module, state = exported(call, path, shapes)
    policy = rebuild.extract(path)
    assert [port["name"] for port in policy.describe()["inputs"]] == ["obs", "state"]
    assert_remembers(policy, module, state)


def test_outputs_in_another_order_are_not_crossed(path):
    module, state = exported(exchanged, path, [(2, 1, 4)] * 2)
    module.call = apart
    assert_remembers(rebuild.extract(path), module, state)
    with pytest.raises(rebuild.OptionError, match="mixed up") as refusal:
        rebuild.extract(path, state_pair={"a0": "b0", "a1": "b1"})
    assert advised_pairs(refusal) == {"a0": "b1", "a1": "b0"}


def test_layers_that_come_back_in_another_order(path):
    module, state = exported(lambda *given: lstm_by_layer(*given, order=-1), path, [(1, 4)] * 4)
    with pytest.raises(rebuild.OptionError, match=r"does not come back where.*\n.*--state-pair"):
        rebuild.extract(path)
    module.call = lstm_by_layer
    assert_remembers(rebuild.extract(path, state_pair={"a0": "b1", "a1": "b0"}), module, state)


def test_a_state_that_comes_back_in_another_layout(path):
    module, state = exported(lambda m, obs, state: packed(m, obs, state, -1), path, [(1, 16)])
    with pytest.raises(rebuild.OptionError, match=r"does not come back where.*\n.*--accept memory"):
        rebuild.extract(path)
    assert_remembers(rebuild.extract(path, accept="memory"), module, state)


def test_a_cell_that_is_only_arithmetic_asks_for_its_pairs(path):
    module, state = exported(cell, path, [(1, 4)] * 2)
    with pytest.raises(rebuild.OptionError, match="LSTM takes its state from the observation") as refusal:
        rebuild.extract(path, action_output="y")
    assert_remembers(rebuild.extract(path, state_pair=advised_pairs(refusal)), module, state)
    with pytest.raises(rebuild.OptionError, match="mixed up"):
        rebuild.extract(path, state_pair={"a0": "b1", "a1": "b0"})


def test_a_state_that_is_not_given_back(path):
    exported(lambda *given: masked(*given)[:1], path, [(2, 1, 4)], outputs=0)
    with pytest.raises(rebuild.OptionError, match=r"GRU takes its state from the observation 'a0'"):
        rebuild.extract(path)


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        ("LSTM", lambda m, x: m.lstm(x[None])[0]),
        ("GRU", lambda m, x: m.gru(x[None], torch.ones(2, 1, 4))[0]),
        ("LSTM", lambda m, x: m.lstm_cell(x)[:1]),
        ("GRU", lambda m, x: [m.gru_cell(x)]),
    ],
)
def test_a_lost_memory(path, kind, call):
    export(Layers(lambda m, x: [call(m, x)[0]]), path, {"x": torch.zeros(1, 5)}, ["y"])
    with pytest.raises(rebuild.OptionError, match=f"{kind} has lost its memory.*\nExport it with its state"):
        rebuild.extract(path)
    policy = check(path, weights(1, 5), accept="memory")
    # Its own export has the same cell, and says that this was accepted.
    policy.export(again := path.with_name("again.onnx"))
    assert rebuild.extract(again).describe()["accepted"] == ["memory"]


def test_an_lstm_that_carries_only_its_c(path):
    exported(lambda m, obs, c: apart(m, obs, torch.zeros(2, 1, 4), c)[::2], path, [(2, 1, 4)])
    with pytest.raises(rebuild.OptionError, match="LSTM has lost its memory"):
        rebuild.extract(path)


def stepwise(m, x):
    state = None
    for frame in x.unbind(1):
        y, state = m.lstm(frame[None], state)
    return y[0]


@pytest.mark.parametrize("call", [lambda m, x: m.gru(x.transpose(0, 1))[0][-1], stepwise])
def test_a_window_of_frames_needs_no_memory(path, call):
    export(Layers(lambda m, x: [call(m, x)]), path, {"x": torch.zeros(1, 3, 5)}, ["y"])
    assert check(path, weights(1, 3, 5)).notes == ()


@pytest.mark.parametrize(
    ("name", "output", "is_doubted"),
    [
        ("h0", "hn", True), ("state", "next_state", True), ("prevHistory", "history", True),
        ("goal", "features", False), ("obs", "next_obs", False), ("state", "velocity", False),
    ],
)  # fmt: skip
def test_equal_shapes_are_a_doubt_only_with_telling_names(path, name, output, is_doubted):
    f = File()
    y = f("Add", f.input("x", [1, 2]), f.dense(f.input(name, [1, 3]), 3, 2))
    f.save(path, action=y, **{output: f.dense(y, 2, 3)})
    if is_doubted:
        with pytest.raises(rebuild.OptionError, match="are a recurrent state") as refusal:
            rebuild.extract(path)
        assert advised_pairs(refusal) == {name: output}
        paired = rebuild.extract(path, state_pair={name: output})
        assert np.any(paired.predict(weights(2))[1])
    policy = rebuild.extract(path, accept=["memory"] if is_doubted else [])
    assert {port["name"] for port in policy.describe()["inputs"]} == {name, "x"}


def torchrl_step(path, state="belief", following="next_belief", flag="is_init"):
    """As `export_onnx_policy` writes it, but with a first state that is not zero."""
    f = File(18)
    x, old = f.input("observation", [5]), f.input(state, [1, 4])
    old = f("Where", f.input(flag, [1], "bool"), weights(1, 4), old)
    new = f("Tanh", f("Add", f("MatMul", x, weights(5, 4)), old))
    return f.save(path, action=f("MatMul", f("Squeeze", new), weights(4, 2)), **{following: new})


def test_torchrls_state_is_paired_and_its_first_step_is_flagged(path):
    policy, ours, theirs = rebuild.extract(torchrl_step(path)), None, np.zeros((1, 4), np.float32)
    for step, (x,) in enumerate(EPISODE):
        is_first = step % 3 == 0
        wanted = run(path, observation=x, belief=theirs, is_init=np.array([is_first]))
        (action, ours), theirs = policy.predict(x, ours, is_first), wanted["next_belief"]
        assert_same(action, wanted["action"])


@pytest.mark.parametrize("state, following", [("recurrent_state", "y"), ("obs_past", "next_obs_past")])
def test_torchrls_state_that_nothing_feeds_is_in_doubt(path, state, following):
    with pytest.raises(rebuild.OptionError, match=f"no output feeds '{state}'.*\n.*--state-pair"):
        rebuild.extract(torchrl_step(path, state, following))
    assert rebuild.extract(path, state_pair={state: following}).predict(EPISODE[0, 0])[1].shape == (5,)


def test_without_is_init_a_next_output_may_be_a_prediction(path):
    with pytest.raises(rebuild.OptionError, match="--state-pair belief=next_belief"):
        rebuild.extract(torchrl_step(path, flag="is_hungry"))
