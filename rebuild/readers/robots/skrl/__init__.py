"""skrl 1.1 to 2, in torch and JAX. The action is the mean, or the likeliest choice."""

from typing import Any

import numpy as np

from rebuild.bundle import Bundle
from rebuild.compose import layers
from rebuild.errors import OptionError, UnsupportedError
from rebuild.graph import ops
from rebuild.graph.ports import Array, Box
from rebuild.graph.values import Value, apply, constant
from rebuild.readers.common.heads import Head, best, clip_to_bounds
from rebuild.readers.common.weights import Weights
from rebuild.readers.robots.config import DESCRIBE, OWN_CONFIG, Config
from rebuild.readers.robots.run import Run
from rebuild.readers.robots.skrl import spaces
from rebuild.readers.robots.skrl.network import ContainerModel

CONFIG_KEYS = ("models",)

_AGENTS = ("", "a2c", "amp", "cem", "ddpg", "ddqn", "dqn", "ppo", "rpo", "sac", "td3", "trpo")
_GAUSSIANS = ("gaussianmixin", "multivariategaussianmixin")
_MIXINS = (*_GAUSSIANS, "deterministicmixin", "categoricalmixin", "multicategoricalmixin")
_FOR_TRAINING = r".*optimizer|target_.*|critic(_\d)?|discriminator|amp_\w+_preprocessor"
_NOT_THE_POLICYS = r"value\.|(value|state)_preprocessor\.|policy\.(value_layer|value_net)\."


def read(run: Run) -> Bundle:
    role = "q_network" if "q_network" in run.saved else "policy"
    if role not in run.saved:
        raise UnsupportedError(
            "This skrl checkpoint has several agents, which rebuild does not read.", DESCRIBE
        )
    tensors, agent = run.tensors(_FOR_TRAINING), run.config.section("agent")
    algorithm = agent.choice("class", _AGENTS, any_case=True).upper() or "agent"
    policy = ContainerModel(run, tensors, role)
    # 2.x has a state for the critic alone. Before it, STATES was the observation.
    is_skrl_2 = "observation_preprocessor" in {*run.saved, *agent.values} or "gae_lambda" in agent.values
    is_skrl_1 = not is_skrl_2 and "state_preprocessor" in run.saved
    if run.config:
        _require_whole(run, role, is_skrl_2)
    scaler = _observation_scaler(run, tensors, agent, policy)

    space = spaces.of_observation(run, policy, scaler.mean.size if scaler else None)
    observed = spaces.declare(run, space, policy.image_layout)
    if isinstance(observed, dict):
        observed = {key: run.clip_observation(x) for key, x in observed.items()}
    else:
        observed = run.clip_observation(observed)
    if scaler:
        run.notes.built_in.append(f"the observation's scaler, clipped at {scaler.limit:g}")
        if "one_hot_encoding" in str(policy.settings.get("network")):
            raise UnsupportedError("The policy scales a discrete observation before it encodes it.", DESCRIBE)
        observed = spaces.preprocess(scaler.forward, observed)
    names = {"OBSERVATIONS": observed, "OBSERVATION_SPACE": space}
    if not is_skrl_2:
        names["STATES"] = observed
    head = _head(run, policy, policy.forward(names), is_skrl_1, is_skrl_2)
    tensors.require_all_used(_NOT_THE_POLICYS)

    def value() -> Value:
        if run.env.get("state_space") and not is_skrl_1:
            names.pop("STATES", None)
        result = ContainerModel(run, tensors, "value").forward(names)
        inverse = _Scaler.find(tensors, agent, "value_preprocessor", "value_preprocessor")
        return inverse.backward(result) if inverse else result

    if "value" in run.saved and run.config and not run.config.section("models", "value").flag("clip_actions"):
        head = head.with_output("value", value)
    return run.finish(run.clip_action(head), algorithm, [])


def _require_whole(run: Run, role: str, is_skrl_2: bool) -> None:
    """Refuse a config from which skrl could not make its agent and trainer."""
    config = run.config
    config.require("skrl", "agent", "trainer")
    if "value" in run.saved:
        config.section("models").require("skrl", "value")
    if is_skrl_2:  # Earlier releases have defaults for these.
        config.require("skrl", "memory")
        for section in (*map(config.section, ("agent", "memory", "trainer")), config.section("models", role)):
            section.require("skrl", "class")


