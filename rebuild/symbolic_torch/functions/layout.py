"""The functions that move elements about: views, joins and indexing."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rebuild import limits
from rebuild.compose import indexing
from rebuild.errors import GraphError, NoRule
from rebuild.graph.values import Value, concat, gather, one_hot, where
from rebuild.symbolic_torch.aten.layout import RULES, are_stored, fitted, picked
from rebuild.symbolic_torch.functions.pointwise import in_place
from rebuild.symbolic_torch.tensors import Function, Tensor, promoted, value_of


def _view(input: Tensor, size: Sequence[int]) -> Tensor:
    shape = tuple(size)  # The code may change its list later.
    return input.view(lambda value: value.reshape(*shape))


def _reshape(input: Tensor, shape: Sequence[int]) -> Tensor:
    view = _view(input, shape)
    return view if input.is_contiguous or view is input else input.view_or_copy(lambda _: view.read())


def _flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    return _reshape(
        input, (*input.shape[: input.axis(start_dim)], -1, *input.shape[input.axis(end_dim) + 1 :])
    )


def _unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    return _view(input, (*input.shape[: input.axis(dim)], *sizes, *input.shape[input.axis(dim) + 1 :]))


def _squeeze(input: Tensor, dim: Any = None) -> Tensor:
    axes = range(input.rank) if dim is None else input.axes(dim)
    return _view(input, [size for axis, size in enumerate(input.shape) if size > 1 or axis not in axes])


def _unsqueeze(input: Tensor, dim: int) -> Tensor:
    axis = input.axis(dim, extra=1)
    return _view(input, (*input.shape[:axis], 1, *input.shape[axis:]))


def _permute(input: Tensor, dims: Sequence[int]) -> Tensor:
    axes = input.axes(dims)
    moved = [axis for axis in axes if input.shape[axis] > 1]
    return input.view(lambda value: value.transpose(*axes), moved == sorted(moved))


def _transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    first, second = input.axes([dim0, dim1])
    return _permute(input, [{first: second, second: first}.get(axis, axis) for axis in range(input.rank)])


def _movedim(input: Tensor, source: Any, destination: Any) -> Tensor:
    moved = dict(zip(input.axes(destination), input.axes(source), strict=True))
    others = (axis for axis in range(input.rank) if axis not in moved.values())
    return _permute(input, [moved[axis] if axis in moved else next(others) for axis in range(input.rank)])


def _expand(input: Tensor, size: Sequence[int], *, implicit: bool = False) -> Tensor:
    shape = tuple(size)
    return input.view(lambda value: RULES["expand"](value, shape), stays_contiguous=False)


def _broadcast(tensors: Sequence[Tensor]) -> list[Tensor]:
    shape = functools.reduce(np.broadcast_shapes, (x.shape for x in tensors))
    return [_expand(x, shape) for x in tensors]


def _slice(
    input: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    axis = input.axis(dim)
    taken = range(input.shape[axis])[start:end:step]
    if not taken or step < 1:
        cause = f"to leave nothing of a tensor of shape {list(input.shape)}"
        # torch allows it. Only along the batch does it show that the code takes none.
        if axis == 0:
            raise GraphError(f"it is used {cause}")
        raise NoRule(f"{cause}, as after a wrong --obs-shape")
    if step > 1:
        return input.view(lambda value: gather(value, np.asarray(taken), axis), stays_contiguous=False)
    stays_contiguous = math.prod(input.shape[:axis]) == 1
    return input.view(lambda value: value.slice(taken.start, taken.stop, axis), stays_contiguous)


def _narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    size = input.shape[input.axis(dim)]
    start += size if start < 0 else 0
    if start < 0 or length < 1 or start + length > size:
        raise GraphError(f"it reaches outside a tensor of shape {list(input.shape)}")
    return _slice(input, dim, start, start + length)


def _split(input: Tensor, split_size: int | Sequence[int], dim: int = 0) -> list[Tensor]:
    whole, sizes = input.shape[input.axis(dim)], split_size
    limits.spend(nodes=len(sizes) if isinstance(sizes, Sequence) else whole // max(sizes, 1))
    if not isinstance(sizes, Sequence):
        sizes = [min(sizes, whole - start) for start in range(0, whole, sizes)]
    if sum(sizes) != whole:
        raise GraphError(f"parts of {sum(sizes)} in all do not make up {whole}")
    ends = itertools.accumulate(sizes)
    return [_narrow(input, dim, end - size, size) for size, end in zip(sizes, ends, strict=True)]


def _chunk(input: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
    return _split(input, -(-input.shape[input.axis(dim)] // chunks), dim)


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return Tensor.of(concat([x.read() for x in tensors], tensors[0].axis(dim)), promoted(*tensors))


def _repeat(input: Tensor, repeats: Sequence[int]) -> Tensor:
    value = input.read().with_rank(len(repeats))
    for axis, count in zip(range(value.rank), repeats, strict=True):
        before, (size, *after) = value.shape[:axis], value.shape[axis:]
        rows = value.reshape(math.prod(before), 1, -1)
        value = rows.broadcast(rows.shape[0], count, rows.shape[2]).reshape(*before, size * count, *after)
    return Tensor.of(value, input.dtype)


def _repeat_interleave(
    input: Tensor, repeats: int, dim: int | None = None, *, output_size: Any = None
) -> Tensor:
    if type(repeats) is not int:
        raise NoRule("with a tensor of counts")
    x, axis = (_flatten(input), 0) if dim is None else (input, input.axis(dim))
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    copies = x.read().reshape(*before, 1, *after).broadcast(*before, repeats, *after)
    return Tensor.of(copies.reshape(*before[:-1], -1, *after), input.dtype)


def _triangle(is_lower: bool, input: Tensor, diagonal: int = 0) -> Tensor:
    rows, columns = input.shape[-2:]
    kept = np.tri(rows, columns, diagonal, bool) if is_lower else ~np.tri(rows, columns, diagonal - 1, bool)
    return Tensor.of(where(kept, input.read(), 0.0), input.dtype)


def _roll(input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] = ()) -> Tensor:
    axes = input.axes(dims)
    value = input.read() if axes else input.read().flatten()
    for shift, axis in zip(shifts if isinstance(shifts, Sequence) else [shifts], axes or [0], strict=True):
        size = value.shape[axis]
        if cut := -shift % size:
            value = concat([value.slice(cut, size, axis), value.slice(0, cut, axis)], axis)
    return Tensor.of(value.reshape(*input.shape), input.dtype)


def _flip(input: Tensor, dims: Sequence[int]) -> Tensor:
    value = input.read()
    for axis in input.axes(dims):
        value = indexing.take(value, np.arange(input.shape[axis])[::-1], axis)
    return Tensor.of(value, input.dtype)


def _pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    return Tensor.of(RULES["pad"](input.read(), pad, mode, value_of(value or 0, input.dtype)), input.dtype)


def _as_indices(indices: Sequence[Tensor | None]) -> list[Value | None]:
    masks = ("bool", "uint8")
    return [None if x is None else x.read().cast("bool" if x.dtype in masks else "float32") for x in indices]


def _index_put(input: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Tensor:
    key, new = _as_indices(indices), value_of(values, input.dtype)
    if accumulate and "float" not in input.dtype:
        raise NoRule(f"to accumulate in {input.dtype}")
    if accumulate or not are_stored(key):
        grid = np.broadcast_shapes(*(index.shape for index in key if index and index.dtype != "bool"))
        if not accumulate and new.size > 1 and sum(size > 1 for size in grid) > 1:
            raise NoRule(
                "with a grid of computed indices, where torch leaves open which of two equal ones wins"
            )
        return input.write(RULES["index_put"](input.read(), key, new, accumulate), [values, *indices])
    places = picked(input.places(), key)
    return input.write(fitted(new, places.shape), [values], places) if places.size else input


def _index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    return Tensor.of(
        RULES["index_select"](input.read(), input.axis(dim), index.read().flatten()), input.dtype
    )


def _gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    return Tensor.of(
        RULES["gather"](input.read(), input.axis(dim), index.read()).reshape(*index.shape), input.dtype
    )


def _scatter(
    input: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None, reduce: str | None = None
) -> Tensor:
    source = value if src is None else src
    if reduce is not None:
        return _scatter_reduce(input, dim, index, source, reduce)
    return Tensor.of(
        RULES["scatter"](input.read(), input.axis(dim), index.read(), value_of(source, input.dtype)),
        input.dtype,
    )


def _scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Any, reduce: str, *, include_self: bool = True
) -> Tensor:
    if "float" not in input.dtype:
        raise NoRule(f"to reduce in {input.dtype}")
    result = RULES["scatter_reduce"](
        input.read(), input.axis(dim), index.read(), value_of(src), reduce, include_self
    )
    return Tensor.of(result, input.dtype)


_SCATTERS: dict[str, Function] = {
    "scatter": _scatter,
    "scatter_add": lambda input, dim, index, src: _scatter_reduce(input, dim, index, src, "sum"),
    "scatter_reduce": _scatter_reduce,
}


def _embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The last three arguments concern only gradients."""
    return Tensor.of(RULES["embedding"](weight.read(), indices.read()), weight.dtype)


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 1:
        raise NoRule("without the number of classes")
    return Tensor.of(one_hot(input.read().cast("int64"), num_classes), "int64")


