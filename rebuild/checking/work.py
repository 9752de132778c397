"""What a run of a graph costs. A small file can ask for hours of work, so a comparison needs a budget."""

import math
from collections.abc import Sequence

from rebuild.graph import ops
from rebuild.graph.ports import Type


def products(op: ops.Op | None, operands: Sequence[Type], result: Type) -> int:
    """About how many terms a layer sums or compares for one row. Zero for any other op."""
    if isinstance(op, ops.Linear | ops.Matmul):
        return result.size * operands[0].shape[-1]
    if isinstance(op, ops.Conv2d | ops.Pool):
        return result.size * math.prod(op.kernel if isinstance(op, ops.Pool) else operands[1].shape[1:])
    return 0
