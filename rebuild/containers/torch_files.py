"""What `torch.save` writes, in its zip form and in the stream form of torch before 1.6."""

import functools
import io
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np

from rebuild import limits
from rebuild.containers import pickles
from rebuild.containers.archive import Archive, Zip, admit_bytes
from rebuild.containers.arrays import Array, Unreadable, checked_shape, from_bfloat16
from rebuild.containers.damage import damaged
from rebuild.containers.kinds import TORCH_PICKLE, file_kind
from rebuild.containers.records import UNEXPECTED, Global, Record, class_name, describe, expect, is_call
from rebuild.errors import CheckpointError, UnsupportedError

_STORAGES = {
    "FloatStorage": "<f4", "DoubleStorage": "<f8", "HalfStorage": "<f2", "BFloat16Storage": "<u2",
    "LongStorage": "<i8", "IntStorage": "<i4", "ShortStorage": "<i2", "CharStorage": "i1",
    "ByteStorage": "u1", "BoolStorage": "?",
    # Later types have no storage class: the tensor names its own.
    "UntypedStorage": "u1", "torch.uint16": "<u2", "torch.uint32": "<u4", "torch.uint64": "<u8",
}  # fmt: skip
_PLAIN = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
_PARAMETERS = ("_rebuild_parameter", "_rebuild_parameter_with_state")
_SUBCLASSES = ("_rebuild_from_type", "_rebuild_from_type_v2")


@dataclass(frozen=True, eq=False)
class _Storage:
    kind: str
    key: str
    read: Callable[[str], bytes]
    read_part: Callable[[str, int, int], bytes]


@dataclass(frozen=True, eq=False, repr=False)
class SavedTensor:
    """A saved tensor. Its data stays in the file until `read` is called."""

    shape: tuple[int, ...]
    _storage: _Storage
    _offset: int
    _strides: tuple[int, ...]
    _negated: bool = False
    """torch can keep a tensor's sign in a flag, apart from its data."""
    _subclass: str = ""

    def __repr__(self) -> str:
        return f"<tensor {list(self.shape)}>"

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type that `read` gives."""
        if unreadable := self.unreadable:
            if self._subclass:
                raise UnsupportedError(
                    f"The tensor class {self._subclass} is custom code, which may change its values.",
                    "Save plain tensors, or give the live policy to `rebuild.extract`.",
                )
            unreadable.refuse("a tensor")
        return np.dtype("<f4" if self._storage.kind == "BFloat16Storage" else _STORAGES[self._storage.kind])

    @property
    def unreadable(self) -> Unreadable | None:
        """Why `read` would refuse, if it would."""
        if self._subclass or self._storage.kind not in _STORAGES:
            return Unreadable(self._subclass or self._storage.kind, self.shape)
        return None

    @property
    def torch_type(self) -> str:
        """The name of the type that it has in torch."""
        return "bfloat16" if self._storage.kind == "BFloat16Storage" else self.dtype.name

    @property
    def place(self) -> tuple[str, int, tuple[int, ...], bool]:
        """The name of its storage, which others may share, its offset and strides there, and its sign."""
        return self._storage.key, self._offset, self._strides, self._negated

    def rows(self, start: int, stop: int) -> Array:
        """`read()[start:stop]`, for which only that stretch of the file is read."""
        count = max(0, min(stop, self.shape[0]) - start)
        shape = checked_shape((count, *self.shape[1:]), limits.VALUE_ELEMENTS)
        width = 2 if self._storage.kind == "BFloat16Storage" else self.dtype.itemsize
        first = self._offset + start * self._strides[0]
        span = 1 + sum(max(0, n - 1) * step for n, step in zip(shape, self._strides, strict=True))
        checked_shape((span,), limits.VALUE_ELEMENTS)
        part = replace(
            self._storage, read=lambda key: self._storage.read_part(key, first * width, span * width)
        )
        return replace(self, shape=shape, _storage=part, _offset=0).read()

    def read(self) -> Array:
        size = math.prod(checked_shape(self.shape))
        if size == 0:
            return np.zeros(self.shape, self.dtype)
        dtype, data = self.dtype, self._storage.read(self._storage.key)
        stored = np.dtype(_STORAGES[self._storage.kind])
        flat = np.frombuffer(data, stored, len(data) // stored.itemsize)
        strides = [0 if length == 1 else step for length, step in zip(self.shape, self._strides, strict=True)]
        last = self._offset + sum((n - 1) * step for n, step in zip(self.shape, strides, strict=True))
        if last >= len(flat):
            raise damaged("This", "torch file: a tensor reaches past the end of its storage")
        if size > len(flat):
            checked_shape(self.shape, limits.VALUE_ELEMENTS)
        steps = [step * stored.itemsize for step in strides]
        view = np.lib.stride_tricks.as_strided(flat[self._offset :], self.shape, steps, writeable=False)
        array = view if stored == dtype else from_bfloat16(view)
        return np.asarray(-array) if self._negated else array


def as_tensor(value: Any) -> SavedTensor | None:
    """The tensor or parameter that a record stands for. None for all else, such as a meta tensor."""
    subclass = ""
    for _ in range(limits.NESTING):
        is_before_torch_1 = is_call(value, "torch.nn.parameter", "Parameter")
        if (is_before_torch_1 or is_call(value, "torch._utils", *_PARAMETERS)) and value.args:
            value = value.args[0]
        elif is_call(value, "torch._tensor", *_SUBCLASSES) and len(value.args) > 2:
            function, cls, arguments = value.args[:3]
            if not (isinstance(cls, Global) and cls.module.partition(".")[0] in ("torch", "tensordict")):
                subclass = describe(cls)
            value = Record(function, expect(arguments, tuple, "a tensor"))
        else:
            break
    if not is_call(value, "torch._utils", *_PLAIN) or len(value.args) < 4:
        return None
    storage, offset, shape, strides = value.args[:4]
    shape = checked_shape(shape, 2**63)
    steps = (offset, *expect(strides, tuple, "a tensor's strides"))
    if len(strides) != len(shape) or not all(type(step) is int and 0 <= step < 2**63 for step in steps):
        raise CheckpointError("A tensor has a bad offset or bad strides.", UNEXPECTED)
    storage = expect(_unpacked(storage), _Storage, "a tensor's data")
    later = value.args[6:]  # The two before these concern only gradients.
    if is_call(value, "torch._utils", "_rebuild_tensor_v3") and later:
        storage, later = replace(storage, kind=describe(later[0])), later[1:]
    flags = expect(later[0] or {}, dict, "a tensor's flags") if later else {}
    # Conjugation changes only complex numbers, which are not read.
    if unknown := [*(flag for flag in flags if flag not in ("neg", "conj")), *later[1:]]:
        raise CheckpointError(f"A tensor has the unknown setting {describe(unknown[0])}.", UNEXPECTED)
    return SavedTensor(shape, storage, offset, strides, "neg" in flags, subclass)


def _unpacked(storage: Any) -> Any:
    """A tensor's storage. Under plain `pickle`, each is a whole torch file in the stream form."""
    if not (is_call(storage, "torch.storage", "_load_from_bytes") and storage.args):
        return storage
    if storage.state is None:  # Kept, because many tensors can be views into one storage.
        data = expect(storage.args[0], bytes, "a tensor's data")
        limits.spend(elements=len(data))
        storage.state = _load_stream(io.BytesIO(data), "A tensor's storage")
    return storage.state


