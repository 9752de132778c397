"""rl_games 1.1 to 1.6. The action is that of its deterministic player, inside the wrapper's clamps."""

import math
from typing import Any

import numpy as np

from rebuild.bundle import Bundle
from rebuild.compose import activations as act
from rebuild.compose import layers
from rebuild.compose.activations import Activation
from rebuild.containers.arrays import checked_shape
from rebuild.errors import CheckpointError, OptionError, UnsupportedError
from rebuild.graph import ops
from rebuild.graph.ports import Array, Box
from rebuild.graph.values import Value, apply, concat, constant
from rebuild.readers.common.heads import Head, best
from rebuild.readers.common.observations import Observation
from rebuild.readers.common.weights import Weights
from rebuild.readers.robots import clips, networks, terms
from rebuild.readers.robots.config import DESCRIBE, OWN_CONFIG, Config
from rebuild.readers.robots.run import Run

CONFIG_KEYS = ("params",)

_ACTIVATIONS: dict[str, Activation] = {
    "relu": act.relu, "tanh": act.tanh, "sigmoid": act.sigmoid, "elu": act.elu, "selu": act.selu,
    "swish": act.silu, "gelu": act.gelu, "softplus": act.softplus, "none": act.identity,
}  # fmt: skip
_MODELS = {
    "continuous_a2c_logstd": "mu", "continuous_a2c": "mu", "discrete_a2c": "logits",
    "multi_discrete_a2c": "logits.0", "soft_actor_critic": "trunk.0",
}  # fmt: skip
"""For each of rl_games' models, a layer that only its kind has."""
_SETTINGS = {
    "mlp": "units|activation|initializer|regularizer|norm_only_first_layer",
    "cnn": "type|activation|initializer|regularizer|convs|permute_input",
    "rnn": "name|units|layers|layer_norm|before_mlp|concat_input|concat_output",
}
_FOR_TRAINING = (
    r".*optimizer.*|scaler|env_state|last_mean_rewards|assymetric_vf_.*|central_val_stats|critic(_target)?"
)
_NOT_THE_ACTORS = (
    r"(model\.)?(reward|value|advantage)_mean_std\.|"
    r"model\.a2c_network\.(critic_|c_rnn\.|c_layer_norm\.|value\.|sigma\b)"
)
_STOCK = (
    r"(model\.)?running_mean_std\.(running_mean|running_var|count)$|actor\.trunk\.\d|"
    r"model\.a2c_network\.(actor_(cnn|mlp)\.\d|(a_)?(rnn|layer_norm)\.|(mu|logits)\.)"
)
_CLIP = 5.0
_TRAINING_NEEDS = (
    "name", "num_actors", "normalize_advantage", "gamma", "tau", "learning_rate", "grad_norm", "entropy_coef",
    "e_clip", "mini_epochs", "critic_coef", "clip_value",
)  # fmt: skip
"""The keys of `config` that PPO's training reads with no default, and its player does not."""


