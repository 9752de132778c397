import functools
import subprocess
import sys

import pytest
import torch
from tensordict import TensorDict
from tensordict import nn as td
from tensordict.nn import CompositeDistribution, NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import distributions, nn
from torchrl import data, envs
from torchrl import modules as rl

import rebuild
from tests.readers.torchrl.oracle import extract, resize, wrap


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


def linear(reads="observation", writes="action"):
    return wrap(nn.Linear(5, 5), reads, writes)


def changed(module, *dropped, **settings):
    vars(module).update(settings)
    for name in dropped:
        del vars(module)[name]
    return module


def then(*layers):
    return wrap(nn.Sequential(nn.Linear(5, 5), *layers))


def on_images(*layers):
    """For an image of 2 by 5 by 5 that the policy makes itself."""
    return wrap(nn.Sequential(nn.Linear(5, 50), nn.Unflatten(1, (2, 5, 5)), *layers))


def after_image(*transforms):
    image = wrap(nn.Sequential(nn.Linear(5, 75), nn.Unflatten(1, (3, 5, 5))), writes="pixels")
    return TensorDictSequential(image, envs.Compose(*transforms), wrap(nn.Flatten(), "pixels"))


def sampled(cls, keys, *modules, old=(), **settings):
    sampler = td.ProbabilisticTensorDictModule(keys, ["action"], distribution_class=cls, **settings)
    return TensorDictSequential(linear(writes="x"), *modules, changed(sampler, *old))


def greedy(*later, space="one_hot", **settings):
    chooser = changed(rl.QValueModule(space, out_keys=["option", "action_value", "chosen"]), **settings)
    return TensorDictSequential(linear(writes="action_value"), chooser, *later)


def lstm(*later, states=(("next", "h"), ("next", "c")), **settings):
    rnn = rl.LSTMModule(5, 5, in_keys=["observation", "h", "c"], out_keys=["action", *states], **settings)
    return TensorDictSequential(rnn, *later)


def overwriting(first, key):
    """`key` is a view of "h", and the action reads it after an in-place activation on "h"."""
    critic = wrap(nn.Sequential(nn.Dropout(), nn.ReLU(1), nn.Linear(5, 1)), "h", "state_value")
    return TensorDictSequential(linear(writes="h"), first, critic, linear(key))


def two_tasks(*middle):
    return TensorDictSequential(linear("stand"), *middle, linear("walk"), partial_tolerant=True)


def missing_tolerated():
    renames = envs.Compose(*(envs.RenameTransform([key], ["observation"]) for key in ("stand", "walk")))
    renames.set_missing_tolerance(True)
    return after(renames)


def named_twice():
    block = linear("observation", "observation")
    return after(TensorDictSequential({"block1": block, "block2": block}))


def sampled_again():
    actor = rl.ProbabilisticActor(linear(writes="param"), ["param"])
    return changed(td.ProbabilisticTensorDictSequential(linear(), actor), _requires_sample=False)


class Compiled(nn.Module):
    """Pickled as by the releases of torch that keep the wrapper's own attributes."""

    def __reduce__(self):
        return torch._dynamo.OptimizedModule, (), vars(self)


def compiled_with_a_hook():
    net = with_child(Compiled(), "_orig_mod", nn.Linear(5, 2))
    net.register_forward_hook(doubled)
    return wrap(net)


def with_child(module, name, child):
    module.add_module(name, child)
    return module


def agents(cls=rl.MultiAgentMLP, count=2, **settings):
    return wrap(changed(cls(5, 5, count, centralized=False, share_params=False), **settings))


def crowd():
    net = rl.MultiAgentMLP(1, 1, 1, centralized=False, share_params=False, depth=0, use_td_params=False)
    net.params = TensorDict(
        {"0": {"weight": torch.ones(1).expand(20_000, 1, 1)}, "1": {"weight": torch.ones(20_000, 1)}}
    )
    net._empty_net.append(nn.PReLU())
    return wrap(changed(net, n_agents=20_000))


def many_observations():
    halves = [wrap(nn.Identity(), [f"{half}{i}" for i in range(200)], half) for half in "ab"]
    return nn.Sequential(*halves, wrap(nn.Identity(), ["a", "b"]))


