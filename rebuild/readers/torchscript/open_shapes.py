"""The shapes that torch's functions give, for every width of the observation at once.

A size that depends on the width is an array, with an entry for each of `WIDTHS`. A rule rules out only those
widths on which torch fails. A call without a rule rules out none, and nothing is known of its result.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rebuild import limits
from rebuild.errors import GraphError, NoRule, TooLarge
from rebuild.graph.ports import Array, Type
from rebuild.graph.values import Value
from rebuild.symbolic_torch import functions
from rebuild.symbolic_torch.functions import layers, pointwise
from rebuild.symbolic_torch.tensors import Tensor, promoted

WIDTHS = np.arange(1, 1 << 16)
_MOST_CHUNKS, _STEPS_PER_ARRAY = 64, 100

Size = Any
"""An int, or an array that holds one for each of `WIDTHS`."""


@dataclass(frozen=True, eq=False)
class Open:
    """A tensor whose shape depends on the width."""

    shape: tuple[Size, ...]
    dtype: str


class Opaque:
    """A value that depends on the width in a way that no rule follows."""


class Stop(Exception):
    """The path is followed no further, since at most one width is left or no more can be ruled out."""


Shaped = Tensor | Open


class Path:
    """The widths that take one path through the code, and have not failed on it so far."""

    def __init__(self, fits: Array, work: int, may_be_scalar: bool) -> None:
        self.fits = fits
        self.work = work
        """How many more steps may be taken. Code that needs more leaves its widths open."""
        self.may_be_scalar = may_be_scalar
        """Whether a width of 1 counts where it only broadcasts, as it does over any normaliser's statistics.
        A further argument may well be a gain or a phase, but a whole observation is not."""
        self.forks: list[Array] = []
        """The widths that have left for other paths."""

    def spend(self, arrays: int = 1, steps: int = 0) -> None:
        self.work -= arrays * _STEPS_PER_ARRAY + steps
        if self.work < 0:
            raise Stop

    def require(self, condition: Size) -> None:
        self.spend()
        self.fits = self.fits & condition
        # A width of 1 passes for a batch of one, as in `squeeze(0)`, so it is followed until it fails.
        if np.count_nonzero(self.fits) < 2 and not self.fits[0]:
            raise Stop

    def decide(self, condition: Size) -> bool:
        """The answer to a question about sizes. The widths that answer otherwise get a path of their own."""
        yes, no = self.fits & condition, self.fits & np.logical_not(condition)
        if yes.any() and no.any():
            self.forks.append(no)
            self.require(yes)
        return bool(yes.any())

    def size(self, size: Size) -> Size:
        """An int, if the widths that are left agree on it."""
        if np.ndim(size) == 0:
            return int(size)
        self.spend()
        left = size[self.fits]
        return int(left[0]) if (left == left[0]).all() else size

    def tensor(self, shape: Sequence[Size], dtype: str) -> Shaped:
        if len(shape) > limits.RANK + 1:
            raise Stop
        sizes = tuple(map(self.size, shape))
        is_known = all(isinstance(size, int) and size > 0 for size in sizes)
        return stand_in(sizes, dtype) if is_known else Open(sizes, dtype)

    def axis(self, dim: int, rank: int) -> int:
        if not rank:
            raise NoRule("on a tensor without axes")
        self.require(-rank <= operator.index(dim) < rank)
        return dim % rank


def stand_in(shape: Sequence[int], dtype: str) -> Tensor:
    return Tensor.of(Value(Type("float32", tuple(shape))), dtype, is_contiguous=True)


def _resized(path: Path, x: Shaped, axis: int, *sizes: Size) -> Shaped:
    return path.tensor((*x.shape[:axis], *sizes, *x.shape[axis + 1 :]), x.dtype)


def _smallest(x: Any) -> Any:
    """An argument that serves to ask torch's function for the type of its result."""
    if isinstance(x, Shaped):
        return stand_in((1,) * len(x.shape), x.dtype)
    return 1 if isinstance(x, np.ndarray) else x


