"""Finds the row of `symbolic_torch.modules` for a saved or configured layer, and reads its attributes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rebuild.compose.activations import Activation
from rebuild.compose.layers import default_rms_epsilon
from rebuild.containers.arrays import as_float
from rebuild.containers.records import Global, describe, is_call
from rebuild.errors import GraphError, NoRule, UnsupportedError
from rebuild.graph.values import Value
from rebuild.readers.common.torch_modules import Module, kind_of, numbers, refuse, torch_function
from rebuild.symbolic_torch.modules import ACTIVATIONS, BATCH_NORMS, DROPOUTS, LAYERS, NORMS
from rebuild.symbolic_torch.samples import layer_function, results_of

# Layers without a row, and the one that each acts like in evaluation mode.
_ACTS_LIKE = {
    "nn.NonDynamicallyQuantizableLinear": "Linear",
    **dict.fromkeys(("torchrl.NoisyLinear", "torchrl.NoisyLazyLinear"), "Linear"),
    "torchrl.BatchRenorm1d": "BatchNorm1d",
    "torchrl.ConsistentDropout": "Dropout",
}
# Older releases, configs and TorchRL's layers lack these settings, and act as with the default.
_MAY_BE_ABSENT = (
    "approximate", "padding_mode", "divisor_override", "track_running_stats", "inplace",
    "recompute_scale_factor", "_reversed_padding_repeated_twice", "min_val", "max_val",
)  # fmt: skip


def layer_name(cls: Any) -> str:
    """The name of this class's row. Empty if it has none."""
    family, _, name = (kind := kind_of(cls)).partition(".")
    return name if family == "nn" and name in LAYERS else _ACTS_LIKE.get(kind, "")


def tensor_name(module: Module, name: str) -> str:
    """What the module calls its weight or bias. A noisy layer acts by their means."""
    return f"{name}_mu" if module.kind == "torchrl.NoisyLinear" else name


def configured(cls: Global, args: Sequence[Any] = (), keywords: Mapping[str, Any] | None = None) -> Module:
    """The module that `cls(*args, **keywords)` makes, without its tensors."""
    name, keywords = layer_name(cls), dict(keywords or {})
    if name == "Identity" or kind_of(cls) in _ACTS_LIKE:  # Their constructors take other arguments too.
        return Module(cls, LAYERS[name].attributes((), {}) | keywords)
    try:
        return Module(cls, LAYERS[name].attributes(args, keywords))
    except NoRule:
        given = ", ".join([*map(describe, args), *map(describe, keywords)])
        raise UnsupportedError(f"{cls} has arguments that rebuild does not know: {given}.") from None


def activation(cls: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Activation | None:
    """What `cls(*args, **keywords)` computes. None unless it is an activation of torch without weights."""
    if layer_name(cls) not in ACTIVATIONS:
        return None
    module = configured(cls, args, keywords)
    return lambda x: forward(module, [x])[0]


def forward(module: Module, inputs: Sequence[Value], lead: int = 0) -> list[Value]:
    """The layer's results for one sample. See `symbolic_torch.samples` for `lead`."""
    name = layer_name(module.cls)
    if len(inputs) != (count := 3 if name == "MultiheadAttention" else 1):
        raise GraphError(f"a {module.name} takes {count} of the policy's tensors, and is given {len(inputs)}")
    return results_of(name, inputs, _attributes(module), lead)


def _attributes(module: Module) -> dict[str, Any]:
    name = layer_name(module.cls)
    layer = LAYERS[name]
    attributes = {key: _child(module, key, usual) for key, usual in layer.children.items()}
    for key in (*layer.settings, *layer.also_reads):
        if key in module.settings or key not in _MAY_BE_ABSENT:
            attributes[key] = _plain(module[key], f"{key} of {module.name}")
    for key in layer.tensors:
        is_needed = key == "weight" and not name.endswith(("Norm", "Norm1d", "Norm2d"))
        attributes[key] = (module.array if is_needed else module.optional)(tensor_name(module, key))
    if name in BATCH_NORMS and attributes["running_mean"] is None:
        problem = (
            f"A {module.name} keeps no running statistics, so an action depends on the rest of its batch."
        )
        raise UnsupportedError(problem, "Train with track_running_stats=True, or with LayerNorm.")
    if name == "RMSNorm" and attributes["eps"] is None:
        attributes["eps"] = _default_rms_epsilon(module)
    return attributes


def _child(module: Module, key: str, usual: str) -> Any:
    """A part of an attention layer, as a function."""
    if key == "layers":
        return [_part(module, key, layer, [usual]) for layer in module.child(key).children.values()]
    if key == "norm":
        return (
            _part(module, key, module.children[key], [*NORMS, "Identity"]) if key in module.children else None
        )
    if key == "activation":
        return _part(module, key, _encoder_activation(module), ACTIVATIONS)
    # torch's fused kernels never call these parts, and take each for the usual class.
    return _part(module, key, module.child(key), [*DROPOUTS, "Identity"] if usual in DROPOUTS else [usual])


def _part(owner: Module, key: str, part: Module, allowed: Collection[str]) -> Any:
    # A dim of its own might be the batch.
    if layer_name(part.cls) not in allowed or "dim" in part.settings:
        refuse(part.cls, f"In a {owner.name}, the {key}")
    return layer_function(layer_name(part.cls), _attributes(part))


def _encoder_activation(module: Module) -> Module:
    """The activation of a TransformerEncoderLayer, which holds it as a module or as a function."""
    if (found := module.children.get("activation")) is None:
        function = torch_function(module["activation"])
        names = [name for name in ACTIVATIONS if name.lower() == function.replace("_", "")]
        found = (
            configured(Global("torch.nn.modules.activation", names[0]))
            if names
            else Module(module["activation"])
        )
    fused = {1: "ReLU", 2: "GELU"}.get(module.get("activation_relu_or_gelu"))
    if fused and (found.name != fused or found.get("approximate", "none") != "none"):
        raise UnsupportedError(
            f"A {module.name} applies its own {found.name} in training, but a plain {fused} at inference.",
            "To keep the one of training, set the layer's `activation_relu_or_gelu` to 0, and save it again.",
        )
    return found


def _plain(saved: Any, what: str, may_be_list: bool = True) -> Any:
    """A setting as Python's own numbers. It may have been saved as a NumPy scalar, a tensor or a Size."""
    if saved is None or isinstance(saved, int | str):
        return saved
    saved = saved.args[0] if is_call(saved, "torch", "Size") else saved
    if isinstance(saved, list | tuple) and may_be_list:
        return [_plain(item, what, may_be_list=False) for item in saved]
    array = numbers(saved, what)
    return as_float(array, what) if array.dtype.kind == "f" else array.tolist()


def _default_rms_epsilon(module: Module) -> float:
    """torch's default follows the input's type. For half precision, it also follows the version of torch."""
    types = {module.tensors["weight"].torch_type} if "weight" in module.tensors else module.weight_types
    dtype, *others = sorted(types) or ["float32"]
    if others or dtype not in ("float32", "float64"):
        raise UnsupportedError(
            f"A {module.name} has no eps, so torch chooses one by the type of its input. The weights are "
            f"{' and '.join([dtype, *others])}, which does not settle it.",
            "Set its `eps` to the number that it had in training, and save the policy again.",
        )
    return default_rms_epsilon(dtype)
