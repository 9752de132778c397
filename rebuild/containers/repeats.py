"""The limit on how much text a file may stand for.

A pickle can refer to one text or list many times, and in any format one long key is part of the name of every
value below it. That costs nothing until a reader joins names or puts a value into a message.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rebuild import limits
from rebuild.containers.records import Global, Record, class_name
from rebuild.errors import CheckpointError

_USUAL_KEY = 100
"""Up to this length a key is counted once, and not again for each value below it."""


def limit_text(value: Any, file_bytes: int, what: str) -> None:
    """Refuse parsed data that would be far longer than its file if it were written out."""
    most = limits.FREE_TEXT + limits.TEXT_PER_BYTE * file_bytes
    if _Measure(most).is_too_long(value):
        raise CheckpointError(
            f"{what} is past the limit of {most:,} characters for a file of its size, with all that it "
            "repeats written out."
        )


@dataclass(slots=True)
class _Container:
    """A list, tuple or dict, and what it comes to when written out. A record in it shows only its class."""

    parts: Iterator[tuple[Any, int]]
    length: int = 2
    values: int = 1
    is_open: bool = True
    leads_to_loop: bool = False


class _Measure:
    def __init__(self, most: int) -> None:
        self._most = most
        self._total = self._loops = self._looping_length = 0
        self._containers: dict[int, _Container] = {}
        self._records: set[int] = set()
        self._pending: list[tuple[Any, int]] = []

    def is_too_long(self, value: Any) -> bool:
        """Whether all texts and names together pass the limit, or any one container when written out."""
        self._pending.append((value, 0))
        while self._pending:
            if self._longest(*self._pending.pop()) > self._most or self._total > self._most:
                return True
        # Python writes every path through a loop, so each way back may double the length.
        return self._looping_length << min(self._loops, 64) > self._most

    def _longest(self, root: Any, root_name: int) -> int:
        """The length of `root`, or of the first container in it that is too long. Data may be very deep."""
        path = [_Container(iter([(root, root_name)]))]
        while True:
            outer = path[-1]
            for part, name in outer.parts:
                if not isinstance(part, list | tuple | dict):
                    length = self._leaf_length(part, name) + name
                    outer.length, outer.values = outer.length + length, outer.values + 1
                    self._total += length
                elif (inner := self._containers.get(id(part))) is None:
                    path.append(self._containers.setdefault(id(part), _Container(_parts(part, name))))
                    self._total += name
                    break
                elif inner.is_open:
                    self._loops, outer.leads_to_loop = self._loops + 1, True
                else:
                    _add(inner, outer, name)
            else:
                path.pop().is_open = False
                self._looping_length += outer.length if outer.leads_to_loop else 0
                if not path or outer.length > self._most:
                    return outer.length
                _add(outer, path[-1], 0)

    def _leaf_length(self, leaf: Any, name: int) -> int:
        if isinstance(leaf, str | bytes | bytearray):
            return len(leaf) + 2
        if isinstance(leaf, int):
            return leaf.bit_length() // 3 + 2
        if isinstance(leaf, Global):
            return len(leaf.module) + len(leaf.name)
        if not isinstance(leaf, Record):
            return 4
        if id(leaf) not in self._records:
            self._records.add(id(leaf))
            parts = (leaf.callee, leaf.args, leaf.kwargs, leaf.state, leaf.items, leaf.elements)
            self._pending += [(part, name) for part in parts if isinstance(part, _WITH_TEXT) and part]
        # Naming a class takes time of its own, so none is named once the answer is known.
        return len(class_name(leaf)) + 2 if self._total <= self._most else 0


_WITH_TEXT = (list, tuple, dict, str, bytes, Record)


def _parts(container: Any, name: int) -> Iterator[tuple[Any, int]]:
    """Each part, with the length that long keys give its name. `name` is that of the container."""
    if not isinstance(container, dict):
        yield from ((part, name) for part in container)
        return
    for key, part in container.items():
        yield key, 0
        yield part, name + (max(0, len(key) - _USUAL_KEY) if isinstance(key, str) else 0)


def _add(inner: _Container, outer: _Container, name: int) -> None:
    outer.length += inner.length + name * inner.values
    outer.values += inner.values
    outer.leads_to_loop |= inner.leads_to_loop
