"""Brax and MuJoCo Playground: `save_params` pickles and Orbax folders, acting with deterministic=True."""

from rebuild.bundle import Bundle
from rebuild.options import Options
from rebuild.readers.brax.saved import Saved, find

recognise = find


def read(saved: Saved, options: Options) -> Bundle:
    from rebuild.readers.brax.networks import read_policy

    return read_policy(saved, options)
