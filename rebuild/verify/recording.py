"""`verify --against recording.npz`: the observations and actions that the user's own code logged."""

import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rebuild.checking.actors import Episode
from rebuild.containers import npy
from rebuild.containers.source import Source
from rebuild.errors import CheckpointError, InputError, OptionError, listed
from rebuild.graph import feeds
from rebuild.graph.graph import Graph
from rebuild.graph.ports import ACTION, Array
from rebuild.readers import refusing_surprises

_STARTS = "episode_start"
_ROWS_AT_ONCE = 256


class Recording(NamedTuple):
    episodes: list[Episode]
    actions: Array


def read(path: Path, graph: Graph) -> Recording:
    names = {port.name: f"obs.{port.name}" if graph.takes_dict else "obs" for port in graph.observations}
    extra = {"action_mask": graph.mask, _STARTS: graph.state}
    needed = [*names.values(), ACTION, *(name for name, port in extra.items() if port)]
    advice = f"Save it with numpy.savez, with one row for each step in each of: {listed(needed)}."
    arrays = _arrays(path, {*needed, _STARTS, "action_mask", "noise"}, needed, advice)
    rows = {name: len(x) if x.ndim else 0 for name, x in arrays.items()}
    if len(set(rows.values())) > 1 or not rows[ACTION]:
        counts = listed(f"{name} has {count}" for name, count in rows.items())
        problem = f"The arrays of {path} must have the same number of rows, one or more: {counts}."
        raise OptionError(problem, advice)
    for name, x in arrays.items():
        if (broken := ~np.isfinite(x)).any():
            row = np.argwhere(broken)[0, 0]
            raise OptionError(f"{name} in {path} holds NaN or infinity, in row {row}.", "Cut it there.")

    port, actions = graph.action, arrays[ACTION]
    has_shape = np.squeeze(actions[0]).shape == np.squeeze(np.empty(port.shape)).shape
    if not has_shape or (port.dtype == "int64" and (actions % 1).any()):
        recorded = f"{actions.dtype}{list(actions.shape[1:])}"
        problem = f"An action in {path} is {recorded}, and the policy's {port.type}."
        raise OptionError(problem, "Record the action that the policy gives, for each step.")
    obs = {key: arrays[name] for key, name in names.items()}
    try:
        given = obs if graph.takes_dict else obs["obs"]
        batch, _ = feeds.prepare(graph, given, None, None, arrays.get("action_mask"), arrays.get("noise"))
        if len(batch[0]) != len(actions):
            raise InputError(f"it has {len(actions)} actions, and {len(batch[0])} observation.")
    except (InputError, OptionError) as error:
        raise OptionError(f"{path} does not fit the policy: {error.problem}", advice) from None
    episodes = _episodes(batch[:-1], arrays[_STARTS], path) if graph.state else _batches(batch)
    return Recording(episodes, actions.reshape(-1, *port.shape).astype(port.dtype))


def _arrays(path: Path, known: set[str], needed: list[str], advice: str) -> dict[str, Array]:
    if not path.is_file():
        raise CheckpointError(f"{path} does not exist, or is no file.", advice)
    with refusing_surprises(path), Source(path) as source:
        if source.kind != "npz" or source.archive is None:
            raise CheckpointError(f"{path} is not an .npz file with arrays.", advice)
        found = [name.removesuffix(".npy") for name in source.archive.names()]
        if missing := [name for name in needed if name not in found]:
            raise OptionError(f"{path} lacks {listed(missing)}. It has {listed(found)}.", advice)
        arrays = {}
        for name in filter(known.__contains__, found):
            x = npy.loads(source.archive.read(f"{name}.npy"), f"{name} in {path}")
            if not isinstance(x, np.ndarray):
                raise OptionError(f"{name} in {path} does not hold plain numbers.", advice)
            arrays[name] = x
        return arrays


def _batches(batch: list[Array]) -> list[Episode]:
    starts = range(0, len(batch[0]), _ROWS_AT_ONCE)
    return [[[feed[start : start + _ROWS_AT_ONCE] for feed in batch]] for start in starts]


def _episodes(batch: list[Array], is_start: Array, path: Path) -> list[Episode]:
    if is_start.size != len(is_start) or not is_start[0]:
        problem = f"{_STARTS} in {path} must be one truth value for each row, and true in the first."
        raise OptionError(problem, "Record one environment, from a reset on.")
    ends = itertools.pairwise([*np.flatnonzero(is_start), len(is_start)])
    return [[[feed[row : row + 1] for feed in batch] for row in range(start, stop)] for start, stop in ends]
