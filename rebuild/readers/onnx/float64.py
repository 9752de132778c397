"""Keeps the digits of a float64 normaliser, though every computed value is float32.

Arithmetic among stored tensors is done in float64, and rounded only where it meets the observation. Steps
that shift and scale a value are followed as one, so that its centre can be taken off before any rounding.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from rebuild.compose import layers
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, constant
from rebuild.readers.common.notes import Notes
from rebuild.readers.onnx.rules import TypedData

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
_COPIES = ("Cast", "CastLike", "Identity")
_LAYERS = ("Conv", "Einsum", "Gemm", "MatMul")
_LARGEST = float(np.finfo(np.float32).max)
_HARMLESS_SHIFT = 16
"""Up to this, a shift cancels so little that the file's own steps are right to about 1e-6."""
_TOO_COARSE = 0.01
"""Rounding an input by this many deviations changes what the policy sees, and is more than a note can say."""


class _Affine(NamedTuple):
    """`base * scale + shift`."""

    base: Value
    source: str
    """The float64 input whose rounding the base has suffered, or an empty string."""
    scale: Array
    shift: Array
    overflows: bool = False
    """Whether one of the steps had a number beyond float32's range."""

    def then(self, factor: Array | float, addend: Array | float, *stored: Array) -> "_Affine":
        overflows = self.overflows or any((np.abs(x) > _LARGEST).any() for x in stored)
        scale, shift = np.broadcast_arrays(self.scale * factor, self.shift * factor + addend)
        return self._replace(scale=scale, shift=shift, overflows=overflows)


class Float64:
    """Is shown each node in turn, after its rule has checked it and computed it in float32."""

    def __init__(self, inputs: Sequence[str]) -> None:
        """`inputs` are the names of the float64 inputs."""
        self._sources = {name: name for name in inputs}
        self._affine: dict[str, _Affine] = {}
        self._continued: set[str] = set()

    def refined(self, node: onnx.NodeProto, inputs: Sequence[TypedData | None], y: TypedData) -> TypedData:
        """The node's first result `y`, or a more exact one."""
        if not (inputs and inputs[0] and inputs[0].dtype == "float64"):
            return y
        operands = [x and x.data for x in inputs]
        if not any(isinstance(x, Value) for x in operands):
            # Before opset 11, a Clip's bounds are attributes.
            if node.op_type not in _ON_STORED or node.attribute:
                return y
            return y._replace(data=np.asarray(_ON_STORED[node.op_type](*operands)).reshape(y.data.shape))
        if y.dtype != "float64" or not isinstance(y.data, Value):
            return y
        sources = [self._sources[name] for name in node.input if name in self._sources]
        if sources and node.op_type not in _LAYERS:
            self._sources |= dict.fromkeys(node.output, sources[0])
        computed = [(at, x) for at, x in enumerate(operands) if isinstance(x, Value)]
        (at, x), name = computed[0], node.input[computed[0][0]]
        before = self._affine.get(name) or _Affine(x, self._sources.get(name, ""), np.ones(()), np.zeros(()))
        stored = [x.astype(np.float64) for x in operands if isinstance(x, np.ndarray)]
        after = _step(node, before, at, stored) if len(computed) == 1 else None
        if after is None or not ((np.abs(after.scale) <= _LARGEST) & np.isfinite(after.shift)).all():
            return y
        self._affine[node.output[0]] = after
        self._continued.add(name)
        return y if after is before else y._replace(data=_computed(after, y.data))

    def note_rounding(self, notes: Notes) -> None:
        """Tell of each float64 input whose normaliser magnifies its rounding to float32."""
        for name, affine in self._affine.items():
            if affine.source and name not in self._continued:
                what, distance = f"The input {affine.source!r}", np.abs(affine.shift)
                if (rounding := distance.max() * 2.0**-24) < _TOO_COARSE:
                    notes.note_rounding(what, distance, np.ones(()))
                    continue
                notes.doubt(
                    "precision",
                    f"{what} is float64, and one element varies so little around its mean that the float32 "
                    f"of an export can move it by {rounding:.0e} standard deviations, and the action too.",
                    "Take the mean off in float64 yourself, and export the policy without that step.",
                )


def _step(node: onnx.NodeProto, x: _Affine, at: int, stored: Sequence[Array]) -> _Affine | None:
    """The node's result if it only shifts and scales x, which is its operand number `at`."""
    match node.op_type, at:
        case operator, 0 if operator in _COPIES:
            return x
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
            weight, bias, mean, variance = (y.reshape(-1, *[1] * (x.base.rank - 2)) for y in stored)
            epsilon = next((it.f for it in node.attribute if it.name == "epsilon"), float(np.float32(1e-5)))
            return x.then(1.0, -mean).then(weight / np.sqrt(variance + epsilon), bias, *stored)
    return None


def _computed(affine: _Affine, plain: Value) -> Value:
    """`plain` is the result by the file's own step, which is kept where it is good enough."""
    base, source, scale, shift, overflows = affine
    if (scale == 1).all() and not (source or overflows):
        # A later step may magnify whatever float32 drops of the shift.
        rest = shift - shift.astype(np.float32)
        return base + shift + rest if rest.any() else plain
    # Products of round numbers are exact, as a jump after them may need.
    is_round = not ((scale * 1024 % 1).any() or (shift * 1024 % 1).any())
    if not overflows and (is_round or np.abs(shift).max() <= _HARMLESS_SHIFT):
        return plain
    mean, std = -shift / scale, 1 / scale
    fits = (np.abs(mean) <= _LARGEST) & (np.abs(std) <= _LARGEST)
    y = layers.standardize(base, np.where(fits, mean, 0), np.where(fits, std, 1))
    return y if fits.all() else y * constant(np.where(fits, 1, scale)) + np.where(fits, 0, shift)
