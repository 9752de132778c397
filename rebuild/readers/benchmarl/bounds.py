"""The bounds of a continuous action, which BenchMARL stores nowhere."""

import numpy as np

from rebuild.errors import OptionError
from rebuild.graph.ports import Array
from rebuild.options import Options
from rebuild.readers.benchmarl.buffer import ReplayBuffer
from rebuild.readers.benchmarl.tasks import Task
from rebuild.readers.common.bounds import GIVEN, check_bounds, given_bounds
from rebuild.readers.common.notes import Notes
from rebuild.readers.torchrl.heads import Bounds

_GIVE = (
    "Pass the low and high of the environment's action spec with --action-low and --action-high: each a "
    "number, a JSON list over an action's elements, or a list of those with one for each agent."
)
_ROUNDING = 2.0**-22


def resolve_bounds(
    task: Task, buffer: ReplayBuffer | None, options: Options, shape: tuple[int, ...], notes: Notes
) -> Bounds:
    """The user's bounds, or else the task's, as far as the buffer bears them out."""
    if given := given_bounds(options, shape, _GIVE):
        origin, (low, high) = GIVEN, given
    elif known := task.bounds(shape[-1]):
        origin = f"of the {task.suite} task {task.name}"
        low, high = (np.broadcast_to(bound, shape) for bound in known)
    else:
        problem = f"BenchMARL does not save action bounds, and those of the task {task.name!r} are not known."
        raise OptionError(problem, _GIVE)
    # As the environment's spec holds them, so that the same bounds give the same bundle from any source.
    bounds = Bounds(*(bound.astype(np.float32).astype(np.float64) for bound in (low, high)))
    check_bounds(bounds.low, bounds.high, origin, _GIVE)
    sign = task.sign_of_another_scenario(shape[-1]) if options.action_low is None else ""
    if confirm(bounds, origin, buffer, sign, _GIVE):
        notes.built_in.append(f"the action bounds {origin}, which the replay buffer confirms")
    elif origin == GIVEN:
        evidence = (
            "The replay buffer's actions are within them, but it cannot show whether they are too wide."
            if buffer
            else "The checkpoint has no replay buffer to check them against."
        )
        notes.specific.append(f"The action bounds are those {origin}. {evidence}")
    else:
        notes.built_in.append(f"the action bounds {origin}")
        notes.not_seen = "another scenario, with other action bounds, that ran under this task's name"
    return bounds


def confirm(bounds: Bounds, origin: str, buffer: ReplayBuffer | None, sign: str, advice: str) -> bool:
    """Whether the buffer proves the bounds. With a `sign` of another scenario, it has to."""
    try:
        is_proven = buffer is not None and _is_proven(bounds, buffer)
    except _ContradictedError as error:
        raise OptionError(f"The action bounds {origin} are not those of training: {error}.", advice) from None
    if sign and not is_proven:
        problem = f"The action bounds {origin} may not apply. The task seems to run another scenario: {sign}."
        raise OptionError(problem, advice)
    return is_proven


class _ContradictedError(Exception):
    pass


@np.errstate(all="ignore")
def _is_proven(bounds: Bounds, buffer: ReplayBuffer) -> bool:
    """Whether the buffer proves the bounds. Raises _ContradictedError if it disproves them."""
    action = buffer.sample("action")
    slack = 1e-5 * np.maximum(np.abs(action), bounds.radius)
    if (outside := np.argwhere((action < bounds.low - slack) | (action > bounds.high + slack))).size:
        step, agent, element = outside[0]
        raise _ContradictedError(
            f"the replay buffer has {action[step, agent, element]:.6g} for element {element} of agent {agent}"
        )
    has_log_probs = all(name in buffer for name in ("loc", "scale", "log_prob"))
    if has_log_probs and _explains_log_probs(bounds, action, buffer):
        return True
    return "param" in buffer and _is_where_noise_was_clipped(bounds, action, buffer.sample("param"), slack)


def _explains_log_probs(bounds: Bounds, action: Array, buffer: ReplayBuffer) -> bool:
    """Whether every agent has TanhNormal samples that prove its bounds."""
    loc, scale = buffer.sample("loc"), buffer.sample("scale")
    saved = buffer.sample("log_prob").reshape(action.shape[:2])
    unit = (action - bounds.middle) / bounds.radius
    slope = 1 - unit**2
    deviations = (np.arctanh(unit) - loc) / scale
    log_prob = (-(deviations**2) / 2 - np.log(np.sqrt(2 * np.pi) * scale * slope * bounds.radius)).sum(-1)
    # How far the float32 rounding of an action can move its log-probability.
    rounding = _ROUNDING * (1 + np.abs(action) / bounds.radius) / slope
    error = 1e-4 + 4 * (rounding * (np.abs(deviations) / scale + 2)).sum(-1)
    # Warm-up steps are random, and have no scale. A saturated tanh has lost the sample that went into it.
    usable = ((scale > 0) & (slope > 1e-4)).all(-1)
    wrong = usable & (np.abs(log_prob - saved) > error)
    if (agents := np.flatnonzero(2 * wrong.sum(0) > usable.sum(0))).size:
        raise _ContradictedError(
            f"they do not give the log-probabilities that the replay buffer has for agent {agents[0]}"
        )
    return bool((usable & (error < 1e-2)).any(0).all())


def _is_where_noise_was_clipped(bounds: Bounds, action: Array, output: Array, slack: Array) -> bool:
    """Whether every bound shows: DDPG clips its noisy actions, so different outputs give the same extreme."""
    shown = []
    for extreme, bound in ((action.min(0), bounds.low), (action.max(0), bounds.high)):
        there = action == extreme
        varies = np.where(there, output, -np.inf).max(0) - np.where(there, output, np.inf).min(0) > 1e-2
        shown.append(varies & (there.sum(0) >= 3))
        if (wrong := np.argwhere(shown[-1] & (np.abs(extreme - bound) > slack.max(0)))).size:
            agent, element = wrong[0]
            raise _ContradictedError(
                f"element {element} of agent {agent} was clipped at {extreme[agent, element]:.6g}"
            )
    return bool(np.all(shown))
