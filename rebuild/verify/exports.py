"""Recognises an export by its content, and loads it in the runtime that its users would."""

import contextlib
from pathlib import Path

from rebuild import writers
from rebuild.bundle import Bundle, is_bundle
from rebuild.checking.actors import Actor, Export
from rebuild.containers.source import Source
from rebuild.errors import CheckpointError, ExportError, blaming

_KINDS = "An export is a TorchScript, .pt2 or ONNX file, or a folder from `rebuild c` or `rebuild pytorch`."


def open_export(path: Path, bundle: Bundle) -> Export:
    """Raises ExportError for whatever is not a whole export."""
    if not (path.is_file() or path.is_dir()):
        raise ExportError(
            f"{path} {'is not a file or a folder' if path.exists() else 'does not exist'}.", _KINDS
        )
    with _loading(path):
        description, start = writers.writer(_target(path)).open_export(path, bundle)
        if not isinstance(description, dict | None):
            raise ValueError("its description is not a JSON object")

    def start_or_blame() -> Actor:
        with _loading(path):
            actor: Actor = start()
            return actor

    return Export(description, start_or_blame)


def _loading(path: Path) -> contextlib.AbstractContextManager[None]:
    problem = f"{path} is damaged, or too new for the installed runtime"
    return blaming(ExportError, problem, "Export it again.")


def _target(path: Path) -> str:
    if path.is_dir():
        for name, target in writers.TARGETS.items():
            if target.folder_mark and any(path.glob(target.folder_mark)):
                return name
        raise ExportError(f"{path} is {'a bundle, ' if is_bundle(path) else ''}not an export.", _KINDS)
    if path.suffix in (".c", ".h", ".hpp", ".py"):
        raise ExportError(f"{path} is only a part of an export.", f"Give its folder, {path.parent}.")
    try:
        with Source(path) as source:
            kind, is_zip = source.kind, source.archive is not None
    except CheckpointError as error:
        raise ExportError(error.problem, "Export it again.") from None
    if kind in writers.TARGETS:
        return kind
    # A checkpoint is a zip too, and is never loaded from here.
    if is_zip:
        raise ExportError(f"{path} is not an export.", f"{_KINDS} A checkpoint goes after --against.")
    raise ExportError(f"{path} is damaged, or is not an export.", _KINDS)
