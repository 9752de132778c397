"""Turns what a caller hands to `predict` into one exact batch for each input of a graph.

A compiled policy can act in less time than one call of NumPy takes, so the usual inputs meet few of those.
"""

from collections.abc import Mapping
from typing import Any, get_args

import numpy as np

from rebuild.errors import InputError, OptionError
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, DType, Input
from rebuild.graph.quiet import quietly

_DTYPES = {name: np.dtype(name) for name in get_args(DType)}
_FLOAT32, _BOOL = _DTYPES["float32"], _DTYPES["bool"]


def prepare(
    graph: Graph, obs: Any, state: Any, episode_start: Any, mask: Any, noise: Any = None
) -> tuple[list[Array], bool]:
    """The feeds, and whether the caller gave a batch rather than one observation.

    `noise` is the numbers themselves, a generator to draw them from, or None for zeros. The state's feed is
    a new array. Any other may be the caller's own, in any memory order.
    """
    if isinstance(obs, tuple) and len(obs) == 2 and isinstance(obs[1], dict):
        raise InputError(
            "The observation is a pair of observation and info.", "Use `obs, info = env.reset()`."
        )
    if graph.takes_dict:
        feeds, batched = _entries(graph.observations, obs)
    else:
        feed, batched = _batch(graph.inputs[0], obs)
        feeds = [feed]
    if (port := graph.mask) is not None:
        feeds.append(_mask(port, mask, len(feeds[0])))
    elif mask is not None:
        raise InputError("This policy takes no action mask.", "It was not trained with one.")
    if (port := graph.noise) is not None:
        feeds.append(_noise(port, noise, len(feeds[0])))
    elif noise is not None:
        advice = "If it has a distribution, extract it again with --sample, which is sample=True in Python."
        raise OptionError("This policy takes no noise, so it cannot sample.", advice)
    if (port := graph.state) is not None:
        feeds.append(_state(port, state, episode_start, len(feeds[0])))
    return feeds, batched


def _entries(ports: tuple[Input, ...], obs: Any) -> tuple[list[Array], bool]:
    if type(obs) is not dict and not isinstance(obs, Mapping):
        raise InputError(f"The observation must be a dict with the keys {[port.name for port in ports]}.")
    for port in ports:
        if port.name not in obs:
            keys = [port.name for port in ports]
            missing = [key for key in keys if key not in obs]
            raise InputError(f"The observation lacks {missing}: it must have the keys {keys}.")
    feeds, any_batched = [], False
    for port in ports:
        feed, batched = _batch(port, obs[port.name])
        feeds.append(feed)
        any_batched |= batched
    if any_batched and len(set(map(len, feeds))) > 1:
        raise InputError(f"The entries of the observation have different batch sizes: {[*map(len, feeds)]}.")
    return feeds, any_batched


def _mask(port: Input, given: Any, rows: int) -> Array:
    if given is not None:
        return _rows(port, given, rows)
    allowed = np.empty((rows, *port.shape), _BOOL)
    allowed.fill(True)  # `np.ones` takes twice as long.
    return allowed


def _noise(port: Input, given: Any, rows: int) -> Array:
    if given is None:
        return np.zeros((rows, *port.shape), _FLOAT32)
    if isinstance(given, np.random.Generator):  # It has a method by the name of each distribution.
        given = getattr(given, str(port.distribution))(size=(rows, *port.shape))
    return _rows(port, given, rows)


def _state(port: Input, given: Any, episode_start: Any, rows: int) -> Array:
    state = np.zeros((rows, *port.shape), _FLOAT32) if given is None else _rows(port, given, rows).copy()
    if episode_start is None:
        return state
    starts = np.asarray(episode_start, _BOOL)
    if starts.size == 1:
        if starts:
            state.fill(0)
    elif starts.size == rows:
        state[starts.ravel()] = 0
    else:
        raise InputError(f"episode_start must have {rows} elements, not {starts.size}.")
    return state


def _rows(port: Input, given: Any, rows: int) -> Array:
    batch, _ = _batch(port, given)
    if len(batch) != rows:
        raise InputError(f"{port.name} has {len(batch)} rows, but the observation has {rows}.")
    return batch


def _batch(port: Input, given: Any) -> tuple[Array, bool]:
    array = given if type(given) is np.ndarray else _as_array(given)
    if array.dtype is not _DTYPES[port.dtype]:
        array = _converted(port, array, given)
    if (shape := array.shape) == port.shape:
        return array[None], False
    if shape[1:] == port.shape:
        return array, True
    if other_layout := port.other_layout:
        other, (a, b, c) = other_layout
        if other in (shape, shape[1:]):
            return array.reshape(-1, *other).transpose(0, a + 1, b + 1, c + 1), shape != other
    single, batch = list(port.shape), ", ".join(["batch", *map(str, port.shape)])
    raise InputError(f"{port.name} must have shape {single} or [{batch}], not {list(shape)}.")


def _as_array(given: Any) -> Array:
    try:
        return np.asarray(given)
    except (ValueError, TypeError, RuntimeError):
        return np.array(None)


def _converted(port: Input, array: Array, given: Any) -> Array:
    if array.dtype.kind not in "biuf":
        raise InputError(f"{port.name} must be an array of numbers, not {type(given).__name__}.")
    converted: Array = quietly(array.astype, _DTYPES[port.dtype])
    if port.dtype != "float32" and np.count_nonzero(converted != array):
        if port.dtype == "bool":
            raise InputError(f"{port.name} must hold True and False, or 1 and 0.")
        wanted = "whole numbers from 0 to 255" if port.dtype == "uint8" else "whole numbers"
        raise InputError(f"{port.name} must hold {wanted}.", "Give the raw observation: scaling is built in.")
    return converted
