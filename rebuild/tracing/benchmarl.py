"""One group's policy in a live BenchMARL experiment: read like its files if stock, and otherwise traced."""

from dataclasses import replace
from typing import Any

from rebuild.bundle import Bundle, Provenance
from rebuild.readers.benchmarl.configs import Configs
from rebuild.readers.benchmarl.experiment import choose_group
from rebuild.readers.benchmarl.policy import Group, Specs
from rebuild.readers.options import Options
from rebuild.tracing.environments import as_keys, from_environment
from rebuild.tracing.refusals import running_their_code
from rebuild.tracing.tensordicts import LivePolicy
from rebuild.tracing.torchrl import inert


def extract(experiment: Any, options: Options) -> Bundle:
    options.allow_only("a BenchMARL experiment that has its environment", "outputs", "group", "channels_last")
    group = choose_group(list(experiment.group_map), options.group)
    module = experiment.group_policies[group]
    with running_their_code("Check that it can evaluate.", "Could not read the experiment's environment"):
        setting = from_environment(experiment.test_env, as_keys(module.in_keys))
    # A checkpoint records no spaces or layouts, and the graph must be the one that it gives.
    setting.entries = {key: replace(entry, space=None, layout=None) for key, entry in setting.entries.items()}
    live = LivePolicy(module, (group, "action"), setting, options)

    def read() -> Bundle:
        configs = inert([experiment.algorithm_config, experiment.model_config, experiment.config])
        policy = Group(Configs(None, *configs), group, inert(experiment.losses[group].state_dict()))
        space, masks = experiment.action_spec[group, "action"].space, experiment.action_mask_spec
        specs = Specs(
            setting.entries,
            is_masked=masks is not None and group in masks.keys(),  # noqa: SIM118
            bounds=(space.low.cpu().numpy(), space.high.cpu().numpy()) if hasattr(space, "low") else None,
            transform=live.write_transforms,
            keys=tuple((group, *key) for key in as_keys(experiment.observation_spec[group].keys(True, True))),
        )
        return policy.bundle(specs, options)

    algorithm = type(experiment.algorithm_config).__name__.removesuffix("Config").upper()
    return live.extract(read, Provenance("BenchMARL", algorithm), lambda: None)
