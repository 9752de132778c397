import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torch import nn
from torchrl import modules as rl
from torchrl.modules.models.models import DuelingMlpDQNet

from tests.readers.torchrl.oracle import act, assert_same, check, disturb, extract, random, wrap


def chain(*layers):
    return lambda: nn.Sequential(*(layer if isinstance(layer, nn.Module) else layer() for layer in layers))


VECTOR_NETS = {
    "mlp": lambda: rl.MLP(5, 3, num_cells=[8, 7], activation_class=nn.ELU, activation_kwargs={"alpha": 0.4}),
    "mlp-last-activated": lambda: rl.MLP(
        5, 3, num_cells=[8], activate_last_layer=True, bias_last_layer=False
    ),
    "mlp-reshaped": lambda: rl.MLP(5, (2, 3), num_cells=[8]),
    "mlp-lazy": lambda: rl.MLP(None, 3, num_cells=[8], dropout=0.5),
    "mlp-layer-norm": lambda: rl.MLP(
        5, 3, num_cells=[8], norm_class=nn.LayerNorm, norm_kwargs={"normalized_shape": 8, "eps": 0.1}
    ),
    "mlp-noisy": lambda: rl.MLP(5, 3, num_cells=[8], layer_class=rl.NoisyLinear),
    "dueling": lambda: DuelingMlpDQNet(3, mlp_kwargs_feature={"num_cells": [8], "out_features": 6}),
    "ddpg": lambda: rl.DdpgMlpActor(3, mlp_net_kwargs={"num_cells": [8, 8]}),
    "norm-first": chain(nn.BatchNorm1d(5), nn.LayerNorm(5, bias=False), nn.Linear(5, 3)),
    "renorm": chain(nn.Linear(5, 6), rl.BatchRenorm1d(6), nn.PReLU(6), nn.RMSNorm(6), nn.GLU()),
    "groups": chain(nn.Linear(5, 12), nn.GroupNorm(3, 12), nn.Softmax(1)),
    "unflatten": chain(nn.Linear(5, 12), nn.Unflatten(1, (3, 4)), nn.LayerNorm((3, 4)), nn.LogSoftmax(1)),
    "conv1d": chain(
        nn.Linear(5, 18), nn.Unflatten(-1, (2, 9)), nn.Conv1d(2, 3, 3, stride=2, padding=1), nn.BatchNorm1d(3)
    ),
}
IMAGE_NETS = {
    "convnet": lambda: rl.ConvNet(
        num_cells=[4, 5], kernel_sizes=[3, (2, 3)], strides=[2, 1], paddings=[1, 0]
    ),
    "convnet-norm": lambda: rl.ConvNet(
        num_cells=[4], norm_class=nn.BatchNorm2d, norm_kwargs={"num_features": 4}
    ),
    "convnet-pooled": lambda: rl.ConvNet(
        num_cells=[4],
        aggregator_class=nn.AdaptiveAvgPool2d,
        aggregator_kwargs={"output_size": (1, 1)},
        squeeze_output=True,
    ),
    "dueling": lambda: rl.DuelingCnnDQNet(3, cnn_kwargs={"num_cells": [4], "kernel_sizes": 3, "strides": 2}),
    "instance-norm": chain(nn.Conv2d(3, 6, 3, groups=3), nn.InstanceNorm2d(6, affine=True), nn.Flatten()),
    "average-pool": chain(nn.Conv2d(3, 2, 1), nn.AvgPool2d(3, 2, 1), nn.AdaptiveAvgPool2d((4, None))),
    "adaptive-max": chain(nn.Conv2d(3, 2, 1), nn.PReLU(2), nn.AdaptiveMaxPool2d((3, 2))),
}


def initialised(net, obs):
    net(obs)
    return net


@pytest.mark.parametrize("name", VECTOR_NETS)
def test_a_network_over_vectors(name, tmp_path):
    check(wrap(initialised(VECTOR_NETS[name](), random(5))), tmp_path, random(5))


