"""Writes a user's script at random: a network, perhaps an agent around it, and all that they are made of.

A method keeps a few tensors, arrays, lists, numbers and functions, which come to share memory. Its result mixes
all of them, so that one lost or spurious write shows. Nothing outlives a call and nothing branches on the data,
so every script can be followed.

In a template, `$t` is any of the tensors and `$T` is the same one at every mention. So too `$a` for arrays, `$l`
for lists of tensors, `$v` for narrow views, `$n` for numbers and `$f` for functions. The other marks are in `fill`.
"""

import random
import re
import textwrap
from typing import NamedTuple

from tests.support.own_code import IMPORTS

# fmt: off
FRESH = [
    "$t * $c", "$t - $t * $c", "torch.tanh($t) * $t.sigmoid()", "$t.clone()", "F.elu($t)", "-$t", "$t * $n",
    "$t.flip(-1)", "torch.cat([$t[:, 1:], $t[:, :1]], dim=1)", "torch.tensor($a).float()", "$t + $v.mean()",
    "torch.stack($l).mean(0)", "sum(part * $c for part in $l) / 3", "torch.where($T > 0, $T, $T * $c)",
    "$t.double().float()", "$t[:, list(range(w))]", "copy.deepcopy($t.detach())", "$t * self.gain", "$t * GAIN",
    "$t * self.own_gain", "$t * type(self).gain", "$t + TABLE['shift'][$i]", "$t - self.offset", "$t * self.scale",
    "functools.reduce(lambda p, r: p * 0.5 - r, $l[:3])", "$t * float($a[0, $i]) / 4", "$t + $t[0, $i].item()",
]
SHARED = [
    "$t", "$t.view(1, -1)", "$t[:]", "$t.t().T", "$t[0].unsqueeze(0)", "$t.detach()", "$t.data", "$t.float()",
    "$t.contiguous()", "$t.reshape(1, w)", "$l[$i]", "torch.from_numpy($a).float()", "$t.to('cpu')",
    "torch.as_tensor($a, dtype=torch.float32)", "$t.relu_()", "$t.mul_($c)", "($t if $b else $t)",
    "F.leaky_relu($t, 0.3, inplace=$b)", "$f($t)", "(lambda p, r=$t: r if $b else p)($t)",
    "self.static($t)", "self.of_class($t)", "self.step($t)", "helper($t)", "helper($t, k=$n)",
    "Pair($t, $t).second", "Box($t).value", "next(part for part in $l)", "dict(p=$t, r=$t)['r']",
]
ARRAYS = [
    "$a", "$t.detach().numpy()", "$t.detach().cpu().numpy().copy()", "$a * $c", "np.tanh($a) + $a * $c", "$a[:]",
    "$a.astype(np.float64)", "$a.astype(np.float32)", "np.asarray($a, dtype=np.float32)", "np.array($a)",
    "np.clip($a, -1, 1)", "$a.reshape(-1)[None]", "$a.T.T", "$a.ravel()[np.newaxis]", "$a.flatten()[None]",
    "$a - $a.mean()", "np.concatenate([$a[:, 1:], $a[:, :1]], axis=1)", "np.array([$a[0].tolist()])",
    "$a + np.linspace(0, 1, w)", "np.maximum($a, $a * $c)",
]
LISTS = [
    "$l", "[$e, $e]", "[$e] * 2", "$l[:]", "list($l)", "$l[::-1]", "$l[:2] + [$e]", "[*$l[-2:], $e]", "$l.copy()",
    "[part * $c for part in $l]", "[part for k, part in enumerate($l) if k != 2]", "copy.copy($l)",
    "[p - r for p, r in zip($l, reversed($l))]", "list(map($f, $l[:2]))", "[p * k for p in $l[:2] for k in (1, $c)]",
    "list({k: part for k, part in enumerate($l)}.values())", "copy.deepcopy([$t.detach()] * 2)",
]
FUNCTIONS = [
    "torch.tanh", "torch.relu_", "lambda p: p * $n", "lambda p, k=$n: p * k", "lambda p: p + $t * 0.5",
    "lambda p, r=$t: p - r", "functools.partial(helper, k=$n)", "self.step", "scaler($c)", "nn.ELU(inplace=$b)",
    "[lambda p: p * k for k in ($c, $c)][0]", "[lambda p, k=k: p * k for k in ($c, $c)][0]", "Shift($c)",
]
CONDITIONS = ["True", "False", "$n > 0", "len($l) > 2", "$l is $l", "not $n < $n", "w % 2 == 0", "-1 < $n <= 0.5"]
STATEMENTS = [
    *["$t = $e"] * 6, *["$a = $r"] * 3, *["$l = $s"] * 2, "$f = $g", "$t = $t = $e", "$t, $t = $e, $e", "$e",
    "$t += $x", "$t *= $c", "$t -= $t * $c", "$t /= 2", "$t[...] = $x", "$t[:, $i] = $c", "$t[0, :2] *= $c",
    "$t.add_($x, alpha=$c)", "$t.clamp_(-1, 1)", "$t.copy_($x)", "$t[:, $i] += $t.mean()", "$T[$T < 0] = 0",
    "torch.tanh_($t)", "$t[:, :2] = $v * $c", "$t.data.mul_($c)",
    "$v = $t[:, 1:3]", "$v = $t[:, :4:2]", "$v = $t.split(2, dim=1)[0]", "$v = $t.narrow(1, 1, 2)", "$v *= $c",
    "$v.sub_($c)", "$v[0, $i] = $t.mean()", "$v = torch.from_numpy($a)[:, -2:].float()",
    "$a += $c", "$a *= $c", "$a -= $a * $c", "$a[...] = $r", "$a[0, $i] = $a.max()", "$a[:, ::-1][:, :2] *= $c",
    "$A[$A < 0] *= $c", "$a[0, 1:] += $a[0, :-1]",
    "$l.append($e)", "$l += [$e]", "$l[$i] = $e", "$l[$i] *= $c", "$l.insert($i, $e)", "$l.reverse()",
    "$L.extend([$t, $t]); $t = $L.pop(0)", "$L.append($t); del $L[$i]", "$l[:1] = [$t, $t]", "$t, *_, $t = $l",
    "$L[0], $L[-1] = $L[-1], $L[0]", "$n = $c", "$n = -$n", "$n *= $c", "$n = ($n + len($l)) / 8",
    "$t = ($n := $c) * $t", "box = Box($t); box.value *= $c; box.scale($c); $t = box.value",
    "held = {'p': $t, 'r': $l}; held['p'] += $c; held['r'].append($t)",
    "$t = $m($t)", "$t = $m($e)", "$m($t)", "$t = $t + $m($t)",
]
COMPOUND = [
    "if $b:\n$B", "if $b:\n$B\nelif $b:\n$B\nelse:\n$B", "for _ in range(2):\n$B", "with torch.no_grad():\n$B",
    "for $t in $l[:2]:\n$B", "for $n, $t in zip(($c, $c), $l):\n$B", "for part in $l[:3]:\n    part *= $c",
    "for k$u, $t in enumerate($l[:3]):\n    if k$u == $i:\n        continue\n$B",
    "for k$u in range(3):\n$B\n    if k$u == 1 and $b:\n        break\nelse:\n$B",
    "k$u = 0\nwhile k$u < 2:\n    k$u += 1\n$B\n    if $b:\n        continue\n$B",
    "try:\n$B\n    if $b:\n        raise ValueError\n$B\nexcept ValueError:\n$B\nfinally:\n$B",
    "def inner$u():\n    nonlocal $V\n$B\n    if $b:\n        return\n$B\n$t = $e\ninner$u()",
    "def inner$u(p, k=$n, *rest, r=$t, **named):\n    p *= k\n    return r + len(rest) - len(named)\n"
    "$n = $c\n$t = inner$u(*$l[:1], **{'k': $c, 'other': 1})\n$f = inner$u",
    "def inner$u(p, depth):\n    return p if depth == 0 else inner$u(p.mul_($c), depth - 1) + p\n$t = inner$u($t, 2)",
    "lazy$u = (part * $n for part in $l[:2])\nif $b:\n$B\n$l = list(lazy$u)",
    "match len($l):\n    case 2 | 4:\n        $t *= $c\n    case _:\n        $t = $e",
]
YIELDING = [
    "def parts$u(p):\n    for k in ($c, $c):\n        p *= k\n        yield p + $n\n$l = list(parts$u($t))",
    "def parts$u():\n    yield $t\n    yield from $l[:2]\nfor part in parts$u():\n    $t = part * $c",
]
PLAIN_LAYERS = [
    "nn.Linear(w, w)", "nn.Linear(w, w, bias=False)", "nn.ReLU(inplace=True)", "nn.Tanh()", "nn.Identity()",
    "nn.LeakyReLU(0.2, True)", "nn.Dropout(0.3)", "nn.LayerNorm(w)", "nn.BatchNorm1d(w)", "nn.PReLU()",
    "started(nn.Linear(w, w))", "nn.Sequential(nn.Linear(w, 2 * w + 1), nn.SiLU(), nn.Linear(2 * w + 1, w))",
]
# How a constructor makes a part, and what is then called.
PARTS = [
    ("self.m$u = $y", "self.m$u"),
    ("self.m$u = nn.Sequential($y, $y, $y)", "self.m$u[1:]"),
    ("self.m$u = nn.Sequential(collections.OrderedDict(p=$y, r=$y))", "self.m$u"),
    ("self.m$u = nn.Sequential()\nfor k in range(2):\n    self.m$u.add_module(f'p{k}', $y)", "self.m$u"),
    ("parts = [$y]\nparts += [$y] * 2\nself.m$u = nn.Sequential(*parts)", "self.m$u"),
    ("self.m$u = nn.ModuleList([$y for _ in range(2)])\nself.m$u.append($y)", "self.m$u[$i]"),
    ("self.m$u = nn.ModuleList([$y, $y])", "(lambda p: sum(part(p) for part in self.m$u))"),
    ("self.m$u = nn.ModuleDict({'p': $y})\nself.m$u['r'] = $y", "self.m$u['p' if $b else 'r']"),
    ("setattr(self, 'm' + str($u), $y)", "getattr(self, 'm$u')"),
    ("self.n$u = $y\nself.m$u = copy.deepcopy(self.n$u)", "(lambda p: self.m$u(p) - self.n$u(p))"),
    ("self.m$u = $y\nself.m$u.register_forward_hook($h)\nself.m$u.register_forward_hook($h)", "self.m$u"),
    ("self.m$u = $y\nself.m$u.register_forward_pre_hook($p)", "self.m$u"),
    ("self.m$u = $y\nself.m$u.register_forward_hook($h)", "self.m$u.forward"),
    ("self.m$u = nn.Parameter(torch.randn(w, w))", "(lambda p: p @ self.m$u)"),
    ("self.register_buffer('m$u', torch.zeros(w))", "(lambda p: p.sub_(self.m$u))"),
    ("k$u = $c\nself.m$u = lambda p: p * k$u\nk$u = $c", "self.m$u"),
]
HOOKS = [
    "lambda module, args, out: out * $c", "lambda module, args, out: out + args[0]", "lambda *args: None",
    "lambda module, args, out: out.tanh_()", "halving_hook", "self.hook",
]
PRE_HOOKS = ["lambda module, args: args[0] * $c", "lambda module, args: (args[0].mul_($c),)", "lambda *args: None"]
DEPTHS = [
    ("self.deep = nn.ModuleList(nn.Linear(w, w) for _ in range(depth))",
     "for layer in self.deep:\n    x = layer(x).tanh()"),
    ("layers = []\nfor _ in range(depth):\n    layers.extend([nn.Linear(w, w), nn.ELU(inplace=True)])\n"
     "self.deep = nn.Sequential(*layers)", "x = self.deep(x)"),
    ("self.depth = depth\nfor k in range(depth):\n    setattr(self, f'deep{k}', nn.Linear(w, w))",
     "for k in range(self.depth):\n    x = x + getattr(self, 'deep%d' % k)(x).tanh()"),
    ("sizes = [w] * (depth + 1)\nself.deep = nn.ModuleList([nn.Linear(p, r) for p, r in zip(sizes, sizes[1:])])",
     "for k, layer in enumerate(self.deep):\n    x = layer(x) if k == len(self.deep) - 1 else F.relu(layer(x))"),
]
STEPS = ["return super().step(p) * $c", "p *= $c\nreturn super().step(p)", "return super().step(p.tanh()) + p",
         "return super($K, self).step(p).add_($c)", "return Root.step(self, p) - self.gain"]
