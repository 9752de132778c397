"""NumPy's functions and an array's attributes, computed with torch's."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rebuild.errors import NoRule
from rebuild.readers.own_code.following import tensors
from rebuild.readers.own_code.following.run import Run
from rebuild.readers.own_code.following.values import (
    NOISE,
    Builtin,
    External,
    NdArray,
    Unknown,
    tensor_in,
)
from rebuild.readers.own_code.settings import OBSERVATION_TYPE
from rebuild.symbolic_torch.functions import FUNCTIONS as F
from rebuild.symbolic_torch.tensors import DType, Tensor, converted

_TYPES = {
    **{name: name for name in ("float32", "float64", "int32", "int64", "uint8", "bool")},
    "float": "float64", "double": "float64", "float_": "float64", "single": "float32", "int": "int64",
    "int_": "int64", "bool_": "bool",
}  # fmt: skip
_UNARY = """tanh exp log log1p log2 log10 expm1 sqrt abs absolute sign floor ceil trunc sin cos tan arctan
    square negative isnan isinf isfinite logical_not"""
_REDUCTIONS = "sum mean prod std var argmax argmin amax amin any all"
_ALSO_METHODS = """sum mean prod std var argmax argmin max min any all clip round dot copy squeeze reshape
    ravel transpose swapaxes"""
_BINARY = "maximum minimum add subtract multiply divide true_divide arctan2 logical_and logical_or"
_WRITING_METHODS = ("fill", "sort", "put", "resize", "partition", "itemset", "setfield", "byteswap")
_WRITING_FUNCTIONS = ("copyto", "put", "putmask", "place", "fill_diagonal", "put_along_axis", "shuffle", "at")


def wrapped(result: Any, *operands: Any) -> Any:
    """A result as NumPy gives it: one with no axes is a number. It is Python's if its `operands` all are."""
    if not isinstance(result, Tensor):
        return result
    if result.rank:
        return NdArray(result)
    if (number := tensors.constant_number(result)) is not None:
        return number
    is_pythons = bool(operands) and all(
        getattr(x, "is_pythons", isinstance(x, int | float)) for x in operands
    )
    return NdArray(Tensor.of(result.read(), result.dtype), is_number=True, is_pythons=is_pythons)


def as_tensor(run: Run, data: Any) -> Tensor:
    """The tensor of whatever NumPy takes for an array."""
    return tensor_in(run.current(data)) or tensors.from_data(run, data, None, "float64")


def _operand(run: Run, data: Any) -> Any:
    """A plain number stays one, since its type counts for less than an array's."""
    return data if data is None or isinstance(data, int | float) else as_tensor(run, data)


def _type_name(dtype: Any) -> str:
    if isinstance(dtype, Unknown):  # Only the observation's type gets this far.
        return "float32"
    name = dtype.name.rpartition(".")[2] if isinstance(dtype, External) else dtype
    if name not in _TYPES:
        raise NoRule(f"in the type {name}")
    return _TYPES[name]


def _array(
    run: Run, a: Any, dtype: Any = None, *, copy: Any = True, ndmin: int = 0, order: Any = None
) -> Any:
    name = None if dtype is None else _type_name(dtype)
    if (tensor := tensor_in(a)) and not copy and not getattr(a, "is_number", False):
        tensor = converted(tensor, name or tensor.dtype)
    else:
        tensor = tensors.from_data(run, a, name, "float64")
    return _at_least(ndmin, run, tensor)


def _at_least(rank: int, run: Run, a: Any) -> Any:
    x = as_tensor(run, a)
    return F["view"](x, (*[1] * (rank - x.rank), *x.shape))


def _pointwise(name: str, count: int, run: Run, *args: Any) -> Any:
    if len(args) != count:
        raise NoRule("with an array to write to")
    if all(isinstance(x, int | float) for x in args):
        with np.errstate(all="ignore"):
            return getattr(np, name)(*args).item()
    first, *others = (_operand(run, x) for x in args)
    return F[{"power": "pow", "rint": "round"}.get(name, name)](first, *others)


def _reduce(name: str, run: Run, a: Any, axis: Any = None, *, keepdims: bool = False, **settings: Any) -> Any:
    is_flat = isinstance(a, list | tuple) and all(isinstance(x, int | float) for x in a)
    if (
        (is_flat or isinstance(a, int | float))
        and axis is None
        and name in ("prod", "sum")
        and not settings
        and not keepdims
    ):
        return getattr(np, name)(a).item()
    x = as_tensor(run, a)
    if name in ("std", "var"):
        settings["correction"] = settings.pop("ddof", 0)
    if name in ("mean", "std", "var") and "float" not in x.dtype:
        x = converted(x, "float64")
    return F[name](x, axis, keepdim=keepdims, **settings)


