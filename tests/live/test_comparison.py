"""Round, whole, equal and zero inputs, at which a formula that is nearly right is off by a whole step."""

import jax
import numpy as np
import pytest
import torch
from jax import lax
from jax import numpy as jnp

import rebuild
from rebuild.compose import arithmetic
from rebuild.tracing.jax.rules import RULES as JAX_RULES
from rebuild.tracing.torch.rules import RULES as TORCH_RULES
from tests.support.c_builds import compiled, width_flags
from tests.writers.test_every_op import LOADERS

pytestmark = pytest.mark.slow

SIZES = np.float32([0, 0.1, 0.2, 0.3, 0.49999997, 0.5, 0.8, 1, 1.5, 2, 2.4, 2.5, 3, 4, 7, 21, 1000, 8388609])
PAIRS = np.stack(np.meshgrid(*[np.concatenate([SIZES, -SIZES])] * 2), -1).reshape(-1, 2)
EDGES = [-np.inf, -1, 0, 0.1, 0.3, 2]
W = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))


def sector(y, x):
    return (y.atan2(x) / (torch.pi / 4)).floor()


SECTORS_ARE_STEADY = sector(*torch.full((2, 1, 1), 30.0)).item() == 1
"""In torch 2.16, one row on a diagonal falls into another sector than the same row in a batch."""


