"""The live nn.Module for a bundle, made from the same source that `policy.py` holds."""

import copyreg
import hashlib
import json
import linecache
import sys
import types
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from rebuild.bundle import Bundle
from rebuild.checking.actors import Actor, Export, Runner, Stateless
from rebuild.errors import ExportError
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array
from rebuild.output import ZIP_STAMP
from rebuild.writers.pytorch.source import IMPORTS, module_source


def build_module(bundle: Bundle, check_inputs: bool = True) -> nn.Module:
    source = module_source(bundle.graph, check_inputs)
    code = IMPORTS + source.code
    # On the meta device, so that the caller's random generator is not spent on weights that we replace.
    with torch.device("meta"):
        module: nn.Module = _policy_class(code)()
    weights = {name: torch.from_numpy(tensor.copy()) for name, tensor in source.state_dict.items()}
    module.load_state_dict(weights, assign=True)
    return module.eval().requires_grad_(False)


def _policy_class(code: str) -> type[nn.Module]:
    """No other process can import the class, so a pickle of the module carries its source."""
    kind: type[nn.Module] = _execute(code).Policy
    copyreg.pickle(kind, lambda module: (unpickled, (code,), module.__getstate__()))
    return kind


def unpickled(code: str) -> nn.Module:
    """A module that pickle goes on to fill. Saved files name this function, so it must stay here."""
    return object.__new__(_policy_class(code))


def _execute(code: str) -> Any:
    """Run generated source as a Python module, in which TorchScript and tracebacks can find their lines."""
    name = f"rebuilt_{hashlib.sha256(code.encode()).hexdigest()[:12]}"
    if name not in sys.modules:
        module = types.ModuleType(name)
        module.__file__ = f"{name}.py"
        linecache.cache[module.__file__] = (len(code), None, code.splitlines(True), module.__file__)
        exec(compile(code, module.__file__, "exec"), module.__dict__)
        sys.modules[name] = module
    return sys.modules[name]


def arguments(graph: Graph, feeds: Sequence[Array]) -> tuple[Any, ...]:
    """The arguments of a module's `forward`, from one batch for each input."""
    tensors = [torch.from_numpy(feed.copy()) for feed in feeds]
    if not graph.takes_dict:
        return tuple(tensors)
    keys = [port.name for port in graph.observations]
    return dict(zip(keys, tensors, strict=False)), *tensors[len(keys) :]


def runner(graph: Graph, module: Callable[..., Any]) -> Runner:
    """A module of any kind, as a function from arrays to arrays."""

    def run(feeds: Sequence[Array]) -> list[Array]:
        with torch.no_grad():
            results = module(*arguments(graph, feeds))
        return [result.numpy() for result in (results if isinstance(results, tuple) else [results])]

    return run


def actor(graph: Graph, module: Any) -> Actor:
    def initial_state(rows: int) -> Array:
        return np.array(module.initial_state(rows).numpy())

    has_state = hasattr(module, "initial_state")
    return Stateless(graph, runner(graph, module), initial_state if has_state else None)


def open_archive(load: Callable[[Path], Any], path: Path, bundle: Bundle) -> Export:
    """`open_export` for a TorchScript or .pt2 file, both of which are zips."""
    with zipfile.ZipFile(path) as archive:
        # torch would load it without a look at the checksums.
        if damaged := archive.testzip():
            raise ExportError(f"{path} is damaged: {damaged} fails its checksum.", "Export it again.")
        stamp = next((name for name in archive.namelist() if name.endswith(ZIP_STAMP)), None)
        description = json.loads(archive.read(stamp)) if stamp else None
    return Export(description, lambda: actor(bundle.graph, load(path)))
