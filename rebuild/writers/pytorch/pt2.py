"""`rebuild pt2`: the module as a torch.export program with a dynamic batch."""

import contextlib
import functools
import io
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from rebuild.bundle import Bundle
from rebuild.checking.exports import check_export
from rebuild.errors import ExportError
from rebuild.graph.graph import Graph
from rebuild.output import ZIP_STAMP, staged_file
from rebuild.writers.pytorch.module import arguments, build_module, open_archive, runner


def write(bundle: Bundle, path: Path, force: bool) -> str:
    graph = bundle.graph
    _refuse_quotes(graph)
    with staged_file(path, force) as scratch, _quietly():
        module = build_module(bundle, check_inputs=False)
        if graph.action.is_discrete:
            module.register_forward_pre_hook(_refuse_nan)
        saved, description = io.BytesIO(), json.dumps(bundle.interface())
        torch.export.save(_program(graph, module), saved, extra_files={ZIP_STAMP: description})
        scratch.write_bytes(saved.getbuffer())
        caveat = check_export(graph, runner(graph, load(scratch)), "torch.export program")
    return f"It matches the NumPy reference. Load it with torch.export.load(path).module().{caveat}"


def load(path: Path) -> Any:
    with _quietly(), path.open("rb") as file:
        return torch.export.load(file).module()


open_export = functools.partial(open_archive, load)


def _refuse_quotes(graph: Graph) -> None:
    """torch pastes the keys of a Dict into source of its own, where a quote does not stay text."""
    for port in graph.observations:
        if held := sorted(set("'\"") & set(port.name)):
            raise ExportError(
                f"The observation's key {port.name!r} holds {held[0]!r}, after which torch would run it as "
                "code, for whoever loads a .pt2 file.",
                "Export to torchscript, onnx, c or pytorch, which carry any key.",
            )


def _program(graph: Graph, module: nn.Module) -> torch.export.ExportedProgram:
    # Two rows, since torch.export takes a size of one to be fixed.
    example = arguments(graph, [np.zeros((2, *port.shape), port.dtype) for port in graph.inputs])
    batch = {0: torch.export.Dim("batch")}
    shapes = tuple(dict.fromkeys(x, batch) if isinstance(x, dict) else batch for x in example)
    program = torch.export.export(module, example, dynamic_shapes=shapes, strict=False)
    for node in program.graph.nodes:
        # A stack trace names folders of the machine that exports.
        node.meta.pop("stack_trace", None)
    return program


def _refuse_nan(module: nn.Module, given: tuple[Any, ...]) -> None:
    """A NaN shows in a continuous action, but would become a plausible discrete one."""
    obs, *others = given
    for x in [*(obs.values() if isinstance(obs, dict) else [obs]), *others]:
        if x.is_floating_point():
            torch._assert_async(x.eq(x).all(), "An input holds NaN, so no action is the best.")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """torch.export warns of its own internals, and logs a traceback for each format that a file is not."""
    logger = logging.getLogger("torch.export")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
