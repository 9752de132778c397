"""`einsum`, as sums, transposes and matrix products."""

from collections.abc import Sequence

from rebuild.compose import arithmetic
from rebuild.errors import GraphError, NoRule
from rebuild.graph.values import Value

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


def einsum(equation: str, tensors: Sequence[Value]) -> Value:
    """Operands are multiplied from left to right."""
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
