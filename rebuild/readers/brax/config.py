"""What the weights cannot show: from the network's config where there is one, and else from the options."""

from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from rebuild.containers import jsons
from rebuild.containers.archive import read_file
from rebuild.containers.records import describe, expect
from rebuild.errors import CheckpointError, OptionError, UnsupportedError, listed
from rebuild.options import Options
from rebuild.readers.brax.saved import DESCRIBE, Saved
from rebuild.readers.common.jax_activations import canonical
from rebuild.readers.common.notes import Notes

_ARGUMENTS = "network_factory_kwargs"
_SECTIONS = (_ARGUMENTS, "normalize_observations", "observation_size", "action_size")
_OWN_NAME = "_network_config.json"
"""The end of the file name that Brax gives a config."""
_STOCK_FACTORIES = {
    "swish": {"policy_hidden_layer_sizes", "value_hidden_layer_sizes", "policy_obs_key", "value_obs_key"},
    "relu": {"hidden_layer_sizes", "policy_network_layer_norm", "q_network_layer_norm"},
}
"""The default activation of PPO's and of SAC's, each with the arguments that it has had since 0.12.3."""
_USED = {
    "activation", "cnn_activation", "cnn_global_pool", "cnn_kernel_size", "cnn_max_pool",
    "cnn_output_channels", "cnn_padding", "cnn_stride", "distribution_type", "hidden_layer_sizes",
    "mean_clip_scale", "noise_std_type", "normalise_channels", "policy_hidden_layer_sizes",
    "policy_network_layer_norm", "policy_obs_key", "state_dependent_std",
}  # fmt: skip
_FOR_TRAINING = ("init_noise_std", "num_quantiles", "use_distributional_critic", "value_", "q_network_")
_DEFAULT_ACTIVATIONS = (
    "Brax's default is swish for PPO, relu for SAC and ES, and elu for APG (swish up to 0.9)"
)


class Config(NamedTuple):
    label: str = ""
    fields: dict[str, Any] = {}  # noqa: RUF012
    arguments: dict[str, Any] = {}  # noqa: RUF012
    """The arguments of the network's factory. A lambda or a wrapper leaves none."""

    @property
    def algorithm(self) -> str:
        if "hidden_layer_sizes" in self.arguments or "sac_network" in self.label:
            return "SAC"
        return "PPO" if "policy_hidden_layer_sizes" in self.arguments or "ppo_network" in self.label else ""

    def shape(self, key: str | None) -> tuple[int, ...] | None:
        """The recorded shape of the observation or one entry. Most releases keep only the last axis."""
        size = self.fields.get("observation_size")
        size = size if key is None or size is None else self.entries().get(key, [])
        size = size.get("shape", []) if isinstance(size, dict) else size
        if size is None:
            return None
        return tuple(size) if isinstance(size, list) else (size,)

    def entries(self) -> dict[str, Any]:
        sizes = self.fields.get("observation_size")
        return sizes if isinstance(sizes, dict) and "dtype" not in sizes else {}

    def settled(self, flag: str, given: Any, recorded: Any) -> Any:
        if None not in (given, recorded) and given != recorded:
            raise OptionError(
                f"{flag} contradicts {self.label}, which has {describe(recorded)}.", "Leave it out."
            )
        return recorded if given is None else given

    def confirm(self, name: str, found: Any) -> None:
        """Refuse a config that says otherwise than the weights."""
        if (recorded := (self.fields | self.arguments).get(name, found)) != found:
            self.misfit(name, recorded, found)

    def misfit(self, name: str, recorded: Any, found: Any) -> NoReturn:
        raise CheckpointError(
            f"{self.label} has {name} = {describe(recorded)}, and the checkpoint has {describe(found)}.",
            "It is the config of another run. Give this run's own with --config.",
        )


def read_config(saved: Saved, options: Options) -> Config:
    if options.config is not None:
        label = str(options.config)
        found = {label: jsons.loads(read_file(Path(label)), label)}
        if _ARGUMENTS not in found[label]:
            raise OptionError(
                f"{label} is not the config of a Brax network, since it has no {_ARGUMENTS}.",
                "Give a step's ppo_network_config.json. Playground's config.json describes the environment.",
            )
    else:
        found = _configs_in_folder(saved)
    if len(found) > 1:
        raise OptionError(
            f"The checkpoint has several configs: {listed(found)}.", "Choose one with --config."
        )
    if not found:
        return Config()
    ((label, fields),) = found.items()
    # A file that the user wrote need only have what the options cannot say.
    is_braxs = options.config is None or label.endswith(_OWN_NAME)
    if is_braxs and (lacking := [name for name in _SECTIONS if fields.get(name) is None]):
        raise CheckpointError(
            f"{label} lacks {listed(lacking)}, which Brax always writes, and needs to load the policy.",
            "Copy the file again. If it is lost, take it out of the way, and give the options that rebuild "
            "then asks for.",
        )
    arguments = expect(fields[_ARGUMENTS], dict, _ARGUMENTS)
    if Path(label).name.startswith("bc_") or "latent_vision" in arguments:
        raise UnsupportedError(
            f"{label} is from behaviour cloning, whose policy applies tanh only if its caller asks.", DESCRIBE
        )
    for name in arguments:
        is_for_training = name.startswith(_FOR_TRAINING) or name.endswith(("_init_fn", "_init_kwargs"))
        if name not in _USED and not is_for_training:
            problem = f"{label} has the setting {name!r}, which no stock Brax network has."
            raise UnsupportedError(problem, DESCRIBE)
    return Config(label, fields, arguments)