@pytest.mark.parametrize("name", IMAGE_NETS)
def test_a_network_over_images(name, tmp_path):
    obs = random(3, 9, 12)
    check(wrap(initialised(IMAGE_NETS[name](), obs), "pixels"), tmp_path, obs, "pixels", obs_shape=(3, 9, 12))


def test_the_ddpg_cnn_actor_also_writes_its_features(tmp_path):
    obs, small = random(3, 12, 12), {"num_cells": [4], "kernel_sizes": [3], "strides": [2], "paddings": [0]}
    net = initialised(rl.DdpgCnnActor(2, small, {"num_cells": [8, 8]}, use_avg_pooling=True), obs)
    check(wrap(net, "pixels", ["action", "hidden"]), tmp_path, obs, "pixels", obs_shape=(3, 12, 12))


def test_channels_last_transposes_the_image(tmp_path):
    policy, obs = disturb(wrap(rl.ConvNet(3, num_cells=[4]))), random(3, 6, 7)
    rebuilt = extract(policy, tmp_path, obs_shape=(3, 6, 7), channels_last=True)
    assert list(rebuilt.describe()["inputs"][0]["shape"]) == [6, 7, 3]
    expected = act(policy, {"observation": obs})["action"]
    assert_same(rebuilt.predict(obs.permute(0, 2, 3, 1).numpy())[0], expected)


def test_a_relu6_acts_by_the_bounds_that_it_holds(tmp_path):
    relu6 = nn.ReLU6()
    relu6.max_val = 0.3
    check(wrap(nn.Sequential(nn.Linear(5, 4), relu6)), tmp_path, random(5))


def test_an_embedding_takes_an_index(tmp_path):
    check(wrap(nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 2))), tmp_path, torch.arange(24) % 7)


def test_a_plain_module_is_read_with_a_note(tmp_path):
    net = disturb(nn.Sequential(nn.Linear(5, 4), nn.Tanh()))
    rebuilt = extract(net, tmp_path)
    assert_same(rebuilt.predict(random(5).numpy())[0], net(random(5)).detach())
    assert any("no action head" in note for note in rebuilt.notes)


def test_a_float64_policy_is_read_with_a_note(tmp_path):
    rebuilt = check(wrap(rl.MLP(5, 3, num_cells=[8])).double(), tmp_path, random(5).double())
    assert any("not float32" in note for note in rebuilt.notes)


@pytest.mark.parametrize("centralized", [False, True])
@pytest.mark.parametrize("share_params", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"n_agent_inputs": None},
        {"use_td_params": False},
        {"norm_class": nn.LayerNorm, "norm_kwargs": {"normalized_shape": 8}, "activation_class": nn.PReLU},
    ],
    ids=["plain", "lazy", "plain-tensordict", "norm"],
)
def test_a_multi_agent_mlp(centralized, share_params, settings, tmp_path):
    settings = {"n_agent_inputs": 5, "n_agent_outputs": 2, "n_agents": 3, "num_cells": [8], **settings}
    net = initialised(
        rl.MultiAgentMLP(centralized=centralized, share_params=share_params, **settings), random(3, 5)
    )
    keys = ("agents", "observation"), ("agents", "action")
    check(wrap(net, *keys), tmp_path, random(3, 5), *keys)


@pytest.mark.parametrize("centralized", [False, True])
@pytest.mark.parametrize("share_params", [False, True])
@pytest.mark.parametrize("obs_shape", [(2, 7, 8), (3, 2, 7, 8)])
def test_a_multi_agent_conv_net(centralized, share_params, obs_shape, tmp_path):
    net = rl.MultiAgentConvNet(3, centralized, share_params, in_features=2, num_cells=[4], kernel_sizes=3)
    check(wrap(net), tmp_path, random(3, 2, 7, 8), obs_shape=obs_shape)


