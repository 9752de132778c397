"""The old API stack: a Policy, with its preprocessor, filter, model and action connectors."""

import re
from typing import Any

import numpy as np

from rebuild.containers.records import describe, expect, is_call
from rebuild.errors import CheckpointError
from rebuild.graph.builder import Builder
from rebuild.graph.ports import DType
from rebuild.graph.values import Value, concat, constant
from rebuild.readers.common.heads import Head
from rebuild.readers.common.notes import Notes
from rebuild.readers.common.observations import Observed
from rebuild.readers.common.spaces import Box, Discrete, Leaf
from rebuild.readers.rllib import actions, observations, old_models, spaces
from rebuild.readers.rllib.actions import ActionScaling
from rebuild.readers.rllib.layout import WHOLE, Checkpoint
from rebuild.readers.rllib.networks import RayWeights
from rebuild.readers.rllib.observations import Filter
from rebuild.readers.rllib.old_observations import Preprocessing
from rebuild.readers.rllib.saved import Config, ray_name, refuse, refuse_custom, require_settings

_ALGORITHMS = {
    f"{name}TorchPolicy": name.upper()
    for name in ("PPO", "APPO", "Impala", "A3C", "PG", "MARWIL", "DQN", "SAC", "CQL")
}
_MODEL_SETTINGS = (
    "fcnet_hiddens", "fcnet_activation", "post_fcnet_hiddens", "post_fcnet_activation", "conv_filters",
    "conv_activation", "no_final_linear", "use_lstm", "lstm_use_prev_action", "custom_model",
    "custom_action_dist",
)  # fmt: skip
_FILTER = "MeanStdObservationFilterAgentConnector"
_CONNECTORS = frozenset((
    "ObsPreprocessorConnector", _FILTER, "ClipRewardAgentConnector", "StateBufferConnector",
    "ViewRequirementAgentConnector", "ConvertToNumpyConnector", "NormalizeActionsConnector",
    "ClipActionsConnector", "ImmutableActionsConnector",
))  # fmt: skip

# With explore=False, these all leave the action to the distribution.
_EXPLORATIONS = frozenset((
    "StochasticSampling", "EpsilonGreedy", "PerWorkerEpsilonGreedy", "SoftQ", "GaussianNoise",
    "PerWorkerGaussianNoise", "OrnsteinUhlenbeckNoise", "PerWorkerOrnsteinUhlenbeckNoise", "Curiosity", "RE3",
))  # fmt: skip

# Critics, what only exploration needs, and the second name that each part of a complex input has.
_IRRELEVANT = (
    r"(.*\.)?(_value_branch|_value_branch_separate|value_layer|_append_free_log_std)\."
    r"|(q_net|twin_q_net|_curiosity_\w+|(action_model\.)?(cnn|one_hot|flatten)_\d+)\.|(log_alpha|target_entropy)$"
)


def build(checkpoint: Checkpoint, name: str, builder: Builder, notes: Notes) -> tuple[str, Head]:
    """The name of the algorithm, and the action of the policy with this id."""
    state = checkpoint.state(f"{checkpoint.policies[name]}policy_state")
    if "policy_spec" not in state:
        refuse("A policy that was saved without its policy_spec, as before Ray 2.2,")
    spec = state["policy_spec"]
    config = expect(spec["config"], dict, "the policy's settings")
    require_settings(config, "config", "model", "framework", "observation_filter")
    algorithm = _algorithm(spec["policy_class"], config)
    is_sac = algorithm in ("SAC", "CQL")
    model = _model_settings(config, algorithm, is_sac)
    space = spaces.action_leaf(spaces.from_dict(spec["action_space"]["space"], "the action space"))
    connectors = _connectors(state)

    weights = RayWeights(expect(state["weights"], dict, "the policy's weights"))
    seen = Preprocessing(builder, spec["observation_space"], connectors, notes)
    if (found := read_filter(checkpoint, name, state)) is not None:
        found.check_seen_enough(state.get("global_timestep"), notes)
        seen.filter(found)
    if model.get("use_lstm"):
        features = seen.through_model(weights, "", model, False)
        head = _recurrent(builder, weights, model, features, space, notes)
    else:
        prefix = "action_model." if is_sac else ""
        logits = seen.through_model(weights, prefix, model, True)
        if algorithm == "DQN" and isinstance(space, Discrete):
            logits = old_models.q_values(weights, config, logits, space.n)
        free_log_std = weights.optional(f"{prefix}_append_free_log_std.log_std")
        squash = is_sac and bool(config["normalize_actions"])
        head = actions.choose(logits, space, notes, means_only=free_log_std is not None, squash=squash)
        if algorithm != "DQN" and not (is_sac and isinstance(space, Box)):
            head = actions.stochastic(head, logits, free_log_std)
    weights.require_all_used(_IRRELEVANT)
    if config.get("_is_atari") and config.get("preprocessor_pref") == "deepmind":
        notes.specific.append(
            "RLlib wrapped this Atari game itself: give frames as `wrap_deepmind` returns them."
        )
    return algorithm, actions.scale(head, _action_scaling(space, config, connectors), notes)


