"""Brax's policy networks and their heads."""

from collections.abc import Callable

import numpy as np

from rebuild.bundle import Bundle, Provenance
from rebuild.compose import activations, layers
from rebuild.containers.arrays import as_array, as_float
from rebuild.errors import GraphError, OptionError, UnsupportedError, listed
from rebuild.graph import ops, ports
from rebuild.graph.builder import Builder
from rebuild.graph.values import Value, apply, concat, constant
from rebuild.options import Options
from rebuild.readers.brax import vision
from rebuild.readers.brax.config import (
    Choices,
    Config,
    NetworkKind,
    choose,
    compare_with_own_config,
    read_config,
)
from rebuild.readers.brax.saved import DESCRIBE, Saved
from rebuild.readers.common import flax, jax_activations
from rebuild.readers.common.flax import Scope
from rebuild.readers.common.heads import Head
from rebuild.readers.common.infinite_variance import zero_infinite_variance
from rebuild.readers.common.notes import Notes

_LEAST_STD = 0.001
_CONSTANT_STD = 1e-4


class PolicyLayers:
    """The saved layers of a policy, by part. They show which of Brax's networks it is."""

    def __init__(self, saved: Saved) -> None:
        self.matrix = None
        if (variables := flax.branches(saved.policy)) is None:
            self.matrix = as_array(saved.policy, "the policy")
        elif set(variables) != {"params"}:
            raise UnsupportedError(
                f"The policy has {listed(variables)}, where Brax has only params.", DESCRIBE
            )
        params = variables["params"] if variables else {}
        self.top = Scope.read(params, {}, "params", "a stock Brax network", DESCRIBE)
        self.has_normal_head = self.top.has("Dense") and (self.top.has("MLP") or self.top.has("VisionMLP"))
        self.trunk = self.top.child("VisionMLP") if self.top.has("VisionMLP") else self.top
        self.has_images = self.trunk.has("CNN")
        self.mlp = self.trunk.child("MLP") if self.has_images or self.has_normal_head else self.trunk
        self.has_layer_norm = self.mlp.has("LayerNorm")
        self.shapes = [] if self.matrix is None else [self.matrix.shape]
        """The shape of each kernel in the MLP."""
        while (name := f"hidden_{len(self.shapes)}.kernel") in self.mlp.params:
            self.shapes.append(self.mlp.params[name].shape)
        if not self.shapes or any(len(shape) != 2 for shape in self.shapes):
            raise UnsupportedError(
                f"The policy's layers are not Brax's: {listed(self.top.params.names(), 6)}.", DESCRIBE
            )
        widths = [width for _, width in self.shapes]
        self.hidden_sizes = widths if self.has_normal_head else widths[:-1]
        width = None if self.has_images else self.shapes[0][0]
        self.kind = NetworkKind(bool(self.hidden_sizes), self.has_normal_head, width)


def read_policy(saved: Saved, options: Options) -> Bundle:
    builder, notes = Builder(), Notes()
    network, config = PolicyLayers(saved), read_config(saved, options)
    _confirm(config, network, saved)
    if network.has_images:
        vision.require_settings(config)
    elif options.obs_shape:
        raise OptionError("--obs-shape applies only to the images of a vision network.", "Leave it out.")
    options.check_channels_last(network.has_images)
    choices = choose(saved, config, network.kind, options)
    if options.config is not None:
        compare_with_own_config(saved, config, choices, notes)
    parts = vision.features(builder, network.trunk, config, options, notes) if network.has_images else []
    if choices.key or not network.has_images:
        parts.append(_observe(builder, saved, choices, network.has_images, notes))
    algorithm = config.algorithm or ("PPO" if saved.has_critic else "policy")
    if network.matrix is not None:
        algorithm, head = "ARS", Head(layers.linear(concat(parts), network.matrix.T), ports.Box())
    elif network.has_normal_head:
        head = _normal(_mlp(network, concat(parts), choices), network.top, config, choices, notes)
    else:
        latent = _mlp(network, concat(parts), choices)
        head = _tanh_normal(latent, network, algorithm != "policy", options, notes)
    config.confirm("action_size", head.action.size)
    graph = head.finish(builder, options, "This Brax policy")
    network.top.params.require_all_used()
    notes.not_seen = _not_seen(network, choices, algorithm)
    return notes.bundle(zero_infinite_variance(graph, notes), Provenance("Brax", algorithm))


def _not_seen(network: PolicyLayers, choices: Choices, algorithm: str) -> str:
    environment = "the environment's order and scaling of sensors and actions"
    if choices.is_default_activation:
        return f"{environment}, or an activation other than {choices.activation}"
    if algorithm == "policy" and not network.has_normal_head:
        return f"{environment}, or behaviour cloning, which has no tanh"
    return environment


