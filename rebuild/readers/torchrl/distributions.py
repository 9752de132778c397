"""The distributions of a ProbabilisticActor, by their deterministic sample."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rebuild.compose import layers
from rebuild.compose.activations import log_sigmoid, tanh
from rebuild.containers.arrays import find_array
from rebuild.containers.records import describe
from rebuild.containers.torch_files import as_tensor
from rebuild.errors import TRUST_CODE, UnsupportedError
from rebuild.graph import ops
from rebuild.graph.ports import Array, Box, MultiBinary
from rebuild.graph.values import Value, apply, constant, elementwise
from rebuild.options import Options
from rebuild.readers.common.heads import Head
from rebuild.readers.common.keys import Key
from rebuild.readers.common.torch_modules import kind_of, numbers, refuse
from rebuild.readers.torchrl import heads
from rebuild.readers.torchrl.flow import Entry, Flow, ShapeHint
from rebuild.readers.torchrl.heads import Bounds

ONE_HOT = "the index of the one-hot action"

_TRUNCATED = ("torchrl.TruncatedNormal", "tensordict.TruncatedNormal")
_LEAST = 1e-6
"""The smallest scale, and the smallest probability, that a TruncatedNormal works with."""


@dataclass(frozen=True)
class Call:
    """The arguments of a distribution."""

    cls: Any
    entries: Mapping[str, Entry]
    settings: Mapping[str, Any]
    mask: Key | None
    flow: Flow
    takes_means: bool
    """Whether tensordict is 0.7 or later. Before, it took the mode of a distribution with bounds."""

    @property
    def reads(self) -> list[Entry]:
        options = self.flow.options
        uses_scale = "log_std" in options.outputs or options.sample or kind_of(self.cls) in _TRUNCATED
        return [entry for name, entry in self.entries.items() if name != "scale" or uses_scale]

    @property
    def gives_view(self) -> bool:
        rule = _RULES.get(kind_of(self.cls))
        return rule is not None and rule.head in (_normal, _DELTA.head)

    def value(self, name: str) -> Value:
        if name in self.entries:
            return self.entries[name].get(ShapeHint())
        if name not in self.settings:
            raise UnsupportedError(f"The {self.cls.name} is given no {name!r}.", TRUST_CODE)
        return constant(self.array(name, 0))

    def array(self, name: str, default: float) -> Array:
        saved = self.settings.get(name, default)
        if as_tensor(saved) is None and find_array(saved) is None:
            problem = f"A {self.cls.name} with {name}={describe(saved)} is not supported."
            raise UnsupportedError(problem, TRUST_CODE)
        return numbers(saved, f"{name} of {self.cls.name}")

    def bounds(self, x: Value) -> Bounds:
        low, high = ("min", "max") if {"min", "max"} & set(self.settings) else ("low", "high")
        return Bounds.of(self.array(low, -1.0), self.array(high, 1.0), x)


@dataclass(frozen=True)
class _Rule:
    head: Callable[[Call], Head]
    entries: str
    """The arguments that may come from the tensordict."""
    settings: str = ""
    """The arguments that may come from `distribution_kwargs`, whether they matter or not."""


def deterministic(call: Call) -> Head:
    rule = _RULES.get(kind_of(call.cls)) or refuse(call.cls, "The distribution")
    entries = [*call.entries, *(["mask"] if call.mask else [])]
    unknown = [name for name in entries if name not in rule.entries.split()]
    unknown += [name for name in call.settings if name not in (*rule.settings.split(), "validate_args")]
    if unknown:
        problem = f"A {call.cls.name} with the argument {describe(unknown[0])} is not supported."
        raise UnsupportedError(problem, TRUST_CODE)
    head = rule.head(call)
    head = head._replace(has_logits="scores" in head.extra_outputs)
    return one_hot(head, call.flow) if "OneHot" in call.cls.name else head


def note_exploration(classes: Iterable[str], options: Options) -> list[str]:
    """Notes on the exploration noise that --sample leaves out. `classes` name the policy's modules."""
    kinds = ("EGreedy", "AdditiveGaussian", "OrnsteinUhlenbeck")
    found = [name for name in classes if options.sample and name.startswith(kinds)]
    return [f"Only the distribution is sampled. The further noise of {name} is left out." for name in found]


def one_hot(head: Head, flow: Flow) -> Head:
    flow.notes.built_in.append(ONE_HOT)
    flow.one_hot.add(head.action)
    return head


def _normal(call: Call) -> Head:
    # IndependentNormal takes `tanh_loc`, and never applies it.
    loc = call.value("loc")
    return Head(loc, None, heads.gaussian_outputs(loc, lambda: call.value("scale")))


