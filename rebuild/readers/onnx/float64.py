"""Keeps the digits of a float64 normaliser, though every computed value is float32.

Arithmetic among stored tensors is done in float64, and rounded only where it meets the observation. Steps
that shift and scale a value are followed as one, so that its centre can be taken off before any rounding.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from rebuild import limits
from rebuild.compose import layers
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, constant
from rebuild.readers.common.notes import Notes
from rebuild.readers.onnx.rules import RULES, Data, TypedData

_ON_STORED: dict[str, Callable[..., Array]] = {
    "Abs": np.abs,
    "Add": np.add,
    "Clip": lambda x, low=None, high=None: x if low is high is None else np.clip(x, low, high),
    "Div": np.divide,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": lambda *xs: functools.reduce(np.maximum, xs),
    "Min": lambda *xs: functools.reduce(np.minimum, xs),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
}
_COPIES = ("Cast", "CastLike", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_ARITHMETIC = ("Add", "BatchNormalization", "Div", "Mul", "Sub")
_LAYERS = ("Conv", "Einsum", "Gemm", "MatMul")
_LARGEST = float(np.finfo(np.float32).max)
_HARMLESS_SHIFT = 16
"""Up to this, a shift cancels so little that the file's own steps are right to about 1e-6."""
_CANCELLING_SHIFT = 256
"""Beyond this, float32 may leave an error near the tolerance where a shift cancels."""
_TOO_COARSE = 0.01
"""Rounding an input by this many deviations changes what the policy sees, and is more than a note can say."""


class _Affine(NamedTuple):
    """`base * scale + shift`."""

    base: Value
    source: str
    """The float64 input whose rounding the base has suffered, or an empty string."""
    is_sum: bool
    """Whether the base is a rounded result of float64 arithmetic."""
    scale: Array
    shift: Array
    overflows: bool = False
    """Whether one of the steps had a number beyond float32's range."""
    earlier: float = 0.0
    """The largest shift that the base had been given before some other step, such as a Concat."""

    @property
    def distance(self) -> Array:
        """How far from zero the source's elements lie, in units of the result."""
        return np.asarray(np.abs(self.shift) + self.earlier * np.abs(self.scale))

    def then(self, factor: Array | float, addend: Array | float, *stored: Array) -> "_Affine":
        overflows = self.overflows or any((np.abs(x) > _LARGEST).any() for x in stored)
        scale, shift = np.broadcast_arrays(self.scale * factor, self.shift * factor + addend)
        return self._replace(scale=scale, shift=shift, overflows=overflows)


class Float64:
    """Is shown each node in turn, after its rule has checked it and computed it in float32."""

    def __init__(self, inputs: Sequence[str], notes: Notes) -> None:
        """`inputs` are the names of the float64 inputs."""
        self._notes = notes
        self._sources = {name: name for name in inputs}
        self._sums: set[str] = set()
        """The tensors that float64 arithmetic has made, and whose last digits are therefore lost."""
        self._affine: dict[str, _Affine] = {}
        self._continued: set[str] = set()
        self._shifts: dict[str, float] = {}
        """For each tensor that comes from a float64 input, the largest shift on the way."""

    def refined(self, node: onnx.NodeProto, inputs: Sequence[TypedData | None], y: TypedData) -> TypedData:
        """The node's first result `y`, or a more exact one."""
        operator, operands = node.op_type, [x and x.data for x in inputs]
        is_wide = bool(inputs and inputs[0] and inputs[0].dtype == "float64")
        if not isinstance(y.data, Value):
            # Before opset 11, a Clip's bounds are attributes.
            if not is_wide or operator not in _ON_STORED or node.attribute:
                return y
            return y._replace(data=np.asarray(_ON_STORED[operator](*operands)).reshape(y.data.shape))
        # A product in float32 rounds harmlessly, but magnifies what float64 steps before it have lost.
        goes_on = operator in ("Div", "Mul", *_COPIES) and not self._affine.keys().isdisjoint(node.input)
        if "float" not in y.dtype or not (is_wide or goes_on):
            return y
        self._follow(node, operands)
        limits.spend(elements=sum(self._affine[x].scale.size for x in node.input if x in self._affine))
        computed = [(at, x) for at, x in enumerate(operands) if isinstance(x, Value)]
        if len(computed) != 1:
            return y
        ((at, x),) = computed
        before = self._as_affine(name := node.input[at], x)
        stored = [x.astype(np.float64) for x in operands if x is not None and not isinstance(x, Value)]
        after = _step(node, before, at, stored, y.data.shape)
        if after is None or not ((np.abs(after.scale) <= _LARGEST) & np.isfinite(after.shift)).all():
            return y
        self._affine[node.output[0]] = after
        self._continued.add(name)
        return y if operator in _COPIES else y._replace(data=_computed(after, y.data))

    def _as_affine(self, name: str, x: Value) -> _Affine:
        unchanged = _Affine(x, self._sources.get(name, ""), name in self._sums, np.ones(()), np.zeros(()))
        return self._affine.get(name, unchanged._replace(earlier=self._shifts.get(name, 0.0)))

    def _follow(self, node: onnx.NodeProto, operands: Sequence[Data | None]) -> None:
        operator = node.op_type
        if operator in (*_LAYERS, *_ARITHMETIC) or (
            RULES[operator].takes_data and not self._sums.isdisjoint(node.input)
        ):
            self._sums.update(node.output)
        if operator not in _LAYERS:
            if sources := [self._sources[name] for name in node.input if name in self._sources]:
                self._sources |= dict.fromkeys(node.output, sources[0])
                shifts = (
                    float(self._affine[name].distance.max())
                    if name in self._affine
                    else self._shifts.get(name, 0.0)
                    for name in node.input
                )
                self._shifts |= dict.fromkeys(node.output, max(shifts))
        elif operator in ("Conv", "Gemm") and len(operands) > 2 and isinstance(operands[2], np.ndarray):
            self._doubt_cancelling(operands[2])

    def _doubt_cancelling(self, shift: Array) -> None:
        """Samples would not show this, as they hardly fall where the large terms cancel."""
        if (largest := np.abs(shift).max()) > _CANCELLING_SHIFT:
            self._notes.doubt(
                "precision",
                f"The file adds numbers of up to {largest:.0e} to a result in float64, as when a normaliser "
                "is merged into a layer. If these nearly cancel, float32 loses digits that the action needs.",
                "Export the policy with the mean taken off first, as a step of its own.",
            )

    def report(self) -> None:
        """After the last node, tell of each rounding to float32 that a normaliser magnifies."""
        for affine in (affine for name, affine in self._affine.items() if name not in self._continued):
            what, distance = f"The input {affine.source!r}", affine.distance
            if affine.is_sum:
                self._doubt_cancelling(affine.shift)
            if affine.source and (rounding := distance.max() * 2.0**-24) > _TOO_COARSE:
                self._notes.doubt(
                    "precision",
                    f"{what} is float64, and one element varies so little around its mean that the float32 "
                    f"of an export can move it by {rounding:.0e} standard deviations, and the action too.",
                    "Take the mean off in float64 yourself, and export the policy without that step.",
                )
            elif affine.source:
                self._notes.note_rounding(what, distance, np.ones(()))


