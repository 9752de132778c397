"""The new API stack: RLlib's default RLModules, as their catalogs build them."""

import math
from typing import Any, NamedTuple

from rebuild.compose import activations, layers
from rebuild.containers.arrays import as_int
from rebuild.containers.records import Record, describe, expect
from rebuild.errors import Advice, CheckpointError, Remedy, UnsupportedError
from rebuild.graph.builder import Builder
from rebuild.graph.values import Value
from rebuild.options import Options
from rebuild.readers.common.heads import Head
from rebuild.readers.common.notes import Notes
from rebuild.readers.common.spaces import Box, Discrete
from rebuild.readers.rllib import actions, connectors, networks, spaces
from rebuild.readers.rllib.layout import MODULES, WHOLE, Checkpoint
from rebuild.readers.rllib.networks import RayWeights
from rebuild.readers.rllib.saved import (
    DESCRIBE,
    Config,
    ray_name,
    refuse,
    refuse_custom,
    refuse_early_stack,
    require_settings,
)

_FIRST_RELEASE = (2, 40)
_LAYER_NORM_EPSILON = 1e-3

# A model_config that was given as a dict holds only what the user set.
_DEFAULTS = {
    "fcnet_hiddens": [256, 256],
    "fcnet_activation": "tanh",
    "conv_activation": "relu",
    "head_fcnet_hiddens": [],
    "head_fcnet_activation": "relu",
}


class _Family(NamedTuple):
    encoders: tuple[str, ...]
    """Where the actor's encoder may be."""
    head: str
    catalogs: tuple[str, ...]
    recurrent: bool = True


_PPO = _Family(("encoder.actor_encoder", "encoder.encoder"), "pi", ("PPOCatalog", "MARWILCatalog"))
_SAC = _Family(("pi_encoder",), "pi", ("SACCatalog", "TQCCatalog"), recurrent=False)
_DQN = _Family(("encoder",), "af", ("DQNCatalog",))
_RAINBOW = _Family(("encoder",), "af", ("DQNRainbowCatalog",), recurrent=False)
_FAMILIES = {
    **{f"{era}{name}TorchRLModule": _PPO for era in ("", "Default") for name in ("PPO", "APPO")},
    **{f"{era}{name}TorchRLModule": _SAC for era in ("", "Default") for name in ("SAC", "CQL", "IQL", "TQC")},
    "DefaultDQNTorchRLModule": _DQN,
    "DQNRainbowTorchRLModule": _RAINBOW,
    "DefaultBCTorchRLModule": _Family(("_encoder",), "_pi_head", ("BCCatalog",)),
    "BCTorchRLModule": _Family(("encoder",), "pi", ("BCCatalog",)),
}

# Critics, target networks, and what only exploration needs.
_IRRELEVANT = (
    r"(vf|vf_encoder|encoder\.critic_encoder|(qf|_?target_|_old_)\w*)\."
    r"|\w+\.log_std(_clip_param_const)?$|.*\.(weight|bias)_(sigma|epsilon)$"
)


def build(
    checkpoint: Checkpoint, folder: str, builder: Builder, options: Options, notes: Notes
) -> tuple[str, Head]:
    """The name of the algorithm, and the action of the module in `folder`."""
    _check_surroundings(checkpoint, folder)
    cls, _, keywords = checkpoint.constructor(folder)
    family = _family(cls, keywords)
    saved = keywords["model_config"] or {}
    given = saved.attributes if isinstance(saved, Record) else expect(saved, dict, "model_config")
    config = _DEFAULTS | given
    if config.get("use_lstm") and not family.recurrent:
        refuse(f"use_lstm in {cls.name}", "that module does not pass its state on")
    space = spaces.action_leaf(spaces.from_record(keywords["action_space"], "the action space"))
    observation = spaces.from_record(keywords["observation_space"], "the observation space")
    route = connectors.read_route(checkpoint, observation, space, notes)

    weights = RayWeights(checkpoint.state(f"{folder}module_state"))
    x = _encode(builder, weights, family, config, route.observe(builder, notes))
    logits = _head(weights, family.head, config, x)
    if family.head == "af" and isinstance(space, Discrete):
        logits = _q_values(weights, config, x, logits.reshape(space.n, -1), family is _RAINBOW)
    # Only --act-as training squashes. The choice is asked for last, once nothing else is refused.
    trains_squashed = family is _SAC and isinstance(space, Box)
    squash = trains_squashed and options.act_as == "training"
    head = actions.choose(logits, space, notes, means_only=f"{family.head}.log_std" in weights, squash=squash)
    if family.head != "af" and not trains_squashed:
        free = weights.optional(f"{family.head}.log_std")
        limit = weights.optional(f"{family.head}.log_std_clip_param_const")
        head = actions.stochastic(head, logits, free, math.inf if limit is None else limit.item())
    weights.require_all_used(_IRRELEVANT)
    algorithm = ray_name(checkpoint.constructor("")[0], "algorithms")
    algorithm = algorithm or cls.name.removeprefix("Default").removesuffix("TorchRLModule")
    head = actions.scale(head, route.scaling, notes)
    if trains_squashed:
        notes.acts_as_in_training(
            options,
            f"On RLlib's new API stack, {algorithm} learns the tanh of its Gaussian, but with explore=False "
            "it applies no tanh to the mean, and so gives another action.",
        )
    return algorithm, head


