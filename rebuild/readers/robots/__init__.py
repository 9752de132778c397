"""rsl_rl, rl_games and skrl, which share the run folders of Isaac Lab and its kin."""

from importlib import import_module

import numpy as np

from rebuild.bundle import Bundle
from rebuild.containers.source import Source
from rebuild.options import Options
from rebuild.readers.robots.forks import refuse_described_fork
from rebuild.readers.robots.locating import Found, locate


def recognise(source: Source) -> Found | None:
    found = locate(source)
    if found or source.kind == "torch":
        refuse_described_fork(found.saved if found else source.tree)
    return found


def read(found: Found, options: Options) -> Bundle:
    from rebuild.readers.robots.run import Run

    reader = import_module(f"{__name__}.{found.library}")
    with np.errstate(all="ignore"):  # Statistics that come out as NaN or infinity are refused at the end.
        bundle: Bundle = reader.read(Run(found, options, reader.CONFIG_KEYS))
    return bundle
