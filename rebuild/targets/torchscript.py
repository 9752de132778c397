"""`rebuild torchscript`: the writer makes the file, and the reader checks it. Neither needs torch."""

from pathlib import Path

from rebuild.bundle import Bundle
from rebuild.checking.actors import Export
from rebuild.checking.exports import check_export
from rebuild.errors import ExportError
from rebuild.output import staged_file
from rebuild.packages import needing_packages
from rebuild.readers.torchscript.read_back import read_back
from rebuild.writers.pytorch.torchscript.archive import write_archive


def write(bundle: Bundle, path: Path, force: bool) -> str:
    with staged_file(path, force) as scratch:
        write_archive(bundle, scratch)
        caveat = check_export(bundle.graph, read_back(scratch, bundle.graph), "TorchScript file")
    return f"Read back, it matches the NumPy reference. Load it with torch::jit::load.{caveat}"


def open_export(path: Path, bundle: Bundle) -> Export:
    with needing_packages(ExportError, "Running a TorchScript file"):
        from rebuild.writers.pytorch import jit, module

    return module.open_archive(jit.load, path, bundle)
