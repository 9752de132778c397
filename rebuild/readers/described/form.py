"""The descriptor as people write it: the bundle's format, with less that must be said."""

from typing import Annotated, Any, Literal, Union

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from rebuild.bundle import Provenance
from rebuild.compose import activations
from rebuild.graph import ops
from rebuild.graph.ports import DType, Layout, Noise, Role, Shape, Size, Space
from rebuild.readers.common.own_files import Remarks

PREVIOUS = "_"

Signed = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]
# Not tuples of fixed length: beside a bounded int in a union, those crash msgspec's garbage collection.
SizeOrPair = Size | Annotated[tuple[Size, ...], Meta(min_length=2, max_length=2)]
Sides = ops.Index | Annotated[tuple[ops.Index, ...], Meta(min_length=4, max_length=4)]
Epsilon = Annotated[float, Meta(ge=0, le=1e38)]


class _Strict(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class TensorName(_Strict, frozen=True, kw_only=True):
    """A tensor of the file. A transposed one ends in [in, out], as Flax, Haiku and Keras store kernels."""

    tensor: str
    transposed: bool = False


DescribedOperand = str | float | list[Any] | TensorName


class DescribedInput(_Strict, frozen=True, kw_only=True):
    """`obs`, an entry of a Dict observation, `action_mask` or `state`. Nodes use its `value` or name."""

    name: str = "obs"
    value: str | UnsetType = UNSET
    role: Role | UnsetType = UNSET
    dtype: DType | UnsetType = UNSET
    shape: Shape
    space: Space | None = None
    layout: Layout | None = None
    distribution: Noise | None = None


class DescribedOutput(_Strict, frozen=True, kw_only=True):
    """`action`, a further output or `next_state`. A dtype or shape that is given is checked."""

    name: str
    value: str = PREVIOUS
    dtype: DType | UnsetType = UNSET
    shape: Shape | UnsetType = UNSET
    space: Space | None = None


class Node(_Strict, frozen=True, kw_only=True, tag_field="op"):
    name: str | UnsetType = UNSET
    inputs: tuple[DescribedOperand, ...] = (PREVIOUS,)
    comment: str = ""

    @property
    def op(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def settings(self) -> dict[str, Any]:
        """The op's own attributes."""
        others = (*Node.__struct_fields__, "layer")
        return {field: getattr(self, field) for field in self.__struct_fields__ if field not in others}


Field = tuple[Any, ...]
"""A name, a type and perhaps a default."""

_LAYER: Field = ("layer", str | UnsetType, UNSET)
_AXIS: Field = ("axis", Signed, -1)
_STRIDE, _KERNEL = ("stride", SizeOrPair), ("kernel", SizeOrPair)
_PADDING: Field = ("padding", Sides | Literal["same"], 0)

# Where an op's attributes differ from a bundle's. What libraries disagree on has no default.
_RELAXED: dict[str, list[Field]] = {
    "linear": [_LAYER],
    "conv2d": [_LAYER, (*_STRIDE, 1), _PADDING, ("dilation", SizeOrPair, 1)],
    "layer_norm": [_LAYER],
    "max_pool2d": [_KERNEL, _STRIDE, _PADDING],
    "avg_pool2d": [_KERNEL, _STRIDE, _PADDING],
    "reshape": [("shape", tuple[Annotated[int, Meta(ge=-1, le=2**31 - 1)], ...])],
    "transpose": [("axes", tuple[Signed, ...])],
    "slice": [_AXIS, ("start", Signed, 0), ("stop", Signed | UnsetType, UNSET)],
    **{op: [_AXIS] for op in ("reduce_sum", "reduce_max", "argmax", "softmax", "concat")},
    "gather": [("axis", Signed)],
}

ACTIVATIONS = {
    "selu": activations.selu,
    "relu6": activations.relu6,
    "hardsigmoid": activations.hardsigmoid,
    "hardswish": activations.hardswish,
    "softsign": activations.softsign,
}

_CELL = "`x, weight_ih, weight_hh[, bias_ih, bias_hh]`: one step of torch's {}, which keeps its own state."
_SHORTHANDS: dict[str, tuple[str, list[Field]]] = {
    "lstm": (_CELL.format("LSTM"), [_LAYER]),
    "gru": (_CELL.format("GRU"), [_LAYER]),
    "batch_norm": (
        "`x, mean, variance, weight, bias`: batch norm with running statistics, for channels on axis 0.",
        [_LAYER, ("epsilon", Epsilon)],
    ),
    "standardize": ("`x, mean, std`: `(x - mean) / std`, as exact as float64 statistics are.", []),
    "reduce_mean": ("`x`: the mean along `axis`, which is removed.", [_AXIS]),
    **{name: (f"`x`: torch's {name}.", []) for name in ACTIVATIONS},
}


def _node_type(op: str, meaning: str, fields: list[Field]) -> type[Node]:
    made: Any = msgspec.defstruct(
        op, fields, bases=(Node,), tag=op, frozen=True, kw_only=True, namespace={"__doc__": meaning}
    )
    return made  # type: ignore[no-any-return]


def _fields(op: type[ops.Op]) -> list[Field]:
    fields: dict[str, Field] = {
        field.name: (field.name, field.type, *([] if field.required else [field.default]))
        for field in msgspec.structs.fields(op)
        if field.name not in ("name", "inputs")
    }
    return list((fields | {field[0]: field for field in _RELAXED.get(op.kind(), [])}).values())


NODE_TYPES = {
    **{
        name: _node_type(name, " ".join((op.__doc__ or "").split()), _fields(op))
        for name, op in ops.OPS.items()
    },
    **{name: _node_type(name, *definition) for name, definition in _SHORTHANDS.items()},
}
AnyNode: Any = Union[tuple(NODE_TYPES.values())]  # noqa: UP007


class DescribedPolicy(Remarks, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A policy as a list of nodes over one sample, which name the tensors in a file of weights."""

    schema: str = msgspec.field(name="$schema", default="")
    format: Literal["rebuild-bundle"] = "rebuild-bundle"
    version: Literal[1] = 1
    comment: str = ""
    rebuild_version: str | None = None
    provenance: Provenance | UnsetType = UNSET
    no_normalize: Annotated[
        bool,
        Meta(description="The network takes its observations without any normaliser that is left unused."),
    ] = False
    inputs: Annotated[tuple[DescribedInput, ...], Meta(min_length=1)]
    nodes: tuple[AnyNode, ...]
    outputs: tuple[DescribedOutput, ...] | UnsetType = UNSET
    graph_sha256: str | UnsetType = UNSET
    weights_sha256: str | UnsetType = UNSET
    metadata: dict[str, Any] = msgspec.field(default_factory=dict)
