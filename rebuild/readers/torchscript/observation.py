"""The shape of the observation, where the module's code leaves only one."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from rebuild import limits
from rebuild.errors import InputError, RebuildError, listed_with_and
from rebuild.graph import reference
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array
from rebuild.options import Options
from rebuild.readers.torchscript import interface
from rebuild.readers.torchscript.following import Shapes, affordable_rows, follow
from rebuild.readers.torchscript.saved import Script
from rebuild.readers.torchscript.widths import WIDEST, possible_widths

_WIDTHS_TRIED = 4


def only_shapes(script: Script, options: Options, names: Sequence[str]) -> Shapes:
    """For each tensor that `forward` needs, the one flat shape on which the code may run."""
    known: dict[int, int] = {}
    while len(known) < len(names):
        # The width of one tensor can settle that of another, to which it is joined.
        for index in (index for index in range(len(names)) if index not in known):
            possible = possible_widths(script, len(names), index, known)
            if len(possible) == 1 and possible[0] <= WIDEST:
                known[index] = possible[0]
                break
        else:
            several = f"Its code does not settle the shape of {names[index]}."
            ask_for_shapes(names, several if len(names) > 1 else _what_runs(script, options, possible))
    widths = [known[index] for index in range(len(names))]
    if (pooled := _pooled_argument(script, options, names, widths)) is not None:
        ask_for_shapes(names, f"Its code makes one action of several rows of {widths[pooled]}.")
    return [(width,) for width in widths]


def ask_for_shapes(names: Sequence[str], seen: str) -> NoReturn:
    if len(names) > 1:
        interface.refuse_arguments(names, seen)
    interface.ask_for_shape(seen)


def _what_runs(script: Script, options: Options, possible: Sequence[int]) -> str:
    if not possible:
        return "Its code runs on no flat one."
    tried = possible[:_WIDTHS_TRIED]
    running = [str(width) for width in tried if _flat_graph(script, options, [width])]
    if len(running) < 2:
        return "Nor could its code settle the width."
    others = ["perhaps others"] if len(possible) > len(tried) else []
    return f"Its code runs on widths of {listed_with_and([*running, *others])}."


def _graph(script: Script, options: Options, shapes: Shapes) -> Graph | None:
    """The graph for arguments of just these shapes, if the code can be followed with them."""
    with contextlib.suppress(RebuildError), limits.trial():
        return follow(script, options, shapes, is_batched=False).graph
    return None


def _flat_graph(script: Script, options: Options, widths: Sequence[int]) -> Graph | None:
    batched, bare = ([(*batch, width) for width in widths] for batch in ((1,), ()))
    return _graph(script, options, batched) or _graph(script, options, bare)


def _pooled_argument(
    script: Script, options: Options, names: Sequence[str], widths: Sequence[int]
) -> int | None:
    """The argument over whose frames or entities the code pools, if any. It runs on one row of them too."""
    if (single := _flat_graph(script, options, widths)) is None:
        return None
    # The leading axes of the argument that gets two rows, and those of any others.
    layouts = [((1, 2), (1,)), ((2,), (1,)), *([((2,), ())] if len(names) > 1 else [])]
    for (index, name), (rows, batch) in itertools.product(enumerate(names), layouts):
        shapes = [(*(rows if at == index else batch), width) for at, width in enumerate(widths)]
        if (pair := _graph(script, options, shapes)) and _pools(single, pair, name):
            return index
    return None


def _pools(single: Graph, pair: Graph, name: str) -> bool:
    """Whether two rows give one action. Code that takes them for a batch gives two, or drops the second."""
    if pair.action.type.size == single.action.type.size:
        return bool(_heeding_second_row(pair, name).any())
    # What was to pool over the rows may have pooled a flat observation's actions into one number.
    is_number = (single.action.dtype, single.action.type.size) == ("float32", 1)
    return is_number and bool(_heeding_second_row(pair, name)[0])


def _heeding_second_row(pair: Graph, name: str) -> Array:
    """Whether each element of the action changes with the second row of the argument `name`."""
    rows, generator = affordable_rows(pair), np.random.default_rng(0)
    feeds = [generator.standard_normal((rows, *port.shape), np.float32) for port in pair.inputs]
    at = [port.name for port in pair.inputs].index(name) if pair.takes_dict else 0
    changed = [*feeds[:at], feeds[at] * np.array([[1], [-3]], np.float32), *feeds[at + 1 :]]
    with contextlib.suppress(InputError):
        first, second = (reference.run(pair, given)[0].reshape(rows, -1) for given in (feeds, changed))
        return np.asarray((first != second).any(0))
    return np.ones(1, bool)
