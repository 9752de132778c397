"""Values as RLlib saves them: arrays in three encodings, classes, and the refusal of custom ones."""

import base64
import zlib
from collections.abc import Mapping
from typing import Any, NoReturn

from rebuild import limits
from rebuild.containers import npy
from rebuild.containers.arrays import Array, as_array
from rebuild.containers.records import Global
from rebuild.errors import Advice, CheckpointError, Remedy, UnsupportedError
from rebuild.readers.common import notes

Config = Mapping[str, Any]

DESCRIBE = Advice(
    "Describe the network with --architecture FILE; `rebuild inspect` lists the checkpoint's tensors.",
    Remedy.DESCRIPTOR,
)


def array_of(value: Any, what: str) -> Array:
    """An array from a pickle, from msgpack, or from text: the base64 of a compressed .npy file."""
    if not isinstance(value, str):
        return as_array(value, what)
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(value), 8 * limits.VALUE_ELEMENTS)
    except (ValueError, zlib.error):
        return as_array(value, what)  # Other text, which is refused as such.
    return as_array(npy.loads(data, f"The encoding of {what}"), what)


def ray_name(cls: Any, package: str) -> str:
    """The name of a class from this package of RLlib. Empty for any other, whatever it calls itself."""
    return cls.name if isinstance(cls, Global) and cls.module.startswith(f"ray.rllib.{package}.") else ""


def require_settings(config: Config, section: str, *names: str) -> None:
    """RLlib saves these whether the user set them or not, so no default may stand in for one."""
    if missing := [name for name in names if name not in config]:
        raise CheckpointError(
            f"The checkpoint's {section} lacks {missing[0]}, which RLlib always saves.",
            "Give the checkpoint as RLlib wrote it.",
        )


def refuse_custom(what: str) -> NoReturn:
    notes.refuse_custom(what, DESCRIBE)


def refuse(what: str, why: str = "") -> NoReturn:
    """Refuse a stock feature of RLlib that rebuild does not support."""
    raise UnsupportedError(f"{what} is not supported{f': {why}' if why else ''}.", DESCRIBE)


def refuse_early_stack(ray: str) -> NoReturn:
    """Refuse an early new stack. A development build is always 3.0.0.dev0, so only its files show its age."""
    refuse(f"The new API stack of {ray}", "rebuild reads it from Ray 2.40 on")