BEFORE = [
    "obs = np.clip(obs, -2, 2)", "obs = (obs - self.mean) / np.sqrt(self.var + 1e-8)", "obs *= $c", "obs[$i] = $c",
    "obs = np.asarray(obs, dtype=np.float32)", "obs = obs[::-1].copy()", "obs = np.sign(obs) * np.log1p(np.abs(obs))",
    "obs = np.append(obs[1:], obs[0] * $c)", "raw = obs; obs = obs.copy(); raw *= $c; obs += raw",
    "obs = np.array([value * $c for value in obs])",
]
FEEDS = [
    "torch.from_numpy(obs).float().unsqueeze(0)", "torch.FloatTensor(obs.reshape(1, -1))",
    "torch.tensor(obs[None], dtype=torch.float32)", "torch.as_tensor(np.expand_dims(obs, 0)).float()",
]
AFTER = [
    "out = np.tanh(out / 9) * self.high", "out *= $c", "out[$i] += $c", "out = out - out.mean()", "out = out[::-1]",
    "out = np.concatenate([out, obs[:2]])", "scores *= $c", "out = np.where(out > 0, out, out * $c)",
    "out = np.append(out, out.argmax())", "out = np.array([max(value, -9.0) for value in out.tolist()])",
]
# fmt: on

