"""Translates a graph op by op into a .tflite file for LiteRT. It knows only what these benchmarks need.

Images lie channels last, and are turned by half a circle. With a stride of 2, torch pads more before an
image and LiteRT more after it, so the turn spares LiteRT a copy of each such input.
"""

from typing import NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from rebuild.graph import ops

_UNARY = {
    ops.Relu: "RELU", ops.Tanh: "TANH", ops.Sigmoid: "LOGISTIC", ops.Elu: "ELU", ops.Gelu: "GELU",
    ops.Sin: "SIN", ops.Cos: "COS",
}  # fmt: skip
_BINARY = {ops.Add: "Add", ops.Sub: "Sub", ops.Mul: "Mul", ops.Div: "Div"}
_TYPES = {"float32": schema.TensorType.FLOAT32, "int32": schema.TensorType.INT32}


class Tensor(NamedTuple):
    index: int
    shape: tuple[int, ...]
    """As it lies in memory, without the batch axis."""
    channels: int = 0
    """If not 0, the graph's value starts with this many channels, and the tensor ends with them."""


def translate(graph, first, lasts, rows):
    """The file that computes the values `lasts` from `first` and any state."""
    file = _File(graph, rows)
    shape, dtype = graph.types[first].shape, graph.types[first].dtype.replace("int64", "int32")
    channels = shape[0] if _has_images(graph) else 0
    inputs = {first: file.tensor(_moved(shape, channels), channels, dtype)}
    inputs |= {graph.state.value: file.tensor(graph.state.shape)} if graph.state else {}
    file.values |= inputs
    for node in graph.nodes:
        can_run = all(name in file.values or name in graph.tensors for name in node.inputs)
        if can_run and not file.values.keys() >= set(lasts):
            file.values[node.name] = file.node(node)
    return file.packed(inputs.values(), [file.plain(name) for name in lasts])


def arranged(graph, inputs):
    """A batch of the value `first`, as the file takes it."""
    return np.moveaxis(np.flip(inputs, range(2, inputs.ndim)), 1, -1) if _has_images(graph) else inputs


def _has_images(graph):
    return any(isinstance(node, ops.Conv2d) for node in graph.nodes)


def _moved(shape, channels):
    return (*shape[1:], shape[0]) if channels else shape


def _made(kind, **fields):
    made = getattr(schema, f"{kind}T")()
    for name, value in fields.items():
        getattr(made, name)  # A misspelt field would be left out in silence.
        setattr(made, name, value)
    return made


