"""What the user's code is given for an environment, a logger, or an argument that the action does not need.

Whatever uses a stand-in gives another one. So none can pass for a number, and one that reaches the action
is a refusal that names it.
"""

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch

from rebuild.live.own_code.plan import GLOBAL, LENGTH, RESULT, Plan

MISSING: Any = object()
_MOST_USES = 100_000


class Stage:
    """The state of one attempt to build the user's object and to call it."""

    def __init__(self, plan: Plan, flipped: frozenset[Hashable]) -> None:
        """`flipped` are the branches on stand-ins that take the other side than at first."""
        self.plan, self._flipped = plan, flipped
        self.branches: dict[Hashable, None] = {}
        self.is_acting = self.has_used_weights = False
        self.weights: set[int] = set()
        """The ids of the tensors that come from the file."""
        self.whole: Any = None
        """The pickled object, which its class gives in place of a new one."""
        self.arguments: set[str] = set()
        """The parameters that the oracle fills. To --set, such a name means no global or attribute."""
        self.evaluate: Callable[[str], Any] = lambda name: MISSING
        """The value that --set gives to a name."""
        self.uses = 0

    @contextlib.contextmanager
    def phase(self, is_acting: bool) -> Iterator[None]:
        before = self.is_acting, self.has_used_weights, self.uses
        self.is_acting, self.has_used_weights, self.uses = is_acting, False, 0
        try:
            yield
        finally:
            self.is_acting, self.has_used_weights, self.uses = before

    def use(self) -> None:
        self.uses += 1
        if self.uses > _MOST_USES:
            raise RuntimeError("a loop does not end without the real environment")

    def decide(self, branch: Hashable, at_first: bool = False) -> bool:
        self.use()
        self.branches[branch] = None
        return at_first != (branch in self._flipped)

    def given(self, name: str) -> Any:
        """The value that --set or the weights give to a name, or MISSING. --set may give only its end."""
        parts = name.removeprefix(GLOBAL).split(".")
        for start in range(len(parts)):
            end = ".".join(parts[start:])
            if not (start and end in self.arguments) and (value := self.evaluate(end)) is not MISSING:
                return value
        return self.plan.settled.get(name, MISSING)

    def has_given_parts(self, name: str) -> bool:
        ways = (self.plan.settled, name), (self.plan.settings, name.removeprefix(GLOBAL))
        return any(key.startswith((f"{whole}.", f"{whole}[")) for keys, whole in ways for key in keys)

    def named(self, name: str, cause: str) -> Any:
        """As much of a value as is given, with stand-ins for the rest."""
        if (value := self.given(name)) is not MISSING:
            return value
        if (length := self.plan.settled.get(name + LENGTH)) is not None:
            return _Items(self.named(f"{name}[{index}]", cause) for index in range(length))
        return StandIn(self, cause, name)


class _Items(list[Any]):
    """A list that the code may also take for a tuple."""

    def __add__(self, other: Any) -> Any:
        return _Items([*self, *other]) if isinstance(other, list | tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return _Items([*other, *self]) if isinstance(other, tuple) else NotImplemented


class _Base:
    """Takes the place of a base class that is not imported."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__()


class StandIn:
    """Its own attributes end in an underscore, since the user's code may ask for any other."""

    __array_ufunc__ = None  # NumPy's operators then leave the work to the reflected ones here.

    def __init__(self, stage: Stage, cause: str, name: str = "") -> None:
        self.stage_, self.cause_, self.name_ = stage, cause, name
        stage.use()

    def part_(self, suffix: str) -> Any:
        if not self.name_:
            return self.derived_()
        return self.stage_.named(self.name_ + suffix, self.cause_)

    def derived_(self, *args: Any, **keywords: Any) -> Any:
        return StandIn(self.stage_, self.cause_)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        # Kept, so that a size is still this very object when the weights settle it.
        return vars(self).setdefault(name, self.part_(f".{name}"))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self.part_(f".{key}")
        return self.part_(f"[{key}]") if isinstance(key, int) else self.derived_()

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        owner, _, method = self.name_.rpartition(".")
        if owner and method in ("get", "pop") and args and isinstance(args[0], str):
            return self.stage_.named(f"{owner}.{args[0]}", self.cause_)
        return StandIn(self.stage_, self.cause_, RESULT if self.stage_.has_given_parts(RESULT) else "")

    def __iter__(self) -> Iterator[Any]:
        """The items that are given, or one, as the shape of a vector has."""
        count = 1
        while self.name_ and self.stage_.given(f"{self.name_}[{count}]") is not MISSING:
            count += 1
        return (self[index] for index in range(count))

    def keys(self) -> list[str]:
        return []

    def items(self) -> list[tuple[str, Any]]:
        return []

    def __bool__(self) -> bool:
        frame, switches = sys._getframe(1), self.stage_.plan.switches
        name = "" if self.name_ == RESULT else self.name_
        branch = name or (frame.f_code.co_filename, frame.f_lineno, frame.f_lasti)
        return self.stage_.decide(branch, switches.get(name, False))

    def __mul__(self, other: Any) -> Any:
        """Noise is zero at any scale."""
        return other if self.stage_.is_acting and is_zero(other) else self.derived_()

    __rmul__ = __mul__

    def __array__(self, *args: Any, **keywords: Any) -> Any:
        raise TypeError("a StandIn is no array")

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type, ...]:
        is_module = self.name_.endswith("LightningModule")
        return (torch.nn.Module if is_module else type("Base", (_Base,), {}),)

    def __deepcopy__(self, memo: Any) -> "StandIn":
        return self

    def __exit__(self, *error: Any) -> None:
        pass

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return "StandIn"

    def __hash__(self) -> int:
        return id(self)


for _operator in ("add", "sub", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"):
    setattr(StandIn, f"__{_operator}__", StandIn.derived_)
    setattr(StandIn, f"__r{_operator}__", StandIn.derived_)
for _operator in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert", "contains", "enter"):
    setattr(StandIn, f"__{_operator}__", StandIn.derived_)


def is_zero(value: Any) -> bool:
    if isinstance(value, np.ndarray | torch.Tensor):
        return not value.any()
    return isinstance(value, float | np.floating) and bool(value == 0)


def leaves(value: Any, depth: int = 4) -> Iterator[Any]:
    """What nested lists, tuples and dicts hold."""
    if isinstance(value, list | tuple | dict) and depth:
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item, depth - 1)
    else:
        yield value


def stand_in_among(*values: Any) -> StandIn | None:
    return next((leaf for leaf in leaves(values) if isinstance(leaf, StandIn)), None)
