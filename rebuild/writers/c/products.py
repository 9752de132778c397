"""Linear layers and matrix products."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rebuild.graph import ops
from rebuild.graph.ports import Array
from rebuild.writers.c import packing, tiles
from rebuild.writers.c.forward import Forward
from rebuild.writers.c.views import View, merged, padded

_FEWEST_SPARSE_INPUTS = 32
_MOST_NARROW = 8


def linear(forward: Forward, node: ops.Linear) -> View:
    weight, bias = weight_and_bias(forward, node)
    if node.name in forward.input_orders:
        weight = weight[:, forward.input_orders[node.name]]
    return _dense(forward, node, forward.first(node), weight, bias)


def weight_and_bias(forward: Forward, node: ops.Op) -> tuple[Array, Array]:
    weight, *bias = (forward.graph.tensors[name] for name in node.inputs[1:])
    return weight, bias[0] if bias else np.zeros(len(weight), np.float32)


def matmul(forward: Forward, node: ops.Matmul) -> View:
    left, right = map(forward.graph.tensors.get, node.inputs)
    if right is not None:
        weight = right.swapaxes(-1, -2)[..., None, :, :]
        return _dense(forward, node, forward.first(node), weight, np.zeros(right.shape[-1], np.float32))
    if left is not None and packing.as_stored(left).dtype == np.float16:
        # Only a layer reads float16, so this becomes one: a @ b is the transpose of b.T @ a.T.
        source, bias = forward.view(node.inputs[1]).moved(-1, -2), np.zeros(left.shape[-2], np.float32)
        result = _dense(forward, node, source, left[..., None, :, :], bias, may_fuse=False)
        return forward.program.contiguous(result.moved(-1, -2))
    a, b = forward.first(node).uncopied(), forward.program.in_rows(forward.view(node.inputs[1]))
    result = forward.program.buffer(forward.shape(node))
    matrices = replace(b, shape=(*b.shape[:-2], 1), strides=(*b.strides[:-2], 0))
    views, grid = _rows(forward, [result.outer(), a.outer(), matrices], a)
    tiles.multiply(forward, views, grid, result.shape[-1], row_size=b.strides[-2])
    return result


def _dense(
    forward: Forward, node: ops.Op, source: View, weight: Array, bias: Array, may_fuse: bool = True
) -> View:
    """The leading axes of the weight, [..., outputs, inputs], broadcast against those of the source."""
    program, (outputs, inputs), weight = forward.program, weight.shape[-2:], packing.as_stored(weight)
    leading = np.broadcast_shapes(source.shape[:-1], weight.shape[:-2])
    result = program.buffer((*leading, outputs))
    shares_weights = result.size // outputs > weight.size // (outputs * inputs)
    # Summing a vector's lanes for each output pays only for a long row.
    is_narrow = outputs <= _MOST_NARROW and inputs > (16 * outputs if shares_weights else outputs)

    def views(packed: Array) -> list[View]:
        stored = (
            program.constant(node.name, packed),
            program.constant(f"{node.name}_bias", packing.padded_rows(bias)),
        )
        return [view.outer().broadcast(leading) for view in (result, source, *stored)]

    if shares_weights and not is_narrow:
        relu = tiles.relu_after(forward, node) if may_fuse else None
        rows, grid = _rows(forward, views(packing.panels(weight, packing.TILE_PANEL)), source)
        tiles.multiply(forward, rows, grid, outputs, has_relu=bool(relu))
        forward.values |= {relu.name: result} if relu else {}
        return result
    source, scratch = program.in_rows(source), []
    is_sparse = node.inputs[0] in forward.mostly_zero and inputs >= _FEWEST_SPARSE_INPUTS
    if is_narrow:
        kernel, packed = "op_linear_narrow", packing.padded_rows(weight).reshape(*weight.shape[:-2], -1)
    # Zero times infinity is NaN, and so may not be skipped.
    elif is_sparse and np.isfinite(weight).all():
        kernel, packed = "op_linear_sparse", packing.panels(weight, padded(outputs))
        scratch = [program.buffer((inputs,), is_int=True).pointer]
    else:
        kernel, packed = "op_linear", packing.panels(weight, packing.LINEAR_PANEL)
    kernel += "_float16" if weight.dtype == np.float16 else ""
    forward.call(kernel, views(packed), inputs, outputs, *scratch, for_rows=f"{kernel}_rows")
    return result


def _rows(forward: Forward, views: Sequence[View], source: View) -> tuple[list[View], str]:
    """The views to loop over, and the windows of one call. `views` are each row's results, inputs and
    weights. A call takes the longest axis along which the weights stay the same."""
    views = [view.broadcast(views[0].shape) for view in views]
    views = [view.broadcast((1, *view.shape)) for view in merged(views)]
    shared = [axis for axis, stride in enumerate(views[2].strides) if not stride]
    views = [view.moved(max(shared, key=view.shape.__getitem__), -1) for view in views]
    y, x = (replace(view, shape=(1, view.shape[-1]), strides=(0, view.strides[-1])) for view in views[:2])
    grid = tiles.windows(forward, y, x, np.arange(source.shape[-1]) * source.strides[-1])
    return [view.outer() for view in views], grid
