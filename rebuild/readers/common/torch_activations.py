"""The activations of `torch.nn` that have no weights, by class and arguments."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rebuild.compose import activations as act
from rebuild.compose.activations import Activation
from rebuild.containers.arrays import as_float, as_int
from rebuild.containers.records import Global, describe
from rebuild.errors import UnsupportedError
from rebuild.graph.values import Value


def _gelu(x: Value, approximate: str) -> Value:
    return act.gelu(x, "tanh" if approximate == "tanh" else "erf")


def _along(function: Callable[[Value, int], Value]) -> Callable[[Value, int | None], Value]:
    def apply(x: Value, dim: int | None) -> Value:
        if dim is None and x.rank == 1:
            dim = -1
        if dim is None or dim in (0, -x.rank - 1):
            raise UnsupportedError("A softmax activation mixes the samples of a batch, or has no stated dim.")
        return function(x, dim - 1 if dim > 0 else dim)

    return apply


# Each class's function, and its constructor's parameters but for `inplace`, in order, with their defaults.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], dict[str, Any]]] = {
    "Identity": (act.identity, {}),
    "ReLU": (act.relu, {}),
    "ReLU6": (act.relu6, {}),
    "Tanh": (act.tanh, {}),
    "Sigmoid": (act.sigmoid, {}),
    "SiLU": (act.silu, {}),
    "Mish": (act.mish, {}),
    "SELU": (act.selu, {}),
    "Softsign": (act.softsign, {}),
    "Hardswish": (act.hardswish, {}),
    "Hardsigmoid": (act.hardsigmoid, {}),
    "LogSigmoid": (act.log_sigmoid, {}),
    "Tanhshrink": (act.tanhshrink, {}),
    "LeakyReLU": (act.leaky_relu, {"negative_slope": 0.01}),
    "ELU": (act.elu, {"alpha": 1.0}),
    "CELU": (act.celu, {"alpha": 1.0}),
    "GELU": (_gelu, {"approximate": "none"}),
    "Softplus": (act.softplus, {"beta": 1.0, "threshold": 20.0}),
    "Hardtanh": (act.hardtanh, {"min_val": -1.0, "max_val": 1.0}),
    "Softshrink": (act.softshrink, {"lambd": 0.5}),
    "Hardshrink": (act.hardshrink, {"lambd": 0.5}),
    "Threshold": (act.threshold, {"threshold": None, "value": None}),
    "RReLU": (
        lambda x, lower, upper: act.leaky_relu(x, (lower + upper) / 2),
        {"lower": 1 / 8, "upper": 1 / 3},
    ),
    "Softmax": (_along(Value.softmax), {"dim": None}),
    "Softmin": (_along(lambda x, axis: (-x).softmax(axis)), {"dim": None}),
    "LogSoftmax": (_along(act.log_softmax), {"dim": None}),
}

PRELU = Global("torch.nn.modules.activation", "PReLU")
"""The one activation with weights, which only its reader can find."""


def is_activation(cls: Any) -> bool:
    """Whether `cls` is a class that this module knows."""
    if not isinstance(cls, Global) or cls.name not in _ACTIVATIONS:
        return False
    return cls.module == (
        "torch.nn.modules.linear" if cls.name == "Identity" else "torch.nn.modules.activation"
    )


def from_call(cls: Global, args: Sequence[Any] = (), keywords: Mapping[str, Any] | None = None) -> Activation:
    """What `cls(*args, **keywords)` computes in evaluation mode."""
    parameters = _ACTIVATIONS[cls.name][1]
    given = dict(zip([*parameters, "inplace"], args, strict=False)) | dict(keywords or {})
    unknown = [describe(name) for name in given if name not in (*parameters, "inplace")]
    if cls.name != "Identity" and (unknown or len(args) > len(parameters) + 1):
        raise UnsupportedError(
            f"{cls} has arguments that rebuild does not know: {', '.join(unknown) or describe(args)}."
        )
    return from_attributes(cls, given)


def from_attributes(cls: Global, attributes: Mapping[str, Any]) -> Activation:
    """What a saved instance of `cls` computes in evaluation mode."""
    function, parameters = _ACTIVATIONS[cls.name]
    values = [_setting(cls, name, attributes.get(name, default)) for name, default in parameters.items()]
    return lambda x: function(x, *values)


def _setting(cls: Global, name: str, value: Any) -> Any:
    what = f"{name} of {cls.name}"
    if name == "dim":
        return None if value is None else as_int(value, what)
    if name != "approximate":
        return as_float(value, what)
    if value not in ("none", "tanh"):
        raise UnsupportedError(f"The {what} is {describe(value)}, which rebuild does not know.")
    return value
