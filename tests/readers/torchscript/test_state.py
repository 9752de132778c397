"""Memory that hides in attributes, and writes in place: right, or refused."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import rebuild
from tests.support import jit
from tests.support.scripts import (
    assert_acts_alike,
    check,
    disturbed,
    episode_of,
    kinds,
    saved,
    scripted,
    torch_actions,
)  # fmt: skip

ZEROS = torch.zeros(1, 4)


def state_size(policy):
    return (port := policy._bundle.graph.state) and port.shape[0]


@pytest.mark.parametrize(
    "body, cell, h, size",
    [
        (
            "y, (h, c) = self.cell(x.unsqueeze(0), (self.h, self.c)); "
            "self.h[:] = h; self.c[:] = c; y.squeeze(0)",
            lambda: nn.LSTM(4, 3, 2, dropout=0.5), torch.zeros(2, 1, 3), 12,
        ),
        (
            "y, self.h = self.cell(x.view(1, 2, 2), self.h); y",
            lambda: nn.GRU(2, 3, 2, bias=False, batch_first=True), torch.zeros(2, 1, 3), 6,
        ),
        ("self.h = self.cell(x, self.h); self.h[0]", lambda: nn.LSTMCell(4, 3), (ZEROS[:, :3],) * 2, 6),
        ("self.h.copy_(self.cell(x, self.h))", lambda: nn.GRUCell(4, 3), torch.zeros(1, 3), 3),
        ("self.h = self.cell(x, self.h); self.h", lambda: nn.RNNCell(4, 4, False, "relu"), ZEROS, 4),
    ],
)  # fmt: skip
def test_recurrent_layers(body, cell, h, size, path):
    module = scripted(body, cell=disturbed(cell()), h=h, c=torch.zeros(2, 1, 3))
    policy = check(saved(module, path), (4,))
    assert state_size(policy) == size
    assert not {"where", "gather", "matmul"} & set(kinds(policy))
    assert policy.notes == ()


@pytest.mark.parametrize(
    "body, size",
    [
        ("self.a[:, :2] = self.a[:, 2:].clone(); self.a[:, 2:] = x[:, :2]; self.a * 2", 4),
        ("self.a = self.a.roll(1, 1); self.a[:, 0] = x.sum(); self.a * 2", 4),
        ("y = self.b; self.b = self.a; self.a = x; y", 8),
        ("self.a += x; self.a * 2", 4),
        ("v = self.a.view(2, 2).t()[1]; self.a.add_(x); v.mul_(0.5); self.a + v.sum()", 4),
        ("y = torch.where(self.seen, self.a, x); self.a = x * 2; self.seen.fill_(True); y", 5),
        ("self.a[:, [2, 0]] = x[:, :2] + self.a[:, :2]; self.a[x > 1] = 7.0; self.a * 2", 4),
        # None of these remembers anything that matters.
        ("self.a = x.sum(); x * self.a", None),
        ("self.a.copy_(x); self.b += x; self.count += 1; self.a * 2", None),
        ("y = x[:, 1:]; x += 1; y.relu_(); x", None),
        ("with torch.no_grad():\n  y = x.detach(); y.zero_(); x + 1", None),
    ],
)
def test_memory_in_attributes(body, size, path):
    held = {"a": ZEROS, "b": ZEROS.clone(), "seen": torch.tensor(False), "count": torch.tensor(0)}
    assert state_size(check(saved(scripted(body, **held), path), (4,))) == size


def test_two_names_for_one_buffer(path):
    assert state_size(check(saved(scripted("self.a += x; self.b * 2", a=ZEROS, b=ZEROS), path), (4,))) == 4


def test_memory_that_was_not_saved_as_zeros(path):
    policy = check(saved(scripted("self.a = self.a * 0.5 + x; self.a", a=ZEROS + 3), path), (4,))
    assert "saved in the file is not zero" in policy.notes[0]


@pytest.mark.parametrize("trust_code", [False, True])
@pytest.mark.parametrize("start", [0.0, 3.0])
def test_memory_that_was_saved_in_the_middle_of_an_episode(start, trust_code, path):
    module = scripted("self.a[:] = self.a * 0.5 + x; self.a * 2", a=ZEROS + 3)
    module.define(f"def reset(self):\n    self.a[:] = {start}\n")
    if start != 3:
        with pytest.raises(rebuild.OptionError, match=r"not what the module's reset\(\) leaves"):
            check(saved(module, path), (4,), trust_code=trust_code)
        check(path, (4,), trust_code=trust_code, accept="memory")
        module.reset()
    check(saved(module, path), (4,), trust_code=trust_code)


@pytest.mark.parametrize("trust_code", [False, True])
@pytest.mark.parametrize(
    ("body", "layer"),
    [("self.layer(x)", nn.GRUCell), ("self.layer(x)", nn.RNNCell), ("self.layer(x[None])[0][0]", nn.LSTM)],
)
def test_a_recurrent_layer_without_memory(body, layer, trust_code, path):
    saved(scripted(body, layer=disturbed(layer(4, 3))), path)
    with pytest.raises(rebuild.OptionError, match=r"has lost its memory.*\n.*keeps its state in a buffer"):
        check(path, (4,), trust_code=trust_code)
    assert "has lost its memory" in check(path, (4,), trust_code=trust_code, accept="memory").notes[0]


@pytest.mark.parametrize("cell", [nn.GRUCell, nn.LSTMCell])
def test_a_cell_that_a_trace_has_spelled_out(cell, path):
    saved(jit.trace(disturbed(cell(4, 3)), torch.zeros(1, 4)), path)
    with pytest.raises(rebuild.OptionError, match="has lost its memory"):
        rebuild.extract(path, obs_shape=(4,), action_output="0")


@pytest.mark.parametrize("layer", [nn.RNN, nn.LSTM])
def test_a_window_of_frames_needs_no_memory(layer, path):
    module = scripted("self.layer(x.view(1, 3, 4))[0][:, -1]", layer=disturbed(layer(4, 3, batch_first=True)))
    policy = check(saved(module, path), (3, 4))
    assert policy.notes == () and "normaliser" in policy.describe()["built_in"][0]


# Every name stands for a [2, 2] tensor, so any of these fits anywhere.
PLACES = st.sampled_from(["x", "p", "q", "self.a", "self.b", "self.c"])
FORMS = [
    "{0}", "{0}.t()", "{0}.t().contiguous()", "{0}.contiguous()", "{0}.t().reshape(4).view(2, 2)",
    "{0}.flatten().view(2, 2)", "{0}.detach()", "{0}.float()", "{0}[:1].expand(2, 2)", "{0} * 0.5 + {1}",
    "({0}.t() * 2).reshape(4).view(2, 2)", "{0}.flip(0)", "{0}.mul_(0.5)", "{0}.to({0}.device)", "{0}[:]",
    "torch.cat([{0}])", "{0}.repeat(1, 1)", "{0}.roll(0, 0)", "F.dropout({0}, 0.5, False)", "{0}.chunk(1)[0]",
    "F.pad({0}, [0, 0])", "{0}.clamp(-9, 9)", "torch.as_tensor({0})", "{0}.clone()",
]  # fmt: skip
TERMS = st.builds(str.format, st.sampled_from(FORMS), PLACES, PLACES)
STATEMENTS = [
    "{0} = {1}", "{0} = {1}", "{0}.add_({1})", "{0}[0] = ({1})[1]", "{0}[:, 1] += ({1})[0]", "({1}).sub_(1)",
    "({1})[1].tanh_()", "{0}.copy_({1})", "{0}[[1], [0]] = ({1}).sum()", "({1}).unbind(1)[0].zero_()",
]  # fmt: skip
PROGRAMS = st.lists(st.builds(str.format, st.sampled_from(STATEMENTS), PLACES, TERMS), min_size=1, max_size=4)


@settings(max_examples=30)
@given(
    PROGRAMS,
    st.sampled_from(["x", "p", "q", "self.a", "x + 2 * p + 3 * q + self.a - self.b * 4 + self.c * 5"]),
)
def test_any_aliasing_is_right_or_refused(tmp_path_factory, lines, result):
    body = "; ".join(
        ["x = x.view(2, 2); p = x * 2; q = self.b", *lines, f"return ({result}).flatten()[None]"]
    )
    shared = torch.zeros(2, 2)
    module = scripted(body, a=torch.eye(2).flip(0).t(), b=shared, c=shared)
    path, episode = saved(module, tmp_path_factory.getbasetemp() / "aliasing.pt"), episode_of((4,))
    with contextlib.suppress(rebuild.UnsupportedError):
        policy = rebuild.extract(path, obs_shape=(4,))
        assert_acts_alike(policy, episode, torch_actions(path, episode))
