"""Runs a model's layers on values, in the order in which they feed each other."""

import graphlib
from typing import Any

from rebuild import limits
from rebuild.errors import CheckpointError, GraphError, NoRule, UnsupportedError
from rebuild.graph.values import Value

# Importing these fills the tables of rules.
from rebuild.readers.keras import images, layers, operations, recurrent  # noqa: F401
from rebuild.readers.keras.config import Layer, Node, Tensor, flatten, mapped, tensors_in
from rebuild.readers.keras.rules import DESCRIBE, Call, Context, refuse, rule_of

_HALVES = ("float16", "bfloat16", "mixed_float16", "mixed_bfloat16")


def run(context: Context, layer: Layer, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The result of one call of a layer or a model: a value, or several in lists and dicts."""
    limits.spend(nodes=1)
    try:
        # The flag forces dropout, noise and the batch's own statistics on `predict`.
        if kwargs.get("training"):
            raise NoRule("that is called with training=True")
        kwargs = {key: value for key, value in kwargs.items() if key != "training" and _is_given(value)}
        if layer.is_model:
            return _run_inner_model(context, layer, args, kwargs)
        rule = rule_of(layer)
        _check_type(context, layer)
        result = Call(layer, context).apply(rule, args, layer.settings | kwargs)
        context.weights(layer)  # A layer that asked for none must have none.
        return result
    except NoRule as use:
        refuse(f"rebuild cannot follow {layer} {use}.")
    except GraphError as error:
        raise CheckpointError(
            f"{layer} does not fit its input or its weights: {error.problem}.", DESCRIBE
        ) from None


def _is_given(argument: Any) -> bool:
    """Keras 3 records a mask of None for each input."""
    return any(leaf is not None for leaf in flatten(argument)) or argument == []


def needed(model: Layer, results: list[Tensor]) -> list[tuple[str, int]]:
    """The calls that the results come from, as a layer's name and a node, each after those that it takes."""
    takes: dict[tuple[str, int], list[tuple[str, int]]] = {}
    pending = list(results)
    while pending:
        name, node, _ = pending.pop()
        if (name, node) not in takes:
            tensors = tensors_in(list(_node(model, name, node)))
            takes[name, node] = [(tensor.layer, tensor.node) for tensor in tensors]
            pending += tensors
    try:
        return list(graphlib.TopologicalSorter(takes).static_order())
    except graphlib.CycleError:
        raise GraphError(f"the layers of {model} feed each other in a circle") from None


def evaluate(context: Context, model: Layer, inputs: dict[str, Value], results: Any) -> Any:
    """The values of these tensors of a functional model, from those of its InputLayers."""
    values: dict[tuple[str, int], list[Value]] = {(name, 0): [x] for name, x in inputs.items()}

    def value(tensor: Tensor) -> Value:
        if not 0 <= tensor.position < len(given := values[tensor.layer, tensor.node]):
            raise GraphError(f"the layer {tensor.layer!r} has no result {tensor.position}")
        return given[tensor.position]

    for name, node in needed(model, tensors_in(results)):
        if (name, node) not in values:
            args, kwargs = mapped(list(_node(model, name, node)), value)
            values[name, node] = flatten(run(context, model.inner[name], args, kwargs))
            if model.kind == "Sequential" and len(values[name, node]) > 1:
                raise UnsupportedError(
                    f"{model.inner[name]} gives several results, and is a layer of a Sequential.",
                    "With `x = keras.Input(shape)`, call its layers on x, and save `keras.Model(x, action)`.",
                )
    return mapped(results, value)


def _node(model: Layer, name: str, node: int) -> Node:
    if name in model.inner and model.inner[name].kind == "InputLayer" and node == 0:
        return Node([], {})
    if not 0 <= node < len(model.nodes.get(name, ())):
        raise GraphError(f"{model} takes call {node} of a layer {name!r}, which its config does not have")
    return model.nodes[name][node]


def _run_inner_model(context: Context, model: Layer, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if kwargs or len(args) != 1:
        raise NoRule("that is called with more than its inputs")
    given, inputs = flatten(args[0]), tensors_in(model.inputs)
    if len(given) != len(inputs):
        raise GraphError(f"it takes {len(inputs)} inputs, not {len(given)}")
    keys = [sorted(side) if isinstance(side, dict) else None for side in (args[0], model.inputs)]
    if len(inputs) > 1 and keys[0] != keys[1]:
        raise NoRule("that is given its inputs under other keys than its own")
    if context.version[:1] != (2,) and not _is_sorted(model.outputs):
        # Keras 3 counts the results of a dict in the order of its keys, and those of an OrderedDict as given.
        raise NoRule("that gives a dict whose keys are not in alphabetical order")
    values = {
        tensor.layer: _conformed(x, model.inner[tensor.layer])
        for tensor, x in zip(inputs, given, strict=True)
    }
    return evaluate(context, model, values, model.outputs)


def _is_sorted(structure: Any) -> bool:
    if isinstance(structure, dict):
        return list(structure) == sorted(structure) and _is_sorted(list(structure.values()))
    return type(structure) is not list or all(map(_is_sorted, structure))


def _conformed(x: Value, input_layer: Layer) -> Value:
    """x as a model's input takes it. Keras would cast it, and add or drop a last axis of size one."""
    shape, dtype = input_layer.input_shape, input_layer.dtype
    if shape is not None and len(shape) != x.rank:
        raise NoRule(f"that is given {x.type} for its {input_layer}")
    if dtype in ("float32", "float64", *_HALVES):
        return x.cast("float32")
    if dtype != x.dtype:
        raise NoRule(f"that casts {x.type} to {dtype}")
    return x


def _check_type(context: Context, layer: Layer) -> None:
    if layer.dtype in _HALVES:
        context.notes.doubt(
            "precision",
            f"The model computes in {layer.dtype}. The export computes in float32, so its result differs in "
            "the third digit or so, and a close choice may go the other way.",
            "That is the network without the rounding.",
        )
    elif layer.dtype not in ("float32", "float64"):
        raise NoRule(f"in {layer.dtype}")
