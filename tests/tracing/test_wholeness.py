"""An extraction leaves the user's objects and process as they were, however it ends."""

import collections
import concurrent.futures
import contextlib
import copy
import dataclasses
import functools
import itertools
import random
import types
import warnings

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from jax import numpy as jnp
from torch import nn

import rebuild
from tests.support import jit
from tests.support.exports import assert_close, disturb

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

OBS = np.random.default_rng(0).standard_normal((9, 3), np.float32)
X, JAX_X = torch.tensor(OBS[:1]), jnp.asarray(OBS[:1])


class NnxActor(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear, self.norm = nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.dropout, self.rngs = nnx.Dropout(0.5, rngs=rngs), rngs

    def act(self, x):
        mean = self.dropout(self.norm(self.linear(x)))
        self.sow(nnx.Intermediate, "sample", mean + jax.random.normal(self.rngs(), mean.shape))
        return mean

    __call__ = nnx.jit(act)


def nnx_contents(module):
    """Its variables themselves, their arrays, and its settings."""
    variables = [part for _, part in nnx.iter_graph(module) if isinstance(part, nnx.Variable)]
    return [*map(id, variables), *map(id, jax.tree.leaves(nnx.state(module))), nnx.graphdef(module)]


@pytest.fixture(scope="module")
def nnx_actor():
    actor = NnxActor()
    actor.act(OBS)
    nnx.pop(actor, nnx.Intermediate)
    return actor


def by_a_global(actor):
    return eval("lambda x: actor(x)", {"actor": actor})


def by_a_computed_name(actor):
    holder = types.SimpleNamespace(first_actor=actor)
    return lambda x: getattr(holder, "_".join(["first", "actor"]))(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "reach",
    [
        lambda actor: actor,
        lambda actor: actor.act,
        lambda actor: functools.partial(NnxActor.act, actor),
        lambda actor: lambda x, actors={0: [actor]}: actors[0][0](x),
        lambda actor: lambda x: nnx.clone(actor).act(x),
        lambda actor: lambda x: nnx.remat(NnxActor.act)(actor, x),
        lambda actor: jax.jit(lambda x: actor.act(x)),
        lambda actor: lambda x, norm=actor.norm: norm(actor.linear(x)),
        by_a_global,
        by_a_computed_name,
    ],
)
def test_an_nnx_module_is_traced_in_evaluation_mode_and_keeps_all_it_has(reach, nnx_actor):
    before, evaluating = nnx_contents(nnx_actor), nnx.clone(nnx_actor)
    evaluating.eval()
    policy = rebuild.extract(reach(nnx_actor), example=JAX_X)
    assert nnx_contents(nnx_actor) == before
    assert_close(policy.predict(OBS)[0], evaluating.act(OBS))


def interrupt(x):
    raise KeyboardInterrupt


ENDINGS = [(lambda y: y if y.sum() > 0 else -y, rebuild.UnsupportedError), (interrupt, KeyboardInterrupt)]


@pytest.mark.parametrize(("end", "error"), ENDINGS)
def test_an_nnx_module_outlives_a_failure(end, error, nnx_actor):
    before = nnx_contents(nnx_actor)
    with pytest.raises(error):
        rebuild.extract(lambda x: end(nnx_actor(x)), example=JAX_X)
    assert nnx_contents(nnx_actor) == before and "__getattribute__" not in vars(nnx.Pytree)


class NnxMemory(nnx.Module):
    def __init__(self):
        self.total, self.steps, self.last = nnx.Variable(jnp.zeros(3)), nnx.Variable(0.0), nnx.data(None)

    def add_up(self, x):
        self.total[...] += x[0]
        return x - self.total

    @nnx.jit
    def count(self, x):
        self.steps.set_value(self.steps.get_value() + 1e-9)
        return x + self.steps

    def subtract_last(self, x):
        last, self.last = self.last, x
        return x if last is None else x - last


@pytest.mark.parametrize("method", ["add_up", "count", "subtract_last"])
def test_what_an_nnx_module_remembers_is_not_lost_with_its_clone(method):
    memory = NnxMemory()
    before = nnx_contents(memory)
    with pytest.raises(rebuild.UnsupportedError, match=r"from one call to the next \(NnxMemory\."):
        rebuild.extract(getattr(memory, method), example=JAX_X)
    assert nnx_contents(memory) == before


def test_a_python_counter_in_an_nnx_module_may_count_but_not_steer():
    memory = NnxMemory()
    memory.calls = 0

    def count():
        memory.calls += 1
        return memory.calls

    rebuild.extract(lambda x: x * bool(count()), example=JAX_X)
    with pytest.raises(rebuild.UnsupportedError, match="differs from the live one"):
        rebuild.extract(lambda x: x * count(), example=JAX_X)
    assert memory.calls == 0


@pytest.mark.parametrize("kind", [nnx.Variable, jax.new_ref])
def test_a_bare_mutable_array_is_not_written_to(kind):
    steps = kind(jnp.zeros(()))

    def act(x):
        steps[...] += 1
        return x * steps[...]

    with pytest.raises(rebuild.UnsupportedError, match="from one call to the next"):
        rebuild.extract(act, example=JAX_X)
    assert steps[...] == 0


@dataclasses.dataclass(slots=True)
class Slotted:
    last: object = 0.0


class Smoother:
    """It remembers in every way that plain Python has."""

    def __init__(self):
        self.calls, self.frames, self.slotted = 0, collections.deque([0.0], 2), Slotted()
        self.by_name, self.counts = {"last": 0.0}, np.zeros(2)

    def __call__(self, x):
        y = x + self.frames[-1] + self.slotted.last + self.by_name["last"] + getattr(self, "last", 0.0)
        self.calls += 1
        self.counts[0] += 1
        self.frames.append(y)
        self.last = self.slotted.last = self.by_name["last"] = self.by_name["new"] = y
        return y


class TorchSmoother(nn.Module):
    def __init__(self):
        super().__init__()
        self.smoother = Smoother()

    def forward(self, x):
        return self.smoother(x)


@pytest.mark.parametrize(("make", "example"), [(Smoother, X), (Smoother, JAX_X), (TorchSmoother, X)])
def test_a_plain_object_keeps_nothing_of_the_trace(make, example):
    policies = [make()]
    with pytest.raises(rebuild.UnsupportedError, match="from one call to the next"):
        rebuild.extract(lambda x: policies[0](x), example=example)
    assert repr(vars(getattr(policies[0], "smoother", policies[0]))) == repr(vars(Smoother()))


@pytest.mark.parametrize("example", [X, JAX_X])
def test_a_variable_of_a_function_keeps_nothing_of_the_trace(example):
    scope, last = {"seen": None}, None
    exec("def keep(x):\n global seen\n seen = x\n return x", scope)
    keep = scope["keep"]

    def act(x):
        nonlocal last
        last = x
        return keep(2 * x)

    rebuild.extract(act, example=example)
    assert last is None and scope["seen"] is None


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.calls = torch.zeros(1, 3), 0

    def forward(self, x):
        self.calls += 1
        self.last = self.last + x
        return self.last


class Merging(nn.Linear):
    """As LoRA layers do, it changes its weights with its mode."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -1e3 if mode else 1e3
        return super().train(mode)


class Rebinding(nn.Linear):
    def forward(self, x):
        self.bias.data = self.bias.data + x[0]
        return self.bias[None]


@pytest.mark.parametrize("make", [Remembering, lambda: jit.script(Remembering())])
def test_a_torch_module_keeps_its_attributes(make):
    holder = types.SimpleNamespace(module=make())
    with pytest.raises(rebuild.UnsupportedError, match="from one call to the next"):
        rebuild.extract(lambda x: holder.module.forward(x), example=X)
    assert holder.module.calls == 0 and not holder.module.last.any() and holder.module.training


@pytest.mark.parametrize("kind", [Merging, Rebinding])
def test_a_torch_module_keeps_every_bit_of_its_weights(kind):
    module = kind(3, 3)
    before = copy.deepcopy(module.state_dict())
    with contextlib.suppress(rebuild.UnsupportedError):
        rebuild.extract(module, example=X)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_weights_that_are_lent_to_a_module_do_not_stay_in_it():
    holder, lent = types.SimpleNamespace(layer=nn.Linear(3, 2)), nn.Linear(3, 2)
    weight, weights = holder.layer.weight, lent.state_dict()
    policy = rebuild.extract(lambda x: torch.func.functional_call(holder.layer, weights, x), example=X)
    assert holder.layer.weight is weight
    assert_close(policy.predict(OBS)[0], lent(torch.tensor(OBS)).detach())


def process_state():
    classes = (nn.Module, nn.TransformerEncoder, torch.ScriptMethod, torch.ScriptFunction, random, np.random)
    return (
        [dict(vars(owner)) for owner in classes],
        dict(nn.modules.module._global_forward_pre_hooks),
        (
            torch.backends.mkldnn.enabled,
            torch.backends.cudnn.enabled,
            torch.backends.cuda.flash_sdp_enabled(),
        ),
        (torch.is_grad_enabled(), torch._C._get_graph_executor_optimize(), list(warnings.filters)),
        (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
    )


@pytest.fixture
def elsewhere():
    """Runs a function in another thread, which is alive all through the test, and waits for its result."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda function: pool.submit(function).result()


@pytest.mark.parametrize(("end", "error"), ENDINGS)
def test_the_process_is_left_as_it_was(end, error, elsewhere):
    net, generator = disturb(nn.Sequential(nn.Linear(3, 2), nn.Dropout())), torch.Generator()
    rebuild.extract(net, example=X)

    def act(x):
        random.random(), np.random.rand(), torch.rand(1), torch.rand(1, generator=generator)
        return end(net(x))

    before, stream = process_state(), generator.get_state()
    with pytest.raises(error):
        rebuild.extract(act, example=X)
    assert process_state() == before and generator.get_state().equal(stream) and net.training


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_generator_of_the_policy_is_rewound_and_named(make):
    generator = make(0)

    def act(x):
        return -x if generator.random() < 1e-9 else x

    with pytest.raises(rebuild.OptionError, match=r"generator of its own.*\n.*--accept randomness"):
        rebuild.extract(act, example=X)
    policy = rebuild.extract(act, example=X, accept="randomness")
    assert generator.random() == make(0).random() and "generator of its own" in policy.describe()["notes"][0]


class Learner:
    """One step of training with torch, TorchScript and NNX, and draws from every global generator."""

    def __init__(self):
        self.eager, self.script, self.nnx = nn.Dropout(), jit.script(nn.Dropout()), NnxActor()
        self.compiled = torch.compile(nn.Dropout(), backend="eager")
        self.seen, self.steps, self.gain = [], 0, 2.0

    def step(self):
        ones = torch.ones(64)
        drops = [bool((module(ones) == 0).any()) for module in (self.eager, self.script, self.compiled)]
        self.nnx.act(OBS)
        self.seen.append((all(drops), random.random(), np.random.rand(), torch.rand(()).item()))
        self.steps += 1


@pytest.mark.parametrize("example", [X, JAX_X])
def test_another_thread_trains_on_undisturbed(example, elsewhere):
    learner = Learner()
    step, count = learner.step, learner.nnx.rngs.default.count[...]

    def act(x):
        # By a way that no search of this code follows, as if the thread ran by itself.
        if not torch.is_tensor(x) or torch.overrides.has_torch_function((x,)):
            elsewhere(next(steps))
        return x * learner.gain

    steps = itertools.repeat(step)
    step()
    rebuild.extract(act, example=example)
    step()
    is_training, *draws = zip(*learner.seen, strict=True)
    assert learner.steps == len(is_training) == learner.nnx.rngs.default.count[...] - count > 2
    assert all(is_training) and all(len(set(numbers)) == learner.steps for numbers in draws)
