"""A library's policy with a bundle's frames, head, clips and scaling around it, apart from the passes."""

import numpy as np

from rebuild.bundle import Bundle
from rebuild.checking.actors import Step
from rebuild.errors import UnsupportedError
from rebuild.graph.builder import Builder
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Input
from rebuild.graph.values import constant
from rebuild.passes.clipping import is_clipped
from rebuild.passes.frames import GYMNASIUM, NEWEST_FIRST, Stacking
from rebuild.passes.record import Clips, Wrapping


class Surroundings:
    def __init__(self, bundle: Bundle) -> None:
        graph, self._wrapping = bundle.graph, Wrapping.of(bundle)
        frames, scaling = self._wrapping.frames, self._wrapping.scaling
        self.stacking = Stacking(frames.count, frames.way, frames.terms) if frames else None
        self.head = self._wrapping.head
        self.added_head = False
        """Whether the head has changed a result of the reference."""
        self._clips, self._has_controller = self._wrapping.clips or Clips(), bool(bundle.built_controller)
        self._has_noise, self._earlier = bool(graph.noise), list[Step]()
        builder, action = Builder(), graph.action
        for port in frames.inputs if frames else graph.inputs:
            if port.role not in ("noise", "state"):
                builder.declare(port)
        space = scaling.space if scaling else action.space
        self.inside: Graph = builder.finish(constant(np.zeros(action.shape), dtype=action.dtype), space)
        """A graph that computes nothing, but has the inputs and the action of the library's own policy."""

    def require_repeatable(self) -> None:
        if self._has_controller:
            raise UnsupportedError(
                "The bundle has a controller built in, which no checkpoint holds.",
                "Record the sensors and the joint targets of some steps in the simulator, and pass the .npz "
                "file to --against. To check the network alone, extract it without --controller.",
            )
        if self._wrapping.wrappers:
            raise UnsupportedError(
                f"The bundle has {', '.join(self._wrapping.wrappers)} built in, which no checkpoint holds.",
                "Record some steps in that environment, and pass the .npz file to --against.",
            )

    def reset(self) -> None:
        self._earlier = []

    def without_noise(self, step: Step) -> Step:
        return step[:-1] if self._has_noise else step

    def stacked(self, step: Step) -> Step:
        if not (how := self.stacking):
            return step
        ports = self.inside.observations
        frames, others = step[: len(ports)], step[len(ports) :]
        first = frames if how.repeats_first else list(map(np.zeros_like, frames))
        self._earlier = [*(self._earlier or [first] * how.frames)[1:], frames]
        stacks = zip(ports, zip(*self._earlier, strict=True), strict=True)
        return [*(_joined(port, list(each), how) for port, each in stacks), *others]

    def clipped(self, step: Step) -> Step:
        """The network's inputs, with the clip of a robot run's wrapper."""
        if not (limit := self._clips.observation):
            return step
        ports = zip(self.inside.inputs, step, strict=False)
        return [x.clip(-limit, limit) if is_clipped(port) else x for port, x in ports]

    def headed(self, result: Array) -> Array:
        """A batch of results with the bundle's head. One that cannot be the head's input stays as it is."""
        port, rows = self.inside.action, result.reshape(len(result), -1)
        if self.head is None or self.head.kind == "likeliest":
            return result
        action: Array
        if self.head.kind == "argmax":
            if rows.shape[1] != port.bounds()[1].max() + 1 or rows.shape[1] not in result.shape[1:]:
                return result
            action = rows.argmax(1)
        elif rows.shape[1] != port.type.size:
            return result
        elif self.head.kind == "tanh":
            action = np.tanh(result)
        else:
            action = rows.clip(self.head.low, self.head.high).reshape(result.shape).astype(result.dtype)
        self.added_head |= not np.array_equal(action, result)
        return action

    def scaled(self, action: Array) -> Array:
        """The action with the clip of a robot run's wrapper, and then the scaling."""
        if limit := self._clips.action:
            action = action.clip(-limit, limit)
        if not (scaling := self._wrapping.scaling):
            return action
        return np.reshape(action.reshape(len(action), -1) * scaling.scale + scaling.offset, action.shape)

    def unscaled(self, action: Array) -> Array:
        if not (scaling := self._wrapping.scaling):
            return action
        return np.reshape((action.reshape(len(action), -1) - scaling.offset) / scaling.scale, action.shape)


def _joined(port: Input, frames: list[Array], how: Stacking) -> Array:
    if how.terms:
        terms = zip(*(np.split(frame, np.cumsum(how.terms)[:-1], 1) for frame in frames), strict=True)
        return np.hstack([part for term in terms for part in term])
    if how.way == GYMNASIUM:
        return np.stack(frames, 1).reshape(-1, *port.shape)
    return np.concatenate(frames[::-1] if how.way == NEWEST_FIRST else frames, 1 + how.axis(port))
