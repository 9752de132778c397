"""Scripts for the fuzzer to start from, and changes to them that still parse."""

import ast
import copy
import functools

import numpy as np

from rebuild.readers.own_code.following.modules import CLASSES
from rebuild.readers.own_code.following.names import CALLS
from rebuild.symbolic_torch.functions.spellings import METHODS
from tests.support.paths import ROOT

WEIGHTS = ROOT / "tests/readers/own_code/fuzz_weights.pth"
"""`a`, a Linear(4, 5), `b`, a Linear(5, 3), `cell`, a GRUCell(5, 5), and `log_std`, of 3 numbers."""
IMPORTS = """\
import abc, collections, copy, dataclasses, functools, itertools, math, operator, random, types, typing
import numpy, torch
from torch import nn
from torch.nn import functional as F
"""
NETWORK = """
SCALE = {"k": [1.0, 2.0]}

class Net(nn.Module):
    def __init__(self, inputs, outputs, width=5, f=F.relu):
        super().__init__()
        self.a, self.b = nn.Linear(inputs, width), nn.Linear(width, outputs)
        self.cell = nn.GRUCell(width, width)
        self.log_std = nn.Parameter(torch.zeros(outputs))
"""
SEEDS = [
    """
    def forward(self, x):
        h = torch.tanh(self.a(x)) * SCALE["k"][1]
        v = h.detach().numpy()
        v[..., :2] *= 0.5
        for k, part in enumerate([h, -h]):
            h = h + part if k else F.elu(part, inplace=True)
        return self.b(h)
""",
    """
    def forward(self, x, state=None):
        h = self.a(x).relu_()
        state = self.cell(h, state)
        return self.b(state), state
""",
    """
    def get_action(self, x, action=None):
        h = self.a(x)
        law = torch.distributions.Normal(self.b(h), self.log_std.exp())
        if action is None:
            action = law.rsample()
        return 2 * action.tanh(), law.log_prob(action).sum(-1)
""",
    """
    def forward(self, x):
        h = nn.Sequential(self.a, nn.LeakyReLU(0.1), nn.Dropout())(x)
        return self.b(h)

class Agent:
    def __init__(self, env, args):
        self.net = Net(env.observation_space.shape[0], env.action_space.n).to(args.device)
        self.net.a.register_forward_hook(lambda module, given, out: out * 2)
        self.target, self.eps = copy.deepcopy(self.net), 1.0

    def act(self, x):
        v = numpy.clip(x, -5, 5)
        if random.random() < self.eps:
            return random.randrange(3)
        with torch.no_grad():
            h = self.net(torch.from_numpy(v).float().unsqueeze(0))
        return int(h.argmax(1).item())
""",
]
ATOMS = """
    x x x h h h h v v self self.a self.cell self.a.weight self.log_std Net SCALE width f unknown None True
    False 0 0 1 1 -1 -1 2 3 5 -9 4096 10**9 2**63 10**400 0.5 -0.0 1e300 1j math.inf math.nan "" "a" "%s"
    "{0}" "\\x1b" b"a" ... [] [0] [1,5] [h,h] [[1],[]] () (1,) (h,v) {} {"a":h} {1,2} range(10**9)
    slice(0,9,0) h.numpy() h.argmax() h.sum().item() h>0 torch.ones(5,5) torch.randn(5) numpy.ones(5)
    numpy.float32 torch.long int abs nn.ReLU iter([h]) (lambda*a:a) map(abs,[h]) random.random()
""".split()  # noqa: SIM905
KEYWORDS = "dim axis dtype out inplace keepdim keepdims p key size device bias default start".split()  # noqa: SIM905
ATTRIBUTES = sorted({
    *METHODS, *dir(list), *dir(dict), *dir(str), *dir(np.ndarray), "data", "numpy", "sample", "probs", "mode",
    "weight", "forward", "apply", "parameters", "add_module", "register_buffer", "train", "to", "__dict__",
})  # fmt: skip
DISTRIBUTIONS = "Normal Categorical Bernoulli Beta Independent TransformedDistribution AffineTransform"
CALLEES = [
    *sorted(name.removeprefix("builtins.") for name in {*CALLS, *CLASSES}),
    *(f"torch.distributions.{name}" for name in DISTRIBUTIONS.split()),
    *("super", "Net", "self", "self.a", "self.cell", "self.forward"),
]
OPERATORS = "+ - * / // % ** @ & | ^ << < == != is in and or".split()  # noqa: SIM905
EXPRESSIONS = [
    "{}[{}]", "{}[{}:{}]", "{}[{}, {}]", "{} if {} else {}", "[{} for k in {}]", "{{{}: {} for k in {}}}",
    "-{}", "not {}", "[*{}, {}]", "{{**{}}}", "{}(*{}, **{})", "(h := {})", "{}({})",
    "f'{{h:{{width}}}}' + {}",
]  # fmt: skip
STATEMENTS = [
    *["h = {}"] * 4, "v = {}", "{}", "{}", "h += {}", "v *= {}", "h, *v = {}", "h[{}] = {}", "v[{}] += {}",
    "self.a = {}", "self.k = {}", "{}.k = {}", "del {}[{}]", "del self.a", "return {}", "yield {}",
    "raise {}", "assert {}", "if {}:\n h = {}", "while {}:\n h = {}", "for h in {}:\n v = {}",
    "with {} as v:\n h = {}", "try:\n h = {}\nexcept {}:\n v = {}",
    "match {}:\n case 1 | None: h = {}\n case [v]: pass", "break", "global SCALE\nSCALE = {}", "nonlocal h",
    "@{}\ndef v(k={}): return v(k)", "class v({}):\n k = {}", "from . import v", "from model import *",
    "import model as v",
]  # fmt: skip


