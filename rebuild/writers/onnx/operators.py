"""How each op is spelled in ONNX. Axis i of a sample is axis i + 1 here.

The spelling keeps to operators and attributes that Unity's importers take. Where Barracuda would import an
operator and then compute something else, opset 9 has a longer spelling.
"""

import math
from collections.abc import Callable

import numpy as np

from rebuild.errors import UnsupportedError
from rebuild.graph import ops
from rebuild.writers.onnx import look_ups, ordering
from rebuild.writers.onnx.guards import is_number, keeping_nan, require_indices
from rebuild.writers.onnx.tape import LAYER_NORM_OPSET, Argument, Recorded, Tape, integers

_BARRACUDA_TRANSPOSE_AXES = 6
_QUOTIENT_BITS = 40


def _same(operator: str) -> Callable[..., str]:
    return lambda tape, node, *operands: tape(operator, *operands)


def _on_last_axes(tape: Tape, node: ops.Op, x: Recorded, count: int, layer: Callable[[str], str]) -> str:
    """A layer that takes `count` axes after the batch. Any further axes join the batch during it."""
    if x.type.rank == count:
        return layer(x.name)
    return tape.reshape(layer(tape.reshape(x, x.type.shape[-count:])), tape.graph.types[node.name].shape)


def _linear(tape: Tape, node: ops.Linear, x: Recorded, weight: Recorded, bias: Recorded | None = None) -> str:
    # Before opset 11, Gemm cannot go without a bias.
    shift = np.zeros(weight.type.shape[0], np.float32) if bias is None else bias
    return _on_last_axes(tape, node, x, 1, lambda rows: tape("Gemm", rows, weight, shift, transB=1))


def _conv2d(tape: Tape, node: ops.Conv2d, x: Recorded, *weights: Recorded) -> str:
    _, channels, *kernel = weights[0].type.shape
    window = {"kernel_shape": kernel, "strides": node.stride}
    window |= {"pads": node.padding, "dilations": node.dilation}

    def whole(images: str) -> str:
        return tape("Conv", images, *weights, group=node.groups, **window)

    def group_by_group(images: str) -> str:
        shares = zip(*(np.split(np.asarray(weight.array), node.groups) for weight in weights), strict=True)
        parts = [
            tape("Conv", tape.slice(images, 1, group * channels, (group + 1) * channels), *share, **window)
            for group, share in enumerate(shares)
        ]
        return tape("Concat", *parts, axis=1)

    # Barracuda takes any grouped convolution for a depthwise one.
    depthwise = weights[0].type.shape[:2] == (node.groups, 1)
    misread = tape.for_barracuda and node.groups > 1 and not depthwise
    return _on_last_axes(tape, node, x, 3, group_by_group if misread else whole)


def _average(tape: Tape, node: ops.Pool, images: str) -> str:
    # Unity has no count_include_pad.
    if any(node.padding):
        top, left, bottom, right = node.padding
        images = tape("Pad", images, pads=integers(0, 0, top, left, 0, 0, bottom, right))
    return tape("AveragePool", images, kernel_shape=node.kernel, strides=node.stride)


def _max_pool2d(tape: Tape, node: ops.MaxPool2d, x: Recorded) -> str:
    def pool(images: str) -> str:
        largest = tape("MaxPool", images, kernel_shape=node.kernel, strides=node.stride, pads=node.padding)
        return keeping_nan(tape, x._replace(name=images), largest, lambda y: _average(tape, node, y))

    return _on_last_axes(tape, node, x, 3, pool)


def _layer_norm(tape: Tape, node: ops.LayerNorm, x: Recorded, weight: Recorded, bias: Recorded) -> str:
    axis = x.type.rank
    if tape.opset >= LAYER_NORM_OPSET:
        return tape("LayerNormalization", x, weight, bias, axis=axis, epsilon=float(node.epsilon))
    centred = tape("Sub", x, tape.reduce("ReduceMean", x, axis, keepdims=True))
    variance = tape.reduce("ReduceMean", tape("Mul", centred, centred), axis, keepdims=True)
    standard = tape("Div", centred, tape("Sqrt", tape("Add", variance, node.epsilon)))
    return tape("Add", tape("Mul", standard, weight), bias)


def _tanh(tape: Tape, node: ops.Tanh, x: Recorded) -> str:
    quick = tape("Tanh", x)
    if node.name in tape.precision.magnified:
        # 1 - 2 / (exp(2 |x|) + 1) rises steadily to 1, where the runtime's Tanh wavers around it.
        size = tape("Abs", x)
        gap = tape("Div", 2.0, tape("Add", tape("Exp", tape("Add", size, size)), 1.0))
        is_large = tape("Greater", size, 1.0)
        return tape("Where", is_large, tape("Mul", tape("Sign", x), tape("Sub", 1.0, gap)), quick)
    return tape("Clip", quick, min=-1.0, max=1.0) if node.name in tape.precision.in_outputs else quick


