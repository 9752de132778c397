"""The forward pass while it is being written: its steps, its constants, and the scratch that they share."""

import hashlib
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from rebuild.errors import UnsupportedError
from rebuild.graph.ports import Array
from rebuild.writers.c import slots
from rebuild.writers.c.literals import C_TYPES
from rebuild.writers.c.slots import Buffer, Slot
from rebuild.writers.c.views import View, loops, merged, padded, row_major
from rebuild.writers.names import Namer

MOST_NUMBERS = 1 << 26
"""The limit for all constants, and for scratch. Compilers give up well before, and offsets must fit int."""

_COMMENT_COLUMN = 64


class Across(NamedTuple):
    """How a step is taken for many observations at once.

    The kernel takes a pointer into each view, of which the first two are its results and its inputs. Then
    come the settings, the number of rows, and the floats from row to row in the results and the inputs.
    """

    kernel: str
    views: Sequence[View]
    settings: Sequence[str]


@dataclass(frozen=True)
class Statement:
    lines: list[str]
    comment: str = ""
    across: Across | None = None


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
    symbolic_steps: list[Statement]
    """The steps before their buffers had slots. A batch gives them others."""
    buffers: dict[str, Buffer]

    def scratch(self, is_int: bool) -> int:
        return slots.total(self.slots, is_int)

    def copy_declarations(self, lines: Iterable[str]) -> list[str]:
        """Declares and fills the copies that these lines mention."""
        words, declarations = _words(lines), []
        for copy, name in self.copies.items():
            if copy in words:
                type, size = C_TYPES[self.constants[name].dtype.name], self.constants[name].size
                declarations += [f"DECLARE_COPY({type}, {copy}, {size});", f"SET_COPY({copy}, {name});"]
        return declarations


class Plans(NamedTuple):
    """The two passes of one policy, of which the preprocessor keeps one. They share equal constants."""

    vector: Plan
    """For processors with vectors, where memory is spent on speed."""
    plain: Plan
    """For microcontrollers, and any other build without vectors."""


def body(steps: Iterable[Statement], declarations: Iterable[str], *ending: str) -> str:
    """The inside of a C function that takes these steps."""
    lines = [*declarations, ""]
    for step in steps:
        first, *rest = step.lines
        lines += [f"{first:{_COMMENT_COLUMN}} /* {step.comment} */" if step.comment else first, *rest]
    return "".join(f"    {line}".rstrip() + "\n" for line in [*lines, *ending])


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

    def another(self) -> "Program":
        """A program with no steps yet, in which an equal constant or function has the same name."""
        return replace(self, _steps=[], _buffers={})

    def add(self, *lines: str, across: Across | None = None) -> None:
        self._steps.append(Statement(list(lines), self.comment, across))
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
        text = "".join(f"    {line}\n" for line in lines)
        self._functions[name] = f"LAYER void {name}({parameters}) {{\n{text}}}"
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
        mentions = [slots.mentioned(step.lines) for step in self._steps]
        assigned = slots.assign(mentions, self._buffers, keep.base if keep else "")
        distinct = slots.lay_out(assigned.values())
        steps = [
            replace(step, lines=[slots.with_slots(line, assigned) for line in step.lines])
            for step in self._steps
        ]
        words = _words(line for step in steps for line in step.lines)
        # A function can call only those before it.
        for name, text in reversed(self._functions.items()):
            words |= _words([text] if name in words else [])
        functions = {name: text for name, text in self._functions.items() if name in words}
        copies = {name: original for name, original in self._copies.items() if name in words}
        words.update(copies.values())
        constants = {name: array for name, array in self._constants.items() if name in words}
        check_count(sum(slot.capacity for slot in distinct), "scratch space")
        check_count(sum(array.size for array in constants.values()), "weights")
        kept = assigned[keep.base] if keep else None
        return Plan(steps, constants, copies, functions, distinct, kept, self._steps, self._buffers)


def _axis_to_transpose(source: View) -> int | None:
    """The axis along which its elements lie side by side, if that and the last are long enough for blocks."""
    axes = (axis for axis in range(source.rank - 1) if source.strides[axis] == 1 and source.shape[axis] >= 4)
    return next(axes, None) if source.shape[-1] >= 4 else None


def _words(lines: Iterable[str]) -> set[str]:
    return set(re.findall(r"\w+", " ".join(lines)))


def check_count(count: int, what: str) -> None:
    if count > MOST_NUMBERS:
        problem = f"As C, this policy needs {count:,} numbers of {what}, and the limit is {MOST_NUMBERS:,}."
        raise UnsupportedError(problem, "Use another export, such as `rebuild onnx`.")
