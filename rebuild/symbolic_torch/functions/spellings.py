"""Every function under the name by which Python code calls it, with the arguments that it takes there.

Both tables start from all of ATen's names. torch lacks some of them as functions or as methods, but code that
ran with torch does not call those.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from rebuild.symbolic_torch.functions import FUNCTIONS
from rebuild.symbolic_torch.functions.functional import FUNCTIONAL
from rebuild.symbolic_torch.tensors import DType, Function, Tensor, converted

DTYPES = {
    **DType.__members__, "float": DType.float32, "double": DType.float64, "int": DType.int32,
    "long": DType.int64,
}  # fmt: skip
"""The types by their names in `torch`."""

_CONVERSIONS = {name: DTYPES[name].name for name in ("float", "double", "int", "long", "bool")}
_TAKE_A_LIST = "view reshape permute expand repeat tile flip new_zeros new_ones"


def _one_by_one(name: str, position: int, /, *args: Any, **keywords: Any) -> Any:
    """A function whose last argument, a list of sizes or axes, may also be given as separate numbers."""
    numbers = args[position:]
    if numbers and all(type(number) is int for number in numbers):
        args = (*args[:position], list(numbers))
    return FUNCTIONS[name](*args, **keywords)


def _split(tensor: Tensor, split_size_or_sections: Any, dim: int = 0) -> Any:
    return FUNCTIONS["split"](tensor, split_size_or_sections, dim)


def _einsum(equation: str, *operands: Any) -> Any:
    return FUNCTIONS["einsum"](equation, operands[0] if isinstance(operands[0], Sequence) else operands)


TORCH: dict[str, Function] = {
    **FUNCTIONS,
    **{name: partial(_one_by_one, name, 0) for name in ("zeros", "ones")},
    **{f"linalg.{name}": FUNCTIONS[f"linalg_{name}"] for name in ("norm", "vector_norm", "cross")},
    **{f"nn.functional.{name}": function for name, function in FUNCTIONAL.items()},
    "broadcast_tensors": lambda *tensors: FUNCTIONS["broadcast_tensors"](tensors),
    "ger": FUNCTIONS["outer"],
    "split": _split,
    "einsum": _einsum,
}
"""The functions by their names after `torch.`"""

METHODS: dict[str, Function] = {
    **FUNCTIONS,
    **{name: partial(_one_by_one, name, 1) for name in _TAKE_A_LIST.split()},
    **{name: partial(converted, dtype=dtype) for name, dtype in _CONVERSIONS.items()},
    "ger": FUNCTIONS["outer"],
    "byte": partial(converted, dtype="uint8"),
    "where": lambda input, condition, other: FUNCTIONS["where"](condition, input, other),
}
"""The methods of a tensor, each of which takes the tensor first."""