def _sigmoid(tape: Tape, node: ops.Op, x: Recorded) -> str:
    if node.name not in tape.precision.magnified:
        return tape("Sigmoid", x)
    return tape("Div", 1.0, tape("Add", tape("Exp", tape("Mul", x, -1.0)), 1.0))


def _elu(tape: Tape, node: ops.Elu, x: Recorded) -> str:
    quick = tape("Elu", x, alpha=float(node.alpha))
    if node.name not in tape.precision.magnified:
        return quick
    # exp(x) - 1 is 2 t / (1 - t) for t = tanh(x / 2), in which nothing cancels.
    half = tape("Tanh", tape("Mul", x, 0.5))
    small = tape("Div", tape("Mul", half, 2 * node.alpha), tape("Sub", 1.0, half))
    return tape("Where", tape("And", tape("Less", x, 0.0), tape("Greater", x, -1.0)), small, quick)


def _gelu(tape: Tape, node: ops.Gelu, x: Recorded) -> str:
    if node.form == "erf":
        gate = tape("Erf", tape("Div", x, math.sqrt(2)))
    else:
        cubic = tape("Add", x, tape("Mul", tape("Mul", tape("Mul", x, x), x), 0.044715))
        gate = tape("Tanh", tape("Mul", cubic, math.sqrt(2 / math.pi)))
    return tape("Mul", tape("Mul", x, tape("Add", gate, 1.0)), 0.5)


def _softplus(tape: Tape, node: ops.Op, x: Recorded) -> str:
    if not tape.for_barracuda:
        return tape("Softplus", x)
    # This never takes exp of a large number, and from 20 on float32 cannot tell softplus(x) from x.
    return tape("Max", tape("Softplus", tape("Min", x, 20.0)), x)


def _cast(tape: Tape, node: ops.Cast, x: Recorded) -> str:
    """Barracuda's Cast does nothing, so any change of value is made before it."""
    if node.to == "bool" and x.type.dtype != "bool":
        number = x if x.type.dtype == "float32" else tape.cast(x, "float32")
        nonzero = tape("Greater", tape("Abs", number), 0.0)
        return nonzero if x.nan_free else tape("Or", nonzero, tape("Not", is_number(tape, number)))
    if (x.type.dtype, node.to) == ("float32", "int64") and tape.for_barracuda:
        return tape.cast(tape("Mul", tape("Sign", x), tape("Floor", tape("Abs", x))), "int64")
    return tape.cast(x, node.to)


def _divide(tape: Tape, node: ops.Div, a: Recorded, b: Recorded) -> str:
    if node.name in tape.precision.magnified and a.array is not None and np.array_equal(a.array, 1):
        # The optimiser would make `(1 / b) * c` into `c / b`, which rounds differently.
        return tape("Div", -1.0, tape("Mul", b, -1.0))
    return tape("Div", a, b)


def _fmod(tape: Tape, node: ops.Fmod, a: Recorded, b: Recorded) -> str:
    if not tape.for_barracuda:
        return tape("Mod", a, b, fmod=1)
    # Opset 9 has no Mod. In binary long division every subtraction is exact.
    rest, size = tape("Abs", a), tape("Abs", b)
    for bit in reversed(range(_QUOTIENT_BITS)):
        part = tape("Mul", size, 2.0**bit)
        rest = tape("Where", tape("Less", rest, part), rest, tape("Sub", rest, part))
    signed = tape("Where", tape("Greater", tape("Abs", a), 0.0), tape("Sign", a), a)
    return tape("Mul", signed, tape("Where", tape("Less", rest, size), rest, math.nan))


def _where(tape: Tape, node: ops.Where, condition: Recorded, a: Recorded, b: Recorded) -> str:
    if node.name not in tape.precision.divisors or a.array is not None:
        return tape("Where", condition, a, b)
    # Only the last operand keeps its minus zero. The optimiser would undo a Not.
    opposite = tape("Less", tape.cast(condition, "float32"), 0.5)
    return tape("Mul", tape("Where", opposite, 1.0, a), tape("Where", condition, 1.0, b))


def _equal(tape: Tape, node: ops.Equal, a: Recorded, b: Recorded) -> str:
    if tape.opset >= 11:
        return tape("Equal", a, b)
    # Before opset 11, Equal takes no floats.
    apart = tape("Or", tape("Less", a, b), tape("Greater", a, b))
    return tape("And", tape("Not", apart), tape("And", is_number(tape, a), is_number(tape, b)))


def _clip(tape: Tape, node: ops.Clip, x: Recorded, low: Recorded, high: Recorded) -> str:
    lows, highs = np.unique(np.asarray(low.array)), np.unique(np.asarray(high.array))
    # Clip takes one number for each bound.
    if lows.size == highs.size == 1 and -math.inf < lows[0] <= highs[0] < math.inf:
        return tape("Clip", x, min=float(lows[0]), max=float(highs[0]))
    above = x.name if (lows == -math.inf).all() else tape("Max", x, low)
    return above if (highs == math.inf).all() else tape("Min", above, high)


