"""Finds how one method is called: the observation's size and kind, the switches, and the recurrent state.

No file says any of it. So every likely call is followed, every way, and all that work must agree.
"""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rebuild import limits
from rebuild.errors import OptionError, RebuildError, UnsupportedError, listed
from rebuild.graph.ports import Type
from rebuild.graph.values import Value
from rebuild.options import Options
from rebuild.readers.own_code import refusals
from rebuild.readers.own_code.attempt import (
    Acted,
    Blocked,
    Call,
    Failed,
    Outcome,
    Pass,
    State,
    attempt,
    nearest,
)
from rebuild.readers.own_code.fitting import Misfit
from rebuild.readers.own_code.following.run import Context
from rebuild.readers.own_code.following.values import MISSING, Cause, Unknown
from rebuild.readers.own_code.following.ways import Facts, TooManyWays, explore
from rebuild.readers.own_code.saved import Saved
from rebuild.readers.own_code.subjects import Subject

_EXPLORATION_SWITCH = re.compile(
    r"nois|explor|exploit|determin|eval|test|greedy|train|stochastic|sampl|random|infer|mean|mode$|best|play",
    re.IGNORECASE,
)
_MOST_WIDTHS = 12
_GIVE_THE_SHAPE = (
    "Give the shape of one observation with --obs-shape, such as --obs-shape 47 or --obs-shape 4,84,84."
)


class Refused(Exception):
    """The subject has a network that fits, and still gives no action."""

    def __init__(self, error: RebuildError, is_learned: bool = True) -> None:
        self.error, self.is_learned = error, is_learned


