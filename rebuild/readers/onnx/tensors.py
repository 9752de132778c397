"""The file's stored tensors, whose data may lie in a file beside it."""

import math
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from rebuild import limits
from rebuild.containers.archive import Folder
from rebuild.containers.damage import damaged
from rebuild.containers.kinds import file_kind
from rebuild.containers.source import Source
from rebuild.errors import CheckpointError, UnsupportedError
from rebuild.graph.ports import Array

EXPORT_IN_FLOAT32 = "Export the policy in float32."

_NAMES: dict[int, str] = {number: name.lower() for name, number in TensorProto.DataType.items()}
_NAMES |= {TensorProto.FLOAT: "float32", TensorProto.DOUBLE: "float64"}
NUMBERS = {name: number for number, name in _NAMES.items()}
PLAIN_TYPES = (
    "bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32",
    "uint64",
)  # fmt: skip


def type_name(number: int) -> str:
    """The name of an ONNX element type: NumPy's name, where NumPy has the type."""
    return _NAMES.get(number, "undefined")


def as_array(tensor: TensorProto) -> Array:
    """The content of a tensor that `TensorLoader.load` has checked."""
    try:
        return np.asarray(numpy_helper.to_array(tensor))
    except ValueError:
        raise damaged(f"The tensor {tensor.name!r}", "ONNX tensor") from None


class TensorLoader:
    def __init__(self, source: Source) -> None:
        self._path, self._folder = source.path, Folder(source.path.parent, source)
        self._credited: set[int] = set()

    def load(self, tensor: onnx.TensorProto) -> None:
        """Check the tensor's size and type, and move external data into it."""
        what, dtype = f"The tensor {tensor.name!r} in {self._path}", type_name(tensor.data_type)
        dims = tensor.dims[: limits.RANK + 1]
        size = math.prod(dims)
        if len(dims) > limits.RANK or not all(0 <= dim <= limits.TENSOR_ELEMENTS for dim in (*dims, size)):
            raise CheckpointError(
                f"{what} has the shape {dims}, which is past the limit of {limits.RANK} axes and "
                f"{limits.TENSOR_ELEMENTS:,} elements."
            )
        if dtype not in PLAIN_TYPES:
            raise UnsupportedError(f"{what} is {dtype}.", EXPORT_IN_FLOAT32)
        if tensor.data_location == TensorProto.EXTERNAL:
            place = {entry.key: entry.value for entry in tensor.external_data}
            tensor.raw_data = self._external(what, place, size, np.dtype(dtype).itemsize)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")

    def _external(self, what: str, place: dict[str, str], size: int, itemsize: int) -> bytes:
        name, folder = place.get("location", ""), self._folder
        path = folder.path / name
        # Links are resolved, since one of them could make any of the user's files into weights.
        if ".." in Path(name).parts or Path(os.path.realpath(path)).parent != folder.path.resolve():
            raise CheckpointError(
                f"{what} lies in {name!r}, which is not a file in the same folder.",
                "rebuild reads external data only from beside the model. Replace a link with a copy.",
            )
        if name not in folder:
            raise CheckpointError(
                f"{what} lies in the external data file {path}, which is missing.",
                "Put that file beside the model, under that name. The two are exported together.",
            )
        if (status := path.stat()).st_ino not in self._credited:
            self._credited.add(status.st_ino)
            limits.credit_bytes(min(status.st_size, limits.MEMBER_BYTES))
        start, length = int(place.get("offset", 0)), size * itemsize
        fits = int(place.get("length", length)) == length and 0 <= start <= status.st_size - length
        # Any bytes would pass for a small tensor, those of a failed download too.
        if file_kind(head := folder.head(name)) in ("lfs pointer", "html") or not fits:
            raise damaged(str(path), "external data file", head)
        limits.spend(elements=size)
        return folder.read_part(name, start, length)
