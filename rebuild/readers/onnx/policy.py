"""From the wired ports and the interpreted nodes to a bundle."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from rebuild import limits
from rebuild.bundle import Bundle, Provenance
from rebuild.compose.arithmetic import less
from rebuild.containers.source import Source
from rebuild.errors import UnsupportedError, printable
from rebuild.graph import ops
from rebuild.graph.builder import Builder
from rebuild.graph.graph import Graph, check_size
from rebuild.graph.ports import Array, Box, Discrete, DType, MultiDiscrete, Space, Type
from rebuild.graph.values import Value, constant
from rebuild.options import Options
from rebuild.passes.record import LastStep, surrounded
from rebuild.passes.simplify import simplify
from rebuild.readers.common.notes import Notes
from rebuild.readers.onnx import remarks, state
from rebuild.readers.onnx.comparison import compare_with_runtime
from rebuild.readers.onnx.interpreter import interpret
from rebuild.readers.onnx.model import EXPORT_THE_ACTOR, ModelFile, Port
from rebuild.readers.onnx.rules import TypedData, as_float
from rebuild.readers.onnx.shapes import Shape, input_shapes
from rebuild.readers.onnx.tensors import EXPORT_IN_FLOAT32
from rebuild.readers.onnx.wiring import Wiring, wire

_PORT_TYPES: dict[str, DType] = {"float32": "float32", "float64": "float32", "uint8": "uint8", "bool": "bool"}
_PORT_TYPES |= dict.fromkeys(("int8", "int16", "int32", "int64"), "int64")


def read(source: Source, options: Options) -> Bundle:
    model, builder, notes = ModelFile(source), Builder(), Notes()
    wiring = wire(model, options)
    shapes = input_shapes(wiring, options)
    declared = _declare(builder, wiring, shapes)
    tensors = interpret(wiring.part, _inputs(wiring, shapes, declared), notes)
    graph = _finish(builder, wiring, shapes, declared, tensors)

    if doubt := wiring.description.doubt(model.path):
        notes.doubt(*doubt)
    state.doubt_wiring(model, wiring, graph, notes)
    remarks.describe(model, wiring, shapes, {tensor.dtype for tensor in tensors.values()}, notes)
    if options.controller is None and not wiring.description.inputs:
        notes.specific += remarks.metadata_notes(model)
    producer = {printable(model.proto.producer_name)[:60]: printable(model.proto.producer_version)[:60]}
    provenance = Provenance("ONNX", "policy", producer if model.proto.producer_name else {})
    # A tensor that holds NaN has a better refusal than a difference would get.
    notes.bundle(graph, provenance)
    compare_with_runtime(graph, wiring, shapes, tensors, notes)
    bundle = replace(notes.bundle(graph, provenance), run=remarks.run_facts(model))
    bundle = wiring.description.onto(bundle, options)
    if not wiring.was_sampled:
        return bundle
    step = "the likeliest choice in the place of each sample"
    return surrounded(bundle, graph, [], [step], head=LastStep("likeliest"))


def _declare(builder: Builder, wiring: Wiring, shapes: Mapping[str, Shape]) -> dict[str, Value]:
    declared, ports = {}, {port.name: port for port in wiring.part.inputs}
    for port in wiring.given:
        shape, described = shapes[port.name].sample, wiring.description.port(port.name)
        role, dtype = wiring.roles.get(port.name), _port_type(port, *_PORT_TYPES)
        if role == "action_mask":
            declared[port.name] = builder.action_mask(shape)
        elif role == "noise":
            declared[port.name] = builder.noise(shape, described.distribution or "normal")
        else:
            space = described.space or {"float32": Box(), "uint8": Box(0, 255)}.get(dtype)
            key, layout = wiring.key(port), described.layout
            declared[port.name] = builder.observation(dtype, shape, space, key=key, layout=layout)
    for name in wiring.state:
        _port_type(ports[name], "float32", "float64")
        declared[name] = builder.state(*shapes[name].sample)
    if wiring.first_step:
        declared[wiring.first_step.name] = started = builder.state(1)
        builder.update(started, constant([1.0]))
    return declared


def _inputs(
    wiring: Wiring, shapes: Mapping[str, Shape], declared: Mapping[str, Value]
) -> dict[str, TypedData]:
    inputs = {}
    for port in wiring.part.inputs:
        check_size(type := Type("float32", shapes[port.name].whole))
        # An input of which only the shape is used is not declared.
        x = declared.get(port.name) or Value(type)
        if port == wiring.first_step:
            x = (1.0 - less(0.0, x)).broadcast(type.size)
        inputs[port.name] = TypedData(x.cast("float32").reshape(*type.shape), port.dtype)
    return inputs


def _finish(
    builder: Builder, wiring: Wiring, shapes: Mapping[str, Shape], declared: Mapping[str, Value],
    tensors: Mapping[str, TypedData],
) -> Graph:  # fmt: skip
    has_batch = any(shapes[port.name].batch is not None for port in wiring.given)
    action, *further = (_output(tensors[name], has_batch) for name in (wiring.action, *wiring.further))
    if wiring.was_sampled and action.dtype == "float32" and _choices(action) is None:
        raise UnsupportedError(
            f"The output {wiring.action!r} is computed from samples, and is not just the choices that were "
            "drawn, so --head argmax does not say what it should be.",
            EXPORT_THE_ACTOR,
        )
    following = [
        _next_state(name, declared[name], tensors[output], name in wiring.joins.pairs)
        for name, output in wiring.state.items()
    ]
    action, *others = simplify(
        [action.cast("int64") if wiring.was_sampled else action, *further, *following],
        {x: x for x in declared.values()},
    )
    for name, value in zip(wiring.state, others[len(further) :], strict=True):
        builder.update(declared[name], value)
    space = wiring.description.port(wiring.action).space or _space(action)
    return builder.finish(action, space, dict(zip(wiring.further, others, strict=False)))


def _output(result: TypedData, has_batch: bool) -> Value:
    y = as_float(result.data)
    y = y.select(0) if has_batch and y.shape[:1] == (1,) else y
    return y if "float" in result.dtype else y.cast("int64")


def _port_type(port: Port, *allowed: str) -> DType:
    if port.dtype not in allowed:
        raise UnsupportedError(
            f"The input {port} is {port.dtype}, and not one of {', '.join(allowed)}.",
            EXPORT_IN_FLOAT32,
        )
    return _PORT_TYPES[port.dtype]


def _next_state(name: str, piece: Value, output: TypedData, is_joined: bool) -> Value:
    before, after = ([size for size in x.shape if size != 1] for x in (piece, output.data))
    fits = piece.size == output.data.size if is_joined else before == after
    if not fits or "float" not in output.dtype:
        raise UnsupportedError(
            f"The state {name!r} is {piece.type}, and the output that would feed it is "
            f"{output.dtype}{list(output.data.shape)}.",
            "Name the right output with --state-pair IN=OUT.",
        )
    return as_float(output.data).reshape(*piece.shape)


def _space(action: Value) -> Space | None:
    if action.dtype == "float32":
        return Box()
    if action.size > limits.NODES or (counts := _choices(action)) is None:
        return None
    return MultiDiscrete(tuple(counts.ravel().tolist())) if action.shape else Discrete(int(counts))


def _choices(x: Value, depth: int = 8) -> Array | None:
    """For each element, how many scores it is the arg-max of. None if it is anything else."""
    if isinstance(x.op, ops.Argmax):
        return np.full(x.shape, x.operands[0].shape[x.op.axis])
    is_copy = isinstance(x.op, ops.Reshape | ops.Concat) or (isinstance(x.op, ops.Cast) and x.dtype != "bool")
    if not (is_copy and depth):
        return None
    found = {operand: _choices(operand, depth - 1) for operand in set(x.operands)}
    parts = [counts for operand in x.operands if (counts := found[operand]) is not None]
    if len(parts) < len(x.operands):
        return None
    return np.concatenate(parts, x.op.axis) if isinstance(x.op, ops.Concat) else parts[0].reshape(x.shape)
