"""Chooses, among the methods in the source that fit the weights, the one that gives the action."""

import ast
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from rebuild.errors import UnsupportedError
from rebuild.options import Options, source_parts
from rebuild.readers.own_code import fitting, probing, refusals, results
from rebuild.readers.own_code.agreeing import Follower
from rebuild.readers.own_code.building import Pass
from rebuild.readers.own_code.changes import Changes
from rebuild.readers.own_code.fitting import Misfit
from rebuild.readers.own_code.following.run import Context
from rebuild.readers.own_code.following.values import Raised, Stopped
from rebuild.readers.own_code.following.ways import TooManyWays, explore
from rebuild.readers.own_code.outcomes import Acted, Blocked, Failed, Failure
from rebuild.readers.own_code.project import Project
from rebuild.readers.own_code.saved import Saved
from rebuild.readers.own_code.settings import parse_settings
from rebuild.readers.own_code.subjects import FOR_INFERENCE, Rank, Subject, list_subjects

_OF_A_CRITIC = re.compile(r"value|critic", re.IGNORECASE)


def open_source(saved: Saved, options: Options, with_neighbours: bool = True) -> Context:
    project = Project(source_parts(options.source or "")[0])
    if with_neighbours:
        project.read_neighbours(saved.path)
    (changes := Changes(project)).update()
    return Context(project, changes, parse_settings(options.set or {}))


def subjects_in(context: Context, saved: Saved, named: str) -> list[Subject]:
    try:
        ways = explore(lambda way: list_subjects(Pass(context, way, saved), named), [{}], saved.most_repeats)
        return list(dict.fromkeys(subject for _, found in ways for subject in found))
    except Stopped as stop:
        problem = f"Reading {saved.label} depends on {refusals.depends(stop.unknown)}"
        raise UnsupportedError(problem, "Give --source the file that defines its class.") from None
    except (Raised, TooManyWays) as error:
        cause = str(error) or "too many are defined twice"
        problem = f"The classes in {context.project.main.path.name} cannot be followed ({cause})."
        raise UnsupportedError(problem, "Copy the policy's classes into a file of their own.") from None


def find_action(context: Context, saved: Saved, options: Options) -> Acted:
    path, named = source_parts(options.source or "")
    subjects = subjects_in(context, saved, named)
    networks = [x for x in (subjects_in(context, saved, "") if named else subjects) if x.rank == Rank.FORWARD]
    follower = Follower(context, saved, networks, options.action_output)
    unfit: dict[Subject, Misfit] = {}
    unbuilt: list[Blocked | Failed] = []
    unsure: list[Acted] = []
    unclear: list[str] = []

    def order(subject: Subject) -> tuple[bool, bool, Rank]:
        return subject.rank == Rank.FORWARD, subject.is_imported, subject.rank

    for _, group in itertools.groupby(sorted(subjects, key=lambda x: (order(x), not x.is_clear)), order):
        acted: list[Acted] = []
        stopped: list[Blocked | Failed] = []
        for subject in (each for each in group if _may_matter(each, acted)):
            match outcome := probing.probe(follower, subject, options.obs_shape):
                case Misfit():
                    unfit[subject] = outcome
                case Acted():
                    is_sure = subject.is_clear or subject.rank == Rank.FORWARD or outcome.is_final
                    (acted if is_sure else unsure).append(outcome)
                case Blocked() | Failed():
                    (stopped if _may_hold_the_network(outcome) else unbuilt).append(outcome)
        if unsure and not acted and all(_lacks_forward(outcome) for outcome in stopped) and stopped:
            acted, stopped, unsure = unsure, [], []
        if found := _agreed(acted, stopped, unsure, path, options):
            if rivals := [each for each in unsure if not _is_part_of(each, found)]:
                raise refusals.differ([found, *rivals], path)
            lacking = (x for x, misfit in unfit.items() if x.rank == Rank.AGENT and not misfit.cls)
            found.passed_over = [subject.label for subject in lacking if subject.is_clear] + unclear
            found.is_final &= found.is_integer or not found.passed_over
            if not named and found.call.subject.rank != Rank.FORWARD and saved.whole is None:
                _check_other_classes(follower, found, path, options)
            return found
        failed = (
            each.call.subject for each in stopped if isinstance(each, Failed) and each.kind == Failure.RAISES
        )
        unclear += [subject.label for subject in failed if subject.rank == Rank.AGENT]
    nearest = fitting.nearest(list(unfit.values()))
    if unbuilt := [
        each for each in unbuilt if isinstance(each, Blocked) or nearest.distance == 1 or context.settings
    ]:
        raise refusals.explain(unbuilt[0], options.obs_shape)
    raise refusals.fits_nothing(nearest, saved, context.project)


