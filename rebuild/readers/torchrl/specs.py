"""The specs that TorchRL's modules keep of their outputs."""

from collections.abc import Mapping
from typing import Any

from rebuild.containers.records import Record, class_name, expect
from rebuild.errors import TRUST_CODE, UnsupportedError
from rebuild.graph.ports import Array, Discrete, MultiDiscrete
from rebuild.readers.common.heads import Head
from rebuild.readers.common.keys import Key, leaves
from rebuild.readers.common.notes import Notes
from rebuild.readers.common.torch_modules import Module, integers, kind_of, numbers
from rebuild.readers.torchrl import heads
from rebuild.readers.torchrl.heads import Bounds

_BOUNDED = ("torchrl.Bounded", "torchrl.BoundedContinuous", "torchrl.BoundedTensorSpec")
_UNBOUNDED = ("torchrl.Unbounded", "torchrl.UnboundedContinuous", "torchrl.UnboundedContinuousTensorSpec")
_CHOICES = (
    "torchrl.Categorical", "torchrl.OneHot", "torchrl.DiscreteTensorSpec", "torchrl.OneHotDiscreteTensorSpec",
)  # fmt: skip


def of_outputs(module: Module) -> Mapping[Key, Record]:
    """The spec of each output that has one."""
    found = leaves(module.get("_spec"), _branches, f"The spec of a {module.name}")
    return {key: expect(spec, Record, "a spec") for key, spec in found.items() if spec is not None}


def _branches(spec: Any) -> Mapping[Any, Any] | None:
    """The children of a composite spec. A stack of specs has a list of them, and counts as one leaf."""
    inner = spec.get("_specs") if isinstance(spec, Record) else None
    return inner if isinstance(inner, dict) else None


def shape_of(spec: Record) -> tuple[int, ...]:
    return integers(spec.get("shape", spec.get("_shape")), "the shape of a spec")


def bounds_of(spec: Record) -> tuple[Array, Array] | None:
    if kind_of(spec.callee) not in _BOUNDED:
        return None
    return numbers(spec["space"]["_low"], "a bound"), numbers(spec["space"]["_high"], "a bound")


def project(head: Head, spec: Record, notes: Notes) -> Head:
    """What a module with `safe=True` makes of its output."""
    kind = kind_of(spec.callee)
    if (saved := bounds_of(spec)) and head.action.dtype == "float32":
        bounds = Bounds.of(*saved, head.action)
        return heads.clipped(head, bounds, notes)
    if spec.get("mask") is None:
        fits = isinstance(head.space, Discrete) and kind in _CHOICES and head.space.n <= spec["space"]["n"]
        fits |= isinstance(head.space, MultiDiscrete) and kind == "torchrl.MultiOneHot"
        if fits or kind in _UNBOUNDED:
            return head
    problem = (
        f"A module with safe=True projects its output onto a {class_name(spec)}, which is not supported."
    )
    raise UnsupportedError(problem, TRUST_CODE)
