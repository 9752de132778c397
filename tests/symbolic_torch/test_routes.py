"""One list of torch modules, through every route. Each must give torch's action, or stand in EXCEPTIONS."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import rebuild
from rebuild.symbolic_torch.modules import LAYERS
from tests.support import jit
from tests.support.scripts import disturbed

pytestmark = pytest.mark.slow

ROUTES = ("pickled", "scripted", "frozen", "traced", "live", "source")
SEQUENCE, IMAGE = (4, 6), (4, 6, 8)


def encoder_layer(**settings):
    return nn.TransformerEncoderLayer(6, settings.pop("nhead", 2), 8, batch_first=True, **settings)


def chain(*layers):
    """Each layer is followed by a mixing one, so that none can hide the fault of another."""
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.Linear(6, 6))))


ACTIVATIONS = """
    Tanh Sigmoid Softsign LogSigmoid Tanhshrink ReLU SiLU Mish SELU Hardswish Hardsigmoid ReLU6 Identity
    Dropout Dropout1d AlphaDropout FeatureAlphaDropout
"""
STOCK = {
    **{name: (SEQUENCE, getattr(nn, name)) for name in ACTIVATIONS.split()},
    "settings": (SEQUENCE, lambda: chain(
        nn.ELU(0.3, inplace=True), nn.CELU(0.5), nn.LeakyReLU(0.2), nn.GELU("tanh"), nn.Softplus(2.0, 1.0),
        nn.Hardtanh(-0.5, 0.7), nn.Softshrink(0.1), nn.Hardshrink(0.2), nn.Threshold(-0.1, 2.0),
        nn.RReLU(0.1, 0.5), nn.PReLU(4), nn.LogSoftmax(-1),
    )),
    "softmax": (SEQUENCE, lambda: nn.Sequential(
        nn.BatchNorm1d(4), nn.Softmax(1), nn.RMSNorm(6, 0.01), nn.Softmin(-1), nn.GLU(1),
    )),
    "norms": (SEQUENCE, lambda: chain(
        nn.BatchNorm1d(4, 0.1), nn.LayerNorm([4, 6], 0.1), nn.RMSNorm(6, 0.1), nn.GroupNorm(2, 4),
    )),
    "shapes": (IMAGE, lambda: nn.Sequential(nn.Flatten(2), nn.Unflatten(1, (2, 2)), nn.Linear(48, 3))),
    "conv1d": (SEQUENCE, lambda: nn.Conv1d(4, 2, 3, 2, 2, 2, padding_mode="circular")),
    "conv2d": (IMAGE, lambda: nn.Sequential(
        nn.Conv2d(4, 4, (3, 2), padding="same", groups=2, padding_mode="replicate"), nn.BatchNorm2d(4),
        nn.Dropout2d(), nn.MaxPool2d(2, 1, 1, ceil_mode=True), nn.AvgPool2d(3, 2, 1, True, False),
        nn.AdaptiveAvgPool2d((3, 4)), nn.AdaptiveMaxPool2d(2),
    )),
    "MaxPool1d": (SEQUENCE, lambda: nn.MaxPool1d(2, 2, 1, 2, ceil_mode=True)),
    "AvgPool1d": (SEQUENCE, lambda: nn.AvgPool1d(3, 2, 1, True, False)),
    "AdaptiveAvgPool1d": (SEQUENCE, lambda: nn.AdaptiveAvgPool1d(4)),
    "AdaptiveMaxPool1d": (SEQUENCE, lambda: nn.AdaptiveMaxPool1d(4)),
    "InstanceNorm1d": (SEQUENCE, lambda: chain(
        nn.InstanceNorm1d(4, 0.1, affine=True), nn.InstanceNorm1d(4, track_running_stats=True),
    )),
    "InstanceNorm2d": (IMAGE, lambda: nn.InstanceNorm2d(4, affine=True)),
    "pads1d": (SEQUENCE, lambda: nn.Sequential(
        nn.ReflectionPad1d((2, 1)), nn.ReplicationPad1d((0, 2)), nn.CircularPad1d(1),
        nn.ConstantPad1d((2, -1), 0.5), nn.ZeroPad1d(1),
    )),
    "pads2d": (IMAGE, lambda: nn.Sequential(
        nn.ReflectionPad2d((2, 1, 0, 3)), nn.ReplicationPad2d(1), nn.CircularPad2d((0, 1, 2, 0)),
        nn.ConstantPad2d((1, 0, -1, 2), -2.0), nn.ZeroPad2d((0, 1, 2, 3)),
    )),
    "nearest": (IMAGE, lambda: nn.Sequential(
        nn.Upsample(scale_factor=1.5), nn.UpsamplingNearest2d((7, 5)), nn.Upsample(9, mode="nearest-exact"),
    )),
    "bilinear": (IMAGE, lambda: nn.Sequential(
        nn.Upsample(scale_factor=2, mode="bilinear"), nn.UpsamplingBilinear2d((7, 5)),
    )),
    "bicubic": (IMAGE, lambda: nn.Upsample((9, 5), mode="bicubic")),
    "linear": (SEQUENCE, lambda: nn.Upsample(11, mode="linear")),
    "pixels": (IMAGE, lambda: nn.Sequential(nn.PixelUnshuffle(2), nn.Conv2d(16, 9, 1), nn.PixelShuffle(3))),
    "encoder": (SEQUENCE, lambda: nn.TransformerEncoder(encoder_layer(), 2, nn.LayerNorm(6))),
    "encoder-norm-first": (SEQUENCE, lambda: encoder_layer(norm_first=True, activation="gelu")),
    "encoder-not-fused": (SEQUENCE, lambda: encoder_layer(nhead=3, activation=nn.ELU(0.5))),
}  # fmt: skip


CALLS = {
    "spellings": "x.clamp(min=-1).flatten(start_dim=1).view(x.size(0), 2, -1).max(dim=1).values",
    "cumsum": "x.cumsum(1) + torch.cumprod(x.tanh(), dim=-1)",
    "topk": "x.topk(2, dim=1)[0] + x.topk(2, 1, False).indices",
    "sort": "x.sort(descending=True)[0] + x.argsort(dim=1) + x.median(1, True)[0]",
    "cdist": "torch.cdist(x, self.w[None]) + torch.cdist(x, x, 1.0)",
    "copysign": "torch.copysign(x, x.flip(1))",
    "fmax": "torch.fmax(x.log(), self.w) + torch.fmin(x, self.w)",
    "baddbmm": "torch.baddbmm(self.w[:, :4], x, x.transpose(1, 2), beta=0.5, alpha=2)",
    "einsum": "torch.einsum('...ij,kj,...kl->...li', [x, self.w, x]) + torch.einsum('bij->bji', [x])",
    "cosine": "F.cosine_similarity(x.movedim(1, 2), self.w.t(), 2) * torch.linspace(1, 2, 6)",
    "cross": "torch.cross(x[..., :3], x[..., 3:], dim=2)",
    "scatter": "x.scatter(2, x.argmax(2, True), 0.5)",
    "attention": "F.scaled_dot_product_attention(x, x.sin(), x, is_causal=True)",
    "masked-attention": "F.scaled_dot_product_attention(x, x, x.cos(), x[..., :4] > 0, scale=0.3)",
    "self-attention": "self.heads(x, x, x, need_weights=False)[0]",
    "cross-attention": "self.heads(x[:, :2], x, x.sin(), x[..., 0] > x[:, :1, 0])[0]",
    "causal-attention": "self.heads(x, x, x, attn_mask=torch.ones(4, 4).triu(1) > 0)[0]",
    "padded-encoder": "self.encoder(x, src_key_padding_mask=x[..., 0] > x[:, :1, 0])",
    "causal-encoder": "self.encoder(x, torch.full([4, 4], -torch.inf).triu(1))",
}

EXCEPTIONS = {
    ("pickled", name): "A pickle names a class of the user's, and holds none of its code." for name in CALLS
}


@pytest.fixture(scope="module")
def own_classes(tmp_path_factory):
    """A module with a class for each of CALLS. To be scripted, a class needs its source in a file.

    The permutation shows that it takes a batch, which a TorchScript file does not say.
    """
    text = "import torch\nfrom torch import nn\nfrom torch.nn import functional as F\n"
    for index, body in enumerate(CALLS.values()):
        text += (
            f"class Call{index}(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
            "        self.w = nn.Parameter(torch.zeros(4, 6))\n"
            "        self.heads = nn.MultiheadAttention(6, 2, batch_first=True)\n"
            "        self.encoder = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)\n"
            f"    def forward(self, x):\n        x = x.permute(0, 1, 2)\n        return {body}\n"
        )
    folder = tmp_path_factory.mktemp("own_classes")
    (folder / "route_calls.py").write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield __import__("route_calls")


OWNER = """
class Owner(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.body = nn.Parameter(torch.ones(1, 1)), {made}().eval()
    def forward(self, x):
        return self.body(x.view(1, *{shape}) * self.gain)
"""


def from_source(name, module, shape, path, own_classes):
    """The module's own text, within a class that has a weight even if the module has none."""
    if name in STOCK:
        tables = Path(__file__).read_text().partition("\nCALLS = ")[0]
        text, made = "from torch import nn" + tables[tables.index("\nSEQUENCE, ") :], f"STOCK[{name!r}][1]"
    else:
        text, made = Path(own_classes.__file__).read_text(), type(module).__name__
    (source := path.with_suffix(".py")).write_text(text + OWNER.format(made=made, shape=shape))
    torch.save({"gain": torch.ones(1, 1), **module.state_dict(prefix="body.")}, path)
    return rebuild.extract(path, source=f"{source}:Owner", obs_shape=shape, head="none")


def extracted(route, module, shape, path):
    example = torch.zeros(1, *shape)
    if route == "live":
        return rebuild.extract(module, example=example)
    if route == "pickled":
        torch.save(module, path)
    else:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            compiled = (
                jit.trace(module, example, check_trace=False) if route == "traced" else jit.script(module)
            )
            compiled = jit.freeze(compiled) if route == "frozen" else compiled
        compiled.save(path)
    return rebuild.extract(path, obs_shape=shape)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", [*STOCK, *CALLS])
def test_every_route_gives_the_action_of_torch(name, route, own_classes, tmp_path):
    torch.manual_seed(0)
    shape, make = STOCK.get(name) or (SEQUENCE, getattr(own_classes, f"Call{list(CALLS).index(name)}"))
    module = disturbed(make()).eval()
    if (route, name) in EXCEPTIONS:
        with pytest.raises(rebuild.UnsupportedError):
            extracted(route, module, shape, tmp_path / "policy.pt")
        return
    obs = torch.randn(9, *shape) * 2
    with torch.no_grad():
        expected = module(obs.clone()).numpy()
    if route == "source":
        policy = from_source(name, module, shape, tmp_path / "policy.pt", own_classes)
    else:
        policy = extracted(route, module, shape, tmp_path / "policy.pt")
    action, _ = policy.predict(obs.numpy())
    assert expected.std(0).max() > 0.01, "the action hardly depends on the observation"
    np.testing.assert_allclose(action, expected, rtol=0, atol=2e-5 * max(1, np.abs(expected).max()))


def test_every_row_of_the_table_is_sent():
    sent = {type(part).__name__ for _, make in STOCK.values() for part in make().modules()}
    # A file's observation is float32, so it cannot start with an embedding, and 3-D layers have no rows.
    assert LAYERS.keys() - sent == {"Embedding", "Dropout3d"}
