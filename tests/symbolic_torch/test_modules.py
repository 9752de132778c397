"""The table of `torch.nn` classes against their constructors, and the layers that a pickle cannot settle."""

import inspect

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.nn import functional as F

import rebuild
from rebuild.symbolic_torch.modules import LAYERS
from tests.readers.torchrl.oracle import check, extract, random, wrap

# Private, deprecated, or only where the tensors lie.
NOT_LISTED = {"device", "dtype", "_weight", "_freeze", "args", "kwargs", "min_value", "max_value"}


@pytest.mark.parametrize("name", LAYERS)
def test_a_row_has_the_parameters_and_defaults_of_its_constructor(name):
    theirs = inspect.signature(getattr(nn, name)).parameters.values()
    defaults = {own.name: ... if own.default is own.empty else own.default for own in theirs}
    expected = [
        (key, "relu" if value is F.relu else value)
        for key, value in defaults.items()
        if key not in NOT_LISTED
    ]
    assert list(LAYERS[name].parameters.items()) == expected


def encoder(**settings):
    return nn.TransformerEncoderLayer(6, 2, 8, **{"batch_first": True} | settings)


def changed(module, **attributes):
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def hooked(module):
    module.linear1.register_forward_hook(print)
    return module


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda: encoder(batch_first=False), "batch_first=False, so that it attends across the batch"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(24, 6), encoder()), "a batch of sequences"),
        (lambda: encoder(activation=nn.GELU("tanh")), "its own GELU in training, but a plain GELU"),
        (lambda: changed(encoder(), activation=F.gelu), "its own GELU in training, but a plain ReLU"),
        (lambda: encoder(activation=torch.sin), "the activation"),
        (lambda: encoder(activation=nn.Softmax(0)), "the activation .*Softmax"),
        (lambda: changed(encoder(), norm1=nn.GroupNorm(1, 4)), "the norm1 .*GroupNorm"),
        (lambda: hooked(encoder()), "hook .* on a Linear"),
        (lambda: changed(encoder(), self_attn=nn.MultiheadAttention(6, 2, add_bias_kv=True)), "add_bias_kv"),
        (lambda: nn.MultiheadAttention(6, 2, batch_first=True), "takes 3 of the policy's tensors"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Upsample(3)), "no axis to resize"),
        (lambda: nn.Sequential(nn.Flatten(), nn.ZeroPad2d((0, 0, 1, -1))), "would pad the batch"),
        (lambda: nn.PixelUnshuffle(2), "is no image"),
        (lambda: nn.Sequential(nn.Linear(6, 2), nn.Upsample(41, mode="nearest-exact")), "kernels differ"),
        (lambda: nn.Upsample(scale_factor=1.1), "Upsample with a scale_factor that gives no whole size"),
    ],
)
def test_a_pickled_layer_is_refused_with_its_cause(make, words, tmp_path):
    with pytest.raises(rebuild.RebuildError, match=words):
        extract(wrap(make()), tmp_path, obs_shape=(4, 6))


def test_an_encoder_acts_as_in_training_once_its_fused_kernel_is_off(tmp_path):
    layer = changed(encoder(activation=nn.GELU("tanh")), activation_relu_or_gelu=0)
    check(wrap(layer), tmp_path, random(4, 6), obs_shape=(4, 6))


@pytest.mark.parametrize("activation", [F.silu, torch.tanh])
def test_an_encoder_with_other_parts(activation, tmp_path):
    layer = changed(encoder(bias=False, activation=activation), dropout1=nn.Identity())
    network = nn.TransformerEncoder(layer, 2, nn.RMSNorm(6, 0.1), enable_nested_tensor=False)
    check(wrap(network), tmp_path, random(4, 6), obs_shape=(4, 6))


@pytest.mark.parametrize("writes", [["action", "shares"], ["mixed", "action"]])
def test_attention_between_entries_of_other_widths(writes, tmp_path):
    heads = nn.MultiheadAttention(6, 3, kdim=2, vdim=5, batch_first=True)
    policy = TensorDictSequential(
        wrap(nn.Linear(6, 2), writes="keys"),
        wrap(nn.Linear(6, 5), writes="values"),
        TensorDictModule(heads, ["observation", "keys", "values"], writes),
    )
    check(policy, tmp_path, random(4, 6), obs_shape=(4, 6))
