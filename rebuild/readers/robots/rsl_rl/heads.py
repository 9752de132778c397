"""From the last layer of an rsl_rl actor to its deterministic action."""

import math

import numpy as np

from rebuild.compose.activations import softplus, tanh
from rebuild.errors import GraphError, OptionError, UnsupportedError
from rebuild.graph import ops
from rebuild.graph.ports import Box
from rebuild.graph.values import Value, apply, constant
from rebuild.readers.common.heads import Head
from rebuild.readers.robots.config import DESCRIBE, OWN_CONFIG, Config
from rebuild.readers.robots.rsl_rl.model import RoleNetwork, class_name
from rebuild.readers.robots.run import Run

_GAUSSIAN, _VARYING, _BETA, _SQUASHED = _HEADS = tuple(
    f"{kind}Distribution" for kind in ("Gaussian", "HeteroscedasticGaussian", "Beta", "SquashedGaussian")
)
_STDS = ("std", "log_std", "distribution.std_param", "distribution.log_std_param")


def read_head(run: Run, actor: RoleNetwork, y: Value) -> Head:
    distribution = actor.settings.section("distribution_cfg")
    distribution.allow_only("class_name|init_std|std_range|std_type|learn_std|action_range")
    std = next((name for name in _STDS if name in actor.own), None)
    kind = _kind(actor, _GAUSSIAN if std else _SQUASHED if "distribution.range_scale" in actor.own else "")
    if std:
        if (spread := constant(actor.own[std])).shape != y.shape:
            raise GraphError(f"{std} has {spread.size} elements, for an action of {y.size}")
        return _gaussian(y, spread, "log" in std, distribution)
    if not kind:
        return Head(y, Box())
    first, second = y.chunk(2)
    if kind == _VARYING:
        is_log = distribution.text("std_type", actor.settings.text("noise_std_type")) == "log"
        return _gaussian(first, second, is_log, distribution)
    if kind == _BETA:
        run.notes.built_in.append("the mean of the Beta distribution, in the action range")
        low, high = distribution.interval("action_range", (-1, 1))
        alpha, beta = softplus(first) + 1, softplus(second) + 1
        return Head(alpha / (alpha + beta) * (high - low) + low, Box(low, high))
    run.notes.built_in.append("tanh, scaled to the action range")
    scale, offset = (
        np.broadcast_to(actor.own[f"distribution.range_{name}"], first.shape) for name in ("scale", "offset")
    )
    space = Box.between(offset - scale, offset + scale)
    head = Head(tanh(first) * scale + offset, space, {"mean": lambda: first})
    if not distribution:
        return head
    low, high = _log_std_range(distribution, (math.exp(-5), math.exp(2)))
    return head.with_output("log_std", lambda: (tanh(second) + 1) * ((high - low) / 2) + low)


def _kind(actor: RoleNetwork, shown: str) -> str:
    """The head that the tensors show, or one that has none. Empty for a model that never samples."""
    settings = actor.settings
    named = class_name(settings.section("distribution_cfg"), _HEADS)
    name = "distribution_cfg" if named else "state_dependent_std"
    named = named or (_VARYING if settings.flag(name) else shown)
    if shown != ("" if named in (_VARYING, _BETA) else named):
        raise settings.misfit(name, f"the tensors of a {shown}" if shown else "none of that head's tensors")
    if not (named or settings):
        raise OptionError("The checkpoint has no std, so it does not show which head it has.", OWN_CONFIG)
    distribution = settings.values.get("distribution_cfg")
    # Isaac Lab writes a field that was never set as {}, but then the model still has its class.
    if not named and (distribution or (distribution == {} and not settings.get("class_name"))):
        raise OptionError(
            f"The checkpoint has no std, and {settings.place('distribution_cfg.class_name')} is missing, so "
            "nothing shows which head it has. rsl_rl takes that name out when it builds the policy.",
            f"Write it back into the file: {_VARYING} or {_BETA}.",
        )
    if not named and (actor.prefix or settings.flag("stochastic")):
        raise UnsupportedError("The policy has no std, which a stock one with its config has.", DESCRIBE)
    return named


def _gaussian(mean: Value, spread: Value, is_log: bool, distribution: Config) -> Head:
    def log_std() -> Value:
        # Only a `distribution_cfg`, from 5.0, has a range.
        low, high = _log_std_range(distribution, (1e-6, 1e6)) if distribution else (-80.0, 80.0)
        if is_log:
            return spread.clip(low, high)
        return apply(ops.Log, spread.clip(math.exp(low), math.exp(high)))

    return Head(mean, Box(), {"mean": lambda: mean, "log_std": log_std})


def _log_std_range(distribution: Config, default: tuple[float, float]) -> tuple[float, float]:
    low, high = distribution.interval("std_range", default)
    return math.log(max(low, 1e-6)), math.log(high)
