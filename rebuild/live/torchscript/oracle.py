"""A loaded module, acting. Each row has a copy of its own, since its memory may hide inside it."""

import numpy as np
import torch

from rebuild.checking.actors import Step
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array
from rebuild.live.loading import Loaded
from rebuild.live.torchscript.calling import Caller
from rebuild.live.torchscript.load import fresh
from rebuild.options import Options


class Oracle:
    def __init__(self, loaded: Loaded, graph: Graph, options: Options) -> None:
        options.allow_only(str(loaded.source.path), "action_output")
        self._loaded, self._graph, port = loaded, graph, graph.inputs[0]
        self._call = Caller(loaded.source, self._given(np.zeros((1, *port.shape), port.dtype)), options)
        self.description = f"The module that torch {torch.__version__} loaded from {loaded.source.path}."
        self.notes: list[str] = []
        self.doubts: list[str] = []

    def reset(self, rows: int) -> None:
        source, shared = self._loaded.source, self._loaded.live
        self._modules = [fresh(source) if self._graph.state else shared for _ in range(rows)]

    def act(self, step: Step) -> Array:
        with torch.no_grad():
            rows = zip(self._modules, step[0][:, None], strict=False)
            return torch.cat([self._call(module, self._given(row)).clone() for module, row in rows]).numpy()

    def _given(self, obs: Array) -> torch.Tensor:
        return torch.tensor(np.moveaxis(obs, -1, -3).copy() if self._graph.inputs[0].layout == "hwc" else obs)
