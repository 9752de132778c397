"""Whether the normalisers of a live TorchRL environment hold the statistics of training."""

from typing import Any

import torch

from rebuild.errors import UnsupportedError
from rebuild.live.loading import is_a
from rebuild.readers.common.notes import Notes

_LOAD = (
    "Pass the environment of training as env=, or load its statistics first: "
    "`env.transform.load_state_dict(trained_env.transform.state_dict())`."
)
_FEWEST_STEPS = 100
"""A policy does not record how long it trained. A reset or `check_env_specs` takes far fewer steps."""


def check_initialised(transform: Any) -> None:
    if is_a(transform, "ObservationNorm") and not transform.initialized:
        raise UnsupportedError("The environment's ObservationNorm has no statistics yet.", _LOAD)


def check_trained(transform: Any, notes: Notes) -> None:
    name, wrong = type(transform).__name__, "The policy would get other observations than in training."
    if is_a(transform, "ObservationNorm") and not transform.loc.any() and (transform.scale == 1).all():
        seen = f"The environment's {name} has a loc of 0 and a scale of 1, as before statistics are loaded."
        notes.doubt("statistics", f"{seen} {wrong}", _LOAD)
    if not is_a(transform, "VecNorm", "VecNormV2") or not getattr(transform, "stateful", True):
        return
    if not (count := _count(transform)):
        problem = f"The environment's {name} has seen no observation, so it has no statistics."
        raise UnsupportedError(problem, _LOAD)
    # With a decay, old steps fade, so a count need never pass the length of that window.
    window = 1 / (1 - transform.decay) if transform.decay < 1 else float("inf")
    if count <= 1 or count < min(_FEWEST_STEPS, window / 3):
        seen = f"The environment's {name} has a count of only {count:.0f}, as in a new environment."
        notes.doubt("statistics", f"{seen} {wrong}", _LOAD)


def _count(normaliser: Any) -> float:
    """The count of the entry that was seen most often. A reward is not seen at a reset."""
    if is_a(normaliser, "VecNormV2"):
        if (counts := getattr(normaliser, "_count", None)) is None:
            return 0.0
        found = [counts] if torch.is_tensor(counts) else counts.values(True, True)
    else:
        saved = {} if normaliser._td is None else normaliser._td.flatten_keys()
        found = [count for key, count in saved.items() if key.endswith("_count")]
    return max((float(count.max()) for count in found), default=0.0)
