"""Readers turn a library's checkpoint into a bundle, without importing the library or running the file."""

import contextlib
import os
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from rebuild import limits
from rebuild.bundle import Bundle
from rebuild.containers.records import UNEXPECTED
from rebuild.containers.source import Source
from rebuild.errors import CheckpointError, GraphError, RebuildError
from rebuild.options import Options
from rebuild.readers import foreign

# Each has `read(source, options)`, which gives None for another library's checkpoint. They are asked in this
# order, and imported only then, since start-up is most of the time that `extract` takes.
_READERS = ("baselines", "rllib", "benchmarl", "torchrl")


def read_checkpoint(path: Path, options: Options) -> Bundle:
    """Recognise the kind of checkpoint at `path`, and read it."""
    with refusing_surprises(path), Source(with_implied_suffix(path)) as source:
        for name in _READERS if options.architecture is None else ("described",):
            bundle: Bundle | None = import_module(f"{__name__}.{name}").read(source, options)
            if bundle is not None:
                return bundle
        raise foreign.explain(source)


def with_implied_suffix(path: Path) -> Path:
    """Stable-Baselines3 lets its users leave out `.zip`."""
    zipped = Path(f"{path}.zip")
    # Not Path's own tests, which raise for a name that is too long or a folder that we may not enter.
    return zipped if not os.path.exists(path) and os.path.isfile(zipped) else path  # noqa: PTH110, PTH113


@contextlib.contextmanager
def refusing_surprises(path: Path) -> Iterator[None]:
    """A file can hold any value in any place. Whatever that trips in a reader is the file's fault."""
    try:
        with limits.metered():
            yield
    except GraphError as error:
        raise CheckpointError(
            f"The parts of {path} do not fit together: {error.problem}.", UNEXPECTED
        ) from None
    except RebuildError:
        raise
    except OSError as error:
        raise CheckpointError(f"Could not read {error.filename or path}: {error.strerror}.") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        detail = f"{type(error).__name__}: {error}"
        raise CheckpointError(f"{path} is not laid out as expected ({detail}).", UNEXPECTED) from error
