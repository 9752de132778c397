"""Files of bare weights, as tensors by name."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from rebuild.containers import npy, torch_files
from rebuild.containers.archive import Archive, Zip
from rebuild.containers.arrays import LazyTensor, Unreadable
from rebuild.containers.source import Source
from rebuild.doubts import Doubt
from rebuild.errors import CheckpointError, OptionError
from rebuild.readers.common import foreign
from rebuild.readers.common.named_tensors import named_tensors
from rebuild.readers.common.notes import Notes
from rebuild.readers.rllib import layout

_KINDS = (
    "--architecture takes .pt, .safetensors, .npz, .h5, .keras, msgpack, pickle, SB3, RLlib and Orbax files."
)


@dataclass(frozen=True)
class WeightsFile:
    tensors: dict[str, LazyTensor]
    """The tensors by name, in which the keys of nested containers are joined with dots."""
    notes: tuple[str, ...] = ()
    doubts: tuple[Doubt, ...] = ()
    not_seen: str = ""


def read_weights(source: Source, module: str | None) -> WeightsFile:
    """The tensors of any file of weights. `module` chooses among the policies of an RLlib checkpoint."""
    notes = Notes()
    if (checkpoint := layout.find(source)) is not None:
        from rebuild.readers.rllib.weights import saved_weights

        tree = saved_weights(checkpoint, module, notes)
    elif module is not None:
        raise OptionError("--module applies only to an RLlib checkpoint.", "Leave it out.")
    else:
        tree = _load(source)
    tensors = named_tensors(tree, source.path)
    if not tensors and source.kind != "safetensors":
        raise CheckpointError(f"{source.path} holds no named tensors.", _KINDS)
    return WeightsFile(tensors, tuple(notes.specific), tuple(notes.doubts), notes.not_seen)


def _load(source: Source) -> Any:
    if source.kind in ("hdf5", "keras"):
        return source.hdf5.tensors
    if source.archive is not None and (tree := _load_archive(source.archive)) is not None:
        return tree
    if source.orbax is not None:
        return source.orbax.tree
    if source.tree is not None:
        return source.tree
    explained = foreign.explain(source)
    raise CheckpointError(explained.problem, f"{explained.advice} {_KINDS}")


def _load_archive(archive: Archive) -> Any:
    if "policy.pth" in archive:
        return torch_files.load(archive.open("policy.pth"), f"policy.pth in {archive.label}")
    if "parameter_list" in archive and "parameters" in archive:  # Stable-Baselines 2
        archive = Zip(archive.open("parameters"), f"parameters in {archive.label}")
    if not isinstance(archive, Zip):
        return None

    def member(name: str) -> Any:
        return npy.loads(archive.read(name), f"{name} in {archive.label}")

    # Each array is let go once it is measured, since most may never be needed.
    return {
        archive.enclosing + name.removesuffix(".npy"): (
            array
            if isinstance(array, Unreadable)
            else LazyTensor(array.dtype.name, array.shape, partial(member, name))
        )
        for name in archive.names()
        if name.endswith(".npy") and (array := member(name)) is not None
    } or None
