"""Each known call, with its arguments, against torch."""

import pytest
import torch
from torch import nn

from rebuild.symbolic_torch.functions import pointwise
from tests.support import jit
from tests.support.scripts import check, disturbed, kinds, saved, scripted, with_code

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")

HELD = {
    "w": torch.linspace(-1, 1.3, 12).reshape(4, 3),
    "order": torch.tensor([2, 0, 3]),
    "mask": torch.tensor([True, False, True, True]),
    "mean": torch.tensor([1000.00003, -2, 0.1, 3], dtype=torch.float64),
    "sizes": [1, 3],
    "gains": {"a": 0.5},
}
# x is [1, 3, 4].
GROUPS = {
    "arithmetic": """
        x.add(x * x, alpha=2) | x.sub(3, alpha=0.5) | torch.rsub(x, 2, alpha=3) | 2 / x | 2**x | x**3 | -x
        x.div(0.7, rounding_mode='trunc') | x.div(0.7, rounding_mode='floor') | x // 0.7 | x % -0.7
        x.fmod(0.7) | x.clamp(min=0.1) | x.clamp(max=0.1) | x.clip(1, -1)
        x.clamp(-x.abs() / 2, self.w.t()) | x.square() | x.clamp(float('-inf'), 1.0) | x.round(decimals=1)
        x.lerp(x * x, 0.3) | x.addcmul(x, x, value=0.5) | torch.max(x, -x) | torch.min(x, self.w.t())
        torch.where(x > 0, x, 0.5) | x.masked_fill(self.mask, 2) | x.log().nan_to_num(2.0)
        (x / 0).nan_to_num(0.0, 4.0, -5.0) | x.sqrt().isfinite() | x.atan2(x - 1) | (x > 0) & self.mask
        ~(x > 0) | (x > 0) ^ self.mask | (x > 0) + self.mask | x.logical_or(x > 9)""",
    "activations": """
        F.elu(x, 0.3) | F.leaky_relu(x, 0.2) | F.gelu(x) | F.gelu(x, approximate='tanh') | F.silu(x)
        F.mish(x) | F.selu(x) | F.celu(x, 0.5) | F.softplus(x, 2.0, 1.0) | F.hardtanh(x, -0.5, 2.0)
        F.relu6(x * 3) | F.hardswish(x) | F.hardsigmoid(x) | F.logsigmoid(x) | F.softsign(x)
        F.softshrink(x, 0.2) | F.glu(x) | F.hardshrink(x, 0.7) | F.threshold(x, 0.2, -3.0)
        F.rrelu(x, 0.1, 0.5) | F.prelu(x, self.w[0]) | F.softmax(x, 1) | F.log_softmax(x, -1)
        F.normalize(x, 1.0, 2) | F.dropout(x, 0.5, self.training)""",
    "types": """
        x.long() / 2 | x.long() // 2 | x.long() * 0.5 | x.int() + 1 | x.to(torch.bool)
        (x.abs() * 9).byte() * 40 | x.long().clamp(-0.5, 0.5)
        1 / (-x.long()).float().clamp(0, 0).atan2(-x.abs()) | x.long().exp() | x.to(self.order)
        x.type_as(self.mask) | x.to(x.device, torch.long, copy=True) | x.cpu().data
        (torch.full_like(x, 1000.0) - self.mean)[..., :1] * 1e4 | x.long().masked_fill(x > 0, 2.7)
        x.long() + torch.tensor(0.5) | (x > 0).sum(1) | x.sum(1, dtype=torch.long)""",
    "reductions": """
        x.sum() | x.sum([0, 2], True) | x.mean(-2) | x.prod(2) | x.amax([1, 2]) | x.amin(1, True)
        x.max() | x.max(1)[0] | x.min(-1, True)[1] | x.argmax() | x.argmin(1, True) | x.sum().argmax()
        x.logsumexp(1) | x.std() | x.var(None) | x.var(False) | x.std(1, False, True)
        x.var([1, 2], correction=2) | (x > 1).any(1) | (x > -2).all() | torch.norm(x, dim=1)
        x.norm(3, [2], True) | torch.linalg.norm(x, dim=-1) | torch.linalg.norm(x, 1, [1])
        torch.linalg.vector_norm(x, float('inf'), 1)""",
    "layouts": """
        x.view(-1, 6).t() | x.permute(2, 0, 1).reshape(2, 6) | x.transpose(1, 2).flatten(1)
        x.unflatten(2, [2, 2]) | x.squeeze() | x.squeeze(1) | x.squeeze([0, 1])
        x.unsqueeze(-2).expand(2, -1, 2, -1) | x[0].T | x.mT | x[:, 1:, ::3] | x[..., -3:-1] | x[:, -1]
        x.narrow(2, -3, 2) | x[:, :99] | x.repeat(2, 1, 2, 3) | x.split(3, 2)[1]
        x.split(self.sizes, -1)[1] | x.chunk(2, 1)[1] | x.unbind(2)[2] | x.flip([1, 2])
        torch.stack([x, -x], -1) | torch.cat([x, x > 0], 1) | torch.hstack([x, x]) | x.roll(5)
        x.roll([1, -1], [1, 2]) | F.pad(x, [1, -1, 0, 2], value=0.5) | F.pad(x, [2, 1], 'reflect')
        F.pad(x, [2, 1], 'replicate') | F.pad(x, [2, 1], 'circular')
        torch.broadcast_tensors([x[:, :1], self.w.t()])[0]""",
    "indexing": """
        x[:, :, self.order] | x[:, :, self.mask] | x[:, [0, -1], [1, 2]] | x[[0, 0], :, [1, 2]]
        self.w[x.argmax(2) - 4] | x.index_select(2, self.order) | x.index_select(1, x[0].argmax(0))
        F.embedding(x.argmax(2), self.w, 1) | x.gather(2, x.argmin(2, True))
        x.gather(2, self.order.view(1, 1, 3)) | F.one_hot(x.argmax(2), 5)""",
    "making": """
        x + torch.arange(4) | x * torch.arange(0.5, 2.5, 0.5) | x + torch.tensor([[1], [2], [3]]) / 2
        x.new_ones([2]) * x.sum() | x + torch.full([4], 2.7, dtype=torch.long) | x + torch.zeros_like(x)
        x * torch.as_tensor([0.5]) | x * torch.full([4], 3) / 2 | x * self.gains['a']
        x * (7 // -2 + 7 % -2 + 7 / 2 + 2**-1) | x * max(self.sizes) | x * min(2, 1.5) | x * len(x[0])
        x * (x.dim() // 0.2) | x * abs(-x.dim()) | x * float(self.w[0, 1]) | x * int(self.w[0, 0] * 2.5)
        x * x.shape[1:][-1] | x * (x.numel() + x.dim())""",
    "products": """
        x @ self.w | x @ self.w[:, 0] | self.w[0] @ x | x[0, 0] @ x[0, 1] | x @ x.mT | self.w @ x
        x[0].mm(self.w) | x @ self.w.expand(2, 4, 3) | x.bmm(x.mT)
        torch.addmm(self.w[0], x[0], self.w, beta=0.5, alpha=2) | F.linear(x, x[0], x[0, :, 0])
        F.linear(x, self.w[:, 0]) | F.rms_norm(x, [4], self.w[:, 0], 0.1)""",
}  # fmt: skip


