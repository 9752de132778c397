"""The table of operators, and what their rules share.

A rule is a function. It takes the node's inputs in their order, and its attributes by ONNX's names, so an
attribute that became an input in a later opset is one parameter. An attribute that the rule does not take is
refused, unless it has its default value. A rule with a keyword `node` is also told about its node.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from rebuild import limits
from rebuild.compose import arithmetic
from rebuild.errors import NoRule
from rebuild.graph.graph import check_size
from rebuild.graph.ports import Array, Type
from rebuild.graph.values import Value
from rebuild.readers.common.notes import Notes

F = TypeVar("F", bound=Callable[..., Any])

Data = Array | Value
"""A stored tensor in its own type, perhaps empty. Or a computed one, which is float32 whatever its type."""

SIZES = ("axes", "ends", "pads", "repeats", "shape", "split", "starts", "steps")
"""Inputs of these names must be stored, and a rule gets them as lists of integers."""


class TypedData(NamedTuple):
    """A tensor's data, with the type that it has in the file."""

    data: Data
    dtype: str


class Node(NamedTuple):
    operator: str
    opset: int
    input_dtypes: list[str]
    outputs: int
    notes: Notes

    @property
    def is_integer(self) -> bool:
        return "int" in self.input_dtypes[0]


class Rule(NamedTuple):
    function: Callable[..., Any]
    takes_data: bool
    """Whether the function takes `Data`. Otherwise its inputs are float32 values, the stored ones too."""


RULES: dict[str, Rule] = {}
"""Every operator that is read. Import it from `interpreter`, which imports the modules that fill it."""


def rule(*operators: str, takes_data: bool = False) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update(dict.fromkeys(operators, Rule(function, takes_data)))
        return function

    return register


def as_float(x: Data) -> Value:
    return x if isinstance(x, Value) else arithmetic.stored(x)


def stored(x: Data, what: str) -> Array:
    array = x.array if isinstance(x, Value) else x
    if array is None:
        raise NoRule(f"with its {what} computed from the observation")
    return array


def axis_in(rank: int, axis: int) -> int:
    if not -rank <= axis < rank:
        raise NoRule(f"with the axis {axis}, of {rank}")
    return axis % rank


def axes_in(rank: int, axes: Sequence[int]) -> list[int]:
    found = [axis_in(rank, axis) for axis in axes]
    if len(set(found)) < len(found):
        raise NoRule("with an axis twice")
    return found


def admit(shape: Sequence[int]) -> None:
    """Count a tensor of this shape against the limits. Call it before making a tensor from less data."""
    # An empty tensor counts too, since its other axes may be walked.
    check_size(type := Type("float32", tuple(size or 1 for size in shape[: limits.RANK + 1])))
    limits.spend(elements=type.size)
