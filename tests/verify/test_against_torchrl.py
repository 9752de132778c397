"""`verify --against` for TorchRL modules."""

import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torchrl.data import OneHot
from torchrl.modules import MLP, GRUModule, ProbabilisticActor, QValueModule, TanhNormal

import rebuild

pytestmark = pytest.mark.slow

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
