"""Proves from a file's operators alone that the rows of a batch cannot affect each other.

It follows the batch axis through the nodes. Any use that it does not know leaves the matter open.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from rebuild.graph.values import Value
from rebuild.readers.onnx.rules import TypedData
from rebuild.readers.onnx.wiring import Wiring

_ON_EACH_ELEMENT = """
    Abs Add And Atan Cast Ceil Celu Clip Cos Div Dropout Elu Equal Erf Exp Floor Gelu Greater
    GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish
    Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Softsign Sqrt Sub Sum
    Swish Tan Tanh Where Xor"""
_ON_EACH_ROW = """AveragePool BatchNormalization Conv GlobalAveragePool GlobalMaxPool InstanceNormalization
    MaxPool"""
_ALONG_AN_AXIS = """ArgMax ArgMin Flatten Gather LayerNormalization LogSoftmax RMSNormalization Softmax Split
    TopK"""


def stay_apart(wiring: Wiring, tensors: Mapping[str, TypedData]) -> bool:
    """Whether the rows provably stay apart. `tensors` has every tensor of the part, at a batch of one."""
    dynamic = [port for port in wiring.part.inputs if port.dims != port.shape()]
    if any(port.dims is None or not isinstance(port.dims[0], str) for port in dynamic):
        return False
    by_row = {port.name for port in dynamic}
    for node in wiring.part.nodes:
        if by_row.intersection(node.input):
            if not _keeps_rows(node, wiring.part.opset, tensors, by_row):
                return False
            by_row.update(name for name in node.output if name in tensors and name)
    return all(tensors[name].data.shape[:1] == (1,) for name in by_row)


def _keeps_rows(node: onnx.NodeProto, opset: int, tensors: Mapping[str, TypedData], by_row: set[str]) -> bool:
    """Whether each row of the results follows from that row of the operands `by_row`, and from no other."""
    operator, names = node.op_type, [name for name in node.input if name]
    ranks = [len(tensors[name].data.shape) for name in names]
    settings = _settings(node, opset, tensors)

    def spare_the_batch(axes: Sequence[int] | None, rank: int = ranks[0]) -> bool:
        return bool(axes and rank) and all(axis % rank for axis in axes or ())

    if operator in _ON_EACH_ELEMENT.split():
        # Broadcasting puts the batch of an operand with fewer axes on another axis.
        return all(rank == max(ranks) for name, rank in zip(names, ranks, strict=True) if name in by_row)
    if operator == "Concat":
        return spare_the_batch([settings["axis"]])
    if names[0] not in by_row or by_row.intersection(names[1:]):
        return False
    if operator in _ALONG_AN_AXIS.split():
        return spare_the_batch([settings["axis"]])
    if operator.startswith("Reduce") or operator in ("Slice", "Squeeze"):
        return spare_the_batch(settings.get("axes"))
    match operator:
        case "Gemm":
            return not settings["transA"]
        case "MatMul":
            return ranks[0] >= 2 and ranks[1] <= 2
        case "Unsqueeze":
            return spare_the_batch(settings.get("axes"), len(tensors[node.output[0]].data.shape))
        case "Transpose":
            return list(settings.get("perm", ()))[:1] == [0]
        case "Reshape":
            # With a batch of one as its result, which the caller checks, this leaves each row whole.
            return settings["shape"][:1] in ([0], [-1])
    return operator in _ON_EACH_ROW.split()


def _settings(node: onnx.NodeProto, opset: int, tensors: Mapping[str, TypedData]) -> dict[str, Any]:
    """The attributes with their defaults, and the axes or the shape if those are a stored input."""
    schema = onnx.defs.get_schema(node.op_type, opset)
    defaults = (known.default_value for known in schema.attributes.values() if known.default_value.type)
    settings = {given.name: onnx.helper.get_attribute_value(given) for given in (*defaults, *node.attribute)}
    for formal, name in zip(schema.inputs, node.input, strict=False):
        if name and formal.name in ("axes", "shape"):
            data = tensors[name].data
            settings[formal.name] = [] if isinstance(data, Value) else np.ravel(data).tolist()
    return settings