def _clip(run: Run, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = (_operand(run, b if a is None else a) for a, b in ((a_min, min), (a_max, max)))
    if all(isinstance(x, int | float | None) for x in (a, low, high)):
        return np.clip(a, low, high).item()
    return F["clamp"](as_tensor(run, a), low, high)


def _join(name: str, run: Run, arrays: Any, axis: Any = 0) -> Any:
    rows = F["unbind"](whole) if (whole := tensor_in(arrays)) else arrays
    parts = [as_tensor(run, part) for part in rows]
    if name == "vstack":
        return F["cat"]([_at_least(2, run, part) for part in parts])
    if name == "hstack":
        return F["hstack"](parts)
    return F["cat"]([F["flatten"](part) for part in parts]) if axis is None else F[name](parts, axis)


def _sizes(sizes: Sequence[Any]) -> list[Any]:
    return list(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], list | tuple) else sizes)


def _reshape(run: Run, a: Any, *sizes: Any, shape: Any = None, newshape: Any = None) -> Any:
    return F["reshape"](as_tensor(run, a), _sizes(sizes or [newshape if shape is None else shape]))


def _transpose(run: Run, a: Any, *order: Any, axes: Any = None) -> Any:
    x = as_tensor(run, a)
    if (given := _sizes(order) or axes) and len(given) != x.rank:
        run.fail("ValueError", "the axes do not match the array")
    return F["permute"](x, given or range(x.rank)[::-1])


def _squeeze(run: Run, a: Any, axis: Any = None) -> Any:
    x = as_tensor(run, a)
    if axis is not None and any(x.shape[each] != 1 for each in x.axes(axis)):
        run.fail("ValueError", "an axis that is squeezed is longer than one")
    return F["squeeze"](x, axis)


def _dot(run: Run, a: Any, b: Any) -> Any:
    x, y = as_tensor(run, a), as_tensor(run, b)
    if not {x.rank, y.rank} <= {1, 2}:
        raise NoRule("on other than vectors and matrices")
    return F["matmul"](x, y)


def _round(run: Run, a: Any, decimals: int = 0) -> Any:
    if isinstance(a, int | float):
        return np.round(a, decimals).item()
    return F["round"](as_tensor(run, a), **({"decimals": decimals} if decimals else {}))


def _filled(name: str, run: Run, shape: Any, *rest: Any, dtype: Any = None, fill_value: Any = None) -> Any:
    given = [*([] if fill_value is None else [fill_value]), *rest]
    fill = [given.pop(0)] if name == "full" else []
    dtype = given[0] if given else dtype
    usual = "int64" if fill and type(fill[0]) is int else "float64"
    sizes = list(shape) if isinstance(shape, list | tuple) else [shape]
    return tensors.filled(name, run, sizes, *fill, dtype=DType[usual if dtype is None else _type_name(dtype)])


def _like(name: str, run: Run, a: Any, dtype: Any = None) -> Any:
    x = as_tensor(run, a)
    return F[name](x, dtype=DType[x.dtype if dtype is None else _type_name(dtype)])


def _arange(run: Run, *ends: Any, dtype: Any = None) -> Any:
    usual = "float64" if any(type(end) is float for end in ends) else "int64"
    return F["arange"](*ends, dtype=DType[usual if dtype is None else _type_name(dtype)])


def _identity(run: Run, n: int, *, dtype: Any = "float64") -> Any:
    return F["eye"](n, dtype=DType[_type_name(dtype)])


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(_pointwise, name, 1) for name in (*_UNARY.split(), "rint")},
    **{name: partial(_pointwise, name, 2) for name in (*_BINARY.split(), "power")},
    **{name: partial(_reduce, name) for name in _REDUCTIONS.split()},
    **{name: partial(_reduce, f"a{name}") for name in ("max", "min")},
    **{name: partial(_join, name) for name in ("stack", "hstack", "vstack")},
    **{name: partial(_filled, name) for name in ("zeros", "ones", "full", "empty")},
    **{name: partial(_like, name) for name in ("zeros_like", "ones_like")},
    **{name: partial(_array, dtype=name) for name in _TYPES if name not in ("float", "int", "bool")},
    **{name: partial(_array, copy=False) for name in ("asarray", "asanyarray")},
    **dict.fromkeys(("round", "around"), _round),
    **dict.fromkeys(("dot", "matmul"), _dot),
    **dict.fromkeys(("eye", "identity"), _identity),
    "array": _array,
    "copy": lambda run, a: _array(run, a),
    "ascontiguousarray": lambda run, a, dtype=None: F["contiguous"](
        _array(run, a, dtype, copy=False, ndmin=1)
    ),
    "atleast_1d": partial(_at_least, 1),
    "atleast_2d": partial(_at_least, 2),
    "clip": _clip,
    "concatenate": partial(_join, "cat"),
    "append": lambda run, arr, values, axis=None: _join("cat", run, [arr, values], axis),
    "where": lambda run, condition, x, y: F["where"](
        converted(as_tensor(run, condition), "bool"), _operand(run, x), _operand(run, y)
    ),
    "expand_dims": lambda run, a, axis: F["unsqueeze"](as_tensor(run, a), axis),
    "squeeze": _squeeze,
    "reshape": _reshape,
    "ravel": lambda run, a: F["flatten"](as_tensor(run, a)),
    "transpose": _transpose,
    "moveaxis": lambda run, a, source, destination: F["movedim"](as_tensor(run, a), source, destination),
    "swapaxes": lambda run, a, axis1, axis2: F["transpose"](as_tensor(run, a), axis1, axis2),
    "linalg.norm": lambda run, x, ord=None, axis=None, keepdims=False: F["linalg_norm"](
        as_tensor(run, x), ord, axis, keepdims
    ),
    "nan_to_num": lambda run, x, **numbers: F["nan_to_num"](as_tensor(run, x), **numbers),
    "arange": _arange,
    "linspace": lambda run, start, stop, num=50, *, dtype="float64": F["linspace"](
        start, stop, num, dtype=DType[_type_name(dtype)]
    ),
    "shape": lambda run, a: as_tensor(run, a).shape,
    "ndim": lambda run, a: as_tensor(run, a).rank,
    "isscalar": lambda run, x: isinstance(x, int | float | str) or getattr(x, "is_number", False),
}  # fmt: skip
_FUNCTIONS["product"] = _FUNCTIONS["prod"]

