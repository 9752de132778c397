"""Turns a graph into calls of kernels: its inputs, each op by the table, and its outputs."""

from collections.abc import Callable
from typing import Any

from rebuild.graph import ops
from rebuild.graph.graph import Graph
from rebuild.graph.ports import NEXT_STATE
from rebuild.writers.c import elementwise, images, layout, pixels, products, rows
from rebuild.writers.c.forward import Forward, last_layer
from rebuild.writers.c.interface import STATE, Interface
from rebuild.writers.c.program import Plan, Plans, Program
from rebuild.writers.c.views import View, row_major

LOWERINGS: dict[type[ops.Op], Callable[[Forward, Any], View]] = {
    ops.Linear: products.linear,
    ops.Matmul: products.matmul,
    ops.Conv2d: images.conv2d,
    ops.MaxPool2d: images.pool,
    ops.AvgPool2d: images.pool,
    **dict.fromkeys(elementwise.UNARY, elementwise.unary),
    ops.Relu: images.relu,
    **dict.fromkeys(elementwise.ARITHMETIC, elementwise.arithmetic),
    ops.Cast: elementwise.cast,
    ops.LayerNorm: rows.layer_norm,
    **dict.fromkeys((ops.ReduceSum, ops.ReduceMax, ops.Argmax), rows.reduction),
    ops.Softmax: rows.softmax,
    ops.TopK: rows.top_k,
    ops.TakeAlong: rows.take_along,
    ops.Gather: rows.gather,
    ops.OneHot: rows.one_hot,
    ops.Reshape: layout.reshape,
    ops.Concat: layout.concat,
    ops.Transpose: lambda forward, node: forward.first(node).transposed(node.axes),
    ops.Slice: lambda forward, node: forward.first(node).sliced(node.axis, node.start, node.stop),
    ops.Broadcast: lambda forward, node: forward.first(node).broadcast(node.shape),
}

_KEEP_ZEROS = ops.Reshape | ops.Transpose | ops.Slice | ops.Concat | ops.MaxPool2d
"""Ops whose result is mostly zero if an operand is. Only a guess, which picks the quicker of two kernels."""


def plans(graph: Graph, interface: Interface) -> Plans:
    program = Program(interface.private_names())
    plain = _plan(Forward(graph, interface, program, has_vectors=False), interface)
    return Plans(_plan(Forward(graph, interface, program.another(), has_vectors=True), interface), plain)


def _plan(forward: Forward, interface: Interface) -> Plan:
    """The forward pass. It keeps the result of `last_layer` in scratch, for the self-test."""
    graph = forward.graph
    _take_inputs(forward, interface)
    for node in graph.nodes:
        _lower(forward, node)
    _give_outputs(forward, interface)
    layer = last_layer(graph)
    return forward.program.finish(forward.view(layer) if layer else None)


def _take_inputs(forward: Forward, interface: Interface) -> None:
    graph, program = forward.graph, forward.program
    used = {port.value for port in graph.outputs} | {name for name, users in graph.users.items() if users}
    for argument in interface.inputs:
        port, name, size = argument.port, argument.private_name, argument.port.type.size
        view = View(name, port.shape, row_major(port.shape), is_int=port.dtype == "int64")
        if port.dtype == "uint8" and pixels.defer(forward, port.value, view):
            continue
        if port.dtype == "float32":
            forward.refuse_nan(view)
        elif port.value not in used:
            program.add(f"(void){name};")
        elif not view.is_int:
            view = program.reshaped(program.buffer((size,)), port.shape)
            program.add(f"from_{port.dtype}({view.pointer}, {name}, {size});")
        forward.values[port.value] = view
    if state := graph.state:
        forward.values[state.value] = View(STATE, state.shape, (1,))


def _lower(forward: Forward, node: ops.Op) -> None:
    if node.name not in forward.values:
        forward.program.comment = f"{node.name} {list(forward.shape(node))}"
        # The arg-max kernel finds NaN by itself.
        for name in () if isinstance(node, ops.Argmax) else forward.graph.nan_checks.get(node.name, ()):
            forward.refuse_nan(forward.program.contiguous(forward.view(name)))
        forward.values[node.name] = LOWERINGS[type(node)](forward, node)
    keeps_zeros = isinstance(node, _KEEP_ZEROS) and forward.mostly_zero.intersection(node.inputs)
    if isinstance(node, ops.Relu) or keeps_zeros:
        forward.mostly_zero.add(node.name)


def _give_outputs(forward: Forward, interface: Interface) -> None:
    program = forward.program
    program.comment = ""
    results = {}
    for port in forward.graph.outputs:
        # By way of scratch, since an output may be the very memory of an input.
        view = forward.view(port.value)
        view = program.contiguous(view) if program.is_scratch(view) else program.copied(view)
        results[port.name] = view
        if not view.is_int:
            forward.refuse_nan(view)
    targets = {argument.port.name: argument.private_name for argument in interface.outputs}
    for index, (name, view) in enumerate(results.items()):
        target = STATE if name == NEXT_STATE else targets[name]
        optional = f"if ({target}) " if index and name != NEXT_STATE else ""
        program.add(f"{optional}memcpy({target}, {view.pointer}, {view.size} * sizeof *{target});")
