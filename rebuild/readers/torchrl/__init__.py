"""TorchRL policies, from the file that `torch.save(policy)` writes."""

from rebuild.bundle import Bundle
from rebuild.containers.archive import Archive
from rebuild.containers.records import Record, expect
from rebuild.containers.source import Source
from rebuild.options import Options
from rebuild.readers.common import foreign
from rebuild.readers.common.torch_modules import is_module
from rebuild.readers.torchrl import losses

_START_BYTES = 1 << 20
"""How much of a JSON file is read to tell whose it is. Any folder may hold a large one of the same name."""


def recognise(source: Source) -> Record | None:
    """The saved module."""
    if source.kind == "torch":
        losses.refuse_state_of_loss(source.tree, source.path)
        return source.tree if is_module(source.tree) else None
    if source.archive is not None and (what := _weights_folder(source.archive)):
        raise foreign.only_weights(source, what)
    return None


def read(saved: Record, options: Options) -> Bundle:
    from rebuild.readers.torchrl.policy import read_policy

    losses.refuse_loss(expect(saved["_modules"], dict, "a module's children"))
    return read_policy(saved, options)


def _weights_folder(archive: Archive) -> str:
    """Which of TorchRL's ways to save weights wrote this, if any."""
    for name, mark, what in (
        ("manifest.json", b'"torchrl.checkpoint"', "a torchrl.checkpoint.Checkpoint"),
        ("meta.json", b"tensordict", "a memory-mapped TensorDict"),
    ):
        if name in archive and mark in archive.read_part(name, 0, _START_BYTES):
            return what
    return "a torchsnapshot" if ".snapshot_metadata" in archive else ""
