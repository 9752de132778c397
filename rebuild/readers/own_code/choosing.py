"""Chooses, among the methods in the source that fit the weights, the one that gives the action."""

import ast
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from rebuild.errors import OptionError, RebuildError, UnsupportedError
from rebuild.options import Options, source_parts
from rebuild.readers.own_code import refusals
from rebuild.readers.own_code.attempt import Acted, Pass, nearest
from rebuild.readers.own_code.changes import Changes
from rebuild.readers.own_code.fitting import Misfit
from rebuild.readers.own_code.following.run import Context
from rebuild.readers.own_code.following.values import Raised, Stopped
from rebuild.readers.own_code.following.ways import TooManyWays, explore
from rebuild.readers.own_code.probing import Prober, Refused
from rebuild.readers.own_code.project import Project
from rebuild.readers.own_code.saved import Saved
from rebuild.readers.own_code.subjects import Rank, Subject, list_subjects


def open_source(saved: Saved, options: Options, with_neighbours: bool = True) -> Context:
    project = Project(source_parts(options.source or "")[0])
    if with_neighbours:
        project.read_neighbours(saved.path)
    (changes := Changes(project)).update()
    return Context(project, changes, _parsed(options.set or {}))


def _parsed(settings: Mapping[str, Any]) -> dict[str, ast.expr]:
    parsed = {}
    for name, value in settings.items():
        text = value if isinstance(value, str) else _as_code(value)
        try:
            node = ast.parse(text.strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            node = ast.Constant(text)
        # An entry of a dict and an attribute have one spelling.
        parsed[name.strip().replace('"', "'").replace("['", ".").replace("']", "")] = node
    return parsed


def _as_code(value: Any) -> str:
    """A value that `extract(set=...)` was given, as the source would write it."""
    if hasattr(value, "tolist"):
        maker = "torch.tensor" if hasattr(value, "detach") else "np.array"
        return f"{maker}({value.tolist()!r})" if value.ndim else repr(value.tolist())
    if isinstance(value, list | tuple):
        return f"[{', '.join(repr(x) if isinstance(x, str) else _as_code(x) for x in value)}]"
    if hasattr(value, "__name__") and str(getattr(value, "__module__", "")).startswith("torch"):
        return f"{value.__module__.replace('torch._C._nn', 'F')}.{value.__name__}"
    if not isinstance(value, int | float | dict | None):
        raise OptionError(
            f"`set` cannot take a {type(value).__name__}.", "Give it as text, as the source would write it."
        )
    return repr(value)


def subjects_in(context: Context, saved: Saved, named: str) -> list[Subject]:
    file = context.project.main.path.name
    try:
        ways = explore(lambda way: list_subjects(Pass(context, way, saved), named))
        return list(dict.fromkeys(subject for _, found in ways for subject in found))
    except Stopped as stop:
        problem = f"{saved.label} depends on {refusals.depends(stop.unknown)}"
        raise UnsupportedError(
            problem, "Give --source the file that defines the saved module's class."
        ) from None
    except (Raised, TooManyWays) as error:
        problem = f"The classes in {file} cannot be followed ({error or 'too many are defined twice'})."
        raise UnsupportedError(problem, "Copy the policy's classes into a file of their own.") from None


def find_action(context: Context, saved: Saved, options: Options) -> Acted:
    path, named = source_parts(options.source or "")
    subjects = subjects_in(context, saved, named)
    networks = [x for x in (subjects_in(context, saved, "") if named else subjects) if x.rank == Rank.FORWARD]
    prober, misfits = Prober(context, saved, options, networks), []

    def order(subject: Subject) -> tuple[bool, bool, Rank]:
        return subject.rank == Rank.FORWARD, subject.is_imported, subject.rank

    for _, group in itertools.groupby(sorted(subjects, key=order), order):
        acted, refused = [], []
        for subject in group:
            try:
                outcome = prober.probe(subject)
            except Refused as refusal:
                refused.append((subject, refusal))
                continue
            if isinstance(outcome, Misfit):
                misfits.append(outcome)
            elif subject.is_clear or subject.rank == Rank.FORWARD or outcome.is_final:
                acted.append(outcome)
        if found := _agreed(acted, refused, str(path)):
            return found
    raise refusals.fits_nothing(nearest(misfits or [Misfit(1, "", "")]), saved, path.name)


def _agreed(acted: Sequence[Acted], refused: Sequence[tuple[Subject, Refused]], file: str) -> Acted | None:
    """The action of the subjects of one rank. One that plainly acts, and cannot be followed, is not passed over."""
    called = {
        node
        for each in acted
        for node in each.run.entered
        if each.run.method and node is not each.run.method.node
    }
    # A method that another one calls is only a part of it.
    acted = [
        each
        for each in acted
        if not (each.run.method and each.run.method.node in called and each.call.subject.method != "forward")
    ] or acted
    acted = [each for each in acted if each.call.subject.is_clear] or acted
    is_sure = any(each.call.subject.is_clear for each in acted)
    for subject, refusal in refused:
        is_part = any(getattr(node, "name", "") == subject.method for node in called)
        plainly_acts = subject.is_clear or (
            subject.rank == Rank.FORWARD and (refusal.is_learned or not acted)
        )
        if not is_part and (plainly_acts or (refusal.is_learned and not is_sure)):
            raise _with_rivals(refusal.error, acted, file)
    if len({each.mark for each in acted}) > 1:
        acted = [each for each in acted if each.is_final] or acted
    if len(distinct := {each.mark: each for each in reversed(acted)}) > 1:
        raise refusals.differ(list(reversed(distinct.values())), file)
    return max(acted, key=lambda each: each.is_final, default=None)


def _with_rivals(error: RebuildError, acted: Sequence[Acted], file: str) -> RebuildError:
    if not acted:
        return error
    label = acted[0].call.subject.label.replace("()", "")
    return type(error)(
        error.problem, f"If {label} gives the action, pass --source {file}:{label}. {error.advice}"
    )
