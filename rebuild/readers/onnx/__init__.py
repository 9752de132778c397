"""A policy in an ONNX file. `onnx` parses it, and its nodes are interpreted over values."""

from importlib import import_module

from rebuild.bundle import Bundle
from rebuild.containers.source import Source
from rebuild.errors import UnsupportedError
from rebuild.options import Options
from rebuild.packages import needing_packages


def recognise(source: Source) -> Source | None:
    return source if source.kind == "onnx" else None


def read(source: Source, options: Options) -> Bundle:
    # `onnx` is an extra, and takes a second to import, so nothing imports it before this.
    with needing_packages(UnsupportedError, "An ONNX file"):
        import_module("onnx")
    from rebuild.readers.onnx import policy

    return policy.read(source, options)
