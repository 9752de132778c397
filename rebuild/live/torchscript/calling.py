"""Finds out how a loaded module takes an observation, and calls it that way."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from rebuild.checking.actors import Outputs, Step
from rebuild.containers.source import Source
from rebuild.errors import RebuildError
from rebuild.graph.ports import ACTION, Array, Input
from rebuild.live.torchscript.load import fresh
from rebuild.options import Options
from rebuild.readers.torchscript import batch_axis, interface
from rebuild.tracing.refusals import running_their_code

_STEPS = 8

Arrange = Callable[[Sequence[torch.Tensor]], Sequence[Any]]
"""From a tensor for each input to the arguments of `forward`."""


def as_given(port: Input, sample: Array) -> torch.Tensor:
    """A batch of one, with an image's channels first."""
    return torch.tensor(np.moveaxis(sample, -1, -3).copy() if port.layout == "hwc" else sample)[None]


class Caller:
    """Gives the action for a batch of one, whether or not the module takes a batch axis."""

    def __init__(
        self, source: Source, examples: Sequence[torch.Tensor], options: Options, arrange: Arrange = list
    ) -> None:
        self.source, self._options, self._arrange = source, options, arrange
        self.notes: list[str] = []
        rng = np.random.default_rng(0)
        steps = _STEPS if any(x.is_floating_point() for x in examples) else 1

        def noise_like(x: torch.Tensor) -> torch.Tensor:
            return torch.tensor(rng.standard_normal(x.shape, np.float32)).to(x.dtype)

        episode = [[noise_like(x) if x.is_floating_point() else x for x in examples] for _ in range(steps)]

        def attempt(is_batched: bool) -> torch.Tensor:
            module, self._is_batched = fresh(source), is_batched
            with running_their_code(interface.CHECK_SHAPE), torch.no_grad():
                return torch.cat([self(module, *(x.clone() for x in step)).clone() for step in episode])

        def act_alike(batched: torch.Tensor, bare: torch.Tensor) -> bool:
            is_same = batch_axis.means_the_same(batched.numpy(), bare.numpy())
            # A module that differs even from itself is left to the trace or the comparison.
            return is_same or not torch.equal(batched, attempt(True))

        with torch.random.fork_rng([]):
            self._is_batched, _ = batch_axis.probe(attempt, act_alike, RebuildError)

    def __call__(self, module: Any, *inputs: torch.Tensor) -> Any:
        result = module(*self._arrange([x if self._is_batched else x[0] for x in inputs]))
        action, self.notes = interface.chosen_action(result, self._options, torch.is_tensor)
        self.notes += [] if self._is_batched else [interface.TAKES_NO_BATCH]
        return action if self._is_batched and action.shape[:1] == (1,) else action[None]


class ModuleActor:
    """Each episode has a module of its own, since its memory may hide inside it."""

    def __init__(
        self, call: Caller, ports: Sequence[Input], convert: Callable[[Input, Array], torch.Tensor] = as_given
    ) -> None:
        self._call, self._ports, self._convert = call, ports, convert
        self._modules: list[Any] = []

    def reset(self, rows: int) -> None:
        # Copies would share the constants, which traced code can write to.
        self._modules = [fresh(self._call.source) for _ in range(rows)]

    @torch.no_grad()
    def step(self, step: Step) -> Outputs:
        actions = []
        for row, module in enumerate(self._modules):
            feeds = zip(self._ports, step, strict=True)
            inputs = [self._convert(port, feed[row, ...]) for port, feed in feeds]
            actions.append(np.array(self._call(module, *inputs)[0].numpy()))
        return {ACTION: np.stack(actions)}
