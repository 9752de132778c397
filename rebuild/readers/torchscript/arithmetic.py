"""The calls that work on each element, also in place, and those that reduce along axes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from rebuild.compose import activations, arithmetic, aten
from rebuild.compose.arithmetic import choose, equal
from rebuild.errors import NoRule
from rebuild.graph.values import Value
from rebuild.readers.torchscript.tensors import (
    Tensor,
    kind,
    named_type,
    promoted,
    require_float32,
    value_of,
)  # fmt: skip

Rule = Callable[..., Any]
_LARGEST = float(np.finfo(np.float32).max)


def _nan_to_num(x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None, *, dtype: str) -> Value:
    # The default is the largest number of the type, and in float32 that of float64 is infinity.
    largest = _LARGEST if dtype == "float32" else np.inf
    x = choose(equal(x, np.inf), largest if posinf is None else posinf, choose(equal(x, x), x, nan or 0.0))
    return choose(equal(x, -np.inf), -largest if neginf is None else neginf, x)


def _rrelu(x: Value, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Value:
    if training:
        raise NoRule("in training mode, where it samples")
    return activations.leaky_relu(x, (lower + upper) / 2)


_RULES: dict[str, Rule] = {
    **aten.RULES,
    **{name: getattr(activations, name) for name in ("selu", "relu6", "hardsigmoid", "hardswish")},
    **{name: getattr(activations, name) for name in ("log_sigmoid", "softshrink", "hardshrink", "threshold")},
    "rrelu": _rrelu,
    "nan_to_num": _nan_to_num,
    "floor_divide": arithmetic.floor_divide,
    "square": lambda x: x * x,
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "addcmul": lambda x, a, b, *, value=1: x + a * value * b,
    "isfinite": lambda x: arithmetic.less(arithmetic.absolute(x), np.inf),
}
_SYNONYMS = {
    "clip": "clamp", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub",
    "absolute": "abs", "negative": "neg", "arctan": "atan", "arctan2": "atan2", "__and__": "bitwise_and",
    "__or__": "bitwise_or", "__xor__": "bitwise_xor",
}  # fmt: skip
_POINTWISE = {
    # By how many of the first arguments are operands, and by the type of the result.
    (1, "float"): "acos acosh asin asinh atan atanh cos cosh erf erfc exp exp2 expm1 log log10 log1p log2 "
    "reciprocal rsqrt sigmoid sin sinh sqrt tan tanh",
    (2, "float"): "atan2 hypot logaddexp",
    (1, "only float"): "celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid mish "
    "nan_to_num relu6 rrelu selu silu softplus softshrink threshold",
    (2, "only float"): "pow",
    (3, "only float"): "addcmul lerp",
    (1, "same"): "abs ceil floor neg relu round sign square trunc",
    (2, "same"): "add clamp_max clamp_min div floor_divide fmod maximum minimum mul remainder rsub sub",
    (3, "same"): "clamp",
    (1, "bool"): "isfinite isinf isnan logical_not",
    (2, "bool"): "eq ge gt le logical_and logical_or logical_xor lt ne",
    (1, "only bool"): "bitwise_not",
    (2, "only bool"): "bitwise_and bitwise_or bitwise_xor",
}
_KEYWORDS = {"alpha", "approximate", "decimals", "rounding_mode", "value"}
_WORDS = (None, "floor", "trunc", "none", "tanh")
_JUMPS = ("ceil", "floor", "round", "sign", "trunc", "floor_divide", "fmod", "remainder")


def _pointwise(name: str, count: int, gives: str, /, *args: Any, **kwargs: Any) -> Tensor:
    operands, settings = args[:count], args[count:]
    if not any(isinstance(x, Tensor) for x in operands):
        raise NoRule("on plain numbers")
    if kwargs.keys() - _KEYWORDS:
        raise NoRule(f"with {min(kwargs.keys() - _KEYWORDS)}=")
    if not all(isinstance(it, int | float) or it in _WORDS for it in (*settings, *kwargs.values())):
        raise NoRule("with a setting that is not known")
    dtype, rounds = promoted(*operands), kwargs.get("rounding_mode") is not None
    if gives.startswith("only") and gives[5:] not in dtype:
        raise NoRule(f"in {dtype}")
    if kind(dtype) < 2 and (gives == "float" or (name == "div" and not rounds)):
        dtype = "float32"
    dtype = "int64" if (name, dtype) == ("square", "bool") else dtype
    if name in _JUMPS or gives == "bool" or rounds:
        require_float32(dtype)
    if kind(dtype) < 2 and name == "round" and (settings or kwargs):
        raise NoRule(f"with decimals in {dtype}")
    values = [None if x is None else value_of(x, dtype) for x in operands]
    if name == "nan_to_num":
        kwargs["dtype"] = dtype
    result = _RULES[name](*values, *settings, **kwargs)
    if name in ("add", "sub") and dtype == "float64":
        # float32 is not enough for a normaliser's mean, so the rest of it follows.
        first, second = (
            x.viewing(x.memory.rest) if isinstance(x, Tensor) and x.memory.rest else 0.0 for x in operands
        )
        result = result + _RULES[name](first, second, *settings, **kwargs)
    shape = np.broadcast_shapes(*(x.shape for x in values if x is not None))
    result = aten.in_type("mul" if name in ("square", "floor_divide") else name, result, dtype)
    return Tensor.of(result.broadcast(*shape), "bool" if gives == "bool" else dtype)


def _in_place(rule: Rule, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    result = rule(x, *args, **kwargs)
    if kind(result.dtype) > kind(x.dtype):
        raise NoRule(f"to put {result.dtype} into {x.dtype}")
    return x.write(value_of(result, x.dtype), args)


def _where(condition: Tensor, a: Any, b: Any) -> Tensor:
    dtype = promoted(a, b)
    return Tensor.of(choose(condition.read(), value_of(a, dtype), value_of(b, dtype)), dtype)


def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return Tensor.of(choose(mask.read(), value_of(value, x.dtype), x.read()), x.dtype)


def _reduced(rule: Rule, x: Tensor, dim: Any, keepdim: bool, dtype: str) -> Tensor:
    """`rule(value, axes)` along one axis, several, or all for none."""
    dims = [] if dim is None else dim if isinstance(dim, list) else [dim]
    value = x.read().reshape(*(x.shape or (1,)))
    axes = [x.axis(dim) for dim in dims] or list(range(value.rank))
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]
    return Tensor.of(rule(value, axes).reshape(*shape), dtype)


def _as(x: Tensor, dtype: int | None, default: str | None = None) -> Tensor:
    """A reduction's operand, in the type that it is to work in."""
    name = named_type(dtype, default or x.dtype)
    return Tensor.of(value_of(x, name), name)


