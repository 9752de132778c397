"""`env=`: the wrappers around a Stable-Baselines3 or SBX model's environment, built in."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers as gym_classes
from stable_baselines3.common import vec_env
from stable_baselines3.common.preprocessing import is_image_space

from rebuild.bundle import Bundle
from rebuild.checking import comparison
from rebuild.checking.actors import Carrying, Outputs, Step
from rebuild.compose import layers
from rebuild.errors import GraphError, OptionError, UnsupportedError
from rebuild.graph import ports
from rebuild.graph.builder import Builder
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, concat, constant, one_hot
from rebuild.live.baselines import normalisers
from rebuild.live.baselines.actors import FlatPolicy
from rebuild.live.baselines.replica import Replica
from rebuild.live.baselines.wrappers import (
    Acting,
    Chains,
    acts,
    frame_stacks,
    gym_wrappers,
    inside,
    is_patched,
    members,
    vec_envs,
)
from rebuild.passes import frames
from rebuild.passes.record import surrounded
from rebuild.readers.baselines import assembly, stacking
from rebuild.readers.common.infinite_variance import zero_infinite_variance
from rebuild.readers.common.notes import Notes

Entries = dict[str | None, Value]
"""The entries of an observation by key. A plain observation is under None."""

_ROWS = 32
_ALL_WRAPPERS = "Pass the environment with all the wrappers that training had, such as env=model.get_env()."
_OWN_WAY = (
    "Leave env= out, and trace a function that does the wrapper's work around `policy.to_torch()`. If it "
    "changes no observation or action, pass an environment without it, and --accept wrappers if asked."
)


class Wrappers:
    def __init__(self, env: Any) -> None:
        if isinstance(env, gymnasium.Env):
            outer, inner = [], [env]
        elif isinstance(env, vec_env.VecEnv):
            *outer, core = vec_envs(env)
            if isinstance(core, vec_env.SubprocVecEnv) and not Chains.of(core).is_bare:
                raise OptionError(
                    "The wrappers inside a SubprocVecEnv are in other processes, and cannot be built in.",
                    "Pass the same environment in a DummyVecEnv.",
                )
            inner = members(core)
        else:
            problem = f"`env` is a {type(env).__name__}."
            raise OptionError(problem, "Give a VecEnv or a Gymnasium environment.")
        chains = [list(filter(acts, gym_wrappers(member))) for member in inner]
        if len({tuple(map(type, chain)) for chain in chains}) > 1:
            raise OptionError("The environments in `env` have different wrappers.", "Pass one of them.")
        self._env, self._has_copies = env, len(inner) > 1
        self._normalisers = normalisers.vecnormalizes(env) if outer else []
        chain = [layer for layer in outer if layer in self._normalisers or acts(layer)] + chains[0]
        for wrapper in chain:
            if is_patched(wrapper) or type(wrapper) not in _OBSERVATIONS | _ACTIONS:
                name = type(wrapper).__name__
                problem = f"The environment's {name} may change observations or actions, and is not known."
                raise UnsupportedError(problem, _OWN_WAY)
        self._bare = inside(chain[-1]) if chain else env
        # Each list is in the order in which its wrappers act.
        self._observing = [wrapper for wrapper in reversed(chain) if type(wrapper) in _OBSERVATIONS]
        self._acting = [wrapper for wrapper in chain if type(wrapper) in _ACTIONS]

    def check(self, policy: Any, history: normalisers.History, notes: Notes) -> None:
        """Doubt whatever shows that these are not the wrappers of training."""
        env, own = self._env, Chains.of(history.env)
        if env.action_space != policy.action_space:
            problem = f"`env` takes actions in {env.action_space}, and the model gives {policy.action_space}."
            raise OptionError(problem, _ALL_WRAPPERS)
        if _channels_first(env.observation_space) != _channels_first(policy.observation_space):
            seen = (
                f"`env` gives observations in {env.observation_space}, and the model takes "
                f"{policy.observation_space}, so training had other wrappers or another environment."
            )
            notes.doubt("wrappers", seen, _ALL_WRAPPERS)
        _compare_chains(Chains.of(env).members[0], own, history, notes)
        if not self._normalisers:
            normalisers.check_absence(history, notes)
        for live in self._normalisers:
            normalisers.check_vecnormalize(normalisers.statistics_of(live, "env"), live, history, notes)
        own_wrappers = (found.wrapper for chain in own.members for found in chain)
        own_normalisers = [layer for layer in own_wrappers if type(layer) is gym_classes.NormalizeObservation]
        for wrapper in self._observing:
            if type(wrapper) is gym_classes.NormalizeObservation:
                normalisers.check_normalize_observation(wrapper, own_normalisers, history, notes)
                if self._has_copies:
                    notes.specific.append(
                        "Each environment has a NormalizeObservation of its own. The first one's is built in."
                    )
        if not (history.shows_wrappers and own.is_whole):
            notes.not_seen = "wrappers that training had and `env` lacks"

    def build_in(self, bundle: Bundle) -> Bundle:
        before = [type(wrapper).__name__ for wrapper in self._observing]
        after = [type(wrapper).__name__ for wrapper in self._acting]
        graph = self._around(bundle.graph, notes := Notes())
        bundle = replace(bundle, notes=(*bundle.notes, *notes.specific))
        return surrounded(bundle, graph, before, after, wrappers=(*before, *after))

    def compare(self, inner: Graph, actor: FlatPolicy, predict: Callable[..., Any]) -> None:
        """Refuse unless `inner`, with the wrappers built in, acts as `predict` does inside the real ones."""
        spaces = _by_key(self._bare.observation_space)
        graph, keys = (
            self._around(inner, Notes(), _representable),
            list(_by_key(actor.policy.observation_space)),
        )

        def start(rows: int) -> tuple[Replica, list[Array]]:
            pieces = [np.zeros((rows, size), np.float32) for size in actor.state_sizes([])]
            return Replica(self._observing, self._bare, rows), pieces

        def act(feeds: Step, state: tuple[Replica, list[Array]]) -> tuple[Outputs, Any]:
            rows, fed = len(feeds[0]), dict(zip(graph.inputs, feeds, strict=False))
            replica, pieces = state
            named = {port.name if graph.takes_dict else None: fed[port] for port in graph.observations}
            batch = {key: named[key].astype(space.dtype) for key, space in spaces.items()}
            frames = [{key: x[row] for key, x in batch.items()} for row in range(rows)]
            obs = replica.observe([frame.get(None, frame) for frame in frames])
            obs = {key: obs[key] for key in keys} if isinstance(obs, dict) else obs
            actions, pieces = actor.predict(predict, obs, [fed[graph.mask]] if graph.mask else [], pieces)
            for wrapper in self._acting:
                actions = np.stack([wrapper.action(action) for action in actions])
            return {ports.ACTION: actions}, (replica, pieces)

        try:
            comparison.check_episode(graph, Carrying(act, start), _ROWS)
        except UnsupportedError as error:
            problem = f"The wrappers of `env` do not act as those that rebuild built in. {error.problem}"
            raise UnsupportedError(problem, _OWN_WAY) from None

    def _around(
        self, inner: Graph, notes: Notes, adjust: Callable[[Value, Any], Value] = lambda x, space: x
    ) -> Graph:
        """`inner` in the wrappers. `adjust` gets each bare entry, or stack of them, with its bare space."""
        builder, space, leaves = Builder(), inner.action.space, _by_key(self._bare.observation_space)
        try:
            entries = {key: adjust(_declare(builder, key, leaf), leaf) for key, leaf in leaves.items()}
            is_bare = True  # Or a stack of bare observations.
            for wrapper in self._observing:
                entries = _OBSERVATIONS[type(wrapper)](wrapper, builder, entries)
                is_bare &= type(wrapper).__name__ == "FrameStackObservation"
                if is_bare:
                    entries = {key: adjust(x, leaves[key]) for key, x in entries.items()}
            outputs = builder.call(inner, _as_given(entries, inner))
            action = outputs.pop(ports.ACTION)
            for wrapper in self._acting:
                action = _ACTIONS[type(wrapper)](wrapper, action)
                space = ports.Box.between(wrapper.env.action_space.low, wrapper.env.action_space.high)
            graph = builder.finish(action, space, outputs)
        except GraphError as error:
            raise OptionError(f"`env` does not fit the model: {error.problem}.", _ALL_WRAPPERS) from None
        graph = zero_infinite_variance(graph, notes)
        if graph.unsound_tensor():
            raise UnsupportedError("A wrapper's statistics or bounds hold NaN or infinity.", _OWN_WAY)
        return graph


def _representable(x: Value, space: Any) -> Value:
    """The nearest values that the space's own type holds. A comparison draws any numbers, for a state too."""
    if x.dtype != "float32" or space.dtype in (np.float32, np.float64):
        return x
    if isinstance(space, gymnasium.spaces.Discrete | gymnasium.spaces.MultiDiscrete):
        x = x.clip(np.asarray(space.start), np.inf)
    return x.cast("int64").cast("float32")