def is_tensor(value: Any) -> bool:
    """Whether a record stands for a tensor with data of any kind, such as a sparse or quantised one."""
    name = class_name(value)
    return name.startswith(("torch._utils._rebuild", "torch._tensor._rebuild")) and "_meta_" not in name


def load(file: IO[bytes], label: str) -> Any:
    """The object in a torch file, inert. The file must stay open while tensors are read."""
    file.seek(0)
    head = file.read(32)
    if (kind := file_kind(head)) == "zip":
        return load_archive(Zip(file, label))
    if kind != "torch":
        if kind in ("empty", "lfs pointer"):
            raise damaged(label, "torch file", head)
        raise CheckpointError(f"{label} is not in a format that `torch.save` writes.", UNEXPECTED)
    admit_bytes(label, file.seek(0, io.SEEK_END), limits.MEMBER_BYTES)
    file.seek(0)
    return _load_stream(io.BytesIO(file.read()), label)


def load_archive(archive: Archive, pickle: str = TORCH_PICKLE) -> Any:
    """The object in a torch zip that is already open, or that was unpacked. TorchScript has a second one."""
    if "byteorder" in archive and archive.read("byteorder") != b"little":
        raise CheckpointError(f"{archive.label} was saved on a big-endian machine, which is not supported.")
    folder = pickle.removesuffix(".pkl")
    # Cached, because many tensors can be views into one storage.
    read = functools.cache(lambda key: archive.read(f"{folder}/{key}"))

    def read_part(key: str, start: int, size: int) -> bytes:
        return archive.read_part(f"{folder}/{key}", start, size)

    return pickles.loads(archive.read(pickle), archive.label, lambda saved: _storage(saved, read, read_part))


def _load_stream(stream: io.BytesIO, label: str) -> Any:
    storages: dict[str, _Storage] = {}
    contents: dict[str, bytes] = {}

    def read(key: str) -> bytes:
        return contents.get(key, b"")

    def persistent(saved: Any) -> Any:
        if saved[0] == "module":
            return saved[1]
        storage = _storage(saved, read, lambda key, start, size: read(key)[start : start + size])
        return storages.setdefault(storage.key, storage)

    _magic, _version, _machine, saved, keys = (pickles.load(stream, label, persistent) for _ in range(5))
    for key in expect(keys, list, "the list of storages"):
        kind = expect(storages.get(expect(key, str, "a storage's name")), _Storage, "a listed storage").kind
        if kind not in _STORAGES:  # Its size is unknown, and so is where the next one starts.
            Unreadable(kind).refuse(f"a tensor in {label}")
        size = int.from_bytes(stream.read(8), "little") * np.dtype(_STORAGES[kind]).itemsize
        contents[key] = stream.read(min(size, limits.MEMBER_BYTES))
        if len(contents[key]) < size:
            raise damaged(label, "torch file")
    return saved


def _storage(
    saved: Any, read: Callable[[str], bytes], read_part: Callable[[str, int, int], bytes]
) -> _Storage:
    # The device, which comes next, plays no part.
    match saved:
        case ("storage", Global("torch" | "torch.cuda" | "torch.storage", kind), str(key), _, _) | (
            "storage", Global("torch" | "torch.cuda" | "torch.storage", kind), str(key), _, _, None,
        ):  # fmt: skip
            return _Storage(kind, key, read, read_part)
    raise CheckpointError(f"{describe(saved)} is not a torch storage.", UNEXPECTED)
