"""The forward pass while it is being written: its steps, its constants, and the scratch that they share."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from rebuild.errors import UnsupportedError
from rebuild.graph.ports import Array
from rebuild.writers.c.views import View, loops, merged, padded, row_major
from rebuild.writers.names import Namer

MOST_NUMBERS = 1 << 26
"""The limit for all constants, and for scratch. Compilers give up well before, and offsets must fit int."""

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


@dataclass(frozen=True)
class Statement:
    lines: list[str]
    comment: str = ""


@dataclass(frozen=True)
class Plan:
    """A finished forward pass."""

    steps: list[Statement]
    constants: dict[str, Array]
    copies: dict[str, str]
    """By the name of its copy in RAM, each constant that a step reads through a plain pointer."""
    functions: dict[str, str]
    """The C functions that the steps call, by name: one for each shape of layer."""
    slots: list[Slot]
    kept: Slot | None

    def scratch(self, is_int: bool) -> int:
        return sum(slot.capacity for slot in self.slots if slot.is_int == is_int)


@dataclass
class Program:
    names: Namer
    comment: str = ""
    """The comment that goes beside the next step."""
    _steps: list[Statement] = field(default_factory=list)
    _buffers: dict[str, Buffer] = field(default_factory=dict)
    _constants: dict[str, Array] = field(default_factory=dict)
    _copies: dict[str, str] = field(default_factory=dict)
    _names_by_content: dict[object, str] = field(default_factory=dict)
    _functions: dict[str, str] = field(default_factory=dict)

    def add(self, *lines: str) -> None:
        self._steps.append(Statement(list(lines), self.comment))
        self.comment = ""

    def buffer(
        self, shape: Sequence[int], is_int: bool = False, may_overwrite: Iterable[View] = (), slack: int = 0
    ) -> View:
        """Fresh scratch. Its last row may be stored as whole vectors, and `slack` floats follow."""
        size, row = math.prod(shape), shape[-1] if shape else 1
        capacity = size if is_int else padded(size - row + padded(row) + slack)
        check_count(capacity, "scratch space")
        base = f"@{len(self._buffers)}@"
        self._buffers[base] = Buffer(is_int, capacity, tuple(view.base for view in may_overwrite))
        return View(base, tuple(shape), row_major(shape), is_int=is_int)

    def is_scratch(self, view: View) -> bool:
        return view.base in self._buffers

    def constant(self, name: str, array: Array) -> View:
        """A constant array. It reaches the source only if a step mentions it, and once however many do."""
        is_int = array.dtype.kind == "i"
        stored = array if array.dtype == np.float16 else array.astype(np.int32 if is_int else np.float32)
        if is_int and not np.array_equal(stored, array):
            problem = f"The tensor {name} holds an integer beyond 32 bits, which the C code cannot."
            raise UnsupportedError(problem, "Use another export, such as `rebuild onnx`.")
        base = self._name(f"w_{name}", (stored.dtype, hashlib.sha256(stored.tobytes()).digest()))
        self._constants[base] = stored
        return View(base, array.shape, row_major(array.shape), is_int=is_int, stored=stored)

    def in_ram(self, constant: View) -> View:
        """The same values for a plain pointer. On AVR that takes a copy, if a step mentions it."""
        base = self._name(f"copy_of_{constant.base}", constant.base)
        self._copies[base] = constant.base
        return replace(constant, base=base, original=constant.base)

    def function(self, name: str, parameters: str, *lines: str) -> str:
        """The name of a C function with these lines. Layers of the same shape share one."""
        name = self._name(f"{name}_layer", (parameters, lines))
        body = "".join(f"    {line}\n" for line in lines)
        self._functions[name] = f"LAYER void {name}({parameters}) {{\n{body}}}"
        return name

    def _name(self, wanted: str, content: object) -> str:
        if content not in self._names_by_content:
            self._names_by_content[content] = self.names.fresh(wanted)
        return self._names_by_content[content]

    def copy(self, target: View, source: View) -> None:
        target, source = merged([target, source])
        if target.step == source.step == 1 and target.size > 1:
            size = f"{target.shape[-1]} * sizeof({'int32_t' if source.is_int else 'float'})"
            rows = [target.outer(), source.uncopied().outer()]
            memcpy = "memcpy_stored" if rows[1].is_in_flash else "memcpy"
            self.add(*loops(rows, lambda y, x: f"{memcpy}({y.pointer}, {x.pointer}, {size});"))
        elif target.step == 1 and not source.is_int and (axis := _axis_to_transpose(source)) is not None:
            target, source = (view.moved(axis, -2) for view in (target, source))
            sizes = ", ".join(map(str, (*target.shape[-2:], target.strides[-2], source.step)))
            blocks = [target.outer(2), source.outer(2)]
            self.add(*loops(blocks, lambda y, x: f"op_transpose({y.pointer}, {x.pointer}, {sizes});"))
        else:
            self.add(*loops([target, source], lambda y, x: f"{y.element} = {x.element};"))

    def copied(self, view: View) -> View:
        """A contiguous copy in scratch."""
        result = self.buffer((view.size,), view.is_int).reshaped(view.shape)
        assert result is not None
        self.copy(result, view)
        return result

    def reshaped(self, view: View, shape: tuple[int, ...]) -> View:
        return view.reshaped(shape) or replace(self.copied(view), shape=shape, strides=row_major(shape))

    def contiguous(self, view: View) -> View:
        return view if view.is_contiguous else self.copied(view)

    def in_rows(self, view: View) -> View:
        """The same values, with those along the last axis next to each other."""
        return view if view.shape[-1] == 1 or view.strides[-1] == 1 else self.copied(view)

    def finish(self, keep: View | None) -> Plan:
        """Give every buffer a slot. The slot of `keep` still holds its value when the pass ends."""
        slots = self._assign_slots(keep.base if keep else "")
        distinct = list(dict.fromkeys(slots.values()))
        for is_int in (False, True):
            alike = [slot for slot in distinct if slot.is_int == is_int]
            for before, slot in itertools.pairwise(alike):
                slot.offset = before.offset + before.capacity

        def with_slots(line: str) -> str:
            return _BUFFER.sub(lambda found: slots[found[0]].name, line)

        steps = [Statement(list(map(with_slots, step.lines)), step.comment) for step in self._steps]
        lines = [*self._functions.values(), *(line for step in steps for line in step.lines)]
        words = set(re.findall(r"\w+", " ".join(lines)))
        copies = {name: original for name, original in self._copies.items() if name in words}
        words.update(copies.values())
        constants = {name: array for name, array in self._constants.items() if name in words}
        check_count(sum(slot.capacity for slot in distinct), "scratch space")
        check_count(sum(array.size for array in constants.values()), "weights")
        return Plan(steps, constants, copies, self._functions, distinct, slots[keep.base] if keep else None)

    def _assign_slots(self, keep: str) -> dict[str, Slot]:
        mentions = [list(dict.fromkeys(_BUFFER.findall(" ".join(step.lines)))) for step in self._steps]
        last_use = {base: time for time, bases in enumerate(mentions) for base in bases} | {keep: -1}
        slots: dict[str, Slot] = {}
        free: list[Slot] = []
        float_names, int_names = map("x{}".format, itertools.count()), map("n{}".format, itertools.count())
        for time, bases in enumerate(mentions):
            ending = [base for base in bases if last_use[base] == time]
            for base in bases:
                if base in slots:
                    continue
                buffer = self._buffers[base]
                if donor := next((other for other in buffer.may_overwrite if other in ending), None):
                    ending.remove(donor)
                    slot = slots[donor]
                elif best := _best_fit(free, buffer):
                    slot = free.pop(free.index(best))
                else:
                    slot = Slot(next(int_names if buffer.is_int else float_names), buffer.is_int)
                slot.capacity = max(slot.capacity, buffer.capacity)
                slots[base] = slot
            free += [slots[base] for base in ending]
        return slots


def _axis_to_transpose(source: View) -> int | None:
    """The axis along which its elements lie side by side, if that and the last are long enough for blocks."""
    axes = (axis for axis in range(source.rank - 1) if source.strides[axis] == 1 and source.shape[axis] >= 4)
    return next(axes, None) if source.shape[-1] >= 4 else None


def _best_fit(free: list[Slot], buffer: Buffer) -> Slot | None:
    """The smallest slot that is large enough, or else the one that has least to grow."""
    alike = (slot for slot in free if slot.is_int == buffer.is_int)
    return min(alike, key=lambda s: (max(buffer.capacity - s.capacity, 0), s.capacity), default=None)


def check_count(count: int, what: str) -> None:
    if count > MOST_NUMBERS:
        problem = f"As C, this policy needs {count:,} numbers of {what}, and the limit is {MOST_NUMBERS:,}."
        raise UnsupportedError(problem, "Use another export, such as `rebuild onnx`.")
