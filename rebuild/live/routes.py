"""Chooses the library for a live object, or for a checkpoint whose code is trusted."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from rebuild import libraries
from rebuild.bundle import Bundle
from rebuild.containers.source import Source
from rebuild.errors import OptionError, UnsupportedError
from rebuild.libraries import Library
from rebuild.live.loading import Keywords, Loaded, importing_from_here
from rebuild.options import Options
from rebuild.packages import install_advice, missing_package
from rebuild.readers import with_implied_suffix

_LIVE = tuple(library for library in libraries.LIBRARIES if library.is_live)


class Loader(Protocol):
    """A live package's `load.py`. It is asked about every source, so importing it imports no library."""

    def owns(self, live: Any, keywords: Keywords, /) -> bool: ...
    def load(self, source: Source, /) -> Loaded | None: ...


class FileExtractor(Protocol):
    """A live package's `extract.py`."""

    def extract_loaded(self, loaded: Loaded, options: Options, /) -> Bundle: ...


class ObjectExtractor(FileExtractor, Protocol):
    """The `extract.py` of a package whose loader can own a live object."""

    def extract(self, live: Any, options: Options, keywords: Keywords, /) -> Bundle: ...


def extract_live(source: Any, options: Options, keywords: Keywords) -> Bundle:
    # A live object's code is the caller's own, so it is trusted whether they say so or not.
    options = replace(options, trust_code=False)
    if library := _owner(source, keywords):
        extractor: ObjectExtractor = live_module(library, "extract")
        return extractor.extract(source, options, keywords)
    if not callable(source):
        raise OptionError(
            f"rebuild.extract cannot take a {type(source).__name__}.",
            "Give a checkpoint's path, a live model, or a function from the observation to the action.",
        )
    if keywords.example is None and isinstance(source, getattr(sys.modules.get("keras"), "Model", ())):
        raise OptionError(
            "rebuild reads a Keras model from its file.",
            'Call model.save("policy.keras"), and give that path, with head="argmax" or head="none".',
        )
    if keywords.example is None:
        raise OptionError(
            "A module or a function does not say what it takes.",
            "Pass example=obs, with a batch axis of one, or env=env for a policy in a TorchRL environment.",
        )
    from rebuild.live import functions

    keywords.allow_only("a function or module that is traced with `example`", "example", "state")
    return functions.extract(source, keywords.example, keywords.state, options)


def extract_trusted(path: Path, options: Options) -> Bundle:
    """Load the checkpoint with its library, which runs its code, and take the live route."""
    if options.architecture is not None:
        raise OptionError("--architecture and --trust-code contradict each other.", "Give only one.")
    with load_checkpoint(path) as (library, loaded):
        extractor: FileExtractor = live_module(library, "extract")
        return extractor.extract_loaded(loaded, replace(options, trust_code=False))


@contextlib.contextmanager
def load_checkpoint(path: Path) -> Iterator[tuple[Library, Loaded]]:
    """The whole policy in the file, or an error. Inside the block, the current folder is importable."""
    with importing_from_here(), Source(with_implied_suffix(path)) as source:
        for library, loader in _loaders():
            if loaded := loader.load(source):
                # `torch.save` can write any library's module.
                yield _owner(loaded.live, Keywords()) or library, loaded
                return
        raise OptionError(
            f"--trust-code does not apply to {source.path}: it loads only checkpoints of "
            f"{libraries.names(_LIVE)}.",
            "Leave it out, and rebuild reads the file or says what it is. A custom RLlib model needs "
            "--architecture FILE. Of a folder of exports, give one file.",
        )


def live_module(library: Library, name: str) -> Any:
    try:
        return import_module(f"{__package__}.{library.package}.{name}")
    except ModuleNotFoundError as error:
        if (missing := missing_package(error)) is None:
            raise
        raise UnsupportedError(
            f"This policy is run by {library.names[0]}, and {missing} is not installed.",
            f"{install_advice(missing)} In Python, rebuild.extract(function, example=obs) needs only torch.",
        ) from error


def _loaders() -> Iterator[tuple[Library, Loader]]:
    return ((library, live_module(library, "load")) for library in _LIVE)


def _owner(source: Any, keywords: Keywords) -> Library | None:
    return next((library for library, loader in _loaders() if loader.owns(source, keywords)), None)
