"""A policy in an ONNX file. `onnx` parses it, and its nodes are interpreted over values."""

from importlib import import_module

from rebuild.bundle import Bundle
from rebuild.containers.source import Source
from rebuild.errors import UnsupportedError
from rebuild.options import Options


def recognise(source: Source) -> Source | None:
    return source if source.kind == "onnx" else None


def read(source: Source, options: Options) -> Bundle:
    require("onnx")
    from rebuild.readers.onnx import policy

    return policy.read(source, options)


def require(*packages: str) -> None:
    """They are an extra, and take a second to import, so nothing imports them before this."""
    for package in packages:
        try:
            import_module(package)
        except ImportError:
            raise UnsupportedError(
                f"An ONNX file needs the package {package}, which could not be imported.",
                "Run `pip install onnx onnxruntime`, which is the extra `onnx`.",
            ) from None