def read(run: Run) -> Bundle:
    tensors, params = run.tensors(_FOR_TRAINING), run.config.section("params")
    is_sac = tensors.has_module("actor")
    own, network = tensors.under("actor" if is_sac else "model.a2c_network"), params.section("network")
    if run.config:
        _require_whole(params, own, is_sac)
        _check_config(params, own, is_sac)
    # A fork is named here, before its sizes can fail to fit.
    tensors.require_all_used(f"{_NOT_THE_ACTORS}|{_STOCK}")
    if not run.config:
        if _rnn(own, "a") or own.has_module("actor_cnn"):
            raise OptionError("The checkpoint does not record how its CNN or RNN is wired.", OWN_CONFIG)
        player = "no normaliser but a saved one" if is_sac else "no mu_activation, clip_actions on"
        run.assume(f"a stock model, {player}, and no wrapper that clips the observation or the action")

    action_limit, observation_limit, space_limit = _wrapper_limits(run, params)
    statistics = _statistics(tensors, "running_mean_std", "running_mean_std")
    if is_sac and not statistics and params.section("config").flag("normalize_input"):
        problem = "Training normalised observations, but this release's SAC did not save the statistics."
        raise CheckpointError(problem, "Train with rl_games 1.6.5 or later, which saves them.")
    params.section("config").confirm("normalize_input", statistics is not None)
    x = run.clip_observation(_declare(run, own, network, statistics), observation_limit)
    if statistics:
        run.notes.built_in.append(f"the observation's normalisation, clipped at {_CLIP:g}")
        x = layers.standardize(x, *statistics).clip(-_CLIP, _CLIP)

    if is_sac:
        head = _sac_head(run, own.under("trunk"), network, x, space_limit)
    else:
        latent = _latent(run, own, network, x, "actor")
        if "mu.weight" in own:
            head = _gaussian_head(run, own, params, latent, space_limit)
        else:
            head = _discrete_head(own, latent)
        if run.config and not params.section("config", "central_value_config"):
            head = head.with_output("value", lambda: _value(run, tensors, network, x, latent))
    tensors.require_all_used(_NOT_THE_ACTORS)
    head = run.clip_action(head, action_limit)
    groups = params.section("env", "obs_groups").items("obs")
    not_seen = "whether images were uint8" if x.rank > 1 else ""
    return run.finish(head, "SAC" if is_sac else "PPO", groups, not_seen)


def _require_whole(params: Config, own: Weights[Any], is_sac: bool) -> None:
    """Refuse a config from which rl_games could not make its player."""
    params.require("rl_games", "algo", "model", "network", "config")
    for name in ("algo", "model", "network"):
        params.section(name).require("rl_games", "name")
    network, config = params.section("network"), params.section("config")
    config.require("rl_games", "env_name", "reward_shaper", *([] if is_sac else ["normalize_input"]))
    network.require("rl_games", "mlp")
    network.section("mlp").require("rl_games", "units", "activation")
    if "mu.weight" in own:
        network.section("space", "continuous").require("rl_games", "mu_activation")
    if rnn := network.section("rnn"):
        rnn.require("rl_games", "name", "units", "layers")
    if cnn := network.section("cnn"):
        cnn.require("rl_games", "type", "activation", "convs")
        for conv in cnn.sections("convs"):
            conv.require("rl_games", "filters", "kernel_size", "strides", "padding")


def _check_config(params: Config, own: Weights[Any], is_sac: bool) -> None:
    network, model = params.section("network"), params.section("model")
    network.choice("name", ("actor_critic", "soft_actor_critic"))
    params.section("algo").choice("name", ("a2c_continuous", "a2c_discrete", "sac"))
    if f"{_MODELS[model.choice('name', _MODELS)]}.weight" not in own:
        raise model.misfit("name", "the tensors of another model")
    if network.get("inputs") or network.get("dict_inputs"):
        raise UnsupportedError("rebuild does not read rl_games' networks for Dict observations.", DESCRIBE)
    network.allow_only(
        "name|separate|space|mlp|cnn|rnn|normalization|value_activation|value_shape|log_std_bounds"
    )
    for name, known in _SETTINGS.items():
        network.section(name).allow_only(known)
    if not is_sac:
        network.section("space", "continuous").allow_only("mu_activation|mu_init|.*sigma.*")
    for name, is_there in (("cnn", own.has_module("actor_cnn")), ("rnn", bool(_rnn(own, "a")))):
        if bool(network.section(name)) != is_there:
            raise network.misfit(name, "one" if is_there else "none")
    if params.section("config").flag("use_action_masks"):
        raise UnsupportedError(
            "The policy takes action masks, which rebuild does not read from rl_games.", DESCRIBE
        )


