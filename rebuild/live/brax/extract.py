"""With --trust-code, a checkpoint of Brax is read as it is without."""

from rebuild.bundle import Bundle
from rebuild.live.loading import Loaded
from rebuild.options import Options
from rebuild.readers import read_checkpoint


def extract_loaded(loaded: Loaded, options: Options) -> Bundle:
    return read_checkpoint(loaded.source.path, options)
