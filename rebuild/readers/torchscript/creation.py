"""The calls that make a tensor, copy it or convert it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from rebuild import limits
from rebuild.compose import activations
from rebuild.errors import NoRule
from rebuild.graph.values import constant
from rebuild.readers.torchscript.saved import CPU, Device
from rebuild.readers.torchscript.tensors import Tensor, exactly, kind, named_type, type_of, value_of

_CONTIGUOUS, _PRESERVED = 0, 1
"""torch's numbers for the two plain memory formats."""


def _type(
    default: str, *, dtype: int | None = None, layout: int | None = None, device: Device | None = None,
    pin_memory: bool | None = None, requires_grad: bool = False, memory_format: int | None = None,
) -> str:  # fmt: skip
    """The type of a new tensor. Where it lies, and whether it has a gradient, changes none of its numbers."""
    if layout not in (None, 0) or memory_format not in (None, _CONTIGUOUS, _PRESERVED):
        raise NoRule("with a layout or a memory format that is not the plain one")
    return named_type(dtype, default)


def _filled(shape: Any, fill: Any, dtype: str, is_contiguous: bool = True) -> Tensor:
    return Tensor.of(value_of(fill, dtype).broadcast(*shape), dtype, is_contiguous)


def _full(size: list[int], fill: Any, **options: Any) -> Tensor:
    return _filled(size, fill, _type(type_of(fill), **options))


def _full_like(x: Tensor, fill: Any, **options: Any) -> Tensor:
    return _filled(x.shape, fill, _type(x.dtype, **options), x.is_contiguous)


def _new_full(x: Tensor, size: list[int], fill: Any, **options: Any) -> Tensor:
    return _filled(size, fill, _type(x.dtype, **options))


def _tensor(data: Any, **options: Any) -> Tensor:
    # A level at a time, since a few lists that hold each other can stand for any number of elements.
    level = [data]
    while any(isinstance(item, list) for item in level):
        limits.spend(opcodes=sum(map(len, level)))
        level = [part for item in level for part in item]
    dtype = _type(max(map(type_of, level), key=kind), **options)
    if any(isinstance(item, Tensor) for item in level):
        raise NoRule("of tensors")
    return _from_array(np.array(data), dtype)


def _from_array(array: Any, dtype: str) -> Tensor:
    value = constant(array) if kind(dtype) == 2 else exactly(array, dtype)
    tensor = Tensor.of(value, dtype, is_contiguous=True)
    if dtype == "float64":
        tensor.memory.rest = constant(np.nan_to_num(array - value.array, posinf=0, neginf=0))
    return tensor


def _arange(*ends: Any, **options: Any) -> Tensor:
    start, end, step = (0, *ends, 1) if len(ends) == 1 else (*ends, 1) if len(ends) == 2 else ends
    dtype = _type(max(map(type_of, ends), key=kind), **options)
    if any(isinstance(x, Tensor) or kind(type_of(x)) > kind(dtype) for x in ends):
        raise NoRule("with ends of a wider type than its own")
    limits.spend(elements=max(count := int(np.ceil((end - start) / step)), 0))
    return _from_array(start + np.arange(count) * step, dtype)


def _to(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Its first arguments are a device, a type, both, or another tensor."""
    given = list(args)
    if given and (given[0] is None or isinstance(given[0], Device)):
        kwargs["device"] = given.pop(0)
    if given and type(given[0]) is not bool:
        first = given.pop(0)
        x, kwargs["dtype"] = (_converted(x, first.dtype), None) if isinstance(first, Tensor) else (x, first)
    kwargs |= zip(("non_blocking", "copy", "memory_format")[: len(given)], given, strict=True)
    kwargs.pop("non_blocking", None)
    must_copy = kwargs.pop("copy", False)
    if must_copy and not any(type(it) in (int, Device, Tensor) for it in (*args, *kwargs.values())):
        raise NoRule("to copy, with neither a type nor a device, where torch picks any type")
    x = _converted(x, _type(x.dtype, **kwargs))
    if must_copy:
        return _clone(x)
    may_copy = kwargs.get("device") not in (None, CPU) or kwargs.get("memory_format") == _CONTIGUOUS
    return x.view_or_copy(activations.identity) if may_copy else x


def _converted(x: Tensor, dtype: str) -> Tensor:
    return x if dtype == x.dtype else Tensor.of(value_of(x, dtype), dtype)


def _as_tensor(data: Any, *, dtype: int | None = None, device: Device | None = None) -> Tensor:
    return (_to if isinstance(data, Tensor) else _tensor)(data, dtype=dtype, device=device)


def _clone(x: Tensor, *, memory_format: int | None = None) -> Tensor:
    copy = Tensor.of(x.read(), _type(x.dtype, memory_format=memory_format), x.is_contiguous)
    copy.memory.rest = x.memory.rest and x.viewing(x.memory.rest)
    return copy


def _contiguous(x: Tensor, *, memory_format: int = _CONTIGUOUS) -> Tensor:
    _type(x.dtype, memory_format=memory_format)
    return x if x.is_contiguous else x.view_or_copy(activations.identity)


def _copy(x: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    return x.write(value_of(source, x.dtype), [source])


def _with(rule: Callable[..., Tensor], fill: float, *args: Any, **options: Any) -> Tensor:
    return rule(*args, fill, **options)


CALLS: dict[str, Callable[..., Any]] = {
    **{
        form.format(name): functools.partial(_with, rule, fill)
        for form, rule in (("{}", _full), ("{}_like", _full_like), ("new_{}", _new_full))
        for name, fill in (("zeros", 0.0), ("ones", 1.0))
    },
    "full": _full,
    "full_like": _full_like,
    "new_full": _new_full,
    "scalar_tensor": lambda x, **options: _filled((), x, _type("float32", **options)),
    "_from_number": lambda x: _tensor(x, dtype=7 if type(x) is float else None),
    "tensor": _tensor,
    "as_tensor": _as_tensor,
    "arange": _arange,
    "to": _to,
    "type_as": lambda x, other: _converted(x, other.dtype),
    **dict.fromkeys(
        ("detach", "detach_", "alias", "cpu", "lift_fresh", "resolve_conj", "resolve_neg"), lambda x: x
    ),
    "clone": _clone,
    "contiguous": _contiguous,
    "copy_": _copy,
    "fill_": lambda x, fill: _copy(x, fill),
    "zero_": lambda x: _copy(x, 0),
}