def _wrapper_limits(run: Run, params: Config) -> tuple[float, float, float]:
    """The limits of the action, the observation and the player's action space. Infinite for none."""
    whole = run.files.whole_config
    whole = Config(whole if isinstance(whole, dict) else {}, run.config.file)
    if whole.get("train") and (env := whole.section("task", "env")):  # IsaacGymEnvs.
        return env.limit("clipActions"), env.limit("clipObservations"), 1.0
    if not (env := params.section("env")) and run.config:  # Isaac Lab's section.
        _doubt_lost_wrapper(run, params, whole)
    clips.doubt_unapplied(env, clips.KNOWN.values(), run.notes)
    return env.limit("clip_actions"), env.limit("clip_observations"), env.limit("clip_actions")


def _doubt_lost_wrapper(run: Run, params: Config, whole: Config) -> None:
    """Doubt a config with no wrapper, as in plain rl_games, if the files show that this run had one."""
    beside = run.files.side_file("config.yaml") if run.options.config else None
    if terms.at(beside, "task", "env") and terms.at(beside, "train"):
        sign, advice = "the run's config.yaml has them", "Leave out --config."
    elif whole.get("train") or str(params.values.get("seed")).startswith("${"):
        sign = "it is part of a Hydra config, whose task sets them"
        advice = "Give the run's whole config.yaml with --config FILE."
    elif run.files.has_env and "env" not in params.values:
        sign, advice = "env.yaml shows a run of Isaac Lab, which sets them in params.env", OWN_CONFIG
    else:
        return
    seen = f"{whole.file} has no clips of the observation and the action, but {sign}. The export lacks them."
    run.notes.doubt("wrappers", seen, advice)


def _statistics(tensors: Weights[Any], inside: str, apart: str) -> tuple[Array, Array] | None:
    """A normaliser's mean and deviation. A copy saved apart from the model is loaded last, and so counts."""
    found = None
    for saved in (tensors.under(f"model.{inside}"), tensors.under(apart)):
        if saved.names():
            saved.skip("count")
            mean, variance = (saved[name].astype(np.float32) for name in ("running_mean", "running_var"))
            found = mean, np.sqrt(variance + np.float32(1e-5))
    return found


def _declare(run: Run, own: Weights[Any], network: Config, statistics: tuple[Array, Array] | None) -> Value:
    if not (cnn := network.section("cnn")):
        return run.builder.observation("float32", (_width(own, network.section("rnn")),), Box())
    is_last = cnn.flag("permute_input", True)
    if statistics:
        shape = statistics[0].shape
    elif isinstance(recorded := run.env.get("observation_space"), list):
        shape = checked_shape(tuple(recorded))
    else:
        shape = run.obs_shape("HEIGHT,WIDTH,CHANNELS" if is_last else "CHANNELS,HEIGHT,WIDTH")
    image = Observation(shape, space=Box(), layout="hwc" if is_last else "chw")
    return image.declare(run.builder, None, run.notes, run.options.channels_last)


def _width(own: Weights[Any], settings: Config) -> int:
    """The width of a vector observation, by the first layer."""
    if (rnn := _rnn(own, "a")) and (settings.flag("before_mlp") or not own.has_module("actor_mlp")):
        is_doubled = settings.flag("concat_input") and not settings.flag("before_mlp")
        return int(rnn["weight_ih_l0"].shape[-1]) // (2 if is_doubled else 1)
    first = next((name for name in ("actor_mlp.0", *_MODELS.values()) if f"{name}.weight" in own), "mu")
    return int(own[f"{first}.weight"].shape[-1])


def _rnn(own: Weights[Any], letter: str) -> Weights[Any] | None:
    """The RNN's weights of the actor, `a`, or of the critic, `c`. 1.1 has one level less."""
    places = (own.under(name) for name in (f"{letter}_rnn.rnn", f"{letter}_rnn", "rnn.rnn", "rnn"))
    return next((place for place in places if "weight_hh_l0" in place), None)


def _named_activation(settings: Config, name: str, default: str = "") -> Activation:
    return _ACTIVATIONS[settings.choice(name, _ACTIVATIONS, default, any_case=True)]


