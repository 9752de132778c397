"""The distributions of a ProbabilisticActor, by their deterministic sample."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rebuild.containers.records import describe
from rebuild.errors import UnsupportedError
from rebuild.graph import layers, ops
from rebuild.graph.activations import log_sigmoid, tanh
from rebuild.graph.ports import Array, MultiBinary
from rebuild.graph.values import Value, apply, constant, elementwise
from rebuild.readers.report import TRUST_CODE
from rebuild.readers.torchrl import heads
from rebuild.readers.torchrl.flow import Entry, Flow, Need
from rebuild.readers.torchrl.heads import Bounds, Head
from rebuild.readers.torchrl.modules import Key, kind_of, numbers, refuse

ONE_HOT = "TorchRL's action is one-hot. The export gives its index."


@dataclass(frozen=True)
class Call:
    """The arguments of a distribution."""

    cls: Any
    entries: Mapping[str, Entry]
    settings: Mapping[str, Any]
    mask: Key | None
    flow: Flow

    def value(self, name: str) -> Value:
        if name in self.entries:
            return self.entries[name].get(Need())
        if name not in self.settings:
            raise UnsupportedError(f"The {self.cls.name} is given no {name!r}.", TRUST_CODE)
        return constant(self.array(name, 0))

    def array(self, name: str, default: float) -> Array:
        return numbers(self.settings.get(name, default), f"{name} of {self.cls.name}")

    def bounds(self, x: Value) -> Bounds:
        low, high = ("min", "max") if {"min", "max"} & set(self.settings) else ("low", "high")
        return Bounds.of(self.array(low, -1.0), self.array(high, 1.0), x)


@dataclass(frozen=True)
class _Rule:
    head: Callable[[Call], Head]
    entries: str
    """The arguments that may come from the tensordict."""
    settings: str = ""
    """Those that may come from `distribution_kwargs`, whether they matter or not."""


def deterministic(call: Call) -> Head:
    rule = _RULES.get(kind_of(call.cls)) or refuse(call.cls, "The distribution")
    entries = [*call.entries, *(["mask"] if call.mask else [])]
    unknown = [name for name in entries if name not in rule.entries.split()]
    unknown += [name for name in call.settings if name not in (*rule.settings.split(), "validate_args")]
    if unknown:
        problem = f"A {call.cls.name} with the argument {describe(unknown[0])} is not supported."
        raise UnsupportedError(problem, TRUST_CODE)
    if "OneHot" in call.cls.name:
        call.flow.report.notes.append(ONE_HOT)
    return rule.head(call)


def _normal(call: Call) -> Head:
    # IndependentNormal takes `tanh_loc`, and never applies it.
    loc = call.value("loc")
    return Head(loc, None, heads.gaussian_outputs(loc, lambda: call.value("scale")))


def _tanh_normal(call: Call) -> Head:
    loc = call.value("loc")
    bounds = call.bounds(loc)
    if call.array("tanh_loc", False):
        upscale = heads.fitted(call.array("upscale", 5.0), loc, "an upscale")
        loc = heads.shifted(tanh(loc / upscale) * upscale, bounds)
    elif {"min", "max"} & set(call.settings) and bounds.middle.any():
        raise UnsupportedError(
            "The TanhNormal has `min` and `max` that are not centred on zero. TorchRL 0.4 and 0.5 act "
            "differently on those, and the file does not record its version.",
            TRUST_CODE,
        )
    action = heads.squashed(loc, bounds, call.flow.report, bool(call.array("safe_tanh", True)))
    return Head(action, bounds.box, heads.gaussian_outputs(loc, lambda: call.value("scale")))


def _tanh_delta(call: Call) -> Head:
    x = call.value("param")
    return heads.tanh_delta(x, call.bounds(x), call.flow.report, bool(call.array("safe", True)))


def _bernoulli(call: Call) -> Head:
    name, threshold = ("probs", 0.5) if "probs" in call.entries else ("logits", 0.0)
    return Head(elementwise(ops.Less, threshold, call.value(name)).cast("float32"), MultiBinary())


def _categorical(call: Call) -> Head:
    logits = apply(ops.Log, call.value("probs")) if "probs" in call.entries else call.value("logits")
    if kind_of(call.cls) == "torchrl.OneHotCategorical" and logits.shape[-1] == 1:
        logits = logits.reshape(*logits.shape[:-1])
    if call.mask is None:
        return heads.greedy(logits, call.flow.report)
    filler = float(call.array("neg_inf", -np.inf))
    if "probs" in call.entries and np.isfinite(filler):
        raise UnsupportedError(f"A {call.cls.name} with both probs and neg_inf is not supported.", TRUST_CODE)
    return heads.greedy(logits, call.flow.report, call.flow.mask(call.mask, logits.shape), filler)


def _ordinal(call: Call) -> Head:
    scores = call.value("scores")
    if scores.shape[-1] > 1 << 12:
        raise UnsupportedError(f"An {call.cls.name} of more than {1 << 12} actions is not supported.")
    up_to = np.tri(scores.shape[-1])
    logits = layers.linear(log_sigmoid(scores), up_to) + layers.linear(log_sigmoid(-scores), 1 - up_to)
    return heads.greedy(logits, call.flow.report)


_BOUNDS = "low high min max"
_DELTA = _Rule(lambda call: Head(call.value("param")), "param", "atol rtol batch_shape event_shape")
_CATEGORICAL = _Rule(_categorical, "logits probs", "grad_method")
_MASKED = _Rule(
    _categorical, "logits probs mask", "neg_inf grad_method use_cross_entropy padding_value padding_side"
)
_RULES = {
    "torchrl.TanhNormal": _Rule(
        _tanh_normal, "loc scale", f"{_BOUNDS} scale upscale tanh_loc event_dims safe_tanh"
    ),
    "torchrl.TanhDelta": _Rule(_tanh_delta, "param", f"{_BOUNDS} event_dims atol rtol safe"),
    "torchrl.IndependentNormal": _Rule(_normal, "loc scale", "scale upscale tanh_loc event_dim"),
    "distributions.Normal": _Rule(_normal, "loc scale", "scale"),
    "distributions.Bernoulli": _Rule(_bernoulli, "logits probs"),
    "torchrl.Delta": _DELTA,
    "tensordict.Delta": _DELTA,
    "distributions.Categorical": _CATEGORICAL,
    "distributions.OneHotCategorical": _CATEGORICAL,
    "torchrl.OneHotCategorical": _CATEGORICAL,
    "tensordict.OneHotCategorical": _CATEGORICAL,
    "torchrl.MaskedCategorical": _MASKED,
    "torchrl.MaskedOneHotCategorical": _MASKED,
    "torchrl.Ordinal": _Rule(_ordinal, "scores"),
    "torchrl.OneHotOrdinal": _Rule(_ordinal, "scores"),
}
