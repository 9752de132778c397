"""Computes numbers that go into a file, which should not depend on the machine that wrote it."""

from collections.abc import Sequence

import numpy as np

from rebuild.graph import ops, reference
from rebuild.graph.ports import Array, Type


def compute(node: ops.Op, operands: Sequence[Array], types: Sequence[Type], batch: int) -> Array:
    """`reference.compute` in double precision, rounded once.

    The last bits of a sum or of exp follow the processor and the BLAS, and this rounds them away. Plain
    arithmetic keeps its float32 result.
    """
    wide = [x.astype(np.float64) if x.dtype == np.float32 else x for x in operands]
    result = reference.compute(node, wide, types, batch)
    with np.errstate(over="ignore"):
        return result.astype(np.float32) if result.dtype == np.float64 else result
