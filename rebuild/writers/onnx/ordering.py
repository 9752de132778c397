"""`top_k` and `take_along`. Before opset 11, TopK leaves ties open and there is no GatherElements."""

import math

import numpy as np

from rebuild import limits
from rebuild.errors import UnsupportedError
from rebuild.graph import ops
from rebuild.graph.ports import Array
from rebuild.writers.onnx.guards import is_number, require_indices
from rebuild.writers.onnx.tape import Argument, Recorded, Tape, integers

_NATIVE_OPSET = 11
_MOST_ROUNDS = 32


def top_k(tape: Tape, node: ops.TopK, x: Recorded) -> str:
    if tape.opset >= _NATIVE_OPSET:
        # A row with NaN is faulty anyway, and a runtime's sort need not survive one.
        scores = x if x.nan_free else tape("Where", is_number(tape, x), x, 0.0)
        tape("TopK", scores, integers(node.count), axis=node.axis + 1)
        return tape.further_result()
    _require_room(node, node.count * x.type.size)
    table_fits = x.type.shape[node.axis] * x.type.size <= limits.VALUE_ELEMENTS
    return (_by_ranks if node.count > _MOST_ROUNDS and table_fits else _by_rounds)(tape, node, x)


def take_along(tape: Tape, node: ops.TakeAlong, x: Recorded, indices: Recorded) -> str:
    axis, result, size = node.axis + 1, tape.graph.types[node.name], x.type.shape[node.axis]
    inside = require_indices(tape, indices, size)
    if tape.opset >= _NATIVE_OPSET:
        is_whole = indices.type.shape == result.shape
        spread = inside if is_whole else tape("Expand", inside, integers(1, *result.shape))
        return tape("GatherElements", x, spread, axis=axis)
    _require_room(node, size * result.size)
    places = tape.cast(_with_axis(tape, indices._replace(name=inside), axis), "float32")
    chosen = _are_equal(tape, places, _positions(x, node.axis))
    return tape.reduce("ReduceSum", tape("Where", chosen, _with_axis(tape, x, node.axis), 0.0), axis + 1)


def _by_rounds(tape: Tape, node: ops.TopK, x: Recorded) -> str:
    """One arg-max for each place: of marks of 0 or 1, as the scores that are left may be minus infinity."""
    axis, positions, picks = node.axis + 1, tape.stored(_positions(x, node.axis)), []
    taken = tape("Less", x, -math.inf)
    for _ in range(node.count):
        best = tape.reduce("ReduceMax", tape("Where", taken, -math.inf, x), axis, keepdims=True)
        marks = tape("Where", tape("Or", taken, tape("Less", x, best)), 0.0, 1.0)
        picks.append(tape("ArgMax", marks, axis=axis, keepdims=1))
        taken = tape("Or", taken, _are_equal(tape, tape.cast(picks[-1], "float32"), positions))
    return tape("Concat", *picks, axis=axis)


def _by_ranks(tape: Tape, node: ops.TopK, x: Recorded) -> str:
    """An element's rank is the number of others that come before it."""
    axis, positions = node.axis + 1, _positions(x, node.axis)
    mine, others = _with_axis(tape, x, axis), _with_axis(tape, x, node.axis)
    is_earlier = tape("Less", positions, positions[:, None])
    wins_tie = tape("And", is_earlier, tape("Not", tape("Less", others, mine)))
    ahead = tape.cast(tape("Or", tape("Less", mine, others), wins_tie), "float32")
    ranks = _with_axis(tape, x._replace(name=tape.reduce("ReduceSum", ahead, axis + 1)), node.axis)
    marks = tape.cast(_are_equal(tape, ranks, positions[: node.count, None]), "float32")
    return tape("ArgMax", marks, axis=axis + 1, keepdims=0)


def _require_room(node: ops.Op, comparisons: int) -> None:
    if comparisons > limits.VALUE_ELEMENTS:
        raise UnsupportedError(
            f"Before opset {_NATIVE_OPSET}, {node.name!r} takes {comparisons:,} comparisons: too many.",
            f"Pass --opset {_NATIVE_OPSET} or later.",
        )


def _with_axis(tape: Tape, x: Recorded, axis: int) -> str:
    return tape.reshape(x, (*x.type.shape[:axis], 1, *x.type.shape[axis:]))


def _positions(x: Recorded, axis: int) -> Array:
    return np.arange(x.type.shape[axis], dtype=np.float32).reshape(-1, *[1] * (x.type.rank - axis - 1))


def _are_equal(tape: Tape, a: Argument, b: Argument) -> str:
    """Compares whole numbers that are held as floats, which Equal does not take before opset 11."""
    return tape("Less", tape("Abs", tape("Sub", a, b)), 0.5)
