"""Says what a file is when no reader knows it."""

from typing import Any

from rebuild import libraries
from rebuild.containers import pickles, torch_files
from rebuild.containers.archive import Archive
from rebuild.containers.damage import LFS_POINTER, LFS_PULL
from rebuild.containers.kinds import Kind
from rebuild.containers.source import Source
from rebuild.errors import DOWNLOAD, Advice, CheckpointError, RebuildError, Remedy, UnsupportedError, listed
from rebuild.output import STAMP, is_stamped
from rebuild.readers.common import other_trainers, tensorflow_files
from rebuild.readers.common.torch_modules import is_module

_Explanation = tuple[str, str | Advice]

_KNOWN = f"rebuild reads checkpoints of {libraries.names()}."
_EXPORTS = (".onnx", ".keras", ".h5", ".hdf5")
_MODEL = "Give the zip that `model.save()` wrote."
_DESCRIBE = Advice("For bare weights, describe the network with --architecture FILE.", Remedy.DESCRIPTOR)
_GIVE_SOURCE = (
    "If the network is your own PyTorch code, give its file with --source FILE. Nothing in it is run."
)
_KNOWN_OR_DESCRIBE = Advice(f"{_KNOWN} {_DESCRIBE.text}", Remedy.DESCRIPTOR)
_OUTPUT = (
    "an output of rebuild, not a checkpoint",
    "Give the checkpoint, or the bundle's folder. To check an export, run `rebuild verify BUNDLE EXPORT`.",
)
_KINDS: dict[Kind, _Explanation] = {
    "empty": ("empty", DOWNLOAD),
    "lfs pointer": (LFS_POINTER, LFS_PULL),
    "html": ("an HTML page, not a checkpoint", "The download failed: fetch the raw file, not its web page."),
    "other archive": ("an archive, but not a zip", "Unpack it, and give the checkpoint that is inside."),
    "torch": ("a torch file, but not a policy that rebuild knows", _DESCRIBE),
    "safetensors": (
        "a safetensors file, which holds only weights",
        Advice(f"{_GIVE_SOURCE} {_DESCRIBE.text}", Remedy.DESCRIPTOR),
    ),
    "npz": ("an .npz file, which holds only arrays", _DESCRIBE),
    "pickle": ("a pickle, but not a checkpoint that rebuild knows", _KNOWN_OR_DESCRIBE),
    "msgpack": ("not a checkpoint that rebuild knows, but perhaps Flax's msgpack", _KNOWN_OR_DESCRIBE),
    "zip": ("a zip with no checkpoint that rebuild knows", _KNOWN),
    "folder": ("a folder with no checkpoint that rebuild knows", _KNOWN),
}


def explain(source: Source) -> RebuildError:
    if refusal := tensorflow_files.explain_file(source) or other_trainers.explain_file(source):
        return refusal
    if source.kind == "torch" and isinstance(saved := source.tree, dict):
        if modules := ", ".join(repr(name) for name, value in saved.items() if is_module(value)):
            problem = f"{source.path} is a dict with modules under {modules}, and not a policy itself."
            return UnsupportedError(problem, f"{_GIVE_SOURCE} If it is a TorchRL policy, save it alone.")
        if _holds_tensors(saved):
            return only_weights(source, "a torch file")
    if source.orbax is not None:
        return CheckpointError(f"{source.path} is an Orbax checkpoint, but not one of Brax.", _DESCRIBE)
    particular = _file(source.head) if source.archive is None else _archive(source.archive)
    if particular is None and (archive := source.archive) is not None:
        refusal = tensorflow_files.explain_folder(archive) or other_trainers.explain_folder(archive)
        if refusal:
            return refusal
    what, advice = particular or _KINDS.get(source.kind, ("not a checkpoint that rebuild knows", _KNOWN))
    return CheckpointError(f"{source.path} is {what}.", advice)


def only_weights(source: Source, what: str) -> UnsupportedError:
    advice = (
        "Build the policy, load the weights, and call `rebuild.extract(live_policy)`. Or describe the "
        "network with --architecture FILE."
    )
    if source.kind == "torch":
        advice = f"{_GIVE_SOURCE} Or {advice[0].lower()}{advice[1:]}"
    lacks = "only a state_dict: no activations, distribution or action bounds"
    return UnsupportedError(f"{source.path} is {what} with {lacks}.", Advice(advice, Remedy.DESCRIPTOR))


def _file(head: bytes) -> _Explanation | None:
    names = pickles.leading_names(head)[:2]
    if any(name.endswith("Buffer") for name in names):
        return "a replay buffer, which holds no policy", _MODEL
    if "VecNormalize" in names:
        advice = "Give the model's zip, and this with --vecnormalize."
        return "a VecNormalize file, which holds no policy", advice
    return _OUTPUT if STAMP.encode() in head else None


def _archive(archive: Archive) -> _Explanation | None:
    if "data" in archive and "parameter_list" in archive:
        advice = (
            "Its `parameters` member is an .npz file, whose network you can describe with --architecture."
        )
        what = "a TensorFlow checkpoint of Stable-Baselines 2, which is not supported"
        return what, Advice(advice, Remedy.DESCRIPTOR)
    if "policy.pth" in archive:
        return "a Stable-Baselines3 checkpoint that lacks its `data` member", _MODEL
    is_c = "CMakeLists.txt" in archive and STAMP.encode() in archive.head("CMakeLists.txt")
    if is_c or is_stamped(archive):
        return _OUTPUT
    names = [
        *archive.children(),
        *filter(archive.__contains__, ("exported/policy.onnx", "exported/policy.pt")),
    ]
    if exports := [name for name in names if name.endswith((*_EXPORTS, "/policy.pt")) or name == "policy.pt"]:
        advice = f"Give the file itself, unpacked: {listed(exports)}."
        return "no checkpoint, but holds an exported policy", advice
    return None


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
