"""Sources that could mislead an interpreter. Each gives the right action or a refusal, never a wrong action.

The whole script runs for real, with its top level, and then acts for several steps in a row.
"""

import inspect
import textwrap
from typing import NamedTuple

import pytest
import torch

import rebuild
from tests.support.own_code import (
    IMPORTS,
    assert_acts_alike,
    observations,
    run_script,
    true_actions,
    write_project,
)

pytestmark = pytest.mark.slow

NETWORK = """{before}
class Net({bases}):
    def __init__(self, {takes}):
        super().__init__()
        self.a, self.b = nn.Linear(4, 5), nn.Linear(5, 3)
{init}
    def forward(self, x):
        h = self.a(x)
{forward}
        return self.b(h)
{members}
"""
AGENT = """
class Agent:
    def __init__(self):
        self.net = Net()
{agent}
    def act(self, obs, {switches}):
        q = self.net(torch.from_numpy(obs).float().unsqueeze(0))
{act}
{agent_members}
agent = Agent()
net = agent.net
"""
INDENTS = {"before": 0, "init": 8, "forward": 8, "members": 4, "agent": 8, "act": 8, "agent_members": 4}


class Case(NamedTuple):
    text: str
    truth: str
    """The author's action, for the array `obs` or for `x`, which is a batch of it."""
    options: dict


def script(forward="", *, after="", given="", truth="", options=(), **parts):
    """A network whose `forward` may change `h`. With `act`, an agent that has the network's result as `q`."""
    parts |= {"forward": forward}
    blocks = {name: textwrap.indent(block(parts.pop(name, "")), " " * n) for name, n in INDENTS.items()}
    text = NETWORK + (AGENT if blocks["act"] else f"net = Net({given})\n")
    text = text.format(**{"bases": "nn.Module", "takes": "", "switches": ""} | blocks | parts)
    truth = truth or ("agent.act(obs)" if blocks["act"] else "net(x)")
    return Case(f"{IMPORTS}{text}{block(after)}\n", truth, {"head": "none", **dict(options)})


def block(text):
    return inspect.cleandoc(text) if text.startswith("\n") else text


NO_HEAD = {"head": None}
BEST = "net(x).argmax()"
SCALED = {"forward": "h = h * self.k", "init": "self.k = 1.0"}
SHIFTED = {"forward": "h = h - self.m", "init": "self.m = torch.zeros(5)"}
DOUBLE = "lambda module, args, out: out * 2"
NORMALISER = """
    class Running:
        def __init__(self):
            self.mean = np.zeros(3)
        def update(self, batch):
            self.mean = self.mean + batch.mean(0)
        def __call__(self, value):
            return value - self.mean
"""
IMAGE_NORM = {"init": "self.n = nn.BatchNorm2d(1)", "forward": "h = self.n(h.view(1, 1, 5, 1)).view(1, 5)"}
LOG_STD = "self.log_std = nn.Parameter(torch.zeros(3))"

