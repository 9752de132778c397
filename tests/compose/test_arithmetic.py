"""Composed arithmetic against torch and NumPy. What gives whole numbers or truth values must be exact."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rebuild.compose import arithmetic
from rebuild.errors import NoRule
from rebuild.graph.values import Value, constant
from tests.support.composed import (
    EXTREME,
    GENERATORS,
    ROUND,
    assert_close,
    assert_same,
    batch,
    graph_of,
    run,
    some_shape,
)

COMPARISONS = ("eq", "ge", "gt", "le", "lt", "ne")
UNARY = [name for name in arithmetic.ELEMENTWISE if name not in (*COMPARISONS, "atan2", "pow")]


def numbers(rng):
    """Round and extreme numbers, their neighbours, and ordinary ones of many sizes."""
    neighbours = [np.nextafter(ROUND[ROUND != 0], np.float32(side)) for side in (-9, 9)]
    ordinary = rng.normal(size=24) * 10.0 ** rng.integers(-6, 2, 24)
    return np.concatenate([ROUND, EXTREME, *neighbours, [0.1, 0.2, 2**23 + 1], ordinary], dtype=np.float32)


def pairs(rng):
    return np.meshgrid(*[numbers(rng)] * 2)


@pytest.mark.parametrize("name", UNARY)
@settings(max_examples=3)
@given(GENERATORS)
def test_a_function_of_one_number_is_that_of_torch(name, rng):
    x = numbers(rng)[None]
    got, expected = (
        run(arithmetic.ELEMENTWISE[name], x),
        getattr(torch, name)(torch.tensor(x).double()).float(),
    )
    if name == "sign":  # Ours keeps NaN, as JAX's does.
        expected = np.sign(x)
    # The error is relative, since a tiny result is the whole point of log1p, expm1 and erfc.
    np.testing.assert_allclose(got, expected, rtol=3e-5, atol=1e-37)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        *((arithmetic.ELEMENTWISE[name], getattr(torch, name)) for name in ("atan2", "pow")),
        (arithmetic.hypot, torch.hypot),
        (arithmetic.log_add_exp, torch.logaddexp),
    ],
)
@settings(max_examples=3)
@given(GENERATORS)
def test_a_function_of_two_numbers_is_that_of_torch(ours, theirs, rng):
    a, b = pairs(rng)
    got, expected = run(ours, a, b), theirs(torch.tensor(a), torch.tensor(b)).numpy()
    # Beside an infinity, torch's hypot drops a NaN, and ours keeps it.
    compared = ~((np.isnan(a) | np.isnan(b)) & np.isinf(expected))
    assert_close(got[compared], expected[compared], atol=2e-7 if theirs is torch.logaddexp else 1e-37)


@pytest.mark.parametrize("name", COMPARISONS)
def test_a_comparison_is_that_of_torch_for_nan_too(name):
    a, b = pairs(np.random.default_rng(0))
    # A comparison that is given out refuses NaN, so this one selects among computed numbers.
    got = run(lambda a, b, ones: arithmetic.ELEMENTWISE[name](a, b) * ones, a, b, np.ones_like(a))
    assert_same(got, getattr(torch, name)(torch.tensor(a), torch.tensor(b)))


@settings(max_examples=5)
@given(GENERATORS)
@np.errstate(all="ignore")
def test_exact_functions_of_two_numbers(rng):
    a, b = pairs(rng)
    assert_same(run(arithmetic.remainder, a, b), a % b)
    assert_same(run(lambda a, b: arithmetic.clamp(a, b, 1.0), a, b), np.minimum(np.maximum(a, b), 1))
    assert_same(run(arithmetic.with_sign, a, b), np.where(np.signbit(b), -a, a))
    compared = ~((np.abs(a / b) >= 2**22) & (np.abs(a / b) < 2**23))
    assert_same(run(arithmetic.floor_divide, a, b)[compared], (a // b)[compared])


def test_floor_division_with_a_quotient_of_millions():
    a, b = np.float32([[2**23 + 1]]), np.float32([[1.304]])
    assert_same(run(arithmetic.floor_divide, a, b), a // b)


@settings(max_examples=5)
@given(GENERATORS)
def test_rounding_is_exact_and_keeps_the_sign_of_zero(rng):
    x = numbers(rng)
    x = x[None, ~np.isinf(x)]
    away = np.copysign(np.floor(np.abs(x, dtype=np.float64) + 0.5), x)
    for ours, expected in [
        (arithmetic.nearest, np.rint(x)),
        (lambda x: arithmetic.nearest(x, ties_to_even=False), away),
        (arithmetic.truncate, np.trunc(x)),
    ]:
        got = run(ours, x)
        assert_same(got, expected)
        assert (np.signbit(got) == np.signbit(expected))[~np.isnan(x)].all()


def test_rounding_keeps_infinity():
    assert_same(run(arithmetic.nearest, np.float32([[np.inf, -np.inf]])), [[np.inf, -np.inf]])


def test_atan2_is_exact_on_axes_and_diagonals():
    y, x = np.meshgrid(*[np.float32([-3, -0.0, 0, 3])] * 2)
    assert_same(run(arithmetic.atan2, y, x), np.arctan2(y, x, dtype=np.float64))


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 0.5, -1, 2.5])
def test_a_stored_exponent(exponent):
    assert_close(
        run(lambda x: arithmetic.power(x, exponent), ROUND[None]), torch.tensor(ROUND[None]) ** exponent
    )


@pytest.mark.parametrize("base", [2, 10])
def test_a_logarithm_is_whole_at_the_powers_of_its_base(base):
    exponents = np.arange(-20.0, 31)[None]
    assert_same(run(lambda x: arithmetic.logarithm(x, base), base**exponents), exponents)
    assert_close(run(lambda x: arithmetic.logarithm(x, base), base ** (exponents + 0.3)), exponents + 0.3)


@pytest.mark.parametrize("target", ["bool", "uint8", "int8", "uint16", "int16", "int32", "float32"])
@settings(max_examples=3)
@given(GENERATORS)
def test_a_conversion_truncates_and_wraps_around(target, rng):
    edges = np.add.outer([-(2**15), -128, 128, 256, 2**15, 2**16], [-1, 0, 1]).ravel()
    x = np.float32([[*ROUND, *edges, *rng.normal(0, 1e5, 20)]])
    expected = x.astype(target) if target in ("bool", "float32") else x.astype(np.int64).astype(target)
    assert_same(run(lambda x: arithmetic.convert(x, "float32", target), x), expected)


def test_an_integer_has_no_minus_zero():
    got = run(arithmetic.without_minus_zero, ROUND[None])
    assert_same(got, ROUND[None])
    assert (np.signbit(got) == (ROUND < 0)).all()


def test_a_chosen_nan_is_computed_and_not_stored():
    assert_same(run(lambda x: arithmetic.choose(x, np.nan, 2.0), np.float32([[0, 1]])), [[2, np.nan]])


@pytest.mark.parametrize("array", [np.array([2**24 + 1]), np.array([-(2**24) - 1]), np.array([1j])])
def test_a_constant_that_float32_cannot_hold_is_refused(array):
    with pytest.raises(NoRule):
        arithmetic.stored(array)


def test_a_stored_constant_is_a_copy():
    weights = np.ones(2, np.float32)
    value = arithmetic.stored(weights)
    weights[:] = 0
    assert value.array.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("along", "theirs"),
    [(Value.sum, np.sum), (Value.max, np.max), (arithmetic.smallest, np.min), (arithmetic.product, np.prod)],
)
@settings(max_examples=15)
@given(GENERATORS)
def test_a_reduction_over_any_axes(along, theirs, rng):
    x = batch(rng, *some_shape(rng, 4, most=3))
    axes = rng.permutation(4)[: rng.integers(4)] - 4
    got = run(lambda x: arithmetic.reduce(x, axes.tolist(), along), x)
    assert_close(got, theirs(x, tuple(axes), keepdims=True))


@settings(max_examples=40)
@given(st.sampled_from([16, 17, 32, 256, 257]) | st.integers(1, 600), st.integers(0, 1), st.booleans())
def test_a_running_sum_is_that_of_torch(size, axis, reverse):
    obs = torch.tensor(np.random.default_rng(size).integers(-9, 10, (2, size, 2)), dtype=torch.float32)
    # An infinity must reach only the sums after it.
    obs[0, size // 2] = np.inf
    obs, dims = obs.movedim(1, axis + 1), [axis + 1] if reverse else []
    got = run(lambda x: arithmetic.cumulative_sum(x, axis, reverse), obs.numpy())
    assert_same(got, obs.flip(dims).cumsum(axis + 1).flip(dims))


@settings(max_examples=25)
@given(GENERATORS, st.integers(0, 1), st.booleans())
def test_a_running_combination_takes_each_element_once(rng, axis, reverse):
    x, dims = torch.tensor(batch(rng, *some_shape(rng, 2, most=9))), [axis + 1] if reverse else []
    got = run(lambda x: arithmetic.running(Value.__add__, x, axis, reverse), x.numpy())
    assert_close(got, x.flip(dims).cumsum(axis + 1).flip(dims))


@pytest.mark.parametrize("stored", ["neither", "left", "right"])
@settings(max_examples=25)
@given(GENERATORS, st.booleans())
def test_a_matrix_product_with_any_leading_axes(stored, rng, repeats):
    (m, k, n), leads = some_shape(rng, 3, most=2), [(), (1,), (2,), (3, 2)]
    a, b = batch(rng, *leads[rng.integers(4)], m, k), batch(rng, *leads[rng.integers(4)], k, n)
    if stored != "neither":
        fixed = a if stored == "left" else b
        fixed[:] = fixed.reshape(-1, *fixed.shape[-2:])[0] if repeats else fixed[0]

    def product(left, right):
        left, right = (
            constant(a[0]) if stored == "left" else left,
            constant(b[0]) if stored == "right" else right,
        )
        return arithmetic.multiply_matrices(left, right)

    assert_close(run(product, a, b), np.stack([left @ right for left, right in zip(a, b, strict=True)]))


def test_a_product_with_one_stored_matrix_is_a_linear_layer():
    graph = graph_of(lambda x: arithmetic.multiply_matrices(x, constant(np.ones((3, 2)))), (4, 3))
    assert [node.kind() for node in graph.nodes] == ["linear"]
