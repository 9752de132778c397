"""What `policy.save()` writes: the weights and most of the constructor's arguments, but not the class."""

from typing import Any

import numpy as np

from rebuild.containers import torch_files
from rebuild.containers.records import Global, Record, describe, expect
from rebuild.containers.source import Source
from rebuild.errors import CheckpointError, UnsupportedError
from rebuild.readers.baselines.saved import SavedPolicy
from rebuild.readers.common import spaces

_MODEL = "Give the zip that `model.save()` wrote, or load the policy and call rebuild.extract(policy)."
_NOT_SETTINGS = ("observation_space", "action_space", "lr_schedule", "features_dim", "features_extractor")
_HIDDEN = ("mlp_extractor.shared_net.", "mlp_extractor.policy_net.", "actor.latent_pi.")
_WITH_HEAD = ("actor.mu.", "q_net.q_net.", "quantile_net.quantile_net.", "action_net.")
"""Where a policy with no separate head keeps its layers."""

# The first row whose tensor and setting are both there names the class. The last four are parts of a policy.
_CLASSES = (
    ("lstm_actor.", "", "sb3_contrib.common.recurrent", "RecurrentActorCriticPolicy"),
    ("value_net.", "use_sde", "stable_baselines3.common", "ActorCriticPolicy"),
    ("value_net.", "", "sb3_contrib.common.maskable", "MaskableActorCriticPolicy"),
    ("actor_target.", "", "stable_baselines3.td3", "TD3Policy"),
    ("critic_target.", "n_quantiles", "sb3_contrib.tqc", "TQCPolicy"),
    ("critic_target.", "", "stable_baselines3.sac", "SACPolicy"),
    ("actor.", "batch_norm", "sb3_contrib.crossq", "CrossQPolicy"),
    ("q_net_target.", "", "stable_baselines3.dqn", "DQNPolicy"),
    ("quantile_net_target.", "", "sb3_contrib.qrdqn", "QRDQNPolicy"),
    ("action_net.0.", "", "sb3_contrib.ars", "ARSPolicy"),
    ("mu.", "use_sde", "stable_baselines3.sac", "Actor"),
    ("mu.", "", "stable_baselines3.td3", "Actor"),
    ("q_net.0.", "", "stable_baselines3.dqn", "QNetwork"),
    ("quantile_net.0.", "", "sb3_contrib.qrdqn", "QuantileNetwork"),
)
_PARTS = {
    "stable_baselines3.sac.policies.Actor": ("SACPolicy", "actor."),
    "stable_baselines3.td3.policies.Actor": ("TD3Policy", "actor."),
    "stable_baselines3.dqn.policies.QNetwork": ("DQNPolicy", "q_net."),
    "sb3_contrib.qrdqn.policies.QuantileNetwork": ("QRDQNPolicy", "quantile_net."),
}
"""For each class that is a part of a policy: that policy's class, and the part's prefix in it."""


def read_policy_file(source: Source) -> "PolicyFile | None":
    """The saved policy, or None for any other file. Its first key is `state_dict`, unlike a module's."""
    match source.tree if b"state_dict" in source.pickle_head else None:
        case {"state_dict": dict(weights), "data": {"observation_space": _, "action_space": _} as arguments}:
            return PolicyFile(str(source.path), weights, dict(arguments))
    return None