@functools.cache
def seeds():
    return [ast.parse(IMPORTS + NETWORK + text) for text in SEEDS]


def expression(choices, depth=2):
    def part():
        return f"({expression(choices, depth - 1 if choices.below(4) == 3 else 0)})"

    def arguments():
        given = [part() for _ in range(choices.of([1, 1, 1, 2, 2, 2, 3, 0, 4]))]
        return ", ".join(given + ([f"{choices.of(KEYWORDS)}={part()}"] if choices.below(4) == 3 else []))

    match choices.below(8) if depth > 0 else None:
        case 0 | 1 | 2:
            return f"{choices.of(CALLEES)}({arguments()})"
        case 3:
            return f"{part()}.{choices.of(ATTRIBUTES)}({arguments()})"
        case 4:
            return f"{part()} {choices.of(OPERATORS)} {part()}"
        case 5:
            return choices.of(EXPRESSIONS).format(part(), part(), part())
        case 6:
            return f"{part()}.{choices.of(ATTRIBUTES)}"
    return choices.of(ATOMS)


def mutated(choices):
    """A seed with a few statements added, moved or dropped, or with other expressions in them."""
    tree = copy.deepcopy(choices.of(seeds()))
    for _ in range(1 + choices.below(3)):
        nodes = list(ast.walk(tree))
        bodies = [node.body for node in nodes if isinstance(getattr(node, "body", None), list)]
        body = choices.of(bodies + [node.body for node in nodes if isinstance(node, ast.FunctionDef)] * 3)
        place = choices.below(len(body))
        match choices.below(8):
            case 7:
                body[place] = ast.Pass()
            case 6:
                body.insert(place, copy.deepcopy(choices.of(choices.of(bodies))))
            case 5 | 4:
                lists = [node.args for node in nodes if isinstance(node, ast.Call) and node.args] or [[None]]
                arguments = choices.of(lists)
                arguments[choices.below(len(arguments))] = ast.parse(f"({expression(choices)})").body[0].value
            case _:
                parts = (f"({expression(choices, depth)})" for depth in (2, 1, 0))
                body[place:place] = ast.parse(choices.of(STATEMENTS).format(*parts)).body
    return ast.unparse(tree)
