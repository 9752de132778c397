"""Lowers a node of a trace by the rules of `symbolic_torch.aten`, in the types that torch gave it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from rebuild.compose import arithmetic
from rebuild.errors import NoRule
from rebuild.graph.values import Value
from rebuild.symbolic_torch.aten import RULES
from rebuild.symbolic_torch.aten.pointwise import in_type

_ROUNDS_UP = {"lt": True, "ge": True, "gt": False, "le": False, "bucketize": False, "searchsorted": True}
"""How to round a threshold that is the second argument, so that no float32 changes sides."""
_SCATTERS = ("index_put", "index_reduce", "scatter", "scatter_add", "scatter_reduce")


def type_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def as_operand(tensor: torch.Tensor | Value) -> Value:
    if isinstance(tensor, Value):
        return tensor
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return arithmetic.stored((tensor.double() if tensor.is_floating_point() else tensor).cpu().numpy())


def _as_index(node: Any, index: Any) -> Value | None:
    is_mask = node is not None and node.meta["val"].dtype in (torch.bool, torch.uint8)
    return as_operand(index).cast("bool") if is_mask else index


def lower(name: str, node: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if name.startswith("_foreach_"):
        return _for_each(RULES[name.removeprefix("_foreach_")], *args, **kwargs)
    first, *_ = node.all_input_nodes
    example = node.meta["val"]
    target = type_name(example) if torch.is_tensor(example) else ""
    if name in ("_to_copy", "copy"):
        position = 1 if name == "copy" else 0
        source: Any = node.args[position]
        x = as_operand(args[position]).broadcast(*example.shape)
        return arithmetic.convert(x, type_name(source.meta["val"]), target)
    if name.startswith("bitwise") and target != "bool":
        raise NoRule("on integers")
    if name in _SCATTERS and any(torch.is_tensor(leaf) and not leaf.numel() for leaf in tree_leaves(args)):
        return as_operand(args[0])
    if name in ("index", "index_put"):
        args = (args[0], list(map(_as_index, node.args[1], args[1])), *args[2:])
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
    return in_type(name, result, target)


def _with_float32_threshold(name: str, node: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """torch may compare a float32 with a float64, and then the float32 0.1 is above the threshold 0.1."""
    if isinstance(args[0], Value) == isinstance(args[1], Value):
        return args
    at = 1 if isinstance(args[0], Value) else 0  # The position of the threshold.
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
    """A `_foreach_` op, as a TensorDict uses. Each other argument is one for all, or a list of one each."""
    columns = [other if isinstance(other, list | tuple) else [other] * len(tensors) for other in others]
    rows = tree_map_only(torch.Tensor, as_operand, list(zip(tensors, *columns, strict=True)))
    return [rule(*row, **kwargs) for row in rows]