def _compare_chains(given: list[Acting], own: Chains, history: normalisers.History, notes: Notes) -> None:
    """`env` may have further wrappers on the inside, to adapt another bare environment."""
    shows_settings = all(found.wrapper is not None for found in own.members[0])
    theirs, ours = (_described(chain, shows_settings) for chain in (own.members[0], given))
    further = ours[len(theirs) :] if history.ran_in_env and own.is_whole else []
    if ours[: len(theirs)] != theirs or "NormalizeObservation" in further:
        listed = [", ".join(names) or "nothing" for names in (theirs, ours)]
        seen = f"The model's environment is wrapped in {listed[0]}, and `env` in {listed[1]}."
        notes.doubt("wrappers", seen, _ALL_WRAPPERS)


def _described(chain: list[Acting], with_settings: bool) -> list[str]:
    """The wrappers' names, without VecTransposeImage, since `predict` transposes images by itself."""
    names = []
    for found in chain:
        is_padded = with_settings and vars(found.wrapper).get("padding_type", "reset") != "reset"
        if found.name != "VecTransposeImage":
            names.append(f"{found.name} with padding" if is_padded else found.name)
    return names


def _channels_first(space: Any) -> dict[str | None, Any]:
    """The entries of a space, as a model takes them."""
    return {
        key: vec_env.VecTransposeImage.transpose_space(leaf)
        if is_image_space(leaf) and np.argmin(leaf.shape)
        else leaf
        for key, leaf in _by_key(space).items()
    }


