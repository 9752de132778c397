"""Whether the transforms of an experiment's test environment hold the statistics of its training."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rebuild.live.torchrl.transforms import unwrapped
from rebuild.readers.common.notes import Notes


def check_against_training(experiment: Any, used: Sequence[Any], notes: Notes) -> None:
    """BenchMARL trains on other copies of the task's transforms, and a checkpoint restores only those."""
    # A collector that was shut down has no environment any more.
    collects_alone = experiment.config.collect_with_grad
    trained_in = experiment.rollout_env if collects_alone else getattr(experiment.collector, "env", None)
    for transform in used:
        state = transform.state_dict()
        trained = [other.state_dict() for other in unwrapped(trained_in)[1] if type(other) is type(transform)]
        if trained and not any(_is_equal(state, other) for other in trained):
            notes.doubt(
                "statistics",
                f"The {type(transform).__name__} of the experiment's test environment has other statistics "
                "than that of its training, so the action would not be the trained one.",
                "Load its state from the transform of `experiment.collector.env`, and call "
                "`rebuild.extract(experiment)`.",
            )


def _is_equal(one: Any, other: Any) -> bool:
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_is_equal(one[key], other[key]) for key in one)
    if torch.is_tensor(one) and torch.is_tensor(other):
        return one.shape == other.shape and bool((one.cpu() == other.cpu()).all())
    return not (torch.is_tensor(one) or torch.is_tensor(other))
