"""What `torch.nn.Module` and its containers give to their objects."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from rebuild import limits
from rebuild.errors import NoRule
from rebuild.readers.own_code.following import layers, operators, tensors
from rebuild.readers.own_code.following.run import Run
from rebuild.readers.own_code.following.values import (
    MISSING,
    MODULE,
    NOISE,
    Builtin,
    External,
    Instance,
    Slot,
    Unknown,
)

_LISTS = ("Sequential", "ModuleList", "ParameterList")
_DICTS = ("ModuleDict", "ParameterDict")
_WRAPPERS = ("DataParallel", "DistributedDataParallel")
CLASSES = {f"torch.nn.{name}" for name in (*layers.NAMES, *_LISTS, *_DICTS, *_WRAPPERS, "Module")}
HANDLE = "a hook's handle"
_CHANGE_NOTHING = ("cuda", "cpu", "float", "double", "share_memory", "requires_grad_", "zero_grad")


def is_module(value: Any) -> bool:
    return isinstance(value, Instance) and value.is_module


def named_modules(module: Instance, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Instance]]:
    """The module and all below it, each with the prefix of its tensors' names."""
    if depth > limits.NESTING:
        raise RecursionError
    yield prefix, module
    for name, child in module.registered.items():
        if is_module(child):
            limits.spend(opcodes=1)
            yield from named_modules(child, f"{prefix}{name}.", depth + 1)


def named_slots(module: Instance) -> dict[str, Slot]:
    """What its `state_dict` holds."""
    owners = named_modules(module)
    return {
        prefix + name: x
        for prefix, owner in owners
        for name, x in owner.registered.items()
        if isinstance(x, Slot)
    }


def register(run: Run, module: Instance, name: str, value: Any) -> None:
    """Assign to an attribute of a module."""
    old = module.registered.get(name, MISSING)
    if isinstance(old, Slot) and not isinstance(value, Slot | None):
        # A buffer stays one, and the file replaces whatever the constructor puts there.
        if run.is_acting:
            run.current(old)
            old.content, old.is_assigned = value, True
            old.memory = NOISE if old.memory is NOISE else None
    elif isinstance(value, Slot) or is_module(value) or old is not MISSING:
        module.attributes.pop(name, None)
        module.registered[name] = value
    else:
        module.attributes[name] = value


def parameter(run: Run, data: Any = None, requires_grad: Any = True, *, is_parameter: bool = True) -> Any:
    if run.is_acting:
        return data
    shape = getattr(data, "shape", None)
    # Loading writes into this very tensor.
    run.spoil(data, run.unknown("a tensor", "is replaced when the weights are loaded", shape=shape))
    return Slot(shape, is_parameter)


def _register_buffer(run: Run, module: Instance, name: Any, tensor: Any, persistent: Any = True) -> None:
    is_saved = tensor is not None and operators.truth(run, persistent)
    _add(run, module, name, parameter(run, tensor, is_parameter=False) if is_saved else tensor)


def _add(run: Run, module: Instance, name: Any, child: Any) -> None:
    if not isinstance(name, str):
        raise NoRule("with a name that is not known")
    module.registered[name] = child


def _call(run: Run, module: Instance, /, *args: Any, **keywords: Any) -> Any:
    for hook in (hook for kind, hook in module.hooks if kind == "pre"):
        if (given := run.call(hook, [module, args])) is not None:
            args = given if isinstance(given, tuple) else (given,)
    result = run.call(run.attribute(module, "forward"), args, keywords)
    for hook in (hook for kind, hook in module.hooks if kind == "post"):
        if (given := run.call(hook, [module, args, result])) is not None:
            result = given
    return run.current(result)


def _add_hook(kind: str, run: Run, module: Instance, hook: Any) -> Unknown:
    module.hooks.append((kind, hook))
    return run.unknown(HANDLE, aliases=(module,))


def _set_mode(run: Run, module: Instance, mode: Any = True) -> Instance:
    for child in filter(is_module, module.registered.values()):
        run.call(run.attribute(child, "train"), [mode])
    module.is_evaluating = mode is False
    return module


def _is_training(run: Run, module: Instance) -> Any:
    """Training mode explores, so code that asks is followed as in evaluation, unless --set says otherwise."""
    if not module.is_evaluating and (given := run.setting("training")) is not MISSING:
        return given
    run.trace.replaced["evaluation mode"] = None
    return False


def _to(run: Run, module: Instance, *args: Any, dtype: Any = None, **options: Any) -> Instance:
    for given in (*args[:2], dtype):
        if isinstance(given, External | Unknown) and not tensors.is_device(given):
            run.lose(module, run.derived("to", [given]))
    return module


def _apply(run: Run, module: Instance, fn: Any) -> Instance:
    for child in _distinct(filter(is_module, module.registered.values())):
        _apply(run, child, fn)
    run.call(fn, [module])
    return module


def _distinct(items: Any, key: Callable[[Any], Any] = lambda item: item) -> list[Any]:
    first: dict[int, Any] = {}
    for item in items:
        first.setdefault(id(key(item)), item)
    return list(first.values())


def _listed(what: str, is_named: bool, run: Run, module: Instance, recurse: bool = True) -> Any:
    """`parameters()`, `named_children()` and the like."""
    pairs: list[tuple[str, Any]]
    if what == "modules":
        pairs = [(prefix[:-1], part) for prefix, part in named_modules(module)]
    elif what == "children":
        pairs = [(name, x) for name, x in module.registered.items() if not isinstance(x, Slot | None)]
    else:
        slots = (item for item in named_slots(module).items() if recurse or "." not in item[0])
        pairs = [(name, slot) for name, slot in slots if slot.is_parameter == (what == "parameters")]
    return iter([pair if is_named else pair[1] for pair in _distinct(pairs, lambda pair: pair[1])])


