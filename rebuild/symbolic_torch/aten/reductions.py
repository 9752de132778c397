"""The ops that work along axes: reductions, running totals, sorts and searches."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rebuild.compose import activations, arithmetic, ordering
from rebuild.compose.arithmetic import choose, equal, reduce, truth
from rebuild.errors import NoRule
from rebuild.graph import ops
from rebuild.graph.values import Operand, Value, as_value
from rebuild.symbolic_torch.aten.pointwise import Rule


def _over(along: Callable[[Value, int], Value]) -> Callable[..., Value]:
    """A reduction whose `dim` is one axis, several, or none for all."""

    def rule(x: Value, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Value:
        return reduce(x, [dim] if isinstance(dim, int) else dim or range(x.rank), along)

    return rule


_sum, _mean, _argmax = _over(Value.sum), _over(Value.mean), _over(Value.argmax)
_amax, _amin = _over(Value.max), _over(arithmetic.smallest)


def _extreme(largest: bool, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    value = _amax(x, dim) if largest else _amin(x, dim)
    return value if dim is None else [value, _argmax(x if largest else -x, dim)]


def _variance(x: Value, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Value:
    # Equal numbers have a variance of exactly zero, except where torch rounds their mean: for one result.
    top = _amax(x, dim)
    shifted = x - top if top.size > 1 else x
    centred = shifted - _mean(shifted, dim)
    total = _sum(centred * centred, dim)
    return total / (x.size // total.size - (1 if correction is None else correction))


def _norm(x: Value, ord: float = 2, dim: Any = None, keepdim: bool = False) -> Value:
    if math.isinf(ord):
        return (_amax if ord > 0 else _amin)(arithmetic.absolute(x), dim)
    if ord == 0:
        return _sum(truth(x), dim)
    sizes = x if ord == 2 else arithmetic.absolute(x)
    return arithmetic.power(_sum(arithmetic.power(sizes, ord), dim), 1 / ord)


def _distances(a: Value, b: Value, p: float, compute_mode: Any = None) -> Value:
    return _norm(a.reshape(*a.shape[:-1], 1, -1) - b.reshape(*b.shape[:-2], 1, *b.shape[-2:]), p, -1)


def _log_sum_exp(x: Value, dim: Any, keepdim: bool = False) -> Value:
    top = _amax(x, dim).clip(-3e38, 3e38)
    return arithmetic.log(_sum(arithmetic.exp(x - top), dim)) + top


def _safe_softmax(x: Value, dim: int, dtype: Any = None) -> Value:
    """A softmax that gives zeros for a row that is masked out altogether."""
    if isinstance(x.before_reshape.op, ops.Matmul):
        return x.softmax(dim)
    return choose(equal(_amax(x, dim), -np.inf), 0.0, x.softmax(dim))


def _top(x: Value, k: int, dim: int = -1, largest: bool = True, is_open: bool = True) -> list[Value]:
    order = ordering.Order([-x if largest else x], dim, k, is_open)
    return [order.of_key(x), order.indices()]


def _sort(x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Value]:
    return _top(x, (x.shape or (1,))[dim], dim, descending, is_open=not stable)


def _kth(x: Value, k: int, dim: int = -1, keepdim: bool = False) -> list[Value]:
    return [part.select(k - 1, 1) for part in _top(x, k, dim, largest=False)]


def _median(x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    """torch's median of an even count is the lower of the two in the middle."""
    return _median(x.flatten(), 0)[0] if dim is None else _kth(x, (x.shape[dim] + 1) // 2, dim)


def _search(
    boundaries: Value, x: Operand, *, out_int32: bool = False, right: bool = False, side: str | None = None,
    sorter: Any = None,
) -> Value:  # fmt: skip
    if sorter is not None:
        raise NoRule("with a sorter")
    return ordering.insertion_points(boundaries, as_value(x), right or side == "right")


RULES: dict[str, Rule] = {
    "sum": _sum,
    "mean": _mean,
    "prod": _over(arithmetic.product),
    "amax": _amax,
    "amin": _amin,
    "max": partial(_extreme, True),
    "min": partial(_extreme, False),
    "argmax": _argmax,
    "argmin": lambda x, *args: _argmax(-x, *args),
    "any": lambda x, *args: _amax(truth(x), *args),
    "var": _variance,
    "var_mean": lambda x, dim=None, **settings: [_variance(x, dim, **settings), _mean(x, dim)],
    "linalg_vector_norm": _norm,
    "_cdist_forward": _distances,
    "logsumexp": _log_sum_exp,
    "_softmax": lambda x, dim, half_to_float: x.softmax(dim),
    "_safe_softmax": _safe_softmax,
    "_log_softmax": lambda x, dim, half_to_float: activations.log_softmax(x, dim),
    "cumsum": arithmetic.cumulative_sum,
    "cumprod": partial(arithmetic.running, Value.__mul__),
    "cummax": lambda x, dim: [arithmetic.running(arithmetic.maximum, x, dim)],
    "cummin": lambda x, dim: [arithmetic.running(arithmetic.minimum, x, dim)],
    "logcumsumexp": partial(arithmetic.running, arithmetic.log_add_exp),
    "topk": lambda x, k, dim=-1, largest=True, sorted=True: _top(x, k, dim, largest),
    "sort": _sort,
    "kthvalue": _kth,
    "median": _median,
    "searchsorted": _search,
    "bucketize": lambda x, boundaries, **settings: _search(boundaries, x, **settings),
}
