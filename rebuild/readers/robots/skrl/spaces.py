"""The spaces that skrl was given, as far as Isaac Lab's env.yaml or the tensors show them."""

from collections.abc import Callable
from typing import Any

from rebuild.containers.arrays import as_array, as_int, checked_shape, whole
from rebuild.containers.records import Record, describe
from rebuild.errors import OptionError, UnsupportedError
from rebuild.graph.ports import Box, Discrete, Layout, MultiDiscrete
from rebuild.graph.values import Value, concat
from rebuild.readers.common.observations import Observation
from rebuild.readers.robots.config import DESCRIBE
from rebuild.readers.robots.run import Run
from rebuild.readers.robots.skrl.network import ContainerModel

Space = Observation | dict[str, Observation]
Observed = Value | dict[str, Value]


def of_observation(run: Run, policy: ContainerModel, scaled: int | None) -> Space:
    """The observation's space. `scaled` is the size of the scaler, if there is one."""
    recorded = run.env.get("observation_space")
    if shape := tuple(run.option("obs_shape") or ()):
        if not isinstance(recorded, int | None) and shape != _leaf(recorded).shape:
            raise OptionError("--obs-shape contradicts env.yaml's observation_space.", "Leave it out.")
        return Observation(shape, space=Box())
    # A task may change a plain size as it starts, so there the tensors come first.
    size = policy.width or (scaled if policy.takes_vectors else None)
    if size and isinstance(recorded, int | None):
        return Observation((size,), space=Box())
    if recorded is None:
        problem = "No file records the shape of this policy's observation."
        raise OptionError(problem, "Give it with --obs-shape, as the environment gave it to skrl.")
    fields = recorded.attributes if isinstance(recorded, Record) else recorded
    entries = fields.get("spaces") if isinstance(fields, dict) and "_shape" in fields else fields
    if isinstance(entries, dict):
        return {key: _leaf(entries[key]) for key in sorted(entries)}
    if isinstance(entries, tuple):
        return {str(index): _leaf(entry) for index, entry in enumerate(entries)}
    return _leaf(recorded)


def action_sizes(run: Run) -> tuple[int, ...]:
    """The number of choices in each part of a MultiDiscrete action."""
    recorded = run.env.get("action_space")
    if recorded and isinstance(space := _leaf(recorded).space, MultiDiscrete):
        return space.nvec
    problem = "The action has several choices, and no env.yaml records their sizes."
    raise UnsupportedError(
        problem, "Write an env.yaml beside the config, as `action_space: [!!set {3}, !!set {2}]`."
    )


def _leaf(recorded: Any) -> Observation:
    """The space that one of Isaac Lab's shorthands stands for, or a dumped Gymnasium space."""
    match recorded.attributes if isinstance(recorded, Record) else recorded:
        case set(only) if len(only) == 1:
            return Observation((), "int64", Discrete(as_int(min(only), "a space")))
        case {"_shape": _, "n": n} as fields if "low" not in fields and not fields["_shape"]:
            return Observation((), "int64", Discrete(as_int(n, "a space")))
        case list([set(), *_] as parts):
            sizes = tuple(as_int(min(part), "a space") for part in parts)
            return Observation((len(sizes),), "int64", MultiDiscrete(sizes))
        case {"_shape": [count], "nvec": nvec}:
            sizes = tuple(whole(as_array(nvec, "a space"), "a space").tolist())
            return Observation((count,), "int64", MultiDiscrete(sizes))
        case int(size):
            return Observation((size,), space=Box())
        case list(shape) | {"_shape": shape, "low": _}:
            return Observation(checked_shape(tuple(shape)), space=Box())
    raise UnsupportedError(
        f"env.yaml has a space that rebuild does not read: {describe(recorded)}.", DESCRIBE
    )


def declare(run: Run, space: Space, layout: Layout) -> Observed:
    """The observation as skrl's networks get it: in floats, and with an axis even for one choice."""

    def entry(observation: Observation, key: str | None) -> Value:
        observation = observation._replace(layout=layout if len(observation.shape) == 3 else None)
        x = observation.declare(run.builder, key, run.notes, run.options.channels_last).cast("float32")
        return x.reshape(*x.shape or (1,))

    if isinstance(space, dict):
        return {key: entry(observation, key) for key, observation in space.items()}
    return entry(space, None)


def preprocess(function: Callable[[Value], Value], observed: Observed) -> Observed:
    """Apply a preprocessor, which takes all entries as one vector."""
    if isinstance(observed, Value):
        return function(observed.flatten()).reshape(*observed.shape)
    joined = function(concat([x.flatten() for x in observed.values()]))
    parts = joined.split([x.size for x in observed.values()])
    return {key: part.reshape(*x.shape) for (key, x), part in zip(observed.items(), parts, strict=True)}