def _load_state_dict(run: Run, module: Instance, *args: Any, **keywords: Any) -> Unknown:
    """The file's weights take the place of whatever the code loads."""
    return run.unknown("load_state_dict")


_MODULE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_CHANGE_NOTHING, lambda run, module, *args, **keywords: module),
    **{
        f"{form}{what}": partial(_listed, what, bool(form))
        for what in ("modules", "children", "parameters", "buffers")
        for form in ("", "named_")
    },
    **dict.fromkeys(
        ("add_module", "register_module"), lambda run, self, name, module: _add(run, self, name, module)
    ),
    "__init__": lambda run, module, *args, **keywords: None,
    "__call__": _call,
    "__setattr__": register,
    "forward": lambda run, module, *args, **keywords: run.fail(
        "NotImplementedError", f"{module.name} has no forward"
    ),
    "register_parameter": lambda run, module, name, param: _add(run, module, name, param),
    "register_buffer": _register_buffer,
    "register_forward_hook": partial(_add_hook, "post"),
    "register_forward_pre_hook": partial(_add_hook, "pre"),
    "train": _set_mode,
    "eval": lambda run, module: run.call(run.attribute(module, "train"), [False]),
    "to": _to,
    "apply": _apply,
    "state_dict": lambda run, module, *args, **keywords: run.unknown("state_dict"),
    "load_state_dict": _load_state_dict,
}
_NOT_FOLLOWED = (
    "half",
    "bfloat16",
    "type",
    "get_submodule",
    "get_parameter",
    "get_buffer",
    "compile",
    "_apply",
)


def _extend(run: Run, container: Instance, modules: Any) -> Instance:
    for child in list(operators.iterate(run, modules)):
        container.registered[str(len(container.registered))] = child
    return container


def _update(run: Run, container: Instance, modules: Any = None) -> None:
    for name, child in run.call(External("builtins.dict"), [modules or ()]).items():
        _add(run, container, name, child)


def _items(container: Instance) -> list[Any]:
    return [
        x for x in container.registered.values() if container.stock != "Sequential" or not isinstance(x, Slot)
    ]


def _list_item(run: Run, container: Instance, index: Any) -> Any:
    if isinstance(index, slice) and operators.is_key(run, index):
        part = Instance([External(f"torch.nn.{container.stock}"), MODULE])
        part.registered = dict(list(container.registered.items())[index])
        return part
    return operators.get_item(run, _items(container), index)


def _set_list_item(run: Run, container: Instance, index: int, child: Any) -> None:
    container.registered[list(container.registered)[index]] = child


def _insert(run: Run, container: Instance, index: int, module: Any) -> Instance:
    children = _items(container)
    children.insert(index, module)
    container.registered = {}
    return _extend(run, container, children)


def _sequential(run: Run, container: Instance, *args: Any) -> None:
    _update(run, container, args[0]) if len(args) == 1 and isinstance(args[0], dict) else _extend(
        run, container, args
    )


def _in_turn(run: Run, container: Instance, input: Any) -> Any:
    for layer in _items(container):
        input = run.call(run.current(layer), [input])
    return input


_LIST: dict[str, Callable[..., Any]] = {
    "__init__": lambda run, container, modules=None: (
        _extend(run, container, () if modules is None else modules) and None
    ),
    "__len__": lambda run, container: len(_items(container)),
    "__iter__": lambda run, container: iter(_items(container)),
    "__getitem__": _list_item,
    "__setitem__": _set_list_item,
    "__iadd__": _extend,
    "append": lambda run, container, module: _extend(run, container, [module]),
    "extend": _extend,
    "insert": _insert,
}
_DICT: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("__init__", "update"), _update),
    **{
        name: lambda run, container, name=name: list(getattr(container.registered, name)())
        for name in ("keys", "values", "items")
    },
    "__len__": lambda run, container: len(container.registered),
    "__iter__": lambda run, container: iter(list(container.registered)),
    "__contains__": lambda run, container, key: operators.compare(run, "in", key, container.registered),
    "__getitem__": lambda run, container, key: operators.get_item(run, container.registered, key),
    "__setitem__": _add,
}
_WRAPPER: dict[str, Callable[..., Any]] = {
    "__init__": lambda run, wrapper, module, *args, **keywords: _add(run, wrapper, "module", module),
    "forward": lambda run, wrapper, *args, **keywords: run.call(wrapper.registered["module"], args, keywords),
}
_METHODS = {
    "Module": _MODULE,
    **dict.fromkeys(_LISTS, _LIST),
    **dict.fromkeys(_DICTS, _DICT),
    **dict.fromkeys(_WRAPPERS, _WRAPPER),
    "Sequential": _LIST | {"__init__": _sequential, "forward": _in_turn},
}


def member(run: Run, module: Instance, base: str, name: str) -> Any:
    """What one class of `torch.nn` gives to its objects under this name, or MISSING."""
    kind = base.rpartition(".")[2]
    if method := _METHODS.get(kind, {}).get(name):
        return Builtin(f"nn.{kind}.{name}", partial(method, run, module), module)
    if kind in layers.NAMES and (method := layers.member(run, module, kind, name)):
        return Builtin(f"nn.{kind}", method, module if name == "__init__" else None)
    if kind != "Module":
        return MISSING
    if name == "training":
        return _is_training(run, module)
    is_torchs = name in _NOT_FOLLOWED or name.startswith(("register_", "_modules", "_parameters", "_buffers"))
    if is_torchs or (name in ("pop", "clear") and module.stock != "Module"):
        return run.unknown(f"{module.name}.{name}", aliases=(module,))
    return MISSING
