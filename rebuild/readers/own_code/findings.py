"""Weighs what the subjects of one rank have come to, when several fit the weights."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rebuild.readers.own_code import refusals, structure
from rebuild.readers.own_code.fitting import Misfit
from rebuild.readers.own_code.following.run import is_layer
from rebuild.readers.own_code.following.values import Unknown
from rebuild.readers.own_code.outcomes import Acted, Blocked, Failed, Failure, Outcome
from rebuild.readers.own_code.subjects import FOR_INFERENCE, Rank, Subject

OF_A_CRITIC = re.compile(r"value|critic", re.IGNORECASE)
_ABSTRACT = re.compile(r"^_|Base|Abstract")
_LIKELY_ACTS = re.compile(r"predict|policy|infer|decide|exploit|greedy|__call__")


@dataclass
class Findings:
    file: Path
    shape: Sequence[int] | None
    """That of --obs-shape."""
    unfit: dict[Subject, Misfit] = field(default_factory=dict)
    unbuilt: list[Blocked | Failed] = field(default_factory=list)
    """Constructors that stop, which may be those of any class in the file, such as an environment."""
    _acted: list[Acted] = field(default_factory=list)
    _stopped: list[Blocked | Failed] = field(default_factory=list)
    _unsure: list[Acted] = field(default_factory=list)
    """Methods of which neither the name nor the result shows that they act. They stay for the next ranks."""

    def may_matter(self, subject: Subject) -> bool:
        """Beside a method that plainly acts, another matters only if it wraps that one, or may replace it."""
        sure = {each.call.subject.method for each in self._acted if each.call.subject.is_clear}
        return not sure or _is_rival(subject) or not sure.isdisjoint(subject.mentions)

    def add(self, subject: Subject, outcome: Outcome) -> None:
        if isinstance(outcome, Misfit):
            self.unfit[subject] = outcome
        elif isinstance(outcome, Acted):
            is_sure = subject.is_clear or subject.rank == Rank.FORWARD or outcome.is_final
            (self._acted if is_sure else self._unsure).append(outcome)
        else:
            is_unknown_itself = isinstance(outcome, Blocked) and not outcome.run.instances
            is_sure = subject.is_clear and subject.rank != Rank.FORWARD
            (self._stopped if outcome.run.is_acting or is_sure or is_unknown_itself else self.unbuilt).append(
                outcome
            )

    def settle(self) -> Acted | None:
        """The action of this rank, or None to go on to the next."""
        acted, stopped, self._acted, self._stopped = self._acted, self._stopped, [], []
        if self._unsure and stopped and not acted and all(map(_is_abstract, stopped)):
            acted, stopped, self._unsure = self._unsure, [], []  # The network has no `forward`.
        parts = {node for each in acted for node in each.run.trace.entered if node is not _node(each)}
        # A method that another one calls is only a part of it, and so may a base class be.
        bases = {base for each in acted for base in _unused_bases(each)}
        acted = [each for each in acted if not _is_part(each, parts, bases)] or acted
        if any(each.call.subject.is_clear for each in acted):
            acted = [each for each in acted if _is_rival(each.call.subject)]
        for outcome in stopped:
            is_replaced = any(_is_inherited(outcome, each) for each in acted)
            if not (is_replaced or _is_part(outcome, parts, bases) or (acted and _is_abstract(outcome))):
                self._check_stopped(outcome, acted)
        return self._only_one(acted) if acted else None

    def _check_stopped(self, outcome: Blocked | Failed, acted: Sequence[Acted]) -> None:
        """A method that acts, and cannot be followed, is never passed over."""
        subject = outcome.call.subject
        if isinstance(outcome, Blocked):
            uses_the_network = isinstance(outcome.cause, Unknown) and outcome.cause.is_learned
            may_act = uses_the_network and not any(each.call.subject.is_clear for each in acted)
        else:
            is_named_so = subject.rank == Rank.AGENT and _LIKELY_ACTS.match(subject.method)
            may_act = bool(is_named_so) and outcome.kind == Failure.RAISES and not acted
        if subject.is_clear or subject.rank == Rank.FORWARD or may_act:
            error = refusals.explain(outcome, self.shape)
            others = [*acted, *(x for x in self._unsure if x.call.subject.rank == Rank.AGENT)][:1]
            rival = "".join(
                f"If {x.call.subject.label} acts, pass {refusals.naming(x, self.file)}. " for x in others
            )
            raise type(error)(error.problem, rival + error.advice)

    def _only_one(self, acted: list[Acted]) -> Acted:
        # A method that only lacks the head of another is no rival to it.
        final = [each for each in acted if each.is_final and each.call.subject.rank != Rank.FORWARD]
        acted = [each for each in acted if each.is_final or not any(each.trunk == x.trunk for x in final)]
        found = max(acted, key=lambda each: each.is_final)
        rivals = {
            each.mark: each for each in (*acted, *self._unsure) if each in acted or _differs(each, found)
        }
        if len(rivals) > 1:
            raise refusals.differ(list(rivals.values()), self.file)
        lacking = (x for x, misfit in self.unfit.items() if x.rank == Rank.AGENT and not misfit.cls)
        found.passed_over = [subject.label for subject in lacking if subject.is_clear]
        found.is_final &= found.is_integer or not found.passed_over
        return found


def _is_rival(subject: Subject) -> bool:
    return subject.is_clear or bool(FOR_INFERENCE.search(subject.method))


def _is_abstract(outcome: Blocked | Failed) -> bool:
    return isinstance(outcome, Failed) and outcome.error.startswith("NotImplementedError")


def _node(outcome: Acted | Blocked | Failed) -> ast.AST | None:
    return outcome.run.method.node if outcome.run.method else None


def _unused_bases(acted: Acted) -> set[str]:
    """The base classes of the subject's owner that only serve as its bases."""
    run, called = acted.run, acted.run.context.changes.called
    owner = run.global_value(run.context.project.main, acted.call.subject.owner)
    bases = {getattr(base, "name", "") for base in getattr(owner, "mro", [])[1:]} - called - {""}
    return {name for name in bases if acted.call.subject.owner in called or _ABSTRACT.search(name)}


def _is_part(outcome: Acted | Blocked | Failed, parts: set[ast.AST], bases: set[str]) -> bool:
    subject = outcome.call.subject
    return subject.owner in bases or (subject.rank != Rank.FORWARD and _node(outcome) in parts)


def _is_inherited(outcome: Blocked | Failed, acted: Acted) -> bool:
    """Whether a subclass inherits this method from another file, and has one of its own that acts."""
    methods, main = (outcome.run.method, acted.run.method), acted.run.context.project.main
    is_in_main = [method is not None and method.scope.file is main for method in methods]
    return outcome.call.subject.owner == acted.call.subject.owner and is_in_main == [False, True]


def _differs(other: Acted, found: Acted) -> bool:
    """Whether a method whose result is not shown to be final is a sign that `found` is the wrong one."""
    is_a_value = other.action.size == 1 and other.trunk != found.trunk
    if OF_A_CRITIC.search(other.call.subject.method) or other.mark == found.mark or is_a_value:
        return False
    is_scores = (
        structure.has_softmax(other.action) or is_layer(other.action.before_reshape) or found.is_integer
    )
    return other.trunk != found.trunk or not (is_scores or other.call.subject.rank != Rank.AGENT)
