"""What kind of file something is, by its content. No other module looks for a format's marks."""

import re
from collections.abc import Container
from typing import Literal

Kind = Literal[
    "torch", "torchscript", "pt2", "safetensors", "npz", "pickle", "msgpack", "onnx", "hdf5", "keras", "zip",
    "folder", "saved model", "tflite", "empty", "lfs pointer", "html", "other archive", "unknown",
]  # fmt: skip

TORCH_PICKLE = "data.pkl"
"""The member of a torch zip that holds all but the tensors' data."""

KERAS_WEIGHTS = "model.weights.h5"
"""The member of a .keras zip that holds the tensors. Its config lies beside it, in `config.json`."""

ORBAX_FILES = ("_METADATA", "manifest.ocdbt", "checkpoint")
"""An Orbax folder has at least one of these files."""

_TEXT_BYTES = 4096
"""How far text is searched. A caller may give a whole file, which must not be copied."""

_TORCH_STREAM = b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19."
"""The magic number within the first bytes of what torch wrote before 1.6."""

_SAVED_MODEL = re.compile(rb"\x08\x01\x12[\x80-\xff]{0,4}[\x00-\x7f]\n")
"""TensorFlow's starts as ONNX does, but has a nested message where ONNX names its producer."""


def file_kind(head: bytes) -> Kind:
    """The kind of a file, by its first bytes. Only its members tell what a zip is."""
    text = head[:_TEXT_BYTES].lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if not head:
        return "empty"
    if head.startswith(b"PK\x03\x04"):
        return "zip"
    if head.startswith(b"\x89HDF"):
        return "hdf5"
    if _TORCH_STREAM in head[:32]:
        return "torch"
    if head[5:9] == b"\0\0\0{":
        return "safetensors"
    if text.startswith(b"version https://git-lfs"):
        return "lfs pointer"
    if text[:1] == b"<" and any(tag in text for tag in (b"<html", b"<!doctype html", b"<head", b"<body")):
        return "html"
    if head.startswith((b"\x1f\x8b", b"7z\xbc\xaf", b"Rar!", b"\xfd7zXZ")) or head[257:262] == b"ustar":
        return "other archive"
    if _SAVED_MODEL.match(head):
        return "saved model"
    if head[4:8] == b"TFL3":
        return "tflite"
    # A map that is not empty. A PNG file starts as one of nine entries does.
    if head[0] in (*range(0x81, 0x90), 0xDE, 0xDF) and not head.startswith(b"\x89PNG"):
        return "msgpack"
    # An ONNX model starts with the tag of its first field.
    return "pickle" if head[0] == 0x80 else "onnx" if head[0] == 0x08 else "unknown"


def torch_kind(members: Container[str]) -> Kind | None:
    """Which of torch's formats a zip is, packed or not. A .pt2 file has the first mark since torch 2.8."""
    if "constants.pkl" in members:
        return "torchscript"
    if "archive_format" in members or "serialized_exported_program.json" in members:
        return "pt2"
    return "torch" if TORCH_PICKLE in members else None