class _Scaler:
    def __init__(self, saved: Weights[Any], settings: Config) -> None:
        settings.allow_only("epsilon|clip_threshold|size|device")
        saved.skip("current_count")
        self.mean: Array = saved["running_mean"].astype(np.float32)
        self._std = np.sqrt(saved["running_variance"].astype(np.float32))
        self._epsilon, self.limit = settings.number("epsilon", 1e-8), settings.limit("clip_threshold", 5.0)

    @classmethod
    def find(cls, tensors: Weights[Any], agent: Config, saved: str, setting: str) -> "_Scaler | None":
        is_named = bool(agent.choice(setting, ("", "RunningStandardScaler")))
        if agent and is_named != tensors.has_module(saved):
            raise agent.misfit(setting, f"no {saved}" if is_named else f"a {saved}")
        if not tensors.has_module(saved):
            return None
        return cls(tensors.under(saved), agent.section(f"{setting}_kwargs"))

    def forward(self, x: Value) -> Value:
        scaled = layers.standardize(x, self.mean, self._std + np.float32(self._epsilon))
        return scaled.clip(-self.limit, self.limit)

    def backward(self, x: Value) -> Value:
        return x.clip(-self.limit, self.limit) * self._std + self.mean


def _observation_scaler(
    run: Run, tensors: Weights[Any], agent: Config, policy: ContainerModel
) -> _Scaler | None:
    # 2.x takes a config's state_preprocessor for the observation's, unless the config has both.
    has_own = "observation_preprocessor" in agent.values
    setting = "observation_preprocessor" if has_own else "state_preprocessor"
    saved = "observation_preprocessor" if "observation_preprocessor" in run.saved else setting
    scaler = _Scaler.find(tensors, agent, saved, setting)
    if scaler is None and tensors.has_module("state_preprocessor"):
        # In skrl 2 a scaler of the state serves only a model that reads STATES.
        is_needed = "STATES" in str(run.config.get("models"))
        size = tensors["state_preprocessor.running_mean"].size
        if not is_needed and size and policy.width in (None, size) and not run.env.get("state_space"):
            run.notes.doubt(
                "statistics",
                "state_preprocessor is not built in, since to skrl 2 this config makes it the critic's. But "
                "no model reads a state, and skrl 1 would have scaled the observation with it.",
                "If skrl 1 trained this run, take observation_preprocessor out of the config.",
            )
    return scaler


def _head(run: Run, policy: ContainerModel, y: Value, is_skrl_1: bool, is_skrl_2: bool) -> Head:
    settings, has_std = policy.settings, "log_std_parameter" in policy.weights
    mixin = settings.choice("class", ("", *_MIXINS), any_case=True)
    if mixin and (mixin in _GAUSSIANS) != has_std:
        raise settings.misfit("class", "a log_std_parameter" if has_std else "no log_std_parameter")
    if policy.role == "q_network":
        return best(y)
    if not (mixin or has_std):
        raise OptionError("The files do not show whether the action is a choice or a number.", OWN_CONFIG)
    samples = run.options.sample
    if "categorical" in mixin:
        if samples and not settings.flag("unnormalized_log_prob", True):
            y = apply(ops.Log, y)
        sizes = spaces.action_sizes(run) if mixin.startswith("multi") else ()
        return best(y, sizes)._replace(has_logits=True)
    head = Head(y, Box())
    # A Gaussian's clip_actions clips only its samples, and skrl 1 ignores clip_mean_actions.
    clips = settings.flag("clip_mean_actions") and not is_skrl_1 if has_std else settings.flag("clip_actions")
    if clips and not _is_unbounded(run):
        low, high = run.bounds(y.size, "skrl clips this action to the bounds of the action space")
        head = Head(clip_to_bounds(y, low, high, run.notes), Box.between(low, high))
    if not has_std:
        return head
    log_std = constant(policy.weights["log_std_parameter"]).reshape(*y.shape)
    if settings.flag("clip_log_std", True):
        log_std = log_std.clip(settings.number("min_log_std", -20), settings.number("max_log_std", 2))
    mean = head.action
    if samples and settings.flag("clip_actions") and not _is_unbounded(run):
        low, high = run.bounds(y.size, "skrl clips a sample to the bounds of the action space")
        head = Head(clip_to_bounds(mean, low, high, run.notes), Box.between(low, high))
    head = head.with_output("mean", lambda: mean)
    # skrl 1 takes the square of this deviation for a multivariate Gaussian's.
    is_known = mixin != _GAUSSIANS[1] or is_skrl_2
    return head.with_output("log_std", lambda: log_std) if is_known else head


def _is_unbounded(run: Run) -> bool:
    """Whether the user says that the action space has no bounds, as most of Isaac Lab's have none."""
    is_open_below = np.array_equal(run.option("action_low"), -np.inf)
    return is_open_below and np.array_equal(run.option("action_high"), np.inf)
