"""Works out a group's specs from a saved experiment, which records none."""

import functools
from collections.abc import Sequence
from typing import Any

from rebuild.bundle import Bundle
from rebuild.containers.records import expect
from rebuild.errors import DOWNLOAD, CheckpointError, GraphError, OptionError, UnsupportedError
from rebuild.options import Options
from rebuild.readers.benchmarl import bounds
from rebuild.readers.benchmarl.buffer import ReplayBuffer, buffer_of
from rebuild.readers.benchmarl.configs import SAME_RUN, read_configs
from rebuild.readers.benchmarl.files import ExperimentFiles
from rebuild.readers.benchmarl.policy import Group, Specs, doubt_training_mode
from rebuild.readers.benchmarl.tasks import Task
from rebuild.readers.benchmarl.transforms import check_transforms
from rebuild.readers.common.keys import Key, shown
from rebuild.readers.common.notes import Notes
from rebuild.readers.common.observations import Observation

_LIVE = "Restore the experiment and call `rebuild.extract(experiment)`, or pass --trust-code."


def read_experiment(saved: ExperimentFiles, options: Options) -> Bundle:
    configs = read_configs(saved.config)
    groups = [key.removeprefix("loss_") for key in map(str, saved.checkpoint) if key.startswith("loss_")]
    name = choose_group(groups, options.group)
    group = Group(configs, name, expect(saved.checkpoint[f"loss_{name}"], dict, "a loss"))
    task, buffer = Task(configs.task), buffer_of(saved.checkpoint, name)

    def attempt(observations: dict[Key, Observation]) -> Bundle:
        specs = Specs(
            observations,
            "action_mask" in buffer if buffer else task.is_masked,
            functools.partial(bounds.resolve_bounds, task, buffer, options),
        )
        notes = Notes(specific=list(saved.notes))
        check_transforms(saved.checkpoint, task, notes)
        doubt_training_mode(group.tensor_names, notes)
        if _order_matters(observations):
            names = ", ".join(".".join(key[1:]) for key in observations)
            notes.built_in.append(f"joining of {names}, in this order")
        bundle = group.bundle(specs, options, notes)
        if _order_matters(observations) and configs.is_on("collect_with_grad"):
            raise UnsupportedError(
                "With collect_with_grad, the replay buffer does not keep the order in which the policy joins "
                "the entries of its observation, and nothing else records it.",
                _LIVE,
            )
        return bundle

    candidates = _observations(group, task, buffer, options)
    for observations in candidates:
        try:
            return attempt(observations)
        except GraphError as error:
            failure = error
    entries = ", ".join(f"{shown(key)} of shape {list(entry.shape)}" for key, entry in candidates[0].items())
    problem = f"The policy does not fit the observation {entries or 'of the buffer'}: {failure.problem}."
    advice = SAME_RUN if task.suite else f"The task's observation_spec may differ. {_LIVE}"
    raise CheckpointError(problem, advice)


def _order_matters(observations: dict[Key, Observation]) -> bool:
    """Whether the model joins any entries, which it does only with those of the same rank."""
    return len({len(entry.shape) for entry in observations.values()}) < len(observations)


def choose_group(names: Sequence[str], wanted: str | None) -> str:
    if wanted in names or (wanted is None and len(names) == 1):
        return names[0] if wanted is None else wanted
    if not names:
        raise CheckpointError("The checkpoint has no group of agents.", DOWNLOAD)
    problem = "has several groups of agents" if wanted is None else f"has no group {wanted!r}"
    raise OptionError(f"The experiment {problem}.", f"Choose one with --group: {', '.join(names)}.")


def _observations(
    group: Group, task: Task, buffer: ReplayBuffer | None, options: Options
) -> list[dict[Key, Observation]]:
    """The sets of entries that the model may take. They differ in width, so at most one fits."""
    if buffer is None and not task.is_flat:
        raise UnsupportedError(
            f"The checkpoint has no replay buffer, so the observation's keys and the action masks of the "
            f"task {task.name!r} are unknown.",
            f"{_LIVE} Or save with exclude_buffer_from_checkpoint=False.",
        )
    agents = _agents(buffer.agents if buffer else group.models[0].agents(), options.agents)
    if buffer is None:
        return [{(group.name, "observation"): Observation((agents, group.models[0].input_width()))}]
    # A task may hide some of its environment's entries from the policy, as all of BenchMARL's own do.
    everything = buffer.observations()
    usual = {key: entry for key, entry in everything.items() if key[1] == "observation"}
    return [everything] if len(usual) in (0, len(everything)) else [everything, usual]


def _agents(recorded: int | None, given: Any) -> int:
    if recorded is None and given is None:
        raise OptionError(
            "With shared weights and no replay buffer, the checkpoint does not record the number of agents.",
            "Give it with --agents N.",
        )
    if recorded is not None and given not in (None, recorded):
        raise OptionError(f"--agents is {given}, but the group has {recorded} agents.", "Leave it out.")
    return int(given) if recorded is None else recorded
