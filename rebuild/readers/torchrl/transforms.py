"""TorchRL's transforms, where they are modules of the policy."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rebuild.compose.layers import standardize
from rebuild.errors import TRUST_CODE, UnsupportedError
from rebuild.graph.ports import DType
from rebuild.graph.values import Value, concat, constant
from rebuild.readers.common.keys import Key
from rebuild.readers.common.torch_modules import Module
from rebuild.readers.torchrl import images
from rebuild.readers.torchrl.flow import Flow, ShapeHint
from rebuild.readers.torchrl.heads import fitted
from rebuild.symbolic_torch.samples import sample_axis


def _pairs(module: Module) -> list[tuple[Key, Key]]:
    """Each source and its target. A cast settles its targets only when it is first asked for them."""
    has_targets = module.get("_out_keys", module.get("out_keys")) is not None
    return list(zip(module.in_keys, module.out_keys if has_targets else module.in_keys, strict=True))


def _if_present(flow: Flow, module: Module) -> contextlib.AbstractContextManager[None]:
    return (
        flow.optional("missing_tolerance") if module.get("_missing_tolerance") else contextlib.nullcontext()
    )


def _each(
    flow: Flow,
    module: Module,
    function: Callable[[Value], Value],
    before: Callable[[ShapeHint], ShapeHint],
    is_view: bool = True,
    keeps_type: bool = False,
) -> None:
    """Apply `function` to each of the transform's entries."""
    for source, target in _pairs(module):
        with _if_present(flow, module):
            flow.map(source, target, function, before, is_view, keeps_type)


def _move(flow: Flow, module: Module, function: Callable[[Value], Value]) -> None:
    """A transform that only moves elements. It tells nothing of its entries' shapes."""
    _each(
        flow,
        module,
        lambda x: function(flow.plain(x, module)),
        lambda hint: ShapeHint(held_as=hint.held_as, takes_bytes=hint.takes_bytes, agents=hint.agents),
        keeps_type=True,
    )


def _image(rule: Callable[[images.Image, ShapeHint], Value], flow: Flow, module: Module) -> None:
    def write(target: Key, image: images.Image) -> None:
        keeps_type = rule is not images.to_tensor_image or module.get("dtype") == images.BYTES
        flow.write([target], [image.entry], lambda hint: [rule(image, hint)], True, keeps_type)

    for source, target in _pairs(module):
        with _if_present(flow, module):
            write(target, images.Image(flow, module, flow.entry(source), flow.byte_casts))


def _from_end(module: Module, setting: str, rank: int) -> int:
    dim = module.integer(setting)
    if dim >= 0:  # It counts from the batch axes of an environment, whose number is not known.
        raise UnsupportedError(f"A {module.name} with the positive dim {dim} is not supported.", TRUST_CODE)
    return sample_axis(module.name, dim, rank)


def _observation_norm(flow: Flow, module: Module) -> None:
    def normalize(x: Value) -> Value:
        x = flow.plain(x, module).cast("float32")
        loc, scale = (fitted(module.array(name), x, "an ObservationNorm") for name in ("loc", "scale"))
        flow.notes.built_in.append("ObservationNorm")
        if module.array("standard_normal"):
            return standardize(x, loc, scale)
        return x * constant(scale, "obs_scale") + constant(loc, "obs_loc")

    def before(hint: ShapeHint) -> ShapeHint:
        shape = module.array("loc").shape
        width = shape[-1] if hint.tentative and shape[-1:] > (1,) else hint.width
        return replace(hint, width=width, held_as="float32")

    _each(flow, module, normalize, before, is_view=False)


def _clip(flow: Flow, module: Module) -> None:
    def clip(x: Value) -> Value:
        low, high = (
            module.array(name) if module.has(name) else none
            for name, none in (("low", -np.inf), ("high", np.inf))
        )
        flow.notes.built_in.append("ClipTransform")
        x = flow.plain(x, module).cast("float32")
        return x.clip(fitted(low, x, "a ClipTransform"), fitted(high, x, "a ClipTransform"))

    _each(flow, module, clip, lambda hint: replace(hint, held_as="float32"), is_view=False)