SHARED_CODE = """
GAIN = $c
TABLE = {'shift': [$c, $c]}
Pair = collections.namedtuple('Pair', ['first', 'second'])

def helper(p, k=$c):
    p *= k
    return p

def scaler(k):
    def scale(p):
        return p * k
    k += $c
    return scale

def started(layer, std=2**0.5):
    nn.init.orthogonal_(layer.weight, std)
    return layer

def halving_hook(module, args, out):
    out /= 2

@dataclasses.dataclass
class Box:
    value: object
    k: float = $c

    def scale(self, k):
        self.value = self.value * k + self.k

class Shift:
    def __init__(self, by):
        self.by = by

    def __call__(self, p):
        return p + self.by

class Root(nn.Module):
    gain = $c

    def __init__(self, w, scale=$c):
        super().__init__()
        self.w, self.scale = w, scale
        self.offset = torch.arange(w) / w

    def step(self, p):
        return p

    def hook(self, module, args, out):
        return out * self.gain

    @property
    def own_gain(self):
        return self.gain * $c

    @staticmethod
    def static(p, k=$c):
        return p.mul_(k)

    @classmethod
    def of_class(cls, p):
        return cls.static(p * cls.gain)
"""
START = """\
w = self.w
t0, t1, t2 = x, x.sin(), x * 0.5
a0, a1 = t1.detach().numpy(), np.ones((1, w))
l0, l1 = [t0, t2], [t1, x.cos()]
v0, v1 = t2[:, :2], x[:, -2:] * 2
n0, n1 = $c, $c
f0, f1 = torch.sin, helper
"""
END = """\
kept = [t0, t1, t2, *l0, *l1, torch.tensor(a0).float(), torch.tensor(a1).float(), v0.sum() - v1.mean() + n0 - n1]
return x.sin() + sum(torch.atan(part / 2) * math.cos(k) for k, part in enumerate(kept)) / 2
"""
VARIABLES = {"t": 3, "a": 2, "l": 2, "v": 2, "n": 2, "f": 2}


