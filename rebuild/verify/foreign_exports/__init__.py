"""Another tool's export as the reference. Most take only a batch of one, so each is run row by row."""

import contextlib
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Protocol

import numpy as np

from rebuild.checking.actors import Actor, Outputs, Step, joined
from rebuild.containers.kinds import Kind
from rebuild.errors import CheckpointError, OptionError, UnsupportedError, blaming, listed
from rebuild.graph.graph import Graph
from rebuild.graph.ports import ACTION, Input
from rebuild.libraries import FILE_REFERENCE_OPTIONS
from rebuild.options import Options
from rebuild.output import is_ours
from rebuild.packages import needing_packages
from rebuild.verify.surroundings import Surroundings

KINDS: dict[Kind, str] = {"onnx": "onnx", "torchscript": "torchscript", "pt2": "torchscript"}
"""For each kind of file, its `Runtime` in this package."""

SAME_POLICY = "Give a file that was exported from the same policy as the bundle."


class File(Actor, Protocol):
    """An export that is loaded in its runtime. Its actions are in the file's own shape."""

    description: str
    takes_float64: bool


class Runtime(Protocol):
    def File(self, path: Path, graph: Graph, options: Options, /) -> File: ...


class Oracle:
    def __init__(
        self, kind: Kind, path: Path, around: Surroundings, has_state: bool, options: Options
    ) -> None:
        """`has_state` says whether the bundle remembers."""
        graph, self._headed = around.inside, around.headed
        self._path, self._action, self._has_state = path, graph.action, has_state
        options.allow_only(str(path), *FILE_REFERENCE_OPTIONS[kind])
        with needing_packages(UnsupportedError, f"Running {path}"):
            runtime: Runtime = import_module(f"{__name__}.{KINDS[kind]}")
        self._file = runtime.File(path, graph, options)
        self.description, self.takes_float64 = self._file.description, self._file.takes_float64
        self.caveat: str = getattr(self._file, "caveat", "")
        """A sentence that the verdict needs, if the file was not run as it is."""
        own = f"rebuild wrote {path}, so a match says nothing about the trained agent."
        self.notes = [own] if is_ours(path) else []
        self.doubts = [
            f"{path} may come from another checkpoint. It may also lack the normaliser, the scaling of the "
            "action or the memory, which some exporters leave out, or have been saved in the middle of an "
            "episode. If only the sample 'far out' differs, only one side clips observations."
        ]

    def reset(self, rows: int) -> None:
        with blaming_the_file(self._path):
            self._file.reset(rows if self._has_state else 1)

    def step(self, step: Step) -> Outputs:
        # Without a state the rows are steps of one episode, so that a memory which the bundle lacks shows.
        rows = ([feed[row : row + 1] for feed in step] for row in range(len(step[0])))
        with blaming_the_file(self._path):
            actions = joined(list(map(self._file.step, [step] if self._has_state else rows)))[ACTION]
        port, actions = self._action, self._headed(actions)
        if np.squeeze(actions[0]).shape != np.squeeze(np.empty(port.shape)).shape:
            given = f"{actions.dtype}{list(actions.shape[1:])}"
            problem = f"The action of {self._path} is {given}, and the bundle's {port.type}."
            raise OptionError(problem, SAME_POLICY)
        actions = actions.reshape(-1, *port.shape)
        if port.is_discrete:
            return {ACTION: actions}
        # An exporter takes the network, and leaves the clipping to the environment's wrapper.
        clipped = np.clip(actions, *port.bounds())
        note = (
            f"{self._path} gives actions beyond the bundle's bounds. They were clipped to those first, so a "
            "match does not confirm the bounds."
        )
        if note not in self.notes and not np.allclose(actions, clipped, equal_nan=True):
            self.notes.append(note)
        return {ACTION: clipped}


def blaming_the_file(path: Path) -> contextlib.AbstractContextManager[None]:
    return blaming(CheckpointError, f"{path} cannot be run on the bundle's inputs", SAME_POLICY)


def matched(names: Sequence[str], ports: Sequence[Input], path: Path) -> dict[str, Input]:
    """The bundle's input for each of the file's: that of the same name, or the only one that is left."""
    found = {port.name: port for port in ports if port.name in names}
    theirs = [name for name in names if name not in found]
    ours = [port for port in ports if port.name not in found]
    if len(theirs) != len(ours) or len(ours) > 1:
        problem = f"{path} takes {listed(names)}, and the bundle {listed(port.name for port in ports)}."
        raise OptionError(problem, f"{SAME_POLICY} A recurrent input of an ONNX file may need --state-pair.")
    return found | dict(zip(theirs, ours, strict=True))


def other_axes(port: Input) -> tuple[int, ...] | None:
    """The transposition that puts an image into its other layout, if that has another shape."""
    return tuple(np.argsort(port.other_layout[1]).tolist()) if port.other_layout else None
