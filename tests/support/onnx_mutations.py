"""ONNX files for the fuzzer, and changes that leave them parsable. `choices` is the fuzzer's."""

import functools

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rebuild.graph import ops
from rebuild.readers.onnx.interpreter import RULES
from rebuild.writers.onnx.model import build_model
from tests.support.graphs import bundle_of, op_graph

_NUMBERS = (0, 1, 1, -1, 2, -2, 3, 7, 255, 2**16, 2**24, 2**31, 2**63 - 1, -(2**63))


@functools.cache
def seeds():
    own = (build_model(bundle_of(op_graph(kind)), opset) for kind in ops.OPS for opset in (9, 18))
    return [model.SerializeToString() for model in own] + [_recurrent(kind) for kind in ("LSTM", "GRU")] * 8


def _recurrent(kind):
    gates, states = (8, "h_in, h_in") if kind == "LSTM" else (6, "h_in")
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 14]>
        policy (float[batch, 1] obs, float[1, batch, 2] h_in) => (float[batch, 2] actions, float[] h_out)
        <int64[1] zero = {{0}}, float[1, {gates}, 1] w = {{{str([0.5] * gates)[1:-1]}}}> {{
            x = Unsqueeze(obs, zero)
            r = Concat<axis = 2>(w, w)
            y, h_out = {kind}<hidden_size = 2>(x, w, r, , , {states})
            actions = Squeeze(h_out, zero)
        }}""")
    return model.SerializeToString()


def mutated(content, choices):
    model = onnx.ModelProto.FromString(content)
    for _ in range(1 + choices.below(3)):
        choices.of(_CHANGES)(model, choices.of(model.graph.node), choices)
    return model.SerializeToString()


def _numbers(choices):
    return [choices.of(_NUMBERS) for _ in range(choices.of([1, 1, 2, 2, 3, 4, 0]))]


def _operator(model, node, choices):
    node.op_type = choices.of(sorted(RULES))
    del node.attribute[choices.below(2) :]


def _attribute(model, node, choices):
    if onnx.defs.has(node.op_type) and (known := onnx.defs.get_schema(node.op_type).attributes):
        name, number = choices.of(sorted(known)), choices.of(_NUMBERS)
        values = {"INT": number, "INTS": _numbers(choices) or [1], "FLOAT": number / 2}
        others = [it for it in node.attribute if it.name != name]
        del node.attribute[:]
        node.attribute.extend(
            [*others, helper.make_attribute(name, values.get(known[name].type.name, "VALID"))]
        )


def _operand(model, node, choices):
    names = ["", *(name for it in model.graph.node for name in it.input)]
    place = choices.below(len(node.input) + 1)
    node.input[place : place + 1] = [choices.of(names)]


def _tensor(model, node, choices):
    array = np.array(_numbers(choices), np.int64).astype(choices.of(["int64", "int64", "float32", "bool"]))
    array = array.reshape(()) if array.size == 1 and choices.below(2) else array
    model.graph.initializer.append(
        numpy_helper.from_array(array, name := f"odd{len(model.graph.initializer)}")
    )
    place = choices.below(len(node.input) + 1)
    node.input[place : place + 1] = [name]


def _port(model, node, choices):
    tensor = choices.of(model.graph.input).type.tensor_type
    if choices.below(3) and tensor.shape.dim:
        choices.of(tensor.shape.dim).dim_value = choices.of(_NUMBERS)
    else:
        tensor.elem_type = choices.below(18)


def _output(model, node, choices):
    model.graph.output[0].name = node.output[0]


def _opset(model, node, choices):
    model.opset_import[0].version = 8 + choices.below(24)


_CHANGES = (_operator, _operator, _attribute, _attribute, _operand, _tensor, _tensor, _port, _output, _opset)
