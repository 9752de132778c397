"""An environment's transforms over an episode, run as TorchRL runs them, for the comparison with a graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torchrl import envs


class Episode:
    """Runs the transforms. The first observation goes to CatFrames' `_reset`, or to all with `resets`."""

    def __init__(self, transforms: Sequence[Any], resets: bool) -> None:
        self._live, self._resets = transforms, resets
        self._running = list(transforms)

    def __call__(self, data: Any, starts: bool) -> Any:
        if starts:
            self._running = [_without_frames(transform) for transform in self._live]
        for transform in self._running:
            if starts and (self._resets or type(transform) is envs.CatFrames):
                signal = data.empty().set("_reset", torch.ones(len(data), 1, dtype=torch.bool))
                data = transform._reset(signal, data)
            else:
                data = transform._step(data.empty(), data)
        return data


def _without_frames(transform: Any) -> Any:
    """A new CatFrames like the live one, whose own frames have the environment's batch size and must stay."""
    if type(transform) is not envs.CatFrames:
        return transform
    return envs.CatFrames(
        transform.N,
        transform.dim,
        transform.in_keys,
        transform.out_keys,
        padding=transform.padding,
        padding_value=transform.padding_value,
        reset_key="_reset",
    )
