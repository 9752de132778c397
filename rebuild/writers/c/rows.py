"""The ops that work along one axis, and lookups."""

from dataclasses import replace

import numpy as np

from rebuild.graph import ops
from rebuild.writers.c import elementwise, packing
from rebuild.writers.c.forward import Forward
from rebuild.writers.c.literals import number
from rebuild.writers.c.views import WIDEST_VECTOR, Cursor, View, inverse, loops, merged, row_major

_FEWEST_IN_STAGES = 32


def top_k(forward: Forward, node: ops.TopK) -> View:
    source = forward.program.in_rows(forward.first(node).moved(node.axis, -1))
    result = forward.program.buffer((*source.shape[:-1], node.count), is_int=True)
    forward.call("op_top_k", [result.outer(), source.outer()], node.count, source.shape[-1])
    return result.moved(-1, node.axis)


def layer_norm(forward: Forward, node: ops.LayerNorm) -> View:
    program, source = forward.program, forward.program.in_rows(forward.first(node))
    weight, bias = (forward.view(name).uncopied().pointer for name in node.inputs[1:])
    rows, epsilon, size = source.outer(), number(node.epsilon), source.shape[-1]
    if not _goes_in_stages(forward, source):
        return _row_by_row(forward, "op_layer_norm", source, weight, bias, epsilon)
    means, scales, result = map(program.buffer, (rows.shape, rows.shape, source.shape))
    forward.call("row_mean", [means, rows], size)
    forward.call("row_scale", [scales, rows, means], epsilon, size)
    forward.call("normalise", [result.outer(), rows, means, scales], weight, bias, size)
    return result


def softmax(forward: Forward, node: ops.Softmax) -> View:
    source = forward.program.in_rows(forward.first(node).moved(node.axis, -1))
    if not _goes_in_stages(forward, source):
        return _row_by_row(forward, "op_softmax", source).moved(-1, node.axis)
    powers = elementwise.mapped(forward, "op_exp", _row_by_row(forward, "less_largest", source), (0, 0, 0, 0))
    return _row_by_row(forward, "over_total", powers).moved(-1, node.axis)


def _goes_in_stages(forward: Forward, source: View) -> bool:
    """Whether all rows finish a stage before the next one starts. Within a row each stage waits for the one
    before it, so that a processor can overlap only the work of different rows."""
    return forward.has_vectors and source.outer().size > 1 and source.size >= _FEWEST_IN_STAGES


def _row_by_row(forward: Forward, kernel: str, source: View, *settings: str) -> View:
    result = forward.program.buffer(source.shape)
    forward.call(kernel, [result.outer(), source.outer()], *settings, source.shape[-1])
    return result


def reduction(forward: Forward, node: ops.Reduction) -> View:
    program, source = forward.program, forward.first(node).moved(node.axis, -1)
    order = source.outer().memory_order()
    kept = source.outer().transposed(order)
    if source.strides[-1] != 1 and kept.size > 1 and kept.step == 1 and not isinstance(node, ops.Argmax):
        # The results lie side by side in the source, so a vector makes several at once.
        (columns,) = merged([kept])
        result = program.buffer(columns.shape)
        sizes = source.shape[-1], source.strides[-1], columns.shape[-1]
        forward.call(f"op_{node.kind()}_down", [result.outer(), columns.outer()], *sizes)
        return program.reshaped(result, kept.shape).transposed(inverse(order))
    source = program.in_rows(source)
    result = program.buffer(forward.shape(node), is_int=isinstance(node, ops.Argmax))

    def statement(y: Cursor, x: Cursor) -> str:
        assignment = f"{y.element} = op_{node.kind()}({x.pointer}, {source.shape[-1]})"
        return f"if (({assignment}) < 0) {forward.on_nan}" if result.is_int else f"{assignment};"

    program.add(*loops([result, source.outer()], statement))
    return result


def gather(forward: Forward, node: ops.Gather) -> View:
    program, stored = forward.program, forward.graph.tensors.get(node.inputs[0])
    table, indices = (program.contiguous(forward.view(name)).uncopied() for name in node.inputs)
    result = program.buffer(forward.shape(node))
    rows, width = table.shape[node.axis], row_major(table.shape)[node.axis]
    kernel, source = "op_gather", table.outer(table.rank - node.axis)
    if stored is not None and (float16 := packing.as_stored(stored)).dtype == np.float16:
        kernel, result = "op_gather_float16", program.buffer(forward.shape(node), slack=WIDEST_VECTOR)
        source = program.constant(node.inputs[0], np.pad(float16.ravel(), (0, WIDEST_VECTOR))).outer()
    settings = f"{rows}, {width}, {indices.pointer}, {indices.size}, {int(indices.is_in_flash)}"
    settings += f", {int(table.is_in_flash)}" if kernel == "op_gather" else ""

    def statement(y: Cursor, x: Cursor) -> str:
        return f"if ({kernel}({y.pointer}, {x.pointer}, {settings})) {forward.on_index}"

    program.add(*loops([result.outer(result.rank - node.axis), source], statement))
    return result


def take_along(forward: Forward, node: ops.TakeAlong) -> View:
    source, indices = map(forward.view, node.inputs)
    result = forward.program.buffer(forward.shape(node))
    size, step = source.shape[node.axis], source.strides[node.axis]

    def statement(y: Cursor, x: Cursor, index: Cursor) -> str:
        check = f"if ((uint32_t){index.element} >= {size}u) {forward.on_index}"
        taken = replace(x, index=" + ".join(filter(None, [x.index, f"{index.element} * {step}"])))
        return f"{{ {check} {y.element} = {taken.element}; }}"

    starts = source.sliced(node.axis, 0, 1)
    views = [view.broadcast(result.shape) for view in (result, starts, indices)]
    forward.program.add(*loops(views, statement))
    return result


def one_hot(forward: Forward, node: ops.OneHot) -> View:
    indices = forward.program.contiguous(forward.first(node))
    result = forward.program.buffer(forward.shape(node))
    call = f"op_one_hot({result.pointer}, {indices.pointer}, {indices.size}, {node.depth})"
    forward.program.add(f"if ({call}) {forward.on_index}")
    return result
