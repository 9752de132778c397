"""`tensor[key]` and `tensor[key] = value`, as Python code writes them."""

from typing import Any

import numpy as np

from rebuild.errors import GraphError, NoRule
from rebuild.graph.values import gather
from rebuild.symbolic_torch.functions import FUNCTIONS
from rebuild.symbolic_torch.tensors import Tensor


def get_item(input: Tensor, key: Any) -> Tensor:
    view, indices = _viewed(input, key)
    if not any(indices):
        return view
    taken: Tensor = FUNCTIONS["index"](view, indices)
    # With one number as its index, torch gives a view, and a write to this copy would miss the original.
    taken.memory.storage.is_fixed = all(index is None or index.rank == 0 for index in indices)
    return taken


def set_item(input: Tensor, key: Any, value: Any) -> None:
    view, indices = _viewed(input, key)
    source = value if isinstance(value, Tensor) else FUNCTIONS["tensor"](value)
    if any(indices):
        FUNCTIONS["index_put_"](view, indices, source)
    elif not (source.memory is view.memory and np.array_equal(source.places(), view.places())):
        spare = max(source.rank - view.rank, 0)
        FUNCTIONS["copy_"](view, FUNCTIONS["view"](source, source.shape[spare:]))


def _viewed(x: Tensor, key: Any) -> tuple[Tensor, list[Tensor | None]]:
    """The view that the key's numbers and slices make, and its tensors, each at the axis that it indexes."""
    parts = [_part(part) for part in (key if isinstance(key, tuple) else [key])]
    widths = [_axes_taken(part) for part in parts]
    if sum(widths) > x.rank:
        raise GraphError(f"there are too many indices for a tensor of shape {list(x.shape)}")
    axis, skipped, indices = 0, x.rank - sum(widths), list[Tensor | None]()
    for part, width in zip(parts, widths, strict=True):
        if isinstance(part, int):
            x = FUNCTIONS["select"](x, axis, part)
            continue
        if part is None:
            x, width = FUNCTIONS["unsqueeze"](x, axis), 1
        elif part is ...:
            width = skipped
        elif isinstance(part, slice):
            x = _sliced(x, axis, part)
        indices += [part] if isinstance(part, Tensor) else [None] * width
        axis += width
    while indices and indices[-1] is None:
        indices.pop()
    return x, indices


def _part(part: Any) -> Any:
    if isinstance(part, list | tuple | range):
        return FUNCTIONS["tensor"](list(part))
    if isinstance(part, Tensor):
        if "float" in part.dtype:
            raise GraphError("an index is a tensor of floats")
        is_number = part.rank == 0 and part.dtype in ("int32", "int64") and part.read().array is not None
        return int(part.numbers("an index")) if is_number else part
    if not (part is None or part is ... or isinstance(part, slice) or type(part) is int):
        raise NoRule(f"with an index that is a {type(part).__name__}")
    return part


def _axes_taken(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype in ("bool", "uint8"):
        return part.rank
    return int(part is not None and part is not ...)


def _sliced(x: Tensor, axis: int, part: slice) -> Tensor:
    taken = range(x.shape[axis])[part]
    if not taken:
        raise GraphError(f"a slice leaves nothing of a tensor of shape {list(x.shape)}")
    if taken.step < 0:  # Only NumPy allows it.
        return x.view(lambda value: gather(value, np.asarray(taken), axis), stays_contiguous=False)
    sliced: Tensor = FUNCTIONS["slice"](x, axis, part.start, part.stop, taken.step)
    return sliced
