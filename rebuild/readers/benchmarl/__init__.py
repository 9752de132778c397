"""BenchMARL experiments, from a checkpoint and the config.pkl that belongs to it."""

from rebuild.bundle import Bundle
from rebuild.options import Options
from rebuild.readers.benchmarl import files

recognise = files.find


def read(saved: files.ExperimentFiles, options: Options) -> Bundle:
    from rebuild.readers.benchmarl.experiment import read_experiment

    return read_experiment(saved, options)
