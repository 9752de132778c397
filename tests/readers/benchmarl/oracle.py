"""Trains a real BenchMARL experiment for a moment, and compares what rebuild reads with its policy."""

import contextlib
import dataclasses
import io
import warnings

import torch
from benchmarl import algorithms, models
from benchmarl.experiment import Experiment, ExperimentConfig
from tensordict import TensorDict
from torch import nn
from torchrl.envs.utils import ExplorationType, set_exploration_type

import rebuild
from tests.readers.torchrl.oracle import ROWS, assert_same, disturb

_BRIEF = {
    "max_n_iters": 1, "max_n_frames": None, "evaluation": False, "render": False, "loggers": [],
    "create_json": False, "evaluation_episodes": 1, "exploration_anneal_frames": 1000,
    "on_policy_collected_frames_per_batch": 16, "on_policy_n_envs_per_worker": 2,
    "on_policy_n_minibatch_iters": 1, "on_policy_minibatch_size": 16,
    "off_policy_collected_frames_per_batch": 16, "off_policy_n_envs_per_worker": 2,
    "off_policy_n_optimizer_steps": 1, "off_policy_train_batch_size": 8, "off_policy_memory_size": 400,
}  # fmt: skip


def configured(cls, **settings):
    return dataclasses.replace(cls.get_from_yaml(), **settings)


def algorithm(name, **settings):
    return configured(algorithms.algorithm_config_registry[name], **settings)


def mlp(**settings):
    return models.MlpConfig(
        **{"num_cells": [8], "layer_class": nn.Linear, "activation_class": nn.Tanh} | settings
    )


def train(folder, task, algorithm_config, model=None, critic=None, **settings):
    """The experiment, whose `folder_name` holds a checkpoint with disturbed weights."""
    config = configured(ExperimentConfig, save_folder=str(folder), **_BRIEF | settings)
    with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        experiment = Experiment(task, algorithm_config, model or mlp(), 0, config, critic or mlp())
        experiment._collection_loop = _then_save(experiment)
        experiment.run()
    return experiment


def _then_save(experiment):
    collect = experiment._collection_loop

    def loop():
        experiment.close, close = lambda: None, experiment.close
        collect()
        disturb(experiment.policy)
        experiment._save_experiment()
        close()

    return loop


def checkpoint_of(experiment):
    return next((experiment.folder_name / "checkpoints").iterdir())


def has_confirmed_bounds(policy):
    return any("the replay buffer confirms" in step for step in policy.describe()["built_in"])


def check(experiment, **options):
    """Compare the two over a few steps, with some episodes starting anew on the way."""
    rebuilt = rebuild.extract(experiment.folder_name, **options)
    group = options.get("group") or next(iter(experiment.group_map))
    state, carried = None, experiment.test_env.fake_tensordict().reshape(-1)[0].exclude("next")
    carried = carried.expand(ROWS).clone()
    torch.manual_seed(1)
    for step in range(4 if experiment.model_config.is_rnn else 1):
        observed = experiment.observation_spec[group].rand((ROWS,))
        obs = {
            ".".join(key[1:]) if isinstance(key, tuple) else key: x.numpy()
            for key, x in observed.items(True, True)
        }
        starts, mask = (torch.rand(ROWS) < 0.3) | (step == 0), None
        carried.update(TensorDict({group: observed, "is_init": starts[:, None]}, [ROWS]))
        if experiment.action_mask_spec is not None:
            mask = experiment.action_mask_spec[group, "action_mask"].rand((ROWS,))
            mask[..., 0] |= ~mask.any(-1)
            carried[group, "action_mask"] = mask
        with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
            result = experiment.policy.eval()(carried.clone())
        got = rebuilt.run(obs if len(obs) > 1 else next(iter(obs.values())), state, starts.numpy(), mask)
        assert_same(got["action"], result[group, "action"])
        state = got.get("next_state")
        carried.update(result.get("next", {}))
    return rebuilt, got, result[group]