def _total(name: str) -> Rule:
    def rule(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: int | None = None) -> Tensor:
        x = _as(x, dtype, x.dtype if kind(x.dtype) == 2 else "float32" if name == "logsumexp" else "int64")
        if kind(x.dtype) < 2 and (name == "mean" or x.dtype != "int64"):
            raise NoRule(f"in {x.dtype}")
        return _reduced(aten.RULES[name], x, dim, keepdim, x.dtype)

    return rule


def _along(rule: Rule, dtype: str | None = None) -> Rule:
    return lambda x, dim=None, keepdim=False: _reduced(rule, x, dim, keepdim, dtype or x.dtype)


def _logical(rule: Rule) -> Rule:
    def along(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        dtype = "uint8" if x.dtype == "uint8" else "bool"
        return _reduced(rule, _as(x, None, "bool"), None if dim is None else x.axis(dim), keepdim, dtype)

    return along


def _extreme(name: str) -> Rule:
    def rule(x: Tensor, other: Any = None, keepdim: bool = False) -> Any:
        if isinstance(other, Tensor):
            return CALLS[f"{name}imum"](x, other)
        largest = CALLS[f"a{name}"](x, other, keepdim)
        return largest if other is None else (largest, CALLS[f"arg{name}"](x, other, keepdim))

    return rule


def _spread(finish: Rule) -> Rule:
    def rule(
        x: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
    ) -> Tensor:
        if type(dim) is bool:
            dim, unbiased = None, dim
        lost = int(unbiased) if correction is None else correction

        def spread(value: Value, axes: list[int]) -> Any:
            if lost >= np.prod([value.shape[axis] for axis in axes]):
                raise NoRule("of too few elements")
            return finish(aten.RULES["var"](value, axes, correction=lost))

        return _reduced(spread, x, dim, keepdim, x.dtype)

    return rule


def _norm(x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    x, norm = _as(x, dtype), aten.RULES["linalg_vector_norm"]
    return _reduced(lambda value, axes: norm(value, 2 if p is None else p, axes), x, dim, keepdim, x.dtype)


def _linalg_norm(x: Tensor, p: Any = None, dim: Any = None, *rest: Any, **kwargs: Any) -> Tensor:
    if p is not None and len(dim or x.shape) != 1:
        raise NoRule("of a matrix")
    return _norm(x, p, dim, *rest, **kwargs)


def _softmax(rule: Rule) -> Rule:
    def along(x: Tensor, dim: int, dtype: int | None = None) -> Tensor:
        x = _as(x, dtype)
        return Tensor.of(rule(x.read(), x.axis(dim)), x.dtype)

    return along


_EACH: dict[str, Rule] = {
    name: functools.partial(_pointwise, name, *signature)
    for signature, names in _POINTWISE.items()
    for name in names.split()
}
_EACH |= {synonym: _EACH[name] for synonym, name in _SYNONYMS.items()} | {"masked_fill": _masked_fill}

CALLS: dict[str, Rule] = {
    **_EACH,
    **{f"{name}_": functools.partial(_in_place, rule) for name, rule in _EACH.items()},
    **{name: _total(name) for name in ("sum", "mean", "prod", "logsumexp")},
    **{name: _along(aten.RULES[name]) for name in ("amax", "amin")},
    **{name: _along(aten.RULES[name], "int64") for name in ("argmax", "argmin")},
    "where": _where,
    "any": _logical(aten.RULES["amax"]),
    "all": _logical(aten.RULES["amin"]),
    "max": _extreme("max"),
    "min": _extreme("min"),
    "var": _spread(activations.identity),
    "std": _spread(arithmetic.sqrt),
    "norm": _norm,
    "linalg_vector_norm": _norm,
    "linalg_norm": _linalg_norm,
    "frobenius_norm": lambda x, dim=None, keepdim=False: _norm(x, 2, dim, keepdim),
    "softmax": _softmax(Value.softmax),
    "log_softmax": _softmax(activations.log_softmax),
}
