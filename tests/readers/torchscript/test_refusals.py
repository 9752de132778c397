"""What is not followed is refused by name, and quickly."""

import enum

import pytest
import torch
from torch import nn

import rebuild
from rebuild import limits
from tests.support import jit
from tests.support.scripts import saved, scripted, with_code

HALVES = torch.zeros(2, 1, 4)
HELD = {
    "a": torch.zeros(1, 4), "first": HALVES[0], "second": HALVES[1], "low": torch.ones(4).half(), "n": 0,
    "count": torch.tensor(0), "large": torch.tensor(2**30), "past": [torch.zeros(1, 4)],
    "spread": torch.zeros(1, 1).expand(1, 4),
}  # fmt: skip


def refused(path, words, shape=(4,)):
    with pytest.raises(rebuild.RebuildError, match=words):
        rebuild.extract(path, obs_shape=shape)


@pytest.mark.parametrize(
    "body, words",
    [
        ("x.erfinv()", "uses torch.erfinv, which.*\n.*--trust-code"),
        ("x.relu().topk(3)[1]", "has ties, whose order is open.*\nUse a stable sort"),
        ("x.topk(2, sorted=False)[0]", "sorted=False"),
        ("x.double().sort()[0]", "torch.sort in float64"),
        ("x.cumsum(1, dtype=torch.uint8)", "torch.cumsum in uint8"),
        ("torch.bucketize(x, x[0])", "not one stored row"),
        ("torch.einsum('ii->i', [x.view(2, 2)])", "diagonal"),
        ("x.repeat_interleave(self.count)", "tensor of counts"),
        ("x.long().scatter_add(1, self.a.long(), x.long())", "reduce in int64"),
        ("x.scatter_add(1, x.argmax(1, True), x)", "computed from the observation"),
        ("y = x[0].clone(); y[x.argsort().view(2, 2)] = x.view(2, 2); y", "grid of computed indices"),
        ("F.pad(x, [-1, 1], 'reflect')", "negative width"),
        ("F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)", r"samples \(attention with dropout"),
        ("F.scaled_dot_product_attention(x, x, x, enable_gqa=True)", "enable_gqa"),
        ("F.interpolate(x.view(1, 1, 4), scale_factor=1.1)", "no whole size"),
        ("torch._C._nn.upsample_nearest1d(x.view(1, 1, 4), [6], 2.0)", "both a size and a scale"),
        ("F.interpolate(x.view(1, 1, 2, 2), 3, None, 'bilinear', True, None, True)", "both antialias and"),
        (
            "F.interpolate(x.view(1, 1, 4, 1), [2, 1], None, 'bilinear', False, None, True)",
            "resized to 2 by 1",
        ),
        ("x + torch.randn_like(x)", r"samples \(torch.randn_like\)"),
        ("F.dropout(x, 0.5, True)", r"samples \(dropout"),
        ("x if bool(x.sum() > 0) else -x", r"plain value \(bool\)"),
        ("x * x.max().item()", r"plain value \(item\)"),
        ("y: List[float] = x[0].tolist(); x * y[0]", r"plain value \(tolist\)"),
        ("for i in range(3):\n  x = x * 2; x", "has a loop in .*forward"),
        ("while x.dim() < 9:\n  x = x * 2; x", "has a loop"),
        ("assert x.size(-1) == 5, 'five'; x", "raises 'AssertionError: five'.*\nCheck --obs-shape"),
        ("x.softmax(0)", "one action for an observation with a batch axis, and another without"),
        ("x * self.low", r"float16\[4\]"),
        ("x * self.large", "integer above"),
        ("x.half()", "half precision"),
        ("x.double() > 0.1", "torch.gt in float64"),
        ("x * (torch.tensor(5000) * 5000 % 7)", "integer that float32 cannot hold"),
        ("torch.add(x, x, out=self.a)", "with out="),
        ("F.binary_cross_entropy_with_logits(x, x)", "weights or a reduction"),
        ("x.byte() < 300", "uint8 cannot hold"),
        ("x.div(2, rounding_mode='true')", "setting that is not known"),
        ("x * round(2.5 * x.dim())", "on plain numbers"),
        ("x.to(copy=True)", "neither a type nor a device"),
        ("x.long() & 3", "in int64"),
        ("x.long().add_(0.5)", "float32 into int64"),
        ("x.long().round(decimals=-1)", "with decimals"),
        ("x.sum(1, dtype=torch.uint8)", "in uint8"),
        ("x.long() @ x.long().t()", "torch.matmul in int64"),
        ("x[:, :1].std(1)", "too few elements"),
        ("torch.linalg.norm(x, 2)", "of a matrix"),
        ("torch.rrelu(x, 0.1, 0.2, True)", "in training mode"),
        ("torch.batch_norm(x, None, None, None, None, True, 0.1, 0.1, False)", "statistics of the batch"),
        ("x.view(1, 1, 2, 2).contiguous(memory_format=torch.channels_last)", "memory format"),
        ("x + torch.arange(0.5, 4.5, dtype=torch.long)", "wider type"),
        ("x[x > 0]", "shape depends on the data"),
        ("x[self.a > 0]", "select nothing"),
        ("F.one_hot(x.argmax(1))", "number of classes"),
        ("x.long().index_put_([self.count], x[0].long(), True)", "accumulate in int64"),
        ("x[x > 0] = x[0]; x", "shape depends on the data"),
        ("x[:, [1, 1]] = x[:, :2] * 2; x", "elements that repeat"),
        ("self.spread[0, 0] = x.sum(); self.spread", "elements that repeat"),
        ("x[:, 1:] = x[:, :-1]; x", "elements that it overwrites"),
        ("y = x.view(2, 2).t(); y.reshape(4).zero_(); x", "may or may not share"),
        ("self.first.add_(x); self.second * 2", "may or may not share"),
        ("self.a.add_(x); self.a = self.a * 2; self.a", "assigns a anew, and also changes it in place"),
        ("self.a = torch.cat([self.a, x]); self.a", r"changes a from float32\[1, 4\] to float32\[2, 4\]"),
        ("self.n += 1; x * self.n", "keeps n from one call to the next"),
        ("self.count += 1; x * self.count", "keeps count in int64"),
        ("self.past.append(x); self.past[0]", "changes a list"),
        # Shapes that torch would reject too.
        ("x.sum(2)", "no axis 2"),
        ("x[:, 4]", "reaches outside"),
        ("x[:, 4:]", "leave nothing.*wrong --obs-shape"),
        ("x[4:]", "leave nothing"),
        ("x[self.a[0, :2] == 0]", "mask of shape"),
        ("x[:, [4]]", "out of bounds"),
        ("x.index_select(1, self.count - 1)", "lies outside"),
        ("x.split([1, 2], 1)[0]", "do not make up 4"),
        ("a, b = x.chunk(4, -1); a", "4 values are unpacked into 2"),
        ("x * x.size(2)", "no axis 2"),
        ("x * x.shape[-1:][2]", "no item 2"),
        ("x.topk(5)[0]", "no element number 5"),
        ("torch.einsum('ijk', [x])", "does not fit 2 axes"),
        ("x.cross(x, 1)", "not vectors of three"),
        ("x[:, :3].cross(x[:, 1:], 0)", "does not have three elements"),
        ("torch.cdist(x, x[:, :2])", "not rows of one length"),
        ("torch._C._nn.upsample_nearest1d(x, [6])", "takes 3 axes"),
        ("x @ self.a", "cannot multiply"),
        ("x.bmm(x)", "takes 3 axes"),
        ("F.layer_norm(x, [2])", r"does not end in \[2\]"),
        ("torch.group_norm(x, 3)", "3 groups"),
        ("torch.batch_norm(x.sum(), None, None, self.a, self.a, False, 0.1, 0.1, False)", "no channels"),
        ("F.conv2d(x, self.a.view(1, 1, 2, 2))", "cannot apply a weight"),
    ],
)
def test_code(body, words, path):
    refused(saved(scripted(body, **HELD), path), words)


