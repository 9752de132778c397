"""Knows TensorFlow's own formats, none of which is read, and names the way from each to one that is."""

import re
import shlex
from pathlib import Path

from rebuild.containers.archive import Archive, Folder
from rebuild.containers.source import Source
from rebuild.errors import CheckpointError

_GRAPH = "saved_model.pb"
_BESIDE_GRAPH = (_GRAPH, "fingerprint.pb", "keras_metadata.pb")
_PART = re.compile(r"(?P<prefix>.*)\.(index|meta|(?P<shard>data-\d{5}-of-\d{5}))")
"""A checkpoint is several files with one prefix."""
_LIST_OF_CHECKPOINTS = "checkpoint"

_CONVERT = "python -m tf2onnx.convert {} --output policy.onnx"
_TENSORS = "--inputs INPUT:0 --outputs OUTPUT:0"
"""A bare graph does not say which of its tensors are the observation and the action."""
_OUTSIDE = (
    "What your script does around the model, such as scaling observations or clipping, is not built in."
)
_BUILD_AND_SAVE = (
    "Build the model with the code that trained it, and load them. Check that it acts as it did, since "
    'TensorFlow may skip some in silence. Then call `model.save("model.keras")`, and give that file with '
    '--head. For a subclass or a Lambda, call `model.export("DIR")`, and give the file that '
    f"`{_CONVERT.format('--saved-model DIR')}` writes. {_OUTSIDE}"
)


def explain_file(source: Source) -> CheckpointError | None:
    """The refusal of one file. Most go by name: a shard is bare numbers, and can start as any format does."""
    path = source.path
    if source.archive is not None or source.kind in ("empty", "lfs pointer", "html"):
        return None
    if source.kind == "tflite":
        advice = _through_onnx(f"--tflite {_typed(path)}")
        advice += " If it is quantised, start from the model that it was made of."
        return CheckpointError(f"{path} is a TensorFlow Lite (LiteRT) model.", advice)
    if folder := _saved_model_around(path):
        return _saved_model(f"{path} is part of", folder)
    if source.kind == "saved model":
        return _saved_model(f"{path} is the graph of", None)
    if source.kind == "unknown" and path.suffix == ".pb":
        advice = _through_onnx(f"--graphdef {_typed(path)} {_TENSORS}")
        return CheckpointError(f"{path} is no checkpoint, but perhaps a frozen TensorFlow graph.", advice)
    beside = Folder(path.parent, source)
    if (prefix := _prefix(path.name)) is not None:
        names = [name for name in beside.children() if _prefix(name) == prefix]
    elif path.name == _LIST_OF_CHECKPOINTS and source.kind == "unknown":
        names = beside.children()
    else:
        return None
    return _checkpoint(f"{path} is part of", beside, names)


def explain_folder(archive: Archive) -> CheckpointError | None:
    """The refusal of a folder or a zip."""
    folder = archive.path if isinstance(archive, Folder) else None
    if _GRAPH in archive:
        return _saved_model(f"{archive.label} is" if folder else f"{archive.label} is a zip of", folder)
    if folder and (around := _saved_model_around(folder)):
        return _saved_model(f"{archive.label} is part of", around)
    return _checkpoint(f"{archive.label} holds", archive, archive.children())


def _saved_model_around(path: Path) -> Path | None:
    """The SavedModel that this is a file or the inner folder of."""
    if path.name in (*_BESIDE_GRAPH, "variables"):
        folder = path.parent
    elif path.parent.name == "variables" and _prefix(path.name) == "variables":
        folder = path.parent.parent
    else:
        return None
    return folder if (folder / _GRAPH).is_file() else None


def _saved_model(subject: str, folder: Path | None) -> CheckpointError:
    advice = _through_onnx(f"--saved-model {_typed(folder) if folder else 'DIR'}")
    if folder is None:
        advice = f"Put {_GRAPH} and `variables` in a folder DIR, as they were saved. {advice}"
    return CheckpointError(f"{subject} a TensorFlow SavedModel.", advice)


def _checkpoint(subject: str, archive: Archive, names: list[str]) -> CheckpointError | None:
    """The refusal of the checkpoints among these files of `archive`."""
    parts = list(filter(None, map(_PART.fullmatch, names)))
    indexed, graphs = (
        {part["prefix"] for part in parts if part[0].endswith(end)} for end in (".index", ".meta")
    )
    saved = {part["prefix"] for part in parts if part["shard"]}
    if not saved:
        # Either suffix alone is also another program's: Unity puts a .meta file beside everything.
        advice = "They are in a file such as NAME.data-00000-of-00001. Copy that too."
        problem = f"{subject} a TensorFlow checkpoint that lacks its weights."
        return CheckpointError(problem, advice) if indexed & graphs else None
    if saved & graphs:
        graph = "NAME.meta"  # Which of several steps is wanted is the user's choice.
        if isinstance(archive, Folder) and len(saved) == 1:
            graph = _typed(archive.path / f"{min(saved)}.meta")
        advice = _through_onnx(f"--checkpoint {graph} {_TENSORS}")
        advice = advice if isinstance(archive, Folder) else f"Unpack it. {advice}"
        return CheckpointError(f"{subject} a checkpoint of TensorFlow 1.", advice)
    if saved & indexed and _is_by_name(archive.head(f"{min(saved & indexed)}.index")):
        return CheckpointError(
            f"{subject} a checkpoint of TensorFlow 1 that lacks its graph, the .meta file.",
            "Build the graph with the code that trained it. Then restore it and save it again with "
            "`tf.compat.v1.train.Saver`, and give that checkpoint.",
        )
    return CheckpointError(f"{subject} a TensorFlow checkpoint, which has only weights.", _BUILD_AND_SAVE)


def _is_by_name(index: bytes) -> bool:
    """Whether an index lists variables by name, as TensorFlow 1 does, and not as attributes of objects."""
    return index.startswith(b"\0\0") and b"_CHECKPOINTABLE" not in index and b".ATTRIBUTES" not in index


def _through_onnx(arguments: str) -> str:
    return f"Convert it with `{_CONVERT.format(arguments)}`, and give that file. {_OUTSIDE}"


def _prefix(name: str) -> str | None:
    return part["prefix"] if (part := _PART.fullmatch(name)) else None


def _typed(path: Path) -> str:
    return shlex.quote(path.as_posix())
