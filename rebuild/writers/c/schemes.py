"""Chooses the convolutions that take Winograd's method, and how each is cut into patches."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rebuild.graph import ops
from rebuild.graph.graph import Graph
from rebuild.writers.c import sensitivity
from rebuild.writers.c.views import padded

_MOST_WEIGHTS = 4_000_000
"""Transformed weights are added only while a policy has fewer numbers than this, to bound its build."""

_NEW_SHAPE = 250_000
"""The code for one more shape of layer takes about as long to compile as this many weights."""

_MOST_ELEMENTS = 1 << 22
"""A policy that computes more keeps the direct kernel, which needs less scratch."""

_FEWEST_INPUTS = 8
_LEAST_GAIN = 1.15

# Costs are in multiply-adds of one vector. Every processor gets the same weights, so one width must decide.
_LANES = 8
_TRANSFORM = 3.5
"""For each point and each axis, on the way in and again on the way out."""

_WEIGHT_LOAD = 1.5
_GROUP_FLOATS = 1 << 16
_FEWEST_IN_GROUP, _MOST_IN_GROUP = 12, 32


class Cuts(NamedTuple):
    """The `cuts` of kernels/winograd.c. An axis with one point has its whole window folded into channels."""

    results: int
    patch: int
    points: int
    stride: int
    fold: int

    @property
    def patches(self) -> int:
        return -(-self.results // self.patch)

    @property
    def taps(self) -> int:
        return self.points - self.patch + 1

    @property
    def pixels(self) -> int:
        """How many are read. A window is rounded up to whole strides, with weights of zero."""
        return (self.results + self.taps - 2) * self.stride + self.fold


@dataclass(frozen=True)
class Shape:
    lines: Cuts
    columns: Cuts
    inputs: int
    outputs: int

    @property
    def points(self) -> int:
        return self.lines.points * self.columns.points

    @property
    def patches(self) -> int:
        return self.lines.patches * self.columns.patches

    @property
    def depth(self) -> int:
        """The inputs of one point."""
        return self.lines.fold * self.columns.fold * self.inputs

    @property
    def weights(self) -> int:
        return self.points * self.depth * padded(self.outputs)

    @property
    def group(self) -> int:
        """The patches that are multiplied together: few enough to stay in the cache, unless that would
        mean more passes over weights that do not."""
        room = max(_GROUP_FLOATS, self.weights) // (self.points * (self.depth + self.outputs))
        most = min(max(room, _FEWEST_IN_GROUP), _MOST_IN_GROUP)
        return -(-self.patches // -(-self.patches // most))

    @property
    def cost(self) -> float:
        groups, vectors = -(-self.patches // self.group), _vectors(self.outputs)
        spread = self.lines.fold * _vectors(self.columns.fold * self.inputs)
        axes = (self.lines.points > 1) + (self.columns.points > 1)
        # With few rows, a tile waits for its loads.
        products = max(self.group, 2.5) * vectors * (self.depth + 2)
        transforms = self.group * (spread + vectors) * axes * _TRANSFORM
        return groups * self.points * (products + transforms + self.depth * vectors * _WEIGHT_LOAD)


class Scheme(NamedTuple):
    shape: Shape
    padding: ops.Padding
    largest_pixel: float
    """An image with a larger one goes to the direct kernel."""
    source: str
    """The value that is read. If it is not the layer's operand, then that is its ReLU, applied on the way."""


def choose(graph: Graph) -> dict[str, Scheme]:
    """By the name of the node. Those that save most for each added weight come first, while there is room."""
    if graph.elements > _MOST_ELEMENTS:
        return {}
    room = _MOST_WEIGHTS - sum(tensor.size for tensor in graph.tensors.values())
    convolutions = [node for node in graph.nodes if isinstance(node, ops.Conv2d)]
    offers = [(node, *offer) for node in convolutions if (offer := _best(graph, node))]
    chosen: dict[str, Scheme] = {}
    for node, shape, _ in sorted(offers, key=lambda offer: -offer[2] / offer[1].weights):
        is_new = all(scheme.shape != shape for scheme in chosen.values())
        price = shape.weights + (_NEW_SHAPE if is_new else 0)
        if price <= room and (limit := sensitivity.largest_pixel(graph, node)):
            room -= price
            chosen[node.name] = Scheme(shape, _padding(graph, node, shape), limit, _source(graph, node))
    return chosen


def _best(graph: Graph, node: ops.Conv2d) -> tuple[Shape, float] | None:
    """The cheapest shape and what it saves, if that is worth it."""
    if node.groups > 1 or max(node.dilation) > 1:
        return None
    (outputs, inputs, *kernel), (*images, _, lines, columns) = (
        graph.types[name].shape for name in (node.inputs[1], node.name)
    )
    direct = (lines * columns + _WEIGHT_LOAD) * math.prod(kernel) * inputs * _vectors(outputs)
    pairs = itertools.product(*map(_ways_to_cut, (lines, columns), kernel, node.stride))
    shapes = (Shape(down, across, inputs, outputs) for down, across in pairs)
    fitting = (shape for shape in shapes if shape.points > 1 and shape.depth >= _FEWEST_INPUTS)
    best = min(fitting, key=lambda shape: shape.cost, default=None)
    if best is None or best.cost * _LEAST_GAIN > direct:
        return None
    return best, (direct - best.cost) * math.prod(images)


def _ways_to_cut(results: int, window: int, stride: int) -> Iterator[Cuts]:
    # With a single result the stride is unused, and may be too large for an int.
    yield Cuts(results, 1, 1, stride if results > 1 else 0, window)
    taps = -(-window // stride)
    for patch in range(2, min(results, 4) + 1):
        if taps > 1 and 4 <= patch + taps - 1 <= 6:
            yield Cuts(results, patch, patch + taps - 1, stride, stride)


def _padding(graph: Graph, node: ops.Conv2d, shape: Shape) -> ops.Padding:
    (top, left, bottom, right), (height, width) = node.padding, graph.types[node.inputs[0]].shape[-2:]
    return (
        top,
        left,
        max(bottom, shape.lines.pixels - top - height),
        max(right, shape.columns.pixels - left - width),
    )


def _source(graph: Graph, node: ops.Conv2d) -> str:
    """In a residual block the ReLU's operand has a second reader, so the layer before cannot apply it."""
    name, before = node.inputs[0], graph.producers.get(node.inputs[0])
    is_private = len(graph.users[name]) == 1 and all(port.value != name for port in graph.outputs)
    if isinstance(before, ops.Relu) and is_private and len(graph.users[before.inputs[0]]) > 1:
        return before.inputs[0]
    return name


def _vectors(floats: int) -> int:
    return -(-floats // _LANES)