def _check_surroundings(checkpoint: Checkpoint, folder: str) -> None:
    if checkpoint.release is not None and checkpoint.release < _FIRST_RELEASE:
        refuse_early_stack(f"Ray {checkpoint.ray_version}")
    if not folder.startswith(MODULES):
        raise CheckpointError(
            "This is an RLModule without the rest of its checkpoint, so the filters on its observations and "
            "the rescaling of its actions are unknown.",
            Advice(f"{WHOLE} Or describe the policy with --architecture FILE.", Remedy.DESCRIPTOR),
        )
    if not ray_name(container := checkpoint.constructor(MODULES)[0], "core"):
        refuse_custom(f"The MultiRLModule {describe(container)}")


def _family(cls: Any, keywords: Config) -> _Family:
    name = ray_name(cls, "algorithms")
    if not name:
        refuse_custom(f"The RLModule {describe(cls)}")
    if name not in _FAMILIES:
        refuse(f"The RLModule {name}")
    if "catalog_class" not in keywords:
        refuse_early_stack(f"a Ray that saves the settings of {name} as one RLModuleConfig")
    if ray_name(catalog := keywords["catalog_class"], "algorithms") not in _FAMILIES[name].catalogs:
        refuse_custom(f"The catalog_class {describe(catalog)}")
    return _FAMILIES[name]


def _encode(builder: Builder, weights: RayWeights, family: _Family, config: Config, x: Value) -> Value:
    # Whether PPO shares its encoder has no one default, so the weights must tell.
    prefix = next(filter(weights.has_module, family.encoders), family.encoders[0])
    net = f"{prefix}.tokenizer.net" if config.get("use_lstm") else f"{prefix}.net"
    if x.rank == 3:
        x = _cnn(weights, f"{net}.0.cnn", config, x)
    elif x.rank == 1:
        settings = ["fcnet_activation" for _ in config["fcnet_hiddens"]]
        if family is _RAINBOW and config.get("noisy"):
            settings[-1] = "head_fcnet_activation"  # A noisy encoder ends with the heads' activation.
        x = _mlp(weights, f"{net}.mlp", config, settings, x)[0]
    else:
        raise UnsupportedError(f"RLlib has no encoder for an observation of {x.type}.", DESCRIBE)
    return weights.lstm(builder, x, f"{prefix}.lstm") if config.get("use_lstm") else x


def _head(weights: RayWeights, head: str, config: Config, x: Value) -> Value:
    settings = ["head_fcnet_activation" for _ in config["head_fcnet_hiddens"] or ()]
    x, index = _mlp(weights, f"{head}.net.mlp", config, settings, x)
    return weights.dense(x, f"{head}.net.mlp.{index}")


def _mlp(weights: RayWeights, net: str, config: Config, settings: list[str], x: Value) -> tuple[Value, int]:
    """A layer for each activation's setting. Gives the result, and the next position in the Sequential."""
    index = 0
    for setting in settings:
        activation = networks.activation(config, setting)
        x = weights.dense(x, f"{net}.{index}")
        index += 1
        # Not every catalog heeds the setting for layer norm.
        if f"{net}.{index}.weight" in weights and (scale := weights[f"{net}.{index}.weight"]).ndim == 1:
            x = layers.layer_norm(x, scale, weights[f"{net}.{index}.bias"], _LAYER_NORM_EPSILON)
            index += 1
        x = activation(x)
        index += 0 if activation is activations.identity else 1
    return x, index


def _cnn(weights: RayWeights, net: str, config: Config, image: Value) -> Value:
    activation = networks.activation(config, "conv_activation")
    x, index = image.transpose(2, 0, 1), 0
    for _, _, stride, *padding in networks.conv_filters(config, image):
        same = padding in ([], ["same"])
        index += 1 if same else 0  # The padding is a layer of its own.
        x = activation(weights.conv(x, f"{net}.{index}", stride, same))
        index += 1 if activation is activations.identity else 2
    return x.transpose(1, 2, 0).flatten()


def _q_values(weights: RayWeights, config: Config, x: Value, advantages: Value, is_rainbow: bool) -> Value:
    """The value of each action, from advantages of [actions, atoms]."""
    require_settings(config, "model_config", "num_atoms", "dueling")
    if as_int(config["num_atoms"], "num_atoms") == 1:
        advantages = advantages.flatten()
        if not config["dueling"]:
            return advantages
        return advantages - advantages.mean(keepdims=True) + _head(weights, "vf", config, x)
    # The value is one number, which cancels in the softmax. So does later releases' centring on atoms.
    if config["dueling"] and is_rainbow:
        advantages = advantages - advantages.mean(0, keepdims=True)
    return networks.expected_values(advantages, config)
