"""Recognises an export by its content, and loads it in the runtime that its users would."""

import contextlib
import json
import runpy
import zipfile
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rebuild.bundle import Bundle, is_bundle
from rebuild.checking.actors import Actor, Stateless
from rebuild.containers.archive import ZIP_MAGIC
from rebuild.errors import ExportError, blaming
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array
from rebuild.output import PT2_MARKS, ZIP_STAMP

_KINDS = "An export is a TorchScript, .pt2 or ONNX file, or a folder from `rebuild c` or `rebuild pytorch`."
_PACKAGES = {"onnx": "onnx onnxruntime", "onnxruntime": "onnx onnxruntime", "torch": "torch"}
_ONNX_START = b"\x08"
"""The tag of a model's first field, its IR version."""


class Export(NamedTuple):
    description: dict[str, Any] | None
    """What it says of the bundle that it came from, if anything."""
    start: Callable[[], Actor]
    """Call it only if the inputs and outputs are the bundle's."""


def open_export(path: Path, bundle: Bundle) -> Export:
    """Raises ExportError for whatever is not a whole export."""
    if not (path.is_file() or path.is_dir()):
        raise ExportError(
            f"{path} {'is not a file or a folder' if path.exists() else 'does not exist'}.", _KINDS
        )
    with _loading(path):
        description, start = _opener(path)(path, bundle)
        if not isinstance(description, dict | None):
            raise ValueError("its description is not a JSON object")

    def start_or_blame() -> Actor:
        with _loading(path):
            return start()

    return Export(description, start_or_blame)


@contextlib.contextmanager
def _loading(path: Path) -> Iterator[None]:
    with blaming(ExportError, f"{path} is damaged, or too new for the installed runtime", "Export it again."):
        try:
            yield
        except ModuleNotFoundError as error:
            if (advice := _PACKAGES.get((error.name or "").partition(".")[0])) is None:
                raise
            problem = f"{path} needs the package {error.name}, which could not be imported."
            raise ExportError(problem, f"Run `pip install {advice}`.") from None


def _opener(path: Path) -> Callable[[Path, Bundle], Export]:
    if path.is_dir():
        if (path / "policy.py").is_file():
            return _open_module
        if any(path.glob("*.[ch]")):
            return _open_c
        raise ExportError(f"{path} is {'a bundle, ' * is_bundle(path)}not an export.", _KINDS)
    if path.suffix in (".c", ".h", ".hpp", ".py"):
        raise ExportError(f"{path} is only a part of an export.", f"Give its folder, {path.parent}.")
    with path.open("rb") as file:
        head = file.read(len(ZIP_MAGIC))
    if head == ZIP_MAGIC:
        return _open_torch_archive
    if head.startswith(_ONNX_START) or path.suffix.lower() == ".onnx":
        return _open_onnx
    raise ExportError(f"{path} is damaged, or is not an export.", _KINDS)


def _open_onnx(path: Path, bundle: Bundle) -> Export:
    from rebuild.writers.onnx import model, runtime

    session = runtime.session(str(path))
    text = session.get_modelmeta().custom_metadata_map.get(model.DESCRIPTION_KEY, "null")
    return Export(json.loads(text), lambda: Stateless(bundle.graph, runtime.runner(bundle.graph, session)))


def _open_torch_archive(path: Path, bundle: Bundle) -> Export:
    with zipfile.ZipFile(path) as archive:
        members = {name.partition("/")[2]: name for name in archive.namelist()}
        # A checkpoint is a zip too, and is never loaded from here.
        scripted = "constants.pkl" in members
        if not scripted and {*members, *archive.namelist()}.isdisjoint(PT2_MARKS):
            raise ExportError(f"{path} is not an export.", f"{_KINDS} A checkpoint goes after --against.")
        # torch would load it without a look at the checksums.
        if damaged := archive.testzip():
            raise ExportError(f"{path} is damaged: {damaged} fails its checksum.", "Export it again.")
        stamp = next((name for name in archive.namelist() if name.endswith(ZIP_STAMP)), None)
        description = json.loads(archive.read(stamp)) if stamp else None
    writer = import_module(f"rebuild.writers.pytorch.{'torchscript' if scripted else 'pt2'}")
    return Export(description, lambda: _module_actor(bundle.graph, writer.load(path)))


def _open_module(path: Path, bundle: Bundle) -> Export:
    names = runpy.run_path(str(path / "policy.py"))
    description = json.loads(names.get("DESCRIPTION", "null"))
    return Export(description, lambda: _module_actor(bundle.graph, names["load"]()))


def _module_actor(graph: Graph, module: Any) -> Actor:
    from rebuild.writers.pytorch.module import runner

    def initial_state(rows: int) -> Array:
        return np.array(module.initial_state(rows).numpy())

    return Stateless(
        graph, runner(graph, module), initial_state if hasattr(module, "initial_state") else None
    )


def _open_c(path: Path, bundle: Bundle) -> Export:
    from rebuild.writers.c.runner import CompiledPolicy, exports_in

    if not (found := exports_in(path)):
        raise ExportError(f"{path} is damaged, or has no header from `rebuild c`.", "Export it again.")
    # A folder may hold several policies, each under its own name.
    wanted = bundle.fingerprint()
    header, fingerprint = next((it for it in found if it.fingerprint == wanted), found[0])

    def start() -> Actor:
        policy = CompiledPolicy(bundle.graph, header)
        # Below zero it has no examples, which says nothing against the build.
        if (failed := policy.self_test()) > 0:
            problem = f"{header.with_suffix('.c')} fails its self-test, at example {failed}."
            raise ExportError(problem, "Check CC and CFLAGS, or run `rebuild c` again.")

        def initial_state(rows: int) -> Array:
            # Its memory still holds the last episode's state, which its own reset must clear.
            policy.reset()
            return np.tile(policy.memory[: bundle.graph.inputs[-1].shape[0]], (rows, 1))

        return Stateless(bundle.graph, policy, initial_state)

    return Export({"fingerprint": fingerprint}, start)
