"""Looks up a call among the builtins and torch's functions, and names it in any refusal."""

from typing import Any, NoReturn

import numpy as np

from rebuild.errors import TRUST_CODE, GraphError, InputError, NoRule
from rebuild.readers.torchscript import builtins
from rebuild.readers.torchscript.interface import CHECK_SHAPE, Misfit, UnknownCall
from rebuild.readers.torchscript.saved import Script
from rebuild.symbolic_torch import functions
from rebuild.symbolic_torch.refusals import refuse, refuse_sampling
from rebuild.symbolic_torch.tensors import DType, Tensor, Unknown, promoted

_SYNONYMS = {
    "ops.prim.NumToTensor": "tensor",
    "ops.prim.data": "detach",
    "ops.prim.abs": "abs",
    "ops.prim.T": "numpy_T",
}
_RANDOM = "rand normal multinomial bernoulli uniform exponential poisson _standard_gamma"
MISUSES = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, InputError)


def aten_name(name: str) -> str:
    """ATen's name for what the code calls by this one. Empty if it is not one of ATen's functions."""
    space, _, last = name.rpartition(".")
    return last if space in ("torch", "ops.aten") else _SYNONYMS.get(name, "")


def call(name: str, args: list[Any], kwargs: dict[str, Any], script: Script) -> Any:
    short = aten_name(name)
    try:
        if name in builtins.CALLS:
            return builtins.CALLS[name](*args, **kwargs)
        if short in builtins.ON_PLAIN and not any(isinstance(x, Tensor) for x in (*args, *kwargs.values())):
            return builtins.ON_PLAIN[short](*args, **kwargs)
        if name == "ops.prim.NumToTensor" and type(args[0]) is float:
            kwargs = {"dtype": DType.float64}
        if short in functions.FUNCTIONS:
            return functions.call(functions.FUNCTIONS[short], args, _as_it_meant(short, args, kwargs, script))
    except NoRule as error:
        _unknown(f"{name} {error}")
    except GraphError as error:
        fail(f"{name}: {error.problem}")
    except MISUSES:
        if any(isinstance(x, Unknown) for x in args):
            _unknown(f"{name} on a value that is not known")
        given = [*(type(x).__name__ for x in args[:12]), *(f"{keyword}=" for keyword in kwargs)]
        refuse(f"uses {name} with arguments that rebuild does not follow ({', '.join(given)})")
    if short.startswith("_nested_tensor_from_mask"):
        refuse(
            "packs padded tokens into a nested tensor",
            "Build the TransformerEncoder with enable_nested_tensor=False, so that it acts as in training.",
        )
    if short.startswith(tuple(_RANDOM.split())):
        refuse_sampling(name)
    _unknown(f"{name}, which rebuild does not follow without running it")


def _unknown(use: str) -> NoReturn:
    raise UnknownCall(f"The module's code uses {use}.", TRUST_CODE)


def fail(cause: str) -> NoReturn:
    raise Misfit(
        f"The module's code fails on an observation of this shape ({cause}).",
        f"{CHECK_SHAPE} {TRUST_CODE.text}",
    )


def _as_it_meant(name: str, args: list[Any], kwargs: dict[str, Any], script: Script) -> dict[str, Any]:
    """The keywords that give a call the meaning that it had in the torch that wrote the file."""
    if name in ("div", "div_") and script.version < 4 and "float" not in promoted(*args):
        return {"rounding_mode": "trunc"} | kwargs
    if name == "full" and script.version < 5 and kwargs.get("dtype") is None:
        return kwargs | {"dtype": DType.float32}
    if name.startswith("floor_divide") and not script.is_from_torch_2:
        arrays = [x.read().array if isinstance(x, Tensor) else x for x in args]
        if any(x is None or np.min(x) < 0 for x in arrays):
            raise NoRule("on numbers that may be negative, which older torch rounded towards zero")
    return kwargs