def _mlp(run: Run, weights: Weights[Any], network: Config, x: Value, has_last: bool = False) -> Value:
    hidden = networks.widths(weights)[: -1 if has_last else None]
    network.section("mlp").confirm("units", hidden)
    activation = _ACTIVATIONS[run.activation(network.section("mlp"), _ACTIVATIONS)]
    return networks.mlp(weights, x, activation, len(hidden))


def _latent(run: Run, own: Weights[Any], network: Config, x: Value, role: str) -> Value:
    features = _cnn(own.under(f"{role}_cnn"), network.section("cnn"), x) if x.rank > 1 else x
    mlp, settings = own.under(f"{role}_mlp"), network.section("rnn")
    if (rnn := _rnn(own, role[0])) is None:
        return _mlp(run, mlp, network, features)
    for name, found in zip(("name", "units", "layers"), networks.rnn_layout(rnn), strict=True):
        settings.confirm(name, found)
    x = features
    if not settings.flag("before_mlp"):
        x = _mlp(run, mlp, network, x)
        x = concat([x, features]) if settings.flag("concat_input") else x
    x = networks.rnn(rnn, run.builder, x)
    if settings.flag("layer_norm"):
        name = "layer_norm" if own.has_module("rnn") else f"{role[0]}_layer_norm"
        x = networks.norm("LayerNorm", own.under(name), x)
    x = concat([x, features]) if settings.flag("concat_output") else x
    return _mlp(run, mlp, network, x) if settings.flag("before_mlp") else x


def _cnn(weights: Weights[Any], settings: Config, x: Value) -> Value:
    settings.choice("type", ("conv2d", "conv2d_flatten"))
    if stray := [name for name in weights.names() if name.endswith("weight") and weights[name].ndim != 4]:
        problem = (
            f"The CNN has a normalization layer, {weights.prefix}{stray[0]}, which rebuild does not read."
        )
        raise UnsupportedError(problem, DESCRIBE)
    x = x.transpose(2, 0, 1) if settings.flag("permute_input", True) else x
    for index, conv in enumerate(settings.sections("convs")):
        conv.allow_only("filters|kernel_size|strides|padding")
        x = _named_activation(settings, "activation")(
            networks.conv(weights.under(str(2 * index)), x, conv, "filters", "strides", has_bias=True)
        )
    return x.flatten()


def _discrete_head(own: Weights[Any], latent: Value) -> Head:
    if "logits.weight" in own:
        return best(own.linear(latent, "logits", has_bias=True))._replace(has_logits=True)
    count = sum(name.endswith("weight") for name in own.under("logits").names())
    parts = [own.linear(latent, f"logits.{index}", has_bias=True) for index in range(count)]
    return best(concat(parts), [part.size for part in parts])._replace(has_logits=True)


def _action_bounds(run: Run, size: int, limit: float, use: str) -> tuple[Array, Array]:
    if limit < math.inf:
        return np.full(size, -limit, np.float32), np.full(size, limit, np.float32)
    return run.bounds(size, f"rl_games {use} the action to the bounds of the action space")


def _gaussian_head(run: Run, own: Weights[Any], params: Config, latent: Value, limit: float) -> Head:
    settings = params.section("network", "space", "continuous")
    mean = _named_activation(settings, "mu_activation", "none")(own.linear(latent, "mu", has_bias=True))

    def log_std() -> Value:
        settings.allow_only("(mu|sigma)_(activation|init)|fixed_sigma")
        raw = constant(own["sigma"]) if "sigma" in own else own.linear(latent, "sigma", has_bias=True)
        sigma = _named_activation(settings, "sigma_activation", "none")(raw)
        return sigma if params.section("model").text("name").endswith("logstd") else apply(ops.Log, sigma)

    head = Head(mean, Box(), {"mean": lambda: mean} | ({"log_std": log_std} if params else {}))
    config = params.section("config")
    if config and "clip_actions" not in config.values:
        _doubt_truncated(run, config)
    if not config.flag("clip_actions", True):
        return head
    low, high = _action_bounds(run, mean.size, limit, "scales")
    run.notes.built_in.append("clipping to -1 and 1, and scaling to the action bounds")
    action = mean.clip(-1, 1)
    if (low != -1).any() or (high != 1).any():
        action = action * ((high - low) / 2) + (high + low) / 2
    return Head(action, Box.between(low, high), head.extra_outputs)


