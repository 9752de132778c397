"""The table of saved attributes, against the libraries."""

import functools

import pytest
import torch
from tensordict import nn as td
from torch import nn
from torchrl import envs
from torchrl import modules as rl
from torchrl.data import Bounded, Categorical

import rebuild
from rebuild.live.torchrl.extract import inert
from rebuild.readers.common.torch_modules import read_module
from rebuild.readers.torchrl import attributes
from rebuild.symbolic_torch.modules import LAYERS
from tests.readers.torchrl.oracle import check, extract, random, resize, wrap

KEYS = {"in_keys": ["observation"]}


def layer_with_twos(name):
    return getattr(nn, name)(*(2 for default in LAYERS[name].parameters.values() if default is ...))


def one_of_each():
    net, spec = wrap(nn.Linear(2, 2), writes="param"), Bounded(-1, 1, (2,))
    actor, critic = rl.ProbabilisticActor(net, ["param"]), rl.ValueOperator(nn.Linear(2, 1), ["action"])
    sampler = td.ProbabilisticTensorDictModule(["param"], ["action"])
    agents = {"n_agents": 2, "centralized": False, "share_params": True}
    noisy = rl.NoisyLazyLinear(2)
    noisy(torch.ones(2))
    return [
        *map(layer_with_twos, LAYERS.keys() - {"TransformerEncoder", "Unflatten"}),
        nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 2, batch_first=True), 1),
        *(cls(2, 2) for cls in (rl.NoisyLinear, rl.MLP)),
        *(cls(net, actor, critic) for cls in (rl.ActorValueOperator, rl.ActorCriticOperator)),
        rl.EGreedyModule(spec), rl.AdditiveGaussianModule(spec), rl.OrnsteinUhlenbeckProcessModule(spec),
        *(cls(2, 2, in_key="a", out_key="b") for cls in (rl.LSTMModule, rl.GRUModule)),
        rl.LSTMModule(2, 2, in_key="a", out_key="b", python_based=True),
        nn.Unflatten(1, (2, 2)), rl.BatchRenorm1d(2), noisy,
        rl.ConsistentDropoutModule(0.1, "a"),
        rl.ActorCriticWrapper(actor, critic), rl.SafeSequential(rl.Actor(nn.Tanh())), rl.TanhModule(["a"]),
        rl.SafeModule(nn.Tanh(), ["a"], ["b"]), td.ProbabilisticTensorDictSequential(net, sampler),
        rl.SafeProbabilisticTensorDictSequential(net, sampler),
        rl.QValueActor(nn.Tanh(), spec=Categorical(2)),
        rl.DistributionalQValueActor(nn.Tanh(), torch.arange(3.0), spec=Categorical(2)),
        rl.ConvNet(2, squeeze_output=True), rl.DuelingCnnDQNet(2), rl.models.models.DuelingMlpDQNet(2),
        rl.SqueezeLayer(), rl.MultiAgentMLP(2, 2, **agents), rl.MultiAgentConvNet(in_features=2, **agents),
        td.NormalParamExtractor(), td.AddStateIndependentNormalScale(2),
        envs.Compose(envs.GrayScale(), envs.ToTensorImage(), resize(2, 2), envs.FlattenObservation(-2, -1)),
        envs.ObservationNorm(0.0, 1.0, **KEYS), envs.ClipTransform(low=0, **KEYS), envs.CatTensors(**KEYS),
        envs.UnsqueezeTransform(-1, **KEYS), envs.SqueezeTransform(-1, **KEYS), envs.DoubleToFloat(**KEYS),
        envs.PermuteTransform((-1, -2), **KEYS), envs.DTypeCastTransform(torch.uint8, torch.float32),
        envs.RenameTransform(["a"], ["b"]),
    ]  # fmt: skip


def test_the_table_lists_all_that_the_libraries_save():
    parts = [part for part in read_module(inert(nn.ModuleList(one_of_each()))).walk() if part.kind]
    never_called = ("Lazy", "_OrnsteinUhlenbeckProcess", "TensorDictParams")
    parts = [part for part in parts if not part.name.startswith(never_called)]
    assert [f"{part.name}.{name}" for part in parts for name in attributes.unknown(part)] == []
    older = {
        "NormalParamWrapper",
        "EGreedyWrapper",
        "AdditiveGaussianWrapper",
        "OrnsteinUhlenbeckProcessWrapper",
    }
    if rl.NoisyLazyLinear.cls_to_become:  # In TorchRL 0.15 it turns into a NoisyLinear at its first call.
        older.add("NoisyLazyLinear")
    assert set(attributes._OF_CLASS) - {part.name for part in parts} == older


def test_attributes_of_the_user_are_read_past_and_named(tmp_path):
    policy = wrap(rl.MLP(5, 2, num_cells=[4]))
    assert not check(policy, tmp_path, random(5)).notes
    policy.run_name, policy.module.init_fn, policy.module[0].frozen = "best", nn.init.zeros_, None
    policy.register_buffer("steps", torch.tensor(3))
    assert "ignores, MLP.init_fn, TensorDictModule.run_name." in check(policy, tmp_path, random(5)).notes[0]


def test_a_setting_from_the_constructor_of_another_release_is_refused(tmp_path):
    layer = nn.Linear(5, 2)
    layer.gain = 2.0
    vars(layer)["out_features"] = vars(layer).pop("out_features")
    with pytest.raises(rebuild.UnsupportedError, match=r"Linear with gain=2\.0"):
        extract(wrap(layer), tmp_path)


@pytest.mark.parametrize("method", attributes._METHODS)
def test_a_replaced_method_is_refused(method, tmp_path):
    policy = wrap(nn.Linear(5, 2))
    setattr(policy, method, functools.partial(torch.mul, other=2))
    with pytest.raises(rebuild.UnsupportedError, match=f"replaced {method} method"):
        extract(policy, tmp_path)
