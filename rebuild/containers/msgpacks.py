"""Msgpack files, with the arrays that msgpack-numpy and Flax put in them."""

import re
from typing import Any

import msgspec
import numpy as np

from rebuild import limits
from rebuild.containers.arrays import Array, Unreadable, checked_shape, from_bfloat16
from rebuild.containers.damage import damaged
from rebuild.containers.repeats import limit_text
from rebuild.errors import CheckpointError

_NUMERIC = re.compile(r"[<>|](b1|[iu][1248]|f[248])|bool|u?int(8|16|32|64)|float(16|32|64)")
_FLAX_ARRAY, _FLAX_SCALAR, _ORBAX_TUPLE = 1, 3, 4

# For a value's first byte: how many fixed bytes follow, and the width of a prefix that counts further ones.
_SIZES = {
    0xC4: (0, 1), 0xC5: (0, 2), 0xC6: (0, 4), 0xD9: (0, 1), 0xDA: (0, 2), 0xDB: (0, 4),  # bytes and text
    0xC7: (1, 1), 0xC8: (1, 2), 0xC9: (1, 4),  # extensions
    0xD4: (2, 0), 0xD5: (3, 0), 0xD6: (5, 0), 0xD7: (9, 0), 0xD8: (17, 0),
    0xCA: (4, 0), 0xCB: (8, 0), 0xCC: (1, 0), 0xCD: (2, 0), 0xCE: (4, 0), 0xCF: (8, 0),  # numbers
    0xD0: (1, 0), 0xD1: (2, 0), 0xD2: (4, 0), 0xD3: (8, 0),
    0xDC: (2, 0), 0xDD: (4, 0), 0xDE: (2, 0), 0xDF: (4, 0),  # the lengths of lists and maps
}  # fmt: skip


def loads(data: bytes, what: str) -> Any:
    """Plain data and NumPy arrays. An array of objects or records stays as it was written."""
    limits.spend(opcodes=_count_values(data))
    try:
        tree = _with_arrays(_decode(data), limits.NESTING)
    except RecursionError:
        raise CheckpointError(f"{what} is past the limit of {limits.NESTING} levels of nesting.") from None
    except (msgspec.DecodeError, ValueError, TypeError, KeyError, OverflowError) as error:
        raise damaged(what, f"msgpack file ({error})", data) from None
    limit_text(tree, len(data), what)
    return tree


def _decode(data: bytes | memoryview) -> Any:
    """With this hook an extension is a view of `data`, and without it a copy."""
    return msgspec.msgpack.decode(data, ext_hook=msgspec.msgpack.Ext)


def _count_values(data: bytes | memoryview) -> int:
    """The number of values, up to just past the limit. A byte can be a list, and msgspec sets no limit."""
    position = count = 0
    while position < len(data) and count <= limits.PICKLE_OPCODES:
        mark = data[position]
        skipped, width = _SIZES.get(mark, (mark & 0x1F if 0xA0 <= mark <= 0xBF else 0, 0))
        position += 1 + skipped + width + int.from_bytes(data[position + 1 : position + 1 + width], "big")
        count += 1
    return count


def _with_arrays(value: Any, depth: int) -> Any:
    if not isinstance(value, dict | list | msgspec.msgpack.Ext):
        return value
    if depth == 0:
        raise RecursionError
    if isinstance(value, list):
        return [_with_arrays(part, depth - 1) for part in value]
    if isinstance(value, msgspec.msgpack.Ext) and value.code == _ORBAX_TUPLE:
        limits.spend(opcodes=_count_values(view := memoryview(value.data)))
        return _with_arrays(_decode(view), depth - 1)
    if isinstance(value, msgspec.msgpack.Ext):
        return _flax_array(value) if value.code in (_FLAX_ARRAY, _FLAX_SCALAR) else value
    if b"nd" in value and _is_numeric(value.get(b"type")):
        array = _array(value[b"data"], value[b"type"], value.get(b"shape", ()))
        return array if value[b"nd"] else array.item()
    if b"nd" in value and isinstance(code := value.get(b"type"), str) and code[1:2] in ("c", "f", "V"):
        return Unreadable(code, checked_shape(value.get(b"shape", ())))
    return {key: _with_arrays(part, depth - 1) for key, part in value.items()}


def _flax_array(extension: msgspec.msgpack.Ext) -> Any:
    shape, dtype, data = msgspec.msgpack.decode(extension.data, type=tuple[list[int], str, memoryview])
    if dtype == "bfloat16":
        return from_bfloat16(_array(data, "<u2", shape))
    if dtype.startswith(("str", "bytes")):
        return extension
    return _array(data, dtype, shape) if _is_numeric(dtype) else Unreadable(dtype, checked_shape(shape))


def _is_numeric(dtype: Any) -> bool:
    return isinstance(dtype, str) and bool(_NUMERIC.fullmatch(dtype))


def _array(data: bytes | memoryview, dtype: str, shape: Any) -> Array:
    return np.frombuffer(data, dtype).reshape(checked_shape(shape))
