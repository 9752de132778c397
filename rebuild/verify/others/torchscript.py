"""A TorchScript file in torch, which runs the file's code."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from rebuild.errors import DOWNLOAD, CheckpointError, UnsupportedError, blaming
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array
from rebuild.options import Options
from rebuild.readers.torchscript.interface import chosen_action, means_the_same
from rebuild.verify.others import Player, matched, turned
from rebuild.writers.pytorch.jit import load


class File:
    def __init__(self, path: Path, graph: Graph, options: Options) -> None:
        options.allow_only(str(path), "action_output")
        self._path, self._graph, self._options = path, graph, options
        with blaming(CheckpointError, f"torch {torch.__version__} cannot load {path}", DOWNLOAD.text):
            module = load(path)
            self._parameters = [
                it for it in module.forward.schema.arguments[1:] if not it.has_default_value()
            ]
        self._is_double = any(weight.dtype == torch.float64 for weight in module.parameters())
        self._form: tuple[bool, bool] | None = None
        """Whether it takes a batch axis, and whether it takes images in the other layout. No file says."""
        self.description = (
            f"{path}, run row by row in torch {torch.__version__}, in evaluation mode, and loaded afresh for "
            "each episode."
        )

    def start(self) -> Player:
        # A copy would share the constants, which traced code can write to.
        module = load(self._path).eval()

        def play(samples: Sequence[Array]) -> Array:
            self._form = self._form or self._form_that_runs(samples)
            return self._call(module, samples, *self._form)

        return play

    def _form_that_runs(self, samples: Sequence[Array]) -> tuple[bool, bool]:
        """Tried on modules of their own, since a call may change a buffer. If none runs, the usual one."""
        for turn in (False, True):
            actions = {}
            for has_batch in (True, False):
                with (
                    contextlib.suppress(RuntimeError, IndexError, torch.jit.Error),
                    torch.random.fork_rng([]),
                ):
                    actions[has_batch] = self._call(load(self._path).eval(), samples, has_batch, turn)
            if len(actions) == 2 and not means_the_same(actions[True], actions[False][None]):
                raise UnsupportedError(
                    f"{self._path} gives one action with a batch axis, and another without it.",
                    "Record what it gives when your program calls it, and pass that .npz file to --against.",
                )
            if actions:
                return True in actions, turn
        return True, False

    def _call(self, module: Any, samples: Sequence[Array], has_batch: bool, turn: bool) -> Array:
        tensors = {}
        for port, sample in zip(self._graph.inputs, samples, strict=True):
            x = torch.tensor((turned(port, sample) if turn else sample).copy())
            x = x.double() if self._is_double and x.is_floating_point() else x
            tensors[port.name] = x[None] if has_batch else x
        with torch.no_grad():
            result = module(*self._arguments(tensors))
        action: Array = chosen_action(result, self._options, torch.is_tensor)[0].detach().numpy().copy()
        return action

    def _arguments(self, tensors: dict[str, torch.Tensor]) -> list[Any]:
        """A dict takes the entries of the observation, and a list its images, as in rsl_rl."""
        observations = self._graph.observations
        kinds = {it.name: it.type.kind() for it in self._parameters}
        images = [port.name for port in observations if len(port.shape) == 3]
        entries = [port.name for port in observations]
        held = entries if "DictType" in kinds.values() else images if "ListType" in kinds.values() else []
        whole = {"DictType": {key: tensors[key] for key in held}, "ListType": [tensors[key] for key in held]}
        plain = [name for name, kind in kinds.items() if kind not in whole]
        ports = matched(plain, [port for port in self._graph.inputs if port.name not in held], self._path)
        return [whole[kind] if kind in whole else tensors[ports[name].name] for name, kind in kinds.items()]
