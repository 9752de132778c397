"""Calls of the kernels that walk a grid of windows. Each shape of layer gets a C function of its own, in
which all sizes are constants."""

from collections.abc import Sequence

import numpy as np

from rebuild.graph import ops
from rebuild.graph.ports import Array
from rebuild.writers.c.forward import Forward
from rebuild.writers.c.views import View

_LINE_LENGTHS = (48, 96, 72, *range(128, 23, -1))


def windows(forward: Forward, result: View, source: View, offsets: Array) -> str:
    """The `windows` of kernels/tiles.c. The views are [lines, columns], of each window's first element."""
    counts = result.shape
    # With a single window the stride is unused, and may be too large for an int.
    steps = [
        step if count > 1 else 0
        for view in (source, result)
        for count, step in zip(counts, view.strides, strict=True)
    ]
    if all(down == counts[1] * across for down, across in (steps[:2], steps[2:])):
        # Evenly spaced windows may be cut into any lines. The first lengths fill whole tiles.
        columns = next((n for n in _LINE_LENGTHS if result.size % n == 0), result.size)
        counts, steps[::2] = (result.size // columns, columns), [columns * across for across in steps[1::2]]
    tap_step = offsets[:2][-1]
    if np.array_equal(offsets, np.arange(len(offsets)) * tap_step):
        taps = tap_step, "NULL"
    else:
        taps = 0, forward.program.constant("taps", offsets).pointer
    return f"const windows g = {braces(*counts, *steps, len(offsets), *taps, _in_fours(offsets))};"


def _in_fours(offsets: Array) -> int:
    """How many of the first taps lie side by side, four at a time."""
    fours = offsets[: len(offsets) // 4 * 4].reshape(-1, 4)
    return 4 * int(np.logical_and.accumulate((np.diff(fours) == 1).all(1)).sum())


def multiply(
    forward: Forward,
    views: Sequence[View],
    grid: str,
    channels: int,
    *,
    row_size: int | None = None,
    has_relu: bool = False,
) -> None:
    """`views` are the results, the inputs, and either stored weights and their bias, or a computed matrix
    whose rows are `row_size` apart."""
    is_half, has_stored_inputs = views[2].is_half and row_size is None, views[1].is_in_flash
    flags = {"is_half": is_half, "has_relu": has_relu, "has_stored_inputs": has_stored_inputs}
    forward.call(function(forward, grid, channels, row_size, **flags), views)


def function(
    forward: Forward,
    grid: str,
    channels: int,
    row_size: int | None = None,
    *,
    is_half: bool = False,
    is_depthwise: bool = False,
    has_relu: bool = False,
    has_stored_inputs: bool = False,
) -> str:
    """The name of a C function that takes a pointer into each of the views of `multiply`."""
    is_computed = row_size is not None
    flags = is_computed, is_half, is_depthwise, has_relu, has_stored_inputs
    return forward.program.function(
        "depthwise" if is_depthwise else "tiled",
        "float *y, const float *x, const void *w" + ("" if is_computed else ", const float *bias"),
        grid,
        f"const product p = {braces(channels, row_size or 0, *map(int, flags))};",
        f"op_tiles(y, x, w, {'NULL' if is_computed else 'bias'}, g, p);",
    )


def relu_after(forward: Forward, node: ops.Op) -> ops.Op | None:
    """The ReLU that a tile can apply to this node's results while they are still in registers."""
    follower = forward.follower(node.name)
    return follower if isinstance(follower, ops.Relu) else None


def braces(*items: object) -> str:
    return f"{{{', '.join(map(str, items))}}}"
