"""What every library's `load.py` needs. Loading is on the CPU, and runs the file's code."""

import contextlib
import io
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rebuild.containers.source import Source
from rebuild.errors import CheckpointError, OptionError, RebuildError, UnsupportedError, cause
from rebuild.packages import install_advice, missing_package
from rebuild.readers.common.notes import IN_THE_SCRIPT

_SAME_VERSIONS = "Use the Python and library versions that saved it. A stock policy needs no --trust-code."


class LoadingError(CheckpointError):
    """The library could not load the file, or loaded only a part of it."""


class Loaded(NamedTuple):
    source: Source
    live: Any
    """What the library made of the file: a policy, a module or an experiment."""
    found: Any = None
    """What its reader recognised, if the live route needs that too."""


class Keywords(NamedTuple):
    """The keywords of `extract` that are for live objects."""

    example: Any = None
    state: Any = None
    env: Any = None

    def allow_only(self, subject: str, *names: str) -> None:
        for name, value in self._asdict().items():
            if value is not None and name not in names:
                raise OptionError(f"`{name}` does not apply to {subject}.", "Leave it out.")


def is_instance(source: Any, module: str, name: str) -> bool:
    """`isinstance`, without importing a library that the caller has not imported."""
    return sys.modules.get(module) is not None and isinstance(source, getattr(sys.modules[module], name))


def is_a(value: Any, *names: str) -> bool:
    """`isinstance` by name, since the class may be Gym's or Gymnasium's, or its package not installed."""
    return any(base.__name__ in names for base in type(value).__mro__)


@contextlib.contextmanager
def importing_from_here() -> Iterator[None]:
    here, wrote_no_bytecode = str(Path.cwd()), sys.dont_write_bytecode
    sys.path.insert(0, here)
    # The user's modules often lie beside the checkpoint, where nothing may be written.
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = wrote_no_bytecode
        sys.path.remove(here)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides the warnings and prints of other people's code, which would spoil our JSON."""
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def library_loading(library: str, path: Path, if_class_is_missing: str = "") -> Iterator[None]:
    """Keeps the library's chatter off the terminal, and turns its failures into ours.

    `if_class_is_missing` leads the advice where the user's own code cannot be imported.
    """
    failed = f"{library} failed to load {path}"
    try:
        with quietly():
            yield
    except RebuildError:
        raise
    except Exception as error:
        missing = error if isinstance(error, ModuleNotFoundError) else error.__cause__
        if package := missing_package(missing):
            problem = f"Loading {path} needs {package}, which is not installed."
            raise UnsupportedError(problem, install_advice(package)) from error
        name = missing.name or "" if isinstance(missing, ModuleNotFoundError) else ""
        if name and name.partition(".")[0] not in sys.modules:
            advice = f"Install {name} or, if it is your own, run rebuild in the folder that holds it."
            advice = f"{if_class_is_missing} {advice}".lstrip()
            raise LoadingError(f"{failed}: it needs the module {name}.", advice) from error
        advice = _SAME_VERSIONS
        if "__main__'" in str(error):
            advice = f"{if_class_is_missing} {IN_THE_SCRIPT}".lstrip()
        raise LoadingError(f"{failed} ({cause(error)}).", advice) from error
