"""The C of a policy, built for this very process: what `Policy.compile` runs."""

import ctypes
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from rebuild.bundle import Bundle
from rebuild.checking.domain import with_finite_results
from rebuild.checking.exports import check_export
from rebuild.checking.samples import sample_inputs
from rebuild.errors import ExportError
from rebuild.graph import reference
from rebuild.graph.ports import Array, Port
from rebuild.graph.quiet import quietly
from rebuild.writers.c import headers, literals, lowering, toolchain
from rebuild.writers.c.batch import batch
from rebuild.writers.c.interface import Interface
from rebuild.writers.c.program import Plans
from rebuild.writers.c.source import c_source, for_constants

_LARGEST_LITERAL = 256
"""Larger arrays of floats are copied into the library once it is loaded, since compiling them takes long."""

_BUFFER_BYTES = 1 << 16
"""Arguments up to this size are copied to fixed buffers, which is quicker than finding their addresses."""

_ADVICE = "Check that CC and CFLAGS build for this machine."
_KEPT_SIZES = 64
_FLOAT32 = np.dtype(np.float32)
_READY_TYPES = {"float32": (_FLOAT32, np.dtype(np.float64)), "uint8": (np.dtype(np.uint8),)}
"""For each type of observation, those that become it by a plain copy."""


