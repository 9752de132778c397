"""The op set: each op's meaning (its docstring), attributes and type rule.

An op never changes its meaning. Rules that hold for all of them:

- Shapes and axes are those of one sample, row-major, and axes are never negative.
- Arithmetic is float32. Other types pass only through `cast`, the layout ops, and the operands named below.
- Operands broadcast as in NumPy, but only a stored tensor may have fewer axes than the result. A writer can
  then put the batch axis in front of every computed value and change nothing else.
- A node needs at least one computed operand, except `broadcast`. So every node's result has a batch axis.
- NaN propagates through all arithmetic, including `relu`, `clip`, `maximum`, `minimum` and the pools.
- A NaN that reaches a discrete choice leaves its sample without a result, and a target that can report an
  error does so. The choices are `argmax`, `top_k`, a `cast` to int64, and a comparison or a `cast` to bool
  whose answer is given out, as the bits of a MultiBinary action are. A test that only selects among computed
  floats is no choice, and nor is a comparison of a value with itself or with infinity.
"""

import math
import re
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from msgspec import Meta, Struct

from rebuild import limits
from rebuild.errors import Advice, GraphError, Remedy
from rebuild.graph.ports import Shape, Size, Type
from rebuild.graph.traits import Traits

Index = Annotated[int, Meta(ge=0, le=2**31 - 1)]
LARGEST_SETTING = 3.4e38
Float = Annotated[float, Meta(ge=-LARGEST_SETTING, le=LARGEST_SETTING)]
Pair = tuple[Size, Size]
Padding = tuple[Index, Index, Index, Index]


def _snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


def _require(holds: object, problem: str, remedy: Remedy | None = None) -> None:
    if not holds:
        raise GraphError(problem, Advice("", remedy))


def _require_float(*operands: Type) -> None:
    for operand in operands:
        _require(operand.dtype == "float32", f"takes float32, not {operand}", Remedy.CAST)


def _require_stored(operand: Type, what: str, shape: tuple[int, ...], remedy: Remedy | None = None) -> None:
    _require(operand.constant, f"its {what} must be a stored tensor", remedy)
    _require(
        operand.shape == shape, f"its {what} must have shape {list(shape)}, not {list(operand.shape)}", remedy
    )


def _require_layer(x: Type, weight: Type, bias: list[Type], shape: tuple[int, ...]) -> None:
    _require_stored(weight, f"weight, for an input of {x},", shape, Remedy.OTHER_WEIGHT)
    for operand in bias:
        _require_stored(operand, "bias", shape[:1])


def _require_axis(operand: Type, axis: int) -> None:
    _require(0 <= axis < operand.rank, f"{operand} has no axis {axis}")


def _broadcast(*operands: Type) -> tuple[int, ...]:
    try:
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    except ValueError:
        raise GraphError(f"cannot broadcast {' with '.join(map(str, operands))}") from None
    for operand in operands:
        _require(operand.constant or operand.rank == len(shape), f"{operand} must have {len(shape)} axes")
    return shape


def _replaced(shape: tuple[int, ...], axis: int, *sizes: int) -> tuple[int, ...]:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _windows(x: Type, span: tuple[int, ...], stride: Pair, padding: Padding) -> tuple[int, int]:
    top, left, bottom, right = padding
    height, width = x.shape[-2] + top + bottom, x.shape[-1] + left + right
    _require(min(*stride, *span) >= 1 and min(padding) >= 0, "has a bad kernel, stride or padding")
    padded = math.prod(x.shape[:-2]) * height * width
    _require(
        padded <= limits.GRAPH_ELEMENTS, f"padded, it is past the limit of {limits.GRAPH_ELEMENTS:,} elements"
    )
    _require(span[0] <= height and span[1] <= width, f"its window {list(span)} is larger than {x}")
    return (height - span[0]) // stride[0] + 1, (width - span[1]) // stride[1] + 1


