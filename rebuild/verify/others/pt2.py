"""A .pt2 file of `torch.export` in torch, which runs the file's code."""

from pathlib import Path

import numpy as np

from rebuild.containers.source import Source
from rebuild.graph.graph import Graph
from rebuild.live.torchscript.calling import Caller, as_given
from rebuild.options import Options
from rebuild.verify.others import Player, matched


class File:
    def __init__(self, path: Path, graph: Graph, options: Options) -> None:
        options.allow_only(str(path), "action_output")
        (self._port,) = matched(["one tensor"], graph.inputs, path).values()
        with Source(path) as source:
            self._call = Caller(
                source, as_given(self._port, np.zeros(self._port.shape, self._port.dtype)), options
            )
        self.description = f"{path}, run row by row in torch, and loaded afresh for each episode."

    def start(self) -> Player:
        play = self._call.player(self._port)
        return lambda samples: play(samples[0])
