"""`y[mask] = f(x[mask])`, for a mask that depends on the data.

How many elements such a mask selects differs from call to call, so the traced code never gets them. It gets a
stand-in that computes f for all elements, and the assignment keeps those under the mask.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_LIBRARY = torch.library.Library("rebuild", "FRAGMENT")
# Only the lowering can tell whether two masks are computed alike, so the record must hold the question.
_LIBRARY.define("same_mask(Tensor mask, Tensor other) -> Tensor")
_LIBRARY.impl("same_mask", lambda mask, other: mask.clone(), "CompositeExplicitAutograd")

_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OPERATORS = {
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r", "i")),
    *(f"__{name}__" for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert")),
}
_EACH_ELEMENT = {"float", "double", "long", "int", "bool", "detach", "contiguous", "floor_divide", "one_hot"}
"""The elementwise functions, besides the operators and those that torch tags as pointwise."""
_ALONG_AXIS = {
    "sum", "mean", "amax", "amin", "argmax", "argmin", "norm", "softmax", "log_softmax", "unsqueeze",
}  # fmt: skip


def select(
    x: Any, index: Any, is_data: Callable[[torch.Tensor], bool], refuse: Callable[[], NoReturn]
) -> "Selection | None":
    """`x[index]`, if one part of the index is a mask that depends on the data."""
    found = _split(x, index)
    if found is None or not is_data(found[1]):
        return None
    view, mask, axis = found
    return Selection(view.clone(), mask.clone(), axis, view.ndim - axis - mask.ndim, refuse)


def _split(x: torch.Tensor, index: Any) -> tuple[torch.Tensor, torch.Tensor, int] | None:
    """The view that the rest of the index takes, the mask, and the axis of the view at which it starts."""
    parts = index if isinstance(index, tuple) else (index,)
    others = [at for at, part in enumerate(parts) if not _is_basic(part)]
    if len(others) != 1 or not torch.is_tensor(mask := parts[others[0]]) or mask.dtype != torch.bool:
        return None
    before, after = parts[: others[0]], parts[others[0] + 1 :]
    view = x[(*before, *[slice(None)] * mask.ndim, *after)]
    axis = sum(not isinstance(part, int) for part in before)
    if Ellipsis in before:
        axis = view.ndim - mask.ndim - sum(not isinstance(part, int) for part in after)
    return (view, mask, axis) if view.shape[axis : axis + mask.ndim] == mask.shape else None


def _is_basic(part: Any) -> bool:
    return part is None or part is Ellipsis or type(part) in (int, slice)


@dataclass(eq=False)
class Selection:
    """Stands for the part of `whole` under `mask`, which has `axis` axes before it and `trailing` after."""

    whole: torch.Tensor
    mask: torch.Tensor
    axis: int
    trailing: int
    refuse: Callable[[], NoReturn]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        if function.__name__ == "__setitem__" and first is args[2]:
            return first._assign(*args[:2])
        return first._apply(function, *args, **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "device"):
            return getattr(self.whole, name)
        method = getattr(torch.Tensor, name, None)
        return functools.partial(self._apply, method, self) if callable(method) else self.refuse()

    def _assign(self, target: torch.Tensor, index: Any) -> None:
        view, mask, axis = _split(target, index) or self.refuse()
        if (axis, view.ndim - axis - mask.ndim) != (self.axis, self.trailing):
            self.refuse()
        mask = self._same(mask)
        view.copy_(torch.where(mask.reshape((*mask.shape, *[1] * self.trailing)), self.whole, view))

    def _same(self, mask: torch.Tensor) -> torch.Tensor:
        same: torch.Tensor = torch.ops.rebuild.same_mask(self.mask, mask)
        return same

    def _apply(self, function: Any, *args: Any, **kwargs: Any) -> "Selection":
        name, result = function.__name__, replace(self)
        if name in _ALONG_AXIS and args and args[0] is self:
            args, kwargs = self._along_trailing_axis(name, args, kwargs)
        elif name == "__getitem__" and _adds_last_axis(args[1], self.axis + 1 + self.trailing):
            args = (self, (..., None))
        elif name in ("to", "type_as") or (name == "linear" and self.trailing):
            if args[0] is not self:
                self.refuse()
        elif _is_pointwise(name):
            for other in tree_leaves((args, kwargs)):
                result._combine(other)
        else:
            self.refuse()
        args, kwargs = tree_map_only(Selection, lambda selection: selection.whole, (args, kwargs))
        result.whole = function(*args, **kwargs)
        if not torch.is_tensor(result.whole):
            self.refuse()
        if result.whole is self.whole:
            self.mask = result.mask
            return self
        result.trailing = result.whole.ndim - self.axis - self.mask.ndim
        return result

    def _combine(self, other: Any) -> None:
        """Another operand must be selected alike, or be the same for all selected elements."""
        if isinstance(other, Selection):
            if (other.axis, other.trailing) != (self.axis, self.trailing):
                self.refuse()
            self.mask = self.mask if other.mask is self.mask else self._same(other.mask)
        elif torch.is_tensor(other) and other.shape[: max(other.ndim - self.trailing, 0)] not in ((), (1,)):
            self.refuse()

    def _along_trailing_axis(
        self, name: str, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        """The arguments with the axis counted from the end, where `whole` has it too."""
        position = 2 if name == "norm" else 1
        ndim = self.axis + self.trailing + (2 if name == "unsqueeze" else 1)
        dim = args[position] if args[position:] else kwargs.get("dim")
        if not isinstance(dim, int) or dim % ndim <= self.axis:
            self.refuse()
        x = self.whole
        if name in ("argmax", "argmin") and x.is_floating_point():
            # torch takes NaN for the extreme, and rows outside the mask must not stop the policy.
            x = x.masked_fill(x.isnan(), torch.inf if name == "argmax" else -torch.inf)
        if args[position:]:
            return (x, *args[1:position], dim % ndim - ndim, *args[position + 1 :]), kwargs
        return (x, *args[1:]), kwargs | {"dim": dim % ndim - ndim}


def _adds_last_axis(index: Any, ndim: int) -> bool:
    is_basic = isinstance(index, tuple) and all(map(_is_basic, index))
    return is_basic and index in ((..., None), (*[slice(None)] * ndim, None))


def _is_pointwise(name: str) -> bool:
    if name in _EACH_ELEMENT or not _OPERATORS.isdisjoint((name, f"__{name}__")):
        return True
    # Only some overloads of `max` and `min` are pointwise.
    packet: Any = None if name in ("max", "min") else getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


def _forward(selection: Selection, name: str, *args: Any) -> Any:
    return selection.__getattr__(name)(*args)


# Python looks for operators in the class. Those that read the data or its length end in the refusal.
for _name in (*_OPERATORS, "__len__", "__bool__", "__float__", "__int__", "__getitem__", "__setitem__"):
    setattr(Selection, _name, functools.partialmethod(_forward, _name))