def _check_other_classes(follower: Follower, found: Acted, file: Path, options: Options) -> None:
    """Refuse if the weights may be those of another class, whose `forward` is not that of the one in use."""
    own = found.run.network.name if found.run.network else ""
    classes = [x for x in follower.networks if x.owner == own or not _OF_A_CRITIC.search(x.owner)]
    if len(classes) < 2 or len(fitting_ones := list(filter(follower.fits, classes))) < 2:
        return
    outcomes = {x.owner: probing.probe(follower, x, found.call.observation.shape) for x in fitting_ones}
    used = outcomes.get(own)
    for other in outcomes.values():
        if isinstance(used, Acted) and isinstance(other, Acted) and other.mark != used.mark:
            raise refusals.differ([found, other], file)


def _may_matter(subject: Subject, acted: Sequence[Acted]) -> bool:
    """Beside a method that plainly acts, another matters only if it wraps that one, or may replace it."""
    sure = {each.call.subject.method for each in acted if each.call.subject.is_clear}
    is_rival = FOR_INFERENCE.search(subject.method)
    return bool(not sure or subject.is_clear or is_rival or not sure.isdisjoint(subject.mentions))


def _lacks_forward(outcome: Blocked | Failed) -> bool:
    return isinstance(outcome, Failed) and outcome.error.startswith("NotImplementedError")


def _is_part_of(other: Acted, found: Acted) -> bool:
    """Whether a method whose result is not shown to be final gives no sign that `found` is the wrong one."""
    is_a_value = other.action.size == 1 and other.trunk != found.trunk
    if _OF_A_CRITIC.search(other.call.subject.method) or other.mark == found.mark or is_a_value:
        return True
    is_scores = results.has_softmax(other.action) or results.is_layer(other.action.before_reshape)
    return other.trunk == found.trunk and (
        is_scores or other.call.subject.rank != Rank.AGENT or found.is_integer
    )


def _may_hold_the_network(outcome: Blocked | Failed) -> bool:
    """A constructor that stops may be that of any class in the file, such as an environment."""
    subject = outcome.call.subject
    return (
        outcome.run.is_acting
        or (subject.is_clear and subject.rank != Rank.FORWARD)
        or (isinstance(outcome, Blocked) and not outcome.run.instances)
    )


def _agreed(
    acted: Sequence[Acted],
    stopped: Sequence[Blocked | Failed],
    unsure: Sequence[Acted],
    file: Path,
    options: Options,
) -> Acted | None:
    """The action of the subjects of one rank. One that acts, and cannot be followed, is not passed over."""
    called = {node for each in acted for node in each.run.entered if node is not _node(each)}
    # A method that another one calls is only a part of it.
    acted = [
        each for each in acted if _node(each) not in called or each.call.subject.rank == Rank.FORWARD
    ] or acted
    is_sure = any(each.call.subject.is_clear for each in acted)
    acted = [
        x
        for x in acted
        if not is_sure or x.call.subject.is_clear or FOR_INFERENCE.search(x.call.subject.method)
    ]
    for outcome in stopped:
        subject, uses_the_network = (
            outcome.call.subject,
            getattr(getattr(outcome, "cause", None), "is_learned", False),
        )
        is_part = subject.rank != Rank.FORWARD and _node(outcome) in called
        if not is_part and (
            subject.is_clear or subject.rank == Rank.FORWARD or (uses_the_network and not is_sure)
        ):
            error = refusals.explain(outcome, options.obs_shape)
            other = next(iter([*acted, *unsure]), None)
            rival = (
                f"If {other.call.subject.label} acts, pass {refusals.naming(other, file)}. " if other else ""
            )
            raise type(error)(error.problem, rival + error.advice)
    # Of a network's methods, one that only lacks the head of another is no rival to it.
    final = [each for each in acted if each.is_final and each.call.subject.rank != Rank.FORWARD]
    acted = [each for each in acted if each.is_final or not any(each.trunk == x.trunk for x in final)]
    if len(distinct := {each.mark: each for each in acted}) > 1:
        raise refusals.differ(list(distinct.values()), file)
    return max(acted, key=lambda each: each.is_final, default=None)


def _node(outcome: Acted | Blocked | Failed) -> ast.AST | None:
    return outcome.run.method.node if outcome.run.method else None
