"""A run that holds only an export of its network, as most public ones do."""

import contextlib
import os
import re
from dataclasses import replace
from pathlib import Path

from rebuild.bundle import Bundle
from rebuild.containers.archive import Folder
from rebuild.errors import OptionError, listed
from rebuild.options import Options
from rebuild.readers.common import imported
from rebuild.readers.common.notes import Notes

_FOLDER = "exported"
_EXPORT = re.compile(r"(?!model_\d+\.pt$)[^.].*\.(onnx|pt|jit)")
_RUN_FILES = ("agent.yaml", "env.yaml", "deploy.yaml", "cfgs.pkl")


def find(folder: Path) -> Path | None:
    """The export in a run's `exported` folder, or in the run's own folder, where mjlab puts it."""
    holder = folder / _FOLDER if (folder / _FOLDER).is_dir() else folder
    if _FOLDER not in (holder.name, holder.resolve().name) and not _is_run(holder):
        return None
    files = _exports_in(holder)
    if len({file.stem for file in files}) > 1:
        raise OptionError(
            f"{holder} holds several exports: {listed(file.name for file in files)}.", "Give one."
        )
    # Isaac Lab writes both kinds at once. The ONNX file is the one that robots run.
    return min(files, key=lambda file: file.suffix != ".onnx", default=None)


def _exports_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if _EXPORT.fullmatch(file.name) and file.is_file())


def _is_run(folder: Path) -> bool:
    return _has_run_files(folder) or _has_run_files(folder / "params")


def _has_run_files(folder: Path) -> bool:
    # Not Path.is_file, which raises in a folder that we may not enter.
    return any(os.path.isfile(folder / name) for name in _RUN_FILES)  # noqa: PTH113


def _run_around(path: Path) -> list[Path]:
    """The folders with the run's files, nearest first. The file or its folder may be a link."""
    for folder in (Path(os.path.abspath(path)).parent, path.parent.resolve(), path.resolve().parent):  # noqa: PTH100
        is_inside = folder.name.startswith("export") or _has_run_files(folder.parent / "params")
        if runs := list(filter(_is_run, [folder, folder.parent] if is_inside else [folder])):
            return runs
    return []


def with_its_run(bundle: Bundle, path: Path, options: Options) -> Bundle:
    """Another tool's export, with what the files of the run around it record."""
    if bundle.graph.action.is_discrete or options.head == "argmax" or not (runs := _run_around(path)):
        return bundle
    from rebuild.readers.robots import wrapper
    from rebuild.readers.robots.files import SideFiles
    from rebuild.readers.robots.task import Task

    notes, controller = Notes(), None
    with contextlib.ExitStack() as stack:
        files = SideFiles([(Folder(run, stack), "") for run in runs], notes)
        facts = wrapper.merged(bundle.run, wrapper.read(files, files.env, notes, is_bare=True), notes)
        if not options.controller:
            width = sum(port.type.size for port in bundle.graph.observations)
            controller = Task(files, notes, width, facts).review(options)
    clipped = zip(("clip_observations", "clip_actions"), facts.clips, strict=True)
    settings = " and ".join(f"{name} {limit:g}" for name, limit in clipped if limit)
    if settings and not options.controller:
        _note_clips(path, settings, notes)
    # The metadata has rounded copies of the record's numbers.
    is_described = controller is not None and bool(controller.terms)
    own_notes = [note for note in bundle.notes if not (is_described and note.startswith(imported.METADATA))]
    return replace(
        bundle,
        controller=controller,
        run=facts._replace(lacks_clips=bool(settings)),
        notes=(*own_notes, *notes.specific),
        doubts=(*bundle.doubts, *notes.doubts),
    )


def _note_clips(path: Path, settings: str, notes: Notes) -> None:
    notes.specific.append(f"The run beside the file has {settings}, which the file lacks. This is built in.")
    if not path.name.startswith("policy") and any(
        file.stem != path.stem for file in _exports_in(path.parent)
    ):
        notes.doubt(
            "wrappers",
            f"{path.name} is one of several exports, and is taken for the whole policy, and clipped.",
            "If it is only a part, such as an encoder, copy it out of the run's folder.",
        )