class Op(
    Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True, tag_field="op",
    tag=_snake_case,
):  # fmt: skip
    """A node: `name` is its result, and `inputs` name graph inputs, earlier nodes or stored tensors."""

    name: str
    inputs: tuple[str, ...]

    traits: ClassVar[Traits]
    arity: ClassVar[tuple[int, float]] = (1, 1)
    operand_names: ClassVar[tuple[str, ...]] = ()
    """What its stored operands are called in a bundle, if not "constant"."""

    @classmethod
    def kind(cls) -> str:
        """The op's name in a descriptor."""
        return str(cls.__struct_config__.tag)

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__struct_fields__[2:]}

    def result_type(self, *operands: Type) -> Type:
        """The type of the result, or a GraphError if the operands do not fit."""
        least, most = self.arity
        _require(least <= len(operands) <= most, f"cannot take {len(operands)} inputs")
        return self._infer(*operands)

    def _infer(self, *operands: Type) -> Type:
        _require_float(*operands)
        return Type("float32", _broadcast(*operands))


# Layers


@Traits(own_axes=1, rounding="sum", keeps_finite=True, magnifies=False, is_layer=True)
class Linear(Op, frozen=True):
    """`x, weight[, bias]`: `x @ weight.T + bias` on the last axis. The weight is [out, in]."""

    arity, operand_names = (2, 3), ("x", "weight", "bias")

    def _infer(self, *operands: Type) -> Type:
        x, weight, *bias = operands
        _require_float(*operands)
        _require(x.rank >= 1 and weight.rank == 2, f"cannot apply a weight of {weight} to {x}")
        _require_layer(x, weight, bias, (weight.shape[0], x.shape[-1]))
        return Type("float32", (*x.shape[:-1], weight.shape[0]))


