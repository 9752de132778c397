"""Classes and their objects: how they are made, and where their attributes are found."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rebuild.readers.own_code.changes import ANY_BUFFER, Change
from rebuild.readers.own_code.following import (
    arrays,
    builtins,
    layers,
    modules,
    names,
    operators,
    sampling,
    tensors,
)
from rebuild.readers.own_code.following.run import Run
from rebuild.readers.own_code.following.values import (
    KEPT,
    MISSING,
    MODULE,
    NOISE,
    PLAIN,
    REST,
    Bound,
    Builtin,
    Cause,
    Class,
    Decorated,
    External,
    Function,
    Instance,
    NdArray,
    Package,
    Slot,
    Super,
    Unknown,
    leaves,
    tensor_in,
)
from rebuild.readers.own_code.syntax import ENVIRONMENT
from rebuild.symbolic_torch.tensors import Device, Tensor

_ADD_NOTHING = ("builtins.object", "abc.ABC", "typing.Generic", "typing.Protocol")
_LIKE_A_MODULE = re.compile(r"torch\.jit\.ScriptModule|.*\bLightningModule")
_CHANGE_EVERY_USE = ("__new__", "__getattribute__", "__get__", "__set__", "__deepcopy__", "__copy__")
_EXPLORES_IF = {
    True: re.compile(r"(is_)?(explor\w+|stochastic|train_mode)"),
    False: re.compile(r"(is_)?(deterministic|greedy|(eval|test)_mode)"),
}
_ANY_LAYER = ("", "m", "module", "layer", "child", "l")


def lineage(run: Run, base: Any) -> list[Any]:
    """A base class and its own bases. One that is not followed is an unknown."""
    if isinstance(base, Class):
        return base.mro
    name = getattr(base, "name", "")
    if name in modules.CLASSES or _LIKE_A_MODULE.fullmatch(name):
        return layers.bases(name if name in modules.CLASSES else MODULE.name)
    if name in sampling.CLASSES or name in _ADD_NOTHING:
        return [] if name in _ADD_NOTHING else [base]
    return [base if isinstance(base, Unknown) else run.unknown(name or "a base class")]


def resolution_order(run: Run, bases: Sequence[Any]) -> list[Any]:
    """Python's C3 order of these bases and theirs."""
    lines = [list(line) for base in bases if (line := lineage(run, base))]
    lines.append([line[0] for line in lines])
    order = []
    while lines := [line for line in lines if line]:
        heads = (line[0] for line in lines if not any(line[0] in other[1:] for other in lines))
        order.append(head := next(heads, None) or run.fail("TypeError", "the bases have no consistent order"))
        lines = [line[1:] if line[0] == head else line for line in lines]
    return order


