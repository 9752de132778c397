"""Recognises an export by its content, and loads it in the runtime that its users would."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rebuild import targets
from rebuild.bundle import Bundle, is_bundle
from rebuild.checking.actors import Actor, Export, MissingRuntimeError, Outputs, Step
from rebuild.containers.source import Source
from rebuild.errors import DOWNLOAD, CheckpointError, ExportError, blaming
from rebuild.output import is_ours
from rebuild.packages import missing_package

_KINDS = "An export is a TorchScript, .pt2 or ONNX file, or a folder from `rebuild c` or `rebuild pytorch`."
_AGAIN = "Export it again."
_AS_REFERENCE = "To take another tool's ONNX or TorchScript file as the reference, put it after --against."


def open_export(path: Path, bundle: Bundle) -> Export:
    """Raises ExportError for whatever is not a whole export."""
    if not (path.is_file() or path.is_dir()):
        problem = "is not a file or a folder" if path.exists() else "does not exist"
        raise ExportError(f"{path} {problem}.", _KINDS)
    with _loading(path):
        description, start, other_calls = targets.writer(_target(path)).open_export(path, bundle)
        if not isinstance(description, dict | None):
            raise ValueError("its description is not a JSON object")

    def start_or_blame() -> Actor:
        with _loading(path):
            actor = start()
        return actor if description or path.is_dir() else _OfAnotherTool(path, actor)

    return Export(description, start_or_blame, other_calls)


@dataclass
class _OfAnotherTool:
    """Another tool's export, whose failures need other advice: exporting it again would not help."""

    path: Path
    actor: Actor

    def reset(self, rows: int) -> None:
        with self._blaming():
            self.actor.reset(rows)

    def step(self, step: Step) -> Outputs:
        with self._blaming():
            return self.actor.step(step)

    def _blaming(self) -> contextlib.AbstractContextManager[None]:
        return blaming(ExportError, f"{self.path} cannot be run with this bundle's inputs", _AS_REFERENCE)


@contextlib.contextmanager
def _loading(path: Path) -> Iterator[None]:
    try:
        with blaming(ExportError, f"{path} is damaged, or too new for the installed runtime", _AGAIN):
            yield
    except ExportError as error:
        if missing_package(error.__context__):
            raise MissingRuntimeError(error.problem, error.advice) from None
        if error.advice != _AGAIN or path.is_dir() or is_ours(path):
            raise
        # A dead branch is enough to make a runtime reject a file, and --against leaves those out.
        advice = f"{DOWNLOAD.text} If it is another tool's, try it after --against."
        raise ExportError(error.problem, advice) from error


def _target(path: Path) -> str:
    if path.is_dir():
        for name, target in targets.TARGETS.items():
            if target.folder_mark and any(path.glob(target.folder_mark)):
                return name
        raise ExportError(f"{path} is {'a bundle, ' if is_bundle(path) else ''}not an export.", _KINDS)
    if path.suffix in (".c", ".h", ".hpp", ".py"):
        raise ExportError(f"{path} is only a part of an export.", f"Give its folder, {path.parent}.")
    try:
        with Source(path) as source:
            kind, is_zip = source.kind, source.archive is not None
    except CheckpointError as error:
        raise ExportError(error.problem, _AGAIN) from None
    if kind in targets.TARGETS:
        return kind
    # A checkpoint is a zip too, and is never loaded from here.
    if is_zip:
        raise ExportError(f"{path} is not an export.", f"{_KINDS} A checkpoint goes after --against.")
    raise ExportError(f"{path} is damaged, or is not an export.", _KINDS)
