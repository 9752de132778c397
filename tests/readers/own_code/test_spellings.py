"""Expressions over tensors, arrays and Python's own values, each run for real and followed from its text.

Spellings are parted by " | ", and may start with statements. Those of one paragraph share one source.
"""

import contextlib
import re

import pytest
import torch

import rebuild
from rebuild.readers.own_code.following import arrays, builtins, layers, sampling, tensors
from rebuild.symbolic_torch.functions.spellings import TORCH
from rebuild.symbolic_torch.modules import LAYERS
from tests.support.own_code import (
    IMPORTS,
    assert_acts_alike,
    observations,
    run_script,
    true_actions,
    write_project,
)

pytestmark = pytest.mark.slow

VALUES = {
    "x": "scores.clone()",  # [3, 4]
    "a": "scores.detach().numpy().copy()",
    "v": "scores[0].detach().numpy().copy()",
    "n": "scores[0, 0].item()",
    "i": "scores[:, 0].argmax()",
    "w": "self.w",  # [4, 3]
}
SOURCE = """
def flat(value):
    '''The numbers of a value, its shape, and whether it is a tensor.'''
    if isinstance(value, (list, tuple)):
        return torch.cat([*map(flat, value), torch.tensor([len(value)]).float()])
    tensor = value if torch.is_tensor(value) else torch.tensor(np.array(value))
    marks = [*tensor.shape, tensor.ndim, int(torch.is_tensor(value))]
    return torch.cat([tensor.float().reshape(-1), torch.tensor(marks).float()])

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.w = nn.Linear(5, 12), nn.Parameter(torch.zeros(4, 3))
        {layers}

    def forward(self, obs):
        scores = self.fc(obs).view(3, 4)
        return flat([scores, {calls}])
"""

