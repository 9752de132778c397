"""Finds the memory that a module hides in its attributes, and makes it the graph's state."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rebuild.graph.builder import Builder
from rebuild.graph.values import Value, constant, sources_of, where
from rebuild.passes.simplify import simplify
from rebuild.readers.common.notes import Notes
from rebuild.readers.torchscript.saved import Objects
from rebuild.symbolic_torch.refusals import refuse
from rebuild.symbolic_torch.tensors import Tensor

RESETS = ("reset", "reset_memory")
"""The methods with which the exports of Isaac Lab, rsl_rl and legged_gym start an episode."""


def remark_on_start(notes: Notes, reset: str | None) -> None:
    """Say that the memory was not saved as zeros. `reset` is a method that changes it, if there is one."""
    if reset is None:
        notes.specific.append(
            "The memory that was saved in the file is not zero. Each episode starts from it, as the module "
            "does when it has just been loaded."
        )
    else:
        notes.doubt(
            "memory",
            f"The memory that was saved in the file is not what the module's {reset}() leaves. Each episode "
            "of the export starts from the saved one, and so in the middle of another episode.",
            f"Load the file with torch, call {reset}(), and save it again.",
        )


class Change(NamedTuple):
    name: str
    dtype: str
    after: Value


class Piece(NamedTuple):
    """A tensor that one call leaves for the next."""

    saved: Value
    before: Value
    """The value that stands for the tensor at the start of any call."""
    changed_by: str | None
    """The method among `RESETS` that leaves it otherwise than it was saved, if there is one."""


def changes(objects: Objects) -> dict[Hashable, Change]:
    """What a call has done that the next one would see, by the keys that `Objects` asks `current` for."""
    written = {key: x for key, x in objects.tensors.items() if x.memory.storage.writes}
    storages = {x.memory.storage for x in written.values()}
    found = [(owner, *item) for owner in objects.instances.values() for item in owner.found.items()]
    names = {value: name for _, name, value in found if isinstance(value, Tensor)}
    changed = {key: Change(names.get(x, "a buffer"), x.dtype, x.read()) for key, x in written.items()}
    for owner, name, value in found:
        for key, old, new in _replaced((owner.record, name), value, owner.attributes[name]):
            if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
                refuse_plain(name)
            check_change(name, (old.dtype, old.shape), (new.dtype, new.shape))
            if storages & {old.memory.storage, new.memory.storage}:
                refuse(f"assigns {name} anew, and also changes it in place")
            changed[key] = Change(name, new.dtype, new.read())
    return changed


def refuse_plain(name: str) -> NoReturn:
    refuse(
        f"keeps {name} from one call to the next, and it is not a tensor in both",
        "An export's state is made of tensors. In the module's source, start it as one.",
    )


def check_change(name: str, old: tuple[str, Sequence[int]], new: tuple[str, Sequence[int]]) -> None:
    if old != new:
        refuse(
            f"changes {name} from {old[0]}{list(old[1])} to {new[0]}{list(new[1])}",
            "An export's state keeps its size. Check --obs-shape, or start it as it is after a call.",
        )


def check_type(name: str, dtype: str) -> None:
    if dtype not in ("float32", "bool"):
        refuse(
            f"keeps {name} in {dtype} from one call to the next",
            "An export's state is float32. In the module's source, keep it in that type.",
        )


def _replaced(key: tuple[Any, ...], old: Any, new: Any) -> Iterator[tuple[Hashable, Any, Any]]:
    pairs = [(key, old, new)]
    if old is not new and all(isinstance(held, tuple | list) for held in (old, new)) and len(old) == len(new):
        pairs = [((*key, index), *pair) for index, pair in enumerate(zip(old, new, strict=True))]
    for key, old, new in pairs:
        if not (old is new or (isinstance(old, int | float | str) and repr(old) == repr(new))):
            yield key, old, new


def with_state(
    builder: Builder,
    action: Value,
    entries: Sequence[Value],
    carried: Sequence[tuple[Piece, Change]],
    notes: Notes,
) -> Value:
    """The simplified action. Each piece that can reach it, now or later, becomes state of the builder."""
    needed, more = set[Value](), [action]
    while more:
        needed |= sources_of(more, needed)
        more = [new.after for piece, new in carried if piece.before in needed and new.after not in needed]
    carried = [(piece, change) for piece, change in carried if piece.before in needed]
    for _, change in carried:
        check_type(change.name, change.dtype)
    pieces = [piece for piece, _ in carried]
    if any(np.any(piece.saved.array) for piece in pieces):
        remark_on_start(notes, next(filter(None, (piece.changed_by for piece in pieces)), None))
    slots = {piece.before: builder.state(piece.before.size) for piece in pieces}
    inputs = {x: x for x in entries} | _started(builder, slots, pieces)
    action, *updates = simplify([action, *(change.after for _, change in carried)], inputs)
    for slot, update in zip(slots.values(), updates, strict=True):
        builder.update(slot, update.reshape(slot.size))
    if carried:
        notes.built_in.append(f"{', '.join(dict.fromkeys(new.name for _, new in carried))} as the state")
    return action


def _started(builder: Builder, slots: Mapping[Value, Value], pieces: Sequence[Piece]) -> dict[Value, Value]:
    """Our state starts as zeros. Where theirs does not, one more element says if the episode has begun."""
    values = {before: slot.reshape(*before.shape) for before, slot in slots.items()}
    if others := [piece for piece in pieces if np.any(piece.saved.array)]:
        has_begun = builder.state(1)
        builder.update(has_begun, constant([1]))
        for saved, before, _ in others:
            values[before] = where(has_begun.reshape().cast("bool"), values[before], saved)
    return values