def _broadcast(path: Path, shapes: Sequence[Sequence[Size]]) -> list[Size]:
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        whole = functools.reduce(lambda a, b: np.where(a == 1, b, a), sizes)
        for size in sizes:
            may_stretch = path.may_be_scalar or not np.ndim(size) or WIDTHS > 1
            path.require((size == whole) | ((size == 1) & may_stretch))
        result.append(whole)
    return result[::-1]


def _pointwise(name: str, path: Path, *args: Any, **keywords: Any) -> Shaped:
    shape = _broadcast(path, [x.shape for x in (*args, *keywords.values()) if isinstance(x, Shaped)])
    small = {key: _smallest(x) for key, x in keywords.items()}
    result = functions.call(functions.FUNCTIONS[name], list(map(_smallest, args)), small)
    return path.tensor(shape, result.dtype)


def _in_place(path: Path, input: Shaped, *args: Any, **keywords: Any) -> Shaped:
    """The operands are stretched to the shape of `input`, which stays."""
    shapes = [x.shape for x in (input, *args, *keywords.values()) if isinstance(x, Shaped)]
    for own, whole in zip(input.shape[::-1], _broadcast(path, shapes)[::-1], strict=False):
        path.require(own == whole)
    return input


def _expand_as(path: Path, input: Shaped, other: Shaped) -> Shaped:
    return path.tensor(_in_place(path, other, input).shape, input.dtype)


def _by_axes(name: str, path: Path, input: Shaped, *args: Any, **keywords: Any) -> Shaped:
    """A function that keeps, moves or drops whole axes of any size. A size of its own marks each open one."""
    known = {size for size in input.shape if isinstance(size, int)}
    free = (size for size in itertools.count(2) if size not in known)
    marks = [size if isinstance(size, int) and size else next(free) for size in input.shape]
    arguments = [stand_in(marks, input.dtype), *(_smallest(x) if isinstance(x, Open) else x for x in args)]
    try:
        result = functions.call(functions.FUNCTIONS[name], arguments, keywords)
    except GraphError as error:
        # These functions fail only for an axis that is missing, which it is for every width.
        path.require(isinstance(error, TooLarge))
        raise
    sizes = dict(zip(marks, input.shape, strict=True))
    return path.tensor([sizes.get(size, size) for size in result.shape], result.dtype)


def _squeeze(path: Path, input: Shaped, dim: int | None = None) -> Shaped:
    axes = range(len(input.shape)) if dim is None else [path.axis(dim, len(input.shape))]
    kept = [size for axis, size in enumerate(input.shape) if not (axis in axes and path.decide(size == 1))]
    return path.tensor(kept, input.dtype)


def _unsqueeze(path: Path, input: Shaped, dim: int) -> Shaped:
    axis = path.axis(dim, len(input.shape) + 1)
    return path.tensor((*input.shape[:axis], 1, *input.shape[axis:]), input.dtype)


def _view(path: Path, input: Shaped, shape: Sequence[Size]) -> Shaped:
    is_free = [isinstance(size, int) and size == -1 for size in shape]
    whole = math.prod(input.shape)
    known = math.prod(size for size, free in zip(shape, is_free, strict=True) if not free)
    rest = whole // np.maximum(known, 1) if any(is_free) else 1
    path.require(known * rest == whole)
    sizes = [rest if free else size for size, free in zip(shape, is_free, strict=True)]
    return path.tensor(sizes, input.dtype)


def _flatten(path: Path, input: Shaped, start_dim: int = 0, end_dim: int = -1) -> Shaped:
    shape = input.shape
    start, stop = path.axis(start_dim, len(shape)), path.axis(end_dim, len(shape)) + 1
    return path.tensor((*shape[:start], math.prod(shape[start:stop]), *shape[stop:]), input.dtype)


def _unflatten(path: Path, input: Shaped, dim: int, sizes: Sequence[Size]) -> Shaped:
    axis = path.axis(dim, len(input.shape))
    return _resized(path, input, axis, *_view(path, Open((input.shape[axis],), input.dtype), sizes).shape)


