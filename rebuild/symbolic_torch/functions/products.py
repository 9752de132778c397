"""`einsum`, and the products and distances of vectors."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from rebuild.compose import arithmetic, indexing
from rebuild.compose.einsum import einsum
from rebuild.errors import GraphError
from rebuild.graph.values import Value
from rebuild.symbolic_torch.aten import RULES
from rebuild.symbolic_torch.functions.layers import on_values
from rebuild.symbolic_torch.tensors import Function


def _einsum(equation: str, tensors: Sequence[Value], *, path: Any = None) -> Value:
    """`path` is only a faster order."""
    return einsum(equation, tensors)


def _cross(input: Value, other: Value, dim: int | None = None) -> Value:
    """Without a `dim`, torch takes the first axis of size three."""
    if input.rank != other.rank or not all(3 in x.shape for x in (input, other)):
        raise GraphError(f"{input.type} and {other.type} are not vectors of three")
    axis = input.shape.index(3) if dim is None else range(input.rank)[dim]
    if (input.shape[axis], other.shape[axis]) != (3, 3):
        raise GraphError(f"axis {axis} of {input.type} and {other.type} does not have three elements")
    turned = partial(indexing.take, axis=axis)
    ahead, behind = np.array([1, 2, 0]), np.array([2, 0, 1])
    return turned(input, ahead) * turned(other, behind) - turned(input, behind) * turned(other, ahead)


def _cdist(x1: Value, x2: Value, p: float = 2.0, compute_mode: Any = None) -> Value:
    if min(x1.rank, x2.rank) < 2 or x1.shape[-1] != x2.shape[-1]:
        raise GraphError(f"{x1.type} and {x2.type} are not rows of one length")
    distances: Value = RULES["_cdist_forward"](x1, x2, p)
    return distances.flatten(-2)


def _cosine_similarity(x1: Value, x2: Value, dim: int = 1, eps: float = 1e-8) -> Value:
    pair = [x.broadcast(*np.broadcast_shapes(x1.shape, x2.shape)) for x in (x1, x2)]
    first, second = (
        x / arithmetic.maximum(arithmetic.sqrt((x * x).sum(dim, keepdims=True)), eps) for x in pair
    )
    return (first * second).sum(dim)


_RULES: dict[str, Function] = {
    "einsum": _einsum,
    "dot": lambda input, tensor: einsum("i,i", [input, tensor]),
    "mv": lambda input, vec: einsum("ij,j", [input, vec]),
    "outer": lambda input, vec2: einsum("i,j", [input, vec2]),
    "cross": _cross,
    "linalg_cross": lambda input, other, *, dim=-1: _cross(input, other, dim),
    "cdist": _cdist,
    "cosine_similarity": _cosine_similarity,
}
FUNCTIONS: dict[str, Function] = {name: partial(on_values, rule) for name, rule in _RULES.items()}
