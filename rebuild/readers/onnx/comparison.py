"""Compares an imported graph with ONNX Runtime, before anything is written."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from rebuild.checking import comparison, jumps, work
from rebuild.checking.agreement import TOLERANCE, compare, scaled_errors
from rebuild.errors import OptionError, UnsupportedError, cause
from rebuild.graph import reference
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, sources_of
from rebuild.readers.common.notes import Notes
from rebuild.readers.onnx import rows
from rebuild.readers.onnx.model import EXPORT_THE_ACTOR
from rebuild.readers.onnx.rules import TypedData
from rebuild.readers.onnx.shapes import Shape
from rebuild.readers.onnx.tensors import EXPORT_IN_FLOAT32
from rebuild.readers.onnx.wiring import Wiring

if TYPE_CHECKING:
    from rebuild.readers.onnx.session import Session

_MOST_ROWS, _FEWEST_ROWS = 32, 2
_WORK = 1 << 29
"""The most multiplications that a comparison may take, for all rows of a batch together."""
_WORK_PER_ELEMENT = 32
"""The multiplications that each element of a value counts as, for the memory that it takes."""
_OUT_OF_DATE = re.compile("NOT_IMPLEMENTED|official support for domain|Unsupported model IR version")
"""The runtime's errors that say nothing against the file."""
_RUNTIME = "ONNX Runtime"
_FIX_THE_AXIS = (
    "Fix its size with --obs-shape, by giving the whole shape of the input. A first size of 1 will do if "
    "the file is run on one row at a time."
)

_Call = tuple[Sequence[Array], dict[str, Array]]
"""A batch, and the runtime's outputs for it."""


class _NotCompared(UnsupportedError):
    """`problem` is a clause on why nothing was compared. `advice` is the way to a comparison, if any."""


def compare_with_runtime(
    graph: Graph, wiring: Wiring, shapes: Mapping[str, Shape], tensors: Mapping[str, TypedData], notes: Notes
) -> None:
    """Refuse a graph that differs. If it cannot be compared, doubt what only the runtime could have shown."""
    is_dynamic = any(isinstance(shapes[port.name].batch, str) for port in wiring.given)
    computed = sources_of([tensor.data for tensor in tensors.values() if isinstance(tensor.data, Value)])
    has_float64 = any(tensor.dtype == "float64" for tensor in tensors.values())
    try:
        is_informative, call = _compare(graph, wiring, shapes, _affordable_rows(list(computed)), is_dynamic)
        if not is_informative:
            notes.specific.append(comparison.proves_little(_RUNTIME))
        if has_float64:
            _doubt_rounding(graph, *call, notes)
        return
    except _NotCompared as reason:
        seen, remedy = f"The import was not compared with {_RUNTIME}, {reason.problem}.", reason.advice
    may_mix = is_dynamic and not rows.stay_apart(wiring, tensors)
    may_jump = has_float64 and jumps.has_jumps(graph)
    if not (may_mix or may_jump):
        notes.specific.insert(0, f"{seen} {remedy}".rstrip())
    if may_mix:
        notes.doubt(
            "rows",
            f"{seen} So nothing shows that the file's dynamic first axis is a batch. If its rows affect each "
            "other, the export gives other actions, since it acts on each row alone.",
            remedy or _FIX_THE_AXIS,
        )
    if may_jump:
        notes.doubt(
            "precision",
            f"{seen} The file computes in float64, and rounds or compares. At round inputs, the float32 of "
            "an export may fall on the other side of such a jump.",
            remedy or EXPORT_IN_FLOAT32,
        )


def _doubt_rounding(graph: Graph, batch: Sequence[Array], theirs: Mapping[str, Array], notes: Notes) -> None:
    """A comparison excuses what float32's rounding explains. A file in float64 has no such rounding."""
    for port, got in zip(graph.outputs, reference.run(graph, batch), strict=True):
        errors = scaled_errors(port, got, theirs[port.name].reshape(got.shape))
        if not port.is_discrete and (error := errors[np.isfinite(errors)].max(initial=0)) > TOLERANCE:
            seen = (
                f"The file computes in float64, and the float32 of an export moves its {port.name} by up to "
                f"{error:.0e} on sample observations."
            )
            notes.doubt("precision", seen, EXPORT_IN_FLOAT32)


