"""A model that Keras 2 or 3 saved, as .h5 or .keras. Its config is followed layer by layer, without Keras."""

from rebuild.bundle import Bundle
from rebuild.containers.source import Source
from rebuild.options import Options


def recognise(source: Source) -> Source | None:
    return source if source.kind in ("hdf5", "keras") else None


def read(source: Source, options: Options) -> Bundle:
    file = source.hdf5  # This comes first, since it names the extra if h5py is missing.
    from rebuild.readers.keras import policy

    return policy.read(source, file, options)
