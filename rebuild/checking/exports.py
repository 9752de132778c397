"""The comparison that an export must pass before it is put in place."""

from collections.abc import Callable, Sequence

import numpy as np

from rebuild.checking.agreement import compare
from rebuild.checking.samples import sample_inputs, with_informative_rows
from rebuild.errors import ExportError
from rebuild.graph import reference
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array

Runner = Callable[[Sequence[Array]], Sequence[Array]]
"""From one batch for each input of the graph to one for each output."""

PLEASE_REPORT = "Nothing was written. This is a fault in rebuild: please report it with the bundle."


def check_export(graph: Graph, run: Runner, what: str) -> None:
    """Raise ExportError unless `run` agrees with the NumPy reference, on a batch and on a single row."""
    rng = np.random.default_rng(0)
    batch = with_informative_rows(
        graph, sample_inputs(graph, 16 if graph.elements < 1 << 22 else 4, rng), rng
    )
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