class _File:
    def __init__(self, graph, rows):
        self.graph, self.rows, self.values = graph, rows, {}
        self.tensors, self.operators, self.codes, self.buffers = [], [], [], [_made("Buffer")]
        self.options = {}
        """Those of the operator that makes each tensor, by the tensor's index."""

    def packed(self, inputs, outputs):
        ends = {"inputs": [x.index for x in inputs], "outputs": [x.index for x in outputs]}
        parts = [_made("SubGraph", tensors=self.tensors, operators=self.operators, **ends)]
        model = _made("Model", version=3, subgraphs=parts, buffers=self.buffers, operatorCodes=self.codes)
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def tensor(self, shape, channels=0, dtype="float32"):
        self._declare([self.rows, *shape], dtype)
        return Tensor(len(self.tensors) - 1, tuple(shape), channels)

    def stored(self, array, dtype="float32"):
        array = np.asarray(array, dtype)
        self.buffers.append(_made("Buffer", data=np.frombuffer(array.tobytes(), np.uint8)))
        self._declare(array.shape, dtype, len(self.buffers) - 1)
        return Tensor(len(self.tensors) - 1, array.shape)

    def _declare(self, shape, dtype, buffer=0):
        name = f"t{len(self.tensors)}"
        self.tensors.append(_made("Tensor", name=name, shape=list(shape), type=_TYPES[dtype], buffer=buffer))

    def integers(self, *numbers):
        return self.stored(numbers, "int32")

    def op(self, name, operands, shape=None, channels=0, options=None, **fields):
        """Without `shape`, the result is like the first operand."""
        result = self.tensor(*(operands[0][1:] if shape is None else (shape, channels)))
        code = getattr(schema.BuiltinOperator, name)
        self.codes.append(_made("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127)))
        ends = {"inputs": [x.index for x in operands], "outputs": [result.index]}
        self.operators.append(operator := _made("Operator", opcodeIndex=len(self.codes) - 1, **ends))
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = self.options[result.index] = _made(f"{options}Options", **fields)
        return result

    def reshaped(self, x, shape, channels=0):
        return self.op("RESHAPE", [x, self.integers(self.rows, *shape)], shape, channels)

    def transposed(self, x, axes, channels=0):
        order = self.integers(0, *(axis + 1 for axis in axes))
        return self.op("TRANSPOSE", [x, order], [x.shape[axis] for axis in axes], channels)

    def plain(self, name):
        """A value with the graph's own axes. An image stays turned, which a norm does not notice."""
        if name in self.graph.tensors:
            return self.stored(self.graph.tensors[name])
        x = self.values[name]
        return self.transposed(x, np.roll(range(len(x.shape)), 1)) if x.channels else x

    def image(self, name):
        x = self.values[name]
        return x if x.channels else self.transposed(x, (1, 2, 0), x.shape[0])

    def node(self, node):
        shape, (name, *others) = self.graph.types[node.name].shape, node.inputs
        x, stored = self.values.get(name), [self.graph.tensors.get(other) for other in others]
        match node:
            case ops.Linear():
                return self.linear(x, shape, *stored)
            case ops.Conv2d():
                return self.conv2d(node, self.image(name), shape, *stored)
            case ops.MaxPool2d(kernel=(height, width)):
                x, settings = self.padded(node, self.image(name), node.kernel, shape)
                settings |= {"filterHeight": height, "filterWidth": width}
                return self.op("MAX_POOL_2D", [x], _moved(shape, True), shape[0], "Pool2D", **settings)
            case ops.LayerNorm():
                return self.layer_norm(self.plain(name), node.epsilon, *stored)
            case ops.Matmul():
                return self.op("BATCH_MATMUL", [*map(self.plain, node.inputs)], shape, options="BatchMatMul")
            case ops.Relu() if options := self.fusable(name):
                options.fusedActivationFunction = schema.ActivationFunctionType.RELU
                return x
            case ops.LeakyRelu():
                return self.op("LEAKY_RELU", [x], options="LeakyRelu", alpha=node.slope)
            case ops.Clip():
                return self.op(
                    "MINIMUM", [self.op("MAXIMUM", [x, self.plain(others[0])]), self.plain(others[1])]
                )
            case ops.Softmax() if node.axis == len(shape) - 1:
                return self.op("SOFTMAX", [self.plain(name)], options="Softmax", beta=1.0)
            case ops.ReduceSum(axis=1) if x.channels and len(shape) == 1:
                return self.op("SUM", [x, self.integers(1)], shape, options="Reducer")
            case ops.ReduceSum():
                return self.op(
                    "SUM", [self.plain(name), self.integers(node.axis + 1)], shape, options="Reducer"
                )
            case ops.Reshape() if x.channels and (len(shape) == 1 or shape[0] == x.channels):
                return self.reshaped(x, _moved(shape, True), x.channels)
            case ops.Reshape() if self.graph.types[name].dtype == "int64":
                return x  # Only a gather reads it, and the reshape after that gives the shape.
            case ops.Reshape():
                return self.reshaped(self.plain(name), shape)
            case ops.Transpose():
                return self.transposed(self.plain(name), node.axes)
            case ops.Slice():
                start = [node.start if axis == node.axis else 0 for axis in range(len(shape))]
                bounds = self.integers(0, *start), self.integers(self.rows, *shape)
                return self.op("SLICE", [self.plain(name), *bounds], shape)
            case ops.Concat():
                parts = [*map(self.plain, node.inputs)]
                return self.op("CONCATENATION", parts, shape, options="Concatenation", axis=node.axis + 1)
            case ops.Gather():
                table, indices = map(self.plain, node.inputs)
                return self.op("GATHER", [table, indices], indices.shape + table.shape[1:], options="Gather")
            case ops.Binary():
                return self.binary(node, shape)
        return self.op(_UNARY[type(node)], [x])

    def fusable(self, name):
        """The options of the operator that can apply a ReLU to this value as it makes it."""
        while len(self.graph.users[name]) == 1:
            if not isinstance(node := self.graph.producers.get(name), ops.Reshape):
                is_able = isinstance(node, ops.Linear | ops.Conv2d | ops.Add)
                return self.options[self.values[name].index] if is_able else None
            name = node.inputs[0]
        return None

    def binary(self, node, shape):
        computed = [self.values[name] for name in node.inputs if name in self.values]
        channels = min(x.channels for x in computed)

        def operand(name):
            if not channels:
                return self.plain(name)
            if name in self.values:
                return self.values[name]
            return self.stored(np.moveaxis(np.array(self.graph.tensors[name], ndmin=len(shape)), 0, -1))

        kind = _BINARY[type(node)]
        return self.op(kind.upper(), [*map(operand, node.inputs)], _moved(shape, channels), channels, kind)

    def linear(self, x, shape, weight, bias):
        if x.channels:  # The flatten before it moved nothing.
            weight = (
                weight.reshape(len(weight), x.channels, -1)[..., ::-1].swapaxes(1, 2).reshape(weight.shape)
            )
        operands = [x, self.stored(weight), self.stored(bias)]
        return self.op("FULLY_CONNECTED", operands, shape, options="FullyConnected", keepNumDims=True)

    def conv2d(self, node, x, shape, weight, bias):
        x, settings = self.padded(node, x, weight.shape[2:], shape)
        if node.groups == 1:
            name, options, axes = "CONV_2D", "Conv2D", (0, 2, 3, 1)
        else:
            name, options, axes = "DEPTHWISE_CONV_2D", "DepthwiseConv2D", (1, 2, 3, 0)
            settings["depthMultiplier"] = 1
        operands = [x, self.stored(weight[..., ::-1, ::-1].transpose(axes)), self.stored(bias)]
        return self.op(name, operands, _moved(shape, True), shape[0], options, **settings)

    def padded(self, node, x, kernel, shape):
        """The input and the settings of a window. An operator pads by itself only in LiteRT's own way."""
        sizes, results, steps, after = map(np.array, (x.shape[:2], shape[1:], node.stride, node.padding[:2]))
        total = (results - 1) * steps + kernel - sizes
        before = total - after
        settings = {"strideH": node.stride[0], "strideW": node.stride[1], "padding": schema.Padding.VALID}
        if not (before.any() or after.any()):
            return x, settings
        if (before == total // 2).all() and (results == np.ceil(sizes / steps)).all():
            return x, settings | {"padding": schema.Padding.SAME}
        assert isinstance(node, ops.Conv2d) and before.min() >= 0
        padding = self.integers((0, 0), *zip(before, after, strict=True), (0, 0))
        return self.op("PAD", [x, padding], (*(sizes + total).tolist(), x.channels), x.channels), settings

    def layer_norm(self, x, epsilon, weight, bias):
        def mean(x):
            last = self.integers(len(x.shape))
            return self.op("MEAN", [x, last], (*x.shape[:-1], 1), options="Reducer", keepDims=True)

        centred = self.op("SUB", [x, mean(x)], options="Sub")
        variance = self.op("ADD", [mean(self.op("SQUARE", [centred])), self.stored(epsilon)], options="Add")
        y = self.op("MUL", [centred, self.op("RSQRT", [variance])], options="Mul")
        if (weight != 1).any():
            y = self.op("MUL", [y, self.stored(weight)], options="Mul")
        return self.op("ADD", [y, self.stored(bias)], options="Add") if bias.any() else y
