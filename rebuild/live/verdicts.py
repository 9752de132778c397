"""What the comparison with a live policy means for its bundle: read or traced, and with which notes."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from rebuild.bundle import Bundle
from rebuild.checking.comparison import LIVE, proves_little
from rebuild.compose import ordering
from rebuild.errors import CheckpointError, UnsupportedError
from rebuild.graph.graph import Graph
from rebuild.live import omissions
from rebuild.readers import refusing_surprises


def read_or_trace(
    read: Callable[[], Bundle], trace: Callable[[], Bundle], check: Callable[[Graph], bool]
) -> Bundle:
    """What a file reader makes of the policy if that is shown to act like the live one, and else its trace.

    A reader goes by the names of classes, so only the comparison ties its graph to the code that runs.
    """
    with contextlib.suppress(UnsupportedError, CheckpointError):
        with refusing_surprises(Path()):
            bundle = read()
        if check(bundle.graph):
            return bundle
    return checked(trace(), check)


def checked(traced: Bundle, check: Callable[[Graph], bool]) -> Bundle:
    notes = [] if check(traced.graph) else [proves_little(LIVE.name)]
    notes += omissions.unread_inputs(traced.graph)
    notes += [ordering.TIES_NOTE] if ordering.has_open_order(traced.graph) else []
    return replace(traced, notes=(*notes, *traced.notes))