UNARY = "tanh exp expm1 abs absolute sign floor ceil trunc sin cos arctan square negative rint"
BINARY = "maximum minimum add subtract multiply divide true_divide arctan2"
REDUCING = "sum mean prod std var argmax argmin max min"
ARRAYS = f"""
    {" | ".join(f"np.{name}(a) | np.{name}(-0.7)" for name in UNARY.split())}

    np.log(abs(a)) | np.log1p(abs(a)) | np.log2(abs(a)) | np.log10(abs(a)) | np.sqrt(abs(a)) | np.tan(a / 9)
    np.isnan(np.log(a)) | np.isinf(a / 0) | np.isfinite(np.log(a)) | np.logical_not(a > 0) | np.sqrt(2)
    np.logical_and(a > 0, v > 0) | np.logical_or(a > 0, v > 0) | np.power(a, 2) | np.power(2, v) | np.exp(n)
    np.tanh([n, 1]) | np.sqrt(np.arange(3)) | np.floor(np.arange(3)) | np.rint(np.arange(4) + 0.5)

    {" | ".join(f"np.{name}(a, v) | np.{name}(2, v) | np.{name}(v, [1, 2, 3, 4])" for name in BINARY.split())}

    {" | ".join(f"np.{name}(a) | a.{name}(1) | a.{name}(axis=0, keepdims=True)" for name in REDUCING.split())}

    np.amax(a, (0, 1)) | np.amin(a, -1) | np.any(a > 1) | np.all(a > -1, 0) | (a > 0).any(1) | (a > 0).all()
    a.std(ddof=1) | np.var(a, 1, ddof=1) | (a > 0).mean() | (a > 0).sum(0) | np.prod((2, 3)) | np.sum([1, 2])
    np.mean([a, a * a], axis=0) | np.max([n, 0]) | np.argmax(a > 0, 1) | a.argmax(keepdims=True)
    np.linalg.norm(a) | np.linalg.norm(v, 1) | np.linalg.norm(a, axis=1, keepdims=True)
    np.linalg.norm(v, np.inf)

    np.float32(a) | np.float64(n) | np.double(v) | np.single(2) | np.int32(a * 3) | np.int64(n * 3)
    np.int_(a * 3) | np.uint8(abs(a) * 9) | np.bool_(a.round()) | a.astype(int) | a.astype("float64")
    a.astype(bool) | a.astype(np.int32) / 2 | a.astype(int) // 2 | a.astype(int) % 3 | a.astype(a.dtype)
    np.array([n, 1]) | np.array(v, ndmin=2) | np.array([v, v], dtype=int) | np.array(x.detach()) | np.array(n)
    np.asarray([[1, 2]]) | np.asanyarray(a) | np.atleast_1d(n) | np.atleast_2d(v) | np.array(range(3))

    np.asarray(a)[0] = 0; a | np.array(a)[0] = 0; a | np.copy(a)[0] = 0; a | a.copy()[0] = 0; a
    np.asarray(a, float)[0] = 0; a | a.astype("float32")[0] = 0; a | a.astype("float32", copy=False)[0] = 0; a
    a.ravel()[0] = 0; a | a.flatten()[0] = 0; a | a.T[0] = 0; a
    a.reshape(-1)[0] = 0; a | np.ascontiguousarray(a)[0] = 0; a
    np.atleast_2d(v)[0] = 0; v | a[None].squeeze()[0] = 0; a | k = v[0]; v[0] = 9; k | k = v[0]; k += 1; v
    np.asarray(x.detach())[0] = 0; x | v[::-1][0] = 0; v | v[1:] += v[:-1]; v | v[:] = v[::-1]; v

    np.stack([v, v * 2], 1) | np.hstack([v, n]) | np.hstack((a, a)) | np.vstack([a, v]) | np.concatenate(a)
    np.concatenate([v, [1, n]]) | np.concatenate((a, a), axis=-1) | np.concatenate([a, v], None)
    np.append(a, 1) | np.append(a, [v], 0) | np.expand_dims(a, -1) | np.squeeze(a[None, :1]) | np.ravel(a.T)
    a[None, :1].squeeze(1) | np.reshape(a, (2, 6)) | a.reshape(2, -1) | a.reshape([6, 2]) | np.transpose(a)
    a[None].transpose(2, 0, 1) | np.transpose(a[None], axes=(1, 0, 2)) | np.moveaxis(a[None], 0, -1)
    np.swapaxes(a, 0, 1) | a.swapaxes(-1, 0) | a.transpose((1, 0))

    np.zeros(2) | np.ones((2, 1), int) | np.full(2, 3) / 2 | np.full((2,), fill_value=0.5) | np.full(2, n)
    k = np.empty(4); k[:] = v; k | np.zeros_like(a) | np.ones_like(v, dtype=int) | np.eye(3)[a[:, 0].argmax()]
    k = np.zeros(4, dtype=int); k[:] = v * 3; k | np.identity(2) | np.arange(1, 7, 2) | np.arange(0, 1, 0.25)
    np.linspace(-1, 1, 5) | np.shape(a) | np.ndim(v) | np.isscalar(n) | np.isscalar(v) | a.shape | a.ndim
    a.size | len(a) | np.pi * np.e | np.minimum(v, np.inf) | np.isnan(np.nan) | v[np.newaxis]

    np.clip(a, -1, 1) | a.clip(0) | a.clip(max=0.5) | np.clip(a, a_min=None, a_max=v) | np.clip(3, 0, 1)
    np.clip(v, [0, -1, 0, -1], 1) | np.clip(n, -1, 1) | np.clip(a.argmax(1), 0.5, 2) | np.where(a > 0, a, 0)
    np.where(v.round(), 1, -1.5) | np.round(a, 1) | np.around(a) | a.round() | np.round(2.5) | np.dot(a, v)
    v.dot(v) | np.matmul(a, a.T) | a @ v | np.nan_to_num(np.log(a)) | np.nan_to_num(np.log(a), nan=2.0)
    v[:1].item() | a.item(5) | a.tolist() | a // 0.7 | a % 0.7 | 2**v | -v | +v | 1 - v | 1 / v | ~(a > 0)
    (a > 0) & (v > 0) | (a > 0) ^ (v > 0) | (a > 0) + (v > 0) | (a > 0) * 2 | v * [1, 2, 3, 4] | v == v.max()
"""
TENSORS = """
    torch.tensor(a) | torch.tensor([n, 1]) | torch.tensor([v, v], dtype=torch.double) | torch.tensor(2) / 4
    torch.as_tensor(a, dtype=float, device="cpu") | torch.from_numpy(v)
    torch.Tensor(a) | torch.Tensor([1, 2])
    torch.FloatTensor([v]) | torch.DoubleTensor([n]) | torch.LongTensor([1, 2]) | torch.IntTensor([3])
    torch.ByteTensor([200]) | torch.BoolTensor([True, False]) | x.new_tensor([1, 2]) | torch.Size([1, 2])
    torch.from_numpy(np.array(n)) | torch.tensor(a * 3, dtype=torch.long)
    torch.zeros(2, 1) | torch.ones(size=(2,)) | torch.full((2,), 3) | k = torch.empty(4); k[:] = x[0]; k
    k = torch.empty(4); k.copy_(x[0]); k | torch.pi * torch.e | x.clamp(-torch.inf, 0) | math.isnan(torch.nan)

    torch.tensor(a)[0] = 0; a | torch.as_tensor(a)[0] = 0; a | torch.from_numpy(a)[0] = 0; a
    torch.as_tensor(a, dtype=float)[0] = 0; a
    x.numpy()[0] = 0; x | x.detach()[0] = 0; x | x.data[0] = 0; x | x.float()[0] = 0; x | x.cpu()[0] = 0; x
    x.double()[0] = 0; x | x.to("cpu")[0] = 0; x | x.contiguous()[0] = 0; x
    x.ravel()[0] = 0; x | x.to(torch.device("cpu"))[0] = 0; x
    k = x; x.unsqueeze_(0); k | k = x.detach(); x.transpose_(0, 1); k, x | x[None].squeeze_(0)

    x.shape | x.ndim | x.ndimension() | x.nelement() | x.size(-1) | x.shape.numel() | x.T | x[None].mT
    x.is_cuda | x.to(x.device) | i.to(x.dtype) / 2 | x.type(torch.LongTensor) | x.type("torch.IntTensor")
    x.type(torch.int64) | i.type_as(x) | x.to(int) | x.to(i)
    x.tolist() | i.item() | w.dtype == torch.float32
    x.requires_grad_(False) | torch.is_tensor(a) | x.to("cuda" if torch.cuda.is_available() else "cpu")
    x.to("mps" if torch.backends.mps.is_available() else "cpu") | torch.autograd.Variable(x)
    F.dropout(x, 0.5, False) | F.dropout1d(x, training=False) | F.dropout2d(x[None, None], training=False)
    F.alpha_dropout(x) | torch.no_grad()(torch.tanh)(x) | torch.inference_mode()(torch.tanh)(x)
    torch.enable_grad()(torch.tanh)(x) | torch.set_grad_enabled(False)(torch.tanh)(x)
    torch.jit.export(lambda t: -t)(x) | torch.jit.ignore(lambda t: -t)(x) | torch.jit.unused(lambda t: -t)(x)

    x @ w | x // 0.7 | x % 0.7 | 2**x | 1 - x | 1 / x | -x | +x | abs(x) | ~(x > 0) | (x > 0) & (x < 1)
    x != x.max() | i / 2 | i * 0.5 | x * np.float32(2) | x * n | x + torch.from_numpy(v) | x.max(1).indices
    k = x; k += 1; x | k = x; k //= 0.7; x | k = x; k **= 2; x | k = x; k %= 0.7; x | p, r, s = x; r
"""
KEYS = """
    1 | -1, 2 | 1: | :, ::2 | ..., -1 | None | :, None, 1:3 | ..., None | -9:9 | [2, 0] | :, [1, 0, 3]
    [0, 1], [3, 2] | (0, 2), 1: | range(2) | [True, False, True] | 1, [0, 2] | [[0], [2]], [1, 3] | () | ...
"""
SUBSCRIPTS = "\n\n".join(
    " | ".join(form.format(key.strip()) for key in re.split(r" \| |\n", KEYS.strip()))
    for form in ("x[{}]", "a[{}]", "x[{}] = 7; x", "a[{}] *= 2; a")
) + """

    x[i] | x[:, i] | x[i, i] | x[i.item()] | a[i.item()] | x[x.argmax(0)] | x[torch.arange(3), x.argmax(1)]
    a[np.arange(3), a.argmax(1)] | x[torch.tensor(1)] | x[np.array([1, 0])] | a[::-1] | a[:, 3:0:-2]
    v[v.argmin()] | w[i] | x[:, [0, 0]] | x[i, 1:] | x[: torch.tensor(2)] | x[torch.tensor(1)].zero_(); x

    x[x > 0] = 0; x | a[a < 0] = -1; a | x[i] = 0; x
    x[0] = x[1]; x | x[:, 0] = w[0]; x | v[v.argmax()] = 0; v
    x[0] = x[None, 1]; x | a[0] = [1, 2, n, 4]; a | x[[0, 2]] = -x[1]; x | x[1, 1:] += 1; x | x[i, i] += 1; x
    x[x[:, 0] > 0] = 1; x | x[0, 0] = n * 2; x | k = [0, 0, 0]; k[i.item()] = 1; k
"""  # fmt: skip
PYTHON = """
    int(n * 3) | int(-2.7) | int("3") | float(i) | float("inf") > n | bool(2) | bool(i) | int(n > 0) | abs(n)
    round(n * 3) | round(2.5) | round(1.26, 1) | pow(n, 2) | divmod(n, 0.7) | divmod(-7, 2) | max(n, 0)
    min(v) | max(x[0]) | max(1, 2.5) | min([3, 2]) | max(-1, min(1, n)) | sum(x) | sum([n, 1], 2) | sum(v)
    any([0, 1]) | all(k > 1 for k in (1, 2)) | len(x) | list(v) | tuple(x) | list(range(5, 0, -2))
    sorted([3, 1, 2], reverse=True) | sorted(set([2, 1, 2])) | x[slice(1, None)] | next(iter(x))
    next(iter([]), 3) | list(reversed([n, 1])) | list(enumerate(v, 1)) | list(zip(v, [1, 2]))
    list(map(pow, v, [2, 3])) | list(filter(None, [0, 1])) | list(filter(lambda k: k > 1, [1, 2]))
    max([1, -2], key=abs) | sorted([1, -2], key=lambda k: -k * k)

    isinstance(x, torch.Tensor) | isinstance(a, (list, np.ndarray)) | isinstance(True, int) | type(1) is int
    isinstance(self.fc, nn.Linear) | isinstance(self.fc, nn.modules.batchnorm._BatchNorm) | type(self) is Net
    type(a) == np.ndarray | type(x) is torch.Tensor | callable(self.fc) | callable(1) | callable(torch.tanh)
    getattr(torch, "tanh")(x) | getattr(self, "absent", 2) | hasattr(x, "numpy") | hasattr(a, "numpy")
    hasattr(self, "fc") | k = types.SimpleNamespace(p=1); setattr(k, "p", n); vars(k)["p"]
    print(end="") is None
    k = np.array(v.tolist()); t = torch.from_numpy(k).float(); k *= 2; t
    k = np.array([-n, 2 * n]); t = torch.from_numpy(k).float(); k *= 2; t
    k = np.array([v[0], v[1]]); t = torch.from_numpy(k).float(); k *= 2; t
    str(1) == "1" | format(2, "02d") == "02" | f"{1.5:.2f}{'a'!r}" == "1.50'a'" | "%d" % 2 == "2"
    str([1, "a"]) == "[1, 'a']" | typing.cast(int, n) | typing.final(abs)(n)

    math.sqrt(abs(n)) | math.exp(n) | math.log(abs(n)) | math.log(8, 2) | math.log2(8) | math.log10(abs(n))
    math.floor(n) | math.ceil(n) | math.pow(n, 2) | math.sin(n) | math.cos(n) | math.tan(n / 9) | math.tanh(n)
    math.atan(n) | math.atan2(n, 2) | math.radians(90)
    math.degrees(1) | math.fabs(-2) | math.isnan(math.nan)
    math.isinf(math.inf) | math.gcd(4, 6) | math.prod(x.shape) | math.pi + math.e + math.tau | math.isnan(n)
    operator.add(x, 1) | operator.mul(n, 2) | functools.reduce(operator.mul, x.shape, 2)
    functools.reduce(torch.maximum, x) | functools.partial(torch.clamp, min=0)(x, max=1)
    functools.wraps(abs)(lambda k: -k)(n) | list(itertools.chain(v, [1])) | list(itertools.pairwise(v))

    copy.copy(a)[0] = 0; a | copy.copy(x)[0] = 0; x | copy.deepcopy(x)[0] = 0; x | copy.copy([a])[0][0] = 0; a
    k = copy.deepcopy([a, a]); k[0][0] = 0; k, a | list(collections.OrderedDict([("p", n)], r=1).values())
    collections.namedtuple("P", "p r")(1, r=n).r | dict(zip("pr", v))["r"] | {"p": n}.get("r", 2)
    k = {"p": n}; k.update(r=1); k.setdefault("p", 2), k.pop("r"), len(k) | [k for _, k in {"p": n}.items()]
    k = {1: n}; j = k.copy(); k.clear(); list(j.keys()), len(k)
    k = {1}; k.add(2); k.discard(1); 2 in k, 1 in k
    k = [n]; k.append(1); k.insert(0, 2); k.extend(v); k.reverse(); k.pop(), k | k = [n]; k.copy().clear(); k
    k = [3, 1, 2, 1]; k.remove(1); k.sort(); k, k.index(2), k.count(1) | k = v.tolist(); k.index(max(k))
    np.array([[0, 1], [2, 3], [4, 5]][i]) | {0: 1.5, 1: 2, 2: 3}[i.item()] | np.prod(a.shape).item()

    " Ab ".strip().lower().upper() == "AB" | " a ".lstrip().rstrip().title().casefold().capitalize() == "A"
    "ab".startswith("a") | "ab".endswith("a") | "1".isdigit() | "abb".find("b") | "abb".count("b")
    [int(k) for k in "1,2".split(",")] | "a.b.c".rsplit(".", 1)[0].partition(".")[2] == "b" | "ab".index("b")
    "abc".removeprefix("a").removesuffix("c").rpartition("b")[1] == "b" | "-".join("ab") == "a-b"
    "fc{}".format(1).replace("1", "2") == "fc2"
"""
# A draw, and after "->" what stands for it.
DRAWS = """
    x + torch.randn(4) -> x | x - 0.1 * torch.randn_like(x) -> x | a + np.random.randn(4) / 2 -> a
    a + np.random.standard_normal(4).astype("float32") -> a | torch.normal(x, 1.0) -> x
    torch.normal(mean=x, std=x.exp()) -> x | np.random.normal(a, 0.1) -> a | a + np.random.normal(size=4) -> a
    n + random.gauss(0, 1) -> n | random.normalvariate(n, 1) -> n | n + random.Random(0).gauss(0, 1) -> n
    a + np.random.default_rng(0).normal(0, 1, 4) -> a | a + np.random.RandomState(0).randn(4) -> a
    x + (torch.randn(4) * 0.2).clamp(-0.5, 0.5) -> x | x + torch.from_numpy(np.random.randn(4)).float() -> x
    a + np.clip(np.random.randn(4), -1, 1) -> a | x += torch.randn(4); x -> x | torch.randn(4) - x -> -x
    x + torch.distributions.utils._standard_normal((4,), torch.float32, "cpu") -> x
    a + np.random.normal(1, 0.1, 4) -> a + 1 | a + np.random.uniform(-0.1, 0.1, 4) -> a
    x + torch.distributions.utils._standard_normal(x.shape, x.dtype, x.device) -> x

    torch.multinomial(x.exp(), 1) -> x.argmax(1, True)
    x.exp().multinomial(num_samples=1) -> x.argmax(1, True)
    torch.bernoulli(x.sigmoid()) -> (x > 0).float() | x.sigmoid().bernoulli() -> (x > 0).float()
    np.random.choice(4, p=x[0].softmax(0).numpy()) -> v.argmax()
    np.random.choice([5, 6, 7, 9], 1, p=x[0].softmax(0).numpy()) -> np.array([5, 6, 7, 9])[[v.argmax()]]
    random.choices(range(4), np.exp(v)) -> [v.argmax()]
    F.gumbel_softmax(x, hard=True) -> F.one_hot(x.argmax(1), 4).float()

    D.Normal(x, 1.0).sample() -> x | D.Normal(x[0], x.exp()).rsample() -> x[0].expand(3, 4)
    D.Normal(loc=x, scale=2).sample((1,)) -> x[None] | D.Laplace(x, 1).sample() -> x
    x + D.Normal(0, 1).sample() -> x | D.MultivariateNormal(x, torch.eye(4)).sample() -> x
    D.Categorical(x.exp()).sample() -> x.argmax(1) | D.Categorical(logits=x).sample() -> x.argmax(1)
    D.OneHotCategorical(logits=x).sample() -> F.one_hot(x.argmax(1), 4).float()
    D.Bernoulli(x.sigmoid()).sample() -> (x > 0).float() | D.Bernoulli(logits=x).sample() -> (x > 0).float()
    D.Independent(D.Normal(x, 1), 1).sample() -> x
    D.TransformedDistribution(D.Normal(x, 1), D.TanhTransform()).rsample() -> x.tanh()
    k = [D.SigmoidTransform(), D.AffineTransform(1, 2)]; D.TransformedDistribution(D.Normal(x, 1), k).sample() -> 1 + 2 * x.sigmoid()

    D.Normal(x, 1).mean | D.Normal(x, x[0].exp()).stddev | D.Laplace(x, 1).mode | D.Normal(x, 1).loc
    D.Categorical(x.exp()).probs | D.Categorical(logits=x).probs | D.Categorical(logits=x).logits
    D.Categorical(logits=x).mode | D.Independent(D.Normal(x, 1), 1).mean | D.Beta(x.exp(), 2.0).mean
    D.Normal(x, 2.0).stddev | D.Laplace(x[0], x.exp()).mean | D.Bernoulli(logits=x).probs
"""  # noqa: E501
WITHOUT_A_MODE = """
    random.random() | random.uniform(0, 1) | random.randint(0, 2)
    random.randrange(3) | random.choice([0, 1])
    random.sample([0, 1], 1)[0] | random.getrandbits(1) | torch.rand(()) | torch.rand_like(x)[0, 0]
    torch.randint(2, ()) | torch.randint_like(x, 2)[0, 0] | torch.randperm(2)[0] | np.random.rand()
    np.random.random() | np.random.random_sample() | np.random.ranf()
    np.random.sample() | np.random.uniform()
    np.random.randint(2) | np.random.default_rng().integers(2) | np.random.random_integers(0, 1)
    np.random.binomial(1, 0.5) | np.random.permutation(2)[0] | np.random.choice(2) | random.choices([0, 1])[0]
"""
# What depends on strides, on torch's version or on the order of writes, and what has no op.
MAY_BE_REFUSED = """
    n + np.random.randn(4) -> n + np.zeros(4)
    a.T.ravel()[0] = 0; a | np.ascontiguousarray(a.T)[0] = 0; a | x.T.contiguous()[0] = 0; x
    x.T.reshape(-1)[0] = 0; x | torch.Tensor(a)[0] = 0; a | torch.FloatTensor(a)[0] = 0; a | a[[0, 0]] += 1; a
    x[:, [0, 0]] = 7; x | np.linalg.norm(a, 2) | np.linalg.norm(a, "fro") | a[None][0, :, [0, 1]]
    np.dot(a[None], a.T[None]) | a.astype(np.float16) | round(n, 1) | x[x > 0].sum() | np.sort(v)
    np.array([[0, 1], [2, 3], [4, 5]][i] * 2) | v.tolist() * 2
"""
# The layers that tests/symbolic_torch/test_routes.py does not send. Each is `self.layer`.
CALLED_LAYERS = {
    "nn.Embedding(4, 2, padding_idx=0)": "layer(x.argmax(1))",
    "nn.Dropout3d().eval()": "layer(x[None, None])",
    "nn.LazyLinear(2)": "layer(x)",
    "nn.LazyConv1d(2, 3, padding=1)": "layer(x)",
    "nn.LazyConv2d(2, (2, 3), bias=False)": "layer(x[None])",
    "nn.LazyBatchNorm1d().eval()": "layer(x)",
    "nn.LazyBatchNorm2d().eval()": "layer(x[None, None])",
    "nn.LSTM(4, 3, 2)": "layer(x) | layer(x[:, None]) | layer(x, (x[:2, :3], x[1:, 1:]))",
    "nn.GRU(4, 3, bias=False, batch_first=True)": "layer(x[None]) | layer(x, hx=x[:1, :3])",
    "nn.RNN(4, 3, 2, 'relu')": "layer.flatten_parameters(); layer(x) | layer(x[None], x.new_ones(2, 3, 3))",
    "nn.LSTMCell(4, 3)": "layer(x) | layer(x[0], (x[1, :3], x[2, :3]))",
    "nn.GRUCell(4, 3, False)": "layer(x[0]) | layer(x, x[:, 1:])",
    "nn.RNNCell(4, 3, nonlinearity='relu')": "layer(x) | layer(x, x[:, 1:])",
}
RECURRENT = """
class Net(nn.Module):
    def __init__(self, inputs=5, width=3, depth=2):
        super().__init__()
        self.memory, self.out = nn.{layer}, nn.Linear(width, 2)

    def forward(self, x, {state}):
        {step}
"""
CARRIED = {
    "LSTM(inputs, width, depth)": ("s", "y, s = self.memory(x.view(1, 1, -1), s); return self.out(y), s"),
    "LSTM(inputs, width, batch_first=True)": (
        "h, c",
        "y, (h, c) = self.memory(x[:, None], (h, c)); return self.out(y[:, -1]), h, c",
    ),
    "GRU(inputs, width, depth)": ("s=None", "y, s = self.memory(x[None], s); return self.out(y[0]), s"),
    "RNN(inputs, width)": ("s", "y, s = self.memory(x, s); return self.out(y), s"),
    "LSTMCell(inputs, width)": ("s=None", "h, c = self.memory(x, s); return self.out(h), (h, c)"),
    "GRUCell(inputs, width)": ("s", "s = self.memory(x, s); return self.out(s), s"),
    "RNNCell(inputs, width)": ("s", "s = self.memory(x, s); return self.out(s), s"),
}


