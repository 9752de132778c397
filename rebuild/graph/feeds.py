"""Turns what a caller hands to `predict` into one exact batch for each input of a graph."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rebuild.errors import InputError, OptionError
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Input


def prepare(
    graph: Graph, obs: Any, state: Any, episode_start: Any, mask: Any, noise: Any = None
) -> tuple[list[Array], bool]:
    """The feeds, and whether the caller gave a batch rather than one observation.

    `noise` is the numbers themselves, a generator to draw them from, or None for zeros.
    """
    batches = [
        _batch(port, given) for port, given in zip(graph.observations, _entries(graph, obs), strict=True)
    ]
    feeds = [batch for batch, _ in batches]
    rows = len(feeds[0])
    if any(len(feed) != rows for feed in feeds):
        raise InputError(f"The entries of the observation have different batch sizes: {[*map(len, feeds)]}.")
    if graph.mask:
        feeds.append(_rows(graph.mask, np.ones((rows, *graph.mask.shape)) if mask is None else mask, rows))
    elif mask is not None:
        raise InputError("This policy takes no action mask.", "It was not trained with one.")
    if port := graph.noise:
        if isinstance(noise, np.random.Generator):  # It has a method by the name of each distribution.
            noise = getattr(noise, str(port.distribution))(size=(rows, *port.shape))
        feeds.append(_rows(port, np.zeros((rows, *port.shape)) if noise is None else noise, rows))
    elif noise is not None:
        advice = "If it has a distribution, extract it again with --sample, which is sample=True in Python."
        raise OptionError("This policy takes no noise, so it cannot sample.", advice)
    if graph.state:
        feed = _rows(graph.state, np.zeros((rows, *graph.state.shape)) if state is None else state, rows)
        starts = np.asarray(False if episode_start is None else episode_start, bool).reshape(-1, 1)
        if len(starts) not in (1, rows):
            raise InputError(f"episode_start must have {rows} elements, not {len(starts)}.")
        feeds.append(np.where(starts, np.float32(0), feed))
    return feeds, any(batched for _, batched in batches)


def _entries(graph: Graph, obs: Any) -> list[Any]:
    if isinstance(obs, tuple) and len(obs) == 2 and isinstance(obs[1], dict):
        raise InputError(
            "The observation is a pair of observation and info.", "Use `obs, info = env.reset()`."
        )
    if not graph.takes_dict:
        return [obs]
    keys = [port.name for port in graph.observations]
    if not isinstance(obs, Mapping):
        raise InputError(f"The observation must be a dict with the keys {keys}.")
    if missing := [key for key in keys if key not in obs]:
        raise InputError(f"The observation lacks {missing}: it must have the keys {keys}.")
    return [obs[key] for key in keys]


def _batch(port: Input, given: Any) -> tuple[Array, bool]:
    array = _converted(port, given)
    if port.shape in (array.shape, array.shape[1:]):
        return array.reshape(-1, *port.shape), array.shape != port.shape
    if port.other_layout:
        shape, axes = port.other_layout
        if shape in (array.shape, array.shape[1:]):
            return array.reshape(-1, *shape).transpose(0, *(axis + 1 for axis in axes)), array.shape != shape
    single, batch = list(port.shape), ", ".join(["batch", *map(str, port.shape)])
    raise InputError(f"{port.name} must have shape {single} or [{batch}], not {list(array.shape)}.")


def _rows(port: Input, given: Any, rows: int) -> Array:
    batch, _ = _batch(port, given)
    if len(batch) != rows:
        raise InputError(f"{port.name} has {len(batch)} rows, but the observation has {rows}.")
    return batch


def _converted(port: Input, given: Any) -> Array:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError):
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{port.name} must be an array of numbers, not {type(given).__name__}.")
    with np.errstate(invalid="ignore", over="ignore"):
        converted = array.astype(port.dtype, copy=False)
    if port.dtype != "float32" and converted is not array and not np.array_equal(converted, array):
        if port.dtype == "bool":
            raise InputError(f"{port.name} must hold True and False, or 1 and 0.")
        wanted = "whole numbers from 0 to 255" if port.dtype == "uint8" else "whole numbers"
        raise InputError(f"{port.name} must hold {wanted}.", "Give the raw observation: scaling is built in.")
    return converted