FUNCTIONS: dict[str, Function] = {
    **_SCATTERS,
    **{f"{name}_": functools.partial(in_place, scatter) for name, scatter in _SCATTERS.items()},
    "size": lambda input, dim=None: list(input.shape) if dim is None else input.shape[input.axis(dim)],
    "dim": lambda input: input.rank,
    "numel": lambda input: math.prod(input.shape),
    "is_floating_point": lambda input: "float" in input.dtype,
    "view": _view,
    "view_as": lambda input, other: _view(input, other.shape),
    "reshape": _reshape,
    "reshape_as": lambda input, other: _reshape(input, other.shape),
    "flatten": _flatten,
    "unflatten": _unflatten,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "permute": _permute,
    "transpose": _transpose,
    **dict.fromkeys(("movedim", "moveaxis"), _movedim),
    **dict.fromkeys(("t", "numpy_T"), lambda input: _permute(input, range(input.rank)[::-1])),
    "mT": lambda input: _transpose(input, -2, -1),
    "expand": _expand,
    "expand_as": lambda input, other: _expand(input, other.shape),
    "broadcast_tensors": _broadcast,
    "slice": _slice,
    "narrow": _narrow,
    "select": lambda input, dim, index: _squeeze(_narrow(input, dim, index, 1), dim),
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    **dict.fromkeys(("chunk", "unsafe_chunk"), _chunk),
    "unbind": lambda input, dim=0: [_squeeze(part, dim) for part in _split(input, 1, dim)],
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    "hstack": lambda tensors: _cat(
        [_view(x, x.shape or (1,)) for x in tensors], 1 if tensors[0].rank > 1 else 0
    ),
    "stack": lambda tensors, dim=0: _cat([_unsqueeze(x, dim) for x in tensors], dim),
    "repeat": _repeat,
    "tile": lambda input, dims: _repeat(input, [1] * (input.rank - len(dims)) + list(dims)),
    "repeat_interleave": _repeat_interleave,
    "tril": functools.partial(_triangle, True),
    "triu": functools.partial(_triangle, False),
    "roll": _roll,
    "flip": _flip,
    "pad": _pad,
    **{
        f"{kind}_pad{axes}d": lambda input, padding, mode=mode: _pad(input, padding, mode)
        for kind, mode in (("reflection", "reflect"), ("replication", "replicate"))
        for axes in (1, 2)
    },
    "constant_pad_nd": lambda input, pad, value=0: _pad(input, pad, "constant", value),
    "index": lambda input, indices: Tensor.of(
        RULES["index"](input.read(), _as_indices(indices)), input.dtype
    ),
    "index_put_": _index_put,
    "index_select": _index_select,
    "gather": _gather,
    "embedding": _embedding,
    "one_hot": _one_hot,
}
