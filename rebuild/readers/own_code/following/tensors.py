"""torch's functions, and a tensor's attributes, for arguments that may be unknown."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rebuild import limits
from rebuild.errors import GraphError, NoRule, TooLarge, UnsupportedError
from rebuild.readers.own_code.following.run import NOT_FOLLOWED, Run, is_learned
from rebuild.readers.own_code.following.values import (
    NOISE,
    Builtin,
    Cause,
    External,
    LongRange,
    NdArray,
    Slot,
    Unknown,
    tensor_in,
)
from rebuild.readers.own_code.settings import OBSERVATION_TYPE
from rebuild.symbolic_torch import functions
from rebuild.symbolic_torch.functions import FUNCTIONS, layers, pointwise, reductions
from rebuild.symbolic_torch.functions.spellings import DTYPES, METHODS, TORCH
from rebuild.symbolic_torch.tensors import (
    CPU,
    Device,
    DType,
    Fields,
    Function,
    Tensor,
    category,
    converted,
    type_of,
)

MOVES = ("to", "cuda", "cpu", "float", "double", "type", "type_as", "contiguous", "requires_grad_")
_KEEP_NOISE = """detach numpy clone copy astype view reshape flatten squeeze unsqueeze item expand_as view_as
    array asarray float32"""
_DEVICE = re.compile(r"dev|dvc|cuda|gpu|cpu|mps|rank|acceler", re.IGNORECASE)
_CHANGE_NO_RESULT = """no_grad inference_mode enable_grad set_grad_enabled compile autograd.Variable
    jit.script jit.export jit.ignore jit.unused jit.script_method"""
_GPU = Device("cuda")
_NEVER_VIEWS = {
    *pointwise.FUNCTIONS,
    *reductions.FUNCTIONS,
    *layers.FUNCTIONS,
    "cat",
    "stack",
    "clone",
    "gather",
}
_TYPED = {
    "Tensor": "float32", "FloatTensor": "float32", "DoubleTensor": "float64", "LongTensor": "int64",
    "IntTensor": "int32", "ByteTensor": "uint8", "BoolTensor": "bool",
}  # fmt: skip
_FILLED = ("zeros", "ones", "full", "empty")
_COUNTED = ("arange", "linspace", "eye")
_DRAWS = ("multinomial", "bernoulli")
_ONLY_OF_ARRAYS = ("astype", "copy")
CANNOT_COMPUTE = (
    GraphError, NoRule, UnsupportedError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError,
)  # fmt: skip


def apply(run: Run, name: str, function: Function, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """A function of `symbolic_torch`. `name` is what the code calls it."""
    keywords = {key: _device(given) if key == "device" else _dtype(given) for key, given in keywords.items()}
    if run.has_unknown(args, keywords):
        return _failed(run, name, run.derived(name, [args, keywords]), args, keywords)
    try:
        result = functions.call(function, _unwrapped(run, args), _unwrapped(run, keywords))
    except CANNOT_COMPUTE as error:
        unknown = run.unknown(name, why_not(run, name, error), [args, keywords])
        return _failed(run, name, unknown, args, keywords)
    return _as_python_gives_it(result)


def why_not(run: Run, name: str, error: Exception) -> str:
    """Why a call's result is unknown. An error that torch would raise too is raised as the code's."""
    if isinstance(error, TooLarge):
        return f"gives a value that is too large: {error.problem}"
    if isinstance(error, GraphError):
        run.fail("RuntimeError", f"{name}: {error.problem}")
    if isinstance(error, UnsupportedError):
        return error.problem.removeprefix("The module's code ").removesuffix(".")
    return f"{NOT_FOLLOWED} {error if isinstance(error, NoRule) else 'with these arguments'}"


def _failed(run: Run, name: str, unknown: Unknown, args: Sequence[Any], keywords: dict[str, Any]) -> Unknown:
    """The result of a call that cannot be computed. It may have written to a tensor, or be a view of one."""
    short = name.rpartition(".")[2]
    in_place = keywords.get("inplace", False) is not False or any(x is True for x in args[1:])
    if short.endswith("_") or (in_place and short in pointwise.FUNCTIONS):
        run.spoil(args[:1], unknown)
    run.spoil(keywords.get("out"), unknown)
    return unknown if short in _NEVER_VIEWS else replace(unknown, aliases=tuple(args))


def not_followed(run: Run, name: str, /, *args: Any, **keywords: Any) -> Unknown:
    return _failed(run, name, run.unknown(name, operands=[args, keywords]), args, keywords)


def _device(given: Any) -> Any:
    return None if given is None else CPU if given in (CPU, "cpu") else _GPU


def _dtype(given: Any) -> Any:
    if isinstance(given, Unknown) and given.key == OBSERVATION_TYPE:
        return DType.float32
    plain = {"builtins.float": DType.float64, "builtins.int": DType.int64, "builtins.bool": DType.bool}
    return plain.get(given.name, given) if isinstance(given, External) else given


def _unwrapped(run: Run, value: Any) -> Any:
    value = run.current(value)
    if isinstance(value, NdArray):
        if value.tensor.rank:
            run.fail("TypeError", "torch is given a NumPy array in place of a tensor")
        return value.tensor
    if isinstance(value, dict):
        return {key: _unwrapped(run, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_unwrapped(run, item) for item in value)
    return value


def _as_python_gives_it(result: Any) -> Any:
    if hasattr(result, "_fields"):
        return Fields.of(result._fields, result)
    return tuple(result) if isinstance(result, list) else result


def from_data(run: Run, data: Any, dtype: str | None, plain_float: str) -> Tensor:
    """A new tensor of a number, an array, a tensor or nested lists of them. Nothing in `data` is unknown."""
    parts = [part for part in run.leaves(data) if not isinstance(part, list | tuple | range)]
    if any(isinstance(part, LongRange) for part in parts):
        raise NoRule(f"past the limit of {limits.SOURCE_ITEMS:,} items")
    if not any(map(tensor_in, parts)):
        plain = _unwrapped(run, list(data) if isinstance(data, range) else data)
        is_float = any(type(part) is float for part in parts)
        chosen = dtype or (plain_float if is_float else None)
        made: Tensor = FUNCTIONS["tensor"](plain, dtype=chosen and DType[chosen])
        return made
    types = (plain_float if _is_pythons_float(part) else type_of(tensor_in(part) or part) for part in parts)
    widest = max(types, key=lambda name: (category(name), name == "float64"))
    stacked: Tensor = _stacked(run, data, dtype or widest)
    return stacked


def _is_pythons_float(value: Any) -> bool:
    return type(value) is float or (getattr(value, "is_pythons", False) and "float" in value.tensor.dtype)


def _stacked(run: Run, data: Any, dtype: str) -> Any:
    if isinstance(data := run.current(data), list | tuple):
        return FUNCTIONS["stack"]([_stacked(run, item, dtype) for item in data])
    tensor = tensor_in(data)
    return (
        FUNCTIONS["clone"](converted(tensor, dtype))
        if tensor
        else FUNCTIONS["tensor"](data, dtype=DType[dtype])
    )


def constant_number(tensor: Tensor) -> Any:
    """The one number in a tensor, if it is the same at every call and known exactly. Else None."""
    if (array := tensor.read().array) is None or array.size != 1:
        return None
    if tensor.dtype != "float64":
        return array.astype(tensor.dtype).item()
    rest = tensor.viewing(tensor.memory.rest).array if tensor.memory.rest else None
    return None if rest is None else array.item() + rest.item()


def as_number(run: Run, tensor: Tensor) -> Any:
    """What `item()` gives."""
    if math.prod(tensor.shape) != 1:
        run.fail("RuntimeError", f"a tensor of shape {list(tensor.shape)} is not one number")
    number = constant_number(tensor)
    computed = NdArray(Tensor.of(tensor.read().reshape(), tensor.dtype), is_number=True, is_pythons=True)
    return computed if number is None else number


def as_list(run: Run, tensor: Tensor) -> Any:
    run.step()
    return (
        [as_list(run, row) for row in FUNCTIONS["unbind"](tensor)] if tensor.rank else as_number(run, tensor)
    )


def is_noise(run: Run, data: Any) -> bool:
    parts = [part for part in run.leaves(data) if not isinstance(part, list | tuple)]
    return bool(parts) and all(part is NOISE for part in parts)


def _convert(run: Run, name: str, data: Any, dtype: Any = None, *, shares: bool, **options: Any) -> Any:
    """`torch.tensor`, or a form of it that `shares` the memory of an array or a tensor where it can."""
    data, dtype = run.current(data), _dtype(dtype)
    if is_noise(run, data):
        return NOISE
    if run.has_unknown(data, dtype):
        return run.derived(name, [data, dtype], is_pure=True, aliases=(data,) if shares else ())
    if not isinstance(dtype, DType | None):
        return run.unknown(f"{name} to {getattr(dtype, 'name', dtype)}", operands=[data])
    if shares and (tensor := tensor_in(data)) and not getattr(data, "is_number", False):
        return FUNCTIONS["to"](tensor, dtype=dtype, device=_device(options.get("device")))
    return from_data(run, data, None if dtype is None else dtype.name, "float32")


def _from_numpy(run: Run, array: Any) -> Any:
    if isinstance(array, Tensor | list):
        run.fail("TypeError", "from_numpy is not given an array")
    return _convert(run, "torch.from_numpy", array, shares=True)


def _typed(dtype: str, run: Run, *args: Any, device: Any = None) -> Any:
    """`torch.FloatTensor` and the like, which take data, or sizes for a tensor that is not filled."""
    if len(args) != 1 or type(args[0]) is int:
        return shaped(run, "torch.Tensor", "holds no numbers yet", args)
    made = _convert(run, "torch.Tensor", args[0], DType[dtype], shares=True)
    return made.view_or_copy(lambda value: value) if isinstance(made, Tensor) else made


def shaped(run: Run, name: str, why: str, sizes: Sequence[Any]) -> Unknown:
    """An unknown tensor of these sizes, which a saved parameter of its shape can settle."""
    unknown = run.unknown(name, why) if why else run.derived(name, sizes)
    if len(sizes) == 1 and isinstance(sizes[0], Unknown):  # It may be one size or a whole shape.
        return unknown
    return replace(unknown, shape=tuple(sizes[0] if sizes and isinstance(sizes[0], list | tuple) else sizes))


def filled(name: str, run: Run, *args: Any, **keywords: Any) -> Any:
    """`torch.zeros` and the like. One as large as a replay buffer is never made."""
    args = (keywords.pop("size"), *args) if "size" in keywords else args
    sizes = args[:1] if name == "full" else args
    numbers = [part for part in run.leaves(sizes) if not isinstance(part, list | tuple)]
    if name == "empty" and run.is_acting and not run.has_unknown(sizes):
        # A bundle may hold no NaN, so an element that is never written ends in a refusal.
        return filled("full", run, numbers, math.nan, **keywords)
    if name == "empty" or run.has_unknown(sizes):
        return shaped(run, f"torch.{name}", "holds no numbers yet" if name == "empty" else "", sizes)
    if all(type(size) is int for size in numbers) and math.prod(numbers) > limits.SOURCE_ELEMENTS:
        return shaped(run, name, f"is past the limit of {limits.SOURCE_ELEMENTS:,} elements", sizes)
    return apply(run, f"torch.{name}", TORCH[name], args, keywords)


def _to(run: Run, tensor: Tensor, *args: Any, **keywords: Any) -> Any:
    given = list(map(_dtype, args))
    if given and is_device(given[0]):
        given[0] = _device(given[0])
    return apply(run, "to", METHODS["to"], [tensor, *given], keywords)


def is_device(given: Any) -> bool:
    """An unknown argument of `to` may be a type, unless its name speaks of a device."""
    if isinstance(given, Unknown):
        return any(map(_DEVICE.search, (given.key[-40:], *(cause.name for cause in given.causes))))
    return isinstance(given, Device | str | int) and not isinstance(given, DType)


def _type(run: Run, tensor: Tensor, dtype: Any, non_blocking: bool = False) -> Any:
    name = dtype.name if isinstance(dtype, External) else dtype
    typed = _TYPED.get(name.rpartition(".")[2]) if isinstance(name, str) else None
    return apply(run, "type", METHODS["to"], [tensor], {"dtype": DType[typed] if typed else dtype})


def _reshape_in_place(name: str, run: Run, tensor: Tensor, *args: Any, **keywords: Any) -> Any:
    """`unsqueeze_` and the like change the tensor for all who hold it."""
    view = apply(run, name, METHODS[name[:-1]], [tensor, *args], keywords)
    if not isinstance(view, Tensor):
        return view
    vars(tensor).update(vars(view))
    return tensor


def _dropout(run: Run, input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Any:
    run.trace.replaced["no dropout"] = None
    return input


def has_open_type(run: Run, tensor: Tensor) -> bool:
    return tensor.read().array is None and not is_learned(tensor) and run.is_acting


def observation_type(run: Run) -> Any:
    return run.named(OBSERVATION_TYPE, Cause(OBSERVATION_TYPE, run.place, "no file records"))


def _alias(tensor: Tensor) -> Tensor:
    """Another object for the same elements, so that a change of one's shape leaves the other's."""
    alias = Tensor(tensor.memory)
    vars(alias).update(vars(tensor))
    return alias


_PROPERTIES: dict[str, Callable[[Run, Tensor], Any]] = {
    "shape": lambda run, x: x.shape,
    "ndim": lambda run, x: x.rank,
    "dtype": lambda run, x: observation_type(run) if has_open_type(run, x) else DType[x.dtype],
    "device": lambda run, x: CPU,
    "is_cuda": lambda run, x: False,
    "data": lambda run, x: _alias(x),
    "T": lambda run, x: FUNCTIONS["numpy_T"](x),
    "mT": lambda run, x: FUNCTIONS["mT"](x),
    **{name: lambda run, x, name=name: run.unknown(name) for name in ("grad", "grad_fn", "requires_grad")},
}
_METHODS: dict[str, Callable[..., Any]] = {
    "numpy": lambda run, x, force=False: NdArray(_alias(x)),
    "detach": lambda run, x: _alias(x),
    "item": as_number,
    "tolist": as_list,
    "to": _to,
    "type": _type,
    "cuda": lambda run, x, *args, **keywords: _to(run, x, _GPU),
    "requires_grad_": lambda run, x, requires_grad=True: x,
    "ndimension": lambda run, x: x.rank,
    "nelement": lambda run, x: math.prod(x.shape),
    "ravel": lambda run, x: FUNCTIONS["flatten"](x),
    "new_tensor": lambda run, x, data, dtype=None, **options: _convert(
        run, "new_tensor", data, DType[x.dtype] if dtype is None else dtype, shares=False
    ),
    **{name: partial(_reshape_in_place, name) for name in ("unsqueeze_", "squeeze_", "transpose_")},
    **{
        name: lambda run, *args, name=name, **keywords: run.call(External(f"torch.{name}"), args, keywords)
        for name in _DRAWS
    },
}


def has_attribute(name: str) -> bool | None:
    """Whether a tensor has this attribute, or None if that is not known here."""
    return (
        False
        if name in _ONLY_OF_ARRAYS
        else name in _PROPERTIES or name in _METHODS or name in METHODS or None
    )


def attribute(run: Run, tensor: Tensor, name: str) -> Any:
    if name in _ONLY_OF_ARRAYS:
        run.fail("AttributeError", f"a tensor has no {name}")
    if name in _PROPERTIES:
        return _PROPERTIES[name](run, tensor)
    if name in _METHODS:
        return Builtin(name, partial(_METHODS[name], run, tensor), tensor)
    if name in METHODS:
        return Builtin(
            name, lambda *args, **keywords: apply(run, name, METHODS[name], [tensor, *args], keywords)
        )
    return Builtin(name, partial(not_followed, run, name, tensor))


def keeps_noise(name: str, args: Sequence[Any], keywords: dict[str, Any]) -> bool:
    """Whether this call leaves noise around zero. Unknown bounds of a clip are taken to lie around it too."""
    if name not in ("clip", "clamp", "clamp_"):
        return name in MOVES or name in _KEEP_NOISE.split()
    low, high, *_ = *args, None, None
    low, high = (keywords.get(key, keywords.get(f"a_{key}", x)) for key, x in (("min", low), ("max", high)))
    return not (isinstance(low, int | float) and low > 0) and not (isinstance(high, int | float) and high < 0)


def noise_attribute(run: Run, name: str) -> Any:
    def method(*args: Any, **keywords: Any) -> Any:
        return NOISE if keeps_noise(name, args, keywords) else run.derived(name, [NOISE, args])

    is_property = name in _PROPERTIES and name != "data"
    return run.derived(name, [NOISE]) if is_property else NOISE if name == "data" else Builtin(name, method)


def slot_attribute(run: Run, slot: Slot, name: str) -> Any:
    """An attribute of a parameter in a constructor, where its numbers are not yet those of the file."""
    if name == "data":
        return slot
    if name in MOVES or name.endswith("_"):
        return Builtin(name, lambda *args, **keywords: slot)
    unknown = run.unknown(f"a parameter's {name}", "is read before the weights are loaded")
    return Builtin(name, lambda *args, **keywords: unknown) if name in METHODS else unknown


def _function(name: str, run: Run, /, *args: Any, **keywords: Any) -> Any:
    if args and args[0] is NOISE and keeps_noise(name, args[1:], keywords):
        return NOISE
    if name in ("cat", "stack") and args and args[0] in ([], ()):
        run.fail("RuntimeError", f"torch.{name} is given no tensors")
    if name == "linspace" and run.has_unknown(args, keywords.get("steps")):
        return replace(run.derived(name, args), shape=(args[2] if args[2:] else keywords.get("steps"),))
    if name in _COUNTED:
        check_count(name, args)
    return apply(run, f"torch.{name}", TORCH[name], args, keywords)


def check_count(name: str, args: Sequence[Any]) -> None:
    """Leave a range or an identity matrix unknown if it is as large as a replay buffer."""
    numbers = [x for x in args if isinstance(x, int | float)]
    if len(numbers) < len(args) or not numbers:
        return
    if name == "arange":
        start, stop, step = [0, *numbers, 1] if len(numbers) == 1 else [*numbers, 1][:3]
        count = (stop - start) / (step or 1)
    else:
        count = numbers[-1] * (1 if name == "linspace" else numbers[0])
    if count > limits.SOURCE_ELEMENTS:
        raise NoRule(f"past the limit of {limits.SOURCE_ELEMENTS:,} elements")


def _same(run: Run, value: Any = None, *args: Any, **keywords: Any) -> Any:
    """A decorator or a wrapper that changes no result. With no argument, it is the decorator itself."""
    return Builtin("decorator", partial(_same, run)) if value is None or type(value) is bool else value


CONSTANTS: dict[str, Any] = {
    **{f"torch.{name}": dtype for name, dtype in DTYPES.items()},
    **{f"torch.{name}": getattr(np, name) for name in ("pi", "inf", "nan", "e")},
}
CALLS: dict[str, Callable[..., Any]] = {
    **{f"torch.{name}": partial(_function, name) for name in TORCH},
    **{f"torch.{name}": partial(filled, name) for name in _FILLED},
    **{f"torch.{place}{name}": partial(_typed, x) for name, x in _TYPED.items() for place in ("", "cuda.")},
    **{
        f"torch.nn.functional.{name}": _dropout
        for name in ("dropout", "dropout1d", "dropout2d", "alpha_dropout")
    },
    **{f"torch.{name}": _same for name in _CHANGE_NO_RESULT.split()},
    "torch.tensor": lambda run, *args, **keywords: _convert(
        run, "torch.tensor", *args, shares=False, **keywords
    ),
    "torch.as_tensor": lambda run, data, dtype=None, device=None: _convert(
        run, "torch.as_tensor", data, dtype, shares=True, device=device
    ),
    "torch.from_numpy": _from_numpy,
    "torch.Size": lambda run, sizes: run.call(External("builtins.tuple"), [sizes]),
    "torch.is_tensor": lambda run, x: run.call(
        External("builtins.isinstance"), [x, External("torch.Tensor")]
    ),
    "torch.device": lambda run, *args, **keywords: _device(args[0] if args else None) or _GPU,
    "torch.cuda.is_available": lambda run: False,
    "torch.backends.mps.is_available": lambda run: False,
    "torch.load": lambda run, f, *args, **keywords: run.loaded_file(f),
}