# fmt: off
MUST_BE_RIGHT = {
    # Unknown values that do not reach the action.
    "plain": script("h = torch.tanh(h)"),
    "optimiser": script(init="self.opt = torch.optim.Adam(self.parameters(), lr=lr)", takes="lr=0.1"),
    "seed and device": script(
        "h = h.to(self.device)", takes="seed=0, device='cpu'",
        init="self.seed = torch.manual_seed(seed); self.device = torch.device(device); self.to(self.device)"),
    "logger": script("log.debug('%s', h)", before="import logging\nlog = logging.getLogger('policy')"),
    "branch that changes nothing": script("if self.loud: print(h.shape)", init="self.loud = v", takes="v=0"),
    "counter that nothing reads": script("self.calls += 1", init="self.calls = 0"),
    "activations that are kept": script("self.last = h; h = h.tanh()"),
    "top level that is never run": script(after="if __name__ == '__main__':\n    while True: input()"),
    "argument that is set": script("h = h * self.k", init="self.k = k", takes="k=1", given="3",
                                   options={"set": {"k": 3}}),
    "activation that is set": script("h = self.f(h)", init="self.f = f()", takes="f=nn.ReLU", given="nn.ELU",
                                     options={"set": {"f": "nn.ELU"}}),
    "word that is set": script("h = getattr(F, self.f)(h)", init="self.f = f", takes="f='relu'",
                               given="'elu'", options={"set": {"f": "elu"}}),
    "list that is set": script("h = h * self.k[1]", init="self.k = cfg.k", takes="cfg",
                               given="types.SimpleNamespace(k=[2, 3])", options={"set": {"cfg.k": [2, 3]}}),
    "changed attribute that is set": script(**SCALED, after="net.k = 3.0", options={"set": {"k": 3.0}}),
    "default of an inner call": script("h = scaled(h)", before="def scaled(h, k=3): return h * k"),
    "size in a slice": script("h = h + self.c(h[..., :self.n])[..., 1:]", takes="n=1", given="3",
                              init="self.n = n; self.c = nn.Linear(n, 6)"),
    "multiple of a size": script("h = h + self.c(h)[..., self.n:self.n + 5]", takes="n=1", given="3",
                                 init="self.n = n; self.c = nn.Linear(5, 2 * n + 3)"),
    "size of an environment": script(
        "h = self.d(self.c(h).tanh())", takes="env",
        init="self.c = nn.Linear(5, env.space.n); self.d = nn.Linear(env.space.n, 5)",
        given="types.SimpleNamespace(space=types.SimpleNamespace(n=7))"),
    "depth": script("for layer in self.c: h = layer(h).tanh()", takes="depth=1", given="3",
                    init="self.c = nn.ModuleList(nn.Linear(5, 5) for _ in range(depth))"),
    "flag that the weights show": script("h = self.n(h)", takes="norm=False", given="True",
                                         init="self.n = nn.LayerNorm(5) if norm else nn.Identity()"),
    "way that raises": script(takes="kind='a'", init="if kind != 'a': raise ValueError(kind)"),
    # Globals.
    "global under if and try": script("h = h * K + J", before="if True:\n    K = 2\ntry:\n    J = 1\n"
                                      "finally:\n    pass"),
    "global after the class": script("h = h * K", after="K = 2"),
    "local that hides a global": script("K = 3; h = h * K", before="K = 2"),
    "builtin that is hidden": script("h = abs(h)", before="def abs(h): return h * 2"),
    "star import": script("h = tanh(h)", before="from torch import *"),
    "class body is no scope": script("h = h * K * self.K", before="K = 2", members="K = 3"),
    # Writes in place.
    "inplace by position": script("self.f(h)", init="self.f = nn.ReLU(True)"),
    "inplace after a slope": script("F.leaky_relu(h, 0.3, True)"),
    "inplace in a residual": script("h = h + self.f(h)", init="self.f = nn.ELU(1.0, True)"),
    "result that is dropped": script("h.relu(); F.relu(h); h.clamp(0, 1)"),
    "write through numpy": script("h.detach().numpy()[..., 0] = 2"),
    "write through data": script("h.data.mul_(2)"),
    "write through chunks": script("p, r = h.split([2, 3], -1); r *= 2"),
    "write to a copy": script("h[..., [0, 1]].mul_(2); h.clone().zero_(); h.double().zero_()"),
    "write in a helper": script("halve(h)", before="def halve(t): t /= 2"),
    "number is not written to": script("k = 2; j = k; j += 1; h = h * k"),
    "swap of views": script("h[..., 0], h[..., 1] = h[..., 1], h[..., 0]"),
    "repeated list": script("rows = [[1.0]] * 2; rows[0][0] = 3.0; h = h * rows[1][0]"),
    "order of evaluation": script("h = h * 1 + h.mul_(2) + h"),
    "write to the observation": script("x *= 2; h = h + self.a(x)"),
    # Python.
    "late binding": script("h = h * [lambda: k for k in (2, 3)][0]()"),
    "lazy generator": script("k = 2; g = (h * k for _ in 'a'); k = 3; h = next(g)"),
    "spent generator": script("g = (k for k in (1, 2)); h = h * sum(g) + sum(g)"),
    "list that grows in its loop": script("""
        ks = [1]
        for k in ks:
            if k < 3: ks.append(k + 1)
            h = h + k"""),
    "finally that returns": script("try:\n    return h\nfinally:\n    return self.b(h * 2)"),
    "caught error": script("try:\n    h = h * {}['k']\nexcept KeyError:\n    h = h * 2"),
    "private names": script("h = h * self.__k * self.own()", init="self.__k = 2", bases="Base", before="""
        class Base(nn.Module):
            def __init__(self):
                super().__init__()
                self.__k = 3
            def own(self): return self.__k"""),
    "decorator": script("h = self.f(h)", members="@twice\ndef f(self, h): return h.tanh() * 2",
                        before="def twice(f): return lambda self, h: f(self, f(self, h))"),
    "property with a setter": script(**SCALED, members="""
        @property
        def k(self): return self._k
        @k.setter
        def k(self, value): self._k = value * 3"""),
    "own call": script(members="def __call__(self, x): return super().__call__(x * 2)"),
    "layer of one's own": script("h = self.c(h)", init="self.c = Twice(5, 5)", before="""
        class Twice(nn.Linear):
            def forward(self, x): return super().forward(x) * 2"""),
    "layer that hides torch's": script("h = ReLU()(h)", before="""
        class ReLU(nn.Module):
            def forward(self, x): return x.tanh()"""),
    "method defined twice": script("h = self.f(h)", members="def f(s, h): return h\ndef f(s, h): return -h"),
    "generator within a method": script("def unused():\n    yield"),
    "generator": script("h = sum(parts(h))", before="def parts(h):\n    yield h\n    yield h.tanh()"),
    # Modules.
    "view of the observation": script(members="def forward(self, x): "
                                      "return self.b(self.a(x.view(-1, 4)))"),
    "hook in a class that is not used": script(before=f"""
        class Other(nn.Linear):
            def __init__(self):
                super().__init__(2, 2)
                self.inner = nn.Tanh()
                self.inner.register_forward_hook({DOUBLE})"""),
    "apply": script("h = self.f(h)", init="self.f = nn.LeakyReLU(); self.apply(steepen)", before="""
        def steepen(m):
            if isinstance(m, nn.LeakyReLU): m.negative_slope = 0.5"""),
    "initialisers": script(init="self.apply(start); self.b.weight.data.mul_(0.1)", before="""
        def start(m):
            if type(m) == nn.Linear: nn.init.orthogonal_(m.weight); m.bias.data.fill_(0)"""),
    "hook in the constructor": script(init=f"self.a.register_forward_hook({DOUBLE})"),
    "hook on the network": script(init="self.register_forward_pre_hook(lambda m, args: args[0] * 2)"),
    "forward passes hooks by": script("h = self.a.forward(x)",
                                      init=f"self.a.register_forward_hook({DOUBLE})"),
    "loop variable with a second use": script("""
        h = h + sum(part(h) for part in self.c)
        for part in [h]: part *= 2""", init="self.c = nn.ModuleList([nn.Linear(5, 5), nn.Tanh()])"),
    "one layer twice": script("h = self.c(h)", init="c = nn.Linear(5, 5); self.c = nn.Sequential(c, c)"),
    "tied weights": script("h = self.d(self.c(h).tanh())", init="self.c, self.d = nn.Linear(5, 5), "
                           "nn.Linear(5, 5); self.d.weight = self.c.weight"),
    "saved buffer": script("h = h - self.m", init="self.register_buffer('m', torch.zeros(5))",
                           members="def observe(self, h): self.m += h", after="net.observe(1)"),
    "buffer that is not saved": script("h = h - self.m",
                                       init="self.register_buffer('m', torch.ones(5), False)"),
    "dropout": script("h = self.d(h)", init="self.d = nn.Dropout(0.5)", after="net.eval()"),
    "norm over vectors": script("h = self.n(h)", init="self.n = nn.BatchNorm1d(5)", after="net.eval()"),
    "norm over images, evaluating": script(**IMAGE_NORM, after="net.eval()",
                                           options={"set": {"training": False}}),
    "norm over images, training": script(**IMAGE_NORM, options={"set": {"training": True}}),
    "norm over images, with eval": script(**IMAGE_NORM, act="self.net.eval(); return self.net("
                                          "torch.from_numpy(obs)[None])", agent="self.net.eval()"),
    # The method and its head.
    "integer result": script(act="return q.argmax().item()", options=NO_HEAD),
    "agent's own result": script(act="return np.clip(q.detach().numpy()[0], -0.5, 0.5)", options=NO_HEAD),
    "epsilon": script(agent="self.eps = 1.0", truth=BEST, options=NO_HEAD, act="""
        if random.random() < self.eps: return random.randrange(3)
        return int(q.argmax())"""),
    "epsilon the other way": script(switches="eps=0.1", truth=BEST, options=NO_HEAD,
                                    act="return q.argmax() if np.random.rand() > eps "
                                    "else np.random.choice(3)"),
    "noise by default": script(switches="add_noise=True", truth="agent.act(obs, False)", options=NO_HEAD,
                               act="""
        if add_noise: q += torch.rand(3)
        return q.tanh()"""),
    "added noise": script(act="return (q + 0.1 * torch.randn(3)).tanh()", truth="net(x).tanh()",
                          options=NO_HEAD),
    "sample of a choice": script(act="return D.Categorical(logits=q).sample()", truth=BEST, options=NO_HEAD),
    "sampling under any name": script(
        init=LOG_STD, truth="2 * net(x).tanh()", options=NO_HEAD,
        members="def draw(self, x): return 2 * D.Normal(self(x), self.log_std.exp()).rsample().tanh()"),
    "action and value": script(init="self.v = nn.Linear(4, 1)", truth=BEST, options=NO_HEAD, members="""
        def get_action_and_value(self, x, action=None):
            law = D.Categorical(logits=self(x))
            if action is None: action = law.sample()
            return action, law.log_prob(action), law.entropy(), self.v(x)"""),
    "target network": script(agent="self.target = copy.deepcopy(self.net)", act="return q.argmax()"),
    "agent wins": script(members="def act(self, x): return self(x).argmax()", act="return q.argmin()"),
    "head that is given": script(truth=BEST, options={"head": "argmax"}),
    "table of actions": script(act="return [-2.0, 0.5, 2.0][q.argmax().item()]"),
    "normaliser outside": script(after="def make(env): return gym.wrappers.NormalizeObservation(env)",
                                 options={"no_normalize": True}),
}

