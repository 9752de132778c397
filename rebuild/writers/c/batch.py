"""The batched call, made from the steps of the single one.

A block of observations goes through each linear layer together, so that one load of a weight serves them all.
The steps between two such layers form a stage, which runs for one row after another. Only what passes from
stage to stage is kept for each row. All other scratch is shared, and so stays in the cache.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rebuild.writers.c import slots
from rebuild.writers.c.interface import STATE, Argument, Interface
from rebuild.writers.c.program import Across, Plan, Statement, body
from rebuild.writers.c.slots import Slot
from rebuild.writers.c.views import WIDEST_VECTOR, Cursor, loops, padded

_MOST_ROWS = 48
_MOST_NUMBERS = 1 << 20
"""Of scratch for the rows of one block. Where a row needs much, a block has fewer."""


@dataclass(frozen=True)
class Batch:
    rows: int
    """How many observations go through the layers together. With one, the single call does all the work."""
    floats: int = 0
    indices: int = 0
    code: str = ""
    functions: tuple[str, ...] = ()
    """The names of the functions in `code`."""


def batch(plan: Plan, interface: Interface) -> Batch:
    groups = list(_groups(plan.symbolic_steps))
    if len(groups) == 1:
        return Batch(1)
    layout = _Layout(plan, interface, groups)
    if layout.rows < 2:
        return Batch(1)
    stages: dict[str, str] = {}
    steps: list[Statement] = []
    for group in groups:
        if across := group[0].across:
            steps.append(Statement(layout.for_all_rows(across), group[0].comment))
            continue
        name = f"stage_{len(stages) + 1}"
        stages[name] = layout.stage(name, group)
        call = f"{name}(b, row, {interface.row_arguments('row')})"
        steps.append(Statement([f"FOR_ROWS_THAT_ACT({call});"]))
    parameters = f"{interface.name}_batch_t *b, int rows, {interface.batch_arrays(True)}, int *errors"
    text = body(layout.resolved(steps), layout.declarations(steps, None))
    code = "\n\n".join([*stages.values(), f"FUNCTION void forward_rows({parameters}) {{\n{text}}}"])
    return Batch(layout.rows, *layout.totals(), code, (*stages, "forward_rows"))


def _groups(steps: Sequence[Statement]) -> Iterator[list[Statement]]:
    """The stages, and between them each layer that takes all rows, alone."""
    for is_across, group in itertools.groupby(steps, lambda step: step.across is not None):
        alike = list(group)
        yield from ([step] for step in alike) if is_across else [alike]


class _Layout:
    """Where the rows of a block lie. Each slot holds all its rows before the next slot starts."""

    def __init__(self, plan: Plan, interface: Interface, groups: list[list[Statement]]) -> None:
        self._plan, self._interface = plan, interface
        in_groups = Counter(
            base for group in groups for base in slots.mentioned(line for s in group for line in s.lines)
        )
        operands = {view.base for group in groups if group[0].across for view in group[0].across.views}
        per_row = {base for base, count in in_groups.items() if count > 1 or base in operands}
        mentions = [slots.mentioned(step.lines) for step in plan.symbolic_steps]
        own = slots.assign([[b for b in step if b in per_row] for step in mentions], plan.buffers, "", "row_")
        shared = slots.assign([[b for b in step if b not in per_row] for step in mentions], plan.buffers)
        self._slots = own | shared
        # An odd number of cache lines, so that the rows of a tile do not compete for one set of the cache.
        self._pitches = {slot: padded(slot.capacity) | WIDEST_VECTOR for slot in own.values()}
        self.rows = min(_MOST_ROWS, _MOST_NUMBERS // sum(self._pitches.values()))
        for slot, pitch in self._pitches.items():
            slot.capacity = self.rows * pitch
        self._distinct = slots.lay_out(self._slots.values())

    def totals(self) -> tuple[int, int]:
        return slots.total(self._distinct, is_int=False), slots.total(self._distinct, is_int=True)

    def stage(self, name: str, steps: list[Statement]) -> str:
        interface = self._interface
        unused = ", ".join(f"(void){name}" for name in ("b", "row", *interface.batch_array_names()))
        text = body(self.resolved(steps), [*self.declarations(steps, "row"), f"{unused};"], "return 0;")
        parameters = f"{interface.name}_batch_t *b, int row, {interface.batch_arrays(True)}"
        return f"FUNCTION int {name}({parameters}) {{\n{text}}}"

    def for_all_rows(self, across: Across) -> list[str]:
        pitches = [str(self._pitch(view.base)) for view in across.views[:2]]

        def call(*places: Cursor) -> str:
            arguments = [*(place.pointer for place in places), *across.settings, "rows", *pitches]
            return f"{across.kernel}({', '.join(arguments)});"

        return loops(across.views, call)

    def resolved(self, steps: list[Statement]) -> list[Statement]:
        def resolve(line: str) -> str:
            return slots.with_slots(line, self._slots).replace(STATE, "state")

        return [replace(step, lines=list(map(resolve, step.lines))) for step in steps]

    def declarations(self, steps: list[Statement], row: str | None) -> list[str]:
        """The pointers that these steps use, for one row or else for the first."""
        lines = [line for step in steps for line in step.lines]
        used = dict.fromkeys(self._slots[base] for base in slots.mentioned(lines))
        return [*(self._declaration(slot, row) for slot in used), *self._plan.copy_declarations(lines)]

    def _declaration(self, slot: Slot, row: str | None) -> str:
        type, start = ("int32_t", "b->of.rows.indices") if slot.is_int else ("float", "BATCH_SCRATCH")
        within = f" + {row} * {self._pitches[slot]}" if row and slot in self._pitches else ""
        return f"{type} *const {slot.name} = {start} + {slot.offset}{within};"

    def _pitch(self, base: str) -> int:
        """The elements from one row's array to the next's. A constant is the same for all."""
        if base in self._slots:
            return self._pitches[self._slots[base]]
        arrays: list[Argument] = self._interface.batch_arguments
        wanted = "state" if base == STATE else base
        return next((array.port.type.size for array in arrays if array.private_name == wanted), 0)
