"""Modules that take tensors: containers, TorchRL's models, and what splits an output into loc and scale."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rebuild import limits
from rebuild.compose import activations
from rebuild.containers.records import describe, is_call
from rebuild.containers.torch_files import SavedTensor, as_tensor
from rebuild.errors import TRUST_CODE, CheckpointError, GraphError, UnsupportedError
from rebuild.graph import ops
from rebuild.graph.values import Value, apply, concat, constant, elementwise, stack, where
from rebuild.readers.common import saved_layers
from rebuild.readers.common.keys import leaves
from rebuild.readers.common.notes import refuse_custom
from rebuild.readers.common.saved_layers import layer_name
from rebuild.readers.common.torch_modules import Module, refuse, tensordict_entries, torch_function
from rebuild.readers.torchrl import attributes
from rebuild.readers.torchrl.flow import ShapeHint
from rebuild.symbolic_torch.modules import ACTIVATIONS, ATTENTION, DROPOUTS, NORMS
from rebuild.symbolic_torch.samples import sample_axis

Values = Sequence[Value]

MULTI_AGENT = ("torchrl.MultiAgentMLP", "torchrl.MultiAgentConvNet")
_SEQUENTIAL = ("nn.Sequential", "torchrl.MLP", "torchrl.ConvNet")
# The child that a model gives its input to.
_FIRST_CHILD = {
    "torchrl.DuelingMlpDQNet": "features",
    "torchrl.DuelingCnnDQNet": "features",
    "torchrl.DdpgMlpActor": "mlp",
    "torchrl.DdpgCnnActor": "convnet",
    "torchrl.NormalParamWrapper": "operator",
    "tensordict.NormalParamWrapper": "operator",
}
KEEP_SHAPE = (*ACTIVATIONS, *DROPOUTS, *NORMS, "PReLU")
_VIEWS = (
    "nn.Identity", "nn.Flatten", "nn.Unflatten", "torchrl.SquashDims", "torchrl.SqueezeLayer",
    "torchrl.Squeeze2dLayer", "tensordict.NormalParamExtractor", "tensordict.AddStateIndependentNormalScale",
)  # fmt: skip


def forward(module: Module, inputs: Values, lead: int = 0) -> Values:
    """The results of `module(*inputs)`. See `symbolic_torch.samples` for `lead`."""
    _check(module)
    if module.kind in _NETWORKS:
        return _NETWORKS[module.kind](module, inputs, lead)
    return saved_layers.forward(module, inputs, lead)


def call(module: Module, x: Value, lead: int = 0) -> Value:
    return _one(forward(module, [x], lead))


def per_agent(net: Module, tensors: Mapping[str, SavedTensor], x: Value) -> Value:
    """`net` on each agent's part of x, with its part of `tensors`. Agents are the first axis of both."""
    agents = x.shape[0]
    if any(tensor.shape[:1] != (agents,) for tensor in tensors.values()):
        raise GraphError(f"the weights are not those of {agents} agents")
    stacked = net.with_tensors(tensors)
    if x.rank == 2 and all(layer_name(part.cls) == "Linear" for part in stacked.walk() if part.tensors):
        return call(stacked, x, 1)
    if agents * sum(1 for _ in net.walk()) > limits.NODES:
        raise GraphError(f"{agents} networks make more than {limits.NODES:,} nodes, which is the limit")
    return stack([call(net.with_tensors(tensors, agent), x.select(agent)) for agent in range(agents)])


def hint_of(module: Module, after: ShapeHint) -> ShapeHint:
    """What the first layers tell of a module's input. `after` is what is known of its output."""
    for layer in _in_order(module):
        if layer.kind in MULTI_AGENT:
            inner, agents = hint_of(_template(layer), ShapeHint()), layer.integer("n_agents")
            width = inner.width // agents if inner.width and _is_centralized(layer) else inner.width
            return replace(inner, width=width, agents=agents)
        if layer_name(layer.cls) == "Linear":
            weight = layer.tensors.get(saved_layers.tensor_name(layer, "weight"))
            return ShapeHint(width=weight.shape[-1] if weight else None)
        if layer.kind in ("nn.Conv2d", "nn.MaxPool2d", "nn.AvgPool2d", "nn.AdaptiveAvgPool2d"):
            return ShapeHint(layout="chw")
        if layer.kind == "nn.Embedding":
            return ShapeHint(dtype="int64")
        if layer_name(layer.cls) not in KEEP_SHAPE:
            return ShapeHint()
    return after


