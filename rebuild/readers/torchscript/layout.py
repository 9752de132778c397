"""The calls that move elements about: views, joins and indexing."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rebuild import limits
from rebuild.compose import aten, indexing
from rebuild.compose.arithmetic import choose, less
from rebuild.errors import GraphError, NoRule
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, concat, gather, one_hot
from rebuild.readers.torchscript.tensors import Tensor, promoted, value_of


def _view(x: Tensor, shape: Sequence[int]) -> Tensor:
    sizes = tuple(shape)  # The code may change its list later.
    return x.view(lambda value: value.reshape(*sizes))


def _reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    view = _view(x, shape)
    return view if x.is_contiguous or view is x else x.view_or_copy(lambda _: view.read())


def _flatten(x: Tensor, start: int = 0, end: int = -1) -> Tensor:
    return _reshape(x, (*x.shape[: x.axis(start)], -1, *x.shape[x.axis(end) + 1 :]))


def _unflatten(x: Tensor, dim: int, sizes: list[int]) -> Tensor:
    return _view(x, (*x.shape[: x.axis(dim)], *sizes, *x.shape[x.axis(dim) + 1 :]))


def _squeeze(x: Tensor, dim: Any = None) -> Tensor:
    axes = set(range(x.rank) if dim is None else map(x.axis, dim if isinstance(dim, list) else [dim]))
    return _view(x, [size for axis, size in enumerate(x.shape) if size > 1 or axis not in axes])


def _unsqueeze(x: Tensor, dim: int) -> Tensor:
    axis = x.axis(dim, extra=1)
    return _view(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def _permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    axes = [x.axis(dim) for dim in dims]
    moved = [axis for axis in axes if x.shape[axis] > 1]
    return x.view(lambda value: value.transpose(*axes), moved == sorted(moved))


def _transpose(x: Tensor, first: int, second: int) -> Tensor:
    swap = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return _permute(x, [swap.get(axis, axis) for axis in range(x.rank)])


def _expand(x: Tensor, sizes: Sequence[int], *, implicit: bool = False) -> Tensor:
    shape = tuple(sizes)
    return x.view(lambda value: aten.RULES["expand"](value, shape), stays_contiguous=False)


def _broadcast(tensors: list[Tensor]) -> list[Tensor]:
    shape = functools.reduce(np.broadcast_shapes, (x.shape for x in tensors))
    return [_expand(x, shape) for x in tensors]


def _slice(
    x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    axis = x.axis(dim)
    taken = range(x.shape[axis])[start:end:step]
    if not taken or step < 1:
        cause = f"to leave nothing of a tensor of shape {list(x.shape)}"
        # torch allows it. Only along the batch does it show that the code takes none.
        raise (
            GraphError(f"it is used {cause}")
            if axis == 0
            else NoRule(f"{cause}, as after a wrong --obs-shape")
        )
    if step > 1:
        return x.view(lambda value: gather(value, np.asarray(taken), axis), stays_contiguous=False)
    return x.view(lambda value: value.slice(taken.start, taken.stop, axis), math.prod(x.shape[:axis]) == 1)


def _narrow(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    size = x.shape[x.axis(dim)]
    start += size if start < 0 else 0
    if start < 0 or length < 1 or start + length > size:
        raise GraphError(f"it reaches outside a tensor of shape {list(x.shape)}")
    return _slice(x, dim, start, start + length)


def _select(x: Tensor, dim: int, index: int) -> Tensor:
    return _squeeze(_narrow(x, dim, index, 1), dim)


def _split(x: Tensor, sizes: int | list[int], dim: int = 0) -> list[Tensor]:
    whole = x.shape[x.axis(dim)]
    limits.spend(nodes=len(sizes) if isinstance(sizes, list) else whole // max(sizes, 1))
    if not isinstance(sizes, list):
        sizes = [min(sizes, whole - start) for start in range(0, whole, sizes)]
    if sum(sizes) != whole:
        raise GraphError(f"parts of {sum(sizes)} in all do not make up {whole}")
    ends = itertools.accumulate(sizes)
    return [_narrow(x, dim, end - size, size) for size, end in zip(sizes, ends, strict=True)]


def _cat(parts: list[Tensor], dim: int = 0) -> Tensor:
    axis, dtype = parts[0].axis(dim), promoted(*parts)
    return Tensor.of(concat([part.read() for part in parts], axis), dtype)


def _repeat(x: Tensor, counts: list[int]) -> Tensor:
    value = x.read().with_rank(len(counts))
    for axis, count in zip(range(value.rank), counts, strict=True):
        before, (size, *after) = value.shape[:axis], value.shape[axis:]
        rows = value.reshape(math.prod(before), 1, -1)
        value = rows.broadcast(rows.shape[0], count, rows.shape[2]).reshape(*before, size * count, *after)
    return Tensor.of(value, x.dtype)


def _roll(x: Tensor, shifts: list[int], dims: Sequence[int] = ()) -> Tensor:
    value = x.read() if dims else x.read().flatten()
    for shift, axis in zip(shifts, [x.axis(dim) for dim in dims] or [0], strict=True):
        if cut := -shift % (size := value.shape[axis]):
            value = concat([value.slice(cut, size, axis), value.slice(0, cut, axis)], axis)
    return Tensor.of(value.reshape(*x.shape), x.dtype)


def _flip(x: Tensor, dims: list[int]) -> Tensor:
    value = x.read()
    for axis in map(x.axis, dims):
        value = indexing.take(value, np.arange(x.shape[axis])[::-1], axis)
    return Tensor.of(value, x.dtype)


def _pad(x: Tensor, widths: list[int], mode: str = "constant", value: float | None = None) -> Tensor:
    if mode == "constant":
        return Tensor.of(
            aten.RULES["constant_pad_nd"](x.read(), widths, value_of(value or 0, x.dtype)), x.dtype
        )
    how: Any = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}[mode]
    padded = x.read()
    for back, pair in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        limits.spend(elements=sum(map(abs, pair)))
        padded = indexing.take(padded, np.pad(np.arange(x.shape[-back]), pair, how), x.rank - back)
    return Tensor.of(padded, x.dtype)


def _is_mask(index: Tensor) -> bool:
    return index.dtype in ("bool", "uint8")


def _indexed(array: Array, indices: list[Tensor | None]) -> Array:
    """NumPy indexes as torch does."""
    key: list[Any] = []
    for index in indices:
        if index is None:
            key.append(slice(None))
        else:
            numbers = index.numbers("indexing")
            if _is_mask(index) and index.shape != array.shape[len(key) : len(key) + index.rank]:
                raise GraphError(f"a mask of shape {list(index.shape)} does not fit {list(array.shape)}")
            key += np.nonzero(numbers) if _is_mask(index) else [numbers]
    whole = [size for size, it in itertools.zip_longest(array.shape, key) if not isinstance(it, np.ndarray)]
    picked = np.broadcast_shapes(*(it.shape for it in key if isinstance(it, np.ndarray)))
    limits.spend(elements=array.size + math.prod(picked) * math.prod(whole))
    if 0 in picked:
        raise NoRule("to select nothing")
    try:
        return np.asarray(array[tuple(key)])
    except IndexError as error:
        raise GraphError(str(error)) from None


def _computed_index(indices: list[Tensor | None]) -> Tensor | None:
    """The last index, if it alone is given and it depends on the observation."""
    *whole, last = indices
    return last if last and not any(whole) and last.read().array is None else None


def _index(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    if (index := _computed_index(indices)) is None:
        return Tensor.of(indexing.moved([x.read()], lambda numbers: _indexed(numbers[0], indices)), x.dtype)
    if _is_mask(index):
        raise NoRule("with a mask, so that the result's shape depends on the data")
    at, axis = index.read(), x.axis(len(indices) - 1)
    return _take(x, axis, choose(less(at, 0.0), at + float(x.shape[axis]), at))


def _take(x: Tensor, axis: int, at: Value) -> Tensor:
    if at.array is not None and not 0 <= at.array.min() <= at.array.max() < x.shape[axis]:
        raise GraphError(f"an index lies outside a tensor of shape {list(x.shape)}")
    return Tensor.of(gather(x.read(), at.cast("int64"), axis), x.dtype)


def _index_put(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    if accumulate:
        raise NoRule("with accumulate=True")
    new = value_of(values, x.dtype)
    if (mask := _computed_index(indices)) is None:
        places = _indexed(x.places(), indices)
        # torch drops the leading axes of size one that the values have too many.
        return x.write(new.reshape(*new.shape[max(new.rank - places.ndim, 0) :]), [values], places)
    first = len(indices) - 1
    if not _is_mask(mask) or new.size != 1 or mask.shape != x.shape[first : first + mask.rank]:
        raise NoRule("with computed indices, other than a mask that sets one number")
    picks = mask.read().reshape(*mask.shape, *(1,) * (x.rank - first - mask.rank))
    return x.write(choose(picks, new.reshape(), x.read()), [values, mask])


def _gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    axis, value = x.axis(dim), x.read()
    if index.read().array is None:
        return Tensor.of(indexing.take_along(value, index.read(), axis), x.dtype)
    grid: list[Any] = list(np.indices(index.shape, sparse=True))
    grid[axis] = index.numbers("gather")
    limits.spend(elements=value.size)
    return Tensor.of(indexing.moved([value], lambda numbers: numbers[0][tuple(grid)]), x.dtype)


def _embedding(
    table: Tensor, at: Tensor, padding: int = -1, scales: bool = False, sparse: bool = False
) -> Any:
    """The last three concern only gradients."""
    return _take(table, 0, at.read())


def _one_hot(x: Tensor, classes: int = -1) -> Tensor:
    if classes < 1:
        raise NoRule("without the number of classes")
    return Tensor.of(one_hot(x.read().cast("int64"), classes), "int64")


CALLS: dict[str, Callable[..., Any]] = {
    "view": _view,
    "view_as": lambda x, other: _view(x, other.shape),
    "reshape": _reshape,
    "reshape_as": lambda x, other: _reshape(x, other.shape),
    "flatten": _flatten,
    "unflatten": _unflatten,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "permute": _permute,
    "transpose": _transpose,
    **dict.fromkeys(("t", "numpy_T"), lambda x: _permute(x, range(x.rank)[::-1])),
    "mT": lambda x: _transpose(x, -2, -1),
    "expand": _expand,
    "expand_as": lambda x, other: _expand(x, other.shape),
    "broadcast_tensors": _broadcast,
    "slice": _slice,
    "narrow": _narrow,
    "select": _select,
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    **dict.fromkeys(
        ("chunk", "unsafe_chunk"), lambda x, count, dim=0: _split(x, -(-x.shape[x.axis(dim)] // count), dim)
    ),
    "unbind": lambda x, dim=0: [_squeeze(part, dim) for part in _split(x, 1, dim)],
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    "hstack": lambda parts: _cat(parts, min(parts[0].rank - 1, 1)),
    "stack": lambda parts, dim=0: _cat([_unsqueeze(part, dim) for part in parts], dim),
    "repeat": _repeat,
    "roll": _roll,
    "flip": _flip,
    "pad": _pad,
    "constant_pad_nd": lambda x, widths, value=0: _pad(x, widths, "constant", value),
    "index": _index,
    "index_put_": _index_put,
    "index_select": lambda x, dim, index: _take(x, x.axis(dim), index.read().reshape(-1)),
    "gather": _gather,
    "embedding": _embedding,
    "one_hot": _one_hot,
}