def torch_steps(x):
    a, b = x[:, :1].clone(), x[:, 1:]
    whole, three, one = a.long(), torch.cat([a, b, a], 1), b + (b == 0)
    moved, near = torch.zeros_like(x), x.clamp(-30, 30)
    moved[:, 0], moved[:, 1] = -x[:, 1], -x[:, 0]
    sectors = [sector(near[:, :1], sign * near[:, 1:]) for sign in (1, -1)]
    return {
        "floor division": [a // 0.2, a // -0.3, 3 // one, a // one, a.div(one, rounding_mode="trunc")],
        "remainders": [a % 0.1, a % -0.8, a.fmod(0.8), 3 % one, a % one, a.fmod(one)],
        "integers": [whole // 7, whole % -3, whole.fmod(7), (-whole).float().atan2(-1 - b.abs()).sign()],
        "quotients": [(a / 0.1).floor(), torch.div(torch.tensor(21.0), one).floor(), (a * 3 / 3).floor()],
        "reciprocals": [(41 / (one * 41)).floor(), ((1 / one) * a).floor()],
        "rounding": [a.round(), a.trunc(), a.ceil(), a.round(decimals=1), a.round(decimals=-1)],
        "zeros": [a.signbit(), a.round().signbit(), a.trunc().signbit(), moved.signbit(), b.copysign(a)],
        "sectors": sectors if SECTORS_ARE_STEADY else [],
        "logarithms": [(a.abs() + 1).log2().floor(), (a.abs() * 8192 + (a == 0)).log2().floor()],
        "distances": [torch.hypot(a.round(), b.round()) <= 5, torch.stack([x, x, x], 1).std(1) > 0],
        "buckets": [torch.bucketize(a, torch.tensor(EDGES), right=right) for right in (False, True)],
        "float64 thresholds": [
            a.double() > 0.1,
            torch.bucketize(a, torch.tensor(EDGES, dtype=torch.float64)),
        ],
        "ties": [three.argmax(1), three.min(1).indices, three.argsort(dim=1, descending=True, stable=True)],
    }


def jax_steps(x):
    a, b = x[:, :1], x[:, 1:]
    whole, three, one = a.astype(int), jnp.hstack([a, b, a]), b + (b == 0)
    small = jnp.clip(a, -1000, 1000)
    return {
        "floor division": [small // 0.2, small // -0.3, 3 // one, divmod(small, one)[0]],
        "remainders": [a % 0.1, a % -0.8, jnp.fmod(a, 0.8), 3 % one, divmod(a, one)[1]],
        "integers": [whole // b.astype(int), whole % b.astype(int), a.astype("uint8"), a.astype("int8")],
        "quotients": [jnp.floor(a / 0.3), jnp.floor(a / 7)],
        "rounding": [jnp.round(a), lax.round(a), jnp.trunc(a)],
        "zeros": [jnp.sign(jnp.arctan2(a, -b)), jnp.arctan2((a > 1) * a, (b > 1) * b) > 1.6],
        "buckets": [jnp.searchsorted(jnp.array(EDGES), a), jnp.digitize(a, jnp.array(EDGES))],
        "ties": [
            jnp.argsort(three, descending=True),
            lax.top_k(three, 2)[1],
            jnp.lexsort([three, three > 0]),
        ],
    }


def extracted(steps, convert, join, compile=lambda act: act):
    """The policy with all steps side by side, the library's own results, and each column's name."""

    names = []

    def act(x):
        parts = [(name, y.reshape(len(x), -1) * 1.0) for name, results in steps(x).items() for y in results]
        names[:] = [name for name, y in parts for _ in range(y.shape[1])]
        return join([y for _, y in parts], 1)

    policy = rebuild.extract(act, example=convert([[0.33, 0.71]]))
    return policy, np.asarray(compile(act)(convert(PAIRS))), names


@pytest.fixture(scope="module")
def from_torch():
    return extracted(torch_steps, torch.tensor, torch.cat)


def assert_same(got, expected, names):
    rows, columns = np.nonzero(got != expected)
    assert not {names[column]: PAIRS[row].tolist() for row, column in zip(rows, columns, strict=True)}


def test_steps_fall_as_in_torch(from_torch):
    policy, expected, names = from_torch
    assert_same(policy.predict(PAIRS)[0], expected, names)


@pytest.mark.skipif(SECTORS_ARE_STEADY, reason="this torch puts a diagonal into one sector")
def test_a_step_at_which_torch_differs_from_itself_is_refused():
    with pytest.raises(rebuild.UnsupportedError, match="round, equal or zero elements"):
        rebuild.extract(lambda x: sector(x[:, :1], x[:, 1:]), example=torch.tensor([[0.33, 0.71]]))


def test_steps_fall_as_in_jax():
    policy, expected, names = extracted(jax_steps, jnp.asarray, jnp.concatenate, jax.jit)
    assert_same(policy.predict(PAIRS)[0], expected, names)


@pytest.mark.parametrize(
    ("target", "options"), [("torchscript", {}), ("pytorch", {}), ("onnx", {}), ("onnx", {"opset": 9})]
)
def test_steps_fall_as_in_torch_in_an_export(from_torch, target, options, tmp_path):
    policy, expected, names = from_torch
    policy.export(tmp_path / "export", target, **options)
    assert_same(LOADERS[target](policy._bundle.graph, tmp_path / "export")([PAIRS])[0], expected, names)


def test_steps_fall_as_in_torch_in_c(from_torch, tmp_path):
    policy, expected, names = from_torch
    assert_same(compiled(policy._bundle.graph, tmp_path / "c", "-O0")([PAIRS])[0], expected, names)


@pytest.mark.parametrize("width", ["portable", "baseline", "avx2"])
def test_fast_math_that_is_turned_off_again_moves_no_quotient(width, tmp_path):
    def act(x):
        in_range = [(x * 3).tanh().abs() <= 1, (x * 3).sigmoid() <= 1]
        return torch.cat([x // 0.2, x % 0.1, (x / 7).floor(), x.long() // 7, x.round(), *in_range], 1)

    graph = rebuild.extract(act, example=torch.ones(1, 2))._bundle.graph
    run = compiled(graph, tmp_path / "c", "-Ofast", "-fno-fast-math", *width_flags(width))
    rows = PAIRS[(np.abs(PAIRS) <= 1000).all(1)]
    np.testing.assert_array_equal(run([rows])[0], act(torch.tensor(rows)))
    assert np.float32(1e-38) / np.float32(100) > 0, "Loading the library made Python flush small numbers."


@pytest.mark.parametrize(
    "function",
    [
        *(
            torch.log1p,
            torch.expm1,
            torch.sinh,
            torch.asinh,
            torch.acosh,
            torch.atanh,
            torch.erfc,
            torch.atan,
        ),
        *(lambda x: x.hypot(x.flip(1)), lambda x: x.atan2(x.flip(1)), lambda x: x.logaddexp(x.flip(1) * 2)),
    ],
)
def test_tiny_and_huge_inputs_keep_their_digits(function):
    sizes = np.float32([0, 1e-30, 1e-8, 1e-3, 0.3, 1, 2, 4, 8, 80, 1e20, np.inf])
    rows = np.stack(np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2), -1).reshape(-1, 2)
    got = rebuild.extract(function, example=torch.tensor([[0.3, 1.5]])).predict(rows)[0]
    np.testing.assert_allclose(got, function(torch.tensor(rows)), rtol=2e-5, atol=1e-37)


def naive_remainder(a, b):
    return a - arithmetic.floor(a / b) * b


def naive_fmod(a, b):
    return a - arithmetic.truncate(a / b) * b


def naive_floor_division(a, b, rounding_mode):
    return arithmetic.floor(a / b)


def blind_to_minus_zero(y, x):
    return arithmetic.atan2(y, arithmetic.without_minus_zero(x))


@pytest.mark.parametrize(
    ("rules", "name", "naive", "function"),
    [
        (TORCH_RULES, "remainder", naive_remainder, lambda x: ((x % 0.8) @ W.T).tanh()),
        (TORCH_RULES, "fmod", naive_fmod, lambda x: (x * 2 + 1).fmod(0.1)),
        (TORCH_RULES, "div", naive_floor_division, lambda x: (x // 0.2).long()),
        (TORCH_RULES, "atan2", blind_to_minus_zero, lambda x: x[:, :1].atan2(-x[:, 1:2])),
        (TORCH_RULES, "round", lambda x: arithmetic.floor(x + 0.5), torch.round),
        (TORCH_RULES, "ge", TORCH_RULES["gt"], lambda x: x * (x >= 0.37)),
        (JAX_RULES, "rem", naive_fmod, lambda x: x // 0.2),
    ],
)
def test_the_comparison_finds_a_naive_formula(rules, name, naive, function, monkeypatch):
    example = (jnp.asarray if rules is JAX_RULES else torch.tensor)([[0.33, 0.71, 0.13]])
    rebuild.extract(function, example=example)
    monkeypatch.setitem(rules, name, naive)
    with pytest.raises(rebuild.UnsupportedError, match="round, equal or zero"):
        rebuild.extract(function, example=example)


def test_float64_that_falls_on_the_other_side_is_refused():
    with pytest.raises(rebuild.UnsupportedError, match="round, equal or zero"):
        rebuild.extract(lambda x: (x.double() * 10).floor(), example=torch.ones(1, 3))


def picky(x):
    assert x.abs().sum() > 0
    return x / x.norm(dim=1, keepdim=True)


@pytest.mark.parametrize(
    ("function", "example"),
    [
        (lambda x: torch.cat([x.cumsum(1).floor(), x.sum(1, True) % 0.5, x.mean(1, True) > x], 1), W[:1]),
        (
            lambda x: torch.cat([(x.abs() + 1).log().exp().floor(), x.norm(dim=1, keepdim=True) < 0.5], 1),
            W[:1],
        ),
        (lambda x: (x - x.mean()) / (x.std() + 1e-8) + torch.layer_norm(x * 50, (3,), eps=1e-12), W[:1]),
        (lambda x: x.relu().atan2(-x.flip(1).abs()), W[:1]),
        (lambda x: x > 0.1, W[:1].double()),
        (picky, W[:1]),
        (lambda x: jnp.floor(x * 0.3 + 0.7) + jnp.floor(x / jnp.array([0.3, 0.1, 7.0])), jnp.ones((1, 3))),
        (lambda x: jnp.floor(x / (jnp.abs(x).max() + 0.1) * 10), jnp.ones((1, 3))),
    ],
)
def test_a_jump_that_rounding_decides_is_no_cause_to_refuse(function, example):
    policy = rebuild.extract(function, example=example)
    obs = example * 0 + 1.2345 * (example * 0 + 1).cumsum(1) ** 1.1
    np.testing.assert_allclose(policy.predict(np.float32(obs))[0], function(obs), atol=1e-4)


def nearest_three(x):
    return x.gather(1, x.abs().topk(3, largest=False).indices)


@pytest.mark.parametrize(
    ("function", "example", "is_open"),
    [
        (nearest_three, torch.arange(-5.0, 5)[None], True),
        (nearest_three, torch.zeros(1, 10), True),
        (lambda x: x.argsort(1), W[:1], True),
        (lambda x: x.topk(1).indices, W[:1], True),
        (lambda x: jnp.argsort(x, stable=False), jnp.ones((1, 3)), True),
        (lambda x: x.sort().values + x.argsort(dim=1, stable=True), W[:1], False),
        (lambda x: x.topk(2).values + x.max(1).indices, W[:1], False),
        (lambda x: x + x[:, :1].argsort(1), W[:1], False),
        (lambda x: jnp.argsort(x) + lax.top_k(x, 3)[1] + jnp.sort(x, stable=False), jnp.ones((1, 3)), False),
    ],
)
def test_indices_whose_ties_the_library_leaves_open_get_the_first_note(function, example, is_open):
    notes = rebuild.extract(function, example=example).notes
    assert any("break the tie" in note for note in notes[:1]) == is_open
    assert sum("break the tie" in note for note in notes) == is_open


def test_ties_in_every_input_are_named_if_the_library_breaks_them_otherwise():
    with pytest.raises(rebuild.UnsupportedError, match="has ties"):
        rebuild.extract(lambda x: x.sign().topk(20).indices, example=torch.ones(1, 40))