LSTM = "torch.lstm({}, [{h}, {h}], [{}], False, {}, 0.5, {}, {}, False)[0]"
H, W = "torch.view(x, [1, 1, 4])", "torch.ones([16, 4])"


@pytest.mark.parametrize(
    "body, words",
    [
        ("return (self).forward(x, )", "is recursive"),
        ("return (self).other(x, x)", "other arguments"),
        ("return (self).absent(x)", "no method absent"),
        ("return self.absent", "reads absent"),
        ("return __torch__.os.system(x)", "__torch__.os.system, which the file does not define"),
        ("return __import__('os')", "uses __import__"),
        ("return ops.custom.kernel(x)", "uses ops.custom.kernel"),
        ("return CLASS(x)", "makes an object"),
        ("import os", "statement of the kind Import"),
        ("x[0] = x", "target of the kind Subscript"),
        ("return x + x", "expression of the kind BinOp"),
        ("return x.grad", "attribute grad of a Tensor"),
        ("return x.numpy()", "calls numpy of a Tensor"),
        ("return (", "cannot be parsed"),
        ("if x:\n  pass", "branches on a Tensor"),
        ("return {x: x}", "as a key"),
        ("return x[0]", "getitem on a Tensor"),
        ("return torch.eq([x], [x])", "on a Tensor"),
        ("return torch.__is__(x, torch.detach(x))", "two objects"),
        ("return torch.__contains__('ab', 'a')", "on a str"),
        ("return torch.slice([1], None, None, -1)", "backwards"),
        ("return torch.mul(4611686018427387904, 2)", "overflows"),
        ("return torch.sum(x, 1.5)", "axis that is no number"),
        ("return torch.tensor([x])", "of tensors"),
        (
            "return torch.sum(x, unheard_of=1)",
            "arguments that rebuild does not follow .Tensor, unheard_of=.",
        ),
        ("return torch.floor_divide(x, 2)", "older torch rounded towards zero"),
        (f"return torch.convolution({H}, {H}, None, [1], [0], [1], True, [0], 1)", "transposed"),
        ("return " + LSTM.format(H, f"{W}, {W}", 1, False, True, h=H), "both directions"),
        ("return " + LSTM.format(H, f"{W}, {W}", 2, True, False, h=H), "samples"),
        ("return " + LSTM.format("x", f"{W}, {W}", 1, False, False, h=H), "does not fit a state"),
        (f"return torch.gru_cell(x, {H}, {W}, {W})", "does not fit a state"),
        ("return torch.gru_cell(x, x, torch.select(x, 0, 0), x)", "with projections"),
        ("return torch.view(x, 3)", "torch.view with arguments"),
        ("return torch._unwrap_optional(None)", "a value is None"),
        ("return None", "returns no tensor"),
        # Past a limit.
        ("return torch.zeros([1048576, 1048576])", "limit"),
        (f"return torch.adaptive_avg_pool2d({H}, [4000001, 3])", "limit"),
        ("return torch.arange(1099511627776)", "limit"),
        ("return torch.split(torch.zeros([1000000]), 1)", "limit"),
        ("a = [1]; " + "a = torch.add(a, a); " * 40 + "return x", "200,000 steps"),
        ("a = [1]; " + "a = [a, a]; " * 40 + "return torch.tensor(a)", "limit"),
        ("return " + "torch.neg(" * 150 + "x" + ")" * 150, "128 levels"),
        ("x = torch.t(x); " * 70 + "return x", "nested more than 64"),
        ("pass; " * (limits.SCRIPT_BYTES // 8) + "return x", "limit of 1,048,576 bytes"),
    ],
    ids=lambda it: it[:40],
)
def test_code_that_torch_does_not_write(body, words, path):
    with_code(path, body, version=3, more="  def other(self, x: Tensor) -> Tensor:\n    return x\n")
    refused(path, words)


class Mode(enum.Enum):
    WALK = 1


class Restoring(nn.Module):
    def forward(self, x):
        return x

    @torch.jit.export
    def __getstate__(self) -> tuple[bool]:
        return (self.training,)

    @torch.jit.export
    def __setstate__(self, state: tuple[bool]) -> None:
        self.training = state[0]


def halving(module, given: tuple[torch.Tensor], result: torch.Tensor) -> torch.Tensor:
    return result / 2


def test_modules(path):
    refused(saved(Restoring(), path), "__setstate__")
    hooked = nn.Linear(4, 2)
    hooked.register_forward_hook(halving)
    refused(saved(hooked, path), "has hooks")
    refused(saved(scripted("x + h", "x, h"), path), r"takes \(x, h\).*--obs-shape cannot")
    refused(saved(scripted("x['a']", "x: Dict[str, Tensor]"), path), r"takes \(x: Dict")
    refused(saved(scripted("x * self.mode.value", mode=Mode.WALK), path), "needs a saved .*Mode")
    refused(saved(nn.Linear(4, 2), path), r"not \[2, 4\].*\nCheck --obs-shape", shape=(5,))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_constant_that_a_trace_changes(path):
    class Tracing(nn.Module):
        def forward(self, x):
            return total.add_(x)

    total = torch.zeros(1, 4)
    refused(saved(jit.trace(Tracing(), total + 1, check_trace=False), path), "constant of the code")