class _Workspace:
    """The memory of one caller. Its buffers never move, so their addresses and views are made only once."""

    def __init__(self, ports: Sequence[Port], scratch: int) -> None:
        most_rows = max(1, _BUFFER_BYTES // sum(_c_type(port).itemsize * port.type.size for port in ports))
        buffers = _empty(ports, most_rows)
        self._scratch = np.empty(scratch, np.float32)
        self.table = self.table_of(buffers)

        def views(shape: tuple[int, ...]) -> tuple[ctypes.c_size_t, list[Array]]:
            if shape == ports[0].shape:
                return ctypes.c_size_t(1), [buffer[0, ...] for buffer in buffers]
            rows = shape[0] if shape and shape[1:] == ports[0].shape and shape[0] <= most_rows else 0
            return ctypes.c_size_t(rows), [buffer[:rows] for buffer in buffers]

        self.views = lru_cache(_KEPT_SIZES)(views)
        """From the first input's shape to the number of rows, or 0 if they do not fit, and each buffer."""

    def table_of(self, arrays: Sequence[Array]) -> object:
        addresses = [array.ctypes.data for array in (self._scratch, *arrays)]
        return ctypes.byref((ctypes.c_void_p * len(addresses))(*addresses))


def _c_type(port: Port) -> np.dtype[Any]:
    return np.dtype("int32" if port.dtype == "int64" else port.dtype)


def _empty(ports: Sequence[Port], rows: int) -> list[Array]:
    """An array for each port, and then one for each row's error."""
    return [*(np.empty((rows, *port.shape), _c_type(port)) for port in ports), np.empty(rows, np.intc)]


class InProcess:
    """Any thread may call it.

    NumPy takes each row on which the C does not act, so NaN and errors are those of the reference.
    """

    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._graph, graph = bundle, bundle.graph, bundle.graph
        interface = Interface(graph, "policy")
        self._act, scratch = _build(bundle, interface)
        self._ports = [argument.port for argument in interface.batch_arguments]
        self._new_workspace = partial(_Workspace, self._ports, scratch)
        self._idle: list[_Workspace] = []
        """A call takes one and puts it back, which a list does atomically."""

        # The state is the last input, and is updated in place. It is also the last output.
        inputs, self._has_state = len(graph.inputs), bool(graph.state)
        places = [*range(inputs, len(interface.batch_arguments)), *[inputs - 1] * self._has_state]
        self._outputs = [(at, np.dtype(port.dtype)) for at, port in zip(places, graph.outputs, strict=True)]
        self._integers = [at for at, port in enumerate(graph.inputs) if port.dtype == "int64"]
        is_lone = inputs == 1 + self._has_state and not graph.takes_dict
        self._ready_types = _READY_TYPES.get(graph.inputs[0].dtype, ()) if is_lone else ()
        self._check()

    def __reduce__(self) -> tuple[Any, ...]:
        # The library is for this processor alone, so whoever loads the pickle builds it again.
        return InProcess, (self._bundle,)

    def __deepcopy__(self, memo: object) -> "InProcess":
        return self

    def _check(self) -> None:
        check_export(self._graph, lambda feeds: self([feed.copy() for feed in feeds]), "compiled policy")
        # NumPy stands in for a row that the C refuses, so a build that refuses all would pass that.
        feeds, _ = with_finite_results(self._graph, sample_inputs(self._graph, 4, np.random.default_rng(0)))
        refusals = [self._by_c([feed[[row]] for feed in feeds])[1] for row in range(len(feeds[0]))]
        if refusals and all(refusals):
            raise ExportError("The compiled policy acts on none of the sample observations.", _ADVICE)

    def __call__(self, feeds: Sequence[Array]) -> list[Array]:
        """The outputs, for feeds as `feeds.prepare` makes them: the state may be overwritten."""
        results, refused = self._by_c(feeds)
        if refused:
            theirs = reference.run(self._graph, [feed[refused] for feed in feeds])
            for result, part in zip(results, theirs, strict=True):
                result[refused] = part
        return results

    def _by_c(self, feeds: Sequence[Array]) -> tuple[list[Array], list[int]]:
        """The outputs, and the rows in which they mean nothing."""
        workspace, rows = self._workspace(), len(feeds[0])
        try:
            fits, arrays = workspace.views(feeds[0].shape)
            if fits:
                table = workspace.table
                for at, feed in enumerate(feeds):
                    arrays[at][...] = feed
            else:
                arrays = [
                    np.require(x, _c_type(port), ("C", "A"))
                    for x, port in zip(feeds, self._ports, strict=False)
                ]
                arrays += _empty(self._ports[len(feeds) :], rows)
                table = workspace.table_of(arrays)
            if self._integers and any((arrays[at] != feeds[at]).any() for at in self._integers):
                refused = list(range(rows))  # The C takes only 32 bits.
            elif self._act(table, fits or ctypes.c_size_t(rows)):
                refused = np.flatnonzero(arrays[-1]).tolist()
            else:
                refused = []
            return [arrays[at].astype(dtype, copy=bool(fits)) for at, dtype in self._outputs], refused
        finally:
            self._idle.append(workspace)

    def predict(self, observation: Any, state: Any, episode_start: Any) -> tuple[Array, Array | None] | None:
        """The action and the next state, or None unless the arrays can simply be copied and every row acts.

        On a small network, `feeds.prepare` and `__call__` would take most of the time.
        """
        if type(observation) is not np.ndarray or observation.dtype not in self._ready_types:
            return None
        workspace = self._workspace()
        try:
            rows, arrays = workspace.views(observation.shape)
            if not rows:
                return None
            if observation.itemsize == 8:  # NumPy would warn of a float64 that is too large.
                quietly(arrays[0].__setitem__, ..., observation)
            else:
                arrays[0][...] = observation
            if self._has_state:
                is_ready = type(state) is np.ndarray and state.dtype == _FLOAT32
                if episode_start is not None or not (
                    state is None or (is_ready and state.shape == arrays[1].shape)
                ):
                    return None
                arrays[1][...] = 0 if state is None else state
            if self._act(workspace.table, rows):
                return None
            at, dtype = self._outputs[0]
            return arrays[at].astype(dtype), arrays[1].copy() if self._has_state else None
        finally:
            self._idle.append(workspace)

    def _workspace(self) -> _Workspace:
        try:
            return self._idle.pop()
        except IndexError:
            return self._new_workspace()


def _build(bundle: Bundle, interface: Interface) -> tuple[Callable[..., int], int]:
    """The function that acts, and the floats of its scratch."""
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
            ("glue__act", "glue__load", "glue__batch_size"),
            [*toolchain.fastest_flags(), "-DREBUILD_BATCH"],
            _ADVICE,
        )
    load_weights((ctypes.c_void_p * len(loaded))(*(array.ctypes.data for array in loaded.values())))
    return act, size()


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
    return f"int glue__load(const void *const *table) {{\n{lines}}}\n"
