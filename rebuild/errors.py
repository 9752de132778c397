"""The errors that `rebuild` raises, and helpers for their wording."""

import contextlib
import enum
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_LONGEST_LINE = 1200


def printable(text: object) -> str:
    """`text` on one line, with nothing that a terminal would act on."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def listed(items: Iterable[object], most: int = 12) -> str:
    names = list(map(str, items))
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def listed_with_and(items: Iterable[str]) -> str:
    """As "a, b and c", without repeats."""
    names = list(dict.fromkeys(items))
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)


Remedy = enum.Enum("Remedy", "DESCRIPTOR TRUST_CODE DOWNLOAD CAST OTHER_WEIGHT OBS_SHAPE")
"""The ways forward that our own code acts on."""


class Advice(NamedTuple):
    """A way forward, in words for the user and as data for the program."""

    text: str
    remedy: Remedy | None


DOWNLOAD = Advice("Copy or download the file again.", Remedy.DOWNLOAD)
TRUST_CODE = Advice(
    "If you trust the file, pass --trust-code to load it with its library and trace its code.",
    Remedy.TRUST_CODE,
)


class RebuildError(Exception):
    """The base of all errors. Its text is the cause and, on a second line, the way forward."""

    def __init__(self, problem: str, advice: str | Advice = "") -> None:
        advice = advice if isinstance(advice, Advice) else Advice(advice, None)
        self.problem, self.advice, self.remedy = _line(problem), _line(advice.text), advice.remedy
        super().__init__(self.problem, self.advice)

    def __str__(self) -> str:
        return f"{self.problem}\n{self.advice}".rstrip()


class CheckpointError(RebuildError):
    """The checkpoint is missing, damaged, past a limit, or not a checkpoint."""


class UnsupportedError(RebuildError):
    """The policy holds something that cannot be rebuilt with certainty."""


class OptionError(RebuildError):
    """An option is needed, does not apply, or does not fit the policy."""


class BundleError(RebuildError):
    """The bundle or descriptor is missing, damaged or too new."""


class GraphError(BundleError):
    """Nodes, tensors and ports do not fit together."""

    op = ""

    def within(self, op: str) -> "GraphError":
        """The same fault, said to lie in a node of this kind."""
        error = type(self)(self.problem if op == self.op else f"{op}: {self.problem}")
        error.op, error.remedy = op, self.remedy
        return error


class TooLarge(GraphError):
    """A value is past one of our limits, where its library would go on."""


class InputError(RebuildError, ValueError):
    """An observation, mask or state does not fit the policy."""


class ExportError(RebuildError):
    """An output could not be made, checked or put in place."""


class SimulationError(RebuildError):
    """A controller cannot run in a scene, or its robot fell."""


def _line(text: str) -> str:
    # Both ends are kept: a long name from a file must not push out the words that follow it.
    if len(text) > _LONGEST_LINE:
        text = f"{text[: _LONGEST_LINE // 2]} ... {text[-_LONGEST_LINE // 2 :]}"
    return printable(text)


class NoRule(Exception):
    """Raised by a lowering rule for a use of its op that it does not cover. The text names that use."""


@contextlib.contextmanager
def blaming(kind: type[RebuildError], problem: str, advice: str = "") -> Iterator[None]:
    """Other people's code may raise anything. Say whose failure it is, with the original as its cause."""
    try:
        yield
    except RebuildError:
        raise
    except Exception as error:
        raise kind(f"{problem} ({cause(error)}).", advice) from error


def cause(error: Exception) -> str:
    text = str(error).strip()
    # TorchScript puts its own traceback in front of the cause.
    detail = text.splitlines()[-1] if "Traceback" in text else " ".join(text.split())
    return f"{type(error).__name__}: {detail[:600]}"
