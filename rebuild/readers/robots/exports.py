"""A run that holds only an export of its network, as most public ones do."""

import os
import re
from dataclasses import replace
from pathlib import Path

from rebuild.bundle import Bundle
from rebuild.containers.archive import Folder
from rebuild.containers.source import Source
from rebuild.controller.description import Controller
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
    if holder.resolve().name != _FOLDER and not _is_run(holder):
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
    # Not Path.is_file, which raises in a folder that we may not enter.
    return any(os.path.isfile(place / name) for place in (folder, folder / "params") for name in _RUN_FILES)  # noqa: PTH113


def with_its_run(bundle: Bundle, source: Source, options: Options) -> Bundle:
    """Another tool's export, with what the files of the run around it record."""
    # Only the folder is resolved: in a download cache, each file is a link to somewhere else.
    folder = source.path.parent.resolve()
    runs = list(filter(_is_run, [folder, folder.parent] if folder.name == _FOLDER else [folder]))
    if not runs or bundle.graph.action.is_discrete:
        return bundle
    from rebuild.readers.robots import wrapper
    from rebuild.readers.robots.files import SideFiles
    from rebuild.readers.robots.task import Task

    notes = Notes()
    files = SideFiles([(Folder(run, source), "") for run in runs], notes)
    known = wrapper.read(files, files.env, notes, is_bare=True)
    known = wrapper.merged(bundle.controller or Controller(), known, notes)
    controller: Controller | None = known
    if not options.controller:
        width = sum(port.type.size for port in bundle.graph.observations)
        controller = Task(files, notes, width, known).review(options)
        clipped = {"clip_actions": known.clip_action, "clip_observations": known.clip_observation}
        if settings := " and ".join(f"{name} {limit:g}" for name, limit in clipped.items() if limit):
            _note_clips(source.path, settings, notes)
    # The metadata has rounded copies of the record's numbers.
    is_described = controller is not None and bool(controller.terms)
    own_notes = [note for note in bundle.notes if not (is_described and note.startswith(imported.METADATA))]
    return replace(
        bundle,
        controller=controller,
        lacks_clips=bool(known.clip_action or known.clip_observation),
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
