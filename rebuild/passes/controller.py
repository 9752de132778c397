"""--controller: the export takes the robot's sensors, and gives its joint targets."""

import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from msgspec.structs import replace

from rebuild.bundle import Bundle
from rebuild.compose.arithmetic import less
from rebuild.controller import sizes
from rebuild.controller.description import (
    BASE_QUAT,
    COMMAND,
    JOINT_POS,
    JOINT_VEL,
    ActionTerm,
    Controller,
    Group,
    Interval,
    Numbers,
    Target,
    Term,
)
from rebuild.errors import GraphError, OptionError, listed
from rebuild.graph import ops
from rebuild.graph.builder import Builder
from rebuild.graph.graph import Graph
from rebuild.graph.ports import ACTION, Array, Box, Input
from rebuild.graph.values import Value, apply, concat, constant, gather
from rebuild.passes.clipping import clipped_at
from rebuild.passes.frames import history

_LONGEST_CYCLE = 2**22
"""The steps after which a phase repeats. Twice this many are still whole numbers in float32."""

_BEFORE = "the controller's observation, from the robot's sensors"
_AFTER = "the controller's joint targets"


def build_controller(bundle: Bundle) -> Bundle:
    """The bundle with the controller that it describes around its network."""
    assert bundle.controller is not None
    controller, network, builder = bundle.controller, bundle.graph, Builder()
    if network.action.is_discrete:
        problem = f"--controller needs a continuous action, and this one is {network.action.type}."
        raise OptionError(problem, "Leave it out.")
    sizes.check_action(controller, network.action.type.size)
    feeds = {port: sizes.fitted(groups, port.type.size) for port, groups in _feeds(network, controller)}
    controller = replace(
        controller, observation=tuple(group for groups in feeds.values() for group in groups)
    )
    if all(term.kind in ("phase", "last_action") for term in controller.terms):
        raise OptionError("No term of the controller reads a sensor or an input.", "Check `observation`.")
    try:
        observer = _Observer(builder, controller, network)
        outputs = builder.call(
            network, {port.name: observer.feed(port, groups) for port, groups in feeds.items()}
        )
        action, bounds = clipped_at(outputs.pop(ACTION).flatten(), network.action, controller.clip_action)
        observer.remember(action)
        targets, space, driven = _targets(action, bounds, controller)
        graph = builder.finish(targets, space, outputs)
    except GraphError as error:
        raise OptionError(f"The controller cannot be built: {error.problem}.", "Check its terms.") from None
    return dataclasses.replace(
        bundle,
        graph=graph,
        controller=replace(controller, targets=driven),
        built_in=(_BEFORE, *bundle.built_in, _AFTER),
        not_seen=bundle.not_seen.replace("an arg-max (--head)", "a tanh (--head)"),
        lacks_head=False,
    )


def _feeds(network: Graph, controller: Controller) -> list[tuple[Input, Sequence[Group]]]:
    """The groups that make up each input of the network. Images stay inputs of the export."""
    groups = controller.observation or ()
    ports = [port for port in network.observations if len(port.shape) != 3 or port.role != "entry"]
    if all(port.dtype == "float32" and not port.is_discrete for port in ports):
        if len(ports) == 1:
            return [(ports[0], groups)]
        if sorted(port.name for port in ports) == sorted(group.name for group in groups):
            return [(port, [group]) for group in groups for port in ports if port.name == group.name]
    raise OptionError(
        "A controller gives the network one vector of floats, and this one takes "
        f"{listed(f'{port.name} {port.type}' for port in network.observations)}.",
        "Export the network with one input, or leave out --controller. For Brax, pass --obs-key.",
    )


class _Observer:
    """Computes the terms from the sensors, and declares each sensor when it is first read."""

    def __init__(self, builder: Builder, controller: Controller, network: Graph) -> None:
        self._builder, self._controller = builder, controller
        self._inputs: dict[str, Value] = {}
        is_fed_back = any(term.kind == "last_action" for term in controller.terms)
        self._last_action = builder.state(network.action.type.size) if is_fed_back else None

    def feed(self, port: Input, groups: Sequence[Group]) -> Value:
        frames = groups[0].terms[0].history if len(groups) == 1 and groups[0].history_order == "time" else 1
        if [size for size in port.shape if size > 1][:-1] not in ([], [frames]):
            raise OptionError(
                f"The network takes {port.type}, and the terms do not show which axis is which.",
                "If each row is a frame, give `history` and `history_order: time`.",
            )
        x = concat([self._group(group) for group in groups])
        if limit := self._controller.clip_observation:
            x = x.clip(-limit, limit)
        return x.reshape(*port.shape)

    def remember(self, action: Value) -> None:
        if self._last_action:
            self._builder.update(self._last_action, action)

    def _group(self, group: Group) -> Value:
        frames = [self._frame(term) for term in group.terms]
        if group.history_order == "time":
            return history(self._builder, concat(frames), group.terms[0].history, True).flatten()
        kept = zip(frames, group.terms, strict=True)
        return concat([history(self._builder, frame, term.history, True).flatten() for frame, term in kept])

    def _frame(self, term: Term) -> Value:
        x, scale = self._raw(term), np.asarray(term.scale, np.float32)
        if not term.scale_first:
            x = _clipped(x, [term.clip] if term.clip else [])
        x = x * constant(scale, f"{term.name}_scale") if (scale != 1).any() else x
        return _clipped(x, [term.clip] if term.clip and term.scale_first else [])

    def _raw(self, term: Term) -> Value:
        controller = self._controller
        if term.joints:
            motors = term.joints.motors or ()
            sensor = self._input(
                JOINT_VEL if term.kind == "joint_vel" else JOINT_POS, len(controller.motors or ())
            )
            x = _taken(sensor, motors)
            return (
                x - constant(_pose(controller, motors), "default_pose") if term.kind == "joint_pos_rel" else x
            )
        if term.kind == "projected_gravity":
            return _gravity(self._input(BASE_QUAT, 4))
        if term.kind == "phase":
            return self._phase(term)
        if term.kind == "last_action":
            assert self._last_action is not None
            names, lengths = zip(
                *((x.name, len(x.joints.motors or ())) for x in controller.action or ()), strict=True
            )
            return (
                self._last_action.split(lengths)[names.index(term.action)]
                if term.action
                else self._last_action
            )
        return self._input(term.name if term.kind == "input" else term.kind, term.size or 0)

    def _input(self, name: str, size: int) -> Value:
        if name not in self._inputs:
            self._inputs[name] = self._builder.observation("float32", (size,), Box(), key=name)
        return self._inputs[name]

    def _phase(self, term: Term) -> Value:
        """The turn is counted in whole numbers, modulo a denominator, so that it never drifts."""
        assert self._controller.period and term.period
        turn = Fraction(self._controller.period / term.period).limit_denominator(_LONGEST_CYCLE) % 1
        count = self._builder.state(1)
        following = count + float(turn.numerator)
        whole = float(turn.denominator)
        self._builder.update(count, following - less(whole - 1, following) * whole)
        shifts = 2 * math.pi * (np.array(term.shifts) % 1)
        phase = apply(ops.Sin, count * (2 * math.pi / whole) + constant(shifts, "phase_shifts"))
        if not term.still_below:
            return phase
        commands = [x for x in self._controller.terms if (x.kind, x.name) == ("input", COMMAND)]
        if not commands:
            problem = "The phase rests while the command is small, but no term is the input `command`."
            raise OptionError(problem, "Add that term, or give `phase_still_below: 0`.")
        command = self._raw(commands[0])
        length = apply(ops.Sqrt, (command * command).sum(keepdims=True))
        return phase * (1.0 - less(length, term.still_below))