def projected(spec):
    return changed(rl.Actor(nn.Linear(5, 2), spec=data.Bounded(-1, 1, (2,)), safe=True), _spec=spec)


REFUSED = {
    # Which modules run
    "two-tasks": (two_tasks, "partial_tolerant=True, which module writes 'action'.*env="),
    "three-tasks": (lambda: two_tasks(linear("run")), "partial_tolerant"),
    "tolerant-of-a-dropped-key": (
        lambda: TensorDictSequential(
            linear(), envs.RenameTransform(["observation"], ["x"]), linear(), partial_tolerant=True
        ),
        "partial_tolerant",
    ),
    "tolerant-transforms": (missing_tolerated, "missing_tolerance"),
    "named-twice": (named_twice, "both 'block1' and 'block2'"),
    "sampled-again": (sampled_again, "sample 'action' is written before it too"),
    "whole-group": (
        lambda: TensorDictSequential(envs.ObservationNorm(0.0, 2.0, ["a"]), linear(("a", "b"))),
        "writes all of 'a' at once",
    ),
    "only-a-hidden-layer": (
        lambda: TensorDictSequential(linear(writes="h"), linear("h", "logits")),
        "no action",
    ),
    "hook-on-a-step": (
        lambda: changed(linear(), _forward_hooks={0: doubled}),
        "doubled on a TensorDictModule",
    ),
    "hook-on-a-compiled-module": (compiled_with_a_hook, "doubled on a Linear"),
    # Views
    "through-identity": (lambda: overwriting(wrap(nn.Identity(), "h", "skip"), "skip"), "overwrites 'skip'"),
    "through-a-copied-key": (
        lambda: overwriting(envs.RenameTransform(["h"], ["skip"], create_copy=True), "skip"),
        "overwrites 'skip'",
    ),
    "through-a-transform": (
        lambda: overwriting(envs.UnsqueezeTransform(-2, in_keys=["h"], out_keys=["skip"]), "skip"),
        "overwrites 'skip'",
    ),
    "through-a-distribution": (
        lambda: overwriting(td.ProbabilisticTensorDictModule({"param": "h"}, ["skip"]), "skip"),
        "overwrites 'skip'",
    ),
    "back-to-the-observation": (
        lambda: after(wrap(nn.Flatten(), writes="h"), wrap(nn.SiLU(True), "h", "x")),
        "overwrites 'observation'",
    ),
    "inside-a-model": (
        lambda: wrap(
            with_child(
                rl.models.models.DuelingMlpDQNet(2, mlp_kwargs_feature={"in_features": 5}),
                "advantage",
                nn.ReLU(True),
            )
        ),
        "advantage of a DuelingMlpDQNet starts with an in-place",
    ),
    # State
    "state-not-written-back": (lambda: lstm(states="ab"), "state keys of its own"),
    "state-dropped": (lambda: lstm().select_out_keys("action"), "dropped as by select_out_keys"),
    "state-overwritten": (lambda: lstm(linear("action", ("next", "h"))), "is overwritten"),
    "state-read-later": (lambda: lstm(linear("h"), states="hc"), "reads the state 'h'"),
    "state-read-earlier": (
        lambda: TensorDictSequential(linear("h", "observation"), lstm(states="hc")),
        "carries 'h'",
    ),
    "bidirectional": (
        lambda: with_child(lstm()[0], "lstm", nn.LSTM(5, 5, batch_first=True, bidirectional=True)),
        "bidirectional=True",
    ),
    "projected-state": (lambda: lstm(proj_size=2), "proj_size=2"),
    "other-cell": (lambda: with_child(lstm()[0], "lstm", nn.RNN(5, 5)), "RNN is not supported"),
    # Heads
    "positional-partial": (
        lambda: gaussian(functools.partial(rl.TanhNormal, 1.0)),
        "functools.partial is custom code",
    ),
    "bounds-as-text": (lambda: gaussian(rl.TanhNormal, low="none"), "low='none'"),
    "bounds-upside-down": (lambda: gaussian(rl.TanhNormal, low=2.0), "not below its upper"),
    "keywords-in-a-module": (
        lambda: sampled(rl.Delta, {"param": "x"}, distribution_kwargs=nn.ParameterDict()),
        "distribution_kwargs in a .*ParameterDict",
    ),
    "no-parameter": (lambda: sampled(rl.TruncatedNormal, {"loc": "x"}), "given no 'scale'"),
    "several-samples": (lambda: sampled(rl.Delta, {"param": "x"}, num_samples=2), "num_samples="),
    "old-beta": (
        lambda: sampled(
            distributions.Beta, {"concentration0": "x", "concentration1": "x"}, old=["_log_prob_keys"]
        ),
        "Beta is its mode",
    ),
    "probabilities-and-a-filler": (
        lambda: sampled(
            rl.MaskedCategorical, {"probs": "x", "mask": "m"}, distribution_kwargs={"neg_inf": -9}
        ),
        "both probs and neg_inf",
    ),
    "own-mask": (lambda: sampled(rl.MaskedCategorical, {"logits": "x", "mask": "x"}), "its own action mask"),
    "two-masks": (
        lambda: sampled(
            rl.MaskedCategorical,
            {"logits": "x", "mask": "m"},
            greedy(
                envs.DTypeCastTransform(torch.int64, torch.float32, ["option"]),
                space="categorical",
                action_mask_key="n",
            ),
            wrap(nn.Identity(), "option", "x"),
        ),
        "several action masks",
    ),
    "wide-ordinal": (
        lambda: sampled(rl.Ordinal, {"scores": "y"}, wrap(nn.Linear(5, 5000), "x", "y")),
        "more than 4096 actions",
    ),
    "log-probability": (
        lambda: TensorDictSequential(
            sampled(rl.Delta, {"param": "x"}, return_log_prob=True, log_prob_key="p"), linear("p")
        ),
        "log-probability 'p'",
    ),
    "binary-choice": (lambda: greedy(space="binary"), "action space 'binary'"),
    "own-choice": (lambda: greedy(action_func_mapping={"one_hot": doubled}), "doubled in a QValueModule"),
    "scores-read-again": (lambda: greedy(linear("action_value")), "after the action was chosen"),
    "index-read-again": (
        lambda: greedy(linear("option"), space="categorical"),
        "reads a discrete action, which",
    ),
    "one-hot-scaled": (lambda: greedy(envs.ObservationNorm(0.0, 2.0, ["option"])), "that is one-hot"),
    "too-many-choices": (
        lambda: TensorDictSequential(
            wrap(nn.Linear(1, 20_001), writes="action_value"),
            changed(rl.QValueModule("mult_one_hot"), var_nums=1),
        ),
        "more than 20,000 parts",
    ),
    "other-spec": (lambda: projected(data.Composite(action=data.Binary(2))), "onto a .*Binary"),
    "stacked-specs": (
        lambda: projected(torch.stack([data.Composite(action=data.Bounded(-1, 1, (n,))) for n in (2, 3)])),
        "onto a .*Stacked",
    ),
    "own-mapping": (
        lambda: on_images(nn.Flatten(), changed(NormalParamExtractor("exp"), scale_mapping=doubled)),
        "scale mapping .*doubled",
    ),
    # Layers
    "renormalised-embedding": (lambda: wrap(nn.Embedding(3, 2, max_norm=1.0)), "max_norm=1.0"),
    "pool-indices": (lambda: on_images(nn.MaxPool2d(2, return_indices=True)), "return_indices=True"),
    "adaptive-indices": (lambda: on_images(nn.AdaptiveMaxPool2d(1, True)), "return_indices=True"),
    "wide-padding": (
        lambda: on_images(nn.Conv2d(2, 2, 1, padding=9, padding_mode="circular")),
        "padding of 9",
    ),
    "other-gelu": (lambda: then(nn.GELU("quick")), "GELU with a setting that is not known: 'quick'"),
    "softmax-with-no-dim": (lambda: on_images(nn.Softmax()), "no stated dim"),
    "dim-past-the-end": (lambda: then(nn.Softmax(3)), "dim 3, but its input has only 1"),
    "other-channels": (lambda: then(nn.PReLU(3)), "3 channels do not fit"),
    "other-norm": (lambda: then(nn.LayerNorm(3)), r"LayerNorm: .* does not end in \[3\]"),
    "pair-into-a-layer": (lambda: on_images(nn.Flatten(), NormalParamExtractor(), nn.Tanh()), "is given 2"),
    "too-few-results": (lambda: wrap(nn.Linear(5, 2), writes=["action", "b"]), "1 tensors for 2 keys"),
    "agents-on-another-axis": (lambda: agents(agent_dim=-3), "agent_dim=-3"),
    "other-agents": (lambda: agents(n_agents=3), "not those of 3 agents"),
    "no-axis-for-agents": (lambda: then(nn.Flatten(), agents().module), "the first for 2 agents"),
    "nothing-to-join": (lambda: wrap(rl.MLP(5, 2), []), "policy's modules do not fit together"),
    "too-many-agents": (crowd, "20000 networks"),
    # Transforms
    "positive-join": (
        lambda: TensorDictSequential(linear(writes="x"), envs.CatTensors(["x"], "action", dim=1)),
        "positive dim 1",
    ),
    "join-of-everything": (lambda: after(envs.Compose(envs.CatTensors())), "CatTensors with no in_keys"),
    "join-of-scalars": (
        lambda: after(envs.CatTensors(["a"], unsqueeze_if_oor=True)),
        "unsqueeze_if_oor=True",
    ),
    "cast-to-half": (
        lambda: after_image(envs.DTypeCastTransform(torch.float32, torch.half)),
        "to torch.float16",
    ),
    "half-image": (lambda: after_image(envs.ToTensorImage(dtype=torch.half)), "dtype=torch.float16"),
    "other-filter": (lambda: after_image(resize(2, 2, "lanczos")), "interpolation 'lanczos'"),
    "huge-image": (lambda: after_image(resize(1 << 22, 1)), "cannot be resized"),
    "gray-vector": (
        lambda: TensorDictSequential(linear(), envs.GrayScale(["action"])),
        "an image of three axes",
    ),
    # Files
    "no-setting": (lambda: then(changed(nn.Flatten(), "start_dim")), "Flatten has no 'start_dim'"),
    "no-child": (lambda: with_child(lstm()[0], "lstm", None), "LSTMModule has no 'lstm'"),
    "not-a-key": (lambda: changed(linear(), _in_keys=[3]), "3 is not the key"),
    "too-many-keys": (lambda: linear([*map(str, range(300))]), "limit of 256 keys"),
    "too-many-observations": (many_observations, "limit of 256 observations"),
    "too-many-specs": (
        lambda: projected(changed(data.Composite(), _specs=dict.fromkeys(map(str, range(5000))))),
        "limit of 4,096 entries",
    ),
    # Classes and code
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
    "other-distribution": (lambda: gaussian(distributions.Laplace), "Laplace is not supported"),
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
        "method='__call__'",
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


@pytest.mark.slow
@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_its_cause(name, tmp_path):
    make, words = REFUSED[name]
    with pytest.raises(rebuild.RebuildError, match=f"(?s){words}") as refusal:
        extract(make(), tmp_path)
    assert "damaged" not in str(refusal.value) or name in ("no-setting", "no-child", "not-a-key")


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


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (agents, {"agents": 3}, "has 2 agents"),
        (
            lambda: TensorDictSequential(linear("a", "x"), linear("b", "y"), wrap(rl.MLP(10, 2), ["x", "y"])),
            {"obs_shape": (5,)},
            "--obs-shape does not apply",
        ),
        (lambda: wrap(rl.MLP(6, 2), ["a", "b", "c"]), {"obs_shape": (2,)}, "only one shape"),
        (
            lambda: TensorDictSequential(resize(2, 2), envs.ToTensorImage(), wrap(nn.Flatten(), "pixels")),
            {"obs_shape": (3, 4, 4)},
            "bilinear Resize of integers",
        ),
    ],
)
def test_a_refusal_that_takes_an_option(make, options, words, tmp_path):
    with pytest.raises(rebuild.RebuildError, match=words):
        extract(make(), tmp_path, **options)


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


@pytest.mark.parametrize(
    "pool",
    [nn.AdaptiveAvgPool2d(10**9 + 1), nn.AdaptiveMaxPool2d(10**9 + 1), nn.MaxPool2d(10**10, dilation=2)],
)
def test_a_huge_pool_is_refused_before_it_is_laid_out(pool, tmp_path):
    torch.save(wrap(pool), tmp_path / "policy.pt")
    with pytest.raises(rebuild.RebuildError, match="limit"):
        rebuild.extract(tmp_path / "policy.pt", obs_shape=(2, 8, 7))