class Script(NamedTuple):
    text: str
    """Its top level makes `net`, and `agent` if there is one."""
    inputs: int


def generated_script(seed):
    return _Writer(seed).script()


def indented(*blocks):
    return textwrap.indent("\n".join(block.rstrip("\n") for block in blocks), "    ")


def method(signature, *blocks):
    return f"def {signature}:\n{indented(*blocks)}\n"


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.serial = self.depth = 0
        self.layers, self.called = list(PLAIN_LAYERS), []

    def one(self, templates, **fixed):
        return self.fill(self.random.choice(templates), **fixed)

    def some(self, templates, most):
        return [self.one(templates) for _ in range(self.random.randint(1, most))]

    def variable(self, kind):
        return f"{kind}{self.random.randrange(VARIABLES[kind])}"

    def fill(self, template, **fixed):
        self.serial += 1
        fixed = {"u": self.serial, **{kind.upper(): self.variable(kind) for kind in "tal"}, **fixed}
        tables = {"e": FRESH + SHARED * 2, "x": FRESH, "r": ARRAYS, "s": LISTS, "g": FUNCTIONS, "b": CONDITIONS}
        tables |= {"y": self.layers, "m": self.called, "h": HOOKS, "p": PRE_HOOKS, "i": ["0", "1", "-1"]}
        tables["c"] = ["0.5", "0.75", "1.25", "-0.5", "-0.75", "-1.25"]
        tables["V"] = [", ".join(f"{kind}{k}" for kind, count in VARIABLES.items() for k in range(count))]

        def replacement(match):
            if (mark := match[1]) in fixed:
                return str(fixed[mark])
            if mark == "B":
                return indented(self.block(2))
            return self.variable(mark) if mark in VARIABLES else self.one(tables[mark])

        return re.sub(r"\$(\w)", replacement, template)

    def block(self, most):
        self.depth += 1
        tables = self.random.choices(
            [STATEMENTS, COMPOUND, YIELDING], [1, 0.3 / self.depth**3, 0.01], k=self.random.randint(1, most)
        )
        text = "\n".join(map(self.one, tables))
        self.depth -= 1
        return text

    def parts(self):
        """A constructor's statements. The statements that are written next call what they make."""
        made, self.called = [], []
        for making, calling in self.random.sample(PARTS, self.random.randint(1, 3)):
            serial = self.serial + 1
            made.append(self.fill(making, u=serial))
            self.called.append(calling.replace("$u", str(serial)))
        return made

    def mixing(self, most):
        calls = (self.fill(f"$t = {part}($t)") for part in self.called)
        return method("mix(self, x)", self.fill(START), self.block(most), *calls, self.block(most), END)

    def overrides(self, name):
        gain = [self.fill("gain = $c")] * self.random.randrange(2)
        return [*gain, method("step(self, p)", self.one(STEPS, K=name))]

    def ancestors(self):
        """Classes between the root and the network, in a chain or a diamond, and mixins beside them."""
        texts, shapes = [], {"Left": "Root", "Right": self.random.choice(["Root", "Left"]), "Mixin": ""}
        for name, base in shapes.items():
            start = "super().__init__(*args, **keywords)", self.fill("self.scale = self.scale * $c + 0.5")
            constructor = [method("__init__(self, *args, **keywords)", *start)] * self.random.randrange(2)
            texts.append(f"class {name}({base}):\n{indented(*constructor, *self.overrides(name))}\n")
        return texts

    def bases(self):
        return self.random.choice(["Root", "Left", "Right, Left", "Mixin, Root", "Mixin, Right, Left"])

    def block_class(self):
        members = [
            method("__init__(self, w)", self.fill("super().__init__(w, scale=$c)"), *self.parts()),
            self.mixing(3),
            method("forward(self, x)", "return self.mix(x)"),
        ]
        self.layers += ["Block(w)"] * 3
        return f"class Block({self.bases()}):\n{indented(*members)}\n"

    def network(self):
        making, using = self.random.choice(DEPTHS)
        start = "super().__init__(w)", "self.first, self.last = nn.Linear(inputs, w), nn.Linear(w, outputs)"
        members = [
            method("__init__(self, inputs, outputs, w=64, depth=2)", *start, making, *self.parts()),
            *self.overrides("Net"),
            self.mixing(8),
            method("forward(self, x)", "x = self.first(x).view(1, -1)", using, "return self.last(self.mix(x))"),
        ]
        return f"class Net({self.bases()}):\n{indented(*members)}\n"

    def agent(self):
        constructor = method(
            "__init__(self, inputs, outputs, w, depth, lr=1e-3)",
            "self.net = Net(inputs, outputs, w, depth=depth)",
            "self.optimiser = torch.optim.SGD(self.net.parameters(), lr) if lr else None",
            self.fill("self.mean, self.var, self.high = np.full(inputs, $c), np.arange(inputs) + 1.0, 2.0"),
        )
        acting = method(
            "act(self, obs)",
            "assert obs.ndim == 1",
            *self.some(BEFORE, 3),
            f"with torch.no_grad():\n    scores = self.net({self.one(FEEDS)})",
            "out = scores.cpu().numpy()[0]",
            *self.some(AFTER, 3),
            "return out",
        )
        return f"class Agent:\n{indented(constructor, acting)}\n"

    def script(self):
        sizes = [self.random.randint(*ends) for ends in ((3, 7), (2, 4), (4, 7), (1, 3))]
        texts = [IMPORTS, self.fill(SHARED_CODE), *self.ancestors()]
        texts += [self.block_class()] if self.random.random() < 0.4 else []
        texts.append(self.network())
        if self.random.random() < 0.5:
            texts += [self.agent(), f"agent = Agent(*{sizes}, lr=0)\nnet = agent.net"]
        else:
            texts.append(f"net = Net(*{sizes})")
        return Script("\n".join([*texts, "net.eval()\n"]), sizes[0])
