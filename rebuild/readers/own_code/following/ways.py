"""Follows code once for each way in which its unknowns may fall.

A way is a set of facts: the side taken at a branch, a length, or a size that the weights have settled. The
interpreter keeps no snapshots, so another way is another pass from the start.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

from rebuild import limits

Outcome = TypeVar("Outcome")
Facts = dict[Hashable, Any]

_MANY = 40


class Restart(Exception):
    """The pass has learned facts that it needed earlier, and must start again with them."""


class TooManyWays(Exception):
    pass


class Way:
    def __init__(self, facts: Facts) -> None:
        self.facts = dict(facts)
        self.others: list[Facts] = []
        self.is_hopeless = False
        """Whether no other count could change the outcome."""
        self._guess: tuple[str, Facts, int, bool] | None = None

    def choose(self, key: Hashable, count: int) -> int:
        """One of `count` options. Each of the others gets a way of its own."""
        if key not in self.facts:
            self.others += [self.facts | {key: option} for option in range(1, count)]
            self.facts[key] = 0
        return int(self.facts[key])

    def guess(self, key: str, is_open: bool) -> int:
        """A stand-in for a count that a weight may yet settle. If none does, each count is tried.

        A count that `is_open` adds no layers, so nothing in the file bounds it.
        """
        self._guess = self._guess or (key, dict(self.facts), len(self.others), is_open)
        return 2

    def successors(self, is_restart: bool, most_count: int) -> list[Facts] | None:
        """The ways that replace this one, if its outcome does not count."""
        if self._guess is None or self.is_hopeless:
            return [*self.others, self.facts] if is_restart else None
        key, before, kept, is_open = self._guess
        # The last is tried first. A loop with no turns comes last, since it hides what its body needs.
        every = [0, *([_MANY] if is_open else []), *range(most_count, 0, -1)]
        counts = [self.facts[key]] if is_restart and key in self.facts else every
        return [*self.others[:kept], *(before | {key: count} for count in counts)]


def explore(
    follow: Callable[[Way], Outcome], starts: Sequence[Facts], most_count: int
) -> Iterator[tuple[Facts, Outcome]]:
    """The outcome of `follow` for every way, with the facts that led to it. Counts go up to `most_count`."""
    pending, seen = list(reversed(starts)), set[frozenset[Any]]()
    while pending:
        way = Way(pending.pop())
        if (mark := frozenset(way.facts.items())) in seen:
            continue
        seen.add(mark)
        if len(seen) > limits.SOURCE_WAYS:
            raise TooManyWays
        try:
            outcome = follow(way)
        except Restart:
            pending += way.successors(True, most_count) or ()
            continue
        if (successors := way.successors(False, most_count)) is None:
            yield way.facts, outcome
        pending += way.others if successors is None else successors
