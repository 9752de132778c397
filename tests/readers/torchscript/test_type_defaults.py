"""Defaults of torch that follow the type of the input, on every route by which a module arrives."""

import numpy as np
import pytest
import torch
from torch import nn

import rebuild
from tests.support.scripts import disturbed, saved, scripted

# So small that float32's epsilon outweighs their squares.
SMALL = torch.randn(16, 6, generator=torch.Generator().manual_seed(0)) * 3e-4


class InType(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net, self.like = net, torch.zeros(1, dtype=net[1].weight.dtype)

    def forward(self, x):
        return self.net(x.to(self.like.dtype)).float()


def normalised(dtype, is_affine=True, eps=None):
    return disturbed(nn.Sequential(nn.RMSNorm(6, eps, is_affine), nn.Linear(6, 2))).to(dtype)


def pickled(net, path):
    torch.save(net, path)
    return rebuild.extract(path, obs_shape=(6,))


ROUTES = {
    "scripted": lambda net, path: rebuild.extract(saved(InType(net), path), obs_shape=(6,)),
    "pickled": pickled,
    "live": lambda net, path: rebuild.extract(InType(net), example=SMALL[:1]),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("is_affine", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_default_epsilon_of_rms_norm(route, is_affine, dtype, tmp_path):
    net = normalised(dtype, is_affine)
    policy = ROUTES[route](net, tmp_path / "policy.pt")
    np.testing.assert_allclose(policy.predict(SMALL.numpy())[0], InType(net)(SMALL).detach(), atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_pickled_rms_norm_in_half_precision_needs_its_epsilon(dtype, tmp_path):
    with pytest.raises(rebuild.UnsupportedError, match=r"RMSNorm has no eps.*\n.*Set its `eps`"):
        pickled(normalised(dtype), tmp_path / "policy.pt")
    net = normalised(dtype, eps=1e-6)
    got = pickled(net, tmp_path / "policy.pt").predict(SMALL.numpy())[0]
    np.testing.assert_allclose(got, net.float()(SMALL).detach(), atol=1e-5)


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("cast", ["float", "double"])
def test_the_default_limits_of_nan_to_num(cast, is_live, tmp_path):
    module = scripted(f"torch.nan_to_num(x.{cast}()).float()")
    obs = np.float32([[np.inf, -np.inf, np.nan, 0.5]])
    policy = (
        rebuild.extract(lambda x: torch.nan_to_num(getattr(x, cast)()).float(), example=torch.ones(1, 4))
        if is_live
        else rebuild.extract(saved(module, tmp_path / "policy.pt"), obs_shape=(4,))
    )
    np.testing.assert_array_equal(policy.predict(obs)[0], module(torch.tensor(obs)))
