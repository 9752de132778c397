"""Puts into words why a method gave no action."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rebuild.errors import OptionError, RebuildError, UnsupportedError, listed, listed_with_and
from rebuild.readers.own_code.fitting import Misfit
from rebuild.readers.own_code.following.values import KEPT, Class, Unknown
from rebuild.readers.own_code.outcomes import Acted, Blocked, Failed, Failure
from rebuild.readers.own_code.project import Project, typed
from rebuild.readers.own_code.saved import Saved
from rebuild.readers.own_code.subjects import FOR_INFERENCE

SUBCLASS = "write a subclass with an `act` method in a new file, and give that file to --source"
_GIVE_THE_SHAPE = (
    "Give the shape of one observation with --obs-shape, such as --obs-shape 47 or --obs-shape 4,84,84."
)
PASS_THE_STATE = (
    "Write a subclass whose `act` method takes the recurrent layer's state as an argument and returns the "
    "next one beside the action, and give its file to --source."
)
_FOR_MEMORY = (
    f"{PASS_THE_STATE} For a stack of frames, have it take the stack, and pass --frame-stack and "
    "--stacked-by."
)
_TRACE = "In Python, load the network and call rebuild.extract(network, example=obs), which runs its code."
FOR_ONE_SCORE = (
    "Give the actor's weights, and not a critic's. If the observation has a row for each choice, give its "
    "shape with --obs-shape."
)
_FOR_TWO_INPUTS = (
    "If it changes from step to step, write a subclass whose `act` method takes one joined observation, and "
    "give its file to --source."
)
_CHECK_THE_SHAPE = "Check --obs-shape, which is that of one observation without a batch axis."


class NothingFits(UnsupportedError):
    """No class in the source has the file's tensors."""


def depends(unknown: Unknown) -> str:
    return " It also depends on ".join(f"{x.name} ({x.place}), which {x.why}." for x in unknown.causes)


def _set_advice(unknown: Unknown) -> str:
    names = dict.fromkeys(cause.name for cause in unknown.causes)
    if not all(cause.can_be_set for cause in unknown.causes):
        return ""
    return f"Give what the policy had in training, with {' '.join(f'--set {name}=VALUE' for name in names)}."


def _other_ways(outcome: Blocked | Failed) -> str:
    """The advice for a method that cannot be followed."""
    cls = outcome.run.network.mro[0] if outcome.run.network else None
    is_forward = outcome.call.subject.method == "forward"
    if is_forward or not (isinstance(cls, Class) and cls.file and "forward" in cls.members):
        return f"To spell out the steps, {SUBCLASS}."
    return (
        f"To export the network alone, pass --source {typed(cls.file.path)}:{cls.name}.forward, and take the "
        f"other steps outside it. Or {SUBCLASS}."
    )


def explain(outcome: Blocked | Failed, shape: Sequence[int] | None) -> RebuildError:
    """`shape` is that of --obs-shape."""
    label = outcome.call.subject.label
    if isinstance(outcome, Blocked):
        if isinstance(outcome.cause, OptionError):
            return OptionError(outcome.cause.problem.replace("the method", label), outcome.cause.advice)
        problem = f"The action of {label} depends on {depends(outcome.cause)}"
        if any(cause.why == KEPT for cause in outcome.cause.causes):
            return UnsupportedError(problem, _FOR_MEMORY)
        advice, method = _set_advice(outcome.cause), outcome.run.method
        required = set(method.parameters) - method.defaults.keys() if method else set()
        if advice and any(
            re.split(r"\W", cause.name)[0] in required - {"self"} for cause in outcome.cause.causes
        ):
            advice = f"{_FOR_TWO_INPUTS} If not: {advice}"
        return OptionError(problem, advice) if advice else UnsupportedError(problem, _other_ways(outcome))
    if outcome.kind != Failure.RAISES:
        return UnsupportedError(f"{label} gives no action: {outcome.kind.value}.", _other_ways(outcome))
    if not outcome.run.is_acting:
        problem = f"{label.partition('.')[0]} cannot be built ({outcome.error})."
        return UnsupportedError(
            problem,
            "Mend the source or, if a --set is the cause, write its value as the source would: nn.Tanh.",
        )
    if outcome.error.startswith("NotImplementedError") and outcome.call.subject.method == "forward":
        naming = f"{typed(outcome.run.context.project.main.path)}:{label.partition('.')[0]}.METHOD"
        problem = f"{label.partition('.')[0]} has no forward, and no method that is named as if it acts."
        return OptionError(problem, f"Name the one that acts, with --source {naming}.")
    if not shape and outcome.run.trace.first_layer and outcome.run.trace.first_layer.kind.startswith("Conv"):
        problem = f"{label} starts with a convolution, whose weights do not show the observation's shape."
        return OptionError(problem, _GIVE_THE_SHAPE)
    tried = f"an observation of shape {list(shape)}" if shape else "each size of observation that it may take"
    advice = _other_ways(outcome)
    if outcome.is_of_shape:
        advice = f"{_CHECK_THE_SHAPE if shape else _GIVE_THE_SHAPE} {advice}"
    return OptionError(f"{label} fails on {tried} ({outcome.error}).", advice)


def several_sizes(sizes: Sequence[int]) -> OptionError:
    problem = f"the method takes observations of several sizes, such as {listed(sizes)}."
    return OptionError(problem, _GIVE_THE_SHAPE)


def fits_nothing(misfit: Misfit, saved: Saved, project: Project) -> RebuildError:
    if misfit.unknown:
        problem = f"{misfit.cls} may fit {saved.label}, but its tensors depend on {depends(misfit.unknown)}"
        is_torchs = misfit.unknown.causes[0].name.startswith("nn.")
        advice = (
            _TRACE if is_torchs else "Put the source of that part beside this file, and import it from there."
        )
        return UnsupportedError(problem, _set_advice(misfit.unknown) or advice)
    problem = f"No class in {project.main.path.name} fits {saved.label}."
    if misfit.distance < 1:
        problem += f" The nearest is {misfit.cls}: {misfit.difference}."
    else:
        problem += f" The file's tensors start with {next(iter(saved.names))}."
    return NothingFits(
        " ".join([problem, *list(project.gaps)[:3]]),
        "Give the source as it was when these weights were trained. If the policy is only a part of them, "
        "name that part's prefix with --module.",
    )


def naming(acted: Acted, file: Path) -> str:
    """The option that names this subject."""
    return f"--source {typed(file)}:{acted.call.subject.label.replace('()', '')}"


def differ(found: Sequence[Acted], file: Path) -> OptionError:
    def order(acted: Acted) -> tuple[Any, ...]:
        subject = acted.call.subject
        return subject.rank, not FOR_INFERENCE.search(subject.method)

    found = sorted(found, key=order)
    return OptionError(
        f"{listed_with_and(acted.call.subject.label for acted in found)} fit the weights, and act "
        "differently.",
        "Name the one that gives the action, with "
        f"{' or '.join(naming(acted, file) for acted in found[:3])}.",
    )


def window_or_state(parameter: str) -> OptionError:
    return OptionError(
        f"the method runs over a window of steps, and nothing shows whether your script passes {parameter}.",
        f"If each window starts afresh, pass --set {parameter}=None. If the state is carried, write a "
        f"subclass whose `act` method takes {parameter} with no default, and give its file to --source.",
    )
