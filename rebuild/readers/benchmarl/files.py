"""Finds an experiment's two files, from a checkpoint, a folder or a zip."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from rebuild.containers import torch_files
from rebuild.containers.archive import Archive, read_file
from rebuild.containers.source import Source
from rebuild.errors import CheckpointError, OptionError

CONFIG = "config.pkl"
_CHECKPOINT = re.compile(r"(?P<experiment>(?:.*?/)??)(?:checkpoints/)?checkpoint_(?P<frames>\d{1,18})\.pt")


@dataclass(frozen=True)
class ExperimentFiles:
    checkpoint: dict[Any, Any]
    config: bytes
    file: Callable[[], IO[bytes]]
    """Gives the checkpoint's own file, which closes with its source."""
    notes: tuple[str, ...] = ()


def find(source: Source) -> ExperimentFiles | None:
    path = source.path
    if path.name == CONFIG and (path.parent / "checkpoints").is_dir():
        return find(source.open(path.parent))
    if source.archive is not None and source.kind in ("folder", "zip", "npz"):
        return _in_folder(source.archive, path)
    head = source.pickle_head[:512]
    if not all(word in head for word in (b"state", b"total_frames", b"n_iters_performed")):
        return None
    folders = path.absolute().parent, path.resolve().parent
    return ExperimentFiles(source.tree, _config_near(*folders), lambda: source.file)


def _config_near(*folders: Path) -> bytes:
    for folder in folders:
        for candidate in (folder / CONFIG, folder.parent / CONFIG):
            if candidate.is_file():
                return read_file(candidate)
    raise CheckpointError(
        f"This BenchMARL checkpoint has no {CONFIG}, beside it or one folder up, so its algorithm, model and "
        "activations are unknown.",
        f"Keep the experiment's folder whole. BenchMARL before 1.5 wrote no {CONFIG}: restore the experiment "
        "there, and call `rebuild.extract(experiment)`.",
    )


def _in_folder(archive: Archive, path: Path) -> ExperimentFiles | None:
    experiments: dict[str, list[tuple[int, str]]] = {}
    for match in filter(None, map(_CHECKPOINT.fullmatch, archive.names())):
        experiments.setdefault(match["experiment"], []).append((int(match["frames"]), match[0]))
    if not experiments:
        if CONFIG in archive and b"benchmarl" in archive.read_part(CONFIG, 0, 1 << 20):
            raise CheckpointError(
                f"{archive.label} is a BenchMARL experiment with no checkpoints/checkpoint_<frames>.pt.",
                "Checkpoints are off by default: set checkpoint_at_end=True. Give a renamed one by its path.",
            )
        return None
    folder, checkpoints = next(iter(experiments.items()))
    frames, name = max(checkpoints)
    file = archive.open(name)
    checkpoint = torch_files.load(file, f"{name} in {archive.label}")
    if not (isinstance(checkpoint, dict) and any(str(key).startswith("loss_") for key in checkpoint)):
        return None
    if len(experiments) > 1:
        names = ", ".join(name.rstrip("/") or "." for name in experiments)
        raise OptionError(f"{archive.label} holds several experiments: {names}.", "Give the folder of one.")
    if folder + CONFIG in archive:
        config = archive.read(folder + CONFIG)
    else:
        config = _config_near(*([path.resolve() / folder] if path.is_dir() else []))
    latest = f"Of {len(checkpoints)} checkpoints, the latest was read: the one at {frames:,} frames."
    return ExperimentFiles(checkpoint, config, lambda: file, (latest,) if len(checkpoints) > 1 else ())
