"""Finds out whether code that uses Equinox takes a batch of one, or the row in it.

Its modules take a row by convention, but nothing enforces that, and the wrong one may broadcast into another
action with no error. So both are tried, and a policy that may mean either must act the same on both.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jax import numpy as jnp

from rebuild.errors import OptionError, RebuildError
from rebuild.graph.ports import Array
from rebuild.live.jax_forms import Flat, JaxCall
from rebuild.tracing.jax.tracer import runner


class BatchProbe:
    """The ways to call `on_batch`, of whose arrays the first `entries` are the observation."""

    def __init__(self, call: JaxCall, on_batch: Flat, examples: Sequence[Array], entries: int) -> None:
        self._call, self._on_batch, self._examples, self._entries = call, on_batch, examples, entries
        takes_row = call.uses_equinox and self._runs(self._on_row)
        takes_batch = not call.uses_equinox or self._runs(on_batch)
        self._takes_both = takes_row and takes_batch
        prefers_row = call.is_equinox if takes_row == takes_batch else takes_row
        self.chosen = self._on_row if prefers_row else on_batch

    def confirm(self, check: Callable[[Flat], bool]) -> None:
        """Refuse if the way to call is in doubt. `check` refuses what acts unlike the graph of `chosen`."""

        def agrees(flat: Flat) -> bool:
            try:
                check(flat)
            except RebuildError:
                return False
            return True

        call = self._call
        if not self._takes_both or agrees(self._on_batch if call.is_equinox else self._on_row):
            return
        # A module is in doubt if it can take a real batch. A function is meant to, and must show it.
        is_in_doubt = self._runs(self._among_others) if call.is_equinox else not agrees(self._among_others)
        if is_in_doubt:
            raise OptionError(
                "The policy gives one action for an observation with a batch axis, and another without it.",
                f"If it takes none, as is usual in Equinox, write {call.line(takes_row=True)}."
                + (f" If it takes a batch, write {call.line()}." if call.is_equinox else ""),
            )

    def _on_row(self, *arrays: Any) -> list[Any]:
        action, *state = self._on_batch(*(x[0] for x in arrays[: self._entries]), *arrays[self._entries :])
        return [action[None], *state]

    def _among_others(self, *arrays: Any) -> list[Any]:
        """The mean of a row's results as the first and as the last of a batch."""
        alone = self._on_batch(*arrays)
        # So many that a slice which was meant for the action's elements cuts the batch.
        rows = self._call.rows = alone[0].size + 1

        def at(row: int) -> list[Any]:
            def placed(x: Any) -> Any:
                # A half shows in a sum and in a product, and as an integer it is a valid index.
                return jnp.full_like(x, 0.5).repeat(rows, 0).at[row].set(x[0]) if x.shape[:1] == (1,) else x

            return self._on_batch(*map(placed, arrays))

        return [
            # Code that picks `obs[0]` itself answers only for that row.
            first if first.size == x.size else 0.5 * first.ravel()[: x.size] + 0.5 * last.ravel()[-x.size :]
            for x, first, last in zip(alone, at(0), at(-1), strict=True)
        ]

    def _runs(self, flat: Flat) -> bool:
        try:
            runner(flat)(*self._examples)
        except Exception as error:
            # A refusal is not about the axis, and the trace will raise it again.
            return isinstance(error, RebuildError)
        return True
