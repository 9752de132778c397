"""The observation's width is inferred where only one can run, and never guessed."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import rebuild
from tests.support import jit
from tests.support.scripts import assert_acts_alike, disturbed, episode_of, saved, scripted, torch_actions

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


def with_weights(body, signature="x"):
    torch.manual_seed(0)
    shapes = {"w": (2, 12), "v": (4, 6), "mean": (1, 12), "kernel": (3, 2, 2)}
    return scripted(body, signature, **{name: torch.randn(shape) for name, shape in shapes.items()})


def assert_inferred(path, width, **options):
    policy, episode = rebuild.extract(path, **options), episode_of((width,))
    assert "the only width that fits" in policy.notes[0]
    assert_acts_alike(policy, episode, torch_actions(path, episode))


@pytest.mark.parametrize(
    ("body", "width"),
    [
        ("F.linear(((x - self.mean) / 2).clamp(-1, 1), self.w)", 12),
        ("F.linear(torch.cat([x[:, :3], x[:, 5:]], 1), self.w)", 14),
        ("F.linear(torch.cat([x, F.linear(x[:, -6:], self.v).relu()], -1), self.w)", 8),
        ("F.linear(torch.cat([x[:, torch.tensor([2, 0])], x[:, 3:] * 2], 1), self.w)", 13),
        ("F.linear(x.view(x.size(0), 3, -1), self.v).flatten(1)", 18),
        ("F.linear(F.conv1d(x.view(1, -1, 2).permute(0, 2, 1), self.kernel).flatten(1), self.w)", 10),
        ("y = F.linear(x.view(-1, 6), self.v); torch.cat([y, x[:, :2]], 1)", 6),
        ("a, b = x.split([2, 3], 1); a * b[:, :2]", 5),
        ("assert x.size(-1) * 2 == 14; x[:, :3]", 7),
        ("F.linear(F.normalize(x, dim=1), self.w)", 12),
        ("y = torch.zeros(1, 2, 6); y[:, 1] = x; y.flatten(1) @ self.w.t()", 6),
        ("F.linear(x, self.w[:, :1])", 1),
        ("F.linear(x, self.w).argmax(1)", 12),
        ("F.linear(x.squeeze(0), self.w).unsqueeze(0)", 12),
        ("F.linear(x, self.w[:1]).squeeze(-1)", 12),
    ],
)
def test_the_only_width_that_runs(path, body, width):
    assert_inferred(saved(with_weights(body), path), width)


class Recurrent(nn.Module):
    """In the manner of Isaac Lab's export."""

    def __init__(self):
        super().__init__()
        self.rnn, self.actor = nn.GRU(7, 4), nn.Linear(4, 2)
        self.register_buffer("hidden", torch.zeros(1, 1, 4))

    def forward(self, x, gain: float = 2.0):
        y, hidden = self.rnn(x.unsqueeze(0), self.hidden)
        self.hidden[:] = hidden
        return self.actor(y.squeeze(0)) * gain