def read_filter(checkpoint: Checkpoint, name: str, state: Config) -> Filter | None:
    """The policy's MeanStdFilter. With connectors off, only the algorithm's state has it."""
    pipeline = (state.get("connector_configs") or {}).get("agent")
    for connector, saved in pipeline[1] if pipeline else ():
        if connector == _FILTER:
            return Filter.read(saved)
    setting = state.get("policy_spec", {}).get("config", {}).get("observation_filter", "NoFilter")
    if setting == "NoFilter":
        return None
    if setting not in ("MeanStdFilter", "ConcurrentMeanStdFilter"):
        refuse_custom(f"The observation_filter {describe(setting)}")
    if not pipeline and checkpoint.has_state("algorithm_state"):
        saved = checkpoint.state("algorithm_state")["worker"]["filters"].get(name)
        if is_call(saved, "ray.rllib.utils.filter", "MeanStdFilter", "ConcurrentMeanStdFilter"):
            return Filter.read(saved.attributes)
    raise CheckpointError(f"The policy uses {setting}, but its statistics are not in these files.", WHOLE)


def _algorithm(cls: Any, config: Config) -> str:
    name = cls if isinstance(cls, str) else ray_name(cls, "algorithms")
    if config.get("framework") != "torch":
        refuse(f"The framework {describe(config.get('framework'))}", "rebuild reads RLlib's torch policies")
    if not name:
        refuse_custom(f"The policy class {describe(cls)}")
    if name not in _ALGORITHMS:
        refuse(f"The policy class {name}")
    for setting in ("_enable_rl_module_api", "_enable_new_api_stack", "enable_rl_module_and_learner"):
        if config.get(setting) is True:  # A setting that is no longer in use is -1.
            refuse(f"An RLModule inside a policy of the old API stack ({setting})")
    if config.get("observation_fn"):
        refuse_custom(f"The observation_fn {describe(config['observation_fn'])}")
    runner = config.get("env_runner_cls")
    if runner is not None and not ray_name(runner, "evaluation"):
        refuse_custom(f"The env_runner_cls {describe(runner)}")
    exploration = config.get("exploration_config") or {}
    for settings in (exploration, exploration.get("sub_exploration") or {}):
        kind = settings.get("type", "StochasticSampling")
        text = kind if isinstance(kind, str) else ray_name(kind, "utils.exploration")
        if re.sub(r"^ray\.rllib\..*\.", "", text) not in _EXPLORATIONS:
            refuse(f"The exploration {describe(kind)}")
    return _ALGORITHMS[name]


def _model_settings(config: Config, algorithm: str, is_sac: bool) -> Config:
    """The settings of the model that acts."""
    model = expect(config["model"], dict, "the model's settings")
    require_settings(model, "model config", *_MODEL_SETTINGS)
    actor = model | config["policy_model_config"] if is_sac else model
    for settings in (model, actor):
        for setting in ("custom_model", "custom_action_dist", "custom_preprocessor"):
            if settings.get(setting):
                refuse_custom(f"The {setting} {describe(settings[setting])}")
        if settings.get("use_attention"):
            refuse("use_attention")
        if settings.get("use_lstm") and (is_sac or algorithm == "DQN"):
            refuse(f"use_lstm in {algorithm}", "that policy does not pass its state on")
    if actor.get("use_lstm") and actor.get("lstm_use_prev_reward"):
        refuse("lstm_use_prev_reward", "an export takes no reward")
    if is_sac and config.get("_use_beta_distribution"):
        refuse("_use_beta_distribution")
    if algorithm == "DQN" and config["noisy"]:
        refuse("A noisy DQN on the old API stack", "it draws noise even with explore=False")
    return actor | {"no_final_linear": True} if algorithm == "DQN" and config["hiddens"] else actor


def _connectors(state: Config) -> list[str] | None:
    """The names of the connectors on both sides, or None if connectors were off."""
    pipelines = state.get("connector_configs")
    if not pipelines:
        return None
    names = [name for side in ("agent", "action") for name, _ in pipelines[side][1]]
    for name in names:
        if name not in _CONNECTORS:
            refuse(f"The connector {describe(name)}")
    steps = [name for name in names if re.match("ObsPreprocessor|MeanStd|NormalizeActions|ClipActions", name)]
    usual = ["ObsPreprocessorConnector", _FILTER, "NormalizeActionsConnector", "ClipActionsConnector"]
    if steps != [name for name in usual if name in steps]:
        refuse(f"The order of the connectors {', '.join(steps)}")
    return names


def _action_scaling(space: Leaf, config: Config, connectors: list[str] | None) -> ActionScaling:
    if connectors is not None:
        return ActionScaling(
            space, "NormalizeActionsConnector" in connectors, "ClipActionsConnector" in connectors
        )
    return ActionScaling.from_settings(space, config)


def _recurrent(
    builder: Builder, weights: RayWeights, model: Config, x: Value, space: Leaf, notes: Notes
) -> Head:
    def act(x: Value) -> Head:
        logits = weights.dense(weights.lstm(builder, x, "lstm"), "_logits_branch._model.0")
        return actions.stochastic(actions.choose(logits, space, notes, means_only=False), logits)

    if not model.get("lstm_use_prev_action"):
        return act(x)
    # The action before it is rescaled, which is 0 at an episode's start. One-hot encoded, that is not all
    # zeros, as a state must be, so the state holds the difference.
    dtype: DType = "float32" if isinstance(space, Box) else "int64"
    no_action = constant(np.zeros(space.shape), "no_action", dtype)
    first = observations.encoded(Observed(no_action, space), False).flatten()
    difference = builder.state(first.size)
    head = act(concat([x, difference if isinstance(space, Box) else difference + first]))
    previous = observations.encoded(Observed(head.action, space), False).cast("float32").flatten()
    builder.update(difference, previous if isinstance(space, Box) else previous - first)
    notes.built_in.append("the previous action, kept in the state")
    return head
