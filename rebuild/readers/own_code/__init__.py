"""Bare torch weights, with the user's own source. The source is followed, and nothing in it is run."""

from rebuild.bundle import Bundle
from rebuild.containers.source import Source
from rebuild.options import Options

OPTIONS = ("source", "set", "module", "obs_shape", "action_output", "no_normalize")


def read(source: Source, options: Options) -> Bundle:
    from rebuild.readers.own_code.policy import read_policy

    options.allow_only("weights with --source", *OPTIONS)
    return read_policy(source, options)
