"""`verify --against` with the ONNX or TorchScript file that another tool exported."""

import copy
from pathlib import Path

import pytest
import torch
from onnx import TensorProto
from torch import nn

import rebuild
from rebuild.compose import layers
from rebuild.graph.builder import Builder
from rebuild.policy import Policy
from tests.support import jit
from tests.support.exports import disturb
from tests.support.graphs import bundle_of
from tests.support.onnx_files import File, binning, export, weights
from tests.support.robots import Case

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
TRUST = "--trust-code"


@pytest.fixture(autouse=True)
def fewer_rows(monkeypatch):
    monkeypatch.setattr("rebuild.verify.samples._MOST_ROWS", 20)


class Actor(nn.Module):
    """An rsl_rl run's recurrent actor, with its state as arguments."""

    def __init__(self, checkpoint):
        super().__init__()
        saved = torch.load(checkpoint)
        model, statistics = saved["model_state_dict"], saved["obs_norm_state_dict"]
        part = lambda prefix: {k[len(prefix) :]: v for k, v in model.items() if k.startswith(prefix)}  # noqa: E731
        rnn, mlp = part("memory_a.rnn."), part("actor.")
        self.mean, self.std = statistics["_mean"], statistics["_std"] + 0.01
        self.rnn = nn.LSTM(self.mean.numel(), rnn["weight_hh_l0"].shape[1], len(rnn) // 4)
        linears = [nn.Linear(*it.shape[::-1]) for name, it in mlp.items() if "weight" in name]
        self.mlp = nn.Sequential(*[it for linear in linears for it in (linear, nn.ELU())][:-1])
        self.rnn.load_state_dict(rnn), self.mlp.load_state_dict(mlp)

    def forward(self, obs, h, c):
        y, (h, c) = self.rnn(((obs - self.mean) / self.std).unsqueeze(0), (h, c))
        return self.mlp(y.squeeze(0)), h, c

    def zeros(self, rows=1):
        return torch.zeros(self.rnn.num_layers, rows, self.rnn.hidden_size)


class InBuffers(nn.Module):
    """As legged_gym exports it, and saved in training mode."""

    def __init__(self, actor):
        super().__init__()
        self.actor, self.dropout = actor, nn.Dropout()
        self.register_buffer("h", actor.zeros()), self.register_buffer("c", actor.zeros())

    def forward(self, x):
        print("acting")
        action, h, c = self.actor(self.dropout(x), self.h, self.c)
        self.h[:], self.c[:] = h, c
        return action


@pytest.fixture
def actor(cli, tmp_path):
    case = Case("rsl_rl-2.3.3-lstm-normaliser-clip", tmp_path)
    case.extract().save("bundle")
    return Actor(case.checkpoint)


def export_recurrent(actor, names=("h_in", "c_in", "h_out", "c_out"), rows=1):
    inputs = {"obs": actor.mean.repeat(rows, 1), names[0]: actor.zeros(rows), names[1]: actor.zeros(rows)}
    return export(actor, "policy.onnx", inputs, ["actions", *names[2:]])


@pytest.mark.parametrize("rows", [1, 3])
def test_an_rsl_rl_run_against_its_onnx_file_with_a_fixed_batch(verify, actor, rows):
    status, report, _ = verify("bundle", "--against", export_recurrent(actor, rows=rows))
    assert (status, report["conclusion"]) == (0, "bundle agrees with the file.")
    assert any("match does not confirm the bounds" in note for note in report["notes"])
    actor.rnn.weight_hh_l0.data *= 1.01
    status, report, _ = verify("bundle", "--against", export_recurrent(actor, rows=rows))
    assert (status, report["verdict"]) == (1, "mismatch")


def test_options_for_the_file_reach_it_and_also_a_source_that_is_the_same_file(verify, actor):
    path = export_recurrent(actor, ("h0", "c0", "hn", "cn"))
    crossed = ("--state-pair", "h0=cn", "--state-pair", "c0=hn")
    assert verify("bundle", "--against", path, *crossed)[1]["verdict"] == "mismatch"
    for source in ("run", path):
        assert verify(source, "--against", path, "--state-pair", "h0=hn", "--state-pair", "c0=cn")[0] == 0
    assert "--config applies to a checkpoint" in verify("bundle", "--against", path, "--config", "x")[2]


def test_torchscript_with_its_state_in_buffers_needs_trust(verify, actor):
    jit.script(InBuffers(actor)).save("policy.pt")
    status, _, err = verify("bundle", "--against", "policy.pt")
    assert status == 1 and "runs the file's code" in err
    assert verify("bundle", "--against", "policy.pt", TRUST)[1]["verdict"] == "match"
    jit.script(InBuffers(actor)).save("model.zip")
    assert verify("bundle", "--against", "model", TRUST)[1]["verdict"] == "match"
    shape = ("--obs-shape", actor.mean.numel())
    assert verify("policy.pt", *shape, "--against", export_recurrent(actor))[1]["verdict"] == "match"


class Forgetful(nn.Module):
    def __init__(self, actor):
        super().__init__()
        self.actor = actor

    def forward(self, obs):
        return self.actor(obs, self.actor.zeros(), self.actor.zeros())[0]


def test_a_lost_memory_shows_on_either_side(verify, actor):
    export(Forgetful(actor), "forgetful.onnx", {"obs": actor.mean}, ["actions"])
    jit.script(InBuffers(copy.deepcopy(actor))).save("policy.pt")
    rebuild.extract("forgetful.onnx", accept="memory").save("forgetful")
    pairs = [("bundle", "forgetful.onnx"), ("forgetful", export_recurrent(actor)), ("forgetful", "policy.pt")]
    for source, file in pairs:
        assert verify(source, "--against", file, TRUST)[1]["verdict"] == "mismatch"


class Eyes(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(2, 3, (3, 4)), nn.Linear(5, 3)

    def forward(self, obs, depth):
        return self.conv(depth).flatten(1) + self.linear(obs)


class EyesOnList(Eyes):
    def forward(self, vector, images: list[torch.Tensor]):
        return self.conv(images[0]).flatten(1) + self.linear(vector)


class EyesOnDict(Eyes):
    def forward(self, obs: dict[str, torch.Tensor]):
        return {"actions": self.conv(obs["depth"]).flatten(1) + self.linear(obs["policy"]), "": obs["depth"]}


def test_several_inputs_go_by_name_and_images_in_either_layout(verify):
    disturb(net := Eyes())
    conv, linear = ([it.detach().numpy() for it in layer.parameters()] for layer in (net.conv, net.linear))
    builder = Builder()
    image = builder.observation("float32", (3, 4, 2), key="depth", layout="hwc").transpose(2, 0, 1)
    vector = builder.observation("float32", (5,), key="policy")
    Policy(
        bundle_of(builder.finish(layers.conv2d(image, *conv).flatten() + layers.linear(vector, *linear)))
    ).save("b")
    export(net, "p.onnx", {"obs": torch.zeros(1, 5), "depth": torch.zeros(1, 2, 3, 4)}, ["actions"])
    assert verify("b", "--against", "p.onnx")[0] == 0
    for module in (Eyes(), EyesOnList(), EyesOnDict()):
        module.load_state_dict(net.state_dict())
        jit.script(module).save("p.pt")
        assert verify("b", "--against", "p.pt", TRUST)[0] == 0


def dense(path, dims, width=2):
    f = File()
    return f.save(Path(path), y=f("MatMul", f.input("x", dims), weights(dims[-1], width)))


def test_the_file_gets_the_bundles_frames_and_scaling_and_exports_are_compared_too(cli, verify):
    flags = ("--frame-stack", 2, "--stacked-by", "newest-first", "--action-scale", 0.25)
    cli("extract", dense("p.onnx", [4]), *flags), cli("onnx", "bundle")
    status, report, _ = verify("bundle", "policy.onnx", "--against", "p.onnx")
    assert (status, report["conclusion"]) == (0, "bundle and policy.onnx agree with the file.")


def test_our_own_export_is_no_independent_reference(cli, verify):
    rebuild.extract(dense("p.onnx", [1, 4])).export("own.onnx")
    assert "says nothing about the trained agent" in verify("p.onnx", "--against", "own.onnx")[1]["notes"][0]


def test_a_file_that_does_not_fit_or_load_is_never_to_be_exported_again(verify):
    rebuild.extract(dense("p.onnx", [1, 4])).save("bundle")
    jit.script(nn.Linear(5, 2)).save("wide.pt")
    Path("cut.pt").write_bytes(Path("wide.pt").read_bytes()[:900])
    Path("cut.onnx").write_bytes(Path("p.onnx").read_bytes()[:60])
    Path("lfs.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    for arguments, words in [
        (["--against", dense("wide.onnx", [1, 5])], "takes 'x' [1, 5] as float32, and the bundle float32[4]"),
        (["--against", dense("long.onnx", [1, 4], 3)], "is float32[1, 3], and the bundle's float32[2]"),
        (["--against", "wide.pt", TRUST], "cannot be run on the bundle's inputs"),
        (["--against", "cut.onnx"], "damaged"),
        (["--against", "lfs.onnx"], "Git LFS"),
        (["--against", "gone.onnx"], "does not exist"),
        *(([name], "after --against") for name in ("p.onnx", "wide.pt", "cut.onnx", "cut.pt")),
    ]:
        status, _, err = verify("bundle", *arguments)
        assert status == 1 and words in err and "xport it again" not in err


def test_a_file_that_runs_with_and_without_a_batch_axis_must_mean_one_thing(cli):
    rebuild.extract(nn.Softmax(1), example=torch.zeros(1, 4)).save("bundle")
    jit.script(nn.Softmax(0)).save("policy.pt")
    status, _, error = cli("verify", "bundle", "--against", "policy.pt", TRUST)
    assert status == 1
    assert "with a batch axis, and another without" in error


def test_a_clip_of_the_observation_on_one_side_only_is_seen(cli):
    layer = nn.Linear(6, 3)
    rebuild.extract(layer, example=torch.zeros(1, 6)).save("bundle")
    jit.script(nn.Sequential(nn.Hardtanh(-10.0, 10.0), layer)).save("policy.pt")
    status, printed, _ = cli("verify", "bundle", "--against", "policy.pt", TRUST)
    assert status == 1
    assert "MISMATCH: far out" in printed


def test_a_file_that_differs_only_at_jumps_is_no_match(verify, monkeypatch):
    monkeypatch.setattr("rebuild.verify.samples._MOST_ROWS", 64)
    rebuild.extract(binning(Path("narrow.onnx"), TensorProto.FLOAT)).save("bundle")
    assert verify("bundle", "--against", "narrow.onnx")[1]["verdict"] == "match"
    status, report, _ = verify("bundle", "--against", binning(Path("wide.onnx"), TensorProto.DOUBLE))
    assert (status, report["verdict"], report["comparisons"][0]["wrong_in"]) == (1, "mismatch", ["round"])


class Picky(nn.Linear):
    def forward(self, x):
        assert bool(x.abs().sum() > 0), "The sensor is dead."
        return nn.functional.linear(x, self.weight, self.bias)


def test_a_file_may_reject_round_numbers(verify):
    disturb(layer := Picky(6, 3))
    rebuild.extract(layer, example=torch.ones(1, 6)).save("bundle")
    jit.script(layer).save("policy.pt")
    status, report, _ = verify("bundle", "--against", "policy.pt", TRUST)
    assert status == 0 and "Round numbers were not compared" in report["notes"][0]
