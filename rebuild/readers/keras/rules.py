"""The tables of what each class of Keras computes, and what a rule may ask of the call that it serves."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, TypeVar

from rebuild.containers.arrays import LazyTensor
from rebuild.errors import Advice, GraphError, NoRule, Remedy, UnsupportedError
from rebuild.graph.builder import Builder
from rebuild.graph.ports import Array
from rebuild.graph.values import Value
from rebuild.readers.common.notes import Notes
from rebuild.readers.keras.config import Layer, flatten

F = TypeVar("F", bound=Callable[..., Any])

DESCRIBE = Advice(
    "Describe the network with --architecture FILE. `rebuild inspect` lists the tensors.", Remedy.DESCRIPTOR
)
_REWRITE = Advice(
    "If you can, build the model without it, call `load_weights` on that, and save it again. Arithmetic on "
    "tensors is read, as in `v + a - keras.ops.mean(a, axis=1, keepdims=True)`, or with `tf.reduce_mean` in "
    "Keras 2. Or describe the network with --architecture FILE.",
    Remedy.DESCRIPTOR,
)

_NO_EFFECT = re.compile(
    r"name|trainable|dtype|autocast|batch_(input_)?shape|\w+_(initializer|regularizer|constraint)|seed"
    r"|(recurrent_)?dropout|unit_forget_bias|implementation|unroll|zero_output_for_mask"
    r"|(renorm_)?momentum|renorm_clipping|synchronized"
)
"""The settings that matter only to training or to speed, or that are dealt with for all layers at once."""


class Rule(NamedTuple):
    compute: Callable[..., Any]
    """Takes the `Call`, the call's arguments, and the layer's settings as keywords."""
    roles: Callable[[dict[str, Any]], Sequence[str]]
    """For these settings, Keras's names for the layer's own weights, in the order in which it saves them."""


LAYERS: dict[str, Rule] = {}
OPERATIONS: dict[str, Rule] = {}


def layer(*kinds: str, roles: Callable[[dict[str, Any]], Sequence[str]] = lambda _: ()) -> Callable[[F], F]:
    def register(compute: F) -> F:
        LAYERS.update(dict.fromkeys(kinds, Rule(compute, roles)))
        return compute

    return register


def operation(*names: str) -> Callable[[F], F]:
    """Names are the classes of Keras 3, TensorFlow's functions, and the ops of its graphs."""

    def register(compute: F) -> F:
        OPERATIONS.update(dict.fromkeys(names, Rule(compute, lambda _: ())))
        return compute

    return register


def with_bias(*roles: str) -> Callable[[dict[str, Any]], Sequence[str]]:
    return lambda settings: (*roles, "bias") if settings.get("use_bias", True) else roles


def is_operation(layer: Layer) -> bool:
    """Whether this is one of `keras.ops`, several of which share their class's name with a layer."""
    return layer.kind in OPERATIONS and "trainable" not in layer.settings


def rule_of(layer: Layer) -> Rule:
    rule = (OPERATIONS if is_operation(layer) else LAYERS).get(layer.kind)
    if layer.kind == "Lambda":
        refuse(f"The layer {layer} holds Python code, which rebuild never loads.")
    if not layer.is_stock:
        refuse(f"{layer} is custom code, which cannot be rebuilt from the file alone.")
    if rule is None:
        refuse(f"{layer} is custom code, or a part of Keras that rebuild does not know.")
    return rule


def refuse(problem: str) -> NoReturn:
    raise UnsupportedError(problem, _REWRITE)


@dataclass
class Context:
    """What holds for a whole file."""

    version: tuple[int, ...]
    """That of Keras, or empty if the file does not say."""
    backend: str
    has_channels_first: bool
    weights: Callable[[Layer], dict[str, LazyTensor]]
    run: Callable[["Context", Layer, list[Any], dict[str, Any]], Any]
    notes: Notes = field(default_factory=Notes)
    builder: Builder = field(default_factory=Builder)
    next_states: dict[Layer, dict[Value, Value]] = field(default_factory=dict)
    """For each stateful layer, its pieces of the builder's state, with their values after the call."""


@dataclass
class Call:
    """One call of a layer. Values hold one sample, so they lack Keras's first axis."""

    layer: Layer
    context: Context

    def apply(self, rule: Rule, args: list[Any], keywords: dict[str, Any]) -> Any:
        """The rule's result. A setting that it does not take, or one that it misses, stops it."""
        signature = inspect.signature(rule.compute)
        takes_all = any(part.kind is part.VAR_KEYWORD for part in signature.parameters.values())
        taken = {key: value for key, value in keywords.items() if takes_all or key in signature.parameters}
        for key, value in keywords.items():
            if key not in taken and value is not None and not _NO_EFFECT.fullmatch(key):
                raise NoRule(f"with the setting {key!r}")
        try:
            bound = signature.bind(self, *args, **taken)
        except TypeError as error:
            raise NoRule(f"with other settings or inputs than Keras's own ({error})") from None
        return rule.compute(*bound.args, **bound.kwargs)

    def run(self, setting: str, x: Value) -> Value:
        """The result of the layer that one of this layer's settings holds."""
        results = flatten(self.context.run(self.context, self.layer.inner[setting], [x], {}))
        if len(results) != 1:
            raise NoRule("around a layer that gives several results")
        result: Value = results[0]
        return result

    def weight(self, role: str, *shape: int) -> Array:
        tensor = self.context.weights(self.layer)[role]
        if tensor.shape != shape:
            raise GraphError(f"the config needs a {role} of {list(shape)}, and it is {list(tensor.shape)}")
        return tensor.read()

    def optional(self, role: str, *shape: int) -> Array | None:
        return self.weight(role, *shape) if role in self.context.weights(self.layer) else None


def promoted(parts: Sequence[Value]) -> list[Value]:
    """Beside a float, whole numbers and truth values become floats. Among themselves they would wrap."""
    if all(part.dtype != "float32" for part in parts):
        raise NoRule(f"in {parts[0].dtype}")
    return [part.cast("float32") for part in parts]


def axes_of(x: Value, axis: int | Sequence[int]) -> list[int]:
    """Keras's axes, which count the batch, as those of one sample, in order."""
    given = [axis] if isinstance(axis, int) else axis
    if not all(type(axis) is int and -x.rank - 1 <= axis <= x.rank for axis in given):
        raise GraphError(f"a batch of {x.type} has no axis {axis}")
    axes = sorted({axis % (x.rank + 1) - 1 for axis in given})
    if -1 in axes:
        raise NoRule("along the batch axis")
    return axes


def axis_of(x: Value, axis: int | Sequence[int]) -> int:
    axes = axes_of(x, axis)
    if len(axes) != 1:
        raise NoRule("along several axes")
    return axes[0]