def _tanh_normal(call: Call) -> Head:
    loc = call.value("loc")
    bounds = call.bounds(loc)
    if call.array("tanh_loc", False):
        loc = heads.shifted(_limited(call, loc), bounds)
    elif {"min", "max"} & set(call.settings) and bounds.middle.any():
        raise UnsupportedError(
            "The TanhNormal has `min` and `max` that are not centred on zero. TorchRL 0.4 and 0.5 act "
            "differently on those, and the file does not record its version.",
            TRUST_CODE,
        )
    action = heads.squashed(loc, bounds, call.flow.notes, bool(call.array("safe_tanh", True)))
    return Head(action, bounds.box, heads.gaussian_outputs(loc, lambda: call.value("scale")))


def _limited(call: Call, loc: Value) -> Value:
    upscale = heads.fitted(call.array("upscale", 5.0), loc, "an upscale")
    return tanh(loc / upscale) * upscale


def _truncated_normal(call: Call) -> Head:
    """The mean, step by step as TorchRL has it: its clamps decide the action where loc is far outside."""
    if call.flow.options.sample:
        raise UnsupportedError("rebuild cannot sample a TruncatedNormal.", "Leave out --sample.")
    loc, scale = call.value("loc"), call.value("scale").clip(_LEAST, np.inf)
    if call.array("tanh_loc", False):
        loc = _limited(call, loc)
    ends = ("a", "b") if "a" in call.settings else ("low", "high")
    bounds = Bounds.of(call.array(ends[0], -1.0), call.array(ends[1], 1.0), loc)
    # No graph holds infinity, and a bound this far away does the same.
    limits = [(np.clip(bound, -1e12, 1e12) - loc) / scale for bound in (bounds.low, bounds.high)]
    below_low, below_high = (
        ((apply(ops.Erf, z * math.sqrt(0.5)) + 1.0) * 0.5).clip(_LEAST, 1 - _LEAST) for z in limits
    )
    at_low, at_high = (apply(ops.Exp, z * z * -0.5) * (2 * math.pi) ** -0.5 for z in limits)
    mean = (at_low - at_high) / (below_high - below_low).clip(_LEAST, 1 - _LEAST) * scale + loc
    call.flow.notes.built_in.append("mean of the truncated normal")
    call.flow.notes.specific.append(
        "Where loc lies more than three scales outside its bounds, a TruncatedNormal's mean is imprecise in "
        "float32, in TorchRL and in the export. From about five on, both leave the bounds."
    )
    return Head(mean, None, heads.gaussian_outputs(loc, lambda: scale))


def _beta(call: Call) -> Head:
    if not call.takes_means:
        problem = "Before tensordict 0.7 the action of a Beta is its mode, which is not supported."
        raise UnsupportedError(problem, TRUST_CODE)
    alpha, beta = call.value("concentration1"), call.value("concentration0")
    call.flow.notes.built_in.append("mean of the Beta distribution")
    mean = alpha / (alpha + beta)
    return Head(mean, Box.between(np.zeros(mean.shape), np.ones(mean.shape)))


def _tanh_delta(call: Call) -> Head:
    x = call.value("param")
    return heads.tanh_delta(x, call.bounds(x), call.flow.notes, bool(call.array("safe", True)))


def _bernoulli(call: Call) -> Head:
    name, threshold = ("probs", 0.5) if "probs" in call.entries else ("logits", 0.0)
    x = call.value(name)
    logits = apply(ops.Log, x) - apply(ops.Log, 1.0 - x) if name == "probs" else x
    is_set = elementwise(ops.Less, *((0.0, logits) if call.flow.options.sample else (threshold, x)))
    return Head(is_set.cast("float32"), MultiBinary(), {"scores": lambda: logits})


def _categorical(call: Call) -> Head:
    logits = apply(ops.Log, call.value("probs")) if "probs" in call.entries else call.value("logits")
    squeezes = kind_of(call.cls) in ("torchrl.OneHotCategorical", "tensordict.OneHotCategorical")
    if squeezes and logits.shape[-1] == 1:
        logits = logits.reshape(*logits.shape[:-1])
    if call.mask is None:
        return heads.greedy(logits, call.flow.notes)
    filler = float(call.array("neg_inf", -np.inf))
    if "probs" in call.entries and np.isfinite(filler):
        raise UnsupportedError(f"A {call.cls.name} with both probs and neg_inf is not supported.", TRUST_CODE)
    return heads.greedy(logits, call.flow.notes, call.flow.mask(call.mask, logits.shape), filler)


def _ordinal(call: Call) -> Head:
    scores = call.value("scores")
    if scores.shape[-1] > 1 << 12:
        raise UnsupportedError(f"An {call.cls.name} of more than {1 << 12} actions is not supported.")
    up_to = np.tri(scores.shape[-1])
    logits = layers.linear(log_sigmoid(scores), up_to) + layers.linear(log_sigmoid(-scores), 1 - up_to)
    return heads.greedy(logits, call.flow.notes)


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
    "torchrl.TruncatedNormal": _Rule(_truncated_normal, "loc scale", "low high scale upscale tanh_loc"),
    "tensordict.TruncatedNormal": _Rule(_truncated_normal, "loc scale", "a b scale"),
    "distributions.Beta": _Rule(_beta, "concentration1 concentration0", "concentration1 concentration0"),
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