@dataclass
class Prober:
    context: Context
    saved: Saved
    options: Options
    networks: Sequence[Subject] = ()
    _shown_widths: set[int] = field(default_factory=set)

    def probe(self, subject: Subject) -> Acted | Misfit:
        """The subject's action, or how its networks differ from the weights. Else raises `Refused`."""
        outcomes: dict[Type, Outcome] = {}
        for kind in self._observations(outcomes):
            outcomes[kind] = outcome = self._any_form(subject, Value(kind))
            if isinstance(outcome, Misfit):
                return outcome
        acted = [outcome for outcome in outcomes.values() if isinstance(outcome, Acted)]
        # Code that reshapes to rows also takes any multiple of its width.
        acted = [each for each in acted if not _sees_rows(each)] or acted
        stopped = [outcome for outcome in outcomes.values() if isinstance(outcome, Blocked)]
        if stopped and not acted:
            best = max(stopped, key=lambda outcome: outcome.run.first_layer is not None)
            raise Refused(refusals.blocked(best, subject.label), getattr(best.cause, "is_learned", True))
        if not acted:
            raise self._failure(
                subject, [outcome for outcome in outcomes.values() if isinstance(outcome, Failed)]
            )
        if self.options.obs_shape is None and (widths := self._widths_that_work(acted)):
            problem = f"{subject.label} takes observations of several sizes, such as {listed(widths)}."
            raise Refused(OptionError(problem, _GIVE_THE_SHAPE))
        return acted[0]

    def _observations(self, outcomes: dict[Type, Outcome]) -> Iterator[Type]:
        shapes = [self.saved.shape(name) for name in self.saved.names]
        given = self.options.obs_shape
        if given is not None:
            yield Type("float32", tuple(given))
        else:
            widths = [shape[1] for shape in shapes if len(shape) == 2 and shape[1]] or [1]
            yield from (Type("float32", (width,)) for width in list(dict.fromkeys(widths))[:_MOST_WIDTHS])
            if not any(isinstance(outcome, Acted) for outcome in outcomes.values()):
                others = sorted(self._shown_widths - set(widths))[:_MOST_WIDTHS]
                yield from (Type("float32", (width,)) for width in others)
        layers = (getattr(outcome, "run", None) and outcome.run.first_layer for outcome in outcomes.values())  # type: ignore[union-attr]
        if any(layer and layer[0] == "Embedding" for layer in list(layers)):
            if given is None:
                outcomes.clear()
            if not any(isinstance(outcome, Acted) for outcome in outcomes.values()):
                yield Type("int64", tuple(given or ()))

    def _widths_that_work(self, acted: Sequence[Acted]) -> list[int]:
        """More than one width, or none if the only one that was found is sure."""
        call = acted[0].call
        if len(acted) > 1 or not call.observation.shape:
            return [each.call.observation.size for each in acted[len(acted) < 2 :]]
        wider = Value(Type("float32", (call.observation.size + 1,)))
        outcome = self._every_way(call._replace(observation=wider))
        return [wider.size - 1, wider.size] if isinstance(outcome, Acted) and not _sees_rows(outcome) else []

    def _failure(self, subject: Subject, failures: Sequence[Failed]) -> Refused:
        furthest = max(failures, key=_progress)
        if furthest.run.is_idle or furthest.run.is_exploring:
            problem = f"{subject.label} gives no action of the network: {furthest.cause}."
            return Refused(UnsupportedError(problem, refusals.other_ways(furthest.run, subject.label)), False)
        is_given = self.options.obs_shape is not None
        tried = (
            f"an observation of shape {list(self.options.obs_shape or ())}"
            if is_given
            else "every size of observation that the weights suggest"
        )
        advice = (
            "Check --obs-shape, which is that of one observation without a batch axis."
            if is_given
            else _GIVE_THE_SHAPE
        )
        problem = f"{subject.label} fails on {tried} ({furthest.cause})."
        return Refused(
            OptionError(problem, f"{advice} {refusals.other_ways(furthest.run, subject.label)}"), False
        )

    def _any_form(self, subject: Subject, observation: Value) -> Outcome:
        """The outcome for an array or a tensor, with a batch axis or without."""
        outcomes: list[Outcome] = []
        for is_batched, is_tensor in itertools.product((True, False), repeat=2):
            outcomes.append(
                self._with_state(self._with_flags(Call(subject, observation, is_tensor, is_batched)))
            )
            if isinstance(outcomes[-1], Misfit):
                return outcomes[-1]
        acted = [outcome for outcome in outcomes if isinstance(outcome, Acted)]
        for outcome in outcomes:
            # A step that is not followed for one kind of observation may be the very one that training took.
            if isinstance(outcome, Blocked) and not (acted and _has_spare_axis(outcome.run)):
                if not any(each.call.is_tensor == outcome.run.is_tensor for each in acted):
                    return outcome
        if not acted:
            return max((outcome for outcome in outcomes if isinstance(outcome, Failed)), key=_progress)
        for is_wrong in (
            lambda x: _has_spare_axis(x.run),
            lambda x: x.is_degenerate,
            _lacks_a_batch_axis(acted),
        ):
            acted = [each for each in acted if not is_wrong(each)] or acted
        if others := [each for each in acted if each.mark != acted[0].mark]:
            is_by_kind = others[0].call.is_batched == acted[0].call.is_batched
            ways = "as an array and as a tensor" if is_by_kind else "with a batch axis and without"
            problem = (
                f"the method acts differently on an observation {ways}, and nothing shows which it is given."
            )
            return Blocked(OptionError(problem, f"To show it, {refusals.SUBCLASS}."), acted[0].run)
        return acted[0]

    def _with_flags(self, call: Call) -> tuple[Call, Outcome]:
        """If the method's defaults draw random numbers, a switch that stops that gives the author's own action."""
        outcome = self._every_way(call)
        if isinstance(outcome, Misfit | Failed) and not getattr(
            getattr(outcome, "run", None), "is_exploring", False
        ):
            return call, outcome
        run = outcome.run  # type: ignore[union-attr]
        defaults = run.method.defaults if run.method and run.draws else {}
        for name, default in defaults.items():
            if (
                isinstance(default, bool)
                and _EXPLORATION_SWITCH.search(name)
                and name not in self.context.settings
            ):
                other = self._every_way(flipped := call._replace(flags=((name, not default),)))
                if (
                    isinstance(other, Acted | Blocked)
                    and not other.run.draws
                    and (isinstance(other, Acted) or not isinstance(outcome, Acted))
                ):
                    return flipped, other
        return call, outcome

    def _with_state(self, attempted: tuple[Call, Outcome]) -> Outcome:
        call, outcome = attempted
        if (
            not isinstance(outcome, Acted | Blocked)
            or len(outcome.run.recurrences) != 1
            or not outcome.run.method
        ):
            return outcome
        run, before = outcome.run, outcome.run.recurrences[0].before
        if any(x.array is None or x.array.any() for x in before):  # An export's state starts as zeros.
            return outcome
        assert run.method
        names = [name for name in run.method.parameters if name not in (run.observation_parameter, "self")]
        values = tuple(Value(Type("float32", x.shape)) for x in before)
        for parameters in (*zip(names), *(itertools.pairwise(names) if len(values) == 2 else ())):
            default = run.method.defaults.get(parameters[0], MISSING)
            if default is MISSING or isinstance(outcome, Acted):
                if isinstance(
                    carried := self._every_way(call._replace(state=State(parameters, values))), Acted
                ):
                    return carried
        return outcome

    def _every_way(self, call: Call) -> Outcome:
        def follow(way: object) -> Outcome:
            run = Pass(self.context, way, self.saved, self.networks)  # type: ignore[arg-type]
            run.is_tensor = call.is_tensor
            return attempt(run, call, self.options.action_output)

        acted: list[tuple[Facts, Acted]] = []
        others: list[tuple[Facts, Failed]] = []
        misfits = []
        try:
            for facts, outcome in explore(follow):
                self._shown_widths |= {
                    x for key, x in facts.items() if isinstance(key, str) and type(x) is int and x
                }
                if isinstance(outcome, Blocked):
                    return outcome
                if isinstance(outcome, Misfit):
                    misfits.append(outcome)
                elif isinstance(outcome, Failed):
                    others.append((facts, outcome))
                else:
                    acted.append((facts, outcome))
        except TooManyWays:
            names = listed(dict.fromkeys(x.causes[0].name for x in self.context.asked.values()), 6)
            problem = f"{call.subject.label} is past the limit of {limits.SOURCE_WAYS} ways through its branches, on {names}."
            raise Refused(OptionError(problem, "Give some of them with --set NAME=VALUE.")) from None
        if not acted:
            failures = [outcome for _, outcome in others]
            has_fitted = any(each.run.is_acting for each in failures)
            return nearest(misfits) if misfits and not has_fitted else max(failures, key=_progress)
        first_facts, first = acted[0]
        if open_fit := next((misfit.unknown for misfit in misfits if misfit.unknown), None):
            return Blocked(open_fit, first.run)
        rivals = [facts for facts, each in acted if each.mark != first.mark]
        if rivals := rivals + [facts for facts, each in others if each.run.is_idle]:
            return Blocked(self._deciding(first_facts, rivals), first.run)
        for _, each in [*acted, *(pair for pair in others if pair[1].run.is_exploring)]:
            first.run.replaced |= each.run.replaced if isinstance(each, Acted) else {"no exploration": None}
            first.run.draws += each.run.draws
            first.is_final |= getattr(each, "is_final", False)
        return first

    def _deciding(self, facts: Facts, rivals: Sequence[Facts]) -> Unknown:
        """The unknown by which two ways that act differently part."""
        differences = (
            [key for key in facts if key in other and facts[key] != other[key]] for other in rivals
        )
        keys = [key for key in min(differences, key=len) if key in self.context.asked]
        causes = [cause for key in keys for cause in self.context.asked[key].causes]
        return Unknown(
            "",
            tuple(dict.fromkeys(causes))[:3] or (Cause("a branch", "the source", "is not known"),),
            is_learned=True,
        )


def _progress(failure: Failed) -> tuple[bool, ...]:
    """How far a call got. The furthest is the likeliest to have been meant."""
    run = failure.run
    is_of_form = failure.cause.startswith(("TypeError", "AttributeError"))
    return run.is_acting, not run.is_exploring, run.is_idle, not is_of_form, run.first_layer is not None


def _rows(run: Pass) -> tuple[int, ...]:
    kind, shape = run.first_layer or ("", ())
    return shape[:-1] if kind == "Linear" else ()


def _has_spare_axis(run: Pass) -> bool:
    """Whether the code added a batch axis to an observation that had one."""
    return _rows(run)[:2] == (1, 1)


def _sees_rows(acted: Acted) -> bool:
    return math.prod(_rows(acted.run)) > 1


def _lacks_a_batch_axis(acted: Sequence[Acted]):  # type: ignore[no-untyped-def]
    """Code that ends in `[0]` to drop the batch gives one number of the action if there was none."""
    largest = max(each.action.size for each in acted if each.call.is_batched or True)
    return lambda each: not each.call.is_batched and each.action.size == 1 < largest
