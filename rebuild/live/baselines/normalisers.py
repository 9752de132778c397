"""Chooses the VecNormalize of a live model, and holds normalisers to what the model shows of its training."""

import pickle
from typing import Any, NamedTuple

import numpy as np

from rebuild.errors import OptionError, UnsupportedError
from rebuild.live.baselines.wrappers import vec_envs
from rebuild.options import Options
from rebuild.readers.baselines import vecnormalize
from rebuild.readers.baselines.evidence import MISSED, REPRODUCED, Evidence, is_too_few, too_few
from rebuild.readers.baselines.vecnormalize import Statistics, VecNormalize
from rebuild.readers.common.notes import Notes
from rebuild.tracing.refusals import running_their_code

_GIVE = "Pass vecnormalize=FILE or the object, or vecnormalize=False if it normalised no observation."
_LOAD = "Pass env=VecNormalize.load(FILE, env), with the file that training saved."
_KEEP = (
    "`model.save` does not keep these statistics. Pass the environment that training ran in, or give this "
    "wrapper the `obs_rms` of that one."
)


class History(NamedTuple):
    """What a live model shows of its training."""

    evidence: Evidence
    env: Any
    """The model's own environment, if it has one."""

    @property
    def ran_in_env(self) -> bool:
        """`load` and `set_env` discard the last observation, unless they are told not to."""
        return self.env is not None and self.evidence.saved.data.get("_last_obs") is not None

    @property
    def shows_wrappers(self) -> bool:
        """Whether the model has had no other environment than its own."""
        return self.ran_in_env or (self.env is not None and not self.evidence.saved.steps)


def vecnormalizes(env: Any) -> list[Any]:
    return [wrapper for wrapper in vec_envs(env) if "norm_obs" in vars(wrapper)]


def statistics_of(live: Any, label: str) -> VecNormalize:
    with running_their_code("Its `save` must work.", "Could not save the VecNormalize in memory"):
        pickled = pickle.dumps(live)
    return vecnormalize.parse(pickled, label)


def choose(history: History, options: Options, notes: Notes) -> Any:
    """The VecNormalize object to build in, if there is one."""
    found, evidence = vecnormalizes(history.env), history.evidence
    if options.vecnormalize is not None:
        return options.vecnormalize if hasattr(options.vecnormalize, "normalize_obs") else None
    if options.no_vecnormalize:
        if found or evidence.used:
            notes.specific.append(
                "The model has a VecNormalize that is not built in: unless it normalised only rewards, you "
                "must normalise each observation yourself."
            )
        return None
    normalising = [wrapper for wrapper in found if wrapper.norm_obs]
    if len(normalising) > 1:
        raise UnsupportedError(
            "The model's environment normalises observations twice.",
            "Pass vecnormalize=False and normalise them yourself.",
        )
    if found:
        return (normalising or found)[0]
    if evidence.used and evidence.saved.is_off_policy and history.ran_in_env:
        seen = "The model's last observation looks normalised, but its environment has no VecNormalize."
        notes.doubt("statistics", seen, _GIVE)
    elif evidence.used:
        problem = "The model was trained under VecNormalize, and has none in its environment now."
        raise OptionError(problem, _GIVE)
    elif evidence.is_undecided and not history.shows_wrappers:
        evidence.doubt_if_shrunk(notes, _GIVE)
    return None


def check_absence(history: History, notes: Notes) -> None:
    """Doubt an `env=` that has no VecNormalize, if the model shows signs of one."""
    evidence, own = history.evidence, vecnormalizes(history.env)
    if any(wrapper.norm_obs for wrapper in own):
        seen = "The model's environment has a VecNormalize, and `env` has none."
        notes.doubt("statistics", seen, "Pass env=model.get_env().")
    elif evidence.used and not own:
        seen = "The model shows that it was trained under VecNormalize, and `env` has none."
        notes.doubt("statistics", seen, _LOAD)
    elif evidence.is_undecided and not history.shows_wrappers:
        evidence.doubt_if_shrunk(notes, _LOAD)


def check_vecnormalize(statistics: VecNormalize, live: Any, history: History, notes: Notes) -> None:
    """Check statistics against the model's training. `live` is their object, or None for a file."""
    evidence = history.evidence
    trained_under = vecnormalizes(history.env) if history.ran_in_env else []
    if live in trained_under:
        # Training can run under statistics that are frozen, whatever they have seen.
        if live.training and statistics.is_fresh:
            evidence.refuse_contradicted(statistics)
        if live.training and statistics.statistics and evidence.error(statistics) > REPRODUCED:
            evidence.check_history(statistics, notes)
    elif history.ran_in_env and statistics.statistics and (trained_under or not evidence.used):
        evidence.refuse_contradicted(statistics)
        own = (statistics_of(wrapper, "the model's environment") for wrapper in trained_under)
        if not any(statistics.distance(other) <= MISSED for other in own):
            notes.doubt(
                "statistics",
                "The VecNormalize does not normalise as the environment does that the model was trained in.",
                "Leave vecnormalize= out, or pass env=model.get_env().",
            )
    else:
        evidence.check(statistics, notes)


def check_normalize_observation(wrapper: Any, own: list[Any], history: History, notes: Notes) -> None:
    """Check a NormalizeObservation of `env=`. `own` are the ones in the model's environment."""
    running, steps = wrapper.obs_rms, history.evidence.steps_of_each_env
    is_fresh = not running.mean.any() and bool(np.all(running.var == 1))
    if is_too_few(running.count, is_fresh, steps):
        notes.doubt("statistics", too_few("The NormalizeObservation", running.count, steps), _KEEP)
    elif history.ran_in_env and own and all(_distance(wrapper, other) > MISSED for other in own):
        notes.doubt(
            "statistics",
            "The NormalizeObservation has other statistics than the one that the model was trained under.",
            "Pass env=model.get_env().",
        )


def _distance(wrapper: Any, other: Any) -> float:
    return _running_statistics(wrapper).distance(_running_statistics(other))


def _running_statistics(wrapper: Any) -> Statistics:
    running = wrapper.obs_rms
    return Statistics(running.mean, np.sqrt(running.var + wrapper.epsilon), np.asarray(np.inf))
