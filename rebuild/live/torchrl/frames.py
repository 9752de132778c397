"""A TorchRL environment's CatFrames. The policy is extracted as it sees the stack, and this goes in front."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torchrl import envs

from rebuild.bundle import Bundle
from rebuild.errors import OptionError, UnsupportedError
from rebuild.graph.ports import ACTION
from rebuild.graph.values import Value, computed, constant
from rebuild.live import functions
from rebuild.live.torchrl.environments import InputSpec
from rebuild.live.torchrl.transforms import as_keys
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

    def rejoined(self, spec: InputSpec) -> InputSpec:
        """`spec` as it was before `split_off`."""
        transforms = [*self._raw.transforms, *self._stacks, *spec.transforms]
        return replace(spec, entries=self._raw.entries, dtypes=self._raw.dtypes, transforms=transforms)

    @classmethod
    def split_off(cls, spec: InputSpec, options: Options) -> "CatFrames | None":
        """Leaves `spec` with the entries as they are after CatFrames, and with the transforms that follow."""
        places = [index for index, step in enumerate(spec.transforms) if type(step) is envs.CatFrames]
        if not places:
            return None
        if options.frame_stack or options.channels_last:
            problem = "frame_stack and channels_last do not go with a CatFrames in env=."
            raise OptionError(problem, "Leave them out.")
        first, end = places[0], places[-1] + 1
        stacks = spec.transforms[first:end]
        keys = [key for stack in stacks for key in {*as_keys(stack.in_keys), *as_keys(stack.out_keys)}]
        if len(stacks) > len(places) or len(set(keys)) < len(keys):
            problem = "The environment stacks frames at several points of its transforms."
            raise UnsupportedError(problem, _INSTEAD)
        if any(stack.padding != "same" and stack.padding_value for stack in stacks):
            problem = "The environment's CatFrames starts with frames that are not zero."
            raise UnsupportedError(problem, _INSTEAD)
        raw = replace(
            spec, entries=dict(spec.entries), dtypes=dict(spec.dtypes), transforms=spec.transforms[:first]
        )
        data = raw.tensordict({key: torch.zeros(1, *entry.shape) for key, entry in raw.entries.items()}, 1)
        for stack in stacks:
            for source, target in zip(as_keys(stack.in_keys), as_keys(stack.out_keys), strict=True):
                data.set(target, torch.cat([data.get(source)] * stack.N, stack.dim))
        for key in (key for step in spec.transforms[:end] for key in as_keys(step.out_keys)):
            if torch.is_tensor(x := data.get(key, None)):
                spec.add(key, x.shape[1:], x.dtype)
        spec.transforms = spec.transforms[end:]
        spec.transformed = spec.transformed if spec.transforms else []
        return cls(raw, stacks)

    def build_in(self, bundle: Bundle, inner: Flow, group: Key) -> tuple[Bundle, Flow]:
        """The bundle that `inner` made, with the stacks in front, and the flow that has its new inputs."""
        stacked = {
            target: (source, stack)
            for stack in self._stacks
            for source, target in zip(as_keys(stack.in_keys), as_keys(stack.out_keys), strict=True)
        }
        sources = {name: stacked.get(key, (key, None)) for name, key in inner.input_keys().items()}
        traced = {name: self._traced(source) for name, (source, _) in sources.items()}
        stages = {name: stage.graph for name, stage in traced.items()}
        doubts = [doubt for stage in (bundle, *traced.values()) for doubt in stage.doubts]
        raw = {str(index): key for index, key in enumerate(self._raw.entries)}
        read = {
            raw[port.name]
            for stage in stages.values()
            for port in stage.inputs
            if stage.users[port.value] or port.value == stage.action.value
        }
        flow = Flow(Options(), self._raw.entries, masks=inner.masks)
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
            if stack:
                given[name] = frames.joined(flow.builder, x, stack.N, stack.padding == "same", stack.dim)
            else:
                given[name] = x.cast("float32")
        outputs = flow.builder.call(bundle.graph, given)
        graph = flow.builder.finish(outputs.pop(ACTION), bundle.graph.action.space, outputs)
        names = [type(step).__name__ for step in (*self._raw.transforms, *self._stacks)]
        bundle = replace(bundle, doubts=tuple(doubts))
        return surrounded(bundle, graph, names, [], wrappers=tuple(names)), flow

    def _traced(self, key: Key) -> Bundle:
        """A trace from the raw entries, named by their positions, to `key` as it is before the stacks."""
        raw = self._raw

        def transformed(obs: dict[str, torch.Tensor]) -> Any:
            return raw.tensordict(dict(zip(raw.entries, obs.values(), strict=True)), 1).get(key).float()

        example = {
            str(index): torch.zeros(1, *entry.shape, dtype=getattr(torch, entry.dtype))
            for index, entry in enumerate(raw.entries.values())
        }
        return functions.extract(transformed, example, None, Options())
