"""Another tool's export as the reference. Most take only a batch of one, so each is run row by row."""

import contextlib
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Protocol

import numpy as np

from rebuild.checking.actors import Step
from rebuild.containers.kinds import Kind
from rebuild.errors import CheckpointError, OptionError, UnsupportedError, blaming, listed
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Input
from rebuild.options import Options
from rebuild.output import is_ours
from rebuild.packages import needing_packages

KINDS = ("onnx", "torchscript", "pt2")
"""Each has a module here, with a `File(path, graph, options)`."""

SAME_POLICY = "Give a file that was exported from the same policy as the bundle."

Player = Callable[[Sequence[Array]], Array]
"""From one sample of each input to the action. It remembers the earlier calls, if the policy does."""


class File(Protocol):
    description: str

    def start(self) -> Player:
        """At the start of an episode."""


class Oracle:
    def __init__(self, kind: Kind, path: Path, graph: Graph, has_state: bool, options: Options) -> None:
        """`graph` has the inputs and the action, and `has_state` says whether the bundle remembers."""
        self._path, self._action, self._has_state = path, graph.action, has_state
        with needing_packages(UnsupportedError, f"Running {path}"):
            runtime = import_module(f"{__name__}.{kind}")
        self._file: File = runtime.File(path, graph, options)
        self._players: list[Player] = []
        self.description = self._file.description
        own = f"rebuild wrote {path}, so a match says nothing about the trained agent."
        self.notes = [own] if is_ours(path) else []
        self.doubts = [
            f"{path} may come from another checkpoint. It may also lack the normaliser, the scaling of the "
            "action or the memory, which some exporters leave out, or have been saved in the middle of an "
            "episode. If only the sample 'far out' differs, only one side clips observations."
        ]

    def reset(self, rows: int) -> None:
        # Without a state the rows share one player, so that a memory which the bundle lacks shows.
        with self._blaming():
            starts = [self._file.start() for _ in range(rows if self._has_state else 1)]
        self._players = starts * (rows // len(starts))

    def act(self, step: Step) -> Array:
        with self._blaming():
            rows = [play([feed[row, ...] for feed in step]) for row, play in enumerate(self._players)]
        port, actions = self._action, np.stack(rows)
        if np.squeeze(rows[0]).shape != np.squeeze(np.empty(port.shape)).shape:
            given = f"{actions.dtype}{list(rows[0].shape)}"
            raise OptionError(
                f"The action of {self._path} is {given}, and the bundle's {port.type}.", SAME_POLICY
            )
        actions = actions.reshape(-1, *port.shape)
        if port.is_discrete:
            return actions
        # An exporter takes the network, and leaves the clipping to the environment's wrapper.
        clipped: Array = np.clip(actions, *port.bounds())
        note = (
            f"{self._path} gives actions beyond the bundle's bounds. They were clipped to those first, so a "
            "match does not confirm the bounds."
        )
        if note not in self.notes and not np.allclose(actions, clipped, equal_nan=True):
            self.notes.append(note)
        return clipped

    def _blaming(self) -> contextlib.AbstractContextManager[None]:
        return blaming(CheckpointError, f"{self._path} cannot be run on the bundle's inputs", SAME_POLICY)


def matched(names: Sequence[str], ports: Sequence[Input], path: Path) -> dict[str, Input]:
    """The bundle's input for each of the file's: that of the same name, or the only one that is left."""
    found = {port.name: port for port in ports if port.name in names}
    theirs, ours = [it for it in names if it not in found], [it for it in ports if it.name not in found]
    if len(theirs) != len(ours) or len(ours) > 1:
        problem = f"{path} takes {listed(names)}, and the bundle {listed(port.name for port in ports)}."
        raise OptionError(problem, f"{SAME_POLICY} A recurrent input of an ONNX file may need --state-pair.")
    return found | dict(zip(theirs, ours, strict=True))


def turned(port: Input, sample: Array) -> Array:
    """An image in its other layout."""
    return sample.transpose(np.argsort(port.other_layout[1])) if port.other_layout else sample
