"""From a saved model to a policy: its config, its observations, and the output that is the action."""

import functools
import re
from collections import Counter
from pathlib import Path
from typing import Any

from rebuild.bundle import Bundle, Provenance
from rebuild.containers import jsons
from rebuild.containers.archive import read_file
from rebuild.containers.arrays import checked_shape
from rebuild.containers.hdf5 import File
from rebuild.containers.source import Source
from rebuild.errors import Advice, CheckpointError, OptionError, Remedy, UnsupportedError, listed, printable
from rebuild.graph import ops
from rebuild.graph.ports import Discrete, DType, MultiBinary, Space
from rebuild.graph.values import Value
from rebuild.options import Options
from rebuild.passes.simplify import simplify
from rebuild.readers.common.infinite_variance import zero_infinite_variance
from rebuild.readers.keras import config, model, weights
from rebuild.readers.keras.config import Layer, Tensor, tensors_in
from rebuild.readers.keras.rules import DESCRIBE, Context, refuse

_NOT_SEEN = (
    "what the script around the model does, such as scaling the observation, applying a normaliser from "
    "another file, or masking moves"
)
_INPUT_TYPES: dict[str, DType] = {
    "uint8": "uint8", "int8": "int64", "int16": "int64", "int32": "int64", "int64": "int64"
}  # fmt: skip


def read(source: Source, file: File, options: Options) -> Bundle:
    saved, version = _saved_config(source, file, options)
    network = config.parse(saved)
    if not network.is_model:
        raise UnsupportedError(
            f"{source.path} holds a model of the custom class {network.kind}, whose code the file lacks.",
            Advice(
                "With `x = keras.Input(shape)`, save `keras.Model(x, model.call(x))`, and give that file. Or "
                "describe the network with --architecture FILE.",
                Remedy.DESCRIPTOR,
            ),
        )
    context = _context(file, network, version, has_own_config=options.config is None)
    output = _action_output(network, options.action_output, source.path)
    inputs = _declare_inputs(context, network, output, options)
    action = model.evaluate(context, network, inputs, output).cast("float32")
    state = {piece: value for pieces in context.next_states.values() for piece, value in pieces.items()}
    action, *updates = simplify([action, *state.values()], {x: x for x in (*inputs.values(), *state)})
    for piece, update in zip(state, updates, strict=True):
        context.builder.update(piece, update)

    notes = context.notes
    notes.built_in.insert(0, "the model's layers, as `predict` runs them")
    notes.not_seen, notes.lacks_head = _NOT_SEEN, True
    kind = "Sequential model" if network.kind == "Sequential" else "functional model"
    provenance = Provenance("Keras", kind, {"keras": version} if version else {})
    bundle = notes.bundle(zero_infinite_variance(context.builder.finish(action), notes), provenance)
    if options.head is None:
        bundle.settled(options.accept)  # Any other cause for a refusal comes first.
        raise _needs_head(source.path, action)
    return bundle


def _saved_config(source: Source, file: File, options: Options) -> tuple[dict[str, Any], str]:
    """The model's config, and the version of Keras if that is recorded."""
    version = file.text("", "keras_version") or ""
    if source.archive is not None:
        text, label = source.archive.read("config.json"), f"config.json in {source.path}"
        if "metadata.json" in source.archive:
            metadata = jsons.loads(source.archive.read("metadata.json"), f"metadata.json in {source.path}")
            version = metadata.get("keras_version", "")
    else:
        text, label = (file.text("", "model_config") or "").encode(), f"The config in {source.path}"
    if text and options.config is not None:
        raise OptionError(f"--config does not apply: {source.path} holds its own.", "Leave it out.")
    if options.config is not None:
        text, label = read_file(Path(options.config)), str(options.config)
    elif not text:
        raise _lacks_config(file)
    saved = jsons.loads(text, label)
    if not {"class_name", "config"} <= saved.keys():
        raise CheckpointError(
            f"{label} is not the config of a Keras model.", "Give what `model.to_json()` wrote."
        )
    return saved, printable(saved.get("keras_version", version))


def _lacks_config(file: File) -> CheckpointError | UnsupportedError:
    is_keras = file.texts("", "layer_names") or any("/vars/" in f"/{path}" for path in file.tensors)
    if not is_keras:
        return CheckpointError(f"{file.label} is an HDF5 file, but not one of Keras.", DESCRIBE)
    return UnsupportedError(
        f"{file.label} holds only the weights of a Keras model, without its activations and its wiring.",
        Advice(
            "Build the model, call `load_weights` on it, and `save` it whole. Or give the file that its "
            "`to_json()` wrote with --config FILE. Or describe the network with --architecture FILE.",
            Remedy.DESCRIPTOR,
        ),
    )


