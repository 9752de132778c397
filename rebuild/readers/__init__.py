"""Readers turn a library's checkpoint into a bundle, without importing the library or running the file."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, TypeVar

from rebuild import limits
from rebuild.bundle import Bundle
from rebuild.containers.records import UNEXPECTED
from rebuild.containers.source import Source
from rebuild.errors import CheckpointError, GraphError, NoRule, OptionError, RebuildError, Remedy
from rebuild.libraries import FORMATS, LIBRARIES
from rebuild.options import Options
from rebuild.readers.common import other_trainers, tensorflow_files

_SURPRISES = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError, NoRule)

Found = TypeVar("Found")


class Reader(Protocol[Found]):
    """The package of a row in `LIBRARIES`."""

    def recognise(self, source: Source, /) -> Found | None:
        """What `read` needs, or None for another library's file. It sees every file, so it must be quick."""

    def read(self, found: Found, options: Options, /) -> Bundle: ...


def read_checkpoint(path: Path, options: Options) -> Bundle:
    """Recognise the kind of checkpoint at `path`, and read it."""
    with refusing_surprises(path), Source(with_implied_suffix(path)) as source:
        if options.architecture is not None or options.source is not None:
            package = "described" if options.source is None else "own_code"
            bundle: Bundle = import_module(f"{__name__}.{package}").read(source, options)
            return bundle
        try:
            return _read_by_its_library(source, options)
        except RebuildError as refusal:
            if refusal.remedy is not Remedy.DESCRIPTOR or source.kind not in ("torch", "safetensors"):
                raise
            if other_trainers.explain_file(source):
                raise  # A source that fits the network would lack what its library does around it.
            from rebuild.readers.own_code import search

            raise search.with_suggestion(refusal, source) from None


def _read_by_its_library(source: Source, options: Options) -> Bundle:
    # A reader would take some of these for its own, and give advice that leads nowhere.
    if refusal := tensorflow_files.explain_file(source) or other_trainers.explain_pickled_policy(source):
        raise refusal
    for library in LIBRARIES:
        reader: Reader[Any] = import_module(f"{__name__}.{library.package}")
        if (found := reader.recognise(source)) is not None:
            options.allow_only(f"a checkpoint of {' or '.join(library.names)}", *library.options)
            if library not in FORMATS:
                return reader.read(found, options)
            return with_its_run(_read_export(reader, found, options), source.path, options)
    from rebuild.readers.common import foreign
    from rebuild.readers.robots import exports

    if source.kind == "folder" and (export := exports.find(source.path)):
        bundle = read_checkpoint(export, options)
        note = f"The folder has no checkpoint, so {export.relative_to(source.path).as_posix()} was read."
        return replace(bundle, notes=(note, *bundle.notes))
    raise foreign.explain(source)


def _read_export(reader: Reader[Found], found: Found, options: Options) -> Bundle:
    """Where the file does not say how wide its observation is, the controller's terms do."""
    try:
        return reader.read(found, options)
    except OptionError as refusal:
        if options.controller is None or refusal.remedy is not Remedy.OBS_SHAPE:
            raise
        from rebuild.readers.robots.controller import option

        if (width := option.recorded_width(Path(options.controller))) is None:
            raise
        return reader.read(found, replace(options, obs_shape=(width,)))


def with_its_run(bundle: Bundle, path: Path, options: Options) -> Bundle:
    """The bundle of the file at `path`, with the robot's run around it if it is another tool's export."""
    # A file that rebuild wrote has its head, and all else that its run asked for.
    if not (bundle.is_imported and bundle.lacks_head):
        return bundle
    from rebuild.readers.robots import exports

    with refusing_surprises(path):
        return exports.with_its_run(bundle, path, options)


def with_controller(bundle: Bundle, path: Path) -> Bundle:
    """The bundle with the controller that the file at `path` describes, for a pass to build in."""
    from rebuild.readers.robots.controller import option

    with refusing_surprises(path):
        return option.with_controller(bundle, path)


def with_implied_suffix(path: Path) -> Path:
    """Stable-Baselines3 lets its users leave out `.zip`, and TensorFlow names a checkpoint by a prefix."""
    # Not Path's own tests, which raise for a name that is too long or a folder that we may not enter.
    if os.path.exists(path):  # noqa: PTH110
        return path
    return Path(next(filter(os.path.isfile, (f"{path}.zip", f"{path}.index")), path))


@contextlib.contextmanager
def refusing_surprises(path: Path) -> Iterator[None]:
    """A file can hold any value in any place. Whatever that trips in a reader is the file's fault."""
    try:
        with limits.metered():
            yield
    except GraphError as error:
        problem = f"The parts of {path} do not fit together: {error.problem}."
        raise CheckpointError(problem, UNEXPECTED) from None
    except RebuildError:
        raise
    except OSError as error:
        raise CheckpointError(f"Could not read {error.filename or path}: {error.strerror}.") from None
    except _SURPRISES as error:
        detail = f"{type(error).__name__}: {error}"
        raise CheckpointError(f"{path} is not laid out as expected ({detail}).", UNEXPECTED) from error
