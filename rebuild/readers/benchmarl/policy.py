"""One group's policy: its model, and the action head that its algorithm puts on top."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rebuild.bundle import Bundle, Provenance
from rebuild.containers.torch_files import SavedTensor, as_tensor, is_tensor
from rebuild.errors import CheckpointError, OptionError
from rebuild.graph.ports import Array
from rebuild.graph.values import Value
from rebuild.options import Options
from rebuild.readers.benchmarl import models
from rebuild.readers.benchmarl.configs import SAME_RUN, Configs, fields_of
from rebuild.readers.common.heads import Head
from rebuild.readers.common.keys import Key
from rebuild.readers.common.notes import Notes
from rebuild.readers.common.observations import Observation
from rebuild.readers.common.torch_modules import refuse
from rebuild.readers.common.weights import Weights
from rebuild.readers.torchrl import attributes, heads, networks
from rebuild.readers.torchrl.flow import Flow, ShapeHint
from rebuild.readers.torchrl.heads import Bounds


class _Algorithm(NamedTuple):
    name: str
    networks: tuple[str, ...]
    """What its loss keeps weights under, which tells the families apart. The first is the policy."""
    masked_score: float = -float("inf")


_PPO = ("actor_network_params", "critic_network_params")
_SAC = ("actor_network_params", "qvalue_network_params")
_DDPG = ("actor_network_params", "value_network_params")
_MIXED = ("local_value_network_params",)
_IQL = ("value_network_params",)
_NETWORKS = {*_PPO, *_SAC, *_DDPG, *_MIXED, *_IQL}
_ALGORITHMS = {
    "benchmarl.MappoConfig": _Algorithm("MAPPO", _PPO),
    "benchmarl.IppoConfig": _Algorithm("IPPO", _PPO),
    "benchmarl.MasacConfig": _Algorithm("MASAC", _SAC, -18.0),
    "benchmarl.IsacConfig": _Algorithm("ISAC", _SAC, -18.0),
    "benchmarl.MaddpgConfig": _Algorithm("MADDPG", _DDPG),
    "benchmarl.IddpgConfig": _Algorithm("IDDPG", _DDPG),
    "benchmarl.QmixConfig": _Algorithm("QMIX", _MIXED, heads.LOWEST),
    "benchmarl.VdnConfig": _Algorithm("VDN", _MIXED, heads.LOWEST),
    "benchmarl.IqlConfig": _Algorithm("IQL", _IQL, heads.LOWEST),
}


@dataclass(frozen=True)
class Specs:
    """What the environment tells of a group."""

    observations: Mapping[Key, Observation]
    """The raw entries, by whole keys such as `("agents", "observation")`, with the agents first."""
    is_masked: bool
    bounds: tuple[Array, Array] | Callable[[tuple[int, ...], Notes], Bounds] | None = None
    """The low and high of a continuous action, or what finds them for an action of some shape."""
    transform: Callable[[Flow], None] | None = None
    """Writes the environment's transforms into the flow."""
    keys: tuple[Key, ...] | None = None
    """What the model takes, in its order, where the transforms make that differ from `observations`."""


def doubt_training_mode(tensors: Collection[str], notes: Notes) -> None:
    """Doubt layers, known by their tensors' names, that `eval()` changes. An export acts as after that call,
    which BenchMARL never makes."""
    advice = (
        "Call `experiment.policy.eval()`, check that the policy still plays well, and call "
        "`rebuild.extract(experiment)`."
    )
    if any(name.endswith("running_mean") for name in tensors):
        seen = (
            "BenchMARL runs the policy's batch norm on the statistics of each batch, even when it evaluates. "
            "The export uses the running statistics, and so gives other actions."
        )
        notes.doubt("rows", seen, advice)
    if any(name.endswith("weight_sigma") for name in tensors):
        seen = (
            "BenchMARL leaves the noise of the policy's NoisyLinear on, even when it evaluates. The export "
            "has none, and so gives other actions."
        )
        notes.doubt("randomness", seen, advice)


