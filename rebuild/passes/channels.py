"""Follows an observation to a network's first convolutions, which show where its channels lie."""

import math
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from rebuild.graph import ops
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Input

_ELSEWHERE = -1
"""The origin of an element that does not come from the observation, such as padding."""


class Channels(NamedTuple):
    """The input of a convolution or pool. Each element is the flat index of its origin in the observation."""

    origins: Array
    observation_shape: tuple[int, ...]

    @property
    def channel_count(self) -> int:
        return int(self.origins.shape[-3])

    def lie_along(self, axis: int, parts: int) -> bool:
        """Whether each channel comes from just one of so many equal parts of the observation's axis."""
        planes = self.origins.reshape(-1, math.prod(self.origins.shape[-2:]))
        return all(len(np.unique(self._parts(plane, axis, parts))) <= 1 for plane in planes)

    def are_cut_by(self, axis: int, parts: int) -> bool:
        """Whether equal parts of the observation's axis lie side by side in a channel. A convolution over
        time does not count, where each part is one step."""
        height, width = self.origins.shape[-2:]
        planes = self.origins.reshape(-1, height, width)
        for line in (*planes[:, height // 2], *planes[:, :, width // 2]):
            parts_of_elements = self._parts(np.unique(line), axis, parts)
            if 1 < len(np.unique(parts_of_elements)) < len(parts_of_elements):
                return True
        return False

    def _parts(self, origins: Array, axis: int, parts: int) -> Array:
        places = np.unravel_index(origins[origins != _ELSEWHERE], self.observation_shape)[axis]
        return np.asarray(places * parts // self.observation_shape[axis])


def with_layout(graph: Graph, port: Input) -> Input:
    """A traced or imported image has no layout, but its convolutions show whether its channels come first."""
    channels = first_channels(graph, port) if len(port.shape) == 3 and not port.layout else []
    is_first = bool(channels) and all(seen.lie_along(0, port.shape[0]) for seen in channels)
    return replace(port, layout="chw") if is_first else port


def first_channels(graph: Graph, port: Input) -> list[Channels]:
    """What each convolution that is the first on its path takes of `port`. Without one, each pool."""
    origins = {port.value: np.arange(math.prod(port.shape)).reshape(port.shape)}
    convolved, pooled = [], []
    for node in graph.nodes:
        if origins.keys().isdisjoint(node.inputs):
            continue
        if isinstance(node, ops.Conv2d):
            convolved += [origins[name] for name in node.inputs[:1] if name in origins]
            continue
        if isinstance(node, ops.Pool):
            pooled.append(origins[node.inputs[0]])
        origins[node.name] = _followed(graph, node, origins)
    # A single pixel, as after a global pool, shows nothing.
    images = [found for found in convolved if math.prod(found.shape[-2:]) > 1] or pooled
    return [Channels(image, port.shape) for image in images]


def _followed(graph: Graph, node: ops.Op, origins: dict[str, Array]) -> Array:
    shape = graph.types[node.name].shape
    if isinstance(node, ops.Concat):
        operands = [origins.get(name, np.full(graph.types[name].shape, _ELSEWHERE)) for name in node.inputs]
        return np.concatenate(operands, node.axis)
    # Of an image and its mean, it is the image that a result comes from.
    x = max((origins[name] for name in node.inputs if name in origins), key=lambda x: len(np.unique(x)))
    if isinstance(node, ops.Reshape):
        return x.reshape(shape)
    if isinstance(node, ops.Transpose):
        return x.transpose(node.axes)
    if isinstance(node, ops.Slice):
        return x.take(np.arange(node.start, node.stop), node.axis)
    if isinstance(node, ops.Gather) and node.inputs[1] in graph.tensors:
        return x.take(graph.tensors[node.inputs[1]], node.axis, mode="clip")
    if isinstance(node, ops.Reduction) and len(shape) < x.ndim:
        return np.asarray(x.max(node.axis))
    # Any other op keeps the order along each axis, though it may resize one, or add a last one.
    x = x.reshape(x.shape + (1,) * (len(shape) - x.ndim))
    places = [np.arange(size) * x.shape[axis] // size for axis, size in enumerate(shape)]
    return x[np.ix_(*places)]