def _affordable_rows(values: Sequence[Value]) -> int:
    each = sum(
        work.products(x.op, [operand.type for operand in x.operands], x.type) + x.size * _WORK_PER_ELEMENT
        for x in values
        if not x.type.constant
    )
    return min(_WORK // each, _MOST_ROWS)


def _compare(
    graph: Graph, wiring: Wiring, shapes: Mapping[str, Shape], count: int, is_dynamic: bool
) -> tuple[bool, _Call]:
    """Tells whether the comparison was informative, and gives its call on ordinary inputs."""
    if count < _FEWEST_ROWS:
        raise _NotCompared("since the policy is too large for that")
    try:
        from rebuild.checking.onnx_runtime import ERRORS
        from rebuild.readers.onnx.session import Feed, Session
    except ImportError:
        advice = "Run `pip install onnxruntime`, which is in the extra `onnx`."
        raise _NotCompared("which is not installed", advice) from None
    places = _places(graph, wiring)
    feeds = {
        name: Feed(at, shapes[name].whole, shapes[name].batch is not None) for name, at in places.items()
    }
    with _explaining(ERRORS):
        session = Session(wiring, feeds)
    calls: list[_Call] = []

    def oracle(batch: Sequence[Array]) -> dict[str, Array]:
        with _explaining(ERRORS):
            calls.append((batch, session.each_row(batch, _state(graph, session, batch))))
        return calls[-1][1]

    wide = [port for port in wiring.given if port.dtype == "float64"]
    source = comparison.Source(
        _RUNTIME,
        f"The imported policy does not match {_RUNTIME}: its {{}} differs",
        "Nothing was written. Unless the policy needs float64, please report this with the file.",
        # Where nothing jumps, the rounding of an input is a matter for its normaliser's note.
        takes_float64=[places[port.name] for port in wide] if jumps.has_jumps(graph) else (),
        may_drop_nan=True,
        has_hidden_steps=False,
    )
    try:
        is_informative = comparison.check(graph, oracle, count, source=source)
    except comparison.NoActionError:
        raise _NotCompared("since the policy gave no result for most of the sample observations") from None
    if is_dynamic:
        # Many files declare a dynamic batch, and then fail on any but one row.
        with contextlib.suppress(*ERRORS):
            _refuse_mixing(graph, session, *calls[0])
    return is_informative, calls[0]


def _places(graph: Graph, wiring: Wiring) -> dict[str, int]:
    """For each of the file's inputs but the state, where the graph has it."""
    ours: list[tuple[str, str]] = [(port.role, port.name) for port in graph.inputs]
    places = {}
    for port in wiring.given:
        role, key = wiring.roles.get(port.name), wiring.key(port)
        observation = ("observation", "obs") if key is None else ("entry", key)
        places[port.name] = ours.index((role, role) if role else observation)
    return places


def _state(graph: Graph, session: "Session", batch: Sequence[Array]) -> Array:
    """The batch's state. For a graph that has none, an array with the batch's rows and no elements."""
    return batch[-1] if graph.state else session.initial_state(len(batch[0]))


@contextlib.contextmanager
def _explaining(errors: tuple[type[Exception], ...]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        if _OUT_OF_DATE.search(str(error)):
            raise _NotCompared(f"which lacks something that the file needs ({cause(error)})") from None
        problem = f"{_RUNTIME} cannot run the file, so it is not clear what it computes ({cause(error)})."
        raise UnsupportedError(problem, EXPORT_THE_ACTOR) from None


def _refuse_mixing(
    graph: Graph, session: "Session", batch: Sequence[Array], apart: Mapping[str, Array]
) -> None:
    """`apart` is what the file gave for the rows of `batch`, one at a time."""
    results = session.all_rows(batch, _state(graph, session, batch))
    # With a state that has no batch axis, the rows may be steps. Even then the first stands alone.
    alone = slice(None if session.state_has_batch else 1)
    for port in graph.outputs:
        if (together := results.get(port.name)) is None:
            continue
        expected = apart[port.name].reshape(-1, *port.shape).astype(port.dtype)
        got = together.reshape(expected.shape if together.size == expected.size else -1).astype(port.dtype)
        if together.size != expected.size or (
            compare(graph, [feed[alone] for feed in batch], port, got[alone], expected[alone]).wrong
        ):
            raise OptionError(
                "The file's first axis is dynamic, but is no batch: its rows affect each other.",
                _FIX_THE_AXIS,
            )
