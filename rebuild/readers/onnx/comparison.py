"""Holds an imported graph against ONNX Runtime, before anything is written."""

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from rebuild.checking.agreement import compare
from rebuild.checking.samples import sample_inputs, with_informative_rows
from rebuild.errors import InputError, OptionError, UnsupportedError, cause
from rebuild.graph import ops, reference
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, sources_of
from rebuild.readers.common.notes import Notes
from rebuild.readers.onnx.model import EXPORT_THE_ACTOR
from rebuild.readers.onnx.shapes import Shape
from rebuild.readers.onnx.wiring import Wiring

if TYPE_CHECKING:
    from rebuild.readers.onnx.session import Session

_MOST_ROWS, _FEWEST_ROWS = 32, 2
_WORK = 1 << 29
"""Multiplications, for all rows together. A small file can ask for hours of them."""
_FOR_MEMORY = 32
"""What each element of a value adds to them."""
_OUT_OF_DATE = re.compile("NOT_IMPLEMENTED|official support for domain|Unsupported model IR version")
"""The runtime's errors that say nothing against the file."""


def compare_with_runtime(
    graph: Graph, wiring: Wiring, shapes: Mapping[str, Shape], computed: Sequence[Value], notes: Notes
) -> None:
    """Refuse a graph that differs, and note why if it could not be compared."""
    rows = min(_WORK // sum(map(_work, sources_of(computed))), _MOST_ROWS)
    if reason := _compare(graph, wiring, shapes, rows):
        notes.specific.append(f"The import was not compared with ONNX Runtime, {reason}.")


def _work(x: Value) -> int:
    terms = 0
    if isinstance(x.op, ops.Linear | ops.Matmul):
        terms = x.operands[0].shape[-1]
    elif isinstance(x.op, ops.Conv2d | ops.Pool):
        terms = math.prod(x.op.kernel if isinstance(x.op, ops.Pool) else x.operands[1].shape[1:])
    return 0 if x.type.constant else x.size * (terms + _FOR_MEMORY)


def _compare(graph: Graph, wiring: Wiring, shapes: Mapping[str, Shape], rows: int) -> str | None:
    if rows < _FEWEST_ROWS:
        return "since the policy is too large for that. Run `rebuild verify --against` with the file"
    try:
        from rebuild.checking.onnx_runtime import ERRORS
        from rebuild.readers.onnx.session import Session
    except ImportError:
        return "which is not installed. It is in the extra `onnx`"
    batch, ours = _samples(graph, rows)
    try:
        file = _File(Session(wiring.part), graph, wiring, shapes)
        alone = [file.run([feed[row : row + 1] for feed in batch]) for row in range(len(batch[0]))]
    except ERRORS as error:
        if _OUT_OF_DATE.search(str(error)):
            return f"which lacks something that the file needs ({cause(error)})"
        problem = f"ONNX Runtime cannot run the file, so it is not clear what it computes ({cause(error)})."
        raise UnsupportedError(problem, EXPORT_THE_ACTOR) from None
    if not alone:
        return "since the policy gave no result for any of the sample observations"
    theirs = [np.concatenate(results) for results in zip(*alone, strict=True)]
    for port, got, wanted in zip(graph.outputs, ours, theirs, strict=True):
        if not (result := compare(graph, batch, port, got, wanted)).holds:
            raise UnsupportedError(
                f"The imported policy does not match ONNX Runtime: its {port.name} differs in "
                f"{result.wrong + result.near_ties} of {result.rows} rows, "
                f"by up to {result.largest_error:.1e}.",
                "Nothing was written. Unless the policy needs float64, please report this with the file.",
            )
    if any(isinstance(shapes[port.name].batch, str) for port in wiring.given):
        # Many files declare a dynamic batch, and then fail on any but one row.
        with contextlib.suppress(*ERRORS):
            # With a state that has no batch axis, the rows may be steps. Even then the first stands alone.
            is_fixed = any(it.dims == it.shape() for it in wiring.part.inputs if it.name in wiring.state)
            together, apart, *given = (
                x[: 1 if is_fixed else None] for x in (file.run(batch)[0], theirs[0], *batch)
            )
            if compare(graph, given, graph.action, together, apart).wrong:
                raise OptionError(
                    "The file's first axis is dynamic, but is no batch: its rows affect each other.",
                    "Fix its size with --obs-shape, by giving the whole shape of the input. A first size "
                    "of 1 will do if the file is run on one row at a time.",
                )
    return None


def _samples(graph: Graph, rows: int) -> tuple[list[Array], list[Array]]:
    """Inputs for which the graph has a result, and its results. An error or a NaN is no silent fault."""
    rng = np.random.default_rng(0)
    batch = sample_inputs(graph, rows, rng)
    with contextlib.suppress(InputError):
        batch = with_informative_rows(graph, batch, rng)
    found = {}
    for row in range(len(batch[0])):
        with contextlib.suppress(InputError):
            results = reference.run(graph, [feed[row : row + 1] for feed in batch])
            if not any(np.isnan(result).any() for result in results):
                found[row] = results
    return [feed[list(found)] for feed in batch], list(map(np.concatenate, zip(*found.values(), strict=True)))


class _File:
    """The file, with the graph's inputs and outputs."""

    def __init__(self, session: "Session", graph: Graph, wiring: Wiring, shapes: Mapping[str, Shape]) -> None:
        self._session, self._graph, self._wiring, self._shapes = session, graph, wiring, shapes

    def run(self, batch: Sequence[Array]) -> list[Array]:
        graph, wiring, rows = self._graph, self._wiring, len(batch[0])
        by_role = {(port.role, port.name): feed for port, feed in zip(graph.inputs, batch, strict=True)}
        feeds = {}
        for port in wiring.given:
            role, key = wiring.roles.get(port.name), wiring.key(port)
            feed = by_role[
                (role, role) if role else ("observation", "obs") if key is None else ("entry", key)
            ]
            feeds[port.name] = feed[0] if self._shapes[port.name].batch is None else feed
        start = 0
        for port in (port for name in wiring.state for port in wiring.part.inputs if port.name == name):
            shape, size = port.shape(), math.prod(port.shape())
            axes = [axis for axis, dim in enumerate(port.dims or ()) if isinstance(dim, str)]
            pieces = [row.reshape(shape) for row in batch[-1][:, start : start + size]]
            feeds[port.name], start = np.concatenate(pieces, axes[0]) if axes else pieces[0], start + size
        results = self._session.run(feeds, rows)
        outputs = [results[wiring.action]]
        if wiring.state:
            outputs.append(np.concatenate([results[name].ravel() for name in wiring.state.values()]))
        return [
            (y.reshape(rows, *port.shape) if y.size == rows * port.type.size else y[None]).astype(port.dtype)
            for y, port in zip(outputs, graph.outputs, strict=True)
        ]
