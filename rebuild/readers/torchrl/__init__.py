"""TorchRL policies, from the file that `torch.save(policy)` writes."""

from typing import Any

from rebuild.bundle import Bundle
from rebuild.containers import torch_files
from rebuild.containers.archive import Archive
from rebuild.containers.source import Source
from rebuild.errors import UnsupportedError
from rebuild.options import Options
from rebuild.readers.torchrl.modules import is_module

_WHOLE = (
    "Build the policy, load the weights, and call `rebuild.extract(live_policy)` or save it whole with "
    "`torch.save(policy)`. Or describe the network with --architecture FILE."
)


def read(source: Source, options: Options) -> Bundle | None:
    archive = source.archive
    if archive is not None and "data.pkl" in archive and "constants.pkl" not in archive:
        saved = torch_files.load_archive(archive)
    elif torch_files.STREAM_MAGIC in source.head[:32]:
        saved = torch_files.load(source.file, str(source.path))
    elif archive is not None and (what := _weights_folder(archive)):
        raise _only_weights(source, what)
    else:
        return None
    if is_module(saved):
        from rebuild.readers.torchrl.policy import read_policy

        return read_policy(saved, options)
    if not isinstance(saved, dict):
        return None
    if modules := [repr(name) for name, value in saved.items() if is_module(value)]:
        problem = f"{source.path} is a dict with modules under {', '.join(modules)}, and not a policy itself."
        raise UnsupportedError(problem, "Save the policy alone, with `torch.save(policy)`.")
    if _holds_tensors(saved):
        raise _only_weights(source, "a torch file")
    return None


def _only_weights(source: Source, what: str) -> UnsupportedError:
    problem = (
        f"{source.path} is {what} with only a state_dict: no activations, distribution or action bounds."
    )
    return UnsupportedError(problem, _WHOLE)


def _weights_folder(archive: Archive) -> str:
    """Which of TorchRL's ways to save weights wrote this, if any."""
    if "manifest.json" in archive and b'"torchrl.checkpoint"' in archive.read("manifest.json"):
        return "a torchrl.checkpoint.Checkpoint"
    if "meta.json" in archive and b"tensordict" in archive.read("meta.json"):
        return "a memory-mapped TensorDict"
    return "a torchsnapshot" if ".snapshot_metadata" in archive else ""


def _holds_tensors(saved: dict[Any, Any]) -> bool:
    """Whether this is a state dict, or a training state with one inside."""
    pending, seen = [saved], {id(saved)}
    while pending:
        for value in pending.pop().values():
            if torch_files.as_tensor(value):
                return True
            if isinstance(value, dict) and id(value) not in seen:
                seen.add(id(value))
                pending.append(value)
    return False