def _doubt_truncated(run: Run, config: Config) -> None:
    """`clip_actions` may stand anywhere in `config`, so its default holds only if the section is whole."""
    # Isaac Lab adds these at the end, and then writes agent.yaml.
    added = ["train_dir", "full_experiment_name"] if run.files.has_env and run.options.config is None else []
    if missing := [name for name in (*_TRAINING_NEEDS, *added) if name not in config.values]:
        run.notes.doubt(
            "config",
            f"{config.place(missing[0])} is missing, though training had it, so the file may be cut short. "
            "If it lost `clip_actions: false`, the export clips and scales wrongly.",
            OWN_CONFIG,
        )


def _scales_sac(run: Run) -> bool:
    """Whether the tanh is to be scaled to bounds other than -1 and 1, and not only clipped to them."""
    # Only 1.6.5 and later save a normaliser, and only releases before 1.6.1 count `steps`.
    is_new = "running_mean_std" in run.saved
    if "steps" in run.saved and not is_new:
        return False
    difference = (
        "rl_games 1.6.5 scales SAC's tanh to the action bounds in training, but its player only clips it."
    )
    if not is_new:
        difference += " Up to 1.6.1, training clipped it too: for such a run, choose inference."
    if not run.notes.acts_as_in_training(run.options, difference):
        return False
    groups = terms.at(run.saved, "actor_optimizer").get("param_groups")
    if not is_new and groups and not terms.at(groups[0]).get("fused"):
        run.notes.doubt(
            "bounds",
            "The optimiser is not fused, as up to rl_games 1.6.1, whose training did not scale SAC's tanh. "
            "The export scales it.",
            "Pass --act-as inference, which is also what those releases trained.",
        )
    return True


def _sac_head(run: Run, trunk: Weights[Any], network: Config, x: Value, limit: float) -> Head:
    latent = _mlp(run, trunk, network, x, has_last=True)
    mean, spread = trunk.linear(latent, str(2 * len(networks.widths(trunk)) - 2), has_bias=True).chunk(2)
    lows, highs = _action_bounds(run, mean.size, limit, "clips")
    if ((lows != -1).any() or (highs != 1).any()) and _scales_sac(run):
        run.notes.built_in.append("tanh, scaled to the action bounds")
        scaled = act.tanh(mean) * ((highs - lows) / 2) + (highs + lows) / 2
        action, box = scaled.clip(constant(lows), constant(highs)), Box.between(lows, highs)
    else:
        low, high = float(lows.min()), float(highs.max())
        run.notes.built_in.append(f"tanh, clipped to {low:g} and {high:g}")
        action, box = act.tanh(mean).clip(low, high), Box(*np.clip([-1.0, 1.0], low, high).tolist())
    head = Head(action, box, {"mean": lambda: mean})
    # Earlier releases clamp it instead. Only a saved normaliser shows a later one.
    if not (network.items("log_std_bounds") and {"running_mean_std", "frame"} <= run.saved.keys()):
        return head
    least, most = network.interval("log_std_bounds", (0, 0))
    return head.with_output("log_std", lambda: (act.tanh(spread) + 1) * ((most - least) / 2) + least)


def _value(run: Run, tensors: Weights[Any], network: Config, x: Value, latent: Value) -> Value:
    own = tensors.under("model.a2c_network")
    latent = _latent(run, own, network, x, "critic") if network.flag("separate") else latent
    value = _named_activation(network, "value_activation", "none")(own.linear(latent, "value", has_bias=True))
    statistics = _statistics(tensors, "value_mean_std", "reward_mean_std")
    return value.clip(-_CLIP, _CLIP) * statistics[1] + statistics[0] if statistics else value
