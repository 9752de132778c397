"""The forward pass of each family of policies, chosen by the module and name of the policy's class."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rebuild.compose import activations, layers
from rebuild.compose.activations import Activation
from rebuild.containers.arrays import as_float
from rebuild.containers.records import Global, describe, expect
from rebuild.errors import TRUST_CODE, UnsupportedError
from rebuild.graph import ops
from rebuild.graph.builder import Builder
from rebuild.graph.values import Value, apply, constant, elementwise, where
from rebuild.readers.baselines import actions, training
from rebuild.readers.baselines.assembly import ForwardPass
from rebuild.readers.baselines.saved import Saved
from rebuild.readers.baselines.sb3.model import PolicyWeights
from rebuild.readers.baselines.vecnormalize import DictKey
from rebuild.readers.common import spaces
from rebuild.readers.common.heads import Head
from rebuild.readers.common.notes import Notes, refuse_custom
from rebuild.readers.common.observations import Observed

_MASKED_LOGIT = -1e8
_LOG_STD_BOUNDS = (-20.0, 2.0)
_SDE_EPSILON = 1e-6
_CRITIC_PARTS = (
    r"(value_net|mlp_extractor\.value_net|(vf|sde)_features_extractor|lstm_critic|critic)\.|log_std"
)
_OFF_POLICY_CRITICS = r"critic|features_extractor\."

Entries = dict[DictKey, Observed]


def _actor_critic(model: PolicyWeights, builder: Builder, entries: Entries, notes: Notes) -> Head:
    extractor = _extractor(model)
    features = model.features(entries, extractor, notes)
    memory = _lstm(model, builder, features, "lstm_actor", notes)
    shared = model.sequential(memory, "mlp_extractor.shared_net", activate_last=True)
    latent = model.sequential(shared, "mlp_extractor.policy_net", activate_last=True)
    out = model.linear(latent, "action_net")
    # From 1.7 `features_extractor` repeats the actor's.
    repeated = "" if extractor == "features_extractor" else r"|features_extractor\."
    model.require_all_used(_CRITIC_PARTS + repeated)

    def value() -> Value:
        x, is_shared = features, model.settings.get("share_features_extractor", True)
        if not is_shared and model.has_module("vf_features_extractor"):
            x = model.features(entries, "vf_features_extractor", notes)
        if (is_linear := model.has_module("critic")) or model.has_module("lstm_critic"):
            x = model.linear(x, "critic") if is_linear else _lstm(model, builder, x, "lstm_critic", notes)
            x = model.sequential(x, "mlp_extractor.shared_net", activate_last=True)
        elif x is features:
            x = shared
        return model.linear(model.sequential(x, "mlp_extractor.value_net", activate_last=True), "value_net")

    space = model.saved.action_space
    if not isinstance(space, spaces.Box):
        maskable = ".maskable." in model.policy_class.module
        action = discrete_action(out, space, builder if maskable else None, notes)
        return Head(action, extra_outputs={"scores": lambda: out, "value": value}, has_logits=True)

    def log_std() -> Value:
        result = _sde_log_std(model, latent, "log_std", out) if use_sde else constant(model["log_std"])
        return result.reshape(*space.shape)

    use_sde = bool(model.saved.get("use_sde"))
    if not model.settings.get("squash_output"):
        action = actions.clipped(out, space, notes)
    elif notes.acts_as == "training":
        notes.built_in += ["tanh squashing"] if use_sde else []
        action = training.action(activations.tanh(out) if use_sde else out, model.saved, notes)
    elif use_sde:
        action = actions.squashed(out, space, notes)
    else:
        action = actions.unscaled(out, space, notes)
    extra_outputs = {"mean": lambda: out.reshape(*space.shape), "log_std": log_std, "value": value}
    return Head(action, extra_outputs=extra_outputs)


def discrete_action(logits: Value, space: spaces.Leaf, masked: Builder | None, notes: Notes) -> Value:
    """The mode of a discrete distribution. With `masked`, the policy gains an action mask."""
    if masked:
        notes.built_in.append("the action mask")
        return actions.best(where(masked.action_mask(logits.shape), logits, _MASKED_LOGIT), space, notes)
    if isinstance(space, spaces.MultiBinary):
        notes.built_in.append("each bit set where its logit is positive")
        return elementwise(ops.Less, 0.0, logits.reshape(*space.shape)).cast("int64")
    return actions.best(logits, space, notes)


def _extractor(model: PolicyWeights) -> str:
    return "pi_features_extractor" if model.has_module("pi_features_extractor") else "features_extractor"


def _lstm(model: PolicyWeights, builder: Builder, x: Value, name: str, notes: Notes) -> Value:
    if ".recurrent." not in model.policy_class.module:
        return x
    settings = expect(model.settings.get("lstm_kwargs") or {}, dict, "lstm_kwargs")
    if odd := [key for key, value in settings.items() if value and key not in ("bias", "dropout", "device")]:
        raise UnsupportedError(f"The LSTM has the setting {describe(odd[0])}, which rebuild does not know.")
    notes.built_in.append("the LSTM, whose state the caller keeps, and zeroes when an episode starts")
    lstm, depth = model.under(name), 0
    while depth == 0 or f"weight_ih_l{depth}" in lstm:
        x = lstm.recurrent(builder, x, f"_l{depth}", is_lstm=True, has_bias="bias_ih_l0" in lstm)
        depth += 1
    return x


def _sde_log_std(model: PolicyWeights, latent: Value, name: str, mean: Value) -> Value:
    """Under gSDE the deviation of an action depends on the observation, through the last hidden layer."""
    if model.has_module(name.replace("log_std", "sde_features_extractor")):
        raise UnsupportedError("log_std cannot be given for a policy with sde_net_arch.", "Leave it out.")
    stored = model[name].astype(np.float64)
    std = np.exp(stored)
    if model.settings.get("use_expln"):
        std = np.where(stored > 0, np.log1p(np.maximum(stored, 0) + _SDE_EPSILON) + 1, std)
    variance = layers.linear(latent * latent, np.broadcast_to(std**2, (latent.size, mean.size)).T)
    return apply(ops.Log, variance + _SDE_EPSILON) * 0.5


def _sac(model: PolicyWeights, builder: Builder, entries: Entries, notes: Notes) -> Head:
    space = actions.box(model.saved.action_space)
    features = model.features(entries, "actor.features_extractor", notes)
    latent = model.sequential(features, "actor.latent_pi", activate_last=True)
    if "actor.mu.0.weight" in model:
        bound = as_float(model.settings.get("clip_mean", 2.0), "clip_mean")
        notes.built_in.append(f"gSDE's clipping of the mean to +-{bound:g}")
        mean = model.linear(latent, "actor.mu.0").clip(-bound, bound)
    else:
        mean = model.linear(latent, "actor.mu")
    model.require_all_used(rf"{_OFF_POLICY_CRITICS}|actor\.(log_std|sde_features_extractor\.)")

    def log_std() -> Value:
        if "actor.log_std" in model:
            return _sde_log_std(model, latent, "actor.log_std", mean).reshape(*space.shape)
        return model.linear(latent, "actor.log_std").clip(*_LOG_STD_BOUNDS).reshape(*space.shape)

    extra_outputs = {"mean": lambda: mean.reshape(*space.shape), "log_std": log_std}
    return Head(actions.squashed(mean, space, notes), extra_outputs=extra_outputs)


def _td3(model: PolicyWeights, builder: Builder, entries: Entries, notes: Notes) -> Head:
    out = model.sequential(model.features(entries, "actor.features_extractor", notes), "actor.mu", False)
    model.require_all_used(rf"{_OFF_POLICY_CRITICS}|actor_target\.")
    return Head(actions.squashed(out, actions.box(model.saved.action_space), notes))


def _dqn(model: PolicyWeights, builder: Builder, entries: Entries, notes: Notes) -> Head:
    space = model.saved.action_space
    net = "quantile_net" if ".qrdqn." in model.policy_class.module else "q_net"
    features = model.features(entries, f"{net}.features_extractor", notes)
    q_values = model.sequential(features, f"{net}.{net}", activate_last=False)
    model.require_all_used(rf"({net}_target|features_extractor)\.")
    if net == "quantile_net" and isinstance(space, spaces.Discrete):
        notes.built_in.append("the mean over quantiles")
        q_values = q_values.reshape(-1, space.n).mean(0)
    return Head(actions.best(q_values, space, notes), extra_outputs={"scores": lambda: q_values})


def _ars(model: PolicyWeights, builder: Builder, entries: Entries, notes: Notes) -> Head:
    x, space = model.features(entries, "features_extractor", notes), model.saved.action_space
    bare = "action_net.weight" in model
    out = model.linear(x, "action_net") if bare else model.sequential(x, "action_net", activate_last=False)
    model.require_all_used()
    if not isinstance(space, spaces.Box):
        return Head(actions.best(out, space, notes), extra_outputs={"scores": lambda: out})
    is_mlp = model.policy_class.name == "ARSPolicy"
    if model.settings.get("squash_output", is_mlp):
        return Head(actions.squashed(out, space, notes))
    if is_mlp and ars_always_squashes(model.saved.version):
        notes.specific.append("Before 1.7 ARS applied tanh even with squash_output off. The export does too.")
        notes.built_in.append("tanh")
        out = activations.tanh(out)
    return Head(actions.clipped(out, space, notes))


def ars_always_squashes(version: str) -> bool:
    release = re.match(r"(\d{1,4})\.(\d{1,4})", version)
    if release is None or re.match(r"1\.7\.0\D", version):
        raise UnsupportedError(
            "ARS applied tanh even with squash_output off until some time before 1.7.0, and the version "
            f"{version!r} does not tell whether this policy did.",
            "Load and save the model with a release that acts as you expect.",
        )
    return (int(release[1]), int(release[2])) < (1, 7)


class _Family(NamedTuple):
    algorithm: str
    classes: tuple[str, ...]
    forward: Callable[[PolicyWeights, Builder, Entries, Notes], Head]
    extractor: str = ""
    activation: Activation = activations.relu


def _on_policy(algorithm: str, prefix: str = "") -> _Family:
    names = ("ActorCriticPolicy", "ActorCriticCnnPolicy", "MultiInputActorCriticPolicy")
    return _Family(algorithm, tuple(prefix + name for name in names), _actor_critic, "", activations.tanh)


def _off_policy(algorithm: str, forward: Callable[..., Head], net: str = "actor") -> _Family:
    classes = (f"{algorithm.replace('-', '')}Policy", "CnnPolicy", "MultiInputPolicy")
    return _Family(algorithm, classes, forward, f"{net}.features_extractor")


_FAMILIES = {
    "stable_baselines3.common.policies": _on_policy("A2C"),
    "stable_baselines3.ppo.policies": _on_policy("A2C")._replace(classes=("PPOPolicy", "CnnPolicy")),
    "stable_baselines3.sac.policies": _off_policy("SAC", _sac),
    "stable_baselines3.td3.policies": _off_policy("TD3", _td3),
    "stable_baselines3.dqn.policies": _off_policy("DQN", _dqn, "q_net"),
    "sb3_contrib.common.maskable.policies": _on_policy("MaskablePPO", "Maskable"),
    "sb3_contrib.common.recurrent.policies": _on_policy("RecurrentPPO", "Recurrent"),
    "sb3_contrib.tqc.policies": _off_policy("TQC", _sac),
    "sb3_contrib.crossq.policies": _off_policy("CrossQ", _sac),
    "sb3_contrib.qrdqn.policies": _off_policy("QR-DQN", _dqn, "quantile_net"),
    "sb3_contrib.ars.policies": _Family("ARS", ("ARSPolicy", "ARSLinearPolicy"), _ars),
}


def read_network(saved: Saved) -> ForwardPass:
    cls = saved["policy_class"]
    family = _FAMILIES.get(cls.module) if isinstance(cls, Global) else None
    if family is None or cls.name not in family.classes:
        refuse_custom(f"The policy class {describe(cls)}")
    if patched := {"predict", "policy"} & set(saved.data):
        raise UnsupportedError(f"The model was saved with a `{min(patched)}` of its own.", TRUST_CODE)
    model, difference = PolicyWeights(saved, cls, family.activation), ""
    if family.forward is _actor_critic:
        is_squashed, is_recurrent = bool(model.settings.get("squash_output")), ".recurrent." in cls.module
        has_tanh = bool(saved.get("use_sde"))
        difference = training.actor_critic_difference(saved, is_squashed, has_tanh, is_recurrent)
    return ForwardPass(
        saved.algorithm(family.algorithm),
        lambda builder, entries, notes: family.forward(model, builder, entries, notes),
        model.convolved(family.extractor or _extractor(model)),
        library="sb3-contrib" if cls.module.startswith("sb3_contrib") or "cg_max_steps" in saved.data else "",
        difference=difference,
    )
