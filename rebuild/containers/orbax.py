"""Orbax folders: a tree whose arrays lie in one msgpack file, or in a store that TensorStore reads."""

import bisect
import math
import re
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from rebuild import limits
from rebuild.containers import jsons, msgpacks
from rebuild.containers.archive import Archive, Zip
from rebuild.containers.arrays import Array, LazyTensor, Unreadable, checked_shape
from rebuild.containers.damage import damaged
from rebuild.containers.kinds import ORBAX_FILES, file_kind
from rebuild.containers.records import expect
from rebuild.errors import Advice, CheckpointError, OptionError, Remedy, UnsupportedError, listed
from rebuild.packages import needing_packages

if TYPE_CHECKING:
    from rebuild.containers.stores import MemoryStore

_METADATA, _MANIFEST, _AGGREGATE = ORBAX_FILES
_PLACEHOLDER = "PLACEHOLDER://"
_UNFINISHED = ".orbax-checkpoint-tmp"
_DEPTH = 3
"""How deep to search: Playground has `run/checkpoints/step/`, with a CheckpointManager's item inside."""
_MOST_FOLDERS = 2000
_DATABASE_FILE = re.compile(r"(d/|ocdbt[^/]*/(.+/)?)?(manifest\.(ocdbt|[0-9a-f]{16})|[0-9a-f]{32})")
_ARRAY_METADATA = re.compile(r"\.zarray|zarr\.json")
_ARRAY_FILE = re.compile(rf"{_ARRAY_METADATA.pattern}|(c|[0-9]+)([./][0-9]+)*")
_WHOLE = Advice("Copy the whole folder again, with the `d` folders inside it.", Remedy.DOWNLOAD)


def find(archive: Archive) -> "Checkpoint | None":
    """The one checkpoint in this folder or zip."""
    found, level = [], [""]
    for _ in range(_DEPTH + 1):
        found += [folder for folder in level if is_checkpoint(archive, folder)]
        below = (name for folder in level if folder not in found for name in _folders(archive, folder))
        level = [name for name, _ in zip(below, range(_MOST_FOLDERS), strict=False)]
    if len(found) > 1:
        found.sort(key=lambda folder: (len(folder), folder), reverse=True)
        advice = "Unpack it, and give one of them." if isinstance(archive, Zip) else "Give one of them."
        raise OptionError(f"{archive.label} holds several Orbax checkpoints: {listed(found)}.", advice)
    return Checkpoint(archive, found[0]) if found else None


def is_checkpoint(archive: Archive, folder: str = "") -> bool:
    if folder + _METADATA in archive or folder + _MANIFEST in archive:
        return True
    # TensorFlow has a text file of this name. A msgpack list or map starts with one of these bytes.
    return folder + _AGGREGATE in archive and b"\x81" <= archive.head(folder + _AGGREGATE)[:1] <= b"\x9f"


def _folders(archive: Archive, folder: str) -> list[str]:
    try:
        return [name for name in archive.children(folder) if name.endswith("/")]
    except PermissionError:
        return []


