"""Layers that older opsets spell out are recovered, and their look-alikes are left alone."""

import pytest
import torch
from torch import nn

from tests.support.exports import disturb, kinds
from tests.support.onnx_files import File, check, export, weights


@pytest.mark.parametrize("shape", [(1, 5), (1, 3, 5)])
def test_layer_norm_and_gelu(tmp_path, shape):
    disturb(
        net := nn.Sequential(nn.Linear(5, 6), nn.LayerNorm(6), nn.GELU(), nn.Linear(6, 2), nn.GELU("tanh"))
    )
    policy = check(export(net, tmp_path / "p.onnx", {"x": torch.zeros(shape)}, ["y"]), weights(*shape))
    assert kinds(policy) == ["linear", "layer_norm", "gelu", "linear", "gelu"]


@pytest.mark.parametrize(("mean_axis", "spread_axis"), [(1, 2), (2, 1), (1, 1), (2, 2)])
def test_a_norm_over_another_axis_stays_as_it_is(tmp_path, mean_axis, spread_axis):
    f = File(11)
    centred = f("Sub", x := f.input("x", [1, 3, 3]), f("ReduceMean", x, axes=[mean_axis]))
    spread = f("Sqrt", f("Add", f("ReduceMean", f("Pow", centred, 2.0), axes=[spread_axis]), 0.1))
    path = f.save(tmp_path / "p.onnx", y=f("Mul", f("Div", centred, spread), weights(3, 1)))
    assert ("layer_norm" in kinds(check(path, weights(1, 3, 3)))) == (mean_axis == spread_axis == 2)