def _step(
    node: onnx.NodeProto, x: _Affine, at: int, stored: Sequence[Array], shape: tuple[int, ...]
) -> _Affine | None:
    """The node's result if it only shifts and scales x, which is its operand number `at`."""
    match node.op_type, at:
        case operator, 0 if operator in _COPIES:
            whole = np.broadcast_shapes(x.base.shape, x.scale.shape)
            if shape == whole:
                return x
            scale, shift = (np.broadcast_to(y, whole).reshape(shape) for y in (x.scale, x.shift))
            return x._replace(base=x.base.broadcast(*whole).reshape(*shape), scale=scale, shift=shift)
        case "Neg", _:
            return x.then(-1.0, 0.0)
        case "Add", _:
            return x.then(1.0, stored[0], *stored)
        case "Sub", _:
            return x.then(-1.0, stored[0], *stored) if at else x.then(1.0, -stored[0], *stored)
        case "Mul", _:
            return x.then(stored[0], 0.0, *stored)
        case "Div", 0:
            return x.then(1 / stored[0], 0.0, *stored)
        case "BatchNormalization", 0:
            weight, bias, mean, variance = (y.reshape(-1, *[1] * (len(shape) - 2)) for y in stored)
            epsilon = next(
                (given.f for given in node.attribute if given.name == "epsilon"), float(np.float32(1e-5))
            )
            return x.then(1.0, -mean).then(weight / np.sqrt(variance + epsilon), bias, *stored)
    return None


def _computed(affine: _Affine, plain: Value) -> Value:
    """`plain` is the result by the file's own step, which is kept where it is good enough."""
    base, source, is_sum, scale, shift, overflows, _ = affine
    if (np.abs(scale) == 1).all() and not (source or is_sum or overflows):
        # A later step may magnify whatever float32 drops of the shift.
        rest = shift - shift.astype(np.float32)
        return (base if (scale == 1).all() else base * scale) + shift + rest if rest.any() else plain
    # Products of round numbers are exact, as a jump after them may need.
    is_round = not ((scale * 1024 % 1).any() or (shift * 1024 % 1).any())
    if not overflows and (is_round or np.abs(shift).max() <= _HARMLESS_SHIFT):
        return plain
    mean, std = -shift / scale, 1 / scale
    fits = (np.abs(mean) <= _LARGEST) & (np.abs(std) <= _LARGEST)
    y = layers.standardize(base, np.where(fits, mean, 0), np.where(fits, std, 1))
    return y if fits.all() else y * constant(np.where(fits, 1, scale)) + np.where(fits, 0, shift)
