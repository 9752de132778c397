"""Gives each buffer a place in scratch, which it shares with buffers that are needed at other times."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

_BUFFER = re.compile(r"@\d+@")
"""What stands for a buffer until it has a slot."""


@dataclass(frozen=True)
class Buffer:
    is_int: bool
    capacity: int
    may_overwrite: tuple[str, ...]
    """Buffers whose slot it can take in the very step that last reads them."""


@dataclass(eq=False)
class Slot:
    """A stretch of scratch, used by one buffer after another."""

    name: str
    is_int: bool
    capacity: int = 0
    offset: int = 0


def mentioned(lines: Iterable[str]) -> list[str]:
    """The buffers in these lines, each once."""
    return list(dict.fromkeys(_BUFFER.findall(" ".join(lines))))


def with_slots(line: str, slots: Mapping[str, Slot]) -> str:
    return _BUFFER.sub(lambda found: slots[found[0]].name, line)


def assign(
    mentions: Sequence[Sequence[str]], buffers: Mapping[str, Buffer], keep: str = "", prefix: str = ""
) -> dict[str, Slot]:
    """The slot of each buffer that a step mentions. That of `keep` still holds it after the last step."""
    last_use = {base: time for time, bases in enumerate(mentions) for base in bases} | {keep: -1}
    slots: dict[str, Slot] = {}
    free: list[Slot] = []
    counts = {"x": itertools.count(), "n": itertools.count()}
    for time, bases in enumerate(mentions):
        ending = [base for base in bases if last_use[base] == time]
        for base in bases:
            if base in slots:
                continue
            buffer = buffers[base]
            if donor := next((other for other in buffer.may_overwrite if other in ending), None):
                ending.remove(donor)
                slot = slots[donor]
            elif best := _best_fit(free, buffer):
                slot = free.pop(free.index(best))
            else:
                letter = "n" if buffer.is_int else "x"
                slot = Slot(f"{prefix}{letter}{next(counts[letter])}", buffer.is_int)
            slot.capacity = max(slot.capacity, buffer.capacity)
            slots[base] = slot
        free += [slots[base] for base in ending]
    return slots


def lay_out(slots: Iterable[Slot]) -> list[Slot]:
    """Each slot once, with its offset: floats one after another, and integers likewise."""
    distinct = list(dict.fromkeys(slots))
    for is_int in (False, True):
        for before, slot in itertools.pairwise(slot for slot in distinct if slot.is_int == is_int):
            slot.offset = before.offset + before.capacity
    return distinct


def total(slots: Iterable[Slot], is_int: bool) -> int:
    return sum(slot.capacity for slot in slots if slot.is_int == is_int)


def _best_fit(free: list[Slot], buffer: Buffer) -> Slot | None:
    """The smallest slot that is large enough, or else the one that has least to grow."""
    alike = (slot for slot in free if slot.is_int == buffer.is_int)
    return min(alike, key=lambda s: (max(buffer.capacity - s.capacity, 0), s.capacity), default=None)