def check_known(module: Module) -> None:
    """Refuse an unknown layer now, rather than ask for a shape that would not help."""
    for layer in _in_order(module):
        _check(layer)


def _check(module: Module) -> None:
    if "Lazy" in module.name and module.kind and module.get("_forward_pre_hooks"):
        problem = f"The policy holds a {module.name} that never ran, and so has no weights."
        raise CheckpointError(problem, "Run the policy once before you save it.")
    if not layer_name(module.cls) and module.kind not in _NETWORKS:
        refuse(module.cls, "The module")
    for part in module.walk() if layer_name(module.cls) in ATTENTION else [module]:
        attributes.check_plain(part)


def overwrites_input(module: Module) -> bool:
    """Whether the module starts with an in-place activation, which other users of its input see too."""
    copying = (layer for layer in _in_order(module) if not _is_view(layer))
    return _is_in_place(next(copying, module))


def gives_view(module: Module) -> bool:
    """Whether a result may share its memory with an input."""
    return all(_is_view(layer) or _is_in_place(layer) for layer in _in_order(module))


def _is_view(layer: Module) -> bool:
    return layer.kind in _VIEWS or layer_name(layer.cls) in DROPOUTS


def _is_in_place(layer: Module) -> bool:
    return layer_name(layer.cls) in ACTIVATIONS and bool(layer.get("inplace"))


def _beside_others(module: Module, name: str, x: Value, lead: int) -> Value:
    """A child's result, for an input that the module goes on to use."""
    if overwrites_input(module.child(name)):
        problem = f"The {name} of a {module.name} starts with an in-place activation, which is not supported."
        raise UnsupportedError(problem, TRUST_CODE)
    return call(module.child(name), x, lead)


def scale_of(raw: Value, mapping: Any, least: float = 1e-4) -> Value:
    """A Gaussian's deviation. `mapping` is a name, as TorchRL takes it, or what it made of one."""
    name = mapping if isinstance(mapping, str) else torch_function(mapping)
    if isinstance(mapping, Module) and mapping.kind == "tensordict.biased_softplus":
        attributes.check_plain(mapping)
        scale = activations.softplus(raw + mapping.number("bias", 0)) + mapping.number("min_val", 0)
    elif name.startswith("biased_softplus"):
        given = [float(part) for part in name.split("_")[2:]]
        at_zero, floor = (*given, *(1.0, 0.01)[len(given) :])
        scale = activations.softplus(raw + float(np.log(np.expm1(at_zero - floor)))) + floor
    elif name in _SCALE_MAPPINGS:
        scale = _SCALE_MAPPINGS[name](raw)
    else:
        refuse_custom(
            f"The scale mapping {mapping.name if isinstance(mapping, Module) else describe(mapping)}"
        )
    return scale.clip(least, np.inf)


def _expln(x: Value) -> Value:
    above = apply(ops.Log, activations.relu(x) + 1.0) + 1.0
    return where(elementwise(ops.Less, 0.0, x), above, apply(ops.Exp, x))


_SCALE_MAPPINGS: dict[str, activations.Activation] = {
    "softplus": activations.softplus,
    "exp": lambda x: apply(ops.Exp, x),
    "relu": activations.relu,
    "expln": _expln,
    "none": activations.identity,
    "_identity": activations.identity,
}


def _one(values: Values) -> Value:
    if len(values) != 1:
        raise GraphError(f"a layer that takes one tensor is given {len(values)}")
    return values[0]


def _in_order(module: Module) -> Iterator[Module]:
    """The layers that an input goes through, as far as they form a chain."""
    if module.kind in _SEQUENTIAL:
        for child in module.children.values():
            yield from _in_order(child)
    elif module.kind in _FIRST_CHILD:
        yield from _in_order(module.child(_FIRST_CHILD[module.kind]))
    else:
        yield module


def _sequential(module: Module, inputs: Values, lead: int) -> Values:
    for child in module.children.values():
        inputs = forward(child, [_one(inputs)], lead)
    return inputs


def _mlp(module: Module, inputs: Values, lead: int) -> Values:
    results, shape = _sequential(module, [concat(inputs)], lead), module["out_features"]
    if not (isinstance(shape, tuple | list) or is_call(shape, "torch", "Size") or module.get("_reshape_out")):
        return results
    y = _one(results)
    return [y.reshape(*y.shape[:-1], *module.integers("out_features"))]


