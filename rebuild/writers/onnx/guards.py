"""Keeps a NaN, or an index out of range, from becoming a plausible action.

An ONNX graph cannot raise an error, and arg-max, the pools and one-hot would all hide the fault. So it is
carried to the outputs: as NaN in a float, and as NO_ACTION in an integer.
"""

import math
from collections.abc import Callable

import numpy as np

from rebuild.writers.onnx.tape import Input, Operand, Tape

NO_ACTION = -(2**31)
"""Not -1, which Python would take as the last index. It survives runtimes that hold integers in 32 bits."""


def keeping_nan(
    tape: Tape, x: Operand, result: str, dtype: str, pool: Callable[[str], str] = lambda y: y
) -> str:
    """`result`, marked as faulty wherever it stems from a NaN in x.

    `pool` sums the elements that each element of the result stems from.
    """
    if x.sound:
        return result
    # Of magnitudes, since infinities are fair, and those of opposite signs would add up to NaN.
    return unless_faulty(tape, tape("Greater", pool(tape("Abs", x)), -1.0), result, dtype)


def unless_faulty(tape: Tape, fine: str, result: Input, dtype: str) -> str:
    return tape("Where", fine, result, np.array(NO_ACTION, np.int64) if dtype == "int64" else math.nan)


def is_number(tape: Tape, x: Input) -> str:
    return tape("Greater", tape("Abs", x), -1.0)


def is_index(tape: Tape, indices: Operand, size: int) -> str:
    # As floats, which every runtime can compare. They hold any index that fits in memory.
    number = tape.cast(indices, "float32")
    return tape("And", tape("Greater", number, -1.0), tape("Less", number, float(size)))
