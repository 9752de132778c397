"""Each lowering rule against torch itself, on a batch that the extraction has not seen."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Beta, Dirichlet
from torch.nn import functional as F

import rebuild
from tests.support import jit
from tests.support.exports import assert_close, disturb, kinds

pytestmark = pytest.mark.slow

W = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
SPARSE = W.relu().to_sparse()
EDGES = torch.tensor([0, 2, 2, 0, 2, 1])


def joined(*parts):
    return torch.cat([part.float().reshape(len(part), -1) for part in parts], 1)


def in_place(x):
    y = torch.zeros(len(x), 4, 6)
    y[:, 1] = x[:, 0]
    y[:, 2:, ::2] += x[:, :2, 1::2]
    y[:, 0].add_(1).mul_(x[:, 3])
    y[:, [3, 0], 5] = x[:, 1, :2]
    z = x.clone()
    z[z > 0.5] = -2.0
    z.transpose(1, 2)[:, 0].relu_()
    return joined(y, z)


def scatters(x):
    index = EDGES.expand(len(x), 4, 6)
    base = x[..., :4]
    reduced = [
        base.scatter_reduce(2, index, x, how, include_self=own)
        for how, own in [("sum", False), ("mean", True), ("mean", False), ("amax", False), ("amin", True)]
    ]
    return joined(*reduced, base.index_add(2, EDGES, x), base.scatter(2, index[..., :2], x))


def computed_indices(x):
    best, order = x.argmax(2), x.argsort(2, descending=True)
    return joined(
        W[best % 4],
        W[best % 4 - 4, best],
        x.gather(2, best[..., None]),
        x.gather(1, order[:, :2] % 4),
        x[torch.arange(len(x)), x[:, :, 0].argmin(1)],
        F.one_hot(best, 6),
        F.embedding(best, W.T),
        x.scatter(2, order[..., :2], x * 2),
        *x.topk(2, 1, largest=False),
    )


def under_masks(x):
    y, rows, length = x.clone(), x.clone(), x.norm(dim=2)
    y[y > 1] *= 2
    y[y < -1] = y[y < -1].abs().log() - x[y < -1]
    y[x[..., 0] > 0, 1] += W[0, 0]
    long = length > 2
    rows[long] /= length[long].unsqueeze(-1)
    rows[~long] = rows[~long] / rows[~long].norm(dim=1, keepdim=True) * W[0]
    steps = (x * 2).long()
    steps[steps > 0] -= 1
    return joined(y, rows, steps)


def assignments(x):
    y, best = x.clone(), x.argmax(2)
    y[torch.arange(len(x))[:, None], torch.arange(4), best] = x[..., 0] * 3
    y.index_put_((torch.arange(len(x))[:, None], best % 2), x, accumulate=True)
    return joined(
        y,
        x.clone().index_fill_(2, EDGES[:2], 3.0),
        x.index_fill(2, EDGES[:2], -torch.inf).softmax(2),
        x[:, :3, :4].index_reduce(2, EDGES, x[:, :3], "prod"),
        torch.vmap(lambda it: torch.addmv(W[:, 0], it, W[1], alpha=2))(x),
    )


def modes(x):
    a, b = F.softplus(x), F.softplus(x.flip(1))
    return joined(Beta(a, b).mode, Beta(a + 1, b + 1).mode, Dirichlet(a[..., :3]).mode)


def attention(x):
    keep = (x[..., :4] > 0) | torch.eye(4, dtype=torch.bool)
    return joined(
        F.scaled_dot_product_attention(x, x, x, is_causal=True),
        F.scaled_dot_product_attention(x, x * 2, x, keep),
        (x + torch.full((4, 6), -torch.inf).triu(1)).softmax(2),
        x.masked_fill(x < x.mean(2, keepdim=True), -torch.inf).log_softmax(2).exp(),
    )


FUNCTIONS = {
    "powers": lambda x: joined(x**2, x**3, x.abs() ** 1.7, 2**x, (x * x + 1).rsqrt(), 1 / (x * x + 1), 3 - x),
    "logs": lambda x: joined(x.abs().log1p(), x.expm1(), (x * x + 1).log2(), x.logsumexp(1), x.logaddexp(-x)),
    "angles": lambda x: joined(
        x.sin(),
        x.cos(),
        x.atan(),
        x.atan2(x.flip(1)),
        (x.tanh() * 0.9).asin(),
        (x.tanh() * 0.9).acos(),
        (x.tanh() * 0.9).atanh(),
        x.asinh(),
        x.sinh(),
        x.cosh(),
        x.tanh().tan(),
        x.erf(),
        x.erfc(),
    ),
    "rounding": lambda x: joined(
        x.floor(),
        x.ceil(),
        x.round(),
        ((x * 2).floor() / 2).round(),
        x.trunc(),
        x.sign(),
        x % 0.7,
        x.fmod(0.7),
        x // 0.3,
        (x * 3).long() // 2,
        (x * 3).int() % 3,
        (x * 3).long().div(2, rounding_mode="trunc"),
    ),
    "bytes wrap": lambda x: (x.sigmoid() * 255).byte() + 200,
    "logic": lambda x: joined(
        (x > 0) & (x <= 1),
        (x >= 0) ^ (x.flip(1) < 0),
        ~(x != 0) | x.isnan(),
        (x > 1).any(2),
        (x > -1).all(1),
        (x > 0) + (x > 1),
        (x > 0).sum(2),
        x.log().nan_to_num(),
        x.log().isfinite(),
        torch.where(x > 0, x, 0.1),
    ),
    "bounds": lambda x: joined(
        x.clamp(-1, 0.5), x.clamp(min=W), x.clamp(max=x.flip(2)), x.maximum(W), x.lerp(W, 0.3)
    ),
    "reductions": lambda x: joined(
        x.sum((1, 2)),
        x.mean(1),
        x.amax((1, 2)),
        x.amin(2),
        *x.max(1),
        *x.min(2, keepdim=True),
        x.var(2),
        x.std(1, unbiased=False),
        x.norm(dim=2),
        x.norm(1, 1),
        x.tanh().prod(1),
        x.cumsum(2),
        F.normalize(x, dim=2),
        *torch.var_mean(x, 1),
        x.flatten(1).argmax(1),
    ),
    "layout": lambda x: joined(
        x.permute(0, 2, 1),
        x[:, ::2, 1::3],
        x.flip(1, 2),
        x.roll(2, 2),
        x.repeat(1, 2, 1),
        x[:, [3, 0, 3]],
        x[:, [0, 1], [5, 2]],
        x.unfold(2, 3, 2),
        x.diagonal(dim1=1, dim2=2),
        torch.stack(x.unbind(1), 2),
        x.triu(),
        x.repeat_interleave(2, 1),
        *x.chunk(4, 2),
        x[:, :, W[0] > 0],
        torch.cat([x[:, :0], x], 1),
        x[:, -1],
    ),
    "padding": lambda x: joined(
        F.pad(x, (1, -2, 0, 2), value=0.5),
        *(F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular")),
        F.pad(x, (1, 1), value=-torch.inf).amax(2),
        F.interpolate(x[:, None], scale_factor=2),
    ),
    "resizing": lambda x: joined(
        F.interpolate(x[:, None], (3, 9), mode="bilinear", align_corners=True),
        F.interpolate(x[:, None], scale_factor=0.6, mode="bilinear", antialias=True),
        F.interpolate(x[:, None], (5, 4), mode="bicubic"),
    ),
    "sparse": lambda x: torch.sparse.mm(SPARSE, x[:, 0].T).T,
    "products": lambda x: joined(
        x @ W.T,
        W.T @ x,
        x @ x.transpose(1, 2),
        x @ W[0],
        torch.einsum("bij,ij->bj", x, W),
        (W @ x[:, 0, :, None]),
        torch.cdist(x, x * 2),
        F.cosine_similarity(x, W[None], 2),
        torch.cross(x[..., :3], x[..., 3:], 2),
    ),
    "in place": in_place,
    "under masks": under_masks,
    "assignments": assignments,
    "modes": modes,
    "running": lambda x: joined(
        x.cumprod(2), x.cummax(1)[0], x.cummin(2)[0], x.logcumsumexp(2), x.median(2)[0], x.kthvalue(2, 1)[0]
    ),
    "scatters": scatters,
    "computed indices": computed_indices,
    "attention": attention,
    "float64 mean": lambda x: ((x.double() - torch.tensor(1 / 3, dtype=torch.float64)) * 2).float(),
}

LAYERS = {
    "activations": lambda: Parallel(
        nn.ReLU6(),
        nn.LeakyReLU(0.2),
        nn.ELU(0.7),
        nn.SELU(),
        nn.CELU(0.6),
        nn.GELU(),
        nn.GELU("tanh"),
        nn.SiLU(True),
        nn.Mish(),
        nn.Softplus(2, 3),
        nn.Softsign(),
        nn.Hardswish(),
        nn.Hardsigmoid(),
        nn.Hardtanh(-2, 0.3),
        nn.LogSigmoid(),
        nn.PReLU(4),
        nn.GLU(),
        nn.Softshrink(),
        nn.Hardshrink(),
        nn.Threshold(0.1, 2),
        nn.RReLU(),
        nn.Softmin(1),
        nn.Dropout(),
    ),
    "norms": lambda: Parallel(
        nn.LayerNorm(6),
        nn.LayerNorm((4, 6)),
        nn.LayerNorm(6, elementwise_affine=False),
        nn.GroupNorm(2, 4),
        nn.BatchNorm1d(4),
        nn.BatchNorm1d(4, affine=False),
        nn.InstanceNorm1d(4, affine=True),
        nn.RMSNorm(6),
    ),
    "windows in 1-D": lambda: Parallel(
        nn.Conv1d(4, 2, 3, 2, 1),
        nn.Conv1d(4, 4, 2, padding="same", dilation=3, groups=2, bias=False),
        nn.MaxPool1d(3, 2, ceil_mode=True),
        nn.AvgPool1d(3, 2, 1, count_include_pad=False),
        nn.AdaptiveAvgPool1d(4),
        nn.AdaptiveAvgPool1d(1),
        nn.AdaptiveMaxPool1d(4),
        nn.Conv1d(4, 2, 3, padding=1, padding_mode="circular"),
    ),
    "reparametrised": lambda: Parallel(
        nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)),
    ),
    "transformer": lambda: nn.TransformerEncoderLayer(6, 2, 8, batch_first=True),
    "over time": lambda: Parallel(
        nn.LSTM(6, 3, 2, batch_first=True),
        nn.GRU(6, 3, batch_first=True, bidirectional=True),
        nn.RNN(6, 3, batch_first=True),
    ),
}


class Parallel(nn.ModuleList):
    def __init__(self, *layers):
        super().__init__(layers)

    def forward(self, x):
        results = [layer(x.clone()) for layer in self]
        return joined(*(y[0] if isinstance(y, tuple) else y for y in results))


def assert_traces(function, *shape):
    x = torch.randn(6, *shape, generator=torch.Generator().manual_seed(1))
    policy = rebuild.extract(function, example=x[:1])
    with torch.no_grad():
        assert_close(policy.predict(x[1:].numpy())[0], function(x[1:]).numpy())
    return policy


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    assert_traces(FUNCTIONS[name], 4, 6)


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    assert_traces(disturb(LAYERS[name]()).eval(), 4, 6)


@settings(max_examples=12)
@given(st.data())
def test_windows_of_any_geometry(data):
    def pair(low, high):
        return data.draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    kernel, stride, flags = pair(1, 4), pair(1, 3), pair(0, 1)
    padding = tuple(min(pad, size // 2) for pad, size in zip(pair(0, 2), kernel, strict=True))
    layers = Parallel(
        nn.Conv2d(2, 4, kernel, stride, pair(0, 2), pair(1, 2), groups=1 + flags[0]),
        nn.MaxPool2d(kernel, stride, padding, ceil_mode=bool(flags[0])),
        nn.MaxPool2d(kernel, stride, padding, pair(1, 2), ceil_mode=bool(flags[1])),
        nn.AvgPool2d(kernel, stride, padding, *map(bool, flags)),
        nn.AdaptiveAvgPool2d(pair(1, 4)),
        nn.AdaptiveMaxPool2d(pair(1, 3)),
    )
    assert_traces(layers, 2, *pair(7, 10))


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (lambda x: x[x > 0].sum(), "shape depends on the data"),
        (lambda x: x[x > 0].flip(0), "shape depends on the data"),
        (lambda x: x[x > 0] / len(x[x > 0]), "shape depends on the data"),
        (lambda x: x[x > 0] / x[x > 0].shape[0], "shape depends on the data"),
        (lambda x: x[x > 0] - x[x > 0].mean(0), "shape depends on the data"),
        (lambda x: x[x > 0] * torch.tensor([2.0, 3.0]), "shape depends on the data"),
        (lambda x: x[x[:, 0] > 0], "shape depends on the data"),
        (lambda x: x[x > 0] * x[x[:, 0] > 0], "shape depends on the data"),
        (lambda x: x[x.flip(1) > 0], "two different masks"),
        (lambda x: x[x > 0] + x[x >= 0], "two different masks"),
    ],
)
def test_a_selection_that_does_not_go_back_to_its_places_is_refused(value, cause):
    def act(x):
        y = x.clone()
        y[x > 0] = value(x)
        return y

    with pytest.raises(rebuild.UnsupportedError, match=f"{cause}.* at .*test_rules.py"):
        rebuild.extract(act, example=torch.ones(1, 2))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: torch.bucketize(x, W[0]), "not sorted"),
        (lambda x: torch.searchsorted(W[0], x, sorter=W[0].argsort()), "with a sorter"),
        (lambda x: x.clone().index_put_((x > 0,), x.sum(), accumulate=True), "with a mask"),
    ],
)
def test_uses_without_a_rule_are_named(function, cause):
    with pytest.raises(rebuild.UnsupportedError, match=cause):
        rebuild.extract(function, example=torch.ones(1, 2))


def test_a_plain_network_is_nothing_but_its_layers():
    network = nn.Sequential(
        nn.Conv2d(2, 3, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(27, 5),
        nn.LayerNorm(5),
        nn.GELU(),
        nn.Linear(5, 4),
    )
    policy = assert_traces(lambda x: torch.distributions.Categorical(logits=network(x)).mode, 2, 8, 8)
    layers = ["conv2d", "relu", "max_pool2d", "reshape", "linear", "layer_norm", "gelu", "linear", "argmax"]
    assert kinds(policy) == layers


@pytest.mark.parametrize(
    "wrap", [jit.script, torch.compile, lambda it: torch.export.export(it, (W,)).module()]
)
def test_wrapped_modules(wrap):
    network = nn.Sequential(nn.Linear(6, 3), nn.Tanh())
    wrapped = wrap(network)
    policy = rebuild.extract(lambda x: wrapped(x[0])[None], example=W[None])
    assert_close(policy.predict(2 * W.numpy())[0], network(2 * W).detach())


def test_nan_in_the_observation_reaches_the_action():
    for function in (torch.sign, torch.round, torch.atan, lambda x: x.sort().values, lambda x: x // 0.2):
        policy = rebuild.extract(function, example=torch.ones(1, 2))
        assert np.isnan(policy.predict(np.float32([np.nan, 1]))[0]).any()
    for function in (torch.argsort, lambda x: torch.bucketize(x, W[0].sort().values)):
        with pytest.raises(rebuild.InputError, match="NaN"):
            rebuild.extract(function, example=torch.ones(1, 2)).predict(np.float32([np.nan, 1]))
