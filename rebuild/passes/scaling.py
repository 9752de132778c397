"""--action-scale and --action-offset."""

from typing import Any

import numpy as np

from rebuild.bundle import Bundle
from rebuild.containers.records import describe
from rebuild.errors import OptionError
from rebuild.graph.builder import Builder
from rebuild.graph.ports import ACTION, Array, Box
from rebuild.graph.values import constant
from rebuild.passes.record import Scaling, surrounded


@np.errstate(all="ignore")
def scale_action(bundle: Bundle, scale: Any, offset: Any) -> Bundle:
    builder, port = Builder(), bundle.graph.action
    if port.is_discrete:
        flags = "--action-scale and --action-offset"
        problem = f"{flags} do not apply to a discrete action, as this {port.type} is."
        raise OptionError(problem, "Leave them out.")
    scale = numbers(1 if scale is None else scale, "--action-scale", port.shape)
    offset = numbers(0 if offset is None else offset, "--action-offset", port.shape)
    if not scale.all():
        element = np.flatnonzero(scale == 0)[0]
        problem = f"--action-scale is zero for element {element}, whose action would be lost."
        raise OptionError(problem, "Give a scale other than zero.")
    outputs = builder.call(bundle.graph)
    action = outputs.pop(ACTION)
    action = action * constant(scale, "joint_scale") if (scale != 1).any() else action
    action = action + constant(offset, "joint_offset") if offset.any() else action
    ends = [bound.astype(np.float32) * scale + offset for bound in port.bounds()]
    graph = builder.finish(action, Box.between(np.minimum(*ends), np.maximum(*ends)), outputs)
    scales, offsets = (tuple(np.broadcast_to(x, port.shape).ravel().tolist()) for x in (scale, offset))
    step = f"the action times {shown(scale)}, plus {shown(offset)}"
    return surrounded(bundle, graph, [], [step], scaling=Scaling(scales, offsets, port.space))


def numbers(given: Any, flag: str, shape: tuple[int, ...]) -> Array:
    """The numbers of an option in float32, which broadcast to the action's `shape`."""
    advice = "Give one number, or a JSON list with one for each element of the action."
    try:
        array = np.asarray(given)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "iuf" or not np.isfinite(array := array.astype(np.float32)).all():
        raise OptionError(f"{flag} must be finite numbers, not {describe(given)}.", advice)
    # A list of one is more likely a slip than a wish to repeat it.
    if array.shape != shape[len(shape) - array.ndim :]:
        raise OptionError(f"{flag} has the shape {list(array.shape)}, and the action {list(shape)}.", advice)
    return array


def shown(array: Array) -> str:
    listed = ", ".join(f"{x:.7g}" for x in array.flat[:64]) + (", ..." if array.size > 64 else "")
    return f"[{listed}]" if array.ndim else listed
