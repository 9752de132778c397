"""One group's policy in a live BenchMARL experiment: read like its files if stock, and otherwise traced."""

from pathlib import Path
from typing import Any

from benchmarl.models.common import Model

from rebuild.bundle import Bundle, Provenance
from rebuild.containers import torch_files
from rebuild.live.benchmarl import statistics
from rebuild.live.loading import Keywords, Loaded
from rebuild.live.torchrl.environments import from_environment
from rebuild.live.torchrl.extract import inert
from rebuild.live.torchrl.inverse import Inverse
from rebuild.live.torchrl.tensordicts import LivePolicy
from rebuild.live.torchrl.transforms import as_keys
from rebuild.options import Options
from rebuild.readers import refusing_surprises
from rebuild.readers.benchmarl import bounds
from rebuild.readers.benchmarl.buffer import buffer_of
from rebuild.readers.benchmarl.configs import Configs
from rebuild.readers.benchmarl.experiment import choose_group
from rebuild.readers.benchmarl.policy import Group, Specs, doubt_training_mode
from rebuild.readers.benchmarl.tasks import Task
from rebuild.readers.common.notes import Notes
from rebuild.readers.torchrl.action_key import ActionKey
from rebuild.readers.torchrl.heads import Bounds
from rebuild.tracing.refusals import running_their_code

_FROM_FILE = (
    "Leave out --trust-code and give the bounds with --action-low and --action-high, or call "
    "`rebuild.extract(experiment)` where the scenario is set up."
)


def extract_loaded(loaded: Loaded, options: Options) -> Bundle:
    """Reloading builds the environment anew, and a stock one where the training script had replaced it."""
    experiment = loaded.live
    bundle = extract(experiment, options, Keywords())
    group = choose_group(list(experiment.group_map), options.group)
    space, algorithm = experiment.action_spec[group, "action"].space, experiment.algorithm_config
    algorithm = getattr(algorithm, "algorithm_configs_map", {}).get(group, algorithm)
    is_stock = experiment.task.get_env_fun.__module__.startswith("benchmarl.")
    if is_stock and hasattr(space, "low") and getattr(algorithm, "use_tanh_normal", True):
        ends = Bounds(*(end.cpu().double().numpy() for end in (space.low, space.high)))
        sign = Task(inert(experiment.task)).sign_of_another_scenario(ends.low.shape[-1])
        path = Path(experiment.config.restore_file)
        with refusing_surprises(path), path.open("rb") as file:
            buffer = buffer_of(torch_files.load(file, "the checkpoint"), group)
            bounds.confirm(ends, "of the environment that BenchMARL reloaded", buffer, sign, _FROM_FILE)
    return bundle


def extract(experiment: Any, options: Options, keywords: Keywords) -> Bundle:
    keywords.allow_only("a BenchMARL experiment")
    options.allow_only("a BenchMARL experiment that has its environment", "outputs", "group", "channels_last")
    group = choose_group(list(experiment.group_map), options.group)
    module = experiment.group_policies[group]
    with running_their_code("Check that it can evaluate.", "Could not read the experiment's environment"):
        input_spec = from_environment(experiment.test_env, as_keys(module.in_keys))
    # A checkpoint records no spaces or layouts, and the graph must be the one that it gives.
    input_spec.entries = {
        key: entry._replace(space=None, layout=None) for key, entry in input_spec.entries.items()
    }
    input_spec.inverse = Inverse.of(experiment.test_env, (group, "action"))
    used = [*input_spec.transforms, *(input_spec.inverse.transforms if input_spec.inverse else ())]
    statistics.check_against_training(experiment, used, input_spec.notes)
    # The module's own mode tells nothing: `experiment.policy` has the same parts, in another sequence.
    if any(part.training for part in module.modules() if isinstance(part, Model)):
        doubt_training_mode(module.state_dict(), input_spec.notes)
    live = LivePolicy(module, ActionKey((group, "action")), input_spec, options)

    def read() -> Bundle:
        configs = inert([experiment.algorithm_config, experiment.model_config, experiment.config])
        policy = Group(Configs(None, *configs), group, inert(experiment.losses[group].state_dict()))
        space, masks = experiment.action_spec[group, "action"].space, experiment.action_mask_spec
        specs = Specs(
            input_spec.entries,
            is_masked=masks is not None and group in masks.keys(),  # noqa: SIM118
            bounds=(space.low.cpu().numpy(), space.high.cpu().numpy()) if hasattr(space, "low") else None,
            transform=live.write_transforms,
            keys=tuple((group, *key) for key in as_keys(experiment.observation_spec[group].keys(True, True))),
        )
        return policy.bundle(specs, options, Notes())

    algorithm = type(experiment.algorithm_config).__name__.removesuffix("Config").upper()
    return live.extract(read, Provenance("BenchMARL", algorithm), lambda refusal: None)