def spellings_in(text):
    return [spelling.strip() for spelling in re.split(r" \| |\n", text.strip())]


def source_of(spellings, layer):
    text = IMPORTS + SOURCE.format(
        layers=f"self.layer = {layer}",
        calls=", ".join(f"self.spelling{index}(scores)" for index in range(len(spellings))),
    )
    for index, spelling in enumerate(spellings):
        *statements, result = spelling.split("; ")
        used = {name: x for name, x in (VALUES | {"layer": "self.layer"}).items() if name in words(spelling)}
        lines = [*(f"{name} = {value}" for name, value in used.items()), *statements, f"return {result}"]
        text += f"    def spelling{index}(self, scores): {'; '.join(lines)}\n"
    return text


def words(text):
    return set(re.findall(r"\w+", text))


def compare(spellings, layer, folder):
    written = source_of([spelling.partition(" -> ")[0] for spelling in spellings], layer)
    meant = source_of([spelling.rpartition(" -> ")[2] for spelling in spellings], layer)
    network, episode = run_script(meant)["Net"](), observations(5, steps=4)

    def act(obs):
        return network(torch.from_numpy(obs))

    true_actions(act, episode[:1])  # A lazy layer gets its shape.
    weights, source = write_project(folder, written, network)
    options = {"head": "none", "obs_shape": (5,), "accept": ["memory"] if "Cell" in str(layer) else []}
    policy = rebuild.extract(weights, source=f"{source}:Net.forward", **options)
    assert_acts_alike(policy, episode, true_actions(act, episode))


