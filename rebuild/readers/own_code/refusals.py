"""Puts into words why a method gave no action."""

import os
from collections.abc import Sequence

from rebuild.errors import OptionError, RebuildError, UnsupportedError, listed_with_and
from rebuild.readers.own_code.attempt import Acted, Blocked, Pass
from rebuild.readers.own_code.fitting import Misfit
from rebuild.readers.own_code.following.values import Class, Unknown
from rebuild.readers.own_code.saved import Saved

SUBCLASS = "write a subclass with an `act` method in a new file, and give that file to --source"


def depends(unknown: Unknown) -> str:
    return " It also depends on ".join(f"{x.name} ({x.place}), which {x.why}." for x in unknown.causes)


def _set_advice(unknown: Unknown) -> str:
    names = dict.fromkeys(cause.name for cause in unknown.causes)
    if not all(cause.can_be_set for cause in unknown.causes):
        return ""
    return f"Give what the policy had in training, with {' '.join(f'--set {name}=VALUE' for name in names)}."


def other_ways(run: Pass, label: str) -> str:
    """The advice for a method that cannot be followed."""
    cls = run.network and run.network.mro[0]
    if (
        not isinstance(cls, Class)
        or not cls.file
        or "forward" not in cls.members
        or label.endswith(".forward")
    ):
        return f"To spell out the steps, {SUBCLASS}."
    return (
        f"To export the network alone, pass --source {os.path.relpath(cls.file.path)}:{cls.name}.forward, and "
        f"take the other steps outside it. Or {SUBCLASS}."
    )


def blocked(outcome: Blocked, label: str) -> RebuildError:
    if isinstance(outcome.cause, OptionError):
        return OptionError(outcome.cause.problem.replace("the method", label), outcome.cause.advice)
    problem = f"The action of {label} depends on {depends(outcome.cause)}"
    if advice := _set_advice(outcome.cause):
        return OptionError(problem, advice)
    return UnsupportedError(problem, other_ways(outcome.run, label))


def fits_nothing(misfit: Misfit, saved: Saved, file: str) -> RebuildError:
    if misfit.unknown:
        problem = f"{misfit.cls} may fit {saved.label}, but its tensors depend on {depends(misfit.unknown)}"
        advice = (
            _set_advice(misfit.unknown)
            or "Put the source of that part beside this file, and import it from there."
        )
        return UnsupportedError(problem, advice)
    problem = f"No class in {file} fits {saved.label}."
    if misfit.cls and misfit.distance < 1:
        problem += f" The nearest is {misfit.cls}: {misfit.difference}."
    else:
        problem += f" The file's tensors start with {next(iter(saved.names))}."
    return UnsupportedError(
        problem,
        "Give the source as it was when these weights were trained. If the policy is only a part of them, name "
        "that part's prefix with --module.",
    )


def differ(found: Sequence[Acted], file: str) -> OptionError:
    labels = [acted.call.subject.label for acted in found]
    return OptionError(
        f"{listed_with_and(labels)} fit the weights, and act differently.",
        f"Name the one that gives the action, as in --source {file}:{labels[0].replace('()', '')}.",
    )
