"""Keeps a NaN, or an index out of range, from becoming a plausible action.

An ONNX graph cannot raise an error. So each place that would hide a fault tells the tape which rows are
free of it, and in any other row every output is replaced: a float by NaN, and an integer by NO_ACTION.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from rebuild.graph.ports import Array, Output
from rebuild.writers.onnx.tape import Argument, Recorded, Tape

NO_ACTION = -(2**31)
"""Not -1, which Python would take as the last index. It survives runtimes that hold integers in 32 bits."""


def require_numbers(tape: Tape, x: Recorded) -> None:
    """A row in which x holds NaN is faulty."""
    if not x.nan_free:
        # A sum of magnitudes, since infinities are allowed, and those of opposite signs would add up to NaN.
        tape.requirements.append(tape("Greater", _row_sums(tape, tape("Abs", x), x.type.shape), -1.0))


def require_indices(tape: Tape, indices: Recorded, size: int | Array) -> str:
    """A row with an index out of range is faulty. Gives the indices, with 0 for each such one.

    An array gives a size for each place on the last axis.
    """
    # As floats, which every runtime can compare. They hold any index that fits in memory.
    number = tape.cast(indices, "float32")
    inside = tape("And", tape("Greater", number, -1.0), tape("Less", number, np.array(size, np.float32)))
    outside = _row_sums(tape, tape.cast(tape("Not", inside), "float32"), indices.type.shape)
    tape.requirements.append(tape("Less", outside, 0.5))
    return tape("Where", inside, indices, np.array(0, np.int64))


def guarded_outputs(tape: Tape) -> list[str]:
    """The result for each output of the graph, with its faulty rows replaced."""
    results = [(port, tape.operand(port.value).name) for port in tape.graph.outputs]
    if not tape.requirements:
        return [result for _, result in results]
    fine = functools.reduce(functools.partial(tape, "And"), tape.requirements)

    def guarded(port: Output, result: str) -> str:
        rows = tape.reshape(fine, [1] * len(port.shape)) if port.shape else fine
        on_fault = np.array(NO_ACTION, np.int64) if port.dtype == "int64" else math.nan
        return tape("Where", rows, result, on_fault)

    return [guarded(port, result) for port, result in results]


def keeping_nan(tape: Tape, x: Recorded, largest: str, pool: Callable[[str], str]) -> str:
    """`largest`, with NaN wherever it stems from a NaN in x, which a runtime's maximum may skip.

    `pool` sums the elements that each element of the result stems from.
    """
    if x.nan_free:
        return largest
    return tape("Where", tape("Greater", pool(tape("Abs", x)), -1.0), largest, math.nan)


def is_number(tape: Tape, x: Argument) -> str:
    return tape("Greater", tape("Abs", x), -1.0)


def _row_sums(tape: Tape, x: str, shape: tuple[int, ...]) -> str:
    if not shape:
        return x
    return tape.reduce("ReduceSum", tape.reshape(x, [math.prod(shape)]) if shape[1:] else x, 1)