def check(spellings, folder, layer=None):
    """Compares them all at once, and one by one only to name those that fail."""

    def faults(some):
        try:
            compare(some, layer, folder)
        except (AssertionError, rebuild.RebuildError) as error:
            named = [fault for each in some for fault in faults([each])] if some[1:] else []
            return named or [f"{' | '.join(some)}: {' '.join(str(error).split())[:250]}"]
        return []

    if found := faults(spellings):
        pytest.fail("\n".join(found), pytrace=False)


TABLES = {"arrays": ARRAYS, "tensors": TENSORS, "subscripts": SUBSCRIPTS, "python": PYTHON, "draws": DRAWS}
PARAGRAPHS = {
    f"{name}-{index}": text
    for name, table in TABLES.items()
    for index, text in enumerate(table.split("\n\n"))
}


@pytest.mark.parametrize("name", PARAGRAPHS)
def test_a_spelling_gives_what_python_gives(name, tmp_path):
    check(spellings_in(PARAGRAPHS[name]), tmp_path)


@pytest.mark.parametrize("spelling", spellings_in(MAY_BE_REFUSED))
def test_a_doubtful_spelling_is_right_or_refused(spelling, tmp_path):
    with contextlib.suppress(rebuild.UnsupportedError):
        compare([spelling], None, tmp_path)