class Checkpoint:
    def __init__(self, archive: Archive, folder: str) -> None:
        self.archive, self.folder = archive, folder
        self.label = f"{folder} in {archive.label}" if folder else archive.label
        if _UNFINISHED in f"{archive.label}/{getattr(archive, 'enclosing', '')}{folder}":
            problem = f"{self.label} is a save that Orbax never finished."
            raise CheckpointError(problem, f"Give an earlier step, whose name lacks {_UNFINISHED}.")

    @cached_property
    def tree(self) -> dict[str, Any]:
        """Nested dicts, in which a list's positions are keys too. An array is read only when it is used."""
        if self._has(_AGGREGATE):
            whole = msgpacks.loads(self._read(_AGGREGATE), f"{_AGGREGATE} in {self.label}")
            leaves = dict(self._aggregated(whole, ()))
        elif "tree_metadata" in self._metadata:
            leaves = {}
        else:
            raise CheckpointError(f"{self.label} has no {_METADATA} file that lists its arrays.", _WHOLE)
        for entry in self._metadata.get("tree_metadata", {}).values():
            path, value = tuple(str(part["key"]) for part in entry["key_metadata"]), entry["value_metadata"]
            if path in leaves or value["value_type"] == "string":
                continue
            if not value["skip_deserialize"]:
                leaves[path] = self._lazy_tensor(".".join(path))
            elif "array" in value["value_type"].lower():
                problem = f"{self.label} lacks the file `{_AGGREGATE}` that holds {'.'.join(path)}."
                raise CheckpointError(problem, _WHOLE)
        root: dict[str, Any] = {}
        for (*parents, name), leaf in leaves.items():
            branch = root
            for parent in parents:
                branch = expect(branch.setdefault(parent, {}), dict, f"a branch of {self.label}")
            branch[name] = leaf
        return root

    def _aggregated(self, node: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
        limits.spend(opcodes=len(path))  # Each leaf keeps its whole path.
        if isinstance(node, dict | list):
            for key, child in node.items() if isinstance(node, dict) else enumerate(node):
                yield from self._aggregated(child, (*path, str(key)))
        elif isinstance(node, str) and node.startswith(_PLACEHOLDER):
            if node.removeprefix(_PLACEHOLDER) not in self._json("_strings.json"):
                yield path, self._lazy_tensor(node.removeprefix(_PLACEHOLDER))
        elif node is not None:
            yield path, node

    def _has(self, name: str) -> bool:
        return self.folder + name in self.archive

    def _read(self, name: str) -> bytes:
        if file_kind(data := self.archive.read(self.folder + name)) == "lfs pointer":
            raise damaged(f"{name} in {self.label}", "file", data)
        return data

    def _json(self, name: str) -> dict[str, Any]:
        return jsons.loads(self._read(name), f"{name} in {self.label}") if self._has(name) else {}

    @cached_property
    def _metadata(self) -> dict[str, Any]:
        return self._json(_METADATA)

    @cached_property
    def _names(self) -> list[str]:
        """The folder's files, sorted. Not all are the checkpoint's: people keep videos and logs there."""
        names = (name for name in self.archive.names() if name.startswith(self.folder))
        return [name.removeprefix(self.folder) for name in names]

    def _files(self, folder: str, pattern: re.Pattern[str]) -> Iterator[str]:
        for place in range(bisect.bisect_left(self._names, folder), len(self._names)):
            if not (name := self._names[place]).startswith(folder):
                break
            if pattern.fullmatch(name, len(folder)):
                yield name

    def _store(self, names: Iterable[str]) -> "MemoryStore":
        with needing_packages(UnsupportedError, f"Reading the arrays of {self.label}"):
            from rebuild.containers.stores import MemoryStore
        store, size = MemoryStore(), 0
        for name in names:
            store.add(name, data := self._read(name))
            if (size := size + len(data)) > limits.MEMBER_BYTES:
                raise CheckpointError(f"{self.label} is past the limit of {limits.MEMBER_BYTES:,} bytes.")
        return store

    @cached_property
    def _database(self) -> "MemoryStore":
        return self._store(self._files("", _DATABASE_FILE))

    def _open(self, name: str, files: re.Pattern[str]) -> Any:
        """The array. Without a database it has a folder of its own, of which only `files` are read."""
        is_zarr3, is_ocdbt = bool(self._metadata.get("use_zarr3")), self._has(_MANIFEST)
        spec = {
            "driver": "zarr3" if is_zarr3 else "zarr",
            # Early Orbax left a chunk of zeros out of zarr 3. Anywhere else a missing chunk is damage.
            "fill_missing_data_reads": is_zarr3
            and not self._metadata.get("store_array_data_equal_to_fill_value"),
        }
        store = self._database if is_ocdbt else self._store(self._files(f"{name}/", files))
        return self._result(name, partial(store.open_array, spec, name, is_ocdbt))

    def _lazy_tensor(self, name: str) -> LazyTensor:
        limits.spend(nodes=8)
        array = self._open(name, _ARRAY_METADATA)
        shape, dtype = checked_shape(array.shape), array.dtype.name
        layout = array.chunk_layout
        chunk, _ = (checked_shape(grid.shape or ()) for grid in (layout.read_chunk, layout.write_chunk))

        def read() -> Array:
            count = math.prod(-(-size // step) for size, step in zip(shape, chunk, strict=True))
            whole = array if self._has(_MANIFEST) else self._open(name, _ARRAY_FILE)
            limits.spend(opcodes=32 * count, elements=count * math.prod(chunk))
            found = np.asarray(self._result(name, whole.read))
            return found.astype(np.float32) if dtype == "bfloat16" else found

        is_plain = dtype == "bfloat16" or (array.dtype.numpy_dtype.kind in "biuf" and "float8" not in dtype)
        return LazyTensor(dtype, shape, read) if is_plain else LazyTensor.of(Unreadable(dtype, shape), name)

    def _result(self, name: str, start: Any) -> Any:
        try:
            return start().result()
        except (ValueError, OverflowError, RuntimeError) as error:
            cause = str(error).partition(" [")[0][:300]
            problem = f"The array {name} of {self.label} is missing or damaged, or lacks a chunk ({cause})."
            raise CheckpointError(problem, _WHOLE) from None
