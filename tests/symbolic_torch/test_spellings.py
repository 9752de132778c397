"""Python's own spellings of torch's functions, each evaluated once by torch and once by our tables."""

import functools
import inspect

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from rebuild.errors import NoRule
from rebuild.graph import reference
from rebuild.graph.builder import Builder
from rebuild.graph.values import concat, constant
from rebuild.passes.simplify import simplify
from rebuild.symbolic_torch.functions import call
from rebuild.symbolic_torch.functions.functional import FUNCTIONAL
from rebuild.symbolic_torch.functions.spellings import DTYPES, METHODS, TORCH
from rebuild.symbolic_torch.tensors import Tensor

# x is [1, 3, 4], and w is a stored [4, 3].
SPELLINGS = """
    x.clamp(min=-1) | torch.clamp(input=x, max=0.5) | x.clip(max=w.t()) | x.add(other=x, alpha=2)
    x.pow(exponent=2) | x.div(2, rounding_mode="floor") | x.where(x.gt(0), w.t()) | x.clone().clamp_(min=0)
    x.view(1, -1) | x.view((2, 6)) | x.view(size=[6, 2]) | x.reshape(-1) | torch.reshape(x, shape=(4, 3))
    x.permute(0, 2, 1) | x.permute(dims=(2, 0, 1)) | x.expand(2, -1, -1) | x.repeat(2, 1, 1) | x.tile(2)
    x.flip(1) | x.flip(1, 2) | x.roll(1, 2) | x.roll(shifts=(1, 2), dims=(1, 2)) | x.flatten(start_dim=1)
    x.flatten(end_dim=1) | x.squeeze(dim=0) | x.unsqueeze(dim=-1) | x.transpose(dim0=1, dim1=2)
    x.max(dim=1) | x.max(dim=1).values | x.min(-1, keepdim=True).indices | x.max(other=w.t()) | x.max()
    x.sum(axis=1, keepdims=True) | x.mean(dim=(1, 2)) | x.argmax(dim=-1) | x.std(dim=1, unbiased=False)
    x.norm(dim=-1) | x.norm(p=1, dim=(1, 2)) | torch.norm(x, "fro") | torch.linalg.norm(x, ord=1, dim=2)
    torch.linalg.vector_norm(x, dim=1) | x.softmax(dim=1) | x.cumsum(dim=1) | x.topk(k=2, dim=1).indices
    x.sort(dim=1, descending=True) | torch.cat((x, x), dim=1) | torch.concatenate([x, x], axis=-1)
    torch.stack(tensors=[x, x]) | x.chunk(2, dim=-1) | x.split(split_size=[1, 3], dim=2)
    torch.split(x, split_size_or_sections=3, dim=2) | torch.broadcast_tensors(x, w.t())
    torch.einsum("bij,jk", x, w) | torch.einsum("bij,jk->kbi", [x, w]) | x.matmul(other=w)
    x.add(torch.zeros(3, 1)) | x.add(torch.ones((4,), dtype=torch.long)) | x.new_ones(2, 4).mul(x.sum())
    x.add(torch.arange(end=4)) | x.add(torch.arange(1, 9, step=2)) | x.add(torch.tensor((1, 2, 3, 4)))
    x.long() | x.gt(0).float() | x.abs().byte() | x.to(torch.int) | x.to("cpu", torch.double)
    x.to(dtype=torch.bool) | x.view(x.size(0), x.numel()) | x.view(x.size()[-1], x.dim())
    F.relu(x, True) | F.relu(x, inplace=True) | F.elu(x, 0.5, True) | F.leaky_relu(x, negative_slope=0.2)
    F.hardtanh(x, max_val=0.5) | F.softplus(x, threshold=1) | F.gelu(x, approximate="tanh") | F.tanh(x)
    F.softmax(x, dim=1) | F.log_softmax(x.sum(0)) | F.softmin(x, 2) | F.logsigmoid(x) | F.softsign(x)
    F.normalize(x, dim=-1) | F.dropout(x, 0.5, training=False) | F.linear(x, weight=w.t(), bias=w.sum(0))
    F.layer_norm(x, (4,), eps=0.1) | F.batch_norm(x, w.sum(0), w.exp().sum(0), eps=0.1) | F.instance_norm(x)
    F.max_pool1d(x, 2, ceil_mode=True) | F.avg_pool1d(x, kernel_size=3, stride=1) | F.pad(x, (1, 2), value=3)
    F.adaptive_max_pool1d(x, 3) | F.conv1d(x, w.view(2, 3, 2), padding="same") | F.one_hot(x.argmax(2), 4)
    F.embedding(x.argmax(2), w) | F.interpolate(x, size=6, mode="nearest-exact")
    F.interpolate(x, scale_factor=0.7, mode="area")
    F.interpolate(x, scale_factor=1.7, mode="linear", recompute_scale_factor=True)
"""


