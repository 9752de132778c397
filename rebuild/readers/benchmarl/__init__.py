"""BenchMARL experiments, from a checkpoint and the config.pkl that belongs to it."""

from rebuild.bundle import Bundle
from rebuild.containers.source import Source
from rebuild.options import Options
from rebuild.readers.benchmarl import files


def read(source: Source, options: Options) -> Bundle | None:
    if (saved := files.find(source)) is None:
        return None
    from rebuild.readers.benchmarl.experiment import read_experiment

    return read_experiment(saved, options)
