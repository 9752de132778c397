"""A whole TorchRL policy: finds its action, and builds the graph that computes it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rebuild.bundle import Bundle, Provenance
from rebuild.containers.records import Global, Record
from rebuild.errors import TRUST_CODE, Advice, GraphError, OptionError, Remedy, UnsupportedError
from rebuild.graph.graph import Graph
from rebuild.options import Options
from rebuild.passes.head import NO_HEAD
from rebuild.readers.common.infinite_variance import zero_infinite_variance
from rebuild.readers.common.keys import Key, shown
from rebuild.readers.common.notes import GIVE_THE_SOURCE, IN_THE_SCRIPT
from rebuild.readers.common.observations import Observation
from rebuild.readers.common.saved_layers import layer_name
from rebuild.readers.common.torch_modules import Module, read_module
from rebuild.readers.torchrl import attributes
from rebuild.readers.torchrl.action_key import ActionKey, choose_action
from rebuild.readers.torchrl.distributions import note_exploration
from rebuild.readers.torchrl.flow import Flow, ShapeHint
from rebuild.readers.torchrl.steps import Steps, takes_tensordict
from rebuild.symbolic_torch.modules import BATCH_NORMS, DROPOUTS

NO_ENVIRONMENT = "the environment's transforms, such as ObservationNorm, VecNorm or CatFrames"

_WRAPPER = Global("tensordict.nn.common", "TensorDictModule")


@dataclass(frozen=True)
class LiveInputs:
    """What a live environment knows, and a file does not."""

    observations: Mapping[Key, Observation] = field(default_factory=dict)
    """The raw observation, as it is before `transform`."""
    transform: Callable[[Flow], None] | None = None
    """Writes the environment's transforms into the flow, with `flow.map` or `flow.write`."""
    action: ActionKey | None = None
    """The entry that the environment takes as the action."""


def read_policy(saved: Any, options: Options, environment: LiveInputs | None = None) -> Bundle:
    """The policy in the inert tree of a module that `torch.save` wrote."""
    module = read_module(saved)
    try:
        return _read(module, options, environment or LiveInputs())
    except UnsupportedError as error:
        if error.remedy is not Remedy.TRUST_CODE:
            raise
        raise UnsupportedError(error.problem, _way_forward(module, error.advice)) from None


def _way_forward(module: Module, trusting: str) -> Advice:
    """The advice for a module that only its code can explain. `trusting` is that of --trust-code."""
    parts = list(module.walk())
    first = [] if takes_tensordict(module) or all(part.kind for part in parts) else [GIVE_THE_SOURCE]
    held = (
        value.callee if isinstance(value, Record) else value
        for part in parts
        for value in (part.cls, *part.hooks, *part.settings.values())
    )
    # Unpickling looks for these in rebuild's own `__main__`.
    if any(isinstance(value, Global) and value.module == "__main__" for value in held):
        return Advice(" ".join([*first, IN_THE_SCRIPT]), None)
    return Advice(" ".join([*first, trusting]), Remedy.TRUST_CODE)


def _read(module: Module, options: Options, environment: LiveInputs) -> Bundle:
    flow = Flow(options, environment.observations)
    if environment.transform is None:
        flow.notes.not_seen = NO_ENVIRONMENT
    else:
        environment.transform(flow)
    steps = Steps(flow)
    steps.run(module if takes_tensordict(module) else _wrapped(module, flow))
    try:
        action = environment.action or _action_key(steps)
        action.tell(flow.notes)
        graph = _build(steps, action.key)
    except GraphError as error:
        if not flow.inputs or environment.observations:
            problem = f"The policy's modules do not fit together: {error.problem}."
            raise UnsupportedError(problem, TRUST_CODE) from None
        shapes = ", ".join(f"{shown(key)} of shape {list(x.shape)}" for key, x in flow.inputs.items())
        problem = f"The policy does not fit the observation {shapes}: {error.problem}."
        raise OptionError(
            problem, "Give the shape that the policy was trained on with --obs-shape."
        ) from None
    flow.notes.specific += _module_notes(module) + note_exploration(
        (part.name for part in module.walk()), options
    )
    flow.notes.lacks_head = not steps.heads
    return flow.notes.bundle(zero_infinite_variance(graph, flow.notes), Provenance("TorchRL", module.name))


def _wrapped(net: Module, flow: Flow) -> Module:
    """What TorchRL's collectors make of a plain module."""
    flow.notes.built_in.append("all that the module computes, with any normaliser that it holds")
    flow.notes.specific.append(NO_HEAD)
    return Module(_WRAPPER, {"in_keys": ["observation"], "out_keys": ["action"]}, children={"module": net})


def _action_key(steps: Steps) -> ActionKey:
    flow = steps.flow
    written = [key for key in flow.entries if key not in flow.removed and key not in flow.states]
    return choose_action(written, steps.chosen, {key for key, _ in flow.reads}, flow.options.group)


def _build(steps: Steps, key: Key) -> Graph:
    flow, options = steps.flow, steps.flow.options
    action, value = flow.entry(key), flow.entries.get((*key[:-1], "state_value"))
    flow.name_inputs([action, *([value] if value and "value" in options.outputs else [])], key[:-1])
    head = steps.head_of(action.get(ShapeHint()))
    if value:
        head = head._replace(extra_outputs={**head.extra_outputs, "value": lambda: value.get(ShapeHint())})
    graph = head.finish(flow.builder, options, "This policy")
    flow.check_options_were_used()
    return graph


def _module_notes(module: Module) -> list[str]:
    parts = list(module.walk())
    known = [part for part in parts if attributes.is_listed(part)]
    notes = attributes.note_unknown(
        [f"{part.name}.{name}" for part in known for name in attributes.unknown(part)]
    )
    modal = (
        part for part in parts if layer_name(part.cls) in (*DROPOUTS, *BATCH_NORMS) or "Noisy" in part.kind
    )
    if names := sorted({part.name for part in modal if part.get("training")}):
        notes.append(
            f"The policy was saved in training mode. {', '.join(names)} act as after `policy.eval()`."
        )
    weights = [part.tensors["weight"] for part in parts if "weight" in part.tensors]
    if any(weight.dtype != "float32" for weight in weights):
        notes.append("The policy's weights are not float32. The export computes in float32.")
    return notes
