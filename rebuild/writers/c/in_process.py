"""The C of a policy, built for this very process: what `Policy.compile` runs."""

import ctypes
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rebuild.bundle import Bundle
from rebuild.checking.exports import check_export
from rebuild.graph import reference
from rebuild.graph.ports import Array
from rebuild.writers.c import headers, literals, lowering, toolchain
from rebuild.writers.c.batch import batch
from rebuild.writers.c.interface import Interface
from rebuild.writers.c.program import Plans
from rebuild.writers.c.source import c_source, for_constants

_LARGEST_LITERAL = 256
"""Larger arrays of floats are copied into the library once it is loaded, since compiling them takes long."""

_BUFFER_BYTES = 1 << 18
"""For the arguments of one call of the C, unless a block of rows needs more."""

_FLOATS = np.dtype(np.float32), np.dtype(np.float64)
_ONE = 0, ...


class _Workspace:
    """The memory of one caller. Its arrays never move, so ctypes converts their addresses only once."""

    def __init__(self, interface: Interface, rows: int, scratch: int) -> None:
        self._scratch = np.empty(scratch, np.float32)
        ports = [argument.port for argument in interface.batch_arguments]
        self.arrays = [np.empty((rows, *p.shape), "int32" if p.dtype == "int64" else p.dtype) for p in ports]
        self.errors = np.empty(rows, np.intc)
        addresses = [array.ctypes.data for array in (self._scratch, *self.arrays, self.errors)]
        self.table = ctypes.byref((ctypes.c_void_p * len(addresses))(*addresses))


