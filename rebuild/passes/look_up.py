"""A one-hot code before a linear layer picks one column of the weight, so that column is looked up."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rebuild.graph import ops
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, apply, concat, constant, elementwise, gather, where

_FEWEST_CLASSES = 8
"""A shorter code is multiplied out as quickly as it is looked up."""
_FEWEST_PARTS = 3
"""This many codes that were made one by one gain at any depth, since they are looked up together."""


class _Codes(NamedTuple):
    """A stretch of the layer's input that holds one-hot codes of one depth."""

    indices: Value
    depth: int
    is_lenient: bool
    """An index out of range gives zeros, as in JAX, and is no fault."""
    columns: Array
    """The weight's columns for this stretch, as rows."""


def look_up_codes(value: Value) -> Value:
    if not isinstance(value.op, ops.Linear):
        return value
    x, weight, *bias = value.operands
    parts = list(_parts(x, np.asarray(weight.array).T))
    found = [_codes(*part) for part in parts]
    codes = sorted(filter(None, found), key=lambda code: (code.is_lenient, code.depth))
    if len(codes) < _FEWEST_PARTS and all(code.depth < _FEWEST_CLASSES for code in codes):
        return value
    kinds = itertools.groupby(codes, lambda code: code.is_lenient)
    rows = concat([_rows(list(alike), x.shape[:-1], f"{value.name}_table") for _, alike in kinds], -2)
    total = rows.reshape(*value.shape) if rows.size == value.size else rows.sum(-2)
    if all(found):
        return total + bias[0] if bias else total
    others, columns = zip(*(part for part, code in zip(parts, found, strict=True) if not code), strict=True)
    rest = apply(ops.Linear, concat(others), np.vstack(columns).T, *bias)
    rest.name = value.name
    return rest + total


def _parts(x: Value, columns: Array) -> Iterator[tuple[Value, Array]]:
    """What was joined into the last axis of x, in order, each with its columns."""
    leading, pending, start = x.shape[:-1], [x], 0
    while pending:
        part = pending.pop()
        whole = part.before_reshape
        if isinstance(whole.op, ops.Concat) and math.prod(whole.shape[: whole.op.axis]) == math.prod(leading):
            pending += [operand.reshape(*leading, -1) for operand in reversed(whole.operands)]
        else:
            yield part, columns[start : start + part.shape[-1]]
            start += part.shape[-1]


def _codes(x: Value, columns: Array) -> _Codes | None:
    code = x.before_reshape
    if not code.rank or x.shape[-1] % (depth := code.shape[-1]):
        return None
    if isinstance(code.op, ops.OneHot):
        return _Codes(code.operands[0], depth, False, columns)
    # JAX compares the index with 0, 1, 2 and so on.
    if isinstance(code.op, ops.Cast) and isinstance((test := code.operands[0]).op, ops.Equal):
        for index, classes in (test.operands, test.operands[::-1]):
            is_row = classes.size == depth and classes.shape[-1:] == (depth,) and index.shape[-1:] == (1,)
            if is_row and classes.array is not None and np.all(classes.array == np.arange(depth)):
                return _Codes(index, depth, True, columns)
    return None


def _rows(codes: Sequence[_Codes], leading: tuple[int, ...], label: str) -> Value:
    """[*leading, codes, out]: the row that each code picks, from one table for all."""
    table = np.vstack([code.columns for code in codes])
    depths = np.concatenate([np.full(len(code.columns) // code.depth, code.depth) for code in codes])
    starts = np.cumsum(depths) - depths
    if codes[0].is_lenient:
        index = _joined(codes, leading)
        is_class = elementwise(ops.Equal, apply(ops.Floor, index).clip(0, depths - 1), index)
        # Any other index picks a last row of zeros, by way of a clip, which keeps NaN a fault.
        index = where(is_class, index + starts, index.clip(len(table), len(table)))
        table = np.pad(table, [(0, 1), (0, 0)])
    elif len(depths) > 1:
        # Looked up in a table of itself, an index is refused before it could reach the next code's rows.
        checked = [
            gather(constant(np.arange(depth), "classes"), _joined(list(alike), leading).cast("int64"))
            for depth, alike in itertools.groupby(codes, lambda code: code.depth)
        ]
        index = concat(checked) + starts
    else:
        index = _joined(codes, leading)
    return gather(constant(table, label), index.cast("int64"))


def _joined(codes: Sequence[_Codes], leading: tuple[int, ...]) -> Value:
    """The codes' indices, side by side. A trace casts each from a float, where one cast of all will do."""
    indices = [code.indices for code in codes]
    if all(isinstance(index.op, ops.Cast) and index.operands[0].dtype == "float32" for index in indices):
        indices = [index.operands[0] for index in indices]
    return concat([index.reshape(*leading, -1) for index in indices])
