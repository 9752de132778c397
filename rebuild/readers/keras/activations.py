"""Keras's activations: by name, as layers, and as operations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rebuild.compose import activations as act
from rebuild.compose import arithmetic
from rebuild.compose.activations import Activation
from rebuild.errors import NoRule
from rebuild.graph import ops
from rebuild.graph.values import Value
from rebuild.readers.keras.config import is_of_keras
from rebuild.readers.keras.rules import Call, axis_of, is_operation, layer, operation, refuse

ELEMENTWISE: dict[str, Activation] = {
    "linear": act.identity,
    "relu": act.relu,
    "relu6": act.relu6,
    "leaky_relu": partial(act.leaky_relu, negative_slope=0.2),
    "elu": act.elu,
    "selu": act.selu,
    "celu": act.celu,
    "gelu": act.gelu,
    "silu": act.silu,
    "swish": act.silu,
    "mish": act.mish,
    "tanh": act.tanh,
    "sigmoid": act.sigmoid,
    "log_sigmoid": act.log_sigmoid,
    "softplus": act.softplus,
    "softsign": act.softsign,
    "squareplus": act.squareplus,
    "exponential": arithmetic.exp,
    "hard_tanh": act.hardtanh,
    "hard_sigmoid": act.hardsigmoid,
    "hard_silu": act.hardswish,
    "hard_swish": act.hardswish,
    "tanh_shrink": act.tanhshrink,
    "soft_shrink": act.softshrink,
    "hard_shrink": act.hardshrink,
}
# `softmax_v2` is the name of `tf.nn.softmax`.
OF_ROWS: dict[str, Activation] = {
    "softmax": Value.softmax,
    "softmax_v2": Value.softmax,
    "log_softmax": act.log_softmax,
    "log_softmax_v2": act.log_softmax,
}

_SINCE = {
    "swish": (2, 4),
    "gelu": (2, 5),
    "silu": (2, 4),
    "leaky_relu": (2, 6),
    "mish": (2, 12),
} | dict.fromkeys(
    (
        "celu",
        "squareplus",
        "hard_tanh",
        "hard_silu",
        "hard_swish",
        "tanh_shrink",
        "soft_shrink",
        "hard_shrink",
    ),
    (3, 0),
)
"""The first version that has each of the newer names. A file holds only the name of a user's own function."""
_VARIANTS = {"leaky_relu": "with a slope of 0.2", "gelu": "in its exact form"}
"""The names that mean other functions in other libraries."""


def activation_of(call: Call, setting: str = "activation") -> Activation:
    """The function that a setting names, or the layer that it holds."""
    if setting in call.layer.inner:
        return partial(call.run, setting)
    name = call.layer.settings.get(setting) or "linear"
    if isinstance(name, dict):
        if not is_of_keras(name):
            refuse(f"The activation {name['config']!r} of {call.layer} is custom code.")
        if name["config"] == "gelu" and ".ops" in name.get("module", "") and "keras" in name["module"]:
            return partial(act.gelu, form="tanh")  # That is the default of the operation.
        name = name["config"]
    if name in OF_ROWS:
        return OF_ROWS[name]
    if name not in ELEMENTWISE:
        refuse(f"The activation {name!r} of {call.layer} is custom code, or one that rebuild does not know.")
    version = call.context.version
    if version and version < _SINCE.get(name, ()):
        call.context.notes.doubt(
            "custom",
            f"This version of Keras had no activation {name!r}, so it may be a function of your own. The "
            "export has the one that Keras has now.",
            "If yours differs, describe the network with --architecture FILE.",
        )
    elif name in _VARIANTS and version < (3, 16):
        call.context.notes.specific.append(
            f"The activation {name!r} is taken to be Keras's, {_VARIANTS[name]}. This version of Keras saves "
            "any other function of that name in the same way."
        )
    if name == "hard_sigmoid" and version[:1] != (3,):
        if version[:1] != (2,):
            raise NoRule("with hard_sigmoid, which differs between Keras 2 and 3, in a file of neither")
        return lambda x: (x * 0.2 + 0.5).clip(0.0, 1.0)
    return partial(_before_turning, ELEMENTWISE[name])


def _before_turning(function: Activation, x: Value) -> Value:
    """A transposition stays last, where the next convolution or Dense layer does away with it."""
    return function(x.operands[0]).transpose(*x.op.axes) if isinstance(x.op, ops.Transpose) else function(x)


@layer("Activation")
def _activation(call: Call, x: Value, *, activation: Any = None) -> Value:
    return activation_of(call)(x)


@layer("ReLU")
@operation("ReLU")
def _relu(
    call: Call, x: Value, *, max_value: float | None = None, negative_slope: float = 0, threshold: float = 0
) -> Value:
    if max_value is None and not threshold:
        return (
            _leaky(call, x, negative_slope=negative_slope) if negative_slope else _before_turning(act.relu, x)
        )
    y = act.threshold(x, threshold, 0.0) if threshold else x
    y = y if max_value is None else y.clip(0.0, max_value)
    return y - act.relu(threshold - x) * negative_slope if negative_slope else y


@layer("LeakyReLU")
@operation("LeakyRelu", "nn.leaky_relu")
def _leaky(call: Call, x: Value, *, alpha: float | None = None, negative_slope: float | None = None) -> Value:
    slope = alpha if negative_slope is None else negative_slope
    if slope is None and call.layer.kind == "LeakyReLU":
        raise NoRule("without a slope")
    return _before_turning(partial(act.leaky_relu, negative_slope=0.2 if slope is None else slope), x)


@layer("ELU")
@operation("Elu", "nn.elu")
def _elu(call: Call, x: Value, *, alpha: float = 1.0) -> Value:
    return _before_turning(partial(act.elu, alpha=alpha), x)


@layer("PReLU", roles=lambda _: ["alpha"])
def _prelu(call: Call, x: Value, *, shared_axes: Sequence[int] | None) -> Value:
    shape = list(x.shape)
    for axis in shared_axes or ():
        shape[axis - 1] = 1
    return act.prelu(x, call.weight("alpha", *shape))


@layer("Softmax")
@operation("Softmax", "nn.softmax")
def _softmax(call: Call, x: Value, *, axis: int | list[int] | None = -1) -> Value:
    return x.softmax(_softmax_axis(call, x, axis))


@operation("LogSoftmax", "nn.log_softmax")
def _log_softmax(call: Call, x: Value, *, axis: int | list[int] | None = -1) -> Value:
    return act.log_softmax(x, _softmax_axis(call, x, axis))


def _softmax_axis(call: Call, x: Value, axis: int | list[int] | None) -> int:
    """No axis means the last one to TensorFlow, and all of them to Keras 3."""
    if axis is None and is_operation(call.layer):
        raise NoRule("over the whole batch")
    return axis_of(x, -1 if axis is None else axis)


def _plain(function: Activation) -> Callable[[Call, Value], Value]:
    return lambda call, x: function(x)


for _name, _spellings in {
    "relu": "Relu nn.relu",
    "tanh": "Tanh math.tanh",
    "sigmoid": "Sigmoid math.sigmoid",
    "softplus": "Softplus math.softplus",
    "exponential": "Exp math.exp",
    "silu": "Silu nn.silu",
    "selu": "Selu nn.selu",
}.items():
    operation(*_spellings.split())(_plain(ELEMENTWISE[_name]))
