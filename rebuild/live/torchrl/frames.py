"""A TorchRL environment's CatFrames. The policy is extracted as it sees the stack, and this goes in front."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torchrl import envs

from rebuild.bundle import Bundle
from rebuild.errors import OptionError, UnsupportedError
from rebuild.graph.graph import Graph
from rebuild.graph.ports import ACTION
from rebuild.graph.values import Value, computed, constant
from rebuild.live import functions
from rebuild.live.torchrl.environments import InputSpec, as_keys
from rebuild.options import Options
from rebuild.passes import frames
from rebuild.passes.record import surrounded
from rebuild.readers.common.keys import Key
from rebuild.readers.torchrl.flow import Flow, ShapeHint

_INSTEAD = (
    "Pass example= in place of env=, with frame_stack=N and stacked_by='CatFrames' if that is all it does."
)


class CatFrames:
    def __init__(self, raw: InputSpec, stacks: list[Any]) -> None:
        """The transforms of `raw` are those before the stacks."""
        self._raw, self._stacks = raw, stacks

    @classmethod
    def split_off(cls, spec: InputSpec, options: Options) -> "CatFrames | None":
        """Leaves `spec` with the entries as they are after CatFrames, and with the transforms that follow."""
        places = [index for index, it in enumerate(spec.transforms) if type(it) is envs.CatFrames]
        if not places:
            return None
        if options.frame_stack or options.channels_last:
            raise OptionError(
                "frame_stack and channels_last do not go with a CatFrames in env=.", "Leave them out."
            )
        first, end = places[0], places[-1] + 1
        stacks = spec.transforms[first:end]
        keys = [key for it in stacks for key in {*as_keys(it.in_keys), *as_keys(it.out_keys)}]
        if len(stacks) > len(places) or len(set(keys)) < len(keys):
            raise UnsupportedError(
                "The environment stacks frames at several points of its transforms.", _INSTEAD
            )
        if any(it.padding != "same" and it.padding_value for it in stacks):
            raise UnsupportedError(
                "The environment's CatFrames starts with frames that are not zero.", _INSTEAD
            )
        raw = replace(
            spec, entries=dict(spec.entries), dtypes=dict(spec.dtypes), transforms=spec.transforms[:first]
        )
        data = raw.tensordict({key: torch.zeros(1, *it.shape) for key, it in raw.entries.items()}, 1)
        for stack in stacks:
            for source, target in zip(as_keys(stack.in_keys), as_keys(stack.out_keys), strict=True):
                data.set(target, torch.cat([data.get(source)] * stack.N, stack.dim))
        for key in (key for it in spec.transforms[:end] for key in as_keys(it.out_keys)):
            if torch.is_tensor(x := data.get(key, None)):
                spec.add(key, x.shape[1:], x.dtype)
        spec.transforms = spec.transforms[end:]
        spec.transformed = spec.transformed if spec.transforms else []
        return cls(raw, stacks)

    def build_in(self, bundle: Bundle, keys: Mapping[str, Key], group: Key) -> Bundle:
        """`keys` has the entry behind each of the bundle's observations."""
        stacked = {
            target: (source, stack)
            for stack in self._stacks
            for source, target in zip(as_keys(stack.in_keys), as_keys(stack.out_keys), strict=True)
        }
        sources = {name: stacked.get(key, (key, None)) for name, key in keys.items()}
        stages = {name: self._traced(source) for name, (source, _) in sources.items()}
        raw = {str(index): key for index, key in enumerate(self._raw.entries)}
        read = {
            raw[port.name]
            for it in stages.values()
            for port in it.inputs
            if it.users[port.value] or port.value == it.action.value
        }
        flow = Flow(Options(), self._raw.entries)
        flow.name_inputs(map(flow.entry, read), group)
        inputs = {
            name: flow.entry(key).get(ShapeHint()).cast("float32")
            if key in read
            else computed(constant(np.zeros(self._raw.entries[key].shape)))
            for name, key in raw.items()
        }
        given: dict[str, Value] = {}
        for name, (_, stack) in sources.items():
            x = flow.builder.call(stages[name], inputs)[ACTION]
            given[name] = (
                frames.joined(flow.builder, x, stack.N, stack.padding == "same", stack.dim)
                if stack
                else x.cast("float32")
            )
        outputs = flow.builder.call(bundle.graph, given)
        graph = flow.builder.finish(outputs.pop(ACTION), bundle.graph.action.space, outputs)
        names = [type(it).__name__ for it in (*self._raw.transforms, *self._stacks)]
        return surrounded(bundle, graph, names, [], wrappers=tuple(names))

    def _traced(self, key: Key) -> Graph:
        """From the raw entries, named by their positions, to this one as it is before the stacks."""
        raw = self._raw

        def transformed(obs: dict[str, torch.Tensor]) -> Any:
            return raw.tensordict(dict(zip(raw.entries, obs.values(), strict=True)), 1).get(key).float()

        example = {
            str(index): torch.zeros(1, *it.shape, dtype=getattr(torch, it.dtype))
            for index, it in enumerate(raw.entries.values())
        }
        return functions.extract(transformed, example, None, Options()).graph
