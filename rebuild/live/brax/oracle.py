"""Brax's own inference function. Its `load_policy` fails on many of its folders, and is not used."""

import io
import pickle
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
from brax.training import distribution, networks
from brax.training.acme import running_statistics
from brax.training.agents.ars import networks as ars
from brax.training.agents.ppo import networks as ppo
from brax.training.agents.ppo import networks_vision
from flax import serialization
from orbax import checkpoint as orbax

from rebuild.checking.actors import Outputs, Step
from rebuild.containers.archive import Zip
from rebuild.containers.source import Source
from rebuild.errors import OptionError
from rebuild.graph.graph import Graph
from rebuild.graph.ports import ACTION
from rebuild.libraries import BRAX
from rebuild.live.loading import Loaded, library_loading
from rebuild.options import Options
from rebuild.readers.brax.config import Choices, Config, choose, read_config
from rebuild.readers.brax.networks import PolicyLayers
from rebuild.readers.brax.vision import activation_name

_FROM_OPTIONS = "The library's network was built from your options, so a match does not confirm them."
_FLAT_IMAGES = (
    "With normalise_channels, Flax loses most digits of the variance of a nearly uniform image. A small "
    "difference only on the sample in patches is that rounding, in the library."
)


class Oracle:
    def __init__(self, loaded: Loaded, graph: Graph, options: Options) -> None:
        saved, path = loaded.found, loaded.source.path
        options.allow_only(str(path), *BRAX.options)
        network, config = PolicyLayers(saved), read_config(saved, options)
        choices = choose(saved, config, network.kind, options)
        self._keys = [port.name if graph.takes_dict else choices.key for port in graph.inputs]
        with library_loading("Brax", path):
            self._policy = jax.jit(_policy(_params(loaded.source), network, config, choices, graph))
        self.description = (
            f"The inference function of brax {version('brax')} with deterministic=True, for {path}."
        )
        self.notes = [] if config.arguments else [_FROM_OPTIONS]
        self.doubts = [_FLAT_IMAGES] if config.arguments.get("normalise_channels") else []

    def reset(self, rows: int) -> None:
        pass

    def step(self, step: Step) -> Outputs:
        obs = dict(zip(self._keys, step, strict=True))
        with jax.default_matmul_precision("float32"):
            return {ACTION: np.asarray(self._policy(obs.get(None, obs), jax.random.PRNGKey(0))[0])}


class _Unpickler(pickle.Unpickler):
    """JAX cannot load the arrays of its earlier releases, so they stay NumPy's."""

    def find_class(self, module: str, name: str) -> Any:
        def as_numpy(make: Any, arguments: Any, state: Any, *_: Any) -> Any:
            (array := make(*arguments)).__setstate__(state)
            return array

        is_array = module.startswith("jax.") and name in ("_reconstruct_array", "reconstruct_device_array")
        return as_numpy if is_array else super().find_class(module, name)


def _params(source: Source) -> tuple[Any, Any]:
    if source.orbax is None:
        data, is_pickle = source.path.read_bytes(), source.kind == "pickle"
        saved = _Unpickler(io.BytesIO(data)).load() if is_pickle else serialization.msgpack_restore(data)
    elif isinstance(source.orbax.archive, Zip):
        raise OptionError(f"Orbax cannot load the zip {source.path}.", "Unpack it, and give the folder.")
    else:
        saved = _restored(Path(source.orbax.archive.label, source.orbax.folder).absolute())
    statistics, policy = (saved["0"], saved["1"]) if isinstance(saved, dict) else saved[:2]
    if isinstance(statistics, dict):
        fields = {name: statistics[name] for name in ("mean", "std", "count", "summed_variance")}
        statistics = running_statistics.RunningStatisticsState(**fields)
    if isinstance(policy, dict):
        return statistics, policy.get("policy", policy)
    return statistics, getattr(policy, "policy", policy)


def _restored(folder: Path) -> Any:
    """The checkpoint as NumPy arrays, since the devices that it was saved from are not here."""
    checkpointer = orbax.PyTreeCheckpointer()
    metadata = checkpointer.metadata(folder).item_metadata
    as_numpy = jax.tree.map(lambda _: orbax.RestoreArgs(restore_type=np.ndarray), metadata)
    return checkpointer.restore(folder, orbax.args.PyTreeRestore(restore_args=as_numpy))


def _policy(params: Any, network: PolicyLayers, config: Config, choices: Choices, graph: Graph) -> Any:
    normalize = running_statistics.normalize if choices.normalizes else lambda obs, _: obs
    size, actions = graph.inputs[0].type.size, graph.action.type.size
    if network.matrix is not None:
        return ars.make_inference_fn(ars.make_policy_network(size, actions, normalize))(params)
    settings = {
        "activation": getattr(jax.nn, choices.activation),
        "distribution_type": "normal" if network.has_normal_head else "tanh_normal",
        "noise_std_type": "log" if network.top.params.has_module("std_logparam") else "scalar",
        "state_dependent_std": network.top.params.has_module("Dense_1"),
        "mean_clip_scale": choices.mean_clip,
    }
    if network.has_images:
        return ppo.make_inference_fn(_vision(config, settings, normalize, graph))(params, deterministic=True)
    kind = distribution.NormalDistribution if network.has_normal_head else distribution.NormalTanhDistribution
    head = kind(actions)
    settings |= {"layer_norm": network.has_layer_norm, "obs_key": choices.key}
    policy = networks.make_policy_network(head.param_size, size, normalize, network.hidden_sizes, **settings)
    return ppo.make_inference_fn(ppo.PPONetworks(policy, None, head))(params, deterministic=True)


def _vision(config: Config, settings: dict[str, Any], normalize: Any, graph: Graph) -> Any:
    arguments = {name: value for name, value in config.arguments.items() if "_init_" not in name} | settings
    if "cnn_activation" in arguments:
        arguments["cnn_activation"] = activation_name(arguments["cnn_activation"])
    shapes = {port.name: port.shape for port in graph.inputs}
    return networks_vision.make_ppo_networks_vision(shapes, graph.action.type.size, normalize, **arguments)
