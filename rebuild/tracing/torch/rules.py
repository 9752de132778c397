"""Lowers a node of a trace by the rules of `compose/aten.py`, and by those that only a trace needs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_map_only

from rebuild.compose import arithmetic, aten, ordering
from rebuild.errors import NoRule
from rebuild.graph.values import Operand, Value, as_value

_ROUNDS_UP = {"lt": True, "ge": True, "gt": False, "le": False, "bucketize": False, "searchsorted": True}
"""How to round a threshold that is the second argument, so that no float32 changes sides."""


def type_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def as_operand(tensor: torch.Tensor | Value) -> Value:
    if isinstance(tensor, Value):
        return tensor
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return arithmetic.stored((tensor.double() if tensor.is_floating_point() else tensor).cpu().numpy())


def lower(name: str, node: fx.Node, args: Any, kwargs: dict[str, Any]) -> Any:
    if name.startswith("_foreach_"):
        return _for_each(RULES[name.removeprefix("_foreach_")], *args, **kwargs)
    first, *_ = node.all_input_nodes
    example = node.meta["val"]
    target = type_name(example) if torch.is_tensor(example) else ""
    if name in ("_to_copy", "copy"):
        source: Any = node.args[name == "copy"]
        x = as_operand(args[name == "copy"]).broadcast(*example.shape)
        return arithmetic.convert(x, type_name(source.meta["val"]), target)
    if name.startswith("bitwise") and target != "bool":
        raise NoRule("on integers")
    if name == "cat":
        args = ([part for part in args[0] if isinstance(part, Value) or part.numel()], *args[1:])
    if name == "sub" and not kwargs and getattr(args[1], "dtype", None) == torch.float64:
        # float32 is not enough for a normaliser's mean, so it is taken off in two parts.
        return args[0] - as_operand(args[1].float()) - as_operand(args[1] - args[1].float())
    if name in _ROUNDS_UP:
        args = _with_float32_threshold(name, node, args, kwargs)
    kwargs = {key: item for key, item in kwargs.items() if key != "memory_format"}
    if (dtype := kwargs.pop("dtype", None)) is not None:
        args = (arithmetic.convert(args[0], type_name(first.meta["val"]), str(dtype)[6:]), *args[1:])
    args, kwargs = tree_map_only(torch.Tensor, as_operand, (args, kwargs))
    result = RULES[name](*args, **kwargs)
    if name == "pow" and "int" in target and isinstance(args[1], Value):
        # A negative power of an integer is zero, except for 1 and -1.
        result = arithmetic.nearest(result)
    return aten.in_type(name, result, target)


def _with_float32_threshold(name: str, node: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """torch may compare a float32 with a float64, and then the float32 0.1 is above the threshold 0.1."""
    if isinstance(args[0], Value) == isinstance(args[1], Value):
        return args
    at = int(isinstance(args[0], Value))
    computed = node.args[1 - at]
    source = computed.args[0] if computed.target is torch.ops.aten._to_copy.default else computed
    common = torch.result_type(computed.meta["val"], args[at])
    if common != torch.float64 or source.meta["val"].dtype != torch.float32:
        return args
    exact = torch.as_tensor(args[at], dtype=torch.float64)
    right = bool(kwargs.get("right")) or kwargs.get("side") == "right"
    near, up = exact.float(), (_ROUNDS_UP[name] != right) == bool(at)
    beyond = near.nextafter(torch.full_like(near, math.inf if up else -math.inf))
    return (*args[:at], torch.where(near < exact if up else near > exact, beyond, near), *args[at + 1 :])


def _for_each(rule: Callable[..., Value], tensors: Sequence[Any], *others: Any, **kwargs: Any) -> list[Value]:
    """As a TensorDict does its arithmetic. Each other argument is one for all, or a list of one each."""
    columns = [other if isinstance(other, list | tuple) else [other] * len(tensors) for other in others]
    rows = tree_map_only(torch.Tensor, as_operand, list(zip(tensors, *columns, strict=True)))
    return [rule(*row, **kwargs) for row in rows]


def _top(x: Value, k: int, dim: int = -1, largest: bool = True, is_open: bool = True) -> list[Value]:
    order = ordering.Order([-x if largest else x], dim, k, is_open)
    return [order.of_key(x), order.indices()]


def _sort(x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Value]:
    return _top(x, (x.shape or (1,))[dim], dim, descending, is_open=not stable)


def _kth(x: Value, k: int, dim: int = -1, keepdim: bool = False) -> list[Value]:
    return [part.select(k - 1, 1) for part in _top(x, k, dim, largest=False)]


def _median(x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    """Of two in the middle, the lower."""
    return _median(x.flatten(), 0)[0] if dim is None else _kth(x, (x.shape[dim] + 1) // 2, dim)


def _search(
    boundaries: Value, x: Operand, *, out_int32: bool = False, right: bool = False, side: str | None = None,
    sorter: Any = None,
) -> Value:  # fmt: skip
    if sorter is not None:
        raise NoRule("with a sorter")
    return ordering.insertion_points(boundaries, as_value(x), right or side == "right")


RULES: dict[str, Callable[..., Any]] = {
    **aten.RULES,
    "cumsum": arithmetic.cumulative_sum,
    "cumprod": functools.partial(arithmetic.running, Value.__mul__),
    "cummax": lambda x, dim: [arithmetic.running(arithmetic.maximum, x, dim)],
    "cummin": lambda x, dim: [arithmetic.running(arithmetic.minimum, x, dim)],
    "logcumsumexp": functools.partial(arithmetic.running, arithmetic.log_add_exp),
    "topk": lambda x, k, dim=-1, largest=True, sorted=True: _top(x, k, dim, largest),
    "sort": _sort,
    "kthvalue": _kth,
    "median": _median,
    "searchsorted": _search,
    "bucketize": lambda x, boundaries, **settings: _search(boundaries, x, **settings),
}
