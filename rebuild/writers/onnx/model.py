"""A bundle as an ONNX model: its ports, its nodes and the description that it carries."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from rebuild._version import VERSION
from rebuild.bundle import Bundle
from rebuild.graph.graph import Graph
from rebuild.output import STAMP, ZIP_STAMP
from rebuild.writers.onnx.guards import NO_ACTION, guarded_outputs, require_numbers
from rebuild.writers.onnx.operators import OPERATORS
from rebuild.writers.onnx.tape import Tape

DESCRIPTION_KEY = ZIP_STAMP
"""The description's key in the model's metadata. It has the same name in every export."""


def build_model(bundle: Bundle, opset: int) -> onnx.ModelProto:
    graph = bundle.graph
    names = input_names(graph)
    tape = Tape(graph, opset, names)
    tape.name_outputs({port.name: y for port, y in zip(graph.outputs, record_graph(tape), strict=True)})
    inputs = [declared(name, port.dtype, port.shape) for name, port in zip(names, graph.inputs, strict=True)]
    outputs = [declared(port.name, port.dtype, port.shape) for port in graph.outputs]
    return assemble(tape, _description(bundle), inputs, outputs)


def record_graph(tape: Tape) -> list[str]:
    """Put the graph's nodes on the tape, and give the result for each output."""
    for node in tape.graph.nodes:
        tape.record(node, OPERATORS[type(node)])
        for name in tape.graph.nan_checks.get(node.name, ()):
            require_numbers(tape, tape.operand(name))
    return guarded_outputs(tape)


def assemble(
    tape: Tape,
    description: dict[str, Any],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
) -> onnx.ModelProto:
    body = helper.make_graph(tape.nodes, "policy", inputs, outputs, tape.initializers())
    model = with_opset(body, tape.opset)
    # The doc string is encoded ahead of the graph, so the stamp is in the file's first bytes.
    model.producer_name, model.producer_version, model.doc_string = "rebuild", VERSION, STAMP
    helper.set_model_props(model, {DESCRIPTION_KEY: json.dumps(description)})
    return model


def with_opset(body: onnx.GraphProto, opset: int) -> onnx.ModelProto:
    """A model with the oldest IR version that the opset allows, so that old runtimes read it."""
    imports = [helper.make_opsetid("", opset)]
    return helper.make_model(body, opset_imports=imports, ir_version=helper.find_min_ir_version_for(imports))


def input_names(graph: Graph) -> list[str]:
    """What the file calls each input. ONNX has one namespace, in which the empty name means no input."""
    reserved = {"", *(port.name for port in graph.outputs)}
    reserved |= {port.name for port in graph.inputs if port.role != "entry"}
    taken = reserved | {port.name for port in graph.inputs}
    names = []
    for port in graph.inputs:
        name = port.name
        if port.role == "entry" and name in reserved:
            while name in taken:
                name = f"obs_{name}"
            taken.add(name)
        names.append(name)
    return names


def _description(bundle: Bundle) -> dict[str, Any]:
    """The bundle's interface, with the file's name for each input, and what faulty rows of outputs hold."""
    description = bundle.interface()
    for port, name in zip(description["inputs"], input_names(bundle.graph), strict=True):
        port |= {"key": port["name"], "name": name} if port["role"] == "entry" else {}
    for port in description["outputs"]:
        port["on_fault"] = NO_ACTION if port["dtype"] == "int64" else "nan"
    return description


def declared(name: str, dtype: str, shape: Sequence[int], batched: bool = True) -> onnx.ValueInfoProto:
    number = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, number, ["batch", *shape] if batched else shape)