def _conv_net(module: Module, inputs: Values, lead: int) -> Values:
    return _sequential(module, inputs, max(_one(inputs).rank - 3, 0))


def _dueling(module: Module, inputs: Values, lead: int) -> Values:
    features = call(module.child("features"), _one(inputs), lead)
    advantage = _beside_others(module, "advantage", features, lead)
    value = call(module.child("value"), features, lead)
    return [value + advantage - advantage.mean(keepdims=True)]


def _ddpg_cnn(module: Module, inputs: Values, lead: int) -> Values:
    hidden = call(module.child("convnet"), _one(inputs), lead)
    return [_beside_others(module, "mlp", hidden, lead), hidden]


def _squash(module: Module, inputs: Values, lead: int) -> Values:
    x = _one(inputs)
    return [x.flatten(sample_axis(module.name, -module.integer("ndims_in"), x.rank, lead))]


def _squeeze(module: Module, inputs: Values, lead: int) -> Values:
    x = _one(inputs)
    for dim in module.integers("dims"):
        axis = sample_axis(module.name, dim, x.rank, lead)
        x = x.reshape(*x.shape[:axis], *x.shape[axis + 1 :])
    return [x]


def _scale(module: Module, raw: Value) -> Value:
    mapping = module.children.get("scale_mapping") or module["scale_mapping"]
    return scale_of(raw, mapping, module.number("scale_lb", 1e-4))


def _split_normal(module: Module, inputs: Values, lead: int) -> Values:
    joined, *others = (
        forward(module.child("operator"), inputs, lead) if "operator" in module.children else inputs
    )
    loc, raw = joined.chunk(2)
    return [loc, _scale(module, raw), *others]


def _add_scale(module: Module, inputs: Values, lead: int) -> Values:
    loc, *others = inputs
    raw = constant(module.array("state_independent_scale")).broadcast(*loc.shape)
    return [loc, _scale(module, raw), *others]


def _multi_agent(module: Module, inputs: Values, lead: int) -> Values:
    x, agents = concat(inputs), module.integer("n_agents")
    rank = 4 if module.kind == "torchrl.MultiAgentConvNet" else 2
    if x.rank != rank or x.shape[0] != agents:
        raise GraphError(f"a {module.name} takes {rank} axes, the first for {agents} agents, not {x.type}")
    if centralized := _is_centralized(module):
        x = x.reshape(-1, *x.shape[2:])
    net, tensors = module.child("_empty_net"), _shared_tensors(module)
    if not module["share_params"]:
        return [per_agent(net, tensors, x.broadcast(agents, *x.shape) if centralized else x)]
    y = call(net.with_tensors(tensors), x)
    return [y.broadcast(agents, *y.shape) if centralized else y]


def _is_centralized(module: Module) -> bool:
    return bool(module["centralized" if "centralized" in module.settings else "centralised"])


def _template(module: Module) -> Module:
    return module.child("_empty_net").with_tensors(_shared_tensors(module))


def _shared_tensors(module: Module) -> dict[str, SavedTensor]:
    """The weights of a multi-agent network, which it keeps in a tensordict beside a net that has none."""
    saved = module.children["params"]["_param_td"] if "params" in module.children else module["params"]
    found = leaves(saved, tensordict_entries, f"A {module.name}")
    return {".".join(key): tensor for key, entry in found.items() if (tensor := as_tensor(entry))}


_NETWORKS: dict[str, Callable[[Module, Values, int], Values]] = {
    "nn.Sequential": _sequential,
    "torchrl.MLP": _mlp,
    "torchrl.ConvNet": _conv_net,
    "torchrl.DuelingMlpDQNet": _dueling,
    "torchrl.DuelingCnnDQNet": _dueling,
    "torchrl.DdpgMlpActor": lambda module, inputs, lead: forward(module.child("mlp"), inputs, lead),
    "torchrl.DdpgCnnActor": _ddpg_cnn,
    "torchrl.SquashDims": _squash,
    "torchrl.SqueezeLayer": _squeeze,
    "torchrl.Squeeze2dLayer": _squeeze,
    "torchrl.NormalParamWrapper": _split_normal,
    "tensordict.NormalParamWrapper": _split_normal,
    "tensordict.NormalParamExtractor": _split_normal,
    "tensordict.AddStateIndependentNormalScale": _add_scale,
    **dict.fromkeys(MULTI_AGENT, _multi_agent),
}
