"""TorchScript's builtins: calls on numbers, texts, lists and dicts, and questions about a tensor."""

import math
import operator
from collections.abc import Callable
from typing import Any

from rebuild.errors import GraphError, NoRule
from rebuild.readers.torchscript.saved import SavedDict, SavedList
from rebuild.symbolic_torch.refusals import refuse
from rebuild.symbolic_torch.tensors import CPU, Device, DType, Tensor, Unknown, require_float32

_LONGEST_MESSAGE = 300


def truth(x: Any) -> bool:
    if type(x) is not bool:
        refuse(f"branches on a {type(x).__name__}")
    return x


def key(x: Any) -> Any:
    if not isinstance(x, int | str):
        refuse(f"uses a {type(x).__name__} as a key")
    return x


def _number(x: Any) -> Any:
    if not isinstance(x, int | float):
        raise NoRule(f"on a {type(x).__name__}")
    if isinstance(x, int) and not -(2**63) <= x < 2**63:
        raise NoRule("with an integer that overflows")
    return x


def _arithmetic(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *numbers: _number(function(*map(_number, numbers)))


def _comparable(x: Any) -> Any:
    """Refuse tensors and objects, which Python would compare by identity."""
    if isinstance(x, list | tuple):
        return [item if isinstance(item, str) else _number(item) for item in x]
    return x if x is None or isinstance(x, str | Device) else _number(x)


def _is(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a is not b:
        is_view_or_copy = a.memory is not b.memory and a.memory.storage is b.memory.storage
        if not is_view_or_copy:
            return False
    if not any(x is None or type(x) is bool for x in (a, b)):
        raise NoRule("on two objects")
    return a is b


def _item(how: str, convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def item(x: Any) -> Any:
        if isinstance(x, Tensor):
            if convert in (int, bool):
                require_float32(x.dtype)
            number, rest = x.numbers(how).item(), x.memory.rest
            x = number if rest is None else number + Tensor.of(x.viewing(rest), "float32").numbers(how).item()
        return _number(convert(_number(x)))

    return item


def _get(container: Any, at: Any) -> Any:
    if not isinstance(container, list | tuple | dict):
        raise NoRule(f"on a {type(container).__name__}")
    if not isinstance(container, dict) and not -len(container) <= at < len(container):
        raise GraphError(f"a list of {len(container)} has no item {at}")
    return container[key(at)]


def _changing(change: Callable[..., Any]) -> Callable[..., Any]:
    def rule(container: Any, *args: Any) -> Any:
        if isinstance(container, SavedList | SavedDict):
            refuse(
                "changes a list or a dict that it keeps from one call to the next",
                "An export's state is made of tensors. In the module's source, keep it in one.",
            )
        change(container, *args)
        return container

    return rule


def _add(a: Any, b: Any) -> Any:
    if isinstance(a, str | Unknown) and isinstance(b, str | Unknown):
        return Unknown("".join(getattr(part, "text", part) for part in (a, b))[:_LONGEST_MESSAGE])
    return [*a, *b] if isinstance(a, list) and isinstance(b, list) else _arithmetic(operator.add)(a, b)


def _slice(items: list[Any], start: int | None = None, end: int | None = None, step: int = 1) -> list[Any]:
    if not isinstance(items, list) or step < 1:
        raise NoRule("backwards, or on other than a list")
    return items[start:end:step]


def _extreme(choose: Callable[..., Any]) -> Callable[..., Any]:
    def rule(*args: Any) -> Any:
        numbers = list(map(_number, args[0] if len(args) == 1 else args))
        return float(choose(numbers)) if float in map(type, numbers) else choose(numbers)

    return rule


def _raise(message: Any = None, cls: str | None = None) -> Any:
    text = getattr(message, "text", message)
    raise GraphError(
        f"it raises {text!r:.{_LONGEST_MESSAGE}}" if isinstance(text, str) else "it raises an error"
    )


def _nothing(*args: Any, **kwargs: Any) -> None:
    """Stands for printing, on which no action depends."""


def _contains(items: Any, x: Any) -> bool:
    if not isinstance(items, list | dict):
        raise NoRule(f"on a {type(items).__name__}")
    return _comparable(x) in _comparable(list(items))


def _length(x: Any) -> int:
    return x.shape[0] if isinstance(x, Tensor) else len(x)


ON_PLAIN: dict[str, Callable[..., Any]] = {
    **{name: _arithmetic(getattr(operator, name)) for name in ("sub", "mul", "neg", "abs")},
    **{name: _arithmetic(getattr(operator, name)) for name in ("lt", "le", "gt", "ge")},
    **{name: _arithmetic(getattr(operator, name)) for name in ("__and__", "__or__", "__xor__")},
    **{name: _arithmetic(getattr(math, name)) for name in ("sqrt", "exp", "log", "floor", "ceil", "pow")},
    **{name: _arithmetic(getattr(math, name)) for name in ("sin", "cos", "tanh")},
    # Unlike Python, torch rounds the quotient of floats first.
    "floordiv": _arithmetic(lambda a, b: a // b if type(a) is type(b) is int else (a / b) // 1),
    "add": _add,
    "add_": _changing(list.extend),
    "div": _arithmetic(operator.truediv),
    "remainder": _arithmetic(operator.mod),
    "eq": lambda a, b: _comparable(a) == _comparable(b),
    "ne": lambda a, b: _comparable(a) != _comparable(b),
    "slice": _slice,
    "any": lambda items: any(map(_number, items)),
    "all": lambda items: all(map(_number, items)),
}
"""Calls of `torch` on plain values. With a tensor among the arguments, they are torch's functions."""

CALLS: dict[str, Callable[..., Any]] = {
    "getitem": _get,
    "int": _item("int", int),
    "float": _item("float", float),
    "bool": _item("bool", bool),
    "torch.item": _item("item", lambda x: x),
    "str": lambda x: Unknown("{}"),
    "print": _nothing,
    "torch.warn": _nothing,
    "torch.format": lambda text, *fillings: Unknown(text),
    "ops.prim.RaiseException": _raise,
    "ops.prim.unchecked_unwrap_optional": lambda x: x,
    "torch._unwrap_optional": lambda x: _raise("a value is None") if x is None else x,
    "torch.__is__": _is,
    "torch.__isnot__": lambda a, b: not _is(a, b),
    "torch.__not__": lambda x: not truth(x),
    "torch.__contains__": _contains,
    "torch.len": _length,
    "torch.__range_length": lambda start, stop, step: len(range(start, stop, step)),
    "torch.__derive_index": _arithmetic(lambda index, start, step: start + index * step),
    "torch.list": lambda items: _slice(items),
    "torch.append": _changing(list.append),
    "torch.extend": _changing(list.extend),
    "torch._set_item": _changing(lambda items, at, x: operator.setitem(items, key(at), x)),
    "ops.prim.min": _extreme(min),
    "ops.prim.max": _extreme(max),
    "ops.prim.dtype": lambda x: DType[x.dtype].value,
    "ops.prim.layout": lambda x: 0,
    "ops.prim.device": lambda x: CPU,
    "ops.prim.is_cuda": lambda x: False,
    "ops.prim.is_nested": lambda x: False,
    "ops.prim.type": lambda device: device.type,
    "torch.device": lambda name: Device(name.partition(":")[0]),
    "torch.is_grad_enabled": lambda: False,
    "torch.is_autocast_enabled": lambda: False,
    "torch.set_grad_enabled": lambda enabled: None,
}