def joined(expressions):
    parts = ", ".join(f"({it}).flatten().float()" for it in expressions)
    # Asking for the third axis leaves no doubt that it takes a batch.
    return scripted(f"torch.cat([{parts}])[None] * (x.size(2) / 4)", **HELD)


@pytest.mark.parametrize("group", GROUPS)
def test_calls_give_what_torch_gives(group, path):
    expressions = [it.strip() for line in GROUPS[group].strip().splitlines() for it in line.split(" | ")]
    check(saved(joined(expressions), path), (3, 4))


def test_functions_of_one_element(path):
    names = [
        name for (operands, gives), names in pointwise.SIGNATURES.items() for name in names.split()
        if operands == "input" and gives in ("float", "same", "bool")
    ]  # fmt: skip
    inside = "(x.sigmoid() * 0.8 + 0.1)"
    check(saved(joined(f"torch.{name}({inside} + {name == 'acosh':d})" for name in names), path), (3, 4))


NETWORKS = {
    "images": ((3, 9, 10), lambda: [
        nn.Conv2d(3, 4, (3, 2), (2, 1), (1, 2), (1, 2)), nn.BatchNorm2d(4, 0.1), nn.ReLU(inplace=True),
        nn.Conv2d(4, 4, 2, padding="same", groups=2, bias=False), nn.MaxPool2d(2, (1, 2), 1, ceil_mode=True),
        nn.GroupNorm(2, 4), nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"), nn.Dropout2d(),
        nn.AvgPool2d(3, 2, 1, True, False), nn.InstanceNorm2d(2, affine=True), nn.AdaptiveAvgPool2d((3, 2)),
        nn.AdaptiveMaxPool2d(2), nn.LayerNorm([2, 2], 0.1), nn.Flatten(),
    ]),
    "histories": ((3, 20), lambda: [
        nn.Conv1d(3, 4, 3, 2, 1), nn.BatchNorm1d(4, affine=False), nn.PReLU(4), nn.MaxPool1d(2, 1, 1, 2),
        nn.AvgPool1d(2), nn.AdaptiveAvgPool1d(3), nn.AdaptiveMaxPool1d(2), nn.Flatten(),
        nn.Linear(8, 2, False),
    ]),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("is_traced", [False, True])
def test_layers(name, is_traced, path):
    shape, layers = NETWORKS[name]
    network = disturbed(nn.Sequential(*layers()))
    if is_traced:
        network = jit.trace(network.eval(), torch.zeros(1, *shape), check_trace=False)
    check(saved(network, path), shape)


def test_layers_and_activations_are_recovered(path):
    layers = nn.Linear(4, 5), nn.LayerNorm(5), nn.ELU(inplace=True), nn.Linear(5, 2)
    body = "y = self.net(x.clamp(-5, 5)) @ self.w + self.w[0]; y * y.sigmoid()"
    policy = check(saved(scripted(body, net=disturbed(nn.Sequential(*layers)), w=HELD["w"][:2]), path), (4,))
    assert kinds(policy) == ["clip", "linear", "layer_norm", "elu", "linear", "linear", "silu"]


@pytest.mark.parametrize(
    "body",
    [
        "return torch.addmm(torch.select(self.w, 0, 0), x, torch.t(torch.t(self.w)), beta=1, alpha=1)",
        "return torch.add(torch.slice(x, 1, 1, 9223372036854775807, 1), 2, 3)",
        "return torch.add_(torch.matmul(x, self.w), torch.select(self.w, 0, 1), alpha=2)",
        "return torch.to(torch.to(x, 4, False, False, None), torch.device('cpu'), 6, False, False, None)",
        "return torch.to(x, dtype=4, layout=0, device=torch.device('cpu'), pin_memory=False, "
        "non_blocking=False, copy=False, memory_format=None)",
        "return torch.div(torch.to(torch.mul(x, 9), 4), 2)",
        "return torch.to(torch.to(x, 4), torch.full([1], 3))",
        "n = torch.floor_divide(ops.prim.NumToTensor(torch.size(x, 1)), 2); "
        "return torch.mul(torch.view(x, [1, int(n), -1]), annotate(number, n))",
        "return torch.frobenius_norm(x, [1], True)",
        "return torch._convolution(torch.view(x, [1, 1, 4]), torch.view(self.w, [4, 1, 3]), None, "
        "[1], [1], [1], False, [0], 1, False, False, True)",
    ],
)
def test_spellings_of_older_torch(body, path):
    check(with_code(path, body, version=3, w=HELD["w"]), (4,))
