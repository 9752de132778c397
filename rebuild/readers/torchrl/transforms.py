"""TorchRL's transforms, where they are modules of the policy."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rebuild.containers.records import Global
from rebuild.errors import UnsupportedError
from rebuild.graph.layers import standardize
from rebuild.graph.ports import Layout
from rebuild.graph.values import Value, concat, constant
from rebuild.readers.report import TRUST_CODE
from rebuild.readers.torchrl.flow import Flow, Need
from rebuild.readers.torchrl.heads import fitted
from rebuild.readers.torchrl.layers import merged, sample_axis
from rebuild.readers.torchrl.modules import Module


def _each(
    flow: Flow,
    module: Module,
    function: Callable[[Value], Value],
    before: Callable[[Need], Need] = lambda need: Need(agents=need.agents),
) -> None:
    """Apply `function` to each of the transform's entries. By default, it tells nothing of their shapes."""
    for source, target in zip(module.in_keys, module.out_keys, strict=True):
        flow.map(source, target, function, before)


def _from_end(module: Module, setting: str, rank: int) -> int:
    dim = module.integer(setting)
    if dim >= 0:  # It counts from the batch axes of an environment, whose number is not known.
        raise UnsupportedError(f"A {module.name} with the positive dim {dim} is not supported.", TRUST_CODE)
    return sample_axis(module, dim, rank)


def _observation_norm(flow: Flow, module: Module) -> None:
    def normalize(x: Value) -> Value:
        loc, scale = (fitted(module.array(name), x, "an ObservationNorm") for name in ("loc", "scale"))
        flow.report.built_in.append("ObservationNorm")
        if module.array("standard_normal"):
            return standardize(x.cast("float32"), loc, scale)
        return x.cast("float32") * constant(scale, "obs_scale") + constant(loc, "obs_loc")

    def before(need: Need) -> Need:
        shape = module.array("loc").shape
        return replace(need, width=shape[-1]) if need.tentative and shape[-1:] > (1,) else need

    _each(flow, module, normalize, before)


def _clip(flow: Flow, module: Module) -> None:
    def clip(x: Value) -> Value:
        low, high = (
            module.array(name) if module.has(name) else none
            for name, none in (("low", -np.inf), ("high", np.inf))
        )
        flow.report.built_in.append("ClipTransform")
        return x.clip(fitted(low, x, "a ClipTransform"), fitted(high, x, "a ClipTransform"))

    _each(flow, module, clip, lambda need: need)


def _to_tensor_image(flow: Flow, module: Module) -> None:
    def convert(x: Value) -> Value:
        is_scaled = module["from_int"] or (module["from_int"] is None and x.dtype != "float32")
        x = x.cast("float32")
        if not module.get("shape_tolerant") or x.shape[-1] == 3:
            x = x.transpose(*range(x.rank - 3), -1, -3, -2)
        flow.report.built_in.append("ToTensorImage")
        return x / 255.0 if is_scaled else x

    layout: Layout | None = None if module.get("shape_tolerant") else "hwc"
    _each(flow, module, convert, lambda need: Need(layout=layout, dtype="uint8", agents=need.agents))


def _gray_scale(flow: Flow, module: Module) -> None:
    def convert(x: Value) -> Value:
        flow.report.built_in.append("GrayScale")
        if x.shape[-3] == 1:
            return x
        return (x * np.array([0.2989, 0.587, 0.114]).reshape(3, 1, 1)).sum(-3, keepdims=True)

    _each(flow, module, convert, lambda need: Need(layout="chw", agents=need.agents))


def _flatten(flow: Flow, module: Module) -> None:
    ends = ("_first_dim", "_last_dim")
    _each(flow, module, lambda x: merged(x, *(_from_end(module, end, x.rank) for end in ends)))


def _unsqueeze(flow: Flow, module: Module) -> None:
    def unsqueeze(x: Value) -> Value:
        axis = _from_end(module, "_dim", x.rank + 1)
        return x.reshape(*x.shape[:axis], 1, *x.shape[axis:])

    _each(flow, module, unsqueeze)


def _squeeze(flow: Flow, module: Module) -> None:
    def squeeze(x: Value) -> Value:
        axis = _from_end(module, "_dim", x.rank)
        return x.select(0, axis) if x.shape[axis] == 1 else x

    _each(flow, module, squeeze)


def _permute(flow: Flow, module: Module) -> None:
    dims = module.integers("dims")
    _each(flow, module, lambda x: x.transpose(*range(x.rank - len(dims)), *dims))


def _cast(flow: Flow, module: Module) -> None:
    if module["dtype_out"] not in (Global("torch", "float32"), Global("torch", "float64")):
        raise UnsupportedError(f"A {module.name} to {module['dtype_out']} is not supported.", TRUST_CODE)
    is_bytes = module["dtype_in"] == Global("torch", "uint8")
    if module.get("_in_keys") is not None:
        _each(
            flow,
            module,
            lambda x: x.cast("float32"),
            lambda need: replace(need, dtype="uint8") if is_bytes else need,
        )


def _cat_tensors(flow: Flow, module: Module) -> None:
    if not module["_initialized"] or module["unsqueeze_if_oor"]:
        raise UnsupportedError(
            "A CatTensors with no in_keys, or with unsqueeze_if_oor, is not supported.", TRUST_CODE
        )
    entries = [flow.entry(key) for key in module.in_keys]

    def join(need: Need) -> list[Value]:
        if module.integer("dim") == -1:
            parts = flow.side_by_side(entries, need)
        else:
            parts = [entry.get(replace(need, tentative=False)) for entry in entries]
        if any(part.dtype == "float32" for part in parts):
            parts = [part.cast("float32") for part in parts]
        return [concat(parts, _from_end(module, "dim", parts[0].rank))]

    flow.write(module.out_keys, entries, join)


def _rename(flow: Flow, module: Module) -> None:
    _each(flow, module, lambda x: x, lambda need: need)


TRANSFORMS: dict[str, Callable[[Flow, Module], None]] = {
    "torchrl.ObservationNorm": _observation_norm,
    "torchrl.ClipTransform": _clip,
    "torchrl.ToTensorImage": _to_tensor_image,
    "torchrl.GrayScale": _gray_scale,
    "torchrl.FlattenObservation": _flatten,
    "torchrl.UnsqueezeTransform": _unsqueeze,
    "torchrl.SqueezeTransform": _squeeze,
    "torchrl.PermuteTransform": _permute,
    "torchrl.DoubleToFloat": _cast,
    "torchrl.DTypeCastTransform": _cast,
    "torchrl.CatTensors": _cat_tensors,
    "torchrl.RenameTransform": _rename,
}
