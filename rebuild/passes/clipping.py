"""The clips of a robot run's wrapper, around an export of its network that lacks them."""

import numpy as np

from rebuild.bundle import Bundle
from rebuild.graph.builder import Builder
from rebuild.graph.ports import ACTION, Array, Box, Output
from rebuild.graph.values import Value
from rebuild.passes.record import Clips, surrounded


def clipped_at(action: Value, port: Output, limit: float | None) -> tuple[Value, tuple[Array, Array]]:
    """The action, kept from -limit to limit unless its port shows that it is, and its bounds in a row."""
    low, high = (bound.ravel() for bound in port.bounds())
    if limit is None or np.abs([low, high]).max() <= limit:
        return action, (low, high)
    return action.clip(-limit, limit), (low.clip(-limit, limit), high.clip(-limit, limit))


def add_clips(bundle: Bundle, observation_limit: float | None, action_limit: float | None) -> Bundle:
    builder, graph, given = Builder(), bundle.graph, {}
    for port in graph.observations:
        if observation_limit and len(port.shape) == 1 and port.dtype == "float32":
            given[port.name] = builder.declare(port).clip(-observation_limit, observation_limit)
    outputs = builder.call(graph, given)
    action, bounds = clipped_at(result := outputs.pop(ACTION), graph.action, action_limit)
    clips = Clips(observation_limit if given else None, None if action is result else action_limit)
    if clips == Clips():
        return bundle
    before = [f"clipping of the observation at {clips.observation:g}"] if clips.observation else []
    after = [f"clipping of the action at {clips.action:g}"] if clips.action else []
    return surrounded(
        bundle, builder.finish(action, Box.between(*bounds), outputs), before, after, clips=clips
    )