class InProcess:
    """A `checking.actors.Runner` that any thread may call.

    NumPy takes each row on which the C does not act, so NaN and errors are those of the reference.
    """

    def __init__(self, bundle: Bundle) -> None:
        graph = self._graph = bundle.graph
        interface = self._interface = Interface(graph, "policy")
        self._act, self._scratch, block = _build(bundle, interface)
        row_bytes = sum(4 * argument.port.type.size for argument in interface.batch_arguments)
        self._most_rows = block * max(1, _BUFFER_BYTES // (block * row_bytes))
        self._idle: list[_Workspace] = []
        """A call takes one and puts it back, which a list does atomically."""
        # The state is the last input, and is updated in place. It is also the last output.
        state = [len(graph.inputs) - 1] if graph.state else []
        self._output_places = [*range(len(graph.inputs), len(interface.batch_arguments)), *state]

        port, self._has_state = graph.inputs[0], bool(graph.state)
        is_lone = len(graph.inputs) == 1 + self._has_state and not graph.takes_dict
        ready = {"float32": _FLOATS, "uint8": (np.dtype(np.uint8),)}.get(port.dtype, ())
        self._ready_types = ready if is_lone else ()
        """The types of observation that `predict` may simply copy."""
        self._shape, self._action_type = port.shape, np.dtype(graph.action.dtype)
        check_export(graph, self, "compiled policy")

    def __call__(self, feeds: Sequence[Array]) -> list[Array]:
        graph, count = self._graph, len(feeds[0])
        if any(feed.dtype == np.int64 and (feed.astype(np.int32) != feed).any() for feed in feeds):
            return reference.run(graph, feeds)
        results = [np.empty((count, *port.shape), port.dtype) for port in graph.outputs]
        refused: list[int] = []
        workspace = self._workspace()
        arrays = workspace.arrays
        for first in range(0, count, self._most_rows):
            rows = min(count - first, self._most_rows)
            for array, feed in zip(arrays, feeds, strict=False):
                array[:rows] = feed[first : first + rows]
            if self._act(workspace.table, rows):
                refused += (first + np.flatnonzero(workspace.errors[:rows])).tolist()
            for result, place in zip(results, self._output_places, strict=True):
                result[first : first + rows] = arrays[place][:rows]
        self._idle.append(workspace)
        if refused:
            for result, theirs in zip(
                results, reference.run(graph, [x[refused] for x in feeds]), strict=True
            ):
                result[refused] = theirs
        return results

    def predict(self, observation: Any, state: Any) -> tuple[Array, Array | None] | None:
        """The action and the next state, or None unless the arrays need no conversion and every row acts.

        On a small network, `feeds.prepare` and `__call__` would take most of the time.
        """
        if type(observation) is not np.ndarray or observation.dtype not in self._ready_types:
            return None
        shape = observation.shape
        index: Any
        if shape == self._shape:
            index, rows = _ONE, 1
        elif shape[1:] == self._shape and (rows := shape[0]) <= self._most_rows:
            index = slice(rows)
        else:
            return None
        workspace = self._workspace()
        arrays, next_state = workspace.arrays, None
        try:
            arrays[0][index] = observation
            if self._has_state:
                next_state = arrays[1][index]
                is_ready = type(state) is np.ndarray and state.dtype == _FLOATS[0]
                if not (state is None or (is_ready and state.shape == next_state.shape)):
                    return None
                next_state[...] = 0 if state is None else state
            if self._act(workspace.table, rows):
                return None
            action = arrays[self._output_places[0]][index].astype(self._action_type)
            return action, None if next_state is None else next_state.copy()
        except (RuntimeWarning, FloatingPointError):  # NumPy may be set to raise if a float64 is too large.
            return None
        finally:
            self._idle.append(workspace)

    def _workspace(self) -> _Workspace:
        try:
            return self._idle.pop()
        except IndexError:
            return _Workspace(self._interface, self._most_rows, self._scratch)


def _build(bundle: Bundle, interface: Interface) -> tuple[Callable[..., int], int, int]:
    """The function that acts, the floats of its scratch, and the rows that it takes together."""
    graph = bundle.graph
    plans = lowering.plans(graph, interface)
    rows, export_id = batch(plans.vector, interface), "0"
    constants = plans.vector.constants | plans.plain.constants
    loaded = {name: np.ascontiguousarray(x) for name, x in constants.items() if _is_loaded(x)}
    source = c_source(graph, interface, plans, rows, None, export_id, _define) + _loader(plans, list(loaded))
    arrays = ", ".join(f"table[{place}]" for place in range(1, len(interface.batch_arguments) + 2))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "policy.h").write_text(headers.c_header(bundle, interface, plans, rows, export_id))
        Path(folder, "policy.c").write_text(source)
        act, load_weights, size = toolchain.load(
            Path(folder, "policy.c"),
            headers.filled("glue_for_python.c", interface, arrays=arrays),
            ("rebuild_act", "rebuild_load", "rebuild_batch_size"),
            [*toolchain.fastest_flags(), "-DREBUILD_BATCH"],
            "Check that CC and CFLAGS build for this machine.",
        )
    load_weights((ctypes.c_void_p * len(loaded))(*(array.ctypes.data for array in loaded.values())))
    return act, size(), rows.rows


def _is_loaded(array: Array) -> bool:
    return array.dtype.kind == "f" and array.size > _LARGEST_LITERAL


def _define(arrays: Mapping[str, Array], among: Mapping[str, Array]) -> str:
    empty = (
        f"static {literals.C_TYPES[array.dtype.name]} {name}[{array.size}] ALIGNED;\n"
        for name, array in arrays.items()
        if _is_loaded(array)
    )
    return "".join(empty) + literals.definitions({k: x for k, x in arrays.items() if not _is_loaded(x)})


def _loader(plans: Plans, names: list[str]) -> str:
    """A C function that fills these arrays, from a table of their contents in the same order."""

    def copies(arrays: Mapping[str, Array], among: Mapping[str, Array]) -> str:
        places = ((place, name) for place, name in enumerate(names) if name in arrays)
        return "".join(f"    memcpy({name}, table[{place}], sizeof {name});\n" for place, name in places)

    lines = f"    (void)table;\n{for_constants(plans, copies)}    return 0;\n"
    return f"int rebuild_load(const void *const *table) {{\n{lines}}}\n"
