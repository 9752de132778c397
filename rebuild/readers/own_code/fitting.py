"""Compares a module's tensors with the saved ones, and settles the sizes that the code left unknown."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from rebuild.readers.own_code.following import modules
from rebuild.readers.own_code.following.run import Run
from rebuild.readers.own_code.following.values import Instance, Slot, Unknown
from rebuild.readers.own_code.saved import Saved, plain_name


class Misfit(NamedTuple):
    distance: float
    """The share of the tensors that differ, from 0 to 1."""
    cls: str
    difference: str
    unknown: Unknown | None = None
    """A part of the module that is not followed, if all the tensors that differ may be its own."""
    is_certain: bool = False
    """Whether the names would differ at any depth of the network."""


def nearest(misfits: Sequence[Misfit]) -> Misfit:
    return min(
        misfits, key=lambda misfit: (misfit.unknown is None, misfit.distance), default=Misfit(1, "", "")
    )


def slots_of(module: Instance) -> dict[str, Slot]:
    return {plain_name(name): slot for name, slot in modules.named_slots(module).items()}


def fit(run: Run, module: Instance, saved: Saved) -> Misfit | dict[str, int]:
    """The sizes that the saved tensors settle, by their unknowns' keys, or how the module differs."""
    slots = slots_of(module)
    extra = [name for name in saved.names if name not in slots]
    missing = [name for name, slot in slots.items() if name not in saved.names and not slot.is_optional]
    if extra or missing:
        return _other_names(run, module, extra, missing, len(slots.keys() | saved.names.keys()))
    shapes = {name: slots[name].shape for name in saved.names}
    sizes: dict[str, int] = {}
    # Each round settles the sums that have one unknown left.
    for _ in range(len(shapes) + 1):
        known = len(sizes)
        for name, shape in shapes.items():
            if shape is not None and not _fits(run, shape, saved.shape(name), sizes):
                own = ", ".join(
                    str(size) if isinstance(size, int) else "?" for size in map(run.current, shape)
                )
                return Misfit(
                    0, module.name, f"its {name} is [{own}], and the file's is {list(saved.shape(name))}"
                )
        if len(sizes) == known:
            break
    return sizes


def _other_names(run: Run, module: Instance, extra: list[str], missing: list[str], total: int) -> Misfit:
    parts = {re.sub(r"\d", "", name) for name in module.attributes | module.registered}
    is_certain = any(not re.search(r"\d", name) for name in missing) or (
        "module" not in parts and any(re.sub(r"\d|\..*", "", name) not in parts for name in extra)
    )
    complete = (x for x in modules.named_modules(module) if x[1] in (run.complete or ()))
    prefixes = tuple(plain_name(prefix) for prefix, _ in complete)
    is_certain = is_certain or any(name.startswith(prefixes) for name in (*extra, *missing))
    unknowns = [None] if missing else [_unknown_owner(run, module, name) for name in extra]
    difference = (
        f"it has {missing[0]}, which the file lacks" if missing else f"it lacks the file's {extra[0]}"
    )
    distance = (len(extra) + len(missing)) / total
    return Misfit(distance, module.name, difference, unknowns[0] if all(unknowns) else None, is_certain)


def _fits(run: Run, shape: tuple[Any, ...], saved: tuple[int, ...], sizes: dict[str, int]) -> bool:
    if len(shape) != len(saved):
        return False
    for size, wanted in zip(map(run.current, shape), saved, strict=True):
        if not isinstance(size, Unknown):
            if isinstance(size, int) and size != wanted:
                return False
            continue
        terms = size.terms or ((size.key, 1),)
        known = {
            key: value for key, _ in terms if type(value := sizes.get(key, run.way.facts.get(key))) is int
        }
        rest = wanted - size.offset - sum(known[key] * factor for key, factor in terms if key in known)
        match [(key, factor) for key, factor in terms if key not in known]:
            case [] if rest:
                return False
            case [(key, factor)]:
                if rest % factor or rest // factor < 0:
                    return False
                sizes[key] = rest // factor
    return True


def _unknown_owner(run: Run, module: Instance, name: str) -> Unknown | None:
    part: Any = module
    for step in name.split(".")[:-1]:
        if not isinstance(part, Instance):
            break
        part = part.registered.get(step, part.attributes.get(step))
    return part if isinstance(part := run.current(part), Unknown) else None
