"""The comparison that an export must pass before it is put in place."""

import numpy as np

from rebuild.checking import jumps
from rebuild.checking.actors import Runner
from rebuild.checking.agreement import compare
from rebuild.checking.comparison import is_informative, proves_little
from rebuild.checking.domain import with_finite_results
from rebuild.checking.samples import sample_inputs, with_informative_rows
from rebuild.errors import ExportError
from rebuild.graph import reference
from rebuild.graph.graph import Graph

PLEASE_REPORT = "Nothing was written. This is a fault in rebuild: please report it with the bundle."

_ROWS, _FEWEST_ROWS, _LARGE = 16, 4, 1 << 22
_ROUND_ROWS = 64


def check_export(graph: Graph, run: Runner, what: str) -> str:
    """Raise ExportError unless `run` agrees with the NumPy reference: on a batch, on a single row and on
    round inputs. Gives a line to add to the writer's remark if that proves little, and else nothing."""
    rng = np.random.default_rng(0)
    drawn = sample_inputs(graph, _ROWS if graph.elements < _LARGE else _FEWEST_ROWS, rng)
    batch = with_informative_rows(graph, drawn, rng)
    expected = reference.run(graph, batch)
    alone = run([feed[:1] for feed in batch])
    for port, together, first, wanted in zip(graph.outputs, run(batch), alone, expected, strict=True):
        # The single row is judged among the others, which give the scale and the share of near-ties.
        fits = (first.dtype, first.shape) == (wanted.dtype, wanted[:1].shape)
        for got in (together, np.concatenate([first, wanted[1:]]) if fits else first):
            result = compare(graph, batch, port, got, wanted)
            if not result.holds:
                raise ExportError(
                    f"The {what} does not match the NumPy reference: {port.name} differs in "
                    f"{result.wrong + result.near_ties} of {result.rows} rows, "
                    f"by up to {result.largest_error:.1e}.",
                    PLEASE_REPORT,
                )
    _check_at_jumps(graph, run, what, rng)
    return "" if is_informative(graph, expected[0]) else f"\n{proves_little('the NumPy reference')}"


def _check_at_jumps(graph: Graph, run: Runner, what: str, rng: np.random.Generator) -> None:
    # Without a jump, only zeros and ties can show something new, and a few rows have those.
    most = _ROUND_ROWS if jumps.has_jumps(graph) else _FEWEST_ROWS
    rows = min(max(_LARGE // graph.elements, _FEWEST_ROWS), most)
    batch, expected = with_finite_results(graph, jumps.round_batch(graph, sample_inputs(graph, rows, rng)))
    if not len(batch[0]):
        return
    for port, got, wanted in zip(graph.outputs, run(batch), expected, strict=True):
        if (wrong := jumps.unexplained(graph, batch, port, got, wanted)).any():
            raise ExportError(
                f"The {what} does not match the NumPy reference: {port.name} differs in {wrong.sum()} of "
                f"{len(wrong)} rows with round, equal or zero elements.",
                PLEASE_REPORT,
            )
