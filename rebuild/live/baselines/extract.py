"""Live Stable-Baselines3, sb3-contrib and SBX models: read like their files if stock, else traced."""

import copy
import functools
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rebuild.bundle import Bundle
from rebuild.checking import comparison
from rebuild.containers.archive import Zip, read_file
from rebuild.errors import OptionError, UnsupportedError
from rebuild.graph.builder import Builder
from rebuild.graph.graph import Graph
from rebuild.graph.ports import ACTION, NEXT_STATE, Array
from rebuild.graph.values import Value
from rebuild.libraries import BASELINES
from rebuild.live import verdicts
from rebuild.live.baselines import normalisers, wrappers
from rebuild.live.baselines.actors import FlatPolicy, FlatSbxPolicy, FlatTorchPolicy
from rebuild.live.baselines.load import as_policy, describe_policy, is_model, load_vecnormalize, policy_of
from rebuild.live.baselines.training import as_trained, difference_of
from rebuild.live.loading import Keywords, Loaded
from rebuild.options import Options, flags, given
from rebuild.readers import baselines, refusing_surprises
from rebuild.readers.baselines import actions, run_folder, training
from rebuild.readers.baselines.assembly import ForwardPass, acts_on_frames, assemble, stack_normalised
from rebuild.readers.baselines.evidence import Evidence
from rebuild.readers.baselines.locating import Place
from rebuild.readers.baselines.saved import Saved
from rebuild.readers.baselines.vecnormalize import DictKey, VecNormalize, by_key, is_image
from rebuild.readers.common import spaces
from rebuild.readers.common.heads import Head
from rebuild.readers.common.notes import Notes
from rebuild.readers.common.observations import Observed
from rebuild.tracing.refusals import running_their_code
from rebuild.tracing.torch.modules import evaluating, is_patched

_ROWS = 256
_ADVICE = "Its `predict` must work as the library's does, by way of `_predict` on tensors."
_DECIDED_BY_ENV = ("vecnormalize", "no_vecnormalize", "frame_stack", "channels_last")
_SAVED = {
    "_current_progress_remaining", "_last_episode_starts", "_last_obs", "_last_original_obs", "action_space",
    "buffer_size", "cg_max_steps", "clip_range", "key", "n_steps", "num_timesteps", "observation_space",
    "policy", "policy_class", "policy_delay", "policy_kwargs", "replay_buffer_class", "target_noise_clip",
    "use_sde",
}  # fmt: skip
"""The attributes that the readers look at. Whatever else a user has hung on a model may not pickle."""
_FAMILIES = {
    "RecurrentActorCriticPolicy": "RecurrentPPO", "MaskableActorCriticPolicy": "MaskablePPO",
    "ActorCriticPolicy": "A2C", "QRDQNPolicy": "QR-DQN",
    **{f"{name}Policy": name for name in ("ARS", "CrossQ", "DQN", "PPO", "SAC", "TD3", "TQC")},
}  # fmt: skip

Normalise = Callable[[Any], Any]


class _Agent(NamedTuple):
    """A live policy that acts as the user chose, and what its file would say."""

    policy: Any
    predict: Callable[..., Any]
    saved: Saved
    difference: str
    """How the library's `predict` and its training differ, if they do."""

    @classmethod
    def of(cls, policy: Any, predict: Callable[..., Any], saved: Saved, options: Options) -> "_Agent":
        difference = difference_of(policy, saved)
        if training.is_chosen(difference, options, Notes()):
            policy = as_trained(policy, saved)
            predict = policy.predict
        return cls(policy, predict, saved, difference)

    def flat(self) -> FlatPolicy:
        return FlatSbxPolicy(self.policy) if self.saved.is_sbx else FlatTorchPolicy(self.policy)


def extract(source: Any, options: Options, keywords: Keywords) -> Bundle:
    if not is_model(source):
        policy = as_policy(source)
        # Its spaces say all that an example could.
        keywords.allow_only("a Stable-Baselines3 or SBX policy", "example", "env")
        options.allow_only(f"a {type(policy).__name__}", *BASELINES.options)
        failed = "Could not save the policy's spaces in memory"
        with running_their_code("They must be Gymnasium's own.", failed):
            saved = describe_policy(policy, "The policy")
        return _extract_live(_Agent.of(policy, policy.predict, saved, options), None, keywords.env, options)
    keywords.allow_only("a Stable-Baselines3 or SBX model", "env")
    options.allow_only(f"a {type(source).__name__} model", *BASELINES.options)
    with running_their_code("`model.save` must work.", "Could not save the model in memory"):
        file = io.BytesIO()
        source.save(file, exclude=set(vars(source)) - _SAVED)
    saved = Saved(Zip(file, "The model"))
    if source.get_env() is None:
        saved.gymnasium = ""  # The model was loaded, and may have been trained under another release.
    agent = _Agent.of(source.policy, source.predict, saved, options)
    return _extract_live(agent, source.get_env(), keywords.env, options)


