"""The functions that work along axes."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rebuild.compose import activations, arithmetic
from rebuild.errors import GraphError, NoRule
from rebuild.graph.values import Value
from rebuild.symbolic_torch.aten.reductions import RULES
from rebuild.symbolic_torch.functions import pointwise
from rebuild.symbolic_torch.tensors import (
    Function,
    Tensor,
    converted,
    named_type,
    promoted,
    require_float32,
    value_of,
)


class ValuesAndIndices(NamedTuple):
    values: Tensor
    indices: Tensor


def _reduced(
    rule: Function, dtype: str | None, input: Tensor, dim: Any = None, keepdim: bool = False
) -> Tensor:
    """`rule(value, axes)` along one axis, several, or all for none. The result has `dtype` or the input's."""
    value = input.read().with_rank(1)
    axes = input.axes([] if dim is None else dim) or list(range(value.rank))
    kept = [
        1 if axis in axes else size for axis, size in enumerate(input.shape) if keepdim or axis not in axes
    ]
    return Tensor.of(rule(value, axes).reshape(*kept), dtype or input.dtype)


def _total(
    name: str, input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: int | None = None
) -> Tensor:
    widened = "float32" if name == "logsumexp" else "int64"
    x = converted(input, named_type(dtype, input.dtype if "float" in input.dtype else widened))
    if "float" not in x.dtype and (name == "mean" or x.dtype != "int64"):
        raise NoRule(f"in {x.dtype}")
    return _reduced(RULES[name], None, x, dim, keepdim)


def _logical(rule: Function, input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    dtype = "uint8" if input.dtype == "uint8" else "bool"
    return _reduced(rule, dtype, converted(input, "bool"), None if dim is None else input.axis(dim), keepdim)


def _extreme(name: str, input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
    """The second argument is an axis, or another tensor to compare with."""
    if isinstance(other := other or dim, Tensor):
        return pointwise.FUNCTIONS[f"{name}imum"](input, other)
    values = FUNCTIONS[f"a{name}"](input, dim, keepdim)
    return values if dim is None else ValuesAndIndices(values, FUNCTIONS[f"arg{name}"](input, dim, keepdim))


def _spread(
    finish: Function, input: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *,
    correction: Any = None,
) -> Tensor:  # fmt: skip
    if type(dim) is bool:
        dim, unbiased = None, dim
    lost = int(unbiased) if correction is None else correction

    def spread(value: Value, axes: list[int]) -> Any:
        if lost >= np.prod([value.shape[axis] for axis in axes]):
            raise NoRule("of too few elements")
        return finish(RULES["var"](value, axes, correction=lost))

    return _reduced(spread, None, input, dim, keepdim)


def _norm(input: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    x, order = converted(input, named_type(dtype, input.dtype)), 2 if p in (None, "fro") else p
    return _reduced(
        lambda value, axes: RULES["linalg_vector_norm"](value, order, axes), None, x, dim, keepdim
    )


def _linalg_norm(input: Tensor, ord: Any = None, dim: Any = None, *rest: Any, **keywords: Any) -> Tensor:
    if ord is not None and len(input.shape if dim in (None, []) else input.axes(dim)) != 1:
        raise NoRule("of a matrix")
    return _norm(input, ord, dim, *rest, **keywords)


def _softmax(rule: Function, input: Tensor, dim: int, dtype: int | None = None) -> Tensor:
    x = converted(input, named_type(dtype, input.dtype))
    return Tensor.of(rule(x.read(), x.axis(dim)), x.dtype)


def _running(name: str, input: Tensor, dim: int, *, dtype: int | None = None) -> Tensor:
    x = converted(input, named_type(dtype, input.dtype if "float" in input.dtype else "int64"))
    if "float" not in x.dtype and (name == "logcumsumexp" or x.dtype != "int64"):
        raise NoRule(f"in {x.dtype}")
    return Tensor.of(RULES[name](x.read().with_rank(1), x.axis(dim)).reshape(*x.shape), x.dtype)


def _ranked(input: Tensor, dim: int, count: int, keepdim: bool, rule: Function) -> ValuesAndIndices:
    """`rule(value, axis)` ranks the elements, and gives `count` of them with their indices."""
    require_float32(input.dtype)
    axis, value = input.axis(dim), input.read().with_rank(1)
    values, indices = rule(value, axis)
    shape = [
        count if other == axis else size for other, size in enumerate(input.shape) if keepdim or other != axis
    ]
    return ValuesAndIndices(
        Tensor.of(values.reshape(*shape), input.dtype), Tensor.of(indices.reshape(*shape), "int64")
    )


def _length(input: Tensor, dim: int, at_least: int = 1) -> int:
    length = (input.shape or (1,))[input.axis(dim)]
    if not 1 <= at_least <= length:
        raise GraphError(f"an axis of {length} has no element number {at_least}")
    return length


def _topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> ValuesAndIndices:
    _length(input, dim, k)
    if not sorted and k > 1:
        raise NoRule("with sorted=False, which leaves the order open")
    return _ranked(input, dim, k, True, lambda value, axis: RULES["topk"](value, k, axis, largest))


def _sort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> ValuesAndIndices:
    count = _length(input, dim)
    return _ranked(
        input, dim, count, True, lambda value, axis: RULES["sort"](value, axis, descending, stable)
    )


def _kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    _length(input, dim, k)
    return _ranked(input, dim, 1, keepdim, lambda value, axis: RULES["kthvalue"](value, k, axis))


def _median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(Tensor.of(input.read().flatten(), input.dtype), 0).values
    return _ranked(input, dim, 1, keepdim, RULES["median"])


def _bucketize(input: Tensor, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    require_float32(dtype := promoted(input, boundaries))
    if boundaries.rank != 1 or boundaries.read().array is None:
        raise NoRule("with boundaries that are not one stored row")
    x = value_of(input, dtype)
    buckets = RULES["bucketize"](x, boundaries.read(), right=right).reshape(*x.shape)
    return Tensor.of(buckets, "int32" if out_int32 else "int64")


FUNCTIONS: dict[str, Function] = {
    **{name: partial(_running, name) for name in ("cumsum", "cumprod", "logcumsumexp")},
    "topk": _topk,
    "sort": _sort,
    "argsort": lambda *args, **keywords: _sort(*args, **keywords).indices,
    "kthvalue": _kthvalue,
    "median": _median,
    "bucketize": _bucketize,
    **{name: partial(_total, name) for name in ("sum", "mean", "prod", "logsumexp")},
    **{name: partial(_reduced, RULES[name], None) for name in ("amax", "amin")},
    **{name: partial(_reduced, RULES[name], "int64") for name in ("argmax", "argmin")},
    **{name: partial(_extreme, name) for name in ("max", "min")},
    "any": partial(_logical, RULES["amax"]),
    "all": partial(_logical, RULES["amin"]),
    "var": partial(_spread, activations.identity),
    "std": partial(_spread, arithmetic.sqrt),
    "norm": _norm,
    "linalg_norm": _linalg_norm,
    "linalg_vector_norm": lambda input, ord=2, *rest, **keywords: _norm(input, ord, *rest, **keywords),
    "frobenius_norm": lambda input, dim=None, keepdim=False: _norm(input, 2, dim, keepdim),
    "softmax": partial(_softmax, Value.softmax),
    "log_softmax": partial(_softmax, activations.log_softmax),
}