class Ours:
    """A tensor of ours with Python's method calls, or else the part of `torch` under a dotted name."""

    def __init__(self, held):
        self.held = held

    def __getattr__(self, name):
        if isinstance(self.held, Tensor):
            return functools.partial(self.called, METHODS[name], self)
        name = f"{self.held}{name}"
        if name in TORCH:
            return functools.partial(self.called, TORCH[name])
        return DTYPES.get(name, Ours(f"{name}."))

    @staticmethod
    def called(function, *args, **keywords):
        args, keywords = torch.utils._pytree.tree_map_only(Ours, lambda x: x.held, (args, keywords))
        return torch.utils._pytree.tree_map_only(Tensor, Ours, call(function, args, keywords))


def evaluated(spelling, x, w):
    """Our results and the input afterwards, each as its type, its shape and its numbers."""
    builder = Builder()
    obs = builder.observation("float32", x.shape)
    names = {"x": Ours(Tensor.of(obs, "float32", True)), "w": Ours(Tensor.of(constant(w), "float32", True))}
    result = eval(spelling, {"torch": Ours(""), "F": Ours("nn.functional."), **names})
    tensors = [leaf.held for leaf in tree_leaves((result, names["x"]))]
    values = simplify([tensor.read() for tensor in tensors], {obs: obs})
    (got,) = reference.run(builder.finish(concat([value.flatten() for value in values])), [x[None]])
    return [(f"torch.{tensor.dtype}", tensor.shape) for tensor in tensors], got[0]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "spelling", [part.strip() for line in SPELLINGS.split("\n")[1:-1] for part in line.split("|")]
)
def test_a_spelling_means_what_it_does_in_torch(spelling):
    generator = torch.Generator().manual_seed(0)
    x, w = torch.randn(1, 3, 4, generator=generator) * 2, torch.randn(4, 3, generator=generator)
    types, got = evaluated(spelling, x.numpy(), w.numpy())
    expected = tree_leaves((eval(spelling, {"torch": torch, "F": torch.nn.functional, "x": x, "w": w}), x))
    expected = [part for leaf in expected for part in (leaf if isinstance(leaf, tuple) else [leaf])]
    assert types == [(str(part.dtype), part.shape) for part in expected]
    np.testing.assert_allclose(got, np.concatenate([part.float().flatten() for part in expected]), 1e-5, 1e-5)


@pytest.mark.parametrize(
    "spelling, error, words",
    [
        ("x.view(torch.int32)", TypeError, "not iterable"),
        ("x.sum(dimension=1)", TypeError, "unexpected keyword"),
        ("F.relu(x, True, True)", ValueError, "too many"),
        ("torch.add(x, x, out=x)", NoRule, "out="),
        ("F.max_pool1d(x, 2, return_indices=True)", NoRule, "return_indices"),
        ("F.interpolate(x, 2, mode='trilinear')", NoRule, "trilinear"),
    ],
)
def test_an_argument_that_is_not_followed_is_never_ignored(spelling, error, words):
    with pytest.raises(error, match=words):
        evaluated(spelling, np.ones((1, 3, 4), "float32"), np.ones((4, 3)))


def test_the_functional_forms_have_the_parameters_of_torch():
    compared = 0
    for name, function in FUNCTIONAL.items():
        theirs, ours = getattr(torch.nn.functional, name), inspect.signature(function).parameters
        if inspect.isfunction(theirs) and all(own.kind is own.POSITIONAL_OR_KEYWORD for own in ours.values()):
            wanted = inspect.signature(theirs).parameters
            if "args" not in wanted:
                compared += 1
                assert [(own.name, own.default) for own in ours.values()] == [
                    (own.name, own.default) for own in wanted.values() if own.name != "out"
                ], name
    assert compared >= 10
