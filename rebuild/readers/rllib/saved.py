"""Values as RLlib saves them: arrays in three encodings, classes, and the refusal of custom ones."""

import base64
import zlib
from typing import Any, NoReturn

import numpy as np

from rebuild import limits
from rebuild.containers import npy
from rebuild.containers.arrays import Array, as_array
from rebuild.containers.records import UNEXPECTED, Global
from rebuild.errors import CheckpointError, UnsupportedError

DESCRIBE = "Describe the network with --architecture FILE; `rebuild inspect` lists the checkpoint's tensors."


def array_of(value: Any, what: str) -> Array:
    """An array from a pickle, from msgpack, or from text: the base64 of a compressed .npy file."""
    if isinstance(value, np.ndarray):
        return value
    if not isinstance(value, str):
        return as_array(value, what)
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(value), 8 * limits.VALUE_ELEMENTS)
    except (ValueError, zlib.error):
        data = b""
    array = npy.loads(data, f"The encoding of {what}")
    if array is None:
        raise CheckpointError(f"Found something other than numbers for {what}.", UNEXPECTED)
    return array


def ray_name(cls: Any, package: str) -> str:
    """The name of a class from this package of RLlib. Empty for any other, whatever it calls itself."""
    return cls.name if isinstance(cls, Global) and cls.module.startswith(f"ray.rllib.{package}.") else ""


def refuse_custom(what: str) -> NoReturn:
    raise UnsupportedError(f"{what} is custom code, which cannot be rebuilt from the file alone.", DESCRIBE)


def refuse(what: str, why: str = "") -> NoReturn:
    """Stop at something of RLlib's own."""
    raise UnsupportedError(f"{what} is not supported{f': {why}' if why else ''}.", DESCRIBE)