class PolicyFile(SavedPolicy):
    records_class = False

    def __init__(self, label: str, weights: dict[str, Any], arguments: dict[str, Any]) -> None:
        self.stock_class = _stock_class(label, weights, arguments)
        policy, prefix = _PARTS.get(str(self.stock_class), (self.stock_class.name, ""))
        self.weights = {prefix + name: tensor for name, tensor in weights.items()}
        self.implied = self._implied_arguments()
        """Arguments that the file leaves out, and that its tensors show."""

        settings = {name: value for name, value in arguments.items() if name not in _NOT_SETTINGS}
        if "features_extractor" in arguments:
            extractor = expect(arguments["features_extractor"], Record, "the features extractor")
            settings["features_extractor_class"] = extractor.callee
        data = {name: arguments.get(name) for name in ("observation_space", "action_space", "use_sde")}
        data["policy_class"] = Global(self.stock_class.module, policy)
        super().__init__(label, data | {"policy_kwargs": settings | self.implied})
        self._check(settings)

    def _check(self, settings: dict[str, Any]) -> None:
        name = self.stock_class.name
        missing = ""
        if name == "ARSPolicy" and isinstance(self.action_space, spaces.Box):
            missing = "whether an ARS policy squashes its actions or clips them"
        if any(key.endswith(".ra_mean") for key in self.weights) and "batch_norm_eps" not in settings:
            missing = "the epsilon of a CrossQ actor's batch normalisation"
        if missing:
            raise UnsupportedError(
                f"{self.label} is from `policy.save()`, which does not record {missing}.", _MODEL
            )
        # A subclass that builds its own layers still saves the stock settings, activation_fn among them.
        if (widths := self._hidden_widths()) != _actor_widths(settings.get("net_arch")):
            raise UnsupportedError(
                f"{self.label} has hidden layers of {describe(widths)} and the net_arch "
                f"{describe(settings.get('net_arch'))}, so it is not a stock {name}. `policy.save()` does "
                "not record which class it is.",
                _MODEL,
            )

    def _hidden_widths(self) -> list[int]:
        is_apart = self._has("value_net.") or self._has("actor.log_std")
        names = [name for name in self.weights if name.startswith(_HIDDEN if is_apart else _WITH_HEAD)]
        widths = [tensor.shape[0] for tensor in map(self._tensor, names) if len(tensor.shape) == 2]
        return widths if is_apart else widths[:-1]

    def _implied_arguments(self) -> dict[str, Any]:
        implied: dict[str, Any] = {}
        critics = [name for name in self.weights if name.startswith("vf_features_extractor.")]
        pairs = ((self._tensor(name), self._tensor(f"pi{name[2:]}")) for name in critics)
        if not all(np.array_equal(critic.read(), actor.read()) for critic, actor in pairs):
            implied["share_features_extractor"] = False
        if self._has("lstm_actor."):
            implied |= {
                "lstm_hidden_size": self._tensor("lstm_actor.weight_hh_l0").shape[-1],
                "n_lstm_layers": sum(name.startswith("lstm_actor.weight_hh_") for name in self.weights),
                "lstm_kwargs": {"bias": self._has("lstm_actor.bias_")},
                "enable_critic_lstm": self._has("lstm_critic."),
                "shared_lstm": not (self._has("lstm_critic.") or self._has("critic.")),
            }
        if self.stock_class.name == "ARSPolicy":
            implied["with_bias"] = self._has("action_net.0.bias")
        return implied

    def _has(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.weights)

    def _tensor(self, name: str) -> torch_files.SavedTensor:
        return expect(torch_files.as_tensor(self.weights.get(name)), torch_files.SavedTensor, name)


def _stock_class(label: str, weights: dict[str, Any], arguments: dict[str, Any]) -> Global:
    for tensor, setting, package, name in _CLASSES:
        if any(key.startswith(tensor) for key in weights) and (not setting or setting in arguments):
            return Global(f"{package}.policies", name)
    held = "no actor that rebuild knows" if weights else "no weights, as happens with SBX"
    raise CheckpointError(f"{label} is from `policy.save()`, and holds {held}.", _MODEL)


def _actor_widths(net_arch: Any) -> list[Any]:
    """The actor's hidden widths. Before 1.8 a list could start with shared layers, and end in the dict."""
    parts = net_arch if isinstance(net_arch, list | tuple) else [net_arch]
    return [width for part in parts for width in (part.get("pi", []) if isinstance(part, dict) else [part])]
