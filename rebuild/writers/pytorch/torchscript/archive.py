"""The zip that libtorch loads. Its bytes depend on the bundle alone, and not on the machine or the time."""

import json
import math
import pickle
import struct
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from rebuild.bundle import Bundle
from rebuild.graph.ports import Array
from rebuild.output import ZIP_STAMP
from rebuild.writers.pytorch.torchscript.code import CLASS, script_module

_FORMAT_VERSION = 10
"""That of torch 1.12 and later. For a lower one, the loader gives `div` or `gelu` an older meaning."""

_STORAGES = {"float32": "Float", "int64": "Long", "bool": "Bool", "uint8": "Byte"}


def write_archive(bundle: Bundle, path: Path) -> None:
    description = json.dumps(bundle.interface())
    module = script_module(bundle.graph, description)
    tensors = {name: value for name, value in module.attributes.items() if isinstance(value, np.ndarray)}
    keys = {name: str(index) for index, name in enumerate(tensors)}
    state = b"".join(
        _text(name) + (_tensor(keys[name], value) if isinstance(value, np.ndarray) else _plain(value))
        for name, value in module.attributes.items()
    )
    instance = _global("__torch__", CLASS) + pickle.EMPTY_TUPLE + pickle.NEWOBJ
    attributes = pickle.EMPTY_DICT + pickle.MARK + state + pickle.SETITEMS
    with zipfile.ZipFile(path, "w") as archive:
        _add(archive, "data.pkl", _pickled(instance + attributes + pickle.BUILD))
        _add(archive, "code/__torch__.py", module.code.encode())
        _add(archive, "constants.pkl", _pickled(pickle.EMPTY_TUPLE))
        _add(archive, f"extra/{ZIP_STAMP}", description.encode())
        _add(archive, "version", f"{_FORMAT_VERSION}\n".encode())
        _add(archive, "byteorder", b"little")
        for name, tensor in tensors.items():
            _add(archive, f"data/{keys[name]}", np.asarray(tensor, tensor.dtype.newbyteorder("<")).tobytes())


def _add(archive: zipfile.ZipFile, name: str, data: bytes) -> None:
    member = zipfile.ZipInfo(f"archive/{name}")
    member.create_system = 3  # Unix, which is not the default on Windows.
    archive.writestr(member, data)


# Python's pickler names only classes that it can import, so the opcodes are written here.


def _pickled(opcodes: bytes) -> bytes:
    return pickle.PROTO + b"\x02" + opcodes + pickle.STOP


def _tensor(key: str, array: Array) -> bytes:
    """A call of torch's `_rebuild_tensor_v2`, whose data is the member `data/KEY`."""
    kind = _global("torch", f"{_STORAGES[array.dtype.name]}Storage")
    storage = _tuple([_text("storage"), kind, _text(key), _text("cpu"), _integer(array.size)])
    strides = (math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim))
    layout = _integer(0), _tuple(map(_integer, array.shape)), _tuple(map(_integer, strides))
    requires_grad = _plain(False)
    hooks = _global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = _tuple([storage + pickle.BINPERSID, *layout, requires_grad, hooks])
    return _global("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(items: Iterable[bytes]) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _plain(value: str | bool) -> bytes:
    if isinstance(value, str):
        return _text(value)
    return pickle.NEWTRUE if value else pickle.NEWFALSE


def _text(value: str) -> bytes:
    data = value.encode()
    return pickle.BINUNICODE + struct.pack("<I", len(data)) + data


def _integer(value: int) -> bytes:
    return pickle.BININT + struct.pack("<i", value)