def extract_loaded(loaded: Loaded, options: Options) -> Bundle:
    (policy, place, saved), notes = policy_of(loaded), Notes()
    with refusing_surprises(Path(saved.label)):
        options.allow_only(f"a checkpoint of {saved.library}", *BASELINES.options)
        statistics = run_folder.find_vecnormalize(place, saved, options, notes)
    normalise = _normalising(None) if statistics is None else _library_normalising(place, statistics, options)
    return _extract(_Agent.of(policy, policy.predict, saved, options), options, statistics, normalise, notes)


def _extract_live(agent: _Agent, own_env: Any, given_env: Any, options: Options) -> Bundle:
    notes, history = Notes(), normalisers.History(Evidence(agent.saved), own_env)
    if given_env is not None:
        return _extract_in(given_env, agent, history, options)
    live, statistics = normalisers.choose(history, options, notes), None
    if live is not None:
        label = "the model's environment" if options.vecnormalize is None else "the given VecNormalize"
        statistics = normalisers.statistics_of(live, label)
    elif options.vecnormalize is not None:
        statistics = run_folder.read_given(Path(options.vecnormalize))
    if statistics is not None:
        normalisers.check_vecnormalize(statistics, live, history, notes)
    chains = wrappers.Chains.of(own_env)
    wrappers.check_left_out(own_env, chains, options, bool(statistics and statistics.statistics), notes)
    if not history.shows_wrappers:
        is_open = history.evidence.is_undecided and statistics is None and not options.no_vecnormalize
        notes.not_seen = agent.saved.not_seen(is_open, "vecnormalize=")
    elif not chains.is_whole:
        notes.not_seen = "the wrappers inside the SubprocVecEnv, which are hidden once it is closed"
    normalise = _normalising(statistics) if live is None else live.normalize_obs
    return _extract(agent, options, statistics, normalise, notes)


def _extract_in(env: Any, agent: _Agent, history: normalisers.History, options: Options) -> Bundle:
    """The agent's bundle, with every wrapper of `env` built in."""
    # Only env= needs Gymnasium's wrappers.
    from rebuild.live.baselines.environment import Wrappers

    if extra := flags(name for name in given(vars(options)) if name in _DECIDED_BY_ENV):
        problem = f"{extra} does not go with env=, whose wrappers decide that."
        raise OptionError(problem, "Leave one of them out.")
    around, notes = Wrappers(env), Notes()
    around.check(agent.policy, history, notes)
    inner = _extract(agent, options, None, _normalising(None), notes, has_wrappers=True)
    bundle = around.build_in(inner)
    with evaluating(agent.policy):
        around.compare(inner.graph, agent.flat(), agent.predict)
    return bundle


def _library_normalising(place: Place, statistics: VecNormalize, options: Options) -> Normalise:
    """The library's own `normalize_obs`, loaded from the file that the reader chose."""
    file = Path(statistics.label)
    if options.vecnormalize is None:
        pickled = place.around.read(file.relative_to(place.shown("")).as_posix())
    else:
        pickled = read_file(Path(options.vecnormalize))
    normalise: Normalise = load_vecnormalize(pickled, file).normalize_obs
    return normalise


def _normalising(statistics: VecNormalize | None) -> Normalise:
    """Our own `normalize_obs`, for a file that is not trusted, which the library must not unpickle."""

    def normalise(obs: Any, key: DictKey = None) -> Any:
        if isinstance(obs, dict):
            return {key: normalise(entry, key) for key, entry in obs.items()}
        own = statistics and statistics.statistics.get(key)
        return own.normalise(obs) if own else obs

    return normalise


def _extract(
    agent: _Agent,
    options: Options,
    statistics: VecNormalize | None,
    normalise: Normalise,
    notes: Notes,
    has_wrappers: bool = False,
) -> Bundle:
    policy, predict, saved, difference = agent
    if statistics and acts_on_frames(statistics, saved, options):
        bundle = _extract(agent, options, None, _normalising(None), notes)
        return stack_normalised(bundle, statistics, options)

    def assembled(network: ForwardPass) -> Bundle:
        return assemble(saved, network, options, statistics, copy.deepcopy(notes), has_wrappers)

    def read() -> Bundle:
        # A live policy alone has no settings to read, so this fails and it is traced.
        if is_patched(policy):
            raise UnsupportedError("The policy has hooks or replaced methods.")
        return assembled(baselines.read_network(saved))

    def trace() -> Bundle:
        with running_their_code(_ADVICE):
            return assembled(_traced_network(actor, saved, options)._replace(difference=difference))

    def check(graph: Graph) -> bool:
        oracle = functools.partial(_live_outputs, graph, saved, actor, predict, normalise)
        is_informative = comparison.check(graph, oracle, _ROWS)
        if not (is_informative or (_is_stock(predict) and _is_stock(policy.predict))):
            raise UnsupportedError(
                "The policy has a `predict` of its own, which no trace sees. Its action was the same, or at "
                "its bounds, on nearly every input, so a comparison cannot show what that code does.",
                _ADVICE,
            )
        return is_informative

    with evaluating(policy):
        actor = agent.flat()
        return verdicts.read_or_trace(read, trace, check)