def _reduce_max(tape: Tape, node: ops.ReduceMax, x: Recorded) -> str:
    axis = node.axis + 1
    largest = tape.reduce("ReduceMax", x, axis)
    return keeping_nan(tape, x, largest, lambda sizes: tape.reduce("ReduceSum", sizes, axis))


def _softmax(tape: Tape, node: ops.Softmax, x: Recorded) -> str:
    axis = node.axis + 1
    if tape.opset >= 13 or axis == x.type.rank:
        return tape("Softmax", x, axis=axis)
    # Before opset 13, Softmax spans all axes from the given one on.
    powers = tape("Exp", tape("Sub", x, tape.reduce("ReduceMax", x, axis, keepdims=True)))
    return tape("Div", powers, tape.reduce("ReduceSum", powers, axis, keepdims=True))


def _transpose(tape: Tape, node: ops.Transpose, x: Recorded) -> str:
    if tape.for_barracuda and x.type.rank + 1 > _BARRACUDA_TRANSPOSE_AXES:
        raise UnsupportedError(
            f"Opset 9 is kept to what Unity's Barracuda imports, and the transpose {node.name!r} has "
            f"{x.type.rank + 1} axes, where it takes {_BARRACUDA_TRANSPOSE_AXES}.",
            "Pass --opset 10 or later for any other runtime.",
        )
    return tape("Transpose", x, perm=[0, *(axis + 1 for axis in node.axes)])


def _broadcast(tape: Tape, node: ops.Broadcast, x: Recorded) -> str:
    shape: Argument = integers(1, *node.shape)
    if x.type.constant:
        shape = tape.slice(tape("Shape", tape.first_input), 0, 0, 1)
        shape = tape("Concat", shape, integers(*node.shape), axis=0) if node.shape else shape
    return tape("Expand", x, shape)


def _one_hot(tape: Tape, node: ops.OneHot, indices: Recorded) -> str:
    inside = require_indices(tape, indices, node.depth)
    return tape("OneHot", inside, integers(node.depth), np.array([0, 1], np.float32))


OPERATORS: dict[type[ops.Op], Callable[..., str]] = {
    ops.Linear: _linear,
    ops.Conv2d: _conv2d,
    ops.MaxPool2d: _max_pool2d,
    ops.AvgPool2d: lambda t, n, x: _on_last_axes(t, n, x, 3, lambda images: _average(t, n, images)),
    ops.LayerNorm: _layer_norm,
    ops.Matmul: _same("MatMul"),
    ops.Relu: _same("Relu"),
    ops.LeakyRelu: lambda t, n, x: t("LeakyRelu", x, alpha=float(n.slope)),
    ops.Elu: _elu,
    ops.Gelu: _gelu,
    ops.Silu: lambda t, n, x: t("Mul", x, _sigmoid(t, n, x)),
    ops.Mish: lambda t, n, x: t("Mul", x, t("Tanh", _softplus(t, n, x))),
    ops.Softplus: _softplus,
    ops.Tanh: _tanh,
    ops.Sigmoid: _sigmoid,
    ops.Exp: _same("Exp"),
    ops.Log: _same("Log"),
    ops.Sqrt: _same("Sqrt"),
    ops.Erf: _same("Erf"),
    ops.Abs: _same("Abs"),
    ops.Floor: _same("Floor"),
    ops.Sin: _same("Sin"),
    ops.Cos: _same("Cos"),
    ops.Cast: _cast,
    ops.Add: _same("Add"),
    ops.Sub: _same("Sub"),
    ops.Mul: _same("Mul"),
    ops.Div: _divide,
    ops.Fmod: _fmod,
    ops.Pow: _same("Pow"),
    ops.Maximum: _same("Max"),
    ops.Minimum: _same("Min"),
    ops.Less: _same("Less"),
    ops.Equal: _equal,
    ops.Clip: _clip,
    ops.Where: _where,
    ops.ReduceSum: lambda t, n, x: t.reduce("ReduceSum", x, n.axis + 1),
    ops.ReduceMax: _reduce_max,
    ops.Argmax: lambda t, n, x: t("ArgMax", x, axis=n.axis + 1, keepdims=0),
    ops.Softmax: _softmax,
    ops.Reshape: lambda t, n, x: t.reshape(x, n.shape),
    ops.Transpose: _transpose,
    ops.Slice: lambda t, n, x: t.slice(x, n.axis + 1, n.start, n.stop),
    ops.Concat: look_ups.concat,
    ops.Broadcast: _broadcast,
    ops.Gather: look_ups.gather,
    ops.OneHot: _one_hot,
    ops.TopK: ordering.top_k,
    ops.TakeAlong: ordering.take_along,
}
