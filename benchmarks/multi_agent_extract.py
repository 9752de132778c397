"""The time and peak memory of `rebuild extract` on TorchRL, BenchMARL and RLlib checkpoints.

    python benchmarks/multi_agent_extract.py [FOLDER...]

It trains a MASAC experiment with a replay buffer of 500 MB, and extracts its policy. Then it extracts every
checkpoint that a case.json in the folders describes. The status is 1 if any takes a second or 100 MB.
"""

import json
import sys
import tempfile
import warnings
from pathlib import Path

from processes import REBUILD, Cost, machine, measure

BUFFER_BYTES = 500e6
LIMIT = Cost(seconds=1.0, megabytes=100.0)


def checkpoint_with_a_large_buffer(folder: Path) -> Path:
    """One round of real training with BenchMARL's default networks, its steps repeated to fill the buffer."""
    from benchmarl.algorithms import MasacConfig
    from benchmarl.environments import VmasTask
    from benchmarl.experiment import Callback, Experiment, ExperimentConfig
    from benchmarl.models import MlpConfig

    config = ExperimentConfig.get_from_yaml()
    config.save_folder, config.loggers, config.create_json, config.evaluation = str(folder), [], False, False
    config.max_n_iters, config.off_policy_n_optimizer_steps, config.checkpoint_at_end = 1, 1, True
    config.off_policy_collected_frames_per_batch, config.off_policy_n_envs_per_worker = 6000, 60
    config.off_policy_memory_size = 660_000

    def fill(batch: object, group: str) -> None:
        buffer = experiment.replay_buffers[group]
        steps = buffer.storage[: len(buffer)].clone()
        while len(buffer) < config.off_policy_memory_size:
            buffer.extend(steps)

    task, model = VmasTask.BALANCE.get_from_yaml(), MlpConfig.get_from_yaml()
    filler = Callback()
    experiment = Experiment(task, MasacConfig.get_from_yaml(), model, 0, config, callbacks=[filler])
    filler.on_train_end = fill
    experiment.run()
    (checkpoint,) = (experiment.folder_name / "checkpoints").iterdir()
    if checkpoint.stat().st_size < BUFFER_BYTES:
        raise SystemExit(f"The checkpoint has only {checkpoint.stat().st_size:,} bytes.")
    return checkpoint


def main(folders: list[Path]) -> int:
    warnings.simplefilter("ignore")
    costs = []

    def report(name: str, *arguments: object, cwd: Path | None = None) -> None:
        costs.extend(measure([REBUILD, "extract", *arguments, "-o", Path(scratch, "bundle")], cwd=cwd))
        print(f"{name:<52}{costs[-1].seconds:6.2f} s{costs[-1].megabytes:7.0f} MB", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = checkpoint_with_a_large_buffer(Path(scratch))
        print(machine())
        report(f"MASAC, a checkpoint of {checkpoint.stat().st_size / 1e6:.0f} MB", checkpoint)
        for file in sorted(file for folder in folders for file in folder.rglob("case.json")):
            if not {"refused", "may_refuse"} & (case := json.loads(file.read_text())).keys():
                name = "/".join(file.parts[-3:-1])
                report(name, case["checkpoint"], *case["extract_args"], cwd=file.parent)
    worst = Cost(*map(max, zip(*costs, strict=True)))
    print(f"{f'The most of these {len(costs)}':<52}{worst.seconds:6.2f} s{worst.megabytes:7.0f} MB")
    return int(worst.seconds >= LIMIT.seconds or worst.megabytes >= LIMIT.megabytes)


if __name__ == "__main__":
    sys.exit(main([Path(argument) for argument in sys.argv[1:]]))
