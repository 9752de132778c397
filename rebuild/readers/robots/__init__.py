"""rsl_rl, rl_games and skrl, which share the run folders of Isaac Lab and its kin."""

from importlib import import_module

from rebuild.bundle import Bundle
from rebuild.options import Options
from rebuild.readers.robots.locating import Found, locate

recognise = locate


def read(found: Found, options: Options) -> Bundle:
    from rebuild.readers.robots.run import Run

    reader = import_module(f"{__name__}.{found.library}")
    bundle: Bundle = reader.read(Run(found, options, reader.CONFIG_KEY))
    return bundle