def instantiate(run: Run, mro: list[Any], args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if isinstance(mro[0], Class) and (restored := run.restored(mro[0])):
        return restored
    if REST not in keywords and MODULE not in mro and ENVIRONMENT.fullmatch(mro[0].name):
        return run.unknown(mro[0].name, "is an environment")
    for name in _CHANGE_EVERY_USE:
        if any(name in base.members for base in mro if isinstance(base, Class)):
            return run.unknown(f"{mro[0].name}.{name}", operands=[args, keywords])
    run.instances.append(instance := Instance(mro))
    if (constructor := _member(run, instance, mro, "__init__")) is not MISSING:
        run.call(constructor, args, keywords)
    return run.current(instance)


def _fill_fields(
    run: Run, instance: Instance, cls: Class, args: Sequence[Any], keywords: dict[str, Any]
) -> None:
    """The constructor of a dataclass."""
    classes = [base for base in reversed(cls.mro) if isinstance(base, Class) and base.is_dataclass]
    fields = {name: default for base in classes for name, default in base.fields.items()}
    given = dict(zip(fields, args, strict=False)) | keywords
    for name, default in fields.items():
        if name not in given and REST in given:
            given[name] = run.argument(
                f"{cls.name}:{name}", names.argument_cause(run, name, cls.name, default)
            )
        elif name not in given and default is MISSING:
            run.fail("TypeError", f"{cls.name} needs {name}")
        elif name not in given:
            given[name] = run.call(default.function) if isinstance(default, Decorated) else default
        set_attribute(run, instance, name, given[name])
    if finish := special_method(run, instance, "__post_init__"):
        run.call(finish)


def _changes(run: Run, mro: Sequence[Any], name: str) -> list[Change]:
    classes = [base.name for base in mro if isinstance(base, Class)]
    return list(run.context.changes.of_attribute(name, classes, run.trace.executed))


def _changed(run: Run, owner: str, name: str, place: str) -> Any:
    why = (
        "is changed there, outside a constructor, and the file does not hold the value that it was left with"
    )
    return run.named(f"{owner}.{name}", Cause(f"self.{name}", place, why))


def _member(run: Run, owner: Any, bases: Sequence[Any], name: str) -> Any:
    """What the first of these classes that has the name gives to `owner`, an object or a class."""
    for base in bases:
        if isinstance(base, Class):
            if name in base.members:
                return _bound(run, owner, base, name)
            if name == "__init__" and base.is_dataclass:
                return Builtin(
                    base.name, lambda *args, cls=base, **given: _fill_fields(run, owner, cls, args, given)
                )
        elif isinstance(base, Unknown):
            is_kept = isinstance(owner, Instance) and (name in owner.registered or name in owner.attributes)
            if not is_kept:
                # A base class's constructor comes before the attributes that matter here.
                aliases = () if name == "__init__" else (owner,)
                return run.derived(f"the inherited {name}", [base], is_pure=True, aliases=aliases)
        elif isinstance(owner, Instance):
            library = sampling if base.name.startswith(sampling.PACKAGE) else modules
            if (found := library.member(run, owner, base.name, name)) is not MISSING:
                return found
    return MISSING


def _bound(run: Run, owner: Any, cls: Class, name: str) -> Any:
    member, is_object = run.current(cls.members[name]), isinstance(owner, Instance)
    is_code = isinstance(member, Function | Decorated)
    for change in _changes(run, owner.mro, name) if run.is_acting or not is_code else ():
        # A method's name on the left of an assignment is more often another object's attribute.
        is_other = is_code and not change.cls and name != "forward" and change.receiver != cls.name
        if not (
            is_other
            or (change.is_in_place and not names.can_be_written(member))
            or isinstance(member, Decorated)
        ):
            return _changed(run, cls.name, name, change.place)
    if isinstance(member, Function):
        return Bound(member, (owner,)) if is_object else member
    if not isinstance(member, Decorated):
        return member if (given := names.attribute_setting(run, name)) is MISSING else given
    if member.kind == "property":
        return run.call(member.function, [owner]) if is_object else member
    return Bound(member.function, (owner.mro[0],)) if member.kind == "classmethod" else member.function


def special_method(run: Run, owner: Instance, name: str) -> Any:
    return None if (found := _member(run, owner, owner.mro, name)) is MISSING else found


def _instance_attribute(run: Run, owner: Instance, name: str) -> Any:
    run.trace.attributes_read.add(name)
    if name == "__class__":
        return owner.mro[0]
    if name == "__dict__":
        return run.unknown("a module's __dict__", aliases=(owner,)) if owner.registered else owner.attributes
    if (found := owner.attributes.get(name, MISSING)) is MISSING:
        found = _member(run, owner, owner.mro, name)
    if found is MISSING:
        found = owner.registered.get(name, MISSING)
    if (
        REST in owner.attributes
        and name not in owner.attributes
        and (found is MISSING or isinstance(found, PLAIN))
    ):
        cause = Cause(
            f"self.{name}",
            owner.attributes[REST].causes[0].place,
            "is set from arguments that no file records",
        )
        given = names.attribute_setting(run, name)
        return run.named(f"{owner.name}.{name}", cause) if given is MISSING else given
    if run.is_acting and type(found) is bool and _EXPLORES_IF[found].fullmatch(name):
        why = f"is {found} as in training, and a script may switch it"
        return run.named(f"{owner.name}.{name}", Cause(f"self.{name}", run.place, why))
    if found is not MISSING:
        return _settable(run, run.current(found), name)
    if not owner.is_restored and (changes := _changes(run, owner.mro, name)) and run.is_acting:
        return _changed(run, owner.name, name, changes[0].place)
    if fallback := special_method(run, owner, "__getattr__"):
        return run.call(fallback, [name])
    run.fail("AttributeError", f"{owner.name} has no {name}")


def _settable(run: Run, value: Any, name: str) -> Any:
    """An attribute that is unknown can be given with --set, even where its cause cannot."""
    if not isinstance(value, Unknown) or value.is_learned or all(cause.can_be_set for cause in value.causes):
        return value
    first = next(cause for cause in value.causes if not cause.can_be_set)
    if first.why == KEPT:
        return value
    cause = Cause(f"self.{name}", first.place, f"comes from {first.name}, which {first.why}", can_be_set=True)
    return replace(value, causes=(cause,))


def attribute(run: Run, owner: Any, name: str) -> Any:
    match owner:
        case Instance():
            return _instance_attribute(run, owner, name)
        case Tensor():
            return tensors.attribute(run, owner, name)
        case External() | Package():
            return names.module_attribute(run, owner, name)
        case Unknown():
            return operators.part_of(run, owner, f".{name}")
        case NdArray():
            return arrays.attribute(run, owner, name)
        case Slot():
            return tensors.slot_attribute(run, owner, name)
        case Super():
            found = _member(run, owner.owner, owner.bases, name)
            if found is MISSING and name in ("__init__", "__post_init__"):
                return Builtin(name, lambda *args, **keywords: None)
            return run.unknown(f"super().{name}", aliases=(owner.owner,)) if found is MISSING else found
        case Class():
            found = owner.name if name == "__name__" else _member(run, owner, owner.mro, name)
            return run.unknown(f"{owner.name}.{name}") if found is MISSING else found
        case Decorated("property") if name == "setter":
            return Builtin(name, lambda setter: replace(owner, setter=setter))
        case Device() if name == "type":
            return run.unknown("the device's type")
    if owner is NOISE:
        return tensors.noise_attribute(run, name)
    if isinstance(owner, (*PLAIN, list, tuple, dict, set)):
        return builtins.attribute(run, owner, name)
    return run.unknown(f"the attribute {name}", operands=[owner])


def set_attribute(run: Run, owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, Instance):
        classes = [base for base in owner.mro if isinstance(base, Class)]
        member = next((base.members[name] for base in classes if name in base.members), None)
        if any("__setattr__" in base.members for base in classes):
            run.lose(owner, run.unknown(f"{owner.name}.__setattr__"))
        elif isinstance(member, Decorated) and member.kind == "property":
            run.call(member.setter, [owner, value])
        elif isinstance(member, Unknown) and member.causes[0].name.endswith(("__get__", "__set__")):
            run.lose(owner, member)
        elif owner.is_module:
            modules.register(run, owner, name, value)
        else:
            owner.attributes[name] = value
    elif isinstance(owner, Class):
        owner.members[name] = value
    elif isinstance(owner, Unknown):
        run.stand_ins[f"{owner.key}.{name}"] = value
        if name == "data":
            run.spoil(owner, owner)
    elif not isinstance(owner, Slot | External | Package) and name not in (
        "requires_grad",
        "volatile",
        "grad",
    ):
        run.spoil(owner, run.unknown(f"an assignment to {name}", operands=[owner, value]))


def finish_building(run: Run, instances: Sequence[Instance]) -> None:
    """Forget what other code changes after these objects are built, and apply --set to their attributes."""
    run.context.changes.update()
    for instance in instances:
        if not instance.is_restored:
            _forget_changed(run, instance, instances)
        for name in list(instance.attributes) if isinstance(instance.mro[0], Class) else ():
            if (given := names.attribute_setting(run, name)) is not MISSING:
                instance.attributes[name] = given
        for name, child in (instance.attributes | instance.registered).items():
            if modules.is_module(child) and name in run.context.changes.set_to_train:
                for _, part in modules.named_modules(child):
                    part.is_evaluating = False


def _forget_changed(run: Run, instance: Instance, others: Sequence[Instance]) -> None:
    changes, held = run.context.changes, instance.attributes | instance.registered
    classes = [base.name for base in instance.mro if isinstance(base, Class)]
    of_any = list(changes.of_any_attribute(classes, run.trace.executed)) if classes else []
    of_buffers = list(changes.of_attribute(ANY_BUFFER, classes, run.trace.executed))
    for name, value in held.items():
        if (
            isinstance(value, Slot)
            or name == REST
            or not (of_any or of_buffers or name in changes.attributes)
        ):
            continue
        found = _changes(run, instance.mro, name)
        if not classes:  # `eps` and the like are also the names of an agent's attributes.
            holders = (other.attributes | other.registered for other in others)
            own = {key for holder in holders for key, item in holder.items() if item is instance}
            found = [change for change in found if change.receiver in (*own, *_ANY_LAYER)]
        found = [change for change in found if _affects(change, value)]
        found += (
            []
            if isinstance(value, Instance)
            else of_any + (of_buffers if name in instance.registered else [])
        )
        if found:
            _forget(run, instance, name, found)


def _affects(change: Change, value: Any) -> bool:
    if change.is_in_place:
        return names.can_be_written(value)
    # A network that is loaded, copied or built again is still the one that the file's weights are for.
    is_network = modules.is_module(value) and modules.named_slots(value)
    return not (is_network and change.made_by in ("", "load", "deepcopy", value.name))


def _forget(run: Run, instance: Instance, name: str, changes: Sequence[Change]) -> None:
    holder = instance.attributes if name in instance.attributes else instance.registered
    value, unknown = holder[name], _changed(run, instance.name, name, changes[0].place)
    if isinstance(unknown, Unknown) and modules.is_module(value):
        run.lose(value, unknown)  # Its tensors must still be compared with the file's.
        return
    if isinstance(unknown, Unknown) and any(change.is_in_place for change in changes):
        for part in list(leaves(value)):
            if isinstance(part, list | dict | set):
                run.lose(part, unknown)
            elif tensor_in(part) or (isinstance(part, Unknown) and part.causes[0].name == modules.HANDLE):
                run.spoil(part, unknown)
    holder[name] = unknown
