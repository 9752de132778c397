"""Follows one call in every way that its unknowns can fall. The ways that work must give one action."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from rebuild import limits
from rebuild.errors import OptionError, listed
from rebuild.graph.ports import Type
from rebuild.graph.values import Value
from rebuild.readers.own_code import fitting
from rebuild.readers.own_code.attempt import attempt
from rebuild.readers.own_code.building import Pass
from rebuild.readers.own_code.fitting import Misfit
from rebuild.readers.own_code.following.run import RANDOM, Context
from rebuild.readers.own_code.following.values import Cause, Unknown
from rebuild.readers.own_code.following.ways import Facts, TooManyWays, Way, explore
from rebuild.readers.own_code.outcomes import Acted, Blocked, Call, Failed, Failure, Outcome
from rebuild.readers.own_code.saved import Saved
from rebuild.readers.own_code.subjects import NETWORK, Rank, Subject


@dataclass
class Follower:
    context: Context
    saved: Saved
    networks: Sequence[Subject] = ()
    named_result: str | None = None
    sizes: set[int] = field(default_factory=set)
    """The sizes that the weights have settled, of which one may be the observation's."""
    is_hasty: bool = False
    """Whether one way is enough to show that the first layer does not take an observation."""
    _built: dict[Hashable, list[tuple[Facts, Outcome | None]]] = field(default_factory=dict)
    _starts: dict[Subject, list[Facts]] = field(default_factory=dict)

    def build(self, subject: Subject) -> Outcome | None:
        """Find the ways in which the subject fits, once for all its calls. None says that there are some."""
        call = _only_built(subject)
        # A module is built in the same way for each of its methods.
        key = subject if subject.rank == Rank.AGENT else (subject.owner, subject.rank)
        if key not in self._built:
            self._built[key] = list(self._ways(call, [{}], acts=False))
        ways = self._built[key]
        self._starts[subject] = [facts for facts, outcome in ways if outcome is None]
        misfits = [outcome for _, outcome in ways if isinstance(outcome, Misfit)]
        if blocked := next((outcome for _, outcome in ways if isinstance(outcome, Blocked)), None):
            return blocked._replace(call=call)
        if self._starts[subject]:
            # The way that training took may be one whose tensors belong to a part that is not followed.
            unknown = next((misfit.unknown for misfit in misfits if misfit.unknown), None)
            return Blocked(call, Pass(self.context, Way({}), self.saved), unknown) if unknown else None
        if misfits and not any(misfit.cls for misfit in misfits) and self._may_get_a_network(subject):
            self._starts[subject] = [facts for facts, outcome in ways if isinstance(outcome, Misfit)]
            # Any one way shows whether it does.
            tried = self._ways(call, self._starts[subject][:1])
            if not all(isinstance(outcome, Misfit) for _, outcome in tried):
                return None
        failures = [outcome for _, outcome in ways if isinstance(outcome, Failed)]
        # A value of --set that makes the constructor raise leaves only ways that do not use it.
        return (
            failures[0]._replace(call=call)
            if failures and (self.context.settings or not misfits)
            else fitting.nearest(misfits)
        )

    def _may_get_a_network(self, subject: Subject) -> bool:
        """Whether the method of an object that builds no network may take one, or use a global one."""
        is_named = any(NETWORK.fullmatch(name) for name in subject.mentions)
        is_global = any(network.owner in subject.mentions for network in self.networks)
        return subject.rank == Rank.AGENT and (subject.is_clear or is_named or is_global)

    def fits(self, subject: Subject) -> bool:
        return any(outcome is None for _, outcome in self._ways(_only_built(subject), [{}], acts=False))

    def follow(self, call: Call) -> Outcome:
        acted: list[tuple[Facts, Acted]] = []
        failed: list[tuple[Facts, Failed]] = []
        misfits = []
        for facts, outcome in self._ways(call, self._starts[call.subject]):
            match outcome:
                case Failed() if self.is_hasty and not acted and _is_at_the_first_layer(outcome):
                    return outcome
                case Blocked():
                    return outcome
                case Acted():
                    acted.append((facts, outcome))
                case Failed():
                    failed.append((facts, outcome))
                case Misfit():
                    misfits.append(outcome)
        if acted:
            return self._agreed(acted, failed)
        failures = [outcome for _, outcome in failed if outcome.run.is_acting or not misfits]
        return max(failures, key=lambda each: each.progress) if failures else fitting.nearest(misfits)

    def _ways(
        self, call: Call, starts: list[Facts], acts: bool = True
    ) -> Iterator[tuple[Facts, Outcome | None]]:
        def follow(way: Way) -> Outcome | None:
            outcome = attempt(
                Pass(self.context, way, self.saved, self.networks), call, self.named_result, acts
            )
            way.is_hopeless = isinstance(outcome, Misfit) and outcome.is_certain
            return outcome

        try:
            for facts, outcome in explore(follow, starts, self.saved.most_repeats):
                self.sizes |= {
                    size for key, size in facts.items() if isinstance(key, str) and type(size) is int
                }
                yield facts, outcome
        except TooManyWays:
            names = listed(dict.fromkeys(x.causes[0].name for x in self.context.asked.values()), 6)
            raise OptionError(
                f"{call.subject.label} is past the limit of {limits.SOURCE_WAYS} ways through its branches, "
                f"on {names}.",
                "Give some of them with --set NAME=VALUE.",
            ) from None

    def _agreed(
        self, acted: Sequence[tuple[Facts, Acted]], failed: Sequence[tuple[Facts, Failed]]
    ) -> Outcome:
        first_facts, first = acted[0]
        rivals = [facts for facts, each in acted if each.mark != first.mark]
        for facts, each in failed:
            is_idle = each.kind == Failure.IGNORES_THE_NETWORK
            if each.kind == Failure.EXPLORES or (
                is_idle and any(_part_by_chance(facts, x) for x, _ in acted)
            ):
                first.run.trace.replaced["no exploration"] = None
                first.run.trace.draws += 1
            elif is_idle:
                rivals.append(facts)
            first.fails_some_way |= each.is_of_shape
            if each.is_of_shape and _is_at_the_first_layer(each):
                first.size_depends_on = self._deciding([x for x, _ in acted], first_facts, [facts])
        for _, other in acted[1:]:
            first.run.trace.replaced |= other.run.trace.replaced
            first.run.trace.draws += other.run.trace.draws
            first.is_final |= other.is_final
        if rivals:
            deciding = self._deciding([facts for facts, _ in acted], first_facts, rivals)
            return Blocked(first.call, first.run, deciding)
        return first

    def _deciding(self, acted: Sequence[Facts], first: Facts, rivals: Sequence[Facts]) -> Unknown:
        """The unknown at which two ways that act differently part."""
        agreeing = [facts for facts in acted if facts not in rivals] or [first]
        keys = min((_differences(facts, rival) for facts in agreeing[:30] for rival in rivals[:30]), key=len)
        causes = [
            cause for key in keys if key in self.context.asked for cause in self.context.asked[key].causes
        ]
        unnamed = Cause("a branch", self.context.project.main.path.name, "is not known")
        return Unknown("", tuple(dict.fromkeys(causes))[:3] or (unnamed,), is_learned=True)


def _only_built(subject: Subject) -> Call:
    return Call(subject, Value(Type("float32", (1,))), is_tensor=True, is_batched=False)


def _is_at_the_first_layer(failed: Failed) -> bool:
    trace = failed.run.trace
    return failed.kind == Failure.RAISES and trace.first_layer is not None and not trace.layers_passed


def _differences(facts: Facts, other: Facts) -> list[object]:
    return [key for key in facts if key in other and facts[key] != other[key]]


def _part_by_chance(facts: Facts, other: Facts) -> bool:
    """Whether two ways differ only at branches on random numbers."""
    keys = _differences(facts, other)
    return bool(keys) and all(isinstance(key, tuple) and key[0] == RANDOM for key in keys)
