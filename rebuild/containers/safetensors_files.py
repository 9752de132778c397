"""safetensors files, with bfloat16, which `safetensors.numpy` lacks."""

import re

import numpy as np
import safetensors

from rebuild.containers.arrays import Array, Unreadable, checked_shape, from_bfloat16
from rebuild.containers.damage import damaged

_TYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "I32": "<i4",
    "I16": "<i2", "I8": "i1", "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1", "BOOL": "?",
}  # fmt: skip


def loads(data: bytes, label: str) -> dict[str, Array | Unreadable]:
    try:
        entries = dict(safetensors.deserialize(data))
    except safetensors.SafetensorError:
        _refuse_newer_types(data)
        raise damaged(label, "safetensors file") from None
    arrays: dict[str, Array | Unreadable] = {}
    for name, entry in sorted(entries.items()):
        if (code := entry["dtype"]) not in _TYPES:
            arrays[name] = Unreadable(code, checked_shape(entry["shape"]))
            continue
        array = np.frombuffer(entry["data"], _TYPES[code]).reshape(checked_shape(entry["shape"]))
        arrays[name] = from_bfloat16(array) if code == "BF16" else array
    return arrays


def _refuse_newer_types(data: bytes) -> None:
    """safetensors rejects a whole file for one type that is newer than it is."""
    header = data[8 : 8 + int.from_bytes(data[:8], "little")]
    for found in re.finditer(rb'"dtype": ?"(\w+)"', header):
        if (code := found[1].decode()) not in _TYPES:
            Unreadable(code).refuse("a tensor")