class History(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.actor = nn.Conv1d(3, 2, 2), nn.Linear(9, 2)

    def forward(self, x):
        frames = x.reshape(x.shape[0], x.shape[1] // 3, 3)
        return self.actor(torch.cat([frames[:, -1], self.encoder(frames.transpose(1, 2)).flatten(1)], 1))


def test_scripted_traced_frozen_and_live_modules(path):
    recurrent = disturbed(Recurrent())
    recurrent.hidden.zero_()
    assert_inferred(saved(recurrent, path), 7)
    traced = jit.trace(disturbed(History()).eval(), torch.zeros(1, 12))
    for module in (traced, jit.freeze(traced)):
        assert_inferred(saved(module, path), 12)
    assert_inferred(path, 12, trust_code=True)
    episode = episode_of((12,))
    assert_acts_alike(rebuild.extract(traced), episode, torch_actions(path, episode))


@pytest.mark.parametrize(
    ("body", "words", "shape"),
    [
        ("F.linear(x[:, :12], self.w)", "widths of 12, 13, 14, 15 and perhaps others", (20,)),
        ("F.linear(x.view(-1, 12), self.w)", "widths of 12, 24, 36, 48 and", (12,)),
        ("F.linear(x[..., ::2], self.w)", r"widths of 23 and 24\.", (24,)),
        ("F.linear(x[:, :12] * x[:, 12:], self.w)", r"widths of 13 and 24\.", (13,)),
        ("F.linear(x, self.w) if x.size(1) > 6 else F.linear(x, self.v)", r"widths of 6 and 12\.", (6,)),
        ("F.linear(F.pad(x, [0, 12 - x.size(1)]), self.w)", "widths of 1, 2, 3, 4 and", (9,)),
        ("F.linear(x, self.w).amax(-2)", "several rows of 12", (3, 12)),
        ("assert len(x) == 1; F.linear(x, self.w)[:, -1]", "several rows of 12", (3, 12)),
        ("F.linear(x[:, -1, :], self.w)", "runs on no flat one", (3, 12)),
        ("F.linear(x.roll(x.size(1), 1).tile([1, 1]), self.w)", "Nor could its code settle", (12,)),
        ("F.linear(x, self.w)[:, 1, 1:]", "only a width of 12 could fit", (3, 12)),
    ],
)
def test_no_width_is_guessed(path, body, words, shape):
    saved(with_weights(body), path)
    with pytest.raises(rebuild.OptionError, match=f"{words}.*\n.*with --obs-shape"):
        rebuild.extract(path)
    episode = episode_of(shape)
    expected = torch_actions(path, episode)
    got = rebuild.extract(path, obs_shape=shape).predict(episode[:, 0])[0]
    np.testing.assert_allclose(got, expected.reshape(got.shape), atol=1e-5)


def test_code_without_a_batch_axis_has_its_own_widths(path):
    """On a batch of one, this slice keeps everything, and only 12 would run."""
    with pytest.raises(rebuild.OptionError, match="widths of 12, 13"):
        rebuild.extract(saved(with_weights("F.linear(x[:12], self.w)"), path))


def test_long_code_is_not_followed_without_end(path):
    body = "x = x[:, 1:]; " * 700 + "F.linear(x, self.w)"
    with pytest.raises(rebuild.OptionError, match="does not say what shape"):
        rebuild.extract(saved(with_weights(body), path))


def test_several_tensors_become_a_dict(path, cli):
    module = with_weights("F.linear(torch.cat([x, F.linear(history, self.v)], 1), self.w)", "x, history")
    policy, x, history = rebuild.extract(saved(module, path)), torch.randn(5, 8), torch.randn(5, 6)
    np.testing.assert_allclose(policy.predict({"x": x, "history": history})[0], module(x, history), atol=1e-5)
    policy.save(bundle := path.with_name("bundle"))
    assert cli("verify", bundle, "--against", path, "--trust-code")[0] == 0


@pytest.mark.parametrize(
    ("body", "words", "shapes"),
    [
        ("F.linear(torch.cat([x, y], 1), self.w)", "not settle the shape of y", [(5,), (7,)]),
        ("F.linear(x, self.w) * y", "not settle the shape of y", [(12,), (1,)]),
        ("F.linear(x, self.w) + F.linear(y, self.w).sum(-2)", "several rows of 12", [(12,), (3, 12)]),
        ("h = F.linear(x, self.w) + F.linear(y, self.w[:, :2]); h * 2, h", "a state", [(12,), (2,)]),
    ],
)
def test_several_tensors_that_the_code_leaves_open(path, body, words, shapes):
    with pytest.raises(rebuild.UnsupportedError, match=f"not just one tensor.*{words}.*\n.*example=obs"):
        rebuild.extract(saved(module := with_weights(body, "x, y"), path))
    x, y = (torch.randn(1, *shape) for shape in shapes)
    if words == "a state":
        policy, expected = rebuild.extract(module, example=x, state=y * 0), module(x, y * 0)[0]
    else:
        x = {"x": x, "y": y}
        policy, expected = rebuild.extract(lambda obs: module(**obs), example=x), module(**x)
    np.testing.assert_allclose(policy.predict(x)[0], expected, atol=1e-5)


@torch.jit.ignore
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


class Ignoring(nn.Module):
    def forward(self, x):
        return doubled(x)


def test_a_live_module_that_cannot_be_saved():
    with pytest.raises(rebuild.UnsupportedError, match=r"(?s)cannot be saved.*example=obs"):
        rebuild.extract(module := jit.script(Ignoring()))
    assert rebuild.extract(module, example=torch.zeros(1, 1)).predict(np.ones(1))[0] == 2


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("F.linear(x, self.w)", 0, "obs: float32[12]"),
        ("F.linear(x[:, :12], self.w)", 0, "with --obs-shape"),
        ("torch.fft.fft(F.linear(x, self.w)).real", 1, "--trust-code"),
        ("F.linear(x, self.w), x", 1, "--action-output"),
    ],
)
def test_inspect_lists_the_tensors(path, cli, body, status, words):
    found, printed, errors = cli("inspect", saved(with_weights(body), path))
    assert found == status
    assert "[3, 2, 2]" in printed
    assert words in printed + errors
    listing = json.loads(cli("inspect", path, "--json")[1])
    assert listing.get("file_tensors", listing["tensors"])["kernel"]["shape"] == [3, 2, 2]


def test_inspect_lists_the_constants_of_a_frozen_module(path, cli):
    frozen = jit.freeze(jit.script(nn.Conv2d(3, 5, 2).eval()))
    status, printed, _ = cli("inspect", saved(frozen, path))
    assert status == 0
    assert all(words in printed for words in ("CONSTANTS.c0", "[5, 3, 2, 2]", "cannot name them"))
