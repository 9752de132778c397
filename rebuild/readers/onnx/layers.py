"""The operators that are layers: matrix products, windows and norms."""

import re
from typing import NamedTuple

import numpy as np

from rebuild.compose import arithmetic, layers, windows
from rebuild.compose.einsum import einsum
from rebuild.errors import GraphError, NoRule
from rebuild.graph import ops
from rebuild.graph.values import Value
from rebuild.readers.onnx.rules import Node, admit, axis_in, rule, stored

Sizes = list[int] | None

_TERM = re.compile(r"[a-zA-Z]{0,52}(\.\.\.[a-zA-Z]{0,52})?")


rule("MatMul")(arithmetic.multiply_matrices)


@rule("Einsum")
def _einsum(*operands: Value, equation: str) -> Value:
    equation = equation.replace(" ", "")
    given, arrow, wanted = equation.partition("->")
    terms = given.split(",")
    if len(terms) != len(operands) or not all(map(_TERM.fullmatch, (*terms, wanted))):
        raise GraphError(f"{equation!r:.80} is no equation for {len(operands)} inputs")
    if not arrow and given not in (given.lower(), given.upper()):
        raise NoRule("with letters of both cases and no '->', as runtimes disagree on their order")
    return einsum(equation, operands)


@rule("Gemm")
def _gemm(
    a: Value, b: Value, c: Value | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Value:
    if transA and a.rank > 1:
        a = a.transpose(*range(a.rank - 2), -1, -2)
    if transB and b.type.constant and not a.type.constant:
        y = layers.linear(a, b.reshape(*b.shape[-2:]))
    else:
        y = arithmetic.multiply_matrices(a, b.transpose(1, 0) if transB else b)
    y = y if alpha == 1 else y * alpha
    return y if c is None or beta == 0 else y + c * beta


# Windows


class _Windows(NamedTuple):
    strides: list[int]
    dilations: list[int]
    spans: list[int]
    padding: list[tuple[int, int]]


def _windows(
    x: Value, kernel: list[int], auto_pad: str, pads: Sizes, strides: Sizes, gaps: Sizes
) -> _Windows:
    count = len(kernel)
    strides, gaps = strides or [1] * count, gaps or [1] * count
    if count not in (1, 2) or x.type.constant:
        raise NoRule("on a stored tensor" if x.type.constant else f"over {count} axes")
    pads = pads or [0] * 2 * count
    lengths = {x.rank - 2, len(strides), len(gaps), len(pads) / 2}
    if lengths != {count} or min(*kernel, *strides, *gaps) < 1 or min(pads) < 0:
        raise GraphError(f"its kernel, strides, dilations or pads do not fit {x.type}")
    spans = windows.spans(kernel, gaps)
    padding = list(zip(pads[:count], pads[count:], strict=True))
    if auto_pad != "NOTSET" and (any(pads) or auto_pad not in ("VALID", "SAME_UPPER", "SAME_LOWER")):
        raise NoRule(f"with auto_pad={auto_pad!r} and pads={pads}")
    if auto_pad.startswith("SAME"):
        same = windows.same_padding(x, spans, strides)
        if max(gaps) > 1 or min(map(sum, same)) < -1:
            raise NoRule(f"with auto_pad={auto_pad!r} and gaps between windows or in them")
        padding = [(max(a, 0), b) if auto_pad == "SAME_UPPER" else (b, max(a, 0)) for a, b in same]
    admit([size + sum(widths) for size, widths in zip(x.shape[2:], padding, strict=True)])
    return _Windows(strides, gaps, spans, padding)


@rule("Conv")
def _convolve(
    x: Value, weight: Value, bias: Value | None = None, *, auto_pad: str, group: int,
    kernel_shape: Sizes = None, pads: Sizes = None, strides: Sizes = None, dilations: Sizes = None,
) -> Value:  # fmt: skip
    kernel = list(weight.shape[2:])
    if kernel_shape not in (None, kernel):
        raise GraphError(f"its kernel_shape is {kernel_shape}, and its weight {weight.type}")
    grid = _windows(x, kernel, auto_pad, pads, strides, dilations)
    return windows.convolve(x, weight, grid.strides, grid.padding, grid.dilations, group, bias)


@rule("MaxPool", "AveragePool")
def _pool(
    x: Value, *, auto_pad: str, kernel_shape: list[int], node: Node, pads: Sizes = None,
    strides: Sizes = None, dilations: Sizes = None, ceil_mode: int = 0, count_include_pad: int = 0,
) -> Value:  # fmt: skip
    grid = _windows(x, kernel_shape, auto_pad, pads, strides, dilations)
    if ceil_mode and auto_pad == "VALID":
        raise NoRule("with both ceil_mode and auto_pad, on which runtimes disagree")
    padding, share = [], np.ones(())
    for size, span, step, gap, (before, after) in zip(
        x.shape[2:], grid.spans, grid.strides, grid.dilations, grid.padding, strict=True
    ):
        if span > size + before + after:
            raise GraphError(f"its window is larger than {x.type}")
        # `ceil_mode` adds a last window that hangs over the edge, unless it would start beyond the input.
        overhang = -(size + before + after - span) % step
        overhang = overhang if ceil_mode and after + overhang < span else 0
        padding.append((before, after + overhang))
        starts = np.arange(-before, size + after + overhang - span + 1, step)
        admit([len(starts), -(-span // gap)])
        places = starts[:, None] + np.arange(0, span, gap)
        counted = places < size + after if count_include_pad else (places >= 0) & (places < size)
        if not counted.any(1).all():
            raise NoRule("with a window that holds only padding")
        admit([share.size, len(starts)])
        share = np.multiply.outer(share, counted.mean(1))
    is_max = node.operator == "MaxPool"
    if max(grid.dilations) == 1:
        y = windows.pool(ops.MaxPool2d if is_max else ops.AvgPool2d, x, kernel_shape, grid.strides, padding)
    else:
        along, fill = (Value.max, -np.inf) if is_max else (Value.mean, 0.0)
        y = windows.dilated_pool(along, fill, x, kernel_shape, grid.strides, padding, grid.dilations)
    return y if is_max else y / share


@rule("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(x: Value, *, node: Node) -> Value:
    return arithmetic.reduce(x, range(2, x.rank), Value.max if "Max" in node.operator else Value.mean)


# Norms


@rule("BatchNormalization")
def _batch_norm(x: Value, *parts: Value, epsilon: float, momentum: float, node: Node) -> Value:
    """`momentum` only moves the statistics, in training."""
    if node.outputs > 1:
        raise NoRule("in training mode, where it uses the statistics of the batch")
    axis = min(x.rank - 1, 1)
    weight, bias, mean, variance = (layers.per_channel(stored(part, "statistics"), x, axis) for part in parts)
    return layers.batch_norm(x, mean, variance, weight, bias, epsilon)


@rule("InstanceNormalization")
def _instance_norm(x: Value, weight: Value, bias: Value, *, epsilon: float) -> Value:
    return layers.group_norm(x, 1, x.shape[1], weight, bias, epsilon)


@rule("LayerNormalization")
def _layer_norm(x: Value, weight: Value, bias: Value | None = None, *, axis: int, epsilon: float) -> Value:
    rows = x.flatten(axis_in(x.rank, axis))
    if all(part is None or (part.type.constant and part.shape == x.shape[axis:]) for part in (weight, bias)):
        return layers.layer_norm(rows, weight.flatten(), bias and bias.flatten(), epsilon).reshape(*x.shape)
    y = layers.layer_norm(rows, None, None, epsilon).reshape(*x.shape) * weight
    return y if bias is None else y + bias


@rule("RMSNormalization")
def _rms_norm(x: Value, weight: Value, *, axis: int, epsilon: float) -> Value:
    return layers.rms_norm(x.flatten(axis_in(x.rank, axis)), epsilon).reshape(*x.shape) * weight
