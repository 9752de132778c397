import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import (
    AddStateIndependentNormalScale,
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictParams,
    TensorDictSequential,
)
from torch import distributions, nn
from torchrl import modules as rl
from torchrl.data import Bounded, Categorical, MultiOneHot, OneHot

from tests.readers.torchrl.oracle import act, assert_same, check, disturb, extract, random, wrap

LOW, HIGH = torch.tensor([-2.0, 0.0, 0.5]), torch.tensor([1.0, 1.0, 4.0])
BOUNDS = {"low": LOW, "high": HIGH}


def mlp(out):
    return rl.MLP(5, out, num_cells=[8])


def actor(net, keys, distribution, settings=None, **more):
    return rl.ProbabilisticActor(
        wrap(net, writes=keys), keys, distribution_class=distribution, distribution_kwargs=settings, **more
    )


def gaussian(distribution, settings=None, **more):
    return actor(
        nn.Sequential(mlp(6), NormalParamExtractor()), ["loc", "scale"], distribution, settings, **more
    )


CONTINUOUS = {
    "tanh-normal": lambda: gaussian(rl.TanhNormal, default_interaction_type="random", return_log_prob=True),
    "tanh-normal-bounds": lambda: gaussian(rl.TanhNormal, BOUNDS | {"safe_tanh": False}),
    "tanh-normal-numbers": lambda: gaussian(rl.TanhNormal, {"low": 0, "high": 2.5}),
    "tanh-loc": lambda: gaussian(rl.TanhNormal, BOUNDS | {"tanh_loc": True, "upscale": 1.5}),
    "batched-bounds": lambda: gaussian(rl.TanhNormal, {"low": LOW.expand(24, 3), "high": HIGH.expand(24, 3)}),
    "numpy-false": lambda: gaussian(rl.TanhNormal, BOUNDS | {"tanh_loc": np.False_}),
    "tensordict": lambda: gaussian(rl.TanhNormal, TensorDict(BOUNDS | {"tanh_loc": False})),
    "tensordict-params": lambda: gaussian(
        rl.TanhNormal, TensorDictParams(TensorDict(BOUNDS), no_convert=True)
    ),
    "fixed-scale": lambda: actor(mlp(3), ["loc"], rl.TanhNormal, BOUNDS | {"scale": 0.5}),
    "independent-ignores-tanh-loc": lambda: gaussian(
        rl.IndependentNormal, {"tanh_loc": True, "upscale": 0.5}
    ),
    "normal-made-safe": lambda: gaussian(distributions.Normal, spec=Bounded(LOW, HIGH), safe=True),
    "normal-with-a-spec-only": lambda: gaussian(distributions.Normal, spec=Bounded(LOW, HIGH)),
    "tanh-delta": lambda: actor(mlp(3), ["param"], rl.TanhDelta, BOUNDS),
    "delta": lambda: actor(mlp(3), ["param"], rl.Delta),
    "default-distribution": lambda: rl.ProbabilisticActor(wrap(mlp(3), writes="param"), ["param"]),
    "bernoulli": lambda: actor(mlp(3), ["logits"], distributions.Bernoulli),
    "safe-actor": lambda: rl.Actor(mlp(3), spec=Bounded(LOW, HIGH), safe=True),
    "tanh-module": lambda: TensorDictSequential(
        wrap(mlp(3)), rl.TanhModule(["action"], clamp=True, **BOUNDS)
    ),
    "noise-that-clips": lambda: TensorDictSequential(
        wrap(mlp(3)), rl.AdditiveGaussianModule(Bounded(LOW, HIGH), safe=True)
    ),
    "noise": lambda: TensorDictSequential(wrap(mlp(3)), rl.AdditiveGaussianModule(Bounded(LOW, HIGH))),
    "ornstein-uhlenbeck": lambda: TensorDictSequential(
        wrap(mlp(3)), rl.OrnsteinUhlenbeckProcessModule(Bounded(LOW, HIGH))
    ),
    "sample-already-written": lambda: ProbabilisticTensorDictSequential(
        wrap(mlp(3), writes="param"),
        wrap(mlp(3)),
        ProbabilisticTensorDictModule(["param"], ["action"], distribution_class=rl.TanhDelta),
    ),
}
INDICES = {
    "categorical": lambda: actor(
        mlp(4), ["logits"], distributions.Categorical, spec=Categorical(4), safe=True
    ),
    "probs": lambda: actor(nn.Sequential(mlp(4), nn.Softmax(-1)), ["probs"], distributions.Categorical),
    "several": lambda: actor(mlp((2, 4)), ["logits"], distributions.Categorical),
    "ordinal": lambda: actor(mlp(6), ["scores"], rl.Ordinal),
    "q-value": lambda: TensorDictSequential(
        rl.QValueActor(mlp(4), spec=Categorical(4)), rl.EGreedyModule(Categorical(4))
    ),
    "distributional": lambda: rl.DistributionalQValueActor(
        mlp((7, 4)), torch.linspace(-3, 5, 7), spec=Categorical(4)
    ),
}
ONE_HOT = {
    "torchrl": lambda: actor(mlp(4), ["logits"], rl.OneHotCategorical),
    "torch": lambda: actor(mlp(4), ["logits"], distributions.OneHotCategorical),
    "ordinal": lambda: actor(mlp(6), ["scores"], rl.OneHotOrdinal),
    "q-value": lambda: rl.QValueActor(mlp(4), spec=OneHot(4), safe=True),
    "distributional": lambda: rl.DistributionalQValueActor(mlp((7, 4)), torch.arange(7.0), spec=OneHot(4)),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_a_continuous_action(name, tmp_path):
    check(CONTINUOUS[name](), tmp_path, 3 * random(5))


@pytest.mark.parametrize("name", INDICES)
def test_a_discrete_action(name, tmp_path):
    check(INDICES[name](), tmp_path, 3 * random(5))


@pytest.mark.parametrize("name", ONE_HOT)
def test_a_one_hot_action_is_given_as_its_index(name, tmp_path):
    rebuilt = check(ONE_HOT[name](), tmp_path, 3 * random(5), one_hot=True)
    assert "the index of the one-hot action" in rebuilt.describe()["built_in"]


def test_several_one_hot_actions_are_given_as_indices(tmp_path):
    choose = rl.QValueModule(spec=MultiOneHot([2, 3]), var_nums=[2, 3])
    policy = disturb(TensorDictSequential(wrap(mlp(5), writes="action_value"), choose))
    parts = act(policy, {"observation": random(5)})["action"].split([2, 3], -1)
    expected = torch.stack([part.argmax(-1) for part in parts], -1)
    assert_same(extract(policy, tmp_path).predict(random(5).numpy())[0], expected)


@pytest.mark.parametrize(
    ("distribution", "parameter", "settings"),
    [
        (rl.MaskedCategorical, "logits", None),
        (rl.MaskedCategorical, "logits", {"neg_inf": -0.5}),
        (rl.MaskedCategorical, "probs", None),
        (rl.MaskedOneHotCategorical, "logits", None),
        (None, "action_value", None),
    ],
)
def test_a_mask_is_heeded_and_the_scores_are_unmasked(distribution, parameter, settings, tmp_path):
    net = wrap(
        nn.Sequential(mlp(4), nn.Softmax(-1) if parameter == "probs" else nn.Identity()), writes=parameter
    )
    if distribution is None:
        policy = rl.QValueActor(net, spec=Categorical(4), action_mask_key="allowed")
    else:
        keys = {parameter: parameter, "mask": "allowed"}
        policy = rl.ProbabilisticActor(
            net, keys, distribution_class=distribution, distribution_kwargs=settings
        )
    obs, mask = random(5), (random(4, seed=2) > 0.3) | (torch.arange(4) == torch.arange(24)[:, None] % 4)
    rebuilt = extract(disturb(policy), tmp_path, outputs="action,scores")
    got, action = (
        rebuilt.run(obs.numpy(), action_masks=mask.numpy()),
        act(policy, {"observation": obs, "allowed": mask})["action"],
    )
    assert_same(got["action"], action.argmax(-1) if action.ndim == 2 else action)
    scores = act(net, {"observation": obs})[parameter]
    assert_same(got["scores"], scores.log() if parameter == "probs" else scores)
    assert (got["action"] != got["scores"].argmax(-1)).any()


@pytest.mark.parametrize("is_learned_apart", [False, True])
@pytest.mark.parametrize(
    "mapping", ["biased_softplus_1.0", "biased_softplus_0.3_0.1", "exp", "softplus", "expln", "relu"]
)
def test_the_mean_and_log_std(mapping, is_learned_apart, tmp_path):
    if is_learned_apart:
        net = nn.Sequential(mlp(3), AddStateIndependentNormalScale(3, scale_mapping=mapping, init_value=0.3))
    else:
        net = nn.Sequential(mlp(6), NormalParamExtractor(mapping, scale_lb=0.05))
    policy = disturb(actor(net, ["loc", "scale"], rl.TanhNormal))
    got = extract(policy, tmp_path, outputs="mean,log_std").run(random(5).numpy())
    expected = act(policy, {"observation": random(5)})
    assert_same(got["mean"], expected["loc"])
    assert_same(got["log_std"], expected["scale"].log())


def test_the_action_space_holds_the_bounds(tmp_path):
    space = extract(gaussian(rl.TanhNormal, BOUNDS), tmp_path).describe()["outputs"][0]["space"]
    np.testing.assert_array_equal([space["low"], space["high"]], [LOW, HIGH])
