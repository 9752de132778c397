"""A model's JSON config as a tree of layers, in one form for all versions of Keras."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rebuild import limits
from rebuild.errors import CheckpointError, GraphError

MODELS = ("Sequential", "Functional", "Model")
_INNER = ("layer", "backward_layer", "activation", "recurrent_activation")
"""The settings that may hold another layer."""
_PACKAGES = ("keras", "tf_keras", "tensorflow")


class Tensor(NamedTuple):
    """One result of one call of a layer. Keras's word for a call is a node."""

    layer: str
    node: int
    position: int


class Node(NamedTuple):
    """The arguments of one call: tensors and plain values, in lists and dicts."""

    args: list[Any]
    kwargs: dict[str, Any]


@dataclass(eq=False)
class Layer:
    """A layer, a model, or an operation on tensors."""

    kind: str
    """Its class."""
    name: str
    settings: dict[str, Any]
    is_stock: bool
    """False if the file says that the class is not Keras's. An .h5 file never says."""
    inner: dict[str, "Layer"] = field(default_factory=dict)
    """The layers of a model by name, or those that another layer holds by their setting."""
    nodes: dict[str, list[Node]] = field(default_factory=dict)
    """In a model, the calls of each layer."""
    inputs: Any = None
    outputs: Any = None
    """In a model, these two are tensors, alone or in lists and dicts."""

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}"

    @property
    def is_model(self) -> bool:
        return self.is_stock and self.kind in MODELS

    @property
    def dtype(self) -> str:
        """The name of its type or its policy, such as mixed_float16."""
        dtype = self.settings.get("dtype") or "float32"
        if isinstance(dtype, dict):
            return str(dtype["config"].get("name") or dtype["config"].get("mode") or dtype["class_name"])
        return str(dtype)

    @property
    def input_shape(self) -> list[int | None] | None:
        """The shape of one sample that the layer was told to take, if any."""
        shapes = map(self.settings.get, ("batch_shape", "batch_input_shape", "build_input_shape"))
        return next((shape[1:] for shape in shapes if shape is not None), None)

    def walk(self) -> Iterator["Layer"]:
        """This layer and all within it, in the config's order."""
        limits.spend(opcodes=1)
        yield self
        for layer in self.inner.values():
            yield from layer.walk()


def parse(saved: dict[str, Any]) -> Layer:
    return _Parser().layer(saved, 0)


def flatten(structure: Any) -> list[Any]:
    """The leaves of lists and dicts, in Keras's order."""
    if isinstance(structure, dict):
        structure = [structure[key] for key in sorted(structure)]
    return [leaf for part in structure for leaf in flatten(part)] if type(structure) is list else [structure]


def tensors_in(structure: Any) -> list[Tensor]:
    return [leaf for leaf in flatten(structure) if isinstance(leaf, Tensor)]


def mapped(structure: Any, values: Callable[[Tensor], Any]) -> Any:
    """The structure with each tensor replaced by what the function `values` gives for it."""
    if isinstance(structure, dict):
        return {key: mapped(part, values) for key, part in structure.items()}
    if type(structure) is list:
        return [mapped(part, values) for part in structure]
    return values(structure) if isinstance(structure, Tensor) else structure


def is_of_keras(saved: dict[str, Any]) -> bool:
    """Whether a saved class or function is Keras's or TensorFlow's, as far as the file says."""
    return str(saved.get("module", "keras")).partition(".")[0] in _PACKAGES