def _context(file: File, network: Layer, version: str, has_own_config: bool) -> Context:
    numbers = tuple(map(int, re.findall(r"\d{1,4}", version)[:2]))
    if numbers[:1] == (1,):
        raise UnsupportedError(
            f"{file.label} is from Keras {version}, and rebuild reads Keras 2 and 3.", DESCRIBE
        )
    root = "model_weights/" if "model_weights" in file.groups else ""
    is_by_name = root or file.texts("", "layer_names")
    find = (
        weights.ByName(file, network, root, has_own_config)
        if is_by_name
        else weights.ByClass(file, network, has_own_config)
    )
    has_channels_first = any(
        layer.settings.get("data_format") == "channels_first" for layer in network.walk()
    )
    backend = file.text("", "backend") or ""
    return Context(numbers, backend, has_channels_first, functools.cache(find), model.run)


def _by_name(structure: Any) -> dict[str, Tensor]:
    """A model's inputs or outputs by their keys, or else by their layers, numbered where one has several."""
    if isinstance(structure, dict) and all(isinstance(part, Tensor) for part in structure.values()):
        return structure
    tensors = tensors_in(structure)
    totals, seen, named = Counter(tensor.layer for tensor in tensors), Counter[str](), {}
    for tensor in tensors:
        named[f"{tensor.layer}:{seen[tensor.layer]}" if totals[tensor.layer] > 1 else tensor.layer] = tensor
        seen[tensor.layer] += 1
    return named


def _action_output(network: Layer, asked: str | None, path: Path) -> Tensor:
    outputs = _by_name(network.outputs)
    if asked is None and len(outputs) == 1:
        return next(iter(outputs.values()))
    # Where the outputs have keys, their layers' names serve too.
    if asked in (known := _by_name(tensors_in(network.outputs)) | outputs):
        return known[str(asked)]
    has = "several outputs that may be the action" if asked is None else f"no output {asked!r}"
    raise OptionError(f"{path} has {has}.", f"Choose one with --action-output: {listed(outputs)}.")


def _declare_inputs(context: Context, network: Layer, output: Tensor, options: Options) -> dict[str, Value]:
    """The values of the InputLayers that the action depends on. Several are the entries of a Dict."""
    calls = model.needed(network, [output])
    reached = {name for name, _ in calls}
    inputs = _by_name(network.inputs)
    used = {key: tensor.layer for key, tensor in inputs.items() if tensor.layer in reached}
    if unused := [key for key in inputs if key not in used]:
        context.notes.specific.append(
            f"The action does not depend on these inputs, which are left out: {listed(unused)}."
        )
    if options.obs_shape is not None and len(used) > 1:
        raise OptionError(
            f"--obs-shape does not apply to a model of several inputs: {listed(used)}.", "Leave it out."
        )
    values = {}
    for key, name in used.items():
        shape = _shape(key, network.inner[name].input_shape, options, is_alone=len(used) == 1)
        readers = [
            network.inner[other]
            for other, node in calls
            if other not in used.values()
            and Tensor(name, 0, 0) in tensors_in(list(network.nodes[other][node]))
        ]
        dtype, space = _type_and_space(network.inner[name], readers)
        x = context.builder.observation(dtype, shape, space, key=key if len(used) > 1 else None)
        values[name] = x.cast("bool") if isinstance(space, MultiBinary) else x
    return values


def _type_and_space(layer: Layer, readers: list[Layer]) -> tuple[DType, Space | None]:
    """How to declare an InputLayer, which `readers` take."""
    if readers and all(reader.kind == "Embedding" for reader in readers):
        return "int64", Discrete(min(reader.settings["input_dim"] for reader in readers))
    if layer.dtype == "bool":
        return "float32", MultiBinary()
    if layer.dtype not in _INPUT_TYPES and "float" not in layer.dtype:
        refuse(f"The input {layer.name!r} is of the type {layer.dtype}, which rebuild does not take.")
    return _INPUT_TYPES.get(layer.dtype, "float32"), None


def _shape(name: str, saved: list[int | None] | None, options: Options, is_alone: bool) -> tuple[int, ...]:
    shown = "unknown" if saved is None else str(saved).replace("None", "?")
    if options.obs_shape is None:
        if saved is None or None in saved:
            give = "Give it with --obs-shape, without the batch axis."
            advice = (
                give
                if is_alone
                else "Build the model with fixed shapes, load the weights, and save it again."
            )
            raise OptionError(
                f"The model leaves the shape of its input {name!r} open: it is {shown}.", advice
            )
        return checked_shape(saved)
    given = tuple(options.obs_shape)
    fits = saved is None or (
        len(saved) == len(given)
        and all(size in (None, other) for size, other in zip(saved, given, strict=True))
    )
    if not fits:
        raise OptionError(
            f"--obs-shape is {list(given)}, and the model's input is {shown}.", "Make them agree."
        )
    return given


def _needs_head(path: Path, result: Value) -> OptionError:
    last = result.before_reshape.op
    looks_like_scores = result.size > 1 and isinstance(last, ops.Linear | ops.Softmax | ops.Add | ops.Sub)
    hint = " Its last layer suggests scores." if looks_like_scores else ""
    return OptionError(
        f"{path} does not say whether its output, {result.type}, is the action, or scores such as "
        f"Q-values.{hint}",
        "Pass --head argmax if your script takes the arg-max, or --head none if the output is the action. "
        "There are also --head tanh and --head clip.",
    )
