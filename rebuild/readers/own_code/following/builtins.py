"""Python's builtins, the methods of its containers, and the parts of its library that networks use."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rebuild import limits
from rebuild.errors import NoRule
from rebuild.readers.own_code.following import arrays, operators, tensors
from rebuild.readers.own_code.following.run import Run
from rebuild.readers.own_code.following.values import (
    MISSING,
    PLAIN,
    REST,
    Bound,
    Builtin,
    Class,
    Decorated,
    External,
    Function,
    Instance,
    LongRange,
    NdArray,
    Raised,
    Slot,
    Unknown,
    is_plain,
    tensor_in,
)
from rebuild.symbolic_torch.functions import FUNCTIONS
from rebuild.symbolic_torch.tensors import Fields, Tensor, converted

_TYPES = {
    f"builtins.{kind.__name__}": kind for kind in (bool, int, float, str, bytes, list, tuple, dict, set)
}
_MATH = (
    "sqrt exp log log2 log10 floor ceil pow sin cos tan tanh atan atan2 radians degrees fabs isnan isinf gcd"
)
_TEXT_METHODS = """lower upper strip lstrip rstrip startswith endswith split find title capitalize casefold
    isdigit removeprefix removesuffix partition rpartition rsplit count index"""
# These never look inside the items, which may therefore be anything.
_ON_ANY_ITEMS: dict[type, str] = {
    list: "append insert pop reverse copy clear",
    dict: "keys values items copy clear",
}
_ON_PLAIN_ITEMS = "index count remove sort add discard"
_BASES_IN_TORCH = {"_BatchNorm": "BatchNorm", "_ConvNd": "Conv", "RNNBase": ("LSTM", "GRU", "RNN")}


def _on_plain(name: str, function: Callable[..., Any], run: Run, /, *args: Any, **keywords: Any) -> Any:
    if is_plain([args, keywords]):
        return run.native(function, *args, **keywords)
    return run.current(run.derived(name, [args, keywords], is_pure=True))


def _number(kind: type, run: Run, value: Any = 0) -> Any:
    if (tensor := tensor_in(value)) and isinstance(value := tensors.as_number(run, tensor), NdArray):
        is_so_already = kind.__name__ in tensor.dtype
        dtype = tensor.dtype if is_so_already else {int: "int64", float: "float32", bool: "bool"}[kind]
        return NdArray(converted(value.tensor, dtype), is_number=True, is_pythons=True)
    return operators.condition(run, value) if kind is bool else _on_plain(kind.__name__, kind, run, value)


def _math(name: str, run: Run, *args: Any) -> Any:
    if (
        any(map(tensor_in, args))
        and name in FUNCTIONS
        and len(args) == (2 if name in ("pow", "atan2") else 1)
    ):
        result = tensors.apply(run, name, FUNCTIONS[name], [tensor_in(x) or x for x in args], {})
        return _number(int if name in ("floor", "ceil") else float, run, result)
    return _on_plain(name, getattr(math, name), run, *args)


def _round(run: Run, number: Any, ndigits: Any = None) -> Any:
    if isinstance(number, NdArray) and ndigits is None:
        return _number(int, run, run.call(External("numpy.round"), [number]))
    if isinstance(ndigits, int) and abs(ndigits) > 300:
        raise NoRule("to so many digits")
    return _on_plain("round", round, run, number, ndigits)


def _extreme(name: str, run: Run, *args: Any, key: Any = None) -> Any:
    if len(args) == 1 and isinstance(args[0], Unknown):
        return run.derived(name, args, is_pure=True)
    items = _listed(run, args[0]) if len(args) == 1 else list(args)
    keys = items if key is None else [run.call(key, [item]) for item in items]
    if is_plain(keys):
        return items[run.native({"max": max, "min": min}[name], range(len(items)), key=keys.__getitem__)]
    if run.has_unknown(keys):
        return run.current(run.derived(name, [items, keys], is_pure=True))
    if any((tensor := tensor_in(x)) and tensor.rank for x in keys):
        raise NoRule("of arrays")
    row = tensors.from_data(run, keys, None, "float32")
    if key is not None:
        return operators.get_item(run, items, arrays.wrapped(FUNCTIONS[f"arg{name}"](row)))
    best = FUNCTIONS[f"a{name}"](row)
    return best if all(isinstance(x, Tensor) for x in items) else arrays.wrapped(best, *items)


def _sorted(run: Run, items: Any, *, key: Any = None, reverse: Any = False) -> Any:
    if isinstance(items, Unknown):
        return run.derived("sorted", [items], is_pure=True)
    items = list(items) if isinstance(items, set) else _listed(run, items)
    keys = items if key is None else [run.call(key, [item]) for item in items]
    if not is_plain([keys, reverse]):
        return run.derived("sorted", [items, keys, reverse], aliases=tuple(items))
    return [items[x] for x in run.native(sorted, range(len(items)), key=keys.__getitem__, reverse=reverse)]


def _callable(run: Run, value: Any) -> Any:
    if isinstance(value, (*PLAIN, list, tuple, dict, Tensor, NdArray)):
        return False
    is_known = isinstance(value, Function | Bound | Class | Builtin) or (
        isinstance(value, External) and value.name.startswith("torch.")
    )
    return is_known or _hasattr(run, value, "__call__")


def _fold(operator: str, name: str, run: Run, items: Any, start: Any = MISSING) -> Any:
    if isinstance(items, Unknown):
        return run.current(run.derived(name, [items, start], is_pure=True))
    total = int(operator == "mul") if start is MISSING else start
    for item in operators.iterate(run, items):
        total = operators.binary(run, operator, total, item)
    return total


def _reduce(run: Run, function: Any, items: Any, *start: Any) -> Any:
    if isinstance(items, Unknown):
        return run.derived("reduce", [items])
    total, *rest = *start, *_listed(run, items)
    for item in rest:
        total = run.call(function, [total, item])
    return total


def _listed(run: Run, items: Any = ()) -> list[Any]:
    if isinstance(items, LongRange) or (isinstance(items, list) and len(items) > limits.SOURCE_ITEMS):
        raise NoRule(f"past the limit of {limits.SOURCE_ITEMS:,} items")
    return list(operators.iterate(run, items))


def _sequence(kind: type, run: Run, items: Any = ()) -> Any:
    if isinstance(items, Unknown) and not items.name:
        return run.derived(kind.__name__, [items], is_pure=True)
    return kind(_listed(run, items))


def _dict(run: Run, items: Any = (), /, **keywords: Any) -> Any:
    if isinstance(items, Unknown) or REST in keywords:
        return (
            items if isinstance(items, Unknown) and not keywords else run.derived("dict", [items, keywords])
        )
    pairs = items.items() if isinstance(items, dict) else [_listed(run, pair) for pair in _listed(run, items)]
    if not all(operators.is_key(run, key) for key, _ in pairs):
        return run.derived("dict", [list(pairs)])
    return dict(pairs) | keywords


def _range(run: Run, *ends: Any) -> Any:
    numbers = [
        tensors.as_number(run, tensor) if (tensor := tensor_in(end)) else run.count(end) for end in ends
    ]
    made = _on_plain("range", range, run, *numbers)
    return LongRange(made) if isinstance(made, range) and made[limits.SOURCE_ITEMS :] else made


def _reversed(run: Run, items: Any) -> Iterator[Any]:
    return reversed(items if isinstance(items, list | range) else _listed(run, items))


def _next(run: Run, items: Any, *default: Any) -> Any:
    return run.native(next, items, *default) if isinstance(items, Iterator) else run.derived("next", [items])


def _is_instance(run: Run, value: Any, kinds: Any) -> Any:
    answers = [_is_of_class(value, kind) for kind in run.leaves(kinds) if not isinstance(kind, tuple)]
    if True in answers or None not in answers:
        return True in answers
    return run.derived("isinstance", [value, kinds], is_pure=True)


def _is_of_class(value: Any, kind: Any) -> bool | None:
    if isinstance(value, Unknown) or not isinstance(kind, Class | External):
        return None
    if isinstance(value, Instance) and (kind in value.mro or any(isinstance(x, Unknown) for x in value.mro)):
        return kind in value.mro or None
    if isinstance(kind, Class):
        return None if isinstance(value, Fields) else False
    if isinstance(value, NdArray) and value.is_number and kind.name not in ("torch.Tensor", "numpy.ndarray"):
        return None if kind.name in ("builtins.int", "builtins.float") or kind.name not in _TYPES else False
    if kind.name in _TYPES:
        return isinstance(value, _TYPES[kind.name])
    if kind.name in ("torch.Tensor", "numpy.ndarray"):
        is_array = isinstance(value, NdArray) and not value.is_number
        return is_array if kind.name == "numpy.ndarray" else isinstance(value, Tensor | Slot)
    short = kind.name.rpartition(".")[2]
    if kind.name.startswith("torch.nn.") and short != "Parameter":
        is_layer = isinstance(value, Instance) and short in _BASES_IN_TORCH
        return is_layer and value.stock.startswith(_BASES_IN_TORCH[short])
    return None


def _type(run: Run, value: Any) -> Any:
    if isinstance(value, Instance):
        return value.mro[0]
    if type(value) in _TYPES.values():
        return External(f"builtins.{type(value).__name__}")
    if isinstance(value, Tensor) or (isinstance(value, NdArray) and not value.is_number):
        return External("torch.Tensor" if isinstance(value, Tensor) else "numpy.ndarray")
    return run.derived("type", [value], is_pure=True)


def _getattr(run: Run, owner: Any, name: Any, *default: Any) -> Any:
    if not isinstance(name, str):
        return run.derived("getattr", [name, owner], is_pure=True, aliases=(owner,))
    if default and isinstance(owner, Tensor) and not tensors.has_attribute(name):
        return run.unknown(f"a tensor's {name}")
    try:
        return run.attribute(owner, name)
    except Raised as error:
        if not default or error.kind != "AttributeError":
            raise
    return default[0]


def _hasattr(run: Run, owner: Any, name: Any) -> Any:
    if isinstance(owner, Tensor) and tensors.has_attribute(name) is not None:
        return tensors.has_attribute(name)
    value = _getattr(run, owner, name, MISSING)
    if isinstance(value, Unknown | External) and not (
        isinstance(owner, Instance) and name in owner.registered
    ):
        return run.derived("hasattr", [value], is_pure=True)
    return value is not MISSING


def _setattr(run: Run, owner: Any, name: Any, value: Any) -> None:
    if isinstance(name, str):
        run.set_attribute(owner, name, value)
    elif isinstance(owner, Instance):
        _open_up(owner, run.derived("setattr", [name, value]))
    elif isinstance(owner, Class):
        unknown = run.derived("setattr", [name, value])
        owner.members |= {key: unknown for key, x in owner.members.items() if not isinstance(x, Function)}
    else:
        raise NoRule("with a name that is not known")


def _open_up(instance: Instance, unknown: Unknown) -> None:
    """Any attribute may have been given any value."""
    instance.attributes.clear()
    instance.attributes[REST] = unknown


def _copy(run: Run, value: Any, is_deep: bool, copies: dict[int, Any] | None = None) -> Any:
    copies = {} if copies is None else copies

    def part(item: Any) -> Any:
        return _copy(run, item, True, copies) if is_deep else item

    run.step()
    if not isinstance(value, Slot):
        value = run.current(value)
    if id(value) in copies:
        return copies[id(value)]
    copy: Any
    if isinstance(value, Instance):
        copy = copies[id(value)] = replace(value, hooks=list(value.hooks))
        copy.attributes = {name: part(item) for name, item in value.attributes.items()}
        if is_deep:
            copy.registered = {name: part(item) for name, item in value.registered.items()}
        run.instances.append(copy)
    elif isinstance(value, Slot):
        copy = replace(value, content=part(value.content))
    elif isinstance(value, Bound):
        copy = Bound(value.function, tuple(map(part, value.args)), value.keywords)
    elif type(value) in (list, tuple, dict):
        copy = (
            {k: part(x) for k, x in value.items()} if type(value) is dict else type(value)(map(part, value))
        )
    elif (tensor := tensor_in(value)) and (is_deep or value is not tensor):
        copy = (
            FUNCTIONS["clone"](tensor)
            if value is tensor
            else replace(value, tensor=FUNCTIONS["clone"](tensor))
        )
    else:
        copy = replace(value, aliases=()) if isinstance(value, Unknown) else value
    return copies.setdefault(id(value), copy)


def named_tuple(run: Run, name: Any, fields: Any) -> Builtin:
    names = tuple(fields.replace(",", " ").split() if isinstance(fields, str) else fields)

    def make(*args: Any, **keywords: Any) -> Fields:
        return Fields.of(names, [*args, *(keywords[field] for field in names[len(args) :])])

    return Builtin(str(name), make)


def _namespace(run: Run, **attributes: Any) -> Instance:
    run.instances.append(made := Instance([Class("namespace")], attributes))
    return made


def _dataclass(run: Run, cls: Any = None, **options: Any) -> Any:
    if isinstance(cls, Class):
        cls.is_dataclass = True
    return Builtin("dataclass", partial(_dataclass, run)) if cls is None else cls


def _field(run: Run, *, default: Any = MISSING, default_factory: Any = None, **options: Any) -> Any:
    return default if default_factory is None else Decorated("factory", default_factory)


def _text(run: Run, value: Any = "", spec: Any = "") -> Any:
    if is_plain(value) and isinstance(spec, str) and not operators.WIDE_FORMAT.search(spec):
        return run.native(format, value, spec)
    return run.derived("a text", [value, spec], is_pure=True)


def _unchanged(run: Run, function: Any) -> Any:
    return function


_BUILTINS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: partial(_number, kind) for kind in (int, float, bool)},
    **{kind.__name__: partial(_sequence, kind) for kind in (list, tuple)},
    **{name: partial(_extreme, name) for name in ("max", "min")},
    **{
        name: lambda run, function, name=name: Decorated(name, function)
        for name in ("property", "staticmethod", "classmethod")
    },
    **dict.fromkeys(("str", "format"), _text),
    "dict": _dict,
    "set": lambda run, items=(): _on_plain("set", set, run, _listed(run, items)),
    "sorted": _sorted,
    "divmod": lambda run, a, b: tuple(operators.binary(run, name, a, b) for name in ("floordiv", "mod")),
    "pow": lambda run, a, b: operators.binary(run, "pow", a, b),
    "abs": lambda run, x: operators.unary(run, "abs", x),
    "round": _round,
    "sum": partial(_fold, "add", "sum"),
    "any": lambda run, items: any(operators.truth(run, x) for x in operators.iterate(run, items)),
    "all": lambda run, items: all(operators.truth(run, x) for x in operators.iterate(run, items)),
    "len": operators.length,
    "range": _range,
    "slice": lambda run, *ends: slice(*ends),
    "iter": operators.iterate,
    "next": _next,
    "reversed": _reversed,
    "enumerate": lambda run, items, start=0: enumerate(operators.iterate(run, items), start),
    "zip": lambda run, *lists, strict=False: zip(*(operators.iterate(run, x) for x in lists), strict=False),
    "map": lambda run, function, *lists: (run.call(function, args) for args in _BUILTINS["zip"](run, *lists)),
    "filter": lambda run, test, items: (
        x
        for x in operators.iterate(run, items)
        if operators.truth(run, x if test is None else run.call(test, [x]))
    ),
    "isinstance": _is_instance,
    "type": _type,
    "callable": _callable,
    "getattr": _getattr,
    "hasattr": _hasattr,
    "setattr": _setattr,
    "vars": lambda run, owner: run.attribute(owner, "__dict__"),
    "print": lambda run, *args, **keywords: None,
}
CONSTANTS = {f"math.{name}": getattr(math, name) for name in ("pi", "e", "tau", "inf", "nan")}
CALLS: dict[str, Callable[..., Any]] = {
    **{f"builtins.{name}": function for name, function in _BUILTINS.items()},
    **{f"math.{name}": partial(_math, name) for name in _MATH.split()},
    **{
        f"operator.{name}": lambda run, a, b, name=name: operators.binary(run, name, a, b)
        for name in ("add", "mul")
    },
    **dict.fromkeys(("abc.abstractmethod", "typing.final", "typing.override"), _unchanged),
    "math.prod": partial(_fold, "mul", "prod"),
    "copy.copy": lambda run, x: _copy(run, x, is_deep=False),
    "copy.deepcopy": lambda run, x: _copy(run, x, is_deep=True),
    "collections.OrderedDict": _dict,
    "collections.namedtuple": named_tuple,
    "dataclasses.dataclass": _dataclass,
    "dataclasses.field": _field,
    "functools.partial": lambda run, function, /, *args, **keywords: Bound(function, args, keywords),
    "functools.reduce": _reduce,
    "functools.wraps": lambda run, wrapped: Builtin("wraps", partial(_unchanged, run)),
    "itertools.chain": lambda run, *lists: (x for items in lists for x in operators.iterate(run, items)),
    "itertools.pairwise": lambda run, items: itertools.pairwise(operators.iterate(run, items)),
    "types.SimpleNamespace": _namespace,
    "typing.cast": lambda run, kind, value: value,
}


def _update(run: Run, target: dict[Any, Any], *args: Any, **keywords: Any) -> None:
    if isinstance(items := _dict(run, *args, **keywords), dict):
        target.update(items)
    elif owner := next((instance for instance in run.instances if instance.attributes is target), None):
        _open_up(owner, items)
    else:
        run.lose(target, items)


def _by_key(name: str, run: Run, target: dict[Any, Any], key: Any, *default: Any) -> Any:
    if operators.is_key(run, key) and REST not in target:
        return run.native(getattr(target, name), key, *default)
    unknown = run.derived(name, [key, target], aliases=(target,))
    if name != "get":
        run.lose(target, unknown)
    return unknown


def _index_of(run: Run, items: list[Any], item: Any) -> Any:
    """Where an item first stands, as in `scores.index(max(scores))`."""
    row = NdArray(tensors.from_data(run, items, None, "float32"))
    is_there = run.call(run.attribute(operators.compare(run, "eq", row, item), "astype"), ["float32"])
    return run.call(External("numpy.argmax"), [is_there])


def _container_method(name: str, run: Run, target: Any, /, *args: Any, **keywords: Any) -> Any:
    kind = dict if isinstance(target, dict) else list if isinstance(target, list) else type(target)
    if kind is dict and name in ("get", "pop", "setdefault"):
        return _by_key(name, run, target, *args)
    if kind is dict and name == "update":
        return _update(run, target, *args, **keywords)
    if kind is list and name == "extend":
        added = _listed(run, *args)
        if len(target) + len(added) > limits.SOURCE_ITEMS:
            raise NoRule(f"past the limit of {limits.SOURCE_ITEMS:,} items")
        return target.extend(added)
    if isinstance(target, tuple) and name == "numel":
        return _fold("mul", "prod", run, target)
    if name in _ON_ANY_ITEMS.get(kind, "").split() and (name == "append" or is_plain(args[:1])):
        return run.native(getattr(target, name), *args)
    if kind is str and name == "join":
        args = (_listed(run, *args),)
        if is_plain(args) and sum(len(str(x)) + len(target) for x in args[0]) < limits.SOURCE_ITEMS:
            return run.native(target.join, *args)
    is_format = kind is str and name in ("format", "replace") and len(target) + len(str(args)) < 1000
    if is_format and not operators.WIDE_FORMAT.search(f"{target}{args}") and "{0." not in target:
        return _on_plain(name, getattr(target, name), run, *args, **keywords)
    if name in (_TEXT_METHODS if kind is str else _ON_PLAIN_ITEMS).split() and is_plain(
        [target, args, keywords]
    ):
        return run.native(getattr(target, name), *args, **keywords)
    if (
        kind is list
        and name == "index"
        and len(args) == 1
        and tensor_in(args[0])
        and not run.has_unknown(target)
    ):
        return _index_of(run, target, args[0])
    unknown = run.derived(name, [target, args, keywords])
    if kind in (list, dict, set) and name not in ("index", "count"):
        run.lose(target, unknown)
    return unknown


def attribute(run: Run, owner: Any, name: str) -> Any:
    """An attribute of one of Python's own values."""
    if isinstance(owner, Fields) and name in owner._fields:
        return owner[owner._fields.index(name)]
    if isinstance(owner, int | float) and name in ("item", "astype", "shape", "prod", "reshape", "clip"):
        return arrays.attribute(run, NdArray(arrays.as_tensor(run, owner)), name)  # It was one of NumPy's.
    if isinstance(owner, PLAIN) and not isinstance(owner, str) and hasattr(owner, name):
        return run.unknown(f"a number's {name}")
    may_be = np.float64 if isinstance(owner, int | float) else owner
    if not hasattr(may_be, name) and not (
        isinstance(owner, tuple) and name in ("numel", "_replace", "_asdict")
    ):
        run.fail("AttributeError", f"{type(owner).__name__} has no {name}")
    return Builtin(name, partial(_container_method, name, run, owner), owner)