class _Parser:
    def __init__(self) -> None:
        self._shared: dict[int, Layer] = {}
        self._wired: set[Layer] = set()

    def layer(self, saved: dict[str, Any], depth: int) -> Layer:
        _check_depth(depth)
        if (identity := saved.get("shared_object_id")) in self._shared:
            return self._shared[identity]
        # Up to Keras 2.2.2, a Sequential's config is the list of its layers.
        config = {"layers": saved["config"]} if isinstance(saved["config"], list) else saved["config"]
        kind = str(saved["class_name"])
        layer = Layer(kind, str(config.get("name", kind)), {}, is_of_keras(saved))
        layer.is_stock &= kind not in MODELS or "layers" in config  # A user's subclass may be called Model.
        if layer.is_model:
            shape = config.get("build_input_shape") or (saved.get("build_config") or {}).get("input_shape")
            layer.settings = {
                "trainable": config.get("trainable", True),
                "build_input_shape": _decoded(shape),
            }
            self._model(layer, config, depth)
        else:
            for key, value in config.items():
                if key in _INNER and isinstance(value, dict) and value.get("class_name") != "function":
                    layer.inner[key] = self.layer(value, depth + 1)
                else:
                    layer.settings[key] = _decoded(value)
            _add_backward_layer(layer)
        if identity is not None:
            self._shared[identity] = layer
        return layer

    def _model(self, model: Layer, config: dict[str, Any], depth: int) -> None:
        for saved in config["layers"]:
            layer = self.layer(saved, depth + 1)
            name = saved.get("name", layer.name)
            if model.inner.setdefault(name, layer) is not layer or name in model.nodes:
                raise GraphError(f"{model} has two layers that are called {name!r}")
            model.nodes[name] = list(map(_node, saved.get("inbound_nodes", [])))
        if model.kind == "Sequential":
            _chain(model)
        else:
            is_keras_3 = any("args" in node for node in _saved_nodes(config))
            if not is_keras_3 and "module" not in config["layers"][0]:
                self._check_wired_once(model)
            model.inputs, model.outputs = (
                _references(config[key]) for key in ("input_layers", "output_layers")
            )
            _count_nodes_from_zero(model, is_keras_3)
            if is_keras_3:
                _check_every_node_is_used(model)

    def _check_wired_once(self, model: Layer) -> None:
        if shared := [layer for layer in model.inner.values() if layer in self._wired]:
            raise CheckpointError(
                f"{shared[0]} is part of two models, and an .h5 file of Keras 2 has its wiring in only one.",
                "Build the model, call `load_weights` on it, and save it as a .keras file.",
            )
        self._wired.update(layer for layer in model.inner.values() if layer.kind != "InputLayer")


def _chain(model: Layer) -> None:
    """Wire a Sequential as the functional model that it stands for."""
    first = next(iter(model.inner.values()))
    if first.kind != "InputLayer":
        # Its first layer has the shape, unless the model learned that from its first call.
        if first.is_model:
            first = first.inner[tensors_in(first.inputs)[0].layer]
        shape = model.input_shape if first.input_shape is None else first.input_shape
        dtype = "float32" if first.input_shape is None or "float" in first.dtype else first.dtype
        settings = {"batch_shape": None if shape is None else [None, *shape], "dtype": dtype}
        name = f"{model.name}/input"  # Keras allows no slash in the name of a layer.
        model.inner = {name: Layer("InputLayer", name, settings, True), **model.inner}
    tensors = [Tensor(name, 0, 0) for name in model.inner]
    model.nodes |= {after.layer: [Node([before], {})] for before, after in itertools.pairwise(tensors)}
    model.inputs, model.outputs = tensors[0], tensors[-1]


def _saved_nodes(config: dict[str, Any]) -> Iterator[Any]:
    return (node for saved in config["layers"] for node in saved["inbound_nodes"] if isinstance(node, dict))


def _add_backward_layer(layer: Layer) -> None:
    """Keras 2 saves only one of a Bidirectional's layers, where the other is its mirror image."""
    if layer.kind == "Bidirectional" and "backward_layer" not in layer.inner:
        forward = layer.inner["layer"]
        backwards = {"go_backwards": not forward.settings.get("go_backwards")}
        layer.inner["backward_layer"] = replace(forward, settings=forward.settings | backwards)


def _used(model: Layer) -> list[Tensor]:
    return tensors_in([model.outputs, *(list(node) for nodes in model.nodes.values() for node in nodes)])


