"""What goes into a graph and what comes out: types, spaces and ports."""

import math
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt
from msgspec import Meta, Struct
from msgspec.structs import force_setattr

Array = npt.NDArray[Any]
DType = Literal["float32", "int64", "bool", "uint8"]
Size = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Shape = tuple[Size, ...]
Layout = Literal["chw", "hwc"]
Role = Literal["observation", "entry", "action_mask", "noise", "state"]
Noise = Literal["normal", "gumbel", "logistic"]

ACTION = "action"
NEXT_STATE = "next_state"

# Strict JSON has no infinity, so it is spelled out.
_Number = float | Literal["inf", "-inf"]
_Bound = _Number | tuple[_Number, ...]


class Type(NamedTuple):
    """The type of a value for one sample. A constant is a stored tensor, and has no batch axis."""

    dtype: DType
    shape: tuple[int, ...]
    constant: bool = False

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class _Space(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, tag_field="type"):
    pass


class Box(_Space, frozen=True, tag="box"):
    """Numbers between bounds. A bound is one number for all elements, or one each in row-major order."""

    low: _Bound = "-inf"
    high: _Bound = "inf"

    def __post_init__(self) -> None:
        # A 0 and a 0.0 must give the same file and the same fingerprint.
        for name in ("low", "high"):
            if isinstance(bound := getattr(self, name), int):
                force_setattr(self, name, float(bound))

    @classmethod
    def between(cls, low: npt.ArrayLike, high: npt.ArrayLike) -> "Box":
        """A box from bounds that are numbers or arrays of the port's shape."""
        return cls(_json_bound(low), _json_bound(high))


class Discrete(_Space, frozen=True, tag="discrete"):
    """Each element is one of `n` integers, counted from `start`."""

    n: Size
    start: Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)] = 0


class MultiDiscrete(_Space, frozen=True, tag="multi_discrete"):
    """Element i, in row-major order, is one of `nvec[i]` integers, counted from `start[i]` or from 0."""

    nvec: Shape
    start: tuple[Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)], ...] = ()


class MultiBinary(_Space, frozen=True, tag="multi_binary"):
    """Each element is 0 or 1."""


Space = Box | Discrete | MultiDiscrete | MultiBinary


class _Port(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    name: str
    value: str
    dtype: DType
    shape: Shape
    space: Space | None = None

    @property
    def type(self) -> Type:
        return Type(self.dtype, self.shape)

    @property
    def is_discrete(self) -> bool:
        """Whether it holds only whole numbers, whatever its type."""
        return self.dtype != "float32" or not isinstance(self.space, Box | None)

    def bounds(self) -> tuple[Array, Array]:
        """The least and the greatest value of each element, as float64 arrays of the port's shape."""
        low: Any
        high: Any
        match self.space:
            case Box(low, high):
                pass
            case Discrete(n, start):
                low, high = start, start + n - 1
            case MultiDiscrete(nvec, starts):
                low = np.array(starts or 0)
                high = low + np.array(nvec) - 1
            case MultiBinary():
                low, high = 0, 1
            case _:
                low, high = {"bool": (0, 1), "uint8": (0, 255)}.get(self.dtype, ("-inf", "inf"))
        return self._spread(low), self._spread(high)

    def _spread(self, bound: Any) -> Array:
        numbers = np.array(bound, object).astype(np.float64)
        return numbers.reshape(self.shape) if numbers.ndim else np.broadcast_to(numbers, self.shape)


class Input(_Port, frozen=True, kw_only=True):
    """An argument of the policy. Callers know it by `name`, which is any text, and nodes by `value`.

    The role is `observation` for a plain observation, and `entry` for one key of a Dict observation.
    `layout` marks an image, which `predict` also takes in the other layout.
    """

    role: Role
    layout: Layout | None = None
    distribution: Noise | None = None
    """The distribution that a noise input is drawn from, in its standard form."""

    @property
    def other_layout(self) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        """An image's shape in the other layout, and the axes that transpose it into the declared one."""
        if self.layout is None:
            return None
        a, b, c = self.shape
        shape, axes = ((b, c, a), (2, 0, 1)) if self.layout == "chw" else ((c, a, b), (1, 2, 0))
        return None if shape == self.shape else (shape, axes)


class Output(_Port, frozen=True, kw_only=True):
    """A result of the policy. `action` comes first and `next_state`, if there is one, last."""


Port = Input | Output


def _json_bound(bound: npt.ArrayLike) -> _Bound:
    with np.errstate(over="ignore"):
        flat = np.asarray(bound).astype(np.float32).ravel()

    def number(x: np.float32) -> _Number:
        if np.isinf(x):
            return "inf" if x > 0 else "-inf"
        return float(str(x))  # By way of text, so that 0.1 is not written as 0.10000000149.

    return number(flat[0]) if (flat == flat[0]).all() else tuple(map(number, flat))
