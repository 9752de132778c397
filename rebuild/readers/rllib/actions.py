"""From the network's output to the action that the environment receives."""

import math
from dataclasses import dataclass

import numpy as np

from rebuild.compose import activations
from rebuild.errors import GraphError
from rebuild.graph import ports
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, constant
from rebuild.readers.common.heads import Head, best, clip_to_bounds
from rebuild.readers.common.notes import Notes
from rebuild.readers.common.spaces import Box, Discrete, Leaf, MultiDiscrete
from rebuild.readers.rllib.saved import Config, refuse


@dataclass(frozen=True)
class ActionScaling:
    """What happens to an action between the policy and the environment."""

    space: Leaf
    normalize: bool
    clip: bool

    @classmethod
    def from_settings(cls, space: Leaf, settings: Config) -> "ActionScaling":
        normalize = bool(settings["normalize_actions"])
        return cls(space, normalize, clip=bool(settings["clip_actions"]) and not normalize)

    @property
    def uses_bounds(self) -> bool:
        return self.normalize or self.clip


def choose(logits: Value, space: Leaf, notes: Notes, *, means_only: bool, squash: bool = False) -> Head:
    """The policy's own action with explore=False, given the inputs of its distribution.

    A Gaussian's inputs are the means and then, unless they are free parameters, the log deviations.
    """
    if isinstance(space, Discrete | MultiDiscrete) and space.start:
        notes.specific.append(
            "Actions count from 0, as RLlib's do: it ignores the start of the action space."
        )
    if isinstance(space, Discrete):
        _require_width(logits, space.n)
        notes.built_in.append("the best-scoring action")
        return best(logits)
    if isinstance(space, MultiDiscrete):
        return _categories(logits, space.nvec, space.shape, notes)
    assert isinstance(space, Box)
    size = math.prod(space.shape)
    if space.dtype.kind == "i":
        count = int(space.high.max()) - int(space.low.min()) + 1
        _require_width(logits, count * size)
        return _categories(logits, (count,) * size, space.shape, notes)
    if space.dtype.kind != "f":
        refuse(f"An action space of {space.dtype}")
    _require_width(logits, size if means_only else 2 * size)
    mean = logits.slice(0, size).reshape(*space.shape)
    notes.built_in.append("the tanh of the mean" if squash else "the mean of the distribution")
    return Head(activations.tanh(mean) if squash else mean, ports.Box(), {"mean": lambda: mean})


def stochastic(head: Head, logits: Value, free_log_std: Array | None = None, limit: float = np.inf) -> Head:
    """The head of a policy that explores by sampling from a plain Gaussian or a categorical distribution."""
    if "mean" not in head.extra_outputs:
        return head._replace(has_logits=True)
    log_std = logits.chunk(2)[1] if free_log_std is None else constant(free_log_std, "log_std")
    log_std = log_std.reshape(*head.action.shape)
    return head.with_output("log_std", lambda: log_std if limit == np.inf else log_std.clip(-limit, limit))


def scale(head: Head, scaling: ActionScaling, notes: Notes) -> Head:
    space = scaling.space
    if not isinstance(space, Box):
        return head
    is_integer = space.dtype.kind == "i"
    x = head.action.cast("float32")
    bounded = bool(np.isfinite(space.low).all() and np.isfinite(space.high).all())
    rescales = scaling.normalize and bounded and space.dtype.name in ("float32", "float64")
    if rescales:
        x = _rescaled(x, space)
        notes.built_in.append("rescaling from [-1, 1] to the action bounds")
    elif scaling.normalize and is_integer:
        x = x + constant(space.low, "action_low")
    if rescales or scaling.clip:
        x = clip_to_bounds(x, space.low, space.high, notes)
        port = space.port_space()
    else:
        port = ports.Box()
        if not is_integer and np.isfinite([space.low, space.high]).any():
            why = "an infinite bound turns off" if scaling.normalize and not bounded else "the settings omit"
            notes.specific.append(f"Actions can leave their bounds, as in RLlib, where {why} clipping.")
    return head._replace(action=x.cast("int64") if is_integer else x, space=port)


def _rescaled(x: Value, space: Box) -> Value:
    if np.all(space.low == -1) and np.all(space.high == 1):
        return x
    with np.errstate(over="ignore"):
        span = (space.high - space.low).astype(np.float32)
    if not np.isfinite(span).all():
        refuse("normalize_actions with these action bounds", "the distance between them overflows float32")
    return (x + 1.0) * constant(span / 2, "action_half_range") + constant(space.low, "action_low")


def _categories(logits: Value, counts: tuple[int, ...], shape: tuple[int, ...], notes: Notes) -> Head:
    _require_width(logits, sum(counts))
    notes.built_in.append("the best-scoring choice for each part of the action")
    head = best(logits, counts)
    return head._replace(action=head.action.reshape(*shape))


def _require_width(logits: Value, width: int) -> None:
    if logits.shape != (width,):
        raise GraphError(f"the network gives {logits.type}, and the action space needs {width} numbers")
