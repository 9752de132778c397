"""A TorchScript or .pt2 file in torch, which runs the file's code."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rebuild.checking.actors import Outputs, Step
from rebuild.checking.samples import typical
from rebuild.containers.source import Source
from rebuild.errors import DOWNLOAD, CheckpointError, UnsupportedError, blaming
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Input
from rebuild.live.torchscript.calling import Caller, ModuleActor
from rebuild.live.torchscript.load import fresh
from rebuild.options import Options
from rebuild.readers.torchscript.batch_axis import BOTH_WAYS, BothWaysError
from rebuild.verify.foreign_exports import blaming_the_file, matched, other_axes


class File:
    def __init__(self, path: Path, graph: Graph, options: Options) -> None:
        self._path, self._graph = path, graph
        with Source(path) as source:
            with blaming(CheckpointError, f"torch {torch.__version__} cannot load {path}", DOWNLOAD.text):
                module = fresh(source)
                self._kinds = {"one tensor": ""} if source.kind == "pt2" else _parameter_kinds(module)
            self.takes_float64 = any(weight.dtype == torch.float64 for weight in module.parameters())
            self._actor = self._actor_that_runs(source, options)
        self.description = (
            f"{path}, run row by row in torch {torch.__version__}, in evaluation mode, and loaded afresh for "
            "each episode."
        )

    def reset(self, rows: int) -> None:
        self._actor.reset(rows)

    def step(self, step: Step) -> Outputs:
        return self._actor.step(step)

    def _actor_that_runs(self, source: Source, options: Options) -> ModuleActor:
        """No file says in which layout it takes images, so the bundle's is tried, and then the other."""
        ports, rng, failures = self._graph.inputs, np.random.default_rng(0), []
        for is_turned in (False, True) if any(map(other_axes, ports)) else (False,):
            convert = functools.partial(self._tensor, is_turned=is_turned)
            examples = [convert(port, typical(self._graph, port, 1, rng)[0, ...]) for port in ports]
            try:
                return ModuleActor(Caller(source, examples, options, self._arguments), ports, convert)
            except BothWaysError:
                raise UnsupportedError(
                    f"{self._path} {BOTH_WAYS}",
                    "Record what it gives when your program calls it, and pass that .npz file to --against.",
                ) from None
            except UnsupportedError as error:
                failures.append(error.__cause__ or error)
        with blaming_the_file(self._path):
            raise failures[0]

    def _tensor(self, port: Input, sample: Array, is_turned: bool) -> torch.Tensor:
        axes = other_axes(port) if is_turned else None
        x = torch.tensor((sample.transpose(axes) if axes else sample).copy())[None]
        return x.double() if self.takes_float64 and x.is_floating_point() else x

    def _arguments(self, inputs: Sequence[torch.Tensor]) -> list[Any]:
        """A dict takes the entries of the observation, and a list its images, as in rsl_rl."""
        observations, kinds = self._graph.observations, self._kinds
        tensors = {port.name: x for port, x in zip(self._graph.inputs, inputs, strict=True)}
        images = [port.name for port in observations if len(port.shape) == 3]
        entries = [port.name for port in observations]
        held = entries if "DictType" in kinds.values() else images if "ListType" in kinds.values() else []
        whole = {"DictType": {key: tensors[key] for key in held}, "ListType": [tensors[key] for key in held]}
        plain = [name for name, kind in kinds.items() if kind not in whole]
        ports = matched(plain, [port for port in self._graph.inputs if port.name not in held], self._path)
        return [whole[kind] if kind in whole else tensors[ports[name].name] for name, kind in kinds.items()]


def _parameter_kinds(module: Any) -> dict[str, str]:
    """TorchScript's name for the type of each parameter of `forward` that has no default."""
    arguments = module.forward.schema.arguments[1:]
    return {argument.name: argument.type.kind() for argument in arguments if not argument.has_default_value()}