def _confirm(config: Config, network: PolicyLayers, saved: Saved) -> None:
    if config.label and network.matrix is not None:
        config.misfit("a network", config.algorithm or "an MLP", "the one matrix of ARS")
    for name in ("policy_hidden_layer_sizes", "hidden_layer_sizes"):
        config.confirm(name, network.hidden_sizes)
    config.confirm("distribution_type", "normal" if network.has_normal_head else "tanh_normal")
    config.confirm("policy_network_layer_norm", network.has_layer_norm)
    if "normalise_channels" in config.arguments and not network.has_images:
        config.misfit("a network", "vision", "no CNN")
    for key, mean in saved.moment("mean").items():
        if (shape := config.shape(key)) is not None and shape[-1:] != mean.shape[-1:]:
            config.misfit(f"the size of {key or 'the observation'}", list(shape), list(mean.shape))


def _observe(builder: Builder, saved: Saved, choices: Choices, is_entry: bool, notes: Notes) -> Value:
    key = choices.key
    mean, std = saved.moment("mean")[key], saved.moment("std")[key]
    x = builder.observation("float32", mean.shape, ports.Box(), key=key if is_entry else None)
    if key and not is_entry:
        notes.built_in.append(f"obs is the entry {key!r} of the observation")
    if not choices.normalizes:
        return x
    if std.shape != mean.shape or not std.min() > 0:
        raise GraphError("the observation's deviations are not all positive numbers, one for each mean")
    notes.built_in.append("observation normalisation")
    if constants := [f"{i} (always {mean[i]:g})" for i in np.flatnonzero(std < _CONSTANT_STD)]:
        note = (
            f"These elements of the observation hardly varied in training: {listed(constants, 40)}. With a "
            f"deviation as low as {std.min():.0e}, a real sensor there would saturate the policy. Feed it "
            "those very values."
        )
        notes.specific.insert(0, note)
    # Not folded into the first layer, where such a deviation would cost float32 most of its digits.
    return layers.standardize(x, mean, std)


def _mlp(network: PolicyLayers, x: Value, choices: Choices) -> Value:
    activation = jax_activations.by_name(choices.activation)
    for _ in network.hidden_sizes:
        x = activation(network.mlp.dense(x, "hidden"))
        x = network.mlp.layer_norm(x) if network.has_layer_norm else x
    return x


def _tanh_normal(x: Value, network: PolicyLayers, is_known: bool, options: Options, notes: Notes) -> Head:
    """Brax's default head, the tanh of a mean. `is_known` says that the algorithm is PPO or SAC."""
    mean, spread = network.mlp.dense(x, "hidden").chunk(2)
    notes.built_in.append("the tanh of the mean")

    def log_std() -> Value:
        if not is_known and network.has_layer_norm:
            problem = "log_std depends on the algorithm, and this network may be APG's, which scales it."
            raise OptionError(problem, "For SAC, give the run's sac_network_config.json with --config.")
        if not is_known:
            notes.specific.append("log_std is that of PPO, SAC and ES. APG's deviation is a tenth of it.")
        return apply(ops.Log, activations.softplus(spread) + _LEAST_STD)

    return Head(activations.tanh(mean), ports.Box(-1, 1), {"mean": lambda: mean, "log_std": log_std})


def _normal(x: Value, top: Scope, config: Config, choices: Choices, notes: Notes) -> Head:
    mean, space = top.dense(x), ports.Box()
    notes.built_in.append("the mean of the distribution")
    if choices.mean_clip is not None:
        clip = as_float(choices.mean_clip, "mean_clip_scale")
        mean, space = activations.softsign(mean) * clip, ports.Box(-abs(clip), abs(clip))
        notes.built_in.append(f"a soft clip to +-{clip:g}")
    return Head(mean, space, {"mean": lambda: mean, "log_std": _log_std(x, top, config)})


def _log_std(x: Value, top: Scope, config: Config) -> Callable[[], Value]:
    config.confirm("state_dependent_std", top.has("Dense"))
    if top.has("Dense"):
        spread, kind = top.dense(x), config.arguments.get("noise_std_type")
    else:
        kind = "log" if "std_logparam.log_value" in top.params else "scalar"
        spread = constant(top.params["std_logparam.log_value" if kind == "log" else "std_param.value"], "std")
        config.confirm("noise_std_type", kind)

    def log_std() -> Value:
        if kind not in ("log", "scalar"):
            raise OptionError("log_std depends on noise_std_type.", "Give the run's config with --config.")
        if kind == "scalar" and spread.array is not None and not spread.array.min() > 0:
            raise OptionError(
                "Training left a deviation at or below zero.", "Leave log_std out of --outputs."
            )
        return spread if kind == "log" else apply(ops.Log, spread)

    return log_std
