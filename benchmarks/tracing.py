"""The time that `rebuild.extract` takes to trace a live policy and compare the result with it.

    python benchmarks/tracing.py

Each policy is the first that a fresh process extracts, so its time includes loading the tracer. The
status is 1 if any takes 10 seconds.
"""

import multiprocessing
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

from processes import machine

import rebuild

LIMIT_SECONDS = 10.0

Arguments = tuple[Any, dict[str, Any]]


def residual_cnn(folder: str) -> Arguments:
    import torch
    from torch import nn

    class Block(nn.Sequential):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x + super().forward(x)

    layers: list[nn.Module] = []
    for before, after in [(3, 16), (16, 32), (32, 32)]:
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.MaxPool2d(3, 2, 1)]
        for _ in range(2):
            convolutions = (nn.Conv2d(after, after, 3, padding=1) for _ in range(2))
            layers.append(Block(*(part for layer in convolutions for part in (nn.ReLU(), layer))))
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 256), nn.ReLU(), nn.Linear(256, 15))
    return lambda obs: network(obs / 255.0), {"example": torch.zeros(1, 3, 64, 64, dtype=torch.uint8)}


def transformer(folder: str) -> Arguments:
    import torch
    from torch import nn

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True), 4)
    return encoder, {"example": torch.randn(1, 16, 64)}


def flax_mlp(folder: str) -> Arguments:
    import flax.linen as nn
    import jax

    hidden = [part for _ in range(4) for part in (nn.Dense(256), nn.LayerNorm(), nn.swish)]
    network, example = nn.Sequential([*hidden, nn.Dense(12), nn.tanh]), jax.numpy.ones((1, 48))
    params = network.init(jax.random.key(0), example)
    return lambda obs: network.apply(params, obs), {"example": example}


def benchmarl_gatv2_and_gru(folder: str) -> Arguments:
    from benchmarl import algorithms, environments, experiment, models
    from torch_geometric.nn import GATv2Conv

    config = experiment.ExperimentConfig.get_from_yaml()
    config.save_folder, config.loggers, config.create_json = folder, [], False
    config.share_policy_params = False
    stages = [models.GnnConfig("full", False, GATv2Conv, None), models.GruConfig.get_from_yaml()]
    task, algorithm = environments.VmasTask.BALANCE.get_from_yaml(), algorithms.MappoConfig.get_from_yaml()
    model, critic = models.SequenceModelConfig(stages, [32]), models.MlpConfig.get_from_yaml()
    live = experiment.Experiment(task, algorithm, model, 0, config, critic)
    # A stock policy would be read, and a hook has it traced.
    live.group_policies["agents"].register_forward_hook(lambda *arguments: None)
    return live, {}


def seconds_for(make: Callable[[str], Arguments]) -> tuple[float, float]:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        source, keywords = make(folder)
        wall, cpu = time.perf_counter(), time.process_time()
        rebuild.extract(source, **keywords)
        return time.perf_counter() - wall, time.process_time() - cpu


def main() -> int:
    print(machine())
    slowest = 0.0
    for make in (residual_cnn, transformer, flax_mlp, benchmarl_gatv2_and_gru):
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            wall, cpu = fresh.apply(seconds_for, [make])
        print(f"{make.__name__:<26}{wall:5.1f} s{cpu:7.1f} s of CPU")
        slowest = max(slowest, wall)
    return int(slowest >= LIMIT_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
