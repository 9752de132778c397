"""`einsum`, and the products and distances of vectors."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from rebuild.compose import arithmetic, indexing
from rebuild.errors import GraphError, NoRule
from rebuild.graph.values import Value
from rebuild.symbolic_torch.aten import RULES
from rebuild.symbolic_torch.functions.layers import on_values
from rebuild.symbolic_torch.tensors import Function

Labels = list[str]
Labelled = tuple[Value, Labels]
"""An operand of `einsum`, with a label for each of its axes."""


def _labels(term: str, rank: int) -> Labels:
    """The axes under an ellipsis are numbered from the last, so that they line up as in broadcasting."""
    before, ellipsis, after = term.partition("...")
    count = rank - len(before + after)
    if count < 0 or (count and not ellipsis):
        raise GraphError(f"the term {term!r:.40} does not fit {rank} axes")
    return [*before, *map(str, range(-count, 0)), *after]


def _summed(x: Value, labels: Labels, needed: Sequence[str]) -> Labelled:
    for axis in reversed(range(x.rank)):
        x = x if labels[axis] in needed else x.sum(axis)
    return x, [label for label in labels if label in needed]


def _contracted(first: Labelled, second: Labelled, needed: Labels) -> Labelled:
    """The product of two operands, summed over every label that is not needed later."""
    (a, of_a), (b, of_b) = _summed(*first, needed + second[1]), _summed(*second, needed + first[1])
    batch = [label for label in of_a if label in of_b and label in needed]
    summed = [label for label in of_a if label in of_b and label not in needed]
    axes = [[[own.index(label) for label in group] for own in (of_a, of_b)] for group in (summed, batch)]
    labels = batch + [label for label in of_a + of_b if label not in batch + summed]
    sizes = dict(zip(of_a + of_b, a.shape + b.shape, strict=True))
    return arithmetic.contract(a, b, axes).reshape(*(sizes[label] for label in labels)), labels


def _einsum(equation: str, tensors: Sequence[Value], *, path: Any = None) -> Value:
    """Operands are multiplied from left to right. `path` is only a faster order."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = [_labels(term, x.rank) for term, x in zip(given.split(","), tensors, strict=True)]
    if any(len(set(term)) < len(term) for term in terms):
        raise NoRule("to take a diagonal")
    every = [label for term in terms for label in term]
    spanned = len({label for label in every if not label.isalpha()})
    if not arrow:
        wanted = "..." + "".join(
            sorted(label for label in every if label.isalpha() and every.count(label) == 1)
        )
    result = _labels(wanted, len(wanted.replace("...", "")) + (spanned if "..." in wanted else 0))
    sizes: dict[str, int] = {}
    for label, size in zip(every, (size for x in tensors for size in x.shape), strict=True):
        sizes[label] = max(size, sizes.get(label, 1))
    operands = [
        (x.broadcast(*map(sizes.__getitem__, term)), term) for x, term in zip(tensors, terms, strict=True)
    ]
    product = operands[0]
    for index, operand in enumerate(operands[1:], 2):
        product = _contracted(product, operand, sum(terms[index:], result))
    x, labels = _summed(*product, result)
    return x.transpose(*map(labels.index, result))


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
    "dot": lambda input, tensor: _einsum("i,i", [input, tensor]),
    "mv": lambda input, vec: _einsum("ij,j", [input, vec]),
    "outer": lambda input, vec2: _einsum("i,j", [input, vec2]),
    "cross": _cross,
    "linalg_cross": lambda input, other, *, dim=-1: _cross(input, other, dim),
    "cdist": _cdist,
    "cosine_similarity": _cosine_similarity,
}
FUNCTIONS: dict[str, Function] = {name: partial(on_values, rule) for name, rule in _RULES.items()}
