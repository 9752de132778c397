"""Finds out how a loaded module takes an observation, and calls it that way."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rebuild.containers.source import Source
from rebuild.errors import RebuildError
from rebuild.graph.ports import Array, Input
from rebuild.live.torchscript.load import fresh
from rebuild.options import Options
from rebuild.readers.torchscript import interface
from rebuild.tracing.refusals import running_their_code

_STEPS = 8


def as_given(port: Input, sample: Array) -> torch.Tensor:
    """A batch of one, as the module takes it."""
    return torch.tensor(np.moveaxis(sample, -1, -3).copy() if port.layout == "hwc" else sample)[None]


class Caller:
    """Gives the action for a batch of one, whether or not the module takes a batch axis."""

    def __init__(self, source: Source, example: torch.Tensor, options: Options) -> None:
        self._source, self._options = source, options
        self.notes: list[str] = []
        noise = np.random.default_rng(0).standard_normal((_STEPS, *example.shape), np.float32)
        episode = torch.tensor(noise).to(example.dtype) if example.is_floating_point() else example[None]
        with torch.random.fork_rng([]):
            self._choose(episode)

    def _choose(self, episode: torch.Tensor) -> None:
        try:
            batched = self._try(episode, is_batched=True)
        except RebuildError:
            with contextlib.suppress(RebuildError):
                self._try(episode, is_batched=False)
                return
            raise
        bare = None
        with contextlib.suppress(RebuildError):
            bare = self._try(episode, is_batched=False)
        # A module that differs even from itself is left to the trace, which names the cause.
        is_repeatable = torch.equal(batched, self._try(episode, is_batched=True))
        if is_repeatable and bare is not None and not interface.means_the_same(batched.numpy(), bare.numpy()):
            interface.refuse_both_ways()

    def __call__(self, module: Any, obs: torch.Tensor) -> Any:
        result = module(obs if self._is_batched else obs[0])
        action, self.notes = interface.chosen_action(result, self._options, torch.is_tensor)
        self.notes += [interface.TAKES_NO_BATCH] * (not self._is_batched)
        return action if self._is_batched and action.shape[:1] == (1,) else action[None]

    def player(self, port: Input) -> Callable[[Array], Array]:
        """From one sample to its action, by a module of its own, since its memory may hide inside it."""
        module = fresh(self._source)

        @torch.no_grad()
        def play(sample: Array) -> Array:
            return np.array(self(module, as_given(port, sample))[0].numpy())

        return play

    def _try(self, episode: torch.Tensor, is_batched: bool) -> torch.Tensor:
        module, self._is_batched = fresh(self._source), is_batched
        with running_their_code(interface.CHECK_SHAPE), torch.no_grad():
            return torch.cat([self(module, obs.clone()).clone() for obs in episode])
