"""Finds the widths of a flat observation on which a module's code may run. No file records the width.

To try some widths could never show that no other one runs. So `forward` is followed for all of them at once,
with the rules of `open_shapes.py`, until one is left or the code ends.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rebuild import limits
from rebuild.errors import GraphError, NoRule, RebuildError
from rebuild.graph.ports import Array
from rebuild.readers.torchscript import calls
from rebuild.readers.torchscript.interface import Misfit
from rebuild.readers.torchscript.interpreter import Interpreter, Scope
from rebuild.readers.torchscript.open_shapes import RULES, WIDTHS, Opaque, Open, Path, Size, Stop, stand_in
from rebuild.readers.torchscript.saved import Objects, Script
from rebuild.symbolic_torch.functions import FUNCTIONS
from rebuild.symbolic_torch.tensors import Tensor

WIDEST = len(WIDTHS) // 2
"""Of a wider one, not even the double would be among the widths that are looked at."""

_MOST_PATHS = 64
_ON_LISTS = "getitem torch.len torch.append torch.extend torch.list torch.slice torch.add torch.add_"
_ONLY_PASS_ON = """str print torch.format torch.warn ops.prim.RaiseException torch._unwrap_optional
    ops.prim.unchecked_unwrap_optional"""
_ARITHMETIC: dict[str, Callable[..., Size]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv")},
    "remainder": operator.mod,
    "floor_divide": operator.floordiv,
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def possible_widths(script: Script, count: int, index: int, known: Mapping[int, int]) -> list[int]:
    """The widths of the argument `index`, of `count` in all, that cannot be ruled out.

    On any other, with a batch axis or without one, torch fails or computes with empty tensors. `known` has
    the widths of some of the other arguments.
    """
    possible, work = np.zeros(len(WIDTHS), bool), limits.SCRIPT_STEPS
    pending: list[tuple[tuple[int, ...], Array]] = [((), ~possible), ((1,), ~possible)]
    for _ in range(_MOST_PATHS):
        if not pending:
            break
        batch, fits = pending.pop()
        path, objects = Path(fits, work, may_be_scalar=count > 1), Objects(script, lambda key, saved: saved)
        try:
            path.require(True)
            given: list[Any] = [
                stand_in((*batch, known[at]), "float32") if at in known else Opaque() for at in range(count)
            ]
            given[index] = Open((*batch, WIDTHS), "float32")
            _Measuring(objects, path).method(objects.loaded(script.root), "forward", given, {})
        except Misfit:
            path.fits = np.zeros_like(fits)
        except (Stop, RebuildError, NoRule, *calls.MISUSES):
            pass  # The rest of the code rules out nothing.
        possible |= path.fits
        work = path.work
        pending += [(batch, fork) for fork in path.forks]
    for _, fits in pending:
        possible |= fits
    return list(WIDTHS[possible].tolist())


class _Measuring(Interpreter):
    """An interpreter whose values may depend on the width. All others are followed as usual."""

    def __init__(self, objects: Objects, path: Path) -> None:
        super().__init__(objects)
        self._path = path

    def _spend(self, steps: int) -> None:
        """All paths share one allowance."""
        super()._spend(steps)
        self._path.spend(0, steps)

    def _builtin(self, name: str, args: list[Any], kwargs: Scope) -> Any:
        if not any(_depends(x) for x in _flat([*args, *kwargs.values()])) or _only_moves(name, args):
            return super()._builtin(name, args, kwargs)
        self._path.spend(1 + sum(len(x) for x in args if isinstance(x, list | tuple)))
        short = calls.aten_name(name)
        if name == "torch._set_item":
            raise Stop
        settled = list(map(self._settled, args))
        given = list(_flat([*settled, *kwargs.values()]))
        if not any(map(_depends, given)):
            result = super()._builtin(name, settled, kwargs)
        else:
            result = Opaque()
            if not any(isinstance(x, Opaque) for x in given):
                # A rule raises these for a use that it does not cover.
                with contextlib.suppress(NoRule, GraphError, *calls.MISUSES), np.errstate(all="ignore"):
                    result = self._by_rule(name, short, settled, kwargs)
        if isinstance(result, Opaque) and short.endswith("_") and not short.endswith("__"):
            # Only the writes that the reader knows are sure to leave the shape as it is.
            if short not in FUNCTIONS:
                raise Stop
            return args[0]
        return result

    def _settled(self, x: Any) -> Any:
        """A plain tensor or number in the place of one on whose size the widths that are left agree."""
        if isinstance(x, list):
            return [item if isinstance(item, list) else self._settled(item) for item in x]
        if isinstance(x, Open):
            return self._path.tensor(x.shape, x.dtype)
        return self._path.size(x) if isinstance(x, np.ndarray) else x

    def _by_rule(self, name: str, short: str, args: list[Any], kwargs: Scope) -> Any:
        # A trace keeps each size in a tensor.
        if name in ("int", "ops.prim.NumToTensor") and isinstance(args[0], np.ndarray):
            return args[0]
        if name in ("ops.prim.dtype", "ops.prim.device", "ops.prim.layout", "ops.prim.is_nested"):
            return super()._builtin(name, [stand_in((1,), args[0].dtype)], {})
        if short in ("__is__", "__isnot__") and any(x is None for x in args):
            return short == "__isnot__"
        numbers = list(map(_whole_number, args))
        if any(x is None for x in numbers):
            return RULES[short](self._path, *args, **kwargs)
        if short in _COMPARISONS:
            return self._path.decide(getattr(operator, short)(*numbers))
        is_floor = short == "div" and kwargs == {"rounding_mode": "floor"}
        return self._path.size(
            operator.floordiv(*numbers) if is_floor else _ARITHMETIC[short](*numbers, **kwargs)
        )


def _flat(values: list[Any]) -> Iterator[Any]:
    for x in values:
        yield from x if isinstance(x, list | tuple) else [x]


def _depends(x: Any) -> bool:
    return isinstance(x, Open | Opaque | np.ndarray)


def _only_moves(name: str, args: list[Any]) -> bool:
    """Whether a call takes what depends on the width from one place to another, and does not look at it."""
    if name in _ONLY_PASS_ON.split():
        return True
    if not args or not isinstance(args[0], list | tuple | dict):
        return False
    return name in _ON_LISTS.split() or (name == "torch._set_item" and not _depends(args[1]))


def _whole_number(x: Any) -> Size | None:
    if isinstance(x, Tensor) and (x.shape, x.dtype) == ((), "int64") and x.read().array is not None:
        return int(x.numbers("int"))
    return x if isinstance(x, np.ndarray) or type(x) is int else None
