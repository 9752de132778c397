"""What a trace would get silently wrong is refused, with the op and the user's line."""

import contextlib
import inspect
import itertools
import random
import types

import jax
import numpy as np
import pytest
import torch
from jax import numpy as jnp
from torch import nn

import rebuild
from rebuild.passes.simplify import simplify
from rebuild.tracing.refusals import running_their_code
from tests.support import jit

X = torch.ones(1, 3)


def swallowing(x):
    try:
        return x * x.sum().item()
    except Exception:
        return x


def branching_by_raising(x):
    try:
        assert x.sum() < 1e9
        return x
    except AssertionError:
        return -x


def check_size(x):
    if x.sum() > 1e9:
        raise ValueError
    return x


def catching_in_the_caller(x):
    try:
        return check_size(x)
    except ValueError:
        return -x


def suppressing(x):
    with contextlib.suppress(ValueError):
        return check_size(x)
    return -x


@contextlib.contextmanager
def forgiving():
    with contextlib.suppress(ValueError):
        yield


def suppressing_in_its_own_way(x):
    with torch.no_grad(), forgiving():
        return check_size(x)
    return -x


def leaving_by_finally(x):
    y = -x
    try:
        y = check_size(x)
    finally:
        return y  # noqa: B012


def catching_a_distributions_check(x):
    try:
        return torch.distributions.Normal(x, x + 100, validate_args=True).mean
    except ValueError:
        return -x


def catching_a_class_out_of_range(x):
    try:
        return x * nn.functional.one_hot((x[:, 0] > 100).long(), 1)
    except RuntimeError:
        return -x


def keeping_by_a_walrus(x):
    if (is_large := bool(x.sum() > 1e9)) and x.isnan().any():
        raise ValueError
    return -x if is_large else x


def keeping_by_a_call(x):
    seen = []
    assert not seen.append(bool(x.sum() > 1e9))
    return -x if seen[0] else x


def acting_in_the_condition(x):
    y = x.clone()
    assert x.sum() < 1e9 or y.neg_() is y
    return y


def sharing_the_line(x):
    assert x.ndim; return x if x.sum() < 1e9 else -x  # noqa: E702  # fmt: skip


def ending_a_loop(x):
    def halve(step):
        if x.sum() > 1e9:
            raise StopIteration
        return x / 2

    return sum(map(halve, range(2)), x)


HIDDEN_BRANCHES = [
    swallowing, branching_by_raising, catching_in_the_caller, suppressing, suppressing_in_its_own_way,
    leaving_by_finally, catching_a_distributions_check, catching_a_class_out_of_range, keeping_by_a_walrus,
    keeping_by_a_call, acting_in_the_condition, sharing_the_line, ending_a_loop,
]  # fmt: skip
TORCH = [
    (lambda x: torch.lgamma(x) + 1, "uses aten.lgamma"),
    (lambda x: torch.fft.rfft(x).real, "uses aten._fft_r2c"),
    (lambda x: x.half().float(), "in float16"),
    (lambda x: x.long() & 5, r"aten.bitwise_and \(on integers"),
    (lambda x: x.long() * torch.tensor(2**31 + 1), "integer above"),
    (lambda x: torch.conv_transpose1d(x[None], torch.ones(1, 1, 2)), r"aten.convolution \(transposed"),
    (lambda x: x / len(x[x > 0]), "aten.index .whose result's shape depends on the data"),
    (lambda x: x if x.sum() < 1e9 else -x, "branches on its data"),
    (lambda x: torch.cond(x.sum() < 1e9, torch.sin, torch.cos, (x,)), r"branches on its data.*torch's cond"),
    (lambda x: x * float(x.max()), "branches on its data"),
    (lambda x: x * torch.equal(x, X), r"branches on its data.*aten.equal"),
    (lambda x: nn.functional.one_hot(x.argmax(1)), "branches on its data"),
    (lambda x: x + 1e-9 * torch.from_numpy(np.tanh(x.numpy())), r"NumPy or Python \(Tensor.numpy"),
    (lambda x: torch.tensor(np.asarray(x * 2)), "detour through NumPy"),
    (lambda x: torch.tensor(x[:, :2].tolist()), "Tensor.tolist"),
    (lambda x: torch.tensor([[x[0, 0], x[0, 1]]]), "torch.tensor of a list"),
    (lambda x: x + 1e-9 * torch.FloatTensor([x[0, 0]]), "reads it into Python"),
    (lambda x: x.tensor_split(1 + (x[0, :1] > 1e9), 1)[0].sum(1), "indices of tensor_split"),
    (lambda x: x + 1e-9 * torch.randn(3), r"samples \(aten.randn"),
    (lambda x: torch.distributions.Categorical(logits=x).sample(), r"samples \(aten.multinomial"),
    (lambda x: nn.functional.dropout(x, 1e-6), r"samples \(aten.bernoulli"),
    (lambda x: -x if torch.rand(()) < 1e-6 else x, r"samples \(aten.rand"),
]
JAX = [
    (lambda x: jax.lax.lgamma(x) + 1, "uses lgamma"),
    (lambda x: x.astype(jnp.bfloat16).astype(float), "in bfloat16"),
    (lambda x: x[x > 0], "shape depends on the data"),
    (lambda x: x if x.sum() < 1e9 else -x, "branches on its data"),
    (lambda x: jax.lax.cond(x.sum() < 1e9, jnp.sin, jnp.cos, x), r"branches on its data.*\(cond"),
    (lambda x: jax.lax.while_loop(lambda x: x.sum() < 0, jnp.abs, x), r"branches on its data.*while_loop"),
    (lambda x: np.tanh(x), "detour through NumPy"),
    (lambda x: jax.pure_callback(np.tanh, x, x), r"NumPy or Python \(pure_callback"),
    (lambda x: x + 1e-9 * jax.random.normal(jax.random.key(0), (3,)), r"samples \(random_bits"),
    (lambda x: jax.random.categorical(jax.random.PRNGKey(0), x), "samples"),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "words", "example"), [(*case, X) for case in TORCH] + [(*case, X.numpy()) for case in JAX]
)
def test_the_refusal_names_the_op_and_the_line(function, words, example):
    with pytest.raises(rebuild.UnsupportedError, match=words) as refusal:
        rebuild.extract(function, example=example)
    assert f"at {__file__}:{inspect.getsourcelines(function)[1]}" in refusal.value.problem