_METHODS: dict[str, Callable[..., Any]] = {
    **{name: _FUNCTIONS[name] for name in _ALSO_METHODS.split()},
    "astype": lambda run, a, dtype, copy=True: _array(run, a, dtype, copy=copy),
    "flatten": lambda run, a: F["clone"](F["flatten"](a.tensor)),
    "item": lambda run, a, *index: tensors.as_number(
        run, F["select"](F["flatten"](a.tensor), 0, *index) if index else a.tensor
    ),
    "tolist": lambda run, a: tensors.as_list(run, a.tensor),
}


def _call(name: str, function: Callable[..., Any], run: Run, /, *args: Any, **keywords: Any) -> Any:
    if args and tensors.is_noise(run, args[0]) and tensors.keeps_noise(name, args[1:], keywords):
        return NOISE
    known = [x for x in (*args, *keywords.values()) if getattr(x, "key", "") != OBSERVATION_TYPE]
    if name in ("arange", "linspace", "eye", "identity"):
        tensors.check_count(name, args)
    if not run.has_unknown(known):
        return wrapped(function(run, *args, **keywords))
    if name in ("zeros", "ones") and args:
        return tensors.shaped(run, f"numpy.{name}", "", args[:1])
    unknown = run.derived(f"numpy.{name}", [args, keywords], is_pure=True, aliases=args[:1])
    run.spoil(_outputs(name, args, keywords), unknown)
    return unknown


def not_followed(run: Run, name: str, /, *args: Any, **keywords: Any) -> Unknown:
    unknown, short = run.unknown(name, operands=[args, keywords], aliases=args), name.rpartition(".")[2]
    writes = (
        short in (_WRITING_FUNCTIONS if "." in name else _WRITING_METHODS) or keywords.get("copy") is False
    )
    run.spoil([args[:1] if writes else (), _outputs(short, args, keywords)], unknown)
    return unknown


def _outputs(name: str, args: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
    """The arrays that a call may be told to write to. `out` may also be given by position."""
    function = getattr(np, name, None)
    later = args[function.nin if isinstance(function, np.ufunc) else 3 if name in ("clip", "where") else 2 :]
    return [keywords.get("out"), *(x for x in later if isinstance(x, NdArray))]


def attribute(run: Run, array: NdArray, name: str) -> Any:
    x = array.tensor
    if not hasattr(np.ndarray, name):
        run.fail("AttributeError", f"a NumPy array has no {name}")
    match name:
        case "shape" | "ndim":
            return x.shape if name == "shape" else x.rank
        case "size":
            return math.prod(x.shape)
        case "T":
            return wrapped(F["numpy_T"](x))
        case "dtype":
            return (
                tensors.observation_type(run)
                if tensors.has_open_type(run, x)
                else External(f"numpy.{x.dtype}")
            )
    if not callable(getattr(np.ndarray, name)):
        return not_followed(run, name, array)
    return Builtin(name, partial(_method, name, run, array), array)


def _method(name: str, run: Run, array: NdArray, /, *args: Any, **keywords: Any) -> Any:
    takes_sizes = name in ("view", "flatten") and args and not isinstance(args[0], str | External)
    if takes_sizes or keywords.keys() & {"dim", "keepdim", "start_dim"}:
        run.fail("TypeError", f"a NumPy array's {name} is called like a tensor's")
    if name in _METHODS:
        return _call(name, _METHODS[name], run, array, *args, **keywords)
    return not_followed(run, name, array, *args, **keywords)


CONSTANTS = {f"numpy.{name}": getattr(np, name) for name in ("pi", "e", "inf", "nan", "newaxis")}
CALLS = {f"numpy.{name}": partial(_call, name, function) for name, function in _FUNCTIONS.items()}
