"""Which of an ML-Agents agent's sensors make up each observation, and how."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from rebuild.checking.agreement import UNBOUNDED
from rebuild.errors import OptionError, UnsupportedError, listed
from rebuild.graph import ops
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Input, Layout, Shape
from rebuild.graph.values import Value, apply, concat
from rebuild.passes.channels import with_layout
from rebuild.writers.onnx.engines.engine import named

_CAMERA_AXES = 3
_SLACK = 1e-3
"""A byte that Unity divided by 255 must not come back as the one below it."""


class SensorGroup(NamedTuple):
    """The sensors that make up one observation: a camera or a table, or vector sensors side by side."""

    port: Input
    sensors: dict[str, Shape]

    @property
    def axes(self) -> int:
        return len(next(iter(self.sensors.values())))

    @property
    def takes_bytes(self) -> bool:
        low, high = self.port.bounds()
        return self.axes == _CAMERA_AXES and not low.any() and bool((high == 255).all())

    def observation(self, sensors: dict[str, Value]) -> Value:
        x = concat([sensors[name] for name in self.sensors])
        # Rounded down, as ML-Agents' Gym wrapper does with the grey levels between bytes.
        if self.takes_bytes:
            x = apply(ops.Floor, x * 255.0 + _SLACK) if self.port.is_discrete else x * 255.0
        return x.transpose(1, 2, 0) if self.port.layout == "hwc" else x

    def sensed(self, batch: Array) -> dict[str, Array]:
        """What Unity would feed for these observations."""
        x = batch.astype(np.float32) / (255 if self.takes_bytes else 1)
        x = np.moveaxis(x, -1, 1) if self.port.layout == "hwc" else x
        parts = np.split(x.reshape(len(x), -1), np.cumsum([*map(math.prod, self.sensors.values())])[:-1], 1)
        by_name = zip(self.sensors, parts, strict=True)
        return {name: part.reshape(-1, *self.sensors[name]) for name, part in by_name}

    @property
    def is_cube(self) -> bool:
        """Whether the image would have the same shape with its channels last."""
        return self.port.layout == "chw" and min(self.port.shape) == max(self.port.shape) > 1

    def refuse_guesses(self) -> None:
        """Without --sensors, refuse an observation that may differ from what its sensor gives."""
        what, (low, high) = named(self.port), self.port.bounds()
        say_so = f"say so with --sensors, in which it is {listed(map(written, self.sensors.values()))}"
        if self.is_cube:
            raise OptionError(
                f"The axes of {what} have one size, so the policy does not show which has the channels.",
                f"If they came first in training, as under ML-Agents 3, {say_so}. If they came last, as "
                "under ML-Agents 2, leave out --engine, and call the file from your own script.",
            )
        is_bounded = max(np.abs(low).max(), np.abs(high).max()) < UNBOUNDED
        is_rescaled = is_bounded and not self.takes_bytes and (low.any() or (high != 1).any())
        if self.axes == _CAMERA_AXES and is_rescaled:
            raise OptionError(
                f"A camera gives 0 to 1, and {what} is from {low.min():g} to {high.max():g}.",
                "If training rescaled the pixels, build that in: with m = policy.to_torch(), export "
                "rebuild.extract(lambda x: m(rescaled(x)), example=x). If the sensor itself gives that "
                f"range, {say_so}.",
            )

    def notes(self) -> Iterator[str]:
        what, shape, (low, high) = named(self.port), self.port.shape, self.port.bounds()
        if self.takes_bytes:
            yield f"Unity's pixels, from 0 to 1, are multiplied by 255 for {what}."
        elif self.axes == _CAMERA_AXES and (low.any() or (high != 1).any()):
            bounds = f"{low.min():g} to {high.max():g}"
            yield f"A camera gives 0 to 1, and that goes unscaled into {what}, which is from {bounds}."
        elif sum(size > 1 for size in shape) > 1 and self.axes == 1:
            yield f"The sensors must give {what}, of shape {list(shape)}, row by row."
        if self.is_cube:
            yield (
                f"The axes of {what} have one size, so its channels are assumed to come first. If they came "
                "last in training, as under ML-Agents 2, this file gives wrong actions."
            )


def match(graph: Graph, given: Sequence[Shape]) -> tuple[dict[str, Shape], list[SensorGroup]]:
    """All sensors by their input's name, and each observation's group: one sensor, if none are given."""
    # Digits sort as numbers, so that the keys obs_2 and obs_10 keep Unity's order.
    ports = sorted(graph.observations, key=lambda port: re.sub("[0-9]+", lambda n: n[0].zfill(12), port.name))
    ports = [with_layout(graph, port) for port in ports]
    if wrong := next((port for port in ports if len(port.shape) > _CAMERA_AXES), None):
        raise UnsupportedError(
            f"A sensor has at most {_CAMERA_AXES} axes, and {named(wrong)} is {wrong.type}.",
            "If those are stacked frames, extract the policy with --frame-stack.",
        )
    sensors = {f"obs_{number}": shape for number, shape in enumerate(given or map(_own_sensor, ports))}
    if not given:
        _refuse_alike(ports)
    free, groups = dict(sensors), []
    for port in ports:
        if (group := _whole(port, free) or _joined(port, free)) is None:
            raise _misfit(ports, given)
        groups.append(group)
        free = {name: shape for name, shape in free.items() if name not in group.sensors}
    # Vectors are joined without exception, so one that is left over means that the widths are wrong.
    vectors = {name for name, shape in sensors.items() if len(shape) == 1}
    if vectors & free.keys() and vectors - free.keys():
        raise _misfit(ports, given)
    for group in () if given else groups:
        group.refuse_guesses()
    return sensors, groups


def written(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _refuse_alike(ports: Sequence[Input]) -> None:
    """Unity notices a sensor of the wrong shape, but not that two of one shape changed places."""
    if all(re.fullmatch("obs_[0-9]+", port.name) for port in ports):
        return
    shapes = [_own_sensor(port) for port in ports]
    if alike := [port.name for port, shape in zip(ports, shapes, strict=True) if shapes.count(shape) > 1]:
        raise OptionError(
            f"Among the entries {listed(map(repr, alike))}, some have the same shape, and the policy does "
            "not record which sensor gave each.",
            "Unity numbers the sensors in the order of their names. Name them so that they sort as "
            f"{listed((port.name for port in ports), len(ports))} do, and say so with "
            f"--sensors {','.join(map(written, shapes))}.",
        )


def _own_sensor(port: Input) -> Shape:
    if len(port.shape) < _CAMERA_AXES:
        return (port.type.size,)
    if port.layout is None:
        raise OptionError(
            f"The policy does not record which axis of {named(port)}, {list(port.shape)}, has the channels.",
            "Give --sensors, with the camera as channels x height x width, such as 3x84x84.",
        )
    return next(iter(_fitting(port)))


def _fitting(port: Input) -> dict[Shape, Layout | None]:
    """The cameras and tables that could give the observation, each with the layout that it then has."""
    if len(shape := port.shape) < _CAMERA_AXES:
        return {shape: None, (1, *shape): None} if len(shape) > 1 else {}
    ways: dict[Shape, Layout | None] = {} if port.layout == "chw" else {(shape[-1], *shape[:-1]): "hwc"}
    return ways if port.layout == "hwc" else ways | {shape: "chw"}


def _whole(port: Input, free: dict[str, Shape]) -> SensorGroup | None:
    """The first camera or table that fits."""
    ways = _fitting(port)
    for name, shape in free.items():
        if shape in ways:
            return SensorGroup(replace(port, layout=ways[shape]), {name: shape})
    return None


def _joined(port: Input, free: dict[str, Shape]) -> SensorGroup | None:
    """The next vectors, if they end where the observation does."""
    taken: dict[str, Shape] = {}
    for name, shape in free.items():
        if len(shape) == 1 and len(port.shape) < _CAMERA_AXES:
            taken[name] = shape
            if sum(size for (size,) in taken.values()) == port.type.size:
                return SensorGroup(port, taken)
    return None


def _misfit(ports: Sequence[Input], given: Sequence[Shape]) -> OptionError:
    def need(port: Input) -> str:
        if len(port.shape) < _CAMERA_AXES:
            return f"{port.type.size} numbers for {named(port)}"
        return f"a camera of {' or '.join(map(written, _fitting(port)))} for {named(port)}"

    total = sum(shape[0] for shape in given if len(shape) == 1)
    order = " Entries take them in the order of their keys: rename Unity's sensors to sort that way too."
    return OptionError(
        f"--sensors {listed(map(written, given))} do not fit: the vectors among them add up to {total}, and "
        f"the policy takes {listed(map(need, ports))}.",
        "List every sensor of the agent in the order of their names, and a camera as channels x height x "
        f"width.{order if len(ports) > 1 else ''}",
    )
