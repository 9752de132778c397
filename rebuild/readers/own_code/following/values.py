"""What the interpreter holds, beside Python's own numbers, texts and containers, and torch's `Tensor`."""

from __future__ import annotations

import ast
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rebuild.readers.own_code.project import SourceFile
from rebuild.symbolic_torch.tensors import Tensor

PLAIN = (type(None), bool, int, float, str, bytes, range, type(...))
MISSING: Any = object()
KEPT = "is changed at every call, and so is a memory"
REST = "**"
"""A keyword whose value, an `Unknown`, stands for all the arguments that a call does not give otherwise."""


class Cause(NamedTuple):
    """Why something is unknown, in parts that read as "NAME (PLACE), which WHY"."""

    name: str
    place: str
    why: str
    can_be_set: bool = False


@dataclass(eq=False)
class Unknown:
    key: str
    """Two unknowns with one key have one value, in every pass through the code."""
    causes: tuple[Cause, ...]
    name: str = ""
    """What --set calls it, if it is an argument, a global, or a part of one."""
    terms: tuple[tuple[str, int], ...] = ()
    offset: int = 0
    """If it is a sum, the keys in it with their factors, and the rest."""
    is_random: bool = False
    is_chance: bool = False
    """Whether it is one uniform draw between 0 and 1."""
    is_learned: bool = False
    """Whether a network's result went into it."""
    is_statistic: bool = False
    """Whether it is a log-probability or an entropy, and so is not the action."""
    aliases: tuple[Any, ...] = ()
    """The known values that a write to it may change."""
    shape: tuple[Any, ...] | None = None
    equals: tuple[str, Any] | None = None
    """If it is true only when another unknown has a certain value, that key and that value."""
    negates: Unknown | None = None
    member: tuple[Unknown, str] | None = None
    """If it is an attribute of an unknown, that one and the attribute's name."""


class Noise:
    """Random numbers around zero. Added to the action they count as zero, and in any other use as unknown."""


NOISE = Noise()


@dataclass(eq=False)
class NdArray:
    """A NumPy array, or a number that depends on the observation."""

    tensor: Tensor
    is_number: bool = False
    is_pythons: bool = False
    """Whether it is one of Python's own numbers, and not a scalar of NumPy."""


@dataclass(frozen=True)
class LongRange:
    """A range that may only be looped over, since NumPy and Python would make a list of a plain one."""

    numbers: range


@dataclass(frozen=True)
class External:
    """A module, class or function of a library that is known here, by its dotted name."""

    name: str


@dataclass(frozen=True)
class Package:
    """One of the project's own modules."""

    file: SourceFile


@dataclass(eq=False)
class Builtin:
    """A function that is computed here, and not followed."""

    name: str
    function: Callable[..., Any]
    receiver: Any = None
    """The object whose method it is."""


@dataclass(eq=False)
class Scope:
    file: SourceFile
    variables: dict[str, Any] = field(default_factory=dict)
    parent: Scope | None = None
    function: Function | None = None
    """The function whose call this is, or is a comprehension in."""
    cls: Class | None = None
    """The class whose body this is."""
    declared: dict[str, ast.Global | ast.Nonlocal] = field(default_factory=dict)


@dataclass(eq=False)
class Function:
    node: ast.FunctionDef | ast.Lambda
    scope: Scope
    defaults: dict[str, Any]
    cls: Class | None = None
    """The class that it is written in, where `super()` starts."""

    @property
    def name(self) -> str:
        name = getattr(self.node, "name", "lambda")
        return f"{self.cls.name}.{name}".removesuffix(".__init__") if self.cls else name

    @property
    def parameters(self) -> list[str]:
        arguments = self.node.args
        return [node.arg for node in (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)]


@dataclass(eq=False)
class Bound:
    function: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Decorated:
    """A `property`, `staticmethod` or `classmethod`."""

    kind: str
    function: Any
    setter: Any = None


@dataclass(eq=False)
class Class:
    name: str
    mro: list[Any] = field(default_factory=list)
    """Itself and its bases, in the order in which Python searches them."""
    members: dict[str, Any] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)
    """The annotated names of its body, each with its default or MISSING."""
    is_dataclass: bool = False
    file: SourceFile | None = None


@dataclass(eq=False)
class Slot:
    """A parameter or a buffer, whose numbers come from the file."""

    shape: tuple[Any, ...] | None
    is_parameter: bool = True
    is_optional: bool = False
    is_stock: bool = False
    content: Any = MISSING
    is_read: bool = False
    is_assigned: bool = False
    memory: Any = None
    """What it holds in place of its content, if the acting method changes it."""


@dataclass(eq=False)
class Instance:
    mro: list[Any]
    attributes: dict[str, Any] = field(default_factory=dict)
    registered: dict[str, Any] = field(default_factory=dict)
    """A module's children, parameters and buffers."""
    is_evaluating: bool = False
    hooks: list[tuple[str, Any]] = field(default_factory=list)
    is_restored: bool = False
    """Whether its attributes come from a pickle, and so are those that training left."""

    @property
    def name(self) -> str:
        return str(self.mro[0].name).rpartition(".")[2]

    @property
    def is_module(self) -> bool:
        return MODULE in self.mro

    @property
    def stock(self) -> str:
        """The name of the library's class that it is or extends. Empty if there is none."""
        return next((base.name.rpartition(".")[2] for base in self.mro if isinstance(base, External)), "")


MODULE = External("torch.nn.Module")


@dataclass(eq=False)
class Super:
    owner: Any
    bases: list[Any]


class Raised(Exception):
    """The code raises an exception, as it would in Python."""

    def __init__(self, kind: str, message: str, place: str) -> None:
        super().__init__(f"{kind} at {place}{message and ': '}{message[:200]}")
        self.kind = kind


class Jump(Exception):
    """A `return`, `break` or `continue` on its way."""


class Stopped(Exception):
    """The code has a statement that is not followed, so nothing after it is known."""

    def __init__(self, unknown: Unknown) -> None:
        self.unknown = unknown


def leaves(value: Any, depth: int = 8, skipped: Container[int] = ()) -> Iterator[Any]:
    """Nested containers and all that they hold. One whose id is among `skipped` is not opened."""
    yield value
    if isinstance(value, slice):
        yield from (value.start, value.stop, value.step)
    elif isinstance(value, list | tuple | dict) and depth and id(value) not in skipped:
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item, depth - 1, skipped)


def is_plain(value: Any, depth: int = 8) -> bool:
    """Whether Python's own operators give the right answer for it."""
    if isinstance(value, list | tuple | set | frozenset | dict):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return depth > 0 and all(is_plain(item, depth - 1) for item in items)
    return isinstance(value, PLAIN)


def tensor_in(value: Any) -> Tensor | None:
    return value.tensor if isinstance(value, NdArray) else value if isinstance(value, Tensor) else None
