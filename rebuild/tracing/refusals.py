"""What tracing says about code that it cannot turn into a graph, and where that code is."""

import contextlib
import random
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from rebuild.errors import GraphError, RebuildError, UnsupportedError

_OURS = str(Path(__file__).parent)
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_FRAMEWORKS = {"torch", "jax", "jaxlib", "numpy", "tensordict"}


class NoRule(Exception):
    """Raised by a lowering rule for a use of its op that it does not cover. The text names that use."""


def users_line(frames: Iterable[tuple[str, int]]) -> str:
    """`file:line` in the user's own code or else in their library, from frames that run inside out."""
    library = ""
    for file, line in frames:
        if file.startswith(_OURS):
            break
        if not file.startswith((*_INSTALLED, "<frozen")) and "site-packages" not in file:
            return f"{file}:{line}"
        if not library and "site-packages" in file and _FRAMEWORKS.isdisjoint(Path(file).parts):
            library = f"{file}:{line}"
    return library


def unknown_op(op: str, line: str, use: str = "") -> UnsupportedError:
    return UnsupportedError(
        f"The policy uses {op}{f' ({use})' if use else ''}{_at(line)}, which rebuild cannot express.",
        "Write that step with other operations (docs/live.md lists them), or move it out of the policy.",
    )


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
    return UnsupportedError(
        f"The policy samples ({op}){_at(line)}, and an export is deterministic.",
        "Give a function that returns the mean or the most likely action.",
    )


def hidden_state(op: str, line: str) -> UnsupportedError:
    return UnsupportedError(
        f"The policy keeps data from one call to the next ({op}){_at(line)}.",
        "Freeze its statistics, or pass its memory along: rebuild.extract(fn, example=obs, state=zeros).",
    )


@contextlib.contextmanager
def refusing_global_randomness() -> Iterator[None]:
    """No tracer sees Python's or NumPy's generator, and a rare random action would pass any comparison."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
        if random.getstate() != python:
            raise sampling("Python's random", "")
        if not all(map(np.array_equal, np.random.get_state(), numpy)):
            raise sampling("numpy.random", "")
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def blaming(kind: type[RebuildError], problem: str, advice: str = "") -> Iterator[None]:
    """Other people's code may raise anything. Say whose failure it is, with the original as its cause."""
    try:
        yield
    except RebuildError:
        raise
    except Exception as error:
        raise kind(f"{problem} ({cause(error)}).", advice) from error


@contextlib.contextmanager
def running_their_code(advice: str, failed: str = "The policy failed when it was called") -> Iterator[None]:
    try:
        with blaming(UnsupportedError, failed, advice):
            yield
    except GraphError as error:
        raise UnsupportedError(f"The policy does not fit into a graph: {error.problem}.") from error


def cause(error: Exception) -> str:
    text = str(error).strip()
    # TorchScript puts its own traceback in front of the cause.
    detail = text.splitlines()[-1] if "Traceback" in text else " ".join(text.split())
    return f"{type(error).__name__}: {detail[:600]}"


def _at(line: str) -> str:
    return f" at {line}" if line else ""
