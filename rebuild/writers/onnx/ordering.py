"""`top_k` and `take_along`. Before opset 11, TopK leaves ties open and there is no GatherElements."""

import math

import numpy as np

from rebuild.graph import ops
from rebuild.writers.onnx.guards import is_number, require_indices
from rebuild.writers.onnx.tape import Recorded, Tape, integers

_NATIVE_OPSET = 11


def top_k(tape: Tape, node: ops.TopK, x: Recorded) -> str:
    axis = node.axis + 1
    if tape.opset >= _NATIVE_OPSET:
        # A row with NaN is faulty anyway, and a runtime's sort need not survive one.
        scores = x if x.sound else tape("Where", is_number(tape, x), x, 0.0)
        tape("TopK", scores, integers(node.count), axis=axis)
        return tape.further_result()
    # One arg-max for each place. It is taken of marks, since the scores that are left may be minus infinity.
    positions, picks = tape.stored(_positions(x, node.axis)), []
    taken = tape("Less", x, -math.inf)
    for _ in range(node.count):
        best = tape.reduce("ReduceMax", tape("Where", taken, -math.inf, x), axis, keepdims=True)
        marks = tape("Where", tape("Or", taken, tape("Less", x, best)), 0.0, 1.0)
        picks.append(tape("ArgMax", marks, axis=axis, keepdims=1))
        taken = tape("Or", taken, _is_at(tape, picks[-1], positions))
    return tape("Concat", *picks, axis=axis)


def take_along(tape: Tape, node: ops.TakeAlong, x: Recorded, indices: Recorded) -> str:
    axis, shape = node.axis + 1, tape.graph.types[node.name].shape
    inside = require_indices(tape, indices, x.type.shape[node.axis])
    if tape.opset >= _NATIVE_OPSET:
        spread = inside if indices.type.shape == shape else tape("Expand", inside, integers(1, *shape))
        return tape("GatherElements", x, spread, axis=axis)
    places = tape.reshape(inside, (*indices.type.shape[:axis], 1, *indices.type.shape[axis:]))
    rows = tape.reshape(x, (*x.type.shape[: node.axis], 1, *x.type.shape[node.axis :]))
    chosen = _is_at(tape, places, tape.stored(_positions(x, node.axis)))
    return tape.reduce("ReduceSum", tape("Where", chosen, rows, 0.0), axis + 1)


def _positions(x: Recorded, axis: int) -> np.ndarray:
    return np.arange(x.type.shape[axis], dtype=np.float32).reshape(-1, *[1] * (x.type.rank - axis - 1))


def _is_at(tape: Tape, indices: str, positions: str) -> str:
    return tape("Less", tape("Abs", tape("Sub", tape.cast(indices, "float32"), positions)), 0.5)