def _check_every_node_is_used(model: Layer) -> None:
    """Early releases of Keras 3 count a layer's calls in other models too, but do not list them."""
    used = {(tensor.layer, tensor.node) for tensor in _used(model)}
    for name, nodes in model.nodes.items():
        if any((name, node) not in used for node in range(len(nodes))):
            raise CheckpointError(
                f"The config of {model} numbers the calls of its layer {name!r} wrongly.",
                "With a newer Keras, build the model, call `load_weights` on it, and save it again.",
            )


def _count_nodes_from_zero(model: Layer, is_keras_3: bool) -> None:
    """An inner model may count its own wiring as node 0, though the config does not list that node.

    Keras 3 does so among the outputs alone. Keras 2 does so everywhere, for some kinds of model: as every
    listed node is used, the lowest number that is used tells.
    """
    used, first = _used(model), {}
    for name, layer in model.inner.items():
        if layer.is_model and is_keras_3:
            first[name] = int(layer.kind != "Sequential")
        elif layer.is_model:
            first[name] = min([1, *(tensor.node for tensor in used if tensor.layer == name)])

    def renumbered(tensor: Tensor) -> Tensor:
        return tensor._replace(node=tensor.node - first.get(tensor.layer, 0))

    model.outputs = mapped(model.outputs, renumbered)
    if not is_keras_3:
        for nodes in model.nodes.values():
            nodes[:] = (Node(*mapped(list(node), renumbered)) for node in nodes)


def _node(saved: Any) -> Node:
    if isinstance(saved, dict) and saved.keys() == {"args", "kwargs"}:
        return Node(_decoded(saved["args"]), _decoded(saved["kwargs"]))
    # In Keras 2, each tensor of the first argument is followed by all the other arguments.
    kwargs: dict[str, Any] = {}

    def first_argument(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: first_argument(value) for key, value in part.items()}
        if not _is_reference(part[:3]) and part[:1] != ["_CONSTANT_VALUE"]:
            return [first_argument(value) for value in part]
        kwargs.update(*map(_references, part[3:]))
        return _decoded(part[2]) if part[0] == "_CONSTANT_VALUE" else Tensor(*part[:3])

    first = first_argument(_decoded(saved))
    return Node(first if type(first) is list and len(first) == 1 else [first], kwargs)


def _is_reference(saved: Any) -> bool:
    return isinstance(saved, list) and list(map(type, saved)) == [str, int, int]


def _references(saved: Any) -> Any:
    """`saved` with each [layer, node, position] as a tensor."""
    saved = _decoded(saved)
    if isinstance(saved, dict):
        return {key: _references(value) for key, value in saved.items()}
    if _is_reference(saved):
        return Tensor(*saved)
    return [_references(value) for value in saved] if isinstance(saved, list) else saved


def _check_depth(depth: int) -> None:
    if depth > limits.NESTING:
        raise CheckpointError(f"The model's config is past the limit of {limits.NESTING} levels.")


def _decoded(saved: Any, depth: int = 0) -> Any:
    """The value that Keras wrapped for JSON. Tuples and arrays become lists."""
    _check_depth(depth)
    if isinstance(saved, list):
        return [_decoded(value, depth + 1) for value in saved]
    match saved:
        case {"class_name": "__keras_tensor__", "config": {"keras_history": history}}:
            return Tensor(*history) if _is_reference(history) else history
        case (
            {"class_name": "__tuple__", "config": {"value": value}}
            | {"class_name": "__tuple__", "config": value}
            | {"class_name": "__tuple__", "items": value}
            | {"class_name": "__numpy__" | "__tensor__", "config": {"value": value}}
            | {"class_name": "TensorShape", "items": value}
            | {"type": "ndarray", "value": value}
        ):
            return _decoded(value, depth + 1)
        case {"class_name": "__slice__", "config": ends} | ({"start": _, "stop": _, "step": _} as ends):
            return slice(ends["start"], ends["stop"], ends["step"])
        case {"class_name": "__ellipsis__"}:
            return ...
        case dict():
            return {key: _decoded(value, depth + 1) for key, value in saved.items()}
    return saved