def _gravity(quaternion: Value) -> Value:
    """(0, 0, -1) in the base's frame. Dividing by the squared length turns four zeros into NaN."""
    w, x, y, z = range(4)
    # Each row is a quadratic form of the quaternion: the three components, and the squared length.
    forms = np.zeros((4, 4, 4))
    forms[0, w, y], forms[0, x, z] = 2, -2
    forms[1, w, x], forms[1, y, z] = -2, -2
    forms[2], forms[3] = np.diag([-1, 1, 1, -1]), np.eye(4)
    products = (quaternion.reshape(4, 1) * quaternion.reshape(1, 4)).flatten()
    direction, length = (products * constant(forms.reshape(4, 16), "gravity_forms")).sum().split([3, 1])
    return direction / length


def _targets(
    action: Value, bounds: tuple[Array, Array], controller: Controller
) -> tuple[Value, Box, tuple[Target, ...]]:
    """The targets of the driven motors, in the motors' order, with their range and their meaning."""
    terms = controller.action or ()
    driven = [
        Target(motor=x, type=term.type) for term in terms if term.type for x in term.joints.motors or ()
    ]
    order = sorted(range(len(driven)), key=lambda index: driven[index].motor)
    scale = np.concatenate([_each(term.scale, term) for term in terms])[order]
    offset = np.concatenate([_offset(term, controller) for term in terms])[order]
    every = [ends for term in terms for ends in _clips(term)]
    clips = [every[index] for index in order]
    targets = _taken(action, order)
    targets = targets * constant(scale, "joint_scale") if (scale != 1).any() else targets
    targets = targets + constant(offset, "joint_offset") if offset.any() else targets
    with np.errstate(all="ignore"):
        ends = [np.where(scale == 0, 0, x[order].astype(np.float32) * scale) + offset for x in bounds]
    low, high = (np.clip(end, *_ends(clips)) for end in (np.minimum(*ends), np.maximum(*ends)))
    return _clipped(targets, clips), Box.between(low, high), tuple(driven[index] for index in order)


def _each(values: Numbers, term: ActionTerm) -> Array:
    return np.broadcast_to(np.asarray(values, np.float32), len(term.joints.motors or ()))


def _offset(term: ActionTerm, controller: Controller) -> Array:
    return _pose(controller, term.joints.motors or ()) if term.offset is None else _each(term.offset, term)


def _clips(term: ActionTerm) -> Sequence[Interval]:
    return term.clip if isinstance(term.clip, tuple) else [(None, None)] * len(term.joints.motors or ())


def _pose(controller: Controller, motors: Sequence[int]) -> Array:
    pose = [controller.by_motor("default_pose")[motor] for motor in motors]
    if None in pose:
        raise OptionError(
            "The controller needs the default pose, and no file gives it.",
            "Give `default_pose` in a controller file, which can take the rest from a record with `from`: 0, "
            "a list in the order of the joints, or patterns.",
        )
    return np.array(pose, np.float32)


def _taken(x: Value, indices: Sequence[int]) -> Value:
    is_stretch = list(indices) == list(range(indices[0], indices[0] + len(indices)))
    return x.slice(indices[0], indices[0] + len(indices)) if is_stretch else gather(x, list(indices))


def _ends(clips: Sequence[Interval]) -> tuple[Array, Array]:
    low = np.array([-np.inf if low is None else low for low, _ in clips], np.float32)
    return low, np.array([np.inf if high is None else high for _, high in clips], np.float32)


def _clipped(x: Value, clips: Sequence[Interval]) -> Value:
    """`clips` has one interval for all elements, or one for each."""
    low, high = _ends(clips)
    return x.clip(low, high) if np.isfinite([low, high]).any() else x
