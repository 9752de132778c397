"""What a checkpoint shows of the transforms of its task's environment, which are code and not saved."""

from collections.abc import Mapping
from typing import Any

from rebuild.errors import listed
from rebuild.readers.benchmarl.tasks import Task
from rebuild.readers.common.notes import Notes

_LIVE = "Call `rebuild.extract(experiment)` or pass --trust-code, which build the transforms in."


def check_transforms(checkpoint: Mapping[str, Any], task: Task, notes: Notes) -> None:
    if not task.suite:
        notes.not_seen = "the task's own code: environment transforms, or another order of the entries"
    if task.has_own_transforms:
        notes.doubt("wrappers", "The task has a get_env_transforms of its own, which is not built in.", _LIVE)
    elif names := _saved_state(checkpoint):
        notes.doubt(
            "wrappers",
            f"The checkpoint holds the state of environment transforms ({listed(names)}), such as an "
            "ObservationNorm has. They are not built in, so the policy may get other observations, or the "
            "environment other actions, than in training.",
            _LIVE,
        )


def _saved_state(checkpoint: Mapping[str, Any]) -> list[str]:
    """The names of the transforms' tensors that the collector saved. BenchMARL's own transforms have none."""
    collector = checkpoint.get("collector")
    saved = collector.get("env_state_dict") if isinstance(collector, dict) else None
    if not isinstance(saved, dict):
        return []
    return [str(name) for name, value in saved.items() if not _is_for_rewards(str(name), value)]


def _is_for_rewards(name: str, state: Any) -> bool:
    """Whether a state is only for rewards: RewardClipping's by its name, and a VecNorm's by its keys."""
    if name.endswith((".clamp_min", ".clamp_max")):
        return True
    return isinstance(state, dict) and all("reward" in str(key) for key in state)