def _by_key(space: Any) -> dict[str | None, Any]:
    return dict(space.spaces) if isinstance(space, gymnasium.spaces.Dict) else {None: space}


def _declare(builder: Builder, key: str | None, space: Any) -> Value:
    spaces = gymnasium.spaces
    if isinstance(space, spaces.Discrete):
        return builder.observation("int64", (), ports.Discrete(int(space.n), int(space.start)), key=key)
    if isinstance(space, spaces.MultiDiscrete):
        sizes, starts = (tuple(part.ravel().tolist()) for part in (space.nvec, space.start))
        return builder.observation(
            "int64", space.shape, ports.MultiDiscrete(sizes, starts if any(starts) else ()), key=key
        )
    if isinstance(space, spaces.MultiBinary):
        return builder.observation("float32", space.shape, ports.MultiBinary(), key=key)
    if not isinstance(space, spaces.Box):
        problem = f"The bare environment's observation holds a {type(space).__name__}."
        raise UnsupportedError(problem, _OWN_WAY)
    is_bytes, box = space.dtype == np.uint8, ports.Box.between(space.low, space.high)
    layout: ports.Layout = "hwc" if space.shape and np.argmin(space.shape) else "chw"
    is_image = is_bytes and len(space.shape) == 3
    return builder.observation(
        "uint8" if is_bytes else "float32", space.shape, box, key=key, layout=layout if is_image else None
    )


def _as_given(entries: Entries, inner: Graph) -> dict[str, Value]:
    """The inputs of `inner`. An image that comes with its channels last is transposed, as `predict` does."""
    given = {}
    for port in inner.observations:
        if (x := entries.get(port.name if port.role == "entry" else None)) is None:
            raise GraphError(f"its observation lacks {port.name!r}")
        if port.other_layout and x.shape == port.other_layout[0]:
            x = x.transpose(*port.other_layout[1])
        given[port.name] = x.cast("float32") if port.dtype == "float32" else x
    return given


def _vec_normalize(wrapper: Any, builder: Builder, entries: Entries) -> Entries:
    statistics = normalisers.statistics_of(wrapper, "env").statistics
    return entries | {
        key: assembly.normalise(entries[key], own, key, Notes()) for key, own in statistics.items()
    }


def _normalize_observation(wrapper: Any, builder: Builder, entries: Entries) -> Entries:
    mean, std = wrapper.obs_rms.mean, np.sqrt(wrapper.obs_rms.var + wrapper.epsilon)
    return {None: layers.standardize(entries[None].cast("float32"), mean, std)}


def _vec_frame_stack(wrapper: Any, builder: Builder, entries: Entries) -> Entries:
    stacks = frame_stacks(wrapper)
    within = (layer for layer in normalisers.vecnormalizes(wrapper) if layer.norm_obs)
    normalised = (key for layer in within for key in layer.norm_obs_keys or [None])
    if any(stacks[key].stacked_obs.dtype.kind != "f" for key in normalised):
        stacking.refuse_truncated()
    return {
        key: frames.joined(builder, entries[key], stack.n_stack, False, 0 if stack.channels_first else -1)
        for key, stack in stacks.items()
    }


def _vec_transpose_image(wrapper: Any, builder: Builder, entries: Entries) -> Entries:
    if wrapper.skip:
        return entries
    keys = [None] if None in entries else wrapper.image_space_keys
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
    low, high = outer.low.astype(np.float64), outer.high.astype(np.float64)
    least, most = inner.low.astype(np.float64), inner.high.astype(np.float64)
    if not np.isfinite([low, high]).all():
        raise UnsupportedError("The RescaleAction has infinite bounds.", _OWN_WAY)
    return (x - constant(low)) * constant((most - least) / (high - low)) + constant(least)


def _clip_action(wrapper: Any, x: Value) -> Value:
    return x.clip(wrapper.env.action_space.low, wrapper.env.action_space.high)


_OBSERVATIONS: dict[type | None, Callable[[Any, Builder, Entries], Entries]] = {
    vec_env.VecNormalize: _vec_normalize,
    vec_env.VecFrameStack: _vec_frame_stack,
    vec_env.VecTransposeImage: _vec_transpose_image,
    # Gymnasium has had this class only since 1.0.
    getattr(gym_classes, "FrameStackObservation", None): _frame_stack_observation,
    gym_classes.FlattenObservation: _flatten_observation,
    gym_classes.NormalizeObservation: _normalize_observation,
}
_ACTIONS: dict[type | None, Callable[[Any, Value], Value]] = {
    gym_classes.RescaleAction: _rescale_action,
    gym_classes.ClipAction: _clip_action,
}
