"""Winograd convolutions: their weights, and the function that calls kernels/winograd.c for a layer."""

import math
from typing import NamedTuple

import numpy as np

from rebuild.graph import ops
from rebuild.graph.ports import Array
from rebuild.writers.c import packing, tiles
from rebuild.writers.c.endings import Ending
from rebuild.writers.c.forward import Forward
from rebuild.writers.c.literals import number
from rebuild.writers.c.products import weight_and_bias
from rebuild.writers.c.schemes import Cuts, Shape
from rebuild.writers.c.views import WIDEST_VECTOR, View, padded

_FINITE_POINTS = {1: (), 4: (0, 1, -1), 5: (0.5, -0.5, 1.25, -1.25), 6: (0, 0.625, -0.625, 1.5, -1.5)}
"""By the number of points, in the order of kernels/winograd.c. The last point is infinity."""


class Direct(NamedTuple):
    """The direct kernel for the same layer: a C function, and the constants that it takes."""

    function: str
    weights: View
    bias: View


def convolve(forward: Forward, node: ops.Conv2d, image: View, end: Ending, direct: Direct) -> None:
    """The image is padded, and its lines have no gaps."""
    program, scheme, result = forward.program, forward.schemes[node.name], end.result
    shape, has_relu_before = scheme.shape, scheme.source != node.inputs[0]
    # The extra vector keeps the points out of each other's sets in the cache.
    input_step, product_step = (
        (padded(shape.group * row) // WIDEST_VECTOR + 1 | 1) * WIDEST_VECTOR
        for row in (shape.depth, padded(shape.outputs))
    )
    down, lines, length = image.strides[-2], shape.lines.pixels, shape.columns.pixels * shape.inputs
    span = (lines - 1) * down + length
    scratch = program.buffer((max(shape.points * (input_step + product_step), span * has_relu_before),))
    sizes = (
        tiles.braces(*shape.lines), tiles.braces(*shape.columns), shape.inputs, shape.outputs, down,
        shape.group, input_step, product_step, *result.strides[-2:], int(has_relu_before), int(end.has_relu),
        *((1, *end.residual.strides[-2:]) if end.residual else (0, 0, 0)),
    )  # fmt: skip
    residual = "residual" if end.residual else "NULL"
    zeros = program.constant("zeros", np.zeros(padded(shape.outputs), np.float32))
    point = (
        f"products + i * {product_step}, scratch + i * {input_step}, "
        f"w + i * {shape.weights // shape.points}, {zeros.pointer}"
    )
    name = program.function(
        "winograd",
        "float *y, const float *x, const float *w, const void *direct, const float *bias, float *scratch"
        + (", const float *residual" if end.residual else ""),
        f"const patches s = {tiles.braces(*sizes)};",
        f"float *const products = scratch + {shape.points * input_step};",
        f"if (has_outlier(x, {lines}, {length}, {down}, {number(scheme.largest_pixel)})) {{",
        *([f"    op_relu(scratch, x, {span});"] if has_relu_before else []),
        f"    {direct.function}(y, {'scratch' if has_relu_before else 'x'}, direct, bias);",
        *(["    finish_results(y, residual, s);"] if end.residual else []),
        "    return;",
        "}",
        f"for (int start = 0; start < {shape.patches}; start += s.group) {{",
        f"    const int first = start_within(start, s.group, {shape.patches});",
        "    spread_patches(scratch, x, s, first);",
        f"    for (int i = 0; i < {shape.points}; i++) {_products(forward, shape)}({point});",
        f"    collect_patches(y, products, bias, {residual}, s, first);",
        "}",
    )
    weights = program.constant(f"{node.name}_points", _weights(weight_and_bias(forward, node)[0], shape))
    y, x, *rest = (view.outer(3) for view in (result, image, end.residual) if view)
    shared = (weights, direct.weights, direct.bias, scratch)
    forward.call(name, [y, x, *(view.outer(view.rank).broadcast(y.shape) for view in shared), *rest])


def _products(forward: Forward, shape: Shape) -> str:
    """The C function that multiplies the inputs of one point, for a group of patches, by its weights."""
    results, inputs = (View("", (1, shape.group), (0, row)) for row in (padded(shape.outputs), shape.depth))
    grid = tiles.windows(forward, results, inputs, np.arange(shape.depth))
    # There is room for a few more channels, and part of a vector is slow to store.
    return tiles.function(forward, grid, -(-shape.outputs // 4) * 4)


def _weights(weight: Array, shape: Shape) -> Array:
    """For each point, the panels of its matrix."""
    (outputs, inputs, height, width), lines, columns = weight.shape, shape.lines, shape.columns
    whole = np.zeros((outputs, inputs, lines.taps * lines.fold, columns.taps * columns.fold))
    whole[..., :height, :width] = weight
    folded = whole.reshape(outputs, inputs, lines.taps, lines.fold, columns.taps, columns.fold)
    by_column = _at_points(folded.transpose(4, 2, 0, 3, 5, 1), columns)
    points = _at_points(by_column.swapaxes(0, 1), lines).astype(np.float32)
    return packing.panels(points.reshape(shape.points, outputs, shape.depth), packing.TILE_PANEL)


def _at_points(taps: Array, cuts: Cuts) -> Array:
    """The polynomial with these coefficients, at each point. Each step is one that IEEE 754 fixes."""
    values, points = [], _FINITE_POINTS[cuts.points]
    for point in points:
        value = taps[-1]
        for tap in taps[-2::-1]:
            value = value * point + tap
        values.append(value / math.prod(point - other for other in points if other != point))
    return np.stack([*values, taps[-1]])
