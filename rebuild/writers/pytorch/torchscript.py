"""`rebuild torchscript`: the module inside a scripted wrapper that takes what `predict` takes."""

import contextlib
import functools
import io
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rebuild.bundle import Bundle
from rebuild.checking.exports import check_export
from rebuild.graph.graph import Graph
from rebuild.graph.ports import NEXT_STATE, Input
from rebuild.output import ZIP_STAMP, staged_file
from rebuild.writers.pytorch import adapters
from rebuild.writers.pytorch.module import build_module, execute, open_archive, refuse_keys, runner
from rebuild.writers.pytorch.source import IMPORTS, argument, method, signature, text

_HEAD = f"""{IMPORTS}from {adapters.__name__} import *

class TorchScriptPolicy(nn.Module):
    def __init__(self, policy, description):
        super().__init__()
        self.policy = policy
        self.description = description

    @torch.jit.export
    def describe(self) -> str:
        return self.description

"""

_PASSED_ON = """
    @torch.jit.export
    def {0}(self, batch: int = 1) -> Tensor:
        return self.policy.{0}(batch)
"""


def write(bundle: Bundle, path: Path, force: bool) -> str:
    graph = bundle.graph
    refuse_keys(graph, "\r", "which TorchScript writes but cannot read back")
    description = json.dumps(bundle.interface())
    code = _HEAD + method(signature(graph), _forward(graph))
    if graph.state:
        code += _PASSED_ON.format("initial_state")
    if graph.noise:
        code += _PASSED_ON.format("draw_noise")
    with staged_file(path, force) as scratch, _without_deprecation_warnings():
        wrapper = execute(code).TorchScriptPolicy(build_module(bundle, check_inputs=False), description)
        saved = io.BytesIO()
        torch.jit.save(torch.jit.script(wrapper.eval()), saved, _extra_files={ZIP_STAMP: description})
        scratch.write_bytes(saved.getbuffer())
        check_export(graph, runner(graph, load(scratch)), "TorchScript file")
    return "It matches the NumPy reference. Load it with torch::jit::load or torch.jit.load."


def load(path: Path) -> Any:
    with _without_deprecation_warnings(), path.open("rb") as file:
        return torch.jit.load(file, map_location="cpu")


open_export = functools.partial(open_archive, load)


@contextlib.contextmanager
def _without_deprecation_warnings() -> Iterator[None]:
    """Whoever asks for TorchScript has a program that needs it, deprecated or not."""
    with warnings.catch_warnings():
        for category in (DeprecationWarning, FutureWarning):
            warnings.simplefilter("ignore", category)
        yield


def _forward(graph: Graph) -> list[str]:
    lines = []
    keys = text(str([port.name for port in graph.observations]))
    for index, port in enumerate(graph.inputs):
        x, name = f"x{index}", text(port.name)
        given = f"entry(obs, {name}, {keys})" if port.role == "entry" else argument(port)
        lines += [
            f"{x}, batched{index} = as_batch({given}, {name}, {_shapes(port)})",
            f"{x} = as_{port.dtype}({x}, {name})",
        ]
        if index:
            lines.append(f"require_rows({x}, {name}, x0.size(0))")
        if port.dtype == "float32" and graph.action.is_discrete:
            lines.append(f"refuse_nan({x}, {name})")

    observed = len(graph.observations)
    inputs = [f"x{index}" for index in range(len(graph.inputs))]
    if graph.takes_dict:
        entries = ", ".join(f"{text(port.name)}: x{index}" for index, port in enumerate(graph.observations))
        inputs[:observed] = ["{" + entries + "}"]
    results = [f"y{index}" for index in range(len(graph.outputs))]
    lines += [
        f"{', '.join(results)} = self.policy({', '.join(inputs)})",
        f"batched = {' or '.join(f'batched{index}' for index in range(observed))}",
    ]
    for y, output in zip(results, graph.outputs, strict=True):
        # The state comes back as it was given, so that `initial_state(1)` serves one observation too.
        batched = f"batched{len(graph.inputs) - 1}" if output.name == NEXT_STATE else "batched"
        lines += [f"if not {batched}:", f"    {y} = {y}.squeeze(0)"]
    return [*lines, f"return {', '.join(results)}"]


def _shapes(port: Input) -> str:
    """The arguments that tell `as_batch` which shapes to take."""
    other, axes = port.other_layout or ((), ())
    expected = f"{list(port.shape)} or [{', '.join(['batch', *map(str, port.shape)])}]"
    if other:
        expected += f", or the same with an image of {list(other)}"
    lists = [list(port.shape), list(other), [0, *(axis + 1 for axis in axes)] if axes else []]
    return ", ".join(
        [text(expected), *(str(sizes or "torch.jit.annotate(list[int], [])") for sizes in lists)]
    )
