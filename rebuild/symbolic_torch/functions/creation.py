"""The functions that make a tensor, copy it or convert it."""

from functools import partial
from typing import Any

import numpy as np

from rebuild import limits
from rebuild.compose import activations
from rebuild.errors import NoRule
from rebuild.graph.values import constant
from rebuild.symbolic_torch import tensors
from rebuild.symbolic_torch.tensors import (
    CPU,
    Device,
    Function,
    Tensor,
    category,
    converted,
    type_of,
    value_of,
)

_CONTIGUOUS, _PRESERVED = 0, 1
"""torch's numbers for the two plain memory formats."""


def _type(
    default: str, *, dtype: int | None = None, layout: int | None = None, device: Device | None = None,
    pin_memory: bool | None = None, requires_grad: bool = False, memory_format: int | None = None,
) -> str:  # fmt: skip
    """The type of a new tensor. Where it lies, and whether it has a gradient, changes none of its numbers."""
    if layout not in (None, 0) or memory_format not in (None, _CONTIGUOUS, _PRESERVED):
        raise NoRule("with a layout or a memory format that is not the plain one")
    return tensors.named_type(dtype, default)


def _filled(shape: Any, fill: Any, dtype: str, is_contiguous: bool = True) -> Tensor:
    return Tensor.of(value_of(fill, dtype).broadcast(*shape), dtype, is_contiguous)


def _full(size: list[int], fill_value: Any, **options: Any) -> Tensor:
    return _filled(size, fill_value, _type(type_of(fill_value), **options))


def _full_like(input: Tensor, fill_value: Any, **options: Any) -> Tensor:
    return _filled(input.shape, fill_value, _type(input.dtype, **options), input.is_contiguous)


def _new_full(input: Tensor, size: list[int], fill_value: Any, **options: Any) -> Tensor:
    return _filled(size, fill_value, _type(input.dtype, **options))


def _tensor(data: Any, **options: Any) -> Tensor:
    # A level at a time, since a few lists that hold each other can stand for any number of elements.
    level = [data]
    while any(isinstance(item, list | tuple) for item in level):
        limits.spend(opcodes=sum(map(len, level)))
        level = [part for item in level for part in item]
    dtype = _type(max(map(type_of, level), key=category), **options)
    if any(isinstance(item, Tensor) for item in level):
        raise NoRule("of tensors")
    return from_array(np.array(data), dtype)


def from_array(array: Any, dtype: str) -> Tensor:
    value = constant(array) if "float" in dtype else tensors.exactly(array, dtype)
    tensor = Tensor.of(value, dtype, is_contiguous=True)
    if dtype == "float64":
        tensor.memory.rest = constant(np.nan_to_num(array - value.array, posinf=0, neginf=0))
    return tensor


def _arange(start: Any = 0, end: Any = None, step: Any = 1, **options: Any) -> Tensor:
    start, end, step = ends = (0, start, step) if end is None else (start, end, step)
    dtype = _type(max(map(type_of, ends), key=category), **options)
    if any(isinstance(x, Tensor) or category(type_of(x)) > category(dtype) for x in ends):
        raise NoRule("with ends of a wider type than its own")
    limits.spend(elements=max(count := int(np.ceil((end - start) / step)), 0))
    return from_array(start + np.arange(count) * step, dtype)


def _linspace(start: float, end: float, steps: int, **options: Any) -> Tensor:
    if "float" not in (dtype := _type("float32", **options)):
        raise NoRule(f"in {dtype}")
    limits.spend(elements=abs(steps))
    return from_array(np.linspace(float(start), float(end), steps), dtype)


def _eye(n: int, m: int | None = None, **options: Any) -> Tensor:
    limits.spend(elements=abs(n * (m or n)))
    return from_array(np.eye(n, m), _type("float32", **options))


def _to(input: Tensor, *args: Any, **options: Any) -> Tensor:
    """The first arguments are a device, a type, both, or another tensor, whose type is meant."""
    given = list(args)
    if given and (given[0] is None or isinstance(given[0], Device | str)):
        options["device"] = given.pop(0)
    if given and type(given[0]) is not bool:
        options["other" if isinstance(given[0], Tensor) else "dtype"] = given[0]
        del given[0]
    if other := options.pop("other", None):
        options["dtype"] = tensors.DType[other.dtype]
    options |= zip(("non_blocking", "copy", "memory_format")[: len(given)], given, strict=True)
    options.pop("non_blocking", None)
    must_copy = options.pop("copy", False)
    if must_copy and not any(options.get(key) is not None for key in ("dtype", "device")):
        raise NoRule("to copy, with neither a type nor a device, where torch picks any type")
    x = converted(input, _type(input.dtype, **options))
    if must_copy:
        return _clone(x)
    may_copy = options.get("device") not in (None, CPU) or options.get("memory_format") == _CONTIGUOUS
    return x.view_or_copy(activations.identity) if may_copy else x


def _as_tensor(data: Any, dtype: int | None = None, device: Device | None = None) -> Tensor:
    return (_to if isinstance(data, Tensor) else _tensor)(data, dtype=dtype, device=device)


def _clone(input: Tensor, *, memory_format: int | None = None) -> Tensor:
    copy = Tensor.of(input.read(), _type(input.dtype, memory_format=memory_format), input.is_contiguous)
    copy.memory.rest = input.memory.rest and input.viewing(input.memory.rest)
    return copy


def _contiguous(input: Tensor, *, memory_format: int = _CONTIGUOUS) -> Tensor:
    _type(input.dtype, memory_format=memory_format)
    return input if input.is_contiguous else input.view_or_copy(activations.identity)


def _copy(input: Tensor, src: Any, non_blocking: bool = False) -> Tensor:
    return input.write(value_of(src, input.dtype), [src])


_KEEP_THE_TENSOR = "detach detach_ alias cpu lift_fresh resolve_conj resolve_neg"

FUNCTIONS: dict[str, Function] = {
    **{
        form.format(name): partial(function, fill_value=fill)
        for form, function in (("{}", _full), ("{}_like", _full_like), ("new_{}", _new_full))
        for name, fill in (("zeros", 0.0), ("ones", 1.0))
    },
    "full": _full,
    "full_like": _full_like,
    "new_full": _new_full,
    "scalar_tensor": lambda s, **options: _filled((), s, _type("float32", **options)),
    "tensor": _tensor,
    "as_tensor": _as_tensor,
    "arange": _arange,
    "eye": _eye,
    "linspace": _linspace,
    "to": _to,
    "type_as": lambda input, other: converted(input, other.dtype),
    **dict.fromkeys(_KEEP_THE_TENSOR.split(), lambda input: input),
    "clone": _clone,
    "contiguous": _contiguous,
    "copy_": _copy,
    "fill_": lambda input, value: _copy(input, value),
    "zero_": lambda input: _copy(input, 0),
}
