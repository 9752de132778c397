"""What tracing says about code that it cannot turn into a graph, and where that code is."""

import contextlib
import os
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from rebuild.errors import GraphError, RebuildError, UnsupportedError, blaming, cause

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_CALLERS = (f"{_PACKAGE}tracing{os.sep}", f"{_PACKAGE}live{os.sep}")
"""The folders whose code calls a policy's code."""
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_FRAMEWORKS = {"torch", "jax", "jaxlib", "numpy", "tensordict"}


class SamplingError(UnsupportedError):
    """The action depends on a random number."""


def is_installed(file: str) -> bool:
    return file.startswith((*_INSTALLED, "<frozen")) or "site-packages" in file


def calls_policies(file: str) -> bool:
    return file.startswith(_CALLERS)


def users_line(frames: Iterable[tuple[str, int]]) -> str:
    """`file:line` in the user's own code or else in their library, from frames that run inside out."""
    library = ""
    for file, line in frames:
        if calls_policies(file):
            break
        if not is_installed(file):
            return f"{file}:{line}"
        if not library and "site-packages" in file and _FRAMEWORKS.isdisjoint(Path(file).parts):
            library = f"{file}:{line}"
    return library


def unknown_op(op: str, line: str, use: str = "") -> UnsupportedError:
    return UnsupportedError(
        f"The policy uses {op}{f' ({use})' if use else ''}{_at(line)}, which rebuild cannot express.",
        "Write that step with arithmetic, matrix products, 1-D or 2-D convolutions, reductions and indexing, "
        "or move it out of the policy.",
    )


def dynamic_shape(op: str, line: str) -> UnsupportedError:
    return unknown_op(op, line, "whose result's shape depends on the data")


def branch(op: str, line: str) -> UnsupportedError:
    return UnsupportedError(
        f"The policy branches on its data, or reads it into Python ({op}){_at(line)}.",
        "A trace would freeze one outcome. Compute both, and choose with `where`.",
    )


def detour(op: str, line: str) -> UnsupportedError:
    return UnsupportedError(
        f"The policy takes a detour through NumPy or Python ({op}){_at(line)}.",
        "A trace would freeze the result. Keep the data in tensors from the observation to the action.",
    )


def sampling(op: str, line: str) -> UnsupportedError:
    return SamplingError(
        f"The policy samples ({op}){_at(line)}, and an export is deterministic.",
        "Give a function that returns the mean or the most likely action.",
    )


def hidden_state(op: str, line: str) -> UnsupportedError:
    return UnsupportedError(
        f"The policy keeps data from one call to the next ({op}){_at(line)}.",
        "Freeze its statistics, as eval() should, or pass its memory along: "
        "rebuild.extract(fn, example=obs, state=zeros).",
    )


def batch_statistics(line: str) -> UnsupportedError:
    return UnsupportedError(
        f"A batch norm takes its statistics from the batch{_at(line)}, and an export has a batch of one.",
        "It must use running statistics, as after eval(): use_running_average=True in Flax, "
        "eqx.nn.inference_mode(model) in Equinox, and track_running_stats=True in torch.",
    )


def our_failure(error: Exception) -> UnsupportedError:
    return UnsupportedError(
        f"rebuild failed while it traced the policy ({cause(error)}).",
        "This is a fault or a limit of rebuild, and not of what you gave it. Please report it.",
    )


@contextlib.contextmanager
def running_their_code(advice: str, failed: str = "The policy failed when it was called") -> Iterator[None]:
    with blaming(UnsupportedError, failed, advice), _owning_up(_is_in_our_code):
        yield


def running_our_code() -> contextlib.AbstractContextManager[None]:
    """Wraps a step that runs none of the policy's code, so that no failure is the policy's."""
    return _owning_up(lambda error: True)


@contextlib.contextmanager
def _owning_up(is_ours: Callable[[Exception], bool]) -> Iterator[None]:
    try:
        yield
    except GraphError as error:
        raise UnsupportedError(f"The policy does not fit into a graph: {error.problem}.") from error
    except Exception as error:
        if isinstance(error, RebuildError) or not is_ours(error):
            raise
        raise our_failure(error) from error


def _is_in_our_code(error: Exception) -> bool:
    """Whether the last of our frames is one that works on graphs, and so calls none of their code."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    last = [file for file in files if file.startswith(_PACKAGE)][-1]
    return not calls_policies(last)


def _at(line: str) -> str:
    return f" at {line}" if line else ""