def _is_stock(method: Callable[..., Any]) -> bool:
    # The method's globals tell its module, since a wrapper may have copied its `__module__`.
    module = getattr(method, "__globals__", {}).get("__name__", "")
    return module.partition(".")[0] in ("stable_baselines3", "sb3_contrib", "sbx")


def _traced_network(actor: FlatPolicy, saved: Saved, options: Options) -> ForwardPass:
    policy, space = actor.policy, saved.action_space
    families = [_FAMILIES[base.__name__] for base in type(policy).__mro__ if base.__name__ in _FAMILIES]
    algorithm = saved.algorithm(families[0]) if families else type(policy).__name__

    def forward(builder: Builder, entries: dict[DictKey, Observed], notes: Notes) -> Head:
        notes.built_in.append("the policy's own code, traced")
        available, subject = dict.fromkeys(actor.extra_outputs), f"This {algorithm} policy"
        if options.sample and not actor.samples:
            available = {}
        names = list(options.chosen_outputs(available, subject, has_logits="scores" in available))
        masks = [builder.action_mask([actor.mask_size])] if actor.mask_size else []
        pieces = [builder.state(size) for size in actor.state_sizes(names)]
        inputs = [*(entry.value for entry in entries.values()), *masks, *pieces]
        examples = [np.zeros((1, *x.shape), x.dtype) for x in inputs]
        examples = [~example if example.dtype == bool else example for example in examples]
        action, *rest = actor.trace(actor.step(list(entries), names), inputs, examples)
        for piece, update in zip(pieces, rest[len(names) :], strict=True):
            builder.update(piece, update.reshape(*piece.shape))
        extra_outputs = {
            name: functools.partial(value.reshape, *(space.shape if name in ("mean", "log_std") else [-1]))
            for name, value in zip(names, rest, strict=False)
        }
        if notes.acts_as == "training":
            action = training.action(action, saved, notes)
        else:
            action = _final_action(action, policy.squash_output, space, saved.is_sbx, notes)
        return Head(action, extra_outputs=extra_outputs, has_logits="scores" in names)

    leaves = by_key(saved.policy_space)
    # Where no entry is an image by its type, --channels-last can only mean those with three axes.
    transposed = list(leaves) if options.channels_last and not any(map(is_image, leaves.values())) else []
    is_contrib = not saved.is_sbx and any("sb3_contrib" in base.__module__ for base in type(policy).__mro__)
    library = "sb3-contrib" if is_contrib or algorithm == "TRPO" else ""
    return ForwardPass(algorithm, forward, transposed, one_hot=not saved.is_sbx, library=library)


def _final_action(x: Value, is_squashed: bool, space: spaces.Leaf, is_sbx: bool, notes: Notes) -> Value:
    """What `predict` does in NumPy, after `_predict`."""
    if not isinstance(space, spaces.Box):
        return x.reshape(*space.shape).cast("int64")
    if not is_squashed:
        return actions.clipped(x, space, notes)
    return actions.unscaled(x.clip(-1.0, 1.0) if is_sbx else x, space, notes)


def _live_outputs(
    graph: Graph,
    saved: Saved,
    actor: FlatPolicy,
    predict: Callable[..., Any],
    normalise: Normalise,
    feeds: Sequence[Array],
) -> dict[str, Array]:
    """The action and the state from the library's own `predict`, and further outputs from `step`."""
    leaves, fed = by_key(saved.policy_space), dict(zip(graph.inputs, feeds, strict=True))
    raw: dict[DictKey, Array] = {}
    for port in graph.observations:
        key = port.name if graph.takes_dict else None
        is_cube = len(set(port.shape)) == 1
        is_transposed = port.layout == "hwc" and (port.shape != leaves[key].shape or is_cube)
        raw[key] = fed[port].transpose(0, 3, 1, 2) if is_transposed else fed[port]
    obs = normalise(raw if graph.takes_dict else raw[None])

    names = [port.name for port in graph.outputs if port.name not in (ACTION, NEXT_STATE)]
    masks = [fed[graph.mask]] if graph.mask else []
    pieces = np.split(fed[graph.state], np.cumsum(actor.state_sizes(names))[:-1], 1) if graph.state else []
    outputs, states = {}, []
    if names:
        entries = [obs[key] for key in leaves] if graph.takes_dict else [obs]
        _, *rest = actor.runner(actor.step(list(leaves), names))(*entries, *masks, *pieces)
        outputs, states = dict(zip(names, rest, strict=False)), rest[len(names) :]
    outputs[ACTION], own = actor.predict(predict, obs, masks, pieces)
    return outputs | ({NEXT_STATE: np.concatenate([*own, *states[len(own) :]], 1)} if pieces else {})
