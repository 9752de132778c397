"""Reloads an experiment with BenchMARL."""

import shutil
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

from rebuild.containers.source import Source
from rebuild.live.loading import Keywords, Loaded, is_instance, library_loading
from rebuild.readers import refusing_surprises
from rebuild.readers.benchmarl import files


def owns(source: Any, keywords: Keywords) -> bool:
    return is_instance(source, "benchmarl.experiment", "Experiment")


def load(source: Source) -> Loaded | None:
    with refusing_surprises(source.path):
        found = files.find(source)
    if found is None:
        return None
    with library_loading("BenchMARL", source.path):
        return Loaded(source, _load_experiment(source, found))


def _load_experiment(source: Source, found: files.ExperimentFiles) -> Any:
    # Reloading rewrites config.pkl and starts logs, so it gets a copy.
    scratch = Path(source.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
    copy = scratch / "experiment" / "checkpoints" / "checkpoint.pt"
    copy.parent.mkdir(parents=True)
    original = found.file()
    original.seek(0)
    with copy.open("wb") as file:
        shutil.copyfileobj(original, file)
    (copy.parent.parent / files.CONFIG).write_bytes(found.config)
    devices = ("sampling_device", "train_device", "buffer_device", "restore_map_location")
    patch = {"save_folder": str(scratch), "loggers": [], "create_json": False}
    patch |= dict.fromkeys(devices, "cpu")
    experiment = import_module("benchmarl.experiment").Experiment.reload_from_file(str(copy), patch)
    source.callback(experiment.close)

    torch = import_module("torch")
    saved = torch.load(copy, "cpu", weights_only=False, mmap=True)
    for group, loss in experiment.losses.items():
        ours, theirs = loss.state_dict(), saved[f"loss_{group}"]
        for name in sorted({*ours, *theirs}):
            if not _is_restored(ours.get(name), theirs.get(name)):
                raise ValueError(f"the weights {name} of the group {group} were not restored")
    return experiment


def _is_restored(ours: Any, theirs: Any) -> bool:
    torch = import_module("torch")
    if not (torch.is_tensor(ours) and torch.is_tensor(theirs)):
        return not (torch.is_tensor(ours) or torch.is_tensor(theirs))
    # A loss keeps empty placeholders beside the tensors that it uses. NaN is for the reader to report.
    return bool(ours.is_meta or theirs.is_meta or torch.allclose(ours, theirs, 0, 0, equal_nan=True))
