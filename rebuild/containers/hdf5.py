"""HDF5 files, through h5py. The format can point at other files, and h5py would follow without a word."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator
from functools import partial
from typing import IO, Any, NoReturn

import h5py
import numpy as np

from rebuild import limits
from rebuild.containers.arrays import Array, LazyTensor, Unreadable, checked_shape
from rebuild.containers.damage import damaged
from rebuild.errors import CheckpointError

_AS_SAVED = "Keras writes no such file. Give the file as it was saved."
_BUILT_IN_FILTERS = {
    h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32, h5py.h5z.FILTER_LZF
}  # fmt: skip
"""For any other filter, HDF5 searches the disk for a plugin to load."""


class File:
    """The groups and tensors of a file, by their paths. The root's path is empty."""

    def __init__(self, file: IO[bytes], label: str, closer: contextlib.ExitStack) -> None:
        self.label = label
        self.tensors: dict[str, LazyTensor] = {}
        limits.credit_bytes(file.seek(0, os.SEEK_END))
        with self._reading():
            root = closer.enter_context(h5py.File(file, "r"))
            self.groups: dict[str, Any] = {"": root}
            for link in self._links(root):
                # Some releases of Keras on Windows join the parts of a path with backslashes.
                path, member = link.decode().replace("\\", "/"), root[link]
                if path in self.groups or path in self.tensors:
                    raise CheckpointError(f"{label} holds {path} twice, so it is unclear which is meant.")
                if isinstance(member, h5py.Group):
                    self.groups[path] = member
                elif isinstance(member, h5py.Dataset) and (tensor := self._tensor(member, path)):
                    self.tensors[path] = tensor

    def text(self, group: str, attribute: str) -> str | None:
        """An attribute that is one text, if the group has it."""
        return next(iter(self.texts(group, attribute)), None)

    def texts(self, group: str, attribute: str) -> list[str]:
        """An attribute that is a list of texts. A long list is split over `attribute0`, `attribute1`, ..."""
        if group not in self.groups:
            return []
        with self._reading():
            attributes = self.groups[group].attrs
            numbered = (f"{attribute}{index}" for index in itertools.count())
            parts = itertools.takewhile(attributes.__contains__, numbered)
            names = [attribute] if attribute in attributes else parts
            items = [item for name in names for item in self._items(attributes, name)]
            return [item.decode() if isinstance(item, bytes) else str(item) for item in items]

    def _items(self, attributes: Any, name: str) -> list[Any]:
        checked_shape(attributes.get_id(name).shape, limits.ZIP_MEMBERS)
        return list(np.ravel(np.asarray(attributes[name], object)))

    def _links(self, root: Any) -> list[bytes]:
        links: list[bytes] = []

        def visit(link: bytes, info: Any) -> str | None:
            if info.type != h5py.h5l.TYPE_HARD:
                kind = "a soft" if info.type == h5py.h5l.TYPE_SOFT else "an external"
                return f"{link.decode(errors='replace')} in {self.label} is {kind} link"
            if len(links) == limits.ZIP_MEMBERS or link.count(b"/") > limits.NESTING:
                most = f"{limits.ZIP_MEMBERS:,} groups and tensors, or {limits.NESTING} levels"
                return f"{self.label} is past the limit of {most}"
            links.append(link)
            return None

        if problem := root.id.links.visit(visit, info=True):
            raise CheckpointError(f"{problem}.", _AS_SAVED)
        return links

    def _tensor(self, dataset: Any, path: str) -> LazyTensor | None:
        """The dataset with its data still unread, or None if it holds no numbers."""
        layout = dataset.id.get_create_plist()
        if layout.get_layout() == h5py.h5d.VIRTUAL:
            self._refuse(path, "is a virtual dataset, which takes its data from other files")
        if layout.get_external_count():
            self._refuse(path, "has external storage, so its data lies in another file")
        if any(layout.get_filter(n)[0] not in _BUILT_IN_FILTERS for n in range(layout.get_nfilters())):
            self._refuse(path, "is compressed in a way that needs a plugin")
        if dataset.shape is None or dataset.dtype.kind not in "biufcV":
            return None
        shape = checked_shape(dataset.shape)
        if dataset.dtype.kind in "cV":
            return LazyTensor.of(Unreadable(dataset.attrs.get("dtype", dataset.dtype.name), shape), path)
        return LazyTensor(dataset.dtype.name, shape, partial(self._read, dataset, path))

    def _read(self, dataset: Any, path: str) -> Array:
        with self._reading():
            limits.spend(elements=max(dataset.size, math.prod(dataset.chunks or ())))
            # HDF5 gives zeros for what was never written.
            if dataset.chunks:
                chunks = (
                    -(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True)
                )
                is_whole = dataset.id.get_num_chunks() == math.prod(chunks)
            else:
                is_whole = dataset.id.get_storage_size() == dataset.nbytes
            if not is_whole:
                raise damaged(self.label, f"HDF5 file ({path} lacks its data)")
            return np.asarray(dataset[()])

    def _refuse(self, path: str, cause: str) -> NoReturn:
        raise CheckpointError(f"{path} in {self.label} {cause}.", _AS_SAVED)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError, MemoryError) as error:
            raise damaged(self.label, f"HDF5 file ({error})") from None