@pytest.mark.parametrize("function", HIDDEN_BRANCHES)
def test_catching_an_error_hides_no_branch(function):
    with pytest.raises(rebuild.UnsupportedError, match="branches on its data"):
        rebuild.extract(function, example=X)


def stopping(x, limit: float = 1e9):
    first: list[float] = x[0].tolist()
    return 0 * x if first[0] > limit else x


def stopping_aside(x):
    return jit.wait(jit.fork(stopping, x))


def stopping_by_item(x):
    return 0 * x if x[0, 0].item() > 1e9 else x


class Stopping(nn.Module):
    def forward(self, x):
        return stopping(x)


def behind_an_interface():
    @jit.interface
    class Layer(nn.Module):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            pass

    class Outer(nn.Module):
        layer: Layer

        def __init__(self):
            super().__init__()
            self.layer = Stopping()

        def forward(self, x):
            return self.layer.forward(x)

    return jit.script(Outer())


class Guard(nn.Module):
    def __init__(self):
        super().__init__()
        self.sizes, self.is_on = torch.tensor([1, 2]), True

    def forward(self, x, gain: float = 2.0, shift: float = 0.0):
        sizes: list[int] = self.sizes.tolist()
        return gain * (stopping(x) if self.is_on else x).split(sizes, 1)[1] + shift


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: jit.script(stopping), "tolist in TorchScript"),
        (lambda: jit.script(stopping_aside), "tolist in TorchScript"),
        (lambda: nn.Sequential(nn.Tanh(), jit.script(Guard())), "tolist in TorchScript"),
        (lambda: jit.freeze(jit.script(Guard().eval())).forward, "tolist in TorchScript"),
        (behind_an_interface, "tolist in TorchScript"),
        (lambda: jit.script(stopping_by_item), "branches on its data"),
    ],
)
def test_torchscript_hides_no_branch(make, words):
    function = make()
    for _ in range(3):
        # From its third call, TorchScript runs an optimised copy.
        function(X)
    with pytest.raises(rebuild.UnsupportedError, match=words):
        rebuild.extract(function, example=X)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_may_read_constants_and_hold_a_branch_that_never_runs():
    guard = jit.script(Guard())
    guard.is_on = False
    policy = rebuild.extract(lambda x: guard(x, shift=1.0), example=X)
    np.testing.assert_array_equal(policy.predict([1, 2, 3])[0], [5, 7])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_encoder_that_packs_its_tokens():
    encoder = jit.script(nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1))
    with pytest.raises(rebuild.UnsupportedError, match="enable_nested_tensor=False"):
        rebuild.extract(lambda x: encoder(x, None, x[..., 0] > 9), example=torch.ones(1, 3, 4))


@pytest.mark.parametrize(
    ("step", "example"),
    [
        ("tracing.torch.watch.Watch.run_op", X),
        ("tracing.torch.tracer._lower_node", X),
        ("tracing.jax.rules.lower", X.numpy()),
        ("graph.builder.Builder.finish", X),
        ("graph.reference.run", X.numpy()),
    ],
)
def test_our_own_error_is_not_blamed_on_the_example(step, example, monkeypatch):
    monkeypatch.setattr(f"rebuild.{step}", lambda *args: args.missing)
    with pytest.raises(rebuild.UnsupportedError, match=r"^rebuild failed.*AttributeError") as refusal:
        rebuild.extract(lambda x: 2 * x, example=example)
    assert "example" not in str(refusal.value)


def test_our_own_error_is_told_apart_where_their_code_runs_too():
    with pytest.raises(rebuild.UnsupportedError, match=r"^rebuild failed"), running_their_code("Theirs."):
        simplify([None], {})