@Traits(own_axes=3, rounding="sum", keeps_finite=True, magnifies=False, is_layer=True)
class Conv2d(Op, frozen=True, kw_only=True):
    """`x, weight[, bias]`: cross-correlation of x [..., channels, height, width] with a weight of
    [out, channels / groups, height, width]. `padding` adds zeros at the top, left, bottom and right."""

    stride: Pair = (1, 1)
    padding: Padding = (0, 0, 0, 0)
    dilation: Pair = (1, 1)
    groups: Size = 1

    arity, operand_names = (2, 3), ("x", "weight", "bias")

    def _infer(self, *operands: Type) -> Type:
        x, weight, *bias = operands
        _require_float(*operands)
        _require(x.rank >= 3 and weight.rank == 4, f"cannot apply a weight of {weight} to {x}")
        channels, (out, _, *kernel) = x.shape[-3], weight.shape
        _require(min(self.groups, *self.dilation) >= 1, "has bad groups or dilation")
        _require(channels % self.groups == out % self.groups == 0, "its groups do not divide its channels")
        _require_layer(x, weight, bias, (out, channels // self.groups, *kernel))
        span = tuple((size - 1) * step + 1 for size, step in zip(kernel, self.dilation, strict=True))
        return Type("float32", (*x.shape[:-3], out, *_windows(x, span, self.stride, self.padding)))


class Pool(Op, frozen=True, kw_only=True):
    kernel: Pair
    stride: Pair
    padding: Padding = (0, 0, 0, 0)

    def _infer(self, *operands: Type) -> Type:
        (x,) = operands
        _require_float(x)
        _require(x.rank >= 3, f"takes [..., channels, height, width], not {x}")
        inside = all(pad < self.kernel[side % 2] for side, pad in enumerate(self.padding))
        _require(inside, "its padding must be smaller than its kernel")
        return Type("float32", (*x.shape[:-2], *_windows(x, self.kernel, self.stride, self.padding)))


@Traits(own_axes=3, rounding="extreme", keeps_finite=True, magnifies=False, is_layer=True)
class MaxPool2d(Pool, frozen=True):
    """`x`: the largest element of each whole window of x [..., channels, height, width].
    `padding` adds minus infinity at the top, left, bottom and right."""


@Traits(own_axes=3, rounding="sum", keeps_finite=True, magnifies=False, is_layer=True)
class AvgPool2d(Pool, frozen=True):
    """`x`: the mean of each whole window of x [..., channels, height, width].
    `padding` adds zeros, which count, at the top, left, bottom and right."""


@Traits(own_axes=1, rounding="approximate", keeps_finite=False, magnifies=False, is_layer=True)
class LayerNorm(Op, frozen=True, kw_only=True):
    """`x, weight, bias`: `(x - mean) / sqrt(variance + epsilon) * weight + bias` on the last axis.
    The variance divides by the count."""

    epsilon: Float

    arity, operand_names = (3, 3), ("x", "weight", "bias")

    def _infer(self, *operands: Type) -> Type:
        x, weight, bias = operands
        _require_float(*operands)
        _require(x.rank >= 1 and self.epsilon >= 0, "needs an axis, and an epsilon that is not negative")
        _require_stored(weight, "weight", x.shape[-1:])
        _require_stored(bias, "bias", x.shape[-1:])
        return Type("float32", x.shape)


@Traits(own_axes=2, rounding="sum", keeps_finite=False, magnifies=False, is_layer=True)
class Matmul(Op, frozen=True):
    """`a, b`: the matrix product of [..., m, k] and [..., k, n]. The leading axes broadcast."""

    arity = (2, 2)

    def _infer(self, *operands: Type) -> Type:
        a, b = operands
        _require_float(a, b)
        _require(min(a.rank, b.rank) >= 2 and a.shape[-1] == b.shape[-2], f"cannot multiply {a} by {b}")
        leading = _broadcast(*(operand._replace(shape=operand.shape[:-2]) for operand in operands))
        return Type("float32", (*leading, a.shape[-2], b.shape[-1]))


# Functions of one element


@Traits(own_axes=0, rounding="extreme", keeps_finite=True, magnifies=False, is_layer=True)
class Relu(Op, frozen=True):
    """`x`: `max(x, 0)`."""


@Traits(own_axes=0, rounding="exact", keeps_finite=True, magnifies=False, is_layer=True)
class LeakyRelu(Op, frozen=True, kw_only=True):
    """`x`: x where it is positive, else `slope * x`."""

    slope: Float


@Traits(own_axes=0, rounding="approximate", keeps_finite=True, magnifies=False, is_layer=True)
class Elu(Op, frozen=True, kw_only=True):
    """`x`: x where it is positive, else `alpha * (exp(x) - 1)`."""

    alpha: Float = 1.0


@Traits(own_axes=0, rounding="approximate", keeps_finite=True, magnifies=False, is_layer=True)
class Gelu(Op, frozen=True, kw_only=True):
    """`x`: `x / 2 * (1 + erf(x / sqrt(2)))` if `form` is `erf`, and
    `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))` if it is `tanh`."""

    form: Literal["erf", "tanh"]


@Traits(own_axes=0, rounding="approximate", keeps_finite=True, magnifies=False, is_layer=True)
class Silu(Op, frozen=True):
    """`x`: `x * sigmoid(x)`."""


@Traits(own_axes=0, rounding="approximate", keeps_finite=False, magnifies=False, is_layer=True)
class Mish(Op, frozen=True):
    """`x`: `x * tanh(softplus(x))`."""


@Traits(own_axes=0, rounding="approximate", keeps_finite=False, magnifies=False, is_layer=True)
class Softplus(Op, frozen=True):
    """`x`: `log(1 + exp(x))`, without overflow."""


@Traits(own_axes=0, rounding="approximate", keeps_finite=True, magnifies=False, is_layer=True)
class Tanh(Op, frozen=True):
    """`x`: the hyperbolic tangent."""


@Traits(own_axes=0, rounding="approximate", keeps_finite=False, magnifies=False, is_layer=True)
class Sigmoid(Op, frozen=True):
    """`x`: `1 / (1 + exp(-x))`."""


@Traits(own_axes=0, rounding="approximate", keeps_finite=False, magnifies=True, is_layer=False)
class Exp(Op, frozen=True):
    """`x`: e to the power of x."""


@Traits(own_axes=0, rounding="approximate", keeps_finite=False, magnifies=True, is_layer=False)
class Log(Op, frozen=True):
    """`x`: the natural logarithm."""


@Traits(own_axes=0, rounding="exact", keeps_finite=False, magnifies=True, is_layer=False)
class Sqrt(Op, frozen=True):
    """`x`: the square root."""


@Traits(own_axes=0, rounding="approximate", keeps_finite=False, magnifies=True, is_layer=False)
class Erf(Op, frozen=True):
    """`x`: the error function."""


@Traits(own_axes=0, rounding="exact", keeps_finite=False, magnifies=False, is_layer=False)
class Abs(Op, frozen=True):
    """`x`: the absolute value."""


@Traits(own_axes=0, rounding="exact", keeps_finite=False, magnifies=True, is_layer=False)
class Floor(Op, frozen=True):
    """`x`: the largest whole number that is not above x."""


@Traits(own_axes=0, rounding="approximate", keeps_finite=False, magnifies=False, is_layer=False)
class Sin(Op, frozen=True):
    """`x`: the sine, of radians."""


@Traits(own_axes=0, rounding="approximate", keeps_finite=False, magnifies=False, is_layer=False)
class Cos(Op, frozen=True):
    """`x`: the cosine, of radians."""


@Traits(own_axes=0, rounding="exact", keeps_finite=True, magnifies=True, is_layer=False)
class Cast(Op, frozen=True, kw_only=True):
    """`x`, of any type: x as type `to`. To int64 it rounds toward zero, and x must be finite and below 2**31
    in size. To bool it is `x != 0`."""

    to: Literal["float32", "int64", "bool"]

    def _infer(self, *operands: Type) -> Type:
        return Type(self.to, operands[0].shape)


# Functions of several elements, broadcast against each other


class Binary(Op, frozen=True):
    arity = (2, 2)


@Traits(own_axes=0, rounding="exact", keeps_finite=True, magnifies=False, is_layer=False)
class Add(Binary, frozen=True):
    """`a, b`: `a + b`."""


@Traits(own_axes=0, rounding="exact", keeps_finite=True, magnifies=False, is_layer=False)
class Sub(Binary, frozen=True):
    """`a, b`: `a - b`."""


@Traits(own_axes=0, rounding="exact", keeps_finite=True, magnifies=True, is_layer=False)
class Mul(Binary, frozen=True):
    """`a, b`: `a * b`."""


@Traits(own_axes=0, rounding="exact", keeps_finite=False, magnifies=True, is_layer=False)
class Div(Binary, frozen=True):
    """`a, b`: `a / b`."""


@Traits(own_axes=0, rounding="exact", keeps_finite=False, magnifies=True, is_layer=False)
class Fmod(Binary, frozen=True):
    """`a, b`: the exact remainder of `a / b` with the sign of a, as C's `fmod` gives it."""


@Traits(own_axes=0, rounding="approximate", keeps_finite=False, magnifies=True, is_layer=False)
class Pow(Binary, frozen=True):
    """`a, b`: a to the power of b."""


@Traits(own_axes=0, rounding="extreme", keeps_finite=False, magnifies=False, is_layer=False)
class Maximum(Binary, frozen=True):
    """`a, b`: the larger."""


@Traits(own_axes=0, rounding="extreme", keeps_finite=False, magnifies=False, is_layer=False)
class Minimum(Binary, frozen=True):
    """`a, b`: the smaller."""


class Comparison(Binary, frozen=True):
    def _infer(self, *operands: Type) -> Type:
        return Type("bool", super()._infer(*operands).shape)


@Traits(own_axes=0, rounding="exact", keeps_finite=False, magnifies=True, is_layer=False)
class Less(Comparison, frozen=True):
    """`a, b`: the bool `a < b`, which is false for NaN."""


@Traits(own_axes=0, rounding="exact", keeps_finite=False, magnifies=True, is_layer=False)
class Equal(Comparison, frozen=True):
    """`a, b`: the bool `a == b`, which is false for NaN."""


@Traits(own_axes=0, rounding="extreme", keeps_finite=False, magnifies=False, is_layer=False)
class Clip(Op, frozen=True):
    """`x, low, high`: `minimum(maximum(x, low), high)`. The bounds are stored, and may be infinite."""

    arity, operand_names = (3, 3), ("x", "low", "high")

    def _infer(self, *operands: Type) -> Type:
        x, low, high = operands
        _require(low.constant and high.constant, "its bounds must be stored tensors")
        result = super()._infer(*operands)
        _require(result.shape == x.shape, f"its bounds do not fit {x}")
        return result


@Traits(own_axes=0, rounding="exact", keeps_finite=False, magnifies=False, is_layer=False)
class Where(Op, frozen=True):
    """`condition, a, b`: a where the bool condition holds, else b. NaN in the other one has no effect."""

    arity = (3, 3)

    def _infer(self, *operands: Type) -> Type:
        _require(operands[0].dtype == "bool", f"its condition must be bool, not {operands[0]}")
        _require_float(*operands[1:])
        return Type("float32", _broadcast(*operands))


# Along one axis


class Reduction(Op, frozen=True, kw_only=True):
    axis: Index

    def _infer(self, *operands: Type) -> Type:
        (x,) = operands
        _require_float(x)
        _require_axis(x, self.axis)
        return Type("float32", _replaced(x.shape, self.axis))


@Traits(own_axes="axis", rounding="sum", keeps_finite=False, magnifies=False, is_layer=False)
class ReduceSum(Reduction, frozen=True):
    """`x`: the sum along `axis`, which is removed."""


@Traits(own_axes="axis", rounding="extreme", keeps_finite=False, magnifies=False, is_layer=False)
class ReduceMax(Reduction, frozen=True):
    """`x`: the largest element along `axis`, which is removed."""


@Traits(own_axes="axis", rounding="exact", keeps_finite=False, magnifies=True, is_layer=False)
class Argmax(Reduction, frozen=True):
    """`x`: the int64 index of the largest element along `axis`, which is removed. The first of equals wins.
    With a NaN there is no right index: a target that can report an error does so."""

    def _infer(self, *operands: Type) -> Type:
        return Type("int64", super()._infer(*operands).shape)


@Traits(own_axes="axis", rounding="exact", keeps_finite=False, magnifies=True, is_layer=False)
class TopK(Reduction, frozen=True, kw_only=True):
    """`x`: the int64 indices of the `count` largest elements along `axis`, from the largest down. Of equals,
    the earlier comes first, and minus zero equals zero. With a NaN there are no right indices: a target that
    can report an error does so."""

    count: Size

    def _infer(self, *operands: Type) -> Type:
        super()._infer(*operands)
        (x,) = operands
        _require(1 <= self.count <= x.shape[self.axis], f"axis {self.axis} of {x} has no top {self.count}")
        return Type("int64", _replaced(x.shape, self.axis, self.count))


@Traits(own_axes="axis", rounding="approximate", keeps_finite=False, magnifies=False, is_layer=True)
class Softmax(Reduction, frozen=True):
    """`x`: `exp(x) / sum(exp(x))` along `axis`, without overflow."""

    def _infer(self, *operands: Type) -> Type:
        super()._infer(*operands)
        return Type("float32", operands[0].shape)


# Layout


@Traits(own_axes="all", rounding="exact", keeps_finite=True, magnifies=False, is_layer=False)
class Reshape(Op, frozen=True, kw_only=True):
    """`x`, of any type: the same elements in row-major order, as `shape`."""

    shape: Shape

    def _infer(self, *operands: Type) -> Type:
        (x,) = operands
        _require(math.prod(self.shape) == x.size, f"cannot reshape {x} to {list(self.shape)}")
        return Type(x.dtype, self.shape)


@Traits(own_axes="all", rounding="exact", keeps_finite=True, magnifies=False, is_layer=False)
class Transpose(Op, frozen=True, kw_only=True):
    """`x`, of any type: axis i of the result is axis `axes[i]` of x."""

    axes: tuple[Index, ...]

    def _infer(self, *operands: Type) -> Type:
        (x,) = operands
        _require(sorted(self.axes) == list(range(x.rank)), f"{list(self.axes)} does not permute {x}")
        return Type(x.dtype, tuple(x.shape[axis] for axis in self.axes))


@Traits(own_axes="axis", rounding="exact", keeps_finite=True, magnifies=False, is_layer=False)
class Slice(Op, frozen=True, kw_only=True):
    """`x`, of any type: the elements from `start` up to but not including `stop`, along `axis`."""

    axis: Index
    start: Index
    stop: Index

    def _infer(self, *operands: Type) -> Type:
        (x,) = operands
        _require_axis(x, self.axis)
        inside = 0 <= self.start < self.stop <= x.shape[self.axis]
        _require(inside, f"{self.start}:{self.stop} is not inside axis {self.axis} of {x}")
        return Type(x.dtype, _replaced(x.shape, self.axis, self.stop - self.start))


@Traits(own_axes="axis", rounding="exact", keeps_finite=True, magnifies=False, is_layer=False)
class Concat(Op, frozen=True, kw_only=True):
    """`x, ...`, computed values of any one type: joined along `axis`."""

    axis: Index

    arity = (1, math.inf)

    def _infer(self, *operands: Type) -> Type:
        first = operands[0]
        for x in operands:
            _require_axis(x, self.axis)
            _require(not x.constant, "a stored tensor must pass through broadcast first")
            alike = _replaced(x.shape, self.axis) == _replaced(first.shape, self.axis)
            _require(alike and x.dtype == first.dtype, f"cannot join {first} and {x} on axis {self.axis}")
        length = sum(x.shape[self.axis] for x in operands)
        return Type(first.dtype, _replaced(first.shape, self.axis, length))


@Traits(own_axes="all", rounding="exact", keeps_finite=False, magnifies=False, is_layer=False)
class Broadcast(Op, frozen=True, kw_only=True):
    """`x`, of any type: repeated to fill `shape`. It also makes a stored tensor into a computed value."""

    shape: Shape

    def _infer(self, *operands: Type) -> Type:
        (x,) = operands
        result = Type(x.dtype, self.shape)
        _require(_broadcast(x, result) == self.shape, f"cannot broadcast {x} to {list(self.shape)}")
        return result


class Indexing(Op, frozen=True, kw_only=True):
    axis: Index

    arity = (2, 2)

    def _infer(self, *operands: Type) -> Type:
        x, indices = operands
        _require_float(x)
        _require_axis(x, self.axis)
        _require(indices.dtype == "int64", f"its indices must be int64, not {indices}")
        return Type("float32", _replaced(x.shape, self.axis, *indices.shape))


@Traits(own_axes="axis", rounding="exact", keeps_finite=False, magnifies=False, is_layer=False)
class Gather(Indexing, frozen=True):
    """`x, indices`: `numpy.take` of a float32 x along `axis`. Either the int64 indices are a stored vector,
    or x is a stored table and `axis` is 0. An index outside [0, size) has no right result: a target that can
    report an error does so."""

    def _infer(self, *operands: Type) -> Type:
        result, (x, indices) = super()._infer(*operands), operands
        plain = indices.rank == 1 if indices.constant else x.constant and self.axis == 0
        _require(plain, "needs a stored vector of indices, or a stored table and axis 0")
        return result


@Traits(own_axes="axis", rounding="exact", keeps_finite=True, magnifies=False, is_layer=False)
class TakeAlong(Indexing, frozen=True):
    """`x, indices`, both computed: `numpy.take_along_axis` of a float32 x. On every other axis than `axis`,
    the int64 indices have the size of x, or 1 to serve all of it. An index outside [0, size) has no right
    result: a target that can report an error does so."""

    def _infer(self, *operands: Type) -> Type:
        super()._infer(*operands)
        x, indices = operands
        _require(not (x.constant or indices.constant), "a stored tensor must pass through broadcast first")
        _require(indices.rank == x.rank, f"{indices} are no indices for {x}")
        result = Type("float32", _replaced(x.shape, self.axis, indices.shape[self.axis]))
        _require(_broadcast(result, indices) == result.shape, f"{indices} are no indices for {x}")
        return result


@Traits(own_axes=1, rounding="exact", keeps_finite=False, magnifies=True, is_layer=False)
class OneHot(Op, frozen=True, kw_only=True):
    """`indices`, int64: float32 with a new last axis of size `depth`, 1 at the index and 0 elsewhere.
    An index outside [0, depth) has no right result: a target that can report an error does so."""

    depth: Size

    def _infer(self, *operands: Type) -> Type:
        (indices,) = operands
        _require(indices.dtype == "int64", f"takes int64, not {indices}")
        return Type("float32", (*indices.shape, self.depth))


AnyOp = (
    Linear | Conv2d | MaxPool2d | AvgPool2d | LayerNorm | Matmul
    | Relu | LeakyRelu | Elu | Gelu | Silu | Mish | Softplus | Tanh | Sigmoid
    | Exp | Log | Sqrt | Erf | Abs | Floor | Sin | Cos | Cast
    | Add | Sub | Mul | Div | Fmod | Pow | Maximum | Minimum | Less | Equal | Clip | Where
    | ReduceSum | ReduceMax | Argmax | Softmax
    | Reshape | Transpose | Slice | Concat | Broadcast | Gather | OneHot
    | TopK | TakeAlong
)  # fmt: skip

OPS: dict[str, type[Op]] = {op.kind(): op for op in AnyOp.__args__}