MAY_BE_REFUSED = {
    # The first constructor's arguments.
    "default that training replaced": script("h = h * self.k", init="self.k = k", takes="k=1", given="3"),
    "default activation": script("h = self.f(h)", init="self.f = f", takes="f=F.relu", given="F.elu"),
    "default of None": script("h = self.f(h)", init="self.f = f or F.relu", takes="f=None", given="F.elu"),
    "flag with the same tensors": script("h = h.tanh() if self.c else h.softmax(-1)", init="self.c = c",
                                         takes="c=True", given="False"),
    "flag that an arg-max hides": script("h = h * (1 if self.c else 1.5)", init="self.c = c", takes="c=True",
                                         given="False", truth=BEST, options={"head": "argmax"}),
    "keywords": script("h = h * self.k", init="self.k = kw.get('k', 1)", takes="**kw", given="k=3"),
    "keywords as attributes": script("h = h * self.k", init="self.k = 1; self.__dict__.update(kw)",
                                     takes="**kw", given="k=3"),
    "repeats without weights": script("for _ in range(self.n): h = h.tanh() * 2", init="self.n = n",
                                      takes="n=1", given="9"),
    "repeats that matter late": script("for i in range(self.n): h = h * 2 if i > 6 else h", init="self.n = n",
                                       takes="n=1", given="9"),
    "no repeats": script("for _ in range(self.n): h = self.a(x).relu()", init="self.n = n", takes="n=1",
                         given="0"),
    "slope": script("h = self.f(h)", init="self.f = nn.LeakyReLU(s)", takes="s=0.01", given="0.5"),
    "epsilon of a norm": script("h = self.n(h)", init="self.n = nn.LayerNorm(5, e)", takes="e=1e-5",
                                given="1.0"),
    "type as an argument": script("h = h.to(self.kind).float()", init="self.kind = kind",
                                  takes="kind=torch.float", given="torch.long"),
    "default of the method": script(switches="k=1.0", act="return q * k", truth="agent.act(obs, 3.0)"),
    "command line": script("h = h * args.k", before="""
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument('--k', type=float, default=1)
        args = parser.parse_args(['--k', '3'])"""),
    # Globals that change.
    "global with two values": script("h = h * K", before="K = 1", after="K = 3"),
    "global that is augmented": script("h = h * K", before="K = 1\nK += 2"),
    "global of a loop": script("h = h * K", before="K = 1\nfor K in (2, 3): pass"),
    "global of a walrus": script("h = h * K", before="K = 1", after="if (K := 3): pass"),
    "global of a with": script("h = h * K", before="import contextlib\nK = 1",
                               after="with contextlib.nullcontext(3) as K: pass"),
    "global statement": script("h = h * K", before="K = 1", after="def f():\n    global K\n    K = 3\nf()"),
    "globals()": script("h = h * K", before="K = 1", after="globals()['K'] = 3"),
    "exec": script("h = h * K", before="K = 1", after="exec('K = 3')"),
    "update on a global": script("h = h * C['k']", before="C = {'k': 1}", after="C.update(k=3)"),
    "item of a global": script("h = h * C['a'][0]", before="C = {'a': [1]}", after="C['a'][0] = 3"),
    "alias of a global": script("h = h * C['k']", before="C = {'k': 1}", after="B = C; B['k'] = 3"),
    "global given to a function": script("h = h * C['k']", before="C = {'k': 1}",
                                         after="def tune(c): c['k'] = 3\ntune(C)"),
    "part of a global by get": script("h = h * C['a'][0]", before="C = {'a': [1]}",
                                      after="C.get('a')[0] = 3"),
    "parts of a global in a loop": script("h = h * C['a'][0]", before="C = {'a': [1]}",
                                          after="for row in C.values(): row[0] = 3"),
    "global given to a library": script("h = h * C[0]", before="import heapq\nC = [3, 1]; heapq.heapify(C)"),
    "global object": script("h = h * C.k", before="C = types.SimpleNamespace(k=1)", after="C.k = 3"),
    "class attribute": script("h = h * self.k", members="k = 1", after="Net.k = 3"),
    "class of settings": script("h = h * C.k", before="class C: k = 1", after="setattr(C, 'k', 3)"),
    "function defined twice": script("h = f(h)", before="def f(h): return h", after="def f(h): return -h"),
    "registry": script("h = FS[-1](h)", before="""
        FS = [torch.relu]
        def register(f): FS.append(f)
        @register
        def double(h): return h * 2"""),
    "patched torch": script("h = F.relu(h)", before="F = types.SimpleNamespace(relu=torch.tanh)"),
    # Attributes that change.
    "attribute from outside": script(**SCALED, after="net.k = 3.0"),
    "attribute in a method": script(**SCALED, members="def anneal(self): self.k *= 3", after="net.anneal()"),
    "attribute in a function": script(**SCALED, after="def tune(m): m.k = 3\ntune(net)"),
    "attribute through an alias of self": script(**SCALED, members="def f(self): me = self; me.k = 3",
                                                 after="net.f()"),
    "attribute in a method that the constructor calls": script(
        "h = h * self.k", init="self.tune(1)", members="def tune(self, k): self.k = k", after="net.tune(3)"),
    "attribute in another constructor": script(**SCALED, after="""
        class Trainer:
            def __init__(self, model): model.k = 3
        Trainer(net)"""),
    "attribute by a borrowed method": script(**SCALED, after="""
        class Tuner:
            def tune(self): self.k = 3
        Tuner.tune(net)"""),
    "attribute that is added": script("h = h * getattr(self, 'k', 1)", after="net.k = 3"),
    "attribute that is asked for": script("if hasattr(self, 'k'): h = -h", after="net.k = 3"),
    "attribute that is deleted": script(**SCALED, members="k = 3", after="del net.k"),
    "setattr": script(**SCALED, after="setattr(net, 'k', 3)"),
    "setattr in a loop": script(**SCALED, after="for item in {'k': 3}.items(): setattr(net, *item)"),
    "__setattr__": script(**SCALED, after="net.__setattr__('k', 3)"),
    "__dict__": script(**SCALED, after="net.__dict__['k'] = 3"),
    "vars": script(**SCALED, after="vars(net).update(k=3)"),
    "tensor that is written to": script(**SHIFTED, after="net.m.add_(1)"),
    "tensor by out": script(**SHIFTED, after="torch.ones(5, out=net.m)"),
    "tensor by an alias": script(**SHIFTED, after="m = net.m[:2]; m += 1"),
    "tensor given to a function": script(**SHIFTED, after="def track(mean): mean += 1\ntrack(net.m)"),
    "tensor from a getter": script(**SHIFTED, members="def stats(self): return self.m",
                                   after="net.stats().add_(1)"),
    "tensor by inplace": script(**SHIFTED, after="F.threshold(net.m, 1, 2, inplace=True)"),
    "tensor with two names": script("h = h - self.m", init="self.m = self.n = torch.zeros(5)",
                                    after="net.n += 1"),
    "tensor that is a global": script("h = h - self.m", before="M = torch.zeros(5)", init="self.m = M",
                                      after="M += 1"),
    "unsaved buffer that changes": script("h = h - self.m", after="for b in net.buffers(): b += 1",
                                          init="self.register_buffer('m', torch.zeros(5), persistent=False)"),
    "setting of a layer": script("h = self.f(h)", init="self.f = nn.LeakyReLU()",
                                 after="net.f.negative_slope = 1"),
    "layer that is replaced": script("h = self.f(h)", init="self.f = nn.ReLU()", after="net.f = nn.Tanh()"),
    "layer by add_module": script("h = self.f(h)", init="self.f = nn.ReLU()",
                                  after="net.add_module('f', nn.Tanh())"),
    "layer by _modules": script("h = self.f(h)", init="self.f = nn.ReLU()",
                                after="net._modules['f'] = nn.Tanh()"),
    "item of a Sequential": script("h = self.f(h)", init="self.f = nn.Sequential(nn.ReLU())",
                                   after="net.f[0] = nn.Tanh()"),
    "longer Sequential": script("h = self.f(h)", init="self.f = nn.Sequential()",
                                after="net.f.append(nn.Tanh())"),
    "apply from outside": script("h = self.f(h)", init="self.f = nn.LeakyReLU()",
                                 after="net.apply(lambda m: setattr(m, 'negative_slope', 0.5))"),
    "normaliser that was never saved": script(before=NORMALISER, agent="self.norm = Running()",
                                              act="return self.norm(q.numpy()[0])",
                                              after="agent.norm.update(np.ones((2, 3)))"),
    "closure that training changes": script("h = h * self.get()", init="""
        k = 1
        def put(value):
            nonlocal k
            k = value
        self.get, self.put = lambda: k, put""", after="net.put(3)"),
    # Hooks and replaced methods.
    "hook from outside": script(after=f"net.a.register_forward_hook({DOUBLE})"),
    "hook before, from outside": script(after="net.b.register_forward_pre_hook(lambda m, args: -args[0])"),
    "hook in a method": script(members=f"def watch(self): self.a.register_forward_hook({DOUBLE})",
                               after="net.watch()"),
    "hook that is removed": script(init=f"self.a.register_forward_hook({DOUBLE}).remove()"),
    "hook that is removed later": script(init=f"self.hook = self.a.register_forward_hook({DOUBLE})",
                                         after="net.hook.remove()"),
    "hook that goes first": script(init=f"self.a.register_forward_hook({DOUBLE}); "
                                   "self.a.register_forward_hook(lambda m, _, out: out + 1, prepend=True)"),
    "forward of the object": script(after="old = net.forward; net.forward = lambda x: -old(x)"),
    "forward of the class": script(after="Net.forward = lambda self, x: self.b(self.a(x).tanh())"),
    "forward of a layer": script(after="net.a.forward = lambda x: F.linear(x, net.a.weight)"),
    "forward in the constructor": script(init="self.forward = lambda x: self.b(-self.a(x))"),
    "class of the object": script("h = self.f(h)", init="self.f = nn.Tanh()",
                                  after="net.f.__class__ = nn.Sigmoid"),
    "weight norm": script(init="self.a = nn.utils.parametrizations.weight_norm(self.a)"),
    "spectral norm": script(init="nn.utils.spectral_norm(self.a)", after="net.eval()"),
    # Calls that are not followed.
    "library that writes": script("np.copyto(h.numpy(), 1.0, where=h.numpy() > 0)"),
    "ufunc with a target": script("v = h.numpy(); np.tanh(v, v)"),
    "ufunc with out": script("v = h.numpy(); np.clip(v, 0, 1, out=v)"),
    "clip with a target": script("v = h.numpy(); np.clip(v, 0, 1, v)"),
    "method with a target": script("v = h.numpy(); v.clip(0, 1, v)"),
    "cumsum with a target": script("v = h.numpy(); np.cumsum(v, -1, None, v)"),
    "torch with out": script("torch.tanh(h, out=h)"),
    "sort in place": script("h.numpy().sort()"),
    "view that is not followed": script("np.flip(h.numpy())[..., 0] = 0"),
    "strided view": script("h.as_strided((2,), (2,)).zero_()"),
    "flat": script("h.numpy().flat[0] = 2"),
    "operator that writes": script("operator.imul(h, 2)"),
    "special method that writes": script("h.__imul__(2)"),
    "special method that assigns": script("h.__setitem__((..., 0), 2)"),
    "function from outside": script("self.f(h)", init="self.f = f", takes="f", given="torch.relu_"),
    "function from outside, named like a reader": script("self.step(h)", init="self.step = step",
                                                         takes="step",
                                                         given="torch.relu_"),
    "data that is assigned": script("h.data = h.data * 2"),
    "shape that is assigned": script("v = h.numpy(); v.shape = (5, 1); h = h * len(v)"),
    "generator that writes": script("def g():\n    yield h.mul_(2)\nlist(g())"),
    "swap in the list of a generator": script("ks = list(parts(h)); ks[0], ks[-1] = ks[-1], ks[0]; h = ks[0]",
                                              before="def parts(h): yield from (h, -h)"),
    "function given to a library": script("sorted([1], key=lambda k: h.mul_(2).sum())"),
    "write in an assertion": script("assert h.mul_(2) is not None"),
    "write in a message": script("print(f'{h.mul_(2)}'[:0], end='')"),
    "manager that swallows": script("with contextlib.suppress(KeyError):\n    h = h * 2; {}[0]; h = h * 2",
                                    before="import contextlib"),
    "manager from a generator": script("with doubling(h): pass", before="""
        import contextlib
        @contextlib.contextmanager
        def doubling(h): yield h.mul_(2)"""),
    "branch on the data": script("if h.sum() > 0: h = -h"),
    "loop on the data": script("while h.abs().max() > 0.5: h = h / 2"),
    "gradient mode": script("if torch.is_grad_enabled(): h = -h"),
    "sign of zero noise": script(act="return q + torch.randn(3).clamp(1, 1)"),
    # Python's rarer parts.
    "__getattr__": script("h = h * C().k", before="class C:\n    def __getattr__(self, name): return 3"),
    "__getattribute__": script("h = h * C().k", before="class C:\n    k = 1\n"
                               "    def __getattribute__(self, name): return 3"),
    "own __setattr__": script(**SCALED, members="def __setattr__(self, name, v): "
                              "super().__setattr__(name, 3 if name == 'k' else v)"),
    "descriptor": script(**SCALED, members="k = Three()", before="""
        class Three:
            def __get__(self, owner, kind): return 3
            def __set__(self, owner, value): pass"""),
    "__new__": script("h = C()(h)", before="""
        class C:
            def __new__(cls): return torch.tanh
            def __call__(self, h): return h"""),
    "__init_subclass__": script("h = h * self.k", members="k = 1", bases="Base", before="""
        class Base(nn.Module):
            def __init_subclass__(cls): cls.k = 3"""),
    "equal dataclasses": script("if C(1) == C(1): h = -h", before="@dataclasses.dataclass\nclass C: k: int"),
    "view of a dict": script("d = {'a': 1}; ks = d.values(); d['b'] = 2; h = h * sum(ks)"),
    "own deepcopy": script("h = h * copy.deepcopy(C()).k", before="""
        class C:
            k = 1
            def __deepcopy__(self, memo): return types.SimpleNamespace(k=3)"""),
    "function of autograd": script("h = Twice.apply(h)", before="""
        class Twice(torch.autograd.Function):
            @staticmethod
            def forward(ctx, h): return h * 2"""),
    "bytes that wrap": script("h = h + torch.from_numpy(np.full(5, 200, np.uint8) + np.uint8(100))"),
    "NumPy number that widens": script("v = h.numpy() * np.sqrt(2); torch.from_numpy(v).float().zero_(); "
                                       "h = torch.from_numpy(v).float()"),
    # Memory.
    "last activations": script("h, self.last = h + self.last, h", init="self.last = torch.zeros(5)"),
    "first call": script("if not hasattr(self, 'first'): self.first = h\nh = h + self.first"),
    "counter": script("self.t += 1; h = h * self.t", init="self.t = 0"),
    "late counter": script("self.t += 1\nif self.t > 3: h = -h", init="self.t = 0"),
    "buffer that is assigned": script("self.m = self.m + h[0]; h = h - self.m",
                                      init="self.register_buffer('m', torch.zeros(5))"),
    "buffer that is assigned afterwards": script("g = h - self.m; self.m = h[0]; h = g",
                                                 init="self.register_buffer('m', torch.zeros(5))"),
    "buffer that is written to": script("h = h - self.m; self.m.add_(h[0])",
                                        init="self.register_buffer('m', torch.zeros(5))"),
    "weight that decays": script("self.a.weight.data *= 0.5"),
    "constant that is written to": script("m = self.m; m += h[0]; h = h + m", init="self.m = torch.zeros(5)"),
    "memory in a default": script("h = keep(h)",
                                  before="def keep(h, seen=[]): seen.append(h); return sum(seen)"),
    "memory in a global": script("SEEN.append(h); h = sum(SEEN)", before="SEEN = []"),
    "memory in a class": script("type(self).t += 1; h = h * self.t", members="t = 0"),
    "memory in a function": script("f.t = getattr(f, 't', 0) + 1; h = h * f.t", before="def f(): pass"),
    "memory in a closure": script("h = h * self.f()", init="""
        t = 0
        def f():
            nonlocal t
            t += 1
            return t
        self.f = f"""),
    "memory in an iterator": script("h = h * next(self.ks)", init="self.ks = iter(range(1, 99))"),
    "memory in a deque": script("self.d.append(h); h = self.d[0]",
                                init="self.d = collections.deque(maxlen=2)"),
    "memory in a hook": script("h = h + self.seen[0]", init="self.seen = [0]; self.b.register_forward_hook("
                               "lambda m, args, out: self.seen.__setitem__(0, out.sum()))"),
    "memory in a cache": script("box().append(h); h = box()[0]",
                                before="@functools.cache\ndef box(): return []"),
    "recurrent state in an attribute": script("h = self.s = self.c(h, self.s)",
                                              init="self.c = nn.GRUCell(5, 5); self.s = None"),
    "action that is smoothed": script(agent="self.last = 0",
                                      act="self.last = (self.last + q) / 2; return self.last"),
    # Tensors that the file lacks.
    "random projection": script("h = h @ self.p", init="self.p = torch.randn(5, 5)"),
    "layers in a list": script("h = self.c[0](h)", init="self.c = [nn.Linear(5, 5)]"),
    "layer made at each call": script("torch.manual_seed(0); h = nn.Linear(5, 5)(h)"),
    "copy of a first weight": script("h = h + self.m", init="self.m = self.a.bias.detach().clone()"),
    "view of a weight": script("h = h + self.m", init="self.m = self.a.bias.data"),
    "second network": script(agent="self.other = Net()", act="return q + self.other(torch.from_numpy(obs))"),
    # Modes.
    "norm over images": script(**IMAGE_NORM),
    "norm over images, back in training": script(**IMAGE_NORM, agent="self.net.eval()", act="return q",
                                                 after="net.train()"),
    "train that is replaced": script(**SCALED, after="net.eval()", members="""
        def train(self, mode=True):
            self.k = 1 if mode else 3
            return super().train(mode)"""),
    # The method and its head.
    "scores": script(truth=BEST, options=NO_HEAD),
    "name is no proof": script(members="def get_action(self, x): return self(x).softmax(-1)", truth=BEST,
                               options=NO_HEAD),
    "agent that gives probabilities": script(act="return q.softmax(-1)", truth=BEST, options=NO_HEAD),
    "agent that gives its own softmax": script(act="return q.exp() / q.exp().sum()", truth=BEST,
                                               options=NO_HEAD),
    "sample before a layer": script("h = h + torch.randn_like(h)", options=NO_HEAD,
                                    truth="net.b(net.a(x)).argmax()"),
    "method that cannot be followed": script(
        act="return self.net(torch.from_numpy(np.unwrap(obs * 3)).float())"),
    "methods that differ": script(act="return q.argmax()", truth="agent.select_action(obs)",
                                  agent_members="def select_action(self, obs): return 2 - self.act(obs)"),
    "two classes that fit": script(after="""
        class Other(Net):
            def forward(self, x): return self.b(self.a(x).tanh())
        net = Other()"""),
    "class defined twice": script(after="""
        class Net(Net):
            def forward(self, x): return self.b(self.a(x).tanh())
        net = Net()"""),
    "encoder alone": script(after="""
        net = nn.ModuleDict({'encoder': net, 'head': nn.Linear(3, 3)})""", truth="net.head(net.encoder(x))"),
    "choice along the other axis": script("return self.b(h).view(3, 1) * h", options={"head": "argmax"},
                                          truth="net(x).argmax(0)"),
    "array or tensor": script(act="return q / obs.std()"),
    "wrapper that normalises": script(after="def make(env): return gym.wrappers.NormalizeObservation(env)",
                                      truth="net(x / 2)"),
    "VecNormalize": script(after="def make(env): return VecNormalize(env)", truth="net(x / 2)"),
    "unused statistics": script(init="self.register_buffer('obs_mean', torch.zeros(4)); "
                                "self.register_buffer('obs_var', torch.ones(4))",
                                truth="net(x - net.obs_mean)"),
}
# fmt: on


