"""What config.pkl says of an experiment."""

import itertools
from dataclasses import dataclass
from typing import Any

from rebuild.containers import pickles
from rebuild.containers.records import UNEXPECTED, Record, expect
from rebuild.errors import CheckpointError
from rebuild.readers.torchrl.modules import Module, kind_of

SAME_RUN = "Check that config.pkl and the checkpoint come from the same experiment."


@dataclass(frozen=True)
class Configs:
    """The inert task, and the inert configs of the algorithm, the policy's model and the experiment."""

    task: Any
    algorithm: Record
    model: Record
    experiment: Record

    def is_on(self, setting: str) -> bool:
        """One of the experiment's switches."""
        return bool(as_config(self.experiment)[setting])

    def algorithm_of(self, group: str) -> Module:
        return _member(self.algorithm, "benchmarl.EnsembleAlgorithmConfig", "algorithm_configs_map", group)

    def model_of(self, group: str) -> Module:
        return _member(self.model, "benchmarl.EnsembleModelConfig", "model_configs_map", group)


def read_configs(data: bytes) -> Configs:
    # The critic's config and the user's callbacks follow, and are left unread.
    parts = list(itertools.islice(pickles.load_all(data, "config.pkl"), 6))
    if len(parts) < 6:
        raise CheckpointError("config.pkl is truncated, or is not BenchMARL's.", UNEXPECTED)
    task, _task_config, algorithm, model, _seed, experiment = parts
    return Configs(task, *(expect(part, Record, "a config") for part in (algorithm, model, experiment)))


def as_config(saved: Any) -> Module:
    """A config is read as a module is: a class and its settings."""
    return Module(expect(saved, Record, "a config").callee, saved.attributes)


def _member(config: Record, ensemble: str, members: str, group: str) -> Module:
    if kind_of(config.callee) != ensemble:
        return as_config(config)
    if group not in config[members]:
        raise CheckpointError(f"The ensemble in config.pkl has nothing for the group {group!r}.", SAME_RUN)
    return as_config(config[members][group])