def test_a_plain_layer_before_a_multi_agent_one_gets_the_agents(tmp_path):
    shared = rl.MultiAgentMLP(4, 2, 3, centralized=True, share_params=True)
    check(wrap(nn.Sequential(nn.Linear(5, 4), shared)), tmp_path, random(3, 5))


pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=40)
@given(
    kernel=pairs,
    stride=pairs,
    dilation=pairs,
    padding=st.sampled_from([0, 1, (2, 1), "same", "valid"]),
    mode=st.sampled_from(["zeros", "reflect", "replicate", "circular"]),
)
def test_any_convolution(tmp_path_factory, kernel, stride, dilation, padding, mode):
    conv = nn.Conv2d(2, 3, kernel, 1 if padding == "same" else stride, padding, dilation, padding_mode=mode)
    check(wrap(conv), tmp_path_factory.mktemp("conv"), random(2, 8, 9), obs_shape=(2, 8, 9))


@settings(max_examples=80)
@given(
    kernel=pairs,
    stride=pairs,
    padding=st.integers(0, 1),
    ceil=st.booleans(),
    height=st.integers(5, 9),
    other=st.sampled_from(
        [
            {},
            {"dilation": 2},
            {"count_include_pad": True},
            {"count_include_pad": False},
            {"divisor_override": 3},
        ]
    ),
)
def test_any_pool(tmp_path_factory, kernel, stride, padding, ceil, height, other):
    assume(2 * padding <= min(kernel))
    kind = nn.MaxPool2d if other.keys() <= {"dilation"} else nn.AvgPool2d
    pool, shape = kind(kernel, stride, padding, ceil_mode=ceil, **other), (2, height, 7)
    check(wrap(pool), tmp_path_factory.mktemp("pool"), random(*shape), obs_shape=shape)


@pytest.mark.parametrize("kind", [nn.AdaptiveMaxPool2d, nn.AdaptiveAvgPool2d])
@pytest.mark.parametrize("size", [1, 2, (3, None), (4, 7), 9])
def test_an_adaptive_pool(kind, size, tmp_path):
    check(wrap(kind(size)), tmp_path, random(2, 8, 7), obs_shape=(2, 8, 7))


@pytest.mark.parametrize("share_params", [False, True])
def test_a_positive_dim_means_what_torch_takes_it_for_in_a_multi_agent_mlp(share_params, tmp_path):
    # With shared weights dim 1 is the agents. Under vmap it is the features.
    softmax = {"activation_class": nn.Softmax, "activation_kwargs": {"dim": 1}}
    net = rl.MultiAgentMLP(5, 2, 3, centralized=False, share_params=share_params, num_cells=[4], **softmax)
    check(wrap(net), tmp_path, random(3, 5))


def test_an_mlp_with_layers_appended(tmp_path):
    net = rl.MLP(5, 6, num_cells=[4]).append(nn.Linear(6, 4)).append(rl.NormalParamExtractor())
    check(wrap(net, writes=["action", "_"]), tmp_path, random(5))


def test_one_observation_that_is_split_among_the_agents(tmp_path):
    agents = rl.MultiAgentMLP(2, 2, 3, centralized=False, share_params=False)
    net = nn.Sequential(nn.Linear(5, 6), nn.Unflatten(-1, (3, 2)), agents)
    check(wrap(net), tmp_path, random(5), obs_shape=(5,))


def test_switches_that_are_numpy_booleans(tmp_path):
    net = rl.MultiAgentMLP(5, np.int64(2), 3, centralized=np.False_, share_params=np.False_)
    check(wrap(net), tmp_path, random(3, 5))


def test_weights_that_a_tensordict_put_in_place(tmp_path):
    policy, other = (wrap(rl.MLP(5, 2, num_cells=[4])) for _ in range(2))
    TensorDict.from_module(disturb(other)).data.to_module(policy)
    check(policy, tmp_path, random(5))