def followed(case, folder):
    """The files, an episode, and the actions of the script itself."""
    names, episode = run_script(case.text), observations(4, steps=12)
    files = write_project(folder, case.text, names["net"])

    def act(obs):
        return eval(case.truth, names, {"obs": obs, "x": torch.from_numpy(obs)[None]})

    return *files, episode, true_actions(act, episode)


@pytest.mark.parametrize("name", MUST_BE_RIGHT)
def test_the_action_is_right(name, tmp_path):
    case = MUST_BE_RIGHT[name]
    weights, source, episode, expected = followed(case, tmp_path)
    assert_acts_alike(rebuild.extract(weights, source=source, **case.options), episode, expected)


@pytest.mark.parametrize("name", MAY_BE_REFUSED)
def test_the_action_is_right_or_refused(name, tmp_path):
    case = MAY_BE_REFUSED[name]
    weights, source, episode, expected = followed(case, tmp_path)
    try:
        policy = rebuild.extract(weights, source=source, **case.options)
    except (rebuild.UnsupportedError, rebuild.OptionError, rebuild.CheckpointError) as refusal:
        assert refusal.advice
    else:
        assert_acts_alike(policy, episode, expected)


def test_a_broken_link_nearby_does_not_hide_why_nothing_fits(tmp_path):
    weights, source, *_ = followed(MAY_BE_REFUSED["encoder alone"], tmp_path)
    (other := source.parent.with_name("other")).mkdir()
    (other / "gone.py").symlink_to("nowhere.py")
    with pytest.raises(rebuild.RebuildError, match="No class in model"):
        rebuild.extract(weights, source=source, head="none")
