"""The functions that work on each element, also in place."""

from functools import partial
from typing import Any

import numpy as np

from rebuild.compose import activations, arithmetic
from rebuild.compose.arithmetic import choose, equal
from rebuild.errors import NoRule
from rebuild.graph.values import Value
from rebuild.symbolic_torch.aten import pointwise
from rebuild.symbolic_torch.tensors import Function, Tensor, category, promoted, require_float32, value_of

_LARGEST = float(np.finfo(np.float32).max)


def _nan_to_num(x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None, *, dtype: str) -> Value:
    # The default is the largest number of the type, and in float32 that of float64 is infinity.
    largest = _LARGEST if dtype == "float32" else np.inf
    x = choose(equal(x, np.inf), largest if posinf is None else posinf, choose(equal(x, x), x, nan or 0.0))
    return choose(equal(x, -np.inf), -largest if neginf is None else neginf, x)


# A trace has these in smaller steps, so ATen's rules lack them.
_COMPOSITE = (
    "selu relu6 hardsigmoid hardswish log_sigmoid softshrink hardshrink threshold softsign tanhshrink"
)
_RULES: dict[str, pointwise.Rule] = {
    **pointwise.RULES,
    **{name: getattr(activations, name) for name in _COMPOSITE.split()},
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
# By the parameters that take tensors, and by the type of the result. "only" refuses operands of other types.
SIGNATURES = {
    ("input", "float"): "acos acosh asin asinh atan atanh cos cosh erf erfc exp exp2 expm1 log log10 log1p "
    "log2 reciprocal rsqrt sigmoid sin sinh sqrt tan tanh",
    ("input other", "float"): "atan2 copysign hypot logaddexp",
    ("input", "only float"): "celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid "
    "mish nan_to_num relu6 rrelu selu silu softplus softshrink softsign tanhshrink threshold",
    ("input exponent", "only float"): "pow",
    ("input tensor1 tensor2", "only float"): "addcmul",
    ("input end weight", "only float"): "lerp",
    ("input", "same"): "abs ceil floor neg relu round sign square trunc",
    ("input other", "same"): "add div floor_divide fmax fmin fmod maximum minimum mul remainder rsub sub",
    ("input min max", "same"): "clamp",
    ("input min", "same"): "clamp_min",
    ("input max", "same"): "clamp_max",
    ("input", "bool"): "isfinite isinf isnan logical_not signbit",
    ("input other", "bool"): "eq ge gt le logical_and logical_or logical_xor lt ne",
    ("input", "only bool"): "bitwise_not",
    ("input other", "only bool"): "bitwise_and bitwise_or bitwise_xor",
}
_WORDS = (None, "floor", "trunc", "none", "tanh")
_JUMPS = ("copysign", "ceil", "floor", "round", "sign", "trunc", "floor_divide", "fmod", "remainder")


def _pointwise(name: str, parameters: list[str], gives: str, /, *args: Any, **keywords: Any) -> Tensor:
    operands = [*args[: len(parameters)], *(keywords.pop(key, None) for key in parameters[len(args) :])]
    settings = args[len(parameters) :]
    if not any(isinstance(x, Tensor) for x in operands):
        raise NoRule("on plain numbers")
    for given in (*settings, *keywords.values()):
        if not isinstance(given, int | float) and given not in _WORDS:
            shown = f"{given!r:.40}" if isinstance(given, str) else f"a {type(given).__name__}"
            raise NoRule(f"with a setting that is not known: {shown}")
    dtype, rounds = promoted(*operands), keywords.get("rounding_mode") is not None
    if gives.startswith("only") and gives.removeprefix("only ") not in dtype:
        raise NoRule(f"in {dtype}")
    if "float" not in dtype and (gives == "float" or (name == "div" and not rounds)):
        dtype = "float32"
    dtype = "int64" if (name, dtype) == ("square", "bool") else dtype
    if name in _JUMPS or gives == "bool" or rounds:
        require_float32(dtype)
    if "float" not in dtype and name == "round" and (settings or keywords):
        raise NoRule(f"with decimals in {dtype}")
    values = [None if x is None else value_of(x, dtype) for x in operands]
    if name == "nan_to_num":
        keywords["dtype"] = dtype
    result = _RULES[name](*values, *settings, **keywords)
    if name in ("add", "sub") and dtype == "float64":
        # float32 is not enough for a normaliser's mean, so the rest of it follows.
        rests = (
            x.viewing(x.memory.rest) if isinstance(x, Tensor) and x.memory.rest else 0.0 for x in operands
        )
        result = result + _RULES[name](*rests, *settings, **keywords)
    shape = np.broadcast_shapes(*(x.shape for x in values if x is not None))
    result = pointwise.in_type("mul" if name in ("square", "floor_divide") else name, result, dtype)
    return Tensor.of(result.broadcast(*shape), "bool" if gives == "bool" else dtype)


def in_place(function: Function, /, input: Tensor, *args: Any, **keywords: Any) -> Tensor:
    result = function(input, *args, **keywords)
    if category(result.dtype) > category(input.dtype):
        raise NoRule(f"to put {result.dtype} into {input.dtype}")
    return input.write(value_of(result, input.dtype), [*args, *keywords.values()])


def _where(condition: Tensor, input: Any, other: Any) -> Tensor:
    dtype = promoted(input, other)
    return Tensor.of(choose(condition.read(), value_of(input, dtype), value_of(other, dtype)), dtype)


def _masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    return Tensor.of(choose(mask.read(), value_of(value, input.dtype), input.read()), input.dtype)


_EACH: dict[str, Function] = {
    name: partial(_pointwise, name, parameters.split(), gives)
    for (parameters, gives), names in SIGNATURES.items()
    for name in names.split()
}
_EACH |= {synonym: _EACH[name] for synonym, name in _SYNONYMS.items()} | {"masked_fill": _masked_fill}

FUNCTIONS: dict[str, Function] = {
    **_EACH,
    **{f"{name}_": partial(in_place, each) for name, each in _EACH.items()},
    "where": _where,
}