def test_a_module_whose_eval_fails():
    layer = nn.Sequential(nn.Tanh(), nn.Tanh())
    layer[1].train = lambda mode: mode or 1 / 0
    with pytest.raises(rebuild.UnsupportedError, match=r"evaluation mode \(ZeroDivisionError"):
        rebuild.extract(layer, example=X)
    assert all(module.training for module in layer.modules())


@pytest.mark.parametrize("example", [X, X.numpy()])
@pytest.mark.parametrize("generator", [random, np.random, types.SimpleNamespace(random=random.random)])
def test_a_rare_random_action(generator, example):
    with pytest.raises(rebuild.UnsupportedError, match="samples"):
        rebuild.extract(lambda x: -x if generator.random() < 1e-6 else x, example=example)


@pytest.mark.parametrize("example", [X, X.numpy()])
def test_what_no_tracer_sees_is_caught_by_the_comparison(example):
    calls = itertools.count()
    with pytest.raises(rebuild.UnsupportedError, match="differs from the live one"):
        rebuild.extract(lambda x: x + 0.001 * next(calls), example=example)


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        self.mean += 1e-9 * x[0]
        return x - self.mean


def test_statistics_that_move_are_refused_before_they_do():
    module = RunningMean()
    with pytest.raises(rebuild.UnsupportedError, match=r"from one call to the next \(aten.add_"):
        rebuild.extract(module, example=X)
    assert module.training and not module.mean.any()


def test_checks_and_reads_of_constants_are_no_branches(capsys):
    gain = torch.tensor([2.0])

    def act(x):
        assert not x.isnan().any()
        if x.abs().max() > 1e30:
            raise ValueError
        print(x)
        return x * gain.item() * float(gain.numpy()[0]) if gain > 0 and x.shape[0] else x

    np.testing.assert_array_equal(rebuild.extract(act, example=X).predict([1, 2, 3])[0], [4, 8, 12])


def test_a_check_whose_error_gets_out_is_no_branch():
    def act(x):
        with contextlib.suppress(KeyError):
            x = 2 * x
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                assert torch.isfinite(x).all() and x.abs().max().item() < 1e30
                return torch.distributions.Normal(check_size(x), 1.0, validate_args=True).mean
        except ValueError as error:
            raise RuntimeError("A sensor failed.") from error

    with contextlib.suppress(ValueError):
        policy = rebuild.extract(act, example=X)
    np.testing.assert_array_equal(policy.predict([1, 2, 3])[0], [2, 4, 6])


@pytest.mark.parametrize("outside", [[0, 3], [1, -4], [2, -1], [-3, 3]])
def test_an_index_out_of_range_does_not_land_in_another_row(outside):
    table = torch.arange(6.0).reshape(2, 3)
    policy = rebuild.extract(lambda at: table[at[:, 0], at[:, 1]], example=torch.ones(1, 2).long())
    for at in itertools.product(range(-2, 2), range(-3, 3)):
        assert policy.predict(at)[0] == table[at]
    with pytest.raises(rebuild.InputError, match="out of range"):
        policy.predict(outside)


def test_an_endless_loop_meets_the_limit(monkeypatch):
    monkeypatch.setattr("rebuild.limits.NODES", 50)
    with pytest.raises(rebuild.UnsupportedError, match="more than 50 operations"):
        rebuild.extract(lambda x: jax.lax.while_loop(lambda _: True, jnp.sin, x), example=X.numpy())


def test_weights_that_are_nan():
    layer = nn.Linear(3, 2)
    layer.bias.data[0] = torch.nan
    with pytest.raises(rebuild.RebuildError, match="NaN"):
        rebuild.extract(layer, example=X)


@pytest.mark.parametrize(
    ("source", "keywords", "words"),
    [
        (nn.Tanh(), {}, "Pass example=obs"),
        (nn.Tanh(), {"example": torch.ones(3)}, "batch axis of one"),
        (nn.Tanh(), {"example": (X, X)}, "array, or a dict of arrays"),
        (nn.Tanh(), {"example": "obs"}, "`example` holds str"),
        (nn.Tanh(), {"example": X, "group": "a"}, "--group does not apply"),
        (nn.Tanh(), {"example": X, "env": 1}, "`env` does not apply"),
        (nn.Tanh(), {"example": X, "channels_last": True}, "holds no image"),
        (nn.Linear(4, 2), {"example": X}, "failed when it was called"),
        (nn.GRU(3, 2), {"example": X}, "returns a tuple"),
        (nn.GRU(3, 2), {"example": X, "state": torch.ones(1, 2)}, "must be floating-point zeros"),
        (nn.GRUCell(3, 2), {"example": X, "state": torch.zeros(1, 2)}, r"must return \(action, state\)"),
        (lambda x, state: (x, x), {"example": X, "state": torch.zeros(3, 1)}, "not laid out like `state`"),
        ({"weight": X}, {}, "cannot take a dict"),
        ("model.zip", {"example": X}, "`example` does not apply to a checkpoint"),
    ],
)
def test_misuse(source, keywords, words):
    with pytest.raises(rebuild.RebuildError, match=words):
        rebuild.extract(source, **keywords)