@pytest.mark.parametrize("draw", spellings_in(WITHOUT_A_MODE))
def test_a_draw_without_a_mode_may_decide_to_explore_and_is_no_action(draw, tmp_path):
    text = IMPORTS + (
        "class Net(nn.Linear):\n    def __init__(self): super().__init__(5, 3)\n"
        f"    def explore(self, obs): x = self(obs); return 0 if {draw} < 0.5 else x.argmax()\n"
        f"    def shake(self, obs): x = self(obs); return x + {draw}\n"
    )
    network, episode = run_script(text)["Net"](), observations(5)
    weights, source = write_project(tmp_path, text, network)
    expected = true_actions(lambda obs: network(torch.from_numpy(obs)).argmax(), episode)
    assert_acts_alike(rebuild.extract(weights, source=f"{source}:Net.explore"), episode, expected)
    with pytest.raises(rebuild.RebuildError, match="random"):
        rebuild.extract(weights, source=f"{source}:Net.shake", head="none")


@pytest.mark.parametrize("layer", CALLED_LAYERS)
def test_a_layer_gives_what_torch_gives(layer, tmp_path):
    check(spellings_in(CALLED_LAYERS[layer]), tmp_path, layer)


@pytest.mark.parametrize("layer", CARRIED)
def test_a_state_that_is_an_argument_and_a_result_is_carried(layer, tmp_path):
    parameters, step = CARRIED[layer]
    text = IMPORTS + RECURRENT.format(layer=layer, state=parameters, step=step)
    network, episode = run_script(text)["Net"](), observations(5)
    weights, source = write_project(tmp_path, text, network)
    state = [torch.zeros(1, 1, 3)] * 2 if parameters == "h, c" else [None]

    def act(obs):
        action, *state[:] = network(torch.from_numpy(obs)[None], *state)
        return action

    assert_acts_alike(
        rebuild.extract(weights, source=source, head="none"), episode, true_actions(act, episode)
    )


def test_every_function_and_layer_is_spelled():
    calls = {*arrays.CALLS, *tensors.CALLS, *sampling.CALLS, *builtins.CALLS} - {f"torch.{x}" for x in TORCH}
    names = {name.rpartition(".")[2] for name in calls} | (layers.NAMES - LAYERS.keys())
    spelled = words(" ".join([*TABLES.values(), WITHOUT_A_MODE, *CALLED_LAYERS]))
    needs_a_definition = "property staticmethod classmethod abstractmethod override dataclass field"
    compiles_or_reads = "compile script script_method load"
    before_numpy_2 = "float_ product"
    assert names - spelled == words(f"{needs_a_definition} {compiles_or_reads} {before_numpy_2}")
