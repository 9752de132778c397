"""Identifiers for generated code."""

from collections.abc import Iterable


class Namer:
    """Hands out each name once, and never a reserved one."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = set(reserved)

    def fresh(self, wanted: str) -> str:
        """A free identifier near `wanted`, which must be made of a graph's value names."""
        stem = name = wanted.replace(".", "_")
        count = 0
        while name in self._taken:
            count += 1
            name = f"{stem}_{count}"
        self._taken.add(name)
        return name
