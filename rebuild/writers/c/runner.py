"""Compiles a folder that `rebuild c` wrote, and calls it through ctypes."""

import ctypes
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rebuild.errors import InputError
from rebuild.graph.graph import Graph
from rebuild.graph.ports import NEXT_STATE, Array
from rebuild.writers.c import toolchain
from rebuild.writers.c.headers import filled
from rebuild.writers.c.interface import Interface

_FINGERPRINT = re.compile(rb'^#define \w+_FINGERPRINT "([0-9a-f]{64})"', re.MULTILINE)
_PROBLEMS = {1: "An input or a result holds NaN.", 2: "An index is out of range."}


class PolicyHeader(NamedTuple):
    """One policy in a folder."""

    header: Path
    fingerprint: str
    """The fingerprint of the bundle that the policy came from."""


def exports_in(folder: Path) -> list[PolicyHeader]:
    """The policies in a folder. There are several if they were written with different names."""
    headers = filter(Path.is_file, sorted(folder.glob("*.h")))
    found = ((path, _FINGERPRINT.search(path.read_bytes())) for path in headers)
    return [PolicyHeader(header, match[1].decode()) for header, match in found if match]


class CompiledPolicy:
    """A `checking.actors.Runner`, built with $CC and $CFLAGS.

    `graph` gives the sizes of the arguments, so compare fingerprints first. A row on which the policy does
    not act raises InputError.
    """

    def __init__(self, graph: Graph, header: Path) -> None:
        self.graph, name = graph, header.stem
        interface = Interface(graph, name)
        arrays, names = interface.batch_arrays(private=True), ", ".join(interface.batch_array_names())
        glue = filled("glue_for_export.c", interface, arrays=arrays, names=names)
        own = "glue__size", "glue__batch_size", "glue__act_batch"
        functions = f"{name}_act", f"{name}_reset", f"{name}_self_test", *own
        advice = "Check that CC and CFLAGS build for this machine, or run `rebuild c` again."
        self._act, self._reset, self._self_test, size, batch_size, self._act_batch = toolchain.load(
            header.absolute().with_suffix(".c"), glue, functions, toolchain.given_flags(), advice
        )
        self.memory = np.zeros(size(), np.float32)
        """The NAME_t. It starts with the state."""
        self.batch_memory = np.zeros(batch_size(), np.float32)
        """The NAME_batch_t, which is empty if the build has none."""

    def __call__(self, feeds: Sequence[Array]) -> list[Array]:
        return self._run(feeds, is_batched=False)

    def in_one_call(self, feeds: Sequence[Array]) -> list[Array]:
        """The same by NAME_act_batch, for which the flags must define REBUILD_BATCH."""
        return self._run(feeds, is_batched=True)

    def _run(self, feeds: Sequence[Array], is_batched: bool) -> list[Array]:
        graph, rows = self.graph, len(feeds[0])
        inputs = [_as_c(feed) for feed in feeds]
        states = [inputs.pop().copy()] if graph.state else []
        ports = [port for port in graph.outputs if port.name != NEXT_STATE]
        outputs = [_as_c(np.zeros((rows, *port.shape), port.dtype)) for port in ports]
        if is_batched:
            errors = np.zeros(rows, np.intc)
            self.act_batch(rows, *inputs, *states, *outputs, errors)
        else:
            errors = np.array([self._act_on_row(row, inputs + outputs, states) for row in range(rows)])
        for row in np.flatnonzero(errors):
            raise InputError(f"The C policy did not act on row {row}. {_PROBLEMS.get(errors[row], '')}")
        return [x.astype(port.dtype) for port, x in zip(graph.outputs, outputs + states, strict=True)]

    def _act_on_row(self, row: int, arrays: list[Array], states: list[Array]) -> int:
        for state in states:
            self.memory[: state.shape[1]] = state[row]
        status = self.act(*(array[row : row + 1] for array in arrays))
        for state in states:
            state[row] = self.memory[: state.shape[1]]
        return status

    def act(self, *arrays: Array) -> int:
        """One call of NAME_act, with contiguous arrays of its C types."""
        return self._act(*map(_address, (self.memory, *arrays)))

    def act_batch(self, count: int, *arrays: Array | None) -> int:
        """One call of NAME_act_batch, likewise."""
        return self._act_batch(_address(self.batch_memory), ctypes.c_size_t(count), *map(_address, arrays))

    def reset(self) -> None:
        self._reset(_address(self.memory))

    def self_test(self) -> int:
        """The result of NAME_self_test, which is 0 if it passes."""
        return self._self_test(_address(self.memory))


def _address(array: Array | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if array is None else array.ctypes.data)


def _as_c(array: Array) -> Array:
    if array.dtype != np.int64:
        return np.ascontiguousarray(array)
    narrow = array.astype(np.int32, order="C")
    if not np.array_equal(narrow, array):
        raise InputError("An integer does not fit the 32 bits that the C policy takes.")
    return narrow
