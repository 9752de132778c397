import subprocess
import sys

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import distributions, nn
from torchrl import envs
from torchrl import modules as rl

import rebuild
from tests.readers_torchrl.oracle import extract, wrap


class Residual(nn.Linear):
    def forward(self, x):
        return x + super().forward(x)


class Shifted(rl.TanhNormal):
    pass


class MLP(rl.MLP):
    """Named as TorchRL's own."""


def doubled(module, inputs, output):
    return output * 2


def hooked():
    net = nn.Linear(5, 2)
    net.register_forward_hook(doubled)
    return wrap(net)


def gaussian(distribution, **settings):
    net = wrap(nn.Sequential(nn.Linear(5, 4), NormalParamExtractor()), writes=["loc", "scale"])
    return rl.ProbabilisticActor(
        net, ["loc", "scale"], distribution_class=distribution, distribution_kwargs=settings
    )


def after(*modules):
    return TensorDictSequential(*modules, wrap(nn.Linear(5, 2)))


def deep(levels, width):
    net = nn.Identity()
    for _ in range(levels):
        net = nn.Sequential(*[net] * width)
    return wrap(net)


REFUSED = {
    "subclass": (lambda: wrap(Residual(5, 5)), "Residual is custom code.*--trust-code"),
    "namesake": (lambda: wrap(MLP(5, 2)), r"test_refusals\.MLP is custom code"),
    "custom-module-alone": (lambda: Residual(5, 5), "Residual is custom code"),
    "custom-layer-after-a-conv": (
        lambda: wrap(nn.Sequential(nn.Conv2d(1, 1, 1), Residual(5, 5))),
        "Residual",
    ),
    "lambda": (lambda: wrap(lambda x: x), "function .* 'action' is custom code"),
    "hook": (hooked, "doubled"),
    "spectral-norm": (lambda: wrap(nn.utils.spectral_norm(nn.Linear(5, 2))), "SpectralNorm"),
    "custom-distribution": (lambda: gaussian(Shifted), "Shifted is custom code"),
    "truncated-normal": (lambda: gaussian(rl.TruncatedNormal), "TruncatedNormal is not supported"),
    "old-bounds": (lambda: gaussian(rl.TanhNormal, min=0.0, max=1.0), "0.4 and 0.5"),
    "unknown-argument": (lambda: gaussian(rl.TanhNormal, novel=1), "'novel'"),
    "infinite-bounds": (lambda: gaussian(rl.TanhNormal, high=float("inf")), "infinite"),
    "composite": (
        lambda: rl.ProbabilisticActor(
            wrap(nn.Linear(5, 2), writes=("params", "move", "logits")),
            ["params"],
            distribution_class=CompositeDistribution,
            distribution_kwargs={"distribution_map": {"move": distributions.Categorical}},
        ),
        "CompositeDistribution",
    ),
    "two-actions": (
        lambda: TensorDictSequential(*(wrap(nn.Linear(5, 2), writes=("action", name)) for name in "ab")),
        "several actions",
    ),
    "no-head": (lambda: wrap(nn.Linear(5, 2), writes="logits"), "no action, only 'logits'"),
    "a-critic": (lambda: rl.ValueOperator(nn.Linear(5, 1)), "no action"),
    "never-run": (lambda: wrap(rl.MLP(None, 2)), "LazyLinear that never ran"),
    "uninitialised-norm": (lambda: after(envs.ObservationNorm(in_keys=["observation"])), "ObservationNorm"),
    "other-transform": (lambda: after(envs.CatFrames(2, -1, ["observation"])), "CatFrames is not supported"),
    "batch-statistics": (
        lambda: wrap(nn.Sequential(nn.Linear(5, 2), nn.BatchNorm1d(2, track_running_stats=False))),
        "rest of its batch",
    ),
    "softmax-over-the-batch": (lambda: wrap(nn.Sequential(nn.Linear(5, 2), nn.Softmax(0))), "batch"),
    "raw-lstm": (lambda: wrap(nn.LSTM(5, 2), writes=["action", "_"]), "LSTM is not supported"),
    "shared-state": (
        lambda: after(*(rl.GRUModule(5, 5, in_key="observation", out_key="observation") for _ in range(2))),
        "state keys of its own",
    ),
    "own-state": (
        lambda: TensorDictSequential(
            wrap(nn.Linear(5, 2), "memory"), wrap(nn.Linear(2, 5), "action", ("next", "memory"))
        ),
        "carries 'memory'",
    ),
    "choice-read-again": (
        lambda: TensorDictSequential(
            wrap(nn.Linear(5, 3), writes="action_value"),
            rl.QValueModule("one_hot", out_keys=["option", "action_value", "chosen"]),
            wrap(nn.Embedding(3, 2), "option"),
        ),
        "reads a discrete action",
    ),
    "keywords": (
        lambda: TensorDictModule(nn.Linear(5, 2), ["observation"], ["action"], method="__call__"),
        "names a method",
    ),
    "in-place": (
        lambda: after(wrap(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(5, 1)), writes="state_value")),
        "in-place",
    ),
    "no-image-size": (lambda: wrap(rl.ConvNet(3, num_cells=[2]), "pixels"), "'pixels'.*--obs-shape"),
    "too-deep": (lambda: deep(70, 1), "past the limit"),
    "a-dict": (lambda: {"actor": wrap(nn.Linear(5, 2)), "step": 3}, "'actor'.*alone"),
    "state-dict": (
        lambda: wrap(nn.Linear(5, 2)).state_dict(),
        r"state_dict.*rebuild\.extract\(live_policy\).*--architecture",
    ),
    "trainer-state": (lambda: {"loss_module": nn.Linear(5, 2).state_dict(), "state": {}}, "state_dict"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_its_cause(name, tmp_path):
    make, words = REFUSED[name]
    with pytest.raises(rebuild.RebuildError, match=f"(?s){words}"):
        extract(make(), tmp_path)


def test_shared_modules_cannot_expand_without_end(tmp_path):
    with pytest.raises(rebuild.CheckpointError, match="past the limit"):
        extract(deep(40, 2), tmp_path)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"obs_shape": (7,)}, r"shape \[7\].*--obs-shape"),
        ({"outputs": "scores"}, "no output 'scores'"),
        ({"action_low": -1}, "--action-low does not apply"),
        ({"group": "agents"}, "no group 'agents'"),
        ({"channels_last": True}, "--channels-last does not apply"),
    ],
)
def test_an_option_that_does_not_fit(options, words, tmp_path):
    with pytest.raises(rebuild.OptionError, match=f"(?s){words}"):
        extract(wrap(nn.Linear(5, 2)), tmp_path, **options)


def test_a_memory_mapped_tensordict_holds_only_weights(tmp_path):
    TensorDict.from_module(nn.Linear(5, 2)).data.memmap(tmp_path / "weights")
    with pytest.raises(rebuild.UnsupportedError, match="memory-mapped TensorDict"):
        rebuild.extract(tmp_path / "weights")


def test_reading_imports_no_library(tmp_path):
    torch.save(gaussian(rl.TanhNormal), tmp_path / "policy.pt")
    script = "import rebuild, sys; rebuild.extract('policy.pt'); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert not {"torch", "torchrl", "tensordict"} & set(done.stdout.split())


@pytest.mark.parametrize("layer", [nn.Linear(5, 5), nn.LayerNorm(5), nn.BatchNorm1d(5), nn.GroupNorm(1, 5)])
def test_a_bias_that_cannot_be_read_is_not_taken_for_none(layer, tmp_path):
    layer.bias = nn.Parameter(torch.ones(5).to_sparse())
    torch.save(wrap(nn.Sequential(nn.Linear(5, 5), layer)), tmp_path / "policy.pt")
    with pytest.raises(rebuild.CheckpointError, match="no plain data for 'bias'"):
        rebuild.extract(tmp_path / "policy.pt")
