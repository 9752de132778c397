"""Convolutions and pools against torch, with windows that hang over the edge."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from rebuild.compose import windows
from rebuild.errors import NoRule
from rebuild.graph import ops
from rebuild.graph.values import constant
from tests.support.composed import GENERATORS, assert_close, assert_same, batch, graph_of, run, some_shape


def images(rng, channels=2, rank=2):
    return batch(rng, channels, *rng.integers(7, 11, rank))


def pool_settings(rng):
    """A kernel, a stride, and a padding of at most half the kernel, as torch demands."""
    kernel = some_shape(rng, 2)
    return kernel, some_shape(rng, 2), [int(rng.integers(size // 2 + 1)) for size in kernel]


@settings(max_examples=30)
@given(GENERATORS, st.integers(1, 2), st.sampled_from([1, 2, 4]), st.booleans())
def test_a_convolution_with_uneven_or_negative_padding(rng, rank, groups, has_bias):
    x, padding = images(rng, 4, rank), rng.integers(-1, 3, (rank, 2))
    weight = rng.standard_normal((4, 4 // groups, *some_shape(rng, rank, most=3)), np.float32)
    bias = rng.standard_normal(4, np.float32) if has_bias else None
    stride, dilation = some_shape(rng, rank, most=3), some_shape(rng, rank, most=2)
    got = run(lambda x: windows.convolve(x, constant(weight), stride, padding, dilation, groups, bias), x)
    padded, theirs = F.pad(torch.tensor(x), padding[::-1].ravel().tolist()), getattr(F, f"conv{rank}d")
    saved = torch.tensor(weight), torch.tensor(bias) if has_bias else None
    assert_close(got, theirs(padded, *saved, stride, 0, dilation, groups), atol=5e-5)


@settings(max_examples=25)
@given(GENERATORS)
def test_same_padding_gives_a_window_for_each_stride_and_puts_the_odd_element_last(rng):
    sizes, kernel, stride, dilation = some_shape(rng, 2, most=9), *(some_shape(rng, 2) for _ in range(3))
    padding = windows.same_padding(constant(np.zeros((1, *sizes))), windows.spans(kernel, dilation), stride)
    for size, taps, step, gap, (before, after) in zip(sizes, kernel, stride, dilation, padding, strict=True):
        last_start = range(0, size, step)[-1]
        assert before + size + after == last_start + (taps - 1) * gap + 1
        assert after - before in (0, 1)


@settings(max_examples=40)
@given(GENERATORS, st.booleans(), st.booleans())
def test_a_max_pool_is_that_of_torch(rng, ceil_mode, is_dilated):
    x, chosen = (
        images(rng),
        (*pool_settings(rng), some_shape(rng, 2, most=2) if is_dilated else (1, 1), ceil_mode),
    )
    assert_same(run(lambda x: windows.max_pool(x, *chosen), x), F.max_pool2d(torch.tensor(x), *chosen))


@settings(max_examples=40)
@given(GENERATORS, st.booleans(), st.booleans(), st.sampled_from([None, None, 5]))
def test_an_average_pool_is_that_of_torch(rng, ceil_mode, counts_padding, divisor):
    x, chosen = images(rng), (*pool_settings(rng), ceil_mode, counts_padding, divisor)
    assert_close(run(lambda x: windows.average_pool(x, *chosen), x), F.avg_pool2d(torch.tensor(x), *chosen))


@pytest.mark.parametrize(("op", "theirs"), [(ops.MaxPool2d, F.max_pool1d), (ops.AvgPool2d, F.avg_pool1d)])
@settings(max_examples=10)
@given(GENERATORS)
def test_a_pool_over_one_axis(op, theirs, rng):
    x, (kernel, stride, width) = images(rng, rank=1), (pair[0] for pair in pool_settings(rng))
    got = run(lambda x: windows.pool(op, x, [kernel], [stride], [(width, width)]), x)
    assert_close(got, theirs(torch.tensor(x), kernel, stride, width))


@pytest.mark.parametrize(
    ("op", "theirs"), [(ops.MaxPool2d, F.adaptive_max_pool2d), (ops.AvgPool2d, F.adaptive_avg_pool2d)]
)
@settings(max_examples=20)
@given(GENERATORS, st.booleans())
def test_an_adaptive_pool_shrinks_or_grows(op, theirs, rng, divides):
    sizes = some_shape(rng, 2)
    x = batch(rng, 2, *(np.multiply(sizes, some_shape(rng, 2)) if divides else some_shape(rng, 2, most=9)))
    assert_close(run(lambda x: windows.adaptive_pool(op, x, sizes), x), theirs(torch.tensor(x), sizes))


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (lambda x: windows.convolve(x, x, (1, 1), [(0, 0)] * 2, (1, 1), 1), "computed from the observation"),
        (lambda x: windows.pool(ops.MaxPool2d, x, (1, 1, 1), (1, 1, 1), [(0, 0)] * 3), "over 3 axes"),
    ],
)
def test_what_no_op_can_do_is_refused(body, problem):
    with pytest.raises(NoRule, match=problem):
        graph_of(body, (1, 1, 2, 2))