def _flatten(flow: Flow, module: Module) -> None:
    def flatten(x: Value) -> Value:
        first, last = (_from_end(module, end, x.rank) for end in ("_first_dim", "_last_dim"))
        return x.reshape(*x.shape[:first], -1, *x.shape[last + 1 :])

    _move(flow, module, flatten)


def _unsqueeze(flow: Flow, module: Module) -> None:
    def unsqueeze(x: Value) -> Value:
        axis = _from_end(module, "_dim", x.rank + 1)
        return x.reshape(*x.shape[:axis], 1, *x.shape[axis:])

    _move(flow, module, unsqueeze)


def _squeeze(flow: Flow, module: Module) -> None:
    def squeeze(x: Value) -> Value:
        axis = _from_end(module, "_dim", x.rank)
        return x.select(0, axis) if x.shape[axis] == 1 else x

    _move(flow, module, squeeze)


def _permute(flow: Flow, module: Module) -> None:
    dims = module.integers("dims")
    _move(flow, module, lambda x: x.transpose(*range(x.rank - len(dims)), *dims))


def _cast(flow: Flow, module: Module) -> None:
    if module["dtype_out"] not in images.FLOATS:
        raise UnsupportedError(f"A {module.name} to {module['dtype_out']} is not supported.", TRUST_CODE)
    is_bytes = module["dtype_in"] == images.BYTES
    held_as: DType = "uint8" if is_bytes else "int64" if "int" in str(module["dtype_in"]) else "float32"
    if module.get("_in_keys") is None:  # It casts every entry of that type.
        flow.byte_casts += is_bytes
        return

    def cast(x: Value) -> Value:
        y = x.cast("float32")
        if x in flow.one_hot:
            flow.one_hot.add(y)
        return y

    def before(hint: ShapeHint) -> ShapeHint:
        return replace(hint, dtype="uint8" if is_bytes else hint.dtype, held_as=held_as)

    _each(flow, module, cast, before)


def _cat_tensors(flow: Flow, module: Module) -> None:
    if not module["_initialized"]:
        raise UnsupportedError("A CatTensors with no in_keys is not supported.", TRUST_CODE)
    entries = [flow.entry(key) for key in module.in_keys]

    def join(hint: ShapeHint) -> list[Value]:
        if module.integer("dim") == -1:
            parts = flow.side_by_side(entries, hint)
        else:
            parts = [entry.get(replace(hint, tentative=False)) for entry in entries]
        parts = [flow.plain(part, module) for part in parts]
        if any(part.dtype == "float32" for part in parts):
            parts = [part.cast("float32") for part in parts]
        return [concat(parts, _from_end(module, "dim", parts[0].rank))]

    if module.get("_del_keys"):
        flow.removed.update(module.in_keys)
    flow.write(module.out_keys, entries, join, keeps_type=True)


def _rename(flow: Flow, module: Module) -> None:
    """A key may be that of a whole group."""
    for source, target in _pairs(module):
        keys = [source, *(key for key in flow.entries if key[: len(source)] == source != key)]
        with _if_present(flow, module):
            for key in keys:
                flow.set(target + key[len(source) :], flow.entry(key))
        if not module.get("create_copy"):
            flow.removed.update(keys)


TRANSFORMS: dict[str, Callable[[Flow, Module], None]] = {
    "torchrl.ObservationNorm": _observation_norm,
    "torchrl.ClipTransform": _clip,
    "torchrl.ToTensorImage": functools.partial(_image, images.to_tensor_image),
    "torchrl.GrayScale": functools.partial(_image, images.gray_scale),
    "torchrl.Resize": functools.partial(_image, images.resize),
    "torchrl.FlattenObservation": _flatten,
    "torchrl.UnsqueezeTransform": _unsqueeze,
    "torchrl.SqueezeTransform": _squeeze,
    "torchrl.PermuteTransform": _permute,
    "torchrl.DoubleToFloat": _cast,
    "torchrl.DTypeCastTransform": _cast,
    "torchrl.CatTensors": _cat_tensors,
    "torchrl.RenameTransform": _rename,
}
