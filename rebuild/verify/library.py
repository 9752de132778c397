"""What acts as the reference. The bundle gives a library only names and shapes, and never a number."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from rebuild.bundle import Bundle
from rebuild.checking.actors import Actor, Outputs, Step
from rebuild.containers.kinds import Kind
from rebuild.containers.source import Source
from rebuild.errors import CheckpointError, OptionError, Remedy, UnsupportedError, blaming
from rebuild.graph.graph import Graph
from rebuild.graph.ports import ACTION
from rebuild.live.loading import Loaded, LoadingError, quietly
from rebuild.live.routes import live_module, load_checkpoint
from rebuild.options import Options
from rebuild.packages import needing_packages
from rebuild.passes.scaling import numbers
from rebuild.verify import foreign_exports
from rebuild.verify.surroundings import Surroundings

_NOT_THE_BUNDLE = "This says nothing against the bundle. Use the library versions that saved the checkpoint."


class Oracle(Actor, Protocol):
    """The library's own policy, or another tool's export of it, as an actor."""

    description: str
    notes: list[str]
    """What a match would not show."""
    doubts: list[str]
    """What might explain a mismatch, other than a wrong bundle."""


class OracleModule(Protocol):
    """A live package's `oracle.py`."""

    def Oracle(self, loaded: Loaded, graph: Graph, options: Options, /) -> Oracle:
        """If `options.act_as` is "training", it must act as in training.

        An oracle that gives a bare network's result has a true `lacks_head`, and then gets the bundle's head.
        """


@dataclass
class LibraryActor:
    """An actor whose action is in the bundle's type, and whose failures are reported as the library's."""

    path: Path
    surroundings: Surroundings
    policy: Oracle

    @property
    def takes_float64(self) -> bool:
        return getattr(self.policy, "takes_float64", False)

    @property
    def _needs_head(self) -> bool:
        """A library's action is final, unless its oracle says otherwise. Clipping that again does no harm."""
        head = self.surroundings.head
        return getattr(self.policy, "lacks_head", False) or (head is not None and head.kind == "clip")

    def reset(self, rows: int) -> None:
        self.surroundings.reset()
        self.policy.reset(rows)

    def step(self, step: Step) -> Outputs:
        port = self.surroundings.inside.action
        step = [feed.copy() for feed in self.surroundings.without_noise(step)]
        with blaming(CheckpointError, f"The library loaded {self.path}, but failed to act", _NOT_THE_BUNDLE):
            # Stable-Baselines3's VecNormalize may act on each frame, before they are stacked.
            stacked = self.surroundings.stacked(getattr(self.policy, "each_frame", list)(step))
            action = self.policy.step(self.surroundings.clipped(stacked))[ACTION]
        action = self.surroundings.headed(action) if self._needs_head else action
        if action.shape[1:] != port.shape or (port.dtype == "int64" and not np.all(action % 1 == 0)):
            raise OptionError(
                f"The action of {self.path} is {action.dtype}{list(action.shape[1:])}, and that of the "
                f"bundle is {port.type}.",
                "Give the checkpoint that the bundle was extracted from.",
            )
        return {ACTION: self.surroundings.scaled(action).astype(port.dtype)}


def reference_kind(path: Path) -> Kind:
    """The kind of its content. A broken recording or ONNX file goes by its suffix, for the right refusal."""
    kind: Kind = "unknown"
    with contextlib.suppress(CheckpointError, OSError), Source(path) as source:
        kind = source.kind
    if kind in ("npz", *foreign_exports.KINDS):
        return kind
    by_suffix: dict[str, Kind] = {".npz": "npz", ".onnx": "onnx"}
    return by_suffix.get(path.suffix, kind)


@contextlib.contextmanager
def open_library(path: Path, bundle: Bundle, options: Options) -> Iterator[LibraryActor]:
    surroundings = Surroundings(bundle)
    surroundings.require_repeatable()
    # The user is not asked again for what they decided when they extracted the bundle.
    options = replace(options, accept=bundle.accepted, act_as=bundle.acts_as)
    if options.source is not None:
        with quietly():
            yield LibraryActor(path, surroundings, _own_code(path, bundle, surroundings, options))
        return
    if how := surroundings.stacking:
        options = replace(options, frame_stack=how.frames, stacked_by=how.way, frame_terms=how.terms)
    if surroundings.head and surroundings.head.kind in ("argmax", "likeliest"):
        options = replace(options, head="argmax")
    with quietly(), contextlib.ExitStack() as stack:
        if (kind := reference_kind(path)) in foreign_exports.KINDS:
            has_state = bundle.graph.state is not None
            oracle = foreign_exports.Oracle(kind, path, surroundings, has_state, options)
            yield LibraryActor(path, surroundings, oracle)
            return
        try:
            library, loaded = stack.enter_context(load_checkpoint(path))
        except LoadingError as error:
            advice = f"Nothing was compared, and this says nothing against the bundle. {error.advice}"
            raise CheckpointError(error.problem, advice) from error
        except UnsupportedError as error:
            if error.remedy is not Remedy.DESCRIPTOR:
                raise
            advice = "Add --source FILE, with the Python file that defines the network, or give a recording."
            raise UnsupportedError(error.problem, advice) from error
        with blaming(CheckpointError, f"The library failed to load {path}", _NOT_THE_BUNDLE):
            module: OracleModule = live_module(library, "oracle")
            policy = module.Oracle(loaded, surroundings.inside, options)
        yield LibraryActor(path, surroundings, policy)


def _own_code(path: Path, bundle: Bundle, surroundings: Surroundings, options: Options) -> Oracle:
    """The user's own class. It gets the bundle's head, so a --head that says otherwise cannot be followed."""
    head, port = surroundings.head, surroundings.inside.action
    built_in = ("argmax", "none") if port.is_discrete and not head else (head.kind if head else "none",)
    is_same = options.head is None or options.head in built_in
    if is_same and head and options.head == "clip":
        given = (
            (options.action_low, "--action-low", head.low),
            (options.action_high, "--action-high", head.high),
        )
        is_same = all(np.allclose(numbers(x, flag, port.shape).ravel(), own) for x, flag, own in given)
    if not is_same:
        bounds = " with other bounds" if options.head in built_in else ""
        raise OptionError(
            f"The bundle was extracted with --head {built_in[0]}{bounds}, and not with this --head.",
            "Leave out --head to compare with the bundle's, or extract the bundle again.",
        )
    with needing_packages(UnsupportedError, "Running the source"):
        from rebuild.live.own_code import oracle
    has_state = bundle.graph.state is not None
    return oracle.Oracle(path, surroundings.inside, options, bundle.provenance.algorithm, has_state)
