"""Chooses, among the methods in the source that fit the weights, the one that gives the action."""

import itertools
from pathlib import Path

from rebuild.errors import UnsupportedError
from rebuild.options import Options, source_parts
from rebuild.readers.own_code import fitting, probing, refusals
from rebuild.readers.own_code.agreeing import Follower
from rebuild.readers.own_code.building import Pass
from rebuild.readers.own_code.changes import Changes
from rebuild.readers.own_code.findings import OF_A_CRITIC, Findings
from rebuild.readers.own_code.following.run import Context
from rebuild.readers.own_code.following.values import Raised, Stopped
from rebuild.readers.own_code.following.ways import TooManyWays, explore
from rebuild.readers.own_code.outcomes import Acted, Blocked
from rebuild.readers.own_code.project import Project
from rebuild.readers.own_code.saved import Saved
from rebuild.readers.own_code.settings import parse_settings
from rebuild.readers.own_code.subjects import Rank, Subject, list_subjects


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
    findings = Findings(path, options.obs_shape)

    def order(subject: Subject) -> tuple[bool, bool, Rank]:
        return subject.rank == Rank.FORWARD, subject.is_imported, subject.rank

    for _, group in itertools.groupby(sorted(subjects, key=lambda x: (order(x), not x.is_clear)), order):
        for subject in filter(findings.may_matter, group):
            findings.add(subject, probing.probe(follower, subject, options.obs_shape))
        if found := findings.settle():
            if not named and found.call.subject.rank != Rank.FORWARD and saved.whole is None:
                _check_other_classes(follower, found, path)
            return found
    nearest = fitting.nearest(list(findings.unfit.values()))
    for outcome in findings.unbuilt:
        if isinstance(outcome, Blocked) or nearest.distance == 1 or context.settings:
            raise refusals.explain(outcome, options.obs_shape)
    raise refusals.fits_nothing(nearest, saved, context.project)


def _check_other_classes(follower: Follower, found: Acted, file: Path) -> None:
    """Refuse if the weights may be those of another class, whose `forward` is not that of the one in use."""
    own = found.run.network.name if found.run.network else ""
    classes = [x for x in follower.networks if x.owner == own or not OF_A_CRITIC.search(x.owner)]
    if len(classes) < 2 or len(classes := list(filter(follower.fits, classes))) < 2:
        return
    outcomes = {x.owner: probing.probe(follower, x, found.call.observation.shape) for x in classes}
    used = outcomes.get(own)
    for other in outcomes.values():
        if isinstance(used, Acted) and isinstance(other, Acted) and other.mark != used.mark:
            raise refusals.differ([found, other], file)
