"""`env=`: the wrappers around a Stable-Baselines3 or SBX model's environment, built in."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers as gym_classes
from stable_baselines3.common import vec_env

from rebuild.bundle import Bundle
from rebuild.compose import layers
from rebuild.errors import GraphError, OptionError, UnsupportedError
from rebuild.graph import ports
from rebuild.graph.builder import Builder
from rebuild.graph.values import Value, concat, constant, one_hot
from rebuild.live.baselines.wrappers import acts, gym_wrappers, in_workers, members, vec_envs
from rebuild.passes import frames
from rebuild.passes.record import surrounded
from rebuild.readers.baselines import stacking

Entries = dict[str | None, Value]
"""By key. A plain observation is under None."""

ALL_WRAPPERS = "Pass the environment with all the wrappers that training had."
_OWN_WAY = (
    "Leave env= out, and trace a function that does the wrapper's work around `policy.to_torch()`. If it "
    "changes no observation or action, pass an environment without it."
)


class Wrappers:
    def __init__(self, env: Any) -> None:
        if isinstance(env, gymnasium.Env):
            outer, inner = [], [env]
        elif isinstance(env, vec_env.VecEnv):
            *outer, core = vec_envs(env)
            if isinstance(core, vec_env.SubprocVecEnv) and in_workers(core):
                problem = (
                    "The wrappers inside a SubprocVecEnv are in other processes, and cannot be built in."
                )
                raise OptionError(problem, "Pass the same environment in a DummyVecEnv.")
            inner = members(core)
        else:
            raise OptionError(
                f"`env` is a {type(env).__name__}.", "Give a VecEnv or a Gymnasium environment."
            )
        chains = [list(filter(acts, gym_wrappers(member))) for member in inner]
        if len({tuple(map(type, chain)) for chain in chains}) > 1:
            raise OptionError("The environments in `env` have different wrappers.", "Pass one of them.")
        self.normalisers = [it for it in outer if isinstance(it, vec_env.VecNormalize)]
        self._chain = [it for it in outer if it in self.normalisers or acts(it)] + chains[0]
        """From the model inwards."""
        for wrapper in self._chain:
            is_patched = not vars(wrapper).keys().isdisjoint(("step", "step_wait", "observation", "action"))
            if is_patched or type(wrapper) not in _OBSERVATIONS | _ACTIONS:
                name = type(wrapper).__name__
                problem = f"The environment's {name} may change observations or actions, and is not known."
                raise UnsupportedError(problem, _OWN_WAY)
        self._bare = _inside(self._chain[-1]) if self._chain else env
        self._has_copies = len(inner) > 1

    def build_in(self, bundle: Bundle) -> Bundle:
        builder, port = Builder(), bundle.graph.action
        observing = [it for it in reversed(self._chain) if type(it) in _OBSERVATIONS]
        acting = [it for it in self._chain if type(it) in _ACTIONS]
        try:
            entries = {
                key: _declare(builder, key, it) for key, it in _by_key(self._bare.observation_space).items()
            }
            for wrapper in observing:
                entries = _OBSERVATIONS[type(wrapper)](wrapper, builder, entries)
            outputs = builder.call(bundle.graph, _as_given(entries, bundle))
            action, space = outputs.pop(ports.ACTION), port.space
            for wrapper in acting:
                action = _ACTIONS[type(wrapper)](wrapper, action)
                space = ports.Box.between(wrapper.env.action_space.low, wrapper.env.action_space.high)
            graph = builder.finish(action, space, outputs)
        except GraphError as error:
            problem = f"`env` does not fit the model: {error.problem}."
            raise OptionError(problem, ALL_WRAPPERS) from None
        before, after = ([type(it).__name__ for it in chain] for chain in (observing, acting))
        if "NormalizeObservation" in before and self._has_copies:
            note = "Each environment has a NormalizeObservation of its own. The first one's is built in."
            bundle = replace(bundle, notes=(note, *bundle.notes))
        if graph.unsound_tensor():
            raise UnsupportedError("A wrapper's statistics or bounds hold NaN or infinity.", _OWN_WAY)
        return surrounded(bundle, graph, before, after, wrappers=(*before, *after))


def _inside(wrapper: Any) -> Any:
    return wrapper.venv if isinstance(wrapper, vec_env.VecEnv) else wrapper.env


def _by_key(space: Any) -> dict[str | None, Any]:
    return dict(space.spaces) if isinstance(space, gymnasium.spaces.Dict) else {None: space}


def _declare(builder: Builder, key: str | None, space: Any) -> Value:
    spaces = gymnasium.spaces
    if isinstance(space, spaces.Discrete):
        return builder.observation("int64", (), ports.Discrete(int(space.n), int(space.start)), key=key)
    if isinstance(space, spaces.MultiDiscrete):
        sizes, starts = (tuple(it.ravel().tolist()) for it in (space.nvec, space.start))
        return builder.observation(
            "int64", space.shape, ports.MultiDiscrete(sizes, starts * any(starts)), key=key
        )
    if isinstance(space, spaces.MultiBinary):
        return builder.observation("float32", space.shape, ports.MultiBinary(), key=key)
    if not isinstance(space, spaces.Box):
        raise UnsupportedError(
            f"The bare environment's observation holds a {type(space).__name__}.", _OWN_WAY
        )
    is_bytes, box = space.dtype == np.uint8, ports.Box.between(space.low, space.high)
    layout: ports.Layout = "hwc" if space.shape and np.argmin(space.shape) else "chw"
    is_image = is_bytes and len(space.shape) == 3
    return builder.observation(
        "uint8" if is_bytes else "float32", space.shape, box, key=key, layout=layout if is_image else None
    )


def _as_given(entries: Entries, bundle: Bundle) -> dict[str, Value]:
    """As `predict` does, this turns an image that comes with its channels last."""
    given = {}
    for port in bundle.graph.observations:
        if (x := entries.get(port.name if port.role == "entry" else None)) is None:
            raise GraphError(f"its observation lacks {port.name!r}")
        is_turned = port.other_layout and x.shape == port.other_layout[0]
        x = x.transpose(*port.other_layout[1]) if port.other_layout and is_turned else x
        given[port.name] = x.cast("float32") if port.dtype == "float32" else x
    return given


def _vec_normalize(wrapper: Any, builder: Builder, entries: Entries) -> Entries:
    if not wrapper.norm_obs:
        return entries
    is_plain = None in entries
    running = (
        {None: wrapper.obs_rms} if is_plain else {key: wrapper.obs_rms[key] for key in wrapper.norm_obs_keys}
    )
    limit = float(wrapper.clip_obs)
    return entries | {
        key: _normalised(entries[key], it, wrapper.epsilon).clip(-limit, limit) for key, it in running.items()
    }


def _normalised(x: Value, running: Any, epsilon: float) -> Value:
    return layers.standardize(x.cast("float32"), running.mean, np.sqrt(running.var + epsilon))


def _vec_frame_stack(wrapper: Any, builder: Builder, entries: Entries) -> Entries:
    whole = wrapper.stacked_obs
    stacks = {key: whole if key is None else whole.sub_stacked_observations[key] for key in entries}
    inside = (it for it in vec_envs(wrapper) if isinstance(it, vec_env.VecNormalize) and it.norm_obs)
    if any(stacks[key].stacked_obs.dtype.kind != "f" for it in inside for key in it.norm_obs_keys or [None]):
        stacking.refuse_truncated()
    return {
        key: frames.joined(builder, entries[key], it.n_stack, False, 0 if it.channels_first else -1)
        for key, it in stacks.items()
    }


def _vec_transpose_image(wrapper: Any, builder: Builder, entries: Entries) -> Entries:
    keys = [] if wrapper.skip else [None] if None in entries else wrapper.image_space_keys
    return entries | {key: entries[key].transpose(2, 0, 1) for key in keys}


def _frame_stack_observation(wrapper: Any, builder: Builder, entries: Entries) -> Entries:
    repeats_first, padding = wrapper.padding_type == "reset", wrapper.padding_value
    if not repeats_first and any(map(np.any, padding.values() if isinstance(padding, dict) else [padding])):
        raise UnsupportedError("The FrameStackObservation starts with frames that are not zero.", _OWN_WAY)
    return {key: frames.history(builder, x, wrapper.stack_size, repeats_first) for key, x in entries.items()}


def _flatten_observation(wrapper: Any, builder: Builder, entries: Entries) -> Entries:
    parts = []
    for key, space in _by_key(wrapper.env.observation_space).items():
        x = entries[key].cast("float32").flatten()
        if isinstance(space, gymnasium.spaces.Discrete | gymnasium.spaces.MultiDiscrete):
            indices = (x - np.ravel(space.start)).cast("int64")
            sizes = np.ravel(space.nvec if space.shape else space.n)
            x = concat([one_hot(indices.select(index), size) for index, size in enumerate(sizes)])
        parts.append(x)
    return {None: concat(parts)}


def _rescale_action(wrapper: Any, x: Value) -> Value:
    outer, inner = wrapper.action_space, wrapper.env.action_space
    low, high, least, most = (it.astype(np.float64) for it in (outer.low, outer.high, inner.low, inner.high))
    if not np.isfinite([low, high]).all():
        raise UnsupportedError("The RescaleAction has infinite bounds.", _OWN_WAY)
    return (x - constant(low)) * constant((most - least) / (high - low)) + constant(least)


_OBSERVATIONS: dict[type | None, Callable[[Any, Builder, Entries], Entries]] = {
    vec_env.VecNormalize: _vec_normalize,
    vec_env.VecFrameStack: _vec_frame_stack,
    vec_env.VecTransposeImage: _vec_transpose_image,
    # Gymnasium has had it since 1.0.
    getattr(gym_classes, "FrameStackObservation", None): _frame_stack_observation,
    gym_classes.FlattenObservation: _flatten_observation,
    gym_classes.NormalizeObservation: lambda it, _, x: {None: _normalised(x[None], it.obs_rms, it.epsilon)},
}
_ACTIONS: dict[type | None, Callable[[Any, Value], Value]] = {
    gym_classes.RescaleAction: _rescale_action,
    gym_classes.ClipAction: lambda it, x: x.clip(it.env.action_space.low, it.env.action_space.high),
}
