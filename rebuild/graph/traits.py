"""What passes, checks and writers must know of each op. None has a default, which could be wrong."""

from typing import Any, Literal, NamedTuple, TypeVar

OpClass = TypeVar("OpClass", bound=type[Any])


class Traits(NamedTuple):
    """Decorates an op's class."""

    own_axes: int | Literal["axis", "all"]
    """How many last axes it works on, or that its `axis` says which. It only carries the others along."""
    rounding: Literal["exact", "extreme", "sum", "approximate"]
    """IEEE 754 fixes an exact result, and an extreme but for the sign of a zero. The last bits of the others
    depend on the library, the chip and the compiler."""
    keeps_finite: bool
    """Whether, with finite weights, the op cannot turn pixels into NaN."""
    magnifies: bool
    """Whether a tiny error in an operand can become a large one."""
    is_layer: bool
    """Whether people count the op among a network's layers and activations."""

    def __call__(self, op: OpClass) -> OpClass:
        op.traits = self
        return op