class Group:
    """A group's policy, from the inert configs and the inert state dict of the group's loss."""

    def __init__(self, configs: Configs, name: str, loss: Mapping[str, Any]) -> None:
        self.name, self._config = name, configs.algorithm_of(name)
        self._algorithm = _ALGORITHMS.get(self._config.kind) or refuse(self._config.cls, "The algorithm")
        self._unknown: list[str] = []
        self._config = fields_of(self._config, self._unknown)
        prefix = f"{self._algorithm.networks[0]}."
        # `compile=True` wraps a model in one more module.
        saved = {key.replace("._orig_mod.", "."): value for key, value in loss.items()}
        tensors = {
            key: _dense(key, value)
            for key, value in saved.items()
            if key.startswith(prefix) and is_tensor(value)
        }
        # A Gaussian head sits in one more sequence, which is all that tells it from a categorical one.
        self._is_gaussian = any(key.startswith(f"{prefix}module.0.module.0.") for key in tensors)
        if {key.split(".")[0] for key in saved} & _NETWORKS != set(self._algorithm.networks):
            problem = f"The checkpoint has no {self._algorithm.name} policy for {name!r}."
            raise CheckpointError(problem, SAME_RUN)
        weights = Weights(tensors, lambda tensor, _: tensor.read(), "its config", SAME_RUN)
        self._weights = weights.under(prefix + ("module.0.module.0" if self._is_gaussian else "module.0"))
        is_shared = configs.is_on("share_policy_params")
        self.models = models.stages(configs.model_of(name), self._weights, is_shared, self._unknown)

    @property
    def tensor_names(self) -> list[str]:
        return list(self._weights.tensors)

    def bundle(self, specs: Specs, options: Options, notes: Notes) -> Bundle:
        flow = Flow(options, specs.observations, notes=notes)
        flow.notes.specific += attributes.note_unknown(self._unknown)
        if specs.transform:
            specs.transform(flow)
        entries = {key: flow.entry(key) for key in specs.keys or specs.observations}
        flow.name_inputs(entries.values(), (self.name,))
        inputs = {key: entry.get(ShapeHint()).cast("float32") for key, entry in entries.items()}
        output = models.forward(self.models, inputs, flow)
        self._weights.require_all_used(error=CheckpointError)
        head = self._head(output, specs, flow)
        graph = head.finish(flow.builder, options, f"This {self._algorithm.name} policy")
        return flow.notes.bundle(graph, Provenance("BenchMARL", self._algorithm.name))

    def _head(self, output: Value, specs: Specs, flow: Flow) -> Head:
        notes = flow.notes
        if self._algorithm.networks == _DDPG:
            bounds = _bounds(specs, output, notes)
            if self._config["use_tanh_mapping"]:
                return heads.tanh_delta(output, bounds, notes)
            return heads.clipped(Head(output), bounds, notes)
        if not self._is_gaussian:
            _refuse_bounds(flow.options, "a discrete action")
            mask = flow.mask((self.name, "action_mask"), output.shape) if specs.is_masked else None
            head = heads.greedy(output, notes, mask, self._algorithm.masked_score)
            return head._replace(has_logits=self._algorithm.networks in (_PPO, _SAC))
        loc, raw_scale = output.chunk(2)
        extra_outputs = heads.gaussian_outputs(
            loc, lambda: networks.scale_of(raw_scale, self._config["scale_mapping"])
        )
        if self._config["use_tanh_normal"]:
            bounds = _bounds(specs, loc, notes)
            return Head(heads.squashed(loc, bounds, notes), bounds.box, extra_outputs)
        _refuse_bounds(flow.options, "a policy with use_tanh_normal off, which never looks at them")
        notes.specific.append(
            "With use_tanh_normal off, BenchMARL's action is not bounded, and neither is the export's. "
            "VMAS clips it inside the environment."
        )
        return Head(loc, None, extra_outputs)


def _dense(name: str, saved: Any) -> SavedTensor:
    if (tensor := as_tensor(saved)) is None:
        raise CheckpointError(f"The checkpoint has no plain data for {name}.", "Save it as a dense tensor.")
    return tensor


def _bounds(specs: Specs, action: Value, notes: Notes) -> Bounds:
    assert specs.bounds is not None, "a live policy is continuous only where its action is"
    return specs.bounds(action.shape, notes) if callable(specs.bounds) else Bounds.of(*specs.bounds, action)


def _refuse_bounds(options: Options, subject: str) -> None:
    if options.action_low is not None or options.action_high is not None:
        raise OptionError(f"--action-low and --action-high do not apply to {subject}.", "Leave them out.")
