"""Settings that change which modules run, or what they compute."""

import functools

import pytest
import torch
from tensordict import nn as td
from tensordict.nn import TensorDictSequential as Sequence
from tensordict.nn.distributions import truncated_normal
from torch import distributions, nn
from torchrl import envs
from torchrl import modules as rl
from torchrl.data import Categorical, Composite

import rebuild
from tests.readers.torchrl.oracle import ROWS, act, assert_same, check, disturb, extract, random, wrap


def linear(reads="observation", writes="action", sizes=(5, 5)):
    return wrap(nn.Linear(*sizes), reads, writes)


def gaussian(cls, **settings):
    """Its scale has a layer and an observation of its own, and is large enough to be well conditioned."""
    scale = nn.Sequential(nn.Linear(5, 2), nn.Hardtanh(1.0, 3.0))
    net = Sequence(linear(writes="loc", sizes=(5, 2)), wrap(scale, writes="scale"))
    return rl.ProbabilisticActor(net, ["loc", "scale"], distribution_class=cls, distribution_kwargs=settings)


DISTRIBUTIONS = {
    "truncated": lambda: gaussian(rl.TruncatedNormal),
    "truncated-bounds": lambda: gaussian(
        rl.TruncatedNormal, low=torch.tensor([-2.0, 0.0]), high=torch.tensor([0.5, 3.0]),
        tanh_loc=True, upscale=2.0,
    ),
    "truncated-one-side": lambda: gaussian(rl.TruncatedNormal, low=0.0, high=float("inf")),
    "truncated-far-outside": lambda: gaussian(rl.TruncatedNormal, low=40.0, high=41.0),
    "truncated-of-tensordict": lambda: gaussian(truncated_normal.TruncatedNormal, a=-1.0, b=2.0),
    "partial": lambda: gaussian(functools.partial(rl.TanhNormal, low=-3.0, high=0.5, scale=1.0), high=2.0),
    "beta": lambda: rl.ProbabilisticActor(
        Sequence(*(wrap(nn.Sequential(nn.Linear(5, 2), nn.Softplus()), writes=key) for key in "ab")),
        {"concentration0": "b", "concentration1": "a"},
        distribution_class=distributions.Beta,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_distribution(name, tmp_path):
    check(DISTRIBUTIONS[name](), tmp_path, random(5))


def test_a_truncated_normal_takes_what_its_scale_reads(tmp_path):
    policy = gaussian(rl.TruncatedNormal)
    policy.module[0].module[1].in_keys = ["noise"]
    entries = {"observation": random(5), "noise": random(5, seed=2)}
    got, _ = extract(disturb(policy), tmp_path).predict({key: x.numpy() for key, x in entries.items()})
    assert_same(got, act(policy, entries)["action"])


def named_twice():
    head = linear("hidden")
    return Sequence({"body": linear(writes="hidden"), "head": head, "again": head})


def scored(**settings):
    latent = td.ProbabilisticTensorDictModule({"param": "mean"}, ["z"], distribution_class=rl.TanhDelta)
    score = td.ProbabilisticTensorDictModule({"param": "z"}, ["action"])
    return td.ProbabilisticTensorDictSequential(linear(writes="mean"), latent, linear("z"), score, **settings)


def changed(module, **settings):
    vars(module).update(settings)
    return module


def lazy_noisy():
    net = rl.MLP(None, 2, num_cells=[4], layer_class=rl.NoisyLinear)
    net(random(5))
    return wrap(net)


def on_images(layer):
    return wrap(nn.Sequential(nn.Linear(5, 18), nn.Unflatten(1, torch.Size([2, 3, 3])), layer, nn.Flatten()))


POLICIES = {
    "tolerant-of-a-missing-critic": lambda: Sequence(
        linear(writes="hidden"), linear("hidden", "hidden"), linear("hidden"),
        *(linear(key, "state_value") for key in "ab"), partial_tolerant=True,
    ),
    "repeated-in-a-list": lambda: Sequence(linear(), *[linear("action")] * 2),
    "repeated-to-no-effect": named_twice,
    "latent-then-scored": lambda: scored(return_composite=False),
    "in-place-on-a-copy": lambda: Sequence(
        envs.ObservationNorm(1.0, 2.0, ["observation"], ["copy"]),
        wrap(nn.Sequential(nn.ReLU(True), nn.Linear(5, 5)), "copy", "hidden"),
        wrap(rl.MLP(10, 2), ["observation", "hidden"]),
    ),
    "lazy-noisy": lazy_noisy,
    "tracking-switched-off": lambda: on_images(
        changed(nn.InstanceNorm2d(2, track_running_stats=True), track_running_stats=False)
    ),
    "padding-changed-later": lambda: on_images(
        changed(nn.Conv2d(2, 2, 2, padding=(1, 2), padding_mode="reflect"), padding=(0, 0))
    ),
    "pooled-to-a-size": lambda: on_images(nn.AdaptiveAvgPool2d(torch.Size([2, 1]))),
    "cast-that-never-ran": lambda: Sequence(envs.Compose(envs.DoubleToFloat(["observation"])), linear()),
    "least-scale-as-a-tensor": lambda: wrap(
        nn.Sequential(nn.Linear(5, 4), td.NormalParamExtractor(scale_lb=torch.tensor(0.9))),
        writes=["_", "action"],
    ),
    "stacked-specs": lambda: Sequence(
        linear(writes="action_value"),
        changed(
            rl.QValueModule("categorical"), _spec=torch.stack([Composite(a=Categorical(n)) for n in (2, 3)])
        ),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy(name, tmp_path):
    check(POLICIES[name](), tmp_path, random(5))


OTHER_KEYS = {
    "renamed": lambda: Sequence(linear(), envs.RenameTransform(["action"], ["raw"]), linear("raw", "torque")),
    "selected": lambda: Sequence(linear(), linear("action", "torque"), selected_out_keys=["torque"]),
    "before-a-value": lambda: Sequence(linear(writes="torque"), linear(writes="state_value")),
    "in-a-renamed-group": lambda: Sequence(
        linear(writes=("a", "x")), envs.RenameTransform(["a"], ["b"]), linear(("b", "x"), "torque")
    ),
}


@pytest.mark.parametrize("name", OTHER_KEYS)
def test_the_action_is_among_what_the_policy_gives(name, tmp_path):
    check(OTHER_KEYS[name](), tmp_path, random(5), action="torque")


def test_one_of_several_results_is_not_guessed_to_be_the_action(tmp_path):
    policy = Sequence(linear(writes="torque"), linear(writes="estimate"))
    with pytest.raises(rebuild.OptionError, match=r"(?s)could as well be 'torque'.*select_out_keys"):
        check(policy, tmp_path, random(5), action="estimate")
    check(policy, tmp_path, random(5), action="estimate", accept="output")
    check(policy.select_out_keys("torque"), tmp_path, random(5), action="torque")


@pytest.mark.parametrize(("cls", "states"), [(rl.LSTMModule, ["h", "c"]), (rl.GRUModule, ["h"])])
@pytest.mark.parametrize("is_recurrent_mode", [False, True])
def test_state_under_its_own_keys_as_in_the_export_tutorial(cls, states, is_recurrent_mode, tmp_path):
    keys = {"in_keys": ["observation", *states], "out_keys": ["features", *states]}
    rnn = cls(5, 6, 2, default_recurrent_mode=is_recurrent_mode, **keys).make_python_based()
    policy = Sequence(rnn, linear("features", sizes=(6, 2))).select_out_keys("action", *states)
    rebuilt, state, carried = extract(disturb(policy), tmp_path), None, {}
    assert any("recurrent mode" in note for note in rebuilt.notes) == is_recurrent_mode
    for step in range(4):
        obs, starts = random(5, seed=step), torch.full((ROWS, 1), step == 0)
        with rl.set_recurrent_mode(False):
            result = act(policy, {**carried, "observation": obs, "is_init": starts})
        action, state = rebuilt.predict(obs.numpy(), state)
        assert_same(action, result["action"])
        carried = {key: result[key] for key in states}