def _repeat(path: Path, input: Shaped, repeats: Sequence[Size]) -> Shaped:
    path.require(len(repeats) >= len(input.shape))
    pairs = itertools.zip_longest(input.shape[::-1], repeats[::-1], fillvalue=1)
    return path.tensor([size * count for size, count in pairs][::-1], input.dtype)


def _slice(
    path: Path, input: Shaped, dim: int = 0, start: Size = None, end: Size = None, step: int = 1
) -> Shaped:
    size = input.shape[axis := path.axis(dim, len(input.shape))]
    first, last = (
        default if at is None else np.where(at < 0, np.maximum(size + np.minimum(at, 0), 0), at)
        for at, default in ((start, 0), (end, size))
    )
    length = np.maximum(np.minimum(last, size) - np.minimum(first, size), 0)
    return _resized(path, input, axis, -(-length // step))


def _narrow(path: Path, input: Shaped, dim: int, start: Size, length: Size) -> Shaped:
    size = input.shape[axis := path.axis(dim, len(input.shape))]
    first = np.where(start < 0, start + size, start)
    path.require((first >= 0) & (first + length <= size))
    return _resized(path, input, axis, length)


def _select(path: Path, input: Shaped, dim: int, index: Size) -> Shaped:
    return _squeeze(path, _narrow(path, input, dim, index, 1), dim)


def _index_select(path: Path, input: Shaped, dim: int, index: Tensor) -> Shaped:
    size = input.shape[axis := path.axis(dim, len(input.shape))]
    if (places := index.read().array) is None or index.dtype != "int64":
        raise NoRule("with a mask, or with computed indices")
    path.require((size > places.max()) & (size >= -places.min()))
    return _resized(path, input, axis, *(index.shape or [1]))


def _index(path: Path, input: Shaped, indices: Sequence[Tensor | None]) -> Shaped:
    ((dim, index),) = ((dim, index) for dim, index in enumerate(indices) if index is not None)
    if not index.shape:
        raise NoRule("with an index without axes")
    return _index_select(path, input, dim, index)


def _split(path: Path, input: Shaped, sizes: Sequence[Size], dim: int = 0) -> list[Shaped]:
    if not isinstance(sizes, list):
        raise NoRule("into a number of parts that is open")
    axis = path.axis(dim, len(input.shape))
    path.require(sum(sizes) == input.shape[axis])
    return [_resized(path, input, axis, size) for size in sizes]


def _chunk(path: Path, input: Shaped, chunks: int, dim: int = 0) -> list[Shaped]:
    size = input.shape[path.axis(dim, len(input.shape))]
    if chunks > _MOST_CHUNKS or not path.decide(size > 0):
        raise NoRule("into very many parts, or of nothing")
    each = np.maximum(-(-size // chunks), 1)
    # A short axis gives fewer parts than were asked for.
    count = next(count for count in range(chunks, 0, -1) if path.decide(size > each * (count - 1)))
    return _split(path, input, [*[each] * (count - 1), size - each * (count - 1)], dim)


def _cat(path: Path, tensors: Sequence[Shaped], dim: int = 0) -> Shaped:
    # torch passes over an empty vector, whatever the rank of the others.
    tensors = [x for x in tensors if len(x.shape) != 1 or path.decide(x.shape[0] > 0)]
    first = tensors[0].shape
    axis = path.axis(dim, len(first))
    for x in tensors[1:]:
        path.require(len(x.shape) == len(first))
        for other in set(range(len(first))) - {axis}:
            path.require(x.shape[other] == first[other])
    shape = (*first[:axis], sum(x.shape[axis] for x in tensors), *first[axis + 1 :])
    return path.tensor(shape, promoted(*map(_smallest, tensors)))


def _linear(path: Path, input: Shaped, weight: Shaped, bias: Any = None) -> Shaped:
    outputs, inputs = weight.shape
    path.require(input.shape[-1] == inputs)
    return path.tensor((*input.shape[:-1], outputs), input.dtype)


def _matmul(path: Path, input: Shaped, other: Shaped) -> Shaped:
    return _linear(path, input, Open(other.shape[::-1], other.dtype))


def _addmm(path: Path, input: Shaped, mat1: Shaped, mat2: Shaped, **scales: Any) -> Shaped:
    return _matmul(path, mat1, mat2)


def _conv1d(
    path: Path, input: Shaped, weight: Tensor, bias: Any = None, stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,), dilation: Sequence[int] = (1,), groups: int = 1,
) -> Shaped:  # fmt: skip
    (outputs, inputs, kernel), (step,), (margin,), (gap,) = weight.shape, stride, padding, dilation
    path.require(len(input.shape) in (2, 3))
    length = (input.shape[-1] + 2 * margin - gap * (kernel - 1) - 1) // step + 1
    path.require((input.shape[-2] == inputs * groups) & (length > 0))
    return path.tensor((*input.shape[:-2], outputs, length), input.dtype)


def _traced_convolution(path: Path, *args: Any) -> Shaped:
    *settings, is_transposed, _, groups = args[:9]
    if is_transposed:
        raise NoRule("transposed")
    return _conv1d(path, *(*settings, groups))


def _layer_norm(path: Path, input: Shaped, normalized_shape: Sequence[Size], *others: Any) -> Shaped:
    for own, wanted in zip(input.shape[::-1], normalized_shape[::-1], strict=False):
        path.require(own == wanted)
    return input


def _batch_norm(path: Path, input: Shaped, weight: Any, bias: Any, mean: Tensor, *others: Any) -> Shaped:
    path.require(input.shape[path.axis(1, len(input.shape))] == math.prod(mean.shape))
    return input


def _recurrent(path: Path, input: Shaped, state: Any, weights: Any, *others: Any) -> Opaque:
    """A layer takes a list of weights, and a cell takes them one by one. The input's comes first."""
    _linear(path, input, weights[0] if isinstance(weights, list) else weights)
    return Opaque()


def _size(path: Path, input: Shaped, dim: int | None = None) -> Any:
    return list(input.shape) if dim is None else input.shape[path.axis(dim, len(input.shape))]


_BY_AXES = """to type_as detach clone contiguous alias cpu zeros_like ones_like full_like softmax log_softmax
    cumsum flip roll transpose permute t sum mean amax amin std var norm linalg_norm linalg_vector_norm
    frobenius_norm"""

RULES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_pointwise, name) for name in pointwise.FUNCTIONS},
    **{f"{name}_": _in_place for name in ("copy", *pointwise.FUNCTIONS) if name != "where"},
    **{name: functools.partial(_by_axes, name) for name in (*_BY_AXES.split(), *layers.DROPOUTS)},
    **{name + ending: _recurrent for name in layers.RECURRENT for ending in ("", "_cell")},
    **dict.fromkeys(("view", "reshape"), _view),
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    **dict.fromkeys(("matmul", "mm"), _matmul),
    **dict.fromkeys(("layer_norm", "rms_norm"), _layer_norm),
    "stack": lambda path, tensors, dim=0: _cat(path, [_unsqueeze(path, x, dim) for x in tensors], dim),
    "hstack": lambda path, tensors: _cat(path, tensors, min(len(tensors[0].shape) - 1, 1)),
    "size": _size,
    "dim": lambda path, input: len(input.shape),
    "len": lambda path, input: input.shape[0],
    "numel": lambda path, input: math.prod(input.shape),
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "flatten": _flatten,
    "unflatten": _unflatten,
    "expand_as": _expand_as,
    "repeat": _repeat,
    "slice": _slice,
    "narrow": _narrow,
    "select": _select,
    "index": _index,
    "index_select": _index_select,
    "chunk": _chunk,
    "linear": _linear,
    "addmm": _addmm,
    "conv1d": _conv1d,
    "_convolution": _traced_convolution,
    "batch_norm": _batch_norm,
}
"""By ATen's name. Each takes the `Path` first."""
