"""`verify --against` for TorchRL modules and BenchMARL experiments."""

from pathlib import Path

import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torchrl.data import OneHot
from torchrl.envs import ObservationNorm
from torchrl.modules import MLP, GRUModule, ProbabilisticActor, QValueModule, TanhNormal

import rebuild
from tests.readers.benchmarl import oracle
from tests.readers.benchmarl.toy import BOUNDS, Toy

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).with_name("fixtures")
AGAINST = ("--against", "policy.pt", "--trust-code")


def mlp(inputs, outputs):
    return MLP(inputs, outputs, num_cells=[8])


def squashed():
    """It samples, unless it is told not to."""
    net = TensorDictModule(
        torch.nn.Sequential(mlp(4, 4), NormalParamExtractor()), ["observation"], ["loc", "scale"]
    )
    bounds = {"low": torch.tensor([-1.0, 0.0]), "high": torch.tensor([2.0, 0.5])}
    return ProbabilisticActor(
        net,
        ["loc", "scale"],
        distribution_class=TanhNormal,
        distribution_kwargs=bounds,
        default_interaction_type="random",
    )


def recurrent():
    cell = GRUModule(4, 6, in_key="observation", out_key="features")
    return TensorDictSequential(cell, TensorDictModule(mlp(6, 2), ["features"], ["action"]))


def masked_one_hot():
    """Its two entries have the same shape, so only their names tell them apart."""
    keys = [("observation", "speed"), ("observation", "goal")]
    return TensorDictSequential(
        TensorDictModule(torch.nn.Linear(3, 3), keys[:1], ["a"]),
        TensorDictModule(torch.nn.Linear(3, 3), keys[1:], ["b"]),
        TensorDictModule(mlp(6, 4), ["a", "b"], ["action_value"]),
        QValueModule(spec=OneHot(4), action_mask_key="action_mask"),
    )


def oddly_named_mask():
    net = TensorDictModule(mlp(3, 4), ["observation"], ["action_value"])
    return TensorDictSequential(net, QValueModule("categorical", action_mask_key="allowed"))


def two_groups_in_float64():
    groups = [TensorDictModule(mlp(3, 2), [(name, "observation")], [(name, "action")]) for name in "ab"]
    return TensorDictSequential(*groups).double()


def state_under_its_own_key():
    cell = GRUModule(
        4, 6, in_keys=["observation", "h"], out_keys=["features", "h"], default_recurrent_mode=True
    )
    return TensorDictSequential(cell, TensorDictModule(mlp(6, 2), ["features"], ["action"]))


def control_then_value():
    keys = ("control", "state_value")
    return TensorDictSequential(*(TensorDictModule(mlp(3, 1), ["observation"], [key]) for key in keys))


def plain_cnn():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3), torch.nn.Flatten(-3), torch.nn.Linear(40, 2))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (squashed, {}),
        (recurrent, {}),
        (state_under_its_own_key, {}),
        (control_then_value, {}),
        (masked_one_hot, {}),
        (oddly_named_mask, {}),
        (two_groups_in_float64, {"group": "a"}),
        (plain_cnn, {"obs_shape": (3, 6, 7), "channels_last": True}),
    ],
)
def test_agrees_with_torchrl_until_a_weight_changes(verify, make, options):
    against = [*AGAINST, *(["--group", options["group"]] if "group" in options else [])]
    torch.manual_seed(0)
    module = make()
    for parameter in module.parameters():
        parameter.data.normal_(std=0.5)
    torch.save(module, "policy.pt")
    rebuild.extract("policy.pt", **options).save("bundle")
    status, report, err = verify("bundle", *against)
    assert (status, err) == (0, "") and "torchrl" in report["reference_description"]

    next(module.parameters()).data[0, 0] += 0.5
    torch.save(module, "policy.pt")
    assert verify("bundle", *against)[1]["verdict"] == "mismatch"


def test_a_module_with_other_inputs_is_named(verify):
    torch.save(masked_one_hot(), "policy.pt")
    rebuild.extract("policy.pt").save("bundle")
    torch.save(squashed(), "policy.pt")
    status, _, err = verify("bundle", *AGAINST)
    assert status == 1 and "reads ['observation']" in err


class Positive(torch.nn.Module):
    def forward(self, scores):
        """It marks the best, and then any other after it that is positive."""
        return (torch.arange(4) >= scores.argmax(-1, keepdim=True)) & (
            (scores > 0) | (scores == scores.amax(-1, True))
        )


def test_a_multi_binary_action_is_not_taken_for_an_index(verify):
    torch.manual_seed(0)
    net = TensorDictModule(mlp(3, 4), ["observation"], ["action_value"])
    torch.save(TensorDictSequential(net, QValueModule(spec=OneHot(4))), "policy.pt")
    rebuild.extract("policy.pt").save("bundle")
    torch.save(
        TensorDictSequential(net, TensorDictModule(Positive(), ["action_value"], ["action"])), "policy.pt"
    )
    assert verify("bundle", *AGAINST)[1]["verdict"] == "mismatch"


class Normalised(Toy):
    def get_env_transforms(self, env):
        return [ObservationNorm(torch.arange(6.0), 0.5, in_keys=[("team", "observation")])]


@pytest.mark.parametrize("masked", [False, True])
def test_a_tasks_transforms_are_applied_whether_or_not_the_bundle_has_them(verify, tmp_path, masked):
    name = "iql" if masked else "ippo"
    experiment = oracle.train(tmp_path, Normalised(masked=masked), oracle.algorithm(name), oracle.mlp())
    checkpoint = oracle.checkpoint_of(experiment)
    rebuild.extract(experiment).save("bundle")
    status, report, _ = verify("bundle", "--against", checkpoint, "--trust-code")
    assert status == 0 and "ObservationNorm" in report["reference_description"]

    rebuild.extract(checkpoint, **{} if masked else BOUNDS).save("bundle")
    status, report, _ = verify("bundle", "--against", checkpoint, "--trust-code")
    assert report["verdict"] == "mismatch" and any("task's transforms" in note for note in report["notes"])


def test_agrees_with_a_recurrent_benchmarl_policy(verify):
    checkpoint = FIXTURES / "gru/checkpoints/checkpoint_24.pt"
    rebuild.extract(checkpoint).save("bundle")
    status, report, _ = verify("bundle", "--against", checkpoint, "--trust-code")
    assert status == 0 and "benchmarl" in report["reference_description"]


def test_finds_the_group_that_the_bundle_came_from(verify):
    checkpoint = FIXTURES / "two_groups/checkpoints/checkpoint_24.pt"
    rebuild.extract(checkpoint, group="listener").save("bundle")
    status, report, _ = verify("bundle", "--against", checkpoint, "--trust-code")
    assert status == 0 and "'listener'" in report["reference_description"]
    status, _, err = verify("bundle", "--against", checkpoint, "--trust-code", "--group", "nobody")
    assert status == 1 and "speaker, listener" in err
