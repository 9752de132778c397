"""Says what a file is when no reader knows it."""

from rebuild.containers import msgpacks, pickles
from rebuild.containers.damage import LFS_POINTER
from rebuild.containers.source import Source
from rebuild.containers.torch_files import STREAM_MAGIC
from rebuild.errors import CheckpointError
from rebuild.output import PT2_MARKS, STAMP, is_stamped

_KNOWN = "rebuild reads checkpoints of Stable-Baselines3, SBX, TorchRL, BenchMARL and RLlib."
_OUTPUT = (
    "an output of rebuild, not a checkpoint",
    "Give the checkpoint, or the bundle's folder. To check an export, run `rebuild verify BUNDLE EXPORT`.",
)
_MODEL = "Give the zip that `model.save()` wrote."
_DESCRIBE = "For bare weights, describe the network with --architecture FILE."


def explain(source: Source) -> CheckpointError:
    what, advice = _file(source.head) if source.archive is None else _archive(source)
    return CheckpointError(f"{source.path} is {what}.", advice)


def _file(head: bytes) -> tuple[str, str]:
    text = head.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    names = pickles.leading_names(head)[:2]
    if not head:
        return "empty", "Copy or download the file again."
    if text.startswith(LFS_POINTER):
        return "a Git LFS pointer, not the file that it points to", "Run `git lfs pull` to fetch the file."
    if text.startswith(b"<") and any(
        tag in text for tag in (b"<html", b"<!doctype html", b"<head", b"<body")
    ):
        return "an HTML page, not a checkpoint", "The download failed: fetch the raw file, not its web page."
    if head.startswith((b"\x1f\x8b", b"7z\xbc\xaf", b"Rar!", b"\xfd7zXZ")) or head[257:262] == b"ustar":
        return "an archive, but not a zip", "Unpack it, and give the checkpoint that is inside."
    if STAMP.encode() in head:
        return _OUTPUT
    if any(name.endswith("Buffer") for name in names):
        return "a replay buffer, which holds no policy", _MODEL
    if "VecNormalize" in names:
        return (
            "a VecNormalize file, which holds no policy",
            "Give the model's zip, and this with --vecnormalize.",
        )
    if STREAM_MAGIC in head[:32]:
        return "a torch file, but not a policy that rebuild knows", _DESCRIBE
    if head[8:10] == b'{"':
        return "a safetensors file, which holds only weights", _DESCRIBE
    if head[:1] == b"\x80":
        return "a pickle, but not a checkpoint that rebuild knows", f"{_KNOWN} {_DESCRIBE}"
    if msgpacks.starts_a_map(head):
        return "not a checkpoint that rebuild knows, but perhaps Flax's msgpack", f"{_KNOWN} {_DESCRIBE}"
    return "not a checkpoint that rebuild knows", _KNOWN


def _archive(source: Source) -> tuple[str, str]:
    archive = source.archive
    assert archive is not None
    if "data" in archive and "parameter_list" in archive:
        return (
            "a TensorFlow checkpoint of Stable-Baselines 2, which is not supported",
            "Its `parameters` member is an .npz file, whose network you can describe with --architecture.",
        )
    is_c = "CMakeLists.txt" in archive and STAMP.encode() in archive.head("CMakeLists.txt")
    if is_c or is_stamped(archive):
        return _OUTPUT
    if "constants.pkl" in archive:
        return "a TorchScript file, not a checkpoint", "Give the checkpoint that it was made from."
    if any(mark in archive for mark in PT2_MARKS):
        return "a torch.export program, not a checkpoint", "Give the checkpoint that it was made from."
    if "data.pkl" in archive:
        return "a torch file, but not a policy that rebuild knows", _DESCRIBE
    if "policy.pth" in archive:
        return "a Stable-Baselines3 checkpoint that lacks its `data` member", _MODEL
    if source.path.is_file() and any(name.endswith(".npy") for name in archive.names()):
        return "an .npz file, which holds only arrays", _DESCRIBE
    return f"a {'folder' if source.path.is_dir() else 'zip'} with no checkpoint that rebuild knows", _KNOWN