def _configs_in_folder(saved: Saved) -> dict[str, dict[str, Any]]:
    if (folder := saved.source.orbax) is None:
        return {}
    archive, found = folder.archive, {}
    for name in archive.children(folder.folder):
        is_own = name.endswith(_OWN_NAME)
        may_be = name.endswith(".json") and "config" in Path(name).stem
        # Brax's arguments come first or second, so the config of something else need not be read.
        if is_own or (may_be and _ARGUMENTS.encode() in archive.head(name)):
            fields = jsons.loads(archive.read(name), name)
            if is_own or _ARGUMENTS in fields:
                found[name] = fields
    return found


class Choices(NamedTuple):
    activation: str
    normalizes: bool
    key: str | None
    """The entry of a Dict that the policy reads beside any images."""
    mean_clip: float | None
    is_default_activation: bool
    """Whether neither the config nor the user named it."""


class NetworkKind(NamedTuple):
    """What the weights show of a network, which decides the settings that it needs."""

    has_activation: bool
    has_normal_head: bool
    width: int | None
    """The input width of the first layer. None for a vision network."""


def choose(saved: Saved, config: Config, kind: NetworkKind, options: Options) -> Choices:
    """The settings, from the config and the options. One refusal lists all that are missing."""
    arguments, missing = config.arguments, []
    named = _named_activation(config, kind, options)
    activation = named or _default_activation(saved, config)
    if not activation:
        missing.append(f"--activation NAME ({_DEFAULT_ACTIVATIONS})")
    switch = options.normalize if options.normalize or options.no_normalize else None
    recorded = config.fields.get("normalize_observations")
    normalizes = config.settled("--normalize" if switch else "--no-normalize", switch, recorded)
    if normalizes is None:
        missing.append(
            "--normalize or --no-normalize (normalize_observations is off by default in Brax and on in "
            "Playground, and the statistics are saved either way)"
        )
    key, *others = keys = _keys(saved, config, kind, options)
    if others:
        missing.append(f"--obs-key with one of {listed(keys)} (Brax's default is state)")
    records_clip = "mean_clip_scale" in arguments or {"activation", "distribution_type"} <= arguments.keys()
    if kind.has_normal_head and saved.is_recent and not records_clip:
        missing.append(
            "--config FILE for mean_clip_scale (Brax's default is none, which this file says: "
            f'{{"{_ARGUMENTS}": {{"mean_clip_scale": null}}}})'
        )
    if missing:
        raise OptionError(
            f"{saved.source.path} does not record all that its policy does. It needs {'; '.join(missing)}.",
            "Take them from the training script, or give the run's ppo_network_config.json with --config.",
        )
    clip = arguments.get("mean_clip_scale") if kind.has_normal_head else None
    return Choices(activation, bool(expect(normalizes, int, "normalize_observations")), key, clip, not named)


def compare_with_own_config(saved: Saved, config: Config, choices: Choices, notes: Notes) -> None:
    """With --config, the one in the checkpoint's folder is not followed, but may show a mistake."""
    try:
        found = _configs_in_folder(saved)
    except CheckpointError:
        return  # A damaged config is a reason to give another.
    if len(found) != 1:
        return
    ((label, fields),) = found.items()
    own = fields | (fields[_ARGUMENTS] if isinstance(fields.get(_ARGUMENTS), dict) else {})
    used = {name: value for name, value in config.arguments.items() if name in _USED}
    used["normalize_observations"] = choices.normalizes
    if choices.activation != "identity":
        used["activation"] = choices.activation
    for name, value in used.items():
        recorded = own.get(name, value)
        if name.endswith("activation"):
            # The default of a CNN is saved as an object, which the user may have replaced by its name.
            if not (isinstance(recorded, str) and isinstance(value, str)):
                continue
            recorded, value = canonical(recorded), canonical(value)
        if recorded != value:
            notes.doubt(
                "config",
                f"The checkpoint's own {label} has {name} = {describe(recorded)}, and the export would have "
                f"{describe(value)}, so it may act otherwise than in training.",
                "Leave out --config, or make it and the options agree with the checkpoint's own.",
            )


def _named_activation(config: Config, kind: NetworkKind, options: Options) -> str:
    if not kind.has_activation:
        if options.activation is not None:
            raise OptionError("--activation does not apply to a linear policy.", "Leave it out.")
        return "identity"
    given, recorded = (
        name and canonical(name) for name in (options.activation, config.arguments.get("activation"))
    )
    return str(config.settled("--activation", given, recorded) or "")


def _default_activation(saved: Saved, config: Config) -> str:
    """Before 0.14, Brax refused to save any activation but its factory's default, and then left it out.

    A factory with other arguments is the user's own, and may have any.
    """
    fitting = (name for name, stock in _STOCK_FACTORIES.items() if stock <= config.arguments.keys())
    return "" if saved.is_recent else next(fitting, "")


def _keys(saved: Saved, config: Config, kind: NetworkKind, options: Options) -> list[str | None]:
    """The entries that the policy may read."""
    means, key = saved.moment("mean"), None
    if None not in means:
        key = config.settled("--obs-key", options.obs_key, config.arguments.get("policy_obs_key"))
    elif options.obs_key is not None:
        raise OptionError("--obs-key does not apply, since the observation is no Dict.", "Leave it out.")
    if kind.width is None and not key:
        return [None]
    fitting = [name for name, mean in means.items() if mean.shape == (kind.width or mean.size,)]
    if keys := [name for name in fitting if key in (None, name)]:
        return keys
    sizes = listed(f"{name or 'the observation'} has {list(mean.shape)}" for name, mean in means.items())
    takes = f"{kind.width or 'its'} numbers" + (f" from {key!r}" if key else "")
    raise OptionError(
        f"The policy takes {takes}, but {sizes}.", "Check --obs-key and --config." if key else DESCRIBE
    )
